"""Joining the small files that many small commits leave. Rows and ids stay as they are."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from turnmill import tuning
from turnmill.arrays import slices_by_weight
from turnmill.blocks import stacked
from turnmill.commit.rejects import load_rejects, save_rejects
from turnmill.commit.staging import save_rows
from turnmill.episodes.packing import join_blocks
from turnmill.store.blocks import load_block, load_tables, save_block
from turnmill.store.catalog import BlockRecord, RowsRecord, StoredFile
from turnmill.store.folder import STAGING, Draft, Store

_SMALL_BYTES = 2 << 20

Member = BlockRecord | RowsRecord | StoredFile


class Compaction(NamedTuple):
    store: Store
    members: tuple[Member, ...]


def plan_compactions(draft: Draft) -> Iterator[Compaction]:
    """Runs of small, committed neighbours. Only a commit that adds data tidies up."""
    if not draft.has_new_data:
        return
    catalog = draft.catalog
    blocks = [block for block in catalog.blocks if not draft.is_new(block)]
    rows = [record for record in catalog.rows if not draft.is_new(record)]
    series: list[Sequence[Member]] = [
        *([block for block in blocks if block.split == split] for split in ("train", "validation")),
        *([record for record in rows if record.source == source] for source in catalog.sources),
        [stored for stored in catalog.rejects if not stored.path.startswith(STAGING)],
    ]
    for members in series:
        for is_small, group in groupby(members, lambda member: _size(member) < _SMALL_BYTES):
            if is_small and len(run := tuple(group)) >= tuning.SMALL_FILES:
                parts = (
                    run[some] for some in slices_by_weight(np.array([*map(_size, run)]), 2 * _SMALL_BYTES)
                )
                yield from (Compaction(draft.store, part) for part in parts if len(part) > 1)


def compact(compaction: Compaction) -> tuple[tuple[Member, ...], Member]:
    """The members, and the one that replaces them."""
    store, members = compaction
    if blocks := [each for each in members if isinstance(each, BlockRecord)]:
        loaded = [load_block(store, record) for record in blocks]
        joined = join_blocks(loaded, [record.first_row for record in blocks])
        record = save_block(store, joined, blocks[0].split, blocks[-1].commit)
        return members, replace(
            record,
            first_id=blocks[0].first_id,
            first_row=blocks[0].first_row,
            retired=tuple(each for block in blocks for each in block.retired),
            erased=tuple(each for block in blocks for each in block.erased),
        )
    if rows := [each for each in members if isinstance(each, RowsRecord)]:
        table = stacked([load_tables(store, record.file)["rows"] for record in rows])
        return members, save_rows(store, table, rows[0].source, rows[-1].commit)
    files = [each for each in members if isinstance(each, StoredFile)]
    return members, save_rejects(
        store, files[0], [line for each in files for line in load_rejects(store, each)]
    )


def with_compacted(draft: Draft, results: Iterable[tuple[tuple[Member, ...], Member]]) -> Draft:
    catalog = draft.catalog
    lists: dict[str, list[Member]] = {
        "blocks": [*catalog.blocks],
        "rows": [*catalog.rows],
        "rejects": [*catalog.rejects],
    }
    for members, merged in results:
        listed = next(each for each in lists.values() if members[0] in each)
        listed[listed.index(members[0])] = merged
        for member in members[1:]:
            listed.remove(member)
    return draft.having(**{name: tuple(listed) for name, listed in lists.items()})


def _size(member: Member) -> int:
    if isinstance(member, StoredFile):
        return member.size
    return member.weight if isinstance(member, BlockRecord) else member.file.size
