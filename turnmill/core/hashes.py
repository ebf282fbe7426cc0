"""Grouping and finding evenly spread hashes, faster than a general sort or search can."""

import numpy as np
from numpy.typing import NDArray

from turnmill.core import tuning
from turnmill.core.arrays import Flags, Hashes, Ints

SLOTS = 1 << 16


def slots_of(hashes: Hashes) -> NDArray[np.int64]:
    """The low bits of each hash, as an index into a table of SLOTS."""
    return hashes.view(np.int64) & (SLOTS - 1)


def in_order(hashes: Hashes) -> tuple[Ints, Hashes]:
    """A stable `argsort`, and the sorted hashes.

    Sorting values is several times faster, so each hash carries its index in place of its low bits.
    """
    hashes = np.ascontiguousarray(hashes)  # a field of records is slow to take from
    low = np.uint64((1 << len(hashes).bit_length()) - 1)
    packed = hashes & ~low
    packed |= np.arange(len(hashes), dtype=np.uint64)
    packed.sort()
    packed &= low
    order = packed.view(np.int64)
    ordered = hashes.take(order)
    if (ordered[1:] < ordered[:-1]).any():  # two hashes differ in their low bits alone
        mended = np.argsort(ordered, kind="stable")
        return order[mended], ordered[mended]
    return order, ordered


def where_frequent(hashes: Hashes) -> Ints:
    """The indices of every frequent hash, and of a few others."""
    slots = slots_of(hashes)
    is_full = np.bincount(slots) > max(1, len(hashes) // tuning.FREQUENT_ONE_IN)
    return np.flatnonzero(is_full.take(slots)) if is_full.any() else slots[:0]


def is_among(hashes: Hashes, ordered: Hashes) -> Flags:
    """`np.isin` for a short sorted list. A table of slots rules out most hashes without a search."""
    table = np.zeros(SLOTS, np.bool_)
    table[slots_of(ordered)] = True
    found = table.take(slots_of(hashes))
    maybe = np.flatnonzero(found)
    some = hashes[maybe]
    found[maybe] = ordered.take(np.searchsorted(ordered, some), mode="clip") == some
    return found
