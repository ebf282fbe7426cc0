"""From a stream of messages to conversations, or to shards.

Either way, a runner's state holds utterances until their conversation is released.
"""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import apache_beam as beam
import xxhash
from apache_beam.coders import PickleCoder, VarIntCoder
from apache_beam.transforms.timeutil import TimeDomain
from apache_beam.transforms.userstate import BagStateSpec, ReadModifyWriteStateSpec, TimerSpec, on_timer
from apache_beam.transforms.util import ReshufflePerKey
from apache_beam.utils.timestamp import Timestamp

from turnmill.config import Source
from turnmill.config.source import Release
from turnmill.core import tuning
from turnmill.core.blocks import Conversations
from turnmill.core.errors import UsageError
from turnmill.sources.streaming.inbox import Landed, land, named
from turnmill.sources.streaming.messages import Message, MessageReader, body_of
from turnmill.sources.streaming.release import (
    HeldState,
    assemble_release,
    encoded_size,
    new_in,
    read_whole_messages,
    refused,
    released,
)
from turnmill.storage.files import Files
from turnmill.transforms._common import flat_map, record_metrics
from turnmill.transforms._records import BatchInWindows
from turnmill.transforms._upstream import Upstream
from turnmill.transforms.steps import with_own_steps


class AssembleConversations(beam.PTransform):
    """Makes conversations of messages that are whole ones, or utterances out of order and repeated.

    In: JSON as bytes or text, `PubsubMessage`s, dicts or Rows. Out: `Conversations` blocks, in the global
    window. The keywords are `end`, `first_order`, `idle_seconds`, `grace_seconds`, and a source's settings.

    A conversation is released on its end marker or when idle, and stays in state for the job's life. A later
    utterance takes its place and releases it again, with the turns before that place as context only. An
    episode that was made across a gap cannot be taken back: for that, land the messages and `watch` them. A
    conversation is split by its id, so that it keeps its split. Bad messages travel in each block's `ledger`.

    Metrics: whole_messages, utterance_messages, marker_messages, unusable_messages, releases, records,
    records_used, malformed, repeated_rows.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        release = {name: settings.pop(name) for name in Release.model_fields if name in settings}
        self._release = Release.parse(release, "AssembleConversations")
        given = {"path": "messages", "on_clash": "keep_both", **settings}
        self._source = Source.parse(given, "AssembleConversations")

    def expand(self, messages: beam.PCollection) -> beam.PCollection:
        source = self._source
        found = messages | ReleaseMessages(source, self._release)
        whole = (
            found["others"]
            | "Batch" >> beam.ParDo(BatchInWindows())
            | "Read whole" >> flat_map(_read_whole, source).with_output_types(Conversations)
        )
        assembled = found["releases"] | "Assemble" >> beam.ParDo(_Assemble(source)).with_output_types(
            Conversations
        )
        blocks = with_own_steps((whole, assembled) | beam.Flatten(), [source])
        return Upstream((source,)).mark(blocks, Conversations)


class _Assemble(beam.DoFn):
    RELEASES = BagStateSpec("releases", PickleCoder())

    def __init__(self, source: Source) -> None:
        self._source = source

    def process(self, element, releases=beam.DoFn.StateParam(RELEASES)):  # type: ignore[no-untyped-def]
        # A bag has no order.
        earlier = [messages for _, messages in sorted(releases.read(), key=lambda each: each[0])]
        release = element[1]
        if rejects := refused(release, earlier):
            yield from _read_whole(rejects, self._source)
            return
        if new := new_in(release, earlier):
            releases.add((len(earlier), new))
        block = assemble_release([*earlier, release], self._source)
        record_metrics(block.ledger.counts)
        yield block


def _read_whole(messages: Sequence[Message], source: Source) -> Iterator[Conversations]:
    for block in read_whole_messages(messages, source):
        record_metrics(block.ledger.counts)
        yield block


# With the largest release on top, this is still below Dataflow's 80 MB for a value.
_SHARD_BYTES = 8 << 20


class LandMessages(beam.PTransform):
    """Releases conversations as `AssembleConversations` does, and writes them as shards for `watch`.

    In: messages, as there. Out: the path of each shard. `source` is a config's source with `pubsub`. Nothing
    stays in state after its release, since the commit finds a later utterance's context in the dataset.

    Metrics: whole_messages, utterance_messages, marker_messages, unusable_messages, releases, shards.
    """

    def __init__(self, source: Source) -> None:
        super().__init__()
        if source.pubsub is None:
            raise UsageError(f"LandMessages needs a source with `pubsub`, and {source.name!r} has none.")
        self._source, self._pubsub = source, source.pubsub

    def expand(self, messages: beam.PCollection) -> beam.PCollection:
        found = messages | ReleaseMessages(self._source, self._pubsub)
        singles = found["others"] | "Alone" >> beam.Map(_alone).with_output_types(tuple[bytes, Any])
        return (
            (found["releases"], singles)
            | beam.Flatten()
            | "Choose writer" >> beam.Map(_by_writer, self._pubsub.writers).with_output_types(tuple[int, Any])
            | "Fill shards" >> beam.ParDo(_Fill()).with_output_types(tuple[int, Any])
            # A retry could fill shards differently. Past this point their names and bytes are fixed.
            | "Checkpoint" >> ReshufflePerKey()
            | "Write" >> flat_map(_write, self._source).with_output_types(str)
        )


def _alone(message: Message) -> tuple[bytes, list[Message]]:
    return xxhash.xxh3_128_digest(message.line), [message]


def _by_writer(release: tuple[bytes, list[Message]], writers: int) -> tuple[int, list[Message]]:
    """One writer lands all of a conversation, so its later utterances do not overtake its first."""
    key, messages = release
    return int.from_bytes(key) % writers, messages


class _Fill(beam.DoFn):
    """`GroupIntoBatches` counts elements and not bytes, and its real-time timer would hold up a drain."""

    MESSAGES = BagStateSpec("messages", PickleCoder())
    SIZE = ReadModifyWriteStateSpec("size", VarIntCoder())
    DUE = TimerSpec("due", TimeDomain.WATERMARK)

    def process(  # type: ignore[no-untyped-def]
        self,
        element,
        timestamp=beam.DoFn.TimestampParam,
        messages=beam.DoFn.StateParam(MESSAGES),
        size=beam.DoFn.StateParam(SIZE),
        due=beam.DoFn.TimerParam(DUE),
    ):
        writer, release = element
        if not (before := size.read() or 0):
            due.set(deadline_after(tuning.LANDING_SECONDS, timestamp))
        messages.add(release)
        size.write(now := before + sum(map(encoded_size, release)))
        if now >= _SHARD_BYTES:
            due.clear()
            yield from self.cut(writer, messages, size)

    @on_timer(DUE)
    def cut(  # type: ignore[no-untyped-def]
        self,
        writer=beam.DoFn.KeyParam,
        messages=beam.DoFn.StateParam(MESSAGES),
        size=beam.DoFn.StateParam(SIZE),
    ):
        held = [each for release in messages.read() for each in release]
        messages.clear()
        size.clear()
        if held:
            yield writer, named(held, time.time())


def _write(filled: tuple[int, Landed], source: Source) -> Iterator[str]:
    record_metrics({"shards": 1})
    yield land(filled[1], source, Files())


def deadline_after(seconds: float, timestamp: Timestamp) -> Timestamp:
    """For a watermark timer, which waits out a backlog and fires at once on a drain.

    It counts from arrival, or a message with an old timestamp would wait for no other.
    """
    return max(timestamp, Timestamp(time.time())) + seconds


class ReleaseMessages(beam.PTransform):
    """In: messages. Out: `releases`, each a conversation's key and utterances, and the `others`."""

    def __init__(self, source: Source, release: Release) -> None:
        super().__init__()
        self._source, self._release = source, release

    def expand(self, messages: beam.PCollection) -> Any:
        read = (
            messages
            | "One window" >> beam.WindowInto(beam.window.GlobalWindows())
            | "Read" >> beam.ParDo(_Read(self._source, self._release)).with_outputs("held", main="others")
        )
        read.held.element_type = beam.typehints.KV[bytes, Any]
        releases = read.held | "Hold" >> beam.ParDo(_Hold(self._release)).with_output_types(tuple[bytes, Any])
        return {"releases": releases, "others": read.others}


