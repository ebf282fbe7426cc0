"""From users' own records to blocks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import apache_beam as beam
import xxhash
from apache_beam.utils.windowed_value import WindowedValue

from turnmill.cleaning.steps import apply_on_read
from turnmill.config import Source
from turnmill.config.steps import StepRecord
from turnmill.core import tuning
from turnmill.core.blocks import Block, Conversations, Rows
from turnmill.core.errors import UsageError
from turnmill.reading import read_records
from turnmill.reading.deciding import decided_by_records
from turnmill.reading.detection.decision import SAMPLE_RECORDS
from turnmill.sources.parts import placed
from turnmill.transforms._common import flat_map, in_one_window, map_each, record_metrics
from turnmill.transforms._exchange import Exchange
from turnmill.transforms._gather import OrderRows, assemble, rows_apart

RECORDS = "records"  # the name of their source, and of their shard
_RECORDS_AT_ONCE = 2000
# Whatever was done to the records before is out of sight, so no config can repeat it.
_UPSTREAM = (StepRecord("a pipeline's own records", ""),)

Hashed = tuple[int, int, Any]  # a record's hash, its size, and itself


class ReadRecords(beam.PTransform):
    """In: records. Out: `Conversations` blocks; of unbounded records, one for each bundle and window.

    A PCollection has no order, so bounded records are read in the order of their hashes, on any runner.
    """

    def __init__(self, source: Source) -> None:
        super().__init__()
        self._source = source

    def expand(self, records: beam.PCollection) -> beam.PCollection:
        source, sources = self._source, {self._source.name: self._source}
        if not records.is_bounded:
            read = flat_map(_read_whole_conversations, source).with_output_types(Conversations)
            return records | "Batch" >> beam.ParDo(BatchInWindows()) | "Read" >> read
        hashed = in_one_window(records) | "Hash" >> map_each(_hashed)
        weight = beam.pvalue.AsSingleton(
            hashed | "Size" >> map_each(itemgetter(1)) | "Weigh" >> beam.CombineGlobally(sum)
        )
        decided = beam.pvalue.AsSingleton(
            hashed
            | "First records" >> beam.combiners.Top.Of(SAMPLE_RECORDS, key=itemgetter(0), reverse=True)
            | "Decide" >> map_each(_decided, source)
        )
        blocks = (
            hashed
            | "Choose part" >> map_each(_keyed_by_part, weight).with_output_types(tuple[int, Any])
            | "By part" >> beam.GroupByKey()
            | "Read"
            >> flat_map(_read_in_order, decided, weight)
            .with_output_types(Block)
            .with_outputs("rows", main="whole")
        )
        blocks.rows.element_type, blocks.whole.element_type = Block, Conversations
        gathered = (
            {"rows": blocks.rows | OrderRows(sources, commit=1, store=None)}
            | "By block" >> Exchange(None)
            | "Assemble" >> map_each(assemble, sources).with_output_types(Conversations)
        )
        return (
            (blocks.whole, gathered)
            | beam.Flatten()
            | "Note records" >> map_each(_noted).with_output_types(Conversations)
        )


class BatchInWindows(beam.DoFn):
    """`beam.BatchElements` would move each batch to the end of its window, which for a stream is never."""

    def start_bundle(self) -> None:
        self._batches: dict[Any, list[Any]] = defaultdict(list)

    def process(self, record, timestamp=beam.DoFn.TimestampParam, window=beam.DoFn.WindowParam):  # type: ignore[no-untyped-def]
        self._batches[window].append((timestamp, record))
        if len(self._batches[window]) >= _RECORDS_AT_ONCE:
            yield self._take(window)

    def finish_bundle(self) -> Iterator[WindowedValue]:
        yield from map(self._take, list(self._batches))

    def _take(self, window: Any) -> WindowedValue:
        timestamps, records = zip(*self._batches.pop(window), strict=True)
        return WindowedValue(records, max(timestamps), [window])


def _hashed(record: Any) -> Hashed:
    text = ascii(record).encode()
    return xxhash.xxh3_64_intdigest(text) >> 1, len(text), record


def _decided(first: list[Hashed], source: Source) -> Source:
    return decided_by_records(source, [record for _, _, record in first], RECORDS)


def _keyed_by_part(hashed: Hashed, weight: int) -> tuple[int, Any]:
    return hashed[0] * (weight // tuning.PART_BYTES + 1) >> 63, hashed


def _read_in_order(part: tuple[int, Iterable[Hashed]], source: Source, weight: int) -> Iterator[Any]:
    number, hashed = part
    records = [record for _, _, record in sorted(hashed, key=itemgetter(0))]
    return rows_apart(_read(records, source, number), {source.name: source}, weight)


def _read(records: Sequence[Any], source: Source, part: int = 0) -> Iterator[Conversations | Rows]:
    for block in placed(read_records(records, source, source.wanted, RECORDS), source, part):
        record_metrics(block.ledger.counts)
        yield apply_on_read(block, source.steps)


def _noted(block: Conversations) -> Conversations:
    return replace(block, steps=_UPSTREAM)


def _read_whole_conversations(records: tuple[Any, ...], source: Source) -> Iterator[Conversations]:
    for block in _read(records, source):
        if isinstance(block, Rows):
            raise UsageError(
                "These records are single utterances. In a stream, apply AssembleConversations first."
            )
        yield block
