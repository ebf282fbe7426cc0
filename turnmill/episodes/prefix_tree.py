"""Several sequences as one line of tokens, in which a start that they share stands once.

The line lists a tree depth first. Token q attends to token k if k <= q < ends[k], and a token's position is
its depth. So each token sees exactly what it would see in a sequence of its own.

A model's loss gives each token one label to predict. Where two sequences both have a label for a token, they
part before it, even if they go on alike.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from turnmill.core.arrays import Flags, Ints, joined_runs, offsets_of, runs_as_bytes, values
from turnmill.episodes.tokenizer import IGNORED

_FIRST_COMPARED = 32  # tokens


class TokenSequence(NamedTuple):
    """As everywhere in `transformers`, the token at i - 1 is trained to predict `labels[i]`."""

    input_ids: NDArray[Any]
    labels: NDArray[Any]


class PrefixTree(NamedTuple):
    input_ids: Ints
    labels: Ints
    position_ids: Ints
    ends: Ints  # where the tokens that attend to each one stop
    label_origins: Ints  # each label's index in the given sequences end to end, or -1


def sequences_of(row: Mapping[str, Any]) -> list[TokenSequence]:
    """The sequences of a row of `token_batch`. Without `position_ids`, the row is one sequence."""
    cuts = np.flatnonzero(np.asarray(row.get("position_ids", ())) == 0)[1:]
    parts = (np.split(np.asarray(row[name]), cuts) for name in TokenSequence._fields)
    return [*map(TokenSequence, *parts)]


def common_start(one: NDArray[Any], other: NDArray[Any]) -> int:
    """How many tokens the two have in common at their start."""
    differs = one[: len(other)] != other[: len(one)]
    return int(differs.argmax()) if differs.any() else len(differs)


def common_starts(
    one: NDArray[Any], starts: Ints, sizes: Ints, other: NDArray[Any], other_starts: Ints, other_sizes: Ints
) -> Ints:
    """`common_start` for many pairs of runs."""
    common, sizes = np.zeros(len(sizes), np.int64), np.minimum(sizes, other_sizes)
    pairs, step = np.flatnonzero(sizes), _FIRST_COMPARED
    # Most pairs differ early, so ever longer stretches are compared of the pairs that do not.
    while len(pairs):
        done = common[pairs]
        compared = np.minimum(sizes[pairs] - done, step)
        own, theirs = (
            joined_runs(one, starts[pairs] + done, compared),
            joined_runs(other, other_starts[pairs] + done, compared),
        )
        offsets = offsets_of(compared)
        differing = np.append(np.flatnonzero(own != theirs), offsets[-1])
        equal = differing[np.searchsorted(differing, offsets[:-1])] - offsets[:-1]
        common[pairs] += np.minimum(equal, compared)
        pairs, step = pairs[(equal >= compared) & (common[pairs] < sizes[pairs])], step * 16
    return common


def in_token_order(inputs: Sequence[NDArray[Any]]) -> tuple[list[int], list[int]]:
    """The order that puts equal starts side by side, and the common start of each pair of neighbours."""
    order = sorted(range(len(inputs)), key=lambda number: inputs[number].astype(">i4").tobytes())
    return order, [common_start(inputs[one], inputs[other]) for one, other in pairwise(order)]


def _depth_first(sequences: Sequence[TokenSequence]) -> list[int]:
    """Token order, but where there is loss before a fork, the branch whose loss starts first goes first.

    A sequence that has to part early starts a path of its own, which the rest of its branch can then share.
    No order shares more for certain, and packing relies on that to keep a row within its limit.
    """
    order, depths = in_token_order([each.input_ids for each in sequences])
    forks: list[tuple[int, int, list[int]]] = []  # the depth, and the branch before it with its first loss
    for number, depth in zip(order, [*depths, -1], strict=False):
        first_loss, branch = int((sequences[number].labels != IGNORED).argmax()), [number]
        while forks and forks[-1][0] >= depth:
            fork, earlier_loss, earlier = forks.pop()
            goes_first = first_loss < earlier_loss and first_loss <= fork
            branch = branch + earlier if goes_first else earlier + branch
            first_loss = min(first_loss, earlier_loss)
        forks.append((depth, first_loss, branch))
    return forks[0][2] if forks else []


def branches(sequences: Sequence[TokenSequence], share: bool = True) -> Iterator[tuple[int, int]]:
    """The number of each sequence, in the tree's order, and how many tokens it takes from the one before."""
    if not share:
        yield from ((number, 0) for number in range(len(sequences)))
        return
    before, is_taken = np.zeros(0, np.int64), np.zeros(0, np.bool_)
    for number in _depth_first(sequences):
        ids, labels = sequences[number]
        predicts, both = np.append(labels[1:] != IGNORED, False), min(len(ids), len(before))
        parts = (ids[:both] != before[:both]) | (predicts[:both] & is_taken[:both])
        shared = int(parts.argmax()) if parts.any() else both
        predicts[:shared] |= is_taken[:shared]
        before, is_taken = ids, predicts
        yield number, shared


def tree_size(sequences: Sequence[TokenSequence]) -> int:
    """The length of `prefix_tree`'s line, which is how many tokens a model computes."""
    return sum(len(sequences[number].input_ids) - shared for number, shared in branches(sequences))


def shared_in_prompts(ids: NDArray[np.int32], offsets: Ints, trees: Ints) -> tuple[Ints, Flags]:
    """How many tokens each of many trees shares, and whether its prompts alone cannot tell that.

    A prompt is the run of `ids` before a sequence's first label, and `trees` numbers each one's tree. Where
    no prompt of a tree is the start of another, its sequences part before any label can make them.
    """
    prompts = pa.table({"tree": trees, "bytes": runs_as_bytes(ids, offsets)})
    order = values(pc.sort_indices(prompts, [("tree", "ascending"), ("bytes", "ascending")]))
    are_neighbours = np.diff(trees[order]) == 0
    one, other, sizes = order[:-1][are_neighbours], order[1:][are_neighbours], np.diff(offsets)
    common = common_starts(ids, offsets[one], sizes[one], ids, offsets[other], sizes[other])
    shared, nested = (
        np.bincount(trees[one], each, trees.max() + 1) for each in (common, common == sizes[one])
    )
    return shared.astype(np.int64), nested > 0


def prefix_tree(sequences: Sequence[TokenSequence], share: bool = True) -> PrefixTree:
    """The sequences in one line. Without `share`, they stand whole, end to end and in the given order."""
    starts = offsets_of(np.array([len(each.input_ids) for each in sequences]))
    tree = PrefixTree(*np.zeros((len(PrefixTree._fields), starts[-1]), np.int64))
    tree.labels[:], tree.label_origins[:] = IGNORED, -1
    size, path = 0, np.zeros(0, np.int64)
    for number, shared in branches(sequences, share):
        ids, labels = sequences[number]
        new = np.arange(size, size + len(ids) - shared)
        size, path = size + len(new), np.concatenate([path[:shared], new])
        tree.input_ids[new], tree.position_ids[new] = ids[shared:], np.arange(shared, len(ids))
        tree.ends[path] = size
        # A label stands in the line just after the token that predicts it, whichever token is fed there.
        predicting = np.flatnonzero(labels[1:] != IGNORED)
        tree.labels[path[predicting] + 1] = labels[predicting + 1]
        tree.label_origins[path[predicting] + 1] = starts[number] + predicting + 1
    return PrefixTree(*(column[:size] for column in tree))
