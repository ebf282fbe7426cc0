"""Joining a draft's feedback to its replies, whichever came first.

1. Each file of feedback and each block sends its keys to partitions. Those that were committed before send
   only the keys that pass a bitmap of the new ones.
2. A partition finds what counts for each key, and tells the blocks whose replies have something else noted.
3. For a new correction it also asks the file for the text, which that sends on to the reply's block.
4. Those blocks note what they were told, and `turnmill.dataset.history` retires and brings back episodes.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from turnmill.cleaning.turns import is_said
from turnmill.commit.filtering import BITMAP_KEYS, StoredBlock, may_hold, save_bitmap, stored_blocks
from turnmill.config import EpisodeSettings, Source
from turnmill.config.source import FEEDBACK_OF
from turnmill.config.steps import StepSettings
from turnmill.core.arrays import Flags, Hashes, Ints, Records, changes, records, run_any, values
from turnmill.core.blocks import TEXT_COLUMNS, Rating, Role, logged_ratings, with_columns
from turnmill.core.errors import UsageError
from turnmill.core.fingerprints import combine
from turnmill.core.ledger import Count
from turnmill.core.originals import has_value
from turnmill.core.partitions import Parcel, partition_count, partitions_of
from turnmill.dataset.blocks import COUNT_COLUMNS
from turnmill.dataset.catalog import Catalog, FeedbackKeys, FeedbackRecord, ShardRecord, StoredFile
from turnmill.dataset.feedback import NO_RATING, SAID, latest_by_key, load_feedback, load_said, save_feedback
from turnmill.dataset.folder import Draft, Store
from turnmill.dataset.history import Revised, with_revisions
from turnmill.dataset.rejects import without_shards
from turnmill.dedupe.filter import indices_of, places_in, to_blocks
from turnmill.episodes.block import Episodes, verdicts
from turnmill.episodes.corrections import cleaned_corrections, correction_episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.ratings import (
    NOTE,
    NOTE_FIELDS,
    RATING_COLUMNS,
    chats_of,
    corrections_in,
    notes_of,
    rated_outcomes,
    replies_as_logged,
    with_notes,
)
from turnmill.reading.feedback import UNREADABLE, mixed_names
from turnmill.reading.reply_keys import KeyTest, every_key, key_columns, may_be_named, turn_keys
from turnmill.sources.matching import is_rewritten_feedback
from turnmill.sources.shard_records import all_shards

# A key of a reply, with the `rating` and the `correction` that are noted for it.
REPLY = np.dtype(
    [
        ("key", "<u8"),
        ("place", "<u8"),
        ("digest", "<u8"),
        ("chat", "<u8"),
        ("correction", "<u8"),
        ("position", "<i4"),  # negative where a later version of the conversation stands for the turn
        ("rating", "i1"),
        ("rank", "u1"),
        ("is_correction", "?"),
        ("is_result", "?"),  # no reply, but a tool result, which shows that the chat went on under the key
    ]
)
# What a reply is to note instead.
CHANGE = np.dtype([("place", "<u8"), ("key", "<u8"), ("correction", "<u8"), ("rating", "i1"), ("rank", "u1")])
# The text of the row at `place` is wanted by the reply at `asker`.
TEXT_REQUEST = np.dtype([("place", "<u8"), ("asker", "<u8")])

# By source, the steps that its conversations went through, where all of them can be repeated.
StepsBySource = Mapping[str, Sequence[StepSettings]]


@dataclass(frozen=True, kw_only=True)
class FeedbackTask:
    """A file of feedback, which is numbered after the blocks."""

    store: Store
    record: FeedbackRecord
    number: int
    source: int
    good_from: float | None
    is_new: bool

    @property
    def key_count(self) -> int:
        return self.record.rows

    def keys(self, passes: KeyTest) -> Records:
        said = load_said(self.store, self.record, self.number, self.good_from)
        said["source"], said["is_new"] = self.source, self.is_new
        return said.compress(passes(said["key"]))

    def texts(self, requests: Records) -> Parcel:
        """The corrections that blocks have asked for, but not those that `remove` has erased."""
        table = load_feedback(self.store, self.record, (*TEXT_COLUMNS, "key", "correction"))
        table = with_columns(table.take(indices_of(requests)), place=requests["asker"].copy())
        table = table.filter(is_said(table))
        return Parcel(table, to_blocks(records(CHANGE, place=values(table["place"])), 0).to, self.number)


@dataclass(frozen=True, kw_only=True)
class ReplyTask:
    """A block with replies that feedback may name."""

    stored: StoredBlock
    sources: tuple[Source, ...]  # those of its conversations that have feedback
    steps: StepsBySource
    settings: EpisodeSettings

    @property
    def number(self) -> int:
        return self.stored.info.number

    @property
    def is_new(self) -> bool:
        return self.stored.info.is_new

    @property
    def key_count(self) -> int:
        return self.stored.record.turns // 2

    def keys(self, passes: KeyTest) -> Records:
        columns = ("source", "role", "digest", *RATING_COLUMNS)
        block = self.stored.load({*columns, *(name for each in self.sources for name in key_columns(each))})
        notes, is_correction = notes_of(block), logged_ratings(block.turns) == Rating.CORRECTION
        # A correction has one key, under which it waits to be withdrawn.
        stands = ~np.isin(verdicts(block), (Outcome.REPLACED, Outcome.ERASED))
        notes = notes.compress(passes(notes["key"]))
        named = (_named(block, notes, source, passes) for source in self.sources)
        replies = np.concatenate([notes[(is_correction & stands)[notes["turn"]]], *named])
        turns = replies["turn"]
        return records(
            REPLY,
            **{name: replies[name] for name in NOTE_FIELDS},
            place=self.stored.info.places(turns),
            digest=replies_as_logged(block)[turns],
            chat=chats_of(block)[block.owner[turns]],
            position=np.where(block.is_valid(), block.position, -1)[turns],
            is_correction=is_correction[turns],
            is_result=block.per_turn("role")[turns] == Role.TOOL,
        )

    def apply(self, changed: Records, texts: pa.Table | None) -> Revised:
        was = self.stored.load(None if texts else COUNT_COLUMNS)
        notes = records(NOTE, turn=indices_of(changed), **{name: changed[name] for name in NOTE_FIELDS})
        cleaned = [*self._cleaned(was, texts)] if texts else []
        for each in cleaned:
            same = each.filter(each["is_as_logged"])
            pairs = combine(values(same["place"]), values(same["key"]))
            notes["correction"][np.isin(combine(changed["place"], changed["key"]), pairs)] = 0
        # A correction that is withdrawn keeps its note, by which `remove` finds its text.
        is_withdrawn = logged_ratings(was.turns)[notes["turn"]] == Rating.CORRECTION
        now = with_notes(was, notes[~is_withdrawn])
        strict = [each.name for each in self.sources if each.feedback and each.feedback.require]
        outcomes = rated_outcomes(now, has_value(was.conversations, "source", *strict)[was.owner])
        outcomes[notes["turn"][is_withdrawn]] = Outcome.REPLACED
        now = now.with_outcomes(outcomes)
        return self.number, self.stored.revise(was, now, *self._corrections(now, cleaned))

    def _cleaned(self, block: Episodes, texts: pa.Table) -> Iterator[pa.Table]:
        """The corrections of each source, after its steps."""
        texts = texts.sort_by([("place", "ascending"), ("key", "ascending")])
        turns = _turns_of(texts)
        for source in self.sources:
            is_own = has_value(block.conversations, "source", source.name)[block.owner[turns]]
            if not is_own.any():
                continue
            if (steps := self.steps.get(source.name)) is None:
                raise UsageError(
                    f"The feedback of source {source.name!r} has corrections, which cannot go through a "
                    "pipeline's own transforms or FilterEpisodes. Do that work in MapConversations."
                )
            yield cleaned_corrections(block, turns[is_own], texts.filter(is_own), steps)

    def _corrections(self, block: Episodes, cleaned: Sequence[pa.Table]) -> Iterator[Episodes]:
        """Of the stored copies of a reply, only the original gives rise to its correction."""
        is_derived = block.is_set("is_copy") | block.owns(Outcome.OVER_BUDGET)
        for texts in cleaned:
            is_original = ~is_derived[block.owner] & ~block.per_turn("committed")
            if len(new := texts.filter(is_original[_turns_of(texts)] & ~values(texts["is_as_logged"]))):
                yield correction_episodes(block, _turns_of(new), new, self.settings)


def _turns_of(texts: pa.Table) -> Ints:
    return indices_of(records(CHANGE, place=values(texts["place"])))


def _named(block: Episodes, notes: Records, source: Source, passes: KeyTest) -> Records:
    """A NOTE for each key of the source's replies, as it stands, and for the wider keys of tool results."""
    is_logged = has_value(block.conversations, "source", source.name) & ~corrections_in(block)
    keys = turn_keys(block.turns, source, block.conversations, block.owner, passes)
    is_result = (block.per_turn("role")[keys["turn"]] == Role.TOOL) & (keys["rank"] > 0)
    keys = keys.compress(
        (may_be_named(block)[keys["turn"]] | is_result) & is_logged[block.owner[keys["turn"]]]
    )
    named = records(NOTE, turn=keys["turn"], key=keys["key"], rank=keys["rank"], rating=NO_RATING)
    # Each key's note sorts just before it.
    both = np.concatenate([notes, named])
    order = np.lexsort([both["key"], both["turn"]])
    repeats = np.flatnonzero(~changes(both["turn"][order], both["key"][order]))
    named[order[repeats] - len(notes)] = notes[order[repeats - 1]]
    return named


