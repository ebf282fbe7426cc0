"""From users' own records to blocks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsDict, AsSingleton, TaggedOutput
from apache_beam.utils.windowed_value import WindowedValue

from turnmill.cleaning.steps import apply_on_read
from turnmill.commit.transaction import Transaction
from turnmill.config import Source
from turnmill.core.blocks import Block, Conversations, Rows
from turnmill.core.errors import UsageError
from turnmill.dataset.recipe import OWN_RECORDS
from turnmill.reading import read_records
from turnmill.reading.detection.decision import SAMPLE_RECORDS
from turnmill.sources.part_reader import PartReader
from turnmill.sources.parts import placed
from turnmill.sources.records import RECORDS, Hashed, RecordParts, SeenRange, hashed
from turnmill.storage.files import Files
from turnmill.transforms._common import flat_map, in_one_window, map_each, record_metrics
from turnmill.transforms._gather import OrderRows, rows_apart
from turnmill.transforms._shards import MakeBlocks, MeetEarlierRows, staged_rows

_RECORDS_AT_ONCE = 2000

# A part's number and its records. None stands among them so that a part with no record is read too.
_Part = tuple[int, Iterable[Hashed | None]]


class ReadRecords(beam.PTransform):
    """In: records. Out: `Conversations` blocks; of unbounded records, one for each bundle and window."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self._source = source

    def expand(self, records: beam.PCollection) -> beam.PCollection:
        source, sources = self._source, {self._source.name: self._source}
        if not records.is_bounded:
            read = flat_map(_read_whole_conversations, source).with_output_types(Conversations)
            return records | "Batch" >> beam.ParDo(BatchInWindows()) | "Read" >> read
        reader = PartReader(sources, {source.name: source.wanted}, (), Files())
        parts, *about = _in_parts(records, RecordParts(reader, source.name, RECORDS))
        read = flat_map(_read_part, *about).with_output_types(Block).with_outputs("rows", main="whole")
        blocks = parts | "Read" >> read
        blocks.rows.element_type, blocks.whole.element_type = Block, Conversations
        gathered = {"rows": blocks.rows | OrderRows(sources, commit=1, store=None)} | MakeBlocks(reader, None)
        return (
            (blocks.whole, gathered)
            | beam.Flatten()
            | "Note records" >> map_each(_noted).with_output_types(Conversations)
        )


class ReadNewRecords(beam.PTransform):
    """In: records. Out: the `blocks` of those that are new to a dataset, and what else the draft needs."""

    def __init__(self, transaction: Transaction, source: Source) -> None:
        super().__init__()
        self._transaction, self._source = transaction, source

    def expand(self, records: beam.PCollection) -> dict[str, beam.PCollection]:
        transaction, name = self._transaction, self._source.name
        reader, record = transaction.reader, transaction.base.sources.get(name)
        known = {name: self._source.with_decision(transaction.stored_readings(self._source) or ())}
        shard, seen = f"{RECORDS}-{transaction.commit}", record.seen if record else ()
        parts, *about = _in_parts(records, RecordParts(reader._replace(sources=known), name, shard, seen))
        read = flat_map(_read_new_part, *about, transaction).with_outputs("receipts", "seen", main="whole")
        first = parts | "Read" >> read
        first.whole.element_type = Conversations
        start = records.pipeline | "Start" >> beam.Create([transaction])
        rows = (start, first.receipts) | MeetEarlierRows(transaction)
        blocks = (first.whole, {"rows": rows} | MakeBlocks(reader, transaction.store)) | beam.Flatten()
        return {"blocks": blocks, "receipts": first.receipts, "seen": first.seen}


def _in_parts(
    records: beam.PCollection, unplanned: RecordParts
) -> tuple[beam.PCollection, AsSingleton, AsDict]:
    """The records of each part; the `RecordParts` that their size and their first ones give; parts' sizes."""
    with_hashes = in_one_window(records) | "Hash" >> map_each(hashed)
    weight = with_hashes | "Size" >> map_each(itemgetter(1)) | "Weigh" >> beam.CombineGlobally(sum)
    plan = (
        with_hashes
        | "First records" >> beam.combiners.Top.Of(SAMPLE_RECORDS, key=itemgetter(0), reverse=True)
        | "Decide" >> map_each(unplanned.planned_by, AsSingleton(weight))
    )
    keyed = with_hashes | "Choose part" >> map_each(_in_part, AsSingleton(plan)).with_output_types(
        tuple[int, Any]
    )
    every_part = plan | "List parts" >> flat_map(_each_part).with_output_types(tuple[int, Any])
    parts = (keyed, every_part) | "With every part" >> beam.Flatten() | "By part" >> beam.GroupByKey()
    return parts, AsSingleton(plan), AsDict(keyed | "Count" >> beam.combiners.Count.PerKey())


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


def _in_part(record: Hashed, plan: RecordParts) -> tuple[int, Hashed]:
    return plan.part_of(record[0]), record


def _each_part(plan: RecordParts) -> Iterator[tuple[int, None]]:
    return ((number, None) for number in range(plan.parts))


def _read_part(part: _Part, plan: RecordParts, sizes: Mapping[int, int]) -> Iterator[Any]:
    for block in plan.read(part[0], filter(None, part[1]), sizes):
        assert not isinstance(block, SeenRange)
        record_metrics(block.ledger.counts)
        yield from rows_apart([block], plan.reader.sources, plan.weight)


def _read_new_part(
    part: _Part, plan: RecordParts, sizes: Mapping[int, int], transaction: Transaction
) -> Iterator[Any]:
    for each in plan.read(part[0], filter(None, part[1]), sizes, transaction.store):
        if isinstance(each, SeenRange):
            record_metrics({"read_before": sizes.get(each.number, 0) - each.new_records})
            yield TaggedOutput("seen", each)
        elif isinstance(each, Rows):
            yield staged_rows(each, transaction)
        else:
            record_metrics(each.ledger.counts)
            yield each


def _noted(block: Conversations) -> Conversations:
    return replace(block, steps=(OWN_RECORDS,))


def _read_whole_conversations(records: tuple[Any, ...], source: Source) -> Iterator[Conversations]:
    for block in placed(read_records(records, source, source.wanted, RECORDS), source, 0):
        if isinstance(block, Rows):
            raise UsageError(
                "These records are single utterances. In a stream, apply AssembleConversations first."
            )
        record_metrics(block.ledger.counts)
        yield apply_on_read(block, source.steps)
