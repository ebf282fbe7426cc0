"""Files that grow: whether one starts with what was read of it, where its whole records end, and reading on.

A checksum is the sum of the pages' digests. So parts of a file are scanned apart, and a log that grew needs
only its last page read again. A head is the digest of the first 1, 2, 4... bytes, up to a page. It finds the
few records that a file may go on with.
"""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import xxhash

from turnmill.config import Source
from turnmill.core import tuning
from turnmill.core.errors import ShardError
from turnmill.core.limits import BATCH_BYTES, MAX_RECORD_BYTES
from turnmill.dataset.catalog import ShardRecord
from turnmill.reading import Shard
from turnmill.reading.content import Content, page_digests, page_start
from turnmill.reading.formats.delimited import Delimited
from turnmill.reading.formats.json_files import JsonDocument, JsonLines, decode_record
from turnmill.reading.opening import OpenShard, open_shard
from turnmill.reading.problems import FileError, Reason, RecordError
from turnmill.storage.files import Files, is_remote

_FORMAT_1_CHUNK_BYTES = 4 << 20
_READ_ON = ("lines", "appended")
_OVERWRITE = "build the dataset again with --overwrite."


def checksum_of(digests: Iterable[int]) -> str:
    return f"{sum(digests) % (1 << 64):016x}"


def heads_of(first_page: bytes) -> tuple[str, ...]:
    view = memoryview(first_page)
    return tuple(xxhash.xxh3_64_hexdigest(view[: 1 << power]) for power in range(len(view).bit_length()))


def head_among(heads: tuple[str, ...], length: int) -> str:
    """The longest head that lies within this many bytes."""
    within = heads[: length.bit_length()]
    return within[-1] if within else ""


def opening_of(first_page: bytes) -> str:
    """A digest of the first two lines. Most edits leave them alone, and a new log has others."""
    return xxhash.xxh3_64_hexdigest(b"\n".join(first_page.split(b"\n", 2)[:2]))


def starts_with(content: Content, record: ShardRecord) -> bool:
    """Whether the content starts with what the record has read. It reads all of that to find out."""
    if record.head not in heads_of(content.between(0, tuning.SHARD_PAGE_BYTES)):
        return False
    digests, start = [], 0
    for chunk in content.chunks(0, record.read_to, BATCH_BYTES):
        digests += page_digests(chunk, start)
        start += len(chunk)
    return checksum_of(digests) == record.checksum


def has_same_ends(content: Content, record: ShardRecord) -> bool:
    """Whether the first and the last page that the record has read are as they were."""
    if not record.read_to or content.compression:
        return False
    start = page_start(record.read_to - 1)
    last = checksum_of(page_digests(content.between(start, record.read_to), start))
    return last == record.last_page and record.head in heads_of(content.between(0, tuning.SHARD_PAGE_BYTES))


def known_row(followed: ShardRecord | None) -> tuple[int, int]:
    """The offset and line at which a table's row is known to begin, in a file that has the same ends."""
    return (followed.read_to, followed.lines + 1) if followed and followed.ends_row else (0, 1)


def starts_with_format_1(file: BinaryIO, record: ShardRecord) -> bool:
    """`starts_with` for a record of format 1, which has no head, and a checksum of all the stored bytes."""
    starts = range(0, record.size, _FORMAT_1_CHUNK_BYTES)
    chunks = (file.read(min(_FORMAT_1_CHUNK_BYTES, record.size - start)) for start in starts)
    return xxhash.xxh3_128_hexdigest(b"".join(map(xxhash.xxh3_128_digest, chunks))) == record.checksum


def unfinished_tail(opened: OpenShard, known_row: tuple[int, int] = (0, 1)) -> bytes:
    """What follows the last record that is sure to be whole, in a file of lines or rows.

    `known_row` is the offset and line at which a row is known to begin, so that a table is parsed from there.
    """
    file = opened.file
    tail = file.last_lines(0)
    if len(tail) > MAX_RECORD_BYTES:
        return b""  # the reader refuses it
    if isinstance(opened.format, JsonLines):
        found = decode_record(tail.strip() or b"0")
        is_cut = isinstance(found, RecordError) and found.reason in (Reason.NOT_JSON, Reason.NOT_UTF8)
        return tail if is_cut else b""
    return file.last_lines(count) if (count := _lines_in_open_cell(opened, *known_row)) else tail


