"""A dataset as one plan has shown it at one step: what all lookups start from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from turnmill.core.arrays import Ints
from turnmill.core.errors import UsageError
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.folder import Store
from turnmill.exposure.block import BlockExposure
from turnmill.planning import Plan, Showings

# Of the showings of several episodes, an answer lists this many. It counts them all.
_LISTED_SHOWINGS = 100
# The same for turns, conversations and rejects.
LISTED = 10
QUOTED = 300  # characters

Answer = dict[str, Any]


@dataclass(frozen=True)
class View:
    store: Store
    catalog: Catalog
    plan: Plan
    step: int
    world_size: int = 1

    def load(self, number: int, *columns: str) -> BlockExposure:
        return BlockExposure.load(self.store, self.catalog.blocks[number], self.plan, self.step, *columns)

    def blocks(self, *columns: str) -> Iterator[tuple[int, BlockExposure]]:
        """In the order in which duplicates are settled: training first, and then by reading order."""
        return ((number, self.load(number, *columns)) for number in range(len(self.catalog.blocks)))

    def schedule(self, showings: Showings) -> Answer:
        """Lists with an entry for each showing."""
        parts = [part for part, _ in self.plan.spans(0, max(self.step, 1))]
        sizes = np.array([part.segment.rank_size(0, self.world_size) for part in parts])
        own = np.searchsorted([part.stop for part in parts], showings.steps, "right")
        return {
            "steps": showings.steps.tolist(),
            "slots": showings.slots.tolist(),
            "ranks": (showings.slots // sizes[own]).tolist(),
            "is_padding": showings.is_padding.tolist(),
            "world_size": self.world_size,
        }

    def first_showings(self, ids: Ints, total: int) -> Answer:
        """The earliest of the `total` showings of some episodes, without listing the rest on the way."""
        return self.listing([self.earliest(self.plan.table.rows_of(ids), ids, total, self.step)])

    def earliest(self, rows: Ints, ids: Ints, total: int, step: int) -> Showings:
        """Enough for a `listing`, of the `total` showings that episodes in these rows have before `step`."""
        wanted = min(total, _LISTED_SHOWINGS)
        stop = min(2 * step * wanted // max(total, 1) + 1, step)
        while len((found := self.plan.row_showings(rows, ids, stop)).steps) < wanted:
            stop = min(2 * stop, step)
        return found

    def listing(self, parts: Sequence[Showings]) -> Answer:
        first = Showings.merged(parts).take(slice(_LISTED_SHOWINGS))
        return self.schedule(first) | {"episode_ids": first.episode_ids.tolist()}


def block_of_episode(catalog: Catalog, episode_id: int) -> int:
    """The number of the block that holds this live training episode."""
    for number, record in enumerate(catalog.blocks):
        is_within = record.split == "train" and record.first_id <= episode_id < record.next_id
        if is_within and episode_id in record.ids():
            return number
    stop = catalog.next_id("train")
    if 0 <= episode_id < stop:
        raise UsageError(f"Episode {episode_id} has been retired, and its id is not used again.")
    raise UsageError(f"There is no training episode {episode_id}. Their ids run from 0 to {stop - 1}.")


def quoted(text: str) -> str:
    return text[:QUOTED] + "…" * (len(text) > QUOTED)
