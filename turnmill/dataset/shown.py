"""The hashes by which validation avoids the training episodes that were retired or erased.

A model may have been trained on any episode that was ever committed, so its twins stay leaks. The hashes of
retired episodes follow from their blocks. Those of erased ones are stored, and hold no text.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from turnmill.cleaning.words import conversation_words
from turnmill.core.arrays import Flags, Hashes, Ints, Records, is_among, records, run_any, values
from turnmill.core.fingerprints import openings
from turnmill.dataset.blocks import load_block
from turnmill.dataset.catalog import BlockRecord, Catalog, StoredFile
from turnmill.dataset.folder import Store
from turnmill.dataset.scan import in_parallel
from turnmill.dataset.tables import decode_tables, encode_tables
from turnmill.dedupe.similarity import (
    MATCH,
    SHINGLE_COLUMNS,
    SKETCH,
    Thresholds,
    band_keys,
    bands_of,
    find_candidates,
    likeliest,
    sketches_of,
)
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome

# What `Shown.gives_away` reads of a block.
SHOWN_COLUMNS = ("key", "digest")
# Erased text leaves only its sketch, from which a similarity of 0.8 is estimated to within about 0.04.
# It is safer to drop a validation conversation that is just below the threshold than to keep one above it.
_ESTIMATE_MARGIN = 0.05


class Shown(NamedTuple):
    hashes: Hashes  # sorted: the episodes' fingerprints, and the openings of their conversations up to them
    sketches: Records  # of those conversations

    @classmethod
    def joined(cls, parts: Iterable["Shown"]) -> Self:
        hashes, sketches = zip((np.zeros(0, np.uint64), np.zeros(0, SKETCH)), *parts, strict=True)
        return cls(np.unique(np.concatenate(hashes)), np.concatenate(sketches))

    @classmethod
    def load(cls, store: Store, stored: StoredFile | None) -> Self:
        if stored is None:
            return cls.joined([])
        tables = decode_tables(store.get(stored))
        return cls(values(tables["hashes"]["hash"]), values(tables["sketches"]["byte"]).view(SKETCH))

    def save(self, store: Store, prefix: str) -> StoredFile:
        sketches = pa.table({"byte": self.sketches.view(np.uint8)})
        data = encode_tables({"hashes": pa.table({"hash": self.hashes}), "sketches": sketches})
        return store.put(prefix, data, ".arrow")

    def gives_away(self, block: Episodes) -> Flags:
        """The turns of a validation block whose episode, or whose conversation so far, was shown."""
        prefixes = openings(block, block.per_turn("digest"))
        return is_among(block.per_turn("key"), self.hashes) | is_among(prefixes, self.hashes)

    def matches(self, sketches: Records, places: Hashes, near_duplicates: float | None) -> Records:
        """MATCHes for the validation conversations with these sketches that are like a shown one."""
        thresholds = Thresholds.of(near_duplicates)._replace(within=None)
        shown, own = (band_keys(each["signature"], thresholds.across) for each in (self.sketches, sketches))
        near = self.sketches[np.isin(shown, own).any(axis=1)]
        # Candidates name both sides by their index here, and training must come first.
        every = np.concatenate([near, sketches])
        indexes: Ints = np.flatnonzero(every["signature"].any(axis=1))
        is_own = indexes >= len(near)
        bands = bands_of(
            every[indexes], indexes.view(np.uint64), thresholds, validation=is_own, is_new=is_own
        )
        if not (found := list(find_candidates(bands, thresholds))):
            return np.zeros(0, MATCH)
        candidates = likeliest(np.concatenate(found))
        later, earlier = every[candidates["place"]], every[candidates["earlier"]]
        similarity = (later["signature"] == earlier["signature"]).mean(axis=1)
        matches = records(
            MATCH,
            place=places[candidates["place"] - len(near)],
            like=earlier["content"],
            similarity=similarity,
            crosses=True,
        )
        alike: Records = matches[similarity >= thresholds.across - _ESTIMATE_MARGIN]
        return alike


def shown_in(block: Episodes, ends: Flags, sketches: Records | None = None) -> Shown:
    """For the episodes that end in these turns. Without its `sketches`, the block must have its text."""
    chosen = run_any(ends, block.offsets)
    if not chosen.any():
        return Shown.joined([])
    block, ends = block.select(chosen), ends[chosen[block.owner]]
    last = np.zeros(len(block), np.int64)
    np.maximum.at(last, block.owner[ends], block.position[ends])
    prefixes = openings(block, block.per_turn("digest"))[block.position <= last[block.owner]]
    own = sketches_of(block, conversation_words(block)) if sketches is None else sketches[chosen]
    own["kin"] = 0  # it is a hash of the conversation's id
    return Shown(np.union1d(block.per_turn("key")[ends], prefixes), own)


def no_longer_live(store: Store, catalog: Catalog) -> Shown:
    """For all the training episodes that the dataset has lost since it was last built or rebuilt."""

    def retired_in(record: BlockRecord) -> Shown:
        block = load_block(store, record, (*SHOWN_COLUMNS, *(() if record.sketches else SHINGLE_COLUMNS)))
        sketches = np.frombuffer(store.get(record.sketches), SKETCH) if record.sketches else None
        return shown_in(block, block.has_outcome(Outcome.RETIRED), sketches)

    blocks = (record for record in catalog.blocks if record.has_outcome(Outcome.RETIRED))
    retired = in_parallel(retired_in, blocks, lambda record: record.weight)
    return Shown.joined([Shown.load(store, catalog.shown), *retired])
