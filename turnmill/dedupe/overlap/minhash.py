"""MinHash: a short signature of each conversation, in which alike conversations mostly agree."""

import numpy as np
from numpy.typing import NDArray

from turnmill.cleaning.words import Ragged, Words, word_runs
from turnmill.core.arrays import Hashes
from turnmill.core.fingerprints import combine, scramble

SHINGLE_WORDS = 5
# Datasets store signatures, so neither their length nor the multipliers may change.
PLACES = 96
_MULTIPLIERS = scramble(np.arange(1, PLACES + 1, dtype=np.uint64)).astype(np.uint32) | np.uint32(1)
# The chance that a pair right at the threshold shares a band. It soon nears 1 above that.
_RECALL = 0.985

Signatures = NDArray[np.uint16]


def shingles_of(words: Words) -> Ragged:
    return word_runs(words.spoken(), SHINGLE_WORDS)


def signatures_of(shingles: Ragged) -> Signatures:
    """A row for each text. Two rows agree in a place with a chance that is their Jaccard similarity.

    The row of a text with no words is all zero.
    """
    has_any = shingles.sizes > 0
    starts, hashes = shingles.offsets[:-1][has_any], (shingles.hashes >> 32).astype(np.uint32)
    least, permuted = np.empty((PLACES, len(starts)), np.uint32), np.empty_like(hashes)
    for multiplier, row in zip(_MULTIPLIERS, least, strict=True):
        np.minimum.reduceat(np.multiply(hashes, multiplier, out=permuted), starts, out=row)
    signatures = np.zeros((len(has_any), PLACES), np.uint16)
    signatures[has_any] = (least * np.uint32(0x9E3779B1) >> 16).T
    return signatures


def band_count(threshold: float) -> int:
    """The fewest bands, and so the longest, of which an alike pair still shares one."""
    return next(n for n in range(1, PLACES + 1) if 1 - (1 - threshold ** (PLACES // n)) ** n >= _RECALL)


def band_keys(signatures: Signatures, threshold: float) -> Hashes:
    """For each signature, a hash of each of its bands."""
    bands = band_count(threshold)
    length = PLACES // bands
    padded = np.zeros((len(signatures), bands, -(-length // 4) * 4), np.uint16)
    padded[:, :, :length] = signatures[:, : bands * length].reshape(-1, bands, length)
    numbers = np.arange(1, bands + 1, dtype=np.uint64)
    return scramble(combine(numbers, *np.moveaxis(padded.view(np.uint64), 2, 0)))


def abridged(signatures: Signatures) -> Hashes:
    """Two bits of each place, packed: small enough to travel with every band."""
    first, second, third, fourth = np.moveaxis(
        (signatures >> 14).astype(np.uint8).reshape(-1, 4, PLACES // 4), 1, 0
    )
    packed: Hashes = (first | second << 2 | third << 4 | fourth << 6).view(np.uint64)
    return packed


def agreements(one: Hashes, other: Hashes) -> NDArray[np.uint8]:
    """In how many places abridged signatures agree. Their first axis runs over the packed numbers."""
    differing = one ^ other
    differing |= differing >> 1
    differing &= np.uint64(0x5555555555555555)
    counts: NDArray[np.uint8] = PLACES - np.bitwise_count(differing).sum(axis=0, dtype=np.uint8)
    return counts


def fewest_agreements(threshold: float) -> float:
    """What all but one in a thousand alike pairs reach. Two bits also agree by chance."""
    chance = threshold + (1 - threshold) / 4
    return float(PLACES * chance - 3.3 * (PLACES * chance * (1 - chance)) ** 0.5)