def can_read_on(opened: OpenShard) -> bool:
    return opened.splitting in _READ_ON


def require_continuation(now: OpenShard | None, read_to: int, ends_row: bool) -> None:
    """Refuse a grown file unless reading on from `read_to` is the same as reading it whole."""
    if now is None or not can_read_on(now):
        raise FileError(
            "has grown since it was committed. Only JSON Lines, tables and lines of text in UTF-8 can "
            f"be read on, and utterances need an order. Put new data in a new file, or {_OVERWRITE}"
        )
    before = open_shard(now.file.shard._replace(size=read_to), now.layout.source, now.file.files)
    if before is None:
        return
    if before.splitting == "appended" and not ends_row and _splits_row(before, now):
        raise FileError(
            "was committed while it stopped inside a row, or with a quote left open, and has grown since. "
            f"Wait until it ends with a whole row, and {_OVERWRITE}"
        )
    if _reading(before) != _reading(now) and _has_records(before):
        raise FileError(
            "has grown since it was committed, and its further records show that the first ones were read "
            "in another way than they would be now. Check the source's `layout` and `fields.order` with "
            f"`turnmill preview`, and {_OVERWRITE}"
        )


def _has_records(opened: OpenShard) -> bool:
    return any(map(len, opened.format.first_batches(opened.file.shard)))


def _lines_in_open_cell(opened: OpenShard, start: int = 0, line: int = 1) -> int:
    return opened.format.lines_in_open_cell(start, line) if isinstance(opened.format, Delimited) else 0


def _splits_row(before: OpenShard, now: OpenShard) -> bool:
    size = before.file.shard.size
    around = b"".join(now.file.chunks(size - 1, size + 1))
    return not {*around} & {*b"\r\n"} or _lines_in_open_cell(before) > 0


def _reading(opened: OpenShard) -> tuple[object, ...]:
    """How a file is read, in all that must not change as it grows. JSON records find their own layouts."""
    layout, form = opened.layout, opened.format
    table = (form.dialect.delimiter, form.dialect.columns) if isinstance(form, Delimited) else None
    rows = (layout.id, layout.order) if layout.name == "rows" else None
    return table, rows, layout.needs_whole_file, isinstance(form, JsonLines) or (form.name, layout.name)


class Ending(NamedTuple):
    """How a file ends at its present size, which shows whether its writer has only paused."""

    looks_whole: bool  # also where the reader will find out for itself, as it does for gzip or Parquet
    lines_end: int | None = None  # after its last whole record, in a file that can be read on from there
    has_rows: bool = False  # whose conversations a cut would tear
    is_text: bool = False  # which has no closing mark, so that a cut may fall inside a record


def ending_of(shard: Shard, source: Source, files: Files, followed: ShardRecord | None = None) -> Ending:
    try:
        opened = open_shard(shard, source, files)
        if opened is None:
            return Ending(looks_whole=False)
        if opened.file.compression or opened.file.is_parquet or isinstance(opened.format, JsonDocument):
            return Ending(looks_whole=True)
        with Content(shard, files) as content:
            followed = (
                followed if followed and followed.ends_row and has_same_ends(content, followed) else None
            )
        tail = unfinished_tail(opened, known_row(followed))
    except (ShardError, FileError):
        return Ending(looks_whole=True)
    end = shard.size - len(tail) if can_read_on(opened) else None
    return Ending(not tail, end, opened.layout.name == "rows", is_text=opened.splitting != "lines")


def open_for_writing(paths: Iterable[str]) -> set[str]:
    """The local files among these that a process has open for writing, as far as Linux shows."""
    wanted: dict[tuple[int, int], str] = {}
    for path in paths:
        if not is_remote(path):
            with suppress(OSError):
                info = os.stat(path)
                wanted[info.st_dev, info.st_ino] = path
    return {wanted[identity] for identity in _written_files() if identity in wanted} if wanted else set()


def _written_files() -> Iterator[tuple[int, int]]:
    for process in filter(str.isdecimal, _names_in("/proc")):
        for descriptor in _names_in(f"/proc/{process}/fd"):
            link = f"/proc/{process}/fd/{descriptor}"
            with suppress(OSError):
                if os.lstat(link).st_mode & stat.S_IWUSR:
                    info = os.stat(link)
                    yield info.st_dev, info.st_ino


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
