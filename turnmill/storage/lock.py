"""One writer at a time on an output, without a dead writer keeping the next one out.

A local folder has a file lock. A bucket has a lease: an object that its holder keeps rewriting, each write
conditional. No clocks are compared: another writer takes over only once the object stops changing.
"""

import fcntl
import os
import signal
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import msgspec

from turnmill.core import tuning
from turnmill.core.errors import TurnmillError
from turnmill.core.terminal import console, excerpt
from turnmill.storage.files import Files, VersionChanged, Versioned, is_remote, join

LOCK = "store/lock"


def writer_lock(output: str, files: Files) -> AbstractContextManager[None]:
    """Hold the output for the length of the block, or raise a TurnmillError that names who does."""
    path = join(output, LOCK)
    return _hold_lease(output, path, files) if is_remote(output) else _hold_file(output, path)


@contextmanager
def _hold_file(output: str, path: str) -> Iterator[None]:
    """The kernel drops an flock when its process ends, however it ends."""
    try:
        descriptor = _lock(output, path)
    except OSError as error:
        raise TurnmillError(f"Cannot write to {output}: {error.strerror}.") from error
    try:
        os.ftruncate(descriptor, 0)
        # The name only serves another writer's message, and a full disk must not stop the run that clears it.
        with suppress(OSError):
            os.write(descriptor, _this_writer().encode())
        yield
    finally:
        with suppress(FileNotFoundError):
            # If the output was removed meanwhile, this path may be another writer's lock by now.
            if os.path.samestat(os.stat(path), os.fstat(descriptor)):
                os.remove(path)
        os.close(descriptor)


def _lock(output: str, path: str) -> int:
    while True:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with open(descriptor, errors="replace") as file:
                raise _refusal(output, file.read()) from None
        # The last holder removes the file, and may have done so since it was opened here.
        if os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)


class _Holder(msgspec.Struct):
    writer: str
    token: uuid.UUID
    # S3 names a version by its content, so each renewal must differ.
    renewals: int = 0


def _this_writer() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _refusal(output: str, writer: str) -> TurnmillError:
    who = f" ({excerpt(writer)})" if writer else ""
    return TurnmillError(
        f"Another run is writing to {output}{who}. Wait for it or stop it, or choose another output."
    )


@contextmanager
def _hold_lease(output: str, path: str, files: Files) -> Iterator[None]:
    """If the lease is lost, say to a suspended laptop, the main thread is interrupted as by Ctrl-C."""
    holder = _Holder(_this_writer(), uuid.uuid4())
    with _sign_of_life(holder):
        lease = _Lease(output, path, files, holder)
        lease.acquire()
        heartbeat = threading.Thread(target=lease.keep, name="turnmill-lease", daemon=True)
        heartbeat.start()
        try:
            yield
        finally:
            lease.ending.set()
            heartbeat.join()
            lease.release()


class _Lease:
    def __init__(self, output: str, path: str, files: Files, holder: _Holder) -> None:
        self._output, self._path, self._files, self._own = output, path, files, holder
        self._version = ""
        self._is_lost = False
        self.ending = threading.Event()

    def acquire(self) -> None:
        while not self._write():
            found = self._read()
            if found and not self._is_abandoned(found):
                raise _refusal(self._output, self._holder_in(found).writer)
            self._version = found.version if found else ""

    def keep(self) -> None:
        while not self.ending.wait(tuning.HEARTBEAT_SECONDS):
            # An outage is ridden out: the next write that gets through tells whether the lease held.
            with suppress(TurnmillError):
                if not self._write():
                    self._is_lost = True
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
                    return

    def release(self) -> None:
        if self._is_lost:
            raise TurnmillError(
                f"This run lost its lock on {self._output} to another, and has stopped. "
                "Run again when the other has finished."
            )
        # A lock that cannot be removed lapses.
        with suppress(TurnmillError):
            if self._own_version():
                self._files.delete([self._path])

    def _write(self) -> bool:
        self._own.renewals += 1
        try:
            self._version = self._files.replace_version(
                self._path, msgspec.json.encode(self._own), self._version
            )
        except VersionChanged:
            # An earlier renewal may have got through although its answer did not.
            self._version = self._own_version()
        return bool(self._version)

    def _own_version(self) -> str:
        found = self._read()
        return found.version if found and self._holder_in(found).token == self._own.token else ""

    def _read(self) -> Versioned | None:
        try:
            return self._files.read_version(self._path)
        except FileNotFoundError:
            return None

    def _holder_in(self, found: Versioned) -> _Holder:
        try:
            return msgspec.json.decode(found.data, type=_Holder)
        except msgspec.DecodeError as error:
            raise TurnmillError(f"{self._path} is not Turnmill's lock. Move it away.") from error

    def _is_abandoned(self, found: Versioned) -> bool:
        holder = self._holder_in(found)
        with suppress(FileNotFoundError, PermissionError):
            return _has_died_here(holder)
        console(stderr=True).print(
            f"{self._output} is locked by {excerpt(holder.writer)}. "
            f"Waiting up to {tuning.LEASE_SECONDS:.0f} s to see whether it is still running."
        )
        deadline = time.monotonic() + tuning.LEASE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(tuning.HEARTBEAT_SECONDS / 5)
            if (latest := self._read()) != found:
                return latest is None
        return True


def _sign_path(holder: _Holder) -> str:
    return os.path.join(tempfile.gettempdir(), f"turnmill-writer-{holder.token.hex}")


@contextmanager
def _sign_of_life(holder: _Holder) -> Iterator[None]:
    """A locked local file. Unlike a process id, it is never reused, nor confused between containers."""
    with open(_sign_path(holder), "x") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with suppress(FileNotFoundError):
                os.remove(file.name)


def _has_died_here(holder: _Holder) -> bool:
    """Raises FileNotFoundError for a writer on another machine."""
    with open(_sign_path(holder)) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        os.remove(file.name)
        return True
