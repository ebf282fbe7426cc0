"""A look at the start of a source: how it is read, and what it gives."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from turnmill.cleaning.calls import join_alone
from turnmill.cleaning.gather import gather_alone
from turnmill.cleaning.steps import apply_on_read, apply_steps
from turnmill.cleaning.turns import is_said, keep_turns, turn_texts
from turnmill.commit.source_checks import describe_yield
from turnmill.config import Config, Fields, Reading, Source
from turnmill.core.arrays import string_offsets, values
from turnmill.core.blocks import FIELD_PREFIX, Conversations, Rating, Role
from turnmill.core.errors import TurnmillError, UsageError
from turnmill.core.ledger import Ledger
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.feedback import ratings_of_scores
from turnmill.episodes.accumulate import accumulate_episodes
from turnmill.episodes.columns import episode_table
from turnmill.reading.deciding import decided, field_names
from turnmill.reading.detection.decision import Decision
from turnmill.reading.formats.batches import Batch
from turnmill.reading.formats.json_files import JsonDocument
from turnmill.reading.opening import OpenShard, SideFile, open_with
from turnmill.reading.problems import blaming
from turnmill.reading.reply_keys import may_be_named, turn_keys
from turnmill.reading.shards import Shard, Span
from turnmill.reading.spans import read_batches
from turnmill.reading.values import spelled
from turnmill.sources.changes import Listing, list_shards
from turnmill.sources.feedback_reader import feedback_rows
from turnmill.storage.files import Files

_RECORDS = 2_000
_BATCHES = 4
# Of the first conversations, this many are tokenized, or fewer if they have these bytes.
_TOKENIZED, _TOKENIZED_BYTES = 200, 300_000
SHOWN_TURNS = 12


class Speaker(NamedTuple):
    name: str | None
    role: Role


class FeedbackPreview(NamedTuple):
    """The first rows of a source's feedback."""

    shards: Sequence[Shard]
    counts: Counter[str]  # those of their ledger, of each rating, and of the `matched` ones


@dataclass(frozen=True)
class Preview:
    shard: Shard
    files: int
    format: str
    source: Source  # with what was decided written out
    readings: tuple[Reading, ...]
    ledger: Ledger  # of the records that were looked at
    speakers: Counter[Speaker]  # their utterances
    length: int  # of the first conversation, in merged turns
    turns: list[tuple[Speaker, str]]  # the first of them
    episodes: list[dict[str, Any]]  # those that these turns give
    fields: list[str]  # those that `keep` and the steps can name
    losses: list[str]  # among the episodes of the first conversations, under the config's own settings
    feedback: FeedbackPreview | None


def preview_source(source: Source, config: Config, files: Files) -> Preview:
    """Decides as a run would, and then reads the start of the first file that has records."""
    listing, wanted = list_shards(config.sources, files, config.output), config.wanted(source)
    shards = listing[source.name]
    decision = Decision(decided(source, shards, files, wanted), wanted)
    if not (first_read := first_block(decision, shards, files)):
        problem = "holds only empty files" if shards else "matches no data file"
        raise TurnmillError(f"{', '.join(source.path)} {problem}. Check the path.")
    shard, opened, block = first_read
    steps = (*source.steps, *config.steps)
    block = apply_on_read(block, steps)
    merged = apply_steps(block, steps)
    first = _first_conversation(merged)
    shown = keep_turns(first, first.position < SHOWN_TURNS)
    return Preview(
        shard=shard,
        files=len(shards),
        format=opened.format.name,
        source=_spelled_out(source, decision.readings, opened),
        readings=decision.readings,
        ledger=merged.ledger,
        speakers=Counter(_speakers(block)),
        length=first.turns.num_rows,
        turns=list(zip(_speakers(shown), turn_texts(shown.turns).to_pylist(), strict=True)),
        episodes=_episodes(shown, config),
        fields=field_names(opened, decision),
        losses=_losses(merged, config),
        feedback=_feedback(decision.source, listing, merged, files),
    )


def _feedback(source: Source, listing: Listing, block: Conversations, files: Files) -> FeedbackPreview | None:
    """A row is matched if it names a turn of this block, which is only the start of the logs."""
    if not (source.feedback and source.feedback_files):
        return None
    keys = turn_keys(block.turns, source, block.conversations.take(block.owner))["key"]
    if source.feedback.key and not len(keys):
        fields = " and ".join(map(repr, source.feedback.key.values()))
        raise UsageError(
            f"The first records of source {source.name!r} lack {fields}, which `feedback.key` names."
        )
    shards = listing[source.feedback_files.name]
    spans = [Span(each, 0, each.size, 1) for each in shards]
    if (rows := next(feedback_rows(spans, source, (), files, None), None)) is None:
        return FeedbackPreview(shards, Counter())
    ratings = ratings_of_scores(rows.table, source.feedback.good_from)
    found = {
        "good": ratings == Rating.GOOD,
        "bad": ratings == Rating.BAD,
        "corrected": is_said(rows.table),
        "matched": np.isin(values(rows.table["key"]), keys),
    }
    return FeedbackPreview(
        shards, rows.ledger.counts + Counter({name: int(each.sum()) for name, each in found.items()})
    )


