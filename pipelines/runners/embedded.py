"""The default runner: Beam's FnApiRunner in this process, and a pool of processes for a large job.

The pool has as many workers as the machine can take, within the limits of a container or a batch system.
"""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import apache_beam as beam
import psutil
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.runner import PipelineRunner

from turnmill.core import tuning
from turnmill.pipelines.pool import WorkerPool, is_safe_to_fork
from turnmill.pipelines.runners.runner import Runner
from turnmill.transforms._beam_internals import EmbeddedRunner
from turnmill.transforms._common import listening, report_progress

_ROOT = Path("/")


class Workers(NamedTuple):
    """What the user has asked of the pool."""

    most: int = 0  # or 0 for as many as the machine can take
    always: bool = False  # even for a job that is too small to gain from them


class EmbeddedLauncher(Runner):
    """Starts its pool for the first job that is large enough, and keeps it for later ones until `close`."""

    def __init__(self, options: PipelineOptions, workers: Workers, has_own_code: bool) -> None:
        super().__init__(FnApiRunner, options, extras=None)
        self.workers, self._has_own_code = workers, has_own_code
        self._pool: WorkerPool | None = None
        self._is_large, self._last_used = False, time.monotonic()

    def prepare(self, weight: int, warm_up: Callable[[], object] | None = None) -> None:
        """Call it before any shard is read, since Arrow's readers start threads, which rule out a fork."""
        # A user's file may open a connection or a device as it is imported, which copies must not share.
        fork = is_safe_to_fork() and not self._has_own_code
        worthwhile = tuning.POOLED_BYTES if fork or self._pool else tuning.SPAWNED_BYTES
        self._is_large = self.workers.always or weight >= worthwhile
        if not self._is_large:
            return
        size = self.workers.most or affordable_workers()
        if not self.workers.always:
            size = min(size, weight // tuning.LEAST_PART_BYTES + 1)
        if (size > 1 or self.workers.always) and not (self._pool and self._pool.size >= size):
            self.close()
            prepare = partial(_prepare_worker, self._options)
            self._pool = WorkerPool(size, fork=fork, prepare=prepare, warm_up=warm_up or os.getpid)

    def run(self, build: Callable[[beam.Pipeline], object]) -> None:
        try:
            super().run(build)
        except BaseException:
            self.close()
            raise

    def close(self, idle_for: float = 0) -> None:
        if time.monotonic() - self._last_used < idle_for:
            return
        pool, self._pool = self._pool, None
        if pool:
            pool.close()

    def _beam_runner(self) -> PipelineRunner:
        if not (self._pool and self._is_large):
            return EmbeddedRunner()
        return EmbeddedRunner(partial(self._spread, self._pool), self._pool.size)

    def _spread(self, pool: WorkerPool, bundles: Sequence[Callable[[], Any]]) -> list[Any]:
        results, tasks = {}, [partial(_reporting, each) for each in bundles]
        for index, (result, progress) in pool.as_completed(tasks):
            results[index] = result
            for report in progress:
                report_progress(*report)
        self._last_used = time.monotonic()
        return [results[index] for index in range(len(bundles))]


def _prepare_worker(options: PipelineOptions) -> None:
    FileSystems.set_options(options)  # they hold the credentials for buckets


def _reporting(bundle: Callable[[], Any]) -> tuple[Any, list[tuple[Any, ...]]]:
    """A bundle's result, and the progress that it reported in its worker."""
    progress: list[tuple[Any, ...]] = []
    with listening(lambda *report: progress.append(report)):
        return bundle(), progress


def affordable_workers() -> int:
    """One for each core, or as many as fit in memory. Each may come to hold all that the launcher does."""
    each = psutil.Process().memory_info().rss + tuning.WORKER_BYTES
    return max(min(usable_cores(), usable_memory() // each), 1)


def usable_cores(root: Path = _ROOT) -> int:
    """The cores within this process's affinity and its quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _limits(root, "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory(root: Path = _ROOT) -> int:
    """The bytes that can be had without swapping, and within this process's limit."""
    limits = _limits(root, "memory", ["memory.max"], ["memory.high"], ["memory.limit_in_bytes"])
    used = psutil.Process().memory_info().rss
    return int(min([psutil.virtual_memory().available, *(limit - used for (limit,) in limits)]))


def _limits(root: Path, controller: str, *spellings: list[str]) -> Iterator[list[int]]:
    """The numbers of each limit that is set. A spelling is the files that hold it in one cgroup version."""
    for folder in _cgroups(root, controller):
        for names in spellings:
            # No limit reads as "max" in version 2, and as -1 in version 1.
            with suppress(OSError, ValueError):
                numbers = [int(word) for name in names for word in (folder / name).read_text().split()]
                if numbers[0] > 0:
                    yield numbers


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folder of this process's cgroup, and those above it, whose limits hold too."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount, own = root / "sys/fs/cgroup" / (controllers and controller), Path(path.lstrip("/"))
                yield from (mount / each for each in (own, *own.parents))
