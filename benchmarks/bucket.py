"""A bucket in memory that counts what is asked of it, in place of the clients of Cloud Storage and S3."""

import itertools
import threading
from bisect import bisect_right, insort
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import xxhash

from turnmill.core import tuning
from turnmill.storage.files import FileInfo, Versioned


class StatusError(Exception):
    def __init__(self, code: int) -> None:
        self.code = code


class CountingBucket:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()  # requests, listed objects, bytes down and bytes up
        self.downloads: Counter[str] = Counter()  # by path
        self._objects: dict[str, tuple[FileInfo, Versioned]] = {}
        self._paths: list[str] = []
        self._clock, self._lock = itertools.count(1), threading.RLock()

    @contextmanager
    def connected(self) -> Iterator["CountingBucket"]:
        with mock.patch("turnmill.storage.buckets._connect", return_value=self):
            yield self

    def touch(self, path: str) -> None:
        """As a change of storage class does."""
        info, stored = self._objects[path]
        self._objects[path] = info._replace(modified=next(self._clock)), stored

    def head(self, path: str) -> tuple[FileInfo, str]:
        info, stored = self._find(path)
        return info, stored.version

    def get(self, path: str, span: range | None = None) -> Versioned:
        data, version = self._find(path)[1]
        data = data[span.start : span.stop] if span else data
        self.counts["bytes down"] += len(data)
        self.downloads[path] += 1
        return Versioned(data, version)

    def put(self, path: str, data: bytes, replacing: str | None = None) -> str:
        with self._lock:
            self.counts.update({"requests": 1, "bytes up": len(data)})
            old = self._objects.get(path)
            if replacing not in (None, old[1].version if old else ""):
                raise StatusError(412)
            if not old:
                insort(self._paths, path)
            now = next(self._clock)
            info = FileInfo(path, len(data), now, xxhash.xxh3_64_hexdigest(data))
            self._objects[path] = info, Versioned(data, f"{id(self)}-{now}")
            return self._objects[path][1].version

    def list(self, prefix: str, delimiter: str, after: str = "") -> Iterator[FileInfo]:
        while True:
            with self._lock:
                start = bisect_right(self._paths, max(prefix, after))
                paths = self._paths[start : start + tuning.LISTED_AT_ONCE]
                page = [self._objects[path][0] for path in paths if path.startswith(prefix)]
            self.counts.update({"requests": 1, "listed objects": len(page)})
            yield from (info for info in page if not (delimiter and delimiter in info.path[len(prefix) :]))
            if len(page) < tuning.LISTED_AT_ONCE:
                return
            after = page[-1].path

    def delete(self, path: str) -> None:
        with self._lock:
            self._find(path)
            del self._objects[path], self._paths[bisect_right(self._paths, path) - 1]

    def _find(self, path: str) -> tuple[FileInfo, Versioned]:
        self.counts["requests"] += 1
        if path not in self._objects:
            raise StatusError(404)
        return self._objects[path]
