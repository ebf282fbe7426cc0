"""Keeping out of a commit what `turnmill remove` has taken out of its dataset."""

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from turnmill.cleaning.gather import identities_of
from turnmill.cleaning.steps.step import Read
from turnmill.config import Source
from turnmill.core.arrays import Flags, Hashes, run_any, values
from turnmill.core.blocks import FIELD_PREFIX, Conversations, Rows
from turnmill.core.ledger import Count, Reject
from turnmill.core.marks import (
    conversation_marks,
    field_marks,
    id_marks,
    in_place,
    is_marked,
    opening_marks,
    reject_marks,
)
from turnmill.core.originals import value_digests
from turnmill.dataset.catalog import Removals, StoredFile
from turnmill.dataset.folder import Store

REMOVED_DETAIL = "turnmill remove has erased its text"


class Tombstones(NamedTuple):
    """The hashes of what was removed, which each newly read block is held against."""

    store: Store
    record: Removals

    @property
    def marks(self) -> Hashes:
        return _load(self.store, self.record.hashes)

    def apply(
        self, block: Conversations | Rows, source: Source, wanted: Collection[str]
    ) -> Conversations | Rows:
        """The block as it was read, less what is marked, and less the fields that were read only to tell."""
        block = self.blank_rejects(block)  # before a mask changes their text
        extra = [FIELD_PREFIX + name for name in self.record.fields if name not in wanted]
        if isinstance(block, Rows):
            identities = identities_of(block.table, source)
            gone = self._holds(values(block.table["row_digest"].fill_null(0)), block.table)
            gone |= is_marked(identities, self.marks) | np.isin(
                identities, identities[self._has_value(block.table)]
            )
            count = np.count_nonzero(gone & values(block.table["order"].is_valid()))  # the others are media
            counts = {Count.REMOVED_ROWS: count, Count.RECORDS_USED: -count}
            table = _without(block.table.filter(~gone), extra)
            return replace(block, table=table, ledger=block.ledger.plus(counts))
        gone = self._holds(conversation_marks(block), block.conversations)
        gone |= run_any(self._has_value(block.turns), block.offsets) | self._goes_on(block)
        counts = dict.fromkeys((Count.CONVERSATIONS, Count.REMOVED_BEFORE), np.count_nonzero(gone))
        block = block.select(~gone)
        return replace(block, turns=_without(block.turns, extra), ledger=block.ledger.plus(counts))

    def blank_rejects(self, block: Read) -> Read:
        def blanked(reject: Reject) -> Reject:
            marks = reject_marks(reject.record, block.source, reject.shard, reject.line)
            if reject.record and is_marked(marks, self.marks).any():
                return reject._replace(detail=REMOVED_DETAIL, record="", conversation_id=None)
            return reject

        rejects = tuple(map(blanked, block.ledger.rejects))
        return replace(block, ledger=replace(block.ledger, rejects=rejects))

    def _holds(self, marks: Hashes, table: pa.Table) -> Flags:
        return is_marked(marks, self.marks) | is_marked(in_place(marks, table), self.marks)

    def _goes_on(self, block: Conversations) -> Flags:
        """The conversations that are a removed one with more turns. An id alone may be used again."""
        found = is_marked(id_marks(value_digests(block.conversations, "id")), self.marks)
        for number in np.flatnonzero(found).tolist():
            found[number] = is_marked(opening_marks(block, number), self.marks).any()
        return found

    def _has_value(self, turns: pa.Table) -> Flags:
        found = np.zeros(len(turns), np.bool_)
        for name in self.record.fields:
            if FIELD_PREFIX + name in turns.column_names:
                found |= is_marked(field_marks(turns, name), self.marks)
        return found


def _without(table: pa.Table, columns: Collection[str]) -> pa.Table:
    return table.select([name for name in table.column_names if name not in columns])


@lru_cache(maxsize=1)
def _load(store: Store, stored: StoredFile) -> Hashes:
    return np.frombuffer(store.get(stored), np.uint64)
