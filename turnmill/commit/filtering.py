"""Applying a cross-block filter to stored blocks: which take part, and what is loaded and saved."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from turnmill.arrays import Records, bucket_count, buckets_of, split_by
from turnmill.blocks import with_columns
from turnmill.dedupe.filter import BlockInfo, Budget, CrossBlockFilter, DatasetInfo, with_drops
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.store.bitmap import BITMAP_BITS, BITMAP_KEYS, may_hold, save_bitmap
from turnmill.store.blocks import COUNT_COLUMNS, load_block, save_outcomes
from turnmill.store.catalog import BlockRecord, Catalog, StoredFile
from turnmill.store.folder import Draft, Store
from turnmill.store.retiring import retire

Numbered = tuple[int, BlockRecord]  # a block's place in the catalog, and its new record


@dataclass(frozen=True, kw_only=True)
class StoredBlock:
    """One block's part in any rule that drops episodes."""

    store: Store
    record: BlockRecord
    info: BlockInfo
    commit: int  # the one under way
    buckets: int = 1
    bitmap: StoredFile | None = None  # of the keys that its own must meet, where those are few

    def load(self, columns: Collection[str] | None = None) -> Episodes:
        return load_block(self.store, self.record, columns)

    def by_bucket(self, keys: Records) -> Iterator[tuple[int, Records]]:
        if self.bitmap:
            keys = keys.compress(may_hold(self.store, self.bitmap, keys["key"]))
        return split_by(keys, buckets_of(keys["key"], self.buckets))

    def apply(self, drops: Records, **notes: pa.Array) -> BlockRecord:
        """Store the block's outcomes, if the drops change any. `notes` are columns for its conversations."""
        block = self.load(COUNT_COLUMNS)
        changed = with_drops(block, self.info, drops)
        if changed is block:
            return self.record
        noted = replace(changed, conversations=with_columns(changed.conversations, **notes))
        record = self.record
        if record.split == "train" and record.commit < self.commit:
            record, retired = retire(record, block, ~changed.has_outcome(Outcome.KEPT), self.commit)
            outcomes = np.maximum(retired.per_turn("outcome"), changed.per_turn("outcome"))
            noted = noted.with_outcomes(outcomes, changed.turns["duplicate_of"])
        return save_outcomes(self.store, record, noted)


@dataclass(frozen=True, kw_only=True)
class FilterTask(StoredBlock):
    rule: CrossBlockFilter

    def keys(self) -> tuple[Records, Records]:
        return self.rule.keys(self.load(self.rule.columns), self.info)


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


def filter_tasks(draft: Draft, kind: type[CrossBlockFilter]) -> list[FilterTask]:
    """The blocks that take part. None do unless one of them is new."""
    tasks = concerned_blocks(draft, kind)
    if not (new := [each for each in tasks if each.info.is_new]):
        return []
    turns, new_turns = (sum(each.record.turns for each in some) for some in (tasks, new))
    if len(new) == len(tasks) or new_turns > BITMAP_KEYS:
        return [replace(each, buckets=bucket_count(turns)) for each in tasks]
    bitmap = save_bitmap(draft.store, (each.keys()[0]["key"] for each in new))
    buckets = bucket_count(new_turns + turns * new_turns // BITMAP_BITS)
    return [replace(each, buckets=buckets, bitmap=None if each.info.is_new else bitmap) for each in tasks]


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
