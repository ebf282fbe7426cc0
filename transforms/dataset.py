"""The dataset that a pipeline adds to or starts from: opening it, and writing its episodes and its plan."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsList, AsSingleton

from turnmill.commit.draft import as_first_commit, require_episodes
from turnmill.commit.plans import Resume, with_plan
from turnmill.commit.publish import publish
from turnmill.commit.staging import Receipt, stage_episodes
from turnmill.commit.transaction import Transaction, draft_of_existing, draft_of_new, list_input, locked
from turnmill.config import BatchSettings, Config, load_config
from turnmill.config.loading import anchored
from turnmill.config.overlap import OverlapSettings, Screening
from turnmill.core import tuning
from turnmill.core.errors import UsageError
from turnmill.dataset.catalog import BlockRecord, StoredFile
from turnmill.dataset.folder import STAGING, Draft, Store
from turnmill.dataset.parquet import (
    file_count,
    manifest_ranges,
    numbered_blocks,
    write_episodes,
    write_manifest,
)
from turnmill.dataset.plans import load_plan, load_whole_plan
from turnmill.episodes.block import Episodes
from turnmill.sources.shard_records import with_recorded_names
from turnmill.storage.files import Files, absolute
from turnmill.training.cache import clear_if_erased
from turnmill.transforms._beam_internals import RootTransform
from turnmill.transforms._common import ForEach, flat_map, in_one_window, map_each, record_metrics
from turnmill.transforms._dropping import DropAcrossBlocks
from turnmill.transforms._upstream import Upstream, episode_blocks, is_dataset, require_dataset
from turnmill.transforms.dedupe import DraftCommit, JoinFeedback


@contextmanager
def append_to(
    output: str | os.PathLike[str], *sources: Any, overwrite: bool = False, **settings: Any
) -> Iterator[Transaction]:
    """The next commit of the dataset in `output`, new or not. Run the pipeline inside the block.

    Give what it yields to `ReadConversations`, `DedupeEpisodes` and `WriteEpisodes`. They then read only what
    is new, take up the work of a killed run, and store each block once. A source is a path, or a dict
    of its settings. Records from a PCollection need none here. The keywords are other settings of a config.
    The block holds the writer's lock, and its end clears away whatever was not committed.
    """
    listed = [each if isinstance(each, dict) else {"path": each} for each in sources]
    given = {"sources": [_with_plain_path(each) for each in listed], "output": os.fspath(output), **settings}
    config = Config.parse(given, "append_to") if sources else Config.without_sources(given, "append_to")
    with append_config(anchored(config, ""), overwrite=overwrite) as transaction:
        yield transaction


@contextmanager
def append_config(
    config: Config | str | os.PathLike[str], *, overwrite: bool = False
) -> Iterator[Transaction]:
    """`append_to` with the sources and output of a config, or of its file. What it yields has `.config`."""
    config = config if isinstance(config, Config) else load_config(os.fspath(config))
    config = config if overwrite else with_recorded_names(config, Files())
    listing = list_input(config, Files())
    with locked(config.output, Files()) as store:
        transaction = Transaction.open(store, config, listing, overwrite=overwrite)
        transaction.launcher_sweeps = True
        transaction.begin()
        try:
            yield transaction
        except Exception:
            transaction.abandon()
            raise
        transaction.close()
        if transaction.removals:
            clear_if_erased(store.root, transaction.before, store.last_commit())


class OpenDataset(RootTransform):
    """A dataset that exists, as the one element that `PlanBatches` and `MeasureExposure` take."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self._store = Store(absolute(os.fspath(path)), Files())

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        opened = begin | beam.Create([self._store]) | "Open" >> map_each(draft_of_existing, uuid.uuid4().hex)
        return Upstream(store=self._store).mark(opened, Draft)


def _with_plain_path(source: dict[str, Any]) -> dict[str, Any]:
    path = source.get("path")
    return source | {"path": os.fspath(path)} if isinstance(path, os.PathLike) else source


Written = tuple[int, BlockRecord | StoredFile]  # with its place among the blocks, or among the rejects


