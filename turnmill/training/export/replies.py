"""Knowing a reply again in another line, for trainers that learn from every reply, whatever its weight.

A reply that is only context here may be an episode elsewhere, as in a resent history, a branch, or a
conversation that grew. It may also have been rated bad there. So replies go by their episodes' fingerprints.
"""

from typing import NamedTuple, Self

import numpy as np

from turnmill.core.arrays import Flags, Hashes
from turnmill.core.blocks import Rating
from turnmill.core.fingerprints import combine, openings, text_digests
from turnmill.core.marks import is_marked
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.folder import Store
from turnmill.dataset.scan import ScannedBlock, scan
from turnmill.episodes.block import TOOL_COLUMNS, Episodes, tools_of, verdicts
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.ratings import RATING_COLUMNS, ratings_of

REPLY_COLUMNS = ("role", "masked", "digest", "key", *TOOL_COLUMNS, *RATING_COLUMNS)

# These episodes were kept, or were dropped for a reason that says nothing against their replies.
_HARMLESS = (
    Outcome.KEPT, Outcome.CAPPED, Outcome.LEAK, Outcome.ECHO, Outcome.TOO_LONG, Outcome.REFUSED,
    Outcome.UNPAIRED,
)  # fmt: skip


def chat_openings(block: Episodes) -> Hashes:
    """For each turn, a hash of its conversation up to and including it, with the roles and the tools."""
    turns = combine(block.per_turn("digest"), block.per_turn("role").astype(np.uint64))
    return combine(openings(block, turns), text_digests(tools_of(block))[block.owner])


class KnownReplies(NamedTuple):
    """Hashes of all the episodes of a split."""

    openings: Hashes  # sorted
    keys: Hashes  # of the episode that ends at each of those
    harmless: Hashes  # the sorted keys of those that a trainer may learn from

    @classmethod
    def of(cls, store: Store, catalog: Catalog, split: str) -> Self:
        def hashes_in(each: ScannedBlock) -> tuple[Hashes, ...]:
            block, keys = each.block, each.block.per_turn("key")
            ends, is_harmless = keys != 0, np.isin(verdicts(block), _HARMLESS)
            return chat_openings(block)[ends], keys[ends], keys[is_harmless], keys[_is_bad(block)]

        found = scan(store, catalog, hashes_in, REPLY_COLUMNS, only=lambda record: record.split == split)
        ends, keys, harmless, bad = map(
            np.concatenate, zip((np.zeros(0, np.uint64),) * 4, *found, strict=True)
        )
        order = np.argsort(ends, kind="stable")
        return cls(ends[order], keys[order], np.setdiff1d(harmless, bad))

    def keys_in(self, block: Episodes) -> Hashes:
        """For each turn, a hash that equal replies to equal contexts share."""
        own, ends = block.per_turn("key"), chat_openings(block)
        elsewhere = self.keys.take(np.searchsorted(self.openings, ends), mode="clip")
        return np.where(own != 0, own, np.where(is_marked(ends, self.openings), elsewhere, ends))

    def may_teach(self, block: Episodes, keys: Hashes) -> Flags:
        """The turns that are not flagged, rated bad or filtered out. `keys` are those of `keys_in`."""
        is_greeting = (block.position == 0) & ~block.per_turn("masked")
        flags: Flags = (is_marked(keys, self.harmless) | is_greeting) & ~_is_bad(block)
        return flags | block.has_outcome(Outcome.KEPT)


def _is_bad(block: Episodes) -> Flags:
    """A version of a turn that a later one has replaced may have a rating that was changed since."""
    is_rated_bad = np.isin(ratings_of(block), (Rating.BAD, Rating.CORRECTED))
    flags: Flags = is_rated_bad & (verdicts(block) != Outcome.REPLACED)
    return flags
