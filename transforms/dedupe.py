"""Keeping one of each episode."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import apache_beam as beam

from turnmill.blocks import Place
from turnmill.commit.compaction import compact, plan_compactions, with_compacted
from turnmill.commit.decontamination import under_rules
from turnmill.commit.draft import with_receipts
from turnmill.commit.staging import stage_episodes
from turnmill.config.overlap import OverlapSettings
from turnmill.episodes.block import Episodes
from turnmill.errors import UsageError
from turnmill.intake.job import Job, draft_commit, stage_for_job
from turnmill.store.blocks import load_block
from turnmill.store.catalog import FORMAT_VERSION, Catalog
from turnmill.store.folder import Draft, Store
from turnmill.transforms._common import Collect, FanOut, ForEach, in_one_window, map_each
from turnmill.transforms._dedupe_stream import DedupeStream
from turnmill.transforms._dropping import DropAcrossBlocks
from turnmill.transforms._files import BeamFiles
from turnmill.transforms._inputs import episode_blocks
from turnmill.transforms._retiring import Supersede
from turnmill.transforms._scratch import spill_folder, staging_folder
from turnmill.transforms._upstream import Upstream


class DedupeEpisodes(beam.PTransform):
    """Keeps the first of equal episodes, preferring training, and drops what would leak from validation.

    It also applies `max_conversations`, `max_per_continuation`, `near_duplicates` and `protect`.
    In: `Episodes` blocks, which wait as files while they are compared. Given a dataset from `append_to`,
    those are its own files, its config has the settings, committed episodes are compared too, and the output
    is for `WriteEpisodes` alone. Otherwise they lie under `staging` (by default the pipeline's
    temp_location), and the output is `Episodes` blocks again.
    In a stream it keeps the first to arrive, across all windows and for the job's life. There it refuses
    a validation split and those four settings.
    Metrics: duplicate, leak, capped, over_budget, near_duplicate, protected.
    """

    def __init__(
        self, staging: Job | str | None = None, *, near_duplicates: float | None = None, protect: Any = ()
    ) -> None:
        super().__init__()
        given = {"near_duplicates": near_duplicates, "protect": protect}
        self._staging, self._overlap = staging, OverlapSettings.parse(given, "DedupeEpisodes").anchored("")
        if isinstance(staging, Job) and self._overlap != OverlapSettings():
            raise UsageError(
                "With a dataset, give near_duplicates and protect to append_to, and not to DedupeEpisodes."
            )

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        blocks, pipeline = episode_blocks(blocks, self), blocks.pipeline
        upstream = Upstream.of(blocks)
        if isinstance(job := self._staging, Job):
            draft = blocks | StageEpisodes(job) | drops_of_job(blocks, job)
            return upstream._replace(store=job.store).mark(draft, Draft)
        if upstream.store:
            raise UsageError("Give DedupeEpisodes the dataset that ReadConversations was given.")
        if not blocks.is_bounded:
            if self._overlap != OverlapSettings():
                raise UsageError(
                    "near_duplicates and protect are not applied inside a stream. Land it with "
                    "LandMessages, and set them in the config of `turnmill watch`."
                )
            return upstream.mark(blocks | DedupeStream(), Episodes)
        blocks, store = in_one_window(blocks), Store(staging_folder(pipeline, job), BeamFiles())
        receipts = blocks | "Stage" >> map_each(stage_episodes, store, 1)
        empty = pipeline | beam.Create([Draft(store, Catalog(FORMAT_VERSION))])
        deduped = (
            (empty, receipts)
            | "List blocks" >> Collect(with_receipts)
            | DropAcrossBlocks(upstream, self._overlap, spill_folder(pipeline))
            | FanOut("Loading", _each_block)
            | "Load" >> map_each(_load).with_output_types(Episodes)
        )
        accounts = blocks | "Keep accounts" >> map_each(_account_only).with_output_types(Episodes)
        return upstream.mark((deduped, accounts) | beam.Flatten(), Episodes)


class StageEpisodes(beam.PTransform):
    """In: the `Episodes` blocks of a job. Out: its `Draft`, with the blocks in the dataset's store."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        staged = in_one_window(blocks) | "Stage" >> map_each(stage_for_job, self._job)
        draft = (
            (blocks.pipeline | beam.Create([self._job]), staged)
            | "Draft commit" >> Collect(draft_commit)
            | "Check rules" >> map_each(under_rules, self._job.config.overlap)
            | ForEach("Joining small files", plan_compactions, compact, with_compacted)
        )
        return draft | Supersede() if self._job.commit > 1 else draft


def drops_of_job(blocks: beam.PCollection, job: Job, dedupes: bool = True) -> DropAcrossBlocks:
    return DropAcrossBlocks(
        Upstream.of(blocks),
        job.config.overlap,
        spill_folder(blocks.pipeline, job.store),
        appends=job.commit > 1,
        dedupes=dedupes,
        has_validation=job.has_validation,
    )


def _each_block(draft: Draft) -> Iterator[tuple[int, Draft]]:
    for number, record in enumerate(draft.catalog.blocks):
        yield number, draft.having(blocks=(record,), rejects=())


def _load(task: tuple[int, Draft]) -> Episodes:
    number, (store, catalog, *_) = task
    (record,) = catalog.blocks
    source = catalog.sources[name := record.tallies[0].source]
    return replace(
        load_block(store, record, settings=catalog.settings),
        source=name,
        place=Place(number),
        origin=source.source,
        steps=source.steps,
        split=catalog.split,
        is_deduped=True,
        screening=catalog.screening,
    )


def _account_only(block: Episodes) -> Episodes:
    return Episodes.empty(settings=block.settings, split=block.split, is_deduped=True, **block.about())
