"""Measuring what a plan shows."""

from collections.abc import Iterator
from typing import Any

import apache_beam as beam

from turnmill.config import ExposureSettings
from turnmill.exposure.census import Census
from turnmill.exposure.measure import (
    CENSUSES,
    PARCELS,
    SIGHTINGS,
    TEXTS,
    Guide,
    Subject,
    Survey,
    bucket_census,
    measures_of,
    subjects,
    with_measures,
)
from turnmill.exposure.pool import SIGHTING
from turnmill.exposure.texts import TEXT
from turnmill.report import write_report
from turnmill.store.folder import Draft
from turnmill.store.publish import publish
from turnmill.transforms._exchange import Delivery, Exchange
from turnmill.transforms._scratch import spill_folder
from turnmill.transforms._steps import FanOut, flat_step, step
from turnmill.transforms.pool import record_pool

# Combining under one key is what CombineGlobally does, in four steps fewer.
_ALL = 0


class MeasureExposure(beam.PTransform):
    """Counts what the plan shows, and commits that with `exposure/summary.json` and `report.html`.

    In and out: the dataset that `PlanBatches` gives. The keywords are the config's `exposure` settings.
    It loads each block twice, first to find crowded cells and frequent texts, which then make no hot key.

    Metrics: pool_cells, pool_pairs, never_shown_pairs.
    """

    def __init__(self, *, spill: str | None = None, **settings: Any) -> None:
        super().__init__()
        self._settings = ExposureSettings.parse(settings, "MeasureExposure")
        self._spill = spill

    def expand(self, dataset: beam.PCollection) -> beam.PCollection:
        tasks = dataset | FanOut("Measuring exposure", subjects, self._settings)
        guide = beam.pvalue.AsList(
            tasks
            | "Survey" >> step(_survey).with_output_types(tuple[int, Any])
            | "Merge surveys" >> beam.CombinePerKey(Survey.merged)
            | "Guide" >> step(_guide)
        )
        parcels = tasks | "Count blocks" >> flat_step(_parcels, guide).with_outputs(*PARCELS)
        census = (
            {name: parcels[name] for name in PARCELS}
            | "By bucket" >> Exchange(self._spill or spill_folder(dataset.pipeline))
            | "Count buckets" >> step(_count, guide).with_output_types(tuple[int, Any])
            | "Add up" >> beam.CombinePerKey(Census.merged)
        )
        return (
            dataset
            | "Report" >> step(_reported, self._settings, beam.pvalue.AsList(census), guide)
            | "Commit" >> step(publish)
        )


def _survey(subject: Subject) -> tuple[int, Survey]:
    return _ALL, subject.survey()


def _guide(keyed: tuple[int, Survey]) -> Guide:
    return keyed[1].guide()


def _parcels(subject: Subject, guides: list[Guide]) -> Iterator[Any]:
    return (beam.pvalue.TaggedOutput(*each) for each in subject.parcels(guides[0]))


def _count(bucket: Delivery, guides: list[Guide]) -> tuple[int, Census]:
    sightings, texts = bucket.records(SIGHTINGS, SIGHTING), bucket.records(TEXTS, TEXT)
    return _ALL, bucket_census(sightings, texts, bucket.values[CENSUSES], guides[0])


def _reported(
    draft: Draft, settings: ExposureSettings, keyed: list[tuple[int, Census]], guides: list[Guide]
) -> Draft:
    """Both lists have one element, or none where the measures were up to date."""
    if not keyed:
        return draft
    [(_, census)], [guide] = keyed, guides
    measures = measures_of(draft.catalog, settings, census, guide)
    record_pool(measures.pool)
    report = write_report(draft, settings, measures, census, guide.sieve)
    return with_measures(draft, settings, measures, report)
