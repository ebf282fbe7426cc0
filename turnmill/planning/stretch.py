"""The steps of one segment that a plan runs: what they show, and how often.

Steps count from the segment's start here, and episode ids are the segment's own.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from turnmill.arrays import Flags, Ints
from turnmill.planning.mixture import Source, groups, mixture_of
from turnmill.planning.passes import Pass, pass_of
from turnmill.planning.segment import Segment

NEVER = np.iinfo(np.int64).max
# The slots that one call looks up at once, which bounds its memory.
LOOKUPS = 1 << 16


class Stretch:
    def __init__(self, segment: Segment, steps: int, first_epoch: int) -> None:
        self.segment = segment
        self.steps = steps
        self.first_epoch = first_epoch
        self._mixture = mixture_of(segment)
        self.steps_per_pass = self._mixture.steps_per_pass
        self.steps_per_epoch = self.steps_per_pass * segment.passes_per_epoch
        self.episodes_at_once = max(1, LOOKUPS // max(source.copies or 1 for source in self._mixture.sources))

    def batches(self, start: int, stop: int) -> Iterator[tuple[Ints, Flags]]:
        """The episode ids and padding flags of steps `start` to `stop` - 1, a pass at a time."""
        for first, order, size in self._passes(start, stop):
            skipped = max(0, start - first) * self.segment.batch_size
            is_padding = np.zeros(size - skipped, np.bool_)
            is_padding[max(0, self._mixture.slots - skipped) :] = True
            yield order.episode_ids(skipped, size), is_padding

    def showings(self, episode_ids: Ints, stop: int) -> Iterator[tuple[Ints, Ints, Ints, Flags]]:
        """(index into `episode_ids`, step, slot, is_padding) of the showings before step `stop`."""
        for first, order, size in self._passes(0, stop):
            rows, positions = order.find(episode_ids, size)
            steps, slots = np.divmod(positions, self.segment.batch_size)
            yield rows, first + steps, slots, positions >= self._mixture.slots

    def _passes(self, start: int, stop: int) -> Iterator[tuple[int, Pass, int]]:
        """Each pass that the steps touch: its first step, its order, and its positions before `stop`."""
        for number in range(start // self.steps_per_pass, -(-stop // self.steps_per_pass)):
            first = number * self.steps_per_pass
            steps = min(stop - first, self.steps_per_pass)
            yield first, pass_of(self.segment, number), steps * self.segment.batch_size

    def times(self, episode_ids: Ints, step: int) -> Ints:
        passes, steps = divmod(step, self.steps_per_pass)
        drawn = self._mixture.drawn(passes)
        times = np.empty(len(episode_ids), np.int64)
        for source, own in self._mixture.by_episode(episode_ids):
            laps, ahead = divmod(drawn[source.number], source.size)
            times[own] = passes * source.copies + laps
            if ahead:
                times[own] += source.waits(0, source.members(episode_ids[own])) < ahead
        if steps:
            rows, _ = pass_of(self.segment, passes).find(episode_ids, steps * self.segment.batch_size)
            times += np.bincount(rows, minlength=len(times))
        return times

    def repeats(self, episode_ids: Ints) -> NDArray[np.float64]:
        repeats = np.empty(len(episode_ids))
        for source, own in self._mixture.by_episode(episode_ids):
            repeats[own] = source.repeat
        return repeats

    def shown(self, step: int) -> Counter[int] | None:
        """How many episodes have each number of showings, or None if that takes a look at every episode."""
        passes, steps = divmod(step, self.steps_per_pass)
        if steps and self.segment.shares:
            return None
        shown: Counter[int] = Counter()
        for source, drawn in zip(self._mixture.sources, self._mixture.drawn(passes), strict=True):
            laps, ahead = divmod(drawn, source.size)
            least = passes * source.copies + laps
            # Padding has put some episodes one showing ahead, and the pass under way has reached some.
            reached = steps * self.segment.batch_size
            both = self._reached_among(source, ahead, passes, reached) if reached else 0
            shown[least] += source.size - ahead - reached + both
            shown[least + 1] += ahead + reached - 2 * both
            shown[least + 2] += both
        return shown

    def _reached_among(self, source: Source, draws: int, number: int, stop: int) -> int:
        """How many of the source's first draws pass `number` shows before position `stop`."""
        order = pass_of(self.segment, number)
        chunks = (np.arange(start, min(start + LOOKUPS, draws)) for start in range(0, draws, LOOKUPS))
        return sum(len(order.find(source.draw(0, waits), stop)[0]) for waits in chunks)

    def first_steps(self, episode_ids: Ints) -> Ints:
        """The step at which each episode is first shown, or NEVER."""
        first_steps = np.full(len(episode_ids), NEVER)
        for number, own in groups(self._first_passes(episode_ids)):
            first = number * self.steps_per_pass
            if first < self.steps:
                size = min(self.steps - first, self.steps_per_pass) * self.segment.batch_size
                rows, positions = pass_of(self.segment, number).find(episode_ids[own], size)
                np.minimum.at(first_steps, own[rows], first + positions // self.segment.batch_size)
        return first_steps

    def _first_passes(self, episode_ids: Ints) -> Ints:
        """The pass that first holds each episode, or one that the plan does not reach."""
        numbers = np.zeros(len(episode_ids), np.int64)
        for source, own in self._mixture.by_episode(episode_ids):
            if not source.copies:
                passes = min(-(-self.steps // self.steps_per_pass), -(-source.size // source.slots))
                drawn = [self._mixture.drawn(done + 1)[source.number] for done in range(passes)]
                waits = source.waits(0, source.members(episode_ids[own]))
                numbers[own] = np.searchsorted(drawn, waits, side="right")
        return numbers
