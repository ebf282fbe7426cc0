"""What the report has to go on: the counts, and the text of the few turns that it quotes."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from turnmill.cleaning.turns import turn_texts
from turnmill.config import ExposureSettings
from turnmill.core.blocks import TEXT_COLUMNS
from turnmill.dataset.catalog import Catalog, Measures
from turnmill.dataset.folder import Store
from turnmill.dataset.plans import load_plan
from turnmill.dataset.scan import Location, ScannedBlock, scan_at
from turnmill.episodes.token_use import TokenSummary
from turnmill.exposure.measure import summarize
from turnmill.exposure.sample import TextSample
from turnmill.exposure.statistics import (
    LISTED,
    TEXT,
    USES,
    DuplicateGroup,
    HeavyHitters,
    Statistics,
    most_shown,
)
from turnmill.planning import Plan

_DUPLICATE_GROUPS = 8
_QUOTED = 400  # characters; more than the page shows of any text


class Quote(NamedTuple):
    text: str
    before: str | None  # the turn before it


class Ranking(NamedTuple):
    """The most shown texts of one use, and the most showings that any other repeated text can have."""

    texts: list[dict[str, Any]]
    ceiling: int


@dataclass(frozen=True)
class Facts:
    """What the report says of a dataset. All showings are those at the end of the plan."""

    store: Store
    catalog: Catalog
    settings: ExposureSettings
    measures: Measures
    statistics: Statistics
    heavy: HeavyHitters
    sample: TextSample

    @cached_property
    def plan(self) -> Plan:
        return load_plan(self.store, self.catalog)

    @cached_property
    def summary(self) -> dict[str, Any]:
        return summarize(self.store, self.catalog, replace(self.catalog.plan(), measures=self.measures))

    @cached_property
    def counts(self) -> Counter[str]:
        return self.catalog.funnel()

    @cached_property
    def by_source(self) -> list[dict[str, Any]]:
        return self.statistics.totals.by_value("source")

    @cached_property
    def by_role(self) -> list[dict[str, Any]]:
        return self.statistics.totals.by_value("role")

    @cached_property
    def tokens(self) -> TokenSummary:
        return self.statistics.totals.tokens()

    def total(self, name: str) -> int:
        """One of the totals' amounts, over all training episodes."""
        return sum(row.get(name, 0) for row in self.by_role)

    def ranking(self, use: str) -> Ranking:
        ranked = most_shown(self.statistics.texts, use)
        texts = [dict(zip(TEXT.names or (), text, strict=True)) for text in ranked[:LISTED].tolist()]
        texts = [text | {"text": self.quotes[text["block"], text["turn"]].text} for text in texts]
        return Ranking(texts, max([self.heavy.ceilings[USES.index(use)], *ranked[use][LISTED:].tolist()]))

    @cached_property
    def duplicates(self) -> list[tuple[tuple[str, str], DuplicateGroup]]:
        """The largest groups of duplicates. Those between two sources get at least half of the room."""
        ranked = sorted(self.statistics.duplicates.items(), key=lambda each: (-each[1].episodes, each[0]))
        between = [each for each in ranked if each[0][0] != each[0][1]]
        within = [each for each in ranked if each[0][0] == each[0][1]]
        within = within[: max(_DUPLICATE_GROUPS // 2, _DUPLICATE_GROUPS - len(between))]
        return [*between[: _DUPLICATE_GROUPS - len(within)], *within]

    @property
    def duplicates_between_sources(self) -> int:
        return sum(each.episodes for (own, other), each in self.statistics.duplicates.items() if own != other)

    @cached_property
    def quotes(self) -> dict[Location, Quote]:
        """The turns that the page quotes."""
        texts = np.concatenate([most_shown(self.statistics.texts, use)[:LISTED] for use in USES])
        places = {
            *texts[["block", "turn"]].tolist(),
            *((each.block, each.turn) for _, each in self.duplicates),
        }
        return scan_at(self.store, self.catalog, _quote, TEXT_COLUMNS, places)


def _quote(scanned: ScannedBlock, turn: int) -> Quote:
    is_first = turn in scanned.block.offsets
    *before, text = turn_texts(scanned.block.turns[turn - (not is_first) : turn + 1]).to_pylist()
    return Quote(text[:_QUOTED], before[0][:_QUOTED] if before else None)
