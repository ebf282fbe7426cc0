"""Checking stored bytes as they are read: a whole file, the pages that a column lies in, or sealed JSON."""

import io
from typing import Any, BinaryIO, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from turnmill.core.errors import Damaged
from turnmill.storage.buckets import Seekable

# Part of the format. Most stages read a tenth of a block, and a smaller request to a bucket saves nothing.
PAGE_BYTES = 256 << 10
_PAGE_CHECKSUM_BYTES = 8
_SEAL = "checksum"

Data: TypeAlias = bytes | memoryview | pa.Buffer


def checksum(data: Data) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def signature(*parts: Any) -> str:
    """A checksum of plain values."""
    return checksum(msgspec.json.encode(parts, order="sorted"))


def page_checksums(data: Data) -> bytes:
    """The checksums of the data's pages, end to end. A file of one page needs none beside its own."""
    view = memoryview(data)
    pages = range(0, len(view), PAGE_BYTES) if len(view) > PAGE_BYTES else ()
    return b"".join(xxhash.xxh3_64_digest(view[start : start + PAGE_BYTES]) for start in pages)


def sealed(value: msgspec.Struct) -> bytes:
    """The value as JSON, with a checksum of its other keys."""
    content = msgspec.json.decode(msgspec.json.encode(value))
    return msgspec.json.encode(content | {_SEAL: signature(content)})


def is_seal_broken(data: bytes) -> bool:
    """Whether a value has changed since `sealed`. White space may have, and format 1 has no seal."""
    content = msgspec.json.decode(data, type=dict[str, Any])
    return _SEAL in content and bool(content.pop(_SEAL) != signature(content))


def require_size(path: str, size: int, expected: int) -> None:
    if size != expected:
        raise Damaged(path, f"has {size:,} bytes, and should have {expected:,}")


def require_match(path: str, found: str | bytes, expected: str | bytes) -> None:
    if found != expected:
        raise Damaged(path, "has changed: its checksum is wrong")


class CheckedPages(Seekable):
    """A file of which only the pages that are asked for are read, each once, and checked before use."""

    def __init__(self, file: BinaryIO, path: str, size: int, checksums: bytes) -> None:
        require_size(path, file.seek(0, io.SEEK_END), size)
        super().__init__(path, size)
        self._file, self._checksums = file, checksums
        self._data = np.empty(size, np.uint8).data
        self._loaded: set[int] = set()
        self._failure: Exception | None = None

    def __exit__(self, *_: object) -> None:
        # Arrow has wrapped it in an error of its own, with a traceback in the text.
        if self._failure:
            raise self._failure from None

    def read(self, size: int = -1) -> Any:
        """The bytes as a view, which spares Arrow a copy."""
        start = self._position
        self._position = len(self._data) if size < 0 else min(start + size, len(self._data))
        for page in range(start // PAGE_BYTES, -(-self._position // PAGE_BYTES)):
            if page not in self._loaded:
                try:
                    self._load(page)
                except Exception as error:
                    self._failure = error
                    raise
        return self._data[start : self._position]

    def _load(self, page: int) -> None:
        view = self._data[page * PAGE_BYTES :][:PAGE_BYTES]
        self._file.seek(page * PAGE_BYTES)
        self._file.readinto(view)  # type: ignore[attr-defined]
        expected = self._checksums[page * _PAGE_CHECKSUM_BYTES :][:_PAGE_CHECKSUM_BYTES]
        require_match(self._path, xxhash.xxh3_64_digest(view), expected)
        self._loaded.add(page)
