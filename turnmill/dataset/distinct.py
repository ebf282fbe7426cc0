"""The form in which a block is stored: each distinct turn once, and no fingerprint that others imply.

Logs repeat themselves, and hashes do not compress. Both savings are checked against the block before they
are made, so `restored` gives back whatever `reduced` was given.
"""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from turnmill.core.arrays import Hashes, changes, offsets_of, run_offsets, values, whole
from turnmill.core.blocks import with_columns
from turnmill.core.fingerprints import one_line_keys
from turnmill.core.hashes import in_order
from turnmill.episodes.outcomes import Outcome

Tables = dict[str, pa.Table]

# Equal turns have these in common. They go to the table `distinct`, of which each turn names a row.
_SHARED = ("text", "length", "digest", "digest_check")
_ROW = "distinct_row"
# Each half of an episode's fingerprint, and the half of the turns' hashes that it follows from.
_HALVES = {"key": "digest", "check": "digest_check"}


def reduced(conversations: pa.Table, turns: pa.Table) -> Tables:
    turns = _with_differences(conversations, turns)
    is_first, rows = _numbered(values(turns["digest"].fill_null(0)))
    distinct = {name: whole(turns[name]).filter(is_first) for name in _SHARED if name in turns.column_names}
    distinct = {name: each for name, each in distinct.items() if each.take(rows) == whole(turns[name])}
    return {
        "conversations": conversations,
        "turns": turns.drop_columns(list(distinct)).append_column(_ROW, rows),
        "distinct": pa.table(distinct),
    }


def stored_names(names: Collection[str]) -> set[str]:
    """The stored columns from which these are restored."""
    stored = set(names)
    for half in stored & _HALVES.keys():
        stored |= {f"{half}_difference", "size", "outcome", _HALVES[half]}
    return stored | {_ROW} if stored.intersection(_SHARED) else stored


def restored(tables: Tables, names: Collection[str] | None = None) -> Tables:
    """The block's two tables, with all columns or the named ones."""
    conversations, turns = tables["conversations"], tables["turns"]
    if _ROW in turns.column_names:
        rows, distinct = whole(turns[_ROW]), tables["distinct"]
        shared = {name: whole(distinct[name]).take(rows) for name in distinct.column_names}
        turns = with_columns(turns.drop_columns(_ROW), **shared)
    for half in _HALVES:
        if (stored := f"{half}_difference") in turns.column_names:
            found = values(turns[stored]) ^ _implied(conversations, turns, half)
            turns = with_columns(turns.drop_columns(stored), **{half: found})
    kept = [name for name in turns.column_names if names is None or name in names]
    return {"conversations": conversations, "turns": turns.select(kept)}


def _numbered(digests: Hashes) -> tuple[pa.Array, pa.Array]:
    """Whether each row is the first with its digest, and which of those first rows it is equal to."""
    order, ordered = in_order(digests)
    offsets = run_offsets(changes(ordered))
    firsts, is_first = order.take(offsets[:-1]), np.zeros(len(order), np.bool_)
    is_first[firsts] = True
    numbers = np.empty(len(order), np.int32)
    numbers[order] = np.repeat(np.cumsum(is_first, dtype=np.int32).take(firsts) - 1, np.diff(offsets))
    return pa.array(is_first), pa.array(numbers)


def _with_differences(conversations: pa.Table, turns: pa.Table) -> pa.Table:
    """Where most fingerprints are the implied ones, their differences from those, which are mostly zero."""
    if "digest_check" not in turns.column_names:
        return turns
    differences = {}
    for half in _HALVES:
        if turns[half].null_count:  # some turns are erased
            return turns.drop_columns("digest_check")
        difference = values(turns[half]) ^ _implied(conversations, turns, half)
        if 2 * np.count_nonzero(difference) > np.count_nonzero(values(turns[half])):
            return turns.drop_columns("digest_check")
        differences[f"{half}_difference"] = difference
    return with_columns(turns.drop_columns(list(_HALVES)), **differences)


def _implied(conversations: pa.Table, turns: pa.Table, half: str) -> Hashes:
    digests = values(turns[_HALVES[half]].fill_null(0))
    keys = one_line_keys(digests, offsets_of(values(conversations["size"])))
    keys *= values(turns["outcome"]) != Outcome.CONTEXT.value
    return keys
