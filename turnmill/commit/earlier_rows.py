"""Which stored rows and blocks a commit's ordered rows must meet, to extend their conversations."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from turnmill.cleaning.gather import HISTORY, RowShare, gather_partitions
from turnmill.commit.staging import Receipt
from turnmill.commit.transaction import Transaction
from turnmill.core.arrays import Hashes, Records, values
from turnmill.core.blocks import Earlier
from turnmill.dataset.bitmap import BITMAP_KEYS, may_hold, save_bitmap
from turnmill.dataset.blocks import load_block, load_tables
from turnmill.dataset.catalog import BlockRecord, RowsRecord, StoredFile
from turnmill.dataset.folder import Store
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome

# No row is smaller in memory, so this bounds their number.
_LEAST_ROW_BYTES = 64


class EarlierRows(NamedTuple):
    store: Store
    source: str
    number: int
    record: RowsRecord | BlockRecord
    partitions: int
    bitmap: StoredFile | None


def plan_row_loads(transaction: Transaction, receipts: Iterable[Receipt]) -> list[EarlierRows]:
    staged = [receipt.rows for receipt in receipts if receipt.rows]
    if not staged:
        return []
    base, loads = transaction.base, []
    for source in dict.fromkeys(record.source for record in staged):
        new, rows = ([each for each in some if each.source == source] for some in (staged, base.rows))
        blocks = [
            each for each in base.blocks if each.is_gathered and any(t.source == source for t in each.tallies)
        ]
        bitmap = None
        if rows and sum(record.bytes for record in new) <= BITMAP_KEYS * _LEAST_ROW_BYTES:
            bitmap = save_bitmap(
                transaction.store, (_identities(transaction.store, record) for record in new)
            )
        partitions = gather_partitions(sum(record.bytes for record in (*new, *rows)))
        every: list[RowsRecord | BlockRecord] = [*new, *rows, *blocks]
        loads += [
            EarlierRows(
                transaction.store, source, number, record, partitions, bitmap if number >= len(new) else None
            )
            for number, record in enumerate(every)
        ]
    return loads


def load_earlier_rows(task: EarlierRows) -> Iterator[RowShare]:
    store, source, number, record, partitions, bitmap = task
    if isinstance(record, BlockRecord):
        history = history_of(load_block(store, record, ["identity", "validation", "like"]))
        history = history[may_hold(store, bitmap, history["identity"])] if bitmap else history
        yield RowShare(source, number, partitions, history)
    elif bitmap is None:
        yield RowShare(source, number, partitions, load_tables(store, record.file)["rows"])
    elif (passes := may_hold(store, bitmap, _identities(store, record))).any():
        yield RowShare(source, number, partitions, load_tables(store, record.file)["rows"].filter(passes))


def _identities(store: Store, record: RowsRecord) -> Hashes:
    return values(load_tables(store, record.file, ["identity"])["rows"]["identity"])


def history_of(block: Episodes) -> Records:
    """A HISTORY row for each of a committed block's conversations that was gathered from rows."""
    history = np.zeros(len(block), HISTORY)
    history["identity"] = block.per_conversation("identity")
    history["validation"] = block.per_conversation("validation")
    history["earlier"] = np.where(block.has_items(), Earlier.ADMITTED, Earlier.NO_EPISODE)
    history["earlier"][block.owns(Outcome.KEPT) & ~history["validation"]] = Earlier.TRAINED_ON
    history["earlier"][block.owns(Outcome.OVER_BUDGET)] = Earlier.OVER_BUDGET
    kept = block.rows(Outcome.KEPT)[::-1]  # so that the first is written last
    history["kept_from"][block.owner[kept]] = block.position[kept]
    history["is_alike"] = block.is_set("like")
    stands = block.is_valid()[block.offsets[:-1]]
    gathered: Records = history[block.is_set("identity") & stands]
    return gathered
