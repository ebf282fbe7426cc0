"""A plan: the batch of every step, and the exact exposure that follows from it."""

import hashlib
import operator
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from turnmill.core.arrays import Flags, Ints, ranges
from turnmill.core.errors import UsageError
from turnmill.planning.passes import NEVER, PlanPart, SegmentSteps
from turnmill.planning.rows import RowTable
from turnmill.planning.segment import Segment
from turnmill.planning.top_ups import TopUpLoader, TopUpRows, TopUpSteps, top_up_rows

MANIFEST_SCHEMA = pa.schema(
    [*((name, pa.int64()) for name in ("epoch", "step", "slot", "episode_id")), ("is_padding", pa.bool_())]
)
# Put before other parts, these give a concatenation its types even when there are none.
_NO_INTS, _NO_FLAGS = np.empty(0, np.int64), np.empty(0, np.bool_)
_START = operator.attrgetter("start")


class RowSlots(NamedTuple):
    """The row in each slot of one step or of several, in order."""

    rows: Ints
    is_padding: Flags


class Slots(NamedTuple):
    """The episodes of those rows."""

    episode_ids: Ints
    is_padding: Flags


class Showings(NamedTuple):
    """The showings of several episodes, by step and then slot."""

    episode_ids: Ints
    steps: Ints
    slots: Ints
    is_padding: Flags

    @classmethod
    def merged(cls, parts: Iterable["Showings"]) -> "Showings":
        every = cls(*map(np.concatenate, zip((_NO_INTS, _NO_INTS, _NO_INTS, _NO_FLAGS), *parts, strict=True)))
        return every.take(np.lexsort((every.episode_ids, every.slots, every.steps)))

    def take(self, chosen: Ints | slice) -> "Showings":
        return Showings._make(column[chosen] for column in self)


class Progress(NamedTuple):
    """How far a plan is at a step. The epoch under way is that of the step before, or the first."""

    passes_done: float
    epoch: int
    epoch_fraction: float
    epoch_end: int
    steps_per_pass: int
    steps_per_epoch: int


def _needs_dataset(_: object) -> TopUpRows:
    raise UsageError("This plan lists some of its rows in its dataset. Use `open_dataset(DIR).plan`.")


