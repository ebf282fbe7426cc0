"""The few shapes from which all the transforms are put together, and the coder of blocks.

A single element, such as a `Draft`, fans out into tasks. Their results all come back to it on one worker, so
they describe blocks or files and never hold their data.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, SupportsInt

import apache_beam as beam
import pyarrow as pa
from apache_beam.metrics import Metrics
from apache_beam.pipeline import PipelineVisitor

from turnmill.core.blocks import Block, Conversations, Turns
from turnmill.core.errors import TurnmillError, UsageError, disk_error, pack_error
from turnmill.episodes.block import Episodes
from turnmill.transforms._beam_internals import Stateless

METRICS_NAMESPACE = "turnmill"

# Each is told an activity, how many more of its tasks are done, and how many it has.
_listeners: list[Callable[[str, int, int], None]] = []


@contextmanager
def listening(listener: Callable[[str, int, int], None]) -> Iterator[None]:
    """Hear of the progress that is reported in this process. Runners show no metrics until the end."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def record_metrics(counts: Mapping[str, SupportsInt]) -> None:
    for name, amount in counts.items():
        if amount:
            Metrics.counter(METRICS_NAMESPACE, str(name)).inc(int(amount))


class PlainErrors:
    """A mixin for DoFns whose errors are plain messages, or end in a token where `PackErrors` asks for it."""

    packs_errors = False

    def outputs_of(
        self, function: Callable[..., Iterable[Any]], /, *args: Any, **kwargs: Any
    ) -> Iterator[Any]:
        try:
            yield from function(*args, **kwargs)
        except (TurnmillError, OSError) as error:
            known = error if isinstance(error, TurnmillError) else disk_error(error)
            raise RuntimeError(
                f"{known} ({pack_error(known)})" if self.packs_errors else str(known)
            ) from error


class _Call(Stateless, PlainErrors, beam.DoFn):
    """Calls a plain function."""

    def __init__(self, function: Callable[..., Iterable[Any]]) -> None:
        self._function = function

    def process(self, element, *args, **kwargs):  # type: ignore[no-untyped-def]
        return self.outputs_of(self._function, element, *args, **kwargs)

    def infer_output_type(self, input_type: Any) -> Any:
        return beam.typehints.Any  # Beam would come to the same by tracing the bytecode


class PackErrors(PipelineVisitor):
    """For a command's pipeline, whose launcher raises a worker's error again with `unpack_error`."""

    def visit_transform(self, node: Any) -> None:
        if isinstance(step := getattr(node.transform, "fn", None), PlainErrors):
            step.packs_errors = True


def flat_map(function: Callable[..., Iterable[Any]], *args: Any, **kwargs: Any) -> beam.ParDo:
    """`beam.FlatMap` for Turnmill's logic."""
    return beam.ParDo(_Call(function), *args, **kwargs)


def map_each(function: Callable[..., Any], *args: Any, **kwargs: Any) -> beam.ParDo:
    """`beam.Map` for Turnmill's logic."""
    return flat_map(partial(_once, function), *args, **kwargs)


def in_one_window(elements: beam.PCollection, label: str = "One window") -> beam.PCollection:
    """The elements in the global window, since a dataset is made of all of them."""
    if not elements.is_bounded:
        raise UsageError(
            "A dataset cannot be written from a stream, which never ends. Land the messages with "
            "LandMessages, and let `turnmill watch` commit them."
        )
    if elements.windowing.is_default():
        return elements
    return elements | label >> beam.WindowInto(beam.window.GlobalWindows())


class FanOut(beam.PTransform):
    """From one element to the tasks that `make_tasks` makes of it, spread over the workers."""

    def __init__(self, activity: str, make_tasks: Callable[..., Iterable[Any]], *args: Any) -> None:
        super().__init__(activity)
        self._activity, self._make_tasks, self._args = activity, make_tasks, args

    def expand(self, whole: beam.PCollection) -> beam.PCollection:
        number = flat_map(partial(numbered, self._make_tasks), *self._args).with_output_types(tuple[int, Any])
        # Reshuffle's random keys would load the workers unevenly, as there are few tasks.
        return (
            whole
            | "Number" >> number
            | "Spread" >> beam.GroupByKey()
            | "Start" >> flat_map(started, self._activity)
        )


class ForEach(beam.PTransform):
    """Calls the tasks that `make_tasks` makes of one element, with `args`. Out: `fold(element, results)`.

    The element travels with its tasks. If it went round them to meet their results as a side input, each
    such stage would double the paths through the job's graph, and Flink's optimizer walks all of them.
    """

    def __init__(
        self, activity: str, make_tasks: Callable[..., Iterable[Any]], fold: Callable[..., Any], *args: Any
    ) -> None:
        super().__init__(activity)
        self._activity, self._make_tasks, self._fold, self._args = activity, make_tasks, fold, args

    def expand(self, whole: beam.PCollection) -> beam.PCollection:
        return (
            whole
            | "Number" >> flat_map(_with_tasks, self._make_tasks).with_output_types(tuple[int, Any])
            | "Spread" >> beam.GroupByKey()
            | "Work" >> flat_map(_work, self._activity, *self._args).with_output_types(tuple[int, Any])
            | "Collect" >> beam.GroupByKey()
            | "Fold" >> map_each(_folded, self._fold)
        )


def _with_tasks(whole: Any, make_tasks: Callable[..., Iterable[Any]]) -> Iterator[tuple[int, Any]]:
    yield from numbered(make_tasks, whole)
    yield 0, pickle.dumps(whole)  # beside the first task, so that it needs no bundle of its own


def _work(group: tuple[int, Iterable[Any]], activity: str, *args: Any) -> Iterator[tuple[int, Any]]:
    """Gives the element as number -1, and each result under its task's number, all with one key."""
    number, values = group
    for value in values:
        if isinstance(value, bytes):
            yield 0, (-1, value)
        else:
            yield from (
                (0, (number, pickle.dumps(task(*args)))) for task in started((number, [value]), activity)
            )


def _folded(group: tuple[int, Iterable[tuple[int, bytes]]], fold: Callable[..., Any]) -> Any:
    whole, *results = (pickle.loads(data) for _, data in sorted(group[1]))
    return fold(whole, results)


def _once(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
    yield function(*args, **kwargs)


def numbered(make_tasks: Callable[..., Iterable[Any]], *args: Any) -> Iterator[tuple[int, Any]]:
    """Each task is pickled here, or Beam would do so at every step, to learn its size."""
    tasks = list(make_tasks(*args))
    return ((number, (pickle.dumps(task), len(tasks))) for number, task in enumerate(tasks))


def started(group: tuple[int, Iterable[tuple[bytes, int]]], activity: str) -> Iterator[Any]:
    for task, total in group[1]:
        report_progress(activity, 0, total)
        yield pickle.loads(task)
        report_progress(activity, 1, total)


def report_progress(activity: str, finished: int, total: int) -> None:
    if _listeners:  # only the last, since a forked worker also has copies of the launcher's
        _listeners[-1](activity, finished, total)


class BlockCoder(beam.coders.Coder):
    """Pickle, with a cheap size. Beam samples sizes between fused steps, by default through encoding."""

    def encode(self, value: Any) -> bytes:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

    def decode(self, encoded: bytes) -> Any:
        return pickle.loads(encoded)

    def estimate_size(self, value: Any) -> int:
        parts = vars(value).values() if isinstance(value, Block) else ()
        return sum(part.get_total_buffer_size() for part in parts if isinstance(part, pa.Table))


for _kind in (Block, Conversations, Turns, Episodes):
    beam.coders.registry.register_coder(_kind, BlockCoder)
