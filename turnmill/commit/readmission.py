"""What follows for the other episodes when a commit takes some out.

A reply that has become bad takes its equals with it. The episodes that were dropped only because of one that
is lost come back, and then meet the same filters as any new episode. The exception is a validation episode
whose twin was in training, since a model may have seen that twin.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.commit.filtering import Numbered, StoredBlock, stored_blocks
from turnmill.core.arrays import Flags, Hashes, Ints, Records, changes, is_among, records, run_ranks, whole
from turnmill.core.blocks import with_columns
from turnmill.core.fingerprints import openings
from turnmill.dataset.blocks import COUNT_COLUMNS, load_block
from turnmill.dataset.catalog import FORMAT_VERSION, BlockRecord, StoredFile
from turnmill.dataset.folder import STAGING, Draft, Store
from turnmill.dataset.history import Revised, with_revisions
from turnmill.dataset.scan import in_parallel
from turnmill.dataset.shown import SHOWN_COLUMNS, Shown, no_longer_live
from turnmill.dedupe.duplicates import COMPARED, OPENING_COLUMNS, opens_training
from turnmill.dedupe.filter import DROP, BlockInfo, by_block, drops_of_matches, indices_of, usable
from turnmill.dedupe.similarity import MATCH, SKETCH
from turnmill.episodes.block import Episodes, verdicts
from turnmill.episodes.outcomes import Outcome

# A dropped episode whose kept twin has gone, or a twin that `is_kept` still. `room` is how many may be kept.
WAITING = np.dtype([("key", "<u8"), ("place", "<u8"), ("room", "<i8"), ("is_kept", "?")])
_FINGERPRINT = np.dtype([("key", "<u8"), ("check", "<u8")])

_COLUMNS = ("key", "similarity", *OPENING_COLUMNS, *COUNT_COLUMNS)
# The outcomes of an episode that others may have been dropped for.
_STANDING = (*COMPARED, Outcome.NEAR_DUPLICATE)
# The verdicts of an episode that waits for an equal one to go, or to lose its bad rating.
_TWINS = (Outcome.DUPLICATE, Outcome.EQUALS_BAD)

Reopened = tuple[int, BlockRecord, Records]  # a block's number, its new record, and its WAITING episodes


def newly_bad_tasks(draft: Draft) -> Iterator[Callable[[], StoredFile | None]]:
    """Each task lists the fingerprints of a block's episodes that have become bad in this commit."""
    new = ((None, each) for each in draft.catalog.blocks if draft.is_new(each))
    for before, now in (*_changed_blocks(draft), *new):
        if now.has_outcome(Outcome.BAD, Outcome.RETIRED):
            yield partial(_stage_newly_bad, draft.store, before, now)


def with_newly_bad(draft: Draft, listed: list[StoredFile | None]) -> Draft:
    bad = np.unique(np.frombuffer(b"".join(map(draft.store.get, filter(None, listed))), _FINGERPRINT))
    staged = draft.store.put(f"{STAGING}/bad-", bad.tobytes(), ".bin") if len(bad) else None
    return draft._replace(newly_bad=staged)


def equals_of_bad_tasks(draft: Draft) -> Iterator[Callable[[], Numbered]]:
    """Drop the committed episodes that equal a newly bad one, before a cap gives their places to others.

    New blocks are left to `Duplicates`, which holds them against all the bad episodes.
    """
    if staged := draft.newly_bad:
        blocks = (each for each in stored_blocks(draft) if not draft.is_new(each.record))
        yield from (partial(_drop_equals, each, staged) for each in blocks)


def _stage_newly_bad(store: Store, before: BlockRecord | None, now: BlockRecord) -> StoredFile | None:
    block = load_block(store, now, ("key", "check"))
    is_bad = verdicts(block) == Outcome.BAD
    if before:
        is_bad &= verdicts(load_block(store, before, ())) != Outcome.BAD
    found = _fingerprints(block, np.flatnonzero(is_bad))
    return store.put(f"{STAGING}/bad-", found.tobytes(), ".bin") if len(found) else None


def _drop_equals(stored: StoredBlock, staged: StoredFile) -> Numbered:
    block, bad = stored.load(["key"]), np.frombuffer(stored.store.get(staged), _FINGERPRINT)
    turns = np.flatnonzero(block.has_outcome(*COMPARED) & is_among(block.per_turn("key"), bad["key"]))
    if not len(turns):
        return stored.info.number, stored.record
    turns = turns[np.isin(_fingerprints(stored.load(("key", "check")), turns), bad)]
    drops = records(DROP, place=stored.info.places(turns), outcome=Outcome.EQUALS_BAD)
    return stored.info.number, stored.apply(drops)


def _fingerprints(block: Episodes, turns: Ints) -> Records:
    return records(_FINGERPRINT, key=block.per_turn("key")[turns], check=block.per_turn("check")[turns])


def _changed_blocks(draft: Draft) -> list[tuple[BlockRecord, BlockRecord]]:
    """The committed blocks whose outcomes have changed since the draft was begun, as they were and are."""
    blocks = (each for each in draft.catalog.blocks if not draft.is_new(each))
    return [
        (before, now)
        for before, now in zip(draft.committed, blocks, strict=True)
        if (before.conversations, before.outcomes) != (now.conversations, now.outcomes)
    ]