class JoinTask(NamedTuple):
    sender: FeedbackTask | ReplyTask
    store: Store
    partitions: int
    bitmap: StoredFile | None  # of the new keys, where those are few

    def to_partitions(self) -> Parcel:
        keys = self.sender.keys(partial(may_hold, self.store, self.bitmap) if self.bitmap else every_key)
        return Parcel(keys, partitions_of(keys["key"], self.partitions), self.sender.number)


def join_tasks(draft: Draft, sources: Sequence[Source], steps: StepsBySource) -> list[JoinTask]:
    """A task for each file and block of the sources that have new feedback, or old feedback and new logs."""
    senders: list[FeedbackTask | ReplyTask] = []
    store, catalog, rated = draft.store, draft.catalog, _with_news(draft, sources)
    for each in stored_blocks(draft):
        if own := tuple(rated[name] for name in rated if any(t.source == name for t in each.record.tallies)):
            senders.append(ReplyTask(stored=each, sources=own, steps=steps, settings=catalog.settings))
    for number, record in enumerate(catalog.feedback, len(catalog.blocks)):
        if (source := rated.get(record.source)) and source.feedback and record.rows:
            task = FeedbackTask(
                store=store,
                record=record,
                number=number,
                source=[*catalog.sources].index(record.source),
                good_from=source.feedback.good_from,
                is_new=draft.is_new(record),
            )
            senders.append(task)

    new = [each for each in senders if each.is_new]
    total, probing = (sum(each.key_count for each in some) for some in (senders, new))
    if len(new) == len(senders) or probing > BITMAP_KEYS:
        return [JoinTask(each, store, partition_count(2 * total), None) for each in senders]
    bitmap = save_bitmap(store, (each.keys(every_key)["key"] for each in new))
    partitions = partition_count(2 * min(total, 16 * probing))
    return [JoinTask(each, store, partitions, None if each.is_new else bitmap) for each in senders]


