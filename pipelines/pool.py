"""The embedded runner's worker processes: a `ProcessPoolExecutor` that ends with its launcher.

This module imports neither Beam nor Arrow, so that a new worker can prepare its process before they load.
"""

import ctypes
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from queue import Empty, SimpleQueue
from types import ModuleType
from typing import Any, TypeVar

from turnmill.core.errors import TurnmillError
from turnmill.pipelines.process import CLOUD_CLIENTS, importing, set_up_logging, set_up_process

_Result = TypeVar("_Result")
_PR_SET_PDEATHSIG = 1
_SECONDS_BETWEEN_CHECKS = 0.5


def is_safe_to_fork() -> bool:
    """Whether this process has one thread. A copy would keep for ever the locks that any others held."""
    return sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 1


class WorkerPool:
    """Worker processes that talk to the launcher over pipes.

    Forked workers start at once, and share the launcher's modules and tokenizer. The others are new
    interpreters, which import those again and then call `prepare`. Both kinds then call `warm_up`, which
    fills their caches. An error in that is ignored, since the first task that needs those meets it again.
    """

    def __init__(
        self, size: int, *, fork: bool, prepare: Callable[[], object], warm_up: Callable[[], object]
    ) -> None:
        self.size = size
        unused = [name for name in CLOUD_CLIENTS if name not in sys.modules]
        hidden = [name for name, module in sys.modules.items() if module is None]
        start = (_start_forked, ()) if fork else (_start_spawned, (pickle.dumps(prepare), unused, hidden))
        with _starting_workers():
            context = multiprocessing.get_context("fork" if fork else "spawn")
            self._executor = ProcessPoolExecutor(size, context, *start)
        # The executor starts its processes on demand. Now, they get ready while the pipeline is built.
        self._submit([warm_up] * size)

    def as_completed(self, tasks: Sequence[Callable[[], _Result]]) -> Iterator[tuple[int, _Result]]:
        """The index and the result of each task. After an error, `close` the pool to stop the other tasks."""
        finished = SimpleQueue[int]()
        try:
            futures = self._submit(tasks)
            for index, future in enumerate(futures):
                future.add_done_callback(lambda _, index=index: finished.put(index))  # type: ignore[misc]
            for _ in futures:
                index = self._next_of(finished)
                yield index, futures[index].result()
        except BrokenProcessPool as error:
            raise TurnmillError(
                "A worker process ended unexpectedly. Most often the system has killed it for lack of "
                f"memory. The last commit stands: run again with fewer than {self.size} workers, such as "
                f"--direct_num_workers={max(self.size // 2, 1)}."
            ) from error

    def close(self) -> None:
        """Kill the workers and wait for them, so that none writes to the dataset afterwards."""
        for process in self._processes():
            process.kill()
        # The executor would wait for ever for the rest of a result that a worker had begun to send.
        self._executor._result_queue._writer.close()  # type: ignore[attr-defined]
        self._executor.shutdown()

    def _submit(self, tasks: Sequence[Callable[[], _Result]]) -> list[Future[_Result]]:
        with _starting_workers():
            return [self._executor.submit(_run, task) for task in tasks]

    def _next_of(self, finished: SimpleQueue[int]) -> int:
        while True:
            with suppress(Empty):
                return finished.get(timeout=_SECONDS_BETWEEN_CHECKS)
            # The executor notices a dead worker itself, unless that one died while it sent a result.
            if wait([process.sentinel for process in self._processes()], timeout=0):
                raise BrokenProcessPool

    def _processes(self) -> list[Any]:
        return [*self._executor._processes.values()]  # Python has no public way to them before 3.14


@contextmanager
def _starting_workers() -> Iterator[None]:
    """Keeps from a new worker the launcher's program, the modules of the current folder, and Ctrl-C."""
    # Python would run the program again in each worker. Its functions are pickled by value, so need not be.
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    was_safe = os.environ.get("PYTHONSAFEPATH", "")
    os.environ["PYTHONSAFEPATH"] = "1"
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        sys.modules["__main__"], os.environ["PYTHONSAFEPATH"] = main, was_safe
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_forked() -> None:
    _follow_launcher()
    gc.freeze()  # a search for garbage would copy every page that is shared with the launcher
    _use_one_core()


def _start_spawned(prepare: bytes, unused: Sequence[str], hidden: Sequence[str]) -> None:
    _follow_launcher()
    set_up_process()
    set_up_logging()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    with importing(without=unused):
        pickle.loads(prepare)()
    _use_one_core()


def _follow_launcher() -> None:
    """Leave Ctrl-C to the launcher, and end when it does, even if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    del os.environ["PYTHONSAFEPATH"]
    if sys.platform == "linux":  # unlike the thread, this works while a long call holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_end_with_launcher, name="turnmill-launcher", daemon=True).start()


def _end_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher
    launcher.join()
    os._exit(1)


def _use_one_core() -> None:
    """Arrow and the tokenizers would each start a thread for every core, in every worker."""
    import pyarrow

    pyarrow.set_cpu_count(1)
    os.environ["RAYON_NUM_THREADS"] = os.environ["FASTOKENS_BPE_THREADS"] = "1"


def _run(task: Callable[[], _Result]) -> _Result:
    try:
        return task()
    except BaseException as error:
        # An error that cannot be unpickled would break the pool. Its text is all that a runner passes on.
        text = str(error) if type(error) is RuntimeError else f"{type(error).__name__}: {error}"
        raise RuntimeError(text) from error
    finally:
        sys.stdout.flush()  # what a user's step has printed would be lost when the pool closes
