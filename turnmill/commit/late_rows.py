"""Rows that extend committed conversations, so that appends equal one run.

New rows first meet the stored rows of their conversations, and learn what earlier commits made of those.
A conversation that gains rows is then stored again, and gives episodes from its first changed turn on. Its
earlier versions lose theirs from that turn on: a turn that was cut, or all that follows a late utterance.
They lose them all if the whole proves to be a near leak or to hold a protected item, as in one run.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from turnmill.cleaning.gather import HISTORY, RowShare, earlier_arrivals, gather_partitions, new_arrivals
from turnmill.commit.filtering import BITMAP_KEYS, Numbered, StoredBlock, may_hold, save_bitmap, stored_blocks
from turnmill.commit.staging import EXTENSION, Receipt
from turnmill.commit.transaction import Transaction
from turnmill.core.arrays import Hashes, Ints, Records, run_sums, values
from turnmill.core.blocks import RATING, Earlier, stacked, with_columns
from turnmill.dataset.blocks import COUNT_COLUMNS, load_block, load_tables
from turnmill.dataset.catalog import BlockRecord, RowsRecord, StoredFile
from turnmill.dataset.folder import STAGING, Draft, Store
from turnmill.dataset.history import superseded
from turnmill.dataset.tables import encode_tables
from turnmill.dedupe.filter import drops_of_stages, usable
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.ratings import corrections_in

# No row is smaller in memory, so this bounds their number.
_LEAST_ROW_BYTES = 64
# For each reason to drop all versions, the notes that give it, and the outcomes that show it.
_REASONS = {
    Outcome.LEAK: (("like", "similarity"), (Outcome.LEAK,)),
    Outcome.PROTECTED: (("holds",), (Outcome.PROTECTED, Outcome.RETIRED)),
}


class StoredRows(NamedTuple):
    """A file of new or earlier rows, or a block that was made of earlier ones."""

    store: Store
    source: str
    number: int
    record: RowsRecord | BlockRecord
    is_new: bool
    partitions: int
    bitmap: StoredFile | None  # of the conversations that have new rows, where those are few

    def shares(self) -> Iterator[RowShare]:
        """Its share, unless it has nothing of a conversation with new rows. The text is not loaded yet."""
        store, source, number, record, is_new, partitions, bitmap = self
        if isinstance(record, BlockRecord):
            arrivals = earlier_arrivals(self.load()["identity"], number)
        elif is_new:
            rows = load_tables(store, record.file, ["identity", "order", "arrival"])["rows"]
            arrivals = new_arrivals(rows, number)
        else:
            arrivals = earlier_arrivals(_identities(store, record), number)
        if bitmap:
            arrivals = arrivals.compress(may_hold(store, bitmap, arrivals["identity"]))
        if len(arrivals):
            yield RowShare(source, number, partitions, arrivals, self.load)

    def load(self) -> pa.Table | Records:
        if isinstance(self.record, RowsRecord):
            return load_tables(self.store, self.record.file)["rows"]
        return history_of(load_block(self.store, self.record, ["identity", "validation", "like", RATING]))


def row_load_tasks(transaction: Transaction, receipts: Iterable[Receipt]) -> list[StoredRows]:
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
            StoredRows(transaction.store, source, number, record, number < len(new), partitions, bitmap)
            for number, record in enumerate(every)
        ]
    return loads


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
    kept = block.turns_with(Outcome.KEPT)[::-1]  # so that the first is written last
    history["kept_from"][block.owner[kept]] = block.position[kept]
    history["is_alike"] = block.is_set("like")
    stands = block.is_valid()[block.offsets[:-1]]
    gathered: Records = history[block.is_set("identity") & stands & ~corrections_in(block)]
    return gathered


def retire_changed_tasks(draft: Draft) -> Iterator[Callable[[], Numbered]]:
    if not draft.extensions:
        return
    extensions = np.frombuffer(b"".join(map(draft.store.get, draft.extensions)), EXTENSION)
    listed = draft.store.put(
        f"{STAGING}/extensions-", np.sort(extensions, order="identity").tobytes(), ".bin"
    )
    for each in stored_blocks(draft):
        if each.record.is_gathered and not draft.is_new(each.record):
            yield partial(_retire_changed, each, listed)


def _retire_changed(stored: StoredBlock, listed: StoredFile) -> Numbered:
    block, extensions = stored.load(["identity"]), np.frombuffer(stored.store.get(listed), EXTENSION)
    identities = block.per_conversation("identity")
    found = extensions.take(np.searchsorted(extensions["identity"], identities), mode="clip")
    is_extended = (found["identity"] == identities)[block.owner]
    changed = is_extended & (block.position >= found["unchanged"][block.owner]) & block.is_valid()
    if not changed.any():
        return stored.info.number, stored.record
    block = stored.load(COUNT_COLUMNS)
    return stored.info.number, stored.revise(block, superseded(block, changed)).record


def drop_earlier_tasks(draft: Draft, reason: Outcome) -> Iterator[Callable[[], Numbered]]:
    """Drop the earlier versions of the conversations that were dropped whole for this reason."""
    blocks = [each for each in stored_blocks(draft) if each.record.is_gathered and draft.has_new_data]
    # A version with no episode of its own has no outcome to show that it holds an item.
    may_hide = reason == Outcome.PROTECTED and bool(draft.catalog.screening.protected)
    suspects = (each for each in blocks if may_hide or each.record.has_outcome(*_REASONS[reason][1]))
    if found := [table for each in suspects for table in _dropped_versions(each, reason)]:
        table = stacked(found).sort_by([("identity", "ascending"), ("turns", "descending")])
        listed = draft.store.put(f"{STAGING}/dropped-", encode_tables({"versions": table}), ".arrow")
        yield from (partial(_drop_earlier, each, listed, reason) for each in blocks)


def _dropped_versions(stored: StoredBlock, reason: Outcome) -> Iterator[pa.Table]:
    notes, outcomes = _REASONS[reason]
    block = stored.load(("identity", RATING, *notes))
    is_version = block.is_set("identity") & ~corrections_in(block)
    if (chosen := block.is_set(notes[0]) & is_version & (block.owns(*outcomes) | ~block.has_items())).any():
        table = with_columns(block.conversations.select(["identity", *notes]), turns=_valid_turns(block))
        yield table.filter(chosen)


def _drop_earlier(stored: StoredBlock, listed: StoredFile, reason: Outcome) -> Numbered:
    (notes, _), dropped = _REASONS[reason], load_tables(stored.store, listed)["versions"]
    block = stored.load(("identity", RATING, *notes))
    identities, own = values(dropped["identity"]), block.per_conversation("identity")
    found = np.searchsorted(identities, own).clip(max=len(identities) - 1)
    is_earlier = (identities[found] == own) & (_valid_turns(block) <= values(dropped["turns"])[found])
    is_earlier &= ~corrections_in(block)
    if not len(rows := np.flatnonzero(is_earlier & usable(block) & ~block.is_set(notes[0]))):
        return stored.info.number, stored.record
    drops, columns = drops_of_stages(block, stored.info, rows, dropped.take(found[rows]))
    return stored.info.number, stored.apply(drops, **columns)


def _valid_turns(block: Episodes) -> Ints:
    """How many turns of each conversation stand. A later version has no fewer than an earlier one."""
    return run_sums(block.is_valid(), block.offsets)
