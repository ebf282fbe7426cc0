"""Holding a conversation's utterances until it is over. `watch` and the transforms share `HeldState`.

What is released is landed as a shard. A pipeline that has no dataset to look back on assembles it itself.
"""

import pickle
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from turnmill.cleaning.calls import join_alone
from turnmill.cleaning.gather import HISTORY, gather_conversations, stamp_rows
from turnmill.config import Source
from turnmill.config.source import Release
from turnmill.core.arrays import values
from turnmill.core.blocks import Conversations, Earlier, Place, Rows, stacked, with_columns
from turnmill.core.ledger import Ledger
from turnmill.core.limits import MAX_UTTERANCES
from turnmill.sources.streaming.messages import Message, read_messages, unusable

# As encoded. Dataflow takes 80 MB for one value, and a message has up to 10 MB.
MAX_HELD_BYTES = 16 << 20
_FRAME_BYTES = 16
_AT_ONCE = float("-inf")
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE conversations (id TEXT PRIMARY KEY, state BLOB, published REAL, deadline REAL);
    CREATE INDEX by_deadline ON conversations (deadline);
    CREATE TABLE messages (conversation TEXT, message BLOB);
    CREATE INDEX by_conversation ON messages (conversation);
"""


def encoded_size(message: Message) -> int:
    """The bytes that a message takes in a runner's state. A short one takes four times its line."""
    return len(pickle.dumps(message)) + _FRAME_BYTES


class HeldState(NamedTuple):
    """All that the rule needs to know of the messages held for one conversation."""

    places: int = 0  # a bit for each order that has come, where orders count the turns
    is_counted: bool = True
    knows_last: bool = False  # an utterance has said that it ends the conversation
    reaches: int = 0  # the order of an end marker without text, which the utterances lead up to
    has_ended: bool = False
    size: int = 0

    def after(self, message: Message) -> "HeldState":
        state = self._replace(
            has_ended=self.has_ended or message.ends, size=self.size + encoded_size(message)
        )
        if message.order is None:
            return state
        place, fraction = message.order
        is_count = not fraction and 0 <= place <= MAX_UTTERANCES
        if message.kind == "marker":
            return state._replace(reaches=place) if is_count else state
        if not is_count:
            return state._replace(is_counted=False)
        return state._replace(places=self.places | 1 << place, knows_last=self.knows_last or message.ends)

    def wait(self, settings: Release) -> float:
        """The seconds of silence after which the messages are released."""
        if self.size > MAX_HELD_BYTES:
            return 0
        if not self.has_ended or (self.is_counted and self._has_gap(settings.first_order)):
            return settings.idle_seconds
        if self.is_counted and self.knows_last:
            return 0
        # Times show no gap, and a marker without text does not say which utterance is the last.
        return min(settings.grace_seconds, settings.idle_seconds)

    def _has_gap(self, first: int) -> bool:
        filled = self.places | (1 << first) - 1
        return self.places.bit_length() < max(self.reaches, 1) or bool(filled & (filled + 1))


def released(messages: Iterable[Message]) -> list[Message]:
    """The utterances among a conversation's messages, in order. Repeats stay, to be counted when read."""
    utterances = (message for message in messages if message.kind == "utterance")
    return sorted(utterances, key=lambda message: message.order or (0, 0.0))


class HeldConversations:
    """The unreleased conversations of one process, on disk because a backlog can be any size.

    It is for one thread at a time, and keeps nothing through a crash: the inbox's journal does.
    """

    def __init__(self, settings: Release) -> None:
        self._settings = settings
        # With no name, SQLite makes a temporary file, which it removes however the process ends.
        self._database = sqlite3.connect("", check_same_thread=False, isolation_level=None)
        self._database.executescript(_SCHEMA)
        self.conversations = self.size = 0

    def add(self, message: Message, published: float) -> None:
        run, name = self._database.execute, message.conversation
        row = run("SELECT state, published FROM conversations WHERE id = ?", [name]).fetchone()
        state = (pickle.loads(row[0]) if row else HeldState()).after(message)
        published = max(published, row[1]) if row else published
        deadline = published + wait if (wait := state.wait(self._settings)) else _AT_ONCE
        run("INSERT INTO messages VALUES (?, ?)", [name, pickle.dumps(message)])
        run(
            "REPLACE INTO conversations VALUES (?, ?, ?, ?)", [name, pickle.dumps(state), published, deadline]
        )
        self.conversations += row is None
        self.size += len(message.line)

    def release(self, watermark: float) -> list[Message] | None:
        """Forget one conversation that is due, and return its utterances. None if none is."""
        run = self._database.execute
        row = run(
            "SELECT id FROM conversations WHERE deadline <= ? ORDER BY deadline", [watermark]
        ).fetchone()
        if row is None:
            return None
        messages = [
            pickle.loads(each) for (each,) in run("SELECT message FROM messages WHERE conversation = ?", row)
        ]
        run("DELETE FROM messages WHERE conversation = ?", row)
        run("DELETE FROM conversations WHERE id = ?", row)
        self.conversations -= 1
        self.size -= sum(len(message.line) for message in messages)
        return released(messages)

    def lines(self) -> Iterator[bytes]:
        return (pickle.loads(each).line for (each,) in self._database.execute("SELECT message FROM messages"))


def read_whole_messages(messages: Sequence[Message], source: Source) -> Iterator[Conversations]:
    """The blocks of messages that wait for no other. Unusable ones are rejects in their ledgers."""
    for block in read_messages(messages, source):
        if isinstance(block, Conversations):
            yield join_alone(replace(block, origin=source))


def new_in(release: Sequence[Message], earlier: Sequence[Sequence[Message]]) -> list[Message]:
    known = {message.line for messages in earlier for message in messages}
    return [message for message in release if message.line not in known]


def refused(release: Sequence[Message], earlier: Sequence[Sequence[Message]]) -> list[Message]:
    """All of the release as rejects, if its conversation has outgrown a runner's state."""
    if sum(len(message.line) for messages in earlier for message in messages) <= MAX_HELD_BYTES:
        return []
    problem = f"its conversation has more than {MAX_HELD_BYTES >> 20} MB, the limit for AssembleConversations"
    return [unusable(message.line, problem) for message in release]


def assemble_release(releases: Sequence[Sequence[Message]], source: Source) -> Conversations:
    """What the last of a conversation's releases adds, after the turns of the earlier ones.

    Each release stands for a commit, so repeated and late utterances fare as they do in a dataset.
    """
    tables, ledger = [], Ledger()
    for number, messages in enumerate(releases):
        ledger = Ledger()
        for place, block in enumerate(read_messages(messages, source)):
            ledger += block.ledger
            if isinstance(block, Rows) and len(block.table):
                tables.append(stamp_rows(replace(block, place=Place(block=place)), source, number))
    if tables:
        rows = stacked(tables)
        history = np.zeros(1, HISTORY)
        history["identity"], history["earlier"] = values(rows["identity"])[0], Earlier.ADMITTED
        block = gather_conversations(rows, history, source, len(releases) - 1, is_stream=True)
        return replace(_split_by_id(block), ledger=ledger + block.ledger)
    return Conversations.empty(source=source.name, ledger=ledger, origin=source)


def _split_by_id(block: Conversations) -> Conversations:
    """A hash of its content would move a conversation to another split as it grows."""
    table = block.conversations
    undecided = pa.nulls(len(table), pa.bool_())
    return replace(block, conversations=with_columns(table, family=table["id"], validation=undecided))
