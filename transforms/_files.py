"""Files as a pipeline reaches them: buckets with Beam's options and credentials, local ones directly."""

import io
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO

import pyarrow as pa

from turnmill.core import tuning
from turnmill.core.errors import ShardChanged, TurnmillError
from turnmill.dataset.folder import CATALOG
from turnmill.storage.files import FileInfo, Files, VersionChanged, Versioned, is_remote, split_url
from turnmill.transforms._buckets import request

# A request costs about as much as a megabyte, so a seek fetches little and a scan fetches more each time.
_FIRST_FETCH = 256 << 10
_LARGEST_FETCH = 16 << 20
# The clients keep ten connections.
_PARALLEL_DELETES = 8

# A commit makes sure several times that dataset.json is still the same, which its version tells.
_catalogs: dict[str, Versioned] = {}


class BeamFiles(Files):
    """Holds no state, so it travels to workers inside a DoFn."""

    def open(self, path: str) -> BinaryIO:
        return io.BufferedReader(_Object(path)) if is_remote(path) else super().open(path)

    def read(self, path: str) -> bytes:
        return self.read_version(path).data if is_remote(path) else super().read(path)

    def write(self, path: str, data: bytes | pa.Buffer) -> None:
        if is_remote(path):
            _put(path, bytes(data), None)
        else:
            super().write(path, data)

    def read_version(self, path: str) -> Versioned:
        with request(path) as buckets:
            known = _catalogs.get(path)
            return (
                known if known and buckets.head(path)[1] == known.version else _noted(path, buckets.get(path))
            )

    def replace_version(self, path: str, data: bytes, version: str) -> str:
        return _put(path, data, version)

    def stat(self, path: str) -> FileInfo | None:
        if not is_remote(path):
            return super().stat(path)
        if split_url(path)[2]:
            with suppress(FileNotFoundError), request(path) as buckets:
                return buckets.head(path)[0]
        return None

    def walk(self, folder: str, recursive: bool = True) -> list[FileInfo]:
        if not is_remote(folder):
            return super().walk(folder, recursive)
        return sorted(_without_folders(_listed(folder, recursive)))

    def list_page(self, folder: str, recursive: bool, after: str) -> tuple[list[FileInfo], str]:
        page = _listed(folder, recursive, after, tuning.LISTED_AT_ONCE)
        return _without_folders(page), page[-1].path if len(page) == tuning.LISTED_AT_ONCE else ""

    def delete(self, paths: Iterable[str]) -> None:
        paths = list(paths)
        super().delete(path for path in paths if not is_remote(path))
        with ThreadPoolExecutor(_PARALLEL_DELETES) as pool:
            list(pool.map(_delete, filter(is_remote, paths)))


def _listed(folder: str, recursive: bool, after: str = "", most: int | None = None) -> list[FileInfo]:
    with suppress(FileNotFoundError), request(folder) as buckets:
        return list(islice(buckets.list(folder.rstrip("/") + "/", "" if recursive else "/", after), most))
    return []


def _without_folders(found: list[FileInfo]) -> list[FileInfo]:
    """Consoles and mounts make an empty object to stand for a folder."""
    return [info for info in found if not info.path.endswith("/")]


def _noted(path: str, stored: Versioned) -> Versioned:
    if path.endswith(f"/{CATALOG}"):
        _catalogs[path] = stored
    return stored


def _put(path: str, data: bytes, replacing: str | None) -> str:
    try:
        with request(path) as buckets:
            return _noted(path, Versioned(data, buckets.put(path, data, replacing))).version
    except FileNotFoundError as error:
        if replacing:
            raise VersionChanged(path) from error
        scheme, bucket, _ = split_url(path)
        raise TurnmillError(
            f"There is no bucket {scheme}://{bucket}. Create it, or correct the name."
        ) from error


def _delete(path: str) -> None:
    with suppress(FileNotFoundError), request(path) as buckets:
        buckets.delete(path)


class _Object(io.RawIOBase):
    """One version of an object, read by ranges."""

    def __init__(self, path: str) -> None:
        with request(path) as buckets:
            self._info, self._version = buckets.head(path)
        self._position = 0
        self._window = memoryview(b"")
        self._window_start = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._info.size)[whence]
        if position < 0:
            raise OSError(22, "Cannot seek before the start", self._info.path)
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._info.size:
            return 0
        if not 0 <= self._position - self._window_start < len(self._window):
            self._fetch(len(buffer))
        data = self._window[self._position - self._window_start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, wanted: int) -> None:
        is_scan = self._position == self._window_start + len(self._window)
        ahead = min(4 * len(self._window), _LARGEST_FETCH) if is_scan else 0
        stop = min(self._position + max(wanted, ahead, _FIRST_FETCH), self._info.size)
        with suppress(VersionChanged), request(self._info.path) as buckets:
            part = buckets.get(self._info.path, range(self._position, stop))
            if part.version == self._version:
                self._window, self._window_start = memoryview(part.data), self._position
                return
        raise ShardChanged(self._info.path, "it was replaced while it was being read. Run again.")
