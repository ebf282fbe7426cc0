"""Measuring what a plan shows, and how many episodes carry each (cell, candidate) pair."""

from collections.abc import Iterator
from typing import Any

import apache_beam as beam

from turnmill.commit.publish import publish
from turnmill.config import ExposureSettings
from turnmill.core.errors import UsageError
from turnmill.core.partitions import Parcel
from turnmill.dataset.catalog import Pool
from turnmill.dataset.folder import Draft
from turnmill.exposure.measure import (
    PAIRS,
    PARTIALS,
    STATISTICS,
    TEXTS,
    MeasureTask,
    Routing,
    Sketch,
    is_measured,
    measure_tasks,
    measures_of,
    partition_statistics,
    pool_table,
    sightings_of,
    with_measures,
)
from turnmill.exposure.pool import PAIR, PairRouter, Pairs, add_pools, count_partition, plain_pairs
from turnmill.exposure.report.page import write_report
from turnmill.exposure.sample import BlockSample, SampleTask, sample_tasks, text_sample
from turnmill.exposure.statistics import TEXT, Statistics
from turnmill.transforms._common import FanOut, flat_map, map_each, record_metrics
from turnmill.transforms._exchange import Exchange, Group
from turnmill.transforms._upstream import Upstream, require_dataset

# Combining under one key is what CombineGlobally does, in four steps fewer.
_ALL = 0


class MeasureExposure(beam.PTransform):
    """Counts what the plan shows, and commits that with `exposure/summary.json` and `report.html`.

    In and out: the dataset that `PlanBatches` gives. The keywords are the config's `exposure` settings.
    It loads each block twice, first to find hot cells and frequent texts, which then make no hot key.

    Metrics: pool_cells, pool_pairs, never_shown_pairs.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._settings = ExposureSettings.parse(settings, "MeasureExposure")

    def expand(self, dataset: beam.PCollection) -> beam.PCollection:
        require_dataset(dataset, self)
        tasks = dataset | FanOut("Measuring exposure", measure_tasks, self._settings)
        routing = beam.pvalue.AsList(
            tasks
            | "Sketch" >> map_each(_sketch).with_output_types(tuple[int, Any])
            | "Merge sketches" >> beam.CombinePerKey(Sketch.merged)
            | "Route" >> map_each(_routing)
        )
        partials = tasks | "Count blocks" >> flat_map(_partials, routing).with_outputs(*PARTIALS)
        statistics = (
            {name: partials[name] for name in PARTIALS}
            | "By partition" >> Upstream.of(dataset).exchange()
            | "Count partitions" >> map_each(_count, routing).with_output_types(tuple[int, Any])
            | "Add up" >> beam.CombinePerKey(Statistics.merged)
        )
        samples = (
            dataset
            | FanOut("Sampling texts", _sample_tasks, self._settings)
            | "Sample" >> map_each(SampleTask.sample)
        )
        found = beam.pvalue.AsList(statistics), routing, beam.pvalue.AsList(samples)
        return (
            dataset | "Report" >> map_each(_reported, self._settings, *found) | "Commit" >> map_each(publish)
        )


def _sketch(task: MeasureTask) -> tuple[int, Sketch]:
    return _ALL, task.sketch()


def _routing(keyed: tuple[int, Sketch]) -> Routing:
    return keyed[1].routing()


def _partials(task: MeasureTask, routings: list[Routing]) -> Iterator[Any]:
    return (beam.pvalue.TaggedOutput(*each) for each in task.partials(routings[0]))


def _count(partition: Group, routings: list[Routing]) -> tuple[int, Statistics]:
    pairs, texts = partition.records(PAIR, PAIRS), partition.records(TEXT, TEXTS)
    return _ALL, partition_statistics(pairs, texts, partition.values[STATISTICS], routings[0])


def _sample_tasks(draft: Draft, settings: ExposureSettings) -> Iterator[SampleTask]:
    if not is_measured(draft, settings):
        yield from sample_tasks(draft.store, draft.catalog)


def _reported(
    draft: Draft,
    settings: ExposureSettings,
    keyed: list[tuple[int, Statistics]],
    routings: list[Routing],
    samples: list[BlockSample],
) -> Draft:
    """`keyed` and `routings` have one element, or none where the measures were up to date."""
    draft = draft.having(config=draft.catalog.config | {"exposure": settings.model_dump(mode="json")})
    if not keyed:
        return draft
    [(_, statistics)], [routing] = keyed, routings
    sample = text_sample(draft.catalog, samples)
    measures = measures_of(draft, settings, statistics, routing, sample)
    record_pool(measures.pool)
    report = write_report(draft, settings, measures, statistics, routing.heavy, sample)
    return with_measures(draft, settings, measures, report)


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
            | "Count" >> map_each(_count_pairs, router)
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


def _count_pairs(partition: Group, router: PairRouter) -> Pool:
    return count_partition(partition.records(PAIR, "pairs"), router)


def _table(partitions: Pool, router: PairRouter, passes: float) -> dict[str, Any]:
    pool = router.with_hot_cells(partitions)
    record_pool(pool)
    return pool_table(pool) | {"sightings": sightings_of(pool, [passes])}
