"""Batches of records, which can be had as Python values and, where they are regular, as Arrow columns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa

from turnmill.core.arrays import Ints
from turnmill.core.blocks import labels
from turnmill.core.ledger import Reject
from turnmill.core.limits import REJECT_CHARACTERS
from turnmill.reading.problems import Reason, RecordError
from turnmill.reading.shards import Shard, Span
from turnmill.reading.values import as_json, python_values

# A file of the kind "appended" is cut only where it has grown since it was last read.
Splitting = Literal["lines", "row_groups", "appended", "whole"]


@dataclass(kw_only=True)
class Batch(ABC):
    # Whether a column of floats may hold what were integers, so that 1 and 1.0 look alike.
    mixes_numbers: ClassVar[bool] = False

    shards: Sequence[Shard]
    numbers: Ints  # each record's line, or its number where the file has no lines
    shard_codes: Ints | None = None  # where the records come from several shards
    keys: Sequence[str] | None = None  # where the records are the values of an object
    rejects: list[Reject] = field(default_factory=list)  # lines between the records that are not records

    def __len__(self) -> int:
        return len(self.numbers)

    @abstractmethod
    def values(self) -> Iterator[Any]:
        """Each record, or a RecordError in its place."""

    @abstractmethod
    def quote(self, index: int) -> str:
        """A record as text, for a reject."""

    def columns(self, likely: pa.DataType | None = None) -> pa.StructArray | None:
        """The records, or None where they take Python. `likely` is the type of the batch before."""
        return None

    def pieces(self) -> Sequence["Batch"]:
        """The same records as smaller batches, if that is worth it."""
        return ()

    def texts_of(self, key: str) -> list[bytes] | None:
        """The JSON of one field of each record as it was written, where the records are JSON."""
        return None

    def shard(self, index: int) -> Shard:
        return self.shards[0 if self.shard_codes is None else self.shard_codes[index]]

    def shard_labels(self) -> pa.Array:
        codes = np.zeros(len(self)) if self.shard_codes is None else self.shard_codes
        return labels(codes, [shard.name for shard in self.shards])

    def reject(self, index: int, error: RecordError, conversation_id: str | None = None) -> Reject:
        line = int(self.numbers[index])
        return reject_of(self.shard(index), line, error, self.quote(index), conversation_id)


@dataclass(kw_only=True)
class ValueBatch(Batch):
    records: Sequence[Any]

    @classmethod
    def numbered(cls, shard: Shard, records: Iterable[tuple[int, Any]]) -> "ValueBatch":
        listed = list(records)
        numbers = np.array([number for number, _ in listed], np.int64)
        return cls(shards=[shard], numbers=numbers, records=[record for _, record in listed])

    def values(self) -> Iterator[Any]:
        return iter(self.records)

    def quote(self, index: int) -> str:
        record = self.records[index]
        return "" if isinstance(record, RecordError) else as_json(record)


@dataclass(kw_only=True)
class ArrowBatch(Batch):
    records: pa.Array  # of structs, or of strings

    def values(self) -> Iterator[Any]:
        # In slices, so that taking a sample converts little.
        for start in range(0, len(self), 64):
            yield from decoded(self.records[start : start + 64])

    def quote(self, index: int) -> str:
        (record,) = decoded(self.records[index : index + 1])
        return "" if isinstance(record, RecordError) else as_json(record)

    def columns(self, likely: pa.DataType | None = None) -> pa.StructArray | None:
        return self.records if is_valid(self.records) else None


class Format(ABC):
    """One file, opened."""

    name: str
    splitting: Splitting = "whole"
    is_streamed = False  # its batches come as the file's chunks are read

    @abstractmethod
    def batches(self, span: Span) -> Iterator[Batch]:
        """The span's records."""

    def deferred_batches(self, span: Span) -> Iterator[Callable[[], Batch]]:
        """A function that gives each of the `batches`, for a reader who passes over some without parsing."""
        return (partial(lambda made: made, batch) for batch in self.batches(span))

    def first_batches(self, shard: Shard) -> Iterator[Batch]:
        """The records from the start, in batches that suit a reader who may stop soon."""
        return self.batches(Span(shard, 0, shard.size, 1))


def reject_of(
    shard: Shard, line: int, error: RecordError, record: str, conversation_id: str | None = None
) -> Reject:
    shown = record[:REJECT_CHARACTERS].encode(errors="backslashreplace").decode()
    return Reject(shard.name, line, error.reason.value, error.detail, shown, conversation_id)


def numbers_from(first: int, count: int) -> Ints:
    return np.arange(first, first + count)


def is_valid(array: pa.Array) -> bool:
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def decoded(records: pa.StructArray) -> list[Any]:
    try:
        if not pa.types.is_struct(records.type):
            return python_values(records)
        # A null cell is still a field of its record.
        blank = dict.fromkeys(each.name for each in records.type)
        return [blank | record for record in python_values(records)]
    except (ValueError, OverflowError) as error:
        if len(records) > 1:
            return [value for at in range(len(records)) for value in decoded(records[at : at + 1])]
        reason = Reason.NOT_UTF8 if isinstance(error, UnicodeError) else Reason.WRONG_TYPE
        return [RecordError(reason, str(error))]
