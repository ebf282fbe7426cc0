"""From a stream of messages to conversations."""

from collections.abc import Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.coders import PickleCoder
from apache_beam.transforms.userstate import BagStateSpec

from turnmill.config import Source
from turnmill.config.source import Release
from turnmill.core.blocks import Conversations
from turnmill.sources.streaming.assembly import assemble_release, new_in, read_whole_messages, refused
from turnmill.sources.streaming.messages import Message
from turnmill.transforms._common import flat_map, record_metrics
from turnmill.transforms._records import BatchInWindows
from turnmill.transforms._release import ReleaseMessages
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
