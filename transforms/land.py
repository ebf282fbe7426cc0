"""From a stream of messages to shards."""

import time
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
import xxhash
from apache_beam.coders import PickleCoder, VarIntCoder
from apache_beam.transforms.timeutil import TimeDomain
from apache_beam.transforms.userstate import BagStateSpec, ReadModifyWriteStateSpec, TimerSpec, on_timer
from apache_beam.transforms.util import ReshufflePerKey

from turnmill.config import Source
from turnmill.core import tuning
from turnmill.core.errors import UsageError
from turnmill.sources.streaming.inbox import Landed, land, named
from turnmill.sources.streaming.messages import Message
from turnmill.sources.streaming.release import encoded_size
from turnmill.storage.files import Files
from turnmill.transforms._common import flat_map, record_metrics
from turnmill.transforms._release import ReleaseMessages, deadline_after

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
