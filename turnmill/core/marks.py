"""Marks: the hashes by which a dataset knows again what was removed from it. They must never change."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.core.arrays import Hashes, changes, offsets_of, string_offsets, values, whole
from turnmill.core.blocks import FIELD_PREFIX, READ_KEYS, TEXT_COLUMNS, Conversations, Role, with_columns
from turnmill.core.fingerprints import combine, growing_digests, text_digests
from turnmill.core.ledger import Reject
from turnmill.core.limits import REJECT_CHARACTERS
from turnmill.core.originals import value_digests
from turnmill.core.strings import trim

# Columns of the conversations, once a step may have changed them: the marks that each had as it was read.
MARK, TEXT_MARK = "mark", "text_mark"
# A quotation mark or a line break, however often JSON has escaped it.
_PHRASE_END = re.compile(r'\\*"|\\+[nrt]')
_PHRASE_CHARACTERS = 20

Block = TypeVar("Block", bound=Conversations)


class ConversationMarks(NamedTuple):
    """Hashes of all that is said in each conversation. Merging its turns does not change them."""

    with_id: Hashes
    text: Hashes


def conversation_marks(block: Conversations) -> ConversationMarks:
    heads = block.conversations
    noted = [heads[name] if name in heads.column_names else None for name in (MARK, TEXT_MARK)]
    if all(each is not None and not each.null_count for each in noted):
        return ConversationMarks(*map(values, noted))
    said = [text_digests(_joined(whole(block.turns[name]), block)) for name in TEXT_COLUMNS]
    computed = combine(value_digests(heads, "id"), *said), combine(*said)
    pairs = zip(noted, computed, strict=True)
    return ConversationMarks(
        *(own if each is None else values(pc.coalesce(each, pa.array(own))) for each, own in pairs)
    )


def with_marks(block: Block) -> Block:
    columns = dict(zip((MARK, TEXT_MARK), conversation_marks(block), strict=True))
    return replace(block, conversations=with_columns(block.conversations, **columns))


def id_marks(ids: Hashes) -> Hashes:
    """The marks of the ids with these digests. They keep no conversation out, since an id may be used again.

    They say where `opening_marks` may match, and whose rejects must not be quoted.
    """
    return combine(ids, ids)


def opening_marks(block: Conversations, number: int) -> Hashes:
    """The marks that one conversation had, with its id, after each of its turns."""
    turns = block.turns[block.offsets[number] : block.offsets[number + 1]]
    said = (growing_digests(trim(whole(turns[name]).fill_null("")).to_pylist()) for name in TEXT_COLUMNS)
    return combine(value_digests(block.conversations.slice(number, 1), "id"), *said)


def call_marks(openings: Hashes, calls: pa.Table) -> Hashes:
    """The marks of logged calls, from the `opening` of each one's reply and its `request_id`."""
    return combine(openings, value_digests(calls, "request_id"))


def chat_marks(openings: Hashes, field: str) -> Hashes:
    """The marks of the chats of people who were removed by a field, for the calls that lack the field."""
    return combine(openings, text_digests([f"chat: {field}"]))


def owner_marks(ids: Hashes, sources: Any, shards: Any = ("",)) -> Hashes:
    """The marks of conversations by all that a reject shows of its own: an id's digest, and where it is."""
    return combine(ids, text_digests(sources), text_digests(shards))


def phrase_marks(record: str) -> Hashes:
    """The marks of how each string of a quoted record begins, and each further line of it."""
    return text_digests(_phrases(record))


def first_phrase_marks(chats: Conversations) -> Hashes:
    """The `phrase_marks` of how each chat's user begins. A reject quotes only the start of its record."""
    asked = np.flatnonzero(chats.per_turn("role") == Role.USER)
    texts = filter(None, chats.turns["text"].take(asked[changes(chats.owner[asked])]).to_pylist())
    spellings = (
        json.dumps(text[:REJECT_CHARACTERS], ensure_ascii=each) for text in texts for each in (False, True)
    )
    return text_digests([phrase for each in spellings for phrase in _phrases(each)[:1]])


def line_marks(texts: Hashes, heads: pa.Table) -> Hashes:
    """The marks of texts at their lines, which still match once ids are read from another field.

    The file's name is left out, since rotation changes it.
    """
    return combine(texts, values(heads["record"]).view(np.uint64))


def id_field_marks(texts: Hashes, id_fields: Sequence[str] | None) -> Hashes:
    """The marks of texts together with the setting by which their conversations' ids were read."""
    return combine(texts, text_digests([f"id: {id_fields and list(id_fields)}"]))


def reject_marks(record: str, source: str, shard: str, line: int) -> Hashes:
    """The marks of a reject's text and of its place, since another mask would give it another text."""
    return text_digests([record, f"{source}\n{shard}\n{line}"])


def field_marks(turns: pa.Table, name: str) -> Hashes:
    """The mark of the value that each turn or utterance has for a field."""
    return combine(text_digests([name]), value_digests(turns, FIELD_PREFIX + name))


@lru_cache(maxsize=1 << 12)
def field_mark(name: str, value: str) -> int:
    return int(field_marks(pa.table({FIELD_PREFIX + name: [value]}), name)[0])


def in_place(marks: Hashes, table: pa.Table) -> Hashes:
    """The marks of these records at their own place, for those that have an equal which stays."""
    return combine(marks, text_digests(table["shard"]), values(table["record"]).view(np.uint64))


def marked_rejects(rejects: Iterable[Reject], block: Conversations) -> list[Reject]:
    """The reject of each conversation, with all the hashes by which `remove` would know the conversation."""
    fields, heads = [field_marks(block.turns, name) for name in block.fields], block.conversations
    marks = (
        spelled([mark, *(each for column in fields for each in column[start:stop].tolist())])
        for mark, start, stop in zip(
            conversation_marks(block).with_id.tolist(), block.offsets, block.offsets[1:], strict=False
        )
    )
    keys = heads[READ_KEYS].to_pylist() if READ_KEYS in heads.column_names else [None] * len(block)
    return [
        reject._replace(marks=own_marks, read_keys=spelled(own_keys or ()), replies=replies)
        for reject, own_marks, own_keys, replies in zip(rejects, marks, keys, _replies(block), strict=True)
    ]


def _replies(block: Conversations) -> list[str]:
    if "opening" not in block.turns.column_names:
        return [""] * len(block)
    calls = value_digests(block.turns, "request_id") * values(block.turns["record"].is_valid())
    pairs = np.stack([block.per_turn("opening"), calls], axis=1).astype(">u8")
    return [each[each[:, 0] != 0].tobytes().hex(" ", 8) for each in np.split(pairs, block.offsets[1:-1])]


def spelled(marks: Iterable[int]) -> str:
    return " ".join(f"{mark:016x}" for mark in dict.fromkeys(marks))


def unspelled(marks: str) -> Hashes:
    return np.array([int(each, 16) for each in marks.split()], np.uint64)


def _phrases(record: str) -> list[str]:
    starts = (each.replace("\\", "").strip()[:_PHRASE_CHARACTERS] for each in _PHRASE_END.split(record))
    return [f"phrase: {each}" for each in starts if each]


def _joined(texts: pa.Array, block: Conversations) -> pa.Array:
    if texts.null_count == len(texts):
        return pa.nulls(len(block), pa.string())
    texts = trim(texts.fill_null(""))
    is_said = np.diff(string_offsets(texts)) > 0
    offsets = offsets_of(is_said)[block.offsets].astype(np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, texts.filter(is_said)), " ")
