"""A device's rows as the tensors of a forward pass: prefix trees, or whole sequences end to end or padded.

A model finds where whole sequences start from `position_ids`. Given an attention mask or a cache as well, it
lets each sequence attend to those before it, with no error.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from turnmill.core.arrays import Ints, offsets_of, ranges, split_by
from turnmill.episodes.bin_packing import best_fit
from turnmill.episodes.prefix_tree import TokenSequence, branches, prefix_tree, sequences_of, tree_size
from turnmill.episodes.tokenizer import IGNORED

Row = Mapping[str, Any]
Lines = list[list[int]]  # the numbers of the sequences in each line of a tensor

TREE_ENDS = "tree_ends"  # the keyword from which `tree_attention` makes a tree's masks
IDLE_ROW = {"input_ids": [0, 0], "labels": [IGNORED, 0]}  # the least that a model can be run on

_FILLERS = {"input_ids": 0, "labels": IGNORED}
# Attention through a dense mask costs the square of a line's width. At this width, that is about as much
# as the rest of a small model costs.
_DOUBLING_WIDTH = 8192
_WIDTHS_TRIED = 48


class BatchShape(Enum):
    LINES = "several sequences in each of several lines"
    FLAT = "all sequences in one line"
    PADDED = "a line for each sequence"


class ModelInputs(dict[str, Any]):
    """The keywords of a model's forward pass."""

    share = 1.0  # of the batch's labels, and so the weight of this pass's mean loss
    label_numbers: Ints  # for each label here, line by line, its number among those of the batch's rows

    def to(self, device: Any) -> "ModelInputs":
        moved = copy.copy(self)
        moved.update({name: each.to(device) for name, each in self.items() if torch.is_tensor(each)})
        return moved


def collate_rows(rows: Sequence[Row], multiple: int = 1) -> ModelInputs:
    """Rows of `token_batch` as one batch, in which a short row is filled with a sequence without loss."""
    inputs = _stacked(rows, multiple)
    inputs["position_ids"] = _filled([row["position_ids"] for row in rows], inputs["labels"].shape[1])
    opens = inputs["position_ids"] == 0
    # Otherwise the end of each sequence would be trained to predict the start of the next.
    inputs["labels"][opens] = IGNORED
    # FlashAttention and recurrent layers take the bounds of the sequences in these forms.
    bounds = pad(opens.flatten(), (0, 1), value=True).nonzero().flatten().int()
    longest = int(bounds.diff().max())
    inputs.update(cu_seq_lens_q=bounds, cu_seq_lens_k=bounds, max_length_q=longest, max_length_k=longest)
    inputs["seq_idx"] = (opens.flatten().cumsum(0) - 1).view_as(opens).int()
    return inputs


