"""A first, quick pass over the content of shards: digests, and the line ends at which a shard can be cut."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec
import numpy as np

from turnmill.config import Source
from turnmill.core import tuning
from turnmill.core.errors import ShardChanged, ShardError
from turnmill.core.limits import REJECT_CHARACTERS
from turnmill.dataset.catalog import ShardRecord
from turnmill.reading import Shard, open_shard
from turnmill.reading.content import Content, page_digests, page_start
from turnmill.reading.growth import unfinished_tail
from turnmill.reading.opening import SideFile
from turnmill.reading.problems import FileError, blaming
from turnmill.reading.rotation import uncompressed_name
from turnmill.reading.shards import Pin
from turnmill.sources.checksums import has_same_ends, heads_of, known_row, opening_of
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


class ChunkScan(NamedTuple):
    chunk: Chunk
    pin: Pin  # to the first page and to the chunk's; its `length` is where the chunk ends
    heads: tuple[str, ...] = ()
    opening: str = ""
    cuts: tuple[tuple[int, int], ...] = ()  # a few offsets after a line end, and the newlines so far
    newlines: int = 0
    end: ShardEnd | None = ShardEnd()  # only a shard's last chunk has one
    damage: str = ""  # why it cannot be decompressed


def plan_chunks(changed: Iterable[ChangedShard]) -> Iterator[list[Chunk]]:
    """The chunks of all the changed shards, in work items of even size."""
    planned, weight, most = [], 0, page_start(tuning.SCANNED_BYTES)
    for number, each in enumerate(changed):
        path, size = each.shard.path, each.shard.size
        for start in range(0, 1 if each.followed else max(size, 1), most):
            planned.append(Chunk(number, each, start))
            expansion = 1 if path == uncompressed_name(path) else TYPICAL_COMPRESSION
            weight += min(most, size - start) * expansion + _COST_OF_OPENING
            if weight >= most:
                yield planned
                planned, weight = [], 0
    if planned:
        yield planned


def scan_chunks(planned: Iterable[Chunk], sources: Mapping[str, Source], files: Files) -> list[ChunkScan]:
    scans = (_scan(chunk, sources[chunk.changed.source], files) for chunk in planned)
    return [scan for scan in scans if scan]


def cut_bytes() -> int:
    """About how far apart a shard's cuts are."""
    return tuning.PART_BYTES // 3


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
        is_plain_json = ends in (b"", b"{\n") and scan.pin.length <= cut_bytes()
        if scan.end and (chunk.changed.is_open or not is_plain_json):
            return scan._replace(end=_end_of(chunk.changed, scan.pin, followed, source, files))
    except FileError as error:
        found = files.stat(shard.path)
        if not found or (found.size, found.modified) != (shard.size, shard.modified):
            raise ShardChanged(shard.path) from error
        return None if chunk.start else ChunkScan(chunk, Pin(None, 0, 0, ()), damage=str(error))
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
    runs = Pin.run(0, page_digests(first_page, 0)), Pin.run(start, digests)
    pin = Pin(content.compression, content.hole, offset, runs)
    end = ShardEnd() if stop is None else None
    scan = ChunkScan(chunk, pin, heads, opening_of(first_page), tuple(cuts), newlines, end)
    return scan, first_page[:1] + data[-1:]


def _starting_with(first_page: bytes, rest: Iterator[bytes]) -> Iterator[bytes]:
    yield first_page
    if len(first_page) == tuning.SHARD_PAGE_BYTES:
        yield from rest


def _end_of(
    changed: ChangedShard, pin: Pin, followed: ShardRecord | None, source: Source, files: Files
) -> ShardEnd:
    try:
        opened = open_shard(changed.shard.pinned(pin), source, files)
    except ShardChanged:
        raise
    except ShardError:
        return ShardEnd()  # its reader says why, unless it proves to be a copy that is being made
    if opened and isinstance(opened.format, SideFile):
        return ShardEnd(is_stray=True)
    if not opened or pin.compression:
        return ShardEnd()
    how, tail, ends_row = opened.splitting, b"", False
    if how == "lines" or (how == "appended" and (changed.is_open or followed)):
        with blaming(changed.shard.path):
            tail = unfinished_tail(opened, known_row(followed))
        ends_row = how == "appended" and (changed.is_open or not tail)
    # People save tables without a last line end, so there only an open file is taken to be cut short.
    if how == "appended" and not changed.is_open:
        tail = b""
    text = tail[:REJECT_CHARACTERS].decode("utf-8-sig", errors="backslashreplace")
    return ShardEnd(how, len(tail), tail.count(b"\n"), text, ends_row)
