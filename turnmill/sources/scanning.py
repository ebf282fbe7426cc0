"""A first, quick pass over the content of shards: digests, and the line ends at which a shard can be cut.

Workers scan a shard in chunks, and `ScannedShard` puts the chunks' results together.
"""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from turnmill.config import Source
from turnmill.core import tuning
from turnmill.core.errors import ShardChanged, ShardError
from turnmill.core.limits import REJECT_CHARACTERS
from turnmill.dataset.catalog import ShardRecord
from turnmill.reading import Shard, open_shard
from turnmill.reading.content import Content, open_stored, page_digests, page_start
from turnmill.reading.opening import SideFile
from turnmill.reading.problems import FileError, blaming
from turnmill.reading.shards import ScannedContent, uncompressed_name
from turnmill.sources.growth import (
    checksum_of,
    has_same_ends,
    head_among,
    heads_of,
    known_row,
    opening_of,
    starts_with,
    starts_with_format_1,
    unfinished_tail,
)
from turnmill.storage.files import Files

TYPICAL_COMPRESSION = 6
# Opening an object in a bucket takes as long as reading about this much.
_COST_OF_OPENING = 64 << 10


class ChangedShard(msgspec.Struct, frozen=True):
    """A file that is not as any commit left it."""

    source: str
    shard: Shard
    is_open: bool = False  # for writing, when it was listed
    # From a watch that has followed this very file since it committed it. Then only the ends are compared.
    followed: ShardRecord | None = None

    @property
    def weight(self) -> int:
        """About how much work it is to read, in bytes of plain text."""
        size = self.shard.size - (self.followed.size if self.followed else 0)
        path = self.shard.path
        is_packed = path != uncompressed_name(path) or path.lower().endswith(".parquet")
        return max(size, 0) * (TYPICAL_COMPRESSION if is_packed else 1) + _COST_OF_OPENING


class Chunk(NamedTuple):
    number: int  # of the changed shard, in reading order
    changed: ChangedShard
    start: int


class ShardEnd(NamedTuple):
    """What a shard's last chunk tells of it. Its tail is the bytes that are no whole record yet."""

    splitting: str = "whole"
    tail_size: int = 0
    tail_newlines: int = 0
    tail_text: str = ""
    ends_row: bool = False
    is_stray: bool = False
    has_stretches: bool = False


class ChunkScan(NamedTuple):
    chunk: Chunk
    content: ScannedContent  # the first page and the chunk's pages; `length` is where the chunk ends
    heads: tuple[str, ...] = ()
    opening: str = ""
    cuts: tuple[tuple[int, int], ...] = ()  # a few offsets after a line end, and the newlines so far
    newlines: int = 0
    end: ShardEnd | None = ShardEnd()  # only a shard's last chunk has one
    damage: str = ""  # why it cannot be decompressed


def cut_into_chunks(changed: Iterable[ChangedShard]) -> Iterator[list[Chunk]]:
    """The chunks of all the changed shards, in work items of even size."""
    chunks, weight, most = [], 0, page_start(tuning.SCANNED_BYTES)
    for number, each in enumerate(changed):
        path, size = each.shard.path, each.shard.size
        for start in range(0, 1 if each.followed else max(size, 1), most):
            chunks.append(Chunk(number, each, start))
            expansion = 1 if path == uncompressed_name(path) else TYPICAL_COMPRESSION
            weight += min(most, size - start) * expansion + _COST_OF_OPENING
            if weight >= most:
                yield chunks
                chunks, weight = [], 0
    if chunks:
        yield chunks


def scan_chunks(chunks: Iterable[Chunk], sources: Mapping[str, Source], files: Files) -> list[ChunkScan]:
    scans = (_scan(chunk, sources[chunk.changed.source], files) for chunk in chunks)
    return [scan for scan in scans if scan]


def cut_bytes() -> int:
    """About how far apart a shard's cuts are."""
    return min(tuning.LEAST_PART_BYTES, tuning.PART_BYTES) // 3


