"""All that is counted for the summary and the report. The counts of any parts add up to the whole."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from turnmill.config import EpisodeSettings
from turnmill.core.arrays import SLOTS, Flags, Ints, Records, changes, in_order, records, slots_of
from turnmill.core.blocks import FIELD_PREFIX, Earlier, Role, label_codes
from turnmill.core.partitions import Parcel, partition_count, partitions_of
from turnmill.dataset.blocks import WINDOW_COLUMNS
from turnmill.dataset.catalog import Pool
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.token_use import USE_COLUMNS, TokenSummary, TokenUse, add_use, needed_limits, token_use
from turnmill.exposure.pool import add_pools
from turnmill.exposure.view import BlockExposure

AMOUNTS = ("episodes", "seen", "showings", "bytes", "bytes_shown", "tokens", "tokens_shown")
FIELD_VALUES = 10_000
_FIELD_CHARACTERS = 4_000_000
_ROLES = [role.name.lower() for role in Role]

# The AMOUNTS of each value, or all but the last two where tokens are not counted. None is no value.
ByValue = dict[str | None, Ints]

MOST_TURNS = 4096  # longer conversations count as this long

USES = ("as_continuation", "as_context")
_COUNTS = ("episodes", *USES)
# `block` and `turn` are where the text first stands.
TEXT = np.dtype([("digest", "<u8"), ("block", "<i4"), ("turn", "<i4"), *((name, "<i8") for name in _COUNTS)])
LISTED = 10

_FULLEST = 32


def total_columns(kept: Sequence[str], settings: EpisodeSettings) -> list[str]:
    """What `Totals.of_block` reads."""
    tokens = USE_COLUMNS if settings.tokenizer else ()
    return [*WINDOW_COLUMNS, "source", *tokens, *(FIELD_PREFIX + name for name in kept)]


@dataclass
class Totals:
    # By "source", by the "role" of the continuation's speaker, and by each kept field's column.
    columns: dict[str, ByValue] = field(default_factory=dict)
    uncounted: set[str] = field(default_factory=set)  # columns with too many values
    use: dict[str, TokenUse] = field(default_factory=dict)  # by source
    token_lengths: Counter[int] = field(default_factory=Counter)
    needed: Counter[int] = field(default_factory=Counter)  # by the episodes that are too long, in any split

    @classmethod
    def of_block(cls, shown: BlockExposure, kept: Sequence[str], settings: EpisodeSettings) -> "Totals":
        block, ends, totals = shown.block, shown.ends, cls(needed=needed_limits(shown.block))
        if not len(ends):
            return totals
        add_use(totals.use, token_use(block, shown.windows, shown.times, settings))
        lengths = [shown.sizes]
        if "tokens" in block.turns.column_names:
            lengths.append(block.per_turn("tokens")[ends].astype(np.int64))
            totals.token_lengths.update(lengths[-1].tolist())

        columns = totals.columns
        columns["role"] = _sums(shown, block.per_turn("role")[ends], _ROLES, lengths)
        whole: Ints = np.sum(list(columns["role"].values()), axis=0)
        codes, names = label_codes(block.conversations["source"])
        if codes.min() == codes.max():
            columns["source"] = {names[codes[0]]: whole}
        else:
            columns["source"] = _sums(shown, np.repeat(codes, shown.owned), names, lengths)
        for name in kept:
            if name in block.fields:
                codes, names = label_codes(block.turns[FIELD_PREFIX + name])
                columns[FIELD_PREFIX + name] = _sums(shown, codes[ends], names, lengths)
            else:
                columns[FIELD_PREFIX + name] = {None: whole}
        return totals

    def add(self, other: "Totals") -> None:
        self.uncounted |= other.uncounted
        add_use(self.use, other.use.items())
        self.token_lengths.update(other.token_lengths)
        self.needed.update(other.needed)
        for name, more in other.columns.items():
            own = self.columns.setdefault(name, {})
            for value, amounts in more.items():
                own[value] = own[value] + amounts if value in own else amounts

    def drop_large_fields(self) -> None:
        """A field may have a value for every conversation, and statistics must not grow with the corpus."""
        for name, own in self.columns.items():
            is_large = len(own) > FIELD_VALUES or sum(len(value or "") for value in own) > _FIELD_CHARACTERS
            if is_large and name.startswith(FIELD_PREFIX):
                self.uncounted.add(name)
        self.columns = {name: own for name, own in self.columns.items() if name not in self.uncounted}

    def by_value(self, column: str) -> list[dict[str, Any]]:
        """An entry for each value of the column, the most shown first."""
        entries = (
            {"value": value, **dict(zip(AMOUNTS, amounts.tolist(), strict=False))}
            for value, amounts in self.columns.get(column, {}).items()
        )
        return sorted(
            entries,
            key=lambda entry: (
                -entry["showings"],
                -entry["episodes"],
                entry["value"] is None,
                entry["value"],
            ),
        )

    def tokens(self) -> TokenSummary:
        return TokenSummary.of(self.use, self.token_lengths, self.needed)


def _sums(shown: BlockExposure, codes: NDArray[Any], names: Sequence[str], lengths: list[Ints]) -> ByValue:
    """The AMOUNTS of each of the names, which `codes` index. A code of -1 stands for no value."""
    (times, levels), labels = shown.levels, [None, *names]
    index, size = (codes.astype(np.int64) + 1) * len(times) + levels, len(labels) * len(times)
    episodes = np.bincount(index, minlength=size).reshape(-1, len(times))
    columns = [episodes.sum(axis=1), episodes @ (times > 0), episodes @ times]
    for each in lengths:
        sums = np.zeros_like(episodes)
        np.add.at(sums.reshape(-1), index, each)
        columns += [sums.sum(axis=1), sums @ times]
    amounts = np.column_stack(columns)
    return {labels[code]: amounts[code] for code in np.flatnonzero(columns[0]).tolist()}


class DuplicateGroup(NamedTuple):
    """The duplicates in one source of another's episodes, or of its own, and where the first one is."""

    episodes: int
    block: int
    turn: int


