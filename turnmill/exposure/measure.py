"""Measuring a planned dataset in two scans of its blocks, and summarizing the measures at any step.

The first scan makes a sketch of the whole, which finds its hot cells and frequent texts. The second sends
partial counts to partitions, of which none then grows too large.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from turnmill.config import EpisodeSettings, ExposureSettings
from turnmill.core.arrays import SLOTS, Hashes, Ints, Records
from turnmill.core.blocks import with_columns
from turnmill.core.errors import UsageError
from turnmill.core.fingerprints import text_digests
from turnmill.core.marks import in_place
from turnmill.core.partitions import Parcel
from turnmill.dataset.catalog import BlockRecord, Catalog, Measures, PlanRecord, Pool, StoredFile
from turnmill.dataset.folder import Draft, Store, signature
from turnmill.dataset.plans import load_measures, plan_of_rows
from turnmill.dataset.scan import ScannedBlock, scan
from turnmill.episodes.outcomes import Outcome
from turnmill.exposure.pool import (
    Cohorts,
    PairRouter,
    count_partition,
    episode_pairs,
    pair_columns,
    possible_pairs,
)
from turnmill.exposure.sample import TextSample
from turnmill.exposure.statistics import (
    USES,
    HeavyHitters,
    Statistics,
    frequent_texts,
    showings_by_slot,
    top_of_partition,
    total_columns,
)
from turnmill.exposure.view import BlockExposure, View
from turnmill.planning import Plan
from turnmill.storage.files import Files

PARTIALS = PAIRS, TEXTS, STATISTICS = "pairs", "texts", "statistics"
# One of those names, and a parcel or a partition with its value.
Partial = tuple[str, Parcel | tuple[int, Statistics]]


class Sketch(NamedTuple):
    """What the first scan finds. Its size is bounded, and the sketches of blocks merge into one."""

    router: PairRouter
    showings: Ints | int = 0  # as `showings_by_slot` gives them

    @classmethod
    def merged(cls, parts: Iterable["Sketch"]) -> "Sketch":
        routers, showings = [], np.zeros((len(USES), SLOTS), np.int64)
        for part in parts:
            routers.append(part.router)
            showings += part.showings
        return cls(PairRouter.merged(routers), showings)

    def routing(self) -> "Routing":
        return Routing(self.router, HeavyHitters.of(np.broadcast_to(self.showings, (len(USES), SLOTS))))


class Routing(NamedTuple):
    """What the second scan needs of the whole sketch."""

    router: PairRouter
    heavy: HeavyHitters


class BlockTask(NamedTuple):
    store: Store
    number: int
    record: BlockRecord
    plan: Plan
    cohorts: Cohorts
    settings: ExposureSettings
    kept: tuple[str, ...]
    episodes: EpisodeSettings

    def sketch(self) -> Sketch:
        shown = self._load()
        pairs = episode_pairs(shown, self.settings, self.cohorts)
        return Sketch(PairRouter.of(pairs), showings_by_slot(shown))

    def partials(self, routing: Routing) -> Iterator[Partial]:
        shown = self._load("duplicate_of", "earlier", *total_columns(self.kept, self.episodes))
        pairs = episode_pairs(shown, self.settings, self.cohorts)
        yield PAIRS, routing.router.to_partitions(pairs, self.number)
        yield TEXTS, frequent_texts(shown, routing.heavy)
        statistics = Statistics.of_block(shown, self.kept, self.episodes)
        yield STATISTICS, (self.number % routing.router.partitions, statistics)

    def _load(self, *more: str) -> BlockExposure:
        columns = (*pair_columns(self.settings), *more)
        return BlockExposure.load(self.store, self.number, self.record, self.plan, *columns)


class PossibleTask(NamedTuple):
    """The table of `exposure.possible`."""

    settings: ExposureSettings
    files: Files

    def sketch(self) -> Sketch:
        return Sketch(PairRouter.merged(map(PairRouter.of, possible_pairs(self.settings, self.files))))

    def partials(self, routing: Routing) -> Iterator[Partial]:
        for number, pairs in enumerate(possible_pairs(self.settings, self.files)):
            yield PAIRS, routing.router.to_partitions(pairs, number)


MeasureTask = BlockTask | PossibleTask


def is_measured(draft: Draft, settings: ExposureSettings) -> bool:
    measures = draft.catalog.plan().measures
    return measures is not None and measures.signature == _signature(draft, settings)


def measure_tasks(draft: Draft, settings: ExposureSettings) -> Iterator[MeasureTask]:
    """All that there is to measure, unless the measures are up to date."""
    if is_measured(draft, settings):
        return
    store, catalog, plan = draft.store, draft.catalog, plan_of_rows(draft.store, draft.catalog)
    for name in (*settings.cell, *settings.candidate):
        if not any(name in source.fields for source in catalog.sources.values()):
            raise UsageError(
                f"The pool needs the field {name!r}, which was not read. Add it to the source's keep."
            )
    if settings.possible:
        yield PossibleTask(settings, store.files)
    cohorts = Cohorts.of(plan)
    for number, record in enumerate(catalog.blocks):
        yield BlockTask(store, number, record, plan, cohorts, settings, catalog.kept, catalog.settings)


def partition_statistics(
    pairs: Records, texts: Records, counted: list[Statistics], routing: Routing
) -> Statistics:
    own = Statistics(pool=count_partition(pairs, routing.router), texts=top_of_partition(texts))
    return Statistics.merged([own, *counted])


def measures_of(
    draft: Draft, settings: ExposureSettings, statistics: Statistics, routing: Routing, sample: TextSample
) -> Measures:
    catalog, plan = draft.catalog, plan_of_rows(draft.store, draft.catalog)
    return Measures(
        signature="",
        conversations=_trained_conversations(draft.store, catalog),
        validation=catalog.episodes("validation"),
        validation_rows=_validation_rows(draft.store, catalog),
        evaluation_batches=settings.evaluation_batches,
        shown=dict(sorted(statistics.shown.items())),
        pool=routing.router.with_hot_cells(statistics.pool),
        tokens=statistics.totals.tokens() if statistics.totals.use else None,
        private=sample.private,
        private_is_estimate=sample.is_estimate,
        placeholders=sample.placeholders,
        retired=View(draft.store, catalog, plan, plan.total_steps).retired_showings(),
    )


def _validation_rows(store: Store, catalog: Catalog) -> int:
    """How many hold an episode. The catalog also counts the packed rows that were left empty."""
    if not catalog.settings.pack:
        return catalog.episodes("validation")
    held = scan(store, catalog, lambda each: each.rows, ["row"], only=lambda each: each.split == "validation")
    return sum(len(np.unique(rows)) for rows in held)


def _trained_conversations(store: Store, catalog: Catalog) -> int:
    """How many own a training episode.

    A conversation may be stored several times, and the first to have an episode counts it. Feedback can take
    that one's episodes and leave those of the others, so with feedback they are told apart anew.
    """
    if not catalog.feedback_keys:
        return sum(each.conversations for block in catalog.blocks_of("train") for each in block.tallies)

    def owners(each: ScannedBlock) -> tuple[Hashes, Hashes]:
        block, heads = each.block, each.block.conversations
        places = in_place(
            text_digests(heads["source"]), with_columns(heads, record=block.per_conversation("record"))
        )
        names = np.where(block.is_set("identity"), block.per_conversation("identity"), places)
        is_kept, is_repeat = block.owns(Outcome.KEPT), block.is_set("identity", "is_copy")
        return names[is_kept & ~is_repeat], names[is_kept & is_repeat]

    columns = ("source", "shard", "record", "identity", "is_copy")
    found = scan(store, catalog, owners, columns, only=lambda record: record.split == "train")
    originals, repeats = map(np.concatenate, zip(*found, strict=True))
    return len(originals) + len(np.setdiff1d(repeats, originals))


def with_measures(draft: Draft, settings: ExposureSettings, measures: Measures, report: StoredFile) -> Draft:
    draft = draft.having(report=report)
    *earlier, current = draft.catalog.plans
    measures = replace(measures, signature=_signature(draft, settings))
    return draft.having(plans=(*earlier, replace(current, measures=measures, measures_file=None)))


def _signature(draft: Draft, settings: ExposureSettings) -> str:
    """A hash of what the measures depend on. A plan that is current again needs its own report back."""
    catalog = draft.catalog
    possible = settings.possible and draft.store.files.stat(settings.possible)
    return signature(catalog.commit, catalog.plan().id, settings.model_dump(), possible, catalog.report)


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
