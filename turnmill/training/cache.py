"""The reader's cache: one commit's episodes in mapped files, which outlast later commits.

Many processes may share the files, and none is removed while it is in use.
"""

import fcntl
import hashlib
import mmap
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from turnmill.core import tuning
from turnmill.core.arrays import Ints
from turnmill.core.errors import TurnmillError
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.checksums import checksum, signature
from turnmill.dataset.fetch import gather
from turnmill.dataset.folder import Store
from turnmill.dataset.plans import PackedRows, RowIndex, retirements
from turnmill.dataset.reader_files import ReaderFile, blocks_by_file, encode_file, file_name
from turnmill.dataset.tables import decode_tables
from turnmill.episodes.variety import varied_episodes
from turnmill.planning.rows import Gaps, RowTable
from turnmill.storage.files import TEMPORARY_PREFIX, Files, absolute

SPLITS = ("train", "validation")

_NAME = "[0-9a-f]" * 32
_CHECKSUM = ".xxh128"


class Snapshot:
    """The episodes of one commit, by their ids or their rows."""

    def __init__(self, store: Store, catalog: Catalog, cache: str) -> None:
        self.store, self.catalog, self.cache = store, catalog, cache
        runs = [run for split in SPLITS for run in blocks_by_file(catalog, split)]
        makers = {file_name(catalog, run): partial(encode_file, store, catalog, run) for run in runs}
        buffers = dict(zip(makers, _mapped_files(cache, store.root, makers), strict=True))
        parts = [ReaderFile(run[0], decode_tables(buffers[file_name(catalog, run)])) for run in runs]
        self._parts = {split: [part for part in parts if part.first.split == split] for split in SPLITS}

    def episodes(self, ids: Ints, split: str) -> pa.Table:
        parts = self._parts[split]
        return gather(ids, [part.first.first_id for part in parts], lambda n, some: parts[n].episodes(some))

    def token_rows(self, rows: Ints, split: str, retired: Gaps) -> pa.Table:
        """The stored tokens of packed rows, without the episodes that are `retired`."""
        parts = self._parts[split]
        firsts = [part.first.first_row for part in parts]
        return gather(rows, firsts, lambda n, some: parts[n].token_rows(some, retired))

    def table(self, as_of: int | None = None, split: str = "train") -> RowTable:
        """Which episodes each row holds, or held after the commit `as_of`."""
        catalog, parts = self.catalog, self._parts[split]
        known = retirements(catalog) if split == "train" else []
        retired = [each for each in known if as_of is None or each.commit <= as_of]
        if not catalog.settings.pack:
            return RowTable(retired)
        indexes = [(part.first, partial(self._row_index, split, n)) for n, part in enumerate(parts)]
        return PackedRows(catalog, retired, indexes)

    def varied_ids(self) -> Iterator[Ints]:
        """In chat format, a few live training episodes of each file, which have every form of message."""
        retired = self.table().retired_ids
        for part in self._parts["train"]:
            live = np.flatnonzero(~retired.holds(part.ids_at(np.arange(len(part.columns)))))
            yield part.ids_at(varied_episodes(part.columns, live))

    def __reduce__(self) -> tuple[Any, ...]:
        # A loader's worker maps the same files, which its parent keeps from being removed.
        return Snapshot, (self.store, self.catalog, self.cache)

    def _row_index(self, split: str, number: int) -> RowIndex:
        return self._parts[split][number].index()


def latest_snapshot(store: Store, catalog: Catalog, cache: str) -> Snapshot:
    """The snapshot of this commit, or of a later one if that removes its files while they are copied."""
    while True:
        try:
            return Snapshot(store, catalog, cache)
        except TurnmillError:
            before, catalog = catalog, store.catalog()
            if catalog == before:
                raise


def cache_folder(given: str | os.PathLike[str] | None) -> str:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return absolute(os.fspath(given or os.environ.get("TURNMILL_CACHE") or f"{home}/turnmill/datasets"))


def _mapped_files(cache: str, root: str, makers: Mapping[str, Callable[[], pa.Buffer]]) -> list[pa.Buffer]:
    """The content of each named file of the dataset at `root`, which is made if the cache lacks it."""
    folder = Path(cache, signature(root))
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _changing(folder):
            _tidy(folder, {f"{name}.arrow" for name in makers})
        return [_mapped(folder / f"{name}.arrow", make) for name, make in makers.items()]
    except OSError as error:
        raise TurnmillError(
            f"Cannot keep the reader's cache in {cache}: {error.strerror or error}. Free some space there, "
            "or name another folder with `cache` or TURNMILL_CACHE."
        ) from error


def clear_cache(cache: str, root: str) -> None:
    """Remove the dataset's files, and all others that are not in use, since it may have had another path."""
    for path in Path(cache).glob(f"{_NAME}/*"):
        if path.parent.name == signature(root) and path.name != "lock":
            path.unlink(missing_ok=True)
        elif path.suffix == ".arrow" or path.name.startswith(TEMPORARY_PREFIX):
            _remove_if_unused(path)


def clear_if_erased(root: str, before: Catalog | None, after: Catalog | None) -> None:
    """A commit that meets a removed person again may erase text which earlier commits had added."""
    if before and after and before.removals != after.removals:
        files = {block.conversations for block in after.blocks}
        if not files.issuperset(block.conversations for block in before.blocks):
            clear_cache(cache_folder(None), root)


def _mapped(path: Path, make: Callable[[], pa.Buffer]) -> pa.Buffer:
    """A file that does not match the checksum beside it is made again."""
    noted = path.with_suffix(_CHECKSUM)
    while True:
        checked = Files().stat(str(path))
        with suppress(FileNotFoundError), open(path, "rb") as file:
            # The map keeps a copy of the descriptor, and with it this lock, for as long as it lives.
            fcntl.flock(file, fcntl.LOCK_SH)
            if hashlib.file_digest(file, xxhash.xxh3_128).hexdigest().encode() == noted.read_bytes():
                os.utime(path)
                return pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        with _changing(path.parent):
            # The first rank makes it. The others wait here, and then all check the new file at once.
            if Files().stat(str(path)) in (checked, None):
                data = make()
                Files().write(str(noted), checksum(data).encode())
                Files().write(str(path), data)


@contextmanager
def _changing(folder: Path) -> Iterator[None]:
    with open(folder / "lock", "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _tidy(folder: Path, wanted: set[str]) -> None:
    for path in (*folder.glob(f"{_NAME}.arrow"), *folder.glob(f"{TEMPORARY_PREFIX}*")):
        if path.name not in wanted:
            _remove_if_unused(path)
    others = []
    for path in folder.parent.glob(f"{_NAME}/{_NAME}.arrow"):
        with suppress(FileNotFoundError):
            if path.parent != folder:
                others.append((path.stat(), path))
    total = 0
    for status, path in sorted(others, key=lambda each: -each[0].st_mtime):
        total += status.st_size
        if total > tuning.OTHER_CACHES_BYTES:
            _remove_if_unused(path)


def _remove_if_unused(path: Path) -> None:
    with suppress(BlockingIOError, FileNotFoundError), open(path, "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()
        path.with_suffix(_CHECKSUM).unlink()
