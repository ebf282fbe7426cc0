"""Limits that keep a seeded sample: `max_conversations` and `max_per_continuation`."""

import math
from typing import ClassVar

import numpy as np

from turnmill.core.arrays import Records, changes, records, run_ranks
from turnmill.core.blocks import Earlier
from turnmill.core.fingerprints import combine, contents_of, scramble, text_digests
from turnmill.dedupe.filter import DROP, BlockInfo, CrossBlockFilter, DatasetInfo
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome


class _Quota(CrossBlockFilter):
    """A limit on the records with one key. As many as it has `room` for stay, the lowest ranks first."""

    KEY = np.dtype([("key", "<u8"), ("rank", "<u8"), ("place", "<u8"), ("room", "<i8")])
    OUTCOME: ClassVar[Outcome]

    @classmethod
    def drops(cls, keys: Records) -> Records:
        return cls._as_drops(cls._sample(keys)[1])

    @classmethod
    def _as_drops(cls, surplus: Records) -> Records:
        return records(DROP, place=surplus["place"], outcome=cls.OUTCOME)

    @staticmethod
    def _sample(keys: Records) -> tuple[Records, Records]:
        keys = keys.take(np.lexsort([keys[name] for name in ("place", "rank", "key")]))
        stays = run_ranks(changes(keys["key"])) < keys["room"]
        return keys[stays], keys[~stays]


class ContinuationCap(_Quota):
    ACTIVITY = "Capping continuations"
    OUTCOME = Outcome.CAPPED
    columns = ("digest", "check")

    def __init__(self, dataset: DatasetInfo) -> None:
        self._cap = dataset.settings.max_per_continuation

    def concerns(self, info: BlockInfo) -> bool:
        return self._cap is not None and info.split == "train"

    def keys(self, block: Episodes, info: BlockInfo) -> tuple[Records, Records]:
        ends = block.turns_with(Outcome.KEPT)
        # Committed episodes rank first, since what is in training never changes.
        ranks = scramble(block.per_turn("check")[ends]) | np.uint64(1) if info.is_new else 0
        digests = block.per_turn("digest")[ends]
        keys, surplus = self._sample(
            records(self.KEY, key=digests, rank=ranks, place=info.places(ends), room=self._cap)
        )
        return keys, self._as_drops(surplus)


class SourceBudget(_Quota):
    ACTIVITY = "Sampling conversations"
    OUTCOME = Outcome.OVER_BUDGET
    columns = ("digest", "shard", "record", "earlier")

    def __init__(self, dataset: DatasetInfo) -> None:
        # Ranks are uniform, so the kept ones lie below this bound but for a chance under 1e-20.
        # Blocks drop the rest themselves, and the source's one partition stays as small as its budget.
        self._rooms = {
            name: (room, (room + 10 * math.sqrt(room) + 100) / waiting)
            for name, (room, waiting) in dataset.budgets.items()
            if waiting > room
        }

    def concerns(self, info: BlockInfo) -> bool:
        return info.is_new and not info.is_reopened and info.source in self._rooms

    def keys(self, block: Episodes, info: BlockInfo) -> tuple[Records, Records]:
        source = info.source
        room, bound = self._rooms[source]
        items = np.flatnonzero(~block.has_outcome(Outcome.CONTEXT))
        items = items[changes(block.owner[items])]
        items = items[block.per_conversation("earlier")[block.owner[items]] <= Earlier.UNSEEN]

        where = text_digests(block.conversations["shard"]), block.per_conversation("record").view(np.uint64)
        ranks = scramble(combine(*where, contents_of(block)))[block.owner[items]]
        keys = records(
            self.KEY, rank=ranks, key=text_digests([source])[0], place=info.places(items), room=room
        )
        has_chance = ranks / 2.0**64 <= bound
        return keys[has_chance], self._as_drops(keys[~has_chance])
