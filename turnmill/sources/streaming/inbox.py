"""Messages on their way from a Pub/Sub subscription into JSON Lines shards, which a commit reads.

Beam's local reader acknowledges a message before it is processed, so a crash there would lose it. Here a
journal has each message before it is acknowledged.
"""

import sqlite3
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import repeat
from typing import Any, NamedTuple

import msgspec

from turnmill.config import Source
from turnmill.config.source import Release
from turnmill.core.errors import TurnmillError, UsageError, disk_error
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
# The most that one pull returns. Their ids stay below the 512 kB of one acknowledgement.
_MESSAGES_A_PULL = 1000
# What a cancelled pull had leased comes again only after its deadline, so pulls are rarely cut short.
_PULL_SECONDS = 90
_ACKNOWLEDGE_SECONDS = 10
_LONGEST_PAUSE = 30.0
_FULL_PAUSE = 0.25
# A pull that times out may have hung, so it is weak evidence of silence.
_TIMED_OUT_COUNTS_AS = 10.0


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


def require_pubsub() -> Any:
    try:
        from google.cloud import pubsub_v1  # type: ignore[import-untyped]
    except ImportError:
        raise UsageError(
            "A pubsub source needs Turnmill's gcp extra. In the checkout, run: pip install '.[gcp]'"
        ) from None
    return pubsub_v1


@contextmanager
def pulling(name: str, inbox: Inbox, warn: Callable[[str], None]) -> Iterator["Subscription"]:
    subscription = Subscription(name, inbox, warn)
    thread = threading.Thread(target=subscription.pull, name="turnmill-pull", daemon=True)
    try:
        thread.start()
        yield subscription
    finally:
        subscription.close()
        if thread.is_alive():
            thread.join()


class Subscription:
    def __init__(self, name: str, inbox: Inbox, warn: Callable[[str], None]) -> None:
        self._name, self._inbox, self._warn = name, inbox, warn
        pubsub = require_pubsub()
        from google.auth.exceptions import GoogleAuthError

        try:
            self._client = pubsub.SubscriberClient()
        except GoogleAuthError as error:
            raise TurnmillError(
                f"There are no Google credentials for {name}. Run `gcloud auth application-default login`."
            ) from error
        self._closing = threading.Event()
        self._storing = threading.Lock()
        self._failure: Exception | None = None

    def check(self) -> None:
        """Raise what has ended the pulling, if anything has."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._closing.set()
        with self._storing:
            self._client.close()

    def pull(self) -> None:
        pause = 0.0
        while not self._closing.wait(pause or _FULL_PAUSE * self._inbox.awaits_landing):
            try:
                if not self._inbox.awaits_landing:
                    self._pull_once()
                pause = 0.0
            except Exception as error:
                if self._closing.is_set():
                    return
                if (problem := self._transient_problem(error)) is None:
                    return
                if not pause:
                    self._warn(f"{problem} Trying again. The messages wait in the subscription.")
                pause = min(2 * pause or 0.5, _LONGEST_PAUSE)

    def _pull_once(self) -> None:
        from google.api_core.exceptions import DeadlineExceeded, GoogleAPICallError

        start = time.monotonic()
        try:
            received = self._client.pull(
                subscription=self._name, max_messages=_MESSAGES_A_PULL, retry=None, timeout=_PULL_SECONDS
            ).received_messages
            seconds = time.monotonic() - start
        except DeadlineExceeded:
            received, seconds = [], min(time.monotonic() - start, _TIMED_OUT_COUNTS_AS)
        with self._storing:
            if self._closing.is_set():
                return
            published = [each.message.publish_time.timestamp() for each in received]
            self._inbox.receive([each.message.data for each in received], seconds, published)
            if not received:
                return
            # The messages then come again, which does no harm.
            with suppress(GoogleAPICallError):
                self._client.acknowledge(
                    subscription=self._name,
                    ack_ids=[each.ack_id for each in received],
                    retry=None,
                    timeout=_ACKNOWLEDGE_SECONDS,
                )

    def _transient_problem(self, error: Exception) -> str | None:
        """What to say of a failure that may pass. Any other is kept for `check`."""
        from google.api_core import exceptions

        match error:
            case exceptions.NotFound():
                self._failure = UsageError(
                    f"There is no subscription {self._name}. Create it, or correct the name."
                )
            case exceptions.PermissionDenied() | exceptions.Unauthenticated():
                self._failure = TurnmillError(
                    f"Access to {self._name} was denied. Run `gcloud auth application-default login`, "
                    "or give the account Pub/Sub Subscriber there."
                )
            case exceptions.FailedPrecondition() | exceptions.InvalidArgument():
                self._failure = TurnmillError(f"{self._name} cannot be pulled: {error.message}")
            case exceptions.GoogleAPICallError():
                return f"{self._name} could not be reached: {error.message}."
            case OSError():
                return str(disk_error(error))
            case TurnmillError():
                return str(error)
            case _:
                self._failure = error
        return None
