"""Texts as hashed words, and the runs of words by which they are compared.

A word is a run of letters, digits and underscores, without case. In scripts without spaces, each character
is a word. Datasets store sketches that are made of these hashes, so they must never change.
"""

import sys
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from turnmill.cleaning.turns import turn_texts
from turnmill.core.arrays import (
    Flags,
    Hashes,
    Ints,
    offsets_of,
    ranges,
    slices_by_weight,
    string_offsets,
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
# The kind of each character beyond ASCII, which is learnt when it is first met, is a sum of these flags.
_KNOWN, _IN_WORD, _STANDS_ALONE, _FOLDS = 1, 2, 4, 8
_KINDS = np.zeros(sys.maxunicode + 1, np.uint8)
_BYTES_A_CONVERSATION = 64
_STEP = np.uint64(0x9E3779B97F4A7C15)
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
# Lower case for ASCII's word characters, and zero for its others. Bytes beyond ASCII stay.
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
    data, bounds = _end_to_end(texts)
    places, sizes, kinds = _beyond_ascii(data)
    if len(unfolded := np.unique(np.searchsorted(bounds, places[(kinds & _FOLDS) > 0], "right") - 1)):
        folded = [unicodedata.normalize("NFC", text).casefold() for text in texts.take(unfolded).to_pylist()]
        chosen = pa.array(np.isin(np.arange(len(texts)), unfolded))
        data, bounds = _end_to_end(pc.replace_with_mask(texts, chosen, pa.array(folded, pa.string())))
        places, sizes, kinds = _beyond_ascii(data)

    in_word, is_gap = np.frombuffer(data, np.uint8) != 0, (kinds & _IN_WORD) == 0
    in_word[ranges(places[is_gap], sizes[is_gap])] = False
    is_cut, stands_alone = in_word[1:] != in_word[:-1], (kinds & _STANDS_ALONE) > 0
    is_cut[places[stands_alone] - 1] = is_cut[(places + sizes)[stands_alone] - 1] = True
    starts = np.flatnonzero(is_cut & in_word[1:])
    lengths = np.flatnonzero(is_cut & in_word[:-1]) - starts
    starts += 1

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


def _end_to_end(texts: pa.Array) -> tuple[bytes, Ints]:
    """The texts' bytes by `_WORD_BYTES`, with a zero before each and eight at the end, and their bounds."""
    spaced = pc.binary_join_element_wise("", texts, " ")
    bounds = string_offsets(spaced).astype(np.int64)
    return spaced.buffers()[2][: bounds[-1]].to_pybytes().translate(_WORD_BYTES) + bytes(8), bounds


def _beyond_ascii(data: bytes) -> tuple[Ints, Ints, NDArray[np.uint8]]:
    """Where each such character starts in UTF-8, its bytes, and its kind."""
    encoded = np.frombuffer(data, np.uint8)
    beyond = np.flatnonzero(encoded >= 0x80)
    places, characters = beyond[encoded[beyond] >= 0xC0], encoded[beyond].tobytes().decode()
    codes = np.frombuffer(characters.encode("utf-32-le"), np.uint32)
    for code in np.unique(codes[_KINDS[codes] == 0]).tolist():
        _KINDS[code] = _kind_of(chr(code))
    return places, 2 + (codes >= 0x800).astype(np.int64) + (codes >= 0x10000), _KINDS[codes]


def _kind_of(character: str) -> int:
    name, category = unicodedata.name(character, ""), unicodedata.category(character)
    # A mark, such as a vowel sign, is part of its word. One that only picks a glyph is not.
    in_word = character.isalnum() or (category.startswith("M") and not name.startswith("VARIATION"))
    # Besides marks, the letters that NFC joins to the one before are Korean jamo and some beyond U+FFFF.
    may_join = (
        category.startswith("M") or "\u1100" <= character <= "\u11ff" or (in_word and character > "\uffff")
    )
    folds = may_join or unicodedata.normalize("NFC", character).casefold() != character
    return (
        _KNOWN
        | _IN_WORD * in_word
        | _STANDS_ALONE * (in_word and name.startswith(_UNSPACED))
        | _FOLDS * folds
    )