@dataclass
class Statistics:
    shown: Counter[int] = field(default_factory=Counter)  # training episodes by their showings
    continuation_bytes: int = 0  # as shown
    lengths: dict[str, Counter[int]] = field(default_factory=dict)  # how often each occurs
    totals: Totals = field(default_factory=Totals)
    duplicates: dict[tuple[str, str], DuplicateGroup] = field(default_factory=dict)  # by the two sources
    pool: Pool = field(default_factory=lambda: add_pools([]))
    texts: Records = field(default_factory=lambda: top_texts([]))

    @classmethod
    def of_block(cls, shown: BlockExposure, kept: Sequence[str], settings: EpisodeSettings) -> "Statistics":
        block, duplicates = shown.block, _duplicates(shown.block, shown.number)
        if not len(shown.ends):
            return cls(totals=Totals.of_block(shown, kept, settings), duplicates=duplicates)
        own = block.per_turn("length")[shown.ends]
        # A conversation that a later commit extended counts once, at the length that it first had.
        is_first = block.per_conversation("earlier") != Earlier.TRAINED_ON
        turns = block.per_conversation("size")[(shown.owned > 0) & is_first]
        lengths = {
            "turns": _counted(np.minimum(turns, MOST_TURNS), np.arange(MOST_TURNS + 1)),
            "continuation": _rounded(own),
            "context": _rounded(shown.sizes - own),
        }
        totals = Totals.of_block(shown, kept, settings)
        totals.drop_large_fields()
        times, levels = shown.levels
        return cls(_counted(levels, times), int(own @ shown.times), lengths, totals, duplicates)

    @classmethod
    def merged(cls, counted: Iterable["Statistics"]) -> "Statistics":
        parts, whole = list(counted), cls()
        whole.pool = add_pools(part.pool for part in parts)
        whole.texts = top_texts(part.texts for part in parts)
        for part in parts:
            whole.shown.update(part.shown)
            whole.continuation_bytes += part.continuation_bytes
            whole.totals.add(part.totals)
            whole.totals.drop_large_fields()
            for name, counts in part.lengths.items():
                whole.lengths.setdefault(name, Counter()).update(counts)
            for key, new in part.duplicates.items():
                old = whole.duplicates.get(key, new._replace(episodes=0))
                whole.duplicates[key] = DuplicateGroup(old.episodes + new.episodes, *min(old[1:], new[1:]))
        return whole


def _counted(index: NDArray[Any], numbers: NDArray[Any]) -> Counter[int]:
    """How often the index names each of the numbers."""
    counts = np.bincount(index)
    used = np.flatnonzero(counts)
    return Counter(dict(zip(map(int, numbers[used]), counts[used].tolist(), strict=True)))


def _rounded(lengths: NDArray[Any]) -> Counter[int]:
    """Lengths that are exact up to 256, and then rounded down by under 1%: the first 16 bits of a float."""
    starts = (np.arange(1 << 15, dtype=np.int32) << 16).view(np.float32)
    return _counted(lengths.astype(np.float32).view(np.int32) >> 16, starts)


