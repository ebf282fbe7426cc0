"""Folding episodes into sequences, and packing sequences into rows.

An episode borrows the tokens that it shares with the start of the episode before it, and has the rest in
`token_ids`. If it goes on from that one's end, it folds that one, and `reused` counts the borrowed tokens.
Episodes that fold each other are a chain. A chain's sequence ends with its last kept episode, and only kept
episodes have labels. So dropping one changes no stored token.

A row holds whole sequences of one source. They have at most `max_tokens` end to end or, with `pack: tree`,
as a prefix tree. Rows are made within a block, once its duplicates are known. So later commits leave them
as they are.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from turnmill.core.arrays import (
    Flags,
    Ints,
    changes,
    joined_runs,
    offsets_of,
    owners,
    ranges,
    run_offsets,
    run_sums,
    slices_by_weight,
    values,
    whole,
)
from turnmill.core.blocks import label_codes, stacked, with_columns
from turnmill.episodes.bin_packing import best_fit, tree_fit
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.prefix_tree import TokenSequence, sequences_of, shared_in_prompts, tree_size
from turnmill.episodes.tokenizer import IGNORED

# The stored columns that `TokenRows.of` reads. `with_rows` also reads the source.
TOKEN_COLUMNS = ("tokens", "reused", "loss_tokens", "token_ids", "row")

_TOKENS_AT_ONCE = 1 << 20


class Chains(NamedTuple):
    """The episodes whose tokens some kept episode reads, chain by chain.

    A chain that borrows its start is listed after the episodes that store it, which are not kept there.
    """

    turns: Ints  # in which they end
    is_kept: Flags
    offsets: Ints  # where each chain starts among them

    @classmethod
    def of(cls, block: Episodes, kept: Sequence[Outcome] = (Outcome.KEPT,)) -> Self:
        turns = np.flatnonzero(block.per_turn("tokens"))
        chain = np.cumsum(block.per_turn("reused")[turns] == 0)
        is_kept = block.has_outcome(*kept)[turns]
        last_kept = np.zeros(len(turns) + 1, np.int64) - 1
        np.maximum.at(last_kept, chain[is_kept], turns[is_kept])
        read = np.flatnonzero(turns <= last_kept[chain])
        offsets = run_offsets(changes(chain[read]))
        lenders, counts = _lenders(_borrowed(block)[turns], read[offsets[:-1]])
        places = np.repeat(offsets[:-1], counts)
        return cls(
            turns[np.insert(read, places, lenders)],
            np.insert(is_kept[read], places, False),
            offsets + offsets_of(counts),
        )

    def stretches(self, block: Episodes) -> tuple[Ints, Ints]:
        """Where each episode's `token_ids` start in its chain's sequence, and how many of them it has."""
        starts = _borrowed(block)[self.turns]
        stops = np.roll(starts, -1)
        stops[self.offsets[1:] - 1] = block.per_turn("tokens")[self.last_turns]
        return starts, stops - starts

    @property
    def last_turns(self) -> Ints:
        """For each chain, the turn whose episode is its sequence."""
        return self.turns[self.offsets[1:] - 1]

    @property
    def first_kept_turns(self) -> Ints:
        """For each chain, the turn that has its first labels."""
        return self.turns[self.is_kept][changes(owners(self.offsets)[self.is_kept])]


def _borrowed(block: Episodes) -> Ints:
    """For each turn, how many tokens its episode takes from the one before."""
    borrowed: Ints = block.per_turn("tokens") - values(
        pc.list_value_length(block.turns["token_ids"]).fill_null(0)
    )
    return borrowed


def _lenders(borrowed: Ints, borrowers: Ints) -> tuple[Ints, Ints]:
    """The episodes that store what each of `borrowers` borrows, end to end, and how many each one has."""
    counts, lenders = np.zeros(len(borrowed), np.int64), array("q")
    if is_asked := set(borrowers[borrowed[borrowers] > 0].tolist()):
        starts, path = borrowed.tolist(), array("q")
        for episode, start in enumerate(starts):
            while path and starts[path[-1]] >= start:
                path.pop()
            if episode in is_asked:
                lenders += path
                counts[episode] = len(path)
            path.append(episode)
    return np.frombuffer(lenders, np.int64), counts[borrowers]


def with_rows(block: Episodes, limit: int, as_trees: bool = False) -> Episodes:
    """The block with each kept episode in a row."""
    chains = Chains.of(block)
    sizes, conversations = block.per_turn("tokens")[chains.last_turns], block.owner[chains.last_turns]
    sources = label_codes(block.conversations["source"])[0]
    source_runs = np.cumsum(changes(sources))[conversations]
    if as_trees:
        inputs, firsts = _sequence_inputs(block), chains.first_kept_turns
        prompts = block.per_turn("tokens")[firsts] - block.per_turn("loss_tokens")[firsts]
    rows, taken = np.zeros(len(sizes), np.int32), 0
    for start, stop in pairwise(run_offsets(changes(source_runs))):
        own = slice(start, stop)
        if as_trees:
            rows[own] = taken + tree_fit(inputs[own], prompts[own], conversations[own], limit)
        else:
            rows[own] = taken + best_fit(sizes[own], limit)
        taken = rows[own].max() + 1
    return _in_rows(block, chains, rows)


def _in_rows(block: Episodes, chains: Chains, rows: NDArray[Any]) -> Episodes:
    """The block with the kept episodes of each chain in that chain's row."""
    per_turn = np.zeros(block.turns.num_rows, np.int32)
    per_turn[chains.turns[chains.is_kept]] = rows[owners(chains.offsets)[chains.is_kept]]
    column = pa.array(per_turn, mask=~block.has_outcome(Outcome.KEPT))
    return replace(block, turns=with_columns(block.turns, row=column))


