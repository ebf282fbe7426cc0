"""A dataset's own store as the input of a rebuild: cut into parts, and read in the order of a fresh build."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from turnmill.cleaning.rejected import with_changed_turns
from turnmill.cleaning.row_rules import count_of_row_reject
from turnmill.config import Source
from turnmill.core import tuning
from turnmill.core.arrays import Ints, changes, ranges, run_offsets, values
from turnmill.core.blocks import (
    CONVERSATION_SCHEMA,
    FIELD_PREFIX,
    MERGED_KEYS,
    RATING,
    READ_KEYS,
    REJECTED,
    TURN_SCHEMA,
    Conversations,
    Role,
    Rows,
    Turns,
    label_codes,
    stacked,
    with_columns,
)
from turnmill.core.ledger import REFUSED, TOO_LONG, Count, Ledger, count_of_reason
from turnmill.core.marks import MARK, TEXT_MARK
from turnmill.core.originals import CALL_COLUMNS, ORIGINAL_ID, ORIGINAL_PREFIX, has_value
from turnmill.dataset.blocks import load_block, load_tables
from turnmill.dataset.catalog import BlockRecord, Catalog, FeedbackRecord, RowsRecord, StoredFile
from turnmill.dataset.feedback import load_feedback
from turnmill.dataset.folder import Store
from turnmill.dataset.rejects import as_reject, load_rejects
from turnmill.dataset.scan import scan
from turnmill.episodes.block import Episodes
from turnmill.episodes.formats import as_merged
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.targets import count_outcomes
from turnmill.reading.layouts.layout import role_key
from turnmill.sources.shard_records import all_shards

# A conversation's place in reading order packs the rank of its shard and its record.
_RECORD_BITS = 40
_PLACE_COLUMNS = ("source", "shard", "record", "identity", "is_copy")


class StoredRange(NamedTuple):
    """A source's whole conversations from one place in reading order up to another."""

    blocks: tuple[BlockRecord, ...]
    ranks: dict[str, int]  # of the shards that those blocks have
    start: int
    stop: int


class StoredPart(NamedTuple):
    store: Store
    content: (
        StoredRange | RowsRecord | FeedbackRecord | tuple[StoredFile, ...]
    )  # the last are files of rejects
    steps_done: int  # of the source's, which its stored conversations have been through
    has_rows: bool  # then all its turns and conversations are counted again
    has_new_steps: bool
    new_roles: dict[str, str]

    @property
    def is_rows(self) -> bool:
        return isinstance(self.content, RowsRecord)

    def read(self, source: Source, wanted: Sequence[str]) -> Iterator[Conversations | Rows]:
        if isinstance(self.content, StoredRange):
            yield self._conversations(self.content, source, wanted)
        elif isinstance(self.content, RowsRecord):
            rows = load_tables(self.store, self.content.file)["rows"]
            yield Rows(self._with_roles(rows.select(_without_fields(rows.column_names, wanted))), source.name)
        elif isinstance(self.content, FeedbackRecord):
            yield Rows(
                load_feedback(self.store, self.content), source.name, Ledger().plus(self.content.counts)
            )
        else:
            for stored in self.content:
                yield Conversations.empty(source=source.name, ledger=self._rejects(stored, source.name))

    def _conversations(
        self, wanted_range: StoredRange, source: Source, wanted: Sequence[str]
    ) -> Conversations:
        blocks, places = [], []
        for record in wanted_range.blocks:
            block = load_block(self.store, record)
            own = _places(block, source.name, wanted_range.ranks)
            chosen = (own >= wanted_range.start) & (own < wanted_range.stop)
            blocks.append(block.select(chosen))
            places.append(own[chosen])
        block = _in_order(blocks, np.concatenate(places))

        merged = as_input(block, wanted)
        heads = with_columns(merged.conversations, validation=pa.nulls(len(merged), pa.bool_()))
        turns = self._with_roles(merged.turns)
        if self.has_rows:
            return Conversations(heads, turns, source.name, steps_done=self.steps_done)
        counts = count_outcomes(block, ~block.has_outcome(Outcome.CONTEXT)) | {
            Count.CONVERSATIONS: len(block)
        }
        taken_back = merged.ledger.plus({name: -count for name, count in counts.items()})
        return Turns(heads, turns, source.name, taken_back, steps_done=self.steps_done)

    def _rejects(self, stored: StoredFile, source: str) -> Ledger:
        """The rejects that the rebuild will not come upon again."""
        rejects, counts = [], Counter[str]()
        for line in load_rejects(self.store, stored):
            if line["source"] != source or (reject := as_reject(line)).reason in (TOO_LONG, REFUSED):
                continue
            if count := count_of_row_reject(reject):
                counts.update({count: -1, Count.RECORDS_USED: 1} if count != Count.LATE else {})
            elif not count_of_reason(reject.reason):
                rejects.append(reject)
            elif not self.has_rows:
                # The new steps cannot be applied to what it quotes.
                rejects.append(reject._replace(record="") if self.has_new_steps else reject)
        return Ledger().plus(counts, rejects)

    def _with_roles(self, turns: pa.Table) -> pa.Table:
        if not self.new_roles:
            return turns
        if REJECTED in turns.column_names:
            turns = with_columns(turns, **{REJECTED: with_changed_turns(turns[REJECTED], self._with_roles)})
        roles = {role_key(speaker): Role[role.upper()] for speaker, role in self.new_roles.items()}
        codes, names = label_codes(turns["speaker"])
        mapped = np.array([*(roles.get(role_key(name), -1) for name in names), -1], np.int8)[codes]
        return with_columns(turns, role=np.where(mapped < 0, values(turns["role"].fill_null(0)), mapped))


