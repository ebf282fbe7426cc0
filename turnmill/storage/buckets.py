"""Objects in buckets: which client serves a path, when a request is repeated, and what its failure means."""

import errno
import io
import os
import random
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from typing import Any, BinaryIO, TypeVar

from turnmill.core import tuning
from turnmill.core.errors import ShardChanged, TurnmillError
from turnmill.storage.clients import Client, FileInfo, Versioned, default_client, split_url

T = TypeVar("T")

# A request costs about as much as a megabyte, so a seek fetches little and a scan fetches more each time.
_FIRST_FETCH = 256 << 10
_LARGEST_FETCH = 16 << 20
_ATTEMPTS = 6
# boto3 repeats a request, but not one whose body breaks off.
_BROKEN_BODY = ("ResponseStreamingError", "IncompleteReadError", "ReadTimeoutError")
# These have no status that says so.
_NOT_SIGNED_IN = (
    "NoCredentialsError",
    "RefreshError",
    "ExpiredToken",
    "InvalidToken",
    "TokenRetrievalError",
    "UnauthorizedSSOTokenError",
)
_GRANT_ACCESS = {
    "gs": "Run `gcloud auth application-default login`, or give the account Storage Object User there.",
    "s3": "Set AWS credentials that may get, put, list and delete objects there.",
}

# A commit makes sure several times that this file is still the same, which its version tells.
_CATALOG = "/dataset.json"
_catalogs: dict[str, Versioned] = {}

_client_sources: list[Callable[[str], Client | None]] = []


class VersionChanged(TurnmillError):
    """An object is no longer the version that a request named."""


def prefer_clients(source: Callable[[str], Client | None]) -> None:
    """Ask `source` for the client of a scheme first. This is how a pipeline's credentials get here."""
    _client_sources.append(source)


def _connect(path: str) -> Client:
    scheme, bucket, _ = split_url(path)
    preferred = (source(scheme) for source in _client_sources)
    return next(filter(None, preferred), None) or _default_client(scheme, bucket, os.getpid())


@cache
def _default_client(scheme: str, bucket: str, process: int) -> Client:
    """A forked process, such as a data loader's worker, must not share its parent's connections."""
    return default_client(scheme, bucket)


def _request(verb: str, path: str, send: Callable[[Client], T]) -> T:
    """Raises FileNotFoundError, VersionChanged, or a TurnmillError that says what to do."""
    attempt = 0
    while True:
        try:
            return send(_connect(path))
        except (TurnmillError, FileNotFoundError):
            raise
        except Exception as error:  # the libraries share no type of error
            # 409 means that two writes met. A write that is sent again keeps its condition.
            may_pass = _status(error) == 409 or type(error).__name__ in _BROKEN_BODY
            if (attempt := attempt + 1) == _ATTEMPTS or not may_pass:
                raise _explained(verb, path, error) from error
        time.sleep(tuning.BUCKET_RETRY_SECONDS * 2**attempt * random.uniform(0.5, 1))


def _status(error: Exception) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        name, status = response.get("Error", {}).get("Code"), response["ResponseMetadata"]["HTTPStatusCode"]
    else:
        name, status = type(error).__name__, getattr(error, "code", None)
    return 401 if name in _NOT_SIGNED_IN else status


def _explained(verb: str, path: str, error: Exception) -> Exception:
    cause = str(error)[:500].rstrip(". ")
    match _status(error):
        case 404:
            return FileNotFoundError(errno.ENOENT, "No such object or bucket", path)
        # A range is only past the end if the object has been replaced by a shorter one.
        case 412 | 416:
            return _changed(path)
        case 401 | 403:
            advice = _GRANT_ACCESS[split_url(path)[0]]
            return TurnmillError(f"Access to {path} was denied, on trying to {verb} it ({cause}). {advice}")
    return TurnmillError(
        f"Cannot {verb} {path}: {cause}. Check the connection and the credentials, and run again."
    )


