"""Arrow files and streams, which are also what `save_to_disk` of `datasets` writes."""

import posixpath
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import pyarrow as pa

from turnmill.reading.formats.batches import ArrowBatch, Batch, Format, numbers_from
from turnmill.reading.formats.parquet import small_enough
from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.problems import FileError, is_storage_failure
from turnmill.reading.shards import Span
from turnmill.reading.values import Path

_FILE, _STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"


def is_arrow(file: ShardFile) -> bool:
    return file.head.startswith((_FILE, _STREAM))


def is_arrow_side_file(name: str) -> bool:
    """`datasets` keeps its state beside the data, and the results of `map` and `filter` too."""
    base = posixpath.basename(name)
    return base == "state.json" or (base.startswith("cache-") and base.endswith(".arrow"))


class Arrow(Format):
    name = "Arrow"

    def __init__(self, file: ShardFile) -> None:
        if file.compression:
            raise FileError(f"is an Arrow file inside {file.compression}. Decompress it first.")
        self._file = file

    def batches(self, span: Span, needed: Sequence[Path] | None = None) -> Iterator[Batch]:
        first = 1
        for batch in self._record_batches():
            for records in small_enough(batch.to_struct_array()):
                yield ArrowBatch(
                    shards=[span.shard], numbers=numbers_from(first, len(records)), records=records
                )
                first += len(records)

    def _record_batches(self) -> Iterator[pa.RecordBatch]:
        with self._file.open() as raw:
            try:
                for batch in (
                    _batches_in(raw) if self._file.head.startswith(_FILE) else pa.ipc.open_stream(raw)
                ):
                    # Arrow trusts the offsets in a file, and crashes on damaged ones.
                    batch.validate(full=True)
                    yield batch
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
                if is_storage_failure(error):
                    raise
                raise FileError(
                    f"is a damaged or truncated Arrow file ({str(error).strip()}). "
                    "Replace it with a whole copy."
                ) from error


def _batches_in(file: BinaryIO) -> Iterator[pa.RecordBatch]:
    reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
    return map(reader.get_batch, range(reader.num_record_batches))
