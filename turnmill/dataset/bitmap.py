"""A bitmap of a small commit's hashes, so that committed blocks send on only what could match them."""

from collections.abc import Iterable

import numpy as np

from turnmill.core.arrays import Flags, Hashes
from turnmill.dataset.catalog import StoredFile
from turnmill.dataset.folder import STAGING, Store

BITMAP_BITS = 1 << 23
# With more keys, over an eighth of everything would pass, and one worker would take long to fill it.
BITMAP_KEYS = BITMAP_BITS // 8
_BITS_FOR_A_KEY = 1024


def save_bitmap(store: Store, hashes: Iterable[Hashes]) -> StoredFile:
    every = np.concatenate([np.zeros(0, np.uint64), *hashes])
    # Each committed block reads it, so a few keys get a small one.
    bits = np.zeros(min(_BITS_FOR_A_KEY << len(every).bit_length(), BITMAP_BITS), np.bool_)
    bits[every & np.uint64(len(bits) - 1)] = True
    return store.put(f"{STAGING}/bitmap-", np.packbits(bits, bitorder="little").tobytes(), ".bin")


def may_hold(store: Store, bitmap: StoredFile, hashes: Hashes) -> Flags:
    """True for every hash that the bitmap was made of, and for a few others."""
    places = hashes.astype(np.uint32) & (8 * bitmap.size - 1)
    passes: Flags = (np.frombuffer(store.get(bitmap), np.uint8).take(places >> 3) >> (places & 7)) & 1 == 1
    return passes
