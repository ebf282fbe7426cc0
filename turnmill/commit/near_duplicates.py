"""Finding alike conversations among stored blocks.

1. Each block sends the bands of its sketches to partitions, which find candidates.
2. The block of the later conversation picks its likeliest ones, and asks their blocks for them.
3. Those send the shingles of just these conversations.
4. The block confirms its candidates, and drops its conversations that are alike.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs

from turnmill.cleaning.words import conversation_words
from turnmill.commit.filtering import KeyTask, Numbered, stored_blocks, with_partitions
from turnmill.core import tuning
from turnmill.core.arrays import Records, records, slices_by_weight, values
from turnmill.core.partitions import Parcel
from turnmill.dataset.catalog import BlockRecord
from turnmill.dataset.folder import Draft
from turnmill.dedupe.candidates import (
    CANDIDATE,
    SKETCH,
    Thresholds,
    band_count,
    bands_of,
)
from turnmill.dedupe.filter import drops_of_matches, rows_of, to_blocks, usable
from turnmill.dedupe.similarity import SHINGLE_COLUMNS, confirm, shingle_sets, sketches_of
from turnmill.episodes.outcomes import Outcome

# The conversation at `place` is wanted by the block with the number `asker`.
REQUEST = np.dtype([("place", "<u8"), ("asker", "<i8")])


@dataclass(frozen=True, kw_only=True)
class CompareTask(KeyTask):
    thresholds: Thresholds

    def keys(self) -> tuple[Records, Records]:
        if self.record.sketches:
            block = self.load(["is_copy"])
            sketches = np.frombuffer(self.store.get(self.record.sketches), SKETCH)
        else:
            block = self.load((*SHINGLE_COLUMNS, "is_copy"))
            sketches = sketches_of(block, conversation_words(block))
        is_usable = usable(block)
        rows = np.flatnonzero((is_usable | block.owns(Outcome.REPLACED)) & sketches["signature"].any(axis=1))
        bands = bands_of(
            sketches.take(rows),
            self.info.places(rows),
            self.thresholds,
            validation=self.info.split == "validation",
            is_new=self.info.is_new,
            is_copy=block.is_set("is_copy")[rows],
            is_replaced=~is_usable[rows],
        )
        return bands, np.zeros(0, CANDIDATE)

    def key_count(self) -> int:
        conversations = self.record.sketches.size // SKETCH.itemsize if self.record.sketches else 0
        return conversations * band_count(self.thresholds.across)

    def requests(self, candidates: Records) -> Parcel:
        """To the blocks on both sides of this block's candidates."""
        places = np.union1d(candidates["place"], candidates["earlier"])
        return to_blocks(records(REQUEST, place=places, asker=self.info.number), self.info.number)

    def answers(self, requests: Records) -> Iterator[Parcel]:
        """The shingles that other blocks want. All may want the same ones, so each parcel has a limit."""
        block = self.load((*SHINGLE_COLUMNS, "like", "earlier"))
        requests = requests.take(np.lexsort([requests["place"], requests["asker"]]))
        rows = rows_of(requests)
        is_wanted = np.zeros(len(block), np.bool_)
        is_wanted[rows] = True
        wanted = np.flatnonzero(is_wanted)
        sets = shingle_sets(block.select(is_wanted), self.info.places(wanted))
        chosen = np.searchsorted(wanted, rows)
        sizes = 8 * values(pc.list_value_length(sets["shingles"]))[chosen]
        for some in slices_by_weight(sizes, tuning.PART_BYTES):
            yield Parcel(sets.take(chosen[some]), requests["asker"][some], self.info.number)

    def matches(self, candidates: Records, answers: pa.Table) -> Records:
        return confirm(candidates, answers, self.thresholds)

    def drop(self, matches: Records) -> BlockRecord:
        drops, notes = drops_of_matches(self.load(("like", "similarity")), self.info, matches)
        return self.apply(drops, **notes)


def compare_tasks(draft: Draft, near_duplicates: float | None) -> Sequence[KeyTask]:
    """Committed blocks are compared with each other only under a rule that is new to them."""
    catalog, thresholds = draft.catalog, Thresholds.of(near_duplicates)
    if not (draft.has_new_data and (thresholds.within or catalog.blocks_of("validation"))):
        return []
    is_settled = catalog.screening.near_leaks and catalog.screening.near_duplicates == thresholds.within
    tasks = task_for_each_block(draft, thresholds, are_all_new=not is_settled)
    probes = [each for each in tasks if each.info.is_new]
    if len(probes) == len(tasks) and not thresholds.within:
        probes = [each for each in tasks if each.info.split == "validation"]
    return with_partitions(tasks, probes, key_weight=2, crowded=1 / 8)


def task_for_each_block(draft: Draft, thresholds: Thresholds, are_all_new: bool = True) -> list[CompareTask]:
    tasks = [CompareTask(**vars(each), thresholds=thresholds) for each in stored_blocks(draft)]
    return [replace(each, info=each.info._replace(is_new=True)) for each in tasks] if are_all_new else tasks


def with_compared(draft: Draft, changed: list[Numbered], near_duplicates: float | None) -> Draft:
    if not draft.has_new_data:
        return draft
    screening = structs.replace(draft.catalog.screening, near_duplicates=near_duplicates, near_leaks=True)
    return draft.with_blocks(changed).having(screening=screening)
