"""The unreleased conversations of one process. A backlog can be any size, so they lie on disk."""

import pickle
import sqlite3
from collections.abc import Iterator

from turnmill.config.stream import Release
from turnmill.sources.streaming.messages import Message
from turnmill.sources.streaming.release import HeldState, released

_AT_ONCE = float("-inf")
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE conversations (id TEXT PRIMARY KEY, state BLOB, published REAL, deadline REAL);
    CREATE INDEX by_deadline ON conversations (deadline);
    CREATE TABLE messages (conversation TEXT, message BLOB);
    CREATE INDEX by_conversation ON messages (conversation);
"""


class HeldConversations:
    """For one thread at a time. It keeps nothing through a crash: the inbox's journal does."""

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
