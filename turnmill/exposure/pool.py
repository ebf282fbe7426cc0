"""The pool table: how many training episodes carry each (cell, candidate) pair."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from turnmill.core.arrays import (
    Flags,
    Hashes,
    Ints,
    Records,
    bucket_count,
    buckets_of,
    changes,
    run_offsets,
    run_sums,
    runs_of,
)
from turnmill.core.hashes import frequent_rows, in_order, is_among
from turnmill.dataset.measures import Pool
from turnmill.planning import Plan

ROWS = 8  # c = 0 to 6, and 7 or more

# `carriers` are training episodes of one cohort. A pair that is only possible has none.
PAIR = np.dtype([("cell", "<u8"), ("pair", "<u8"), ("carriers", "<u4"), ("cohort", "<u4")])

_HOT_CELLS = 4096
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Cohorts(NamedTuple):
    """Groups of rows that a plan expects to show equally often: one source's, of one age."""

    starts: Ints  # of the runs of rows
    of_run: Ints
    examples: Ints  # a row of each cohort

    @classmethod
    def of(cls, plan: Plan) -> "Cohorts":
        bounds, last = [], plan.parts[-1]
        for part in plan.parts:
            sources = (start for share in part.segment.shares for start, _ in share.ranges)
            bounds.append(part.gaps.numbers(np.array([0, part.segment.episodes, *sources])))
        # Each run starts at a row that the last segment has, since the others have histories of their own.
        firsts = np.unique(last.gaps.places(np.concatenate(bounds)))
        starts = last.gaps.numbers(firsts[firsts < last.segment.episodes])
        histories = np.column_stack([plan.row_sightings(starts, part.stop) for part in plan.parts])
        _, first, of_run = np.unique(histories, axis=0, return_index=True, return_inverse=True)
        return cls(starts, of_run.ravel(), starts[first])

    def of_rows(self, rows: Ints) -> Ints:
        return self.of_run[np.searchsorted(self.starts, rows, "right") - 1]


class Pairs(NamedTuple):
    """The columns of PAIR."""

    cell: Hashes
    pair: Hashes
    carriers: NDArray[Any]
    cohort: NDArray[Any]

    @classmethod
    def of(
        cls, cells: Hashes, candidates: Hashes, is_carried: Flags | bool, cohorts: NDArray[Any] | int = 0
    ) -> "Pairs":
        carriers, cohort = (np.broadcast_to(each, len(cells)) for each in (is_carried, cohorts))
        return cls(cells, cells * _ODD + candidates, carriers, cohort)

    def take(self, chosen: Ints | Flags) -> "Pairs":
        return Pairs(*(column[chosen] for column in self))


class PairRouter(NamedTuple):
    """Pairs go to buckets by cell. Those of a hot cell go by pair, so that no bucket gets all of them."""

    pairs: int = 0
    cohorts: int = 1
    hot_cells: Hashes = np.zeros(0, np.uint64)  # sorted; each is known to have two or more candidates
    weights: Ints = np.zeros(0, np.int64)

    @classmethod
    def of(cls, pairs: Pairs) -> "PairRouter":
        busy = frequent_rows(pairs.cell)
        _, cells, sizes, is_varied = _by_cell(pairs.cell[busy], pairs.pair[busy])
        return cls(len(pairs.cell), int(pairs.cohort.max(initial=0)) + 1, cells[is_varied], sizes[is_varied])

    @classmethod
    def merged(cls, parts: Iterable["PairRouter"]) -> "PairRouter":
        every = [cls(), *parts]
        cells, inverse = np.unique(np.concatenate([each.hot_cells for each in every]), return_inverse=True)
        weights = np.bincount(inverse, np.concatenate([each.weights for each in every])).astype(np.int64)
        heaviest = np.sort(np.argsort(-weights, kind="stable")[:_HOT_CELLS])
        pairs, cohorts = sum(each.pairs for each in every), max(each.cohorts for each in every)
        return cls(pairs, cohorts, cells[heaviest], weights[heaviest])

    @property
    def buckets(self) -> int:
        return bucket_count(self.pairs)

    def by_bucket(self, pairs: Pairs) -> Iterator[tuple[int, Records]]:
        pairs = _totalled(pairs)
        keys = np.where(is_among(pairs.cell, self.hot_cells), pairs.pair, pairs.cell)
        buckets = buckets_of(keys, self.buckets)
        order = np.argsort(buckets, kind="stable")
        # Columns are gathered faster than rows of this size.
        records = np.empty(len(order), PAIR)
        for name, column in zip(pairs._fields, pairs, strict=True):
            records[name] = column.take(order)
        return runs_of(records, buckets.take(order))

    def with_hot_cells(self, buckets: Pool) -> Pool:
        """The whole table, from the sum of all its buckets."""
        return Pool(buckets.cells + len(self.hot_cells), buckets.histogram, buckets.carriers)


