"""From pieces to what a block stores: an episode's counts, and the tokens that it adds to the last."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from turnmill.config import EpisodeSettings
from turnmill.core import tuning
from turnmill.core.arrays import (
    Ints,
    joined_runs,
    offsets_of,
    ranges,
    runs_as_bytes,
    slices_by_weight,
    string_offsets,
    values,
)
from turnmill.core.blocks import Conversations
from turnmill.episodes.block import tools_of
from turnmill.episodes.prefix_tree import common_starts
from turnmill.episodes.tokens.messages import BlockMessages, listed_windows
from turnmill.episodes.tokens.splitting import PieceLists, Splitter
from turnmill.episodes.windows import Windows

# What a turn adds beyond its text, about. This shapes guesses and slices only: every count is exact.
_BYTES_A_TURN = 16

ENCODED = pa.schema(
    [
        ("episode", pa.int64()),
        ("tokens", pa.int32()),
        ("loss_tokens", pa.int32()),
        ("reused", pa.int32()),
        ("token_ids", pa.list_(pa.int32())),
    ]
)


class BlockEncoder:
    """Encodes many windows of a block's turns in a call."""

    def __init__(
        self, block: Conversations, texts: pa.Array, settings: EpisodeSettings, *, splices: bool
    ) -> None:
        self.splitter = Splitter(BlockMessages.of(block, texts, settings), settings, splices=splices)
        self._settings = settings
        self.bytes_before = offsets_of(np.diff(string_offsets(texts)) + _BYTES_A_TURN)
        tools = tools_of(block)
        self._tool_bytes = pc.binary_length(tools.dictionary).take(tools.indices).fill_null(0).to_numpy()
        self._owner = block.owner

    def bytes_of(self, windows: Windows) -> Ints:
        before, (start, lead, first, target) = self.bytes_before, windows
        sizes: Ints = before[lead] - before[start] + before[target + 1] - before[first]
        sizes += self._tool_bytes[self._owner[target]]
        return sizes

    def count(self, windows: Windows) -> Iterator[tuple[int, int]]:
        """The tokens of each window, or 0 if the template refuses it, and those of its prompt."""
        for some in self._slices(windows):
            tokens = _Tokens(self.splitter.split(windows.take(some), seeks_omissions=False))
            yield from zip(tokens.total.tolist(), tokens.continuation_starts().tolist(), strict=True)

    def encode(self, windows: Windows, episodes: Ints, needed: Ints) -> pa.Table:
        """A line of ENCODED for each of these episodes that fits and that the template can show, in order.

        `needed` has a place for every window. Those over `max_tokens` get their length there.
        """
        tables, last = [ENCODED.empty_table()], episodes[:0]
        for some in self._slices(windows.take(episodes)):
            # The last of one slice is split again with the next, whose first may reuse its tokens.
            chosen = np.concatenate([last, episodes[some]])
            table = self._encode(windows.take(chosen), chosen, needed)
            tables.append(table[len(last) :])
            last = values(table["episode"])[-1:]
        return pa.concat_tables(tables)

    def _slices(self, windows: Windows) -> Iterator[slice]:
        return slices_by_weight(self.bytes_of(windows), tuning.ENCODED_BYTES_AT_ONCE)

    def _encode(self, windows: Windows, episodes: Ints, needed: Ints) -> pa.Table:
        lists = self.splitter.split(windows, seeks_omissions=True)
        shown = np.ones(len(episodes), np.bool_)
        if refusals := self.splitter.refusals:
            shown[:] = [window not in refusals for window in listed_windows(windows)]
        if limit := self._settings.max_tokens:
            total = _Tokens(lists).total
            needed[episodes] = total * (is_over := shown & (total > limit))
            shown &= ~is_over
        lists = PieceLists(lists.pieces, lists.numbers, *(column[shown] for column in lists[2:]))
        tokens, conversation = _Tokens(lists), windows.start[shown]
        total, start = tokens.total, tokens.continuation_starts()

        # An episode folds the one before it if it starts with that one's tokens, and puts no loss on them.
        # In text format the last of those ends the text, where this one goes on: it is only ever a label.
        is_next = np.append(False, conversation[1:] == conversation[:-1])[: len(total)]
        pieces, same = tokens.shared_with_previous(is_next)
        earlier = np.roll(total, 1)
        folds = is_next & (same >= earlier - (self._settings.format == "text")) & (start >= earlier)
        # One that does not fold still borrows what it can, so that a history is stored once.
        borrowed = np.where(folds, same, same * (same < start))
        ids = tokens.after(pieces * (borrowed > 0), borrowed) if self._settings.pack else pa.nulls(len(total))
        columns = [episodes[shown], total, total - start, same * folds, ids]
        return pa.table(columns, ENCODED.names).cast(ENCODED)


class _Tokens:
    """The tokens of some episodes. To compare two, it reads only the pieces that they do not share."""

    def __init__(self, lists: PieceLists) -> None:
        self._lists = lists
        offsets = values(lists.pieces.offsets)
        self._pieces = runs_as_bytes(values(lists.pieces.values), offsets)
        self._before = offsets_of(np.diff(offsets)[lists.numbers])
        self.total = self._in_first(lists.size)

    def continuation_starts(self) -> Ints:
        """Where each continuation starts: at the first token that differs from the prompt's, or at 1."""
        _, _, start, size, shared, other = self._lists
        prompt, text = self._read(start + size, other), self._read(start + shared, size - shared)
        starts: Ints = np.maximum(self._in_first(shared) + common_starts(*prompt, *text), 1)
        return starts

    def shared_with_previous(self, asked: NDArray[np.bool_]) -> tuple[Ints, Ints]:
        """The pieces and the tokens that each episode shares with the one before, where that is asked."""
        _, numbers, start, size, _, _ = self._lists
        earlier, earlier_size = np.roll(start, 1), np.roll(size, 1) * asked
        pieces = common_starts(numbers, earlier, earlier_size, numbers, start, size)
        left = earlier_size - pieces
        theirs, own = (
            self._read(earlier + pieces, left),
            self._read(start + pieces, (size - pieces) * (left > 0)),
        )
        return pieces, self._in_first(pieces) + common_starts(*theirs, *own)

    def after(self, pieces: Ints, tokens: Ints) -> pa.Array:
        """The ids of each episode after this many `tokens`, which include its first `pieces`."""
        ids, starts, sizes = self._read(self._lists.start + pieces, self._lists.size - pieces)
        if (skipped := tokens - self._in_first(pieces)).any():
            ids = joined_runs(ids, starts + skipped, sizes - skipped)
        return pa.LargeListArray.from_arrays(offsets_of(sizes - skipped), ids)

    def _in_first(self, pieces: Ints) -> Ints:
        counts: Ints = self._before[self._lists.start + pieces] - self._before[self._lists.start]
        return counts

    def _read(self, start: Ints, pieces: Ints) -> tuple[NDArray[Any], Ints, Ints]:
        """The ids of runs of pieces end to end, where each run starts among them, and its size."""
        taken = self._pieces.take(self._lists.numbers[ranges(start, pieces)])
        sizes = self._before[start + pieces] - self._before[start]
        ids = np.frombuffer(taken.buffers()[2], np.int32, sizes.sum())
        return ids, offsets_of(sizes)[:-1], sizes
