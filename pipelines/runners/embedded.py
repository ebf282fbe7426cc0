"""Beam's in-memory runner with a thread for each core: no download, no socket, and a clean stop."""

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import apache_beam as beam
from apache_beam.pipeline import PipelineVisitor
from apache_beam.runners.common import DoFnSignature
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.typehints.typecheck import AbstractDoFnWrapper

from turnmill.transforms._steps import Stateless

_worker = threading.local()


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        # No limit reads as "max" in version 2, and as -1 in version 1.
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (cgroups / name).read_text().split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


class EmbeddedRunner(FnApiRunner):
    """After a failure or Ctrl-C, FnApiRunner leaves its other threads at work. This one stops them.

    It runs one pipeline.
    """

    def __init__(self) -> None:
        super().__init__()
        self._crew = _Crew()

    def run_pipeline(self, pipeline: beam.Pipeline, options: Any) -> Any:
        pipeline.visit(_AddStops())
        return super().run_pipeline(pipeline, options)

    def _execute_bundle(self, context: Any, stage: Any, inputs: Any) -> Any:
        for handler in stage.worker_handlers:
            handler.control_conn = _Control(handler, self._crew)
        try:
            return super()._execute_bundle(context, stage, inputs)
        except BaseException as error:
            self._crew.stop(error)
            self._crew.wait()
            raise (error if isinstance(error, KeyboardInterrupt) else self._crew.failures[0]) from None


class _Crew:
    """The threads that are inside a bundle, and why they should stop."""

    def __init__(self) -> None:
        self.failures: list[BaseException] = []
        self._working = 0
        self._changed = threading.Condition()

    def work(self, task: Callable[[], Any]) -> Any:
        with self._changed:
            self._working += 1
        _worker.crew = self
        try:
            self.check()
            return task()
        except BaseException as error:
            self.stop(error)
            raise
        finally:
            del _worker.crew
            with self._changed:
                self._working -= 1
                self._changed.notify_all()

    def stop(self, reason: BaseException) -> None:
        self.failures.append(reason)

    def check(self) -> None:
        if self.failures:
            raise _Stopped("The run is stopping.")

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._working)


class _Stopped(BaseException):
    """Passes through a DoFn's own error handling, as KeyboardInterrupt does."""


class _Control:
    """An embedded worker runs a whole bundle inside `push`."""

    def __init__(self, handler: Any, crew: _Crew) -> None:
        self._handler, self._crew = handler, crew

    def push(self, request: Any) -> Any:
        return self._crew.work(lambda: self._handler.push(request))


class _StoppableDoFn(Stateless, AbstractDoFnWrapper):
    """Looks for a stop before each element and after each output."""

    def wrapper(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Iterator[Any] | None:
        _worker.crew.check()
        outputs = method(*args, **kwargs)
        return None if outputs is None else _until_stopped(outputs)


def _until_stopped(outputs: Iterable[Any]) -> Iterator[Any]:
    for output in outputs:
        yield output
        _worker.crew.check()


class _AddStops(PipelineVisitor):
    def visit_transform(self, node: Any) -> None:
        step = node.transform
        # Beam reads state, timers and restrictions off a DoFn's own class, where a wrapper would hide them.
        if isinstance(step, beam.ParDo) and not isinstance(step.dofn, _StoppableDoFn):
            signature: DoFnSignature = step._signature
            if not signature.is_stateful_dofn() and not signature.is_splittable_dofn():
                step.fn = step.dofn = _StoppableDoFn(step.dofn)
