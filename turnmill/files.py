"""The few file operations that Turnmill needs, on local folders and buckets. No path is a pattern."""

import os
import posixpath
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import BinaryIO, NamedTuple, cast

import pyarrow as pa
import pyarrow.fs as pafs

TEMPORARY_PREFIX = ".turnmill-"


class FileInfo(NamedTuple):
    path: str
    size: int
    modified: float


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
    """Files through Arrow, which needs no Beam. Pipelines use the subclass in `turnmill.transforms`."""

    def open(self, path: str) -> BinaryIO:
        """The stored bytes, seekable and never decompressed. Raises FileNotFoundError."""
        if not is_remote(path):
            return open(path, "rb")
        system, inner = _locate(path)
        return cast(BinaryIO, system.open_input_file(inner))

    def read(self, path: str) -> bytes:
        with self.open(path) as file:
            return file.read()

    def write(self, path: str, data: bytes | pa.Buffer) -> None:
        """Make the file appear whole or not at all, and be on disk on return."""
        if is_remote(path):
            system, inner = _locate(path)
            with system.open_output_stream(inner, compression=None) as stream:
                stream.write(data)
        else:
            _write_locally(path, data)

    def stat(self, path: str) -> FileInfo | None:
        """None where `path` is not a file."""
        system, inner = _locate(path)
        info = system.get_file_info(inner)
        return FileInfo(path, info.size, info.mtime_ns / 1e9) if info.is_file else None

    def walk(self, folder: str) -> list[FileInfo]:
        """Every file at any depth below `folder`, sorted by path."""
        system, inner = _locate(folder.rstrip("/") or "/")
        found = system.get_file_info(pafs.FileSelector(inner, recursive=True, allow_not_found=True))
        return sorted(
            FileInfo(join(folder, info.path[len(inner) :].lstrip("/")), info.size, info.mtime_ns / 1e9)
            for info in found
            if info.is_file
        )

    def delete(self, paths: Iterable[str]) -> None:
        """Remove the files. One that is gone already is no error."""
        for path in paths:
            system, inner = _locate(path)
            with suppress(FileNotFoundError):
                system.delete_file(inner)


def _write_locally(path: str, data: bytes | pa.Buffer) -> None:
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    temporary = os.path.join(folder, TEMPORARY_PREFIX + uuid.uuid4().hex)
    try:
        with open(temporary, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        with suppress(OSError):
            os.remove(temporary)
        raise OSError(error.errno, error.strerror, path) from error
    # The new name is only on disk once its folder is.
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _locate(path: str) -> tuple[pafs.FileSystem, str]:
    if not is_remote(path):
        return pafs.LocalFileSystem(), os.path.abspath(path)
    scheme, inner = path.split("://", 1)
    return _bucket_system(scheme, inner.split("/", 1)[0]), inner


@cache
def _bucket_system(scheme: str, bucket: str) -> pafs.FileSystem:
    return pafs.FileSystem.from_uri(f"{scheme}://{bucket}")[0]
