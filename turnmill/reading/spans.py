"""Reading spans of files, or users' own records, into blocks: through Arrow where the records are plain."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, islice, tee
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from turnmill.config import Source
from turnmill.core.blocks import Conversations, Rows, stacked
from turnmill.core.errors import ShardError
from turnmill.core.ledger import LEFT_OUT_AS, Count, Ledger
from turnmill.core.limits import BATCH_BYTES, BLOCK_BYTES, MAX_HOPELESS_REJECTS, REJECT_CHARACTERS
from turnmill.core.marks import field_mark, spelled
from turnmill.reading.detection.decision import Attempt, Decision, attempt, may_have_rows
from turnmill.reading.formats.batches import Batch, ValueBatch
from turnmill.reading.formats.json_files import JsonBatch, JsonDocument, JsonLines
from turnmill.reading.layouts.building import Conversation, Item, blocks_of, fields_in
from turnmill.reading.layouts.columns import NeedsPythonError, read_columns
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.rows import filled_down, group_rows, rows_of_columns, rows_of_items
from turnmill.reading.layouts.trees import read_linked_rows
from turnmill.reading.opening import open_with
from turnmill.reading.preset_reader import is_of_whole_file
from turnmill.reading.problems import (
    AmbiguityError,
    FileError,
    LeftOut,
    MismatchError,
    Reason,
    RecordError,
    blaming,
)
from turnmill.reading.reply_keys import keys_in_records
from turnmill.reading.shards import Shard, Span
from turnmill.reading.user_records import batch_of, converted
from turnmill.storage.files import Files

_Blocks = Iterator[Conversations | Rows]
_T = TypeVar("_T")


class _Part(NamedTuple):
    """One span, or several small files."""

    shard: Shard
    layout: Layout
    batches: Callable[[], Iterator[Batch]]
    small: Sequence[JsonBatch] = ()  # all the records of each small JSON file


def read_spans(spans: Sequence[Span], source: Source, wanted: Sequence[str], files: Files) -> _Blocks:
    """Blocks in reading order, with small files packed together. `wanted` are the fields to keep."""
    decision = Decision(source, wanted)
    decision.can_gather = may_have_rows(source)
    return joined_blocks(_read(_joined_files(_parts(spans, decision, files)), decision))


def read_records(records: Sequence[object], source: Source, wanted: Sequence[str], name: str) -> _Blocks:
    """The blocks of Python values, as if they were the records of a file of this name."""
    return read_batches([batch_of(records, name)], Decision(source, wanted, in_files=False))


def read_batches(batches: Sequence[Batch], decision: Decision, layout: Layout | None = None) -> _Blocks:
    """The blocks of some batches of one shard."""
    reader, layout = decision.source.reader, layout or decision.placeholder
    part = _Part(batches[0].shards[0], layout, lambda: (converted(batch, reader) for batch in batches))
    return joined_blocks(_read([part], decision))


def _parts(spans: Sequence[Span], decision: Decision, files: Files) -> Iterator[_Part]:
    for span in spans:
        start = span.stretch[0] if span.stretch else span.start
        if (opened := open_with(decision, span.shard, files, checks_order=not start)) is None:
            continue
        part = _Part(span.shard, opened.layout, partial(opened.batches, span))
        is_small = isinstance(opened.format, JsonLines | JsonDocument) and opened.file.is_small
        if is_small and not (opened.layout.needs_whole_file or decision.source.reader):
            with blaming(span.shard.path):
                match list(part.batches()):
                    case [JsonBatch(keys=None) as batch]:
                        part = part._replace(small=[batch])
        yield part


def _joined_files(parts: Iterable[_Part]) -> Iterator[_Part]:
    """A call to Arrow costs more than a small file does, so those of one layout share it."""
    for key, run in groupby(parts, lambda part: part.small and (part.layout, part.small[0].is_document)):
        if not key:
            yield from run
            continue
        for some in _bounded((part.small[0] for part in run), lambda batch: len(batch.data), BATCH_BYTES):
            yield _Part(some[0].shards[0], key[0], [JsonBatch.joined(some)].__iter__, some)


def _read(parts: Iterable[_Part], decision: Decision) -> _Blocks:
    reader = _BatchReader(decision)
    for part in parts:
        counts: Counter[str] = Counter()
        with blaming(part.shard.path):
            for number, block in enumerate(reader.blocks(part.batches, part.shard, part.layout)):
                counts.update(block.ledger.counts)
                _refuse_mostly_malformed(counts, block.ledger, decision.source)
                records = [(part.shard.name, block.ledger.counts[Count.RECORDS])]
                if part.small:  # which are all counted in their first block
                    records = [(each.shards[0].name, len(each)) for each in part.small if not number]
                readings = tuple(each.as_typed() for each in decision.readings)
                yield replace(block, ledger=replace(block.ledger, records=tuple(records), readings=readings))


def _refuse_mostly_malformed(counts: Counter[str], last: Ledger, source: Source) -> None:
    """Stop early, so that a large file of the wrong kind is not read to its end."""
    allowed = max(MAX_HOPELESS_REJECTS, max(0.5, source.max_rejected) * counts[Count.RECORDS])
    if counts[Count.MALFORMED] > allowed and last.rejects:
        reject = last.rejects[-1]
        raise FileError(
            f"has far more malformed records than `max_rejected` allows, such as on line {reject.line}: "
            f"{reject.reason}: {reject.detail}."
        )


def joined_blocks(blocks: _Blocks) -> _Blocks:
    """Small blocks as ones that are worth passing between stages."""
    for kind, run in groupby(blocks, type):
        for some in _bounded(run, _weight, BLOCK_BYTES):
            tables = map(stacked, zip(*map(_tables, some), strict=True))
            yield kind(*tables, source=some[0].source, ledger=sum((each.ledger for each in some), Ledger()))


def _tables(block: Conversations | Rows) -> list[Any]:
    return [block.table] if isinstance(block, Rows) else [block.conversations, block.turns]


def _weight(block: Conversations | Rows) -> int:
    filled = (each for table in _tables(block) for each in table.columns if each.null_count < len(each))
    rejects = sum(len(reject.record) + 200 for reject in block.ledger.rejects)
    return int(sum(each.nbytes for each in filled)) + rejects


def _bounded(items: Iterable[_T], weight: Callable[[_T], int], limit: int) -> Iterator[list[_T]]:
    """Consecutive items that together weigh at most `limit`, or a single heavier one."""
    held, total = list[_T](), 0
    for item in items:
        size = weight(item)
        if held and total + size > limit:
            yield held
            held, total = [], 0
        held.append(item)
        total += size
    if held:
        yield held


_RECORDS_AT_ONCE = 1 << 13


class _BatchReader:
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
            attempts = dict(zip(some, self._attempts([*some.values()], layout), strict=True))
            unread = {
                i: (some[i], own) for i, (own, found) in attempts.items() if isinstance(found, Exception)
            }
            keys = dict(zip(unread, keys_in_records([*unread.values()], self.decision.source), strict=True))
            for index, tried in attempts.items():
                groups[id(tried.layout) if tried.layout.name == "rows" else 0].append((index, tried))
            for group in groups.values() or [[]]:
                own = group[0][1].layout if group else layout
                found = (self._items(index, some[index], tried, batch, keys) for index, tried in group)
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

    def _items(
        self, index: int, record: Any, tried: Attempt, batch: Batch, reply_keys: Mapping[int, str]
    ) -> Iterator[Item]:
        """A record's conversations and counts, or its reject, which gets its `reply_keys`."""
        (layout, found), key = tried, batch.keys[index] if batch.keys else None
        shard, number = batch.shard(index), int(batch.numbers[index])
        if isinstance(found, AmbiguityError) and not self.decision.is_stream:
            found = found.as_reject()
        elif isinstance(found, FileError):
            if not self.decision.is_stream:  # which no one message may stop
                raise ShardError(shard.path, f"{found} See record {number}.") from found
            found = RecordError(Reason.UNUSABLE, f"it {found}")
        if isinstance(found, RecordError):
            reject = batch.reject(index, found, layout.id_of(record, key))
            # `remove` must find the values that are cut off its quote.
            hidden = (
                fields_in(record, layout, layout.wanted) if len(reject.record) >= REJECT_CHARACTERS else []
            )
            marks = spelled(field_mark(*each) for fields in hidden for each in fields.items())
            yield reject._replace(read_keys=reply_keys[index], original_fields=marks)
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
