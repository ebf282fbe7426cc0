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
from turnmill.commit.job import Job
from turnmill.commit.staging import finished_receipts, stage_rows
from turnmill.config import Source
from turnmill.core.blocks import Block, Conversations, Rows
from turnmill.dataset.folder import Store
from turnmill.sources.part_reader import AllShards, PartReader
from turnmill.sources.parts import Part, ReadPlan
from turnmill.sources.scanning import Chunk, scan_chunks
from turnmill.storage.files import Files
from turnmill.transforms._common import FanOut, flat_map, map_each, numbered, record_metrics, started
from turnmill.transforms._exchange import Exchange, Group
from turnmill.transforms._gather import OrderRows, assemble, rows_apart


class ReadNewShards(beam.PTransform):
    """Out: the new blocks, and an empty one for each source that hands over all that is staged already."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        job, reader = self._job, self._job.reader
        start = begin | beam.Create([job])
        plan = start | _PlanParts(reader)
        first = (
            plan
            | FanOut("Reading rows", attrgetter("parts"))
            | "Stage rows" >> flat_map(_stage_rows, reader, job).with_outputs("receipts", main="parts")
        )
        rows = (
            start
            | FanOut("Gathering rows", plan_row_loads, AsList(first.receipts))
            | "Load rows" >> flat_map(load_earlier_rows).with_output_types(Block)
            | OrderRows(reader.sources, job.commit, job.store)
        )
        left = AsSingleton(plan), AsList(first.parts), AsList(first.receipts)
        tasks = start | "List parts" >> flat_map(partial(numbered, Job.left_to_read), *left)
        return (tasks, rows) | _MakeBlocks(reader, job.store)


class ReadAllShards(beam.PTransform):
    """Out: every block. It stores nothing."""

    def __init__(self, sources: Sequence[Source]) -> None:
        super().__init__()
        self._sources = sources

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        start = begin | beam.Create([self._sources]) | "List" >> map_each(AllShards.of, Files())
        reader = AsSingleton(start | "Reader" >> map_each(attrgetter("reader")))
        plan = start | _PlanParts(reader)
        weight = AsSingleton(plan | "Weigh" >> map_each(attrgetter("weight")))
        first = (
            plan
            | FanOut("Reading rows", attrgetter("parts"))
            | "Read rows"
            >> flat_map(_read_rows, reader, weight).with_output_types(Block).with_outputs("rows", main="rest")
        )
        first.rows.element_type, first.rest.element_type = Block, Any
        rows = first.rows | OrderRows({each.name: each for each in self._sources}, commit=1, store=None)
        left = AsSingleton(plan), AsList(first.rest)
        tasks = start | "List parts" >> flat_map(partial(numbered, AllShards.left_to_read), *left)
        return (tasks, rows) | _MakeBlocks(reader, None)


class _PlanParts(beam.PTransform):
    """In: one `Job` or `AllShards`. Out: the `ReadPlan` that comes of scanning its shards."""

    def __init__(self, reader: PartReader | AsSingleton) -> None:
        super().__init__("PlanParts")
        self._reader = reader

    def expand(self, start: beam.PCollection) -> beam.PCollection:
        chunks = start | FanOut("Checking shards", methodcaller("chunks"))
        scans = chunks | "Scan" >> map_each(_scan, self._reader)
        return start | "Cut into parts" >> map_each(_plan, AsList(scans))


class _MakeBlocks(beam.PTransform):
    """In: the parts to read and blocks to pass on; and the output of `OrderRows`. Out: blocks."""

    def __init__(self, reader: PartReader | AsSingleton, store: Store | None) -> None:
        super().__init__("MakeBlocks")
        self._reader, self._store = reader, store

    def expand(self, inputs: Any) -> beam.PCollection:
        tasks, rows = inputs
        return (
            {"tasks": tasks, "rows": rows}
            | "By block" >> Exchange(self._store)
            | "Read" >> flat_map(_blocks, self._reader).with_output_types(Conversations)
        )


def _scan(chunks: list[Chunk], reader: PartReader) -> bytes:
    """Beam would pickle a list item by item, which is slow for thousands of small files."""
    return pickle.dumps(scan_chunks(chunks, reader.sources, reader.files))


def _plan(start: Job | AllShards, batches: list[bytes]) -> ReadPlan:
    return start.read_plan([scan for batch in batches for scan in pickle.loads(batch)])


def _stage_rows(part: Part, reader: PartReader, job: Job) -> Iterator[Any]:
    if receipts := finished_receipts(job.store, part.name):
        yield from (TaggedOutput("receipts", each) for each in receipts)
        return
    for each in reader.rows_first(part):
        if isinstance(each, Rows):
            record_metrics(each.ledger.counts)
            rows, source = job.with_blank_rejects(each), reader.sources[each.source]
            yield TaggedOutput("receipts", stage_rows(rows, source, job.store, job.commit))
        else:
            yield each


def _read_rows(part: Part, reader: PartReader, weight: int) -> Iterator[Any]:
    return rows_apart(reader.rows_first(part), reader.sources, weight)


def _blocks(group: Group, reader: PartReader) -> Iterator[Conversations]:
    if group.values["rows"]:
        yield reader.as_gathered(assemble(group, reader.sources))
    for task in started((0, group.values["tasks"]), "Reading"):
        for block in reader.conversations(task) if isinstance(task, Part) else [task]:
            record_metrics(block.ledger.counts)
            yield block
