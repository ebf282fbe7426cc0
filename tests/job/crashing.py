"""Runs the job in a child process that dies, or finds its disk full, at a chosen change to the output."""

import errno
import itertools
import multiprocessing
import os
import signal

from tests.building import build
from turnmill.core import tuning
from turnmill.core.errors import TurnmillError
from turnmill.storage.files import Files

# Forking from a server that has imported Beam saves a second for each child.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.building"])

PART_BYTES = 6000


def run_until(point, fault, *args, work=build, **kwargs):
    """The child's exit code, and the changes that it had begun."""
    begun = _CONTEXT.Value("i", 0)
    child = _CONTEXT.Process(target=_run, args=(point, fault, begun, work, args, kwargs))
    child.start()
    child.join(120)
    child.kill()
    return child.exitcode, begun.value


def _run(point, fault, begun, work, args, kwargs):
    tuning.PART_BYTES = PART_BYTES
    counter, rename, delete = itertools.count(), os.replace, Files.delete
    has_room = False

    def change(deleted=None):
        nonlocal has_room
        number = next(counter)
        begun.value = number + 1
        if fault == "kill" and number == point:
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "full" and number >= point and not has_room:
            if not deleted:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            has_room = deleted.endswith(".parquet")

    os.replace = lambda *paths: (change(), rename(*paths))
    Files.delete = lambda files, paths: [(change(path), delete(files, [path])) for path in paths]
    try:
        work(*args, **kwargs)
    except (TurnmillError, OSError):
        os._exit(1)