def needed_token_ids(block: Episodes, kept: Sequence[Outcome], is_needed: Flags) -> pa.Array:
    """The block's `token_ids` with 0 for each that no episode with such an outcome reads.

    The turns that `is_needed` flags keep theirs. An episode of which nothing is read has none, and any other
    keeps its length, which tells what it borrows.
    """
    chains, token_ids = Chains.of(block, kept), whole(block.turns["token_ids"])
    offsets, read = values(token_ids.offsets), np.zeros(len(token_ids), np.int64)
    np.maximum.at(read, chains.turns, chains.stretches(block)[1])
    is_read = is_needed & values(token_ids.is_valid())
    is_read[chains.turns[chains.is_kept]] = True
    read[is_read] = np.diff(offsets)[is_read]
    is_read[chains.turns] = True
    sizes = np.diff(offsets) * is_read
    ids = np.array(joined_runs(values(token_ids.values), offsets[:-1], sizes))
    ids[ranges((offsets_of(sizes)[:-1] + read)[is_read], (sizes - read)[is_read])] = 0
    return pa.ListArray.from_arrays(offsets_of(sizes).astype(np.int32), ids, mask=pa.array(~is_read))


def without_rows(block: Episodes) -> Episodes:
    return replace(block, turns=with_columns(block.turns, row=pa.nulls(block.turns.num_rows, pa.int32())))


def with_tree_sizes(block: Episodes) -> Episodes:
    """The block with the tokens of each row's prefix tree in `computed`, at the row's first kept episode."""
    chains, kept = Chains.of(block), block.turns_with(Outcome.KEPT)
    rows, firsts = np.unique(block.per_turn("row")[kept], return_index=True)
    ends = chains.last_turns
    weights = np.bincount(block.per_turn("row")[ends], block.per_turn("tokens")[ends]).astype(np.int64)[rows]
    computed, token_rows = np.zeros(block.turns.num_rows, np.int32), TokenRows.of(block)
    for some in slices_by_weight(weights, _TOKENS_AT_ONCE):
        shared, is_unknown = shared_in_prompts(*token_rows.prompts(rows[some]))
        sizes = weights[some] - shared
        if is_unknown.any():
            sizes[is_unknown] = [*map(tree_size, _sequences_by_row(token_rows.table(rows[some][is_unknown])))]
        computed[kept[firsts[some]]] = sizes
    return replace(block, turns=with_columns(block.turns, computed=computed))


def sequence_tables(block: Episodes) -> Iterator[pa.Table]:
    """The block's sequences in reading order, as `TokenRows.table` would give them if each were a row."""
    chains = Chains.of(block)
    sizes = block.per_turn("tokens")[chains.last_turns]
    alone = TokenRows.of(_in_rows(block, chains, np.arange(len(sizes))))
    return (
        alone.table(np.arange(some.start, some.stop)) for some in slices_by_weight(sizes, _TOKENS_AT_ONCE)
    )


def _sequence_inputs(block: Episodes) -> list[NDArray[Any]]:
    return [each for table in sequence_tables(block) for each in _arrays(table["input_ids"])]


def _sequences_by_row(table: pa.Table) -> Iterator[list[TokenSequence]]:
    names = (*TokenSequence._fields, "position_ids")
    for row in zip(*(_arrays(table[name]) for name in names), strict=True):
        yield sequences_of(dict(zip(names, row, strict=True)))


def _arrays(column: pa.ChunkedArray) -> list[NDArray[Any]]:
    lists = whole(column)
    flat = values(lists.values)
    return [flat[start:stop] for start, stop in pairwise(values(lists.offsets).tolist())]


def episode_rows(block: Episodes) -> Ints:
    """The row of each kept episode, in the order of their ids."""
    return block.per_turn("row")[block.turns_with(Outcome.KEPT)].astype(np.int64)


def row_count(block: Episodes, turns: int | None = None) -> int:
    """How many rows the block has, or its first `turns` have. A row whose episodes were retired counts."""
    if "row" not in block.turns.column_names:
        return 0
    last = pc.max(block.turns["row"][:turns]).as_py()
    return 0 if last is None else int(last) + 1


