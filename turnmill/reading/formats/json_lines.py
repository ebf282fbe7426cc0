"""JSON Lines: one record a line."""

from collections.abc import Iterable, Iterator
from functools import cached_property

from turnmill.core import tuning
from turnmill.core.limits import HEAD_BYTES
from turnmill.reading.formats.batches import Batch, Format
from turnmill.reading.formats.json_batch import JsonBatch
from turnmill.reading.formats.shard_file import ShardFile, whole_lines, with_unix_line_ends
from turnmill.reading.shards import Shard, Span


class JsonLines(Format):
    name = "JSON Lines"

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
