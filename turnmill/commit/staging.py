"""Putting freshly read blocks on storage, with receipts that spare a rerun from reading them again."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from turnmill.cleaning.gather import stamp_rows
from turnmill.config import Source
from turnmill.core.arrays import Records, records
from turnmill.core.blocks import FIELD_PREFIX, TURN_SCHEMA, Conversations, Earlier, Place, Rows, with_columns
from turnmill.core.errors import Damaged
from turnmill.core.ledger import Ledger, Reject, RemovedCall, encode_rejects
from turnmill.dataset.blocks import save_block
from turnmill.dataset.catalog import BlockRecord, FeedbackRecord, RowsRecord, SourceRecord, StoredFile
from turnmill.dataset.checksums import is_seal_broken, sealed
from turnmill.dataset.feedback import save_feedback
from turnmill.dataset.folder import STAGING, Store
from turnmill.dataset.recipe import Recipe
from turnmill.dataset.tables import encode_tables
from turnmill.episodes.block import Episodes
from turnmill.reading.problems import Reason
from turnmill.reading.settings import Speakers, speakers_in

EXAMPLES = 3
_MALFORMED = {reason.value for reason in Reason} - {Reason.MEDIA.value}
# A conversation that was stored again, and how many of its first turns are as they were.
EXTENSION = np.dtype([("identity", "<u8"), ("unchanged", "<i8")])


class Receipt(msgspec.Struct, frozen=True):
    """What one block added to the store."""

    place: Place
    source: str
    account: SourceRecord
    rejects: StoredFile | None
    malformed: tuple[Reject, ...]  # the first few of each shard, for an error message
    recipe: Recipe | None = None  # that made its blocks
    blocks: tuple[BlockRecord, ...] = ()
    rows: RowsRecord | None = None
    feedback: FeedbackRecord | None = None
    extensions: StoredFile | None = None
    retracted: tuple[tuple[str, int], ...] = ()
    removed: tuple[int, ...] = ()
    removed_calls: tuple[RemovedCall, ...] = ()
    records_by_shard: tuple[tuple[str, int], ...] = ()
    malformed_by_shard: tuple[tuple[str, int], ...] = ()
    speakers: Speakers = msgspec.field(default_factory=Speakers)
    passed_as: tuple[str, ...] = ()  # as in the block
    stands_for: tuple[str, ...] = ()


def stage_episodes(block: Episodes, store: Store, commit: int) -> Receipt:
    block, extensions = _extensions_in(block)
    validation = block.per_conversation("validation")
    blocks = tuple(
        save_block(store, block.select(chosen), split, commit)
        for split, chosen in (("train", ~validation), ("validation", validation))
        if chosen.any()
    )
    source = block.origin or Source(path=("",), name=block.source)
    listed = store.put(f"{STAGING}/extensions-", extensions.tobytes(), ".bin") if len(extensions) else None
    return _receipt(
        store,
        block,
        source,
        block.turns,
        recipe=Recipe.of_block(block),
        blocks=blocks,
        extensions=listed,
        passed_as=block.passed_as,
        stands_for=block.stands_for,
    )


def stage_rows(rows: Rows, source: Source, store: Store, commit: int) -> Receipt:
    table = stamp_rows(rows, source, commit)
    record = save_rows(store, table, source.name, commit) if len(table) else None
    return _receipt(store, rows, source, table, rows=record)


def stage_feedback(rows: Rows, source: Source, store: Store, commit: int) -> Receipt:
    """Its counts stay with its file, since a source that has counts is taken to have been read."""
    record = save_feedback(store, rows.table, source.name, commit, rows.ledger.counts)
    rows = dataclasses.replace(rows, ledger=Ledger(rejects=rows.ledger.rejects))
    return _receipt(store, rows, source, TURN_SCHEMA.empty_table(), feedback=record)


def save_rows(store: Store, table: pa.Table, source: str, commit: int) -> RowsRecord:
    return RowsRecord(
        source, commit, table.nbytes, store.put("store/rows/", encode_tables({"rows": table}), ".arrow")
    )


def finished_receipts(store: Store, part_name: str) -> list[Receipt]:
    """The receipts of a part, if an earlier run staged all of it."""
    receipts: list[Receipt] = []
    while not (receipts and receipts[-1].place.is_last):
        data = store.find(_receipt_path(part_name, len(receipts)))
        if data is None or (receipt := _intact_receipt(store, data)) is None:
            return []
        receipts.append(receipt)
    return receipts


def _intact_receipt(store: Store, data: bytes) -> Receipt | None:
    """The receipt, or None if it or its files were damaged. Its part is then read again."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError, Damaged):
        if not is_seal_broken(data):
            receipt = msgspec.json.decode(data, type=Receipt)
            files = (receipt.rejects, *(each.file for each in (receipt.rows, receipt.feedback) if each))
            for stored in (*filter(None, files), *(each.conversations for each in receipt.blocks)):
                store.get(stored)
            return receipt
    return None


