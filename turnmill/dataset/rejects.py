"""Searching and rewriting committed files of rejects, and telling which rejects belong to removed data."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from turnmill.config import Source
from turnmill.core.arrays import Hashes, is_among
from turnmill.core.ledger import TOO_SHORT, Reject, count_of_reason
from turnmill.core.limits import REJECT_CHARACTERS
from turnmill.core.marks import (
    chat_marks,
    field_mark,
    id_marks,
    owner_marks,
    phrase_marks,
    reject_marks,
    unspelled,
)
from turnmill.core.originals import NO_VALUE, original_id
from turnmill.dataset.catalog import SourceRecord, StoredFile
from turnmill.dataset.folder import Draft, Store
from turnmill.dataset.scan import in_parallel
from turnmill.reading.problems import Reason
from turnmill.reading.reply_keys import keys_of_ids

Line = dict[str, Any]
Location = tuple[str, str, int]  # a record's source, shard and line

# The commonest cause of a kind of reject is judged from this many.
_LOOKED_AT = 2000
REMOVED_DETAIL = "turnmill remove has erased its text"
# The reasons for which a reject may quote only a part of its record.
_BROKEN = (Reason.NOT_JSON, Reason.NOT_UTF8, Reason.BAD_ROW, "unfinished line")


def load_rejects(store: Store, stored: StoredFile) -> list[Line]:
    return msgspec.json.Decoder().decode_lines(store.get(stored))


def scan_rejects(
    store: Store, files: Iterable[StoredFile], *words: bytes, choose: Callable[[list[Line]], Iterable[Line]]
) -> Iterator[Line]:
    """The rejects that are chosen from each file. Given `words`, only lines that have one are parsed."""

    def chosen(stored: StoredFile) -> list[Line]:
        data = store.get(stored)
        if words:
            data = b"\n".join(line for line in data.split(b"\n") if any(word in line for word in words))
        return list(choose(msgspec.json.Decoder().decode_lines(data)))

    return chain.from_iterable(in_parallel(chosen, files, lambda stored: stored.size))


def save_rejects(store: Store, replaced: StoredFile, lines: list[Line]) -> StoredFile:
    """Store the lines under a name that sorts where that of the replaced file does."""
    prefix = replaced.path.rpartition("-")[0] + "-"
    return store.put(prefix, msgspec.json.Encoder().encode_lines(lines), ".jsonl")


def as_reject(line: Line) -> Reject:
    return Reject(**{name: value for name, value in line.items() if name != "source"})


def location_of(reject: Line) -> Location:
    return reject["source"], reject["shard"], reject["line"]


def without_retracted(
    draft: Draft, retracted: Iterable[Location]
) -> tuple[tuple[StoredFile, ...], Counter[tuple[str, str]]]:
    """Take back the rejects of whole conversations that later rows have extended, by their first rows.

    It gives the files that are left, and how many went by source and reason. The latest files are searched
    first, and mostly suffice.
    """
    sought, files, taken = set(retracted), [], Counter[tuple[str, str]]()
    for stored in reversed(draft.catalog.rejects):
        kept, found = [], set()
        for reject in load_rejects(draft.store, stored) if sought else ():
            if location_of(reject) in sought and count_of_reason(reject["reason"]):
                found.add(location_of(reject))
                taken[reject["source"], reject["reason"]] += 1
            else:
                kept.append(reject)
        if not found:
            files.append(stored)
        elif kept:
            files.append(save_rejects(draft.store, stored, kept))
        sought -= found
    # A reject that has been lost since was most likely one of these.
    taken.update((source, TOO_SHORT) for source, _, _ in sought)
    return tuple(reversed(files)), taken


def without_shards(
    draft: Draft, shards: Collection[tuple[str, str]], reason: str
) -> tuple[Draft, Counter[str]]:
    """The draft without the rejects that these sources' shards have for a reason, and how many each lost."""
    sources, files, taken = dict(draft.catalog.sources), [], Counter[str]()
    if not any(sources[name].reasons.get(reason) for name, _ in shards):
        return draft, taken
    for stored in draft.catalog.rejects:
        kept, lines = [], load_rejects(draft.store, stored)
        for reject in lines:
            if reject["reason"] == reason and (reject["source"], reject["shard"]) in shards:
                taken[reject["source"]] += 1
            else:
                kept.append(reject)
        if kept:
            files.append(stored if len(kept) == len(lines) else save_rejects(draft.store, stored, kept))
    for name, count in taken.items():
        reasons = Counter(sources[name].reasons) - Counter({reason: count})
        sources[name] = replace(sources[name], reasons=dict(reasons))
    return draft.having(rejects=tuple(files), sources=sources), taken


def stored_details(store: Store, rejects: Iterable[StoredFile], reason: str) -> Iterator[str]:
    """The details of the rejects that have this reason. It reads few more files than are asked for."""
    with_reason = partial(filter, lambda reject: reject["reason"] == reason)
    found = scan_rejects(store, rejects, msgspec.json.encode(reason), choose=with_reason)
    return (reject["detail"] for reject in found)


