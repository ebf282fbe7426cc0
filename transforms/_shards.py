"""Reading shards: all of them, or those that are new to a dataset.

Ordered rows are read first, since they must meet their conversations. All other parts wait as descriptions,
and are read in the step that assembles those rows. So blocks leave through one step, and pass no Flatten,
at which some runners would hold every one of them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import apache_beam as beam

from turnmill.blocks import Block, Conversations, Place, Rows
from turnmill.commit.staging import Receipt, finished_receipts, stage_rows
from turnmill.config import Source
from turnmill.intake.changes import find_changes, list_shards, require_matches, unmatched_paths
from turnmill.intake.chunk_scan import Chunk, ChunkScan, plan_chunks, scan_chunks
from turnmill.intake.earlier_rows import load_earlier_rows, plan_row_loads
from turnmill.intake.job import Job, handovers
from turnmill.intake.part_reader import PartReader
from turnmill.intake.parts import Intake, Part, plan_parts
from turnmill.intake.read_offsets import Committed
from turnmill.intake.shard_scan import scanned_shards
from turnmill.ledger import Count, Ledger
from turnmill.reading.deciding import decided
from turnmill.transforms._common import Collect, FanOut, flat_map, map_each, numbered, record_metrics, started
from turnmill.transforms._exchange import Exchange, Group
from turnmill.transforms._files import BeamFiles
from turnmill.transforms._gather import OrderRows, account_of, assemble, share_of
from turnmill.transforms._scratch import spill_folder


class ReadNewShards(beam.PTransform):
    """Out: the new blocks, and an empty one for each source that hands over all that is staged already."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        job, spill = self._job, spill_folder(begin.pipeline, self._job.store)
        reader = PartReader.of_config(job.config, job.store.files, job.tombstones)
        start = begin | beam.Create([job])
        intake = start | _ScanShards(reader.sources, Job.chunks, Job.intake)
        first = (
            intake
            | FanOut("Reading rows", attrgetter("parts"))
            | "Stage rows" >> flat_map(_stage_rows, reader, job).with_outputs("receipts", main="parts")
        )
        rows = (
            (start, first.receipts)
            | "List rows" >> Collect(plan_row_loads)
            | FanOut("Gathering rows", iter)
            | "Load rows" >> flat_map(load_earlier_rows).with_output_types(Block)
            | OrderRows(reader.sources, job.commit, spill)
        )
        tasks = (start, intake, first.parts, first.receipts) | "List parts" >> Collect(_new_tasks)
        return (tasks, rows) | _MakeBlocks(reader, spill)


class ReadAllShards(beam.PTransform):
    """Out: every block. It stores nothing."""

    def __init__(self, sources: Sequence[Source]) -> None:
        super().__init__()
        self._reader = PartReader.of_sources(sources, BeamFiles())

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        reader, spill = self._reader, spill_folder(begin.pipeline)
        start = begin | beam.Create([tuple(reader.sources.values())]) | "Decide" >> map_each(_all_decided)
        by_name = beam.pvalue.AsSingleton(start | "By name" >> map_each(_by_name))
        decided_reader = beam.pvalue.AsSingleton(
            start | "Reader" >> map_each(PartReader.of_sources, reader.files)
        )
        intake = start | _ScanShards(by_name, _all_chunks, _all_parts)
        first = (
            intake
            | FanOut("Reading rows", attrgetter("parts"))
            | "Read rows"
            >> flat_map(_read_rows, decided_reader).with_output_types(Block).with_outputs("rows", main="rest")
        )
        first.rows.element_type, first.rest.element_type = Block, Any
        weight = beam.pvalue.AsSingleton(intake | "Weigh" >> map_each(attrgetter("weight")))
        rows = (
            first.rows
            | "Stamp rows" >> map_each(share_of, reader.sources, weight).with_output_types(Block)
            | OrderRows(reader.sources, 1, spill)
        )
        tasks = (intake, first.rest) | "List parts" >> Collect(_all_tasks, reader)
        return (tasks, rows) | _MakeBlocks(decided_reader, spill)


