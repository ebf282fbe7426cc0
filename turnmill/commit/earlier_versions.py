"""Retiring the committed episodes that new rows have changed, so that appends equal one run.

A conversation that gains rows is stored again, and gives episodes from its first changed turn on. Its earlier
versions lose theirs from that turn on: a turn that was cut, or all that follows a late utterance. They lose
them all if the whole proves to be a near leak or to hold a protected item, as they would in one run.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from turnmill.commit.filtering import Numbered, StoredBlock, stored_blocks
from turnmill.core.arrays import Ints, Records, records, run_sums, values
from turnmill.core.blocks import Earlier, stacked, with_columns
from turnmill.dataset.blocks import COUNT_COLUMNS, load_tables
from turnmill.dataset.catalog import StoredFile
from turnmill.dataset.folder import STAGING, Draft
from turnmill.dataset.history import superseded
from turnmill.dataset.tables import encode_tables
from turnmill.dedupe.filter import drops_of_stages, usable
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome

# A conversation that was stored again, and how many of its first turns are as they were.
EXTENSION = np.dtype([("identity", "<u8"), ("unchanged", "<i8")])
# For each reason to drop all versions, the notes that give it, and the outcomes that show it.
_REASONS = {
    Outcome.LEAK: (("like", "similarity"), (Outcome.LEAK,)),
    Outcome.PROTECTED: (("holds",), (Outcome.PROTECTED, Outcome.RETIRED)),
}


def extensions_in(block: Episodes) -> tuple[Episodes, Records]:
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
    return replace(block, conversations=heads.drop_columns("kept_from")), extensions


def plan_retiring_changed(draft: Draft) -> Iterator[Callable[[], Numbered]]:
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


def plan_dropping_earlier(draft: Draft, reason: Outcome) -> Iterator[Callable[[], Numbered]]:
    """The tasks get a table of the versions that were dropped, by identity and the latest first."""
    blocks = [each for each in stored_blocks(draft) if each.record.is_gathered and draft.has_new_data]
    if found := [table for each in blocks for table in _dropped_versions(each, reason)]:
        table = stacked(found).sort_by([("identity", "ascending"), ("turns", "descending")])
        listed = draft.store.put(f"{STAGING}/dropped-", encode_tables({"versions": table}), ".arrow")
        yield from (partial(_drop_earlier, each, listed, reason) for each in blocks)


def _dropped_versions(stored: StoredBlock, reason: Outcome) -> Iterator[pa.Table]:
    notes, outcomes = _REASONS[reason]
    if stored.record.has_outcome(*outcomes):
        block = stored.load(("identity", *notes))
        if (chosen := block.is_set(notes[0]) & block.is_set("identity") & block.owns(*outcomes)).any():
            table = with_columns(block.conversations.select(["identity", *notes]), turns=_valid_turns(block))
            yield table.filter(chosen)


def _drop_earlier(stored: StoredBlock, listed: StoredFile, reason: Outcome) -> Numbered:
    (notes, _), dropped = _REASONS[reason], load_tables(stored.store, listed)["versions"]
    block = stored.load(("identity", *notes))
    identities, own = values(dropped["identity"]), block.per_conversation("identity")
    found = np.searchsorted(identities, own).clip(max=len(identities) - 1)
    is_earlier = (identities[found] == own) & (_valid_turns(block) <= values(dropped["turns"])[found])
    if not len(rows := np.flatnonzero(is_earlier & usable(block) & ~block.is_set(notes[0]))):
        return stored.info.number, stored.record
    drops, columns = drops_of_stages(block, stored.info, rows, dropped.take(found[rows]))
    return stored.info.number, stored.apply(drops, **columns)


def _valid_turns(block: Episodes) -> Ints:
    """A later version has no fewer than an earlier one."""
    return run_sums(block.is_valid(), block.offsets)
