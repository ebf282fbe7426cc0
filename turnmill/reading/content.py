"""What a shard holds, however it is stored: its bytes once decompressed, without leading NULs.

Every read of a shard comes through here. The scan gives each page of the content a digest, which the shard
keeps. From then on a page is checked before it is used, so what is parsed is what was scanned.
"""

import lzma
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO, cast

import pyarrow as pa
import xxhash

from turnmill.core import tuning
from turnmill.core.errors import ShardChanged
from turnmill.core.limits import BATCH_BYTES, EXPANSION_ALLOWANCE, HEAD_BYTES, MAX_EXPANSION
from turnmill.reading.problems import FileError, is_storage_failure
from turnmill.reading.shards import Shard, live_name, uncompressed_name
from turnmill.storage.buckets import Seekable
from turnmill.storage.files import Files

_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ\x00": "xz",
    b"\x04\x22\x4d\x18": "lz4",
    **{b"BZh%d%s" % (level, mark): "bz2" for level in range(1, 10) for mark in (b"1AY&SY", b"\x17rE8P")},
}
_LONGEST_MAGIC = max(map(len, _COMPRESSIONS))
# After `copytruncate`, a writer that does not append goes on at its old offset, and leaves NULs before it.
# UTF-32 starts with three at most.
_HOLE = bytes(4)


def page_digests(data: bytes, start: int) -> list[int]:
    """A digest of each page's content and place. The data begins at the page boundary `start`."""
    view, page = memoryview(data), tuning.SHARD_PAGE_BYTES
    return [xxhash.xxh3_64_intdigest(view[at : at + page], start + at) for at in range(0, len(data), page)]


def page_start(offset: int) -> int:
    return offset - offset % tuning.SHARD_PAGE_BYTES


