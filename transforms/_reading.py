"""Reading shards and records into blocks: all of them, or those that are new to a dataset.

Ordered rows and logged calls are read first, since they must meet the rest of their conversations. A shard's
other parts wait as descriptions, and are read in the step that assembles those conversations. So all blocks
leave through one step, and pass no Flatten, at which some runners would hold every one of them.
"""

import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter, itemgetter, methodcaller
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import AsDict, AsList, AsSingleton, TaggedOutput
from apache_beam.utils.windowed_value import WindowedValue

from turnmill.cleaning.calls import RESENT_START, join_alone, join_calls, link_calls, share_calls
from turnmill.cleaning.gather import (
    HISTORY,
    RowShare,
    assemble_conversations,
    gather_partitions,
    reconcile_rows,
    refuse_overlong,
    stamp_rows,
)
from turnmill.cleaning.steps import apply_on_read
from turnmill.commit.late_rows import load_earlier_rows, row_load_tasks
from turnmill.commit.new_shards import NewShards
from turnmill.commit.staging import Receipt, finished_receipts, stage_feedback, stage_rows
from turnmill.commit.transaction import Transaction
from turnmill.config import Source
from turnmill.config.steps import StepSettings
from turnmill.core.blocks import Block, Conversations, Rows, has_calls
from turnmill.core.errors import UsageError
from turnmill.core.partitions import Parcel, partitions_of
from turnmill.dataset.folder import Store
from turnmill.dataset.recipe import OWN_RECORDS
from turnmill.reading import read_records
from turnmill.reading.detection.decision import SAMPLE_RECORDS
from turnmill.sources.part_reader import AllShards, PartReader
from turnmill.sources.parts import Part, Workload, placed
from turnmill.sources.records import RECORDS, Hashed, RecordParts, SeenRange, hashed
from turnmill.sources.scanning import Chunk, scan_chunks
from turnmill.storage.files import Files
from turnmill.transforms._common import (
    FanOut,
    flat_map,
    in_one_window,
    map_each,
    numbered,
    record_metrics,
    started,
)
from turnmill.transforms._exchange import Exchange, Group


class ReadNewShards(beam.PTransform):
    """Out: the new `blocks`, the `workload` that they came from, and the `receipts` of all that is staged."""

    def __init__(self, transaction: Transaction) -> None:
        super().__init__()
        self._transaction = transaction

    def expand(self, begin: beam.pvalue.PBegin) -> Any:
        transaction, reader = self._transaction, self._transaction.reader
        start = begin | beam.Create([transaction])
        workload = start | "Shards" >> map_each(NewShards) | _ScanShards(reader)
        weight = AsSingleton(workload | "Weigh" >> map_each(attrgetter("weight")))
        first = (
            workload
            | FanOut("Reading rows", attrgetter("parts"))
            | "Stage rows"
            >> flat_map(_stage_rows, reader, weight, transaction).with_outputs(
                "receipts", "calls", main="parts"
            )
        )
        gathered = (start, first.receipts, first.calls) | MeetEarlierRows(transaction)
        tasks = start | "List parts" >> flat_map(partial(numbered, _in_order), AsList(first.parts))
        blocks = {"tasks": tasks, **gathered} | MakeBlocks(reader, transaction)
        return {"blocks": blocks, "workload": workload, "receipts": first.receipts}


class MeetEarlierRows(beam.PTransform):
    """In: the transaction, the receipts of its ordered rows, and its calls. Out: as from `Gather`."""

    def __init__(self, transaction: Transaction) -> None:
        super().__init__()
        self._transaction = transaction

    def expand(self, inputs: Any) -> Any:
        (start, receipts, calls), transaction = inputs, self._transaction
        rows = (
            start
            | FanOut("Gathering rows", row_load_tasks, AsList(receipts))
            | "Load rows" >> flat_map(load_earlier_rows).with_output_types(Block)
        )
        return (rows, calls) | Gather(transaction.config.sources_by_name, transaction)


