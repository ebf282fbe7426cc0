"""The few file operations that Turnmill needs, on local folders and buckets. No path is a pattern."""

import errno
import io
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from glob import escape, glob
from stat import S_ISDIR, S_ISREG
from typing import BinaryIO

import pyarrow as pa

from turnmill.core import tuning
from turnmill.core.errors import TurnmillError
from turnmill.storage import buckets
from turnmill.storage.buckets import VersionChanged as VersionChanged
from turnmill.storage.clients import FileInfo as FileInfo
from turnmill.storage.clients import Versioned as Versioned
from turnmill.storage.clients import split_url as split_url

TEMPORARY_PREFIX = ".turnmill-"
# The clients keep ten connections.
_PARALLEL_DELETES = 8


def is_remote(path: str) -> bool:
    return "://" in path


def join(folder: str, *names: str) -> str:
    return posixpath.join(folder, *names)


def absolute(path: str, base: str = "") -> str:
    """`path` as it reads from anywhere, where a relative one starts at `base`."""
    if is_remote(path):
        return path.rstrip("/")
    path = os.path.expanduser(path)
    return join(base, path) if is_remote(base) else os.path.abspath(os.path.join(base, path))


class Files:
    """Local files, and objects in Cloud Storage and S3. It holds no state, so it can travel to workers."""

    def open(self, path: str) -> BinaryIO:
        """The stored bytes, seekable and never decompressed. Raises FileNotFoundError."""
        return io.BufferedReader(buckets.ObjectReader(path)) if is_remote(path) else open(path, "rb")

    def read(self, path: str) -> bytes:
        if is_remote(path):
            return buckets.read(path).data
        with self.open(path) as file:
            return file.read()

    def write(self, path: str, data: bytes | pa.Buffer, *, syncs_folder: bool = True) -> None:
        """Make the file appear whole or not at all, and be on disk on return.

        Without `syncs_folder`, a power cut may lose it until `sync_folders`, which serves many files.
        """
        if is_remote(path):
            buckets.write(path, bytes(data))
        else:
            with _writing_locally(path, syncs_folder) as file:
                file.write(data)

    def writing(self, path: str) -> AbstractContextManager[BinaryIO]:
        """Like `write`, for content that is written piece by piece and may not fit in memory."""
        return buckets.writing(path) if is_remote(path) else _writing_locally(path)

    def sync_folders(self, paths: Iterable[str]) -> None:
        """Put on disk the names of these files."""
        for folder in {os.path.dirname(path) for path in paths if not is_remote(path)}:
            with suppress(FileNotFoundError):
                _sync_folder(folder)

    def discard_unfinished(self, folder: str, names: Collection[str]) -> None:
        """Remove what a process that was killed while `writing` these files has left in the folder."""
        if is_remote(folder):
            buckets.abort_uploads(folder, names)
        else:
            self.delete(glob(os.path.join(escape(folder), TEMPORARY_PREFIX + "[0-9a-f]" * 32)))

    def read_version(self, path: str) -> Versioned:
        """An object in a bucket, for `replace_version`. Raises FileNotFoundError."""
        return buckets.read(path)

    def replace_version(self, path: str, data: bytes, version: str) -> str:
        """Write over that version only ("" for no object), and return the new one. Raises VersionChanged."""
        return buckets.write(path, data, version)

    def stat(self, path: str) -> FileInfo | None:
        """None where `path` is not a file."""
        if is_remote(path):
            return buckets.stat(path)
        found = _stat_locally(path)
        return _local_info(path, found) if found and S_ISREG(found.st_mode) else None

    def walk(self, folder: str, recursive: bool = True) -> list[FileInfo]:
        """Every file at any depth below `folder`, or only those right in it, sorted by path."""
        return sorted(
            buckets.listing(folder, recursive)[0] if is_remote(folder) else _walk_locally(folder, recursive)
        )

    def list_page(self, folder: str, recursive: bool, after: str) -> tuple[list[FileInfo], str]:
        """One request's worth of a bucket's `walk` past `after`, and its last path if more may follow."""
        return buckets.listing(folder, recursive, after, tuning.LISTED_AT_ONCE)

    def delete(self, paths: Iterable[str]) -> None:
        """Remove the files. One that is gone already is no error."""
        remote = []
        for path in paths:
            if is_remote(path):
                remote.append(path)
            else:
                with suppress(FileNotFoundError):
                    os.remove(path)
        with ThreadPoolExecutor(_PARALLEL_DELETES) as pool:
            list(pool.map(buckets.delete, remote))


def _stat_locally(path: str) -> os.stat_result | None:
    if re.search("[\ud800-\udfff]", path):
        raise TurnmillError(f"The name of {path} is not UTF-8. Rename the file.")
    try:
        return os.stat(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise


def _local_info(path: str, found: os.stat_result) -> FileInfo:
    return FileInfo(path, found.st_size, found.st_mtime_ns / 1e9, inode=found.st_ino)


def _walk_locally(folder: str, recursive: bool) -> Iterator[FileInfo]:
    """Arrow's listing has no inodes, and a file's size and inode must be from one instant."""
    names = []
    with suppress(FileNotFoundError, NotADirectoryError):
        names = os.listdir(folder or ".")
    for path in (join(folder, name) for name in names):
        if found := _stat_locally(path):
            if S_ISREG(found.st_mode):
                yield _local_info(path, found)
            elif recursive and S_ISDIR(found.st_mode):
                yield from _walk_locally(path, recursive)


@contextmanager
def _writing_locally(path: str, syncs_folder: bool = True) -> Iterator[BinaryIO]:
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    temporary = os.path.join(folder, TEMPORARY_PREFIX + uuid.uuid4().hex)
    try:
        with open(temporary, "wb") as file:
            _inherit_access(temporary, path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException as error:
        with suppress(OSError):
            os.remove(temporary)
        if isinstance(error, OSError) and error.filename in (None, temporary):
            raise OSError(error.errno, error.strerror, path) from error
        raise
    if syncs_folder:
        _sync_folder(folder)


def _sync_folder(folder: str) -> None:
    """A new name is only on disk once its folder is."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _inherit_access(new: str, replaced: str) -> None:
    """Give a file the group and the mode of the one that it replaces, as far as the file system lets us."""
    with suppress(OSError):
        os.chown(new, -1, os.stat(replaced).st_gid)
    with suppress(OSError):
        shutil.copymode(replaced, new)
