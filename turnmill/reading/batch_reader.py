"""From batches of records to blocks: through Arrow where they are plain, and otherwise one by one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, tee
from typing import Any

import pyarrow as pa

from turnmill.core.blocks import Conversations, Rows
from turnmill.core.errors import ShardError
from turnmill.core.ledger import LEFT_OUT_AS, Count
from turnmill.reading.detection.decision import Attempt, Decision, attempt
from turnmill.reading.formats.batches import Batch, ValueBatch
from turnmill.reading.layouts.building import Conversation, Item, blocks_of
from turnmill.reading.layouts.columns import NeedsPythonError, read_columns
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.rows import filled_down, group_rows, rows_of_columns, rows_of_items
from turnmill.reading.layouts.trees import read_linked_rows
from turnmill.reading.presets.applying import is_of_whole_file
from turnmill.reading.problems import FileError, LeftOut, MismatchError, Reason, RecordError
from turnmill.reading.shards import Shard

_RECORDS_AT_ONCE = 1 << 13


class BatchReader:
    def __init__(self, decision: Decision) -> None:
        self.decision = decision
        self._last_type: pa.DataType | None = None
        self._is_worth_cutting = True  # until Arrow has refused every piece of a batch

    def blocks(
        self, batches: Callable[[], Iterator[Batch]], shard: Shard, layout: Layout
    ) -> Iterator[Conversations | Rows]:
        """The blocks of one shard's batches, which may be asked for twice. They start with `layout`."""
        if layout.is_linked:
            return blocks_of(read_linked_rows(batches(), shard, layout), layout)

        def read() -> Iterator[Any]:
            for batch in _filled_down(batches(), layout) if layout.fill_down else batches():
                yield from self._blocks_of(batch, layout)

        return group_rows(read, layout) if layout.groups_rows else read()

    def _blocks_of(self, batch: Batch, layout: Layout) -> Iterator[Conversations | Rows]:
        if (block := self._by_arrow(batch, layout)) is not None:
            self._is_worth_cutting = True
            yield block
        elif self._is_worth_cutting and (pieces := batch.pieces()):
            self._is_worth_cutting = False
            for piece in pieces:
                block = self._by_arrow(piece, layout)
                self._is_worth_cutting |= block is not None
                yield from self._by_python(piece, layout) if block is None else [block]
        else:
            yield from self._by_python(batch, layout)

    def _by_python(self, batch: Batch, layout: Layout) -> Iterator[Conversations | Rows]:
        numbered, rejects = enumerate(batch.values()), batch.rejects
        while (some := dict(islice(numbered, _RECORDS_AT_ONCE))) or rejects:
            # Each layout of rows gives a block of its own. All other records keep their order in one.
            groups: dict[int, list[tuple[int, Attempt]]] = defaultdict(list)
            for index, tried in zip(some, self._attempts([*some.values()], layout), strict=True):
                groups[id(tried.layout) if tried.layout.name == "rows" else 0].append((index, tried))
            for group in groups.values() or [[]]:
                own = group[0][1].layout if group else layout
                found = (self._items(index, some[index], tried, batch) for index, tried in group)
                items = chain(rejects, chain.from_iterable(found))
                yield from [rows_of_items(items, batch, own)] if own.name == "rows" else blocks_of(items, own)
                rejects = []

    def _by_arrow(self, batch: Batch, layout: Layout) -> Conversations | Rows | None:
        layouts = self.decision.layouts
        if not layouts or any(each.preset for each in layouts):
            return None
        layout = layouts[0] if layout is self.decision.placeholder else layout
        if (records := batch.columns(self._last_type)) is not None:
            self._last_type = records.type
            # Python can tell which record a problem is in.
            with suppress(NeedsPythonError, RecordError, FileError):
                return (rows_of_columns if layout.name == "rows" else read_columns)(records, batch, layout)
        return None

    def _attempts(self, records: Sequence[Any], layout: Layout) -> list[Attempt]:
        if not (layout.needs_whole_file or is_of_whole_file(layout)):
            return [_unless_of_whole_file(each, layout) for each in self.decision.attempts(records)]
        found = [attempt(record, [layout], layout) for record in records]
        for _, error in found if layout.groups_rows else ():
            if isinstance(error, MismatchError) and error.reason == Reason.OTHER_FIELDS:
                raise FileError(
                    f"has a row that could be ordered: {error.detail}. Fill that in everywhere, or set "
                    "`fields.order: []` to keep the order of the file."
                )
        return found

    def _items(self, index: int, record: Any, tried: Attempt, batch: Batch) -> Iterator[Item]:
        """A record's conversations and counts, or its reject."""
        (layout, found), key = tried, batch.keys[index] if batch.keys else None
        shard, number = batch.shard(index), int(batch.numbers[index])
        if isinstance(found, FileError):
            if not self.decision.is_stream:  # which no one message may stop
                raise ShardError(shard.path, f"{found} See record {number}.") from found
            found = RecordError(Reason.UNUSABLE, f"it {found}")
        if isinstance(found, RecordError):
            yield batch.reject(index, found, layout.id_of(record, key))
            if found.reason == Reason.MEDIA and layout.name == "rows":
                yield Conversation([], record=record, index=index, is_media=True)
            return
        outcome = Count.EMPTY_ROWS
        for each in found:
            if isinstance(each, LeftOut):
                outcome = Count.LEFT_OUT if outcome == Count.EMPTY_ROWS else outcome
                yield LEFT_OUT_AS + (f"{each} {shard.name}" if each == LeftOut.STRAY_FILE else each)
                continue
            if not layout.preset:
                each.record = record
            if each.id is None or layout.given.id:
                each.id = layout.id_of(each.record, key)
            each.shard, each.number, each.index, outcome = shard.name, number, index, Count.RECORDS_USED
            yield each
        yield outcome


def _unless_of_whole_file(tried: Attempt, layout: Layout) -> Attempt:
    """A layout that needs a whole file cannot read some records of a file that has another."""
    if not tried.layout.needs_whole_file:
        return tried
    detail = "it is an utterance with no order, unlike most of its file's first records"
    is_error = isinstance(tried.found, RecordError)
    return Attempt(layout, tried.found if is_error else RecordError(Reason.OTHER_FIELDS, detail))


def _filled_down(batches: Iterable[Batch], layout: Layout) -> Iterator[Batch]:
    batches, again = tee(batches)
    rows = filled_down((row for batch in again for row in batch.values()), layout)
    for batch in batches:
        records = list(islice(rows, len(batch)))
        yield ValueBatch(shards=batch.shards, numbers=batch.numbers, records=records, rejects=batch.rejects)
