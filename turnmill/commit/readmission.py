"""Bringing back the episodes that were dropped only because of others, which a commit has now taken out.

Validation has no ids to keep, so there they are judged again in place. A training episode needs a new id at
the end, so its conversation is copied to a new block, which then meets the same filters as any other.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.commit.filtering import StoredBlock, stored_blocks
from turnmill.core.arrays import Flags, Hashes, Ints, Records, changes, records, run_ranks, whole
from turnmill.core.blocks import Earlier, with_columns
from turnmill.core.fingerprints import openings
from turnmill.dataset.blocks import COUNT_COLUMNS, load_block, save_block, save_outcomes
from turnmill.dataset.catalog import BlockRecord, StoredFile
from turnmill.dataset.folder import STAGING, Draft
from turnmill.dedupe.duplicates import OPENING_COLUMNS, opens_training
from turnmill.dedupe.filter import BlockInfo, by_block, rows_of, usable
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome

# An episode that could take a place which has come free, or that `has_it` still. `room` is how many can.
APPLICANT = np.dtype([("key", "<u8"), ("place", "<u8"), ("room", "<i8"), ("has_it", "?")])

_COLUMNS = ("key", "similarity", *OPENING_COLUMNS, *COUNT_COLUMNS)
# The outcomes of an episode that others may have been dropped for.
_STANDING = (Outcome.KEPT, Outcome.CAPPED, Outcome.LEAK, Outcome.NEAR_DUPLICATE)

Reopened = tuple[int, BlockRecord, Records]  # a block's number, its new record, and its APPLICANTs
Copied = tuple[int, BlockRecord, BlockRecord]  # the last is the block of copies


def plan_reopening(draft: Draft, will_compare: bool = False) -> Iterator[Callable[[], Reopened]]:
    """Every committed block, if some of them have lost episodes since the draft was begun.

    With `will_compare`, alike conversations have yet to be looked for.
    """
    store, blocks = draft.store, [each for each in stored_blocks(draft) if not draft.is_new(each.record)]
    is_capped = bool(draft.catalog.settings.max_per_continuation)
    lost = [
        _lost_hashes(load_block(store, before, _COLUMNS), now.load(_COLUMNS), before.split, is_capped)
        for before, now in zip(draft.committed, blocks, strict=True)
        if (before.conversations, before.outcomes) != (now.record.conversations, now.record.outcomes)
    ]
    if any(map(len, lost)):
        stored = store.put(f"{STAGING}/lost-", np.sort(np.concatenate(lost)).tobytes(), ".bin")
        yield from (partial(_reopen, each, stored, will_compare) for each in blocks)


def with_reopened(draft: Draft, results: list[Reopened]) -> Draft:
    """The filters that follow take the blocks which changed for new ones."""
    changed = {number: record for number, record, _ in results if record != draft.catalog.blocks[number]}
    reopened = draft.reopened | {record.conversations for record in changed.values()}
    return draft.with_blocks(changed.items())._replace(reopened=reopened)


def plan_copies(draft: Draft, results: list[Reopened]) -> Iterator[Callable[[], Copied]]:
    blocks = list(stored_blocks(draft))
    admitted = _admitted(np.concatenate([np.zeros(0, APPLICANT), *(each for *_, each in results)]))
    for number, some in by_block(admitted[~admitted["has_it"]]):
        yield partial(_copy, blocks[number], rows_of(some))


def with_copies(draft: Draft, results: list[Copied]) -> Draft:
    """The copies were read before the commit's new conversations, so they go ahead of those."""
    blocks = draft.with_blocks((number, record) for number, record, _ in results).catalog.blocks
    end = sum(record.split == "train" and not draft.is_new(record) for record in blocks)
    copies = (copy for *_, copy in sorted(results, key=lambda result: result[0]))
    # Committed training episodes must not be taken for new ones by a cap.
    reopened = draft.reopened & {record.conversations for record in draft.catalog.blocks_of("validation")}
    return draft.having(blocks=(*blocks[:end], *copies, *blocks[end:]))._replace(
        committed=(), reopened=reopened
    )


def _lost_hashes(before: Episodes, after: Episodes, split: str, is_capped: bool) -> Hashes:
    """The hashes for which the block no longer keeps others out: of episodes, openings and continuations."""
    is_lost = before.has_outcome(*_STANDING) & (after.per_turn("outcome") != before.per_turn("outcome"))
    digests = before.per_turn("digest")
    prefixes = openings(before, digests)
    # Near-duplicates name the whole conversation that they are like, which is its last opening.
    # That one may have been retired as a near-duplicate itself, before it was erased.
    is_gone = (usable(before) & ~usable(after)) | (after.owns(Outcome.ERASED) & ~before.owns(Outcome.ERASED))
    contents = prefixes[before.offsets[1:] - 1][is_gone]
    lost = [before.per_turn("key")[is_lost], contents]
    if split == "train":
        lost.append(prefixes[opens_training(before) & ~opens_training(after)])
        lost.append(digests[is_lost & before.has_outcome(Outcome.KEPT) & is_capped])
    return np.concatenate(lost)


