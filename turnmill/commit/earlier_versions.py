"""Retiring the committed episodes that new rows have changed, so that appends equal one run.

A conversation that gains rows is stored again, and gives episodes from its first changed turn on. Its earlier
versions lose theirs from that turn on: a turn that was cut, or all that follows a late utterance. They lose
them all if the whole proves to be a near leak or to hold a protected item, as they would in one run.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from turnmill.arrays import Flags, Ints, Records, records, run_sums, values
from turnmill.blocks import Earlier, stacked, with_columns
from turnmill.commit.filtering import StoredBlock, stored_blocks
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.overlap.drops import drops_of_stages, usable
from turnmill.store.blocks import COUNT_COLUMNS, load_block, load_tables, save_outcomes
from turnmill.store.catalog import BlockRecord, StoredFile
from turnmill.store.folder import STAGING, Draft, Store
from turnmill.store.retiring import retire
from turnmill.store.tables import encode_tables

# A conversation that was stored again, and how many of its first turns are as they were.
EXTENSION = np.dtype([("identity", "<u8"), ("unchanged", "<i8")])
# These say why a whole conversation is out, which its later versions go by, or the turn is out already.
_LASTING = (Outcome.CONTEXT, Outcome.OVER_BUDGET, Outcome.PROTECTED, Outcome.RETIRED, Outcome.ERASED)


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


class SupersedeTask(NamedTuple):
    store: Store
    number: int
    record: BlockRecord
    extensions: StoredFile
    commit: int


def plan_superseding(draft: Draft) -> Iterator[SupersedeTask]:
    if not draft.extensions:
        return
    store = draft.store
    extensions = np.sort(
        np.frombuffer(b"".join(map(store.get, draft.extensions)), EXTENSION), order="identity"
    )
    stored = store.put(f"{STAGING}/extensions-", extensions.tobytes(), ".bin")
    for number, record in enumerate(draft.catalog.blocks):
        if record.is_gathered and not draft.is_new(record):
            yield SupersedeTask(store, number, record, stored, draft.catalog.commit)


def supersede(task: SupersedeTask) -> tuple[int, BlockRecord]:
    store, number, record, stored, commit = task
    block, extensions = load_block(store, record, ["identity"]), np.frombuffer(store.get(stored), EXTENSION)
    identities = block.per_conversation("identity")
    found = extensions.take(np.searchsorted(extensions["identity"], identities), mode="clip")
    is_extended = (found["identity"] == identities)[block.owner]
    changed = is_extended & (block.position >= found["unchanged"][block.owner]) & block.is_valid()
    if not changed.any():
        return number, record
    record, block = retire(record, load_block(store, record, COUNT_COLUMNS), changed, commit)
    outcomes = np.where(changed & ~block.has_outcome(*_LASTING), Outcome.REPLACED, block.per_turn("outcome"))
    block = block.with_outcomes(outcomes.astype(np.uint8), block.turns["duplicate_of"]).valid_only(~changed)
    return number, save_outcomes(store, record, block)


# For each verdict, the notes that give its reason, and the outcomes that show it.
_VERDICTS = {
    "leak": (("like", "similarity"), (Outcome.LEAK,)),
    "protected": (("holds",), (Outcome.PROTECTED, Outcome.RETIRED)),
}
_COLUMNS = ("identity", "like", "similarity", "holds")


@dataclass(frozen=True, kw_only=True)
class StageTask(StoredBlock):
    verdicts: StoredFile  # a table for each kind, by identity, with the latest stage first

    def run(self) -> BlockRecord:
        task = self
        for kind, verdicts in load_tables(self.store, self.verdicts).items():
            block = load_block(self.store, task.record, _COLUMNS)
            identities, own = values(verdicts["identity"]), block.per_conversation("identity")
            found = np.searchsorted(identities, own).clip(max=len(identities) - 1)
            is_earlier = (identities[found] == own) & (_turns(block) <= values(verdicts["turns"])[found])
            is_open = usable(block) & ~(_has_note(block, "like") & (kind == "leak"))
            if len(rows := np.flatnonzero(is_earlier & is_open)):
                drops, notes = drops_of_stages(block, self.info, rows, verdicts.take(found[rows]))
                task = replace(task, record=task.apply(drops, **notes))
        return task.record


def plan_stages(draft: Draft) -> Iterator[StageTask]:
    blocks = [each for each in stored_blocks(draft) if each.record.is_gathered and draft.has_new_data]
    tables = {}
    for kind in _VERDICTS:
        if found := [table for each in blocks for table in _verdicts(each, kind)]:
            tables[kind] = stacked(found).sort_by([("identity", "ascending"), ("turns", "descending")])
    if tables:
        stored = draft.store.put(f"{STAGING}/verdicts-", encode_tables(tables), ".arrow")
        yield from (StageTask(**vars(each), verdicts=stored) for each in blocks)


def _verdicts(stored: StoredBlock, kind: str) -> Iterator[pa.Table]:
    notes, outcomes = _VERDICTS[kind]
    if any(each.label in tally.outcomes for tally in stored.record.tallies for each in outcomes):
        block = load_block(stored.store, stored.record, _COLUMNS)
        chosen = _has_note(block, notes[0]) & _has_note(block, "identity") & block.owns(*outcomes)
        if chosen.any():
            table = with_columns(block.conversations.select(["identity", *notes]), turns=_turns(block))
            yield table.filter(chosen)


def _turns(block: Episodes) -> Ints:
    """How many still stand. A later stage has no fewer than an earlier one."""
    return run_sums(block.is_valid(), block.offsets)


def _has_note(block: Episodes, column: str) -> Flags:
    heads = block.conversations
    return (
        values(heads[column].is_valid()) if column in heads.column_names else np.zeros(len(block), np.bool_)
    )
