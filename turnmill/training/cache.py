"""Files that readers map into memory. Many processes may share them, and none is removed while in use."""

import fcntl
import hashlib
import mmap
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import xxhash

from turnmill.core import tuning
from turnmill.core.errors import TurnmillError
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.checksums import checksum, signature
from turnmill.storage.files import TEMPORARY_PREFIX, Files, absolute

_NAME = "[0-9a-f]" * 32
_CHECKSUM = ".xxh128"


def cache_folder(given: str | os.PathLike[str] | None) -> str:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return absolute(os.fspath(given or os.environ.get("TURNMILL_CACHE") or f"{home}/turnmill/datasets"))


def mapped_files(cache: str, root: str, makers: Mapping[str, Callable[[], pa.Buffer]]) -> list[pa.Buffer]:
    """The content of each named file of the dataset at `root`, which is made if the cache lacks it."""
    folder = Path(cache, signature(root))
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(folder / "lock", "wb") as lock:
            # The first rank builds. The others wait here, and then find the files.
            fcntl.flock(lock, fcntl.LOCK_EX)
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
        with suppress(FileNotFoundError), open(path, "rb") as file:
            # The map keeps a copy of the descriptor, and with it this lock, for as long as it lives.
            fcntl.flock(file, fcntl.LOCK_SH)
            if hashlib.file_digest(file, xxhash.xxh3_128).hexdigest().encode() == noted.read_bytes():
                os.utime(path)
                return pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        data = make()
        Files().write(str(noted), checksum(data).encode())
        Files().write(str(path), data)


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
