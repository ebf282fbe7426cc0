"""The default runner: Beam's FnApiRunner in this process, and a pool of processes for a large job."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.runner import PipelineRunner

from turnmill.core import tuning
from turnmill.pipelines.pool import WorkerPool, is_safe_to_fork
from turnmill.pipelines.runners.machine import affordable_workers
from turnmill.pipelines.runners.runner import Runner
from turnmill.transforms._beam_internals import EmbeddedRunner
from turnmill.transforms._common import listening, report_progress


class Workers(NamedTuple):
    most: int = 0  # or 0 for as many as the machine can take
    always: bool = False  # even for a job that is too small to gain from them


class EmbeddedLauncher(Runner):
    """Starts its pool for the first job that is large enough, and keeps it for later ones until `close`."""

    def __init__(self, options: PipelineOptions, workers: Workers, has_own_code: bool) -> None:
        super().__init__(FnApiRunner, options, extras=None)
        self.workers, self._has_own_code = workers, has_own_code
        self._pool: WorkerPool | None = None
        self._is_large, self._last_used = False, time.monotonic()

    def prepare(self, weight: int) -> None:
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
            self._pool = WorkerPool(size, fork=fork, prepare=partial(_prepare_worker, self._options))

    def warm_up(self, task: Callable[[], object]) -> None:
        if self._pool and self._is_large:
            self._pool.warm_up(task)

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