def discard_receipts(store: Store, receipts: Iterable[Receipt]) -> None:
    store.files.delete(store.path(_receipt_path(each.place.part_name, each.place.block)) for each in receipts)


def _extensions_in(block: Episodes) -> tuple[Episodes, Records]:
    """The block as it is to be stored, and its EXTENSIONs. One that a step has dropped has no turn left."""
    unchanged = np.zeros(len(block), np.int64)
    committed = np.flatnonzero(block.per_turn("committed"))
    np.maximum.at(unchanged, block.owner[committed], block.position[committed] + 1)
    extensions = records(EXTENSION, identity=np.sort(np.array(block.ledger.extended, np.uint64)))
    earlier = block.per_conversation("earlier")
    is_known = (earlier != Earlier.UNSEEN) & np.isin(
        block.per_conversation("identity"), extensions["identity"]
    )
    places = np.searchsorted(extensions["identity"], block.per_conversation("identity")[is_known])
    extensions["unchanged"][places] = unchanged[is_known]
    if "kept_from" not in block.conversations.column_names:
        return block, extensions
    # It counts among the conversations in training here, if no earlier version keeps an episode.
    takes_over = (earlier == Earlier.TRAINED_ON) & (block.per_conversation("kept_from") >= unchanged)
    heads = with_columns(
        block.conversations, earlier=np.where(takes_over, np.int8(Earlier.ADMITTED), earlier)
    )
    return dataclasses.replace(block, conversations=heads.drop_columns("kept_from")), extensions


def _receipt(
    store: Store, block: Conversations | Rows, source: Source, turns: pa.Table, **stored: Any
) -> Receipt:
    rejects = block.ledger.rejects
    found = {
        name.removeprefix(FIELD_PREFIX): turns[name].null_count < len(turns)
        for name in turns.column_names
        if name.startswith(FIELD_PREFIX)
    } | dict.fromkeys(block.ledger.found_fields, True)
    reasons = Counter(reject.reason for reject in rejects)
    malformed: dict[str, list[Reject]] = defaultdict(list)
    for each in rejects:
        if each.reason in _MALFORMED:
            malformed[each.shard].append(each)
    # A shell may have expanded the path into thousands, which no receipt needs.
    settings = source.model_copy(update={"path": source.path[:1]}).recorded()
    receipt = Receipt(
        place=block.place,
        source=source.name,
        account=SourceRecord(
            settings, found, dict(block.ledger.counts), dict(reasons), readings=block.ledger.readings
        ),
        rejects=store.put(f"{STAGING}/rejects-", encode_rejects(source.name, rejects), ".jsonl")
        if rejects
        else None,
        malformed=tuple(each._replace(record="") for some in malformed.values() for each in some[:EXAMPLES]),
        retracted=block.ledger.retracted,
        removed=block.ledger.removed,
        removed_calls=block.ledger.removed_calls,
        records_by_shard=block.ledger.records,
        malformed_by_shard=tuple((shard, len(some)) for shard, some in malformed.items()),
        speakers=speakers_in(turns, source),
        **stored,
    )
    if block.place.part_name:
        path = _receipt_path(block.place.part_name, block.place.block)
        store.files.write(store.path(path), sealed(receipt), syncs_folder=False)
    return receipt


def _receipt_path(part_name: str, block: int) -> str:
    return f"{STAGING}/receipt-{block}-{part_name}.json"
