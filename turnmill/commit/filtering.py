"""Applying a cross-block filter to stored blocks: which take part, and what is loaded and saved."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from turnmill.core.arrays import Flags, Hashes, Records
from turnmill.core.blocks import with_columns
from turnmill.core.partitions import Parcel, partition_count, partitions_of
from turnmill.dataset.blocks import COUNT_COLUMNS, load_block
from turnmill.dataset.catalog import BlockRecord, Catalog, StoredFile
from turnmill.dataset.folder import STAGING, Draft, Store
from turnmill.dataset.history import Revision, revise
from turnmill.dedupe.filter import BlockInfo, Budget, CrossBlockFilter, DatasetInfo, with_drops
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome

Numbered = tuple[int, BlockRecord]  # a block's place in the catalog, and its new record

# With a bitmap of a small commit's hashes, committed blocks send on only what could match them.
BITMAP_BITS = 1 << 23
# With more keys, over an eighth of everything would pass, and one worker would take long to fill it.
BITMAP_KEYS = BITMAP_BITS // 8
_BITS_FOR_A_KEY = 1024


@dataclass(frozen=True, kw_only=True)
class StoredBlock:
    """A block of a draft, as a task gets it."""

    store: Store
    record: BlockRecord
    info: BlockInfo
    commit: int  # the one under way

    def load(self, columns: Collection[str] | None = None) -> Episodes:
        return load_block(self.store, self.record, columns)

    def apply(self, drops: Records, **notes: pa.Array) -> BlockRecord:
        """Store the block's outcomes, if the drops change any. `notes` are columns for its conversations."""
        block = self.load(COUNT_COLUMNS)
        changed = with_drops(block, self.info, drops)
        return self.record if changed is block else self.note(block, changed, **notes)

    def note(self, was: Episodes, now: Episodes, **notes: pa.Array) -> BlockRecord:
        return self.revise(was, replace(now, conversations=with_columns(now.conversations, **notes))).record

    def revise(self, was: Episodes, now: Episodes, *added: Episodes) -> Revision:
        return revise(self.store, self.record, self.commit, was, now, *added)


@dataclass(frozen=True, kw_only=True)
class KeyTask(StoredBlock, ABC):
    """A block that is compared with the others by sending keys to partitions, where equal ones meet."""

    partitions: int = 1
    bitmap: StoredFile | None = None  # of the keys that its own must meet, where those are few

    @abstractmethod
    def keys(self) -> tuple[Records, Records]:
        """The block's keys, and the matches that it finds among them without the other blocks."""

    @abstractmethod
    def key_count(self) -> int:
        """About how many keys the block has, without loading it."""

    def to_partitions(self, keys: Records) -> Parcel:
        if self.bitmap:
            keys = keys.compress(may_hold(self.store, self.bitmap, keys["key"]))
        return Parcel(keys, partitions_of(keys["key"], self.partitions), self.info.number)


@dataclass(frozen=True, kw_only=True)
class FilterTask(KeyTask):
    rule: CrossBlockFilter

    def keys(self) -> tuple[Records, Records]:
        return self.rule.keys(self.load(self.rule.columns), self.info)

    def key_count(self) -> int:
        return self.record.turns


def save_bitmap(store: Store, hashes: Iterable[Hashes]) -> StoredFile:
    every = np.concatenate([np.zeros(0, np.uint64), *hashes])
    # Each committed block reads it, so a few keys get a small one.
    bits = np.zeros(min(_BITS_FOR_A_KEY << len(every).bit_length(), BITMAP_BITS), np.bool_)
    bits[every & np.uint64(len(bits) - 1)] = True
    return store.put(f"{STAGING}/bitmap-", np.packbits(bits, bitorder="little").tobytes(), ".bin")


def may_hold(store: Store, bitmap: StoredFile, hashes: Hashes) -> Flags:
    """True for every hash that the bitmap was made of, and for a few others."""
    places = hashes.astype(np.uint32) & (8 * bitmap.size - 1)
    passes: Flags = (np.frombuffer(store.get(bitmap), np.uint8).take(places >> 3) >> (places & 7)) & 1 == 1
    return passes


def stored_blocks(draft: Draft) -> Iterator[StoredBlock]:
    sources = tuple(draft.catalog.sources)
    for number, record in enumerate(draft.catalog.blocks):
        is_reopened = record.conversations in draft.reopened
        is_new = is_reopened or draft.is_new(record)
        info = BlockInfo(number, record.split, is_new, record.tallies[0].source, sources, is_reopened)
        yield StoredBlock(store=draft.store, record=record, info=info, commit=draft.catalog.commit)


def concerned_blocks(draft: Draft, kind: type[CrossBlockFilter]) -> list[FilterTask]:
    rule = kind(_dataset_info(draft.catalog))
    return [FilterTask(**vars(each), rule=rule) for each in stored_blocks(draft) if rule.concerns(each.info)]


def filter_tasks(draft: Draft, kind: type[CrossBlockFilter]) -> Sequence[KeyTask]:
    tasks = concerned_blocks(draft, kind)
    return with_partitions(tasks, [each for each in tasks if each.info.is_new])


def with_partitions(
    tasks: Sequence[KeyTask], probes: Sequence[KeyTask], key_weight: int = 1, crowded: float = 0
) -> Sequence[KeyTask]:
    """The tasks, ready to run. Only a match with one of the `probes` matters, so with none there is no task.

    Where the probes have few keys, the others send only those that pass a bitmap of them. `crowded` is the
    share of keys that may well pass, since they are common. A fingerprint has a `key_weight` of 1.
    """
    if not probes:
        return []
    total, probing = (sum(each.key_count() for each in some) for some in (tasks, probes))
    if len(probes) == len(tasks) or probing > BITMAP_KEYS:
        return [replace(each, partitions=partition_count(key_weight * total)) for each in tasks]
    bitmap = save_bitmap(probes[0].store, (each.keys()[0]["key"] for each in probes))
    partitions = partition_count(key_weight * (probing + int(total * max(probing / BITMAP_BITS, crowded))))
    probed = {each.info.number for each in probes}
    return [
        replace(each, partitions=partitions, bitmap=None if each.info.number in probed else bitmap)
        for each in tasks
    ]


def unfilled_budgets(catalog: Catalog) -> dict[str, int]:
    """The room that a removal has left under a `max_conversations` which has turned conversations away.

    It cannot let those in itself. They were never held against the protected sets, which only a config names.
    """
    return {
        name: room - new
        for name, (room, new) in _dataset_info(catalog).budgets.items()
        if room > new and catalog.funnel(name)[Outcome.OVER_BUDGET.label]
    }


def _dataset_info(catalog: Catalog) -> DatasetInfo:
    admitted: Counter[tuple[str, bool]] = Counter()
    for block in catalog.blocks:
        for tally in block.tallies:
            admitted[tally.source, block.commit == catalog.commit] += tally.admitted
    budgets = {
        name: Budget(max(limit - admitted[name, False], 0), admitted[name, True])
        for name, record in catalog.sources.items()
        if (limit := record.source.max_conversations)
    }
    return DatasetInfo(catalog.settings, bool(catalog.blocks_of("validation")), budgets)
