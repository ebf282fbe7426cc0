"""Files of JSON: one record a line, or an array, an object keyed by id, or whole values.

A batch holds its records as JSON text. Arrow parses them in one call where that is sure to be exact.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from types import NoneType
from typing import Any, Literal, NamedTuple, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.json

from turnmill.config import Fields
from turnmill.core import tuning
from turnmill.core.arrays import Ints, offsets_of, slices_by_weight, whole
from turnmill.core.errors import ShardError
from turnmill.core.limits import HEAD_BYTES, MAX_NESTING, MAX_RECORD_BYTES, MAX_VALUES, REJECT_CHARACTERS
from turnmill.reading.formats.batches import Batch, Format, ValueBatch, numbers_from
from turnmill.reading.formats.json_scanner import Document, beyond_limits, completed, damaged, split_member
from turnmill.reading.formats.shard_file import ShardFile, is_utf8, whole_lines, with_unix_line_ends
from turnmill.reading.names import RECORDS, plain_name
from turnmill.reading.problems import AmbiguityError, FileError, Reason, RecordError
from turnmill.reading.shards import Shard, Span
from turnmill.reading.values import Path, SpelledNumber, decode_json, dotted, json_problem

_SCALARS: list[tuple[set[type], pa.DataType]] = [
    ({str}, pa.string()),
    ({int}, pa.int64()),
    ({int, float, SpelledNumber}, pa.float64()),
    ({bool}, pa.bool_()),
]
_RECORDS_JUDGED = 8
# Each field takes room in every record, so objects whose keys are data are left to Python.
_MOST_FIELDS = 64
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_DEEPEST_TYPE = 16
_NEWLINE, _RETURN, _OPEN, _CLOSE = b"\n\r{}"
# How a stream lands a message that it cannot use: this word, the cause, and the message.
_UNUSABLE_LINE = re.compile(rb'unusable ("(?:[^"\\]|\\.)*+")')


@dataclass(kw_only=True)
class JsonBatch(Batch):
    mixes_numbers = True

    data: bytes  # with only white space between the records, and a line end after each
    starts: Ints
    stops: Ints
    is_document: bool = False  # in which one record's bad syntax puts the others in doubt

    @classmethod
    def of_lines(cls, shard: Shard, data: bytes, first_line: int) -> tuple[Self, int]:
        """The lines that are not blank, and the number of the line after them."""
        array = np.frombuffer(data, np.uint8)
        ends = np.flatnonzero(array == _NEWLINE)
        starts = np.concatenate([[0], ends[:-1] + 1])
        stops = ends - (array[ends - 1] == _RETURN)
        filled = stops > starts
        for index in np.flatnonzero(filled & (array[starts] <= ord(" "))):
            filled[index] = not data[starts[index] : stops[index]].isspace()
        lines = np.flatnonzero(filled)
        numbers, starts, stops = lines + first_line, starts[lines], stops[lines]
        batch = cls(shards=[shard], numbers=numbers, data=data, starts=starts, stops=stops)
        return batch, first_line + len(ends)

    @classmethod
    def of_items(cls, shard: Shard, items: Sequence[bytes], first: int, keys: Sequence[str] | None) -> Self:
        offsets = offsets_of(np.array([len(item) + 1 for item in items]))
        return cls(
            shards=[shard],
            numbers=numbers_from(first, len(items)),
            keys=keys,
            data=b"\n".join([*items, b""]),
            starts=offsets[:-1],
            stops=offsets[1:] - 1,
            is_document=True,
        )

    @classmethod
    def joined(cls, batches: Sequence[Self]) -> Self:
        """Batches of one shard each, without keys, as one."""
        if len(batches) == 1:
            return batches[0]
        counts = [len(batch) for batch in batches]
        shifts = np.repeat(offsets_of(np.array([len(batch.data) for batch in batches]))[:-1], counts)
        return cls(
            shards=[batch.shards[0] for batch in batches],
            shard_codes=np.repeat(np.arange(len(batches)), counts),
            numbers=np.concatenate([batch.numbers for batch in batches]),
            data=b"".join(batch.data for batch in batches),
            starts=np.concatenate([batch.starts for batch in batches]) + shifts,
            stops=np.concatenate([batch.stops for batch in batches]) + shifts,
            is_document=batches[0].is_document,
        )

    def values(self) -> Iterator[Any]:
        for index in range(len(self)):
            value = decode_record(self._text(index))
            if self.is_document and isinstance(value, RecordError) and value.reason == Reason.NOT_JSON:
                problem = damaged(f"in record {self.numbers[index]}, {value.detail}")
                raise ShardError(self.shard(index).path, str(problem))
            yield _with_stated_cause(value, self._text(index)) if isinstance(value, RecordError) else value

    def quote(self, index: int) -> str:
        return self._text(index)[: 4 * REJECT_CHARACTERS].decode(errors="backslashreplace")

    def columns(self, likely: pa.DataType | None = None) -> pa.StructArray | None:
        if not len(self) or not self._holds_objects() or not is_utf8(self.data):
            return None
        if (self.stops - self.starts).max() > MAX_VALUES:
            return None  # only `decode_record` counts values
        # Arrow refuses a field that the type lacks, which proves that none is left unread.
        if likely is not None and (found := self._parsed(likely)) is not None:
            return found
        for count in (_RECORDS_JUDGED, len(self)):
            try:
                kind = _type_of([decode_record(self._text(index)) for index in range(min(count, len(self)))])
            except _IrregularError:
                return None
            if kind != likely and (found := self._parsed(likely := kind)) is not None:
                return found
        return None

    def pieces(self) -> Sequence[Batch]:
        cuts = list(slices_by_weight(self.stops - self.starts, tuning.RETRIED_JSON_BYTES))
        return [self._piece(some) for some in cuts] if len(cuts) > 1 else ()

    def _piece(self, some: slice) -> Self:
        first = self.starts[some.start]
        return replace(
            self,
            numbers=self.numbers[some],
            shard_codes=None if self.shard_codes is None else self.shard_codes[some],
            keys=self.keys and self.keys[some],
            data=self.data[first : self.stops[some.stop - 1]] + b"\n",
            starts=self.starts[some] - first,
            stops=self.stops[some] - first,
        )

    def texts_of(self, key: str) -> list[bytes] | None:
        try:
            return [bytes(_FIELDS.decode(self._text(index)).get(key, b"null")) for index in range(len(self))]
        except msgspec.DecodeError:
            return None  # Arrow takes NaN, which is not JSON

    def _text(self, index: int) -> bytes:
        return self.data[self.starts[index] : self.stops[index]]

    def _holds_objects(self) -> bool:
        """Arrow ignores line ends, and crashes on a bare `null`. With this, a count of rows is proof."""
        array = np.frombuffer(self.data, np.uint8)
        return bool((array[self.starts] == _OPEN).all() and (array[self.stops - 1] == _CLOSE).all())

    def _parsed(self, kind: pa.DataType) -> pa.StructArray | None:
        if not pa.types.is_struct(kind) or not kind.num_fields:
            return None
        try:
            table = pyarrow.json.read_json(
                pa.BufferReader(self.data),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(self.data) + 1),
                pyarrow.json.ParseOptions(explicit_schema=pa.schema(kind), unexpected_field_behavior="error"),
            )
        except pa.ArrowException:
            return None
        return whole(table.to_struct_array()) if table.num_rows == len(self) else None


def decode_record(text: bytes) -> Any:
    """The value, or a RecordError in its place."""
    # A short text cannot hold too many values, and its value shows its depth faster than a scan does.
    with suppress(RecordError, RecursionError):
        if len(text) <= MAX_VALUES and _depth(value := decode_json(text)) <= MAX_NESTING:
            return value
    try:
        return beyond_limits(text) or decode_json(text)
    except RecordError as error:
        return error


def _depth(value: Any) -> int:
    depth, level = 0, iter([value])
    while nested := [each for each in level if type(each) is dict or type(each) is list]:
        level = chain.from_iterable(each.values() if type(each) is dict else each for each in nested)
        depth += 1
    return depth


def _with_stated_cause(error: RecordError, line: bytes) -> RecordError:
    stated = _UNUSABLE_LINE.match(line)
    cause = decode_record(stated[1]) if stated else None
    return RecordError(Reason.UNUSABLE, cause) if isinstance(cause, str) else error


class _IrregularError(Exception):
    """Arrow would not give the value as Python does."""


def _type_of(found: list[Any], depth: int = _DEEPEST_TYPE) -> pa.DataType:
    """The one type of all these values. Where all are null, it is taken to be text."""
    kinds = set(map(type, found)) - {NoneType}
    if kinds == {dict} and depth:
        objects = [each for each in found if each]
        if len(keys := dict.fromkeys(chain.from_iterable(objects))) <= _MOST_FIELDS:
            return pa.struct({key: _type_of([each.get(key) for each in objects], depth - 1) for key in keys})
    elif kinds == {list} and depth:
        return pa.list_(_type_of([*chain.from_iterable(filter(None, found))], depth - 1))
    for scalars, kind in _SCALARS:
        if kinds <= scalars:
            return kind
    raise _IrregularError


# An object with more is one of records, keyed by their ids.
_MANY_MEMBERS = 64


class JsonLines(Format):
    name, is_streamed = "JSON Lines", True

    def __init__(self, file: ShardFile) -> None:
        self._file = file
        self._ends_in_returns = b"\n" not in file.head and b"\r" in file.head.rstrip()
        self.splitting = "lines" if file.is_plain and not self._ends_in_returns else "whole"

    def batches(self, span: Span) -> Iterator[Batch]:
        if self._file.is_small and (span.start, span.stop) == (0, span.shard.size):
            return iter(self._all_of_small_file)
        chunks = self._file.chunks(span.start, span.stop, tuning.JSON_LINES_BYTES)
        return self._batches(chunks, span.first_line)

    def first_batches(self, shard: Shard) -> Iterator[Batch]:
        if self._file.is_small:
            return iter(self._all_of_small_file)
        return self._batches(self._file.chunks(size=HEAD_BYTES), 1)

    @cached_property
    def _all_of_small_file(self) -> list[Batch]:
        return list(self._batches([self._file.head], 1))

    def _batches(self, chunks: Iterable[bytes], line: int) -> Iterator[Batch]:
        for data in whole_lines(with_unix_line_ends(chunks) if self._ends_in_returns else chunks):
            batch, line = JsonBatch.of_lines(self._file.shard, data, line)
            yield batch


class Arrangement(NamedTuple):
    """How a document holds its records: as the items at a path, by column, or by being one."""

    kind: Literal["items", "columns", "whole"]
    path: Path = ()


class JsonDocument(Format):
    name = "JSON"

    def __init__(self, file: ShardFile, arrange: Callable[[Any], Arrangement], given: Fields) -> None:
        """`arrange` judges a document from its start. `given` has the fields that the config names."""
        self._file, self._arrange, self._records_named = file, arrange, bool(given.records)
        self._outline = start_of(file.head) if file.is_small else _outline(file, given)
        self.arrangement = arrange(self._outline)
        if self.arrangement.kind != "items" and not file.is_small:
            # One record has to fit in memory, and what lies past the head may show that it is several.
            first = next(chain.from_iterable(Document(file.chunks()).values()))
            self._outline = start_of(first)
            self.arrangement = arrange(self._outline)
        self.is_streamed = self.arrangement.kind != "columns"

    def batches(self, span: Span) -> Iterator[Batch]:
        document, first = Document(self._file.chunks()), 1
        if self.arrangement.kind == "columns":
            yield ValueBatch.numbered(span.shard, enumerate(_rows_of_columns(document), 1))
            return
        wholes = ((None, values) for values in document.values())
        for keys, items in self._items(document) if self.arrangement.kind == "items" else wholes:
            if items:
                yield JsonBatch.of_items(span.shard, items, first, keys)
                first += len(items)

    def _items(self, document: Document) -> Iterator[tuple[list[str] | None, list[bytes]]]:
        path = self.arrangement.path
        if not all(document.enter(key) for key in path) or document.peek() not in (b"[", b"{"):
            raise FileError(f"has no list of records under {dotted(path)!r}. Check `fields.records`.")
        is_keyed = document.peek() == b"{"
        for items in document.items():
            if is_keyed:
                members = [split_member(item) for item in items]
                yield [key for key, _ in members], [value for _, value in members]
            else:
                yield None, items
        if path and not self._records_named:
            self._refuse_more_records(document)
        elif path:
            document.leave(len(path))
        if document.peek():
            raise damaged("more text follows the end of its first value")

    def _refuse_more_records(self, document: Document) -> None:
        """A second list of records, such as a validation set, may start far past the head."""
        path, rest = self.arrangement.path, bytearray()
        for chunk in document.rest():
            rest += chunk
            if len(rest) > MAX_RECORD_BYTES:
                break
        others = decode_record(b'{"":' * len(path) + b"0" + rest) if len(rest) <= MAX_RECORD_BYTES else None
        if isinstance(others, RecordError):
            raise damaged(f"after {dotted(path)!r}, it is broken or truncated")
        if others is None or self._would_change_arrangement(others):
            raise AmbiguityError(
                f"holds records under {dotted(path)!r}, and more after them. Name the list to read in "
                "`fields.records`, and give each further list a source of its own."
            )

    def _would_change_arrangement(self, others: dict[str, Any]) -> bool:
        """Whether the members after the records hold more of them, or show that they are none."""
        found, whole = self._arrange(others), self._outline | {key: others[key] for key in others if key}
        return bool(found.kind == "items" and found.path) or self._arrange(whole) != self.arrangement


def is_split_table(document: dict[str, Any]) -> bool:
    """Whether it has the names under `columns` and the rows under `data`."""
    names, rows = document.get("columns"), document.get("data")
    if not (isinstance(names, list) and isinstance(rows, list) and rows):
        return False
    return isinstance(rows[0], list) and all(isinstance(name, str) for name in names)


def _rows_of_columns(document: Document) -> list[Any]:
    """The records of a table, in any of the ways in which pandas writes one."""
    first, *others = chain.from_iterable(document.values())
    columns = decode_record(first)
    if isinstance(columns, RecordError) or others:
        raise damaged("its columns cannot be read" if others else columns.detail)
    if is_split_table(columns):
        names = columns["columns"]
        return [
            dict(zip(names, row, strict=True)) if isinstance(row, list) and len(row) == len(names) else row
            for row in columns["data"]
        ]
    lists = [list(column.values()) if isinstance(column, dict) else column for column in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]


def _outline(file: ShardFile, given: Fields) -> Any:
    """The start of a large document, as far as possible with the shape that a small one would show."""
    start = start_of(file.head)
    if isinstance(start, list):
        return start[:-1] or start  # the last item is cut short
    # What stands after a long list may show that the list is only a part of one record. A list with a name
    # such as `data` is not worth passing over for that, so what follows it is judged once it has been read.
    keys = [*start] if isinstance(start, dict) else []
    if 0 < len(keys) < _MANY_MEMBERS and (given.turns or plain_name(keys[-1]) not in RECORDS):
        document = Document(file.chunks())
        with suppress(FileError):  # a member that is too large for one record
            members = chain.from_iterable(document.items())
            for key, value in map(split_member, islice(members, _MANY_MEMBERS)):
                start[key] = start_of(value[:HEAD_BYTES] if value.startswith((b"[", b"{")) else value)
    return start


def start_of(head: bytes) -> Any:
    """Bad text is let through here, since it only costs the record that holds it."""
    try:
        return json.loads(completed(head).decode(errors="replace"))
    except json.JSONDecodeError as error:
        raise damaged(f"on line {error.lineno}, {json_problem(error)}") from None
    except ValueError:
        raise damaged("a number has too many digits") from None
