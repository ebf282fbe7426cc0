"""Which rows a pass holds, before it is shuffled.

A source of n rows and k slots gives every pass k // n copies of each row. Its other k % n slots, and its
part of the padding, are *draws* from its *cycle*: one fixed shuffle of the source, repeated across passes.
The next draw is therefore always a row that was shown least, and the number of draws so far is all that
there is to know about earlier passes.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from turnmill.core.arrays import Flags, Ints, offsets_of, runs_of
from turnmill.planning.segment import Segment, Share
from turnmill.planning.shuffle import CHUNK, Shuffle, chunks, shuffle

# Up to this many runs, comparing with every one beats a binary search, whose branches cannot be predicted.
FEW_RUNS = 48


class SourceSlots:
    """One share of a segment. Its *members* are its rows, numbered from 0."""

    def __init__(self, segment: Segment, number: int, share: Share, first_slot: int) -> None:
        self.number = number
        self.repeat = share.repeat
        self.size = share.episodes
        self.slots = share.slots
        self.first_slot = first_slot
        self.copies, self.draws_per_pass = divmod(self.slots, self.size)
        self._key = (segment.seed, segment.first_step, number)
        self._run_starts, stops = np.array(share.ranges, np.int64).T
        self._run_members = offsets_of(stops - self._run_starts)[:-1]
        self._run_shifts = self._run_starts - self._run_members

    @cached_property
    def _cycle(self) -> Shuffle:
        return shuffle(self.size, "wheel", *self._key)  # the word is part of every seed's order

    def places(self, members: Ints) -> Ints:
        return members + self._shifts(self._run_members, members)

    def members(self, places: Ints) -> Ints:
        return places - self._shifts(self._run_starts, places)

    def _shifts(self, starts: Ints, numbers: Ints) -> Ints:
        shifts: Ints = self._run_shifts
        return shifts.take(_run_of(starts, numbers)) if len(starts) > 1 else shifts

    def draw(self, drawn: int, draws: Ints) -> Ints:
        """The members that come up this many `draws` after the first `drawn`."""
        return self._cycle.items(_modulo(draws + drawn % self.size, self.size))

    def _draws_until(self, drawn: int, members: Ints) -> Ints:
        """The inverse of `draw`."""
        positions = self._cycle.positions(members)
        return _modulo(positions - drawn % self.size, self.size) if drawn else positions

    def among_first(self, draws: int, members: Ints) -> Flags:
        """Whether each member is among the cycle's first draws."""
        if draws > len(members) // 8:
            return self._draws_until(0, members) < draws
        # Padding alone makes few draws, and listing them is cheaper than looking up every member.
        drawn = self.draw(0, np.arange(draws))
        return np.isin(members, drawn[(drawn >= members.min()) & (drawn <= members.max())])

    def members_in(self, slots: Ints, drawn: int) -> Ints:
        """The member in each of the source's slots, in a pass that starts after `drawn` draws."""
        slots = slots - self.first_slot
        if self.slots == self.size:
            return slots
        members = _modulo(slots, self.size)
        extra = np.flatnonzero(slots >= self.copies * self.size)
        members[extra] = self.draw(drawn, members[extra])
        return members

    def slots_of(self, members: Ints, drawn: int) -> Iterator[tuple[Ints, Ints]]:
        """The inverse of `members_in`, in chunks: (index into `members`, slot) wherever one is held."""
        for copies in chunks(0, self.copies, max(1, CHUNK // len(members))):
            slots = members + (self.first_slot + self.size * copies)[:, None]
            yield np.tile(np.arange(len(members)), len(copies)), slots.ravel()
        if self.draws_per_pass:
            draws = self._draws_until(drawn, members)
            found = np.flatnonzero(draws < self.draws_per_pass)
            yield found, self.first_slot + self.copies * self.size + draws[found]


class Mixture:
    """The sources of a segment, with their slots end to end."""

    def __init__(self, segment: Segment) -> None:
        self.slots = segment.slots
        self.padding = -self.slots % segment.batch_size
        shares = segment.shares or (Share(1.0, ((0, segment.episodes),)),)
        self._first_slots = offsets_of(np.array([share.slots for share in shares]))[:-1]
        self.sources = [
            SourceSlots(segment, number, share, int(self._first_slots[number]))
            for number, share in enumerate(shares)
        ]
        runs = sorted((start, number) for number, share in enumerate(shares) for start, _ in share.ranges)
        self._run_starts, self._run_sources = np.array(runs, np.int64).T
        # NumPy sorts narrow integers in linear time.
        self._numbers = np.arange(len(shares), dtype=np.min_scalar_type(len(shares)))

    def drawn(self, passes: int) -> list[int]:
        """Each source's draws in the first `passes` passes.

        Padding is dealt out in proportion to slots, so that it keeps the mix. No source's part ever shrinks
        as the total grows, and any N pads in a row give each source exactly its slots. So when N >= B, a
        source with no more slots than rows never pads one batch with a row twice.
        """
        pads, slots, drawn = passes * self.padding, self.slots, []
        for source in self.sources:
            own = pads * source.slots // slots
            drawn.append(passes * source.draws_per_pass + own)
            pads, slots = pads - own, slots - source.slots
        return drawn

    def by_slot(self, slots: Ints) -> Iterable[tuple[SourceSlots, Ints | slice]]:
        """Each source that owns some of the slots, and which."""
        return self._by_source(slots, self._first_slots, self._numbers)

    def by_place(self, places: Ints) -> Iterable[tuple[SourceSlots, Ints | slice]]:
        """Each source that owns some of the rows, and which."""
        return self._by_source(places, self._run_starts, self._numbers[self._run_sources])

    def _by_source(
        self, numbers: Ints, starts: Ints, sources: NDArray[np.integer]
    ) -> Iterable[tuple[SourceSlots, Ints | slice]]:
        if len(self.sources) == 1:
            return [(self.sources[0], slice(None))]
        owners = sources.take(_run_of(starts, numbers))
        order = np.argsort(owners, kind="stable")
        return ((self.sources[number], own) for number, own in runs_of(order, owners.take(order)))


@lru_cache(maxsize=64)
def mixture_of(segment: Segment) -> Mixture:
    return Mixture(segment)


def _run_of(starts: Ints, numbers: Ints) -> NDArray[np.integer]:
    if len(starts) > FEW_RUNS:
        return np.searchsorted(starts[1:], numbers, side="right")
    runs = np.zeros(len(numbers), np.uint8)
    for start in starts[1:].tolist():
        runs += (numbers >= start).view(np.uint8)
    return runs


def _modulo(numbers: Ints, modulus: int) -> Ints:
    # NumPy vectorises division by a constant, but not the remainder.
    return numbers - numbers // modulus * modulus
