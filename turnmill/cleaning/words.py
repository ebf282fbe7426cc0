"""Texts as hashed words, and the runs of words by which they are compared.

A word is a run of letters, digits and underscores, without case. In scripts without spaces, each character
is a word. Datasets store sketches that are made of these hashes, so they must never change.
"""

import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.cleaning.turns import turn_texts
from turnmill.core.arrays import (
    Flags,
    Hashes,
    Ints,
    offsets_of,
    ranges,
    slices_by_weight,
    string_offsets,
    values,
)
from turnmill.core.blocks import Conversations, Role
from turnmill.core.fingerprints import scramble

# What `conversation_words` reads of a block.
WORD_COLUMNS = ("role", "text", "reasoning", "calls")

# Words are hashed and sketched in many passes. The arrays of this much text stay in the processor's cache.
BYTES_AT_ONCE = 1 << 18

# How Unicode's names begin for the characters of scripts without spaces.
_UNSPACED = (
    "CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR",
    "TIBETAN",
)  # fmt: skip
_BYTES_A_CONVERSATION = 64
_STEP = np.uint64(0x9E3779B97F4A7C15)
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
# Lower case for ASCII's word characters, and zero for its others. `_Spacing` has dealt with the rest.
_WORD_BYTES = bytes(
    byte if byte > 127 or byte == ord("_") else ord(chr(byte).lower()) * chr(byte).isalnum()
    for byte in range(256)
)


class Ragged(NamedTuple):
    """The hashes of several texts end to end, and where those of each begin."""

    hashes: Hashes
    offsets: Ints

    @classmethod
    def chained(cls, parts: Iterable["Ragged"]) -> "Ragged":
        listed = list(parts)
        sizes = np.concatenate([part.sizes for part in listed])
        return cls(np.concatenate([part.hashes for part in listed]), offsets_of(sizes))

    @property
    def sizes(self) -> Ints:
        return np.diff(self.offsets)

    def take(self, texts: Ints) -> "Ragged":
        sizes = self.offsets[texts + 1] - self.offsets[texts]
        return Ragged(self.hashes[ranges(self.offsets[texts], sizes)], offsets_of(sizes))

    def joined(self, offsets: Ints) -> "Ragged":
        """The same hashes, with each of these ranges of texts as one text."""
        return Ragged(self.hashes, self.offsets[offsets])


class Words(NamedTuple):
    """The words of some conversations."""

    turns: Ragged
    offsets: Ints  # of each conversation's turns
    is_system: Flags

    def spoken(self) -> Ragged:
        """The words of each conversation, less those of its system prompts."""
        if not self.is_system.any():
            return self.turns.joined(self.offsets)
        said = ~self.is_system
        return self.turns.take(np.flatnonzero(said)).joined(offsets_of(said)[self.offsets])


def conversation_words(block: Conversations) -> Iterator[Words]:
    """The block's conversations in order, as many at a time as stay in the processor's cache."""
    texts, is_system = turn_texts(block.turns), block.per_turn("role") == Role.SYSTEM
    sizes = np.diff(string_offsets(texts)[block.offsets])
    for some in slices_by_weight(sizes + _BYTES_A_CONVERSATION, BYTES_AT_ONCE):
        offsets = block.offsets[some.start : some.stop + 1]
        turns = slice(offsets[0], offsets[-1])
        yield Words(words_of(texts[turns]), offsets - offsets[0], is_system[turns])


def words_of(texts: pa.Array) -> Ragged:
    spaced = pc.binary_join_element_wise("", _folded(texts), " ")
    bounds = string_offsets(spaced)
    data = spaced.buffers()[2][: bounds[-1]].to_pybytes().translate(_WORD_BYTES) + bytes(8)
    in_word = np.frombuffer(data, np.uint8) != 0
    edges = np.flatnonzero(in_word[1:] != in_word[:-1])
    starts, lengths = edges[::2] + 1, edges[1::2] - edges[::2]

    # The eight bytes from each place on, as one number. Most words need no more.
    eights = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    hashes = eights[starts] & _FIRST_BYTES.take(lengths, mode="clip")
    if len(long := np.flatnonzero(lengths > 8)):
        pieces = (lengths[long] - 1) // 8
        skipped = 8 * ranges(np.ones(len(long), np.int64), pieces)
        rest = eights[np.repeat(starts[long], pieces) + skipped]
        rest &= _FIRST_BYTES.take(np.repeat(lengths[long], pieces) - skipped, mode="clip")
        rest = scramble(rest + skipped.view(np.uint64) * _STEP)
        hashes[long] += np.add.reduceat(rest, offsets_of(pieces)[:-1])
    return Ragged(scramble(hashes), np.searchsorted(starts, bounds))


def word_runs(words: Ragged, length: int) -> Ragged:
    """A hash for each run of so many words in each text. A shorter text is one run, unless it is empty."""
    sizes, ends = words.sizes, words.offsets[1:]
    padded = np.concatenate([words.hashes, np.zeros(length, np.uint64)])
    runs = words.hashes * _STEP
    for skip in range(1, length):
        runs += padded[skip : skip + len(runs)]
        runs *= _STEP
    short, whole = short_texts(words, length)
    runs[words.offsets[short]] = whole
    counts = np.maximum(sizes - length + 1, sizes > 0)
    is_run = np.ones(len(runs), np.bool_)
    is_run[ranges(ends - (sizes - counts), sizes - counts)] = False
    return Ragged(runs[is_run], offsets_of(counts))


def short_texts(words: Ragged, length: int) -> tuple[Ints, Hashes]:
    """The texts that have some words but fewer than `length`, and a hash of each."""
    sizes = words.sizes
    short = np.flatnonzero((sizes > 0) & (sizes < length))
    hashes, offsets = words.take(short)
    places = ranges(np.ones(len(short), np.int64), sizes[short]).view(np.uint64)
    return short, np.add.reduceat(scramble(hashes + places * _STEP), offsets[:-1])


class _Spacing(dict[int, str]):
    """For `str.translate`: spaces between words. It learns each character when it first meets it."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        name = unicodedata.name(character, "")
        # A mark, such as a vowel sign, is part of its word. One that only picks a glyph is not.
        is_mark = unicodedata.category(character).startswith("M") and not name.startswith("VARIATION")
        if not (character.isalnum() or character == "_" or is_mark):
            self[code] = " "
        else:
            self[code] = f" {character} " if name.startswith(_UNSPACED) else character
        return self[code]


_SPACING = _Spacing()


def _folded(texts: pa.Array) -> pa.Array:
    """The texts, in which each character beyond ASCII is part of a word, and has no case."""
    others = pc.invert(pc.string_is_ascii(texts))
    if not values(others).any():
        return texts
    folded = [
        unicodedata.normalize("NFC", text).casefold().translate(_SPACING)
        for text in texts.filter(others).to_pylist()
    ]
    return pc.replace_with_mask(texts, others, pa.array(folded, pa.string()))
