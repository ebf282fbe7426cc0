"""Reading spans of files, or users' own records, into blocks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from turnmill.blocks import Conversations, Rows, stacked
from turnmill.config import Source
from turnmill.errors import ShardError
from turnmill.files import Files
from turnmill.ledger import Count, Ledger
from turnmill.reading.detection.detector import Detector
from turnmill.reading.detection.formats import detect_format
from turnmill.reading.formats.batches import Batch, Format, Splitting
from turnmill.reading.formats.json_batch import JsonBatch
from turnmill.reading.formats.json_document import JsonDocument
from turnmill.reading.formats.json_lines import JsonLines
from turnmill.reading.formats.python_values import batch_of
from turnmill.reading.formats.stored import Stored
from turnmill.reading.layouts.building import blocks_of
from turnmill.reading.layouts.columns import read_columns
from turnmill.reading.layouts.grouping import group_rows
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.records import read_one_by_one
from turnmill.reading.layouts.rows import read_rows
from turnmill.reading.layouts.trees import read_linked_rows
from turnmill.reading.limits import BATCH_BYTES, BLOCK_BYTES, MAX_HOPELESS_REJECTS
from turnmill.reading.problems import blaming
from turnmill.reading.shards import Shard, Span

Block = Conversations | Rows


class Opened(NamedTuple):
    stored: Stored
    format: Format
    layout: Layout


def splitting(shard: Shard, source: Source, files: Files) -> Splitting:
    """How the shard may be cut into spans: at any line, between row groups, or not at all."""
    opened = Reader(source, ()).open(shard, files)
    if opened is None:
        return "whole"
    return "whole" if opened.layout.needs_whole_file else opened.format.splitting


def read_spans(spans: Sequence[Span], source: Source, wanted: Sequence[str], files: Files) -> Iterator[Block]:
    """Blocks in reading order, with small files packed together. `wanted` are the fields to keep."""
    return _packed(Reader(source, wanted).read(spans, files))


def read_records(
    records: Sequence[object], source: Source, wanted: Sequence[str], shard_name: str
) -> Iterator[Block]:
    """The blocks of Python values, as if they were the records of one file."""
    shard, reader = Shard(shard_name, shard_name, 0, 0.0), Reader(source, wanted)
    batch = batch_of(records, shard)
    with blaming(shard.path):
        layout = reader.detector.layout_of(iter([batch]))
        yield from _packed(reader.blocks(lambda: iter([batch]), shard, layout))


class Reader:
    def __init__(self, source: Source, wanted: Sequence[str]) -> None:
        self.source, self.detector = source, Detector(source, wanted)

    def open(self, shard: Shard, files: Files) -> Opened | None:
        """None for an empty file."""
        with blaming(shard.path):
            stored = Stored(shard, files, self.source.encoding)
            found = detect_format(stored, self.source)
            return found and Opened(stored, found, self.detector.layout_of(found.first_batches(shard)))

    def read(self, spans: Sequence[Span], files: Files) -> Iterator[Block]:
        """Small JSON files of one layout are parsed together, since each call costs more than they do."""
        held: list[JsonBatch] = []
        size, layout = 0, None
        for span in spans:
            if (opened := self.open(span.shard, files)) is None:
                continue
            batches = partial(opened.format.batches, span, opened.layout.needed)
            with blaming(span.shard.path):
                small = _small_json(opened, batches)
                if layout and (
                    size > BATCH_BYTES or not small or not _go_together(layout, held[0], opened.layout, small)
                ):
                    yield from self._batch_blocks(JsonBatch.joined(held), layout)
                    held, size, layout = [], 0, None
                if small:
                    held.append(small)
                    size, layout = size + len(small.data), opened.layout
                else:
                    yield from _unless_hopeless(
                        self.blocks(batches, span.shard, opened.layout), span.shard, self.source
                    )
        if layout:
            yield from self._batch_blocks(JsonBatch.joined(held), layout)

    def blocks(self, batches: Callable[[], Iterator[Batch]], shard: Shard, layout: Layout) -> Iterator[Block]:
        """The blocks of one shard's batches, which may be asked for twice."""
        if layout.parent is not None:
            return blocks_of(read_linked_rows(batches(), shard, layout), layout)
        if layout.needs_whole_file:
            return group_rows(
                lambda: (rows for each in batches() for rows in read_rows(each, layout)), shard, layout
            )
        return (block for batch in batches() for block in self._batch_blocks(batch, layout))

    def _batch_blocks(self, batch: Batch, layout: Layout) -> Iterable[Block]:
        if layout.name == "rows":
            return read_rows(batch, layout)
        if (block := read_columns(batch, layout)) is not None:
            return [block]
        return blocks_of(read_one_by_one(batch, layout, self.detector.own_layout), layout)


def _small_json(opened: Opened, batches: Callable[[], Iterator[Batch]]) -> JsonBatch | None:
    """All of a small file, if it can be parsed along with others."""
    is_json = isinstance(opened.format, JsonLines | JsonDocument)
    if not (is_json and opened.stored.is_small) or opened.layout.needs_whole_file:
        return None
    found = list(batches())
    joinable = [batch for batch in found if isinstance(batch, JsonBatch) and not batch.keys]
    return JsonBatch.joined(joinable) if found and len(joinable) == len(found) else None


def _go_together(layout: Layout, batch: JsonBatch, other_layout: Layout, other: JsonBatch) -> bool:
    return (layout is other_layout or layout == other_layout) and batch.is_document == other.is_document


def _unless_hopeless(blocks: Iterable[Block], shard: Shard, source: Source) -> Iterator[Block]:
    counts: Counter[str] = Counter()
    for block in blocks:
        counts.update(block.ledger.counts)
        allowed = max(MAX_HOPELESS_REJECTS, max(0.5, source.max_rejected) * counts[Count.RECORDS])
        if counts[Count.MALFORMED] > allowed and block.ledger.rejects:
            last = block.ledger.rejects[-1]
            raise ShardError(
                shard.path,
                f"most of its records are malformed, far more than `max_rejected` allows. At line {last.line}: "
                f"{last.reason}: {last.detail}.",
            )
        yield block


def _packed(blocks: Iterable[Block]) -> Iterator[Block]:
    held: list[Block] = []
    size = 0
    for block in blocks:
        weight = _weight(block)
        if held and (size + weight > BLOCK_BYTES or type(block) is not type(held[0])):
            yield _joined(held)
            held, size = [], 0
        held.append(block)
        size += weight
    if held:
        yield _joined(held)


def _weight(block: Block) -> int:
    tables = [block.table] if isinstance(block, Rows) else [block.conversations, block.turns]
    texts = sum(
        column.nbytes for table in tables for column in table.columns if column.null_count < len(column)
    )
    return int(texts) + sum(len(reject.record) + 200 for reject in block.ledger.rejects)


def _joined(blocks: Sequence[Block]) -> Block:
    counts: Counter[str] = Counter()
    for block in blocks:
        counts.update(block.ledger.counts)
    ledger = Ledger(counts, tuple(reject for block in blocks for reject in block.ledger.rejects))
    if isinstance(blocks[0], Rows):
        return Rows(
            stacked([each.table for each in blocks if isinstance(each, Rows)]), blocks[0].source, ledger
        )
    found = [each for each in blocks if isinstance(each, Conversations)]
    conversations, turns = (
        stacked([each.conversations for each in found]),
        stacked([each.turns for each in found]),
    )
    return Conversations(conversations, turns, blocks[0].source, ledger)
