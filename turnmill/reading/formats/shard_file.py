"""A stored file as a stream of UTF-8."""

import codecs
import io
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from turnmill.core.limits import BATCH_BYTES, EXPANSION_ALLOWANCE, HEAD_BYTES, MAX_RECORD_BYTES
from turnmill.reading.content import Content
from turnmill.reading.formats.batches import Splitting, is_valid
from turnmill.reading.problems import FileError, too_large
from turnmill.reading.shards import Shard, live_name
from turnmill.storage.files import Files

_PARQUET = b"PAR1"
_TYPICAL_LINE_BYTES = 4096


class ShardFile:
    """`head` is the start of the text, and all of it where `is_small`."""

    def __init__(self, shard: Shard, files: Files, encoding: str) -> None:
        self.files, self._listed = files, shard
        self.read_to = 0  # where the last chunk that was read ends in the content
        self.encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        with Content(shard, files) as content:
            self.compression, self.hole, length = content.compression, content.hole, content.length
            if length is not None:
                length = min(length, shard.size)  # less, to see a scanned shard as it was before it grew
            self.shard = shard if length is None else shard._replace(size=length)
            start = content.between(0, HEAD_BYTES)[:length]
            self.is_small = length <= HEAD_BYTES if length is not None else len(start) < HEAD_BYTES
            if length is None and not self.is_small and _is_repetitive(start):
                # Finding a bomb by decompressing it is far quicker than by parsing it.
                rest = content.chunks(HEAD_BYTES, None, HEAD_BYTES)
                deque(islice(rest, EXPANSION_ALLOWANCE // HEAD_BYTES), maxlen=0)
        # Whether offsets in the text are those of spans. In a compressed file only the scan makes them so.
        self.is_plain = length is not None and self.encoding == "utf-8"
        self.head = start.removeprefix(codecs.BOM_UTF8)
        if self.encoding != "utf-8" and not start.startswith(_PARQUET):
            self.is_small = False
            chunks = self.chunks(size=HEAD_BYTES)
            self.head = next(chunks, b"")
            self.is_small = next(chunks, None) is None

    @property
    def is_parquet(self) -> bool:
        return self.head.startswith(_PARQUET)

    @property
    def growth(self) -> Splitting:
        """Rows that are added can be read alone, if offsets and line numbers carry on."""
        return "appended" if self.is_plain and b"\n" in self.head else "whole"

    @property
    def extension(self) -> str:
        _, dot, extension = live_name(self.shard.name).lower().rsplit("/", 1)[-1].rpartition(".")
        return extension if dot else ""

    @property
    def whole_head(self) -> bytes:
        """The head without its unfinished line, which may stop inside a character."""
        if self.is_small:
            return self.head
        end = max(self.head.rfind(b"\n"), self.head.rfind(b"\r")) + 1
        return self.head[:end] or self.head.rstrip(bytes(range(128, 256)))

    def open(self) -> BinaryIO:
        """The content of a file that is not compressed, seekable."""
        return io.BufferedReader(Content(self._listed, self.files))

    def chunks(self, start: int = 0, stop: int | None = None, size: int = BATCH_BYTES) -> Iterator[bytes]:
        """The text, without a byte order mark. Only a plain file can be read in part."""
        stop = self.shard.size if stop is None else stop
        if self.is_small and (start, stop) == (0, self.shard.size):
            yield self.head
            return
        chunks = self._content(start, stop if self.is_plain else None, size)
        for chunk in chunks if self.encoding == "utf-8" else self._transcoded(chunks):
            yield chunk if start else chunk.removeprefix(codecs.BOM_UTF8)
            start = 1

    def lines(self, start: int, stop: int, size: int = BATCH_BYTES) -> Iterator[bytes]:
        """The text of a table or list, in whole lines."""
        return whole_lines(with_unix_line_ends(self.chunks(start, stop, size)))

    def last_lines(self, count: int) -> bytes:
        """The last `count` whole lines and what follows them. Reading stops past the limit on a record."""
        size = _TYPICAL_LINE_BYTES
        while True:
            start = max(self.shard.size - size, 0)
            end = self._content(start, self.shard.size, size) if self.is_plain else deque(self.chunks(), 2)
            # With one more byte, what follows the last line end is a line even if it is empty.
            lines = b"".join([*end, b"."]).splitlines(keepends=True)
            if len(lines) > count + 1 or not start or size > MAX_RECORD_BYTES:
                return b"".join(lines[-count - 1 :])[:-1]
            size *= 4

    def _content(self, start: int, stop: int | None, size: int) -> Iterator[bytes]:
        with Content(self._listed, self.files) as content:
            for chunk in content.chunks(start, stop, size):
                self.read_to = start = start + len(chunk)
                yield chunk

    def _transcoded(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        try:
            yield from (text.encode() for text in codecs.iterdecode(chunks, self.encoding))
        except UnicodeError as error:
            raise FileError(f"is not {self.encoding} text. {set_encoding('what it is')}") from error


def whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, cut only after line ends. The last line gets one if it has none."""
    pending: list[bytes | memoryview] = []
    for chunk in chunks:
        first, last = chunk.find(b"\n"), chunk.rfind(b"\n") + 1
        if sum(map(len, pending)) + (first if last else len(chunk)) > MAX_RECORD_BYTES:
            raise too_large("a line")
        if not last:
            pending.append(chunk)
            continue
        yield b"".join([*pending, memoryview(chunk)[:last]]) if pending else chunk[:last]
        pending = [chunk[last:]] if last < len(chunk) else []
    if any(pending):
        yield b"".join([*pending, b"\n"])


def with_unix_line_ends(chunks: Iterable[bytes]) -> Iterator[bytes]:
    after_return = False
    for chunk in chunks:
        rest = chunk.removeprefix(b"\n") if after_return else chunk
        after_return = chunk.endswith(b"\r")
        yield _without_returns(rest) if b"\r" in rest else rest


def _without_returns(text: bytes) -> bytes:
    array = np.frombuffer(text, np.uint8)
    following = array.take(np.flatnonzero(array == ord("\r")) + 1, mode="clip")
    if (following == ord("\n")).all():  # Python replaces one byte ten times as fast as a pair
        return text.replace(b"\r", b"")
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def is_utf8(data: bytes) -> bool:
    # Arrow checks far faster than `decode`, and without the GIL.
    offsets = pa.py_buffer(np.array([0, len(data)], np.int32))
    return data.isascii() or is_valid(pa.StringArray.from_buffers(1, offsets, pa.py_buffer(data)))


def set_encoding(value: str) -> str:
    return f"Set the source's `encoding` to {value}. For a file of feedback, set `feedback.encoding`."


def refuse_other_encoding(data: bytes, first_line: int = 1, tolerated: float | None = None) -> None:
    """Bad bytes among good UTF-8 are damage to single records. Without it, they are another encoding.

    Where each line stands alone, one line or a `tolerated` share of them counts as damage in any case.
    """
    if is_utf8(data):
        return
    lines = data.splitlines()
    foreign = {number: is_utf8(line) for number, line in enumerate(lines, first_line) if not line.isascii()}
    bad = [number for number, is_good in foreign.items() if not is_good]
    allowed = 0 if tolerated is None else max(1, tolerated * len(lines))
    if len(bad) > max(len(foreign) - len(bad), allowed):
        raise FileError(
            f"line {bad[0]} is not UTF-8. {set_encoding('what it is, on Windows often cp1252')} "
            "Or save the file as UTF-8."
        )


def _is_repetitive(text: bytes) -> bool:
    return 50 * len(zlib.compress(text, 1)) < len(text)
