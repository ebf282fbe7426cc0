"""A dataset as one plan has shown it at one step: how often each episode and turn was seen, and when."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from turnmill.core.arrays import Flags, Hashes, Ints, Records, changes, offsets_of, records, split_by
from turnmill.core.errors import UsageError
from turnmill.dataset.blocks import load_block
from turnmill.dataset.catalog import BlockRecord, Catalog
from turnmill.dataset.folder import Store
from turnmill.dataset.scan import Choice, Result, ScannedBlock, scan
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.windows import Windows
from turnmill.planning import Plan, Showings
from turnmill.planning.rows import Gaps

_OWN_COLUMNS = ("role", "skipped", "row")
_LEVELS = 8

# A training episode, the row that holds it, the step from which it is shown no more, and its showings.
EPISODE = np.dtype([(name, "<i8") for name in ("id", "row", "stop", "times")])

# Of the showings of several episodes, an answer lists this many. It counts them all.
_LISTED_SHOWINGS = 100
# The same for turns, conversations and rejects.
LISTED = 10
QUOTED = 300  # characters

Answer = dict[str, Any]


@dataclass(frozen=True)
class BlockExposure(ScannedBlock):
    """A block beside a plan. Its episodes are the training ones, live or retired."""

    plan: Plan
    step: int

    @classmethod
    def load(cls, store: Store, number: int, record: BlockRecord, plan: Plan, *columns: str) -> Self:
        """A block's live episodes at the end of the plan, for a worker that has no catalog."""
        block = load_block(store, record, (*_OWN_COLUMNS, *columns))
        shown = cls(number, record, block, plan, plan.total_steps)
        return shown.only(~shown.is_retired) if record.retired else shown

    @cached_property
    def ends(self) -> Ints:
        return super().ends if self.record.split == "train" else np.zeros(0, np.int64)

    @cached_property
    def ids(self) -> Ints:
        return super().ids[: len(self.ends)]

    @cached_property
    def is_retired(self) -> Flags:
        return self.block.has_outcome(Outcome.RETIRED)[self.ends]

    @cached_property
    def stops(self) -> Ints:
        """The step from which each episode is shown no more.

        A retired episode stays in the segments that were planned before it was retired. With packing its row
        may go on in later ones, which is why the row's showings alone would be too many.
        """
        plan, retired = self.plan, np.flatnonzero(self.is_retired)
        stops, ids = np.full(len(self.ends), plan.total_steps), self.ids[retired]
        for segment in reversed(plan.segments) if len(retired) else ():
            gone = Gaps(each.ids for each in self.record.retired if each.commit <= segment.as_of)
            stops[retired[gone.holds(ids)]] = segment.first_step
        return stops

    @cached_property
    def times(self) -> Ints:
        """Each episode's showings. One that was added after the plan has none."""
        return self.times_at(self.step)

    def times_at(self, step: int, chosen: Ints | Flags | slice = slice(None)) -> Ints:
        rows = self.rows[chosen]
        if not (self.record.retired and self.is_retired.any()):
            return self.plan.row_times(rows, step)
        times = np.zeros(len(rows), np.int64)
        for stop, own in split_by(np.arange(len(rows)), np.minimum(self.stops[chosen], step)):
            times[own] = self.plan.row_times(rows[own], stop)
        return times

    def only(self, chosen: Flags) -> Self:
        """The same block, as if it had no other episodes."""
        some = replace(self)
        # All else that a block works out follows from these two.
        vars(some).update(ends=self.ends[chosen], ids=self.ids[chosen])
        return some

    def showings(self, is_own: Flags) -> Showings:
        """All the showings of one episode, up to the end of the plan."""
        return self.plan.row_showings(self.rows[is_own], self.ids[is_own], self.stops[is_own].item())

    def episodes(self, chosen: Ints | Flags) -> Records:
        """Some of the episodes, as an EPISODE each."""
        columns = {"id": self.ids, "row": self.rows, "stop": self.stops, "times": self.times}
        return records(EPISODE, **{name: column[chosen] for name, column in columns.items()})

    @cached_property
    def windows(self) -> Windows:
        if self.block.per_turn("skipped").any():
            return self.block.windows(self.ends)
        starts = np.repeat(self.block.offsets[:-1], self.owned)
        return Windows(starts, starts, starts, self.ends)

    @cached_property
    def sizes(self) -> Ints:
        """Each episode's bytes."""
        return self.block.sizes(self.windows)

    @cached_property
    def owned(self) -> Ints:
        """How many training episodes each conversation has."""
        return np.diff(np.searchsorted(self.ends, self.block.offsets))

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
        times[self.ends] = self.times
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
        """`as_context` of all the turns that have some texts, given by digest and then in order.

        An episode counts once for each text: at the last turn of its context that has it.
        """
        ends = np.repeat(self.block.offsets[1:], self.block.per_conversation("size"))[turns]
        opens = changes(digests, ends)
        stops = np.where(np.roll(opens, -1), ends, np.roll(turns, -1) + 1)
        if self.windows.first is self.windows.start:
            before = offsets_of(self.as_continuation())
            return before[stops] - before[turns + 1]

        showings, earliest = np.zeros(len(turns), np.int64), turns[opens][np.cumsum(opens) - 1]
        for windows, times in self._series():
            low, high = np.searchsorted(windows.target, [turns + 1, stops])
            is_prompt = earliest < windows.lead.take(low, mode="clip")
            reach = np.clip(np.searchsorted(windows.first, turns, "right"), low, high)
            before = offsets_of(times)
            showings += before[np.where(is_prompt, high, reach)] - before[low]
        return showings

    def _series(self) -> Iterator[tuple[Windows, Ints]]:
        """The episodes, in series in which windows move forward, and a conversation's have one `lead`."""
        ends, is_pinned = self.windows.target, np.zeros(len(self.times), np.bool_)
        if "pinned" in self.block.turns.column_names:
            is_pinned = self.block.per_turn("pinned")[ends] > 0
        for chosen in (~is_pinned, is_pinned):
            yield from _sliding(self.windows.take(chosen), self.times[chosen])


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
    plan_id: str = ""

    def scan(
        self, work: Callable[[BlockExposure], Result], *columns: str, only: Choice = None
    ) -> Iterator[Result]:
        """As `dataset.scan.scan`, with the columns that windows need beside the named ones."""

        def visit(each: ScannedBlock) -> Result:
            return work(BlockExposure(each.number, each.record, each.block, self.plan, self.step))

        return scan(self.store, self.catalog, visit, (*_OWN_COLUMNS, *columns), only=only)

    def load(self, number: int, *columns: str) -> BlockExposure:
        (shown,) = self.scan(lambda shown: shown, *columns, only=[number])
        return shown

    def retired_showings(self) -> dict[str, int]:
        """How many of the `episodes` that were shown are retired now, and their `showings`. Empty if none."""

        def may_be_shown(record: BlockRecord) -> bool:
            return any(each.commit > self.plan.segments[0].as_of for each in record.retired)

        found = self.scan(lambda shown: shown.times_at(self.step, shown.is_retired), only=may_be_shown)
        times = [each for own in found for each in own.tolist() if each]
        return {"episodes": len(times), "showings": sum(times)} if times else {}

    def schedule(self, showings: Showings) -> Answer:
        """The step, slot, rank and padding of each showing, as the lists of an answer."""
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

    def earliest(self, episodes: Records) -> Showings:
        """The first showings of some EPISODEs: enough for a `listing`, without the rest being worked out."""
        return Showings.merged(
            self._earliest(some["row"], some["id"], int(some["times"].sum()), stop)
            for stop, some in split_by(episodes, np.minimum(episodes["stop"], self.step))
        )

    def _earliest(self, rows: Ints, ids: Ints, total: int, step: int) -> Showings:
        wanted = min(total, _LISTED_SHOWINGS)
        stop = min(2 * step * wanted // max(total, 1) + 1, step)
        while len((found := self.plan.row_showings(rows, ids, stop)).steps) < wanted:
            stop = min(2 * stop, step)
        return found.take(slice(wanted))

    def listing(self, parts: Sequence[Showings]) -> Answer:
        first = Showings.merged(parts).take(slice(_LISTED_SHOWINGS))
        return self.schedule(first) | {"episode_ids": first.episode_ids.tolist()}


def block_of_episode(catalog: Catalog, episode_id: int) -> int:
    """The number of the block that holds this training episode, which may be retired."""
    for number, record in enumerate(catalog.blocks):
        is_within = record.split == "train" and record.first_id <= episode_id < record.next_id
        if is_within and episode_id in record.unerased_ids():
            return number
    stop = catalog.next_id("train")
    if 0 <= episode_id < stop:
        raise UsageError(f"Episode {episode_id} has been retired and its text erased, by `turnmill remove`.")
    raise UsageError(f"There is no training episode {episode_id}. Their ids run from 0 to {stop - 1}.")


def quoted(text: str) -> str:
    return text[:QUOTED] + "…" * (len(text) > QUOTED)
