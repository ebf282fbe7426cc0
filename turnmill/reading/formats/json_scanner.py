"""Finding where JSON values begin and end without parsing them, so that a document can be streamed."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from turnmill.core.arrays import Ints
from turnmill.core.limits import MAX_NESTING, MAX_RECORD_BYTES, MAX_VALUES, MB
from turnmill.reading.problems import FileError, Reason, RecordError, too_large
from turnmill.reading.values import decode_json

_QUOTE, _COMMA, _COLON = b'",:'
_IS_MARK = bytes(byte in b'"[]{},:' for byte in range(256))
_STEP = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_CLOSER = {ord("["): b"]", ord("{"): b"}"}
_KEY = re.compile(rb'\s*("(?:[^"\\]|\\.)*+")\s*:\s*', re.DOTALL)


class Marks(NamedTuple):
    """The brackets, commas and colons that are outside strings."""

    at: Ints
    byte: NDArray[np.uint8]
    depth: Ints  # after the mark


class Scanner:
    """Scans consecutive chunks of a text that starts outside any string."""

    def __init__(self, depth: int = 0) -> None:
        self.depth = depth
        self._in_string = False
        self._escaped = False

    def marks(self, chunk: bytes) -> Marks:
        if self._escaped and chunk:
            chunk, self._escaped = b" " + chunk[1:], False
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
            self._escaped = chunk.endswith(b"\\")
        at = np.flatnonzero(np.frombuffer(chunk.translate(_IS_MARK), np.bool_))
        byte = np.frombuffer(chunk, np.uint8)[at]
        is_quote = byte == _QUOTE
        in_string = np.logical_xor.accumulate(is_quote) ^ self._in_string
        self._in_string = bool(in_string[-1]) if len(at) else self._in_string
        outside = np.flatnonzero(~(in_string | is_quote))
        at, byte = at[outside], byte[outside]
        depth = self.depth + np.cumsum(_STEP[byte], dtype=np.int64)
        self.depth = int(depth[-1]) if len(at) else self.depth
        return Marks(at, byte, depth)


def beyond_limits(text: bytes) -> RecordError | None:
    """Why the text should not be decoded, if it should not."""
    scanner, count = Scanner(), 0
    for start in range(0, len(text), MB):
        marks = scanner.marks(text[start : start + MB])
        if marks.depth.max(initial=0) > MAX_NESTING:
            return RecordError(Reason.TOO_DEEP, f"it is nested more than {MAX_NESTING} levels deep")
        count += int(np.count_nonzero((marks.byte == _COMMA) | (_STEP[marks.byte] > 0)))
        if count > MAX_VALUES:
            return RecordError(Reason.TOO_MANY_VALUES, f"it holds more than {MAX_VALUES:,} values")
    return None


def completed(start: bytes) -> bytes:
    """The first value of a text that may stop short, cut back to its last comma and closed."""
    if problem := beyond_limits(start):
        raise FileError(f"cannot be read as one record: {problem.detail}, which is the limit.")
    marks = Scanner().marks(start)
    if len(ends := np.flatnonzero(marks.depth == 0)):
        return start[: marks.at[ends[0]] + 1]
    if not len(marks.at):
        return start
    opens = _STEP[marks.byte] > 0
    last = np.flatnonzero(opens | (marks.byte == _COMMA))[-1]
    levels = ((opens & (marks.depth == level))[: last + 1] for level in range(marks.depth[last], 0, -1))
    openers = [marks.byte[np.flatnonzero(level)[-1]] for level in levels]
    return start[: marks.at[last] + opens[last]] + b"".join(_CLOSER[opener] for opener in openers)


def split_member(member: bytes) -> tuple[str, bytes]:
    """The key and the value of `"key": value`."""
    with suppress(RecordError):
        if match := _KEY.match(member):
            return decode_json(match[1]), member[match.end() :]
    raise damaged("a key of an object cannot be read")


def damaged(problem: str) -> FileError:
    return FileError(f"is not valid JSON: {problem}. Mend the file, or replace it with a whole copy.")


class Document:
    """A JSON text that is consumed from the front. Each method goes on where the last one stopped."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._held = b""

    def rest(self) -> Iterator[bytes]:
        while (chunk := self._held or next(self._chunks, None)) is not None:
            self._held = b""
            yield chunk

    def peek(self) -> bytes:
        """The next byte that is not white space, or nothing at the end."""
        for chunk in self.rest():
            if chunk := chunk.lstrip():
                self._held = chunk
                break
        return self._held[:1]

    def enter(self, key: str) -> bool:
        """Move to the value of this key of the object that comes next, if it has one."""
        if self.peek() != b"{":
            return False
        scanner, before = Scanner(), b""
        for chunk in self.rest():
            marks = scanner.marks(chunk)
            for colon in marks.at[(marks.byte == _COLON) & (marks.depth == 1)].tolist():
                near = before + chunk[:colon] if colon < 1024 else chunk[colon - 1024 : colon]
                if _last_string(near) == key:
                    self._held = chunk[colon + 1 :]
                    return True
            before = (before + chunk[-1024:])[-1024:]
        return False

    def leave(self, depth: int) -> None:
        """Move past the end of the objects that were entered."""
        scanner = Scanner(depth)
        for chunk in self.rest():
            marks = scanner.marks(chunk)
            if len(ends := marks.at[marks.depth == 0]):
                self._held = chunk[ends[0] + 1 :]
                return
        raise damaged("it stops before its end, so it may be truncated")

    def items(self) -> Iterator[list[bytes]]:
        """The elements of the array, or the members of the object, that comes next: a few MB at a time."""
        closer = _CLOSER[self.peek()[0]]
        self._held = self._held[1:]
        scanner, pending = Scanner(1), _Pending()
        for chunk in self.rest():
            marks = scanner.marks(chunk)
            _refuse_depth(marks)
            commas, ends = marks.at[(marks.byte == _COMMA) & (marks.depth == 1)], marks.at[marks.depth == 0]
            if not len(ends):
                yield pending.cut(chunk, commas.tolist(), gap=1)
                continue
            end = int(ends[0])
            if chunk[end : end + 1] != closer:
                raise damaged("its brackets do not match")
            self._held = chunk[end + 1 :]
            yield pending.cut(chunk[: end + 1], [*commas[commas < end].tolist(), end], gap=1)
            return
        raise damaged("it stops before its end, so it may be truncated")

    def values(self) -> Iterator[list[bytes]]:
        """The objects or arrays that follow one another to the end of the text."""
        scanner, pending = Scanner(), _Pending()
        for chunk in self.rest():
            marks = scanner.marks(chunk)
            _refuse_depth(marks)
            ends = marks.at[(marks.depth == 0) & (_STEP[marks.byte] < 0)] + 1
            yield [value.lstrip(b", \t\r\n") for value in pending.cut(chunk, ends.tolist(), gap=0)]
        if b"".join(pending.chunks).strip(b", \t\r\n"):
            raise damaged("it stops in the middle of a value, so it may be truncated")


class _Pending:
    """The start of an item whose end has not come yet."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []

    def cut(self, chunk: bytes, cuts: list[int], gap: int) -> list[bytes]:
        """The items that end at the cuts, each of which is followed by `gap` bytes that belong to none."""
        if sum(map(len, self.chunks)) + (cuts[0] if cuts else len(chunk)) > MAX_RECORD_BYTES:
            raise too_large("a JSON value")
        starts = [0, *(cut + gap for cut in cuts)]
        items = [chunk[start:stop] for start, stop in zip(starts, cuts, strict=False)]
        if items:
            items[0], self.chunks = b"".join([*self.chunks, items[0]]), []
        self.chunks.append(chunk[starts[-1] :])
        return [stripped for item in items if (stripped := item.strip())]


def _last_string(text: bytes) -> str | None:
    match = re.search(rb'[{,]\s*("(?:[^"\\]|\\.)*+")\s*\Z', text, re.DOTALL)
    try:
        return decode_json(match[1]) if match else None
    except RecordError:
        return None


def _refuse_depth(marks: Marks) -> None:
    if marks.depth.max(initial=0) > MAX_NESTING:
        raise FileError(f"is nested more than {MAX_NESTING} levels deep, which is the limit.")
