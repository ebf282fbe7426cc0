"""The shape that every comparison across blocks has.

Each block enters claims: a few numbers for each episode, and no text. Claims with one key meet in a
bucket, where a judge picks the losers. Verdicts go back to the losers' blocks. A block judges its own
claims first, so that one text repeated a million times sends few of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from turnmill.arrays import Hashes, Ints, Records, bucket_count, buckets_of, split_by
from turnmill.blocks import label_codes
from turnmill.episodes.block import Episodes, Fate
from turnmill.store.blocks import TALLY_COLUMNS, load_block, save_fates
from turnmill.store.catalog import BlockRecord, Catalog, StoredFile
from turnmill.store.folder import Draft, Store
from turnmill.store.sieve import SIEVE_BITS, SIEVE_KEYS, save_sieve, sift

# A place is a block's number and a turn's row. Training blocks are numbered first, so the lowest
# place is the first in a training conversation, or else the first of all.
VERDICT = np.dtype([("place", "<u8"), ("rival", "<i4"), ("fate", "u1")], align=True)
_ROW_BITS = 32


@dataclass(frozen=True)
class Entrant:
    """One block's part in a contest."""

    store: Store
    number: int
    record: BlockRecord
    is_new: bool
    sources: tuple[str, ...]
    buckets: int
    sieve: StoredFile | None = None  # of the new claims, where they are few

    def places(self, rows: Ints) -> Hashes:
        return (rows + (self.number << _ROW_BITS)).view(np.uint64)

    def source_numbers(self, labels: pa.ChunkedArray) -> Ints:
        """The catalog's number for each name in a column, and -1 for null."""
        codes, names = label_codes(labels)
        return np.array([*map(self.sources.index, names), -1])[codes]


class Contest(ABC):
    """One rule by which episodes lose to others."""

    ACTIVITY: ClassVar[str]
    CLAIM: ClassVar[np.dtype[np.void]]  # has a `key` and a `place`

    @abstractmethod
    def __init__(self, catalog: Catalog) -> None: ...

    @abstractmethod
    def concerns(self, record: BlockRecord, is_new: bool) -> bool:
        """Whether the block has anything to claim."""

    @abstractmethod
    def enter(self, entrant: Entrant) -> tuple[Records, Records]:
        """The block's claims, and the verdicts that it can reach alone."""

    @classmethod
    @abstractmethod
    def judge(cls, claims: Records) -> Records:
        """Verdicts on the losers among all claims to some keys."""


def entrants(draft: Draft, kind: type[Contest]) -> Iterator[tuple[Entrant, Contest]]:
    """The blocks that take part. None do unless one of them is new."""
    catalog = draft.catalog
    contest, buckets = kind(catalog), bucket_count(sum(block.turns for block in catalog.blocks))
    sources = tuple(catalog.sources)
    everyone = (
        Entrant(draft.store, number, record, draft.is_new(record), sources, buckets)
        for number, record in enumerate(catalog.blocks)
    )
    taking_part = [each for each in everyone if contest.concerns(each.record, each.is_new)]
    new = [each for each in taking_part if each.is_new]
    if (
        new
        and len(new) < len(taking_part)
        and (turns := sum(each.record.turns for each in new)) <= SIEVE_KEYS
    ):
        sieve = save_sieve(draft.store, (contest.enter(each)[0]["key"] for each in new))
        few = bucket_count(turns + sum(each.record.turns for each in taking_part) * turns // SIEVE_BITS)
        taking_part = [
            replace(each, buckets=few, sieve=None if each.is_new else sieve) for each in taking_part
        ]
    if new:
        yield from ((each, contest) for each in taking_part)


def by_bucket(claims: Records, entrant: Entrant) -> Iterator[tuple[int, Records]]:
    if entrant.sieve:
        claims = claims[sift(entrant.store, entrant.sieve, claims["key"])]
    return split_by(claims, buckets_of(claims["key"], entrant.buckets))


def by_block(verdicts: Records) -> Iterator[tuple[int, Records]]:
    return split_by(verdicts, verdicts["place"] >> _ROW_BITS)


def rows_of(verdicts: Records) -> Ints:
    rows: Ints = (verdicts["place"] & np.uint64((1 << _ROW_BITS) - 1)).astype(np.int64)
    return rows


def settle(entrant: Entrant, verdicts: Records) -> BlockRecord:
    """Store the block's fates, if the verdicts change any."""
    block = load_block(entrant.store, entrant.record, TALLY_COLUMNS)
    verdicts = verdicts.take(np.argsort(verdicts["fate"], kind="stable"))
    rows = rows_of(verdicts)
    before = block.per_turn("fate")
    fates = before.copy()
    np.maximum.at(fates, rows, verdicts["fate"])
    _spread_budget_verdicts(block, fates)
    if np.array_equal(fates, before):
        return entrant.record

    rivals = entrant.source_numbers(block.turns["rival"]).astype(np.int32)
    duplicates = verdicts["fate"] == Fate.DUPLICATE
    rivals[rows[duplicates]] = verdicts["rival"][duplicates]
    named = pa.DictionaryArray.from_arrays(pa.array(rivals, mask=rivals < 0), pa.array(entrant.sources))
    return save_fates(entrant.store, entrant.record, block.with_fates(fates, named))


def _spread_budget_verdicts(block: Episodes, fates: NDArray[np.uint8]) -> None:
    """A budget turns away whole conversations."""
    refused = np.zeros(len(block), np.bool_)
    refused[block.owner[fates == Fate.OVER_BUDGET]] = True
    fates[refused[block.owner] & (fates != Fate.CONTEXT)] = Fate.OVER_BUDGET