@dataclass(frozen=True)
class Plan:
    """Segments in order of step. Each runs until the next one starts, and the last runs to its end.

    "At step S" means after steps 0 to S - 1. Episodes that a later segment adds count as not yet shown.
    An episode is shown whenever its row is. Retired ones are left out of every answer.
    """

    segments: tuple[Segment, ...]
    # Only a dataset can say more than that row i is episode i, or read the list of a top-up.
    table: RowTable = field(default=RowTable(), compare=False, repr=False)
    load: TopUpLoader = field(default=_needs_dataset, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not self.segments or self.segments[0].first_step:
            raise UsageError("A plan needs a segment that starts at step 0.")
        for before, after in pairwise(self.segments):
            end = before.first_step + before.steps
            if not before.first_step < after.first_step <= end:
                raise UsageError(
                    f"The plan cannot go on from step {after.first_step}: it has {end} steps. "
                    f"Choose a step from 0 to {end}."
                )
            if after.episodes < before.episodes and after.as_of == before.as_of:
                raise UsageError(
                    f"A plan over {before.episodes} episodes cannot go on with {after.episodes}. "
                    "Plan again from step 0."
                )

    def __reduce__(self) -> tuple[Any, ...]:
        # Each task of a commit carries the plan, and should not carry what it has worked out.
        return Plan, (self.segments, self.table, self.load)

    @property
    def id(self) -> str:
        segments = msgspec.to_builtins(self.segments)
        for segment in segments:
            # Earlier formats had no such fields, and their plans keep their ids.
            for name in ("as_of", "top_up"):
                if not segment[name]:
                    del segment[name]
        return hashlib.sha256(msgspec.json.encode({"segments": segments})).hexdigest()[:12]

    def continued(self, segment: Segment) -> Self:
        """The steps before `segment.first_step`, and then all of `segment`."""
        earlier = (kept for kept in self.segments if kept.first_step < segment.first_step)
        return replace(self, segments=(*earlier, segment))

    def keeps(self, other: "Plan", step: int) -> bool:
        """Whether its steps before `step` are those of another plan of the same dataset."""

        def deciding(plan: Plan) -> list[Segment]:
            # More epochs change none of the earlier batches.
            return [
                msgspec.structs.replace(each, epochs=1) for each in plan.segments if each.first_step < step
            ]

        return step <= min(self.total_steps, other.total_steps) and deciding(self) == deciding(other)

    def top_up(self, segment: Segment, replay: float) -> TopUpRows:
        """What to show in place of a segment, given the steps of this plan that come before it."""
        rows = self.table.empty_rows(segment.as_of).numbers(np.arange(segment.episodes))
        stops = np.unique([part.row_stop for part, _ in self.spans(0, segment.first_step)])
        ages = len(stops) - np.searchsorted(stops, rows, "right")
        return top_up_rows(segment, rows, self._times(rows, segment.first_step), ages, replay)

    @property
    def rows_are_episodes(self) -> bool:
        return not (self.table.is_packed or self.table.retired)

    @property
    def row_stop(self) -> int:
        """Rows from this number on were added after the plan."""
        return max(part.row_stop for part in self.parts)

    @cached_property
    def episodes(self) -> int:
        """How many of its episodes are live."""
        return self.table.episodes(self.row_stop)

    # Where a step falls

    @cached_property
    def total_steps(self) -> int:
        return self.segments[-1].first_step + self.segments[-1].steps

    @cached_property
    def parts(self) -> list[PlanPart]:
        stops = [*(segment.first_step for segment in self.segments[1:]), self.total_steps]
        parts, epoch = list[PlanPart](), 0
        for segment, stop in zip(self.segments, stops, strict=True):
            where = segment, stop, epoch, self.table
            parts.append(TopUpSteps(*where, self.load) if segment.top_up else SegmentSteps(*where))
            epoch = parts[-1].epoch_of(stop - 1) + 1
        return parts

    def checked_step(self, step: int, last: int | None = None) -> int:
        """The step as an int. It may be from 0 to `last`, which by default is the plan's end."""
        last = self.total_steps if last is None else last
        if not 0 <= step <= last:
            raise UsageError(
                f"Step {step} is out of range: the plan has {self.total_steps} steps. "
                f"Choose a step from 0 to {last}."
            )
        return operator.index(step)

    def part_at(self, step: int) -> PlanPart:
        """The part that runs `step`; at the plan's end, the last."""
        return self.parts[bisect_right(self.parts, step, key=_START) - 1]

    def segment_at(self, step: int) -> Segment:
        return self.part_at(self.checked_step(step)).segment

    def spans(self, start: int, stop: int) -> Iterator[tuple[PlanPart, range]]:
        """Each part that runs some of the steps from `start` to `stop` - 1, and which."""
        stop = self.checked_step(stop)
        start = self.checked_step(start, last=stop)
        for part in self.parts:
            if steps := range(max(start, part.start), min(stop, part.stop)):
                yield part, steps

    def progress(self, step: int) -> Progress:
        step = self.checked_step(step)
        part = self.part_at(last := max(0, step - 1))
        start = last - (last - part.start) % part.steps_per_epoch
        end = min(start + part.steps_per_epoch, part.stop)
        return Progress(
            passes_done=sum((len(steps) / each.steps_per_pass for each, steps in self.spans(0, step)), 0.0),
            epoch=part.epoch_of(last),
            epoch_fraction=(step - start) / (end - start),
            epoch_end=end,
            steps_per_pass=part.steps_per_pass,
            steps_per_epoch=part.steps_per_epoch,
        )

    # Listing batches, from any step and at the same cost

    def rows(self, step: int, rank: int = 0, world_size: int = 1) -> RowSlots:
        """The slots of one step that `rank` takes."""
        step = self.checked_step(step, last=self.total_steps - 1)
        return RowSlots(*self.part_at(step).batch(step, rank, world_size))

    def rows_between(self, start: int, stop: int) -> RowSlots:
        """The slots of steps `start` to `stop` - 1, end to end."""
        batches = (each for part, steps in self.spans(start, stop) for each in part.batches(steps))
        return RowSlots(*map(np.concatenate, zip((_NO_INTS, _NO_FLAGS), *batches, strict=True)))

    def batch(self, step: int, rank: int = 0, world_size: int = 1) -> Slots:
        """The live episodes of one step that `rank` takes."""
        return self._episodes_in(self.rows(step, rank, world_size))

    def batches(self, start: int, stop: int) -> Slots:
        """The live episodes of steps `start` to `stop` - 1, end to end."""
        return self._episodes_in(self.rows_between(start, stop))

    def manifest(self, start_step: int, stop_step: int) -> pa.Table:
        """A line for each live episode of steps `start_step` to `stop_step` - 1."""
        batches = []
        for part, own in self.spans(start_step, stop_step):
            rows, is_padding = self.rows_between(own.start, own.stop)
            steps, size = np.arange(own.start, own.stop), part.segment.batch_size
            epochs, slots = part.epoch_of(steps), np.tile(np.arange(size), len(own))
            columns = [epochs.repeat(size), steps.repeat(size), slots, rows, is_padding]
            if not self.rows_are_episodes:
                sizes, episode_ids = self.table.episodes_of(rows)
                columns = [column.repeat(sizes) for column in columns]
                columns[3] = episode_ids
            batches.append(pa.record_batch(columns, schema=MANIFEST_SCHEMA))
        return pa.Table.from_batches(batches, MANIFEST_SCHEMA)

    # Counting showings, without listing batches

    def times(self, episode_ids: ArrayLike, step: int) -> Ints:
        """How often each episode has been shown at `step`, padding included."""
        return self.row_times(self.table.rows_of(self._checked_ids(episode_ids)), step)

    def row_times(self, rows: Ints, step: int) -> Ints:
        if not any(segment.top_up for segment in self.segments):
            return self._times(rows, step)
        distinct, index = np.unique(rows, return_inverse=True)
        return self._times(distinct, step)[index]

    def _times(self, rows: Ints, step: int) -> Ints:
        """The showings of rows, which a top-up needs to be ascending and distinct."""
        times = np.zeros(len(rows), np.int64)
        for part, steps in self.spans(0, step):
            for own, places in part.places_of(rows):
                times[own] += part.times(places, steps.stop)
        return times

    def sightings(self, episode_ids: ArrayLike, step: int) -> NDArray[np.float64]:
        """Each episode's expected showings at `step`, without padding: its passes, times its repeat."""
        return self.row_sightings(self.table.rows_of(self._checked_ids(episode_ids)), step)

    def row_sightings(self, rows: Ints, step: int) -> NDArray[np.float64]:
        sightings = np.zeros(len(rows))
        for part, steps in self.spans(0, step):
            sightings += part.sightings(rows) * (len(steps) / part.steps_per_pass)
        return sightings

    def showings_of(self, episode_ids: ArrayLike, stop_step: int) -> Showings:
        """Where any of the episodes is shown before `stop_step`."""
        ids = np.unique(self._checked_ids(episode_ids))
        return self.row_showings(self.table.rows_of(ids), ids, stop_step)

    def row_showings(self, rows: Ints, episode_ids: Ints, stop_step: int) -> Showings:
        """The same, given the row of each episode."""
        by_row = np.argsort(rows, kind="stable")
        rows, firsts, sizes = np.unique(rows[by_row], return_index=True, return_counts=True)
        showings = []
        for part, steps in self.spans(0, stop_step):
            for own, places in part.places_of(rows):
                for found, *columns in part.showings(places, steps):
                    counts = sizes[own][found]
                    ids = episode_ids[by_row[ranges(firsts[own][found], counts)]]
                    showings.append(Showings._make((ids, *(column.repeat(counts) for column in columns))))
        return Showings.merged(showings)

    def shown(self, step: int) -> dict[int, int]:
        """For each number of showings at `step`, in ascending order, how many episodes have it."""
        step, first = self.checked_step(step), self.parts[0]
        is_plain = self.rows_are_episodes and step <= first.stop
        shown = first.shown(step) if is_plain and isinstance(first, SegmentSteps) else None
        if shown is None:
            shown = Counter()
            for rows, sizes in self.table.sizes(self.row_stop):
                times = np.repeat(self._times(rows, step), sizes)
                shown.update(dict(np.transpose(np.unique(times, return_counts=True)).tolist()))
        else:
            shown[0] += self.episodes - first.segment.episodes
        return {times: count for times, count in sorted(shown.items()) if count}

    def coverage(self, steps: ArrayLike) -> Ints:
        """How many distinct episodes have been shown at each of `steps`."""
        points, first = np.array([*map(self.checked_step, np.ravel(steps))], np.int64), self.parts[0]
        if self.rows_are_episodes and not first.segment.shares and (points <= first.stop).all():
            return np.minimum(points * first.segment.batch_size, first.segment.episodes)
        covered = np.zeros(len(points), np.int64)
        for rows, sizes in self.table.sizes(self.row_stop):
            firsts = np.full(len(rows), NEVER)
            for part, own in self.spans(0, int(points.max(initial=0))):
                unseen = np.flatnonzero(firsts == NEVER)
                for some, places in part.places_of(rows[unseen]):
                    firsts[unseen[some]] = part.first_steps(places, own.stop)
            covered += np.searchsorted(np.sort(firsts.repeat(sizes)), points)
        return covered

    def _episodes_in(self, slots: RowSlots) -> Slots:
        sizes, episode_ids = self.table.episodes_of(slots.rows)
        return Slots(episode_ids, np.repeat(slots.is_padding, sizes))

    def _checked_ids(self, episode_ids: ArrayLike) -> Ints:
        ids = np.ravel(episode_ids)
        if not len(ids):
            return _NO_INTS
        last = int(self.table.retired_ids.numbers(np.array([self.episodes - 1]))[0])
        for episode_id in (ids.min(), ids.max()):
            if not 0 <= episode_id <= last:
                raise UsageError(f"The plan has no episode {episode_id}. Its ids run from 0 to {last}.")
        ids = ids.astype(np.int64, casting="same_kind", copy=False)
        if len(retired := ids[self.table.retired_ids.holds(ids)]):
            raise UsageError(f"Episode {retired[0]} has been retired, so it has no exposure to look up.")
        return ids