def _with_news(draft: Draft, sources: Sequence[Source]) -> dict[str, Source]:
    """The sources that have feedback and anything new, with the readings that say where their ids are."""
    catalog, found = draft.catalog, {}
    grown = {each.source for block in catalog.blocks if draft.is_new(block) for each in block.tallies}
    for source in sources:
        files = [each for each in catalog.feedback if each.source == source.name]
        has_news = (files and source.name in grown) or any(map(draft.is_new, files))
        if source.feedback and has_news:
            if problem := mixed_names({name for each in files for name in each.names}, source.feedback):
                raise UsageError(f"The feedback of source {source.name!r} {problem}")
            found[source.name] = catalog.sources[source.name].as_read(source)
    return found


class Judged(NamedTuple):
    changes: Records  # CHANGE
    requests: Records  # TEXT_REQUEST
    growth: dict[int, FeedbackKeys]  # by the number of the source


def judge(said: Records, replies: Records) -> Judged:
    """What the rows of one partition mean for its replies. The latest row of a key counts."""
    said, offsets, rated, corrected = latest_by_key(said)
    keys = said["key"][offsets[:-1]]
    replies = replies[np.isin(replies["key"], keys)]
    replies, is_last = (each[~replies["is_result"]] for each in (replies, _ends_chat(replies)))
    group = np.searchsorted(keys, replies["key"])
    ratings = np.where(rated < 0, Rating.NONE, said["rating"][rated])[group]
    corrections = np.where(corrected < 0, np.uint64(0), said["correction"][corrected])[group]

    # A key may name many replies, and its correction stands for the last. One that changes nothing is none,
    # which the reply's block finds out where only the steps make the two equal.
    is_equal = is_last & (corrections == replies["digest"])
    corrections[~is_last | is_equal] = 0
    # Among several chats, nothing shows which one it is meant for, only that one of them ended badly.
    is_unclear = _has_several_chats(replies)
    ratings[is_unclear & (corrections != 0) & ~np.isin(group, group[is_equal])] = Rating.BAD
    corrections[is_unclear] = 0
    stands, is_recorrected = replies["position"] >= 0, corrections != replies["correction"]
    differs = stands & (is_recorrected | ((ratings != replies["rating"]) & ~replies["is_correction"]))
    asks = stands & is_recorrected & (corrections != 0) & ~replies["is_correction"]
    told = {name: replies[name] for name in ("place", "key", "rank")}

    sources = said["source"][offsets[:-1]]
    was_known = run_any(~said["is_new"], offsets)
    is_matched, was_matched = (
        np.bincount(each, minlength=len(keys)) > 0 for each in (group, group[replies["rating"] != NO_RATING])
    )
    growth = [~was_known, ~is_matched * 1 - (was_known & ~was_matched)]
    return Judged(
        records(CHANGE, **told, rating=ratings, correction=corrections)[differs],
        records(TEXT_REQUEST, place=said["place"][corrected][group], asker=replies["place"])[asks],
        {
            int(each): FeedbackKeys(*(int(n[sources == each].sum()) for n in growth))
            for each in np.unique(sources)
        },
    )


