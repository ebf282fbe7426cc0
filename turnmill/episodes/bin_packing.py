"""Choosing the row of each sequence, so that rows are few and none is over the limit."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from turnmill.core.arrays import Ints
from turnmill.episodes.prefix_tree import common_start, in_token_order

# Sequences are put together only to share at least this many more tokens. To chase the few words with which
# unrelated conversations open would fill a row with look-alikes, and leave rows less full.
_WORTH_SHARING = 32


def best_fit(sizes: NDArray[Any], limit: int, shared: NDArray[Any] | None = None) -> Ints:
    """The row of each size. The largest go first, each into the fullest row that has room for it.

    An item that joins a row takes its `shared` part from that row. Those that share less go ahead.
    """
    shared = np.zeros_like(sizes) if shared is None else shared
    rows, opened = np.zeros(len(sizes), np.int64), 0
    rooms: list[tuple[int, int]] = []  # the room in a row and its number, in order
    order = np.lexsort((-sizes, shared))
    for number, size, added in np.transpose([order, sizes[order], (sizes - shared)[order]]).tolist():
        if (place := bisect_left(rooms, (added, 0))) < len(rooms):
            room, row = rooms.pop(place)
            room -= added
        else:
            room, row, opened = limit - size, opened, opened + 1
        rows[number] = row
        insort(rooms, (room, row))
    return rows


class _Subtree(NamedTuple):
    """Consecutive sequences of one conversation, which go into a row together."""

    sequences: int
    size: int  # of their tree, at most
    reach: int  # how many of the first tokens of `spine` they can take from others
    spine: NDArray[Any]  # the last of them


def tree_fit(inputs: Sequence[NDArray[Any]], prompts: Ints, conversations: Ints, limit: int) -> Ints:
    """The row of each sequence, such that the prefix tree of a row has at most `limit` tokens.

    `prompts` are the numbers of tokens before each sequence's first label. Rows are made from the leaves up:
    those of each branch are joined at its fork, where they fit. So what shares most is kept together first.
    """
    subtrees = [*_subtrees(inputs, prompts.tolist(), conversations.tolist(), limit)][::-1]
    counts, sizes, reaches = np.array([each[:3] for each in subtrees]).T
    order, depths = (np.array(each, np.int64) for each in in_token_order([each.spine for each in subtrees]))
    # A row is known by its first subtree, which holds its size and its reach.
    rows = np.arange(len(subtrees))
    for start, stop, depth in reversed([*_forks(depths)]):
        members = order[start:stop]
        heads, head_of = np.unique(rows[members], return_inverse=True)
        shared = np.minimum(reaches[heads], depth)
        joined = best_fit(sizes[heads], limit, shared)
        firsts = heads[np.unique(joined, return_index=True)[1]]
        least = np.full(len(firsts), depth)
        np.minimum.at(least, joined, shared)
        sizes[firsts], reaches[firsts] = np.bincount(joined, sizes[heads] - shared) + least, least
        rows[members] = firsts[joined[head_of]]
    return np.repeat(np.unique(rows, return_inverse=True)[1], counts)


def _subtrees(
    inputs: Sequence[NDArray[Any]], prompts: list[int], conversations: list[int], limit: int
) -> Iterator[_Subtree]:
    """Each conversation, from the last to the first, or the parts of one whose tree is over the limit.

    The parts are filled from the end, so that the start that is fed again is as short as it can be.
    """

    def alone(number: int) -> _Subtree:
        # The token before a label is the one that predicts it, so it may have to stand twice.
        return _Subtree(1, len(inputs[number]), prompts[number] - 1, inputs[number])

    later = alone(len(inputs) - 1)
    for number in reversed(range(len(inputs) - 1)):
        own = alone(number)
        if conversations[number] == conversations[number + 1]:
            common = common_start(own.spine, inputs[number + 1])
            size = own.size + later.size - min(common, prompts[number + 1] - 1)
            if size <= limit:
                reach = min(own.reach, common_start(own.spine, later.spine))
                later = _Subtree(later.sequences + 1, size, reach, later.spine)
                continue
        yield later
        later = own
    yield later


def _forks(depths: Ints) -> Iterator[tuple[int, int, int]]:
    """Each run of neighbours with a common start, and its length. A run comes before those within it."""
    runs = [(0, len(depths) + 1)]
    while runs:
        start, stop = runs.pop()
        if len(own := depths[start : stop - 1]):
            depth = int(own.min())
            yield start, stop, depth
            cuts = start + 1 + np.flatnonzero(own < depth + _WORTH_SHARING)
            runs += pairwise([start, *cuts.tolist(), stop])
