"""Planning batches, and writing their manifests."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import apache_beam as beam

from turnmill.commit.plans import Resume, with_plan
from turnmill.commit.publish import publish
from turnmill.config import BatchSettings
from turnmill.core import tuning
from turnmill.dataset.catalog import StoredFile
from turnmill.dataset.folder import Draft
from turnmill.dataset.parquet import manifest_ranges, write_manifest
from turnmill.dataset.plans import load_plan, load_whole_plan
from turnmill.transforms._common import ForEach, map_each, record_metrics
from turnmill.transforms._inputs import require_dataset
from turnmill.transforms._upstream import Upstream


class PlanBatches(beam.PTransform):
    """Plans the epoch-shuffled batches of a dataset, and writes `manifests/`.

    In and out: the dataset of `WriteEpisodes` or `OpenDataset`. The keywords are the `batches` settings.
    `from_step` keeps the steps before it of the current plan, or of the one with the id `from_plan`. With
    `commit=False`, a later transform commits.

    Metrics: steps.
    """

    def __init__(
        self,
        *,
        from_step: int | None = None,
        from_plan: str | None = None,
        commit: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__()
        self._settings = BatchSettings.parse(settings, "PlanBatches")
        self._resume, self._commit = Resume(from_step, from_plan), commit

    def expand(self, dataset: beam.PCollection) -> beam.PCollection:
        require_dataset(dataset, self)
        planned = (
            dataset
            | "Plan" >> map_each(_planned, self._settings, self._resume)
            | ForEach("Writing manifests", _plan_writes, _with_manifests)
        )
        planned = planned | "Commit" >> map_each(publish) if self._commit else planned
        return Upstream.of(dataset).mark(planned, Draft)


def _planned(draft: Draft, settings: BatchSettings, resume: Resume) -> Draft:
    catalog = with_plan(draft.catalog, settings, resume, is_automatic=draft.is_automatic_replan)
    return draft._replace(catalog=catalog).having(
        config=catalog.config | {"batches": settings.model_dump(mode="json")}
    )


def _plan_writes(draft: Draft) -> Iterator[Callable[[], list[StoredFile]]]:
    if not draft.catalog.manifests:
        ranges, tasks = [*manifest_ranges(load_plan(draft.store, draft.catalog))], tuning.MANIFEST_TASKS
        yield from (partial(_write, draft, ranges[first::tasks]) for first in range(min(tasks, len(ranges))))


def _write(draft: Draft, ranges: list[tuple[int, int]]) -> list[StoredFile]:
    """A file for each range of steps."""
    plan = load_whole_plan(draft.store, draft.catalog)
    record_metrics({"steps": sum(stop - start for start, stop in ranges)})
    return [write_manifest(draft.store, plan, start, stop) for start, stop in ranges]


def _with_manifests(draft: Draft, written: list[list[StoredFile]]) -> Draft:
    files = tuple(sorted(chain.from_iterable(written), key=attrgetter("path")))
    return draft.having(manifests=draft.catalog.manifests or files)
