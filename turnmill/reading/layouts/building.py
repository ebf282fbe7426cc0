"""Making blocks out of columns, or out of the Python objects that irregular records are read into."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from turnmill.core.arrays import offsets_of, owners, values
from turnmill.core.blocks import (
    CONVERSATION_SCHEMA,
    FIELD_PREFIX,
    IS_RESENT,
    LOGGED_CALL_SCHEMA,
    RATING,
    REJECTED,
    REJECTED_TURN,
    TURN_SCHEMA,
    Conversations,
    Kind,
    Rating,
    Role,
    labels,
    table_of,
)
from turnmill.core.ledger import LEFT_OUT_AS, Count, Ledger, Reject
from turnmill.core.limits import BATCH_BYTES
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.problems import LeftOut, Reason, refuse_too_many
from turnmill.reading.values import Path, as_text, at, path_to, trimmed

Columns = dict[str, Any]
# What a turn, a conversation or a reject costs in memory beside its text.
_OVERHEAD = 100


class Unread(NamedTuple):
    """Something in a message that the reader did not take."""

    path: Path
    key: str  # what `ignore` would name
    kind: str
    text: str  # what the turns hold if it is only a copy


class Turn(msgspec.Struct, gc=False):
    """A row of TURN_SCHEMA."""

    text: str
    speaker: str | None = None
    role: int = Role.UNKNOWN
    message: Any = None  # the object that it was read from
    name: str | None = None
    reasoning: str | None = None
    calls: str | None = None
    call_id: str | None = None
    masked: bool = False
    rating: Rating = Rating.NONE
    rejected: "list[Turn] | None" = None  # what a preference record gives as the worse answer
    left_out: LeftOut | None = None  # why it has no words, or is masked
    tools: str | None = None  # the definitions, where a message has them and not its record
    unread: tuple[Unread, ...] = ()
    is_resent: bool = False  # it is a reply in the history of a logged call

    def is_blank(self) -> bool:
        return not (trimmed(self.text) or self.calls or trimmed(self.reasoning or ""))

    def is_empty(self) -> bool:
        """A blank tool result still answers its call."""
        return self.role != Role.TOOL and self.is_blank()


class LoggedCall(NamedTuple):
    request_id: str | None
    session: str | None


class Conversation(msgspec.Struct):
    turns: list[Turn]
    kind: Kind = Kind.DIALOGUE
    family: str | None = None
    tools: str | None = None
    id: str | None = None
    record: Any = None  # where the wanted fields are
    shard: str = ""
    number: int = 0
    index: int = 0  # of its record in the batch
    call: LoggedCall | None = None  # where the conversation is one call to a model
    is_media: bool = False  # it stands in for a rejected row, as ROW_SCHEMA describes


# What reading a record gives. A string is the name of a count, to which it adds one.
Item = Conversation | Reject | str


class Collected:
    """The items of some records, sorted by type."""

    def __init__(self) -> None:
        self.conversations: list[Conversation] = []
        self.rejects: list[Reject] = []
        self.counts: Counter[str] = Counter()
        self.size = 0

    def add(self, item: Item) -> None:
        if isinstance(item, Conversation):
            if marked := [turn for turn in item.turns if turn.left_out or turn.tools]:
                item.turns = [turn for turn in item.turns if not (turn.left_out and turn.is_empty())]
                item.tools = item.tools or next((turn.tools for turn in marked if turn.tools), None)
                self.counts.update(LEFT_OUT_AS + turn.left_out for turn in marked if turn.left_out)
            refuse_too_many(len(item.turns), f"record {item.number}")
            self.conversations.append(item)
            self.size += _OVERHEAD + sum([len(turn.text) + _OVERHEAD for turn in item.turns])
        elif isinstance(item, Reject):
            self.rejects.append(item)
            self.size += _OVERHEAD + len(item.record)
        else:
            self.counts[item] += 1


def ledger_of(counts: Mapping[str, int], rejects: Sequence[Reject]) -> Ledger:
    """`counts` has what became of the records that were not rejected."""
    media = sum(reject.reason == Reason.MEDIA for reject in rejects)
    records = len(rejects) + sum(count for name, count in counts.items() if not name.startswith(LEFT_OUT_AS))
    found = {**counts, Count.RECORDS: records, Count.MEDIA: media, Count.MALFORMED: len(rejects) - media}
    return Ledger().plus(found, rejects)


def blocks_of(items: Iterable[Item], layout: Layout) -> Iterator[Conversations]:
    """Blocks of bounded size, since one tree may give very many conversations."""
    found = Collected()
    for item in items:
        found.add(item)
        if found.size > 2 * BATCH_BYTES:
            yield _block(found, layout)
            found = Collected()
    if found.size or found.counts:
        yield _block(found, layout)


def _block(found: Collected, layout: Layout) -> Conversations:
    conversations, ledger = found.conversations, ledger_of(found.counts, found.rejects)
    heads = {
        "id": [each.id for each in conversations],
        "shard": pa.array([each.shard for each in conversations], pa.string()).dictionary_encode(),
        "record": [each.number for each in conversations],
        "kind": [int(each.kind) for each in conversations],
        "size": np.array([len(each.turns) for each in conversations], np.int32),
        "tools": [each.tools for each in conversations],
        "family": [each.family for each in conversations],
    }
    turns = turn_columns(conversations, layout)
    if any(calls := [each.call for each in conversations]):
        listed = [{"is_call": True, **each._asdict()} if each else {} for each in calls]
        table = pa.Table.from_pylist(listed, LOGGED_CALL_SCHEMA)
        heads |= zip(table.column_names, table.columns, strict=True)
        turns[IS_RESENT] = np.array(
            [turn.is_resent for each in conversations for turn in each.turns], np.bool_
        )
    return conversations_block(heads, turns, ledger, layout)


def turn_columns(conversations: Sequence[Conversation], layout: Layout) -> Columns:
    turns = [turn for each in conversations for turn in each.turns]
    columns: Columns = {
        "text": [turn.text for turn in turns],
        "speaker": speaker_labels(_strings([turn.speaker for turn in turns])),
        "name": speaker_labels(_strings([turn.name for turn in turns])),
        "role": np.array([turn.role for turn in turns], np.int8),
        "reasoning": _strings([turn.reasoning for turn in turns]),
        "calls": _strings([turn.calls for turn in turns]),
        "call_id": _strings([turn.call_id for turn in turns]),
        "masked": np.array([turn.masked for turn in turns], np.bool_),
    }
    if any(ratings := [turn.rating for turn in turns]):
        columns[RATING] = np.array(ratings, np.int8)
    if any(sides := [turn.rejected for turn in turns]):
        listed = [[*map(_rejected_turn, side)] if side else None for side in sides]
        columns[REJECTED] = pa.array(listed, pa.list_(REJECTED_TURN))
    for name in layout.wanted:
        texts = (text for each in conversations for text in _field_of_turns(each, name))
        columns[FIELD_PREFIX + name] = pa.array(texts, pa.string()).dictionary_encode()
    return columns


def _rejected_turn(turn: Turn) -> dict[str, Any]:
    return {name: getattr(turn, name) for name in REJECTED_TURN.names}


def fields_in(record: Any, layout: Layout, names: Sequence[str]) -> list[dict[str, str]]:
    """The fields of a record that gave no turns, and then those of each of its messages."""
    messages = at(record, layout.turns)
    return [
        {name: text for name in names if (text := as_text(at(each, path_to(name, [each])))) is not None}
        for each in (record, *(messages if isinstance(messages, list) else ()))
    ]


def _field_of_turns(conversation: Conversation, name: str) -> Iterator[str | None]:
    """Each turn's own value, or else that of its record."""
    record = conversation.record
    shared = as_text(at(record, path_to(name, [record])))
    for message in (turn.message for turn in conversation.turns):
        own = None if message is record else as_text(at(message, path_to(name, [message])))
        yield shared if own is None else own