class WriteEpisodes(beam.PTransform):
    """Numbers the kept episodes, and commits them as Parquet with the rejects and the dataset card.

    In: what `DedupeEpisodes` gives; or `Episodes` blocks that it has not seen, which keep their duplicates.
    Out: the dataset, as the one element that `PlanBatches` takes. `output` is a dataset from `append_to`, or
    a folder. A dataset that is in that folder already is an error, unless `overwrite` is set. With
    `commit=False`, a later transform commits.
    Metrics: train_episodes, validation_episodes.
    """

    def __init__(self, output: Transaction | str, *, overwrite: bool = False, commit: bool = True) -> None:
        super().__init__()
        self._transaction = output if isinstance(output, Transaction) else None
        self._overwrite, self._commit = overwrite, commit
        self._store = self._transaction.store if self._transaction else Store(absolute(str(output)), Files())
        if self._transaction and overwrite:
            raise UsageError("With a dataset, give overwrite=True to append_to, and not to WriteEpisodes.")

    def expand(self, episodes: beam.PCollection) -> beam.PCollection:
        if Upstream.of(episodes).transaction not in (None, self._transaction):
            raise UsageError("Give WriteEpisodes the dataset that the transforms before it were given.")
        draft = episodes if is_dataset(episodes) else self._staged(episode_blocks(episodes, self))
        written = (
            draft | "Number" >> map_each(_numbered) | ForEach("Writing episodes", _write_tasks, _with_written)
        )
        written = written | "Commit" >> map_each(publish) if self._commit else written
        return Upstream(store=self._store, is_small=Upstream.of(episodes).is_small).mark(written, Draft)

    def _staged(self, blocks: beam.PCollection) -> beam.PCollection:
        # Budgets and caps hold even without DedupeEpisodes. After it, they find nothing more to drop.
        if self._transaction:
            return blocks | DraftCommit(self._transaction, dedupes=False)
        if Upstream.of(blocks).rated:
            blocks |= JoinFeedback()
        limits = DropAcrossBlocks(Upstream.of(blocks), OverlapSettings(), dedupes=False)
        empty = (
            blocks.pipeline
            | beam.Create([self._store])
            | "Claim folder" >> map_each(draft_of_new, uuid.uuid4().hex, self._overwrite)
        )
        # As a side input, the claim comes before any file is written.
        blocks = in_one_window(blocks)
        screenings = blocks | "Screenings" >> flat_map(_screening)
        receipts = blocks | "Stage" >> map_each(_stage, AsSingleton(empty))
        return empty | "List blocks" >> map_each(_first_commit, AsList(receipts), AsList(screenings)) | limits


def _stage(block: Episodes, empty: Draft) -> Receipt:
    return stage_episodes(block, empty.store, commit=1)


def _screening(block: Episodes) -> list[Screening]:
    return [block.screening or Screening()] if len(block) else []


def _first_commit(empty: Draft, receipts: list[Receipt], screenings: list[Screening]) -> Draft:
    """The dataset has been held to a rule only if all its blocks have."""
    draft = as_first_commit(empty, receipts)
    return draft.having(screening=screenings[0]) if len(set(screenings)) == 1 else draft


def _numbered(draft: Draft) -> Draft:
    require_episodes(draft.catalog)
    return draft.having(blocks=tuple(numbered_blocks(draft.catalog)))


def _write_tasks(draft: Draft) -> Iterator[Callable[[], Written]]:
    store, catalog = draft.store, draft.catalog
    for number, record in enumerate(catalog.blocks):
        if not record.is_written:
            files = file_count(record, len(catalog.blocks))
            yield partial(_write_block, number, store, record, catalog.settings, catalog.kept, files)
    for number, stored in enumerate(catalog.rejects):
        if stored.path.startswith(STAGING):
            yield partial(_write_rejects, number, store, stored, catalog.commit)


def _write_block(number: int, *args: Any) -> Written:
    record = write_episodes(*args)
    record_metrics({f"{record.split}_episodes": record.kept})
    return number, record


def _write_rejects(number: int, store: Store, staged: StoredFile, commit: int) -> Written:
    return number, store.put(f"rejects/{commit:06}-{number:06}-", store.get(staged), ".jsonl")


def _with_written(draft: Draft, results: list[Written]) -> Draft:
    rejects = {number: each for number, each in results if isinstance(each, StoredFile)}
    draft = draft.with_blocks((number, each) for number, each in results if isinstance(each, BlockRecord))
    return draft.having(
        blocks=tuple(numbered_blocks(draft.catalog)),  # only now are their rows counted
        rejects=tuple(rejects.get(number, stored) for number, stored in enumerate(draft.catalog.rejects)),
    )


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
            | ForEach("Writing manifests", _manifest_tasks, _with_manifests)
        )
        planned = planned | "Commit" >> map_each(publish) if self._commit else planned
        return Upstream.of(dataset).mark(planned, Draft)


def _planned(draft: Draft, settings: BatchSettings, resume: Resume) -> Draft:
    catalog = with_plan(draft.store, draft.catalog, settings, resume, is_automatic=draft.is_automatic_replan)
    return draft._replace(catalog=catalog).having(
        config=catalog.config | {"batches": settings.model_dump(mode="json")}
    )


def _manifest_tasks(draft: Draft) -> Iterator[Callable[[], list[StoredFile]]]:
    if not draft.catalog.manifests:
        ranges, tasks = [*manifest_ranges(load_plan(draft.store, draft.catalog))], tuning.MANIFEST_TASKS
        yield from (
            partial(_write_manifests, draft, ranges[first::tasks]) for first in range(min(tasks, len(ranges)))
        )


def _write_manifests(draft: Draft, ranges: list[tuple[int, int]]) -> list[StoredFile]:
    """A file for each range of steps."""
    plan = load_whole_plan(draft.store, draft.catalog)
    record_metrics({"steps": sum(stop - start for start, stop in ranges)})
    return [write_manifest(draft.store, plan, start, stop) for start, stop in ranges]


def _with_manifests(draft: Draft, written: list[list[StoredFile]]) -> Draft:
    files = tuple(sorted(chain.from_iterable(written), key=attrgetter("path")))
    return draft.having(manifests=draft.catalog.manifests or files)
