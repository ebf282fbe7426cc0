"""What a transform tells the next one of Turnmill's while the pipeline is built, past any others between."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import apache_beam as beam

from turnmill.commit.transaction import Transaction
from turnmill.config import EpisodeSettings, Source, SplitSettings
from turnmill.config.steps import StepRecord
from turnmill.core.errors import UsageError
from turnmill.dataset.folder import Store

Steps = tuple[StepRecord, ...]


class Upstream(NamedTuple):
    """What the stages before a PCollection apply. A setting is None where they differ, or are not known."""

    sources: tuple[Source, ...] | None = None
    episodes: EpisodeSettings | None = None
    split: SplitSettings | None = None
    store: Store | None = None
    has_validation: bool = False  # among what the store has already
    steps: Mapping[str, Steps] = {}  # by source
    transaction: Transaction | None = None  # that the blocks were read for
    found: tuple[tuple[beam.PCollection, ...], ...] = ()  # what each of its readers tells beside its blocks

    @property
    def may_have_validation(self) -> bool:
        if self.has_validation or self.sources is None or self.split is None:
            return True
        return bool(self.split.validation) or any(source.split == "validation" for source in self.sources)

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
        transactions[0] if transactions else None,
        tuple({id(found): found for each in branches for found in each.found}.values()),
    )
