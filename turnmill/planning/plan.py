"""A plan: the batch of every step, and the exact exposure that follows from it."""

import hashlib
import operator
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import pairwise

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from turnmill.arrays import Ints
from turnmill.errors import UsageError
from turnmill.planning.mixture import Rows
from turnmill.planning.results import MANIFEST_SCHEMA, Batch, Progress, Showing, Showings
from turnmill.planning.segment import Segment
from turnmill.planning.shuffle import CHUNK, chunks
from turnmill.planning.stretch import Stretch

# One batch costs about as much as this many slots, so `batch` works out its neighbours too and keeps them.
WINDOW = 4096

_NO_INTS, _NO_FLAGS = np.empty(0, np.int64), np.empty(0, np.bool_)


class Plan(msgspec.Struct, frozen=True, dict=True):
    """Segments in order of step. Each runs until the next one starts, and the last runs to its end.

    "At step S" means after steps 0 to S - 1. Episodes that a later segment adds count as not yet shown.
    """

    segments: tuple[Segment, ...]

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
            if after.episodes < before.episodes:
                raise UsageError(
                    f"A plan over {before.episodes} episodes cannot go on with {after.episodes}. "
                    "Plan again from step 0."
                )

    def continued(self, segment: Segment) -> "Plan":
        """This plan's steps before `segment.first_step`, and then all of `segment`."""
        return Plan((*(kept for kept in self.segments if kept.first_step < segment.first_step), segment))

    @property
    def id(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:12]

    @cached_property
    def total_steps(self) -> int:
        return self.segments[-1].first_step + self.segments[-1].steps

    @property
    def episodes(self) -> int:
        return self.segments[-1].episodes

    def segment_at(self, step: int) -> Segment:
        """The segment that runs `step`; at the plan's end, the last."""
        return self._stretch_at(self._step(step)).segment

    def batch(self, step: int, rank: int = 0, world_size: int = 1) -> Batch:
        """The slots of one step that `rank` takes."""
        step = self._step(step, last=self.total_steps - 1)
        stretch = self._stretch_at(step)
        size = stretch.segment.batch_size
        own = _rank_size(size, rank, world_size)
        step -= stretch.segment.first_step
        skipped = step % stretch.steps_per_pass % max(1, WINDOW // size)
        episode_ids, is_padding = _window(stretch, step - skipped)
        start = skipped * size + rank * own
        return Batch(episode_ids[start : start + own].copy(), is_padding[start : start + own].copy())

    def batches(self, start: int, stop: int) -> Batch:
        """The slots of steps `start` to `stop` - 1, end to end."""
        parts = [part for stretch, a, b in self._spans(start, stop) for part in stretch.batches(a, b)]
        return Batch(*map(np.concatenate, zip((_NO_INTS, _NO_FLAGS), *parts, strict=True)))

    def manifest(self, start_step: int, stop_step: int) -> pa.Table:
        """One row for each slot of steps `start_step` to `stop_step` - 1."""
        parts = []
        for stretch, start, stop in self._spans(start_step, stop_step):
            first, size = stretch.segment.first_step, stretch.segment.batch_size
            steps = np.arange(start, stop)
            columns = [
                np.repeat(stretch.first_epoch + steps // stretch.steps_per_epoch, size),
                np.repeat(first + steps, size),
                np.tile(np.arange(size), len(steps)),
                *self.batches(first + start, first + stop),
            ]
            parts.append(pa.record_batch(columns, schema=MANIFEST_SCHEMA))
        return pa.Table.from_batches(parts, MANIFEST_SCHEMA)

    def times(self, episode_ids: ArrayLike, step: int) -> Ints:
        """How often each episode has been shown at `step`, padding included."""
        ids = self._ids(episode_ids)
        times = np.zeros(len(ids), np.int64)
        for stretch, _, steps in self._spans(0, step):
            for rows in _known(stretch, ids):
                times[rows] += stretch.times(ids[rows], steps)
        return times

    def sightings(self, episode_ids: ArrayLike, step: int) -> NDArray[np.float64]:
        """Each episode's expected showings at `step`, without padding: its passes, times its repeat."""
        ids = self._ids(episode_ids)
        sightings = np.zeros(len(ids))
        for stretch, _, steps in self._spans(0, step):
            for rows in _known(stretch, ids):
                sightings[rows] += stretch.repeats(ids[rows]) * (steps / stretch.steps_per_pass)
        return sightings

    def showings(self, episode_id: int, stop_step: int) -> list[Showing]:
        """Where one episode is shown before `stop_step`, in order."""
        _, *columns = self.showings_of([episode_id], stop_step)
        return [Showing(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]

    def showings_of(self, episode_ids: ArrayLike, stop_step: int) -> Showings:
        """Where any of the episodes is shown before `stop_step`."""
        ids = np.unique(self._ids(episode_ids))
        parts = [(_NO_INTS, _NO_INTS, _NO_INTS, _NO_FLAGS)]
        for stretch, _, stop in self._spans(0, stop_step):
            for rows in _known(stretch, ids):
                for found, steps, slots, is_padding in stretch.showings(ids[rows], stop):
                    parts.append((ids[rows][found], stretch.segment.first_step + steps, slots, is_padding))
        showings = Showings(*map(np.concatenate, zip(*parts, strict=True)))
        order = np.lexsort((showings.slots, showings.steps))
        return Showings._make(column[order] for column in showings)

    def shown(self, step: int) -> dict[int, int]:
        """For each number of showings at `step`, in ascending order, how many episodes have it."""
        step, first = self._step(step), self._stretches[0]
        shown = first.shown(step) if step <= first.steps else None
        if shown is None:
            shown = Counter()
            for ids in chunks(0, self.episodes):
                times = self.times(ids, step)
                shown.update(dict(np.transpose(np.unique(times, return_counts=True)).tolist()))
        else:
            shown[0] += self.episodes - first.segment.episodes
        return {times: count for times, count in sorted(shown.items()) if count}

    def coverage(self, steps: ArrayLike) -> Ints:
        """How many distinct episodes have been shown at each of `steps`."""
        points = np.array([self._step(step) for step in np.ravel(steps)], np.int64)
        first = self._stretches[0]
        if not first.segment.shares and (points <= first.steps).all():
            return np.minimum(points * first.segment.batch_size, first.segment.episodes)
        covered = np.zeros(len(points), np.int64)
        seen = np.zeros(self.episodes, np.bool_)
        for stretch, _, stop in self._spans(0, int(points.max(initial=0))):
            for firsts in stretch.first_showings(stop, seen):
                covered += np.searchsorted(np.sort(firsts), points - stretch.segment.first_step)
        return covered

    def progress(self, step: int) -> Progress:
        step = self._step(step)
        stretch = self._stretch_at(max(0, step - 1))
        first, length = stretch.segment.first_step, stretch.steps_per_epoch
        epoch = max(0, step - first - 1) // length
        start, end = first + epoch * length, first + min((epoch + 1) * length, stretch.steps)
        return Progress(
            passes_done=self._passes(step),
            epoch=stretch.first_epoch + epoch,
            epoch_fraction=(step - start) / (end - start),
            epoch_end=end,
            steps_per_pass=stretch.steps_per_pass,
            steps_per_epoch=length,
        )

    def _passes(self, step: int) -> float:
        return sum((steps / stretch.steps_per_pass for stretch, _, steps in self._spans(0, step)), 0.0)

    @cached_property
    def _stretches(self) -> list[Stretch]:
        stops = [*(segment.first_step for segment in self.segments[1:]), self.total_steps]
        stretches, epoch = [], 0
        for segment, stop in zip(self.segments, stops, strict=True):
            stretches.append(Stretch(segment, stop - segment.first_step, epoch))
            epoch += -(-stretches[-1].steps // segment.steps_per_epoch)
        return stretches

    def _stretch_at(self, step: int) -> Stretch:
        return self._stretches[bisect_right(self.segments, step, key=lambda segment: segment.first_step) - 1]

    def _spans(self, start: int, stop: int) -> Iterator[tuple[Stretch, int, int]]:
        """Each stretch that runs some of the steps, and which of its own steps those are."""
        stop = self._step(stop)
        start = self._step(start, last=stop)
        for stretch in self._stretches:
            first = stretch.segment.first_step
            own_start, own_stop = max(0, start - first), min(stretch.steps, stop - first)
            if own_start < own_stop:
                yield stretch, own_start, own_stop

    def _step(self, step: int, last: int | None = None) -> int:
        last = self.total_steps if last is None else last
        if not 0 <= step <= last:
            raise UsageError(
                f"Step {step} is out of range: the plan has {self.total_steps} steps. "
                f"Choose a step from 0 to {last}."
            )
        return operator.index(step)

    def _ids(self, episode_ids: ArrayLike) -> Ints:
        ids = np.ravel(episode_ids)
        for episode_id in (ids.min(), ids.max()) if len(ids) else ():
            if not 0 <= episode_id < self.episodes:
                raise UsageError(
                    f"The plan has no episode {episode_id}. Its ids run from 0 to {self.episodes - 1}."
                )
        return ids.astype(np.int64, casting="same_kind", copy=False) if len(ids) else _NO_INTS


def _known(stretch: Stretch, ids: Ints) -> Iterator[Rows]:
    """The rows of the ids that the stretch has, in chunks."""
    for start in range(0, len(ids), CHUNK):
        rows = slice(start, start + CHUNK)
        known = ids[rows] < stretch.segment.episodes
        if known.all():
            yield rows
        elif known.any():
            yield start + np.flatnonzero(known)


@lru_cache(maxsize=8)
def _window(stretch: Stretch, start: int) -> Batch:
    """The steps from `start` that fit in a window and in its pass."""
    steps = max(1, WINDOW // stretch.segment.batch_size)
    return Batch(*next(stretch.batches(start, start + steps)))


def _rank_size(batch_size: int, rank: int, world_size: int) -> int:
    if world_size < 1:
        raise UsageError(f"The world size is {world_size}. It must be at least 1.")
    if not 0 <= rank < world_size:
        raise UsageError(f"Rank {rank} is not in a world of {world_size}. Choose 0 to {world_size - 1}.")
    if batch_size % world_size:
        raise UsageError(
            f"A world size of {world_size} does not divide the batch size of {batch_size}. "
            "Change the world size, or set batches.size to a multiple of it."
        )
    return batch_size // world_size