def as_input(block: Episodes, wanted: Sequence[str]) -> Conversations:
    """A stored block without all that was decided about its episodes, and with the wanted fields only."""
    merged, known = as_merged(block), {*CONVERSATION_SCHEMA.names, ORIGINAL_ID, MARK, TEXT_MARK, READ_KEYS}
    heads = merged.conversations.select([name for name in merged.conversations.column_names if name in known])
    fields = [
        name
        for name in block.turns.column_names
        if _field_of(name) in wanted or name in (RATING, REJECTED, MERGED_KEYS, *CALL_COLUMNS)
    ]
    return replace(merged, conversations=heads, turns=merged.turns.select([*TURN_SCHEMA.names, *fields]))


def stored_contents(
    store: Store, catalog: Catalog, source: str
) -> Iterator[StoredRange | RowsRecord | tuple[StoredFile, ...]]:
    """All that the store has of a source."""
    yield tuple(each for each in catalog.rejects if store.files.stat(store.path(each.path)))  # unless lost
    yield from (record for record in catalog.rows if record.source == source)
    yield from _ranges(store, catalog, source)


def _ranges(store: Store, catalog: Catalog, source: str) -> Iterator[StoredRange]:
    """Blocks that were made together, as training and validation are, come together again."""
    shards = sorted((each.path, each.name) for each in all_shards(store, catalog) if each.source == source)
    ranks = {name: rank for rank, (_, name) in enumerate(shards)}
    runs, names = [], defaultdict[int, dict[str, int]](dict)

    def has_source(record: BlockRecord) -> bool:
        return any(tally.source == source for tally in record.tallies)

    for each in scan(store, catalog, lambda each: each, _PLACE_COLUMNS, only=has_source):
        labels = label_codes(each.block.conversations["shard"])[1]
        names[each.number] = {name: ranks.setdefault(name, len(ranks)) for name in labels}
        places = np.sort(_places(each.block, source, ranks))
        places = places[places >= 0]
        for first, stop in pairwise(run_offsets(changes(places >> _RECORD_BITS))):
            weight = each.record.weight * (stop - first) / len(each.block)
            runs.append((int(places[first]), int(places[stop - 1]), each.number, weight))

    start, weight, members = 0, 0.0, dict[int, int]()  # of each block in the range, its last place so far
    for first, last, number, size in [*sorted(runs), (np.iinfo(np.int64).max, 0, -1, 0)]:
        is_gap = number not in members and all(end < first for end in members.values())
        if members and (number < 0 or weight > (tuning.PART_BYTES // 8 if is_gap else 2 * tuning.PART_BYTES)):
            own = {name: rank for member in members for name, rank in names[member].items()}
            yield StoredRange(tuple(catalog.blocks[member] for member in sorted(members)), own, start, first)
            members = {member: end for member, end in members.items() if end >= first}
            start, weight = first, 0.0
        members[number], weight = last, weight + size


def _places(block: Episodes, source: str, ranks: dict[str, int]) -> Ints:
    """Each conversation's place in reading order.

    It is -1 for another source's conversation, and for one that is erased, a copy, or made of stored rows.
    """
    heads = block.conversations
    is_read = has_value(heads, "source", source) & block.is_set("record")
    is_read &= ~block.is_set("identity", "is_copy")
    codes, names = label_codes(heads["shard"])
    rank = np.array([*(ranks[name] for name in names), 0], np.int64)[codes]
    return np.where(is_read, (rank << _RECORD_BITS) + block.per_conversation("record"), -1)


def _in_order(blocks: Sequence[Episodes], places: Ints) -> Episodes:
    joined = Episodes(
        stacked([each.conversations for each in blocks]), stacked([each.turns for each in blocks])
    )
    if len(blocks) == 1 or not len(places):
        return joined
    order = np.argsort(places, kind="stable")
    turns = ranges(joined.offsets[order], np.diff(joined.offsets)[order])
    return replace(joined, conversations=joined.conversations.take(order), turns=joined.turns.take(turns))


def _field_of(column: str) -> str | None:
    name = column.removeprefix(ORIGINAL_PREFIX)
    return name.removeprefix(FIELD_PREFIX) if name.startswith(FIELD_PREFIX) else None


def _without_fields(columns: Sequence[str], wanted: Sequence[str]) -> list[str]:
    return [name for name in columns if _field_of(name) in (None, *wanted)]
