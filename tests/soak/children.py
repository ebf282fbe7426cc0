"""Runs a command in a forked child, which stops before each file operation until its parent lets it go on.

The parent has imported everything, so a child costs only its own work.
"""

import gc
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from typing import NamedTuple

from turnmill.core.errors import TurnmillError
from turnmill.pipelines.commit import commit, writing
from turnmill.pipelines.runners import choose_runner
from turnmill.pipelines.watch import Watcher

_OPERATIONS = ("open", "os.rename", "os.remove", "os.listdir")
_PAUSE, _MESSAGE = b"\0", b"!"
# Of a watch's clock. The last turns outwait its patience.
_TURN_SECONDS = (0, 1.5, 1.5, 1.5, 40, 40)


class Ending(NamedTuple):
    kind: str  # done, killed, refused or crashed
    message: str
    operations: int


def _runner(config, workers):
    return choose_runner(config, [f"--direct_num_workers={workers}", "--no_pipeline_type_check"])


def run(config, workers, overwrite=False):
    commit(config, runner=_runner(config, workers), overwrite=overwrite)


def watch(config, workers):
    class Reporter:
        now = 0.0

        def committed(self, before, after):
            pass

        def warn(self, message):
            if "was rotated away" not in message:
                problems.append(message)

    problems, reporter = [], Reporter()
    with writing(config, _runner(config, workers)) as writer:
        watcher = Watcher(writer, reporter, clock=lambda: reporter.now)
        for seconds in _TURN_SECONDS:
            reporter.now += seconds
            watcher.poll({})
    if problems:
        raise TurnmillError(problems[0])


def in_child(command, folder, before_operation):
    """`before_operation(number)` says whether to kill the child, which waits to touch `folder`."""
    (from_child, to_parent), (from_parent, to_child) = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        gc.disable()  # a search would copy every page of the parent's memory
        os.close(to_child)
        _serve(command, str(folder), from_parent, to_parent)
    os.close(to_parent)
    os.close(from_parent)
    operations = 0
    with open(from_child, "rb", buffering=0) as reports, open(to_child, "wb", buffering=0) as answers:
        try:
            while reports.read(1) == _PAUSE and not before_operation(operations):
                operations += 1
                answers.write(_PAUSE)
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        kind, _, message = reports.read().lstrip(_PAUSE).decode().partition(":")
    return Ending(kind or "killed", message, operations)


def _serve(command, folder, from_parent, to_parent):
    one_at_a_time = threading.Lock()

    def pause(event, arguments):
        if event in _OPERATIONS and str(arguments[0]).startswith(folder):
            with one_at_a_time:
                os.write(to_parent, _PAUSE)
                if not os.read(from_parent, 1):
                    os._exit(1)

    sys.addaudithook(pause)
    try:
        command()
        ending = "done:"
    except TurnmillError as error:
        ending = f"refused:{error}"
    except BaseException:
        ending = f"crashed:{traceback.format_exc()}"
    with one_at_a_time, suppress(OSError):
        os.write(to_parent, _MESSAGE + ending.encode()[:4000])
    os._exit(0)
