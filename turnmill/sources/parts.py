"""From a scan to work items: which bytes are new, and who reads which."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from turnmill.config import Source
from turnmill.config.source import FeedbackFiles
from turnmill.core import tuning
from turnmill.core.blocks import Conversations, Place, Rows
from turnmill.core.ledger import Reject
from turnmill.dataset.catalog import ShardRecord
from turnmill.dataset.folder import signature
from turnmill.reading import Span, read_spans
from turnmill.sources.matching import Committed, NewContent, record_shards
from turnmill.sources.rebuild_input import StoredPart
from turnmill.sources.scanning import TYPICAL_COMPRESSION, ScannedShard, cut_bytes
from turnmill.storage.files import Files

_UNSHARED_STRETCHES = 2.5
_UNFINISHED = "the file ends inside this record, which a later run reads once it is whole"


class Part(NamedTuple):
    number: int
    name: str  # changes with anything that would change its blocks; empty where no run resumes
    source: str
    spans: tuple[Span, ...]
    stored: StoredPart | None = None  # what a rebuild reads in place of spans


class Workload(NamedTuple):
    """What a scan has found to read, and the shard records that follow from reading it."""

    shards: tuple[ShardRecord, ...]  # each new, or in place of the committed one with its source and name
    parts: tuple[Part, ...]
    unfinished: dict[ShardRecord, Reject]  # last lines that wait for their end

    @property
    def weight(self) -> int:
        return sum(_weight(span) for part in self.parts for span in part.spans)


def cut_into_parts(
    scanned: Sequence[ScannedShard],
    sources: Mapping[str, Source],
    files: Files,
    committed: Committed,
    settings_hash: str = "",
    is_tokenized: bool = False,
) -> Workload:
    """Work items for all that is new."""
    shards, found, unfinished = [], [], {}
    for name, group in groupby(scanned, lambda shard: shard.source):
        records, contents = record_shards(list(group), committed.of(name), sources[name], files)
        shards += records
        for new in contents:
            record, tail = new.record, new.scanned.end.tail_text
            found += [(record, span, new.scanned.end.has_stretches) for span in _spans(new)]
            if record.read_to < new.scanned.content.length and not isinstance(sources[name], FeedbackFiles):
                line = record.lines + 1
                unfinished[record] = Reject(record.name, line, "unfinished line", _UNFINISHED, tail)
    weight = sum(_weight(span) for _, span, _ in found)
    size = part_bytes(weight, sum(record.read_to for record in committed.records), is_tokenized)
    # A worker may have to pass over all that lies before its stretch, so their number has a bound.
    stretch = size * max(weight // (size * tuning.PARTS), 1)
    pieces = [
        (record, piece)
        for record, span, has_stretches in found
        for piece in (_stretches(span, stretch) if has_stretches else [span])
    ]
    return Workload(tuple(shards), tuple(_packed(pieces, size, settings_hash)), unfinished)


def part_bytes(weight: int, committed: int, is_tokenized: bool) -> int:
    """The size of the parts of so much input, for a dataset that has `committed` bytes of logs already.

    It goes in steps, so a rerun mostly finds the same parts.
    """
    largest = weight // tuning.PARTS
    if is_tokenized:
        largest = min(largest, (committed + weight) // tuning.TOKENIZED_PARTS)
    size = tuning.LEAST_PART_BYTES
    while 2 * size <= largest:
        size *= 2
    return min(size, tuning.PART_BYTES)


def read_part(
    part: Part, source: Source, wanted: Sequence[str], files: Files
) -> Iterator[Conversations | Rows]:
    blocks = (
        part.stored.read(source, wanted) if part.stored else read_spans(part.spans, source, wanted, files)
    )
    return placed(blocks, source, part.number, part.name)


def placed(
    blocks: Iterator[Conversations | Rows], source: Source, part: int, part_name: str = ""
) -> Iterator[Conversations | Rows]:
    """The blocks of one part, at least one, each with its place in reading order."""
    number, block = 0, next(blocks, None)
    if block is None:
        block = Conversations.empty(source=source.name)
    while block is not None:
        following = next(blocks, None)
        block = replace(block, place=Place(part, number, following is None, part_name))
        yield replace(block, origin=source) if isinstance(block, Conversations) else block
        number, block = number + 1, following


def _spans(new: NewContent) -> Iterator[Span]:
    scanned, start, line, end = new.scanned, new.start, new.first_line, new.record.read_to
    shard = scanned.shard._replace(name=new.record.name)
    by_size = ((offset, 0) for offset in range(0, end, cut_bytes()))
    cuts = {"lines": scanned.cuts, "row_groups": by_size}.get(scanned.end.splitting, ())
    for stop, newlines in cuts:
        if start < stop < end:
            yield Span(shard, start, stop, line)
            start, line = stop, newlines + 1
    if start < end:
        yield Span(shard, start, end, line)


def _stretches(span: Span, size: int) -> list[Span]:
    """The span in stretches of this size, if it is so large that it would keep other workers waiting."""
    if span.stop - span.start <= _UNSHARED_STRETCHES * size:
        return [span]
    starts = range(span.start, span.stop, size)
    return [span._replace(stretch=(start, min(start + size, span.stop))) for start in starts]


def _packed(pieces: Sequence[tuple[ShardRecord, Span]], size: int, settings_hash: str) -> Iterator[Part]:
    """Consecutive spans of one source, in parts of about this size."""
    groups: list[list[tuple[ShardRecord, Span]]] = []
    weight = 0
    for record, span in pieces:
        if not groups or groups[-1][0][0].source != record.source or weight + _weight(span) / 2 > size:
            groups.append([])
            weight = 0
        groups[-1].append((record, span))
        weight += _weight(span)
    for number, group in enumerate(groups):
        name = settings_hash and signature(
            settings_hash,
            number,
            [(record.source, record.name, record.checksum, span[1:]) for record, span in group],
        )
        yield Part(number, name, group[0][0].source, tuple(_joined(span for _, span in group)))


def _joined(spans: Iterable[Span]) -> Iterator[Span]:
    for _, group in groupby(spans, lambda span: span.shard.path):
        neighbours = list(group)
        first, last = neighbours[0], neighbours[-1]
        if first.stretch and last.stretch:
            yield first._replace(stretch=(first.stretch[0], last.stretch[1]))
        else:
            content = first.shard.content and first.shard.content.narrowed(first.start, last.stop)
            yield first._replace(shard=first.shard._replace(content=content), stop=last.stop)


def _weight(span: Span) -> int:
    is_parquet = span.shard.path.lower().endswith(".parquet")
    start, stop = span.stretch or (span.start, span.stop)
    return (stop - start) * (TYPICAL_COMPRESSION if is_parquet else 1)
