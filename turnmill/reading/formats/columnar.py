"""Parquet, a row group at a time, and Arrow files and streams, such as `save_to_disk` writes."""

import io
import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from turnmill.core.limits import BATCH_BYTES, MAX_RECORD_BYTES, MB
from turnmill.reading.formats.batches import ArrowBatch, Batch, Format, numbers_from
from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.problems import FileError, is_storage_failure, too_large
from turnmill.reading.shards import Shard, Span

_ARROW_FILE, _ARROW_STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"
_PROBE_ROWS = 8
_GROUPS_JUDGED = 4
_MOST_ROWS = 1 << 15


class Parquet(Format):
    name = "Parquet"

    def __init__(self, file: ShardFile) -> None:
        self._file = file
        self.splitting = "whole" if file.compression else "row_groups"

    def batches(self, span: Span, is_needed: Callable[[str], bool] = lambda column: True) -> Iterator[Batch]:
        with self._opened() as parquet:
            columns, first = [*filter(is_needed, parquet.schema_arrow.names)] or None, 1
            for number in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(number)
                if group.num_rows and (self._file.compression or span.start <= _start(group) < span.stop):
                    rows = _rows_per_batch(parquet, number, columns)
                    tables = parquet.iter_batches(rows, [number], columns, use_threads=False)
                    yield from _batches(tables, span.shard, first)
                first += group.num_rows

    def first_batches(self, shard: Shard) -> Iterator[Batch]:
        with self._opened() as parquet:
            if parquet.num_row_groups:
                yield from _batches(parquet.iter_batches(4 * _PROBE_ROWS, use_threads=False), shard, 1)

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        with self._decompressed() if self._file.compression else self._file.open() as raw, _damage(self.name):
            metadata = pq.read_metadata(raw)
            repeated = _repetitive_columns(metadata)
            yield pq.ParquetFile(
                raw, metadata=metadata, read_dictionary=repeated, buffer_size=MB, pre_buffer=False
            )

    def _decompressed(self) -> io.BytesIO:
        """Parquet is read from its end, so a compressed one has to fit in memory."""
        data, compression = io.BytesIO(), self._file.compression
        for chunk in self._file.chunks():
            if data.tell() + data.write(chunk) > 8 * MAX_RECORD_BYTES:
                raise FileError(f"is a large Parquet file inside {compression}. Decompress it first.")
        return data


class Arrow(Format):
    name = "Arrow"

    def __init__(self, file: ShardFile) -> None:
        if file.compression:
            raise FileError(f"is an Arrow file inside {file.compression}. Decompress it first.")
        self._file = file

    def batches(self, span: Span) -> Iterator[Batch]:
        with self._file.open() as raw, _damage(self.name):
            if self._file.head.startswith(_ARROW_STREAM):
                tables = pa.ipc.open_stream(raw)
            else:
                reader = pa.ipc.open_file(raw, options=pa.ipc.IpcReadOptions(use_threads=False))
                tables = map(reader.get_batch, range(reader.num_record_batches))
            yield from _batches(map(_validated, tables), span.shard, 1)


def is_arrow(file: ShardFile) -> bool:
    return file.head.startswith((_ARROW_FILE, _ARROW_STREAM))


def is_arrow_side_file(name: str) -> bool:
    """`datasets` keeps its state beside the data, and the results of `map` and `filter` too."""
    base = posixpath.basename(name)
    return base == "state.json" or (base.startswith("cache-") and base.endswith(".arrow"))


def _validated(table: pa.RecordBatch) -> pa.RecordBatch:
    table.validate(full=True)  # Arrow trusts the offsets in a file, and crashes on damaged ones
    return table


@contextmanager
def _damage(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
        if is_storage_failure(error):
            raise
        problem = f"is a damaged or truncated {name} file ({str(error).strip()})."
        raise FileError(f"{problem} Replace it with a whole copy.") from error


def _batches(tables: Iterable[pa.RecordBatch], shard: Shard, first: int) -> Iterator[Batch]:
    for records in (part for table in tables for part in _small_enough(table.to_struct_array())):
        yield ArrowBatch(shards=[shard], numbers=numbers_from(first, len(records)), records=records)
        first += len(records)


def _start(group: pq.RowGroupMetaData) -> int:
    column = group.column(0)
    return int((column.has_dictionary_page and column.dictionary_page_offset) or column.data_page_offset)


def _repetitive_columns(metadata: pq.FileMetaData) -> list[str]:
    """The columns that stay encoded until a batch is measured, because their stored size says little."""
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
    decoded = _decoded_size(probe.to_struct_array()) / len(probe)
    return max(1, min(_MOST_ROWS, int(2 * BATCH_BYTES / max(stored, decoded, 1))))


def _small_enough(records: pa.StructArray) -> Iterator[pa.StructArray]:
    size = _decoded_size(records)
    if len(records) > 1 and size > 4 * BATCH_BYTES:
        half = len(records) // 2
        yield from _small_enough(records[:half])
        yield from _small_enough(records[half:])
    elif size > MAX_RECORD_BYTES:
        raise too_large("a row")
    else:
        yield records
