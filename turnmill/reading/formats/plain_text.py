"""Text files, whose records are their lines or, for a transcript, the whole."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.core.arrays import string_offsets
from turnmill.core.limits import MAX_RECORD_BYTES
from turnmill.core.strings import trim
from turnmill.reading.formats.batches import ArrowBatch, Batch, Format, ValueBatch
from turnmill.reading.formats.shard_file import ShardFile, is_utf8, refuse_other_encoding, with_unix_line_ends
from turnmill.reading.problems import Reason, RecordError, too_large
from turnmill.reading.shards import Shard, Span
from turnmill.reading.values import trimmed


class TextLines(Format):
    name = "text, a record a line"

    def __init__(self, file: ShardFile) -> None:
        self._file, self.splitting = file, file.growth

    def batches(self, span: Span) -> Iterator[Batch]:
        first = span.first_line
        for data in self._file.lines(span.start, span.stop):
            refuse_other_encoding(data, first)
            yield (_lines if is_utf8(data) else _damaged_lines)(span.shard, data, first)
            first += data.count(b"\n")


class WholeText(Format):
    name = "text, as one record"

    def __init__(self, file: ShardFile) -> None:
        self._file = file

    def batches(self, span: Span) -> Iterator[Batch]:
        data = bytearray()
        for chunk in with_unix_line_ends(self._file.chunks()):
            data += chunk
            if len(data) > MAX_RECORD_BYTES:
                raise too_large("the transcript")
        refuse_other_encoding(bytes(data))
        yield ValueBatch.numbered(span.shard, [(1, _decoded(bytes(data)))])


def _lines(shard: Shard, data: bytes, first: int) -> Batch:
    lines = trim(pc.split_pattern(pa.array([data], pa.binary()), "\n").values.view(pa.string()))
    filled = np.flatnonzero(np.diff(string_offsets(lines)))
    return ArrowBatch(shards=[shard], numbers=filled + first, records=lines.take(filled))


def _damaged_lines(shard: Shard, data: bytes, first: int) -> Batch:
    records = [(at, text) for at, line in enumerate(data.split(b"\n"), first) if (text := _decoded(line))]
    return ValueBatch.numbered(shard, records)


def _decoded(data: bytes) -> Any:
    try:
        return trimmed(data.decode())
    except UnicodeDecodeError as error:
        return RecordError(Reason.NOT_UTF8, f"byte {error.start + 1} is not UTF-8")
