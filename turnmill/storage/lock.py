"""One writer at a time on an output, without a dead writer keeping the next one out."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from turnmill.core.errors import TurnmillError
from turnmill.storage.files import Files, is_remote, join
from turnmill.storage.lease import hold_lease, refusal, this_writer

LOCK = "store/lock"


def writer_lock(output: str, files: Files) -> AbstractContextManager[None]:
    """Hold the output for the length of the block, or raise a TurnmillError that names who does."""
    path = join(output, LOCK)
    return hold_lease(output, path, files) if is_remote(output) else _hold_file(output, path)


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
            os.write(descriptor, this_writer().encode())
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
                raise refusal(output, file.read()) from None
        # The last holder removes the file, and may have done so since it was opened here.
        if os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)
