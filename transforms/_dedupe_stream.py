"""`DedupeEpisodes` on an unbounded PCollection: a cell of state for each fingerprint, for the job's life."""

import uuid
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam.coders import PickleCoder, VarIntCoder
from apache_beam.transforms.userstate import BagStateSpec, ReadModifyWriteStateSpec

from turnmill.episodes.block import Episodes
from turnmill.streaming.dedupe import fingerprints, require_streamable, without_duplicates
from turnmill.transforms._steps import flat_step, record_metrics


class DedupeStream(beam.PTransform):
    """Only fingerprints are shuffled by value. Each block waits in one place for its verdicts."""

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        # A streaming job retries a failure for ever, so refuse before it starts.
        require_streamable(_settings_upstream(blocks))
        entered = (
            blocks
            | "One window" >> beam.WindowInto(beam.window.GlobalWindows())
            | "Claim" >> flat_step(_enter).with_outputs("blocks", main="claims")
        )
        entered.claims.element_type = entered.blocks.element_type = beam.typehints.KV[bytes, Any]
        verdicts = entered.claims | "Judge" >> beam.ParDo(_Judge()).with_output_types(tuple[bytes, Any])
        settled = (
            (entered.blocks, verdicts)
            | beam.Flatten()
            | "Settle" >> beam.ParDo(_Settle()).with_output_types(Episodes)
        )
        # Overlapping windows would copy each episode again.
        if blocks.windowing.is_default() or isinstance(blocks.windowing.windowfn, beam.window.SlidingWindows):
            return settled
        return settled | "Windows as before" >> beam.WindowInto(blocks.windowing)


def _settings_upstream(blocks: beam.PCollection) -> Iterator[object]:
    """What the steps that made the blocks were given."""
    seen, waiting = set(), [blocks.producer]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield from getattr(node.transform, "args", ())
            waiting += [getattr(each, "producer", None) for each in node.inputs]


def _enter(block: Episodes) -> Iterator[Any]:
    ticket, (firsts, rivals) = uuid.uuid4().bytes, fingerprints(block)
    yield beam.pvalue.TaggedOutput("blocks", (ticket, (block, len(firsts), rivals)))
    yield from ((fingerprint, (ticket, row, block.source)) for fingerprint, row in firsts.items())


class _Judge(beam.DoFn):
    FIRST_SOURCE = ReadModifyWriteStateSpec("first_source", PickleCoder())

    def process(self, claim, first_source=beam.DoFn.StateParam(FIRST_SOURCE)):  # type: ignore[no-untyped-def]
        ticket, row, source = claim[1]
        if (rival := first_source.read()) is None:
            first_source.write(source)
        yield ticket, (row, rival)


class _Settle(beam.DoFn):
    BLOCK = BagStateSpec("block", PickleCoder())
    RIVALS = BagStateSpec("rivals", PickleCoder())
    # The verdicts still to come. It is negative while they are ahead of their block.
    AWAITED = ReadModifyWriteStateSpec("awaited", VarIntCoder())

    def process(  # type: ignore[no-untyped-def]
        self,
        element,
        waiting=beam.DoFn.StateParam(BLOCK),
        rivals=beam.DoFn.StateParam(RIVALS),
        awaited=beam.DoFn.StateParam(AWAITED),
    ):
        match element[1]:
            case (Episodes() as block, claims, own_rivals):
                waiting.add((block, own_rivals))
            case (row, rival):
                claims = -1
                if rival is not None:
                    rivals.add((row, rival))
        if left := (awaited.read() or 0) + claims:
            awaited.write(left)
            return
        ((block, own_rivals),) = waiting.read()
        duplicates = own_rivals | dict(rivals.read())
        for state in (waiting, rivals, awaited):
            state.clear()
        record_metrics({"duplicate": len(duplicates)})
        yield without_duplicates(block, duplicates)
