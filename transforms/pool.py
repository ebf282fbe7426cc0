"""Counting how many episodes carry each (cell, candidate) pair."""

from collections.abc import Callable, Iterator
from typing import Any

import apache_beam as beam

from turnmill.arrays import Records
from turnmill.exposure.pool import SIGHTING, Routes, count_bucket, total_pool
from turnmill.store.catalog import Pool
from turnmill.transforms._exchange import Delivery, Exchange
from turnmill.transforms._steps import Collect, flat_step, record_metrics, step


class CountSightings(beam.PTransform):
    """In: tasks, from each of which `load` gives SIGHTING rows. Out: one `Pool`.

    It loads each task twice, first to find the crowded cells. That costs less than keeping the rows.
    """

    def __init__(self, load: Callable[[Any], Records], spill: str | None) -> None:
        super().__init__()
        self._load, self._spill = load, spill

    def expand(self, tasks: beam.PCollection) -> beam.PCollection:
        routes = (
            tasks
            | "Find crowds" >> step(_routes, self._load)
            | "Merge crowds" >> beam.CombineGlobally(Routes.merged)
        )
        known = beam.pvalue.AsSingleton(routes)
        parcels = tasks | "Route" >> flat_step(_route, self._load, known)
        parts = {"sightings": parcels} | "By cell" >> Exchange(self._spill) | "Count" >> step(_count, known)
        return (routes, parts) | "Total" >> Collect(_total)


def _routes(task: Any, load: Callable[[Any], Records]) -> Routes:
    return Routes.of(load(task))


def _route(task: Any, load: Callable[[Any], Records], routes: Routes) -> Iterator[tuple[int, Records]]:
    return routes.by_bucket(load(task))


def _count(bucket: Delivery, routes: Routes) -> Pool:
    return count_bucket(bucket.records("sightings", SIGHTING), routes)


def _total(routes: Routes, parts: list[Pool]) -> Pool:
    pool = total_pool(parts, routes)
    record_metrics(
        {"pool_cells": pool.cells, "pool_pairs": sum(pool.histogram), "never_shown_pairs": pool.histogram[0]}
    )
    return pool
