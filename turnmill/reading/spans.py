"""Reading spans of files, or users' own records, into blocks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from turnmill.config import Source
from turnmill.core.blocks import Conversations, Rows, stacked
from turnmill.core.ledger import Count, Ledger
from turnmill.core.limits import BATCH_BYTES, BLOCK_BYTES, MAX_HOPELESS_REJECTS
from turnmill.reading.batch_reader import BatchReader
from turnmill.reading.detection.decision import Decision, may_have_rows
from turnmill.reading.formats.batches import Batch
from turnmill.reading.formats.json_batch import JsonBatch
from turnmill.reading.formats.json_document import JsonDocument
from turnmill.reading.formats.json_lines import JsonLines
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.opening import open_with
from turnmill.reading.problems import FileError, blaming
from turnmill.reading.shards import Shard, Span
from turnmill.reading.user_records import batch_of, converted
from turnmill.storage.files import Files

_Blocks = Iterator[Conversations | Rows]
_T = TypeVar("_T")


class _Part(NamedTuple):
    """One span, or several small files."""

    shard: Shard
    layout: Layout
    batches: Callable[[], Iterator[Batch]]
    small: Sequence[JsonBatch] = ()  # all the records of each small JSON file


def read_spans(spans: Sequence[Span], source: Source, wanted: Sequence[str], files: Files) -> _Blocks:
    """Blocks in reading order, with small files packed together. `wanted` are the fields to keep."""
    decision = Decision(source, wanted)
    decision.can_gather = may_have_rows(source)
    return _joined_blocks(_read(_joined_files(_parts(spans, decision, files)), decision))


def read_records(records: Sequence[object], source: Source, wanted: Sequence[str], name: str) -> _Blocks:
    """The blocks of Python values, as if they were the records of a file of this name."""
    return read_batches([batch_of(records, name)], Decision(source, wanted, in_files=False))


def read_batches(batches: Sequence[Batch], decision: Decision, layout: Layout | None = None) -> _Blocks:
    """The blocks of some batches of one shard."""
    reader, layout = decision.source.reader, layout or decision.placeholder
    part = _Part(batches[0].shards[0], layout, lambda: (converted(batch, reader) for batch in batches))
    return _joined_blocks(_read([part], decision))


def _parts(spans: Sequence[Span], decision: Decision, files: Files) -> Iterator[_Part]:
    for span in spans:
        if (opened := open_with(decision, span.shard, files)) is None:
            continue
        part = _Part(span.shard, opened.layout, partial(opened.batches, span))
        is_small = isinstance(opened.format, JsonLines | JsonDocument) and opened.file.is_small
        if is_small and not (opened.layout.needs_whole_file or decision.source.reader):
            with blaming(span.shard.path):
                match list(part.batches()):
                    case [JsonBatch(keys=None) as batch]:
                        part = part._replace(small=[batch])
        yield part


def _joined_files(parts: Iterable[_Part]) -> Iterator[_Part]:
    """A call to Arrow costs more than a small file does, so those of one layout share it."""
    for key, run in groupby(parts, lambda part: part.small and (part.layout, part.small[0].is_document)):
        if not key:
            yield from run
            continue
        for some in _bounded((part.small[0] for part in run), lambda batch: len(batch.data), BATCH_BYTES):
            yield _Part(some[0].shards[0], key[0], [JsonBatch.joined(some)].__iter__, some)


def _read(parts: Iterable[_Part], decision: Decision) -> _Blocks:
    reader = BatchReader(decision)
    for part in parts:
        counts: Counter[str] = Counter()
        with blaming(part.shard.path):
            for number, block in enumerate(reader.blocks(part.batches, part.shard, part.layout)):
                counts.update(block.ledger.counts)
                _refuse_mostly_malformed(counts, block.ledger, decision.source)
                records = [(part.shard.name, block.ledger.counts[Count.RECORDS])]
                if part.small:  # which are all counted in their first block
                    records = [(each.shards[0].name, len(each)) for each in part.small if not number]
                readings = tuple(each.as_typed() for each in decision.readings)
                yield replace(block, ledger=replace(block.ledger, records=tuple(records), readings=readings))


def _refuse_mostly_malformed(counts: Counter[str], last: Ledger, source: Source) -> None:
    """Early, so that a large file of the wrong kind is not read to its end."""
    allowed = max(MAX_HOPELESS_REJECTS, max(0.5, source.max_rejected) * counts[Count.RECORDS])
    if counts[Count.MALFORMED] > allowed and last.rejects:
        reject = last.rejects[-1]
        raise FileError(
            f"has far more malformed records than `max_rejected` allows, such as on line {reject.line}: "
            f"{reject.reason}: {reject.detail}."
        )


def _joined_blocks(blocks: _Blocks) -> _Blocks:
    """Small blocks as ones that are worth passing between stages."""
    for kind, run in groupby(blocks, type):
        for some in _bounded(run, _weight, BLOCK_BYTES):
            tables = map(stacked, zip(*map(_tables, some), strict=True))
            yield kind(*tables, source=some[0].source, ledger=sum((each.ledger for each in some), Ledger()))


def _tables(block: Conversations | Rows) -> list[Any]:
    return [block.table] if isinstance(block, Rows) else [block.conversations, block.turns]


def _weight(block: Conversations | Rows) -> int:
    filled = (each for table in _tables(block) for each in table.columns if each.null_count < len(each))
    rejects = sum(len(reject.record) + 200 for reject in block.ledger.rejects)
    return int(sum(each.nbytes for each in filled)) + rejects


def _bounded(items: Iterable[_T], weight: Callable[[_T], int], limit: int) -> Iterator[list[_T]]:
    """Consecutive items that together weigh at most `limit`, or a single heavier one."""
    held, total = list[_T](), 0
    for item in items:
        size = weight(item)
        if held and total + size > limit:
            yield held
            held, total = [], 0
        held.append(item)
        total += size
    if held:
        yield held