class Content(Seekable):
    """One open shard. Going back in a compressed one decompresses it again from its start."""

    def __init__(self, shard: Shard, files: Files) -> None:
        self._open_files = ExitStack()
        self._shard, self._files = shard, files
        self._file = self._open_files.enter_context(open_stored(shard, files))
        self._stream: BinaryIO | None = None
        self._streamed, self._peeked = 0, b""
        self._window_start, self._window = 0, b""
        if shard.content:
            self.compression, self.hole = shard.content.compression, shard.content.hole
        else:
            start = self._file.read(min(_LONGEST_MAGIC, shard.size))
            self.compression, self.hole = _compression_of(start, shard.path), 0
            if self.compression:
                start = self._peeked = self._decompressed(0, len(_HOLE))
                self._streamed = 0
            if start.startswith(_HOLE):
                self._find_hole()
        super().__init__(shard.path, self.length or 0)

    @property
    def length(self) -> int | None:
        """The size of the content, or None for a compressed shard that has not been scanned."""
        if self._shard.content:
            return self._shard.content.length
        return None if self.compression else self._shard.size - self.hole

    def between(self, start: int, stop: int) -> bytes:
        """The bytes from `start` to `stop`, or as many of them as there are."""
        if not self._shard.content:
            return self._unchecked(start, stop)
        first, last = page_start(start), page_start(stop + tuning.SHARD_PAGE_BYTES - 1)
        data = self._unchecked(first, last)
        if not self._shard.content.allows(first, page_digests(data, first)):
            raise ShardChanged(self._shard.path)
        return data[start - first : stop - first]

    def chunks(self, start: int, stop: int | None, size: int) -> Iterator[bytes]:
        """Up to `stop` or the end, in chunks of about this size that share no page."""
        size = max(page_start(size), tuning.SHARD_PAGE_BYTES)
        while stop is None or start < stop:
            end = page_start(start) + size
            if not (chunk := self.between(start, end if stop is None else min(end, stop))):
                return
            start += len(chunk)
            yield chunk

    def readinto(self, buffer: Any) -> int:
        at, stop = self._position, self._position + len(buffer)
        if not self._window_start <= at <= stop <= self._window_start + len(self._window):
            self._window_start = page_start(at)
            self._window = self.between(self._window_start, page_start(stop) + tuning.SHARD_PAGE_BYTES)
        data = memoryview(self._window)[at - self._window_start : stop - self._window_start]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._open_files.close()
        super().close()

    def _unchecked(self, start: int, stop: int) -> bytes:
        length = self.length
        count = (stop if length is None else min(stop, length)) - start
        if count <= 0:
            return b""
        if self.compression:
            data = self._decompressed(self.hole + start, count)
        else:
            self._file.seek(self.hole + start)
            data = self._file.read(count)
        if length is not None and len(data) < count:
            raise ShardChanged(self._shard.path)
        return data

    def _find_hole(self) -> None:
        if not self.compression:
            with suppress(OSError):  # the file system knows where a sparse file's data starts
                descriptor = self._file.fileno()
                was_at = os.lseek(descriptor, 0, os.SEEK_CUR)
                self.hole = min(os.lseek(descriptor, 0, os.SEEK_DATA), self._shard.size)
                os.lseek(descriptor, was_at, os.SEEK_SET)
        while (data := self._unchecked(0, HEAD_BYTES)) and data == bytes(len(data)):
            self.hole += len(data)
        # A rotated log may be a copy that has got no further than this.
        is_rotated = live_name(self._shard.path) != uncompressed_name(self._shard.path)
        if not (rest := data.lstrip(b"\0")) and not is_rotated:
            raise FileError("holds nothing but NUL bytes. Replace it with a whole copy, or remove it.")
        self.hole += len(data) - len(rest)
        self._streamed, self._peeked = self.hole, rest + self._peeked

    def _decompressed(self, start: int, count: int) -> bytes:
        if self._stream is None or start < self._streamed:
            if self._stream is not None:
                self._open_files.close()
                self._file = self._open_files.enter_context(open_stored(self._shard, self._files))
            self._file.seek(0)
            self._stream = self._open_files.enter_context(_decompressor(self._file, self.compression))
            self._streamed, self._peeked = 0, b""
        while self._streamed < start and self._take(self._stream, min(start - self._streamed, BATCH_BYTES)):
            pass
        return self._take(self._stream, count)

    def _take(self, stream: BinaryIO, count: int) -> bytes:
        data, self._peeked = self._peeked[:count], self._peeked[count:]
        try:
            data += stream.read(count - len(data))
        except (OSError, EOFError, lzma.LZMAError, pa.ArrowInvalid) as error:
            if is_storage_failure(error):
                raise
            if self._shard.content:
                raise ShardChanged(self._shard.path) from error
            raise FileError(
                f"is a damaged or truncated {self.compression} file ({error}). Replace it with a whole copy."
            ) from error
        self._streamed += len(data)
        # A hole counts half, since gzip shrinks NULs about a thousandfold.
        expanded = 0 if self._shard.content else self._streamed - self.hole // 2
        if expanded > EXPANSION_ALLOWANCE and expanded > MAX_EXPANSION * self._file.tell():
            raise FileError(
                f"expands to more than {MAX_EXPANSION} times its size, the limit for a compressed "
                "file. If it is real data, decompress it first."
            )
        return data


def open_stored(shard: Shard, files: Files) -> BinaryIO:
    """The file that was listed, also if rotation has renamed it since, as it keeps doing to a busy log."""
    for path in _possible_paths(shard):
        try:
            file = files.open(path)
        except FileNotFoundError:
            continue
        except (PermissionError, IsADirectoryError) as error:
            raise FileError(f"cannot be opened: {error.strerror}.") from error
        if not shard.inode or os.fstat(file.fileno()).st_ino == shard.inode:
            return file
        file.close()
    # Another mount may number its files otherwise, so the digests have the last word.
    found = files.stat(shard.path)
    if found and (shard.content or (found.size, found.modified) == (shard.size, shard.modified)):
        with suppress(FileNotFoundError):
            return files.open(shard.path)
    raise ShardChanged(shard.path)


def _possible_paths(shard: Shard) -> Iterator[str]:
    yield shard.path
    if shard.inode:
        with suppress(OSError), os.scandir(os.path.dirname(shard.path) or ".") as entries:
            yield from [entry.path for entry in entries if entry.inode() == shard.inode]


def _decompressor(file: BinaryIO, compression: str | None) -> BinaryIO:
    if compression == "xz":
        return cast(BinaryIO, lzma.open(file))
    return cast(BinaryIO, pa.CompressedInputStream(pa.PythonFile(file, "r"), compression))


def _compression_of(start: bytes, path: str) -> str | None:
    """A compressor may have written only the first bytes of its mark. The file's name then decides."""
    may_be_cut = bool(start) and uncompressed_name(path) != path
    for magic, name in _COMPRESSIONS.items():
        if start.startswith(magic) or (may_be_cut and magic.startswith(start)):
            return name
    return None
