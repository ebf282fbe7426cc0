"""The elements that pass between stages: Arrow tables that hold a few MB of conversations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from turnmill.core.arrays import Flags, Ints, offsets_of, owners, values, whole
from turnmill.core.ledger import Ledger

if TYPE_CHECKING:
    from turnmill.config import Source
    from turnmill.config.steps import StepRecord


class Kind(IntEnum):
    DIALOGUE = 0
    FACT = 1
    EXPERIENCE = 2


class Role(IntEnum):
    UNKNOWN = 0
    SYSTEM = 1
    USER = 2
    ASSISTANT = 3
    TOOL = 4


class Rating(IntEnum):
    """What is known of how good a reply was."""

    NONE = 0
    GOOD = 1
    BAD = 2
    CORRECTED = 3  # it is bad, and feedback has the reply that should have been given
    CORRECTION = 4  # it is that reply


class Earlier(IntEnum):
    """What earlier commits made of a conversation that this one extends."""

    NO_EPISODE = -1  # stored, but with no turn to train on yet, so no budget has judged it
    UNSEEN = 0
    OVER_BUDGET = 1
    ADMITTED = 2
    TRAINED_ON = 3


LABEL = pa.dictionary(pa.int32(), pa.string())

CONVERSATION_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("source", LABEL),
        ("shard", LABEL),
        ("record", pa.int64()),  # the line from 1, or the record's number where the file has no lines
        ("kind", pa.int8()),
        ("size", pa.int32()),  # how many rows of the turns table are this conversation's
        ("tools", pa.string()),  # a JSON list of tool definitions
        ("family", pa.string()),  # what the branches of one tree share, so that they share a split
        ("validation", pa.bool_()),  # the split, once it is decided
        ("identity", pa.uint64()),  # of a conversation gathered from rows, which later commits may extend
        ("earlier", pa.int8()),  # what earlier commits made of it
    ]
)

TURN_SCHEMA = pa.schema(
    [
        ("speaker", LABEL),  # as the file names it
        ("name", LABEL),  # a message's own name, beside its role
        ("role", pa.int8()),
        ("text", pa.string()),  # never null
        ("reasoning", pa.string()),
        ("calls", pa.string()),  # a JSON list of {"id": text or null, "name": text, "arguments": any}
        ("call_id", pa.string()),  # the call that a tool result answers
        ("masked", pa.bool_()),  # true where the file says not to train on it
        ("committed", pa.bool_()),  # true where an earlier commit has made its episode
    ]
)

# What rows that have an order carry beside their turn, until they are gathered into conversations.
ROW_SCHEMA = pa.schema(
    [
        ("id", pa.string()),  # for people; several id fields are joined by "/"
        ("identity", pa.uint64()),  # a hash of the source's name and the values of the id fields
        # The whole part of a number, or seconds since 1970 in UTC. A row without one only stands in for a
        # row that was rejected as media, so that the rest of its conversation is too.
        ("order", pa.int64()),
        ("order_fraction", pa.float64()),  # the rest, from 0 up to 1
        ("row_digest", pa.uint64()),  # a hash of the values of all the row's fields
        ("shard", LABEL),
        ("record", pa.int64()),
    ]
)

# What the conversations of a block with logged calls carry, until the calls of each chat are joined.
LOGGED_CALL_SCHEMA = pa.schema(
    [("is_call", pa.bool_()), ("request_id", pa.string()), ("session", pa.string())]
)
# Until then its turns have this column: true for a reply that stands in a request's history.
IS_RESENT = "is_resent"

# What the turns of a joined chat carry. The first four are those of the call that added the turn, and are
# null where that call is not in the conversation.
CALL_SCHEMA = pa.schema(
    [
        ("id", pa.string()),  # as for a conversation: the call's session, or else its own id
        ("request_id", pa.string()),
        ("shard", LABEL),
        ("record", pa.int64()),
        ("opening", pa.uint64()),  # of a reply: a hash of the chat so far, which later calls share
    ]
)

# Until its mask step, a block of gathered rows has this column: true where a text is as this run masked it.
IS_AS_MASKED = "is_as_masked"

# Rows that are ordered by a time of day have one more column: how much their `order` grows in a day.
DAY_LENGTH = "day_length"

# Turns that their own records rate have one more column, of `Rating`s.
RATING = "rating"

# The chosen replies of preference records have one more column: a list of the turns of the rejected side.
REJECTED = "rejected"
REJECTED_TURN = pa.struct(
    [("role", pa.int8())]
    + [(name, pa.string()) for name in ("speaker", "name", "text", "reasoning", "calls", "call_id")]
)

# Where a source has feedback, merged turns have a column that lists the keys of their later utterances.
MERGED_KEYS = "merged_keys"
# Its conversations list all the keys that they were read with, since a step may drop a corrected reply.
READ_KEYS = "read_keys"

# A field that the config asks for is one more LABEL column of the turns, under this prefix.
FIELD_PREFIX = "field:"
# The columns that hold what a turn says.
TEXT_COLUMNS = ("text", "reasoning", "calls")


BLOCK_BITS = 16


class Place(NamedTuple):
    """Where a block stands in reading order."""

    part: int = 0
    block: int = 0
    is_last: bool = True  # of its part
    part_name: str = ""  # follows from the part's content

    @property
    def number(self) -> int:
        """Both numbers in one, which orders the blocks of a commit."""
        return (self.part << BLOCK_BITS) + self.block


class Block:
    """An element that is too large to be pickled just to learn its size."""


@dataclass(frozen=True)
class Conversations(Block):
    """Conversations, and all their turns end to end. Before merging, each utterance is a turn."""

    conversations: pa.Table
    turns: pa.Table
    source: str = ""
    ledger: Ledger = field(default_factory=Ledger)
    place: Place = field(default_factory=Place)
    origin: "Source | None" = None  # the source's settings, for the stages that apply them
    steps: "tuple[StepRecord, ...]" = ()  # those that it has been through
    steps_done: int = 0  # in a rebuild, how many it had been through when it was stored
    masked_by: tuple[str, ...] = ()  # the checksums of the steps that have masked its text as rows
    passed_as: tuple[str, ...] = ()  # its keys in `traced`, each time it came out of a user's own transforms
    stands_for: tuple[str, ...] = ()  # the keys of the block that did not, where this one has its ledger

    @classmethod
    def empty(cls, **about: Any) -> Self:
        """A block that carries nothing but its ledger and place."""
        return cls(CONVERSATION_SCHEMA.empty_table(), TURN_SCHEMA.empty_table(), **about)

    def about(self, **changes: Any) -> dict[str, Any]:
        """All but the tables, for a stage that makes a block of another type."""
        return {each.name: getattr(self, each.name) for each in fields(Conversations)[2:]} | changes

    @property
    def fields(self) -> list[str]:
        """The names of the fields that were read beside the turns."""
        names = self.turns.column_names
        return [name.removeprefix(FIELD_PREFIX) for name in names if name.startswith(FIELD_PREFIX)]

    def __len__(self) -> int:
        return int(self.conversations.num_rows)

    @cached_property
    def offsets(self) -> Ints:
        """The first turn of each conversation, and then the number of turns."""
        return offsets_of(values(self.conversations["size"]))

    @cached_property
    def owner(self) -> Ints:
        """The conversation of each turn."""
        return owners(self.offsets)

    @cached_property
    def position(self) -> Ints:
        """The place of each turn in its conversation, from 0."""
        return np.arange(len(self.owner)) - self.offsets[self.owner]

    def per_turn(self, name: str) -> NDArray[Any]:
        return _filled(self.turns[name])

    def per_conversation(self, name: str) -> NDArray[Any]:
        return _filled(self.conversations[name])

    def origins(self, turns: Ints) -> pa.Table:
        """The `id`, `shard` and `record` of some turns: their own call's, or else their conversation's."""
        names = ["id", "shard", "record"]
        heads = self.conversations.select(names)
        if "record" not in self.turns.column_names:
            return heads.take(self.owner[turns])
        has_call = values(self.turns["record"].is_valid())[turns]
        both = stacked([heads, self.turns.select(names)])
        return both.take(np.where(has_call, len(heads) + turns, self.owner[turns]))

    def select(self, chosen: Flags) -> Self:
        """The chosen conversations. The caller accounts for the others."""
        if chosen.all():
            return self
        return replace(
            self, conversations=self.conversations.filter(chosen), turns=self.turns.filter(chosen[self.owner])
        )


@dataclass(frozen=True)
class Turns(Conversations):
    """Conversations whose turns are trimmed and merged, and counted so. None is empty."""


@dataclass(frozen=True)
class Rows(Block):
    """Utterances in file order, with the columns of ROW_SCHEMA and of the turns."""

    table: pa.Table
    source: str = ""
    ledger: Ledger = field(default_factory=Ledger)
    place: Place = field(default_factory=Place)


def has_calls(block: object) -> bool:
    """Whether this is a block with logged calls that are yet to be joined into chats."""
    return isinstance(block, Conversations) and IS_RESENT in block.turns.column_names


def logged_ratings(turns: pa.Table) -> NDArray[np.int8]:
    """The `Rating` that each turn was read with."""
    return _filled(turns[RATING]) if RATING in turns.column_names else np.zeros(len(turns), np.int8)


def table_of(schema: pa.Schema, columns: Mapping[str, Any], rows: int) -> pa.Table:
    """A table of `schema`, null where `columns` has nothing, and then the other `columns` as they are."""
    known = {
        each.name: _as_array(columns[each.name], each.type)
        if each.name in columns
        else pa.nulls(rows, each.type)
        for each in schema
    }
    return pa.table(known | {name: column for name, column in columns.items() if name not in known})


def with_columns(table: pa.Table, **columns: Any) -> pa.Table:
    """The table with these columns added or replaced."""
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)


def labels(codes: NDArray[Any], names: Sequence[str], is_null: Flags | None = None) -> pa.Array:
    """A LABEL column in which each code stands for one of the names."""
    return pa.DictionaryArray.from_arrays(
        codes.astype(np.int32, copy=False), pa.array(names, pa.string()), mask=is_null
    )


def label_codes(column: pa.Array | pa.ChunkedArray) -> tuple[NDArray[np.int32], list[str]]:
    """The reverse of `labels`, with -1 for null."""
    array = whole(column)
    return values(array.indices.fill_null(-1)), array.dictionary.to_pylist()


def without_unused_labels(column: pa.Array) -> pa.Array:
    """A dictionary column with just the values that it uses, in order of use.

    Otherwise it would carry those of rows that were filtered out, and its bytes would depend on its past.
    """
    if not pa.types.is_dictionary(column.type):
        return column
    used = column.indices.dictionary_encode()
    return pa.DictionaryArray.from_arrays(used.indices, column.dictionary.take(used.dictionary), safe=False)


def stacked(tables: Sequence[pa.Table]) -> pa.Table:
    """The tables end to end, with null where one lacks a column."""
    return pa.concat_tables(tables, promote_options="default").combine_chunks()


def _as_array(column: Any, kind: pa.DataType) -> pa.Array:
    array = whole(column) if isinstance(column, pa.Array | pa.ChunkedArray) else pa.array(column, kind)
    return array if array.type == kind else array.cast(kind)


def _filled(column: pa.ChunkedArray) -> NDArray[Any]:
    """A column of numbers or flags, in which null reads as zero."""
    if column.null_count == len(column):
        return np.zeros(len(column), column.type.to_pandas_dtype())
    return values(column.fill_null(pa.scalar(0).cast(column.type)) if column.null_count else column)
