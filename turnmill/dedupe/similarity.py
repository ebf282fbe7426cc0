"""Confirming candidates, by the exact Jaccard similarity of their shingles."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from turnmill.cleaning.words import WORD_COLUMNS, Ragged, Words, conversation_words
from turnmill.core.arrays import (
    Flags,
    Hashes,
    Ints,
    Records,
    changes,
    offsets_of,
    owners,
    records,
    run_any,
    slices_by_weight,
    values,
    whole,
)
from turnmill.core.blocks import Conversations, Earlier
from turnmill.core.fingerprints import combine, contents_of, openings, text_digests
from turnmill.dedupe.candidates import SKETCH, Thresholds, ranks_of, shingles_of, signatures_of

# What the functions here read of a block.
CONTENT_COLUMNS = ("digest",)
SHINGLE_COLUMNS = (*WORD_COLUMNS, *CONTENT_COLUMNS, "source", "family", "identity")

# `like` is the `content` of the earlier conversation, which outlasts any change to the blocks.
MATCH = np.dtype([("place", "<u8"), ("like", "<u8"), ("similarity", "<f4"), ("crosses", "?")])

# Shingles are sorted with the number of their text or pair in place of their first bits.
_LABEL_BITS = 16
_SHINGLES_AT_ONCE = 1 << _LABEL_BITS


def sketches_of(block: Conversations, words: Iterable[Words]) -> Records:
    signatures = np.concatenate([signatures_of(shingles_of(some)) for some in words])
    family = block.conversations["family"]
    # Each source names its trees as it likes.
    trees = combine(text_digests(block.conversations["source"]), text_digests(family.dictionary_encode()))
    kin = np.where(values(family.is_valid()), trees, block.per_conversation("identity"))
    return records(SKETCH, content=contents_of(block), kin=kin, signature=signatures)


def shingle_sets(block: Conversations, places: Hashes) -> pa.Table:
    """What `confirm` needs of each conversation: above all its distinct `shingles`, and its `openings`."""
    has_notes = "like" in block.conversations.column_names
    shingles, offsets = Ragged.chained(_distinct(shingles_of(some)) for some in conversation_words(block))
    return pa.table(
        {
            "place": places,
            "like": block.per_conversation("like") if has_notes else np.zeros(len(block), np.uint64),
            "has_grown": block.per_conversation("earlier") != Earlier.UNSEEN,
            "shingles": pa.LargeListArray.from_arrays(offsets, shingles),
            "openings": pa.LargeListArray.from_arrays(
                block.offsets, openings(block, block.per_turn("digest"))
            ),
        }
    )


def confirm(candidates: Records, sets: pa.Table, thresholds: Thresholds) -> Records:
    """A MATCH for the first candidate of each list that is alike. `sets` has both sides of them all."""
    places, shingles, prefixes = values(sets["place"]), _ragged(sets["shingles"]), _ragged(sets["openings"])
    contents, order = prefixes.hashes[prefixes.offsets[1:] - 1], np.argsort(places)
    own, other = (order[np.searchsorted(places[order], candidates[name])] for name in ("place", "earlier"))
    crosses, ranks = candidates["crosses"], ranks_of(candidates)
    needed = np.where(crosses, thresholds.across, thresholds.within or 1)
    lists, similarity = np.cumsum(ranks == 0) - 1, np.zeros(len(candidates))
    is_settled, is_match = np.zeros(len(candidates), np.bool_), np.zeros(len(candidates), np.bool_)
    for rank in range(ranks.max(initial=-1) + 1):
        pairs = np.flatnonzero((ranks == rank) & ~is_settled[lists])
        similarity[pairs] = _jaccard(shingles, own[pairs], other[pairs])
        alike = pairs[similarity[pairs] >= needed[pairs]]
        extends = _has(prefixes.take(own[alike]), contents[other[alike]])
        is_extended = _has(prefixes.take(other[alike]), contents[own[alike]])
        # One that gave way to an earlier stage of this conversation must not now take it along.
        gave_way = _has(prefixes.take(own[alike]), values(sets["like"])[other[alike]])
        gave_way &= values(sets["has_grown"])[own[alike]]
        alike = alike[crosses[alike] | ~(extends | is_extended | gave_way)]
        is_match[alike] = is_settled[lists[alike]] = True
    matches = records(
        MATCH, place=candidates["place"], like=contents[other], similarity=similarity, crosses=crosses
    )
    found: Records = matches[is_match]
    return found


def _jaccard(sets: Ragged, ones: Ints, others: Ints) -> NDArray[np.float64]:
    sizes = sets.sizes
    totals, shared = sizes[ones] + sizes[others], np.zeros(len(ones), np.int64)
    for some in slices_by_weight(totals, _SHINGLES_AT_ONCE):
        both = np.concatenate([_labelled(sets.take(side[some])) for side in (ones, others)])
        both.sort()
        shared[some] = np.bincount(_labels(both[~changes(both)]), minlength=some.stop - some.start)
    return shared / (totals - shared)


def _distinct(shingles: Ragged) -> Ragged:
    """The distinct shingles of each text. `conversation_words` gives fewer texts at a time than labels."""
    labelled = np.sort(_labelled(shingles))
    is_first = changes(labelled)
    return Ragged(labelled[is_first] << np.uint64(_LABEL_BITS), offsets_of(is_first)[shingles.offsets])


def _labelled(texts: Ragged) -> Hashes:
    labels = owners(texts.offsets).view(np.uint64) << np.uint64(64 - _LABEL_BITS)
    return labels | texts.hashes >> np.uint64(_LABEL_BITS)


def _labels(labelled: Hashes) -> Ints:
    return (labelled >> (64 - _LABEL_BITS)).view(np.int64)


def _has(texts: Ragged, sought: Hashes) -> Flags:
    return run_any(texts.hashes == np.repeat(sought, texts.sizes), texts.offsets)


def _ragged(column: pa.ChunkedArray) -> Ragged:
    lists = whole(column)
    return Ragged(values(lists.values), values(lists.offsets))
