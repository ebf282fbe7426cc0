"""The order of a segment: which rows each pass holds, how it shuffles them, and what each step shows.

A source of n rows and k slots gives every pass k // n copies of each row. Its other k % n slots, and its
part of the padding, are *draws* from its *cycle*: one fixed shuffle of the source, repeated across passes.
The next draw is therefore always a row that was shown least, and the number of draws so far is all that
there is to know about earlier passes.

Rows are known here by their *places* in the segment, which count from 0 without a gap. The *positions* of a
pass count from 0 through its batches, padding included.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnmill.core.arrays import Flags, Ints, offsets_of, ranges, runs_of
from turnmill.planning.rows import Gaps, RowTable, run_of
from turnmill.planning.segment import Segment, Share
from turnmill.planning.shuffle import CHUNK, Shuffle, chunks, shuffle

# One batch costs about as much as this many slots, so `batch` works out its neighbours too and keeps them.
_SLOTS_AT_ONCE = 4096
NEVER = np.iinfo(np.int64).max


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
        return shifts.take(run_of(starts, numbers)) if len(starts) > 1 else shifts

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
        owners = sources.take(run_of(starts, numbers))
        order = np.argsort(owners, kind="stable")
        return ((self.sources[number], own) for number, own in runs_of(order, owners.take(order)))


@lru_cache(maxsize=64)
def mixture_of(segment: Segment) -> Mixture:
    return Mixture(segment)


def _modulo(numbers: Ints, modulus: int) -> Ints:
    # NumPy vectorises division by a constant, but not the remainder.
    return numbers - numbers // modulus * modulus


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


class PlanPart(ABC):
    """The plan's steps from `start` to `stop` - 1, which one segment runs."""

    def __init__(self, segment: Segment, stop: int, first_epoch: int, table: RowTable) -> None:
        self.segment, self.start, self.stop = segment, segment.first_step, stop
        # A top-up has no steps at all where no row lacks a showing.
        self.steps_per_pass = max(segment.steps_per_pass, 1)
        self.steps_per_epoch = self.steps_per_pass * segment.passes_per_epoch
        self._first_epoch, self._table = first_epoch, table

    @cached_property
    def gaps(self) -> Gaps:
        """The rows that were empty when the segment was planned."""
        return self._table.empty_rows(self.segment.as_of)

    @cached_property
    def row_stop(self) -> int:
        return int(self.gaps.numbers(np.array([self.segment.episodes - 1]))[0]) + 1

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

    def first_steps(self, places: Ints, stop: int) -> Ints:
        """The step before `stop` that first shows each row, or NEVER."""
        firsts = np.full(len(places), NEVER)
        for start in range(self.start, stop, self.steps_per_pass):
            if not len(unseen := np.flatnonzero(firsts == NEVER)):
                break
            one_pass = range(start, min(start + self.steps_per_pass, stop))
            for found, steps, _, _ in self.showings(places[unseen], one_pass):
                np.minimum.at(firsts, unseen[found], steps)
        return firsts

    @abstractmethod
    def batches(self, steps: range) -> Iterator[tuple[Ints, Flags]]:
        """The rows and the padding flags of these steps, a pass at a time."""

    @abstractmethod
    def places_of(self, rows: Ints) -> Iterator[tuple[Ints | slice, Ints]]:
        """In chunks, which of these ascending, distinct rows the segment shows, and their places in it."""

    @abstractmethod
    def showings(self, places: Ints, steps: range) -> Iterator[tuple[Ints, Ints, Ints, Flags]]:
        """(index into `places`, step, slot, is_padding) of the showings in steps that start with a pass."""

    @abstractmethod
    def times(self, places: Ints, step: int) -> Ints:
        """The showings of each row before `step`, padding included."""

    @abstractmethod
    def sightings(self, rows: Ints) -> NDArray[np.float64]:
        """The expected showings of any rows in one pass, without padding."""

    @abstractmethod
    def run_starts(self) -> Ints:
        """The first rows of runs within which `sightings` is the same."""


class SegmentSteps(PlanPart):
    """The steps of whole passes. `gaps` turn the segment's places into rows."""

    @cached_property
    def _mixture(self) -> Mixture:
        return mixture_of(self.segment)

    def batches(self, steps: range) -> Iterator[tuple[Ints, Flags]]:
        for first, order, size in self._passes(steps):
            skipped = max(0, steps.start - first) * self.segment.batch_size
            is_padding = np.zeros(size - skipped, np.bool_)
            is_padding[max(0, self._mixture.slots - skipped) :] = True
            yield self.gaps.numbers(order.places(skipped, size)), is_padding

    def places_of(self, rows: Ints) -> Iterator[tuple[Ints | slice, Ints]]:
        for start in range(0, len(rows), CHUNK):
            some = rows[start : start + CHUNK]
            is_own = some < self.row_stop
            if self.gaps:
                is_own &= ~self.gaps.holds(some)
            if is_own.all():
                yield slice(start, start + CHUNK), self.gaps.places(some)
            elif is_own.any():
                yield start + np.flatnonzero(is_own), self.gaps.places(some[is_own])

    def showings(self, places: Ints, steps: range) -> Iterator[tuple[Ints, Ints, Ints, Flags]]:
        for first, order, size in self._passes(steps):
            for found, positions in order.find(places, size):
                later, slots = np.divmod(positions, self.segment.batch_size)
                yield found, first + later, slots, positions >= self._mixture.slots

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

    def sightings(self, rows: Ints) -> NDArray[np.float64]:
        sightings = np.zeros(len(rows))
        for some, places in self.places_of(rows):
            repeats = np.empty(len(places))
            for source, own in self._mixture.by_place(places):
                repeats[own] = source.repeat
            sightings[some] = repeats
        return sightings

    def run_starts(self) -> Ints:
        sources = (start for share in self.segment.shares for start, _ in share.ranges)
        return self.gaps.numbers(np.array([0, *sources]))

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
def _first_batches(part: PlanPart, start: int, steps: int) -> tuple[Ints, Flags]:
    """This many steps from `start`, as far as its pass goes."""
    return next(part.batches(range(start, start + steps)))
