"""A shard as the scans of all its chunks show it."""

import io
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby

from msgspec.structs import replace

from turnmill.core.errors import ShardChanged
from turnmill.dataset.catalog import ShardRecord
from turnmill.reading.content import Content, open_stored, page_digests, page_start
from turnmill.reading.shards import Pin
from turnmill.sources.checksums import checksum_of, head_among, starts_with, starts_with_format_1
from turnmill.sources.chunk_scan import ChunkScan, ShardEnd
from turnmill.storage.files import Files


class ScannedShard:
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
        self._start = first.pin.digests[-1][0] if first.pin.digests else 0  # past 0 in a followed log
        digests = b"".join(chunk.pin.digests[-1][1] for chunk in chunks if chunk.pin.digests)
        self.pin = last.pin._replace(digests=(*first.pin.digests[:1], (self._start, digests)))
        self.shard = self.changed.shard.pinned(self.pin)
        self._checksums: dict[int, tuple[str, str]] = {}

    @cached_property
    def record(self) -> ShardRecord:
        """With all its whole records read."""
        return self.record_to(self.pin.length - self.end.tail_size, self.newlines - self.end.tail_newlines)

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
            head=head_among(self.heads, read_to or self.pin.length),
            last_page=last_page,
            opening=self.opening,
            is_stray=self.end.is_stray,
            ends_row=self.end.ends_row and read_to == self.pin.length - self.end.tail_size,
        )

    def continuing(self, record: ShardRecord) -> ShardRecord | None:
        """If the content starts with what the record has read: the record, in offsets of this content."""
        if not record.read_to or (record.is_stray and record.path == self.path):
            return record
        if record.head is None:
            return self._continuing_format_1(record)
        if record.read_to > self.pin.length or record.head not in self.heads:
            return None
        if record.read_to > self._start:
            return record if self._checksums_to(record.read_to)[0] == record.checksum else None
        with Content(self.shard, self._files) as content:
            return record if starts_with(content, record) else None

    def _checksums_to(self, length: int) -> tuple[str, str]:
        """Of the first `length` bytes, and of their last page."""
        if length not in self._checksums:
            start = page_start(max(length - 1, 0))
            last = self.pin.digests_between(start, length)
            if 0 < length < self.pin.length:
                with Content(self.shard, self._files) as content:
                    last = page_digests(content.between(start, length), start)
            before, followed = self.pin.digests_between(self._start, start), self.changed.followed
            if self._start and followed:
                before.append(int(followed.checksum, 16) - int(followed.last_page, 16))
            self._checksums[length] = checksum_of(before + last), checksum_of(last)
        return self._checksums[length]

    def _continuing_format_1(self, record: ShardRecord) -> ShardRecord | None:
        if self.pin.compression and record.size == self.changed.shard.size:
            with open_stored(self.shard, self._files) as file:
                if starts_with_format_1(file, record):
                    return replace(record, read_to=self.record.read_to, lines=self.record.lines)
        if record.size > self.pin.hole + self.pin.length:
            return None
        # Format 1 counted a hole as content.
        with_hole = self.shard.pinned(Pin(self.pin.compression, 0, self.pin.hole + self.pin.length, ()))
        with io.BufferedReader(Content(with_hole, self._files)) as file:
            is_same = starts_with_format_1(file, record)
        return replace(record, read_to=max(record.read_to - self.pin.hole, 0)) if is_same else None


def scanned_shards(scans: Iterable[ChunkScan], files: Files) -> list[ScannedShard]:
    """In reading order."""
    ordered = sorted(scans, key=lambda scan: (scan.chunk.number, scan.chunk.start))
    return [ScannedShard(list(own), files) for _, own in groupby(ordered, lambda scan: scan.chunk.number)]


def _fit_together(chunks: Sequence[ChunkScan]) -> bool:
    """Each chunk opened the file anew, and may have found another."""
    starts, ends = [each.chunk.start for each in chunks], [each.pin.length for each in chunks]
    has_one_head = len({each.heads for each in chunks}) == 1
    return has_one_head and starts == [0, *ends[:-1]] and chunks[-1].end is not None
