"""Reading spans of files, or users' own records, into blocks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

from turnmill.blocks import Conversations, Rows
from turnmill.config import Source
from turnmill.files import Files
from turnmill.ledger import Count
from turnmill.limits import BATCH_BYTES, MAX_HOPELESS_REJECTS
from turnmill.reading.batch_reader import BatchReader
from turnmill.reading.converting import converted
from turnmill.reading.detection.decision import Decision, may_have_rows
from turnmill.reading.formats.batches import Batch
from turnmill.reading.formats.json_batch import JsonBatch
from turnmill.reading.formats.json_document import JsonDocument
from turnmill.reading.formats.json_lines import JsonLines
from turnmill.reading.formats.python_values import batch_of
from turnmill.reading.joining import joined_blocks
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.opening import Opened, needed_in, open_with
from turnmill.reading.problems import FileError, blaming
from turnmill.reading.shards import Shard, Span


class _OpenSpan(NamedTuple):
    shard: Shard
    layout: Layout
    batches: Callable[[], Iterator[Batch]]
    joined: tuple[tuple[str, int], ...] | None = None  # the records of each shard, where it has several


def read_spans(
    spans: Sequence[Span], source: Source, wanted: Sequence[str], files: Files
) -> Iterator[Conversations | Rows]:
    """Blocks in reading order, with small files packed together. `wanted` are the fields to keep."""
    decision = Decision(source, wanted)
    decision.takes_rows = may_have_rows(source)
    return joined_blocks(_read(_with_small_files_joined(_parts(spans, decision, files)), decision))


def read_records(
    records: Sequence[object], source: Source, wanted: Sequence[str], shard_name: str
) -> Iterator[Conversations | Rows]:
    """The blocks of Python values, as if they were the records of one file."""
    batch = batch_of(records, Shard(shard_name, shard_name, 0, 0.0))
    return read_batch(batch, Decision(source, wanted, in_files=False))


def read_batch(batch: Batch, decision: Decision) -> Iterator[Conversations | Rows]:
    part = _OpenSpan(
        batch.shards[0], decision.blank, lambda: iter([converted(batch, decision.source.reader)])
    )
    return joined_blocks(_read([part], decision))


def _read(parts: Iterable[_OpenSpan], decision: Decision) -> Iterator[Conversations | Rows]:
    reader = BatchReader(decision)
    for part in parts:
        with blaming(part.shard.path):
            blocks = _counted_by_shard(reader.blocks(part.batches, part.shard, part.layout), part, decision)
            yield from _unless_hopeless(blocks, decision.source)


def _parts(
    spans: Sequence[Span], decision: Decision, files: Files
) -> Iterator[tuple[_OpenSpan, JsonBatch | None]]:
    """Each span, and all its records where they could be parsed along with those of others."""
    for span in spans:
        if (opened := open_with(decision, span.shard, files)) is not None:
            part = _OpenSpan(span.shard, opened.layout, partial(_batches, opened, span))
            with blaming(span.shard.path):
                small = _small_json(opened, part)
            yield part, small


def _batches(opened: Opened, span: Span) -> Iterator[Batch]:
    layout = opened.layout
    return (
        converted(batch, layout.source.reader) for batch in opened.format.batches(span, needed_in(opened))
    )


def _small_json(opened: Opened, part: _OpenSpan) -> JsonBatch | None:
    is_json = isinstance(opened.format, JsonLines | JsonDocument)
    if not (is_json and opened.file.is_small) or opened.layout.needs_whole_file or part.layout.source.reader:
        return None
    match list(part.batches()):
        case [JsonBatch(keys=None) as batch]:
            return batch
    return None


def _with_small_files_joined(parts: Iterable[tuple[_OpenSpan, JsonBatch | None]]) -> Iterator[_OpenSpan]:
    """A call to Arrow costs more than a small file does, so those of one layout share it."""
    for _, run in groupby(parts, lambda each: each[1] is not None and (each[0].layout, each[1].is_document)):
        held: list[JsonBatch] = []
        size = 0
        for part, batch in run:
            if batch is None:
                yield part
                continue
            held.append(batch)
            if (size := size + len(batch.data)) > BATCH_BYTES:
                yield _joined(held, part.layout)
                held, size = [], 0
        if held:
            yield _joined(held, part.layout)


def _joined(batches: Sequence[JsonBatch], layout: Layout) -> _OpenSpan:
    batch = JsonBatch.joined(batches)
    records = tuple((each.shards[0].name, len(each)) for each in batches)
    return _OpenSpan(batch.shards[0], layout, lambda: iter([batch]), records)


def _counted_by_shard(
    blocks: Iterable[Conversations | Rows], part: _OpenSpan, decision: Decision
) -> Iterator[Conversations | Rows]:
    """Joined shards are all counted in their first block."""
    for number, block in enumerate(blocks):
        if part.joined is None:
            records = [(part.shard.name, block.ledger.counts[Count.RECORDS])]
        else:
            records = [] if number else [*part.joined]
        readings = tuple(each.as_typed() for each in decision.readings)
        yield replace(block, ledger=replace(block.ledger, records=tuple(records), readings=readings))


def _unless_hopeless(
    blocks: Iterable[Conversations | Rows], source: Source
) -> Iterator[Conversations | Rows]:
    counts: Counter[str] = Counter()
    for block in blocks:
        counts.update(block.ledger.counts)
        allowed = max(MAX_HOPELESS_REJECTS, max(0.5, source.max_rejected) * counts[Count.RECORDS])
        if counts[Count.MALFORMED] > allowed and block.ledger.rejects:
            last = block.ledger.rejects[-1]
            raise FileError(
                f"has far more malformed records than `max_rejected` allows, such as on line {last.line}: "
                f"{last.reason}: {last.detail}."
            )
        yield block
