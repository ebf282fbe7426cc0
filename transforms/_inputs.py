"""Taking in a PCollection that any transform may have made."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

import apache_beam as beam
from apache_beam.typehints.typehints import is_consistent_with

from turnmill.cleaning.turns import merge_again
from turnmill.config import Source
from turnmill.config.steps import StepRecord
from turnmill.core.blocks import Conversations, Turns
from turnmill.core.errors import UsageError
from turnmill.dataset.folder import Draft
from turnmill.episodes.block import Episodes
from turnmill.transforms._common import flat_map, in_one_window, map_each
from turnmill.transforms._records import RECORDS, ReadRecords
from turnmill.transforms._upstream import Upstream, is_marked

AnyBlock = TypeVar("AnyBlock", bound=Conversations)


def conversation_blocks(elements: beam.PCollection, transform: beam.PTransform) -> beam.PCollection:
    """Blocks, from blocks or plain records. Without a type hint, only an element can tell which it is."""
    if elements.element_type in (Episodes, Draft):
        raise UsageError(
            f"{type(transform).__name__} goes before AccumulateEpisodes. After it, use FilterEpisodes."
        )
    if is_marked(elements):
        return elements
    if elements.element_type in (Conversations, Turns):
        return _after_unknown_transform(elements, elements)
    windowed = in_one_window(elements) if elements.is_bounded else elements
    kinds = windowed | "Tell blocks from records" >> flat_map(_tag_blocks).with_outputs(
        "blocks", main="records"
    )
    kinds.blocks.element_type, kinds.records.is_bounded = Conversations, elements.is_bounded
    records = kinds.records | ReadRecords(Source(path=(RECORDS,)))
    blocks = (_after_unknown_transform(kinds.blocks, elements), records) | beam.Flatten()
    return Upstream().mark(blocks, Conversations)


def episode_blocks(elements: beam.PCollection, transform: beam.PTransform) -> beam.PCollection:
    """Names a missing stage while the pipeline is built, where type hints show it."""
    name = type(transform).__name__
    if elements.element_type is Draft:
        raise UsageError(f"{name} takes episodes, and these are in their dataset by now. Apply it earlier.")
    if not is_consistent_with(elements.element_type or Any, Episodes):
        raise UsageError(f"{name} takes episodes. Apply AccumulateEpisodes before it.")
    return elements if is_marked(elements) else _after_unknown_transform(elements, elements, Episodes)


def require_dataset(elements: beam.PCollection, transform: beam.PTransform) -> None:
    if elements.element_type in (Conversations, Turns, Episodes):
        raise UsageError(
            f"{type(transform).__name__} takes a written dataset. Apply WriteEpisodes before it."
        )


def _after_unknown_transform(
    blocks: beam.PCollection, made: beam.PCollection, kind: type = Conversations
) -> Any:
    record = StepRecord(made.producer.full_label.partition("/")[0] if made.producer else "a transform", "")
    checked = blocks | "Note other transform" >> map_each(_with_unknown_step, record).with_output_types(kind)
    return Upstream().mark(checked, kind)


def _with_unknown_step(block: Conversations, record: StepRecord) -> Conversations:
    """It may have changed any text, and no config can repeat it."""
    block = merge_again(block) if isinstance(block, Turns) else block
    return replace(block, steps=(*block.steps, record))


def _tag_blocks(element: Any) -> Iterator[Any]:
    yield beam.pvalue.TaggedOutput("blocks", element) if isinstance(element, Conversations) else element
