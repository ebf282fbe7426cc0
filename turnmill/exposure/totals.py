"""Episodes, bytes and tokens, in the training set and as shown, by source, role and kept field."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnmill.arrays import Ints
from turnmill.blocks import FIELD_PREFIX, Role, label_codes
from turnmill.exposure.shown import Shown
from turnmill.store.blocks import WINDOW_COLUMNS

AMOUNTS = ("episodes", "seen", "showings", "bytes", "bytes_shown", "tokens", "tokens_shown")
SOURCE, ROLE = "source", "role"

# The AMOUNTS of each value, or all but the last two where tokens are not counted. None is no value.
Totals = dict[str | None, Ints]

_ROLES = [role.name.lower() for role in Role]


def total_columns(kept: Sequence[str], has_tokens: bool) -> list[str]:
    """What `block_totals` reads."""
    return [*WINDOW_COLUMNS, "source", *["tokens"] * has_tokens, *(FIELD_PREFIX + name for name in kept)]


def block_totals(shown: Shown, sizes: Ints, kept: Sequence[str]) -> Iterator[tuple[str, Totals]]:
    """The totals by SOURCE, by the ROLE of the continuation's speaker, and by each kept field's column."""
    block, rows, times = shown.block, shown.rows, shown.times
    amounts = [times > 0, times, sizes, sizes * times]
    if "tokens" in block.turns.column_names:
        tokens = block.per_turn("tokens")[rows].astype(np.int64)
        amounts += [tokens, tokens * times]

    codes, names = label_codes(block.conversations["source"])
    yield SOURCE, _sums(shown.per_episode(codes), names, amounts)
    yield ROLE, _sums(block.per_turn("role")[rows], _ROLES, amounts)
    for name in kept:
        if name in block.fields:
            codes, names = label_codes(block.turns[FIELD_PREFIX + name])
            yield FIELD_PREFIX + name, _sums(codes[rows], names, amounts)
        else:
            yield FIELD_PREFIX + name, _sums(np.full(len(rows), -1), [], amounts)


def add_totals(totals: Totals, more: Totals) -> None:
    for value, amounts in more.items():
        totals[value] = totals[value] + amounts if value in totals else amounts


def total_rows(totals: Totals) -> list[dict[str, Any]]:
    """A row for each value, the most shown first."""
    rows = (
        {"value": value, **dict(zip(AMOUNTS, each.tolist(), strict=False))} for value, each in totals.items()
    )
    return sorted(
        rows, key=lambda row: (-row["showings"], -row["episodes"], row["value"] is None, row["value"])
    )


def _sums(codes: NDArray[Any], names: Sequence[str], amounts: Sequence[NDArray[Any]]) -> Totals:
    """`codes` index the names, with -1 for no value."""
    if not len(codes):
        return {}
    labels = [*names, None]
    if codes.min() == codes.max():
        return {labels[codes[0]]: np.array([len(codes), *(each.sum() for each in amounts)])}
    index, sums = codes.astype(np.intp), np.zeros((1 + len(amounts), len(labels)), np.int64)
    for row, amount in zip(sums, [np.int64(1), *amounts], strict=True):
        np.add.at(row, index, amount.astype(np.int64, copy=False))
    totals: Totals = {}
    for code in np.flatnonzero(sums[0]).tolist():
        add_totals(totals, {labels[code]: sums[:, code]})
    return totals