def _ends_chat(replies: Records) -> Flags:
    """The standing replies after which their key names nothing in their chat, not even a tool result."""
    pairs, chat = np.unique(combine(replies["key"], replies["chat"]), return_inverse=True)
    last = np.zeros(len(pairs), np.int32)
    np.maximum.at(last, chat, replies["position"])
    flags: Flags = replies["position"] == last[chat]
    return flags


def _has_several_chats(replies: Records) -> Flags:
    """The replies whose key names logged replies that stand in more than one chat."""
    logged = replies[(replies["position"] >= 0) & ~replies["is_correction"]]
    logged = logged.take(np.lexsort([logged["chat"], logged["key"]]))
    return np.isin(replies["key"], logged["key"][changes(logged["chat"]) & ~changes(logged["key"])])


def with_feedback(
    draft: Draft, rerated: Sequence[Revised], growth: Iterable[dict[int, FeedbackKeys]]
) -> Draft:
    """The draft with the blocks that feedback has changed. Later rules bring back what they set free."""
    counts, names = dict(draft.catalog.feedback_keys), [*draft.catalog.sources]
    for number, more in (each for some in growth for each in some.items()):
        keys, unmatched = counts.get(names[number], FeedbackKeys())
        counts[names[number]] = FeedbackKeys(keys + more.keys, unmatched + more.unmatched)
    # A key whose reply was removed still counts as matched, and may be matched once more.
    counts = {
        name: FeedbackKeys(keys, max(unmatched, 0)) for name, (keys, unmatched) in sorted(counts.items())
    }
    return _without_overridden(with_revisions(draft, rerated).having(feedback_keys=counts))


