"""Bringing back the episodes that were dropped only because of others, which a commit has now taken out.

Validation has no ids to keep, so there they are judged again in place. A training episode needs a new id at
the end, so its conversation is copied to a new block, which then meets the same filters as any other.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from turnmill.arrays import Flags, Hashes, Ints, Records, changes, records, run_ranks
from turnmill.blocks import Earlier, with_columns
from turnmill.commit.filtering import StoredBlock, stored_blocks
from turnmill.dedupe.duplicates import OPENING_COLUMNS, opens_training
from turnmill.dedupe.filter import BlockInfo, by_block, rows_of
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.fingerprints import openings
from turnmill.overlap.drops import usable
from turnmill.store.blocks import COUNT_COLUMNS, load_block, save_block, save_outcomes
from turnmill.store.catalog import BlockRecord, StoredFile
from turnmill.store.folder import STAGING, Draft

# An episode that could take a place which has come free, or that `holds` it still. `room` is how many can.
CLAIM = np.dtype([("key", "<u8"), ("place", "<u8"), ("room", "<i8"), ("holds", "?")])

_COLUMNS = ("key", "similarity", *OPENING_COLUMNS, *COUNT_COLUMNS)
# The outcomes of an episode that others may have been dropped for.
_STANDING = (Outcome.KEPT, Outcome.CAPPED, Outcome.LEAK, Outcome.NEAR_DUPLICATE)

Reopened = tuple[int, BlockRecord, Records]  # a block's number, its new record, and its CLAIMs
Copied = tuple[int, BlockRecord, BlockRecord]  # the last is the block of copies


class Readmission(NamedTuple):
    draft: Draft
    tasks: list[Callable[[], Copied]]


def plan_reopening(draft: Draft, will_compare: bool = False) -> Iterator[Callable[[], Reopened]]:
    """Every committed block, if some of them have lost episodes since the draft was begun.

    With `will_compare`, alike conversations have yet to be looked for.
    """
    store, blocks = draft.store, [each for each in stored_blocks(draft) if not draft.is_new(each.record)]
    is_capped = bool(draft.catalog.settings.max_per_continuation)
    freed = [
        _freed(load_block(store, before, _COLUMNS), now.load(_COLUMNS), before.split, is_capped)
        for before, now in zip(draft.committed, blocks, strict=True)
        if (before.conversations, before.outcomes) != (now.record.conversations, now.record.outcomes)
    ]
    if any(map(len, freed)):
        stored = store.put(f"{STAGING}/freed-", np.sort(np.concatenate(freed)).tobytes(), ".bin")
        yield from (partial(_reopen, each, stored, will_compare) for each in blocks)


def with_reopened(draft: Draft, results: list[Reopened]) -> Draft:
    """The filters that follow take the blocks which changed for new ones."""
    changed = {number: record for number, record, _ in results if record != draft.catalog.blocks[number]}
    reopened = draft.reopened | {record.conversations for record in changed.values()}
    return draft.with_blocks(changed.items())._replace(reopened=reopened)


def plan_copies(draft: Draft, results: list[Reopened]) -> Readmission:
    draft = with_reopened(draft, results)
    blocks = list(stored_blocks(draft))
    won = _winners(np.concatenate([np.zeros(0, CLAIM), *(claims for *_, claims in results)]))
    # Committed training episodes must not be taken for new ones by a cap.
    held_out = {record.conversations for record in draft.catalog.blocks_of("validation")}
    return Readmission(
        draft._replace(reopened=draft.reopened & held_out),
        [partial(_copy, blocks[number], rows_of(some)) for number, some in by_block(won[~won["holds"]])],
    )


def with_copies(readmission: Readmission, results: list[Copied]) -> Draft:
    """The copies were read before the commit's new conversations, so they go ahead of those."""
    draft = readmission.draft.with_blocks((number, record) for number, record, _ in results)
    blocks = draft.catalog.blocks
    end = sum(record.split == "train" and not draft.is_new(record) for record in blocks)
    copies = (copy for *_, copy in sorted(results, key=lambda result: result[0]))
    return draft.having(blocks=(*blocks[:end], *copies, *blocks[end:]))._replace(committed=())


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


def _reopen(stored: StoredBlock, freed_file: StoredFile, will_compare: bool) -> Reopened:
    """Take back the block's drops that rested on what was freed, where that needs no new id."""
    block, freed = stored.load(_COLUMNS), np.frombuffer(stored.store.get(freed_file), np.uint64)
    record, outcomes = stored.record, block.per_turn("outcome").copy()
    is_validation = record.split == "validation"
    if will_compare and block.is_set("like").any():
        is_orphan = np.isin(block.per_conversation("like"), freed)
        is_orphan &= block.owns(Outcome.NEAR_DUPLICATE, Outcome.LEAK) & ~block.owns(Outcome.RETIRED)
        block = _without_notes(block, is_orphan)
        # As duplicates they stay out of training, until they prove to be the first of their kind.
        orphaned = is_orphan[block.owner] & block.has_outcome(Outcome.NEAR_DUPLICATE, Outcome.LEAK)
        outcomes[orphaned] = Outcome.KEPT if is_validation else Outcome.DUPLICATE
    if is_validation:
        hashes = block.per_turn("key"), openings(block, block.per_turn("digest"))
        is_free = np.isin(hashes, freed).any(axis=0) & ~block.is_set("like")[block.owner]
        outcomes[is_free & block.has_outcome(Outcome.LEAK, Outcome.DUPLICATE)] = Outcome.KEPT
    if not np.array_equal(outcomes, block.per_turn("outcome")):
        block = block.with_outcomes(outcomes, block.turns["duplicate_of"])
        record = save_outcomes(stored.store, record, block)
    claims = np.zeros(0, CLAIM) if is_validation else _claims(block, stored.info, freed)
    return stored.info.number, record, claims


def _without_notes(block: Episodes, chosen: Flags) -> Episodes:
    others = pa.array(np.arange(len(block)), mask=chosen)
    notes = {name: block.conversations[name].take(others) for name in ("like", "similarity")}
    return replace(block, conversations=with_columns(block.conversations, **notes))


def _claims(block: Episodes, info: BlockInfo, freed: Hashes) -> Records:
    """A duplicate waits for its fingerprint, and a capped episode for its continuation."""
    equal, capped = block.rows(Outcome.KEPT, Outcome.CAPPED, Outcome.DUPLICATE), block.rows(Outcome.CAPPED)
    keys = np.concatenate([block.per_turn("key")[equal], block.per_turn("digest")[capped]])
    times = np.searchsorted(freed, keys, "right") - np.searchsorted(freed, keys)
    claims = records(CLAIM, key=keys, place=info.places(np.concatenate([equal, capped])), room=times)
    claims["room"][: len(equal)] = 1
    claims["holds"][: len(equal)] = block.has_outcome(Outcome.KEPT, Outcome.CAPPED)[equal]
    return _winners(claims[times > 0])


def _winners(claims: Records) -> Records:
    """For each key as many as there is room for: any that holds it, and then in reading order."""
    claims = claims.take(np.lexsort((claims["place"], ~claims["holds"], claims["key"])))
    winners: Records = claims[run_ranks(changes(claims["key"])) < claims["room"]]
    return winners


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
        save_outcomes(stored.store, stored.record, block.with_outcomes(left, block.turns["duplicate_of"])),
        save_block(stored.store, copy.select(copy.owns(Outcome.KEPT)), "train", stored.commit),
    )
