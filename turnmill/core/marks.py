"""Marks: the hashes by which a dataset knows again what was removed from it. They must never change."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.core.arrays import Flags, Hashes, offsets_of, string_offsets, values, whole
from turnmill.core.blocks import FIELD_PREFIX, Conversations, with_columns
from turnmill.core.fingerprints import combine, text_digests
from turnmill.core.originals import value_digests
from turnmill.core.strings import trim

# A column of the conversations, once a step may have changed them: the mark that each had as it was read.
MARK = "mark"

Block = TypeVar("Block", bound=Conversations)


def conversation_marks(block: Conversations) -> Hashes:
    """Of each one's id and all that is said in it. Merging its turns does not change that."""
    noted = block.conversations[MARK] if MARK in block.conversations.column_names else None
    if noted is not None and not noted.null_count:
        return values(noted)
    said = (_joined(whole(block.turns[name]), block) for name in ("text", "reasoning", "calls"))
    marks = combine(value_digests(block.conversations, "id"), *map(text_digests, said))
    return marks if noted is None else values(pc.coalesce(noted, pa.array(marks)))


def with_marks(block: Block) -> Block:
    return replace(
        block, conversations=with_columns(block.conversations, **{MARK: conversation_marks(block)})
    )


def id_marks(ids: Hashes) -> Hashes:
    """Of the ids with these digests. They keep nothing out, and only say where `opening_marks` may match."""
    return combine(ids, ids)


def opening_marks(block: Conversations, number: int) -> Hashes:
    """The marks that one conversation had after each of its turns."""
    head, turns = block.conversations.slice(number, 1), block.turns.slice(block.offsets[number])
    openings = (
        Conversations(with_columns(head, size=np.array([size], np.int32)), turns.slice(0, size))
        for size in range(1, head["size"][0].as_py() + 1)
    )
    return np.array([conversation_marks(each)[0] for each in openings], np.uint64)


def reject_marks(record: str, source: str, shard: str, line: int) -> Hashes:
    """Of a reject's text, and of its place, since another mask would give it another text."""
    return text_digests([record, f"{source}\n{shard}\n{line}"])


def field_marks(turns: pa.Table, name: str) -> Hashes:
    """Of the value that each turn or row has for a field."""
    return combine(text_digests([name]), value_digests(turns, FIELD_PREFIX + name))


def field_mark(name: str, value: str) -> int:
    return int(field_marks(pa.table({FIELD_PREFIX + name: [value]}), name)[0])


def in_place(marks: Hashes, table: pa.Table) -> Hashes:
    """The marks of these records at their own place, for those that have an equal which stays."""
    return combine(marks, text_digests(table["shard"]), values(table["record"]).view(np.uint64))


def marks_for_rejects(block: Conversations) -> list[str]:
    """Each conversation's mark and those of its fields, since a reject holds neither in full."""
    fields = [field_marks(block.turns, name) for name in block.fields]
    return [
        spelled([mark, *(each for column in fields for each in column[start:stop].tolist())])
        for mark, start, stop in zip(
            conversation_marks(block).tolist(), block.offsets, block.offsets[1:], strict=False
        )
    ]


def spelled(marks: Iterable[int]) -> str:
    return " ".join(f"{mark:016x}" for mark in dict.fromkeys(marks))


def is_marked(marks: Hashes, ordered: Hashes) -> Flags:
    """`np.isin` for a sorted list, which may be long."""
    if not len(ordered):
        return np.zeros(len(marks), np.bool_)
    found: Flags = ordered.take(np.searchsorted(ordered, marks), mode="clip") == marks
    return found


def _joined(texts: pa.Array, block: Conversations) -> pa.Array:
    if texts.null_count == len(texts):
        return pa.nulls(len(block), pa.string())
    texts = trim(texts.fill_null(""))
    is_said = np.diff(string_offsets(texts)) > 0
    offsets = offsets_of(is_said)[block.offsets].astype(np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, texts.filter(is_said)), " ")
