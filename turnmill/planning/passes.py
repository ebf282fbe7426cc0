"""The order of one pass. Its *positions* count from 0 through its batches, padding included.

Rows are known here by their *places* in the segment, which count from 0 without a gap.
"""

from collections.abc import Iterator
from functools import cached_property, lru_cache

import numpy as np

from turnmill.core.arrays import Ints, ranges
from turnmill.planning.mixture import mixture_of
from turnmill.planning.segment import Segment
from turnmill.planning.shuffle import Shuffle, chunks, shuffle


class Pass:
    """A fresh shuffle of the mixture's slots, and then the padding.

    Padding disturbs only the last two batches. That *ending* is worked out as a list; every position before
    it follows from the shuffle alone.
    """

    def __init__(self, segment: Segment, number: int) -> None:
        self._segment = segment
        self._number = number
        self._mixture = mixture = mixture_of(segment)
        self._drawn = mixture.drawn(number)
        size = mixture.slots + mixture.padding
        self._ending_start = max(0, size - 2 * segment.batch_size) if mixture.padding else size

    def places(self, start: int, stop: int) -> Ints:
        """The rows at positions `start` to `stop` - 1."""
        parts = [self._shuffled(positions) for positions in chunks(start, min(stop, self._ending_start))]
        if stop > self._ending_start:
            parts.append(self._ending[max(0, start - self._ending_start) : stop - self._ending_start])
        return np.concatenate(parts)

    def find(self, places: Ints, stop: int) -> Iterator[tuple[Ints, Ints]]:
        """In chunks, (index into `places`, position) for every showing of one before position `stop`."""
        for source, own in self._mixture.by_place(places):
            for found, slots in source.slots_of(source.members(places[own]), self._drawn[source.number]):
                positions = self._shuffle.positions(slots)
                early = np.flatnonzero(positions < min(stop, self._ending_start))
                yield found[early] if isinstance(own, slice) else own[found[early]], positions[early]
        if stop > self._ending_start:
            found, positions = _matches(places, self._ending[: stop - self._ending_start])
            yield found, self._ending_start + positions

    @cached_property
    def _shuffle(self) -> Shuffle:
        return shuffle(
            self._mixture.slots, "pass", self._segment.seed, self._segment.first_step, self._number
        )

    def _shuffled(self, positions: Ints) -> Ints:
        slots = self._shuffle.items(positions)
        if not self._segment.shares:
            return slots
        places = np.empty_like(slots)
        for source, own in self._mixture.by_slot(slots):
            places[own] = source.places(source.members_in(slots[own], self._drawn[source.number]))
        return places

    @cached_property
    def _ending(self) -> Ints:
        planned = self._shuffled(np.arange(self._ending_start, self._mixture.slots))
        pads, single_pads = self._pads()
        batch_size = self._segment.batch_size
        if len(planned) > batch_size:
            # A row that would meet itself as padding swaps with one in the batch before.
            # There are always enough of those, since fewer than a batch of rows are padding.
            is_pad = np.fromiter((place in single_pads for place in planned.tolist()), np.bool_)
            clashes = batch_size + np.flatnonzero(is_pad[batch_size:])
            partners = np.flatnonzero(~is_pad[:batch_size])[: len(clashes)]
            planned[clashes], planned[partners] = planned[partners], planned[clashes]
        return np.concatenate([planned, *pads])

    def _pads(self) -> tuple[list[Ints], set[int]]:
        """Each source's padding, and the rows in it that no batch may hold twice."""
        pads, single = [], set()
        drawn_after = self._mixture.drawn(self._number + 1)
        for source, before, after in zip(self._mixture.sources, self._drawn, drawn_after, strict=True):
            if after - before > source.draws_per_pass:
                draws = np.arange(source.draws_per_pass, after - before)
                pads.append(source.places(source.draw(before, draws)))
                if source.slots <= source.size:
                    single.update(pads[-1].tolist())
        return pads, single


@lru_cache(maxsize=16)
def pass_of(segment: Segment, number: int) -> Pass:
    return Pass(segment, number)


def _matches(wanted: Ints, listed: Ints) -> tuple[Ints, Ints]:
    """Every pair of indices at which the two arrays agree."""
    order = np.argsort(listed)
    ordered = listed[order]
    firsts = np.searchsorted(ordered, wanted)
    hits = np.flatnonzero(ordered.take(firsts, mode="clip") == wanted)
    counts = np.searchsorted(ordered, wanted[hits], side="right") - firsts[hits]
    return np.repeat(hits, counts), order[ranges(firsts[hits], counts)]
