"""Holding utterances in a runner's state until their conversation is released."""

import time
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
import xxhash
from apache_beam.coders import PickleCoder
from apache_beam.transforms.timeutil import TimeDomain
from apache_beam.transforms.userstate import BagStateSpec, ReadModifyWriteStateSpec, TimerSpec, on_timer
from apache_beam.utils.timestamp import Timestamp

from turnmill.config import Source
from turnmill.config.source import Release
from turnmill.sources.streaming.messages import MessageReader, body_of
from turnmill.sources.streaming.release import HeldState, released
from turnmill.transforms._common import record_metrics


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
