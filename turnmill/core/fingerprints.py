"""Hashes that stand for texts, contexts and episodes. Datasets store them, so they must never change.

A text is hashed as a sequence of lines: xxh3-128 of each line, scrambled with its place, and summed.
So one running sum gives the hash of every prefix of a conversation, and equal texts have equal hashes
wherever their turns happen to end.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from turnmill.core import tuning
from turnmill.core.arrays import (
    Hashes,
    Ints,
    changes,
    offsets_of,
    run_offsets,
    slices_by_weight,
    string_offsets,
    values,
    whole,
)
from turnmill.core.blocks import Conversations

_BYTES_AN_OBJECT = 100
_PLACE_STEP = np.uint64(0x9E3779B97F4A7C15)


def scramble(hashes: Hashes) -> Hashes:
    """SplitMix64's finaliser, which maps only zero to zero."""
    mixed: Hashes = hashes ^ (hashes >> np.uint64(30))
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> 27
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> 31
    return mixed


def _unscramble(mixed: Hashes) -> Hashes:
    hashes: Hashes = mixed ^ (mixed >> np.uint64(31)) ^ (mixed >> np.uint64(62))
    hashes *= np.uint64(pow(0x94D049BB133111EB, -1, 1 << 64))
    hashes ^= (hashes >> 27) ^ (hashes >> 54)
    hashes *= np.uint64(pow(0xBF58476D1CE4E5B9, -1, 1 << 64))
    hashes ^= (hashes >> 30) ^ (hashes >> 60)
    return hashes


def combine(*parts: Hashes) -> Hashes:
    """One hash for several, in which their order matters."""
    combined = parts[0]
    for part in parts[1:]:
        combined = scramble(combined) + part
    return combined


class Sequences:
    """Turns as sequences of hashed units (lines or messages). Hashes have two rows, of 64 bits each."""

    def __init__(self, units: Hashes, offsets: Ints) -> None:
        self._units = units
        self._offsets = offsets

    @classmethod
    def of_lines(cls, texts: pa.Array) -> "Sequences":
        lines, offsets = _lines_of(texts)
        digests = bytearray()
        for some in slices_by_weight(
            np.diff(string_offsets(lines)) + _BYTES_AN_OBJECT, tuning.HASHED_BYTES_AT_ONCE
        ):
            digests += b"".join(map(xxhash.xxh3_128_digest, values(lines[some].view(pa.binary())).flat))
        return cls(np.frombuffer(digests, "<u8").reshape(-1, 2).T.copy(), offsets)

    def turns(self) -> Hashes:
        if len(self._offsets) == self._units.shape[1] + 1:
            return scramble(self._units + _PLACE_STEP)
        return _sums(self._units, self._offsets[:-1], self._offsets[1:], 0)

    def contexts(self, windows: Sequence[Ints]) -> Hashes:
        start, lead, first, target = (self._offsets[rows] for rows in windows)
        sums = _sums(self._units, first, target, lead - start)
        return sums + _sums(self._units, start, lead, 0) if (lead > start).any() else sums


def text_digests(texts: pa.Array | pa.ChunkedArray | Sequence[str]) -> Hashes:
    """64 bits for each text, as a turn's `digest` has them. Null is the empty text."""
    array = whole(texts) if isinstance(texts, pa.Array | pa.ChunkedArray) else pa.array(texts, pa.string())
    if pa.types.is_dictionary(array.type):
        digests = text_digests(pa.concat_arrays([array.dictionary, pa.array([""])]))
        each: Hashes = digests[values(array.indices.fill_null(-1))]
        return each
    first_row: Hashes = Sequences.of_lines(array.fill_null("")).turns()[0]
    return first_row


def growing_digests(texts: Iterable[str]) -> Hashes:
    """The `text_digests` of the first text, of the first two and so on, joined by spaces, in linear time."""
    finished, last_lines, places = list[bytes](), list[bytes](), list[int]()
    line, space = xxhash.xxh3_128(), ""
    for text in texts:
        if text:
            first, *others = (space + text).encode().split(b"\n")
            line.update(first)
            for each in others:
                finished.append(line.digest())
                line = xxhash.xxh3_128(each)
            space = " "
        last_lines.append(line.digest())
        places.append(len(finished))
    units = np.frombuffer(b"".join([*finished, *last_lines]), "<u8")[::2]
    terms = scramble(units + (np.array([*range(len(finished)), *places], np.uint64) + 1) * _PLACE_STEP)
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(terms[: len(finished)])])
    digests: Hashes = sums[places] + terms[len(finished) :]
    return digests


def openings(block: Conversations, digests: Hashes) -> Hashes:
    """For each turn, a hash of its conversation up to and including it."""
    rows = np.arange(len(digests))
    first_row: Hashes = _sums(digests[None], block.offsets[block.owner], rows + 1, 0)[0]
    return first_row


def contents_of(block: Conversations, digests: Hashes | None = None) -> Hashes:
    """A hash of each conversation's turns. `digests` are for a block that does not have them yet."""
    return openings(block, block.per_turn("digest") if digests is None else digests)[block.offsets[1:] - 1]


def one_line_keys(digests: Hashes, offsets: Ints) -> Hashes:
    """Half of the fingerprint of the episode that ends in each turn, from that half of the turns' hashes.

    It is right in text format, while the conversation's turns so far are single lines and all in the context.
    """
    starts = np.repeat(offsets[:-1], np.diff(offsets))
    terms = _unscramble(digests)
    terms += (np.arange(len(digests)) - starts).view(np.uint64) * _PLACE_STEP
    running = np.zeros(len(digests) + 1, np.uint64)
    np.cumsum(scramble(terms), out=running[1:])
    return combine(running[:-1] - running.take(starts), digests)


def _lines_of(texts: pa.Array) -> tuple[pa.Array, Ints]:
    """The lines of all the texts, and where each text's begin."""
    # The least byte is quicker to find than a given one.
    if not len(texts) or np.frombuffer(texts.buffers()[2], np.uint8).min(initial=255) > ord("\n"):
        return texts, np.arange(len(texts) + 1)
    lines = pc.split_pattern(texts, "\n")
    return lines.values, values(lines.offsets).astype(np.int64)


def _sums(units: Hashes, begin: Ints, end: Ints, shift: Ints | int) -> Hashes:
    """The hash of each range of units, as if `shift` units came before it.

    Neighbours with one beginning share a running sum, and must have rising ends.
    """
    sums = np.empty((len(units), len(begin)), np.uint64)
    runs = run_offsets(changes(begin))
    heads = runs[:-1]
    sizes = end[runs[1:] - 1] - begin[heads]
    shifts = np.broadcast_to(shift, begin.shape)[heads]
    for some in slices_by_weight(sizes, tuning.SUMMED_TERMS_AT_ONCE):
        offsets = offsets_of(sizes[some])
        places = np.arange(offsets[-1]) - np.repeat(offsets[:-1], sizes[some])
        terms = units.take(places + np.repeat(begin[heads[some]], sizes[some]), axis=1)
        terms += (places + np.repeat(shifts[some] + 1, sizes[some])).view(np.uint64) * _PLACE_STEP
        running = np.zeros((len(units), offsets[-1] + 1), np.uint64)
        np.cumsum(scramble(terms), axis=1, out=running[:, 1:])

        asked = slice(runs[some.start], runs[some.stop])
        base = np.repeat(offsets[:-1], np.diff(runs[some.start : some.stop + 1]))
        sums[:, asked] = running.take(base + end[asked] - begin[asked], axis=1) - running.take(base, axis=1)
    return sums
