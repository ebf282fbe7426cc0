"""Which replies of a block are good, bad or corrected, and what that does to their episodes.

A rating that stands in a record is read with its turn. One from a feedback file is noted on the turn later,
under the key by which it came, since a merged turn or a traced call has several. A rating changes only the
outcome of an episode, so that it can be taken back without the log.
"""

from dataclasses import replace
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from turnmill.core.arrays import Flags, Hashes, Records, changes, offsets_of, records, run_sums, values, whole
from turnmill.core.blocks import RATING, Conversations, Rating, Role, logged_ratings, with_columns
from turnmill.core.fingerprints import scramble
from turnmill.episodes.block import Episodes, verdicts
from turnmill.episodes.outcomes import RATED_OUT, WANTED, Outcome

# A column of the turns: a list of what the feedback files say of each, with the fields of NOTE.
FEEDBACK = "feedback"
# A column of the turns, set for a correction: the `digest` of the reply that it replaces.
CORRECTS = "corrects"
RATING_COLUMNS = (RATING, FEEDBACK, CORRECTS)

# What counts for one key of a turn. The lowest `rank` is the key that names the fewest replies.
# `correction` is the hash of the corrected reply, or zero.
NOTE = np.dtype([("turn", "<i8"), ("key", "<u8"), ("rank", "u1"), ("rating", "i1"), ("correction", "<u8")])
NOTE_FIELDS = ("key", "rank", "rating", "correction")

Noted = TypeVar("Noted", bound=Conversations)


def notes_of(block: Conversations) -> Records:
    """The block's NOTEs, in the order of their turns."""
    if FEEDBACK not in block.turns.column_names:
        return np.zeros(0, NOTE)
    lists = whole(block.turns[FEEDBACK])
    turns = np.repeat(np.arange(len(lists)), values(pc.list_value_length(lists).fill_null(0)))
    return records(NOTE, turn=turns, **{name: values(lists.flatten().field(name)) for name in NOTE_FIELDS})


def with_notes(block: Noted, notes: Records) -> Noted:
    """The block with these NOTEs, each in place of any that has its turn and key."""
    every = np.concatenate([notes, notes_of(block)], dtype=NOTE)
    every = every.take(np.lexsort([every["key"], every["turn"]]))
    every = every[changes(every["turn"], every["key"])]
    sizes = np.bincount(every["turn"], minlength=block.turns.num_rows)
    stored = pa.StructArray.from_arrays([every[name].copy() for name in NOTE_FIELDS], NOTE_FIELDS)
    lists = pa.ListArray.from_arrays(offsets_of(sizes).astype(np.int32), stored)
    return replace(block, turns=with_columns(block.turns, **{FEEDBACK: lists}))


def ratings_of(block: Conversations) -> NDArray[np.int8]:
    """The `Rating` of each turn. The block needs RATING_COLUMNS.

    A file overrides the record, and a rating of one reply that of its whole conversation. Where the parts of
    a merged turn disagree, it is bad.
    """
    logged, notes = logged_ratings(block.turns), notes_of(block)
    rated = notes[notes["rating"] != Rating.NONE]
    rated = rated.take(np.lexsort([-rated["rating"], rated["rank"], rated["turn"]]))
    rated, ratings = rated[changes(rated["turn"])], logged.copy()
    ratings[rated["turn"]] = rated["rating"]
    ratings[notes["turn"][notes["correction"] != 0]] = Rating.CORRECTED
    return np.where(logged == Rating.CORRECTION, logged, ratings)


def corrections_in(block: Conversations) -> Flags:
    """The conversations that were made to end in a correction. The block needs the column `rating`."""
    flags = np.zeros(len(block), np.bool_)
    flags[block.owner[logged_ratings(block.turns) == Rating.CORRECTION]] = True
    return flags


def replies_as_logged(block: Conversations) -> Hashes:
    """The `digest` of each turn, or for a correction that of the reply which it replaces."""
    digests: Hashes = block.per_turn("digest")
    if CORRECTS not in block.turns.column_names:
        return digests
    return np.where(values(block.turns[CORRECTS].is_valid()), block.per_turn(CORRECTS), digests)


def chats_of(block: Conversations) -> Hashes:
    """For each conversation, a hash of its turns up to and including its first reply, without system prompts.

    Its copies, its corrections and its later versions have the same.
    """
    role = block.per_turn("role")
    is_reply = np.isin(role, (Role.ASSISTANT, Role.UNKNOWN))
    before = offsets_of(is_reply)
    is_early = (before[:-1] == before[block.offsets[block.owner]]) & (role != Role.SYSTEM)
    terms = np.where(is_early, scramble(replies_as_logged(block)), np.uint64(0))
    chats = run_sums(terms.view(np.int64), block.offsets).view(np.uint64)
    if "opening" in block.turns.column_names:
        # A later call may resend the reply without its reasoning, which changes its digest but not this hash.
        firsts = np.flatnonzero(is_early & is_reply & values(block.turns["opening"].is_valid()))
        chats[block.owner[firsts]] = values(block.turns["opening"].take(firsts))
    return chats


def rated_outcomes(block: Episodes, needs_good: Flags | bool) -> NDArray[np.uint8]:
    """The outcomes under the block's present ratings. `needs_good` are the turns under `require`.

    An episode that its rating no longer holds back is KEPT, and has yet to meet the other rules.
    """
    ratings, standing = ratings_of(block), verdicts(block)
    is_held = np.isin(standing, RATED_OUT)
    is_open = is_held | np.isin(standing, WANTED)
    outcomes = np.where(is_held, np.uint8(Outcome.KEPT), standing)
    outcomes[is_open & needs_good & (ratings == Rating.NONE)] = Outcome.UNRATED
    outcomes[is_open & np.isin(ratings, (Rating.BAD, Rating.CORRECTED))] = Outcome.BAD
    return outcomes


def counted_ratings(block: Episodes) -> NDArray[np.int8]:
    """`ratings_of`, but only where a turn stands for its episode, so that no copy is counted twice."""
    if not {RATING, FEEDBACK} & {*block.turns.column_names}:
        return np.zeros(block.turns.num_rows, np.int8)
    stands = ~np.isin(verdicts(block), (Outcome.CONTEXT, Outcome.REPLACED, Outcome.ERASED))
    return np.where(stands, ratings_of(block), np.int8(Rating.NONE))
