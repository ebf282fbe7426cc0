"""Signs that a file's writer has only paused."""

from typing import NamedTuple

from turnmill.config import Source
from turnmill.core.errors import ShardError
from turnmill.dataset.catalog import ShardRecord
from turnmill.reading import Shard, open_shard
from turnmill.reading.content import Content
from turnmill.reading.formats.json_document import JsonDocument
from turnmill.reading.growth import can_read_on, unfinished_tail
from turnmill.reading.problems import FileError
from turnmill.sources.checksums import has_same_ends, known_row
from turnmill.storage.files import Files


class Ending(NamedTuple):
    """How a file stands at one size."""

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