class ReadAllShards(beam.PTransform):
    """Out: every block. It stores nothing."""

    def __init__(self, sources: Sequence[Source]) -> None:
        super().__init__()
        self._sources = sources

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        start = begin | beam.Create([self._sources]) | "List" >> map_each(AllShards.of, Files())
        reader = AsSingleton(start | "Reader" >> map_each(attrgetter("reader")))
        workload = start | _ScanShards(reader)
        weight = AsSingleton(workload | "Weigh" >> map_each(attrgetter("weight")))
        first = (
            workload
            | FanOut("Reading rows", attrgetter("parts"))
            | "Read rows"
            >> flat_map(_read_rows, reader, weight)
            .with_output_types(Block)
            .with_outputs("rows", "calls", main="rest")
        )
        first.rows.element_type, first.rest.element_type = Block, Any
        gathered = (first.rows, first.calls) | Gather(
            {each.name: each for each in self._sources}, transaction=None
        )
        left = AsSingleton(workload), AsList(first.rest)
        tasks = start | "List parts" >> flat_map(partial(numbered, AllShards.left_to_read), *left)
        return {"tasks": tasks, **gathered} | MakeBlocks(reader, None)


class StageFeedback(beam.PTransform):
    """Out: the receipts of all the feedback of some sources, for a pipeline that reads for no dataset."""

    def __init__(self, sources: Sequence[Source], steps: Sequence[StepSettings], store: Store) -> None:
        super().__init__()
        self._sources, self._steps, self._store = sources, steps, store

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        listed = map_each(AllShards.of_feedback, self._steps, Files())
        start = begin | beam.Create([self._sources]) | "List" >> listed
        reader = AsSingleton(start | "Reader" >> map_each(attrgetter("reader")))
        parts = start | _ScanShards(reader) | FanOut("Reading feedback", attrgetter("parts"))
        return parts | "Stage" >> flat_map(staged_feedback, reader, self._store, 1)


class _ScanShards(beam.PTransform):
    """In: one `NewShards` or `AllShards`. Out: the `Workload` that comes of scanning its shards."""

    def __init__(self, reader: PartReader | AsSingleton) -> None:
        super().__init__("PlanParts")
        self._reader = reader

    def expand(self, start: beam.PCollection) -> beam.PCollection:
        chunks = start | FanOut("Checking shards", methodcaller("chunks"))
        scans = chunks | "Scan" >> map_each(_scan, self._reader)
        return start | "Cut into parts" >> map_each(_workload, AsList(scans))


class MakeBlocks(beam.PTransform):
    """In: the outputs of `Gather`, and any `tasks`: parts to read and blocks to pass on. Out: blocks."""

    def __init__(self, reader: PartReader | AsSingleton, transaction: Transaction | None) -> None:
        super().__init__()
        self._reader, self._transaction = reader, transaction

    def expand(self, inputs: Any) -> beam.PCollection:
        return (
            inputs
            | "By block" >> Exchange(self._transaction and self._transaction.store)
            | "Read" >> flat_map(_blocks, self._reader).with_output_types(Conversations)
        )


def _scan(chunks: list[Chunk], reader: PartReader) -> bytes:
    """Beam would pickle a list item by item, which is slow for thousands of small files."""
    return pickle.dumps(scan_chunks(chunks, reader.sources, reader.files))


def _workload(start: NewShards | AllShards, batches: list[bytes]) -> Workload:
    return start.workload([scan for batch in batches for scan in pickle.loads(batch)])


def _stage_rows(part: Part, reader: PartReader, weight: int, transaction: Transaction) -> Iterator[Any]:
    if receipts := finished_receipts(transaction.store, part.name):
        return (TaggedOutput("receipts", each) for each in receipts)
    if reader.is_feedback(part):
        receipts = [*staged_feedback(part, reader, transaction.store, transaction.commit)]
        return (TaggedOutput("receipts", each) for each in receipts)
    items = _calls_apart(reader.rows_first(part), weight)
    return (staged_rows(each, transaction) if isinstance(each, Rows) else each for each in items)