class _ScanShards(beam.PTransform):
    """In: one element, from which `chunks` lists what to scan. Out: the `Intake` that `parts` makes."""

    def __init__(
        self,
        sources: Mapping[str, Source] | beam.pvalue.AsSingleton,
        chunks: Callable[[Any], Iterator[list[Chunk]]],
        parts: Callable[[Any, list[ChunkScan]], Intake],
    ) -> None:
        super().__init__("ScanShards")
        self._sources, self._chunks, self._parts = sources, chunks, parts

    def expand(self, start: beam.PCollection) -> beam.PCollection:
        scans = (
            start
            | FanOut("Checking shards", self._chunks)
            | "Scan" >> map_each(scan_chunks, self._sources, BeamFiles())
        )
        return (start, scans) | "Cut into parts" >> Collect(_with_all_scans, self._parts)


class _MakeBlocks(beam.PTransform):
    """In: one list of parts to read and blocks to pass on; and the output of `OrderRows`. Out: blocks."""

    def __init__(self, reader: PartReader | beam.pvalue.AsSingleton, spill: str | None) -> None:
        super().__init__("MakeBlocks")
        self._reader, self._spill = reader, spill

    def expand(self, inputs: Any) -> beam.PCollection:
        tasks, rows = inputs
        return (
            {"tasks": tasks | "Number" >> flat_map(_keyed), "rows": rows}
            | "By block" >> Exchange(self._spill, tuple[str, int])
            | "Read" >> flat_map(_blocks, self._reader).with_output_types(Conversations)
        )


def _all_decided(sources: Sequence[Source]) -> tuple[Source, ...]:
    listing = list_shards(sources, BeamFiles())
    return tuple(decided(each, listing[each.name], BeamFiles(), each.wanted) for each in sources)


def _by_name(sources: Sequence[Source]) -> dict[str, Source]:
    return {source.name: source for source in sources}


def _all_chunks(sources: Sequence[Source]) -> Iterator[list[Chunk]]:
    listing = list_shards(sources, BeamFiles())
    require_matches(unmatched_paths(sources, listing, BeamFiles()))
    return plan_chunks(find_changes(listing).changed)


def _all_parts(sources: Sequence[Source], scans: list[ChunkScan]) -> Intake:
    files = BeamFiles()
    return plan_parts(list(scanned_shards(scans, files)), _by_name(sources), files, Committed())


def _with_all_scans(start: Any, batches: list[list[ChunkScan]], parts: Callable[..., Intake]) -> Intake:
    return parts(start, [scan for batch in batches for scan in batch])


def _stage_rows(part: Part, reader: PartReader, job: Job) -> Iterator[Any]:
    if receipts := finished_receipts(job.store, part.name):
        yield from (beam.pvalue.TaggedOutput("receipts", each) for each in receipts)
        return
    for each in reader.rows_first(part):
        if isinstance(each, Rows):
            record_metrics(each.ledger.counts)
            yield beam.pvalue.TaggedOutput(
                "receipts",
                stage_rows(job.with_blank_rejects(each), reader.sources[each.source], job.store, job.commit),
            )
        else:
            yield each


def _read_rows(part: Part, reader: PartReader) -> Iterator[Any]:
    for each in reader.rows_first(part):
        if isinstance(each, Rows):
            yield beam.pvalue.TaggedOutput("rows", each)
        yield account_of(each, reader.sources) if isinstance(each, Rows) else each


def _new_tasks(job: Job, intakes: list[Intake], parts: list[Part], receipts: list[Receipt]) -> list[Any]:
    return [*sorted(parts), *handovers(job, intakes[0], receipts)]


def _all_tasks(intake: Intake, rest: list[Any], reader: PartReader) -> list[Any]:
    for number, (shard, tail) in enumerate(intake.unfinished.items(), len(intake.parts)):
        ledger = Ledger().plus({Count.RECORDS: 1, Count.UNFINISHED: 1}, [tail])
        about = {"source": shard.source, "place": Place(number), "origin": reader.sources[shard.source]}
        rest.append(reader.as_read(Conversations.empty(ledger=ledger, **about)))
    return rest


def _keyed(tasks: list[Any]) -> Iterator[Any]:
    return ((("", number), task) for number, task in numbered(iter, tasks))


def _blocks(group: Group, reader: PartReader) -> Iterator[Conversations]:
    if group.values["rows"]:
        yield reader.as_gathered(assemble(group, reader.sources))
    for task in started((0, group.values["tasks"]), "Reading"):
        for block in reader.conversations(task) if isinstance(task, Part) else [task]:
            record_metrics(block.ledger.counts)
            yield block
