"""Records that are still JSON text. Arrow parses them in one call where that is sure to be exact."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from types import NoneType
from typing import Any, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.json

from turnmill.core import tuning
from turnmill.core.arrays import Ints, offsets_of, slices_by_weight, whole
from turnmill.core.errors import ShardError
from turnmill.core.limits import MAX_VALUES, REJECT_CHARACTERS
from turnmill.reading.formats.batches import Batch, numbers_from
from turnmill.reading.formats.json_scanner import beyond_limits, damaged
from turnmill.reading.formats.shard_file import is_utf8
from turnmill.reading.problems import Reason, RecordError
from turnmill.reading.shards import Shard
from turnmill.reading.values import SpelledNumber, decode_json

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
    if problem := beyond_limits(text):
        return problem
    try:
        return decode_json(text)
    except RecordError as error:
        return error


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