def _without_overridden(draft: Draft) -> Draft:
    """The draft without the rejects of rewritten files, and without their old rows that new ones override.

    Those rows can never count again. Were they kept, each export of all ratings would store them once more.
    """
    if not draft.has_rewritten_feedback:
        return draft
    store, files = draft.store, dict(enumerate(draft.catalog.feedback))
    rewritten = _rewritten_shards(store, draft.catalog)
    draft, unreadable = without_shards(draft, rewritten, UNREADABLE)
    new = [load_said(store, record, number) for number, record in files.items() if draft.is_new(record)]
    rivals, keys = [np.zeros(0, SAID)], np.concatenate([np.zeros(0, SAID), *new])["key"]
    is_old = {number: _from_shards(store, record, rewritten) for number, record in files.items()}
    for number, record in files.items():
        if is_old[number].any() and not draft.is_new(record):
            said = load_said(store, record, number)
            rivals.append(said[is_old[number] & np.isin(said["key"], keys)])
    said, counting = _counting(np.concatenate([*rivals, *new]))
    # A retired episode may hold an overridden correction, and `remove` finds that through a row which has it.
    corrections = said[said["correction"] != 0][::-1]
    _, latest = np.unique(combine(corrections["key"], corrections["correction"]), return_index=True)
    overridden = np.setdiff1d(said["place"], np.append(counting, corrections["place"][latest]))

    for number, flags in is_old.items():
        record, goes = files[number], flags & np.isin(places_in(number, np.arange(len(flags))), overridden)
        counts = Counter(record.counts)
        mended = min(counts[Count.FEEDBACK_UNREADABLE], unreadable[record.source]) if flags.any() else 0
        unreadable[record.source] -= mended
        counts.subtract({Count.FEEDBACK_ROWS: int(goes.sum()) + mended, Count.FEEDBACK_UNREADABLE: mended})
        if len(goes) and goes.all():
            del files[number]
        elif mended or goes.any():
            table = load_feedback(store, record).filter(~goes)
            files[number] = save_feedback(store, table, record.source, record.commit, +counts)
    return draft.having(feedback=tuple(files.values()))


def lost_feedback(store: Store, catalog: Catalog) -> list[ShardRecord]:
    """The earlier contents of rewritten files of feedback, that have a row which still counts."""
    if not (rewritten := _rewritten_shards(store, catalog)):
        return []
    files, none = [*enumerate(catalog.feedback)], np.zeros(0, SAID)
    old = (load_said(store, record, n)[_from_shards(store, record, rewritten)] for n, record in files)
    keys = np.concatenate([none, *old])["key"]
    every = (load_said(store, record, number) for number, record in files)
    _, counting = _counting(np.concatenate([none, *(said[np.isin(said["key"], keys)] for said in every)]))
    lost = set()
    for number, record in files:
        shards = load_feedback(store, record, ["shard"])["shard"].cast(pa.string())
        counts = np.isin(places_in(number, np.arange(len(shards))), counting)
        lost |= {(record.source, name) for name in shards.filter(counts).unique().to_pylist()}
    return [record for named, record in rewritten.items() if named in lost]


def _counting(said: Records) -> tuple[Records, Hashes]:
    """The rows by key and age, and the places of those whose rating or correction counts."""
    said, _, rated, corrected = latest_by_key(said)
    return said, said["place"][np.append(rated[rated >= 0], corrected[corrected >= 0])]


def _rewritten_shards(store: Store, catalog: Catalog) -> dict[tuple[str, str], ShardRecord]:
    """What files of feedback held before they were written anew, by the rated source and the shard's name."""
    shards = filter(is_rewritten_feedback, all_shards(store, catalog))
    return {(each.source.removeprefix(FEEDBACK_OF), each.name): each for each in shards}


def _from_shards(store: Store, record: FeedbackRecord, shards: Iterable[tuple[str, str]]) -> Flags:
    names = (name for source, name in shards if source == record.source)
    return has_value(load_feedback(store, record, ["shard"]), "shard", *names)
