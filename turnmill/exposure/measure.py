"""What is measured in each block, once the plan is known."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from turnmill.arrays import Hashes, Ints, Records
from turnmill.blocks import FIELD_PREFIX, Kind
from turnmill.config import ExposureSettings
from turnmill.episodes.block import Episodes, Fate
from turnmill.episodes.fingerprints import combine, text_digests
from turnmill.exposure.cohorts import Cohorts
from turnmill.exposure.pool import sightings_of
from turnmill.planning import Plan
from turnmill.store.blocks import load_block
from turnmill.store.catalog import BlockRecord, Catalog, Measures, Pool
from turnmill.store.folder import Draft, Store, signature


class Subject(NamedTuple):
    """One block to be measured."""

    store: Store
    record: BlockRecord
    plan: Plan
    cohorts: Cohorts
    settings: ExposureSettings


def is_measured(draft: Draft, settings: ExposureSettings) -> bool:
    measures = draft.catalog.plan().measures
    return measures is not None and measures.signature == _signature(draft, settings)


def subjects(draft: Draft, settings: ExposureSettings) -> Iterator[Subject]:
    """Every block, unless the measures are up to date."""
    if not is_measured(draft, settings):
        plan = draft.catalog.plan().plan
        cohorts = Cohorts.of(plan)
        yield from (Subject(draft.store, record, plan, cohorts, settings) for record in draft.catalog.blocks)


def block_sightings(subject: Subject) -> Records:
    """A pair for each refined, deduped episode that has a cell. Only training episodes carry theirs."""
    settings, record = subject.settings, subject.record
    fields = [FIELD_PREFIX + name for name in (*settings.cell, *settings.candidate)]
    block = load_block(subject.store, record, ["digest", "kind", *fields])
    rows = block.rows(Fate.KEPT, Fate.CAPPED)
    is_trained = block.has_fate(Fate.KEPT)[rows] & (record.split == "train")
    cohorts = subject.cohorts.of_episodes(record.first_id + np.maximum(np.cumsum(is_trained) - 1, 0))

    digests = block.per_turn("digest")
    cells = _field_hashes(block, settings.cell, rows) if settings.cell else _last_turns(block, rows)
    candidates = _field_hashes(block, settings.candidate, rows) if settings.candidate else digests[rows]
    sightings = sightings_of(cells, candidates, is_trained, cohorts)
    has_pair = (cells != 0) & (candidates != 0)
    return sightings if has_pair.all() else sightings[has_pair]


def block_showings(subject: Subject) -> Counter[int]:
    """How many of the block's training episodes have each number of showings at the end of the plan."""
    record, plan = subject.record, subject.plan
    ids = np.arange(record.first_id, record.first_id + record.kept * (record.split == "train"))
    times, episodes = np.unique(plan.times(ids, plan.total_steps), return_counts=True)
    return Counter(dict(zip(times.tolist(), episodes.tolist(), strict=True)))


def with_measures(
    draft: Draft, settings: ExposureSettings, pool: Pool, showings: Iterable[Counter[int]]
) -> Draft:
    catalog = draft.catalog
    measures = Measures(
        signature=_signature(draft, settings),
        conversations=_training_conversations(catalog),
        validation=catalog.episodes("validation"),
        evaluation_batches=settings.evaluation_batches,
        shown=dict(sorted(sum(showings, Counter()).items())),
        pool=pool,
    )
    return draft.having(plans=(*catalog.plans[:-1], replace(catalog.plan(), measures=measures)))


def _training_conversations(catalog: Catalog) -> int:
    return sum(tally.conversations for block in catalog.blocks_of("train") for tally in block.tallies)


def _signature(draft: Draft, settings: ExposureSettings) -> str:
    possible = settings.possible and draft.store.files.stat(settings.possible)
    return signature(draft.catalog.commit, draft.catalog.plan().id, settings.model_dump(), possible)


def _last_turns(block: Episodes, rows: Ints) -> Hashes:
    """The default cell: the turn before, a fact's whole context, and zero for an experience."""
    digests, position = block.per_turn("digest"), block.position[rows]
    cells = np.where(position > 0, digests[rows - 1], np.uint64(0))
    prompted = np.flatnonzero(
        (position > 1) & (block.per_conversation("kind") == Kind.FACT)[block.owner[rows]]
    )
    cells[prompted] = combine(digests[rows[prompted] - 2], cells[prompted])
    return cells


def _field_hashes(block: Episodes, names: tuple[str, ...], rows: Ints) -> Hashes:
    """A hash of the fields at each row, and zero where one is missing."""
    if not set(names) <= set(block.fields):
        return np.zeros(len(rows), np.uint64)
    columns = [block.turns[FIELD_PREFIX + name].take(rows) for name in names]
    is_whole = np.all([column.is_valid().to_numpy() for column in columns], axis=0)
    return np.where(is_whole, combine(*map(text_digests, columns)), np.uint64(0))