def join_blocks(blocks: Sequence[Episodes], first_rows: Sequence[int]) -> Episodes:
    """The blocks as one, given the number that each one's rows start at in the dataset."""
    turns = [
        with_columns(block.turns, row=pc.add(block.turns["row"], np.int32(first - first_rows[0])))
        if row_count(block)
        else block.turns
        for block, first in zip(blocks, first_rows, strict=True)
    ]
    conversations = stacked([block.conversations for block in blocks])
    return Episodes(conversations, stacked(turns), settings=blocks[0].settings)


class TokenRows:
    """Builds what a model is fed for any of a block's rows.

    It needs only its `tables`, which may be mapped from a file. `pieces` has a line for each episode that
    adds tokens to a row, in the order of the rows. `tokens` has the ids, and the pieces point into it.
    """

    def __init__(self, tables: dict[str, pa.Table]) -> None:
        self.tables = tables
        self._pieces = {name: values(tables["pieces"][name]) for name in tables["pieces"].column_names}
        self._ids = values(tables["tokens"]["id"])

    @classmethod
    def of(cls, block: Episodes) -> Self:
        chains, token_ids = Chains.of(block), whole(block.turns["token_ids"])
        tokens, loss = (block.per_turn(name)[chains.turns] for name in ("tokens", "loss_tokens"))
        # The next episode need not reuse the token that ends this one, which is then only a label.
        position, fed = chains.stretches(block)
        pieces = {
            "row": block.per_turn("row")[chains.last_turns][owners(chains.offsets)],
            "place": np.where(chains.is_kept, np.cumsum(chains.is_kept) - 1, -1),
            "start": values(token_ids.offsets)[chains.turns],
            "size": tokens - position,
            "fed": fed,
            "position": position,
            "loss": loss * chains.is_kept,
        }
        order = np.argsort(pieces["row"], kind="stable")
        table = pa.table({name: column[order].astype(np.int32) for name, column in pieces.items()})
        return cls({"pieces": table, "tokens": pa.table({"id": token_ids.values})})

    def table(self, rows: Ints, is_out: Callable[[Ints], Flags] | None = None) -> pa.Table:
        """`input_ids`, `labels`, `position_ids`, and the `places` of each row's episodes among the kept.

        `loss_tokens` has how many of the row's labels, in their order, belong to each. The episodes at
        the places that `is_out` flags are left out, as if they were not kept.
        """
        by_row, (place, start, size, fed, position, loss) = self._pieces_of(rows)
        if is_out and (out := (place >= 0) & is_out(np.maximum(place, 0))).any():
            place, loss = np.where(out, -1, place), loss * ~out
            # A sequence ends with the last of its episodes that stays.
            sequences, last = np.cumsum(position == 0), np.full(len(place) + 1, -1)
            np.maximum.at(last, sequences[place >= 0], np.flatnonzero(place >= 0))
            ahead = last[sequences] - np.arange(len(place))
            fed = np.select([ahead > 0, ahead == 0], [fed, size])
        input_ids, fed_before = joined_runs(self._ids, start, fed), offsets_of(fed)
        labels = np.full(len(input_ids), IGNORED, np.int32)
        labels[ranges(fed_before[:-1] + size - loss, loss)] = joined_runs(
            self._ids, start + size - loss, loss
        )
        columns = {"input_ids": input_ids, "labels": labels, "position_ids": ranges(position, fed)}
        kept, of_episodes = place >= 0, {"places": place, "loss_tokens": loss}
        kept_before = offsets_of(run_sums(kept, by_row))
        return pa.table(
            {name: _lists(flat, fed_before[by_row]) for name, flat in columns.items()}
            | {name: _lists(flat[kept], kept_before) for name, flat in of_episodes.items()}
        )

    def prompts(self, rows: Ints) -> tuple[NDArray[np.int32], Ints, Ints]:
        """The ids before each sequence's first label, their offsets, and the place of its row in `rows`."""
        by_row, (place, start, size, fed, position, loss) = self._pieces_of(rows)
        sequences = run_offsets(position == 0)
        first_labels = np.where(place >= 0, position + size - loss, np.iinfo(np.int32).max)
        sizes = np.minimum.reduceat(first_labels, sequences[:-1])
        ids = joined_runs(self._ids, start, np.clip(sizes[owners(sequences)] - position, 0, fed))
        return ids, offsets_of(sizes), owners(by_row)[sequences[:-1]]

    def _pieces_of(self, rows: Ints) -> tuple[Ints, list[NDArray[Any]]]:
        """Where each row starts among the pieces of these rows, and the other columns of those."""
        first, stop = (np.searchsorted(self._pieces["row"], rows, side) for side in ("left", "right"))
        chosen, names = ranges(first, stop - first), ("place", "start", "size", "fed", "position", "loss")
        return offsets_of(stop - first), [self._pieces[name][chosen] for name in names]


def _lists(flat: NDArray[Any], offsets: Ints) -> pa.Array:
    return pa.ListArray.from_arrays(offsets.astype(np.int32), flat.astype(np.int32, copy=False))
