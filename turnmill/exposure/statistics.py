"""All that is counted for the summary and the report. The counts of any parts add up to the whole."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from turnmill.config import EpisodeSettings
from turnmill.core.arrays import Records
from turnmill.core.blocks import Earlier, label_codes
from turnmill.dataset.measures import Pool
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.exposure.block import BlockExposure
from turnmill.exposure.pool import add_pools
from turnmill.exposure.texts import top_texts
from turnmill.exposure.totals import Totals

MOST_TURNS = 4096  # longer conversations count as this long


class DuplicateGroup(NamedTuple):
    """The duplicates in one source of another's episodes, or of its own, and where the first one is."""

    episodes: int
    block: int
    row: int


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
    def of_block(
        cls, shown: BlockExposure, number: int, kept: Sequence[str], settings: EpisodeSettings
    ) -> "Statistics":
        block, duplicates = shown.block, _duplicates(shown.block, number)
        if not len(shown.rows):
            return cls(duplicates=duplicates)
        own = block.per_turn("length")[shown.rows]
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
    rows = np.flatnonzero(block.per_turn("outcome") == Outcome.DUPLICATE.value)
    if not len(rows):
        return {}
    sources, names = label_codes(block.conversations["source"])
    others, other_names = label_codes(block.turns["duplicate_of"].take(rows))
    own = sources[np.searchsorted(block.offsets, rows, "right") - 1].astype(np.int64)
    _, firsts, counts = np.unique(own * len(other_names) + others, return_index=True, return_counts=True)
    return {
        (names[own[first]], other_names[others[first]]): DuplicateGroup(int(count), number, int(rows[first]))
        for first, count in zip(firsts, counts, strict=True)
    }
