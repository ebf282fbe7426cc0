"""Bringing back the episodes that were dropped only because of others, which a commit has now taken out.

Validation has no ids to keep, so there they are judged again in place. A training episode needs a new id at
the end, so its conversation is copied to a new block, which then meets the same filters as any other.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from turnmill.arrays import (
    Flags,
    Hashes,
    Ints,
    Records,
    changes,
    records,
    run_ranks,
    values,
)
from turnmill.blocks import Earlier, with_columns
from turnmill.commit.filtering import stored_blocks
from turnmill.dedupe.duplicates import OPENING_COLUMNS, opens_training
from turnmill.dedupe.filter import BlockInfo, by_block, rows_of
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.fingerprints import openings
from turnmill.overlap.drops import usable
from turnmill.store.blocks import COUNT_COLUMNS, load_block, save_block, save_outcomes
from turnmill.store.catalog import BlockRecord, StoredFile
from turnmill.store.folder import STAGING, Draft, Store

# An episode that could take a place which has come free, or that `holds` it still. `room` is how many can.
CANDIDATE = np.dtype([("key", "<u8"), ("place", "<u8"), ("room", "<i8"), ("holds", "?")])

_COLUMNS = ("key", "similarity", *OPENING_COLUMNS, *COUNT_COLUMNS)
# The outcomes of an episode that others may have been dropped for.
_STANDING = (Outcome.KEPT, Outcome.CAPPED, Outcome.LEAK, Outcome.NEAR_DUPLICATE)


class ReopenTask(NamedTuple):
    store: Store
    record: BlockRecord
    info: BlockInfo
    freed: StoredFile
    will_compare: bool  # alike conversations have yet to be looked for


class Reopened(NamedTuple):
    number: int
    record: BlockRecord
    candidates: Records


class CopyTask(NamedTuple):
    store: Store
    number: int
    record: BlockRecord
    turns: Ints
    commit: int


class Revival(NamedTuple):
    draft: Draft
    tasks: list[CopyTask]


def plan_reopening(draft: Draft, will_compare: bool = False) -> Iterator[ReopenTask]:
    """Every committed block, if some of them have lost episodes since the draft was begun."""
    store, blocks = draft.store, [each for each in stored_blocks(draft) if not draft.is_new(each.record)]
    is_capped = bool(draft.catalog.settings.max_per_continuation)
    freed = [
        _freed(
            load_block(store, before, _COLUMNS),
            load_block(store, now.record, _COLUMNS),
            before.split,
            is_capped,
        )
        for before, now in zip(draft.committed, blocks, strict=True)
        if (before.conversations, before.outcomes) != (now.record.conversations, now.record.outcomes)
    ]
    if any(map(len, freed)):
        stored = store.put(f"{STAGING}/freed-", np.sort(np.concatenate(freed)).tobytes(), ".bin")
        yield from (ReopenTask(store, each.record, each.info, stored, will_compare) for each in blocks)


def _freed(before: Episodes, after: Episodes, split: str, is_capped: bool) -> Hashes:
    """The hashes for which the block no longer keeps others out: of episodes, openings and continuations."""
    lost = before.has_outcome(*_STANDING) & (after.per_turn("outcome") != before.per_turn("outcome"))
    digests = before.per_turn("digest")
    prefixes = openings(before, digests)
    # Near-duplicates name the whole conversation that they are like, which is its last opening.
    contents = prefixes[before.offsets[1:] - 1][usable(before) & ~usable(after)]
    freed = [before.per_turn("key")[lost], contents]
    if split == "train":
        freed.append(prefixes[opens_training(before) & ~opens_training(after)])
        freed.append(digests[lost & before.has_outcome(Outcome.KEPT) & is_capped])
    return np.concatenate(freed)


def reopen(task: ReopenTask) -> Reopened:
    """Take back the block's drops that rested on what was freed, where that needs no new id."""
    store, record, info, stored, will_compare = task
    block, freed = load_block(store, record, _COLUMNS), np.frombuffer(store.get(stored), np.uint64)
    outcomes, is_validation = block.per_turn("outcome").copy(), record.split == "validation"
    is_alike = np.zeros(len(block), np.bool_)
    if "like" in block.conversations.column_names:
        is_orphan = np.isin(block.per_conversation("like"), freed) & will_compare
        is_orphan &= block.owns(Outcome.NEAR_DUPLICATE, Outcome.LEAK) & ~block.owns(Outcome.RETIRED)
        block = _without_notes(block, is_orphan)
        is_alike = values(block.conversations["like"].is_valid())
        # As duplicates they stay out of training, until they prove to be the first of their kind.
        orphaned = is_orphan[block.owner] & block.has_outcome(Outcome.NEAR_DUPLICATE, Outcome.LEAK)
        outcomes[orphaned] = Outcome.KEPT if is_validation else Outcome.DUPLICATE
    if is_validation:
        hashes = block.per_turn("key"), openings(block, block.per_turn("digest"))
        is_free = np.isin(hashes, freed).any(axis=0) & ~is_alike[block.owner]
        outcomes[is_free & block.has_outcome(Outcome.LEAK, Outcome.DUPLICATE)] = Outcome.KEPT
    if not np.array_equal(outcomes, block.per_turn("outcome")):
        block = block.with_outcomes(outcomes, block.turns["duplicate_of"])
        record = save_outcomes(store, record, block)
    return Reopened(
        info.number, record, np.zeros(0, CANDIDATE) if is_validation else _candidates(block, info, freed)
    )