class _Read(beam.DoFn):
    def __init__(self, source: Source, release: Release) -> None:
        self._source, self._release = source, release

    def setup(self) -> None:
        self._reader = MessageReader(self._source, self._release)

    def process(self, element: Any) -> Iterator[Any]:
        message = self._reader.read(body_of(element.data if hasattr(element, "attributes") else element))
        record_metrics({f"{message.kind}_messages": 1})
        if message.conversation:
            # An id can be any length, and Dataflow limits that of a key.
            key = xxhash.xxh3_128_digest(message.conversation.encode())
            yield beam.pvalue.TaggedOutput("held", (key, message))
        else:
            yield message


class _Hold(beam.DoFn):
    HELD = BagStateSpec("held", PickleCoder())
    PROGRESS = ReadModifyWriteStateSpec("progress", PickleCoder())
    DUE = TimerSpec("due", TimeDomain.WATERMARK)

    def __init__(self, release: Release) -> None:
        self._release = release

    def process(  # type: ignore[no-untyped-def]
        self,
        element,
        timestamp=beam.DoFn.TimestampParam,
        held=beam.DoFn.StateParam(HELD),
        progress=beam.DoFn.StateParam(PROGRESS),
        due=beam.DoFn.TimerParam(DUE),
    ):
        key, message = element
        held.add(message)
        progress.write(now := (progress.read() or HeldState()).after(message))
        if wait := now.wait(self._release):
            due.set(deadline_after(wait, timestamp))
        else:
            due.clear()
            yield from self.release(key, held, progress)

    @on_timer(DUE)
    def release(  # type: ignore[no-untyped-def]
        self, key=beam.DoFn.KeyParam, held=beam.DoFn.StateParam(HELD), progress=beam.DoFn.StateParam(PROGRESS)
    ):
        utterances = released(held.read())
        held.clear()
        progress.clear()
        if utterances:
            record_metrics({"releases": 1})
            yield key, utterances
