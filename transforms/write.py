"""Writing episodes as a dataset."""

import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsList, AsSingleton

from turnmill.commit.draft import as_first_commit, require_episodes
from turnmill.commit.publish import publish
from turnmill.commit.staging import Receipt, stage_episodes
from turnmill.commit.transaction import Transaction, draft_of_new
from turnmill.config.overlap import OverlapSettings, Screening
from turnmill.core.errors import UsageError
from turnmill.dataset.catalog import BlockRecord, StoredFile
from turnmill.dataset.folder import STAGING, Draft, Store
from turnmill.dataset.parquet import numbered_blocks, write_episodes
from turnmill.episodes.block import Episodes
from turnmill.storage.files import Files, absolute
from turnmill.transforms._common import ForEach, flat_map, in_one_window, map_each, record_metrics
from turnmill.transforms._dropping import DropAcrossBlocks
from turnmill.transforms._inputs import episode_blocks, is_dataset
from turnmill.transforms._upstream import Upstream
from turnmill.transforms.dedupe import DraftCommit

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
            draft | "Number" >> map_each(_numbered) | ForEach("Writing episodes", _plan_writes, _with_written)
        )
        written = written | "Commit" >> map_each(publish) if self._commit else written
        return Upstream(store=self._store).mark(written, Draft)

    def _staged(self, blocks: beam.PCollection) -> beam.PCollection:
        # Budgets and caps hold even without DedupeEpisodes. After it, they find nothing more to drop.
        if self._transaction:
            return blocks | DraftCommit(self._transaction, dedupes=False)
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


def _plan_writes(draft: Draft) -> Iterator[Callable[[], Written]]:
    store, catalog = draft.store, draft.catalog
    for number, record in enumerate(catalog.blocks):
        if record.kept and not record.episodes:
            yield partial(_write_block, number, store, record, catalog.settings, catalog.kept)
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
