"""What a transform tells the next one while the pipeline is built. At run time, the blocks say the same."""

from typing import Any, NamedTuple

import apache_beam as beam

from turnmill.config import Config, EpisodeSettings, Source, SplitSettings
from turnmill.dataset.folder import Store


class Upstream(NamedTuple):
    """The settings of the stages before. None is not known: another transform has come in between."""

    sources: tuple[Source, ...] | None = None
    episodes: EpisodeSettings | None = None
    split: SplitSettings | None = None
    store: Store | None = None
    has_validation: bool = False  # among what the store has already

    @property
    def may_have_validation(self) -> bool:
        if self.has_validation or self.sources is None or self.split is None:
            return True
        return bool(self.split.validation) or any(source.split == "validation" for source in self.sources)

    @classmethod
    def of(cls, elements: beam.PCollection) -> "Upstream":
        return getattr(elements, "turnmill_upstream", cls())

    def mark(self, elements: beam.PCollection, element_type: Any) -> beam.PCollection:
        elements.turnmill_upstream, elements.element_type = self, element_type
        if not elements.is_bounded:
            in_streams(elements.pipeline).append(self)
        return elements


def is_marked(elements: beam.PCollection) -> bool:
    """Whether one of Turnmill's transforms made the elements."""
    return hasattr(elements, "turnmill_upstream")


def appended_configs(pipeline: beam.Pipeline) -> list[Config]:
    """The configs of the datasets for which the pipeline reads shards. Its reader stores some of them."""
    configs: list[Config] = vars(pipeline).setdefault("turnmill_configs", [])
    return configs


def in_streams(pipeline: beam.Pipeline) -> list[Upstream]:
    """What the transforms have said so far of all the pipeline's unbounded PCollections."""
    said: list[Upstream] = vars(pipeline).setdefault("turnmill_streams", [])
    return said
