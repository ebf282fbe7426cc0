"""Reading an evaluation set, and finding its items in conversations.

A conversation holds an item if more than half of the item's words lie in 8-word runs that it also has.
That rule is Tülu 3's (Lambert et al., 2024). A turn of the item that is shorter than a run counts where it
equals a turn or whole sentences of one, and an item that is shorter than a run must be there whole.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.cleaning.escapes import decoded_values
from turnmill.cleaning.gather import gather_alone
from turnmill.cleaning.turns import merge_speaker_turns, turn_texts
from turnmill.cleaning.words import BYTES_AT_ONCE, Ragged, Words, short_texts, word_runs, words_of
from turnmill.config import Source
from turnmill.core.arrays import (
    Flags,
    Hashes,
    Ints,
    Records,
    changes,
    offsets_of,
    owners,
    ranges,
    records,
    run_offsets,
    run_sums,
    slices_by_weight,
    string_offsets,
    values,
)
from turnmill.core.blocks import Conversations, Kind, Role, Rows, stacked
from turnmill.core.errors import ShardError, UsageError
from turnmill.core.fingerprints import scramble
from turnmill.core.terminal import excerpt
from turnmill.reading import Span, find_shards, read_spans
from turnmill.reading.deciding import decided
from turnmill.storage.files import Files

# Scripts without spaces have none after a sentence either. A line break ends a sentence too.
_SENTENCE_END = r"""[.!?…؟।]["'”»)\]*_]*\s|[。\x{FF01}\x{FF1F}]"""


class Passages(NamedTuple):
    """What a search sees in some conversations, as hashes. The first three have one text for each turn."""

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


RUN_WORDS = 8
# Raise this whenever the search comes to find more. Each dataset is then screened again by its next run.
RULE_VERSION = 2

# `start` and `stop` count the words of all the items end to end. A run that many items have, such as an
# instruction, is `common`: it is looked for only in conversations that have enough of the rest of an item.
RUN = np.dtype([("hash", "<u8"), ("item", "<i4"), ("start", "<i4"), ("stop", "<i4"), ("common", "?")])
_COMMON_FROM = 16
_PAIRS_AT_ONCE = 1 << 20


class Holding(NamedTuple):
    """Each of these conversations holds each of these items."""

    conversations: Ints
    items: Ints


@dataclass(frozen=True)
class ItemIndex:
    """The hashed runs of some items, in the items' order. It has none of their text."""

    runs: Records
    needed: Ints  # for each item, how many of its words a conversation must have

    @classmethod
    def of(cls, turns: Ragged, offsets: Ints) -> Self:
        """The index of items whose turns have these words. `offsets` say where the turns of each begin."""
        items = turns.joined(offsets)
        long = np.flatnonzero(items.sizes >= RUN_WORDS)
        whole_runs, (short, short_hashes) = (
            word_runs(items.take(long), RUN_WORDS),
            short_texts(turns, RUN_WORDS),
        )
        starts = ranges(items.offsets[long], whole_runs.sizes)
        runs = records(
            RUN,
            hash=np.concatenate([whole_runs.hashes, short_hashes]),
            item=np.concatenate([np.repeat(long, whole_runs.sizes), owners(offsets)[short]]),
            start=np.concatenate([starts, turns.offsets[short]]),
            stop=np.concatenate([starts + RUN_WORDS, turns.offsets[short + 1]]),
        )
        runs = runs.take(np.argsort(runs["start"], kind="stable"))
        needed = np.where(items.sizes < RUN_WORDS, items.sizes, items.sizes // 2 + 1)
        _, which, uses = np.unique(runs["hash"], return_inverse=True, return_counts=True)
        # Where an item's common runs would be enough by themselves, only the most common stay so.
        least = np.full(len(needed), _COMMON_FROM)
        while True:
            runs["common"] = uses[which] >= least[runs["item"]]
            if not (too_many := cls(runs, needed).common_words >= np.maximum(needed, 1)).any():
                return cls(runs, needed)
            least[too_many] *= 2

    def passages(self, block: Conversations, words: Iterable[Words]) -> Iterator[Passages]:
        """What `holdings` needs of a block. It is cut into sentences only if some item has a short turn."""
        return passages_of(block, words, RUN_WORDS if self._has_short_turns else 0)

    def holdings(self, passages: Iterable[Passages]) -> Iterator[Holding]:
        """Conversations are numbered through all of `passages`."""
        found = Ragged.chained(map(self._found, passages))
        # Those that have the same runs are judged once, so shared boilerplate costs nothing.
        sums = np.diff(np.append(np.uint64(0), np.cumsum(scramble(found.hashes + 1)))[found.offsets])
        _, firsts, group = np.unique(sums, return_index=True, return_inverse=True)
        members, bounds = np.argsort(group, kind="stable"), offsets_of(np.bincount(group))
        found = found.take(firsts)
        postings = np.diff(self._postings.offsets)[found.hashes]
        for some in slices_by_weight(run_sums(postings, found.offsets), _PAIRS_AT_ONCE):
            groups, items = self._held(found.take(np.arange(some.start, some.stop)))
            edges = run_offsets(changes(groups))
            for number, start, stop in zip(groups[edges[:-1]] + some.start, edges, edges[1:], strict=False):
                yield Holding(members[bounds[number] : bounds[number + 1]], items[start:stop])

    @cached_property
    def common_words(self) -> Ints:
        """For each item, how many of its words lie in common runs."""
        common = self.runs[self.runs["common"]]
        _, items, words = _covered(np.zeros(len(common), np.int64), common)
        return np.bincount(items, words, len(self.needed)).astype(np.int64)

    @cached_property
    def _has_short_turns(self) -> bool:
        return bool((self.runs["stop"] - self.runs["start"] < RUN_WORDS).any())

    @cached_property
    def _distinct(self) -> tuple[Hashes, Ints]:
        """The distinct hashes in order, and the number of each run's among them."""
        return np.unique(self.runs["hash"], return_inverse=True)

    @cached_property
    def _slots(self) -> Flags:
        """True at the first bits of each hash. It rules out nearly all other runs without a search."""
        slots = np.zeros(1 << min((32 * len(self.runs)).bit_length() + 1, 26), np.bool_)
        slots[_first_bits(self.runs["hash"], len(slots))] = True
        return slots

    @cached_property
    def _postings(self) -> Ragged:
        """For each distinct hash, the indices of its runs that are not common."""
        (hashes, numbers), rare = self._distinct, np.flatnonzero(~self.runs["common"])
        postings = rare[np.argsort(numbers[rare], kind="stable")]
        return Ragged(postings.view(np.uint64), offsets_of(np.bincount(numbers[rare], minlength=len(hashes))))

    def _found(self, passages: Passages) -> Ragged:
        """For each conversation, the numbers of the hashes that it has, in order."""
        words, value_words, sentences = (each.joined(passages.offsets) for each in passages[:3])
        found = [self._found_in(sentences)]
        for texts in (words, value_words):
            # A conversation of a few words is one run, which must not pass for a sentence.
            in_runs = self._found_in(word_runs(texts, RUN_WORDS))
            found.append(in_runs[texts.sizes[in_runs >> 32] >= RUN_WORDS])
        pairs = _sorted_set(np.concatenate(found))
        offsets = np.searchsorted(pairs >> 32, np.arange(len(passages.offsets)))
        return Ragged((pairs & 0xFFFFFFFF).view(np.uint64), offsets)

    def _found_in(self, texts: Ragged) -> Ints:
        """For each of the texts' hashes that some item has, its text and its number, packed in 64 bits."""
        hashes, sought = self._distinct[0], texts.hashes
        maybe = np.flatnonzero(self._slots.take(_first_bits(sought, len(self._slots))))
        numbers = np.searchsorted(hashes, sought[maybe])
        is_there = hashes.take(numbers, mode="clip") == sought[maybe]
        holders = np.searchsorted(texts.offsets, maybe[is_there], "right") - 1
        packed: Ints = holders << 32 | numbers[is_there]
        return packed

    def _held(self, found: Ragged) -> tuple[Ints, Ints]:
        """The pairs of a conversation and an item that it holds, in order."""
        holders, numbers = owners(found.offsets), found.hashes.view(np.int64)
        postings = self._postings.take(numbers)
        pairs = np.sort(np.repeat(holders, postings.sizes) << 32 | postings.hashes.view(np.int64))
        near, items, words = _covered(pairs >> 32, self.runs.take(pairs & 0xFFFFFFFF))
        is_held = words >= self.needed[items]
        unsure = np.flatnonzero(~is_held & (words + self.common_words[items] >= self.needed[items]))

        has, firsts = holders << 32 | numbers, np.searchsorted(self.runs["item"], items[unsure])
        sizes = np.searchsorted(self.runs["item"], items[unsure], "right") - firsts
        for some in slices_by_weight(sizes, _PAIRS_AT_ONCE):
            pair, every = np.repeat(unsure[some], sizes[some]), ranges(firsts[some], sizes[some])
            sought = near[pair] << 32 | self._distinct[1][every]
            is_there = has.take(np.searchsorted(has, sought), mode="clip") == sought
            judged, item, total = _covered(pair[is_there], self.runs.take(every[is_there]))
            is_held[judged] = total >= self.needed[item]
        return near[is_held], items[is_held]


def _covered(holders: Ints, runs: Records) -> tuple[Ints, Ints, Ints]:
    """Each holder and item, and how many words its runs cover. They come in order of holder and start."""
    starts, stops = holders << 32 | runs["start"], holders << 32 | runs["stop"]
    reached = np.append(0, np.maximum.accumulate(stops))
    added = np.maximum(stops - np.maximum(starts, reached[:-1]), 0)
    offsets = run_offsets(changes(holders, runs["item"]))
    return holders[offsets[:-1]], runs["item"][offsets[:-1]].astype(np.int64), run_sums(added, offsets)


def _first_bits(hashes: Hashes, slots: int) -> Ints:
    return (hashes >> (65 - slots.bit_length())).view(np.int64)


def _sorted_set(numbers: Ints) -> Ints:
    numbers.sort()
    return numbers[changes(numbers)]


class Items(NamedTuple):
    """The items of one set, in the order of its records."""

    texts: pa.LargeListArray  # the turns of each
    words: Ragged  # of each of those turns


def read_items(source: Source, files: Files) -> Items:
    """An item is the field named `text`; or else a pair's context, the user's turns, or a statement."""
    where = ", ".join(source.path)
    if source.layout == "auto" and source.fields.names() == [source.fields.text]:
        source = source.model_copy(update={"layout": "text"})
    try:
        found = [_items_of(block) for block in _blocks(source.as_evaluation_set(), files)]
    except ShardError as error:
        # Not a ShardError, since `watch` would set the file aside and go on without its protection.
        raise UsageError(f"The evaluation set cannot be read. {error}") from error
    texts = pa.concat_arrays(found) if found else pa.array([], pa.large_list(pa.string()))
    turns = texts.values
    parts = slices_by_weight(np.diff(string_offsets(turns)), BYTES_AT_ONCE)
    words = [words_of(turns[some]) for some in parts]
    if not any(len(some.hashes) for some in words):
        raise UsageError(
            f"The evaluation set {where} is empty: it has no item with any words. Check its path."
        )
    return Items(texts, Ragged.chained(words))


def index_of(sets: Sequence[Items]) -> ItemIndex:
    """The items of all the sets, numbered through."""
    sizes = np.concatenate([np.diff(each.texts.offsets) for each in sets])
    return ItemIndex.of(Ragged.chained(each.words for each in sets), offsets_of(sizes))


def _blocks(source: Source, files: Files) -> Iterator[Conversations]:
    if not (shards := find_shards(source, files)):
        raise UsageError(f"The evaluation set {', '.join(source.path)} matches no data file. Check its path.")
    source, rows = decided(source, shards, files), []
    for block in read_spans([Span(shard, 0, shard.size, 1) for shard in shards], source, (), files):
        # An item that is not read would be trained on, so no share of rejects is allowed.
        if block.ledger.rejects:
            reject = block.ledger.rejects[0]
            problem = f"line {reject.line}: {reject.reason} ({excerpt(reject.detail, 200)})"
            raise ShardError(reject.shard, f"{problem}. Mend it, or name the field that holds the items.")
        if isinstance(block, Rows):
            rows.append(block.table)
        else:
            yield block
    if rows:
        yield gather_alone(Rows(stacked(rows), source.name), source)


def _items_of(unmerged: Conversations) -> pa.LargeListArray:
    block = merge_speaker_turns(unmerged)
    is_statement = (block.per_conversation("kind") == Kind.EXPERIENCE)[block.owner]
    is_item = np.isin(block.per_turn("role"), (Role.USER, Role.UNKNOWN)) | is_statement
    offsets = offsets_of(run_sums(is_item, block.offsets))
    return pa.LargeListArray.from_arrays(offsets, turn_texts(block.turns).filter(is_item))
