"""Dropping whole conversations from stored blocks: those with a protected item, and those that are alike.

One pass over the words of each block finds the protected items, and makes the MinHash sketches. Then:

1. Each block sends the bands of its sketches to partitions, which find candidates.
2. The block of the later conversation picks its likeliest candidates, and asks their blocks for them.
3. Those blocks send the shingles of just these conversations.
4. The asking block confirms its candidates, and drops its conversations that are alike.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from operator import or_
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs

from turnmill.cleaning.rejected import preferred_turns, rejected_sides
from turnmill.cleaning.words import Words, conversation_words
from turnmill.commit.filtering import KeyTask, Numbered, StoredBlock, stored_blocks, with_partitions
from turnmill.config.overlap import OverlapSettings, ProtectedRecord
from turnmill.core import tuning
from turnmill.core.arrays import Flags, Records, offsets_of, records, run_any, slices_by_weight, values
from turnmill.core.blocks import RATING, REJECTED, Earlier
from turnmill.core.errors import UsageError
from turnmill.core.partitions import Parcel
from turnmill.dataset.blocks import COUNT_COLUMNS
from turnmill.dataset.catalog import BlockRecord, Catalog, StoredFile
from turnmill.dataset.folder import STAGING, Draft, Store, checksum
from turnmill.dedupe.filter import (
    drops_of_holders,
    drops_of_matches,
    indices_of,
    is_rated_out,
    to_blocks,
    usable,
    with_drops,
)
from turnmill.dedupe.protected import RULE_VERSION, RUN, Holding, ItemIndex, Items, index_of, read_items
from turnmill.dedupe.similarity import (
    CANDIDATE,
    SHINGLE_COLUMNS,
    SKETCH,
    Thresholds,
    band_count,
    bands_of,
    confirm,
    shingle_sets,
    sketches_of,
)
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.ratings import corrections_in
from turnmill.storage.files import Files

# The conversation at `place` is wanted by the block with the number `asker`.
REQUEST = np.dtype([("place", "<u8"), ("asker", "<i8")])


class Protection(NamedTuple):
    """The protected sets as workers get them: hashes, in files that go when the commit is done."""

    sets: tuple[ProtectedRecord, ...]
    runs: StoredFile
    needed: StoredFile
    spared: tuple[str, ...]  # the sources that are the user's own evaluation


# A block's number, its new record, and the protected sets with the items that it holds as `found`.
Screened = tuple[int, BlockRecord, tuple[ProtectedRecord, ...]]


def screening_tasks(draft: Draft, settings: OverlapSettings) -> Iterator[Callable[[], Screened]]:
    """A task for each block that lacks sketches, or has not been searched for some protected set."""
    if not draft.has_new_data:
        return
    catalog, store, protection = draft.catalog, draft.store, None
    sets, items = read_protected(catalog, settings, store.files)
    if sets:
        index = index_of(items)
        runs, needed = (
            store.put(f"{STAGING}/items-", each.tobytes(), ".bin") for each in (index.runs, index.needed)
        )
        sources = catalog.sources.items()
        spared = tuple(name for name, record in sources if record.settings.get("split") == "validation")
        protection = Protection(sets, runs, needed, spared)
    has_new_set = not set(sets) <= set(catalog.screening.protected)
    compares = bool(settings.near_duplicates or catalog.blocks_of("validation"))
    for each in stored_blocks(draft):
        sketches = compares and not each.record.sketches
        protects = protection if each.info.is_new or has_new_set else None
        if sketches or protects:
            yield partial(_screen, each, sketches, protects)


def with_screened(draft: Draft, results: list[Screened]) -> Draft:
    by_set = zip(*(sets for _, _, sets in results if sets), strict=True)
    sets = tuple(_with_found(each[0], reduce(or_, (one.is_found for one in each))) for each in by_set)
    screening = draft.catalog.screening
    draft = draft.with_blocks((number, record) for number, record, _ in results)
    return draft.having(screening=structs.replace(screening, protected=sets or screening.protected))


def with_stricter_rules(draft: Draft, settings: OverlapSettings) -> Draft:
    """A stricter rule may retire committed episodes, so it makes a commit even where no data is new."""
    require_no_looser(draft.catalog, settings)
    catalog = draft.catalog
    if draft.has_new_data or not catalog.commit or is_screened(catalog, settings, draft.store.files):
        return draft
    return draft._replace(has_new_data=True).having(commit=catalog.commit + 1)


def read_protected(
    catalog: Catalog, settings: OverlapSettings, files: Files
) -> tuple[tuple[ProtectedRecord, ...], list[Items]]:
    """Each set's record and its items. The record equals the catalog's unless its words or rule are new."""
    items = [read_items(each, files) for each in settings.protect]
    known = {(each.name, each.checksum): each for each in catalog.screening.protected}
    records = []
    for given, (texts, words) in zip(settings.protect, items, strict=True):
        identity = given.name, checksum(b"".join(map(np.ndarray.tobytes, (values(texts.offsets), *words))))
        record = known.get(identity) or ProtectedRecord(*identity, len(texts))
        records.append(structs.replace(record, rule=RULE_VERSION))
    return tuple(records), items


def is_screened(catalog: Catalog, settings: OverlapSettings, files: Files) -> bool:
    """Whether the committed conversations have been held to these settings. It reads the protected sets."""
    sets, screening = read_protected(catalog, settings, files)[0], catalog.screening
    return set(sets) == set(screening.protected) and settings.near_duplicates == screening.near_duplicates


def require_no_looser(catalog: Catalog, settings: OverlapSettings) -> None:
    """A dropped conversation stays dropped, so a dataset can only get stricter."""
    before, names = catalog.screening, [each.name for each in settings.protect]
    if before.near_duplicates and (settings.near_duplicates or 2) > before.near_duplicates:
        change = f"was built with near_duplicates: {before.near_duplicates:g}, which can only be lowered"
    elif lost := [each.name for each in before.protected if each.name not in names]:
        change = f"protects the set {lost[0]!r}, which is no longer under `protect`"
    else:
        return
    raise UsageError(
        f"The dataset {change}. Put the setting back, or run with --rebuild to regain what it dropped."
    )


def _screen(stored: StoredBlock, sketches: bool, protection: Protection | None) -> Screened:
    block = stored.load((*SHINGLE_COLUMNS, "holds", "earlier", REJECTED))
    words = list(conversation_words(block))
    record, sets = _protect(stored, block, words, protection) if protection else (stored.record, ())
    if sketches:
        data = sketches_of(block, words).tobytes()
        record = structs.replace(record, sketches=stored.store.put("store/sketches/", data, ".bin"))
    return stored.info.number, record, sets


def _protect(
    stored: StoredBlock, block: Episodes, words: list[Words], protection: Protection
) -> tuple[BlockRecord, tuple[ProtectedRecord, ...]]:
    is_spared = np.isin(values(block.conversations["source"].cast(pa.string())), protection.spared)
    is_open = usable(block) | block.owns(Outcome.PROTECTED) | run_any(is_rated_out(block), block.offsets)
    # Late rows that end no episode may still bring an item, and the earlier versions must then go.
    only_grew = block.is_set("identity") & (block.per_conversation("earlier") >= Earlier.ADMITTED)
    only_grew &= ~block.has_items() & ~block.is_set("holds")
    is_open = (is_open | only_grew) & ~is_spared
    # The index numbers the items through all the sets.
    offsets = offsets_of(np.array([each.items for each in protection.sets], np.int64))
    first, found = np.full(len(block), -1), np.zeros(offsets[-1], np.bool_)
    index = _index(stored.store, protection.runs, protection.needed)
    for conversations, items in _holdings(index, block, words):
        if len(holders := conversations[is_open[conversations]]):
            first[holders], found[items] = items[0], True
    indices = np.flatnonzero(first >= 0)
    sets = np.searchsorted(offsets, first[indices], "right") - 1
    named = [
        (protection.sets[number].name, item + 1)
        for number, item in zip(sets, (first[indices] - offsets[sets]).tolist(), strict=True)
    ]
    drops, notes = drops_of_holders(block, stored.info, indices, named)
    record = stored.record
    if len(drops) or only_grew[indices].any():
        was = stored.load(COUNT_COLUMNS)
        record = stored.note(was, with_drops(was, stored.info, drops), **notes)
    return record, tuple(map(_with_found, protection.sets, np.split(found, offsets[1:-1])))


def _holdings(index: ItemIndex, block: Episodes, words: list[Words]) -> Iterator[Holding]:
    """A conversation also holds the items of its rejected sides, since those are exported with it."""
    if len(turns := preferred_turns(block)):
        sides = rejected_sides(block, turns)
        for holders, items in index.holdings(index.passages(sides, conversation_words(sides))):
            yield Holding(block.owner[turns[holders]], items)
    yield from index.holdings(index.passages(block, words))


def _with_found(record: ProtectedRecord, items: Flags) -> ProtectedRecord:
    return structs.replace(record, found=np.packbits(record.is_found | items).tobytes())


@lru_cache(maxsize=1)
def _index(store: Store, runs: StoredFile, needed: StoredFile) -> ItemIndex:
    return ItemIndex(np.frombuffer(store.get(runs), RUN), np.frombuffer(store.get(needed), np.int64))


@dataclass(frozen=True, kw_only=True)
class CompareTask(KeyTask):
    thresholds: Thresholds

    def keys(self) -> tuple[Records, Records]:
        if self.record.sketches:
            block = self.load(["is_copy", RATING])
            sketches = np.frombuffer(self.store.get(self.record.sketches), SKETCH)
        else:
            block = self.load((*SHINGLE_COLUMNS, "is_copy", RATING))
            sketches = sketches_of(block, conversation_words(block))
        is_usable = usable(block)
        indices = np.flatnonzero(
            (is_usable | block.owns(Outcome.REPLACED)) & sketches["signature"].any(axis=1)
        )
        bands = bands_of(
            sketches.take(indices),
            self.info.places(indices),
            self.thresholds,
            validation=self.info.split == "validation",
            is_new=self.info.is_new,
            is_copy=block.is_set("is_copy")[indices],
            is_correction=corrections_in(block)[indices],
            is_replaced=~is_usable[indices],
        )
        return bands, np.zeros(0, CANDIDATE)

    def key_count(self) -> int:
        conversations = self.record.sketches.size // SKETCH.itemsize if self.record.sketches else 0
        return conversations * band_count(self.thresholds.across)

    def requests(self, candidates: Records) -> Parcel:
        """Asks the blocks on both sides of this block's candidates for their shingles."""
        places = np.union1d(candidates["place"], candidates["earlier"])
        return to_blocks(records(REQUEST, place=places, asker=self.info.number), self.info.number)

    def answers(self, requests: Records) -> Iterator[Parcel]:
        """The shingles that other blocks want. All may want the same ones, so each parcel has a limit."""
        block = self.load((*SHINGLE_COLUMNS, "like", "earlier"))
        requests = requests.take(np.lexsort([requests["place"], requests["asker"]]))
        indices = indices_of(requests)
        is_wanted = np.zeros(len(block), np.bool_)
        is_wanted[indices] = True
        wanted = np.flatnonzero(is_wanted)
        sets = shingle_sets(block.select(is_wanted), self.info.places(wanted))
        chosen = np.searchsorted(wanted, indices)
        sizes = 8 * values(pc.list_value_length(sets["shingles"]))[chosen]
        for some in slices_by_weight(sizes, tuning.PART_BYTES):
            yield Parcel(sets.take(chosen[some]), requests["asker"][some], self.info.number)

    def matches(self, candidates: Records, answers: pa.Table) -> Records:
        return confirm(candidates, answers, self.thresholds)

    def drop(self, matches: Records) -> BlockRecord:
        drops, notes = drops_of_matches(self.load(("like", "similarity")), self.info, matches)
        return self.apply(drops, **notes)


def compare_tasks(draft: Draft, near_duplicates: float | None) -> Sequence[KeyTask]:
    """A task for each block. Committed ones are compared with each other only under a new rule."""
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
