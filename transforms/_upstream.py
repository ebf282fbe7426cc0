"""Taking in a PCollection: what Turnmill's earlier transforms say of it, and what others did to it since."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.typehints.typehints import is_consistent_with

from turnmill.commit.other_transforms import Trace, account_for, after_other_transforms, traced
from turnmill.commit.transaction import Transaction
from turnmill.config import EpisodeSettings, Source, SplitSettings
from turnmill.config.steps import StepRecord, StepSettings
from turnmill.core.blocks import Conversations, Turns
from turnmill.core.errors import UsageError
from turnmill.dataset.folder import Draft, Store
from turnmill.episodes.block import Episodes
from turnmill.sources.records import RECORDS
from turnmill.transforms._common import flat_map, in_one_window, map_each
from turnmill.transforms._exchange import Exchange
from turnmill.transforms._records import ReadRecords

Steps = tuple[StepRecord, ...]


class Upstream(NamedTuple):
    """What the stages before a PCollection apply. A setting is None where they differ, or are not known."""

    sources: tuple[Source, ...] | None = None
    episodes: EpisodeSettings | None = None
    split: SplitSettings | None = None
    store: Store | None = None
    has_validation: bool = False  # among what the store has already
    steps: Mapping[str, Steps] = {}  # by source
    shared_steps: (
        tuple[StepSettings, ...] | None
    ) = ()  # those after the sources' own, if they can be repeated
    has_feedback: bool = False  # the sources' feedback has been joined
    transaction: Transaction | None = None  # that the blocks were read for
    found: tuple[tuple[beam.PCollection, ...], ...] = ()  # what each of its readers tells beside its blocks
    is_small: bool = False  # the whole dataset is known to have few blocks

    def exchange(self) -> Exchange:
        return Exchange(self.store, is_small=self.is_small)

    @property
    def may_have_validation(self) -> bool:
        if self.has_validation or self.sources is None or self.split is None:
            return True
        return bool(self.split.validation) or any(source.split == "validation" for source in self.sources)

    @property
    def rated(self) -> tuple[Source, ...]:
        """The sources whose feedback has yet to be joined."""
        return () if self.has_feedback else tuple(each for each in self.sources or () if each.feedback_files)

    @property
    def repeatable_steps(self) -> dict[str, tuple[StepSettings, ...]]:
        """By source, the steps that a correction must go through, unless only the pipeline can apply some."""
        every = {each.name: (*each.steps, *(self.shared_steps or ())) for each in self.rated}
        return {
            name: steps
            for name, steps in every.items()
            if [each.checksum for each in self.steps.get(name, ())] == [each.checksum for each in steps]
        }

    @classmethod
    def of(cls, elements: beam.PCollection) -> "Upstream":
        origins = Origins.of(elements)
        return _merged([each.turnmill_upstream for each in origins.ours], origins.has_others)

    def with_steps(self, more: Callable[[Steps], Iterable[StepRecord]]) -> "Upstream":
        """`more` is given the steps that a source has been through, since a step's name depends on them."""
        return self._replace(steps={name: (*steps, *more(steps)) for name, steps in self.steps.items()})

    def mark(self, elements: beam.PCollection, element_type: Any) -> beam.PCollection:
        elements.turnmill_upstream, elements.element_type = self, element_type
        if not elements.is_bounded:
            in_streams(elements.pipeline).append(self)
        return elements


class Origins(NamedTuple):
    """Where a PCollection's elements come from."""

    ours: list[beam.PCollection]  # the nearest blocks or drafts that Turnmill's transforms have made
    between: list[str]  # the labels of the transforms since then, in order
    has_others: bool  # some come from elsewhere

    @classmethod
    def of(cls, elements: beam.PCollection) -> "Origins":
        ours, labels, has_others, visited, waiting = [], [], False, set(), [elements]
        while waiting:
            if id(each := waiting.pop(0)) in visited:
                continue
            visited.add(id(each))
            if is_marked(each):
                ours.append(each)
            elif (
                not isinstance(each, beam.PCollection) or not each.producer or hasattr(each, "turnmill_exit")
            ):
                has_others = True
            else:
                labels.append(each.producer.full_label.partition("/")[0])
                waiting += each.producer.inputs
        return cls(ours, list(dict.fromkeys(reversed(labels if ours else labels[:1]))), has_others)

    @property
    def element_type(self) -> Any:
        """The one type that Turnmill's transforms gave the elements. Others may have lost its hint."""
        types = {each.element_type for each in self.ours}
        return types.pop() if len(types) == 1 and not self.has_others else None


def is_marked(elements: beam.PCollection) -> bool:
    """Whether one of Turnmill's transforms made the elements."""
    return hasattr(elements, "turnmill_upstream")


def as_plain_values(elements: beam.PCollection) -> beam.PCollection:
    """For what is made of blocks and is no block. A later transform takes it as anyone's records."""
    elements.turnmill_exit = True
    return elements


def in_streams(pipeline: beam.Pipeline) -> list[Upstream]:
    """What the transforms have said so far of all the pipeline's unbounded PCollections."""
    said: list[Upstream] = vars(pipeline).setdefault("turnmill_streams", [])
    return said


def _merged(branches: Sequence[Upstream], has_others: bool) -> Upstream:
    def agreed(name: str) -> Any:
        values = [getattr(each, name) for each in branches]
        return values[0] if values and not has_others and all(each == values[0] for each in values) else None

    transactions = [each.transaction for each in branches if each.transaction]
    if any(each is not transactions[0] for each in transactions):
        raise UsageError("Blocks that were read for two datasets cannot be joined. Write each to its own.")
    is_known = branches and not has_others and all(each.sources is not None for each in branches)
    sources = [source for each in branches for source in each.sources or ()]
    return Upstream(
        tuple(each for number, each in enumerate(sources) if each not in sources[:number])
        if is_known
        else None,
        agreed("episodes"),
        agreed("split"),
        next((each.store for each in branches if each.store), None),
        any(each.has_validation for each in branches),
        {name: steps for each in branches for name, steps in each.steps.items()},
        agreed("shared_steps"),
        all(each.has_feedback for each in branches),
        transactions[0] if transactions else None,
        tuple({id(found): found for each in branches for found in each.found}.values()),
        bool(agreed("is_small")),
    )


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
    records = (kinds.records | ReadRecords(Source(path=(RECORDS,))))["blocks"]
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