def staged_feedback(part: Part, reader: PartReader, store: Store, commit: int) -> Iterator[Receipt]:
    for rows in reader.feedback(part):
        record_metrics(rows.ledger.counts)
        yield stage_feedback(rows, reader.sources[rows.source], store, commit)


def staged_rows(rows: Rows, transaction: Transaction) -> TaggedOutput:
    """Stores the rows, and gives their receipt for the output "receipts"."""
    record_metrics(rows.ledger.counts)
    rows, source = transaction.with_blank_rejects(rows), transaction.config.sources_by_name[rows.source]
    return TaggedOutput("receipts", stage_rows(rows, source, transaction.store, transaction.commit))


def _in_order(_: Transaction, parts: list[Part]) -> list[Part]:
    return sorted(parts)


def _read_rows(part: Part, reader: PartReader, weight: int) -> Iterator[Any]:
    return rows_apart(reader.rows_first(part), reader.sources, weight)


def _blocks(group: Group, reader: PartReader) -> Iterator[Conversations]:
    if group.values["waiting"]:
        yield _chats(group)
    elif group.values["rows"]:
        yield reader.as_gathered(assemble(group, reader.sources))
    for task in started((0, group.values.get("tasks", ())), "Reading"):
        for block in reader.conversations(task) if isinstance(task, Part) else [task]:
            record_metrics(block.ledger.counts)
            yield block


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
        read = (
            flat_map(_read_part, *about).with_output_types(Block).with_outputs("rows", "calls", main="whole")
        )
        blocks = parts | "Read" >> read
        blocks.rows.element_type, blocks.whole.element_type = Block, Conversations
        gathered = (blocks.rows, blocks.calls) | Gather(sources, transaction=None) | MakeBlocks(reader, None)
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

    def expand(self, records: beam.PCollection) -> Any:
        transaction, name = self._transaction, self._source.name
        reader, record = transaction.reader, transaction.base.sources.get(name)
        known = {name: self._source.with_decision(transaction.stored_readings(self._source) or ())}
        shard, seen = f"{RECORDS}-{transaction.commit}", record.seen if record else ()
        parts, *about = _in_parts(records, RecordParts(reader._replace(sources=known), name, shard, seen))
        read = flat_map(_read_new_part, *about, transaction).with_outputs(
            "receipts", "seen", "calls", main="whole"
        )
        first = parts | "Read" >> read
        first.whole.element_type = Conversations
        start = records.pipeline | "Start" >> beam.Create([transaction])
        gathered = (start, first.receipts, first.calls) | MeetEarlierRows(transaction)
        blocks = (first.whole, gathered | MakeBlocks(reader, transaction)) | beam.Flatten()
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
        if not has_calls(block):  # which are counted once they are joined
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
        elif has_calls(each):
            yield from _calls_apart([each], plan.weight)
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
        chats = join_alone(block)
        record_metrics(chats.ledger.counts)
        yield apply_on_read(chats, source.steps)


class Gather(beam.PTransform):
    """In: `RowShare`s and `_Calls`. Out: parcels for the blocks in which conversations are put together.

    The `rows` are ordered rows, or the turns of continued calls. The blocks of calls are `waiting`.
    """

    def __init__(self, sources: Mapping[str, Source], transaction: Transaction | None) -> None:
        super().__init__()
        self._sources, self._transaction = sources, transaction
        self._commit = transaction.commit if transaction else 1

    def expand(self, inputs: Any) -> Any:
        shares, calls = inputs
        calls.element_type = Block
        split = shares | "Split" >> flat_map(_by_conversation).with_outputs("history", main="rows")
        shared = calls | "Fingerprint calls" >> flat_map(_by_link).with_outputs(
            "added", "starts", main="waiting"
        )
        rows = (
            {"rows": split.rows, "history": split.history, "added": shared.added, "starts": shared.starts}
            | "By conversation"
            >> Exchange(self._transaction and self._transaction.store, partial(_check_lengths, self._sources))
            | "Reconcile" >> flat_map(_reconcile, self._sources, self._commit)
        )
        return {"rows": rows, "waiting": shared.waiting}


