"""The rejected sides of preference records, which wait beside the chosen replies for an export.

They are no conversations of the dataset, so they change no episode, split or count.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.cleaning.turns import merge_again, turn_texts
from turnmill.core.arrays import Ints, offsets_of, ranges, values, whole
from turnmill.core.blocks import (
    REJECTED,
    REJECTED_TURN,
    TURN_SCHEMA,
    Conversations,
    Turns,
    stacked,
    table_of,
    with_columns,
)
from turnmill.reading.layouts.records import parting

_NUMBER = "number_among_sides"


def preferred_turns(block: Conversations) -> Ints:
    """The turns that have a rejected side."""
    if REJECTED not in block.turns.column_names:
        return np.zeros(0, np.int64)
    return np.flatnonzero(block.turns[REJECTED].is_valid())


def rejected_sides(block: Conversations, turns: Ints) -> Conversations:
    """A conversation for each of these preferred turns, with nothing but its rejected side."""
    lists = whole(block.turns[REJECTED]).take(turns)
    return Conversations(pa.table({"size": pc.list_value_length(lists)}), _flattened(lists))


def with_changed_turns(
    column: pa.Array | pa.ChunkedArray, change: Callable[[pa.Table], pa.Table]
) -> pa.Array:
    """A REJECTED column after a change to the table of all its turns."""
    lists = whole(column)
    sizes = values(pc.list_value_length(lists).fill_null(0))
    return _listed(change(_flattened(lists)), sizes)


def on_both_sides(step: Callable[[Turns], Turns], block: Turns) -> Turns:
    """What a step makes of the block, and of each rejected side in its context.

    A side is lost where the step drops it, takes its loss, or no longer leaves the two one context.
    """
    turns = preferred_turns(block)
    if not len(turns):
        return step(block)
    numbered = with_columns(block.conversations, **{_NUMBER: np.arange(len(block))})
    block = replace(block, conversations=numbered)
    others = step(merge_again(_in_context(block, turns)))
    block = step(replace(block, turns=block.turns.drop_columns(REJECTED)))

    said, said_by_others, is_masked = _compared(block), _compared(others), others.per_turn("masked")
    bounds = dict(zip(block.per_conversation(_NUMBER).tolist(), pairwise(block.offsets), strict=True))
    firsts, sizes = np.zeros((2, len(said)), np.int64)
    for number, (start, stop) in zip(others.per_conversation(_NUMBER), pairwise(others.offsets), strict=True):
        own_start, own_stop = bounds.get(number, (0, 0))
        place = parting(said[own_start:own_stop], said_by_others[start:stop])
        if place is not None and not is_masked[start + place]:
            firsts[own_start + place], sizes[own_start + place] = start + place, stop - start - place
    column = _listed(others.turns.take(ranges(firsts, sizes)), sizes)
    return replace(
        block,
        conversations=block.conversations.drop_columns(_NUMBER),
        turns=with_columns(block.turns, **{REJECTED: column}),
    )


def _in_context(block: Turns, turns: Ints) -> Turns:
    """For each of these turns, its conversation with the rejected side in place of it and all after it."""
    sides, table = rejected_sides(block, turns), block.turns.drop_columns(REJECTED)
    # A rejected side has the fields of the chosen one.
    replies = with_columns(
        table.take(turns[sides.owner]), **{name: sides.turns[name] for name in TURN_SCHEMA.names}
    )
    owners, sizes = block.owner[turns], np.diff(sides.offsets)
    starts = np.column_stack([block.offsets[owners], len(table) + sides.offsets[:-1]]).ravel()
    indices = ranges(starts, np.column_stack([block.position[turns], sizes]).ravel())
    heads = with_columns(
        block.conversations.take(owners), size=(block.position[turns] + sizes).astype(np.int32)
    )
    return replace(block, conversations=heads, turns=stacked([table, replies]).take(indices))


def _compared(block: Turns) -> list[tuple[int, object]]:
    return [*zip(block.per_turn("role").tolist(), turn_texts(block.turns).to_pylist(), strict=True)]


def _flattened(lists: pa.Array) -> pa.Table:
    turns = lists.flatten()
    return table_of(TURN_SCHEMA, dict(zip(REJECTED_TURN.names, turns.flatten(), strict=True)), len(turns))


def _listed(turns: pa.Table, sizes: Ints) -> pa.Array:
    parts = [whole(turns[each.name]).cast(each.type) for each in REJECTED_TURN]
    items = pa.StructArray.from_arrays(parts, fields=list(REJECTED_TURN))
    return pa.ListArray.from_arrays(offsets_of(sizes).astype(np.int32), items, mask=pa.array(sizes == 0))