def _scan(chunk: Chunk, source: Source, files: Files) -> ChunkScan | None:
    shard = chunk.changed.shard
    try:
        with Content(shard, files) as content:
            # Stored offsets say nothing of such content, so its first chunk is all of it.
            is_whole = bool(content.compression or content.hole or chunk.changed.followed)
            if is_whole and chunk.start:
                return None
            stop = chunk.start + page_start(tuning.SCANNED_BYTES)
            followed = chunk.changed.followed
            followed = followed if followed and has_same_ends(content, followed) else None
            scan, ends = _digest(chunk, content, None if is_whole or stop >= shard.size else stop, followed)
        # Opening a small file costs more than scanning it, and whole lines of JSON need no closer look.
        is_plain_json = ends in (b"", b"{\n") and scan.content.length <= cut_bytes()
        if scan.end and (chunk.changed.is_open or not is_plain_json):
            return scan._replace(end=_end_of(chunk.changed, scan.content, followed, source, files))
    except FileError as error:
        found = files.stat(shard.path)
        if not found or (found.size, found.modified) != (shard.size, shard.modified):
            raise ShardChanged(shard.path) from error
        return None if chunk.start else ChunkScan(chunk, ScannedContent(None, 0, 0, ()), damage=str(error))
    except OSError as error:
        raise ShardError(shard.path, f"cannot be read: {error.strerror or error}.") from error
    return scan


def _digest(
    chunk: Chunk, content: Content, stop: int | None, followed: ShardRecord | None
) -> tuple[ChunkScan, bytes]:
    """The scan, and the first and last byte of the content."""
    first_page = content.between(0, tuning.SHARD_PAGE_BYTES)
    heads, start, newlines = heads_of(first_page), chunk.start, 0
    if followed:
        start = page_start(followed.read_to - 1)
        newlines = followed.lines - content.between(start, followed.read_to).count(b"\n")
    rest = content.chunks(start or len(first_page), stop, cut_bytes())
    offset, digests, cuts, data = start, [], [], b""
    for data in rest if start else _starting_with(first_page, rest):
        digests += page_digests(data, offset)
        newlines += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
        if line_end := data.rfind(b"\n") + 1:
            cuts.append((offset + line_end, newlines))
        offset += len(data)
    runs = ScannedContent.run(0, page_digests(first_page, 0)), ScannedContent.run(start, digests)
    scanned = ScannedContent(content.compression, content.hole, offset, runs)
    end = ShardEnd() if stop is None else None
    scan = ChunkScan(chunk, scanned, heads, opening_of(first_page), tuple(cuts), newlines, end)
    return scan, first_page[:1] + data[-1:]


def _starting_with(first_page: bytes, rest: Iterator[bytes]) -> Iterator[bytes]:
    yield first_page
    if len(first_page) == tuning.SHARD_PAGE_BYTES:
        yield from rest


def _end_of(
    changed: ChangedShard, scanned: ScannedContent, followed: ShardRecord | None, source: Source, files: Files
) -> ShardEnd:
    try:
        opened = open_shard(changed.shard.with_content(scanned), source, files)
    except ShardChanged:
        raise
    except ShardError:
        return ShardEnd()  # its reader says why, unless it proves to be a copy that is being made
    if opened and isinstance(opened.format, SideFile):
        return ShardEnd(is_stray=True)
    if not opened or scanned.compression:
        return ShardEnd(has_stretches=bool(opened and opened.has_stretches))
    how, tail, ends_row = opened.splitting, b"", False
    if how == "lines" or (how == "appended" and (changed.is_open or followed)):
        with blaming(changed.shard.path):
            tail = unfinished_tail(opened, known_row(followed))
        ends_row = how == "appended" and (changed.is_open or not tail)
    # People save tables without a last line end, so there only an open file is taken to be cut short.
    if how == "appended" and not changed.is_open:
        tail = b""
    text = tail[:REJECT_CHARACTERS].decode("utf-8-sig", errors="backslashreplace")
    return ShardEnd(
        how,
        len(tail),
        tail.count(b"\n"),
        text,
        ends_row,
        has_stretches=opened.has_stretches and how != "lines",
    )


