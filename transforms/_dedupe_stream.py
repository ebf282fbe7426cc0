"""`DedupeEpisodes` on an unbounded PCollection: a cell of state for each fingerprint, for the job's life."""

import uuid
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam.coders import PickleCoder, VarIntCoder
from apache_beam.transforms.userstate import BagStateSpec, ReadModifyWriteStateSpec

from turnmill.episodes.block import Episodes
from turnmill.sources.streaming.dedupe import fingerprints, require_streamable, without_duplicates
from turnmill.transforms._common import flat_map, record_metrics
from turnmill.transforms._upstream import Upstream, in_streams


class DedupeStream(beam.PTransform):
    """Only fingerprints are shuffled by value. Each block waits in one place for the answers."""

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        # A streaming job retries a failure for ever, so refuse before it starts.
        own = Upstream.of(blocks)
        for upstream in in_streams(blocks.pipeline) if own.sources is None else [own]:
            require_streamable([*(upstream.sources or ()), upstream.episodes, upstream.split])
        sent = (
            blocks
            | "One window" >> beam.WindowInto(beam.window.GlobalWindows())
            | "Send keys" >> flat_map(_send_keys).with_outputs("blocks", main="keys")
        )
        sent.keys.element_type = sent.blocks.element_type = beam.typehints.KV[bytes, Any]
        answers = sent.keys | "Compare" >> beam.ParDo(_FirstSeen()).with_output_types(tuple[bytes, Any])
        deduped = (
            (sent.blocks, answers)
            | beam.Flatten()
            | "Drop" >> beam.ParDo(_DropDuplicates()).with_output_types(Episodes)
        )
        # Overlapping windows would copy each episode again.
        if blocks.windowing.is_default() or isinstance(blocks.windowing.windowfn, beam.window.SlidingWindows):
            return deduped
        return deduped | "Windows as before" >> beam.WindowInto(blocks.windowing)


def _send_keys(block: Episodes) -> Iterator[Any]:
    ticket, (firsts, duplicate_of) = uuid.uuid4().bytes, fingerprints(block)
    yield beam.pvalue.TaggedOutput("blocks", (ticket, (block, len(firsts), duplicate_of)))
    yield from ((fingerprint, (ticket, turn, block.source)) for fingerprint, turn in firsts.items())


class _FirstSeen(beam.DoFn):
    FIRST_SOURCE = ReadModifyWriteStateSpec("first_source", PickleCoder())

    def process(self, key, first_source=beam.DoFn.StateParam(FIRST_SOURCE)):  # type: ignore[no-untyped-def]
        ticket, turn, source = key[1]
        if (source_seen := first_source.read()) is None:
            first_source.write(source)
        yield ticket, (turn, source_seen)


class _DropDuplicates(beam.DoFn):
    BLOCK = BagStateSpec("block", PickleCoder())
    DUPLICATES = BagStateSpec("duplicate_of", PickleCoder())
    # The answers still to come. It is negative while they are ahead of their block.
    AWAITED = ReadModifyWriteStateSpec("awaited", VarIntCoder())

    def process(  # type: ignore[no-untyped-def]
        self,
        element,
        waiting=beam.DoFn.StateParam(BLOCK),
        duplicate_of=beam.DoFn.StateParam(DUPLICATES),
        awaited=beam.DoFn.StateParam(AWAITED),
    ):
        match element[1]:
            case (Episodes() as block, keys, own_duplicates):
                waiting.add((block, own_duplicates))
            case (turn, source_seen):
                keys = -1
                if source_seen is not None:
                    duplicate_of.add((turn, source_seen))
        if left := (awaited.read() or 0) + keys:
            awaited.write(left)
            return
        ((block, own_duplicates),) = waiting.read()
        duplicates = own_duplicates | dict(duplicate_of.read())
        for state in (waiting, duplicate_of, awaited):
            state.clear()
        record_metrics({"duplicate": len(duplicates)})
        yield without_duplicates(block, duplicates)
