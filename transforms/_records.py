"""Reading a pipeline's own records into blocks: all of them, or those that are new to a dataset."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsDict, AsSingleton, TaggedOutput
from apache_beam.utils.windowed_value import WindowedValue

from turnmill.cleaning.calls import join_alone
from turnmill.cleaning.steps import apply_on_read
from turnmill.commit.transaction import Transaction
from turnmill.config import Source
from turnmill.core.blocks import Conversations, Rows
from turnmill.core.errors import UsageError
from turnmill.dataset.recipe import OWN_RECORDS
from turnmill.reading import read_records
from turnmill.reading.detection.decision import SAMPLE_RECORDS
from turnmill.sources.part_reader import PartReader
from turnmill.sources.parts import placed
from turnmill.sources.records import RECORDS, Hashed, RecordParts, SeenRange, hashed
from turnmill.storage.files import Files
from turnmill.transforms._common import (
    flat_map,
    in_one_window,
    map_each,
    record_metrics,
)
from turnmill.transforms._gathering import Gather, set_apart

_RECORDS_AT_ONCE = 2000

# A part's number and its records. None stands among them so that a part with no record is read too.
_Part = tuple[int, Iterable[Hashed | None]]


class ReadRecords(beam.PTransform):
    """In: records. Out: their `blocks`; of unbounded records, one for each bundle and window.

    With a transaction it reads only the new ones, and also gives their `receipts` and the hashes `seen`.
    """

    def __init__(self, source: Source, transaction: Transaction | None = None) -> None:
        super().__init__()
        self._source, self._transaction = source, transaction

    def expand(self, records: beam.PCollection) -> Any:
        source, transaction = self._source, self._transaction
        if not (records.is_bounded or transaction):
            read = flat_map(_read_whole_conversations, source).with_output_types(Conversations)
            return {"blocks": records | "Batch" >> beam.ParDo(BatchInWindows()) | "Read" >> read}
        if transaction:
            reader, record = transaction.reader, transaction.base.sources.get(source.name)
            known = {source.name: source.with_decision(transaction.stored_readings(source) or ())}
            shard, seen = f"{RECORDS}-{transaction.commit}", record.seen if record else ()
            uncut = RecordParts(reader._replace(sources=known), source.name, shard, seen)
        else:
            reader = PartReader({source.name: source}, {source.name: source.wanted}, (), Files())
            uncut = RecordParts(reader, source.name, RECORDS)
        parts, *about = _in_parts(records, uncut)
        read = flat_map(_read_part, *about, transaction).with_outputs("rows", "calls", "seen", main="whole")
        first = parts | "Read" >> read
        first.whole.element_type = Conversations
        gathered = {"rows": first.rows, "calls": first.calls} | Gather(reader.sources, reader, transaction)
        blocks = (first.whole, gathered) | beam.Flatten()
        if transaction:
            return {"blocks": blocks, "receipts": first.rows, "seen": first.seen}
        return {"blocks": blocks | "Note records" >> map_each(_noted).with_output_types(Conversations)}


def _in_parts(records: beam.PCollection, uncut: RecordParts) -> tuple[beam.PCollection, AsSingleton, AsDict]:
    """The records of each part; the `RecordParts` that their size and their first ones give; parts' sizes."""
    with_hashes = in_one_window(records) | "Hash" >> map_each(hashed)
    weight = with_hashes | "Size" >> map_each(itemgetter(1)) | "Weigh" >> beam.CombineGlobally(sum)
    cuts = (
        with_hashes
        | "First records" >> beam.combiners.Top.Of(SAMPLE_RECORDS, key=itemgetter(0), reverse=True)
        | "Decide" >> map_each(uncut.planned_by, AsSingleton(weight))
    )
    keyed = with_hashes | "Choose part" >> map_each(_in_part, AsSingleton(cuts)).with_output_types(
        tuple[int, Any]
    )
    every_part = cuts | "List parts" >> flat_map(_each_part).with_output_types(tuple[int, Any])
    parts = (keyed, every_part) | "With every part" >> beam.Flatten() | "By part" >> beam.GroupByKey()
    return parts, AsSingleton(cuts), AsDict(keyed | "Count" >> beam.combiners.Count.PerKey())


def _in_part(record: Hashed, cuts: RecordParts) -> tuple[int, Hashed]:
    return cuts.part_of(record[0]), record


def _each_part(cuts: RecordParts) -> Iterator[tuple[int, None]]:
    return ((number, None) for number in range(cuts.parts))


def _read_part(
    part: _Part, cuts: RecordParts, sizes: Mapping[int, int], transaction: Transaction | None
) -> Iterator[Any]:
    source = (transaction.config.sources_by_name if transaction else cuts.reader.sources)[cuts.source]
    for item in cuts.read(part[0], filter(None, part[1]), sizes, transaction.store if transaction else None):
        if isinstance(item, SeenRange):
            record_metrics({"read_before": sizes.get(item.number, 0) - item.new_records})
            yield TaggedOutput("seen", item)
            continue
        for each in set_apart(item, source, cuts.weight, transaction):
            if isinstance(each, Conversations):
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
        chats = join_alone(block)
        record_metrics(chats.ledger.counts)
        yield apply_on_read(chats, source.steps)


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
