"""The cleaning steps as transforms. The keywords of each built-in one are its settings in a config.

In: `Conversations` blocks or records, bounded or not. Out: blocks of merged turns.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import apache_beam as beam
from apache_beam.utils.python_callable import PythonCallableWithSource

from turnmill.cleaning.steps.python import FilterStep
from turnmill.cleaning.steps.step import apply_steps, require_applied_on_read, step_records
from turnmill.config import Source
from turnmill.config.base import Settings
from turnmill.config.steps import Steps, StepSettings
from turnmill.core.blocks import Conversations, Turns
from turnmill.transforms._common import map_each, record_metrics
from turnmill.transforms._upstream import Upstream, conversation_blocks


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
        if upstream.shared_steps is not None:
            upstream = upstream._replace(shared_steps=(*upstream.shared_steps, *self._steps))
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


class MergeSpeakerTurns(ApplySteps):
    """Trims each utterance, drops the empty ones, and joins each run by one speaker into a turn.

    In: `Conversations` blocks, or records that need no settings to be read; bounded or not. Out: blocks.
    Metrics: utterances, empty_utterances, merged, turns.
    """

    def __init__(self) -> None:
        super().__init__([])  # ApplySteps merges turns even when it has no step


Predicate = Callable[[dict[str, Any]], object]


class FilterConversations(ApplySteps):
    """Keeps the conversations for which `keep(conversation)` is true, and counts the others.

    In and out: `Conversations` blocks, before `AccumulateEpisodes`. A conversation is a dict of `id`,
    `source`, `kind` and `turns`, and a turn a dict of `speaker`, `role`, `text` and the kept fields.
    Metrics: filtered.
    """

    def __init__(self, keep: Predicate | str) -> None:
        super().__init__([FilterStep.parse({"function": as_function(keep)}, "FilterConversations")])


class Mask(ApplySteps):
    """Hides private data: `Mask()`, or with `kinds`, `patterns`, `style`, `allow` and a `python` function."""

    def __init__(self, *, python: Callable[[str], str] | str | None = None, **settings: Any) -> None:
        super().__init__([{"mask": settings | {"python": python and as_function(python)}}])


class Replace(ApplySteps):
    """Rewrites each match of a pattern: `Replace("colour", "color")`. Beam YAML names the second `with`."""

    def __init__(self, pattern: str, replacement: str = "", **settings: Any) -> None:
        super().__init__([{"replace": {"pattern": pattern, "with": replacement} | settings}])


class Drop(ApplySteps):
    """Drops each conversation that has a certain turn: `Drop(role="assistant", matches="as an AI")`.

    Metrics: "dropped by NAME".
    """

    def __init__(self, **conditions: Any) -> None:
        super().__init__([{"drop": conditions}])


class Only(ApplySteps):
    """Drops each conversation that lacks a certain turn: `Only(where={"reward": 1})`.

    Metrics: "dropped by NAME".
    """

    def __init__(self, **conditions: Any) -> None:
        super().__init__([{"only": conditions}])


class NoLoss(ApplySteps):
    """Keeps certain turns as context only: `NoLoss(role="assistant", shorter_than=3)`."""

    def __init__(self, **conditions: Any) -> None:
        super().__init__([{"no_loss": conditions}])


class SystemPrompt(ApplySteps):
    """Opens each dialogue and pair with this system prompt, in place of its own."""

    def __init__(self, text: str, name: str | None = None) -> None:
        super().__init__([{"system_prompt": text, "name": name}])
