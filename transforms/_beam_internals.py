"""All that relies on Beam's private names. pyproject.toml allows only the versions that CI tests.

A user's own pipeline meets only `pipeline_client`, `RootTransform` and `Stateless`. The rest is for the
commands.
"""

import os
import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from types import SimpleNamespace
from typing import Any

import apache_beam as beam
from apache_beam.io.filesystems import FileSystems
from apache_beam.metrics import monitoring_infos
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions
from apache_beam.portability import common_urns
from apache_beam.portability.api import beam_fn_api_pb2
from apache_beam.runners.portability.fn_api_runner.execution import GroupingBuffer
from apache_beam.runners.portability.fn_api_runner.fn_runner import BundleManager, FnApiRunner
from apache_beam.runners.portability.fn_api_runner.worker_handlers import EmbeddedWorkerHandler, StateServicer
from apache_beam.runners.worker import sdk_worker, statecache, statesampler
from apache_beam.runners.worker.bundle_processor import DATA_INPUT_URN, DATA_OUTPUT_URN
from apache_beam.transforms.core import get_function_args_defaults

from turnmill.storage.clients import S3, Client, CloudStorage, gcs_emulator, has_extra

# Calls each of the functions in another process, and gives their results in order.
Spread = Callable[[Sequence[Callable[[], Any]]], list[Any]]
# Each group of a GroupByKey is a bundle of its own, up to this many, so a free worker can take the next.
_MOST_BUNDLES = 1024
# With each taken to be this large, Beam's cache of 100 MB holds the last ten side inputs.
_SIDE_INPUT_BYTES = 10 << 20
_PRECOMBINE = common_urns.combine_components.COMBINE_PER_KEY_PRECOMBINE.urn
_PASSING_ON = {DATA_INPUT_URN, DATA_OUTPUT_URN, common_urns.primitives.FLATTEN.urn}


def google_session(options: PipelineOptions) -> Any:
    """An HTTP session with the credentials that Beam submits jobs with."""
    from apache_beam.io.gcp.gcsio import create_storage_client

    return create_storage_client(options, not options.view_as(GoogleCloudOptions).no_auth)._http


def silence_loopback_workers() -> None:
    """A worker in this process prints each traceback that it reports, even after its job has ended."""
    sdk_worker.print = lambda *_, **__: None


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
    """FnApiRunner, with the bundles of each stage given to `spread`, or else run on the calling thread.

    Beam's own worker processes listen on every interface, and the runner hangs when one is killed.
    """

    def __init__(self, spread: Spread | None = None, workers: int = 1) -> None:
        super().__init__()
        self._spread, self._workers = spread, workers

    def run_pipeline(self, pipeline: beam.Pipeline, options: Any) -> Any:
        try:
            with _without_measuring():
                return super().run_pipeline(pipeline, options)
        except RuntimeError as error:
            # Beam wraps whatever interrupts a step.
            if isinstance(error.__context__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise

    def _get_bundle_manager(self, stage: Any) -> Any:
        # State and timers stay with the runner, so a stage that has them stays in its process.
        if stage.stage.is_stateful():
            return super()._get_bundle_manager(stage)
        kinds = {step.spec.urn for step in stage.stage.transforms}
        # Sending elements to a worker would cost more than only passing them on does.
        if not self._spread or kinds <= _PASSING_ON:
            return _Bundles(stage, None, 1)
        # Each bundle hands the launcher a partial result of a combiner, which may be large.
        return _Bundles(stage, self._spread, self._workers if _PRECOMBINE in kinds else _MOST_BUNDLES)


class _Unsampled(statesampler.StateSampler):
    """Collects metrics, but does not time the steps.

    A bundle would end only when the timing thread next woke, up to 200 ms later, and no option sets that.
    """

    def start(self) -> None:
        statesampler.set_current_tracker(self)

    def stop_if_still_running(self) -> None:
        statesampler.set_current_tracker(None)


@contextmanager
def _without_measuring() -> Iterator[None]:
    """Beam neither times the steps nor weighs the side inputs that it caches.

    Each weighing visits the globals of every imported module, which took a tenth of a small commit.
    """
    own = statesampler.StateSampler, statecache.get_deep_size
    statesampler.StateSampler, statecache.get_deep_size = _Unsampled, lambda *_: _SIDE_INPUT_BYTES
    try:
        yield
    finally:
        statesampler.StateSampler, statecache.get_deep_size = own


class _Bundles:
    """In place of Beam's bundle managers, which deal out a stage's elements in advance.

    Those also set a stage up when it has no element, as most have in a small job.
    """

    def __init__(self, stage: Any, spread: Spread | None, most: int) -> None:
        self._stage, self._spread, self._most = stage, spread, most

    def process_bundle(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, bytes], *timers: Any, **more: Any
    ) -> tuple[Any, list[Any]]:
        stage, most = self._stage, self._most
        shares = [(name, data) for name, buffer in inputs.items() for data in _shares(buffer, most) if data]
        if not shares:
            return beam_fn_api_pb2.InstructionResponse(), []
        if len(shares) == 1 or not self._spread:
            here = BundleManager(stage, cache_token_generator=FnApiRunner.get_cache_token_generator(False))
            return here.process_bundle(inputs, outputs, *timers, **more)  # type: ignore[no-any-return]
        work = partial(_process_bundle, _pickled_stage(stage), [*outputs])
        results = self._spread([partial(work, dict.fromkeys(inputs, b"") | dict([each])) for each in shares])
        # In the order of the shares, so that nothing depends on which worker was first.
        for _, made in results:
            for name, data in made:
                stage.get_buffer(outputs[name], name).append(data)
        return _merged(response for response, _ in results), []