def _reopen(stored: StoredBlock, listed: StoredFile, will_compare: bool) -> Reopened:
    """Take back the block's drops that rested on what other blocks have lost, where that needs no new id."""
    block, lost = stored.load(_COLUMNS), np.frombuffer(stored.store.get(listed), np.uint64)
    record, outcomes = stored.record, block.per_turn("outcome").copy()
    is_validation = record.split == "validation"
    if will_compare and block.is_set("like").any():
        is_orphan = np.isin(block.per_conversation("like"), lost)
        is_orphan &= block.owns(Outcome.NEAR_DUPLICATE, Outcome.LEAK) & ~block.owns(Outcome.RETIRED)
        block = _without_notes(block, is_orphan)
        # As duplicates they stay out of training, until they prove to be the first of their kind.
        orphaned = is_orphan[block.owner] & block.has_outcome(Outcome.NEAR_DUPLICATE, Outcome.LEAK)
        outcomes[orphaned] = Outcome.KEPT if is_validation else Outcome.DUPLICATE
    if is_validation:
        hashes = block.per_turn("key"), openings(block, block.per_turn("digest"))
        is_free = np.isin(hashes, lost).any(axis=0) & ~block.is_set("like")[block.owner]
        outcomes[is_free & block.has_outcome(Outcome.LEAK, Outcome.DUPLICATE)] = Outcome.KEPT
    if not np.array_equal(outcomes, block.per_turn("outcome")):
        block = block.with_outcomes(outcomes, _duplicate_of(block, outcomes == Outcome.DUPLICATE))
        record = save_outcomes(stored.store, record, block)
    applicants = np.zeros(0, APPLICANT) if is_validation else _applicants(block, stored.info, lost)
    return stored.info.number, record, applicants


def _duplicate_of(block: Episodes, is_duplicate: Flags) -> pa.Array:
    """Every duplicate names a source. One that was a near-duplicate before names its own."""
    known = block.turns["duplicate_of"].cast(pa.string())
    own = block.conversations["source"].cast(pa.string()).take(pa.array(block.owner, mask=~is_duplicate))
    return whole(pc.coalesce(known, own)).dictionary_encode()


def _without_notes(block: Episodes, chosen: Flags) -> Episodes:
    others = pa.array(np.arange(len(block)), mask=chosen)
    notes = {name: block.conversations[name].take(others) for name in ("like", "similarity")}
    return replace(block, conversations=with_columns(block.conversations, **notes))


def _applicants(block: Episodes, info: BlockInfo, lost: Hashes) -> Records:
    """A duplicate waits for its fingerprint, and a capped episode for its continuation."""
    equal, capped = block.rows(Outcome.KEPT, Outcome.CAPPED, Outcome.DUPLICATE), block.rows(Outcome.CAPPED)
    keys = np.concatenate([block.per_turn("key")[equal], block.per_turn("digest")[capped]])
    times = np.searchsorted(lost, keys, "right") - np.searchsorted(lost, keys)
    applicants = records(APPLICANT, key=keys, place=info.places(np.concatenate([equal, capped])), room=times)
    applicants["room"][: len(equal)] = 1
    applicants["has_it"][: len(equal)] = block.has_outcome(Outcome.KEPT, Outcome.CAPPED)[equal]
    return _admitted(applicants[times > 0])


def _admitted(applicants: Records) -> Records:
    """For each key as many as there is room for: any that has it, and then in reading order."""
    applicants = applicants.take(np.lexsort((applicants["place"], ~applicants["has_it"], applicants["key"])))
    admitted: Records = applicants[run_ranks(changes(applicants["key"])) < applicants["room"]]
    return admitted


def _copy(stored: StoredBlock, turns: Ints) -> Copied:
    """Move the episodes that end in these turns to a new block."""
    block = stored.load()
    left, moved = block.per_turn("outcome").copy(), np.zeros(block.turns.num_rows, np.uint8)
    left[turns], moved[turns] = Outcome.REPLACED, Outcome.KEPT
    is_counted = block.owns(Outcome.KEPT) | (block.per_conversation("earlier") == Earlier.TRAINED_ON)
    is_counted |= block.owns(Outcome.REPLACED) & ~block.is_set("identity")
    earlier = np.where(is_counted, Earlier.TRAINED_ON, Earlier.ADMITTED).astype(np.int8)
    copy = block.with_outcomes(moved, pa.nulls(len(moved), block.turns["duplicate_of"].type))
    copy = replace(
        copy,
        conversations=with_columns(copy.conversations, earlier=earlier, is_copy=np.ones(len(copy), np.bool_)),
        turns=copy.turns.select([name for name in copy.turns.column_names if name != "row"]),
    )
    return (
        stored.info.number,
        save_outcomes(stored.store, stored.record, block.with_outcomes(left)),
        save_block(stored.store, copy.select(copy.owns(Outcome.KEPT)), "train", stored.commit),
    )
