"""Sequences: the tokens of one episode, which also serve the earlier episodes that they begin with.

A block stores each token once. An episode takes its first `reused` tokens from the episode before it, and
has the rest in `token_ids`. Episodes that follow each other in this way are a chain. A chain's sequence
ends with its last kept episode, and only kept episodes have labels. So dropping one changes no stored token.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from turnmill.core.arrays import Flags, Ints, changes, run_offsets
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome


class Chains(NamedTuple):
    """The episodes whose tokens some kept episode reads, chain by chain."""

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
        read = turns <= last_kept[chain]
        return cls(turns[read], is_kept[read], run_offsets(changes(chain[read])))

    @property
    def last_turns(self) -> Ints:
        """For each chain, the turn whose episode is its sequence."""
        return self.turns[self.offsets[1:] - 1]
