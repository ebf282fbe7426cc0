"""All that relies on Beam's private names. pyproject.toml allows only the versions that CI tests.

A user's own pipeline meets only `file_system_options`, `RootTransform` and `Stateless`. The rest is for the
commands.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import apache_beam as beam
from apache_beam.io.filesystems import FileSystems
from apache_beam.metrics import monitoring_infos
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions
from apache_beam.pipeline import PipelineVisitor
from apache_beam.portability.api import beam_fn_api_pb2
from apache_beam.runners.portability.fn_api_runner.fn_runner import BundleManager, FnApiRunner
from apache_beam.runners.worker import statesampler
from apache_beam.transforms.core import get_function_args_defaults
from apache_beam.typehints.typecheck import AbstractDoFnWrapper

_worker = threading.local()


def file_system_options() -> PipelineOptions | None:
    """The options, and so the credentials, that a launcher or a worker gave to Beam's file systems."""
    return FileSystems._pipeline_options


def google_session(options: PipelineOptions) -> Any:
    """An HTTP session with the credentials that Beam submits jobs with."""
    from apache_beam.io.gcp.gcsio import create_storage_client

    return create_storage_client(options, not options.view_as(GoogleCloudOptions).no_auth)._http


class RootTransform(beam.PTransform):
    """One that Beam YAML lets a pipeline start with."""

    _yaml_requires_inputs = False


class Stateless:
    """A mixin for DoFns that use no state or timers.

    To find those, Beam inspects every method in `dir()`, eight times over for each step, unless the DoFn has
    an `_inspect_METHOD` to ask. That would be most of what a small commit costs.
    """

    def __dir__(self) -> list[str]:
        return ["process"]

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_inspect_"):
            raise AttributeError(name)
        return partial(_arguments, getattr(type(self), name.removeprefix("_inspect_")))


@cache
def _arguments(method: Callable[..., Any]) -> tuple[list[str], list[Any]]:
    names, defaults = get_function_args_defaults(method)
    return names[1:], defaults


class EmbeddedRunner(FnApiRunner):
    """FnApiRunner, with each stage's bundles on threads that it can stop and wait for. It opens no socket."""

    def __init__(self, workers: int) -> None:
        super().__init__()
        self._workers = workers

    def run_pipeline(self, pipeline: beam.Pipeline, options: Any) -> Any:
        pipeline.visit(_AddStops())
        with _without_sampling(), ThreadPoolExecutor(self._workers, "turnmill-worker") as self._threads:
            return super().run_pipeline(pipeline, options)

    def _get_bundle_manager(self, stage: Any) -> Any:
        # One key must not be worked on twice at once, so Beam runs a stateful stage on its own thread.
        if stage.stage.is_stateful():
            return super()._get_bundle_manager(stage)
        return _ParallelBundles(stage, self._threads)


class _Unsampled(statesampler.StateSampler):
    """Collects metrics, but does not time the steps.

    A bundle would end only when the timing thread next woke, up to 200 ms later, and no option sets that.
    """

    def start(self) -> None:
        statesampler.set_current_tracker(self)

    def stop_if_still_running(self) -> None:
        statesampler.set_current_tracker(None)


@contextmanager
def _without_sampling() -> Iterator[None]:
    sampled, statesampler.StateSampler = statesampler.StateSampler, _Unsampled
    try:
        yield
    finally:
        statesampler.StateSampler = sampled


class _ParallelBundles:
    """In place of Beam's ParallelBundleManager, which leaves its threads at work after a failure or Ctrl-C.

    That one also sets up each stage once for each worker, even with nothing to give it. Most stages have
    one element, so on many cores a small job would take many times as long.
    """

    def __init__(self, stage: Any, threads: ThreadPoolExecutor) -> None:
        self._stage, self._threads = stage, threads
        self._tokens = FnApiRunner.get_cache_token_generator(static=False)

    def process_bundle(self, inputs: Mapping[str, Any], *rest: Any, **more: Any) -> tuple[Any, list[Any]]:
        shares = zip(*(buffer.partition(self._stage.num_workers) for buffer in inputs.values()), strict=True)
        bundles, stopping = [], threading.Event()
        try:
            for share in shares:
                if any(map(any, share)):
                    named = dict(zip(inputs, share, strict=True))
                    bundles.append(self._threads.submit(self._process, stopping, named, *rest, **more))
            finished = wait(bundles, return_when=FIRST_EXCEPTION).done
        finally:
            stopping.set()
            wait(bundles)
        return _merged([bundle.result() for bundle in bundles if bundle in finished]), []

    def _process(self, stopping: threading.Event, *args: Any, **kwargs: Any) -> Any:
        _worker.stopping = stopping
        manager = BundleManager(self._stage, cache_token_generator=self._tokens)
        return manager.process_bundle(*args, **kwargs)[0]


def _merged(responses: Iterable[Any]) -> Any:
    merged = beam_fn_api_pb2.InstructionResponse()
    for response in responses:
        merged.MergeFrom(response)
    metrics = list(monitoring_infos.consolidate(merged.process_bundle.monitoring_infos))
    del merged.process_bundle.monitoring_infos[:]
    merged.process_bundle.monitoring_infos.extend(metrics)
    return merged


class _Stopped(BaseException):
    """Passes through a DoFn's own error handling, as KeyboardInterrupt does."""


class _StoppableDoFn(Stateless, AbstractDoFnWrapper):
    """Looks for a stop before each element and after each output."""

    def wrapper(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Iterator[Any] | None:
        _stop_if_asked()
        outputs = method(*args, **kwargs)
        return None if outputs is None else _until_stopped(outputs)


def _until_stopped(outputs: Iterable[Any]) -> Iterator[Any]:
    for output in outputs:
        yield output
        _stop_if_asked()


def _stop_if_asked() -> None:
    if hasattr(_worker, "stopping") and _worker.stopping.is_set():
        raise _Stopped("The run is stopping.")


class _AddStops(PipelineVisitor):
    def visit_transform(self, node: Any) -> None:
        step = node.transform
        # Beam reads state, timers and restrictions off a DoFn's own class, where a wrapper would hide them.
        if isinstance(step, beam.ParDo) and not isinstance(step.dofn, _StoppableDoFn):
            signature = step._signature
            if not signature.is_stateful_dofn() and not signature.is_splittable_dofn():
                step.fn = step.dofn = _StoppableDoFn(step.dofn)
