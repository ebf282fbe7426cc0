"""What a search sees in a turn: its text, the values of any JSON in it, and the sentences of both."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.cleaning.escapes import decoded_values
from turnmill.cleaning.turns import turn_texts
from turnmill.cleaning.words import Ragged, Words, short_texts, words_of
from turnmill.core.arrays import Ints, offsets_of, owners, ranges, values
from turnmill.core.blocks import Conversations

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
