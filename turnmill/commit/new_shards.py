"""The shards that a transaction has to read: what is new in them, and how the catalog records them."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from turnmill.commit.feedback import lost_feedback
from turnmill.commit.rebuild import with_stored_parts
from turnmill.commit.transaction import Transaction
from turnmill.core.blocks import Conversations
from turnmill.core.ledger import Ledger, Reject, encode_rejects
from turnmill.dataset.catalog import FORMAT_VERSION, Catalog, ShardRecord
from turnmill.dataset.folder import signature
from turnmill.dataset.recipe import Recipe
from turnmill.sources.changes import require_rebuildable
from turnmill.sources.matching import Committed, lost_by_overwriting
from turnmill.sources.parts import Workload, cut_into_parts
from turnmill.sources.scanning import Chunk, ChunkScan, cut_into_chunks, scanned_shards
from turnmill.sources.shard_records import all_shards, with_hidden_shards


class NewShards(NamedTuple):
    """The input of a pipeline that reads for a dataset. One that does not has `AllShards` in its place."""

    transaction: Transaction

    def chunks(self) -> Iterator[list[Chunk]]:
        return cut_into_chunks(self.transaction.changes.changed)

    def workload(self, scans: list[ChunkScan]) -> Workload:
        transaction, settings_hash = self.transaction, self._settings_hash()
        store, config, before, base = (
            transaction.store,
            transaction.config,
            transaction.before,
            transaction.base,
        )
        scanned = scanned_shards(scans, store.files)
        if before and not base.commit:
            lost = lost_by_overwriting(scanned, all_shards(store, before), store.files)
            require_rebuildable([*lost, *lost_feedback(store, before)], config.output)
        records = all_shards(store, base)
        in_place = [record for start, stop in transaction.changes.in_place for record in records[start:stop]]
        committed = Committed(records, in_place, base.commit)
        is_tokenized = bool(config.episodes.tokenizer)
        workload = cut_into_parts(scanned, config.inputs, store.files, committed, settings_hash, is_tokenized)
        if before and transaction.is_rebuild:
            return with_stored_parts(workload, store, config, before, settings_hash)
        return workload

    def _settings_hash(self) -> str:
        """A hash of the settings that shape a staged block. A rerun takes up only blocks with its own."""
        transaction, config = self.transaction, self.transaction.config
        sources = {
            source.name: (
                source.reading_settings(),
                config.wanted(source),
                [each.as_typed() for each in source.decided],
            )
            for source in config.sources
        }
        recipes = [Recipe.of_config(config, source) for source in config.sources]
        rebuilt = transaction.is_rebuild and transaction.parent
        return signature(FORMAT_VERSION, transaction.commit, sources, recipes, transaction.removals, rebuilt)


def with_read_shards(catalog: Catalog, transaction: Transaction, workload: Workload) -> Catalog:
    """The catalog with the records of the shards that were read."""
    shards = (
        _with_unfinished(transaction, record, workload.unfinished.get(record)) for record in workload.shards
    )
    return with_hidden_shards(transaction.store, catalog, shards, transaction.config, transaction.is_rebuild)


def _with_unfinished(transaction: Transaction, record: ShardRecord, tail: Reject | None) -> ShardRecord:
    if tail is None:
        return record
    block = Conversations.empty(source=record.source, ledger=Ledger(rejects=(tail,)))
    rejects = transaction.with_blank_rejects(transaction.reader.tail_as_read(block)).ledger.rejects
    data = encode_rejects(record.source, rejects)
    return replace(
        record, unfinished=transaction.store.put(f"rejects/{transaction.commit:06}-", data, ".jsonl")
    )
