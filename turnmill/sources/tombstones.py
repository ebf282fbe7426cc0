"""Keeping out of a commit what `turnmill remove` has taken out of its dataset."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from turnmill.cleaning.calls import chat_openings
from turnmill.cleaning.gather import identities_of
from turnmill.cleaning.steps.step import Read
from turnmill.config import Source
from turnmill.core.arrays import Flags, Hashes, is_among, run_any, values
from turnmill.core.blocks import FIELD_PREFIX, IS_RESENT, Conversations, Role, Rows, has_calls
from turnmill.core.ledger import Count, Ledger, Reject, RemovedCall
from turnmill.core.marks import (
    call_marks,
    chat_marks,
    conversation_marks,
    field_mark,
    field_marks,
    first_phrase_marks,
    id_field_marks,
    id_marks,
    in_place,
    line_marks,
    opening_marks,
    owner_marks,
    spelled,
)
from turnmill.core.originals import value_digests
from turnmill.dataset.catalog import Removals, StoredFile
from turnmill.dataset.chats import lacks_field, reply_paths
from turnmill.dataset.folder import Store
from turnmill.dataset.rejects import RemovedRejects, blanked, field_values, reject_keys, reject_owner_marks
from turnmill.reading.reply_keys import turn_keys


class Tombstones(NamedTuple):
    """The hashes of what was removed, which each newly read block is held against."""

    store: Store
    record: Removals

    @property
    def marks(self) -> Hashes:
        return _load(self.store, self.record.hashes)

    @property
    def _rejects(self) -> RemovedRejects:
        return RemovedRejects(self.marks, self.record.fields)

    def apply(
        self, block: Conversations | Rows, source: Source, wanted: Collection[str]
    ) -> Conversations | Rows:
        """The block as it was read, less what is marked, and less the fields that were read only to tell."""
        turns = block.table if isinstance(block, Rows) else block.turns
        present = (name for name in self.record.fields if name in wanted or _has_any(turns, name))
        block = replace(block, ledger=block.ledger + self._to_follow(block, source))
        block = self.blank_read_rejects(block, [*present])
        extra = [FIELD_PREFIX + name for name in self.record.fields if name not in wanted]
        if isinstance(block, Rows):
            block = self._without_rows(block, source)
            return replace(block, table=_without(block.table, extra))
        with_id, text = conversation_marks(block)
        gone = self._holds(with_id, block.conversations)
        gone |= run_any(self._has_value(block.turns, *self.record.fields), block.offsets) | self._goes_on(
            block
        )
        if has_calls(block):
            gone |= self._is_removed_call(block)
        # An equal text under another id is another conversation, unless the ids are now read differently.
        is_same_setting = is_among(id_field_marks(text, source.fields.id), self.marks)
        gone |= self._holds(line_marks(text, block.conversations), block.conversations) & ~is_same_setting
        counts = dict.fromkeys((Count.CONVERSATIONS, Count.REMOVED_BEFORE), np.count_nonzero(gone))
        removed = _feedback_keys(
            block.turns, source, gone[block.owner], block.conversations.take(block.owner)
        )
        block = replace(block.select(~gone), ledger=block.ledger + removed)
        return replace(block, turns=_without(block.turns, extra), ledger=block.ledger.plus(counts))

    def blank_rejects(self, block: Read) -> Read:
        """The block without the text of the very rejects that were removed, or that quote a removed chat."""
        return _with_blank_rejects(block, lambda reject: self._rejects.quotes(reject, block.source))

    def blank_read_rejects(self, block: Read, fields: Collection[str]) -> Read:
        """The block without the text of rejects that were removed, or that may be a removed person's.

        No mask must have changed them yet. `fields` are those that the block's source is known to have.
        """
        removed = self._rejects
        return _with_blank_rejects(
            self.blank_rejects(block), lambda each: removed.has(each) or removed.may_hide_value(each, fields)
        )

    def _to_follow(self, block: Conversations | Rows, source: Source) -> Ledger:
        """The rejects and calls that name a removed person. The commit erases what belongs with them."""
        named = filter(self._rejects.shows_value, block.ledger.rejects)
        marks = (
            (*reject_owner_marks(each, source.name), *reject_keys(each, source).tolist()) for each in named
        )
        ledger = Ledger(removed=tuple(chain.from_iterable(marks)))
        if isinstance(block, Conversations) and has_calls(block):
            return sum((self._named_calls(block, name) for name in self.record.fields), ledger)
        return ledger

    def _named_calls(self, block: Conversations, field: str) -> Ledger:
        is_named = run_any(self._has_value(block.turns, field), block.offsets)
        if not len(named := block.select(is_named & block.per_conversation("is_call"))):
            return Ledger()
        replies = chat_openings(named) * (named.per_turn("role") == Role.ASSISTANT)
        return Ledger(
            removed=tuple(np.unique(first_phrase_marks(named)).tolist()),
            removed_calls=tuple(RemovedCall(field, path) for path in reply_paths(named, replies)),
        )

    def _without_rows(self, rows: Rows, source: Source) -> Rows:
        """One row that names a removed person is enough for its conversation to go.

        The ledger then has the conversation's marks, by which the commit erases its rows in other blocks.
        """
        table, identities = rows.table, identities_of(rows.table, source)
        is_known = is_among(identities, self.marks) | is_among(row_owner_marks(table, source), self.marks)
        is_named = self._has_value(table, *self.record.fields) & ~is_known
        found = np.union1d(identities[is_named], id_marks(value_digests(table.filter(is_named), "id")))
        gone = is_known | is_among(identities, found)
        gone |= self._holds(values(table["row_digest"].fill_null(0)), table)
        count = np.count_nonzero(gone & values(table["order"].is_valid()))  # the others are media
        ledger = rows.ledger.plus({Count.REMOVED_ROWS: count, Count.RECORDS_USED: -count})
        ledger += _feedback_keys(table, source, gone)
        return replace(rows, table=table.filter(~gone), ledger=ledger + Ledger(removed=tuple(found.tolist())))

    def _holds(self, marks: Hashes, table: pa.Table) -> Flags:
        return is_among(marks, self.marks) | is_among(in_place(marks, table), self.marks)

    def _goes_on(self, block: Conversations) -> Flags:
        """The conversations that are a removed one with more turns. An id alone may be used again."""
        found = is_among(id_marks(value_digests(block.conversations, "id")), self.marks)
        for number in np.flatnonzero(found).tolist():
            found[number] = is_among(opening_marks(block, number), self.marks).any()
        return found

    def _is_removed_call(self, block: Conversations) -> Flags:
        """The calls that were removed, and those that resend a removed chat."""
        openings = chat_openings(block)
        calls = block.conversations.select(["request_id", "shard", "record"]).take(block.owner)
        is_removed = self._holds(call_marks(openings, calls), calls)
        is_removed |= block.per_turn(IS_RESENT) & is_among(openings, self.marks)
        for name in self.record.fields:
            is_removed |= (
                is_among(chat_marks(openings, name), self.marks) & lacks_field(block, name)[block.owner]
            )
        return run_any(is_removed, block.offsets)

    def _has_value(self, turns: pa.Table, *fields: str) -> Flags:
        found = np.zeros(len(turns), np.bool_)
        for name in fields:
            if FIELD_PREFIX + name in turns.column_names:
                found |= is_among(field_marks(turns, name), self.marks)
        return found


def _feedback_keys(turns: pa.Table, source: Source, gone: Flags, heads: pa.Table | None = None) -> Ledger:
    """The keys of the turns that are kept out, whose corrections must not stay either."""
    keys = turn_keys(turns.filter(gone), source, heads and heads.filter(gone))["key"]
    return Ledger(removed=tuple(np.unique(keys).tolist()))


def with_original_fields(read: Read, masked: Read, fields: Collection[str]) -> Read:
    """The masked block, whose rejects have the marks of the fields' values that they no longer show."""

    def noted(before: Reject, after: Reject) -> Reject:
        hidden = [
            field_mark(name, value)
            for name in (fields if before.record != after.record else ())
            for value in field_values(before.record, name)
            if value not in field_values(after.record, name)
        ]
        return after._replace(original_fields=after.original_fields or spelled(hidden))

    rejects = tuple(map(noted, read.ledger.rejects, masked.ledger.rejects))
    return replace(masked, ledger=replace(masked.ledger, rejects=rejects))


def row_owner_marks(rows: pa.Table, source: Source) -> Hashes:
    """For each ordered row, the mark that a reject of its conversation gives."""
    shards = rows["shard"] if source.on_clash == "separate" else [""]
    return owner_marks(value_digests(rows, "id"), [source.name], shards)


def _with_blank_rejects(block: Read, must_go: Callable[[Reject], bool]) -> Read:
    rejects = tuple(blanked(each) if each.record and must_go(each) else each for each in block.ledger.rejects)
    return replace(block, ledger=replace(block.ledger, rejects=rejects))


def _has_any(turns: pa.Table, field: str) -> bool:
    name = FIELD_PREFIX + field
    return name in turns.column_names and turns[name].null_count < len(turns)


def _without(table: pa.Table, columns: Collection[str]) -> pa.Table:
    return table.select([name for name in table.column_names if name not in columns])


@lru_cache(maxsize=1)
def _load(store: Store, stored: StoredFile) -> Hashes:
    return np.frombuffer(store.get(stored), np.uint64)
