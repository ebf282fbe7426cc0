"""Duplicates, and validation episodes that training would give away."""

import numpy as np

from turnmill.arrays import Flags, Ints, Records, changes, has_twin, records
from turnmill.dedupe.contest import VERDICT, Contest, Entrant
from turnmill.episodes.block import Episodes, Fate
from turnmill.episodes.fingerprints import openings
from turnmill.hashes import in_order
from turnmill.store.blocks import load_block
from turnmill.store.catalog import BlockRecord, Catalog


class Duplicates(Contest):
    """Committed blocks claim again at every commit, so appends and one run give the same result."""

    ACTIVITY = "Finding duplicates"
    CLAIM = np.dtype(
        [
            ("key", "<u8"),
            ("check", "<u8"),
            ("place", "<u8"),
            ("source", "<i4"),
            ("validation", "?"),
            ("is_opening", "?"),
        ],
        align=True,
    )

    def __init__(self, catalog: Catalog) -> None:
        self._has_validation = bool(catalog.blocks_of("validation"))

    def concerns(self, record: BlockRecord, is_new: bool) -> bool:
        return True

    def enter(self, entrant: Entrant) -> tuple[Records, Records]:
        columns = ["source", "key", "check", *["digest"] * self._has_validation]
        block = load_block(entrant.store, entrant.record, columns)
        rows = block.rows(Fate.KEPT, Fate.CAPPED, Fate.LEAK)
        claims = records(
            self.CLAIM,
            key=block.per_turn("key")[rows],
            check=block.per_turn("check")[rows],
            place=entrant.places(rows),
            source=entrant.source_numbers(block.conversations["source"])[block.owner[rows]],
            validation=entrant.record.split == "validation",
        )
        verdicts = np.zeros(0, VERDICT)
        if entrant.is_new:
            verdicts = self.judge(claims)
            stands = ~np.isin(claims["place"], verdicts["place"], kind="table")
            claims, rows = claims.compress(stands), rows[stands]
        if self._has_validation:
            claims = np.concatenate([claims, self._opening_claims(entrant, block, rows)], dtype=self.CLAIM)
        return claims, verdicts

    def _opening_claims(self, entrant: Entrant, block: Episodes, rows: Ints) -> Records:
        """Training claims every way in which its conversations open. Validation asks after its episodes'."""
        hashes = openings(block, block.per_turn("digest"))
        if entrant.record.split == "validation":
            return records(
                self.CLAIM, key=hashes[rows], place=entrant.places(rows), validation=True, is_opening=True
            )
        hashes = np.sort(hashes[~block.owns(Fate.OVER_BUDGET)[block.owner]])
        return records(self.CLAIM, key=hashes[changes(hashes)], is_opening=True)

    @classmethod
    def judge(cls, claims: Records) -> Records:
        order, keys = in_order(np.ascontiguousarray(claims["key"]))
        rivals = claims.take(order[has_twin(changes(keys))])
        rivals = rivals.take(np.lexsort([rivals[name] for name in ("place", "check", "is_opening", "key")]))
        group = np.cumsum(changes(rivals["key"], rivals["check"], rivals["is_opening"])) - 1
        winner = rivals.take(np.flatnonzero(changes(group))[group])

        lost = ~changes(group) & ~rivals["is_opening"]
        repeats_own_source = _follows_its_like(group, rivals) & lost
        leaks = rivals["validation"] & ~winner["validation"] & ~repeats_own_source
        verdicts = records(
            VERDICT,
            place=rivals["place"],
            rival=np.where(repeats_own_source, rivals["source"], winner["source"]),
            fate=np.where(leaks, Fate.LEAK, Fate.DUPLICATE),
        )
        losses: Records = verdicts[lost | leaks]
        return losses


def _follows_its_like(group: Ints, claims: Records) -> Flags:
    """The claims that follow an equal one of their source and split.

    Those are plain duplicates, whoever wins. So a block's own verdicts are those of a bucket.
    """
    keys = (claims["source"], claims["validation"], group)
    order = np.lexsort(keys)
    follows = np.empty(len(claims), np.bool_)
    follows[order] = ~changes(*(key[order] for key in keys))
    return follows