def reopening_tasks(draft: Draft, will_compare: bool = False) -> Iterator[Callable[[], Reopened]]:
    """Every committed block, if some of them have lost episodes that others may have been dropped for.

    With `will_compare`, alike conversations have yet to be looked for.
    """
    store, blocks = draft.store, [each for each in stored_blocks(draft) if not draft.is_new(each.record)]
    is_capped = any(each.record.has_outcome(Outcome.CAPPED) for each in blocks)
    has_alike = any(each.record.has_outcome(Outcome.NEAR_DUPLICATE, Outcome.LEAK) for each in blocks)
    lost_in = partial(_lost_hashes, store, is_capped, has_alike)
    lost = list(in_parallel(lost_in, _changed_blocks(draft), lambda versions: versions[0].weight))
    if any(map(len, lost)):
        stored = store.put(f"{STAGING}/lost-", np.sort(np.concatenate(lost)).tobytes(), ".bin")
        shown = _stage_shown(draft) if draft.catalog.blocks_of("validation") else None
        yield from (partial(_reopen, each, stored, shown, will_compare) for each in blocks)


def with_reopened(draft: Draft, results: list[Reopened]) -> Draft:
    """The filters that follow take the blocks which changed for new ones."""
    changed = {number: record for number, record, _ in results if record != draft.catalog.blocks[number]}
    reopened = draft.reopened | {record.conversations for record in changed.values()}
    admitted = _admitted(np.concatenate([np.zeros(0, WAITING), *(each for *_, each in results)]))
    returning = admitted[~admitted["is_kept"]].tobytes()
    return draft.with_blocks(changed.items())._replace(reopened=reopened, returning=returning)


def copy_tasks(draft: Draft) -> Iterator[Callable[[], Revised]]:
    blocks = list(stored_blocks(draft))
    for number, some in by_block(np.frombuffer(draft.returning, WAITING)):
        yield partial(_bring_back, blocks[number], indices_of(some))


def with_copies(draft: Draft, results: list[Revised]) -> Draft:
    # Committed training episodes must not be taken for new ones by a cap.
    reopened = draft.reopened & {record.conversations for record in draft.catalog.blocks_of("validation")}
    return with_revisions(draft, results)._replace(committed=(), reopened=reopened, returning=b"")


def drop_shown_tasks(draft: Draft, near_duplicates: float | None) -> Iterator[Callable[[], Numbered]]:
    """Hold validation against the training episodes that are no longer live.

    Committed blocks take part too, since format 2 let the twins of such episodes into validation.
    """
    blocks = [each for each in stored_blocks(draft) if each.record.split == "validation" and each.record.kept]
    is_upgrade = draft.has_new_data and draft.catalog.format_version < FORMAT_VERSION
    has_new = any(each.info.is_new for each in stored_blocks(draft))
    if blocks and (is_upgrade or has_new) and (shown := _stage_shown(draft)):
        for each in blocks:
            yield partial(_drop_shown, each, shown, near_duplicates, compares=each.info.is_new or is_upgrade)


def _stage_shown(draft: Draft) -> StoredFile | None:
    shown = no_longer_live(draft.store, draft.catalog)
    return shown.save(draft.store, f"{STAGING}/shown-") if len(shown.hashes) else None


def _drop_shown(
    stored: StoredBlock, staged: StoredFile, near_duplicates: float | None, compares: bool
) -> Numbered:
    block, shown = stored.load(("like", "similarity", *SHOWN_COLUMNS)), Shown.load(stored.store, staged)
    matches = np.zeros(0, MATCH)
    if compares and stored.record.sketches:
        sketches = np.frombuffer(stored.store.get(stored.record.sketches), SKETCH)
        matches = shown.matches(sketches, stored.info.places(np.arange(len(block))), near_duplicates)
    drops, notes = drops_of_matches(block, stored.info, matches)
    leaks = stored.info.places(np.flatnonzero(block.has_outcome(Outcome.KEPT) & shown.gives_away(block)))
    drops = np.concatenate([drops, records(DROP, place=leaks, outcome=Outcome.LEAK)], dtype=DROP)
    return stored.info.number, stored.apply(drops, **notes) if len(drops) else stored.record


