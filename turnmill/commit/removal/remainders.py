"""Putting a conversation together again, when it has lost one shard's rows and keeps the others."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from turnmill.cleaning.gather import earlier_states, gather_alone
from turnmill.cleaning.turns import merge_speaker_turns, turn_texts
from turnmill.config import EpisodeSettings, Source
from turnmill.core.arrays import Flags, Hashes, Ints, Records, offsets_of, run_sums, values
from turnmill.core.blocks import Earlier, Rows, Turns, with_columns
from turnmill.core.fingerprints import text_digests
from turnmill.core.ledger import Ledger
from turnmill.episodes.block import Episodes
from turnmill.episodes.formats import in_format


class Remainders:
    """One source's conversations as their remaining rows give them, and how much of each is stored."""

    def __init__(self, rows: pa.Table, source: Source, settings: EpisodeSettings) -> None:
        rows = rows.sort_by([("commit", "ascending"), ("arrival", "ascending")])
        # These rows were counted when they were read.
        merged = merge_speaker_turns(gather_alone(Rows(rows, source.name), source))
        self._block = replace(in_format(merged, settings.format), ledger=Ledger())
        self._digests = text_digests(turn_texts(self._block.turns))
        self._identities = self._block.per_conversation("identity")
        sizes = np.diff(self._block.offsets)
        self._usable = np.where(sizes >= settings.min_turns, sizes, 0)
        self._stored = np.zeros(len(sizes), np.int64)

    def unchanged(self, old: Episodes, may_stay: Flags) -> Flags:
        """The turns of a stored block up to which the conversations that `may_stay` are as they will be."""
        if not len(self._block):
            return np.zeros(old.turns.num_rows, np.bool_)
        new, is_found = self._places(old.per_conversation("identity"))
        new_turns = self._block.offsets[new][old.owner] + old.position
        is_same = (is_found & may_stay)[old.owner] & (old.position < self._usable[new][old.owner])
        is_same &= self._digests.take(new_turns, mode="clip") == old.per_turn("digest")
        is_same &= self._block.per_turn("role").take(new_turns, mode="clip") == old.per_turn("role")
        differences = offsets_of(~is_same)
        unchanged: Flags = differences[1:] == differences[old.offsets[old.owner]]
        np.maximum.at(self._stored, new, run_sums(unchanged & old.is_valid(), old.offsets))
        return unchanged

    def to_store(self, history: Iterable[Records], erased: Hashes) -> Turns:
        """Those of the `erased` that have turns which no block holds any longer."""
        block, states = self._block, earlier_states(np.concatenate([*history]), self._identities)
        is_known = states["earlier"] != Earlier.UNSEEN
        heads = with_columns(
            block.conversations,
            earlier=states["earlier"].copy(),
            kept_from=states["kept_from"].copy(),
            validation=pa.array(states["validation"].copy(), mask=~is_known),
        )
        turns = with_columns(block.turns, committed=block.position < self._stored[block.owner])
        is_needed = (self._stored < values(heads["size"])) & np.isin(self._identities, erased)
        return replace(block, conversations=heads, turns=turns).select(is_needed)

    def _places(self, identities: Hashes) -> tuple[Ints, Flags]:
        order = np.argsort(self._identities)
        places = order.take(np.searchsorted(self._identities[order], identities), mode="clip")
        return places, self._identities[places] == identities
