"""Steps as transforms."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import apache_beam as beam
from apache_beam.utils.python_callable import PythonCallableWithSource

from turnmill.cleaning.steps.step import apply_steps, require_applied_on_read, step_records
from turnmill.config import Source
from turnmill.config.base import Settings
from turnmill.config.steps import Steps, StepSettings
from turnmill.core.blocks import Conversations, Turns
from turnmill.transforms._common import map_each, record_metrics
from turnmill.transforms._inputs import conversation_blocks
from turnmill.transforms._upstream import Upstream


class _Listed(Settings):
    steps: Steps


class ApplySteps(beam.PTransform):
    """Applies steps in order, given as a config lists them: `ApplySteps([{"python": tidy}])`.

    In: `Conversations` blocks or records, bounded or not. Out: blocks of merged turns. A step sees merged
    turns, and they are merged again after it. What it drops is counted under its name, and is not stored.
    Metrics: those of `MergeSpeakerTurns`, and "dropped by NAME".
    """

    def __init__(self, steps: Sequence[Any]) -> None:
        super().__init__()
        self._steps = _Listed.parse({"steps": steps}, type(self).__name__).steps

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        blocks = conversation_blocks(blocks, self)
        upstream = Upstream.of(blocks)
        if upstream.transaction:
            require_applied_on_read(self._steps, upstream.transaction.config.steps)
        applied = blocks | "Apply" >> map_each(_apply, self._steps).with_output_types(Turns)
        return upstream.with_steps(partial(step_records, self._steps, False)).mark(applied, Turns)


class MapConversations(ApplySteps):
    """The `python` step: `function` takes a conversation's dict, and returns it, or None to drop it."""

    def __init__(self, function: Callable[..., Any] | str, name: str | None = None) -> None:
        super().__init__([{"python": as_function(function), "name": name}])


def as_function(given: Callable[..., Any] | str) -> Any:
    """Beam YAML gives a function as its source or its full name, or as a config does: FILE:FUNCTION."""
    if not isinstance(given, str) or given.rpartition(":")[0].endswith(".py"):
        return given
    return PythonCallableWithSource(given)


def with_own_steps(blocks: beam.PCollection, sources: Sequence[Source]) -> beam.PCollection:
    if not any(source.steps for source in sources):
        return blocks
    return blocks | "Sources' steps" >> map_each(_apply_own).with_output_types(Conversations)


def _apply_own(block: Conversations) -> Conversations:
    return _apply(block, block.origin.steps, is_own=True) if block.origin else block


def _apply(block: Conversations, steps: Sequence[StepSettings], is_own: bool = False) -> Turns:
    applied = apply_steps(block, steps, is_own)
    record_metrics(applied.ledger.counts - block.ledger.counts)
    return applied
