"""The shape of every rule that compares episodes across blocks.

Each block sends keys: a few numbers for each episode, and no text. Equal keys meet in one partition, where
the rule picks the episodes to drop. Only the blocks that hold one of those are rewritten. A block first
applies the rule to its own keys, so a text that is repeated a million times sends one key from each block.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from turnmill.config import EpisodeSettings
from turnmill.core.arrays import Flags, Hashes, Ints, Records, changes, records, whole
from turnmill.core.blocks import label_codes
from turnmill.core.partitions import Parcel
from turnmill.episodes.block import Episodes, verdicts
from turnmill.episodes.outcomes import RATED_OUT, WANTED, Outcome

# A place is a block's number and a turn's index. Training blocks are numbered first, so the lowest
# place is the first in a training conversation, or else the first of all.
DROP = np.dtype([("place", "<u8"), ("duplicate_of", "<i4"), ("outcome", "u1")], align=True)
_INDEX_BITS = 32

# The columns that a dropped conversation gains. They are stored with its block's outcomes.
NOTE_SCHEMA = pa.schema(
    [
        ("like", pa.uint64()),  # the content hash of the earlier conversation
        ("similarity", pa.float32()),
        ("holds", pa.struct([("set", pa.string()), ("item", pa.int32())])),  # items count from 1
    ]
)


class Budget(NamedTuple):
    """A source's `max_conversations`, less what earlier commits took, and the new conversations."""

    room: int
    waiting: int


class DatasetInfo(NamedTuple):
    """What a filter may know of the whole dataset."""

    settings: EpisodeSettings
    has_validation: bool
    budgets: Mapping[str, Budget]


class BlockInfo(NamedTuple):
    """What a filter may know of a block without loading it."""

    number: int
    split: str
    is_new: bool
    source: str  # of its first conversation; a new block has no other
    sources: tuple[str, ...]  # all of the dataset's
    is_reopened: bool = False  # it is committed, and is taken for new since some of its drops were undone

    def places(self, indices: Ints) -> Hashes:
        return places_in(self.number, indices)

    def source_numbers(self, labels: pa.ChunkedArray) -> Ints:
        """The dataset's number for each name in a column, and -1 for null."""
        codes, names = label_codes(labels)
        return np.array([*map(self.sources.index, names), -1])[codes]


class CrossBlockFilter(ABC):
    """One rule by which episodes are dropped because of others."""

    ACTIVITY: ClassVar[str]
    KEY: ClassVar[np.dtype[np.void]]  # has a `key` and a `place`
    columns: tuple[str, ...]  # those of a block that `keys` reads

    @abstractmethod
    def __init__(self, dataset: DatasetInfo) -> None: ...

    @abstractmethod
    def concerns(self, info: BlockInfo) -> bool:
        """Whether the block has any key to send."""

    @abstractmethod
    def keys(self, block: Episodes, info: BlockInfo) -> tuple[Records, Records]:
        """The block's keys, and the DROPs that it can decide alone."""

    @classmethod
    @abstractmethod
    def drops(cls, keys: Records) -> Records:
        """The DROPs among the keys of one partition."""


def places_in(number: int, indices: Ints) -> Hashes:
    return (indices + (number << _INDEX_BITS)).view(np.uint64)


def to_blocks(placed: Records, sender: int) -> Parcel:
    """A parcel that takes each record to the block of its `place`."""
    return Parcel(placed, placed["place"] >> _INDEX_BITS, sender)


def by_block(placed: Records) -> Iterator[tuple[int, Records]]:
    return to_blocks(placed, 0).by_destination()


def indices_of(drops: Records) -> Ints:
    indices: Ints = (drops["place"] & np.uint64((1 << _INDEX_BITS) - 1)).astype(np.int64)
    return indices


