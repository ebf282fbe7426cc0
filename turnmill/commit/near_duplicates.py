"""Finding alike conversations among stored blocks.

1. Each block sends the bands of its sketches to buckets, which find candidates.
2. The block of the later conversation picks its likeliest ones, and asks their blocks for them.
3. Those send the shingles of just these conversations.
4. The block confirms its candidates, and drops its conversations that are alike.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from msgspec import structs

from turnmill import tuning
from turnmill.arrays import Records, bucket_count, records, split_by
from turnmill.blocks import stacked
from turnmill.commit.filtering import Numbered, StoredBlock, stored_blocks
from turnmill.config.overlap import OverlapSettings
from turnmill.dedupe.filter import by_block, rows_of
from turnmill.episodes.outcomes import Outcome
from turnmill.overlap.candidates import (
    BAND,
    CANDIDATE,
    SKETCH,
    Thresholds,
    bands_of,
    find_candidates,
    likeliest,
)
from turnmill.overlap.drops import drops_of_matches, usable
from turnmill.overlap.minhash import band_count
from turnmill.overlap.similarity import SHINGLE_COLUMNS, confirm, shingle_sets, sketches_of
from turnmill.overlap.words import conversation_words
from turnmill.store.bitmap import BITMAP_KEYS, save_bitmap
from turnmill.store.catalog import BlockRecord, Catalog
from turnmill.store.folder import Draft, Store
from turnmill.store.tables import decode_tables, encode_tables

# The conversation at `place` is wanted by the block with the number `asker`.
REQUEST = np.dtype([("place", "<u8"), ("asker", "<i8")])


@dataclass(frozen=True, kw_only=True)
class CompareTask(StoredBlock):
    thresholds: Thresholds

    def bands(self) -> Records:
        if self.record.sketches:
            block = self.load(())
            sketches = np.frombuffer(self.store.get(self.record.sketches), SKETCH)
        else:
            block = self.load(SHINGLE_COLUMNS)
            sketches = sketches_of(block, conversation_words(block))
        rows = np.flatnonzero(usable(block) & sketches["signature"].any(axis=1))
        return bands_of(
            sketches.take(rows),
            self.info.places(rows),
            self.thresholds,
            validation=self.info.split == "validation",
            is_new=self.info.is_new,
        )

    def requests(self, candidates: Records) -> Iterator[tuple[int, Records]]:
        """By block, for both sides of this block's candidates."""
        places = np.union1d(candidates["place"], candidates["earlier"])
        return by_block(records(REQUEST, place=places, asker=self.info.number))

    def answers(self, requests: Records) -> Iterator[tuple[int, pa.Buffer]]:
        """For each block that asks, the shingles that it wants."""
        block = self.load((*SHINGLE_COLUMNS, "like", "earlier"))
        rows = rows_of(requests)
        is_wanted = np.zeros(len(block), np.bool_)
        is_wanted[rows] = True
        wanted = np.flatnonzero(is_wanted)
        sets = shingle_sets(block.select(is_wanted), self.info.places(wanted))
        for asker, chosen in split_by(np.searchsorted(wanted, rows), requests["asker"]):
            yield asker, encode_tables({"sets": sets.take(np.sort(chosen))}, compressed=False)

    def matches(self, candidates: Records, answers: Iterable[bytes | pa.Buffer]) -> Records:
        return confirm(
            candidates, stacked([decode_tables(each)["sets"] for each in answers]), self.thresholds
        )

    def drop(self, matches: Records) -> BlockRecord:
        drops, notes = drops_of_matches(self.load(("like", "similarity")), self.info, matches)
        return self.apply(drops, **notes)


def compare_tasks(draft: Draft, settings: OverlapSettings) -> list[CompareTask]:
    """Committed blocks are compared with each other only under a rule that is new to them."""
    catalog, thresholds = draft.catalog, Thresholds.of(settings.near_duplicates)
    if not (draft.has_new_data and (thresholds.within or catalog.blocks_of("validation"))):
        return []
    is_settled = catalog.screening.near_leaks and catalog.screening.near_duplicates == thresholds.within
    tasks = _tasks(draft, thresholds, are_all_new=not is_settled)
    # Each pair has a side among these. Where they are few, the others send only the bands that could match.
    leads = [each for each in tasks if each.info.is_new]
    if len(leads) == len(tasks) and not thresholds.within:
        leads = [each for each in tasks if each.info.split == "validation"]
    bands, leading = (_band_total(some, thresholds) for some in (tasks, leads))
    if not leads:
        return []
    if len(leads) == len(tasks) or leading > BITMAP_KEYS:
        return [replace(each, buckets=bucket_count(2 * bands)) for each in tasks]
    bitmap = save_bitmap(draft.store, (each.bands()["key"] for each in leads))
    # A crowded band passes with all its members.
    buckets = bucket_count(2 * leading + bands // 4)
    return [replace(each, buckets=buckets, bitmap=bitmap) for each in tasks]


def with_compared(draft: Draft, changed: list[Numbered], settings: OverlapSettings) -> Draft:
    if not draft.has_new_data:
        return draft
    screening = structs.replace(
        draft.catalog.screening, near_duplicates=settings.near_duplicates, near_leaks=True
    )
    return draft.with_blocks(changed).having(screening=screening)


def count_near_leaks(store: Store, catalog: Catalog) -> int:
    """The kept validation conversations that are like a training one, by the same steps in one process."""
    if not catalog.episodes("validation"):
        return 0
    thresholds = Thresholds.of(catalog.screening.near_duplicates)._replace(within=None)
    tasks = _tasks(Draft(store, catalog), thresholds, are_all_new=True)
    # A conversation of two turns has 16 bands.
    buckets = 8 * sum(record.turns for record in catalog.blocks) // tuning.VERIFIED_TURNS_AT_ONCE + 1
    found = [np.zeros(0, CANDIDATE)]
    with tempfile.TemporaryDirectory(prefix="turnmill-") as folder:
        for task in tasks:
            for bucket, bands in replace(task, buckets=buckets).by_bucket(task.bands()):
                with Path(folder, str(bucket)).open("ab") as file:
                    file.write(bands.tobytes())
        for path in Path(folder).iterdir():
            found += find_candidates(np.fromfile(path, BAND), thresholds)

    chosen, requests, answers = {}, defaultdict(list), defaultdict(list)
    for number, candidates in by_block(likeliest(np.concatenate(found))):
        is_kept = tasks[number].load(()).owns(Outcome.KEPT)[rows_of(candidates)]
        if is_kept.any():
            chosen[number] = candidates[is_kept]
            for holder, some in tasks[number].requests(chosen[number]):
                requests[holder].append(some)
    for holder, parts in requests.items():
        for asker, answer in tasks[holder].answers(np.concatenate(parts)):
            answers[asker].append(answer)
    return sum(len(tasks[number].matches(each, answers[number])) for number, each in chosen.items())


def _tasks(draft: Draft, thresholds: Thresholds, are_all_new: bool) -> list[CompareTask]:
    blocks = (
        replace(each, info=each.info._replace(is_new=True)) if are_all_new else each
        for each in stored_blocks(draft)
    )
    return [CompareTask(**vars(each), thresholds=thresholds) for each in blocks]


def _band_total(tasks: list[CompareTask], thresholds: Thresholds) -> int:
    size = sum(each.record.sketches.size for each in tasks if each.record.sketches)
    return size // SKETCH.itemsize * band_count(thresholds.across)