def count_bucket(records: Records, router: PairRouter) -> Pool:
    """The table of one bucket's pairs. It leaves the hot cells for `with_hot_cells` to count."""
    pairs = Pairs(*(records[name].copy() for name in Pairs._fields))
    order, cells, sizes, is_varied = _by_cell(pairs.cell, pairs.pair)
    is_hot = is_among(cells, router.hot_cells)
    pooled = order.compress(np.repeat(is_varied | is_hot, sizes))

    order, ordered = in_order(pairs.pair.take(pooled))
    pooled, offsets = pooled.take(order), run_offsets(changes(ordered))
    counts = pairs.carriers.take(pooled).astype(np.int64)
    rows = np.minimum(run_sums(counts, offsets), ROWS - 1)
    slots = np.repeat(rows * router.cohorts, np.diff(offsets)) + pairs.cohort.take(pooled)
    carriers = np.zeros(ROWS * router.cohorts, np.int64)
    np.add.at(carriers, slots, counts)
    return _pool(np.count_nonzero(is_varied & ~is_hot), np.bincount(rows, minlength=ROWS), carriers)


def add_pools(parts: Iterable[Pool]) -> Pool:
    """The sum of some buckets' tables, or an empty table."""
    every = [part for part in parts if any(part.histogram)] or [Pool(0, (0,) * ROWS, ((0,),) * ROWS)]
    return _pool(*(np.sum(each, axis=0) for each in zip(*map(astuple, every), strict=True)))


def _pool(cells: int | np.integer, histogram: Ints, carriers: Ints) -> Pool:
    return Pool(int(cells), tuple(histogram.tolist()), tuple(map(tuple, carriers.reshape(ROWS, -1).tolist())))


def _by_cell(cells: Hashes, pairs: Hashes) -> tuple[Ints, Hashes, Ints, Flags]:
    """An order by cell. Then each cell, its number of rows, and whether it has two or more candidates."""
    order, cells = in_order(cells)
    opens = changes(cells)
    starts = np.flatnonzero(opens)
    others = np.flatnonzero(changes(pairs.take(order)) & ~opens)
    is_varied = np.zeros(len(starts), np.bool_)
    is_varied[np.cumsum(opens, dtype=np.int32)[others] - 1] = True
    return order, cells[starts], np.diff(starts, append=len(cells)), is_varied


def _totalled(pairs: Pairs) -> Pairs:
    """One row for each frequent pair and cohort, so that a pair repeated a million times sends few."""
    busy = frequent_rows(pairs.pair)
    if not len(busy):
        return pairs
    order, keys = in_order(pairs.pair[busy] + pairs.cohort[busy].astype(np.uint64) * _ODD)
    busy, opens = busy[order], changes(keys)
    carriers, stays = pairs.carriers.astype(np.uint32), np.ones(len(pairs.pair), np.bool_)
    carriers[busy[opens]] = np.add.reduceat(carriers[busy], np.flatnonzero(opens))
    stays[busy] = opens
    return pairs._replace(carriers=carriers).take(stays)
