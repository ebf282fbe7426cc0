r"""What a search sees in a turn: its text, the values of any JSON in it, and the sentences of both.

JSON spells a line break as `\\n`, which joins the word after it, so a call's arguments and a tool's result
are searched by their decoded values too. Results are often cut short, stand after some prose, or are Python's
repr. So the values are scanned for, and no document needs to parse.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.cleaning.turns import turn_texts
from turnmill.cleaning.words import Ragged, Words, short_texts, words_of
from turnmill.core.arrays import Flags, Ints, changed_where, offsets_of, owners, ranges, values
from turnmill.core.blocks import Conversations
from turnmill.core.strings import matching

_HAS_VALUES = re.compile(r"""^\s*["\[]|[{\[]\s*["']""")
# A string in either kind of quotes, and then whatever shows that it is a key or prose, and no value.
_STRING = re.compile(
    r"""(?:\A|[{\[:,])\s*+(?:"((?:[^"\\\n]++|\\.)*+)["\\]?|'((?:[^'\\\n]++|\\.)*+)['\\]?)"""
    r"""(?=[ \t]*+([^,}\]\s])?)"""
)
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|(.))")
_CONTROLS = dict(zip("bfnrt", "\b\f\n\r\t", strict=True))
# Each level doubles the backslashes, so no real text is encoded more often than this.
_DEEPEST = 8
# Scripts without spaces have none after a sentence either. A line break ends a sentence too.
_SENTENCE_END = r"""[.!?…؟।]["'”»)\]*_]*\s|[。\x{FF01}\x{FF1F}]"""


class Passages(NamedTuple):
    """Some conversations as hashes. Each of the first three has one text for each turn."""

    words: Ragged
    value_words: Ragged  # of the turn's decoded values
    sentences: Ragged  # a hash of each short run of whole sentences, as `short_texts` makes it
    offsets: Ints  # of each conversation's turns

    @classmethod
    def chained(cls, parts: Iterable["Passages"]) -> "Passages":
        words, value_words, sentences, offsets = zip(*parts, strict=True)
        sizes = np.concatenate([np.diff(each) for each in offsets])
        chained = Ragged.chained
        return cls(chained(words), chained(value_words), chained(sentences), offsets_of(sizes))

    def regrouped(self, turns: Ints, offsets: Ints) -> "Passages":
        """These turns, as conversations that begin at `offsets`."""
        words, value_words, sentences = (each.take(turns) for each in self[:3])
        return Passages(words, value_words, sentences, offsets)


def passages_of(block: Conversations, words: Iterable[Words], shorter_than: int) -> Iterator[Passages]:
    """The passages of each part of the block's `words`, with sentences of under `shorter_than` words."""
    every, start = turn_texts(block.turns), 0
    for some in words:
        texts = every.slice(start, some.offsets[-1])
        start += len(texts)
        decoded = decoded_values(texts)
        if shorter_than:
            sentences = _short_sentences(pc.binary_join_element_wise(texts, decoded, "\n"), shorter_than)
        else:
            sentences = Ragged(np.zeros(0, np.uint64), np.zeros(len(texts) + 1, np.int64))
        yield Passages(some.turns, words_of(decoded), sentences, some.offsets)


def matching_decoded(texts: pa.Array, pattern: str) -> Flags:
    """The texts that have a match as they are, or in their decoded values."""
    found = matching(texts, pattern).copy()
    is_escaped = ~found & values(pc.match_substring(texts, "\\").fill_null(False))
    escaped = decoded_values(texts.filter(is_escaped))
    # A text with no values must not match a pattern for the empty text.
    found[is_escaped] = matching(escaped, pattern) & matching(escaped, ".")
    return found


def decoded_values(texts: pa.Array) -> pa.Array:
    """For each text, its string values, each from a new line. Those of a value that is JSON follow it."""

    def decoded(documents: pa.Array) -> pa.Array:
        return pa.array(["\n".join(_values(each)) for each in documents.to_pylist()], documents.type)

    has_values = matching(texts, _HAS_VALUES.pattern)
    return changed_where(pc.if_else(has_values, texts, pa.scalar("", texts.type)), has_values, decoded)


def _values(text: str, depth: int = 1) -> Iterator[str]:
    for double_quoted, single_quoted, follower in _STRING.findall(text):
        if not follower:
            value = double_quoted or single_quoted
            if "\\" in value:
                # JSON spells a character beyond 16 bits as two halves, and may have just one of them.
                halves = _ESCAPE.sub(_unescaped, value).encode("utf-16", "surrogatepass")
                value = halves.decode("utf-16", "replace")
            yield value
            if depth < _DEEPEST and ('"' in value or "'" in value) and _HAS_VALUES.search(value):
                yield from _values(value, depth + 1)


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1] or escape[2]
    return chr(int(code, 16)) if code else _CONTROLS.get(escape[3], escape[3])


def _short_sentences(texts: pa.Array, limit: int) -> Ragged:
    """For each text, a hash of each run of its whole sentences that has fewer words than `limit`."""
    split = pc.split_pattern(pc.replace_substring_regex(texts, _SENTENCE_END, "\\0\n"), "\n")
    sentences = words_of(split.values)
    has_words = sentences.sizes > 0
    text = owners(values(split.offsets))[has_words]
    bounds = np.append(sentences.offsets[:-1][has_words], len(sentences.hashes))
    # From each sentence on, a run may take as many as fit the limit and belong to the same text.
    firsts = np.arange(len(text))
    within_limit = np.searchsorted(bounds, bounds[:-1] + limit) - 1
    counts = np.minimum(within_limit, np.searchsorted(text, text, "right")) - firsts
    starts = np.repeat(bounds[:-1], counts)
    sizes = bounds[ranges(firsts + 1, counts)] - starts
    _, hashes = short_texts(Ragged(sentences.hashes[ranges(starts, sizes)], offsets_of(sizes)), limit)
    return Ragged(hashes, np.searchsorted(np.repeat(text, counts), np.arange(len(texts) + 1)))
