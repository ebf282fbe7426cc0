"""A dataset as one plan has shown it at one step: how often each episode and turn was seen, and when."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from turnmill.core.arrays import Flags, Hashes, Ints, changes, offsets_of
from turnmill.core.errors import UsageError
from turnmill.dataset.blocks import load_block
from turnmill.dataset.catalog import BlockRecord, Catalog
from turnmill.dataset.folder import Store
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.packing import episode_rows
from turnmill.episodes.windows import Windows
from turnmill.planning import Plan, Showings

# What `turn_texts` reads.
TEXT_COLUMNS = ("text", "reasoning", "calls")

_LEVELS = 8

# Of the showings of several episodes, an answer lists this many. It counts them all.
_LISTED_SHOWINGS = 100
# The same for turns, conversations and rejects.
LISTED = 10
QUOTED = 300  # characters

Answer = dict[str, Any]


@dataclass(frozen=True)
class BlockExposure:
    block: Episodes
    record: BlockRecord
    plan: Plan
    step: int

    @classmethod
    def load(cls, store: Store, record: BlockRecord, plan: Plan, step: int, *columns: str) -> Self:
        """With the columns that windows need, and the named ones."""
        return cls(load_block(store, record, ("role", "skipped", "row", *columns)), record, plan, step)

    @cached_property
    def rows(self) -> Ints:
        """The turns in which training episodes end."""
        return np.flatnonzero(
            (self.block.per_turn("outcome") == Outcome.KEPT.value) & (self.record.split == "train")
        )

    @cached_property
    def ids(self) -> Ints:
        return self.record.ids()[: len(self.rows)]

    @cached_property
    def plan_rows(self) -> Ints:
        """The row that holds each episode."""
        if not (self.record.rows and len(self.rows)):
            return self.ids
        return self.record.first_row + episode_rows(self.block)

    @cached_property
    def times(self) -> Ints:
        """Each episode's showings. One that was added after the plan has none."""
        return self.plan.row_times(self.plan_rows, self.step)

    @cached_property
    def windows(self) -> Windows:
        if self.block.per_turn("skipped").any():
            return self.block.windows(self.rows)
        starts = np.repeat(self.block.offsets[:-1], self.owned)
        return Windows(starts, starts, starts, self.rows)

    @cached_property
    def sizes(self) -> Ints:
        """Each episode's bytes."""
        return self.block.sizes(self.windows)

    @cached_property
    def owned(self) -> Ints:
        """How many training episodes each conversation has."""
        return np.diff(np.searchsorted(self.rows, self.block.offsets))

    @cached_property
    def levels(self) -> tuple[Ints, Ints]:
        """The distinct numbers of showings, and which each episode has. Most plans need no sort."""
        least, most = self.times.min(), self.times.max()
        if most - least < _LEVELS:
            return np.arange(least, most + 1), self.times - least
        return np.unique(self.times, return_inverse=True)

    def as_continuation(self) -> Ints:
        """For each turn, the showings of the episode that ends in it."""
        times = np.zeros(self.record.turns, np.int64)
        times[self.rows] = self.times
        return times

    def as_context(self) -> Ints:
        """For each turn, the showings of the episodes whose context holds it."""
        windows, steps = self.windows, np.zeros(self.record.turns + 1, np.int64)
        steps[windows.target] = -self.times
        np.add.at(steps, windows.first, self.times)
        if windows.lead is not windows.start:
            np.add.at(steps, windows.start, self.times)
            np.subtract.at(steps, windows.lead, self.times)
        return np.cumsum(steps[:-1])

    def texts_as_context(self, turns: Ints, digests: Hashes) -> Ints:
        """`as_context` of all the turns that have some texts, given by digest and then by row.

        An episode counts once for each text: at the last turn of its context that has it.
        """
        ends = np.repeat(self.block.offsets[1:], self.block.per_conversation("size"))[turns]
        opens = changes(digests, ends)
        stops = np.where(np.roll(opens, -1), ends, np.roll(turns, -1) + 1)
        if self.windows.first is self.windows.start:
            before = offsets_of(self.as_continuation())
            return before[stops] - before[turns + 1]

        showings, earliest = np.zeros(len(turns), np.int64), turns[opens][np.cumsum(opens) - 1]
        for windows, times in _sliding(self.windows, self.times):
            low, high = np.searchsorted(windows.target, [turns + 1, stops])
            is_prompt = earliest < windows.lead.take(low, mode="clip")
            reach = np.clip(np.searchsorted(windows.first, turns, "right"), low, high)
            before = offsets_of(times)
            showings += before[np.where(is_prompt, high, reach)] - before[low]
        return showings


def _sliding(windows: Windows, times: Ints) -> Iterator[tuple[Windows, Ints]]:
    """The episodes, in series whose windows only ever move forward. There is nearly always just one."""
    while (windows.first[1:] < windows.first[:-1]).any():
        forward: Flags = windows.first == np.maximum.accumulate(windows.first)
        yield windows.take(forward), times[forward]
        windows, times = windows.take(~forward), times[~forward]
    if len(times):
        yield windows, times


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
