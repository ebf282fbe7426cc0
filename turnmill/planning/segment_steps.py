"""The steps that one segment of a plan runs: what they show, and how often."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnmill.core.arrays import Flags, Ints
from turnmill.planning.mixture import mixture_of
from turnmill.planning.passes import Pass, pass_of
from turnmill.planning.rows import Gaps
from turnmill.planning.segment import Segment
from turnmill.planning.shuffle import CHUNK, chunks

# One batch costs about as much as this many slots, so `batch` works out its neighbours too and keeps them.
_SLOTS_AT_ONCE = 4096
NEVER = np.iinfo(np.int64).max


class SegmentSteps:
    """The plan's steps from `start` to `stop` - 1. `gaps` turn the segment's places into rows."""

    def __init__(self, segment: Segment, stop: int, first_epoch: int, gaps: Gaps) -> None:
        self.segment, self.start, self.stop, self.gaps = segment, segment.first_step, stop, gaps
        self.steps_per_pass, self.steps_per_epoch = segment.steps_per_pass, segment.steps_per_epoch
        self.row_stop = int(gaps.numbers(np.array([segment.episodes - 1]))[0]) + 1
        self._first_epoch, self._mixture = first_epoch, mixture_of(segment)

    def epoch_of(self, steps: Any) -> Any:
        return self._first_epoch + (steps - self.start) // self.steps_per_epoch

    def batch(self, step: int, rank: int, world_size: int) -> tuple[Ints, Flags]:
        """The rows and the padding flags that `rank` takes at one step."""
        size, own = self.segment.batch_size, self.segment.rank_size(rank, world_size)
        steps = max(1, _SLOTS_AT_ONCE // size)
        skipped = (step - self.start) % self.steps_per_pass % steps
        rows, is_padding = _first_batches(self, step - skipped, steps)
        start = skipped * size + rank * own
        return rows[start : start + own].copy(), is_padding[start : start + own].copy()

    def batches(self, steps: range) -> Iterator[tuple[Ints, Flags]]:
        """The rows and the padding flags of these steps, a pass at a time."""
        for first, order, size in self._passes(steps):
            skipped = max(0, steps.start - first) * self.segment.batch_size
            is_padding = np.zeros(size - skipped, np.bool_)
            is_padding[max(0, self._mixture.slots - skipped) :] = True
            yield self.gaps.numbers(order.places(skipped, size)), is_padding

    def places_of(self, rows: Ints) -> Iterator[tuple[Ints | slice, Ints]]:
        """In chunks, which of the rows the segment has, and their places in it."""
        for start in range(0, len(rows), CHUNK):
            some = rows[start : start + CHUNK]
            is_own = some < self.row_stop
            if self.gaps:
                is_own &= ~self.gaps.holds(some)
            if is_own.all():
                yield slice(start, start + CHUNK), self.gaps.places(some)
            elif is_own.any():
                yield start + np.flatnonzero(is_own), self.gaps.places(some[is_own])

    def showings(self, places: Ints, stop: int) -> Iterator[tuple[Ints, Ints, Ints, Flags]]:
        """(index into `places`, step, slot, is_padding) of the showings before step `stop`."""
        for first, order, size in self._passes(range(self.start, stop)):
            for found, positions in order.find(places, size):
                steps, slots = np.divmod(positions, self.segment.batch_size)
                yield found, first + steps, slots, positions >= self._mixture.slots

    def first_steps(self, places: Ints, stop: int) -> Ints:
        """The step before `stop` that first shows each row, or NEVER."""
        firsts = np.full(len(places), NEVER)
        for first, order, size in self._passes(range(self.start, stop)):
            if not len(unseen := np.flatnonzero(firsts == NEVER)):
                break
            for found, positions in order.find(places[unseen], size):
                np.minimum.at(firsts, unseen[found], first + positions // self.segment.batch_size)
        return firsts

    def times(self, places: Ints, step: int) -> Ints:
        passes, steps = divmod(step - self.start, self.steps_per_pass)
        drawn = self._mixture.drawn(passes)
        times = np.empty(len(places), np.int64)
        for source, own in self._mixture.by_place(places):
            cycles, ahead = divmod(drawn[source.number], source.size)
            times[own] = passes * source.copies + cycles
            if ahead:
                times[own] += source.among_first(ahead, source.members(places[own]))
        if steps:
            for found, _ in pass_of(self.segment, passes).find(places, steps * self.segment.batch_size):
                np.add.at(times, found, 1)
        return times

    def repeats(self, places: Ints) -> NDArray[np.float64]:
        repeats = np.empty(len(places))
        for source, own in self._mixture.by_place(places):
            repeats[own] = source.repeat
        return repeats

    def shown(self, step: int) -> Counter[int] | None:
        """How many rows have each number of showings, or None if that takes a look at every row."""
        passes, steps = divmod(step - self.start, self.steps_per_pass)
        if steps and self.segment.shares:
            return None
        shown: Counter[int] = Counter()
        for source, drawn in zip(self._mixture.sources, self._mixture.drawn(passes), strict=True):
            cycles, ahead = divmod(drawn, source.size)
            least = passes * source.copies + cycles
            # Padding has put some rows one showing ahead, and the pass under way has reached some.
            reached, both = steps * self.segment.batch_size, 0
            for draws in chunks(0, ahead if reached else 0):
                found = pass_of(self.segment, passes).find(source.draw(0, draws), reached)
                both += sum(len(each) for each, _ in found)
            shown[least] += source.size - ahead - reached + both
            shown[least + 1] += ahead + reached - 2 * both
            shown[least + 2] += both
        return shown

    def _passes(self, steps: range) -> Iterator[tuple[int, Pass, int]]:
        """Each pass that the steps touch: its first step, its order, and its positions before their end."""
        length = self.steps_per_pass
        for first in range(steps.start - (steps.start - self.start) % length, steps.stop, length):
            order = pass_of(self.segment, (first - self.start) // length)
            yield first, order, min(steps.stop - first, length) * self.segment.batch_size


@lru_cache(maxsize=8)
def _first_batches(part: SegmentSteps, start: int, steps: int) -> tuple[Ints, Flags]:
    """This many steps from `start`, as far as its pass goes."""
    return next(part.batches(range(start, start + steps)))
