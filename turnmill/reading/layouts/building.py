"""Making blocks out of columns, or out of the Python objects that irregular records are read into."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from turnmill.arrays import Ints, offsets_of, owners, values
from turnmill.blocks import (
    CONVERSATION_SCHEMA,
    FIELD_PREFIX,
    TURN_SCHEMA,
    Conversations,
    Kind,
    Role,
    labels,
    table_of,
)
from turnmill.ledger import Count, Ledger, Reject
from turnmill.limits import BATCH_BYTES
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.problems import Reason, refuse_too_many
from turnmill.reading.shards import Shard
from turnmill.reading.values import as_text, at, trimmed

Columns = dict[str, Any]
# What a turn, a conversation or a reject costs in memory beside its text.
_OVERHEAD = 100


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

    def is_empty(self) -> bool:
        return not (trimmed(self.text) or self.calls or trimmed(self.reasoning or ""))


class Conversation(msgspec.Struct):
    turns: list[Turn]
    kind: Kind = Kind.DIALOGUE
    family: str | None = None
    tools: str | None = None
    id: str | None = None
    shard: str = ""
    number: int = 0
    record_fields: Sequence[str | None] = ()

    def locate(self, shard: Shard, number: int, record: Any, layout: Layout) -> "Conversation":
        refuse_too_many(len(self.turns), f"record {number}")
        self.shard, self.number = shard.name, number
        self.record_fields = wanted_of(record, layout)
        return self


def wanted_of(record: Any, layout: Layout) -> list[str | None]:
    return [as_text(at(record, each.in_record)) for each in layout.wanted]


def account(used: int, rejects: Sequence[Reject] = (), **dropped: int) -> Ledger:
    """The ledger of some records. `dropped` is keyed by the values of Count."""
    media = sum(reject.reason == Reason.MEDIA for reject in rejects)
    counts = Counter({Count(name): amount for name, amount in dropped.items()})
    counts.update({Count.RECORDS_USED: used, Count.MEDIA: media, Count.MALFORMED: len(rejects) - media})
    return Ledger().plus({Count.RECORDS: counts.total(), **counts}, rejects)


def blocks_of(found: Iterable[Conversation | Reject | Count], layout: Layout) -> Iterator[Conversations]:
    """Blocks of bounded size. A Count stands for one record of that fate."""
    conversations: list[Conversation] = []
    rejects: list[Reject] = []
    counts: Counter[str] = Counter()
    weight = 0
    for each in found:
        if isinstance(each, Conversation):
            conversations.append(each)
            weight += _OVERHEAD + sum([len(turn.text) + _OVERHEAD for turn in each.turns])
        elif isinstance(each, Reject):
            rejects.append(each)
            weight += _OVERHEAD + len(each.record)
        else:
            counts[each.value] += 1
        if weight > 2 * BATCH_BYTES:
            yield _block(conversations, account(counts.pop(Count.RECORDS_USED, 0), rejects, **counts), layout)
            conversations, rejects, counts, weight = [], [], Counter(), 0
    if weight or counts:
        yield _block(conversations, account(counts.pop(Count.RECORDS_USED, 0), rejects, **counts), layout)


def turn_columns(
    turns: Sequence[Turn], record_fields: Sequence[Sequence[str | None]], layout: Layout
) -> Columns:
    """`record_fields` has, for each turn, the wanted values of its record."""
    columns: Columns = {
        "text": [turn.text for turn in turns],
        "speaker": speaker_labels(pa.array([turn.speaker for turn in turns], pa.string())),
        "name": speaker_labels(pa.array([turn.name for turn in turns], pa.string())),
        "role": np.array([turn.role for turn in turns], np.int8),
        "reasoning": [turn.reasoning for turn in turns],
        "calls": [turn.calls for turn in turns],
        "call_id": [turn.call_id for turn in turns],
        "masked": [turn.masked for turn in turns],
    }
    for index, wanted in enumerate(layout.wanted):
        own = (as_text(at(turn.message, wanted.in_turn)) for turn in turns)
        found = [
            fields[index] if value is None else value
            for value, fields in zip(own, record_fields, strict=True)
        ]
        columns[FIELD_PREFIX + wanted.name] = pa.array(found, pa.string()).dictionary_encode()
    return columns


def speaker_labels(speakers: pa.Array) -> pa.Array:
    """A LABEL column, null for a blank name. An accent is the same however it was typed."""
    encoded = speakers.dictionary_encode()
    given = [
        unicodedata.normalize("NFC", name) if trimmed(name) else None
        for name in encoded.dictionary.to_pylist()
    ]
    if given == encoded.dictionary.to_pylist():
        return encoded
    return pa.array(given, pa.string()).take(encoded.indices).dictionary_encode()


def conversations_block(heads: Columns, turns: Columns, ledger: Ledger, layout: Layout) -> Conversations:
    """`heads` has at least the `size` of each conversation."""
    count, offsets = len(heads["size"]), offsets_of(np.asarray(heads["size"]))
    turns = {"masked": np.zeros(offsets[-1], np.bool_), "speaker": pa.nulls(offsets[-1]), **turns}
    if any(layout.roles.alternating):
        turns["role"] = _alternating(turns, offsets, layout)
    heads = {"source": labels(np.zeros(count), [layout.source.name]), **heads}
    return Conversations(
        table_of(CONVERSATION_SCHEMA, heads, count),
        table_of(TURN_SCHEMA, turns, int(offsets[-1])),
        layout.source.name,
        ledger,
    )


def _alternating(turns: Columns, offsets: Ints, layout: Layout) -> np.ndarray:
    roles = np.asarray(turns["role"])
    nameless = (roles == Role.UNKNOWN) & values(turns["speaker"].is_null())
    before = offsets_of(nameless)
    position = before[:-1] - before[offsets[owners(offsets)]]
    return np.where(nameless, np.array(layout.roles.alternating, np.int8)[position % 2], roles)


def _block(conversations: Sequence[Conversation], ledger: Ledger, layout: Layout) -> Conversations:
    heads = {
        "id": [each.id for each in conversations],
        "shard": pa.array([each.shard for each in conversations], pa.string()).dictionary_encode(),
        "record": [each.number for each in conversations],
        "kind": [int(each.kind) for each in conversations],
        "size": np.array([len(each.turns) for each in conversations], np.int32),
        "tools": [each.tools for each in conversations],
        "family": [each.family for each in conversations],
    }
    turns = [turn for each in conversations for turn in each.turns]
    fields = [each.record_fields for each in conversations for _ in each.turns] if layout.wanted else []
    return conversations_block(heads, turn_columns(turns, fields, layout), ledger, layout)
