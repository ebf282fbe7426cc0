"""The texts that are shown most, counted exactly without bringing every text together.

The first scan adds each block's showings into a table of hash slots. Only the texts in the fullest
slots are then counted. No other text can have more showings than the fullest slot that was left out.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from turnmill.core.arrays import SLOTS, Flags, Ints, Records, changes, in_order, records, slots_of
from turnmill.core.partitions import Parcel, partition_count, partitions_of
from turnmill.episodes.outcomes import Outcome
from turnmill.exposure.view import BlockExposure

USES = ("as_continuation", "as_context")
_COUNTS = ("episodes", *USES)
# `block` and `turn` are where the text first stands.
TEXT = np.dtype([("digest", "<u8"), ("block", "<i4"), ("turn", "<i4"), *((name, "<i8") for name in _COUNTS)])
LISTED = 10

_FULLEST = 32


class HeavyHitters(NamedTuple):
    slots: Flags
    ceilings: tuple[int, ...]  # for each use, the most showings that a text in another slot can have

    @classmethod
    def of(cls, sketch: Ints) -> "HeavyHitters":
        slots, ceilings = np.zeros(SLOTS, np.bool_), np.partition(sketch, -_FULLEST)[:, -_FULLEST]
        for showings, ceiling in zip(sketch, ceilings, strict=True):
            slots |= showings > ceiling
            slots[np.flatnonzero((showings == ceiling) & (ceiling > 0))[:_FULLEST]] = True
        return cls(slots, tuple(ceilings.tolist()))


def showings_by_slot(shown: BlockExposure) -> Ints:
    """For each use, the block's showings by hash slot. Those of blocks add up."""
    slots, sketch = slots_of(shown.block.per_turn("digest")), np.zeros((len(USES), SLOTS), np.int64)
    np.add.at(sketch[0], slots[shown.ends], shown.times)
    np.add.at(sketch[1], slots, shown.as_context())
    return sketch


def frequent_texts(shown: BlockExposure, heavy: HeavyHitters) -> Parcel:
    """The block's counts of each text in a slot of the heavy hitters."""
    digests = shown.block.per_turn("digest")
    turns = np.flatnonzero(heavy.slots.take(slots_of(digests)))
    if not (len(turns) and len(shown.ends)):
        return Parcel(np.zeros(0, TEXT), turns[:0], shown.number)
    order, digests = in_order(digests[turns])
    turns, starts = turns[order], np.flatnonzero(changes(digests))
    texts = records(TEXT, digest=digests[starts], block=shown.number, turn=turns[starts])
    is_end = shown.block.per_turn("outcome")[turns] == Outcome.KEPT.value
    amounts = is_end, shown.as_continuation()[turns], shown.texts_as_context(turns, digests)
    for name, amount in zip(_COUNTS, amounts, strict=True):
        texts[name] = np.add.reduceat(amount, starts, dtype=np.int64)
    # The heavy hitters hold a few times _FULLEST of the slots, and so that share of the rarer texts.
    partitions = partition_count(shown.plan.row_stop * 4 * _FULLEST // SLOTS)
    return Parcel(texts, partitions_of(texts["digest"], partitions), shown.number)


def top_of_partition(texts: Records) -> Records:
    """The most shown texts, once each one's counts are added up. A text is located in its first block."""
    texts = texts.take(np.argsort(texts["block"], kind="stable"))
    order, digests = in_order(texts["digest"])
    starts = np.flatnonzero(changes(digests))
    totals = texts.take(order[starts])
    for name in _COUNTS:
        totals[name] = np.add.reduceat(texts[name][order], starts)
    return top_texts([totals])


def most_shown(texts: Records, use: str) -> Records:
    """The repeated texts that are shown most in this use, and one more than are listed."""
    repeated = texts[texts["episodes" if use == "as_continuation" else use] > 1]
    top: Records = repeated[np.lexsort([repeated["digest"], -repeated[use]])[: LISTED + 1]]
    return top


def top_texts(parts: Iterable[Records]) -> Records:
    """The texts that are shown most in either use, from the totals of different partitions."""
    texts = np.concatenate([np.zeros(0, TEXT), *parts])
    top: Records = np.unique(np.concatenate([most_shown(texts, use) for use in USES]))
    return top
