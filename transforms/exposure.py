"""Measuring what a plan shows."""

from collections import Counter
from typing import Any

import apache_beam as beam

from turnmill.config import ExposureSettings
from turnmill.exposure.measure import block_showings, block_sightings, is_measured, subjects, with_measures
from turnmill.store.catalog import Pool
from turnmill.store.folder import Draft
from turnmill.store.publish import publish
from turnmill.transforms._scratch import spill_folder
from turnmill.transforms._steps import Collect, FanOut, step
from turnmill.transforms.pool import CountSightings


class MeasureExposure(beam.PTransform):
    """Counts the plan's showings and the pool table, and commits them with `exposure/summary.json`.

    In and out: the dataset that `PlanBatches` gives. The keywords are the config's `exposure` settings.

    Metrics: pool_cells, pool_pairs, never_shown_pairs.
    """

    def __init__(self, *, spill: str | None = None, **settings: Any) -> None:
        super().__init__()
        self._settings = ExposureSettings.parse(settings, "MeasureExposure")
        self._spill = spill

    def expand(self, dataset: beam.PCollection) -> beam.PCollection:
        blocks = dataset | FanOut("Measuring exposure", subjects, self._settings)
        pool = blocks | CountSightings(block_sightings, self._spill or spill_folder(dataset.pipeline))
        showings = blocks | "Count showings" >> step(block_showings)
        return (
            (dataset, pool, showings)
            | "Record" >> Collect(_measured, self._settings)
            | "Commit" >> step(publish)
        )


def _measured(
    draft: Draft, pools: list[Pool], showings: list[Counter[int]], settings: ExposureSettings
) -> Draft:
    return draft if is_measured(draft, settings) else with_measures(draft, settings, pools[0], showings)
