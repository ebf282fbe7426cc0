"""Dropping whole conversations, with a note of what each one overlaps."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from turnmill.core.arrays import Flags, Ints, Records, changes, records, whole
from turnmill.dedupe.filter import DROP, BlockInfo, rows_of
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import WANTED, Outcome

# The columns that a dropped conversation gains. They are stored with its block's outcomes.
NOTE_SCHEMA = pa.schema(
    [
        ("like", pa.uint64()),  # the content hash of the earlier conversation
        ("similarity", pa.float32()),
        ("holds", pa.struct([("set", pa.string()), ("item", pa.int32())])),  # items count from 1
    ]
)


class NotedDrops(NamedTuple):
    drops: Records
    notes: dict[str, pa.Array]


def usable(block: Episodes) -> Flags:
    """The conversations that are compared. No comparison changes which they are, so its order is free."""
    return block.owns(*WANTED)


def drops_of_matches(block: Episodes, info: BlockInfo, matches: Records) -> NotedDrops:
    """From confirmed MATCHes. A conversation keeps the first note that it gets, unless its reason changes."""
    matches = matches.take(np.lexsort([matches["crosses"], matches["place"]]))
    matches = matches[changes(matches["place"])]
    rows, crosses = rows_of(matches), matches["crosses"]
    is_news = np.where(crosses, block.owns(Outcome.KEPT)[rows], ~block.owns(Outcome.NEAR_DUPLICATE)[rows])
    matches, rows, crosses = matches[is_news], rows[is_news], crosses[is_news]
    outcomes = np.where(crosses, Outcome.LEAK, Outcome.NEAR_DUPLICATE)
    return _noted(block, info, rows, outcomes, **{key: matches[key].copy() for key in ("like", "similarity")})


def drops_of_holders(
    block: Episodes, info: BlockInfo, rows: Ints, items: list[tuple[str, int]]
) -> NotedDrops:
    """From the conversations that hold a protected item, with the set and number of each one's."""
    return _noted(block, info, rows, Outcome.PROTECTED, holds=items)


def drops_of_stages(block: Episodes, info: BlockInfo, rows: Ints, verdicts: pa.Table) -> NotedDrops:
    """From the notes of later stages of these conversations, which are all of one kind."""
    notes = {name: verdicts[name].to_pylist() for name in NOTE_SCHEMA.names if name in verdicts.column_names}
    return _noted(block, info, rows, Outcome.LEAK if "like" in notes else Outcome.PROTECTED, **notes)


def _noted(block: Episodes, info: BlockInfo, rows: Ints, why: Ints | Outcome, **notes: Any) -> NotedDrops:
    """Drops what is wanted of these conversations, and puts their notes among those of the block."""
    verdicts, latest, columns = np.zeros(len(block), np.uint8), np.arange(len(block)), {}
    verdicts[rows], latest[rows] = why, len(block) + np.arange(len(rows))
    for name, given in notes.items():
        kind = NOTE_SCHEMA.field(name).type
        has_some = name in block.conversations.column_names
        before = whole(block.conversations[name]) if has_some else pa.nulls(len(block), kind)
        columns[name] = pa.concat_arrays([before, pa.array(given, kind)]).take(latest)
    turns = np.flatnonzero(block.has_outcome(*WANTED) & (verdicts > 0)[block.owner])
    return NotedDrops(records(DROP, place=info.places(turns), outcome=verdicts[block.owner[turns]]), columns)