def _shares(buffer: Any, most: int) -> Iterable[bytes]:
    """A buffer's encoded elements, in pieces. Any but a GroupByKey's come as earlier bundles wrote them."""
    if isinstance(buffer, GroupingBuffer):
        return (data for share in buffer.partition(max(min(len(buffer._table), most), 1)) for data in share)
    return list(buffer)


def _pickled_stage(stage: Any) -> bytes:
    """A stage's steps and side inputs, and an id by which a worker tells it from the last one."""
    descriptor, side_inputs = stage.process_bundle_descriptor, {}
    for encoded, values in stage.execution_context.state_servicer._state.items():
        key = beam_fn_api_pb2.StateKey.FromString(encoded)
        if getattr(key, key.WhichOneof("type")).transform_id in descriptor.transforms:
            side_inputs[encoded] = values
    return pickle.dumps((descriptor.SerializeToString(), side_inputs, uuid.uuid4().bytes))


class _StageWorker(EmbeddedWorkerHandler):
    """Beam's in-memory worker, for the bundles of one stage."""

    def __init__(self, stage: bytes) -> None:
        encoded, side_inputs, _ = pickle.loads(stage)
        descriptor, state = beam_fn_api_pb2.ProcessBundleDescriptor.FromString(encoded), StateServicer()
        state._state.update(side_inputs)
        known = SimpleNamespace(_process_bundle_descriptors={descriptor.id: descriptor})
        super().__init__(None, state, None, known)
        self.stage = stage
        self.request = beam_fn_api_pb2.ProcessBundleRequest(process_bundle_descriptor_id=descriptor.id)


_last_worker: list[_StageWorker] = []


def _worker_for(stage: bytes) -> _StageWorker:
    """A process sets a stage up for the first of its bundles, and tears it down when the next stage comes."""
    if _last_worker and _last_worker[0].stage != stage:
        _last_worker.pop().stop_worker()
    if not _last_worker:
        _last_worker.append(_StageWorker(stage))
    return _last_worker[0]


def _process_bundle(
    stage: bytes, outputs: list[str], inputs: Mapping[str, bytes]
) -> tuple[bytes, list[tuple[str, bytes]]]:
    """Runs in a worker process. Gives Beam's response, and the encoded elements of each output."""
    worker, bundle = _worker_for(stage), uuid.uuid4().hex
    for name, data in inputs.items():
        stream = worker.data_conn.output_stream(bundle, name)
        stream.write(data)
        stream.close()
    with _without_measuring():
        request = beam_fn_api_pb2.InstructionRequest(instruction_id=bundle, process_bundle=worker.request)
        response = worker.push(request).get()
    # Beam's own metrics of each step would cost the launcher more to add up than all else in a bundle.
    response.process_bundle.ClearField("monitoring_data")
    _keep_metrics(response, filter(monitoring_infos.is_user_monitoring_info, _metrics_of(response)))
    made = [(each.transform_id, each.data) for each in worker.data_conn.input_elements(bundle, outputs)]
    return response.SerializeToString(), made


def _merged(responses: Iterable[bytes]) -> Any:
    merged = beam_fn_api_pb2.InstructionResponse.FromString(b"".join(responses))
    _keep_metrics(merged, monitoring_infos.consolidate(_metrics_of(merged)))
    return merged


def _metrics_of(response: Any) -> Any:
    return response.process_bundle.monitoring_infos


def _keep_metrics(response: Any, metrics: Iterable[Any]) -> None:
    kept = list(metrics)
    del _metrics_of(response)[:]
    _metrics_of(response).extend(kept)


def pipeline_client(scheme: str) -> Client | None:
    """A bucket's client with the credentials in a pipeline's options, such as `impersonate_service_account`.

    It is None until a launcher or a worker has given those options to Beam's file systems.
    """
    options = FileSystems._pipeline_options
    return None if options is None else _client(scheme, options, os.getpid())


@lru_cache(maxsize=2)
def _client(scheme: str, options: PipelineOptions, process: int) -> Client | None:
    if not has_extra(scheme):
        return None
    if scheme == "s3":
        from apache_beam.io.aws.clients.s3 import boto3_client

        return S3(boto3_client.Client(options).client)
    from apache_beam.io.gcp import gcsio, gcsio_retry

    # Beam's retry policy reports throttling to Dataflow, which then holds back from adding workers.
    return CloudStorage(
        gcsio.create_storage_client(options, not gcs_emulator()), gcsio_retry.get_retry(options)
    )