def _lost_hashes(
    store: Store, is_capped: bool, has_alike: bool, versions: tuple[BlockRecord, BlockRecord]
) -> Hashes:
    """The hashes for which the block no longer keeps others out: of episodes, openings and continuations."""
    before, after = (load_block(store, each, ("like", "holds")) for each in versions)
    is_train = versions[0].split == "train"
    is_lost = before.has_outcome(*_STANDING) & (after.per_turn("outcome") != before.per_turn("outcome"))
    leaves_cap = is_lost & before.has_outcome(Outcome.KEPT) & (is_train and is_capped)
    # The equals of an episode stay out for as long as one of them is bad.
    is_lost &= ~np.isin(verdicts(after), (Outcome.BAD, Outcome.EQUALS_BAD))
    is_lost |= (verdicts(before) == Outcome.BAD) & (verdicts(after) != Outcome.BAD)
    closes = opens_training(before) & ~opens_training(after) & is_train
    # Near-duplicates name the whole conversation that they are like, which is its last opening.
    # That one may have been retired as a near-duplicate itself, before it was erased.
    is_gone = (usable(before) & ~usable(after)) | (after.owns(Outcome.ERASED) & ~before.owns(Outcome.ERASED))
    closes[before.offsets[1:][is_gone & has_alike] - 1] = True
    if not (is_lost | closes | leaves_cap).any():
        return np.zeros(0, np.uint64)
    block = load_block(store, versions[0], ("key", "digest"))
    keys, digests = block.per_turn("key"), block.per_turn("digest")
    return np.concatenate([keys[is_lost], openings(block, digests)[closes], digests[leaves_cap]])


def _reopen(
    stored: StoredBlock, listed: StoredFile, staged: StoredFile | None, will_compare: bool
) -> Reopened:
    """Take back the block's drops that rested on what other blocks have lost, where that needs no new id."""
    was, lost = stored.load(_COLUMNS), np.frombuffer(stored.store.get(listed), np.uint64)
    block, record, outcomes = was, stored.record, was.per_turn("outcome").copy()
    is_validation = record.split == "validation"
    shown = Shown.load(stored.store, staged if is_validation else None)
    if will_compare and block.is_set("like").any():
        is_orphan = np.isin(block.per_conversation("like"), np.setdiff1d(lost, shown.sketches["content"]))
        is_orphan &= block.owns(Outcome.NEAR_DUPLICATE, Outcome.LEAK) & ~block.owns(Outcome.RETIRED)
        block = _without_notes(block, is_orphan)
        # As duplicates they stay out of training, until they prove to be the first of their kind.
        orphaned = is_orphan[block.owner] & block.has_outcome(Outcome.NEAR_DUPLICATE, Outcome.LEAK)
        outcomes[orphaned] = Outcome.KEPT if is_validation else Outcome.DUPLICATE
    if is_validation:
        hashes = block.per_turn("key"), openings(block, block.per_turn("digest"))
        is_free = np.isin(hashes, lost).any(axis=0) & ~block.is_set("like")[block.owner]
        is_free &= ~shown.gives_away(block)
        outcomes[is_free & block.has_outcome(Outcome.LEAK, *_TWINS)] = Outcome.KEPT
    if not np.array_equal(outcomes, block.per_turn("outcome")):
        block = block.with_outcomes(outcomes, _duplicate_of(block, outcomes == Outcome.DUPLICATE))
        record = stored.revise(was, block).record
    waiting = np.zeros(0, WAITING) if is_validation else _waiting(block, stored.info, lost)
    return stored.info.number, record, waiting


def _duplicate_of(block: Episodes, is_duplicate: Flags) -> pa.Array:
    """Every duplicate names a source. One that was a near-duplicate before names its own."""
    known = block.turns["duplicate_of"].cast(pa.string())
    own = block.conversations["source"].cast(pa.string()).take(pa.array(block.owner, mask=~is_duplicate))
    return whole(pc.coalesce(known, own)).dictionary_encode()


def _without_notes(block: Episodes, chosen: Flags) -> Episodes:
    others = pa.array(np.arange(len(block)), mask=chosen)
    notes = {name: block.conversations[name].take(others) for name in ("like", "similarity")}
    return replace(block, conversations=with_columns(block.conversations, **notes))


def _waiting(block: Episodes, info: BlockInfo, lost: Hashes) -> Records:
    """A duplicate waits for its fingerprint, and a capped episode for its continuation."""
    standing, capped = verdicts(block), block.turns_with(Outcome.CAPPED)
    # A bad episode keeps its equals out, as a kept one does.
    is_kept = block.has_outcome(Outcome.KEPT, Outcome.CAPPED) | (standing == Outcome.BAD)
    equal = np.flatnonzero(is_kept | np.isin(standing, _TWINS))
    keys = np.concatenate([block.per_turn("key")[equal], block.per_turn("digest")[capped]])
    times = np.searchsorted(lost, keys, "right") - np.searchsorted(lost, keys)
    waiting = records(WAITING, key=keys, place=info.places(np.concatenate([equal, capped])), room=times)
    waiting["room"][: len(equal)] = 1
    waiting["is_kept"][: len(equal)] = is_kept[equal]
    return _admitted(waiting[times > 0])


def _admitted(waiting: Records) -> Records:
    """For each key as many as there is room for: any that is kept, and then the others in reading order."""
    waiting = waiting.take(np.lexsort((waiting["place"], ~waiting["is_kept"], waiting["key"])))
    admitted: Records = waiting[run_ranks(changes(waiting["key"])) < waiting["room"]]
    return admitted


def _bring_back(stored: StoredBlock, turns: Ints) -> Revised:
    block = stored.load(COUNT_COLUMNS)
    outcomes = block.per_turn("outcome").copy()
    outcomes[turns] = Outcome.KEPT
    return stored.info.number, stored.revise(block, block.with_outcomes(outcomes))
