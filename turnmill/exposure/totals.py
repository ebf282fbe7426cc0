"""Episodes, bytes and tokens, in the training set and as shown, by source, role and kept field."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnmill.config import EpisodeSettings
from turnmill.core.arrays import Ints
from turnmill.core.blocks import FIELD_PREFIX, Role, label_codes
from turnmill.dataset.blocks import WINDOW_COLUMNS
from turnmill.episodes.token_use import USE_COLUMNS, TokenSummary, TokenUse, add_use, token_use
from turnmill.exposure.block import BlockExposure

AMOUNTS = ("episodes", "seen", "showings", "bytes", "bytes_shown", "tokens", "tokens_shown")
FIELD_VALUES = 10_000
_FIELD_CHARACTERS = 4_000_000
_ROLES = [role.name.lower() for role in Role]

# The AMOUNTS of each value, or all but the last two where tokens are not counted. None is no value.
ByValue = dict[str | None, Ints]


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

    @classmethod
    def of_block(cls, shown: BlockExposure, kept: Sequence[str], settings: EpisodeSettings) -> "Totals":
        block, rows, totals = shown.block, shown.rows, cls()
        if not len(rows):
            return totals
        add_use(totals.use, token_use(block, shown.windows, shown.times, settings))
        lengths = [shown.sizes]
        if "tokens" in block.turns.column_names:
            lengths.append(block.per_turn("tokens")[rows].astype(np.int64))
            totals.token_lengths.update(lengths[-1].tolist())

        columns = totals.columns
        columns["role"] = _sums(shown, block.per_turn("role")[rows], _ROLES, lengths)
        whole: Ints = np.sum(list(columns["role"].values()), axis=0)
        codes, names = label_codes(block.conversations["source"])
        if codes.min() == codes.max():
            columns["source"] = {names[codes[0]]: whole}
        else:
            columns["source"] = _sums(shown, np.repeat(codes, shown.owned), names, lengths)
        for name in kept:
            if name in block.fields:
                codes, names = label_codes(block.turns[FIELD_PREFIX + name])
                columns[FIELD_PREFIX + name] = _sums(shown, codes[rows], names, lengths)
            else:
                columns[FIELD_PREFIX + name] = {None: whole}
        return totals

    def add(self, other: "Totals") -> None:
        self.uncounted |= other.uncounted
        add_use(self.use, other.use.items())
        self.token_lengths.update(other.token_lengths)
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

    def rows(self, column: str) -> list[dict[str, Any]]:
        """A row for each value, the most shown first."""
        rows = (
            {"value": value, **dict(zip(AMOUNTS, amounts.tolist(), strict=False))}
            for value, amounts in self.columns.get(column, {}).items()
        )
        return sorted(
            rows, key=lambda row: (-row["showings"], -row["episodes"], row["value"] is None, row["value"])
        )

    def tokens(self) -> TokenSummary:
        return TokenSummary.of(self.use, self.token_lengths)


def _sums(shown: BlockExposure, codes: NDArray[Any], names: Sequence[str], lengths: list[Ints]) -> ByValue:
    """`codes` index the names, with -1 for no value. Sums by value and by level of showings give the rest."""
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