def _changed(path: str) -> VersionChanged:
    return VersionChanged(f"{path} was changed by another writer. Run again when that has finished.")


def stat(path: str) -> FileInfo | None:
    if split_url(path)[2]:
        with suppress(FileNotFoundError):
            return _head(path)[0]
    return None


def _head(path: str) -> tuple[FileInfo, str]:
    return _request("read", path, lambda client: client.head(path))


def read(path: str) -> Versioned:
    known = _catalogs.get(path)
    if known and _head(path)[1] == known.version:
        return known
    return _remembered(path, _request("read", path, lambda client: client.get(path)))


def write(path: str, data: bytes, replacing: str | None = None) -> str:
    """Returns the new version. `replacing` is the only version to write over, or "" for no object."""
    try:
        version = _request("write", path, lambda client: client.put(path, data, replacing))
    except FileNotFoundError as error:
        raise (_changed(path) if replacing else _no_bucket(path)) from error
    except VersionChanged:
        # A write whose answer was lost is sent again, and is then refused because of itself.
        with suppress(FileNotFoundError):
            if (found := read(path)).data == data:
                return found.version
        raise
    return _remembered(path, Versioned(data, version)).version


@contextmanager
def writing(path: str) -> Iterator[BinaryIO]:
    """Goes through a local file, since a stream would commit half an object when an error closes it."""
    # The file has no name, so even a process that is killed leaves nothing of it.
    with tempfile.TemporaryFile(prefix="turnmill-") as file:
        yield file
        file.flush()
        try:
            _request("write", path, lambda client: client.upload(path, file))
        except FileNotFoundError as error:
            raise _no_bucket(path) from error


def abort_uploads(folder: str, names: Collection[str]) -> None:
    with suppress(FileNotFoundError):
        _request("clear unfinished uploads from", folder, lambda client: client.abort_uploads(folder, names))


def _no_bucket(path: str) -> TurnmillError:
    scheme, bucket, _ = split_url(path)
    return TurnmillError(f"There is no bucket {scheme}://{bucket}. Create it, or correct the name.")


def _remembered(path: str, stored: Versioned) -> Versioned:
    if stored.version and path.endswith(_CATALOG):
        _catalogs[path] = stored
    return stored


def listing(
    folder: str, recursive: bool, after: str = "", most: int | None = None
) -> tuple[list[FileInfo], str]:
    """The files among the first `most` objects past `after`, and the last one's path if more may follow."""
    prefix, delimiter, found = folder.rstrip("/") + "/", "" if recursive else "/", []
    with suppress(FileNotFoundError):
        found = _request(
            "list", folder, lambda client: [*islice(client.list(prefix, delimiter, after), most)]
        )
    # Consoles and mounts make an empty object to stand for a folder.
    files = [info for info in found if not info.path.endswith("/")]
    return files, found[-1].path if len(found) == most else ""


def delete(path: str) -> None:
    with suppress(FileNotFoundError):
        _request("delete", path, lambda client: client.delete(path))


class Seekable(io.RawIOBase):
    """A file that reads from its `_position`, so that a seek costs nothing."""

    def __init__(self, path: str, size: int) -> None:
        self._path, self._size, self._position = path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "Cannot seek before the start", self._path)
        self._position = position
        return position


class ObjectReader(Seekable):
    """One version of an object, read by ranges."""

    def __init__(self, path: str) -> None:
        info, self._version = _head(path)
        super().__init__(path, info.size)
        self._window = memoryview(b"")
        self._window_start = 0

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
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
        stop = min(self._position + max(wanted, ahead, _FIRST_FETCH), self._size)
        path, span = self._path, range(self._position, stop)
        with suppress(VersionChanged):
            part = _request("read", path, lambda client: client.get(path, span))
            if part.version == self._version:
                self._window, self._window_start = memoryview(part.data), self._position
                return
        raise ShardChanged(path, "it was replaced while it was being read. Run again.")
