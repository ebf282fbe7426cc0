"""Counting how many episodes carry each (cell, candidate) pair."""

from typing import Any

import apache_beam as beam

from turnmill.core.errors import UsageError
from turnmill.core.partitions import Parcel
from turnmill.dataset.catalog import Pool
from turnmill.exposure.pool import PAIR, PairRouter, Pairs, add_pools, count_partition, plain_pairs
from turnmill.exposure.summary import pool_table, sightings_of
from turnmill.transforms._common import map_each, record_metrics
from turnmill.transforms._exchange import Exchange, Group

_BATCH = 1 << 16


class CountPool(beam.PTransform):
    """The pool table of any (cell, candidate) pairs, whose values are text, numbers or tuples of those.

    In: a PCollection with a pair for each training example that carries it; or `{"pairs": that, "possible":
    more}`, where a pair that is only possible counts as never shown. Out: one dict, like the `pool` of
    `turnmill exposure --json`, with the `sightings` after `passes` passes.

    Neither a cell with many candidates nor a pair with many examples makes a hot key.

    Metrics: pool_cells, pool_pairs, never_shown_pairs.
    """

    def __init__(self, *, passes: float = 1) -> None:
        super().__init__()
        if not passes >= 0:
            raise UsageError(f"CountPool: passes is {passes}. It must be 0 or more.")
        self._passes = passes

    def expand(self, inputs: Any) -> beam.PCollection:
        named = inputs if isinstance(inputs, dict) else {"pairs": inputs}
        if set(named) - {"possible"} != {"pairs"}:
            raise UsageError(f"CountPool takes 'pairs' and perhaps 'possible', but got {list(named)}.")
        batches = [
            each
            | f"Batch {name}" >> beam.BatchElements(_BATCH, _BATCH, record_metrics=False)
            | f"Hash {name}" >> map_each(plain_pairs, name == "pairs")
            for name, each in named.items()
        ] | beam.Flatten()
        router = beam.pvalue.AsSingleton(
            batches
            | "Find hot cells" >> map_each(PairRouter.of)
            | "Merge hot cells" >> beam.CombineGlobally(PairRouter.merged)
        )
        return (
            {"pairs": batches | "Route" >> map_each(_route, router)}
            | "By partition" >> Exchange(store=None)
            | "Count" >> map_each(_count, router)
            | "Add up" >> beam.CombineGlobally(add_pools)
            | "Table" >> map_each(_table, router, self._passes)
        )


def record_pool(pool: Pool) -> None:
    record_metrics(
        {"pool_cells": pool.cells, "pool_pairs": sum(pool.histogram), "never_shown_pairs": pool.histogram[0]}
    )


def _route(pairs: Pairs, router: PairRouter) -> Parcel:
    # Batches have no order, so their content spreads them over as many numbers as there are batches.
    return router.to_partitions(pairs, int(pairs.pair.sum()) % (router.pairs // _BATCH + 1))


def _count(partition: Group, router: PairRouter) -> Pool:
    return count_partition(partition.records(PAIR, "pairs"), router)


def _table(partitions: Pool, router: PairRouter, passes: float) -> dict[str, Any]:
    pool = router.with_hot_cells(partitions)
    record_pool(pool)
    return pool_table(pool) | {"sightings": sightings_of(pool, [passes])}
