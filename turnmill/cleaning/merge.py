"""Trimming utterances, and merging those that one speaker says in a row."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.core.arrays import (
    Flags,
    Ints,
    changes,
    offsets_of,
    run_offsets,
    run_sums,
    string_offsets,
    values,
    whole,
)
from turnmill.core.blocks import Conversations, Kind, Role, Turns, label_codes, with_columns
from turnmill.core.ledger import Count
from turnmill.core.strings import WHITE_SPACE, trim


def merge_speaker_turns(block: Conversations) -> Turns:
    """Trim each utterance, drop the empty ones, and join each run by one speaker with spaces."""
    return block if isinstance(block, Turns) else _merge(block, is_counted=False)


def merge_again(block: Turns) -> Turns:
    """Bring back the rules on turns, after something has changed them."""
    return _merge(block, is_counted=True)


def _merge(block: Conversations, is_counted: bool) -> Turns:
    spoken = drop_empty_turns(block)
    opens = ~continues_turn(spoken)
    # What an earlier commit read was counted then.
    new = ~spoken.per_turn("committed")
    empty = block.turns.num_rows - spoken.turns.num_rows
    utterances = empty + np.count_nonzero(new)
    counts = {
        Count.UTTERANCES: 0 if is_counted else utterances,
        Count.EMPTY_UTTERANCES: empty,
        Count.MERGED: np.count_nonzero(new & ~opens),
        Count.TURNS: np.count_nonzero(new & opens) - (utterances if is_counted else 0),
    }
    merged = spoken if opens.all() else _with_turns(spoken, _joined(spoken.turns, opens), opens)
    return Turns(merged.conversations, merged.turns, **block.about(ledger=block.ledger.plus(counts)))


def drop_empty_turns(block: Conversations) -> Conversations:
    text, reasoning = trim(whole(block.turns["text"])), whole(block.turns["reasoning"])
    said = np.diff(string_offsets(text)) > 0
    if reasoning.null_count < len(reasoning):
        reasoning = _null_if_empty(trim(reasoning))
        said |= values(reasoning.is_valid())
    said |= values(block.turns["calls"].is_valid())
    block = replace(block, turns=with_columns(block.turns, text=text, reasoning=reasoning))
    return block if said.all() else keep_turns(block, said)


def keep_turns(block: Conversations, chosen: Flags) -> Conversations:
    return _with_turns(block, block.turns.filter(chosen), chosen)


def continues_turn(block: Conversations) -> Flags:
    """The utterances that merge into the one before."""
    speaker, name = _folded(block.turns["speaker"]), _folded(block.turns["name"])
    mergeable = (
        (speaker >= 0)
        & (block.per_turn("role") != Role.TOOL)
        & values(block.turns["calls"].is_null())
        & (block.per_conversation("kind") == Kind.DIALOGUE)[block.owner]
    )
    continues: Flags = mergeable & ~changes(block.owner, speaker, name, block.per_turn("masked"), mergeable)
    return continues


def _folded(column: pa.ChunkedArray) -> Ints:
    """A number for each label, equal where they are equal trimmed and without case; -1 for none."""
    codes, names = label_codes(column)
    numbers = {"": -1}
    folded = [numbers.setdefault((name or "").strip(WHITE_SPACE).casefold(), len(numbers)) for name in names]
    return np.array([*folded, -1])[codes]


def _joined(turns: pa.Table, opens: Flags) -> pa.Table:
    """One row for each run, which takes what it does not join from its first utterance."""
    offsets = run_offsets(opens)
    rest = turns.drop_columns(["text", "reasoning", "committed"])
    return with_columns(
        pa.table({name: _filtered(whole(rest[name]), opens) for name in rest.column_names}),
        text=_join_runs(whole(turns["text"]), offsets),
        reasoning=_null_if_empty(_join_runs(whole(turns["reasoning"]), offsets)),
        # A turn that has grown since the last commit is a new turn.
        committed=whole(turns["committed"]).take(offsets[1:] - 1),
    ).select(turns.column_names)


def _filtered(column: pa.Array, chosen: Flags) -> pa.Array:
    # Most optional columns are all null, and a slice of those costs nothing.
    return column[: np.count_nonzero(chosen)] if column.null_count == len(column) else column.filter(chosen)


def _join_runs(strings: pa.Array, offsets: Ints) -> pa.Array:
    if strings.null_count == len(strings):
        return strings[: len(offsets) - 1]
    present = np.diff(string_offsets(strings)) > 0
    if not present.all():
        strings, offsets = strings.filter(present), offsets_of(present)[offsets]
    return pc.binary_join(pa.ListArray.from_arrays(offsets.astype(np.int32), strings), " ")


def _null_if_empty(strings: pa.Array) -> pa.Array:
    if strings.null_count == len(strings):
        return strings
    return pc.if_else(pc.equal(strings, ""), None, strings)


def _with_turns(block: Conversations, turns: pa.Table, remaining: Flags) -> Conversations:
    sizes = run_sums(remaining, block.offsets).astype(np.int32)
    return replace(block, conversations=with_columns(block.conversations, size=sizes), turns=turns)
