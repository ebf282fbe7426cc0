"""Dropping the conversations that hold an item of a protected set.

The same pass over a block's words makes the MinHash sketches by which near-duplicates are found.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial, reduce
from operator import or_
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import structs

from turnmill.cleaning.words import Words, conversation_words
from turnmill.commit.filtering import StoredBlock, stored_blocks
from turnmill.config.overlap import OverlapSettings, ProtectedRecord
from turnmill.core.arrays import Flags, offsets_of, values
from turnmill.core.errors import UsageError
from turnmill.dataset.catalog import BlockRecord, Catalog, StoredFile
from turnmill.dataset.folder import STAGING, Draft, Store, checksum
from turnmill.dedupe.filter import drops_of_holders, usable
from turnmill.dedupe.items import Items, index_of, read_items
from turnmill.dedupe.protected import RULE_VERSION, RUN, ItemIndex
from turnmill.dedupe.similarity import SHINGLE_COLUMNS, sketches_of
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.storage.files import Files


class Protection(NamedTuple):
    """The protected sets as workers get them: hashes, in files that go when the commit is done."""

    sets: tuple[ProtectedRecord, ...]
    runs: StoredFile
    needed: StoredFile
    spared: tuple[str, ...]  # the sources that are the user's own evaluation


# A block's number, its new record, and the protected sets with the items that it holds as `found`.
Screened = tuple[int, BlockRecord, tuple[ProtectedRecord, ...]]


def plan_screening(draft: Draft, settings: OverlapSettings) -> Iterator[Callable[[], Screened]]:
    """Committed blocks take part only if they have no sketches yet, or a protected set is new to them."""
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
    block = stored.load((*SHINGLE_COLUMNS, "holds"))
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
    is_open = (usable(block) | block.owns(Outcome.PROTECTED)) & ~is_spared
    # The index numbers the items through all the sets.
    offsets = offsets_of(np.array([each.items for each in protection.sets], np.int64))
    first, found = np.full(len(block), -1), np.zeros(offsets[-1], np.bool_)
    index = _index(stored.store, protection.runs, protection.needed)
    for conversations, items in index.holdings(index.passages(block, words)):
        if len(holders := conversations[is_open[conversations]]):
            first[holders], found[items] = items[0], True
    rows = np.flatnonzero(first >= 0)
    sets = np.searchsorted(offsets, first[rows], "right") - 1
    named = [
        (protection.sets[number].name, item + 1)
        for number, item in zip(sets, (first[rows] - offsets[sets]).tolist(), strict=True)
    ]
    drops, notes = drops_of_holders(block, stored.info, rows, named)
    record = stored.apply(drops, **notes) if len(drops) else stored.record
    return record, tuple(map(_with_found, protection.sets, np.split(found, offsets[1:-1])))


def _with_found(record: ProtectedRecord, items: Flags) -> ProtectedRecord:
    return structs.replace(record, found=np.packbits(record.is_found | items).tobytes())


@lru_cache(maxsize=1)
def _index(store: Store, runs: StoredFile, needed: StoredFile) -> ItemIndex:
    return ItemIndex(np.frombuffer(store.get(runs), RUN), np.frombuffer(store.get(needed), np.int64))
