"""Taking in a PCollection that any transform may have made."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.typehints.typehints import is_consistent_with

from turnmill.commit.other_transforms import Trace, account_for, after_other_transforms, traced
from turnmill.config import Source
from turnmill.config.steps import StepRecord
from turnmill.core.blocks import Conversations, Turns
from turnmill.core.errors import UsageError
from turnmill.dataset.folder import Draft
from turnmill.episodes.block import Episodes
from turnmill.sources.records import RECORDS
from turnmill.transforms._common import flat_map, in_one_window, map_each
from turnmill.transforms._records import ReadRecords
from turnmill.transforms._upstream import Origins, Upstream, is_marked


def conversation_blocks(elements: beam.PCollection, transform: beam.PTransform) -> beam.PCollection:
    """Blocks, from blocks or plain records. Without a type hint, only an element can tell which it is."""
    if elements.element_type is Episodes or is_dataset(elements):
        raise UsageError(
            f"{type(transform).__name__} goes before AccumulateEpisodes. After it, use FilterEpisodes."
        )
    if is_marked(elements):
        return elements
    upstream = Upstream.of(elements)
    if elements.element_type in (Conversations, Turns) or (upstream.transaction and upstream.sources):
        return _after_other_transforms(elements, elements, Conversations)
    windowed = in_one_window(elements) if elements.is_bounded else elements
    kinds = windowed | "Tell blocks from records" >> flat_map(_tag_blocks).with_outputs(
        "blocks", main="records"
    )
    kinds.blocks.element_type = Conversations
    kinds.records.is_bounded = kinds.blocks.is_bounded = elements.is_bounded
    records = kinds.records | ReadRecords(Source(path=(RECORDS,)))
    blocks = _after_other_transforms(kinds.blocks, elements, Conversations)
    return Upstream.of(blocks).mark((blocks, records) | "Add records" >> beam.Flatten(), Conversations)


def episode_blocks(elements: beam.PCollection, transform: beam.PTransform) -> beam.PCollection:
    """Names a missing stage while the pipeline is built, where the graph or type hints show it."""
    name = type(transform).__name__
    if is_dataset(elements):
        raise UsageError(f"{name} takes episodes, and these are in their dataset by now. Apply it earlier.")
    if not is_consistent_with(Origins.of(elements).element_type or elements.element_type or Any, Episodes):
        raise UsageError(f"{name} takes episodes. Apply AccumulateEpisodes before it.")
    return elements if is_marked(elements) else _after_other_transforms(elements, elements, Episodes)


def is_dataset(elements: beam.PCollection) -> bool:
    """Whether the PCollection's one element is a `Draft`."""
    return Draft in (elements.element_type, Origins.of(elements).element_type)


def require_dataset(elements: beam.PCollection, transform: beam.PTransform) -> None:
    if (Origins.of(elements).element_type or elements.element_type) in (Conversations, Turns, Episodes):
        raise UsageError(
            f"{type(transform).__name__} takes a written dataset. Apply WriteEpisodes before it."
        )


def _after_other_transforms(blocks: beam.PCollection, given: beam.PCollection, kind: type) -> Any:
    """The blocks among what was `given`, and an account of how they differ from Turnmill's last output."""
    origins, upstream = Origins.of(given), Upstream.of(given)
    step = StepRecord(" | ".join(origins.between) or "a transform", "")
    if given.is_bounded:  # no dataset is written from a stream
        blocks = in_one_window(blocks, "Blocks in one window")
        accounts = (blocks, *origins.ours) | _Compare(step.name, kind)
        blocks = (blocks, accounts) | "Add accounts" >> beam.Flatten()
    noted = blocks | "Note other transforms" >> map_each(after_other_transforms, step).with_output_types(kind)
    return upstream.with_steps(lambda _: [step]).mark(noted, kind)


class _Compare(beam.PTransform):
    """In: the blocks after some transforms, and then those before. Out: what `account_for` gives.

    It is a branch that only traces take, so the blocks themselves wait for nothing.
    """

    def __init__(self, step: str, kind: type) -> None:
        super().__init__("Compare")
        self._step, self._kind = step, kind

    def expand(self, inputs: Any) -> beam.PCollection:
        traces = [
            in_one_window(each, f"One window {number}")
            | f"Trace {number}" >> map_each(_trace, not number).with_output_types(tuple[str, Any])
            for number, each in enumerate(inputs)
        ]
        return (
            traces
            | beam.Flatten()
            | beam.GroupByKey()
            | "Account" >> flat_map(_account, self._step).with_output_types(self._kind)
        )


def _trace(block: Any, is_after: bool) -> tuple[str, tuple[bool, Trace]]:
    if not isinstance(block, Conversations):
        raise UsageError(
            f"A transform gave a {type(block).__name__} in place of a block. Read your own records with "
            "ReadConversations, and change blocks with dataclasses.replace."
        )
    key, trace = traced(block)
    return key, (is_after, trace)


def _account(group: tuple[str, Iterable[tuple[bool, Trace]]], step: str) -> Iterator[Conversations]:
    traces = sorted(group[1], key=lambda each: each[1].checksum)
    before, after = ([trace for is_after, trace in traces if is_after == side] for side in (False, True))
    return account_for(before, after, step)


def _tag_blocks(element: Any) -> Iterator[Any]:
    yield beam.pvalue.TaggedOutput("blocks", element) if isinstance(element, Conversations) else element
