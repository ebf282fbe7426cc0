"""A top-up: a segment that gives each row only the showings that it lacks, and replays a few of the others.

What a row lacks follows from all the steps before it. So it is worked out once, when the segment is planned,
and kept as a list. The order is one shuffle of that list, from which any step follows directly.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from turnmill.core.arrays import Flags, Ints, changes, offsets_of, ranges
from turnmill.core.errors import UsageError
from turnmill.planning.passes import PlanPart
from turnmill.planning.rows import RowTable
from turnmill.planning.segment import MAX_SLOTS, Segment, Share, TopUp
from turnmill.planning.shuffle import Shuffle, shuffle


@dataclass(frozen=True)
class TopUpRows:
    """The rows that a top-up shows. Their indices here are their *places*."""

    rows: Ints  # ascending
    counts: Ints  # the showings of each, without padding
    pads: Ints  # the places that fill the last batch
    # All the dataset's rows, as runs of one source and age, and the mean of `counts` in each such cohort.
    run_starts: Ints
    run_sightings: NDArray[np.float64]

    @cached_property
    def offsets(self) -> Ints:
        """Where the slots of each row start, before they are shuffled."""
        return offsets_of(self.counts)


TopUpLoader = Callable[[TopUp], TopUpRows]


def top_up_rows(segment: Segment, rows: Ints, times: Ints, ages: Ints, replay: float) -> TopUpRows:
    """The top-up that takes the place of an ordinary `segment` over these rows.

    They have been shown `times` so far. Their `ages` are equal where they came with the same segment, and 0
    where they come with this one.
    """
    ties = shuffle(len(rows), "ties", segment.seed, segment.first_step).positions(np.arange(len(rows)))
    counts, sources = np.zeros(len(rows), np.int64), np.zeros(len(rows), np.int64)
    passes = segment.epochs * segment.passes_per_epoch
    for number, share in enumerate(segment.shares or (Share(1.0, ((0, len(rows)),)),)):
        starts, stops = np.array(share.ranges).T
        own, due = ranges(starts, stops - starts), 0
        sources[own] = number
        # The new rows get their own part of a fractional repeat, or the old ones would take most of it.
        old, new = own[ages[own] > 0], own[ages[own] == 0]
        for some, size in ((old, len(old)), (new, len(own))):
            if len(some):
                before, due = due, passes * Share(share.repeat, ((0, size),)).slots
                counts[some] = _lacking(times[some], due - before, ties[some])

    if len(others := np.flatnonzero(counts == 0)):
        replayed = round(replay * int(counts.sum()))
        if replayed > MAX_SLOTS:
            raise UsageError(f"A pass can hold at most {MAX_SLOTS:,} episodes. Lower batches.replay.")
        counts[others] = _levelling(times[others], replayed, ties[others])

    pads = _padding(segment, counts, times + counts, ties)
    shown = np.union1d(np.flatnonzero(counts), pads)
    cohorts = sources * (ages.max() + 1) + ages
    runs = np.flatnonzero(changes(cohorts))
    means = np.bincount(cohorts, counts)[cohorts[runs]] / np.bincount(cohorts)[cohorts[runs]]
    return TopUpRows(rows[shown], counts[shown], np.searchsorted(shown, pads), rows[runs], means)


def _lacking(times: Ints, due: int, ties: Ints) -> Ints:
    """What each row lacks, if together they are due this many showings, as evenly as can be."""
    each, extra = divmod(due, len(times))
    lacking, waiting = np.maximum(each - times, 0), np.flatnonzero(times <= each)
    # A row that is ahead already has had one of the extra showings.
    lacking[waiting[_lowest(ties[waiting], extra - (len(times) - len(waiting)))]] += 1
    return lacking


def _levelling(times: Ints, showings: int, ties: Ints) -> Ints:
    """How many of the showings each row gets, if each goes to a row that has been shown least by then."""
    levels, sizes = np.unique(times, return_counts=True)
    reached = np.cumsum(sizes)
    costs = offsets_of(reached[:-1] * np.diff(levels))  # of bringing every row up to each level
    last = int(np.searchsorted(costs, showings, "right")) - 1
    more, extra = divmod(showings - int(costs[last]), int(reached[last]))
    counts, least = np.maximum(levels[last] + more - times, 0), np.flatnonzero(times <= levels[last])
    counts[least[_lowest(ties[least], extra)]] += 1
    return np.asarray(counts, np.int64)


def _padding(segment: Segment, counts: Ints, times: Ints, ties: Ints) -> Ints:
    """The rows shown least, apart from those that the last batch holds already, as long as there are such."""
    offsets = offsets_of(counts)
    slots = int(offsets[-1])
    last = _order(segment, slots).items(np.arange(slots - slots % segment.batch_size, slots))
    ranks = np.unique(times, return_inverse=True)[1]
    ranks[np.searchsorted(offsets, last, "right") - 1] += len(times)
    wanted = -slots % segment.batch_size
    return np.resize(_lowest(ranks * len(times) + ties, wanted), wanted)


def _lowest(keys: Ints, count: int) -> Ints:
    """The indices of up to `count` of the lowest keys, in order."""
    if (count := min(count, len(keys))) <= 0:
        return np.zeros(0, np.int64)
    lowest = np.argpartition(keys, count - 1)[:count]
    return lowest[np.argsort(keys[lowest])]


def _order(segment: Segment, slots: int) -> Shuffle:
    return shuffle(slots, "top-up", segment.seed, segment.first_step)


class TopUpSteps(PlanPart):
    """The steps of a top-up, which are one pass. Its list is read when a question first needs it."""

    def __init__(
        self, segment: Segment, stop: int, first_epoch: int, table: RowTable, load: TopUpLoader
    ) -> None:
        super().__init__(segment, stop, first_epoch, table)
        self._load = load

    @property
    def _list(self) -> TopUpRows:
        assert self.segment.top_up
        return self._load(self.segment.top_up)

    @cached_property
    def _shuffle(self) -> Shuffle:
        return _order(self.segment, self.segment.slots)

    def batches(self, steps: range) -> Iterator[tuple[Ints, Flags]]:
        own, slots = self._list, self.segment.slots
        positions = np.arange(self._position(steps.start), self._position(min(steps.stop, self.stop)))
        is_padding = positions >= slots
        planned = np.searchsorted(own.offsets, self._shuffle.items(positions[~is_padding]), "right") - 1
        yield own.rows[np.concatenate([planned, own.pads[positions[is_padding] - slots]])], is_padding

    def places_of(self, rows: Ints) -> Iterator[tuple[Ints | slice, Ints]]:
        # A top-up is mostly far smaller than the rows that are asked about, so it is looked up among them.
        listed = self._list.rows
        places = np.arange(*np.searchsorted(listed, [rows[0], rows[-1] + 1])) if len(rows) else rows
        found = np.searchsorted(rows, listed[places])
        if (is_asked := rows[found] == listed[places]).any():
            yield found[is_asked], places[is_asked]

    def showings(self, places: Ints, steps: range) -> Iterator[tuple[Ints, Ints, Ints, Flags]]:
        own, size, slots = self._list, self.segment.batch_size, self.segment.slots
        pads = np.flatnonzero(np.isin(own.pads, places))
        counts = own.counts[places]
        found = np.append(np.repeat(np.arange(len(places)), counts), np.searchsorted(places, own.pads[pads]))
        positions = np.append(self._shuffle.positions(ranges(own.offsets[places], counts)), slots + pads)
        early = positions < self._position(steps.stop)
        found, positions = found[early], positions[early]
        yield found, self.start + positions // size, positions % size, positions >= slots

    def times(self, places: Ints, step: int) -> Ints:
        own = self._list
        if self._position(step) >= self.segment.slots:
            return own.counts[places] + np.bincount(own.pads, minlength=len(own.rows))[places]
        [(found, *_)] = self.showings(places, range(self.start, step))
        return np.bincount(found, minlength=len(places))

    def sightings(self, rows: Ints) -> NDArray[np.float64]:
        own, is_own = self._list, (rows < self.row_stop) & ~self.gaps.holds(rows)
        return own.run_sightings[np.searchsorted(own.run_starts, rows, "right") - 1] * is_own

    def run_starts(self) -> Ints:
        return self._list.run_starts

    def _position(self, step: int) -> int:
        return (step - self.start) * self.segment.batch_size
