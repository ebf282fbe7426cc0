"""The draft of a dataset without what was selected, and with the marks by which later runs keep it out.

Only the files that held some of it are written again, several at a time.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from turnmill.commit.draft import with_receipts
from turnmill.commit.remainders import Cut, find_remainders, remade_episodes
from turnmill.commit.selection import CORRECTION_COLUMNS, NO_HASHES, Selection, Selector, select
from turnmill.commit.staging import save_rows, stage_episodes
from turnmill.core.arrays import Flags, Hashes, is_among, run_any, values
from turnmill.core.blocks import Rating, logged_ratings
from turnmill.core.fingerprints import combine, contents_of
from turnmill.core.ledger import Reject, reject_line
from turnmill.core.marks import (
    call_marks,
    conversation_marks,
    first_phrase_marks,
    id_field_marks,
    id_marks,
    in_place,
    line_marks,
    reject_marks,
    unspelled,
)
from turnmill.core.originals import NO_VALUE, ORIGINAL_ID, has_value, value_digests
from turnmill.dataset.blocks import load_block
from turnmill.dataset.catalog import FeedbackRecord, Removals, RowsRecord, StoredFile
from turnmill.dataset.chats import chats_of_unstored, is_joined, own_replies
from turnmill.dataset.feedback import (
    load_feedback,
    marks_as_read,
    save_feedback,
    without_corrections,
)
from turnmill.dataset.folder import Draft
from turnmill.dataset.history import Revision, erase, with_revisions
from turnmill.dataset.rejects import (
    Location,
    as_reject,
    blanked,
    load_rejects,
    location_of,
    reject_keys,
    reject_replies,
    save_rejects,
)
from turnmill.dataset.scan import ScannedBlock, in_parallel, scan, scan_rows
from turnmill.episodes.block import Episodes
from turnmill.episodes.ratings import RATING_COLUMNS, corrections_in, notes_of
from turnmill.reading.reply_keys import keys_of_ids, read_keys, turn_keys
from turnmill.sources.shard_records import stored_shards, with_shards
from turnmill.sources.tombstones import Tombstones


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


class _Traces(NamedTuple):
    """What the erased records of one file leave behind."""

    marks: Sequence[Hashes] = ()
    locations: Collection[Location] = ()  # of the records, whose rejects must go too
    keys: Sequence[Hashes] = ()  # by which feedback names their replies


class _Erasure:
    """Its methods that erase from one file run in several threads at once, so they change no state."""

    def __init__(self, draft: Draft, selection: Selection, commit: int) -> None:
        self._draft, self._selection, self._selector, self._commit = (
            draft,
            selection,
            selection.selector,
            commit,
        )
        self._store, self._catalog = store, catalog = draft.store, draft.catalog
        self._sources = {name: each.as_read(each.source) for name, each in catalog.sources.items()}
        self._remainders = find_remainders(store, catalog, selection)
        # A row or a conversation may also be in a shard that stays, and must not be kept out there.
        by_place = self._selector.field is None and (self._selector.column != "id" or self._selector.source)
        self._staying_rows = _equals_that_stay(selection.rows if by_place else {}, self._row_digests)
        self._staying_conversations = _equals_that_stay(
            selection.conversations if by_place else {}, self._content_hashes
        )

    def draft(self) -> Draft:
        store, catalog, selection = self._store, self._catalog, self._selection
        # The reject of a short conversation quotes all its rows, so it goes even if some of them stay.
        traces = [_Traces((), self._locations(each.rows, name)) for name, each in self._remainders.items()]
        rows: list[RowsRecord | None] = [*catalog.rows]
        for number, left, own in scan_rows(store, catalog, self._erase_rows, only=selection.rows):
            rows[number] = left
            traces.append(own)
        revisions, cuts = {}, []
        for number, revision, cut, own in scan(
            store, catalog, self._erase_block, only=selection.conversations
        ):
            revisions[number] = revision
            cuts.append(cut)
            traces.append(own)
        draft = with_revisions(self._draft.having(rows=tuple(filter(None, rows))), revisions.items())

        # Later rows would go on with the conversations that have ended.
        marks = np.concatenate([selection.ended, *(each for own in traces for each in own.marks)])
        locations = {each for own in traces for each in own.locations}
        draft, marks, keys = self._without_rejects(self._with_removed_shards(draft), marks, locations)
        keys = np.concatenate([keys, *(each for own in traces for each in own.keys)])
        remade = remade_episodes(self._draft, self._selector, self._remainders.values(), cuts)
        draft = with_receipts(draft, [stage_episodes(each, store, self._commit) for each in remade])
        before = catalog.removals
        marks = np.union1d(marks, Tombstones(store, before).marks if before else NO_HASHES)
        # A mended file may take the place of a removed one, and its replies must be open to correction.
        passing = np.setdiff1d(keys, marks) if self._selector.is_by_file else NO_HASHES
        draft, marks = self._without_corrections(draft, np.union1d(marks, keys))
        marks = np.setdiff1d(marks, passing)
        fields = (*(before.fields if before else ()), *filter(None, [self._selector.field]))
        stored = store.put("store/removed/", marks.tobytes(), ".bin")
        return draft.having(removals=Removals(stored, tuple(dict.fromkeys(fields))))

    def _row_digests(self, only: Iterable[int] | None) -> Iterator[tuple[int, Hashes]]:
        def digests(number: int, rows: pa.Table) -> tuple[int, Hashes]:
            return number, values(rows["row_digest"].fill_null(0))

        return scan_rows(self._store, self._catalog, digests, ["row_digest"], only=only)

    def _content_hashes(self, only: Iterable[int] | None) -> Iterator[tuple[int, Hashes]]:
        def hashes(each: ScannedBlock) -> tuple[int, Hashes]:
            return each.number, _content_hashes(each.block)

        return scan(self._store, self._catalog, hashes, ("id", ORIGINAL_ID, "digest"), only=only)

    def _erase_rows(self, number: int, table: pa.Table) -> tuple[int, RowsRecord | None, _Traces]:
        record, chosen = self._catalog.rows[number], self._selection.rows[number]
        gone = table.filter(chosen)
        is_ended = is_among(values(gone["identity"]), self._selection.ended)
        hashed = gone.filter(gone["row_digest"].is_valid())
        digests = values(hashed["row_digest"])
        marks = [
            id_marks(value_digests(gone, "id"))[is_ended],
            np.where(np.isin(digests, self._staying_rows), in_place(digests, hashed), digests),
        ]
        left = (
            None
            if chosen.all()
            else save_rows(self._store, table.filter(~chosen), record.source, record.commit)
        )
        return (
            number,
            left,
            _Traces(marks, self._locations(gone, record.source), self._reply_keys(record.source, gone)),
        )

    def _erase_block(self, scanned: ScannedBlock) -> tuple[int, Revision, Cut, _Traces]:
        block, chosen, selector = scanned.block, self._selection.conversations[scanned.number], self._selector
        # A conversation that was gathered from rows is known by the marks of those.
        gone = block.select(chosen & ~block.is_set("identity") & ~corrections_in(block))
        marks, keys = [], [read_keys(gone.conversations)]
        for name in {each.source for each in scanned.record.tallies}:
            own = gone.select(has_value(gone.conversations, "source", name))
            keys += self._reply_keys(name, own.turns, own.conversations.take(own.owner))
        # The rejects of a whole shard or source go anyway.
        locations = () if selector.is_by_file else self._locations(gone.conversations)
        chats = None
        if is_joined(gone):
            are_chats = run_any(own_replies(gone), gone.offsets)
            chats, gone = gone.select(are_chats), gone.select(~are_chats)
            marks.append(self._call_marks(chats))
            if not selector.is_by_file:
                marks.append(first_phrase_marks(chats))
        if selector.field is None and len(gone):
            marks += self._conversation_marks(gone)

        turns = chosen[block.owner]
        for remainder in self._remainders.values():
            turns &= ~remainder.unchanged(block)
        revision, now = erase(self._store, scanned.record, self._commit, block, turns)
        cut = Cut.of(block, now, chosen, chats if selector.column == "shard" else None)
        return scanned.number, revision, cut, _Traces(marks, locations, keys)

    def _reply_keys(self, name: str, turns: pa.Table, heads: pa.Table | None = None) -> list[Hashes]:
        """The keys by which feedback names these replies, or would if the source had some."""
        source, tables = self._sources[name], (turns,) if heads is None else (turns, heads)
        if source.feedback and source.feedback.has_files:
            return [turn_keys(turns, source, heads)["key"]]
        ids = (
            value_digests(each, id_) for each in tables for id_ in {"id", "request_id"} & {*each.column_names}
        )
        return [keys_of_ids(source, each) for each in ids]

    def _call_marks(self, chats: Episodes) -> Hashes:
        """Joined chats are marked call by call, since they are read that way."""
        selector, replies = self._selector, own_replies(chats)
        if selector.chats.field:  # without an id, the mark would keep out an equal call of someone else's
            replies &= values(chats.turns["request_id"].is_valid())
        elif selector.column == "shard":
            replies &= selector.has_value(chats.turns)
        calls = chats.turns.filter(replies)
        marks = call_marks(values(calls["opening"]), calls)
        has_equal = np.isin(_content_hashes(chats), self._staying_conversations)[chats.owner[replies]]
        return np.where(has_equal, in_place(marks, calls), marks)

    def _conversation_marks(self, gone: Episodes) -> Iterator[Hashes]:
        heads, (with_id, text) = gone.conversations, conversation_marks(gone)
        has_equal = np.isin(_content_hashes(gone), self._staying_conversations)
        for marks in (with_id, line_marks(text, heads)):
            yield np.where(has_equal, in_place(marks, heads), marks)
        for name, record in self._catalog.sources.items():
            yield id_field_marks(text[has_value(heads, "source", name)], record.source.fields.id)

    def _locations(self, table: pa.Table, source: str | None = None) -> Collection[Location]:
        if not self._catalog.rejects:
            return ()
        sources = [source] * len(table) if source else table["source"].to_pylist()
        return set(zip(sources, table["shard"].to_pylist(), table["record"].to_pylist(), strict=True))

    def _with_removed_shards(self, draft: Draft) -> Draft:
        """Nothing depends on a removed shard, so its file may be deleted or replaced."""
        selector = self._selector
        records = [
            replace(record, is_removed=True)
            for record in stored_shards(self._store, draft.catalog)
            if selector.source in (None, record.source)
            and (selector.column is None or (selector.column == "shard" and record.name in selector.values))
        ]
        return draft._replace(catalog=with_shards(self._store, draft.catalog, records))

    def _without_rejects(
        self, draft: Draft, marks: Hashes, locations: Collection[Location]
    ) -> tuple[Draft, Hashes, Hashes]:
        """Blanks the rejects that are selected, may be, or lie at these locations.

        It gives the marks with theirs added, and the keys of their feedback.
        """
        removed, files = self._selector.removed_rejects(marks), draft.catalog.all_rejects()

        def erase_from(stored: StoredFile) -> tuple[StoredFile, list[Hashes], list[Hashes]]:
            lines, own, keys = load_rejects(self._store, stored), [], []
            for number, line in enumerate(lines):
                is_selected = self._selector.judge(line, removed, self._catalog)
                if is_selected is not False or location_of(line) in locations:
                    reject, source = as_reject(line), line["source"]
                    own.append(
                        reject_marks(reject.record, *location_of(line)) if reject.record else NO_HASHES
                    )
                    own += self._rejected_marks(reject) if is_selected else []
                    if is_selected or removed.quotes(reject, source):
                        keys.append(reject_keys(reject, self._sources[source]))
                    lines[number] = reject_line(source, blanked(reject, is_selected is not None))
            return save_rejects(self._store, stored, lines) if own else stored, own, keys

        erased = dict(zip(files, in_parallel(erase_from, files, lambda stored: stored.size), strict=True))
        shards = (
            replace(each, unfinished=each.unfinished and erased[each.unfinished][0])
            for each in draft.catalog.shards
        )
        draft = draft.having(
            rejects=tuple(erased[each][0] for each in draft.catalog.rejects), shards=tuple(shards)
        )
        marks = np.concatenate([removed.marks, *(each for _, own, _ in erased.values() for each in own)])
        return (
            draft,
            marks,
            np.concatenate([NO_HASHES, *(each for *_, own in erased.values() for each in own)]),
        )

    def _rejected_marks(self, reject: Reject) -> list[Hashes]:
        """The marks of a conversation that was rejected whole, and of its calls, as for a stored one."""
        openings, calls = reject_replies(reject)
        is_marked = (calls != 0) & (calls != NO_VALUE) & (not self._selector.is_by_file)
        return [unspelled(reject.marks)[:1], combine(openings, calls)[is_marked]]

    def _without_corrections(self, draft: Draft, marks: Hashes) -> tuple[Draft, Hashes]:
        """Erases the corrections that are selected or marked, and their episodes. The marks gain theirs.

        A rating has no text, so it stays. A reply whose correction is erased stays out of training.
        """
        store, catalog = draft.store, draft.catalog
        if not (catalog.feedback or catalog.feedback_keys):
            return draft, marks

        def erase_from(record: FeedbackRecord) -> tuple[FeedbackRecord, Sequence[Hashes]]:
            table = load_feedback(store, record, CORRECTION_COLUMNS)
            if not (chosen := self._selector.corrections(table, record.source, marks)).any():
                return record, ()
            own = (
                combine(values(table["key"]), values(table["correction"]))[chosen],
                marks_as_read(table.filter(chosen)),
            )
            table = without_corrections(load_feedback(store, record), chosen)
            return save_feedback(store, table, record.source, record.commit, record.counts), own

        files = list(in_parallel(erase_from, catalog.feedback, lambda record: record.file.size))
        every = np.unique(np.concatenate([marks, *(each for _, own in files for each in own)]))

        def erase_episodes(each: ScannedBlock) -> list[tuple[int, Revision]]:
            if not (turns := _marked_corrections(each.block, every)).any():
                return []
            return [
                (
                    each.number,
                    erase(store, each.record, self._commit, load_block(store, each.record), turns)[0],
                )
            ]

        revisions = chain.from_iterable(scan(store, catalog, erase_episodes, RATING_COLUMNS))
        return with_revisions(draft, revisions).having(feedback=tuple(record for record, _ in files)), every


def _marked_corrections(block: Episodes, marks: Hashes) -> Flags:
    """All the turns of the conversations that were made of a marked correction."""
    notes = notes_of(block)
    notes = notes[logged_ratings(block.turns)[notes["turn"]] == Rating.CORRECTION]
    is_chosen = is_among(notes["key"], marks) | is_among(combine(notes["key"], notes["correction"]), marks)
    turns = np.isin(np.arange(block.turns.num_rows), notes["turn"][is_chosen])
    return run_any(turns, block.offsets)[block.owner]


def _equals_that_stay(
    chosen: Mapping[int, Flags], hashes_in: Callable[[Iterable[int] | None], Iterator[tuple[int, Hashes]]]
) -> Hashes:
    """The hashes of what is chosen that also belong to something which is not. `hashes_in` scans files."""
    if not chosen:
        return NO_HASHES
    gone = np.unique(np.concatenate([hashes[chosen[number]] for number, hashes in hashes_in(chosen)]))
    return np.concatenate(
        [
            hashes[is_among(hashes, gone) & ~chosen.get(number, np.False_)]
            for number, hashes in hashes_in(None)
        ]
    )


def _content_hashes(block: Episodes) -> Hashes:
    """A hash of each conversation's id and turns, for which its text need not be loaded."""
    return combine(value_digests(block.conversations, "id"), contents_of(block))