def with_drops(block: Episodes, info: BlockInfo, drops: Records) -> Episodes:
    """The block with these outcomes; the same object if they change nothing."""
    drops = drops.take(np.argsort(drops["outcome"], kind="stable"))
    indices, before = indices_of(drops), block.per_turn("outcome")
    outcomes = before.copy()
    # The rules on whole conversations go before those on ratings, whatever their numbers.
    is_whole = np.isin(drops["outcome"], (Outcome.OVER_BUDGET, Outcome.PROTECTED))
    outcomes[indices[is_whole & is_rated_out(block)[indices]]] = Outcome.KEPT
    np.maximum.at(outcomes, indices, drops["outcome"])
    # A budget turns away whole conversations.
    refused = np.zeros(len(block), np.bool_)
    refused[block.owner[outcomes == Outcome.OVER_BUDGET]] = True
    outcomes[refused[block.owner] & (outcomes != Outcome.CONTEXT)] = Outcome.OVER_BUDGET
    if np.array_equal(outcomes, before):
        return block
    sources = info.source_numbers(block.turns["duplicate_of"]).astype(np.int32)
    duplicates = drops["outcome"] == Outcome.DUPLICATE
    sources[indices[duplicates]] = drops["duplicate_of"][duplicates]
    named = pa.DictionaryArray.from_arrays(pa.array(sources, mask=sources < 0), pa.array(info.sources))
    return block.with_outcomes(outcomes, named)


class NotedDrops(NamedTuple):
    drops: Records
    notes: dict[str, pa.Array]


def usable(block: Episodes) -> Flags:
    """The conversations that are compared. No comparison changes that, so they may run in any order."""
    return block.owns(*WANTED)


def is_rated_out(block: Episodes) -> Flags:
    """The turns whose episodes a rating keeps out. They may come back, and exports of pairs hold them."""
    return np.isin(verdicts(block), (*RATED_OUT, Outcome.EQUALS_BAD))


def drops_of_matches(block: Episodes, info: BlockInfo, matches: Records) -> NotedDrops:
    """The drops for confirmed MATCHes. A conversation keeps its first note, unless its reason changes."""
    matches = matches.take(np.lexsort([matches["crosses"], matches["place"]]))
    matches = matches[changes(matches["place"])]
    indices, crosses = indices_of(matches), matches["crosses"]
    is_news = np.where(
        crosses, block.owns(Outcome.KEPT)[indices], ~block.owns(Outcome.NEAR_DUPLICATE)[indices]
    )
    matches, indices, crosses = matches[is_news], indices[is_news], crosses[is_news]
    outcomes = np.where(crosses, Outcome.LEAK, Outcome.NEAR_DUPLICATE)
    return _noted(
        block, info, indices, outcomes, **{key: matches[key].copy() for key in ("like", "similarity")}
    )


def drops_of_holders(
    block: Episodes, info: BlockInfo, indices: Ints, items: list[tuple[str, int]]
) -> NotedDrops:
    """The drops for conversations that hold a protected item. `items` has the set and number of each."""
    return _noted(block, info, indices, Outcome.PROTECTED, holds=items)


def drops_of_stages(block: Episodes, info: BlockInfo, indices: Ints, later: pa.Table) -> NotedDrops:
    """The drops for conversations whose later stages were dropped, all for the same kind of reason."""
    notes = {name: later[name].to_pylist() for name in NOTE_SCHEMA.names if name in later.column_names}
    return _noted(block, info, indices, Outcome.LEAK if "like" in notes else Outcome.PROTECTED, **notes)


def _noted(block: Episodes, info: BlockInfo, indices: Ints, why: Ints | Outcome, **notes: Any) -> NotedDrops:
    """Drops what is wanted of these conversations, and puts their notes among those of the block."""
    reasons, latest, columns = np.zeros(len(block), np.uint8), np.arange(len(block)), {}
    reasons[indices], latest[indices] = why, len(block) + np.arange(len(indices))
    for name, given in notes.items():
        kind = NOTE_SCHEMA.field(name).type
        has_some = name in block.conversations.column_names
        before = whole(block.conversations[name]) if has_some else pa.nulls(len(block), kind)
        columns[name] = pa.concat_arrays([before, pa.array(given, kind)]).take(latest)
    reasons = reasons[block.owner]
    goes = np.where(is_rated_out(block), reasons == Outcome.PROTECTED, block.has_outcome(*WANTED))
    turns = np.flatnonzero(goes & (reasons > 0))
    return NotedDrops(records(DROP, place=info.places(turns), outcome=reasons[turns]), columns)
