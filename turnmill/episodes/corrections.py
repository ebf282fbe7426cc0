"""Making episodes of corrections. Each is a conversation: the context of a reply, and the better reply."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.cleaning.calls import after_thought
from turnmill.cleaning.steps.step import apply_steps, as_gathered
from turnmill.config import EpisodeSettings, SplitSettings
from turnmill.config.steps import StepSettings
from turnmill.core.arrays import Flags, Ints, offsets_of, ranges, records, values, whole
from turnmill.core.blocks import (
    RATING,
    REJECTED,
    TEXT_COLUMNS,
    Earlier,
    Rating,
    Turns,
    logged_ratings,
    with_columns,
)
from turnmill.core.marks import with_marks
from turnmill.episodes.accumulate import accumulate_episodes
from turnmill.episodes.block import EPISODE_SCHEMA, LOGGED, Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.ratings import CORRECTS, FEEDBACK, NOTE, with_notes

# What a stored block has come to hold of its episodes, and a new conversation must not inherit.
_OF_TURNS = (*EPISODE_SCHEMA.names, LOGGED, FEEDBACK, REJECTED, "retired_as", "row", "computed")
_OF_CONVERSATIONS = ("like", "similarity", "holds", "valid_turns")


def cleaned_corrections(
    block: Episodes, turns: Ints, texts: pa.Table, steps: Sequence[StepSettings]
) -> pa.Table:
    """The masked `texts` as the steps leave them, in place of these turns of a whole block.

    One that `is_dropped` has the logged reply, since its own text has not passed the steps. One that
    `is_as_logged` changes nothing. Whoever writes a correction may never have seen the reply's reasoning.
    """
    stays, replies, logged = (
        np.ones(len(turns), np.bool_),
        texts,
        block.turns.select(TEXT_COLUMNS).take(turns),
    )
    if steps:
        stays, replies = _cleaned(_with_replies(_up_to(block, turns), texts), steps)
    said = _replaced(logged, np.flatnonzero(stays), replies)
    text, reasoning, calls = (
        values(pc.equal(said[name].fill_null(""), logged[name].fill_null(""))) for name in TEXT_COLUMNS
    )
    answer = values(pc.equal(said["text"], after_thought(whole(logged["text"]))))
    is_as_logged = stays & (text | answer) & calls & (reasoning | values(said["reasoning"].is_null()))
    return with_columns(texts, **said, is_dropped=~stays, is_as_logged=is_as_logged)


def correction_episodes(block: Episodes, turns: Ints, texts: pa.Table, settings: EpisodeSettings) -> Episodes:
    """An episode for each of these turns of a whole block, with the reply that `texts` has in its place.

    `texts` are cleaned, and have their `key` and `correction`. A dropped one is counted by its episode.
    """
    corrected = _with_replies(_up_to(block, turns), texts)
    origins = pa.array(np.repeat(turns, np.diff(corrected.offsets)), mask=~_is_last(corrected))
    corrected = replace(
        corrected,
        conversations=with_columns(corrected.conversations, is_dropped=texts["is_dropped"]),
        turns=with_columns(corrected.turns, **{CORRECTS: block.turns["digest"].take(origins)}),
    )
    about = {name: values(texts[name]) for name in ("key", "correction")}
    corrected = with_notes(corrected, records(NOTE, turn=corrected.offsets[1:] - 1, **about))
    # The whole conversation was long enough.
    made = accumulate_episodes(corrected, settings.model_copy(update={"min_turns": 1}), SplitSettings())
    goes = made.per_conversation("is_dropped")[made.owner] & ~made.has_outcome(Outcome.CONTEXT)
    made = made.with_outcomes(np.where(goes, np.uint8(Outcome.CORRECTION_DROPPED), made.per_turn("outcome")))
    return replace(made, conversations=made.conversations.drop_columns("is_dropped"))


def _up_to(block: Episodes, turns: Ints) -> Turns:
    """A conversation that ends in each of these turns, and can give no episode but that one."""
    owners, sizes = block.owner[turns], block.position[turns] + 1
    # The closing table counts a conversation where its first kept episode is.
    is_counted = block.owns(Outcome.KEPT) | (block.per_conversation("earlier") == Earlier.TRAINED_ON)
    earlier = np.where(is_counted[owners], Earlier.TRAINED_ON, Earlier.ADMITTED).astype(np.int8)
    heads = _without(with_marks(block).conversations, _OF_CONVERSATIONS).take(owners)
    chosen = _without(block.turns, _OF_TURNS).take(ranges(block.offsets[owners], sizes))
    is_last = np.isin(np.arange(len(chosen)), offsets_of(sizes) - 1)
    flags = {
        "committed": ~is_last,
        "masked": values(chosen["masked"].fill_null(False)) & ~is_last,
        RATING: np.where(is_last, np.int8(Rating.CORRECTION), logged_ratings(chosen)),
    }
    return Turns(
        with_columns(heads, size=sizes.astype(np.int32), earlier=earlier), with_columns(chosen, **flags)
    )


def _cleaned(block: Turns, steps: Sequence[StepSettings]) -> tuple[Flags, pa.Table]:
    """The conversations whose last turn the steps leave as a target, and what they make of that turn.

    The steps see it in its context. That has been through them already, and so stays as it is stored.
    """
    numbered = replace(block, conversations=with_columns(block.conversations, number=np.arange(len(block))))
    after = apply_steps(as_gathered(numbered, steps), steps)
    after = after.select(after.per_conversation("size") > 0)
    numbers, ends = after.per_conversation("number"), after.offsets[1:] - 1
    is_reply = after.per_turn("role")[ends] == block.per_turn("role")[block.offsets[1:] - 1][numbers]
    is_reply &= ~(after.per_turn("masked") | after.per_turn("committed"))[ends]
    return np.isin(np.arange(len(block)), numbers[is_reply]), after.turns.take(ends[is_reply])


def _with_replies(block: Turns, replies: pa.Table) -> Turns:
    """The block with these in place of what is said in the last turn of each conversation."""
    said = _replaced(block.turns, block.offsets[1:] - 1, replies)
    return replace(block, turns=with_columns(block.turns, **said))


def _replaced(turns: pa.Table, chosen: Ints, replies: pa.Table) -> dict[str, pa.Array]:
    """The columns of what the turns say, with the replies at the chosen indices."""
    origins = np.arange(len(turns))
    origins[chosen] = len(turns) + np.arange(len(replies))
    return {
        name: pa.concat_arrays([whole(turns[name]), whole(replies[name])]).take(origins)
        for name in TEXT_COLUMNS
    }


def _is_last(block: Turns) -> Flags:
    flags: Flags = block.position == block.per_conversation("size")[block.owner] - 1
    return flags


def _without(table: pa.Table, columns: Sequence[str]) -> pa.Table:
    return table.select([name for name in table.column_names if name not in columns])
