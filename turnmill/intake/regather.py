"""Which stored rows and blocks a commit's ordered rows must meet, to extend their conversations."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from turnmill.arrays import Hashes, values
from turnmill.episodes.gather import Contribution, gather_buckets, history_of
from turnmill.intake.job import Job
from turnmill.store.blocks import load_block, load_tables
from turnmill.store.catalog import BlockRecord, RowsRecord, StoredFile
from turnmill.store.folder import Store
from turnmill.store.sieve import SIEVE_KEYS, save_sieve, sift
from turnmill.store.staging import Receipt

# No row is smaller in memory, so this bounds their number.
_LEAST_ROW_BYTES = 64


class Recall(NamedTuple):
    store: Store
    source: str
    record: RowsRecord | BlockRecord
    buckets: int
    sieve: StoredFile | None


def plan_recalls(job: Job, receipts: Iterable[Receipt]) -> list[Recall]:
    staged = [receipt.rows for receipt in receipts if receipt.rows]
    if not staged:
        return []
    base, recalls = job.base(), []
    for source in dict.fromkeys(record.source for record in staged):
        new = [record for record in staged if record.source == source]
        rows = [record for record in base.rows if record.source == source]
        blocks = [
            each for each in base.blocks if each.is_gathered and any(t.source == source for t in each.tallies)
        ]
        sieve = None
        if rows and sum(record.bytes for record in new) <= SIEVE_KEYS * _LEAST_ROW_BYTES:
            sieve = save_sieve(job.store, (_identities(job.store, record) for record in new))
        buckets = gather_buckets(sum(record.bytes for record in (*new, *rows)))
        recalls += [Recall(job.store, source, record, buckets, None) for record in new]
        recalls += [Recall(job.store, source, record, buckets, sieve) for record in rows]
        recalls += [Recall(job.store, source, record, buckets, sieve) for record in blocks]
    return recalls


def recall(task: Recall) -> Iterator[Contribution]:
    store, source, record, buckets, sieve = task
    if isinstance(record, BlockRecord):
        history = history_of(load_block(store, record, ["identity", "validation"]))
        yield Contribution(
            source, buckets, history[sift(store, sieve, history["identity"])] if sieve else history
        )
    elif sieve is None:
        yield Contribution(source, buckets, load_tables(store, record.file)["rows"])
    elif (passes := sift(store, sieve, _identities(store, record))).any():
        yield Contribution(source, buckets, load_tables(store, record.file)["rows"].filter(passes))


def _identities(store: Store, record: RowsRecord) -> Hashes:
    return values(load_tables(store, record.file, ["identity"])["rows"]["identity"])
