"""Keeping in memory the columns that every commit reads of the committed blocks, such as their fingerprints.

Only a watch does so. A stored file never changes, so what was checked once stays good.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import pyarrow as pa

from turnmill.core import tuning
from turnmill.dataset.catalog import StoredFile

Tables = dict[str, pa.Table]
_Key = tuple[str, frozenset[str] | None]  # a file's checksum, and the columns

_KEPT_COMMITS = 10
_in_use: list["RememberedTables"] = []


class RememberedTables:
    def __init__(self) -> None:
        self._tables: dict[_Key, Tables] = {}
        self._last_read: dict[_Key, int] = {}
        self._commit = self._bytes = 0

    @contextmanager
    def for_commit(self) -> Iterator[None]:
        """A commit's stages get their store by pickling, so they find this through the process."""
        self._commit += 1
        self._last_read = {
            key: at for key, at in self._last_read.items() if self._commit - at <= _KEPT_COMMITS
        }
        self._tables = {key: tables for key, tables in self._tables.items() if key in self._last_read}
        self._bytes = sum(map(_size, self._tables.values()))
        _in_use.append(self)
        try:
            yield
        finally:
            _in_use.remove(self)

    def load(self, stored: StoredFile, names: Collection[str] | None, load: Callable[[], Tables]) -> Tables:
        key = stored.checksum, None if names is None else frozenset(names)
        tables = self._tables.get(key) or load()
        # A block's text is read only by the commit that stores it, and is not worth keeping.
        recurs = self._last_read.get(key, self._commit) < self._commit
        if (
            recurs
            and key not in self._tables
            and self._bytes + _size(tables) <= tuning.REMEMBERED_TABLE_BYTES
        ):
            self._tables[key] = tables
            self._bytes += _size(tables)
        self._last_read[key] = self._commit
        return dict(tables)


def remembered(stored: StoredFile, names: Collection[str] | None, load: Callable[[], Tables]) -> Tables:
    return _in_use[-1].load(stored, names, load) if _in_use else load()


def _size(tables: Tables) -> int:
    return sum(table.get_total_buffer_size() for table in tables.values())
