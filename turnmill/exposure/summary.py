"""Exposure at a step, from a plan and its stored measures alone."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from turnmill.core.errors import UsageError
from turnmill.dataset.catalog import Catalog, PlanRecord, Pool
from turnmill.dataset.folder import Store
from turnmill.dataset.plans import load_measures, plan_of_rows
from turnmill.exposure.pool import Cohorts
from turnmill.exposure.view import View
from turnmill.planning import Plan


def summarize(
    store: Store,
    catalog: Catalog,
    record: PlanRecord | None = None,
    step: int | None = None,
    loaded: Plan | None = None,
) -> dict[str, Any]:
    """What `turnmill exposure --json` prints: by default, for the end of the current plan as it was measured.

    Another step, and what is left of the plan's episodes, take the plan as `load_plan` gives it.
    """
    record = record or catalog.plan()
    plan = loaded or plan_of_rows(store, catalog, record.id)
    measures = record.measures or load_measures(store, catalog, record.id)
    if measures is None:
        raise UsageError(
            "The plan's exposure has not been measured. Run `turnmill run`, or apply MeasureExposure."
        )
    step = plan.total_steps if step is None else step
    progress, batch_size = plan.progress(step), plan.segment_at(step).batch_size

    has_lost = loaded and any(each.commit > plan.segments[-1].as_of for each in plan.table.retired)
    by_end = plan.shown(plan.total_steps) if has_lost else measures.shown
    episodes, cohorts = sum(by_end.values()), Cohorts.of(plan)
    retired = View(store, catalog, plan, step).retired_showings() if loaded else measures.retired
    validation_rows = measures.validation_rows if catalog.settings.pack else measures.validation

    def shown(at: int) -> dict[str, int]:
        counts = by_end if at == plan.total_steps else plan.shown(at)
        return {str(times): count for times, count in counts.items()}

    def sightings(at: int) -> list[float]:
        return sightings_of(measures.pool, plan.row_sightings(cohorts.examples, at))

    summary = {
        "plan": record.id,
        "step": step,
        "total_steps": plan.total_steps,
        "batch_size": batch_size,
        "steps_per_pass": progress.steps_per_pass,
        "steps_per_epoch": progress.steps_per_epoch,
        "passes_done": progress.passes_done,
        "epoch": progress.epoch,
        "epoch_fraction": progress.epoch_fraction,
        "conversations": measures.conversations,
        "episodes": episodes,
        "episodes_per_conversation": sum(measures.shown.values()) / measures.conversations,
        "shown": shown(step),
        "shown_by_end": shown(plan.total_steps),
        "pool": pool_table(measures.pool)
        | {"sightings": sightings(step), "sightings_by_epoch_end": sightings(progress.epoch_end)},
        "validation": {
            "episodes": measures.validation,
            "per_evaluation": min(measures.evaluation_batches * batch_size, validation_rows),
        }
        | ({"rows": validation_rows} if catalog.settings.pack else {}),
    }
    if catalog.settings.pack:
        summary["rows"] = plan.segments[-1].episodes
    if retired:
        summary["retired"] = retired
    return summary


def pool_table(pool: Pool) -> dict[str, Any]:
    pairs = sum(pool.histogram)
    return {
        "cells": pool.cells,
        "mean_candidates": pairs / max(pool.cells, 1),
        "histogram": list(pool.histogram),
        "mean_count": sum(map(sum, pool.carriers)) / max(pairs, 1),
        "never_shown_share": pool.histogram[0] / max(pairs, 1),
    }


def sightings_of(pool: Pool, passes: ArrayLike) -> list[float]:
    """The mean sightings of a pair in each row of the table, given how often each cohort is shown."""
    of_cohort = np.asarray(passes, float)[: len(pool.carriers[0])]
    sightings = (np.array(pool.carriers) * of_cohort).sum(axis=1)
    means: list[float] = (sightings / np.maximum(pool.histogram, 1)).tolist()
    return means