class ScannedShard:
    """A shard as the scans of all its chunks show it."""

    def __init__(self, chunks: Sequence[ChunkScan], files: Files) -> None:
        first, last = chunks[0], chunks[-1]
        self.changed, self._files = first.chunk.changed, files
        self.source, self.path = self.changed.source, self.changed.shard.path
        self.heads, self.opening, self.damage = first.heads, first.opening, first.damage
        self.end = last.end or ShardEnd()
        if not self.damage and not _fit_together(chunks):
            raise ShardChanged(self.path)
        self.cuts: list[tuple[int, int]] = []
        self.newlines = 0
        for chunk in chunks:
            self.cuts += [(offset, self.newlines + newlines) for offset, newlines in chunk.cuts]
            self.newlines += chunk.newlines
        self._start = first.content.digests[-1][0] if first.content.digests else 0  # past 0 in a followed log
        digests = b"".join(chunk.content.digests[-1][1] for chunk in chunks if chunk.content.digests)
        self.content = last.content._replace(digests=(*first.content.digests[:1], (self._start, digests)))
        self.shard = self.changed.shard.with_content(self.content)
        self._checksums: dict[int, tuple[str, str]] = {}

    @cached_property
    def record(self) -> ShardRecord:
        """The shard's record once all its whole records are read."""
        return self.record_to(
            self.content.length - self.end.tail_size, self.newlines - self.end.tail_newlines
        )

    def record_to(self, read_to: int, lines: int) -> ShardRecord:
        listed = self.changed.shard
        checksum, last_page = self._checksums_to(read_to)
        # Closing a file changes neither its size nor its time, and the next run must look at it again.
        waits_for_close = self.end.tail_size and self.end.splitting == "appended"
        return ShardRecord(
            source=self.source,
            path=self.path,
            name=listed.name,
            size=listed.size,
            modified=0 if waits_for_close else listed.modified,
            etag=listed.etag,
            checksum=checksum,
            read_to=read_to,
            lines=lines,
            head=head_among(self.heads, read_to or self.content.length),
            last_page=last_page,
            opening=self.opening,
            is_stray=self.end.is_stray,
            ends_row=self.end.ends_row and read_to == self.content.length - self.end.tail_size,
        )

    def continuing(self, record: ShardRecord) -> ShardRecord | None:
        """The record in this content's offsets, or None unless the content starts with what it has read."""
        if not record.read_to or (record.is_stray and record.path == self.path):
            return record
        if record.head is None:
            return self._continuing_format_1(record)
        if record.read_to > self.content.length or record.head not in self.heads:
            return None
        if record.read_to > self._start:
            return record if self._checksums_to(record.read_to)[0] == record.checksum else None
        with Content(self.shard, self._files) as content:
            return record if starts_with(content, record) else None

    def _checksums_to(self, length: int) -> tuple[str, str]:
        """The checksum of the first `length` bytes, and that of their last page."""
        if length not in self._checksums:
            start = page_start(max(length - 1, 0))
            last = self.content.digests_between(start, length)
            if 0 < length < self.content.length:
                with Content(self.shard, self._files) as content:
                    last = page_digests(content.between(start, length), start)
            before, followed = self.content.digests_between(self._start, start), self.changed.followed
            if self._start and followed:
                before.append(int(followed.checksum, 16) - int(followed.last_page, 16))
            self._checksums[length] = checksum_of(before + last), checksum_of(last)
        return self._checksums[length]

    def _continuing_format_1(self, record: ShardRecord) -> ShardRecord | None:
        if self.content.compression and record.size == self.changed.shard.size:
            with open_stored(self.shard, self._files) as file:
                if starts_with_format_1(file, record):
                    return replace(record, read_to=self.record.read_to, lines=self.record.lines)
        if record.size > self.content.hole + self.content.length:
            return None
        # Format 1 counted a hole as content.
        with_hole = self.shard.with_content(
            ScannedContent(self.content.compression, 0, self.content.hole + self.content.length, ())
        )
        with io.BufferedReader(Content(with_hole, self._files)) as file:
            is_same = starts_with_format_1(file, record)
        return replace(record, read_to=max(record.read_to - self.content.hole, 0)) if is_same else None


def scanned_shards(scans: Iterable[ChunkScan], files: Files) -> list[ScannedShard]:
    """The shards that these chunks make up, in reading order."""
    ordered = sorted(scans, key=lambda scan: (scan.chunk.number, scan.chunk.start))
    return [ScannedShard(list(own), files) for _, own in groupby(ordered, lambda scan: scan.chunk.number)]


def _fit_together(chunks: Sequence[ChunkScan]) -> bool:
    """Whether the chunks are of one file. Each opened the path anew, and may have found another."""
    starts, ends = [each.chunk.start for each in chunks], [each.content.length for each in chunks]
    has_one_head = len({each.heads for each in chunks}) == 1
    return has_one_head and starts == [0, *ends[:-1]] and chunks[-1].end is not None
