"""The few file operations that Turnmill needs, on local folders and buckets. No path is a pattern."""

import errno
import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from stat import S_ISDIR, S_ISREG
from typing import BinaryIO, NamedTuple, cast
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.fs as pafs

from turnmill.core.errors import TurnmillError, UsageError

TEMPORARY_PREFIX = ".turnmill-"
# For each kind of bucket, the extra that a pipeline needs, and a package that comes with it.
BUCKET_EXTRAS = {"gs": ("gcp", "google-cloud-storage"), "s3": ("aws", "boto3")}


class FileInfo(NamedTuple):
    path: str
    size: int
    modified: float
    etag: str = ""  # a bucket's checksum of the object, which stays when only its time changes
    inode: int = 0  # by which a local file is found after it is renamed


class Versioned(NamedTuple):
    """An object's content, and the bucket's name for this version of it."""

    data: bytes
    version: str


class VersionChanged(TurnmillError):
    """An object is no longer the version that a request named."""

    def __str__(self) -> str:
        return f"{self.args[0]} was changed by someone else. Run again."


def is_remote(path: str) -> bool:
    return "://" in path


def split_url(path: str) -> tuple[str, str, str]:
    """The scheme, bucket and object name of a remote path."""
    scheme, _, inner = path.partition("://")
    bucket, _, name = inner.partition("/")
    if scheme not in BUCKET_EXTRAS or not bucket:
        raise UsageError(
            f"Turnmill cannot open {path}. Give a local path, gs://BUCKET/... or s3://BUCKET/..."
        )
    return scheme, bucket, name


def require_extra(path: str) -> None:
    """Refuse a bucket that a pipeline has no client for."""
    extra, package = BUCKET_EXTRAS[split_url(path)[0]]
    if not _is_installed(package):
        raise UsageError(
            f"{path} needs Turnmill's {extra} extra. In the checkout, run: pip install '.[{extra}]'"
        )


@cache
def _is_installed(package: str) -> bool:
    try:
        distribution(package)
    except PackageNotFoundError:
        return False
    return True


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
            with _writing_locally(path) as file:
                file.write(data)

    @contextmanager
    def writing(self, path: str) -> Iterator[BinaryIO]:
        """The same for content that is written piece by piece, and may not fit in memory."""
        if not is_remote(path):
            with _writing_locally(path) as file:
                yield file
            return
        # A stream to a bucket would commit half a file when an error closes it.
        with tempfile.TemporaryFile(prefix="turnmill-") as file:
            yield file
            file.seek(0)
            system, inner = _locate(path)
            with system.open_output_stream(inner, compression=None) as stream:
                shutil.copyfileobj(file, stream)

    def read_version(self, path: str) -> Versioned:
        """An object in a bucket, for `replace_version`. Raises FileNotFoundError."""
        raise NotImplementedError("Arrow gives no versions. Use BeamFiles.")

    def replace_version(self, path: str, data: bytes, version: str) -> str:
        """Write over that version only ("" for no object), and return the new one. Raises VersionChanged."""
        raise NotImplementedError("Arrow has no conditional write. Use BeamFiles.")

    def stat(self, path: str) -> FileInfo | None:
        """None where `path` is not a file."""
        if not is_remote(path):
            found = _stat_locally(path)
            return _local_info(path, found) if found and S_ISREG(found.st_mode) else None
        system, inner = _locate(path)
        info = system.get_file_info(inner)
        return FileInfo(path, info.size, info.mtime_ns / 1e9) if info.is_file else None

    def walk(self, folder: str, recursive: bool = True) -> list[FileInfo]:
        """Every file at any depth below `folder`, or only those right in it, sorted by path."""
        if not is_remote(folder):
            return sorted(_walk_locally(folder, recursive))
        system, inner = _locate(folder)
        found = system.get_file_info(pafs.FileSelector(inner, recursive=recursive, allow_not_found=True))
        return sorted(
            FileInfo(join(folder, info.path[len(inner) :].lstrip("/")), info.size, info.mtime_ns / 1e9)
            for info in found
            if info.is_file
        )

    def list_page(self, folder: str, recursive: bool, after: str) -> tuple[list[FileInfo], str]:
        """One request's worth of a bucket's `walk` past `after`, and its last path if more may follow."""
        raise NotImplementedError("Arrow lists only whole folders. Use BeamFiles.")

    def delete(self, paths: Iterable[str]) -> None:
        """Remove the files. One that is gone already is no error."""
        for path in paths:
            with suppress(FileNotFoundError):
                if is_remote(path):
                    system, inner = _locate(path)
                    system.delete_file(inner)
                else:
                    os.remove(path)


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
def _writing_locally(path: str) -> Iterator[BinaryIO]:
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
    # The new name is only on disk once its folder is.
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


def _locate(path: str) -> tuple[pafs.FileSystem, str]:
    scheme, bucket, name = split_url(path)
    return _bucket_system(scheme, bucket), f"{bucket}/{name}".rstrip("/")


@cache
def _bucket_system(scheme: str, bucket: str) -> pafs.FileSystem:
    """Arrow's client, at the endpoint that the service's own clients would take from the environment."""
    if scheme == "gs":
        url = urlsplit(os.environ.get("STORAGE_EMULATOR_HOST", ""))
        emulator = {"anonymous": True, "scheme": url.scheme, "endpoint_override": url.netloc}
        # By default it retries for 15 minutes, even when it has no credentials.
        return pafs.GcsFileSystem(retry_time_limit=timedelta(seconds=20), **(emulator if url.netloc else {}))
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        return pafs.S3FileSystem(endpoint_override=endpoint)
    return pafs.FileSystem.from_uri(f"s3://{bucket}")[0]
