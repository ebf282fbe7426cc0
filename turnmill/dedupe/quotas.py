"""Limits that keep a seeded sample: `max_conversations` and `max_per_continuation`."""

import math
from collections import Counter
from typing import ClassVar

import numpy as np

from turnmill.arrays import Records, changes, owners, records, run_offsets
from turnmill.blocks import Earlier
from turnmill.dedupe.contest import VERDICT, Contest, Entrant
from turnmill.episodes.block import Fate
from turnmill.episodes.fingerprints import combine, openings, scramble, text_digests
from turnmill.store.blocks import load_block
from turnmill.store.catalog import BlockRecord, Catalog


class _Quota(Contest):
    """Of the claims to one key, the `room` with the lowest lots stay."""

    CLAIM = np.dtype([("key", "<u8"), ("lot", "<u8"), ("place", "<u8"), ("room", "<i8")])
    FATE: ClassVar[Fate]

    @classmethod
    def judge(cls, claims: Records) -> Records:
        return cls._verdicts(cls._draw(claims)[1])

    @classmethod
    def _verdicts(cls, losers: Records) -> Records:
        return records(VERDICT, place=losers["place"], fate=cls.FATE)

    @staticmethod
    def _draw(claims: Records) -> tuple[Records, Records]:
        claims = claims.take(np.lexsort([claims[name] for name in ("place", "lot", "key")]))
        offsets = run_offsets(changes(claims["key"]))
        stays = np.arange(len(claims)) - offsets[owners(offsets)] < claims["room"]
        return claims[stays], claims[~stays]


class ContinuationCap(_Quota):
    ACTIVITY = "Capping continuations"
    FATE = Fate.CAPPED

    def __init__(self, catalog: Catalog) -> None:
        self._cap = catalog.settings.max_per_continuation

    def concerns(self, record: BlockRecord, is_new: bool) -> bool:
        return self._cap is not None and record.split == "train"

    def enter(self, entrant: Entrant) -> tuple[Records, Records]:
        block = load_block(entrant.store, entrant.record, ["digest", "check"])
        rows = block.rows(Fate.KEPT)
        # Committed episodes draw zero, since training rows never change.
        lots = scramble(block.per_turn("check")[rows]) | np.uint64(1) if entrant.is_new else 0
        keys = block.per_turn("digest")[rows]
        claims, losers = self._draw(
            records(self.CLAIM, key=keys, lot=lots, place=entrant.places(rows), room=self._cap)
        )
        return claims, self._verdicts(losers)


class SourceBudget(_Quota):
    ACTIVITY = "Sampling conversations"
    FATE = Fate.OVER_BUDGET

    def __init__(self, catalog: Catalog) -> None:
        admitted: Counter[tuple[str, bool]] = Counter()
        for block in catalog.blocks:
            for tally in block.tallies:
                admitted[tally.source, block.commit == catalog.commit] += tally.admitted
        self._rooms: dict[str, tuple[int, float]] = {}
        for name, record in catalog.sources.items():
            budget, waiting = record.source.max_conversations, admitted[name, True]
            if budget is not None and waiting > (room := max(budget - admitted[name, False], 0)):
                # Lots are uniform, so the winners lie below this bound but for a chance under 1e-20.
                # Blocks turn away the rest themselves, and the source's one key stays as small as its budget.
                self._rooms[name] = room, (room + 10 * math.sqrt(room) + 100) / waiting

    def concerns(self, record: BlockRecord, is_new: bool) -> bool:
        return is_new and record.tallies[0].source in self._rooms

    def enter(self, entrant: Entrant) -> tuple[Records, Records]:
        source = entrant.record.tallies[0].source
        room, bound = self._rooms[source]
        block = load_block(entrant.store, entrant.record, ["digest", "shard", "record", "earlier"])
        items = np.flatnonzero(~block.has_fate(Fate.CONTEXT))
        items = items[changes(block.owner[items])]
        items = items[block.per_conversation("earlier")[block.owner[items]] <= Earlier.UNSEEN]

        content = openings(block, block.per_turn("digest"))[block.offsets[1:] - 1]
        where = text_digests(block.conversations["shard"]), block.per_conversation("record").view(np.uint64)
        lots = scramble(combine(*where, content))[block.owner[items]]
        claims = records(
            self.CLAIM, lot=lots, key=text_digests([source])[0], place=entrant.places(items), room=room
        )
        has_chance = lots / 2.0**64 <= bound
        return claims[has_chance], self._verdicts(claims[~has_chance])