def with_reopened(draft: Draft, results: list[Reopened]) -> Draft:
    """The filters that follow take the blocks which changed for new ones."""
    changed = {
        each.number: each.record for each in results if each.record != draft.catalog.blocks[each.number]
    }
    return draft.with_blocks(changed.items())._replace(
        reopened=draft.reopened | {record.conversations for record in changed.values()}
    )


def plan_revival(draft: Draft, results: list[Reopened]) -> Revival:
    draft = with_reopened(draft, results)
    blocks, commit = draft.catalog.blocks, draft.catalog.commit
    first = _first(np.concatenate([np.zeros(0, CANDIDATE), *(each.candidates for each in results)]))
    tasks = [
        CopyTask(draft.store, number, blocks[number], rows_of(some), commit)
        for number, some in by_block(first[~first["holds"]])
    ]
    # Committed training episodes must not be taken for new ones by a cap.
    held_out = {record.conversations for record in blocks if record.split == "validation"}
    return Revival(draft._replace(reopened=draft.reopened & held_out), tasks)


def copy_revived(task: CopyTask) -> tuple[int, BlockRecord, BlockRecord]:
    """The block's number and new record, and the record of the copies."""
    store, number, record, turns, commit = task
    block = load_block(store, record)
    outcomes, revived = block.per_turn("outcome").copy(), np.zeros(block.turns.num_rows, np.uint8)
    outcomes[turns], revived[turns] = Outcome.REPLACED, Outcome.KEPT
    is_counted = block.owns(Outcome.KEPT) | (block.per_conversation("earlier") == Earlier.TRAINED_ON)
    is_counted |= block.owns(Outcome.REPLACED) & ~values(block.conversations["identity"].is_valid())
    earlier = np.where(is_counted, Earlier.TRAINED_ON, Earlier.ADMITTED).astype(np.int8)
    copy = replace(
        block.with_outcomes(revived, pa.nulls(len(revived), block.turns["duplicate_of"].type)),
        conversations=with_columns(
            block.conversations, earlier=earlier, is_copy=np.ones(len(block), np.bool_)
        ),
    )
    copy = replace(copy, turns=copy.turns.drop_columns(["row"] * ("row" in copy.turns.column_names)))
    return (
        number,
        save_outcomes(store, record, block.with_outcomes(outcomes, block.turns["duplicate_of"])),
        save_block(store, copy.select(copy.owns(Outcome.KEPT)), "train", commit),
    )


def with_copies(revival: Revival, results: list[tuple[int, BlockRecord, BlockRecord]]) -> Draft:
    """The copies were read before the commit's new conversations, so they go ahead of those."""
    draft = revival.draft.with_blocks((number, record) for number, record, _ in results)
    blocks = draft.catalog.blocks
    end = sum(record.split == "train" and not draft.is_new(record) for record in blocks)
    copies = (copy for _, _, copy in sorted(results, key=lambda result: result[0]))
    return draft.having(blocks=(*blocks[:end], *copies, *blocks[end:]))._replace(committed=())


def _without_notes(block: Episodes, chosen: Flags) -> Episodes:
    others = pa.array(np.arange(len(block)), mask=chosen)
    notes = {name: block.conversations[name].take(others) for name in ("like", "similarity")}
    return replace(block, conversations=with_columns(block.conversations, **notes))


def _candidates(block: Episodes, info: BlockInfo, freed: Hashes) -> Records:
    """A duplicate waits for its fingerprint, and a capped episode for its continuation."""
    equal, capped = block.rows(Outcome.KEPT, Outcome.CAPPED, Outcome.DUPLICATE), block.rows(Outcome.CAPPED)
    keys = np.concatenate([block.per_turn("key")[equal], block.per_turn("digest")[capped]])
    times = np.searchsorted(freed, keys, "right") - np.searchsorted(freed, keys)
    candidates = records(CANDIDATE, key=keys, place=info.places(np.concatenate([equal, capped])), room=times)
    candidates["room"][: len(equal)] = 1
    candidates["holds"][: len(equal)] = ~block.has_outcome(Outcome.DUPLICATE)[equal]
    return _first(candidates[times > 0])


def _first(candidates: Records) -> Records:
    """For each key as many as there is room for: any that holds it, and then in reading order."""
    candidates = candidates.take(np.lexsort((candidates["place"], ~candidates["holds"], candidates["key"])))
    first: Records = candidates[run_ranks(changes(candidates["key"])) < candidates["room"]]
    return first
