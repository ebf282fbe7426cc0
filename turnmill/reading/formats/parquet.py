"""Parquet, a row group at a time."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from turnmill.limits import BATCH_BYTES, MAX_RECORD_BYTES, MB
from turnmill.reading.formats.batches import ArrowBatch, Batch, Format, numbers_from
from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.problems import FileError, is_storage_failure, too_large
from turnmill.reading.shards import Shard, Span
from turnmill.reading.values import Path

_PROBE_ROWS = 8
_GROUPS_JUDGED = 4
_MOST_ROWS = 1 << 15


class Parquet(Format):
    name = "Parquet"

    def __init__(self, file: ShardFile) -> None:
        self._file = file
        self.splitting = "whole" if file.compression else "row_groups"

    def batches(self, span: Span, needed: Sequence[Path] | None = None) -> Iterator[Batch]:
        with self._opened() as parquet:
            tops = None if needed is None else {path[0] for path in needed if path}
            columns = [name for name in parquet.schema_arrow.names if tops is None or name in tops] or None
            first = 1
            for group in range(parquet.num_row_groups):
                metadata = parquet.metadata.row_group(group)
                if metadata.num_rows and (
                    self._file.compression or span.start <= _start(metadata) < span.stop
                ):
                    yield from self._read(
                        parquet, [group], columns, _rows_per_batch(parquet, group, columns), first
                    )
                first += metadata.num_rows

    def column_names(self) -> list[str]:
        with self._opened() as parquet:
            return list(parquet.schema_arrow.names)

    def first_batches(self, shard: Shard) -> Iterator[Batch]:
        with self._opened() as parquet:
            yield from self._read(parquet, range(parquet.num_row_groups), None, 4 * _PROBE_ROWS, 1)

    def _read(
        self, parquet: pq.ParquetFile, groups: Sequence[int], columns: list[str] | None, rows: int, first: int
    ) -> Iterator[Batch]:
        for table in parquet.iter_batches(rows, groups, columns, use_threads=False) if groups else ():
            for records in small_enough(table.to_struct_array()):
                yield ArrowBatch(
                    shards=[self._file.shard], numbers=numbers_from(first, len(records)), records=records
                )
                first += len(records)

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        file = self._file
        with self._decompressed() if file.compression else file.open() as raw:
            try:
                metadata = pq.read_metadata(raw)
                repeated = _repetitive_columns(metadata)
                yield pq.ParquetFile(
                    raw, metadata=metadata, read_dictionary=repeated, buffer_size=MB, pre_buffer=False
                )
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
                if is_storage_failure(error):
                    raise
                raise FileError(
                    f"is a damaged or truncated Parquet file ({str(error).strip()}). "
                    "Replace it with a whole copy."
                ) from error

    def _decompressed(self) -> io.BytesIO:
        """Parquet is read from its end, so a compressed one has to fit in memory."""
        data = io.BytesIO()
        for chunk in self._file.chunks():
            if data.tell() + data.write(chunk) > 8 * MAX_RECORD_BYTES:
                raise FileError(
                    f"is a large Parquet file inside {self._file.compression}. Decompress it first."
                )
        return data


def _start(group: pq.RowGroupMetaData) -> int:
    column = group.column(0)
    return int((column.has_dictionary_page and column.dictionary_page_offset) or column.data_page_offset)


def _repetitive_columns(metadata: pq.FileMetaData) -> list[str]:
    """Those that stay encoded until a batch is measured, because their stored size says little."""
    strings = {each.name for each in metadata.schema.to_arrow_schema() if each.type == pa.string()}
    groups = map(metadata.row_group, range(min(metadata.num_row_groups, _GROUPS_JUDGED)))
    columns = [group.column(at) for group in groups for at in range(group.num_columns)]
    found = {each.path_in_schema for each in columns if each.total_uncompressed_size < 64 * each.num_values}
    # Arrow cannot read the delta encodings as a dictionary.
    deltas = {each.path_in_schema for each in columns if any("DELTA" in name for name in each.encodings)}
    return sorted((found & strings) - deltas)


def _decoded_size(records: pa.StructArray) -> int:
    size = 0
    for column in records.flatten():
        if pa.types.is_dictionary(column.type) and pa.types.is_string(column.type.value_type):
            size += pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0
        else:
            size += column.nbytes
    return size


def _rows_per_batch(parquet: pq.ParquetFile, group: int, columns: list[str] | None) -> int:
    """The stored size understates repeated values, so a few rows are measured too."""
    metadata = parquet.metadata.row_group(group)
    stored = metadata.total_byte_size / metadata.num_rows
    if stored > MAX_RECORD_BYTES:
        raise too_large("a row")
    probe = next(parquet.iter_batches(_PROBE_ROWS, [group], columns, use_threads=False))
    return max(
        1,
        min(
            _MOST_ROWS,
            int(2 * BATCH_BYTES / max(stored, _decoded_size(probe.to_struct_array()) / len(probe), 1)),
        ),
    )


def small_enough(records: pa.StructArray) -> Iterator[pa.StructArray]:
    size = _decoded_size(records)
    if len(records) > 1 and size > 4 * BATCH_BYTES:
        half = len(records) // 2
        yield from small_enough(records[:half])
        yield from small_enough(records[half:])
    elif size > MAX_RECORD_BYTES:
        raise too_large("a row")
    else:
        yield records
