"""Joining the small files that many small commits leave. Rows and ids stay as they are."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from msgspec.structs import replace

from turnmill.commit.staging import save_rows
from turnmill.core import tuning
from turnmill.core.arrays import slices_by_weight
from turnmill.core.blocks import stacked
from turnmill.dataset.blocks import load_block, load_tables, save_block
from turnmill.dataset.catalog import BlockRecord, FeedbackRecord, RowsRecord, StoredFile
from turnmill.dataset.feedback import load_feedback, save_feedback
from turnmill.dataset.folder import STAGING, Draft, Store
from turnmill.dataset.rejects import load_rejects, save_rejects
from turnmill.episodes.packing import join_blocks

_SMALL_BYTES = 2 << 20

# The field of the catalog, the places in it of the files that were joined, and the record that replaces them.
Compacted = tuple[str, tuple[int, ...], Any]


def compaction_tasks(draft: Draft) -> Iterator[Callable[[], Compacted]]:
    """Runs of small, committed neighbours. Only a commit that adds data tidies up."""
    catalog = draft.catalog
    series = defaultdict[tuple[str, str], list[tuple[int, int]]](list)  # the place and size of each member
    for place, block in enumerate(catalog.blocks):
        if not draft.is_new(block):
            series["blocks", block.split].append((place, block.weight))
    for place, rows in enumerate(catalog.rows):
        if not draft.is_new(rows):
            series["rows", rows.source].append((place, rows.file.size))
    for place, feedback in enumerate(catalog.feedback):
        if not draft.is_new(feedback):
            series["feedback", feedback.source].append((place, feedback.file.size))
    for place, rejects in enumerate(catalog.rejects):
        if not rejects.path.startswith(STAGING):
            series["rejects", ""].append((place, rejects.size))
    for (field, _), members in series.items() if draft.has_new_data else ():
        for places in _small_runs(members):
            records = [getattr(catalog, field)[place] for place in places]
            yield partial(_compact, draft.store, field, places, records)


def with_compacted(draft: Draft, results: Iterable[Compacted]) -> Draft:
    lists = {field: list(getattr(draft.catalog, field)) for field in _JOINERS}
    for field, places, joined in results:
        for place in places:
            lists[field][place] = joined if place == places[0] else None
    return draft.having(**{field: tuple(filter(None, listed)) for field, listed in lists.items()})


def _small_runs(members: Iterable[tuple[int, int]]) -> Iterator[tuple[int, ...]]:
    for is_small, run in groupby(members, lambda member: member[1] < _SMALL_BYTES):
        places, sizes = zip(*run, strict=True)
        if is_small and len(places) >= tuning.SMALL_FILES:
            parts = (places[some] for some in slices_by_weight(np.array(sizes), 2 * _SMALL_BYTES))
            yield from (part for part in parts if len(part) > 1)


def _compact(store: Store, field: str, places: tuple[int, ...], records: list[Any]) -> Compacted:
    return field, places, _JOINERS[field](store, records)


def _join_blocks(store: Store, blocks: list[BlockRecord]) -> BlockRecord:
    joined = join_blocks([load_block(store, each) for each in blocks], [each.first_row for each in blocks])
    return replace(
        save_block(store, joined, blocks[0].split, blocks[-1].commit),
        first_id=blocks[0].first_id,
        first_row=blocks[0].first_row,
        retired=tuple(each for block in blocks for each in block.retired),
        erased=tuple(each for block in blocks for each in block.erased),
    )


def _join_rows(store: Store, rows: list[RowsRecord]) -> RowsRecord:
    table = stacked([load_tables(store, each.file)["rows"] for each in rows])
    return save_rows(store, table, rows[0].source, rows[-1].commit)


def _join_feedback(store: Store, files: list[FeedbackRecord]) -> FeedbackRecord:
    table = stacked([load_feedback(store, each) for each in files])
    counts = sum((Counter(each.counts) for each in files), Counter[str]())
    return save_feedback(store, table, files[0].source, files[-1].commit, counts)


def _join_rejects(store: Store, files: list[StoredFile]) -> StoredFile:
    return save_rejects(store, files[0], [line for each in files for line in load_rejects(store, each)])


_JOINERS: dict[str, Callable[..., Any]] = {
    "blocks": _join_blocks,
    "rows": _join_rows,
    "feedback": _join_feedback,
    "rejects": _join_rejects,
}
