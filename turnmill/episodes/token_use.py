"""How many tokens the training episodes of a source feed a model, and how many they could."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple, replace

from turnmill.config import EpisodeSettings
from turnmill.core.arrays import Flags, Ints, changes, run_offsets
from turnmill.core.blocks import label_codes
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.windows import Windows

USE_COLUMNS = ("tokens", "loss_tokens", "reused", "row", "computed", "needed")
PERCENTILES = (50, 90, 99)


class TokenUse(Struct, frozen=True):
    """Sums, with each episode counted once. Without a tokenizer the lengths are in bytes."""

    episodes: int = 0
    rows: int = 0  # with `pack`
    shortened: int = 0  # contexts that lost turns to a limit
    fed: int = 0  # as whole sequences
    computed: int = 0  # with each row as a prefix tree; formats 1 and 2 did not count it
    with_loss: int = 0
    loss_unknown: int = 0  # episodes stored in format 1, which did not count it
    folded: int = 0  # what `pack` feeds
    unbroken: int = 0  # one sequence for each conversation, or for each of its windows
    fed_shown: int = 0  # these three count each showing
    computed_shown: int = 0
    with_loss_shown: int = 0

    @classmethod
    def total(cls, parts: Iterable["TokenUse"]) -> "TokenUse":
        return cls(*map(sum, zip(*map(astuple, parts), strict=True)))

    def repeated(self, times: float) -> "TokenUse":
        """The tokens and rows of a pass that shows each row this often."""
        names = ("rows", "fed", "computed", "with_loss", "folded", "unbroken")
        return replace(self, **{name: round(getattr(self, name) * times) for name in names})

    def fill(self, settings: EpisodeSettings) -> float:
        """How much of their limit the packed rows use."""
        used = self.computed if settings.pack == "tree" else self.fed
        return used / max(self.rows * (settings.max_tokens or 0), 1)


class TokenSummary(Struct, frozen=True, omit_defaults=True):
    sources: dict[str, TokenUse]
    lengths: dict[str, int]  # of the episodes in tokens: p50, p90, p99 and max
    needed: dict[int, int] = {}  # how many of the episodes that are too long need each `max_tokens`

    @classmethod
    def of(
        cls, sources: Mapping[str, TokenUse], lengths: Mapping[int, int], needed: Mapping[int, int]
    ) -> "TokenSummary":
        """`lengths` and `needed` count the kept episodes and the too long ones, by their tokens."""
        return cls(dict(sorted(sources.items())), percentiles(lengths), dict(sorted(needed.items())))

    def limit_losing(self, most: int) -> int | None:
        """The lowest `max_tokens` over the present one at which at most this many episodes are too long."""
        over = sum(self.needed.values())
        for limit, count in sorted(self.needed.items()):
            if (over := over - count) <= most:
                return limit
        return None

    @property
    def total(self) -> TokenUse:
        return TokenUse.total(self.sources.values())


def token_use(
    block: Episodes, windows: Windows, times: Ints, settings: EpisodeSettings
) -> Iterator[tuple[str, TokenUse]]:
    """The use by each run of one source's kept episodes, which have these windows and showings."""
    if not len(times) or not (settings.tokenizer or settings.max_context_turns or settings.format == "chat"):
        return
    turns = windows.target
    lengths = block.per_turn("tokens")[turns].astype(np.int64) if settings.tokenizer else block.sizes(windows)
    folded = unbroken = _added(lengths, changes(windows.first))
    loss = np.zeros_like(lengths)
    if settings.tokenizer and "loss_tokens" in block.turns.column_names:
        loss = block.per_turn("loss_tokens")[turns].astype(np.int64)
        chains = np.cumsum((block.per_turn("reused") == 0) & (block.per_turn("tokens") > 0))
        folded = np.where(loss > 0, _added(lengths, changes(chains[turns])), unbroken)
    fed = computed = folded if settings.pack else lengths
    if "computed" in block.turns.column_names:
        computed = block.per_turn("computed")[turns].astype(np.int64)
    amounts = {
        "shortened": windows.first > windows.lead,
        "fed": fed,
        "computed": computed,
        "with_loss": loss,
        "loss_unknown": (loss == 0) & (lengths > 1),
        "folded": folded,
        "unbroken": unbroken,
        "fed_shown": fed * times,
        "computed_shown": computed * times,
        "with_loss_shown": loss * times,
    }
    codes, names = label_codes(block.conversations["source"])
    codes = codes[block.owner[turns]]
    for start, stop in pairwise(run_offsets(changes(codes)).tolist()):
        sums = {name: int(each[start:stop].sum()) for name, each in amounts.items()}
        rows = len(np.unique(block.per_turn("row")[turns[start:stop]])) if settings.pack else 0
        yield names[codes[start]], TokenUse(episodes=stop - start, rows=rows, **sums)


def needed_limits(block: Episodes) -> Counter[int]:
    """How many episodes are too long, by the limit that they need. That is rounded up, by at most 3%."""
    if "needed" not in block.turns.column_names:
        return Counter()
    needed = block.per_turn("needed")[block.turns_with(Outcome.TOO_LONG)].astype(np.int64)
    needed = needed[needed > 0]
    step = 1 << np.maximum(np.log2(needed).astype(np.int64) - 5, 0)
    return Counter((-(-needed // step) * step).tolist())


def add_use(sources: dict[str, TokenUse], more: Iterable[tuple[str, TokenUse]]) -> None:
    for name, use in more:
        sources[name] = TokenUse.total([sources.get(name, TokenUse()), use])


def percentiles(counts: Mapping[int, int]) -> dict[str, int]:
    """The percentiles of lengths that occur this often. At least half are at most p50, and so on."""
    if not counts:
        return {}
    lengths = sorted(counts)
    passed = np.cumsum([counts[each] for each in lengths])
    found = {f"p{each}": lengths[np.searchsorted(100 * passed, each * passed[-1])] for each in PERCENTILES}
    return found | {"max": lengths[-1]}


def _added(lengths: Ints, opens: Flags) -> Ints:
    """What each length adds to the one before it, in runs that begin where `opens` is true."""
    added: Ints = lengths - np.roll(lengths, 1) * ~opens
    return added
