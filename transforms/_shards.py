"""Reading shards: all of them, or those that are new to a dataset.

Ordered rows are read first, since they must meet their conversations. All other parts wait as descriptions,
and are read in the step that assembles those rows. So blocks leave through one step, and pass no Flatten,
at which some runners would hold every one of them.
"""

import pickle
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsList, AsSingleton, TaggedOutput

from turnmill.commit.earlier_rows import load_earlier_rows, plan_row_loads
from turnmill.commit.new_shards import NewShards
from turnmill.commit.staging import finished_receipts, stage_rows
from turnmill.commit.transaction import Transaction
from turnmill.config import Source
from turnmill.core.blocks import Block, Conversations, Rows
from turnmill.dataset.folder import Store
from turnmill.sources.part_reader import AllShards, PartReader
from turnmill.sources.parts import Part, Workload
from turnmill.sources.scanning import Chunk, scan_chunks
from turnmill.storage.files import Files
from turnmill.transforms._common import FanOut, flat_map, map_each, numbered, record_metrics, started
from turnmill.transforms._exchange import Exchange, Group
from turnmill.transforms._gather import OrderRows, assemble, rows_apart


class ReadNewShards(beam.PTransform):
    """Out: the new `blocks`, the `workload` that they came from, and the `receipts` of all that is staged."""

    def __init__(self, transaction: Transaction) -> None:
        super().__init__()
        self._transaction = transaction

    def expand(self, begin: beam.pvalue.PBegin) -> dict[str, beam.PCollection]:
        transaction, reader = self._transaction, self._transaction.reader
        start = begin | beam.Create([transaction])
        workload = start | "Shards" >> map_each(NewShards) | _ScanShards(reader)
        first = (
            workload
            | FanOut("Reading rows", attrgetter("parts"))
            | "Stage rows"
            >> flat_map(_stage_rows, reader, transaction).with_outputs("receipts", main="parts")
        )
        rows = (start, first.receipts) | MeetEarlierRows(transaction)
        tasks = start | "List parts" >> flat_map(partial(numbered, _in_order), AsList(first.parts))
        blocks = {"tasks": tasks, "rows": rows} | MakeBlocks(reader, transaction.store)
        return {"blocks": blocks, "workload": workload, "receipts": first.receipts}


class MeetEarlierRows(beam.PTransform):
    """In: the transaction, and the receipts of its ordered rows. Out: as from `OrderRows`."""

    def __init__(self, transaction: Transaction) -> None:
        super().__init__()
        self._transaction = transaction

    def expand(self, inputs: Any) -> beam.PCollection:
        (start, receipts), transaction = inputs, self._transaction
        return (
            start
            | FanOut("Gathering rows", plan_row_loads, AsList(receipts))
            | "Load rows" >> flat_map(load_earlier_rows).with_output_types(Block)
            | OrderRows(transaction.config.sources_by_name, transaction.commit, transaction.store)
        )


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
            >> flat_map(_read_rows, reader, weight).with_output_types(Block).with_outputs("rows", main="rest")
        )
        first.rows.element_type, first.rest.element_type = Block, Any
        rows = first.rows | OrderRows({each.name: each for each in self._sources}, commit=1, store=None)
        left = AsSingleton(workload), AsList(first.rest)
        tasks = start | "List parts" >> flat_map(partial(numbered, AllShards.left_to_read), *left)
        return {"tasks": tasks, "rows": rows} | MakeBlocks(reader, None)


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
    """In: the `rows` of `OrderRows`, and any `tasks`: parts to read and blocks to pass on. Out: blocks."""

    def __init__(self, reader: PartReader | AsSingleton, store: Store | None) -> None:
        super().__init__()
        self._reader, self._store = reader, store

    def expand(self, inputs: Any) -> beam.PCollection:
        return (
            inputs
            | "By block" >> Exchange(self._store)
            | "Read" >> flat_map(_blocks, self._reader).with_output_types(Conversations)
        )


def _scan(chunks: list[Chunk], reader: PartReader) -> bytes:
    """Beam would pickle a list item by item, which is slow for thousands of small files."""
    return pickle.dumps(scan_chunks(chunks, reader.sources, reader.files))


def _workload(start: NewShards | AllShards, batches: list[bytes]) -> Workload:
    return start.workload([scan for batch in batches for scan in pickle.loads(batch)])


def _stage_rows(part: Part, reader: PartReader, transaction: Transaction) -> Iterator[Any]:
    if receipts := finished_receipts(transaction.store, part.name):
        return (TaggedOutput("receipts", each) for each in receipts)
    return (
        staged_rows(each, transaction) if isinstance(each, Rows) else each for each in reader.rows_first(part)
    )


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
    if group.values["rows"]:
        yield reader.as_gathered(assemble(group, reader.sources))
    for task in started((0, group.values.get("tasks", ())), "Reading"):
        for block in reader.conversations(task) if isinstance(task, Part) else [task]:
            record_metrics(block.ledger.counts)
            yield block