def _duplicates(block: Episodes, number: int) -> dict[tuple[str, str], DuplicateGroup]:
    turns = np.flatnonzero(block.per_turn("outcome") == Outcome.DUPLICATE.value)
    if not len(turns):
        return {}
    sources, names = label_codes(block.conversations["source"])
    others, other_names = label_codes(block.turns["duplicate_of"].take(turns))
    own = sources[np.searchsorted(block.offsets, turns, "right") - 1].astype(np.int64)
    _, firsts, counts = np.unique(own * len(other_names) + others, return_index=True, return_counts=True)
    return {
        (names[own[first]], other_names[others[first]]): DuplicateGroup(int(count), number, int(turns[first]))
        for first, count in zip(firsts, counts, strict=True)
    }


class HeavyHitters(NamedTuple):
    """Where the texts that are shown most may be, so that they are counted without gathering every text.

    The first scan adds each block's showings into a table of hash slots. Only the texts in the fullest
    slots are then counted. No other text can have more showings than the fullest slot that was left out.
    """

    slots: Flags
    ceilings: tuple[int, ...]  # for each use, the most showings that a text in another slot can have

    @classmethod
    def of(cls, sketch: Ints) -> "HeavyHitters":
        slots, ceilings = np.zeros(SLOTS, np.bool_), np.partition(sketch, -_FULLEST)[:, -_FULLEST]
        for showings, ceiling in zip(sketch, ceilings, strict=True):
            slots |= showings > ceiling
            slots[np.flatnonzero((showings == ceiling) & (ceiling > 0))[:_FULLEST]] = True
        return cls(slots, tuple(ceilings.tolist()))


def showings_by_slot(shown: BlockExposure) -> Ints:
    """For each use, the block's showings by hash slot. Those of blocks add up."""
    slots, sketch = slots_of(shown.block.per_turn("digest")), np.zeros((len(USES), SLOTS), np.int64)
    np.add.at(sketch[0], slots[shown.ends], shown.times)
    np.add.at(sketch[1], slots, shown.as_context())
    return sketch


def frequent_texts(shown: BlockExposure, heavy: HeavyHitters) -> Parcel:
    """The block's counts of each text in a slot of the heavy hitters."""
    digests = shown.block.per_turn("digest")
    turns = np.flatnonzero(heavy.slots.take(slots_of(digests)))
    if not (len(turns) and len(shown.ends)):
        return Parcel(np.zeros(0, TEXT), turns[:0], shown.number)
    order, digests = in_order(digests[turns])
    turns, starts = turns[order], np.flatnonzero(changes(digests))
    texts = records(TEXT, digest=digests[starts], block=shown.number, turn=turns[starts])
    is_end = shown.block.per_turn("outcome")[turns] == Outcome.KEPT.value
    amounts = is_end, shown.as_continuation()[turns], shown.texts_as_context(turns, digests)
    for name, amount in zip(_COUNTS, amounts, strict=True):
        texts[name] = np.add.reduceat(amount, starts, dtype=np.int64)
    # The heavy hitters hold a few times _FULLEST of the slots, and so that share of the rarer texts.
    partitions = partition_count(shown.plan.row_stop * 4 * _FULLEST // SLOTS)
    return Parcel(texts, partitions_of(texts["digest"], partitions), shown.number)


def top_of_partition(texts: Records) -> Records:
    """The most shown texts, once each one's counts are added up. A text is located in its first block."""
    texts = texts.take(np.argsort(texts["block"], kind="stable"))
    order, digests = in_order(texts["digest"])
    starts = np.flatnonzero(changes(digests))
    totals = texts.take(order[starts])
    for name in _COUNTS:
        totals[name] = np.add.reduceat(texts[name][order], starts)
    return top_texts([totals])


def most_shown(texts: Records, use: str) -> Records:
    """The repeated texts that are shown most in this use, and one more than are listed."""
    repeated = texts[texts["episodes" if use == "as_continuation" else use] > 1]
    top: Records = repeated[np.lexsort([repeated["digest"], -repeated[use]])[: LISTED + 1]]
    return top


def top_texts(parts: Iterable[Records]) -> Records:
    """The texts that are shown most in either use, from the totals of different partitions."""
    texts = np.concatenate([np.zeros(0, TEXT), *parts])
    top: Records = np.unique(np.concatenate([most_shown(texts, use) for use in USES]))
    return top
