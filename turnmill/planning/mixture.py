"""Which episodes a pass holds, before it is shuffled.

A source of n episodes and k slots gives every pass k // n copies of each episode. Its other k % n slots, and
its part of the padding, are *draws* from its *wheel*: one fixed shuffle of the source, walked round and round
across passes. The next draw is therefore always an episode that was shown least, and the number of draws
so far is all that there is to know about earlier passes.
"""

from collections.abc import Iterator
from functools import cached_property, lru_cache

import numpy as np

from turnmill.arrays import Ints, offsets_of
from turnmill.planning.segment import Segment, Share
from turnmill.planning.shuffle import Shuffle, shuffle

Rows = Ints | slice


class Source:
    """One share of a segment. Its *members* are its episodes, numbered from 0."""

    def __init__(self, segment: Segment, number: int, share: Share, first_slot: int) -> None:
        self.number = number
        self.repeat = share.repeat
        self.size = share.episodes
        self.slots = share.slots
        self.first_slot = first_slot
        self.copies, self.draws_per_pass = divmod(self.slots, self.size)
        self._key = (segment.seed, segment.first_step, number)
        self.run_starts, stops = np.array(share.ranges, np.int64).T
        self._run_members = offsets_of(stops - self.run_starts)[:-1]
        self._run_shifts = self.run_starts - self._run_members

    @cached_property
    def _wheel(self) -> Shuffle:
        return shuffle(self.size, "wheel", *self._key)

    def episode_ids(self, members: Ints) -> Ints:
        return members + self._shifts(self._run_members, members)

    def members(self, episode_ids: Ints) -> Ints:
        return episode_ids - self._shifts(self.run_starts, episode_ids)

    def _shifts(self, starts: Ints, numbers: Ints) -> Ints:
        shifts: Ints = self._run_shifts
        return shifts[_run_of(starts, numbers)] if len(starts) > 1 else shifts

    def draw(self, drawn: int, waits: Ints) -> Ints:
        """The members that come up `waits` draws after the first `drawn`."""
        return self._wheel.items(_modulo(waits + drawn % self.size, self.size))

    def waits(self, drawn: int, members: Ints) -> Ints:
        """The draws that go by, after the first `drawn`, until each member comes up."""
        places = self._wheel.positions(members)
        return _modulo(places - drawn % self.size, self.size) if drawn else places

    def members_in(self, slots: Ints, drawn: int) -> Ints:
        """The member in each of the source's slots, in a pass that starts after `drawn` draws."""
        slots = slots - self.first_slot
        if self.slots == self.size:
            return slots
        members = _modulo(slots, self.size)
        turns = np.flatnonzero(slots >= self.copies * self.size)
        members[turns] = self.draw(drawn, members[turns])
        return members

    def slots_of(self, members: Ints, drawn: int) -> tuple[Ints, Ints]:
        """The inverse of `members_in`: (index into `members`, slot) for every slot that holds one."""
        rows = np.tile(np.arange(len(members)), self.copies)
        slots = (members + (self.first_slot + self.size * np.arange(self.copies))[:, None]).ravel()
        if not self.draws_per_pass:
            return rows, slots
        waits = self.waits(drawn, members)
        turns = np.flatnonzero(waits < self.draws_per_pass)
        first_turn = self.first_slot + self.copies * self.size
        return np.concatenate([rows, turns]), np.concatenate([slots, first_turn + waits[turns]])


class Mixture:
    """The sources of a segment, with their slots end to end."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self.slots = segment.slots
        self.steps_per_pass = segment.steps_per_pass
        self.padding = -self.slots % segment.batch_size
        shares = segment.shares or (Share(1.0, ((0, segment.episodes),)),)
        self._first_slots = offsets_of(np.array([share.slots for share in shares]))[:-1]
        self.sources = [
            Source(segment, number, share, int(self._first_slots[number]))
            for number, share in enumerate(shares)
        ]
        runs = sorted((start, number) for number, share in enumerate(shares) for start, _ in share.ranges)
        self._run_starts, self._run_sources = np.array(runs, np.int64).T

    def drawn(self, passes: int) -> list[int]:
        """Each source's draws in the first `passes` passes.

        Padding is dealt out in proportion to slots, so that it keeps the mix. No source's part ever shrinks
        as the total grows, and any N pads in a row give each source exactly its slots. So when N >= B, a
        source with no more slots than episodes never pads one batch with an episode twice.
        """
        pads, slots, drawn = passes * self.padding, self.slots, []
        for source in self.sources:
            own = pads * source.slots // slots
            drawn.append(passes * source.draws_per_pass + own)
            pads, slots = pads - own, slots - source.slots
        return drawn

    def by_slot(self, slots: Ints) -> Iterator[tuple[Source, Rows]]:
        """Each source that owns some of the slots, and which."""
        if len(self.sources) == 1:
            yield self.sources[0], slice(None)
            return
        for number, rows in groups(_run_of(self._first_slots, slots)):
            yield self.sources[number], rows

    def by_episode(self, episode_ids: Ints) -> Iterator[tuple[Source, Rows]]:
        """Each source that owns some of the episodes, and which."""
        if len(self.sources) == 1:
            yield self.sources[0], slice(None)
            return
        for number, rows in groups(self._run_sources[_run_of(self._run_starts, episode_ids)]):
            yield self.sources[number], rows


@lru_cache(maxsize=64)
def mixture_of(segment: Segment) -> Mixture:
    return Mixture(segment)


def groups(keys: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct key, and the rows that have it. Keys are small and not negative."""
    sizes = np.bincount(keys)
    offsets = offsets_of(sizes)
    # NumPy sorts narrow integers in linear time.
    order = np.argsort(keys.astype(np.min_scalar_type(len(sizes))), kind="stable")
    for key in np.flatnonzero(sizes).tolist():
        yield key, order[offsets[key] : offsets[key + 1]]


def _run_of(starts: Ints, numbers: Ints) -> Ints:
    return np.searchsorted(starts[1:], numbers, side="right")


def _modulo(numbers: Ints, modulus: int) -> Ints:
    # NumPy vectorises division by a constant, but not the remainder.
    return numbers - numbers // modulus * modulus
