"""Messages between their acknowledgement and their landing. A journal keeps them through a crash."""

import sqlite3
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat

import msgspec

from turnmill.config import Source
from turnmill.config.stream import Release
from turnmill.core.errors import TurnmillError
from turnmill.sources.streaming.held_conversations import HeldConversations
from turnmill.sources.streaming.landing import GrowingShard
from turnmill.sources.streaming.messages import Message, MessageReader
from turnmill.sources.streaming.watermark import Watermark
from turnmill.storage.files import Files, join

# Hidden, so that it is never taken for shards.
JOURNAL = ".held"
_JOURNAL_FILES = 100
# Past this, messages wait in the subscription. In memory they take about four times as much.
_MAX_READY_BYTES = 32 << 20
_JOURNAL_FILE_BYTES = 4 << 20
# A backlog seldom pauses for longer. Beam's own reader on other runners waits as long.
_QUIET_SECONDS = 60.0


class Inbox:
    """One thread receives, and another lands."""

    def __init__(self, source: Source, release: Release, files: Files) -> None:
        self._source, self._files = source, files
        self._reader, self._shard = MessageReader(source, release), GrowingShard(source, files)
        self._holding = HeldConversations(release)
        self._ready: list[Message] = []
        self._ready_bytes = 0
        self._journal: dict[str, int] = {}  # the size of each file
        self._watermark = Watermark(min(_QUIET_SECONDS, release.idle_seconds, 4 * release.grace_seconds))
        self._lock = threading.Lock()
        self._recover()

    @property
    def awaits_landing(self) -> bool:
        return self._ready_bytes > _MAX_READY_BYTES

    @property
    def held(self) -> int:
        """The conversations that are not released yet."""
        return self._holding.conversations

    def receive(self, bodies: Sequence[bytes], seconds: float, published: Sequence[float] = ()) -> None:
        """Take what one pull gave in `seconds`. On return it is on disk, and may be acknowledged.

        `published` has each message's publish time, and is by default the present.
        """
        with self._locked():
            if bodies:
                self._write(bodies)
            published = published or [self._watermark.now + seconds] * len(bodies)
            self._watermark.observe(published, seconds)
            self._route(bodies, published)
            self._release()

    def land(self) -> list[Message]:
        """Write what is released as shards, and return the unusable messages among it."""
        with self._locked():
            self._release()
            if not self._ready:
                return []
            self._shard.add(self._ready)
            landed, self._ready, self._ready_bytes = self._ready, [], 0
            # Compacting writes all that is held, so it waits for more the more that is.
            held, files = self._holding.size, len(self._journal) - _JOURNAL_FILES
            if sum(self._journal.values()) > 2 * held or files * (_JOURNAL_FILE_BYTES >> 4) > held:
                self._compact()
        return [message for message in landed if message.kind == "unusable"]

    def close(self) -> None:
        """Leave only the unreleased messages in the journal, so that the next start repeats none."""
        self.land()
        with self._locked():
            self._compact()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except sqlite3.OperationalError as error:
                raise TurnmillError(
                    f"Cannot keep unfinished conversations in a temporary file: {error}. Free some space, or "
                    "name another folder in TMPDIR."
                ) from error

    def _route(self, bodies: Iterable[bytes], published: Iterable[float]) -> None:
        for message, at in zip(map(self._reader.read, bodies), published, strict=False):
            if message.conversation:
                self._holding.add(message, at)
            else:
                self._make_ready([message])

    def _release(self) -> None:
        while not self.awaits_landing and (due := self._holding.release(self._watermark.time)) is not None:
            self._make_ready(due)

    def _make_ready(self, messages: Sequence[Message]) -> None:
        self._ready += messages
        self._ready_bytes += sum(len(message.line) for message in messages)

    def _write(self, bodies: Sequence[bytes]) -> None:
        path = join(self._source.path[0], JOURNAL, f"{time.time_ns()}-{uuid.uuid4().hex}.msgpack")
        self._files.write(path, msgspec.msgpack.encode(bodies))
        self._journal[path] = sum(map(len, bodies))

    def _compact(self) -> None:
        older, lines, size = list(self._journal), [], 0
        for line in self._holding.lines():
            lines.append(line)
            if (size := size + len(line)) >= _JOURNAL_FILE_BYTES:
                self._write(lines)
                lines, size = [], 0
        if lines:
            self._write(lines)
        self._files.delete(older)
        for path in older:
            del self._journal[path]

    def _recover(self) -> None:
        for path, size, written, *_ in self._files.walk(join(self._source.path[0], JOURNAL)):
            self._journal[path] = size
            # Anything else is a write that was cut short, whose messages were never acknowledged.
            if path.endswith(".msgpack"):
                try:
                    bodies = msgspec.msgpack.decode(self._files.read(path), type=list[bytes])
                except msgspec.DecodeError as error:
                    raise TurnmillError(
                        f"{path} is damaged: {error}. It held messages that had not landed. Restore it, "
                        "or delete it to go on without them."
                    ) from error
                self._watermark.observe([written], 0)  # no message in it was published later
                self._route(bodies, repeat(written))
