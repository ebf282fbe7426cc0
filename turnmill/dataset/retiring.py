"""Taking committed episodes out of training. No id and no row moves, and none is used again."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from turnmill.core.arrays import Flags, Ints
from turnmill.dataset.catalog import BlockRecord
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.planning.rows import Gaps, Retirement, as_runs


def retire(
    record: BlockRecord, block: Episodes, turns: Flags, commit: int, *, erase: bool = False
) -> tuple[BlockRecord, Episodes]:
    """The record and the block, without the episodes that end in these turns. The caller saves the block.

    Earlier plans go on giving a retired episode to their trainers, unless its text is to be erased.
    """
    outcomes, is_kept = block.per_turn("outcome").copy(), block.has_outcome(Outcome.KEPT)
    if erase:
        outcomes[turns & ~block.has_outcome(Outcome.CONTEXT)] = Outcome.ERASED
    else:
        # Validation has no ids to keep, and no plan.
        outcomes[turns & is_kept] = Outcome.RETIRED if record.split == "train" else Outcome.REPLACED
    if record.split == "train":
        record = _noted(record, block, turns, commit, erase)
    return record, block.with_outcomes(outcomes)


def unerased_ids(record: BlockRecord) -> Ints:
    """The ids of the block's kept and retired episodes, in the order of their turns."""
    ids = np.arange(record.first_id, record.next_id)
    return ids[~Gaps(each.ids for each in record.erased).holds(ids)]


def _noted(record: BlockRecord, block: Episodes, turns: Flags, commit: int, erase: bool) -> BlockRecord:
    numbered, ids = block.rows(Outcome.KEPT, Outcome.RETIRED), unerased_ids(record)
    rows = record.first_row + block.per_turn("row")[numbered].astype(np.int64) if record.rows else ids
    is_kept, goes = block.has_outcome(Outcome.KEPT)[numbered], turns[numbered]
    if (new := is_kept & goes).any():
        emptied = np.setdiff1d(rows[new], rows[is_kept & ~goes])
        retirement = Retirement(commit, as_runs(ids[new]), as_runs(emptied))
        record = replace(record, retired=(*record.retired, retirement))
    if erase:
        record = replace(record, erased=(*record.erased, *_erasures(record, ids[goes], rows[goes])))
    return record


def _erasures(record: BlockRecord, ids: Ints, rows: Ints) -> Iterator[Retirement]:
    """These episodes by the commit that retired them, since no segment after it counts on their text."""
    for retirement in record.retired:
        if (own := Gaps([retirement.ids]).holds(ids)).any():
            yield Retirement(retirement.commit, as_runs(ids[own]), as_runs(rows[own]))