def require_stored_keys(config: Config, catalog: Catalog, listing: Listing, files: Files) -> None:
    """Refuse a new `feedback.key` for which the stored ids would stand in, if the logs show them to differ.

    A dataset does not record which field its ids came from, and a record may have several that look like one.
    """
    for source in config.sources:
        record = catalog.sources.get(source.name)
        if not (source.feedback and record and record.counts):
            continue
        known = {*record.fields, *(record.source.feedback.log_fields if record.source.feedback else ())}
        if not (unread := [name for name in source.feedback.key.values() if name not in known]):
            continue
        decision = Decision(record.as_read(source), config.wanted(source))
        if not (first_read := first_block(decision, listing.get(source.name, ()), files)):
            continue
        block = first_read[-1]
        turns, heads = (
            each.filter(may_be_named(block)) for each in (block.turns, block.conversations.take(block.owner))
        )
        stored = turns.drop_columns([FIELD_PREFIX + name for name in unread])
        as_logged, as_stored = (turn_keys(each, decision.source, heads) for each in (turns, stored))
        if not np.array_equal(as_logged, as_stored):
            raise UsageError(
                f"Source {source.name!r} was read without {unread[0]!r}, which `feedback.key` names, and the "
                f"ids in {config.output} came from another field. Read the logs again with --overwrite."
            )


def first_block(
    decision: Decision, shards: Sequence[Shard], files: Files
) -> tuple[Shard, OpenShard, Conversations] | None:
    """The first of the files that has records, and the conversations at its start."""
    for shard in shards:
        opened = open_with(decision, shard, files)
        if opened and (block := _start_of(opened, decision)) is not None:
            return shard, opened, block
    return None


def _start_of(opened: OpenShard, decision: Decision) -> Conversations | None:
    shard, batches = opened.file.shard, list[Batch]()
    with blaming(shard.path):
        for batch in () if isinstance(opened.format, SideFile) else opened.format.first_batches(shard):
            batches += [batch] if len(batch) or batch.rejects else []
            if len(batches) == _BATCHES or sum(map(len, batches)) >= _RECORDS:
                break
    block = next(read_batches(batches, decision, opened.layout), None) if batches else None
    if isinstance(block, Conversations):
        return join_alone(block)
    return gather_alone(block, decision.source) if block else None


def _first_conversation(block: Conversations) -> Conversations:
    """The first to begin, of those that are long enough to show something."""
    sizes = block.per_conversation("size")
    candidates = np.flatnonzero(sizes >= min(2, sizes.max(initial=0)))
    # A chat that is joined from calls stands where its last call was logged, but its turns know their own.
    if "record" in block.turns.column_names:
        records = values(block.turns["record"].fill_null(np.iinfo(np.int64).max))
        starts = np.full(len(block), np.iinfo(np.int64).max)
        np.minimum.at(starts, block.owner, records)
        candidates = candidates[np.argsort(starts[candidates], kind="stable")]
    return block.select(np.isin(np.arange(len(block)), candidates[:1]))


def _speakers(block: Conversations) -> list[Speaker]:
    roles = list(Role)
    named = zip(block.turns["speaker"].to_pylist(), values(block.turns["role"]).tolist(), strict=True)
    return [Speaker(name, roles[role]) for name, role in named]


def _episodes(block: Conversations, config: Config) -> list[dict[str, Any]]:
    """The block's episodes in the config's format, with no token limit and no dedupe."""
    settings = config.episodes.model_copy(update={"min_turns": 1, "tokenizer": None})
    try:
        return list(episode_table(accumulate_episodes(block, settings, config.split)).to_pylist())
    except TurnmillError:
        return []  # the losses say why a run would stop


def _losses(block: Conversations, config: Config) -> list[str]:
    if config.episodes.tokenizer:
        before = string_offsets(turn_texts(block.turns))[block.offsets[:-1]]
        block = block.select((np.arange(len(block)) < _TOKENIZED) & (before < _TOKENIZED_BYTES))
    try:
        return describe_yield(accumulate_episodes(block, config.episodes, config.split))
    except TurnmillError as error:
        return [f"A run would stop. {error}"]


def _spelled_out(source: Source, readings: tuple[Reading, ...], opened: OpenShard) -> Source:
    """The source with settings that give the same decision: its own for one shape, and a list for several."""
    if len(readings) != 1:
        return source.model_copy(update={"readings": readings})
    (reading,), form = readings, opened.format
    records = spelled(form.arrangement.path) if isinstance(form, JsonDocument) and not reading.preset else ""
    fields = source.fields.model_dump(exclude_none=True) | reading.fields.model_dump(exclude_none=True)
    given: dict[str, object] = {"fields": Fields.parse({"records": records or None} | fields), "readings": ()}
    given["history"] = source.history
    return source.model_copy(update=dict(reading) | given | {"ignore": (*source.ignore, *reading.ignore)})
