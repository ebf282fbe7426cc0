"""Messages from their acknowledgement until they land as JSON Lines shards, which a commit reads.

A journal keeps them through a crash.
"""

import sqlite3
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from typing import NamedTuple

import msgspec

from turnmill.config import Source
from turnmill.config.source import Release
from turnmill.core.errors import TurnmillError
from turnmill.dataset.folder import checksum
from turnmill.sources.streaming.messages import Message, MessageReader, as_file
from turnmill.sources.streaming.release import HeldConversations
from turnmill.storage.files import Files, join

# A file grows by being written again, and each commit checks all of it.
_GROWS_TO_BYTES = 2 << 20
# Hidden, so that it is never taken for shards.
JOURNAL = ".held"
_JOURNAL_FILES = 100
# Past this, messages wait in the subscription. In memory they take about four times as much.
_MAX_READY_BYTES = 32 << 20
_JOURNAL_FILE_BYTES = 4 << 20
# A backlog seldom pauses for longer. Beam's own reader on other runners waits as long.
_QUIET_SECONDS = 60.0


class Landed(NamedTuple):
    name: str
    data: bytes


def named(messages: Sequence[Message], seconds: float) -> Landed:
    """The messages as a shard. Its name sorts by time and follows from the content, so a retry is safe."""
    data = as_file(messages)
    stamp = time.strftime("%Y-%m-%d/%H%M%S", time.gmtime(seconds)) + f"{seconds % 1:.6f}"[2:]
    return Landed(f"{stamp}-{checksum(data)[:16]}.jsonl", data)


def land(shard: Landed, source: Source, files: Files) -> str:
    """Write the shard unless it is there already, and give its path."""
    path = join(source.path[0], shard.name)
    # Cloud Storage allows one write a second to an object.
    if not files.stat(path):
        files.write(path, shard.data)
    return path


class GrowingShard:
    """Lands messages every second or so, without making a file each time. For a folder's only writer."""

    def __init__(self, source: Source, files: Files) -> None:
        self._source, self._files = source, files
        self._last: Landed | None = None

    def add(self, messages: Sequence[Message]) -> None:
        # After a write that failed, nobody knows what the file holds, so it grows no further.
        shard, last, self._last = named(messages, time.time()), self._last, None
        if last:
            shard = Landed(last.name, last.data + shard.data)
        self._files.write(join(self._source.path[0], shard.name), shard.data)
        if len(shard.data) < _GROWS_TO_BYTES:
            self._last = shard


class Watermark:
    """How far a subscription has been read, in publish time.

    This is an estimate, since Pub/Sub delivers in no order and never says that it has nothing more.
    It is the oldest publish time that was delivered in the last `window` seconds of pulling. So it stays back
    for as long as a backlog lasts, and moves on by itself only after a whole window of empty pulls.
    """

    def __init__(self, window: float) -> None:
        self._window = window
        self._pulled_for = 0.0
        self.now = 0.0  # the latest publish time, and the time spent pulling since
        # When a pull ended, and its oldest message. Only those that may yet be the minimum are kept.
        self._oldest: deque[tuple[float, float]] = deque([(0.0, float("-inf"))])

    def observe(self, published: Sequence[float], seconds: float) -> None:
        """A pull that took this long gave messages with these publish times."""
        self._pulled_for += seconds
        self.now = max([self.now + seconds, *published])
        oldest = min(published, default=self.now)
        while self._oldest and self._oldest[-1][1] >= oldest:
            self._oldest.pop()
        self._oldest.append((self._pulled_for, oldest))
        while len(self._oldest) > 1 and self._oldest[0][0] <= self._pulled_for - self._window:
            self._oldest.popleft()

    @property
    def time(self) -> float:
        return self._oldest[0][1]


class Inbox:
    """Holds a source's messages until they land. One thread receives, and another lands."""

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
