"""The draft of a dataset without what was selected. It writes again only the files that held some of it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from turnmill.cleaning.gather import HISTORY
from turnmill.commit.draft import with_receipts
from turnmill.commit.earlier_rows import history_of
from turnmill.commit.removal.rejects import RejectTest, erase_rejects
from turnmill.commit.removal.remainders import Remainders
from turnmill.commit.removal.selection import Selection
from turnmill.commit.staging import Receipt, save_rows, stage_episodes
from turnmill.core.arrays import Flags, Hashes, Records, values
from turnmill.core.blocks import stacked
from turnmill.core.fingerprints import combine, contents_of
from turnmill.core.marks import conversation_marks, field_mark, id_marks, in_place
from turnmill.core.originals import ORIGINAL_ID, value_digest, value_digests
from turnmill.dataset.blocks import load_block, load_tables
from turnmill.dataset.catalog import BlockRecord, Removals, RowsRecord, StoredFile
from turnmill.dataset.folder import Draft
from turnmill.dataset.history import Revision, erase, with_revisions
from turnmill.dataset.rejects import Location
from turnmill.dataset.shards import stored_shards, with_shards
from turnmill.episodes.accumulate import accumulate_episodes
from turnmill.episodes.block import Episodes
from turnmill.sources.tombstones import Tombstones


def without_selected(draft: Draft, selection: Selection) -> Draft:
    """The next commit. Its blocks have yet to regain what they had dropped for the erased episodes."""
    return _Erasure(draft, selection).draft()


class _Erasure:
    def __init__(self, draft: Draft, selection: Selection) -> None:
        self._draft, self._selection = draft.noting_committed(), selection
        self._store, self._catalog, self._commit = draft.store, draft.catalog, draft.catalog.commit + 1
        # What the steps below gather as they go.
        self._marks: list[Hashes] = [np.zeros(0, np.uint64)]
        self._locations: set[Location] = set()
        self._history: list[Records] = [np.zeros(0, HISTORY)]
        self._stored_identities: list[Hashes] = [np.zeros(0, np.uint64)]
        # A row or a conversation may also be in a shard that stays, and must not be kept out there.
        selector, catalog = selection.selector, draft.catalog
        by_place = selector.field is None and (selector.column != "id" or selector.source)
        rows, blocks = (selection.rows, selection.conversations) if by_place else ({}, {})
        self._staying_rows = _equals_that_stay(rows, len(catalog.rows), self._row_digests)
        self._staying_conversations = _equals_that_stay(
            blocks, len(catalog.blocks), self._block_content_hashes
        )
        self._remainders = dict(self._find_remainders())

    def draft(self) -> Draft:
        catalog, selection = self._catalog, self._selection
        rows = (self._erase_rows(number, record) for number, record in enumerate(catalog.rows))
        draft = with_revisions(
            self._draft.having(rows=tuple(filter(None, rows))),
            (
                (number, self._erase_block(catalog.blocks[number], chosen))
                for number, chosen in selection.conversations.items()
            ),
        )
        draft = self._without_rejects(self._with_removed_shards(draft))
        draft = with_receipts(draft, self._stage_remainders())
        return draft._replace(has_new_data=True).having(commit=self._commit, removals=self._removals())

    def _block_content_hashes(self, number: int) -> Hashes:
        return _content_hashes(
            load_block(self._store, self._catalog.blocks[number], ("id", ORIGINAL_ID, "digest"))
        )

    def _row_digests(self, number: int) -> Hashes:
        rows = load_tables(self._store, self._catalog.rows[number].file, ["row_digest"])["rows"]
        return values(rows["row_digest"].fill_null(0))

    def _find_remainders(self) -> Iterator[tuple[str, Remainders]]:
        selection, remaining = self._selection, defaultdict(list)
        for number, record in enumerate(self._catalog.rows) if len(selection.cut) else ():
            identities = values(load_tables(self._store, record.file, ["identity"])["rows"]["identity"])
            if (stays := np.isin(identities, selection.cut) & ~selection.rows.get(number, np.False_)).any():
                remaining[record.source].append(load_tables(self._store, record.file)["rows"].filter(stays))
        for name, tables in remaining.items():
            rows = stacked(tables)
            self._note_locations(rows, name)  # the reject of a short conversation quotes all its rows
            yield name, Remainders(rows, self._catalog.sources[name].source, self._catalog.settings)

    def _erase_rows(self, number: int, record: RowsRecord) -> RowsRecord | None:
        if (chosen := self._selection.rows.get(number)) is None:
            return record
        table = load_tables(self._store, record.file)["rows"]
        gone = table.filter(chosen)
        self._note_locations(gone, record.source)
        gone = gone.filter(gone["row_digest"].is_valid())
        marks = values(gone["row_digest"])
        self._marks.append(np.where(np.isin(marks, self._staying_rows), in_place(marks, gone), marks))
        if chosen.all():
            return None
        return save_rows(self._store, table.filter(~chosen), record.source, record.commit)

    def _erase_block(self, record: BlockRecord, chosen: Flags) -> Revision:
        block = load_block(self._store, record)
        is_gathered = block.is_set("identity")
        self._stored_identities.append(block.per_conversation("identity")[chosen & is_gathered])
        gone = block.select(chosen & ~is_gathered)
        self._note_locations(gone.conversations)
        if self._selection.selector.field is None and len(gone):
            marks = conversation_marks(gone)
            has_equal = np.isin(_content_hashes(gone), self._staying_conversations)
            self._marks.append(np.where(has_equal, in_place(marks, gone.conversations), marks))

        turns = chosen[block.owner]
        for remainders in self._remainders.values():
            turns &= ~remainders.unchanged(block)
        revision, block = erase(self._store, record, self._commit, block, turns)
        self._history.append(history_of(block))
        return revision

    def _stage_remainders(self) -> Iterator[Receipt]:
        catalog, stored = self._catalog, np.concatenate(self._stored_identities)
        for remainders in self._remainders.values():
            if len(turns := remainders.to_store(self._history, stored)):
                episodes = accumulate_episodes(turns, catalog.settings, catalog.split)
                yield stage_episodes(episodes, self._store, self._commit)

    def _note_locations(self, table: pa.Table, source: str | None = None) -> None:
        """Where records lie whose rejects must go too. Those of a whole shard or source go in any case."""
        if self._catalog.rejects and (self._selection.selector.column not in (None, "shard") or source):
            sources = [source] * len(table) if source else table["source"].to_pylist()
            self._locations.update(
                zip(sources, table["shard"].to_pylist(), table["record"].to_pylist(), strict=True)
            )

    def _without_rejects(self, draft: Draft) -> Draft:
        test = RejectTest.of(self._selection.selector, self._catalog)

        def erase(stored: StoredFile) -> StoredFile:
            stored, marks = erase_rejects(self._store, stored, test, self._locations)
            self._marks.append(marks)
            return stored

        shards = (
            replace(each, unfinished=each.unfinished and erase(each.unfinished))
            for each in draft.catalog.shards
        )
        return draft.having(rejects=tuple(map(erase, draft.catalog.rejects)), shards=tuple(shards))

    def _with_removed_shards(self, draft: Draft) -> Draft:
        """Nothing depends on a removed shard, so its file may be deleted or replaced."""
        selector = self._selection.selector
        records = [
            replace(record, is_removed=True)
            for record in stored_shards(self._store, draft.catalog)
            if selector.source in (None, record.source)
            and (selector.column is None or (selector.column == "shard" and record.name in selector.values))
        ]
        return draft._replace(catalog=with_shards(self._store, draft.catalog, records))

    def _removals(self) -> Removals:
        selection, before = self._selection, self._catalog.removals
        selector, marks, fields = selection.selector, self._marks, list(before.fields if before else ())
        if before:
            marks.append(Tombstones(self._store, before).marks)
        if selector.column not in (None, "shard"):
            marks.append(selection.identities)  # later rows would go on with these conversations
        if selector.column == "id":
            marks.append(id_marks(np.array([*map(value_digest, selector.values)], np.uint64)))
        if selector.field:
            marks.append(np.array([field_mark(selector.field, each) for each in selector.values], np.uint64))
            fields.append(selector.field)
        stored = self._store.put("store/removed/", np.unique(np.concatenate(marks)).tobytes(), ".bin")
        return Removals(stored, tuple(dict.fromkeys(fields)))


def _equals_that_stay(chosen: Mapping[int, Flags], files: int, hashes_in: Callable[[int], Hashes]) -> Hashes:
    """The hashes of what is chosen that also belong to something which is not."""
    if not chosen:
        return np.zeros(0, np.uint64)
    gone = np.concatenate([hashes_in(number)[flags] for number, flags in chosen.items()])
    others = (hashes_in(number)[~chosen[number] if number in chosen else ...] for number in range(files))
    return np.concatenate([each[np.isin(each, gone)] for each in others])


def _content_hashes(block: Episodes) -> Hashes:
    """Equal where conversations are, and known without their text."""
    return combine(value_digests(block.conversations, "id"), contents_of(block))
