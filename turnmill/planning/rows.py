"""Which episodes each row holds.

A plan orders rows. Rows and episodes keep their numbers for good, so retiring leaves gaps among both.
Without packing, a row is the episode with its number.
"""

from collections.abc import Iterable, Iterator
from itertools import chain

import msgspec
import numpy as np

from turnmill.core.arrays import Flags, Ints, changes, offsets_of, ranges, run_offsets
from turnmill.planning.shuffle import chunks

Runs = tuple[tuple[int, int], ...]  # each is (start, stop)
# Up to this many runs, comparing with every one beats a binary search, whose branches cannot be predicted.
FEW_RUNS = 48


class Retirement(msgspec.Struct, frozen=True):
    """Episodes that one commit retired, and some of their rows."""

    commit: int
    ids: Runs
    rows: Runs


def as_runs(numbers: Ints) -> Runs:
    numbers = np.unique(numbers)
    offsets = run_offsets(changes(numbers - np.arange(len(numbers))))
    return tuple(zip(numbers[offsets[:-1]].tolist(), (numbers[offsets[1:] - 1] + 1).tolist(), strict=True))


def run_of(starts: Ints, numbers: Ints) -> Ints:
    """The last run that starts at or before each number. None may lie before the first."""
    if len(numbers) > FEW_RUNS**2:
        first, stop = np.searchsorted(starts, [numbers.min(), numbers.max()], "right")
        if stop - first <= FEW_RUNS:
            runs = np.zeros(len(numbers), np.uint8)
            for start in starts[first:stop].tolist():
                runs += (numbers >= start).view(np.uint8)
            return runs.astype(np.int64) + int(first - 1)
    return np.searchsorted(starts, numbers, "right") - 1


class Gaps:
    """A set of numbers that are out of use. The others have *places*, which count from 0 without a gap."""

    def __init__(self, runs: Iterable[Runs] = ()) -> None:
        starts, stops = np.array([(0, 0), *sorted(chain.from_iterable(runs))], np.int64).T
        # Where runs overlap, the later one gives way.
        reached = np.maximum.accumulate(stops)
        self._starts, self._stops = np.maximum(starts, np.append(0, reached[:-1])), reached
        self._before = offsets_of(self._stops - self._starts)

    def __len__(self) -> int:
        return int(self._before[-1])

    def listed(self) -> Ints:
        return ranges(self._starts, self._stops - self._starts)

    def holds(self, numbers: Ints) -> Flags:
        held: Flags = numbers < self._stops.take(run_of(self._starts, numbers))
        return held

    def places(self, numbers: Ints) -> Ints:
        """How many numbers in use are below each."""
        if not self:
            return numbers
        runs = run_of(self._starts, numbers)
        places: Ints = np.maximum(numbers, self._stops.take(runs)) - self._before[1:].take(runs)
        return places

    def numbers(self, places: Ints) -> Ints:
        """The number at each place."""
        if not self:
            return places
        numbers: Ints = places + self._before[1:].take(run_of(self._starts - self._before[:-1], places))
        return numbers


class RowTable:
    """The table of a dataset without packing. In `retired`, the rows are those that were left empty."""

    is_packed = False
    episodes_per_row = 1  # about

    def __init__(self, retired: Iterable[Retirement] = ()) -> None:
        self.retired = tuple(retired)
        self.retired_ids = Gaps(each.ids for each in self.retired)

    def empty_rows(self, commit: int) -> Gaps:
        """The rows that had lost all their episodes by this commit."""
        return Gaps(each.rows for each in self.retired if each.commit <= commit)

    def rows_of(self, episode_ids: Ints) -> Ints:
        """The row of each live episode."""
        return episode_ids

    def episodes_of(self, rows: Ints) -> tuple[Ints, Ints]:
        """How many live episodes each row holds, and their ids end to end."""
        is_live = ~self.retired_ids.holds(rows)
        return is_live.astype(np.int64), rows[is_live]

    def sizes(self, stop: int) -> Iterator[tuple[Ints, Ints]]:
        """In chunks, the rows below `stop`, and how many live episodes each holds."""
        return ((rows, self.episodes_of(rows)[0]) for rows in chunks(0, stop))

    def episodes(self, stop: int) -> int:
        """How many live episodes the rows below `stop` hold."""
        return int(self.retired_ids.places(np.array([stop]))[0])