def _strings(found: list[str | None]) -> pa.Array:
    is_null = found.count(None) == len(found)  # as most are, and Arrow makes such a column at once
    return pa.nulls(len(found), pa.string()) if is_null else pa.array(found, pa.string())


def speaker_labels(speakers: pa.Array) -> pa.Array:
    """A LABEL column, null for a blank name. An accent is the same however it was typed."""
    encoded = speakers.dictionary_encode()
    given = encoded.dictionary.to_pylist()
    normal = [unicodedata.normalize("NFC", name) if trimmed(name) else None for name in given]
    return encoded if normal == given else _strings(normal).take(encoded.indices).dictionary_encode()


def conversations_block(heads: Columns, turns: Columns, ledger: Ledger, layout: Layout) -> Conversations:
    """`heads` has a value for each conversation, and at least its `size`."""
    count, offsets, source = len(heads["size"]), offsets_of(np.asarray(heads["size"])), layout.source.name
    turns = {"masked": np.zeros(offsets[-1], np.bool_), "speaker": pa.nulls(offsets[-1]), **turns}
    alternating = np.array([layout.roles.given.get(key, 0) for key in ("first", "second")], np.int8)
    if alternating.any():  # the roles of turns that name no speaker
        nameless = (np.asarray(turns["role"]) == Role.UNKNOWN) & values(turns["speaker"].is_null())
        before = offsets_of(nameless)
        position = before[:-1] - before[offsets[owners(offsets)]]
        turns["role"] = np.where(nameless, alternating[position % 2], turns["role"])
    table = table_of(CONVERSATION_SCHEMA, {"source": labels(np.zeros(count), [source]), **heads}, count)
    return Conversations(table, table_of(TURN_SCHEMA, turns, int(offsets[-1])), source, ledger)