def commonest_cause(details: Iterable[str]) -> str:
    """A detail of the kind that the first few have most often. What comes before a colon is the kind."""
    listed = list(islice(details, _LOOKED_AT))
    kinds = [detail.partition(": ")[0] for detail in listed]
    return listed[kinds.index(Counter(kinds).most_common(1)[0][0])] if listed else ""


class RemovedRejects(NamedTuple):
    """Tells whose a reject is. `remove` asks it of the stored rejects, and each later run of the new ones."""

    marks: Hashes  # of what was removed, sorted
    fields: Collection[str]  # those by which it was selected

    def has(self, reject: Reject) -> bool:
        """Whether the reject is of a removed conversation or chat, or has a removed person's value."""
        shown = "" if reject.conversation_id is None else original_id(reject.conversation_id)
        marks = [*id_marks(np.append(reject_ids(reject), unspelled(shown))), *unspelled(reject.marks)]
        if reject.replies:
            openings, _ = reject_replies(reject)
            marks += [*openings, *(each for name in self.fields for each in chat_marks(openings, name))]
        return self._has_any(marks) or self.shows_value(reject)

    def shows_value(self, reject: Reject) -> bool:
        """Whether the record has a removed person's value in the field, even if masked or cut off."""
        shown = [field_mark(name, each) for name in self.fields for each in field_values(reject.record, name)]
        return self._has_any([*shown, *unspelled(reject.original_fields)])

    def quotes(self, reject: Reject, source: str) -> bool:
        """Whether this very reject was removed, or it has the first words of a removed chat of calls."""
        own = reject_marks(reject.record, source, reject.shard, reject.line)
        return bool(reject.record) and self._has_any([*own, *phrase_marks(reject.record)])

    def may_hide_value(
        self, reject: Reject, expected: Collection[str], stored: SourceRecord | None = None
    ) -> bool:
        """Whether the record may have had a removed person's value in one of its `expected` fields.

        A new one may be broken or cut before the field. One that is `stored` for a source may also quote
        only its turns, and the source's steps may have changed the value.
        """
        is_cut = len(reject.record) >= REJECT_CHARACTERS
        may_lack = bool(stored) or is_cut or reject.reason in _BROKEN
        may_differ = bool(stored and (is_cut or stored.steps))
        fields = (name for name in self.fields if name in expected and reject.record and not reject.marks)
        return any(may_differ if field_values(reject.record, name) else may_lack for name in fields)

    def _has_any(self, marks: Sequence[Any]) -> bool:
        return bool(marks) and bool(is_among(np.array(marks, np.uint64), self.marks).any())


def blanked(reject: Reject, is_anonymous: bool = True) -> Reject:
    """The reject without its text and, if it `is_anonymous`, without its ids. It stays, to be counted."""
    if is_anonymous:
        return Reject(reject.shard, reject.line, reject.reason, REMOVED_DETAIL, "")
    return reject._replace(detail=REMOVED_DETAIL, record="")


def reject_owner_marks(reject: Reject, source: str) -> list[int]:
    """The marks of a reject's conversation, whether that lies in one shard or in many, and of its id."""
    if reject.conversation_id is None:
        return []
    ids = reject_ids(reject)[:1]
    return [*owner_marks(ids, [source], [reject.shard, ""]).tolist(), *id_marks(ids).tolist()]


def reject_replies(reject: Reject) -> tuple[Hashes, Hashes]:
    """Each reply's opening in a rejected chat, and the digest of its call's id, or zero if it was resent."""
    both = unspelled(reject.replies)
    return both[::2], both[1::2]


def reject_ids(reject: Reject) -> Hashes:
    """The digests of the id of a reject's conversation, and then of the ids of its calls."""
    own = "" if reject.conversation_id is None else reject.original_id or original_id(reject.conversation_id)
    _, calls = reject_replies(reject)
    return np.append(unspelled(own), calls[(calls != 0) & (calls != NO_VALUE)])


def reject_keys(reject: Reject, source: Source) -> Hashes:
    """The keys by which feedback may name a rejected record, even if the source had none when it was read."""
    return np.append(unspelled(reject.read_keys), keys_of_ids(source, reject_ids(reject)))


def has_field_mark(reject: Reject, name: str, wanted: Iterable[str]) -> bool:
    """Whether a rejected conversation had one of these values in a field."""
    return not {field_mark(name, each) for each in wanted}.isdisjoint(unspelled(reject.marks).tolist())


def field_values(record: str, name: str) -> list[str]:
    """The values that a quoted JSON record gives a field, as far as the record goes."""
    key, found = re.escape(name.rpartition(".")[2]), []
    for value in re.findall(rf'"{key}"\s*:\s*("(?:[^"\\]|\\.)*"|[^\s",{{}}\[\]]+(?=\s*[,}}]))', record):
        with suppress(msgspec.DecodeError):
            found.append(msgspec.json.decode(value) if value.startswith('"') else value)
    return found
