"""What only the text itself shows: private data, and sentences that recur. A large dataset is sampled.

Reading all the text once more would slow every run by a tenth, so the work here has a bound.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import ceil
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.cleaning.masking.documents import mask_texts
from turnmill.cleaning.masking.kinds import DETECTORS, KindName
from turnmill.cleaning.masking.masker import FAKES, Masker, placeholder
from turnmill.cleaning.turns import turn_texts
from turnmill.core import tuning
from turnmill.core.arrays import Ints, values, whole
from turnmill.core.blocks import TEXT_COLUMNS, Role
from turnmill.core.strings import matching, trim
from turnmill.dataset.catalog import BlockRecord, Catalog
from turnmill.dataset.folder import Store
from turnmill.dataset.plans import plan_of_rows
from turnmill.exposure.view import BlockExposure
from turnmill.planning import Plan

# IP addresses are too often a server's to be worth a warning.
_COUNTED: tuple[KindName, ...] = ("email", "phone", "card", "secret")
_LISTED = 10
_MOST_BLOCKS = 64  # however small, each takes a few milliseconds
_SENTENCE_ENDS = (". ", "! ", "? ", ": ", " - ", " \u2013 ", " \u2014 ", " | ", "\u3002", "\uff01", "\uff1f")
# Four words, or six characters of a script without spaces.
_LONG_ENOUGH = r"(?:\S+ ){3}\S|[\x{0e00}-\x{0eff}\x{3040}-\x{9fff}]{6}"


class Sentence(NamedTuple):
    text: str
    replies: int  # different ones
    showings: int  # of the episodes that end in those


class TextSample(NamedTuple):
    private: dict[str, int]  # by kind, in all the turns that the plan shows
    is_estimate: bool
    sentences: list[Sentence]  # those in the most replies
    replies: int  # the different ones that were looked at
    share: float  # of the training episodes, for which those stand
    placeholders: int  # that `mask` wrote in turns that get loss


class BlockSample(NamedTuple):
    """What one block adds to the sample. Its counts are scaled up to all the blocks that it stands for."""

    number: int
    private: dict[str, float]
    is_estimate: bool
    placeholders: float
    replies: pa.Array
    showings: Ints  # of each reply
    episodes: float  # for which the replies stand


class SampleTask(NamedTuple):
    store: Store
    number: int
    record: BlockRecord
    plan: Plan
    weight: float  # how many times its size the block stands for
    budget: float  # the bytes of its text that are looked at closely
    allowed: tuple[str, ...] | None  # what the dataset's steps let through, or None if it has no step

    def sample(self) -> BlockSample:
        shown = BlockExposure.load(
            self.store, self.number, self.record, self.plan, "committed", *TEXT_COLUMNS
        )
        # This style takes the fakes that a mask wrote for what they are.
        masker = Masker(_COUNTED, style="fake", allow=self.allowed or ())
        counts, thinned = _private_counts(shown, masker, self.budget)
        is_reply = shown.block.per_turn("role")[shown.ends] != Role.USER
        texts = whole(shown.block.turns["text"]).take(shown.ends[is_reply])
        every = _every(texts, self.budget)
        return BlockSample(
            self.number,
            private={kind: count * thinned * self.weight for kind, count in counts.items()},
            is_estimate=thinned * self.weight > 1,
            placeholders=0 if self.allowed is None else _placeholders_with_loss(shown) * self.weight,
            replies=texts[::every],
            showings=shown.times[is_reply][::every],
            episodes=len(shown.ends) / every,
        )


def sample_tasks(store: Store, catalog: Catalog) -> Iterator[SampleTask]:
    plan, chosen = plan_of_rows(store, catalog), dict(_chosen_blocks(catalog.blocks))
    stored = sum(catalog.blocks[number].weight for number in chosen)
    steps = [step for source in catalog.sources.values() for step in source.steps]
    allowed = tuple({each for step in steps for each in step.allowed}) if steps else None
    for number, weight in chosen.items():
        record = catalog.blocks[number]
        budget = tuning.SAMPLED_TEXT_BYTES * record.weight / stored
        yield SampleTask(store, number, record, plan, weight, budget, allowed)


def text_sample(catalog: Catalog, blocks: Iterable[BlockSample]) -> TextSample:
    blocks = sorted(blocks, key=attrgetter("number"))
    private = {kind: sum(each.private[kind] for each in blocks) for kind in _COUNTED}
    distinct = pa.concat_arrays([each.replies for each in blocks]).dictionary_encode()
    times = np.concatenate([each.showings for each in blocks])
    showings = np.bincount(values(distinct.indices), times).astype(np.int64)
    return TextSample(
        {kind: round(count) for kind, count in private.items() if count},
        any(each.is_estimate for each in blocks),
        recurring_sentences(distinct.dictionary, showings),
        len(showings),
        sum(each.episodes for each in blocks) / catalog.episodes("train"),
        round(sum(each.placeholders for each in blocks)),
    )


def recurring_sentences(replies: pa.Array, showings: Ints) -> list[Sentence]:
    """The sentences that most of these different replies share."""
    for end in _SENTENCE_ENDS:
        replies = pc.replace_substring(replies, end, "\n" if end[0] == " " else end + "\n")
    lines = pc.split_pattern(replies, "\n")
    encoded = trim(lines.flatten()).dictionary_encode()
    pairs = np.unique(values(encoded.indices).astype(np.int64) << 32 | values(lines.value_parent_indices()))
    sentence, reply = pairs >> 32, pairs & 0xFFFFFFFF
    counts, times = np.bincount(sentence), np.bincount(sentence, showings[reply])
    shared = np.flatnonzero(counts > 1)
    shared = shared[matching(encoded.dictionary.take(shared), _LONG_ENOUGH)]
    top = shared[np.argsort(-counts[shared], kind="stable")[:_LISTED]].tolist()
    return [Sentence(encoded.dictionary[each].as_py(), int(counts[each]), int(times[each])) for each in top]


def _chosen_blocks(blocks: Sequence[BlockRecord]) -> Iterator[tuple[int, float]]:
    """The numbers of evenly spaced training blocks, and how many times its size each stands for.

    Each of a few sources gets at least one.
    """
    numbers = [number for number, record in enumerate(blocks) if record.split == "train" and record.kept]
    stored = sum(blocks[number].weight for number in numbers)
    every = ceil(max(stored / tuning.SAMPLED_BLOCK_BYTES, len(numbers) / _MOST_BLOCKS))
    by_sources = defaultdict(list)
    for number in numbers:
        by_sources[tuple(tally.source for tally in blocks[number].tallies)].append(number)
    for own in by_sources.values() if len(by_sources) <= _MOST_BLOCKS else [numbers]:
        count = ceil(len(own) / every)
        chosen = [own[(2 * index + 1) * len(own) // (2 * count)] for index in range(count)]
        weight = sum(blocks[number].kept for number in own) / sum(blocks[number].kept for number in chosen)
        yield from ((number, weight) for number in chosen)


def _private_counts(shown: BlockExposure, masker: Masker, budget: float) -> tuple[Counter[str], float]:
    """What masking would hide in some of the turns that are shown, and how many turns each stands for."""
    texts = turn_texts(shown.block.turns)
    is_shown = (shown.as_context() + shown.as_continuation() > 0) & ~shown.block.per_turn("committed")
    suspects = texts.filter(masker.suspects(texts) & is_shown)
    # Confirming a suspect costs many times what splitting it into sentences does.
    texts = suspects[:: _every(suspects, budget / 4)]
    masked = mask_texts(texts, masker)
    counts = Counter[str](
        {kind: _count(masked, FAKES[kind]) - _count(texts, FAKES[kind]) for kind in _COUNTED}
    )
    return counts, len(suspects) / max(len(texts), 1) or 1


def _placeholders_with_loss(shown: BlockExposure) -> int:
    pattern = "|".join(placeholder(kind.upper()) for kind in DETECTORS)
    return sum(_count(whole(shown.block.turns[name]).take(shown.ends), pattern) for name in TEXT_COLUMNS)


def _count(texts: pa.Array, pattern: str) -> int:
    return int(pc.sum(pc.count_substring_regex(texts, pattern), min_count=0).as_py())


def _every(texts: pa.Array, budget: float) -> int:
    """The stride at which the texts fit a number of bytes."""
    return max(ceil(texts.nbytes / budget), 1)