def rows_apart(items: Iterable[Any], sources: Mapping[str, Source], weight: int) -> Iterator[Any]:
    """Sends `Rows` that have no earlier ones to meet to the output "rows". Their ledger stays in their place.

    `weight` is the size of all the input.
    """
    for item in _calls_apart(items, weight):
        if isinstance(item, Rows):
            source = sources[item.source]
            number, stamped = item.place.part + item.place.block, stamp_rows(item, source, commit=1)
            share = RowShare(source.name, number, gather_partitions(weight), stamped)
            yield beam.pvalue.TaggedOutput("rows", share)
            item = Conversations.empty(
                source=source.name, ledger=item.ledger, place=item.place, origin=source
            )
        yield item


@dataclass(frozen=True)
class _Calls(Block):
    block: Conversations
    partitions: int


def _calls_apart(items: Iterable[Any], weight: int) -> Iterator[Any]:
    """Sends the blocks of logged calls to the output "calls". `weight` is the size of all the input."""
    # Of a call, little more than its id and its reasoning is shuffled.
    partitions = gather_partitions(weight // 4)
    return (TaggedOutput("calls", _Calls(each, partitions)) if has_calls(each) else each for each in items)


def _by_link(calls: _Calls) -> Iterator[Any]:
    # The chats of a part depend on the other parts, so a rerun must not take up one part alone.
    place, source = calls.block.place._replace(part_name=""), calls.block.source
    waiting, added, starts = share_calls(replace(calls.block, place=place))
    for name, records in (("added", added), ("starts", starts)):
        to = partitions_of(np.asarray(records["link"]), calls.partitions)
        yield TaggedOutput(name, Parcel(records, to, place.part + place.block, source))
    # As a parcel it waits on disk, where a runner would hold it in memory.
    packed = pa.table({"block": pa.array([pickle.dumps(waiting)], pa.large_binary())})
    yield Parcel(packed, np.array([place.number]), place.part + place.block, source)


def _chats(home: Group) -> Conversations:
    waiting = pickle.loads(home.table("waiting")["block"][0].as_buffer())
    block = join_calls(waiting, home.table("rows") if home.values["rows"] else None)
    record_metrics(block.ledger.counts)
    return block


def _by_conversation(share: RowShare) -> Iterator[Any]:
    to = partitions_of(np.asarray(share.rows["identity"]), share.partitions)
    parcel = Parcel(share.rows, to, share.number, share.source)
    yield parcel if isinstance(share.rows, pa.Table) else beam.pvalue.TaggedOutput("history", parcel)


def _check_lengths(sources: Mapping[str, Source], partition: Group) -> None:
    # No one conversation may stop a stream.
    if partition.values["rows"] and not sources[partition.channel].pubsub:
        refuse_overlong(partition.tables("rows"))


def _reconcile(partition: Group, sources: Mapping[str, Source], commit: int) -> Iterator[Parcel]:
    source = sources[partition.channel]
    if partition.values["rows"]:
        rows, history = partition.table("rows"), partition.records(HISTORY, "history")
        yield Parcel(*reconcile_rows(rows, history, source, commit), partition.key, source.name)
    if partition.values["added"]:
        added, starts = partition.table("added"), partition.records(RESENT_START, "starts")
        yield Parcel(*link_calls(added, starts), partition.key, source.name)


def assemble(home: Group, sources: Mapping[str, Source]) -> Conversations:
    block = assemble_conversations(home.key, home.table("rows"), sources[home.channel])
    record_metrics(block.ledger.counts)
    return block
