"""The one way in which stored episodes leave a dataset and come back.

A caller loads a block, changes its outcomes to those that a fresh build would give, and hands both versions
to `revise`. It need not know about ids. This module keeps the promises that concern them:

- A training episode that is lost is RETIRED. No id and no row moves, and earlier plans still show it.
- A training episode that is gained needs an id at the end. Its conversation is copied to a new block, and
  the turn that it leaves behind is REPLACED.
- Validation and blocks that are not committed yet have no ids to keep, so they change in place.
- An episode that is ERASED has lost its text as well.

`with_revisions` puts the results into a draft. The commit's later stages then hold what was gained to every
rule, and bring back what had been dropped for the episodes that were lost.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import structs
from numpy.typing import NDArray

from turnmill.core.arrays import Flags
from turnmill.core.blocks import Earlier, with_columns
from turnmill.dataset.blocks import load_block, save_block, save_outcomes
from turnmill.dataset.catalog import BlockRecord
from turnmill.dataset.folder import Draft, Store
from turnmill.dataset.shown import Shown, shown_in
from turnmill.episodes.block import Episodes, verdicts
from turnmill.episodes.erasing import erased
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.ratings import FEEDBACK
from turnmill.planning.rows import Gaps, Retirement, as_runs

# A turn with one of these verdicts stands for no episode, and never will again.
_SETTLED = (Outcome.CONTEXT, Outcome.REPLACED, Outcome.ERASED)


class Revision(NamedTuple):
    """What takes the place of one stored block."""

    record: BlockRecord
    added: tuple[BlockRecord, ...] = ()  # new blocks of the same split
    is_reopened: bool = False  # it gained episodes in place, which have yet to meet the filters
    shown: Shown | None = None  # what validation must go on avoiding of the episodes that were erased


Revised = tuple[int, Revision]  # with the number of its block


def revise(
    store: Store, record: BlockRecord, commit: int, was: Episodes, now: Episodes, *added: Episodes
) -> Revision:
    """Store a block as it is `now`. It `was` loaded with at least COUNT_COLUMNS, and `commit` is under way.

    A turn keeps its state where `now` has the outcome or the verdict that it had. So does one that ends no
    episode, or for which a copy or a later version stands. `added` are further conversations that were made
    from the block's own, such as one that ends in a corrected reply. A rebuild does not read those.
    """
    before, asked, standing = was.per_turn("outcome"), now.per_turn("outcome"), verdicts(was)
    changes = (asked != before) & (asked != standing) & ~np.isin(standing, _SETTLED) & was.is_valid()
    gained = changes & (asked == Outcome.KEPT)
    now, new = now.with_outcomes(np.where(changes, asked, before)), [*filter(len, added)]
    is_reopened = bool(gained.any()) and record.commit < commit and not _has_ids(record, commit)
    if _has_ids(record, commit):
        if gained.any():
            stored = load_block(store, record)
            noted = {name: now.turns[name] for name in {FEEDBACK} & {*now.turns.column_names}}
            new.insert(0, _copy(replace(stored, turns=with_columns(stored.turns, **noted)), gained))
        record = _with_retirement(record, was, changes, commit)
        now = _retired(was, now, changes, np.where(gained, np.uint8(Outcome.REPLACED), asked))
    blocks = (save_block(store, _as_derived(each), record.split, commit) for each in new)
    saved = save_outcomes(store, record, now)
    is_same = np.array_equal(before == Outcome.KEPT, now.has_outcome(Outcome.KEPT))
    if not (_has_ids(record, commit) or (is_same and saved.rows == record.rows)):
        saved = structs.replace(saved, episodes=None)  # its episodes are numbered anew
    return Revision(saved, tuple(blocks), is_reopened)


def superseded(block: Episodes, turns: Flags) -> Episodes:
    """The block as it is once a later version stands for these turns, which must end their conversations."""
    # These outcomes say why a whole conversation is out, and its later versions go by them.
    goes = turns & ~block.has_outcome(Outcome.OVER_BUDGET, Outcome.PROTECTED)
    outcomes = np.where(goes, np.uint8(Outcome.REPLACED), block.per_turn("outcome"))
    return block.with_outcomes(outcomes).valid_only(~turns)


def erase(
    store: Store, record: BlockRecord, commit: int, block: Episodes, turns: Flags
) -> tuple[Revision, Episodes]:
    """Store a whole block again without the text of these turns, which must end their conversations."""
    shown = None
    if _has_ids(record, commit):
        shown = shown_in(block, turns & block.has_outcome(Outcome.KEPT, Outcome.RETIRED))
        record = _with_retirement(record, block, turns, commit, erases=True)
    goes = turns & ~block.has_outcome(Outcome.CONTEXT)
    block = block.with_outcomes(np.where(goes, np.uint8(Outcome.ERASED), block.per_turn("outcome")))
    block = erased(block, turns)
    staying: tuple[str, ...] = ("first_id", "first_row", "retired", "erased")
    # A lone Parquet file may be of format 1 or 2, whose dictionaries have all the block's ids and fields.
    if _has_ids(record, commit) and len(record.episode_files()) > 1:
        staying += ("episodes", "digest")
    numbering = {name: getattr(record, name) for name in staying}
    saved = structs.replace(save_block(store, block, record.split, record.commit), **numbering)
    return Revision(saved, shown=shown), block


def with_revisions(draft: Draft, numbered: Iterable[Revised]) -> Draft:
    """The draft with the revisions of the blocks that have these numbers.

    What they add was read before the commit's new conversations, so it goes ahead of those.
    """
    revisions, catalog = dict(sorted(numbered, key=lambda each: each[0])), draft.catalog
    blocks = draft.with_blocks((number, each.record) for number, each in revisions.items()).catalog.blocks
    if added := [record for each in revisions.values() for record in each.added]:
        commit = added[0].commit
        blocks = tuple(
            sorted([*added, *blocks], key=lambda each: (each.split != "train", each.commit == commit))
        )
    if shown := [each.shown for each in revisions.values() if each.shown and len(each.shown.hashes)]:
        every = Shown.joined([Shown.load(draft.store, catalog.shown), *shown])
        draft = draft.having(shown=every.save(draft.store, "store/shown/"))
    reopened = {each.record.conversations for each in revisions.values() if each.is_reopened}
    return draft.having(blocks=blocks)._replace(reopened=draft.reopened | reopened)


def _has_ids(record: BlockRecord, commit: int) -> bool:
    return record.split == "train" and record.commit < commit


def _retired(was: Episodes, now: Episodes, changes: Flags, asked: NDArray[np.uint8]) -> Episodes:
    """An episode with an id keeps its place among those, and has its verdict noted beside it."""
    decided, has_id = np.where(changes, asked, verdicts(was)), was.has_outcome(Outcome.KEPT, Outcome.RETIRED)
    is_retired = has_id & (decided != Outcome.KEPT)
    now = now.with_outcomes(np.where(is_retired, np.uint8(Outcome.RETIRED), decided))
    return replace(now, turns=with_columns(now.turns, retired_as=pa.array(decided, mask=~is_retired)))


def _with_retirement(
    record: BlockRecord, block: Episodes, turns: Flags, commit: int, erases: bool = False
) -> BlockRecord:
    """The record with the ids of the episodes that end in these turns, and the rows that they leave empty.

    The Parquet files that hold one of those episodes are to be written again.
    """
    ends, ids = block.turns_with(Outcome.KEPT, Outcome.RETIRED), record.unerased_ids()
    rows = record.first_row + block.per_turn("row")[ends].astype(np.int64) if record.rows else ids
    is_kept, goes = block.has_outcome(Outcome.KEPT)[ends], turns[ends]
    retired, erasures = list(record.retired), list(record.erased)
    if (new := is_kept & goes).any():
        emptied = np.unique(rows[new][~np.isin(rows[new], rows[is_kept & ~goes])])
        retired.append(Retirement(commit, as_runs(ids[new]), as_runs(emptied)))
        files = record.episode_files()
        starts = np.array([*files])
        stale = np.unique(starts[np.searchsorted(starts, ids[new], "right") - 1])
        record = record.with_episode_files(files | dict.fromkeys(stale.tolist()))
    # An erased episode is listed by the commit that retired it, since no later segment needs its text.
    for retirement in retired if erases else ():
        if (own := goes & Gaps([retirement.ids]).holds(ids)).any():
            erasures.append(Retirement(retirement.commit, as_runs(ids[own]), as_runs(rows[own])))
    return structs.replace(record, retired=tuple(retired), erased=tuple(erasures))


def _copy(block: Episodes, turns: Flags) -> Episodes:
    """The conversations of these turns, with no episode but those that end in them."""
    # The closing table counts a conversation where its first kept episode is.
    is_counted = block.owns(Outcome.KEPT) | (block.per_conversation("earlier") == Earlier.TRAINED_ON)
    is_counted |= block.owns(Outcome.REPLACED) & ~block.is_set("identity")
    earlier = np.where(is_counted, Earlier.TRAINED_ON, Earlier.ADMITTED).astype(np.int8)
    outcomes = np.where(turns, Outcome.KEPT, Outcome.CONTEXT).astype(np.uint8)
    copy = block.with_outcomes(outcomes, pa.nulls(len(outcomes), block.turns["duplicate_of"].type))
    columns = [name for name in copy.turns.column_names if name not in ("row", "retired_as")]
    heads = with_columns(copy.conversations, earlier=earlier)
    return replace(copy, conversations=heads, turns=copy.turns.select(columns)).select(
        copy.owns(Outcome.KEPT)
    )


def _as_derived(block: Episodes) -> Episodes:
    """Its conversations are stored elsewhere too, where a budget has judged them and a rebuild finds them."""
    earlier = np.maximum(block.per_conversation("earlier"), np.int8(Earlier.ADMITTED))
    heads = with_columns(block.conversations, earlier=earlier, is_copy=np.ones(len(block), np.bool_))
    return replace(block, conversations=heads)
