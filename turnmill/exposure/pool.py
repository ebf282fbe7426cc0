"""The pool table: how many training episodes carry each (cell, candidate) pair."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from turnmill.arrays import (
    Flags,
    Hashes,
    Ints,
    Records,
    bucket_count,
    buckets_of,
    changes,
    grouped,
    has_twin,
    owners,
    records,
    split_by,
)
from turnmill.episodes.fingerprints import combine, scramble
from turnmill.store.catalog import Pool

ROWS = 8  # c = 0 to 6, and 7 or more

# `count` training episodes of one cohort carry the pair. A pair that is only possible has a count of 0.
SIGHTING = np.dtype([("cell", "<u8"), ("pair", "<u8"), ("count", "<u4"), ("cohort", "<u4")])

_CROWDED = 32
_CROWDED_CELLS = 4096


class Routes(NamedTuple):
    """Sightings meet by cell. Those of a crowded cell meet by pair, so that no bucket gets all of them."""

    sightings: int
    cohorts: int
    crowded: Hashes  # sorted; each is known to have two or more candidates
    weights: Ints

    @classmethod
    def of(cls, sightings: Records) -> "Routes":
        cells = np.sort(sightings["cell"])
        frequent = np.unique(cells[_CROWDED:][cells[_CROWDED:] == cells[:-_CROWDED]])
        busy = sightings[_is_in(sightings["cell"], frequent)]
        crowded, weights = np.unique(
            busy["cell"][np.unique(busy["pair"], return_index=True)[1]], return_counts=True
        )
        cohorts = int(sightings["cohort"].max(initial=0)) + 1
        return cls(len(sightings), cohorts, crowded[weights > 1], weights[weights > 1])

    @classmethod
    def merged(cls, routes: Iterable["Routes"]) -> "Routes":
        every = [cls(0, 1, np.zeros(0, np.uint64), np.zeros(0, np.int64)), *routes]
        cells, inverse = np.unique(np.concatenate([each.crowded for each in every]), return_inverse=True)
        weights = np.bincount(inverse, np.concatenate([each.weights for each in every])).astype(np.int64)
        heaviest = np.sort(np.argsort(-weights, kind="stable")[:_CROWDED_CELLS])
        sightings, cohorts = sum(each.sightings for each in every), max(each.cohorts for each in every)
        return cls(sightings, cohorts, cells[heaviest], weights[heaviest])

    def by_bucket(self, sightings: Records) -> Iterator[tuple[int, Records]]:
        sightings = _totalled(sightings)
        keys = np.where(_is_in(sightings["cell"], self.crowded), sightings["pair"], sightings["cell"])
        return split_by(sightings, buckets_of(keys, bucket_count(self.sightings)))


def sightings_of(cells: Hashes, candidates: Hashes, counts: Flags | int, cohorts: Ints | int = 0) -> Records:
    return records(
        SIGHTING, cell=cells, pair=scramble(combine(cells, candidates)), count=counts, cohort=cohorts
    )


def count_bucket(sightings: Records, routes: Routes) -> Pool:
    """The table of one bucket's pairs. It leaves the crowded cells for `total_pool` to count."""
    order, offsets = grouped(sightings["pair"])
    counts = sightings["count"][order].astype(np.int64)
    rows = np.minimum(np.add.reduceat(counts, offsets[:-1]), ROWS - 1)
    cells = sightings["cell"][order[offsets[:-1]]]

    by_cell = np.argsort(cells)
    opens, crowded = changes(cells[by_cell]), _is_in(cells[by_cell], routes.crowded)
    shared = has_twin(opens)
    in_pool = np.empty(len(cells), np.bool_)
    in_pool[by_cell] = shared | crowded

    pair = owners(offsets)
    slots = rows[pair] * routes.cohorts + sightings["cohort"][order]
    carriers = np.bincount(slots, counts * in_pool[pair], ROWS * routes.cohorts).astype(np.int64)
    return _pool(
        np.count_nonzero(opens & shared & ~crowded), np.bincount(rows[in_pool], minlength=ROWS), carriers
    )


def total_pool(parts: Iterable[Pool], routes: Routes) -> Pool:
    cells, histogram, carriers = (
        len(routes.crowded),
        np.zeros(ROWS, np.int64),
        np.zeros((ROWS, routes.cohorts), np.int64),
    )
    for part in parts:
        cells += part.cells
        histogram += part.histogram
        carriers += part.carriers
    return _pool(cells, histogram, carriers)


def _pool(cells: int | np.integer, histogram: Ints, carriers: Ints) -> Pool:
    return Pool(int(cells), tuple(histogram.tolist()), tuple(map(tuple, carriers.reshape(ROWS, -1).tolist())))


def _totalled(sightings: Records) -> Records:
    """One row for each pair and cohort, so that a pair repeated a million times sends few."""
    order, offsets = grouped(sightings["pair"] + sightings["cohort"])
    totals = sightings.take(order[offsets[:-1]])
    if len(totals):
        totals["count"] = np.add.reduceat(sightings["count"][order], offsets[:-1])
    return totals


def _is_in(hashes: Hashes, ordered: Hashes) -> Flags:
    """`np.isin` for a short sorted list. A table of low bits rules out most hashes without a search."""
    table = np.zeros(1 << 16, np.bool_)
    table[ordered.astype(np.uint16)] = True
    found = table.take(hashes.astype(np.uint16))
    maybe = np.flatnonzero(found)
    found[maybe] = ordered.take(np.searchsorted(ordered, hashes[maybe]), mode="clip") == hashes[maybe]
    return found