@dataclass(frozen=True)
class Feeding:
    """One way to give sequences to a model."""

    shape: BatchShape
    attention: str  # its name in transformers
    as_trees: bool = False
    multiple: int = 1  # of a line's width
    widest: int | None = None  # the most positions that the model has

    def __str__(self) -> str:
        whole = "padded sequences" if self.shape is BatchShape.PADDED else "whole sequences"
        return f"{'prefix trees' if self.as_trees else whole} with {self.attention}"

    def passes(self, rows: Sequence[Row], row_tokens: int | None = None) -> list[ModelInputs]:
        """The forward passes for one device's rows.

        There are several where the rows have at most `row_tokens` each as trees, and more when fed whole.
        """
        sequences, by_row = _numbered(rows)
        sizes = np.array([len(each.input_ids) for each in sequences])
        if self.shape is BatchShape.PADDED:
            passes = list(_padded_passes(sizes, row_tokens and row_tokens * len(rows)))
        elif self.as_trees or not row_tokens or max(sizes[row].sum() for row in by_row) <= row_tokens:
            passes = [by_row if self.shape is BatchShape.FLAT else self._cheapest_lines(sequences, by_row)]
        else:
            repacked = split_by(np.arange(len(sizes)), best_fit(sizes, row_tokens))
            lines = [line.tolist() for _, line in repacked]
            passes = [lines[start : start + len(rows)] for start in range(0, len(lines), len(rows))]
        return [self.inputs(sequences, lines) for lines in passes]

    def by_row(self, rows: Sequence[Row]) -> ModelInputs:
        """One pass, with a line for each row if the shape allows."""
        return self.inputs(*_numbered(rows))

    def inputs(self, sequences: Sequence[TokenSequence], lines: Lines) -> ModelInputs:
        if self.shape is not BatchShape.LINES:
            every = [*chain(*lines)]
            lines = [every] if self.shape is BatchShape.FLAT else [[number] for number in every]
        trees = [prefix_tree([sequences[number] for number in line], self.as_trees) for line in lines]
        rows = [tree._asdict() for tree in trees]
        is_end_to_end = not self.as_trees and self.shape is not BatchShape.PADDED
        inputs = (collate_rows if is_end_to_end else _stacked)(rows, self.multiple)
        width = inputs["labels"].shape[1]
        if self.as_trees:
            inputs["position_ids"] = _filled([tree.position_ids for tree in trees], width, 0)
            # Each token of padding attends to itself alone.
            ends = _filled([tree.ends for tree in trees], width, 0)
            inputs[TREE_ENDS] = ends.maximum(torch.arange(1, width + 1))
        elif not is_end_to_end:
            inputs["attention_mask"] = _filled([np.ones_like(tree.ends) for tree in trees], width, 0)

        counts = np.array([np.count_nonzero(each.labels[1:] != IGNORED) for each in sequences])
        firsts, numbers = offsets_of(counts), []
        for line, tree in zip(lines, trees, strict=True):
            ranks = tree.label_origins[tree.label_origins >= 0].argsort().argsort()
            numbers.append(ranges(firsts[line], counts[line])[ranks])
        inputs.label_numbers = np.concatenate(numbers)
        inputs.share = len(inputs.label_numbers) / max(int(firsts[-1]), 1)
        return inputs

    def _cheapest_lines(self, sequences: Sequence[TokenSequence], by_row: Lines) -> Lines:
        """The rows as they are, or their sequences in the tree's order and cut at the best of some widths."""
        order, shared = np.array([*branches(sequences, self.as_trees)]).T
        sizes = np.array([len(sequences[number].input_ids) for number in order])
        new_before = offsets_of(sizes - shared)
        total = min(new_before[-1], self.widest or new_before[-1])
        rows = ([sequences[number] for number in row] for row in by_row)
        choices = [(max(tree_size(row) if self.as_trees else _length(row) for row in rows), by_row)]
        for limit in np.geomspace(sizes.max(), max(total, sizes.max()), _WIDTHS_TRIED).round():
            cuts, width = [0], 0
            while (first := cuts[-1]) < len(order):
                # A line has to repeat the start that its first sequence shares with the line before.
                start = new_before[first] - shared[first]
                cuts.append(int(np.searchsorted(new_before, start + limit, "right")) - 1)
                width = max(width, new_before[cuts[-1]] - start)
            choices.append((width, [order[first:stop].tolist() for first, stop in pairwise(cuts)]))

        def cost(choice: tuple[int, Lines]) -> int:
            width = _rounded_up(choice[0], self.multiple)
            return len(choice[1]) * width * (width + _DOUBLING_WIDTH)

        return min(choices, key=cost)[1]


def _numbered(rows: Sequence[Row]) -> tuple[list[TokenSequence], Lines]:
    """The sequences of all the rows, and which are in each."""
    own = [sequences_of(row) for row in rows]
    offsets = offsets_of(np.array([*map(len, own)])).tolist()
    return [*chain(*own)], [[*range(start, stop)] for start, stop in pairwise(offsets)]


def _length(sequences: Sequence[TokenSequence]) -> int:
    return sum(len(each.input_ids) for each in sequences)


def _padded_passes(sizes: Ints, limit: int | None) -> Iterator[Lines]:
    """Sequences of about equal size, as many at a time as have at most `limit` tokens with their padding."""
    left = np.argsort(-sizes, kind="stable").tolist() if limit else [*range(len(sizes))]
    while left:
        count = max(1, limit // sizes[left[0]]) if limit else len(left)
        yield [left[:count]]
        left = left[count:]


def _stacked(rows: Sequence[Row], multiple: int) -> ModelInputs:
    width = _rounded_up(max(len(row["labels"]) for row in rows), multiple)
    tensors = {name: _filled([row[name] for row in rows], width, filler) for name, filler in _FILLERS.items()}
    return ModelInputs(tensors, use_cache=False)


def _filled(lines: Sequence[Any], width: int, filler: int | None = None) -> torch.Tensor:
    """The lines at one width. Without a filler, what is added counts up from 0."""
    filled = np.empty((len(lines), width), np.int64)
    for line, given in zip(filled, lines, strict=True):
        line[: len(given)] = given
        line[len(given) :] = np.arange(width - len(given)) if filler is None else filler
    return torch.from_numpy(filled)


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
