"""The draft of a dataset without what was selected. It writes again only the files that held some of it."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from turnmill.cleaning.calls import without_calls
from turnmill.cleaning.gather import HISTORY, earlier_states, gather_alone
from turnmill.cleaning.reply_keys import turn_keys
from turnmill.cleaning.turns import merge_speaker_turns, turn_texts
from turnmill.commit.draft import with_receipts
from turnmill.commit.late_rows import history_of
from turnmill.commit.removal.corrections import erase_corrections
from turnmill.commit.removal.rejects import RejectTest, erase_rejects
from turnmill.commit.removal.selection import NO_HASHES, Selection, Selector, select
from turnmill.commit.screening import is_screened
from turnmill.commit.staging import Receipt, save_rows, stage_episodes
from turnmill.config import EpisodeSettings, Source
from turnmill.config.overlap import OverlapSettings
from turnmill.core.arrays import Flags, Hashes, Ints, Records, offsets_of, run_any, run_sums, values
from turnmill.core.blocks import Earlier, Rows, Turns, stacked, with_columns
from turnmill.core.errors import TurnmillError
from turnmill.core.fingerprints import combine, contents_of, text_digests
from turnmill.core.ledger import Ledger
from turnmill.core.marks import (
    call_marks,
    conversation_marks,
    first_phrase_marks,
    id_field_marks,
    id_marks,
    in_place,
    is_marked,
    line_marks,
)
from turnmill.core.originals import ORIGINAL_ID, has_value, value_digests
from turnmill.dataset.blocks import load_block, load_tables
from turnmill.dataset.catalog import BlockRecord, Catalog, Removals, RowsRecord, StoredFile
from turnmill.dataset.chats import chats_of_unstored, is_joined, own_replies
from turnmill.dataset.folder import Draft
from turnmill.dataset.history import Revision, erase, with_revisions
from turnmill.dataset.rejects import Location
from turnmill.dataset.scan import in_parallel
from turnmill.dataset.shards import stored_shards, with_shards
from turnmill.episodes.accumulate import accumulate_episodes
from turnmill.episodes.block import Episodes
from turnmill.episodes.formats import in_format
from turnmill.episodes.outcomes import WANTED, Outcome
from turnmill.episodes.ratings import corrections_in, replies_as_logged
from turnmill.sources.rebuild_input import as_input
from turnmill.sources.tombstones import Tombstones
from turnmill.storage.files import Files


def without_selected(draft: Draft, selection: Selection) -> Draft:
    """The next commit. Its blocks have yet to regain what they had dropped for the erased episodes."""
    commit = draft.catalog.commit + 1
    erased = _Erasure(draft.noting_committed(), selection, commit).draft()
    return erased._replace(has_new_data=True).having(commit=commit)


def without_removed_again(draft: Draft) -> Draft:
    """The draft without the conversations in which a new record has named a removed person.

    Their other rows or calls need not name anyone, and may be in this commit, in earlier or in later ones.
    """
    if draft.removed:
        selection = select(draft.store, draft.catalog, Selector("id"), np.array(draft.removed, np.uint64))
        draft = _Erasure(draft, selection, draft.catalog.commit).draft()
    for field in sorted({call.field for call in draft.removed_calls}):
        calls = [call.replies for call in draft.removed_calls if call.field == field]
        selector = Selector("id", chats=chats_of_unstored(draft.store, draft.catalog, calls, field))
        draft = _Erasure(draft, select(draft.store, draft.catalog, selector), draft.catalog.commit).draft()
    return draft._replace(removed=(), removed_calls=())  # every later stage would be sent them


def recorded_rules(catalog: Catalog, files: Files) -> OverlapSettings:
    """The rules that the dataset was held to, without its protected sets if their files differ now."""
    rules = {"near_duplicates": catalog.screening.near_duplicates}
    with suppress(OSError, TurnmillError):
        settings = OverlapSettings.parse(
            rules | {"protect": catalog.config.get("protect", ())}, is_stored=True
        )
        if is_screened(catalog, settings, files):
            return settings
    return OverlapSettings.parse(rules)


class _Remainders:
    """One source's conversations that lose a shard's rows, as their other rows give them."""

    def __init__(self, rows: pa.Table, source: Source, settings: EpisodeSettings) -> None:
        rows = rows.sort_by([("commit", "ascending"), ("arrival", "ascending")])
        # These rows were counted when they were read.
        merged = merge_speaker_turns(gather_alone(Rows(rows, source.name), source))
        self._block = dataclasses.replace(in_format(merged, settings.format), ledger=Ledger())
        self._digests = text_digests(turn_texts(self._block.turns))
        self._identities = self._block.per_conversation("identity")
        sizes = np.diff(self._block.offsets)
        self._usable = np.where(sizes >= settings.min_turns, sizes, 0)
        self._stored = np.zeros(len(sizes), np.int64)

    def unchanged(self, old: Episodes, may_stay: Flags) -> Flags:
        """The turns of a stored block up to which the conversations that `may_stay` are as they will be."""
        if not len(self._block):
            return np.zeros(old.turns.num_rows, np.bool_)
        new, is_found = self._places(old.per_conversation("identity"))
        new_turns = self._block.offsets[new][old.owner] + old.position
        is_same = (is_found & may_stay)[old.owner] & (old.position < self._usable[new][old.owner])
        is_same &= self._digests.take(new_turns, mode="clip") == replies_as_logged(old)
        is_same &= self._block.per_turn("role").take(new_turns, mode="clip") == old.per_turn("role")
        differences = offsets_of(~is_same)
        unchanged: Flags = differences[1:] == differences[old.offsets[old.owner]]
        is_stored = unchanged & old.is_valid() & ~corrections_in(old)[old.owner]
        np.maximum.at(self._stored, new, run_sums(is_stored, old.offsets))
        return unchanged

    def to_store(self, history: Iterable[Records], erased: Hashes) -> Turns:
        """The conversations among the `erased` that have turns which no block holds any longer."""
        block, states = self._block, earlier_states(np.concatenate([*history]), self._identities)
        is_known = states["earlier"] != Earlier.UNSEEN
        heads = with_columns(
            block.conversations,
            earlier=states["earlier"].copy(),
            kept_from=states["kept_from"].copy(),
            validation=pa.array(states["validation"].copy(), mask=~is_known),
        )
        turns = with_columns(block.turns, committed=block.position < self._stored[block.owner])
        is_needed = (self._stored < values(heads["size"])) & np.isin(self._identities, erased)
        return dataclasses.replace(block, conversations=heads, turns=turns).select(is_needed)

    def _places(self, identities: Hashes) -> tuple[Ints, Flags]:
        order = np.argsort(self._identities)
        places = order.take(np.searchsorted(self._identities[order], identities), mode="clip")
        return places, self._identities[places] == identities


class _Erasure:
    def __init__(self, draft: Draft, selection: Selection, commit: int) -> None:
        self._draft, self._selection, self._commit = draft, selection, commit
        self._store, self._catalog = draft.store, draft.catalog
        # What the steps below gather as they go.
        self._marks: list[Hashes] = [NO_HASHES]
        self._locations: set[Location] = set()
        self._history: list[Records] = [np.zeros(0, HISTORY)]
        self._stored_identities: list[Hashes] = [NO_HASHES]
        self._dropped_whole: list[Hashes] = [NO_HASHES]
        self._phrases: list[Hashes] = [selection.ended]  # which has those of calls that were left out
        self._cut_chats: list[Episodes] = []
        self._id_marks: list[Hashes] = [selection.ended]
        # A row or a conversation may also be in a shard that stays, and must not be kept out there.
        selector, catalog = selection.selector, draft.catalog
        by_place = selector.field is None and (selector.column != "id" or selector.source)
        rows, blocks = (selection.rows, selection.conversations) if by_place else ({}, {})
        self._staying_rows = _equals_that_stay(rows, [each.bytes for each in catalog.rows], self._row_digests)
        self._staying_conversations = _equals_that_stay(
            blocks, [each.weight for each in catalog.blocks], self._block_content_hashes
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
        draft, marks = erase_corrections(draft, selection.selector, self._all_marks(), self._commit)
        return draft.having(removals=self._removals(marks))

    def _rated(self, name: str) -> Source:
        """The source, for the keys of its erased replies. Those are marks too, and keep corrections out."""
        return self._catalog.sources[name].as_read(self._catalog.sources[name].source)

    def _block_content_hashes(self, number: int) -> Hashes:
        return _content_hashes(
            load_block(self._store, self._catalog.blocks[number], ("id", ORIGINAL_ID, "digest"))
        )

    def _row_digests(self, number: int) -> Hashes:
        rows = load_tables(self._store, self._catalog.rows[number].file, ["row_digest"])["rows"]
        return values(rows["row_digest"].fill_null(0))

    def _find_remainders(self) -> Iterator[tuple[str, _Remainders]]:
        selection, remaining = self._selection, defaultdict(list)
        for number, record in enumerate(self._catalog.rows) if len(selection.cut) else ():
            identities = values(load_tables(self._store, record.file, ["identity"])["rows"]["identity"])
            if (stays := np.isin(identities, selection.cut) & ~selection.rows.get(number, np.False_)).any():
                remaining[record.source].append(load_tables(self._store, record.file)["rows"].filter(stays))
        for name, tables in remaining.items():
            rows = stacked(tables)
            self._note_locations(rows, name)  # the reject of a short conversation quotes all its rows
            yield name, _Remainders(rows, self._catalog.sources[name].source, self._catalog.settings)

    def _erase_rows(self, number: int, record: RowsRecord) -> RowsRecord | None:
        if (chosen := self._selection.rows.get(number)) is None:
            return record
        table = load_tables(self._store, record.file)["rows"]
        gone = table.filter(chosen)
        self._note_locations(gone, record.source)
        is_ended = is_marked(values(gone["identity"]), self._selection.ended)
        self._id_marks.append(id_marks(value_digests(gone, "id"))[is_ended])
        self._marks.append(turn_keys(gone, self._rated(record.source))["key"])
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
        gone = block.select(chosen & ~is_gathered & ~corrections_in(block))
        for name in {each.source for each in record.tallies}:
            own = gone.select(has_value(gone.conversations, "source", name))
            self._marks.append(
                turn_keys(own.turns, self._rated(name), own.conversations.take(own.owner))["key"]
            )
        self._note_locations(gone.conversations)
        if is_joined(gone):
            are_chats = self._mark_calls(gone)
            if self._selection.selector.column == "shard":
                self._cut_chats.append(gone.select(are_chats))
            elif self._selection.selector.column:
                self._phrases.append(first_phrase_marks(gone.select(are_chats)))
            gone = gone.select(~are_chats)
        if self._selection.selector.field is None and len(gone):
            self._mark_conversations(gone)

        # What is left of a conversation that was dropped as a whole has to be judged again, as a whole.
        is_dropped_whole = block.is_set("holds", "like") | block.owns(Outcome.PROTECTED)
        self._dropped_whole.append(block.per_conversation("identity")[chosen & is_dropped_whole])
        turns = chosen[block.owner]
        for remainders in self._remainders.values():
            turns &= ~remainders.unchanged(block, ~is_dropped_whole)
        revision, block = erase(self._store, record, self._commit, block, turns)
        self._history.append(history_of(block))
        return revision

    def _mark_calls(self, gone: Episodes) -> Flags:
        """Marks the calls of joined chats, since they are read one by one. Returns which those chats are."""
        selector, replies = self._selection.selector, own_replies(gone)
        are_chats = run_any(replies, gone.offsets)
        if selector.chats.field:  # without an id, the mark would keep out an equal call of someone else's
            replies &= values(gone.turns["request_id"].is_valid())
        elif selector.column == "shard":
            replies &= selector.has_value(gone.turns)
        calls = gone.turns.filter(replies)
        marks = call_marks(values(calls["opening"]), calls)
        has_equal = np.isin(_content_hashes(gone), self._staying_conversations)[gone.owner[replies]]
        self._marks.append(np.where(has_equal, in_place(marks, calls), marks))
        return are_chats

    def _mark_conversations(self, gone: Episodes) -> None:
        heads, (with_id, text) = gone.conversations, conversation_marks(gone)
        has_equal = np.isin(_content_hashes(gone), self._staying_conversations)
        for marks in (with_id, line_marks(text, heads)):
            self._marks.append(np.where(has_equal, in_place(marks, heads), marks))
        for name, record in self._catalog.sources.items():
            self._marks.append(
                id_field_marks(text[has_value(heads, "source", name)], record.source.fields.id)
            )

    def _stage_remainders(self) -> Iterator[Receipt]:
        catalog, stored = self._catalog, np.concatenate(self._stored_identities)
        lacks_sets = (
            bool(catalog.screening.protected) and not recorded_rules(catalog, self._store.files).protect
        )
        for turns in (each for chats in self._cut_chats for each in self._other_calls(chats, lacks_sets)):
            yield stage_episodes(
                accumulate_episodes(turns, catalog.settings, catalog.split), self._store, self._commit
            )
        for remainders in self._remainders.values():
            if len(turns := remainders.to_store(self._history, stored)):
                episodes = accumulate_episodes(turns, catalog.settings, catalog.split)
                if lacks_sets:
                    episodes = _still_protected(episodes, np.concatenate(self._dropped_whole))
                yield stage_episodes(episodes, self._store, self._commit)

    def _other_calls(self, chats: Episodes, lacks_sets: bool) -> Iterator[Turns]:
        """For each source, what the calls in other shards give of some chats, which its steps have seen."""
        # A copy has its original in another block, and a filter has taken text that cannot be restored.
        is_lost = chats.is_set("is_copy") | chats.owns(Outcome.REMOVED)
        is_lost |= lacks_sets & (chats.is_set("holds") | chats.owns(Outcome.PROTECTED))
        for name, record in self._catalog.sources.items():
            own = as_input(
                chats.select(has_value(chats.conversations, "source", name) & ~is_lost), chats.fields
            )
            if len(own) and len(left := without_calls(own, self._selection.selector.has_value(own.turns))):
                yield Turns(left.conversations, left.turns, name, origin=record.source, steps=record.steps)

    def _note_locations(self, table: pa.Table, source: str | None = None) -> None:
        """Note the records whose rejects must go too. The rejects of a whole shard or source go anyway."""
        if self._catalog.rejects and (self._selection.selector.column not in (None, "shard") or source):
            sources = [source] * len(table) if source else table["source"].to_pylist()
            self._locations.update(
                zip(sources, table["shard"].to_pylist(), table["record"].to_pylist(), strict=True)
            )

    def _without_rejects(self, draft: Draft) -> Draft:
        ids, phrases = (np.unique(np.concatenate(each)) for each in (self._id_marks, self._phrases))
        test = RejectTest.of(self._selection.selector, self._catalog, ids, phrases)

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

    def _all_marks(self) -> Hashes:
        selector, before = self._selection.selector, self._catalog.removals
        # Later rows would go on with the conversations that have these ids.
        marks = [*self._marks, *self._id_marks, *self._phrases, selector.marks]
        if before:
            marks.append(Tombstones(self._store, before).marks)
        return np.unique(np.concatenate(marks))

    def _removals(self, marks: Hashes) -> Removals:
        before, field = self._catalog.removals, self._selection.selector.field
        fields = (*(before.fields if before else ()), *filter(None, [field]))
        stored = self._store.put("store/removed/", marks.tobytes(), ".bin")
        return Removals(stored, tuple(dict.fromkeys(fields)))


def _still_protected(block: Episodes, identities: Hashes) -> Episodes:
    """Without the protected sets, nothing can show that these conversations no longer hold an item."""
    turns = np.isin(block.per_conversation("identity"), identities)[block.owner] & block.has_outcome(*WANTED)
    return block.with_outcomes(np.where(turns, np.uint8(Outcome.PROTECTED), block.per_turn("outcome")))


def _equals_that_stay(
    chosen: Mapping[int, Flags], weights: Sequence[int], hashes_in: Callable[[int], Hashes]
) -> Hashes:
    """The hashes of what is chosen that also belong to something which is not. Each file has a weight."""
    if not chosen:
        return NO_HASHES
    own = in_parallel(lambda number: hashes_in(number)[chosen[number]], chosen, weights.__getitem__)
    gone = np.unique(np.concatenate([*own]))

    def equals_in(number: int) -> Hashes:
        hashes = hashes_in(number)
        return hashes[is_marked(hashes, gone) & ~chosen.get(number, np.False_)]

    return np.concatenate([*in_parallel(equals_in, range(len(weights)), weights.__getitem__)])


def _content_hashes(block: Episodes) -> Hashes:
    """A hash of each conversation's id and turns, for which its text need not be loaded."""
    return combine(value_digests(block.conversations, "id"), contents_of(block))
