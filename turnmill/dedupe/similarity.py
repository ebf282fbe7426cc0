"""Finding alike conversations: candidates by MinHash, which the exact Jaccard similarity then confirms.

Candidates share a band of their signatures. Boilerplate can put a million conversations in one band, so each
is held only against the first few of the band, and keeps only its likeliest candidates. Those do not depend
on what comes later, so appends equal one run.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from turnmill.cleaning.words import WORD_COLUMNS, Ragged, Words, conversation_words, word_runs
from turnmill.core.arrays import (
    Flags,
    Hashes,
    Ints,
    Records,
    changes,
    has_twin,
    in_order,
    offsets_of,
    owners,
    records,
    run_any,
    run_offsets,
    run_ranks,
    slices_by_weight,
    values,
    whole,
)
from turnmill.core.blocks import Conversations, Earlier
from turnmill.core.fingerprints import combine, contents_of, openings, scramble, text_digests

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
    """A signature for each text. Two agree in a place with a chance that is their Jaccard similarity.

    The signature of a text with no words is all zero.
    """
    has_any = shingles.sizes > 0
    starts, hashes = shingles.offsets[:-1][has_any], (shingles.hashes >> 32).astype(np.uint32)
    least, permuted = np.empty((PLACES, len(starts)), np.uint32), np.empty_like(hashes)
    for multiplier, minima in zip(_MULTIPLIERS, least, strict=True):
        np.minimum.reduceat(np.multiply(hashes, multiplier, out=permuted), starts, out=minima)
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


LEAK_THRESHOLD = 0.8

# What a dataset stores of each conversation. `content` is a hash of its turns. `kin` is shared by the
# branches of a tree and by the stages of a conversation that commits have extended, and is otherwise zero.
SKETCH = np.dtype([("content", "<u8"), ("kin", "<u8"), ("signature", "<u2", PLACES)])
# Here a place is a block's number and a conversation's index.
BAND = np.dtype(
    [
        ("key", "<u8"),
        ("place", "<u8"),
        ("content", "<u8"),
        ("kin", "<u8"),
        ("abridged", "<u8", PLACES // 32),
        ("validation", "?"),
        ("is_new", "?"),
        ("is_copy", "?"),  # it was stored again, to bring back episodes under new ids
        ("is_correction", "?"),  # it is like the conversation that it corrects, and is no near-duplicate
        ("is_replaced", "?"),  # it is not compared, and only shows where such a copy was read
    ]
)
CANDIDATE = np.dtype([("place", "<u8"), ("earlier", "<u8"), ("agreements", "u1"), ("crosses", "?")])

_FIRST_OF_BAND = 64
_BEST_OF_BAND = 4
_BEST_OF_ALL = 12
_PAIRS_AT_ONCE = 1 << 14
_BANDS_AT_ONCE = 1 << 18


class Thresholds(NamedTuple):
    """The similarity from which a conversation is dropped."""

    within: float | None  # for an earlier one of its own split
    across: float  # for a training one, if it is in validation

    @classmethod
    def of(cls, near_duplicates: float | None) -> "Thresholds":
        return cls(near_duplicates, min(near_duplicates or 1, LEAK_THRESHOLD))


def bands_of(sketches: Records, places: Hashes, thresholds: Thresholds, **flags: bool | Flags) -> Records:
    keys = band_keys(sketches["signature"], thresholds.across)
    each = records(
        BAND,
        place=places,
        content=sketches["content"],
        kin=sketches["kin"],
        abridged=abridged(sketches["signature"]),
        **flags,
    )
    bands = each.repeat(keys.shape[1])
    bands["key"] = keys.ravel()
    return bands


def find_candidates(bands: Records, thresholds: Thresholds) -> Iterator[Records]:
    """The CANDIDATEs among one partition's bands, in parts of a bounded size. One of each pair is new."""
    order, keys = in_order(bands["key"])
    is_shared = has_twin(changes(keys))
    order, offsets = order[is_shared], run_offsets(changes(keys[is_shared]))
    held, size = [], 0
    for some in slices_by_weight(np.diff(offsets), _BANDS_AT_ONCE):
        indices = order[offsets[some.start] : offsets[some.stop]]
        indices = indices[np.lexsort([bands[name][indices] for name in ("place", "key")])]
        for found in _candidates(_in_reading_order(bands.take(indices)), thresholds):
            held.append(found)
            if (size := size + len(found)) >= _BANDS_AT_ONCE:
                yield np.concatenate(held)
                held, size = [], 0
    if size:
        yield np.concatenate(held)


