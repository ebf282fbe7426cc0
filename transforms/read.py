"""From shards or records to blocks of conversations."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsList, AsSingleton, TaggedOutput

from turnmill.cleaning.steps import step_records
from turnmill.commit.new_shards import NewShards
from turnmill.commit.staging import Receipt, finished_receipts, stage_feedback
from turnmill.commit.transaction import Transaction
from turnmill.config import Source
from turnmill.config.job import require_distinct_columns
from turnmill.config.steps import StepSettings
from turnmill.core.blocks import Conversations
from turnmill.core.errors import UsageError
from turnmill.dataset.folder import Store
from turnmill.sources.changes import require_same_settings
from turnmill.sources.part_reader import AllShards, PartReader
from turnmill.sources.parts import Part, Workload
from turnmill.sources.records import RECORDS
from turnmill.sources.scanning import Chunk, ChunkScan, scan_chunks
from turnmill.storage.files import Files
from turnmill.transforms._beam_internals import RootTransform
from turnmill.transforms._common import (
    FanOut,
    ForEach,
    flat_map,
    map_each,
    numbered,
    record_metrics,
)
from turnmill.transforms._gathering import Gather, set_apart
from turnmill.transforms._records import ReadRecords
from turnmill.transforms._upstream import Upstream
from turnmill.transforms.steps import with_own_steps


class ReadConversations(RootTransform):
    """Reads shards, or your own records, into `Conversations` blocks, and applies each source's own `steps`.

    From files: `pipeline | ReadConversations("logs/*.jsonl", keep=["topic"])`, or with several `Source`s.
    What is new to a dataset: `pipeline | ReadConversations(dataset)`, with what `append_to` yields.
    From a PCollection of dicts, Rows or JSON, bounded or not: `records | ReadConversations()`.
    The records that are new to a dataset: `records | ReadConversations(dataset, name="tickets")`.
    The keywords are a source's settings. Bad records travel in each block's `ledger`.
    Metrics: records, records_used, malformed, media, empty_rows, repeated_rows, read_before.
    """

    def __init__(self, *sources: str | Source | Transaction, **settings: Any) -> None:
        super().__init__()
        self._transaction = next((each for each in sources if isinstance(each, Transaction)), None)
        paths = [each for each in sources if each is not self._transaction]
        self._has_path, self._has_settings = bool(paths or "path" in settings), bool(settings)
        if self._transaction and self._has_path:
            raise UsageError("With a dataset, ReadConversations takes no path. Give that to append_to.")
        self._sources = tuple(_source(each, settings) for each in paths or [settings.get("path", "")])
        if len({source.name for source in self._sources}) < len(self._sources):
            raise UsageError("Two of ReadConversations' sources have one name. Give each its own.")
        require_distinct_columns(self._sources)

    def expand(self, start: Any) -> beam.PCollection:
        has_records, transaction = isinstance(start, beam.PCollection), self._transaction
        sources = self._sources
        if transaction and has_records:
            sources = (sources[0].under(transaction.config.steps),)
        elif transaction:
            if self._has_settings or not (sources := transaction.config.sources):
                raise UsageError(
                    "Give a dataset's files and their settings to append_to, or apply "
                    "ReadConversations(dataset, name=...) to a PCollection of records."
                )
        elif has_records == self._has_path:
            raise UsageError(
                "Apply ReadConversations(path) to a pipeline, or ReadConversations() to records."
            )
        is_small = bool(transaction and not has_records and transaction.is_small)
        if has_records:
            found = start | ReadRecords(sources[0], transaction and _with_source(transaction, sources[0]))
        else:
            found = start | ReadShards(sources, transaction, is_small)
        blocks = found.pop("blocks")
        upstream = Upstream(
            sources,
            store=transaction.store if transaction else None,
            steps={each.name: step_records(each.steps, is_own=True) for each in sources},
            transaction=transaction,
            found=(tuple(found.values()),) if transaction else (),
            is_small=is_small,
        )
        return upstream.mark(with_own_steps(blocks, sources), Conversations)


def _with_source(transaction: Transaction, source: Source) -> Transaction:
    """The transaction with a source of records, provided that the dataset read its earlier ones alike."""
    if source.name in transaction.config.sources_by_name:
        raise UsageError(f"append_to has a source named {source.name!r}. Give the records another `name`.")
    if source.feedback_files:
        raise UsageError("In a dataset, only a source of files can have `feedback`. Give both to append_to.")
    extended = transaction.with_sources([source])
    require_distinct_columns(extended.config.sources)
    if transaction.base.commit:
        require_same_settings(extended.config, transaction.base, {}, ())
    return extended


def _source(given: Any, settings: dict[str, Any]) -> Source:
    if given == "":
        source = Source.parse(settings | {"path": RECORDS}, "ReadConversations")
        return source.model_copy(update={"feedback": source.anchored("").feedback})
    given = os.fspath(given) if isinstance(given, os.PathLike) else given
    source = Source.parse(
        (dict(given) if isinstance(given, Source) else {"path": given}) | settings, "ReadConversations"
    )
    return source.anchored("")


class ReadShards(beam.PTransform):
    """Out: the `blocks` of the sources' shards.

    With a transaction it reads only what is new, and also gives the `workload` that the blocks came from, and
    the `receipts` of all that is staged already.
    """

    def __init__(self, sources: Sequence[Source], transaction: Transaction | None, is_small: bool) -> None:
        super().__init__()
        self._sources, self._transaction, self._is_small = sources, transaction, is_small

    def expand(self, begin: beam.pvalue.PBegin) -> Any:
        reader: PartReader | AsSingleton
        if transaction := self._transaction:
            shards, reader = begin | beam.Create([NewShards(transaction)]), transaction.reader
        else:
            shards, reader = _listed(begin, AllShards.of, self._sources)
        workload = shards | _scanning(reader)
        first = (
            workload
            | FanOut("Reading rows", _weighed_parts)
            | "Read rows"
            >> flat_map(_read_rows, reader, transaction).with_outputs("rows", "calls", main="rest")
        )
        left = AsSingleton(workload), AsList(first.rest)
        tasks = shards | "List parts" >> flat_map(partial(numbered, _left_to_read), *left)
        gather = Gather({each.name: each for each in self._sources}, reader, transaction, self._is_small)
        blocks = {"rows": first.rows, "calls": first.calls, "tasks": tasks} | gather
        return {"blocks": blocks} | ({"workload": workload, "receipts": first.rows} if transaction else {})


class StageFeedback(beam.PTransform):
    """Out: the receipts of all the feedback of some sources, for a pipeline that reads for no dataset."""

    def __init__(self, sources: Sequence[Source], steps: Sequence[StepSettings], store: Store) -> None:
        super().__init__()
        self._sources, self._steps, self._store = sources, steps, store

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        shards, reader = _listed(begin, AllShards.of_feedback, self._sources, self._steps)
        parts = shards | _scanning(reader) | FanOut("Reading feedback", attrgetter("parts"))
        return parts | "Stage" >> flat_map(_staged_feedback, reader, self._store, 1)


def _listed(
    begin: beam.pvalue.PBegin, list_all: Callable[..., AllShards], sources: Sequence[Source], *args: Any
) -> tuple[beam.PCollection, AsSingleton]:
    """Without a transaction, a worker lists the shards and finds out how to read them."""
    shards = begin | beam.Create([sources]) | "List" >> map_each(list_all, *args, Files())
    return shards, AsSingleton(shards | "Reader" >> map_each(attrgetter("reader")))


def _scanning(reader: PartReader | AsSingleton) -> ForEach:
    """From one `NewShards` or `AllShards` to the `Workload` that comes of scanning its shards."""
    return ForEach("Checking shards", _scan_tasks, _workload, reader)


def _scan_tasks(shards: NewShards | AllShards) -> Iterator[Callable[[PartReader], Any]]:
    return (partial(_scan, chunks) for chunks in shards.chunks())


def _scan(chunks: list[Chunk], reader: PartReader) -> list[ChunkScan]:
    return scan_chunks(chunks, reader.sources, reader.files)


def _workload(shards: NewShards | AllShards, scans: list[list[ChunkScan]]) -> Workload:
    return shards.workload([*chain.from_iterable(scans)])


def _weighed_parts(workload: Workload) -> Iterator[tuple[Part, int]]:
    """Each part, with the size of all the input."""
    return zip(workload.parts, repeat(workload.weight))


def _read_rows(task: tuple[Part, int], reader: PartReader, transaction: Transaction | None) -> Iterator[Any]:
    """The first pass over a part. What a transaction has no need to read again leaves only its receipts."""
    part, weight = task
    receipts = finished_receipts(transaction.store, part.name) if transaction else []
    if transaction and not receipts and reader.is_feedback(part):
        receipts = [*_staged_feedback(part, reader, transaction.store, transaction.commit)]
    yield from (TaggedOutput("rows", each) for each in receipts)
    for item in () if receipts or reader.is_feedback(part) else reader.rows_first(part):
        yield from set_apart(item, reader.sources[part.source], weight, transaction)


def _left_to_read(shards: NewShards | AllShards, workload: Workload, rest: list[Any]) -> list[Any]:
    return sorted(rest) if isinstance(shards, NewShards) else shards.left_to_read(workload, rest)


def _staged_feedback(part: Part, reader: PartReader, store: Store, commit: int) -> Iterator[Receipt]:
    for rows in reader.feedback(part):
        record_metrics(rows.ledger.counts)
        yield stage_feedback(rows, reader.sources[rows.source], store, commit)