def _in_reading_order(bands: Records) -> Records:
    """Takes whole bands, sorted by place, and moves each copy back to where its content was first read."""
    if bands["is_copy"].any():
        equal = np.lexsort([bands["content"], bands["key"]])
        opens = changes(bands["key"][equal], bands["content"][equal])
        first = np.empty(len(bands), np.int64)
        first[equal] = equal[opens][np.cumsum(opens) - 1]
        bands = bands.take(
            np.argsort(np.where(bands["is_copy"], first, np.arange(len(bands))), kind="stable")
        )
    return bands.compress(~bands["is_replaced"]) if bands["is_replaced"].any() else bands


def _candidates(bands: Records, thresholds: Thresholds) -> Iterator[Records]:
    """The CANDIDATEs within whole bands, each of which is in reading order."""
    if thresholds.within and bands["is_correction"].any():
        yield from _candidates(bands, thresholds._replace(within=None))
        if len(others := bands[~bands["is_correction"]]):
            yield from (each[~each["crosses"]] for each in _candidates(others, thresholds))
        return
    band, validation = np.cumsum(changes(bands["key"])) - 1, bands["validation"]

    # Training is numbered first, so each band has a side of training and then one of validation.
    side = 2 * band + validation
    by_content = np.lexsort([bands["content"], side])
    firsts = np.sort(by_content[changes(side[by_content], bands["content"][by_content])])
    starts = np.searchsorted(side[firsts], side)

    held_out = np.flatnonzero(validation)
    training = np.searchsorted(side[firsts], side[held_out] - 1)
    yield from _best(bands, held_out, firsts, training, starts[held_out], thresholds.across, crosses=True)
    if thresholds.within:
        everyone = np.arange(len(bands))
        stops = np.searchsorted(firsts, everyone)
        yield from _best(bands, everyone, firsts, starts, stops, thresholds.within, crosses=False)


def likeliest(candidates: Records) -> Records:
    """Each conversation's best candidates in its own split and across, once each and the best first."""
    columns = [candidates[name] for name in ("earlier", "agreements", "crosses", "place")]
    ranked = candidates.take(np.lexsort([columns[0], ~columns[1], *columns[2:]]))
    ranked = ranked[changes(ranked["place"], ranked["earlier"])]
    best: Records = ranked[ranks_of(ranked) < _BEST_OF_ALL]
    return best


def ranks_of(candidates: Records) -> Ints:
    """The rank of each candidate, from 0, in its list from `likeliest`."""
    return run_ranks(changes(candidates["place"], candidates["crosses"]))


def _best(
    bands: Records, later: Ints, firsts: Ints, starts: Ints, stops: Ints, threshold: float, *, crosses: bool
) -> Iterator[Records]:
    """For each of the `later` bands, its best candidates among its range of the `firsts`."""
    counts = np.minimum(stops - starts, _FIRST_OF_BAND)
    packed = np.ascontiguousarray(bands["abridged"].T)
    place, content, kin, is_new = (bands[name].copy() for name in ("place", "content", "kin", "is_new"))
    for count in np.unique(counts[counts > 0]).tolist():
        chosen = np.flatnonzero(counts == count)
        for some in np.array_split(chosen, len(chosen) * count // _PAIRS_AT_ONCE + 1):
            own, others = later[some, None], firsts[starts[some, None] + np.arange(count)]
            scores = agreements(packed.take(own, axis=1), packed.take(others, axis=1))
            is_open: Flags = (is_new[own] | is_new[others]) & (scores >= fewest_agreements(threshold))
            if not crosses:
                is_open &= (content[own] != content[others]) & ((kin[own] != kin[others]) | (kin[own] == 0))
            scores *= is_open
            best = np.argsort(~scores, axis=1, kind="stable")[:, :_BEST_OF_BAND]
            indices, columns = np.nonzero(np.take_along_axis(scores, best, axis=1))
            columns = best[indices, columns]
            yield records(
                CANDIDATE,
                place=place[own[indices, 0]],
                earlier=place[others[indices, columns]],
                agreements=scores[indices, columns],
                crosses=crosses,
            )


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
