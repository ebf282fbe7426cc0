"""What a message is: a whole record, an utterance, an end marker, or of no use.

The reader of files decides, from a file of that one message. So a stream has no rules of its own for fields.
"""

import io
import json
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any, BinaryIO, Literal, NamedTuple

import pyarrow as pa

from turnmill.blocks import Conversations, Rows
from turnmill.config import Source
from turnmill.config.stream import Release
from turnmill.errors import ShardError
from turnmill.files import Files
from turnmill.limits import MAX_RECORD_BYTES
from turnmill.reading import Shard, Span, read_spans
from turnmill.reading.detection.messages import known_texts
from turnmill.reading.detection.rows import conversation_ids
from turnmill.reading.detection.sample import Sample
from turnmill.reading.formats.json_batch import decode_record
from turnmill.reading.formats.python_values import batch_of
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.order import parse_order
from turnmill.reading.layouts.rows import order_text
from turnmill.reading.names import POSITION
from turnmill.reading.problems import FileError, RecordError
from turnmill.reading.spans import Reader
from turnmill.reading.values import Path, as_json, as_key, at, dotted, path_to

_REMEMBERED_OUTLINES = 1024
_OUTLINE_DEPTH = 3


class Message(NamedTuple):
    kind: Literal["whole", "utterance", "marker", "unusable"]
    line: bytes  # what a shard holds for it, without a line end
    form: str = ""  # messages of one form can share a shard
    conversation: str = ""  # of an utterance or a marker
    order: tuple[int, float] | None = None
    ends: bool = False
    problem: str = ""


class UnusableError(Exception):
    """Why a message, or a file of messages, cannot be read."""


def unusable(data: bytes, problem: str) -> Message:
    """Its line keeps the bytes and the cause. It is no JSON, so that every reading counts it as a reject."""
    cause, kept = json.dumps(problem), json.dumps(data.decode(errors="surrogateescape"))
    return Message("unusable", f"unusable {cause} {kept}".encode()[: MAX_RECORD_BYTES - 1], problem=problem)


def body_of(given: Any) -> bytes:
    """The JSON of a message that a pipeline hands in as bytes, text, a dict or a Row."""
    if isinstance(given, str):
        return given.encode(errors="surrogatepass")
    if isinstance(given, bytes):
        return given
    (record,) = batch_of([given], _shard_of(b"")).values()
    return b"" if isinstance(record, RecordError) else as_json(record).encode()


def as_file(messages: Sequence[Message]) -> bytes:
    return b"".join(message.line + b"\n" for message in messages)


def read_file(data: bytes, source: Source) -> Iterator[Conversations | Rows]:
    shard = _shard_of(data)
    return read_spans([Span(shard, 0, len(data), 1)], source, source.keep, _OneFile(data))


def require_readable(data: bytes, source: Source) -> None:
    """Raises UnusableError where the reader would refuse the whole file."""
    try:
        deque(read_file(data, source), maxlen=0)
    except ShardError as error:
        raise UnusableError(f"it {error.problem}") from error


def layout_of(data: bytes, source: Source) -> Layout:
    """How a file of messages would be read. Raises UnusableError."""
    try:
        opened = Reader(source, ()).open(_shard_of(data), _OneFile(data))
    except ShardError as error:
        raise UnusableError(f"it {error.problem}") from error
    if opened is None or opened.format.splitting != "lines":
        raise UnusableError("it is not one record. Publish each record as a message of its own.")
    if opened.layout.needs_whole_file:
        raise UnusableError("it is an utterance with no order. Name a counter or a time in `fields.order`.")
    # Nearly anything would pass for a statement.
    if opened.layout.name == "text" and source.layout != "text":
        raise UnusableError("it has no speaker and no turns. If that is meant, set `layout` to rows or text.")
    return opened.layout


class MessageReader:
    """Never raises on a message, since a stream would retry it for ever."""

    def __init__(self, source: Source, release: Release) -> None:
        self._source, self._end = source, release.end
        self._known: dict[Hashable, tuple[Layout, str]] = {}

    def read(self, data: bytes) -> Message:
        record = decode_record(data)
        if isinstance(record, RecordError):
            return unusable(data, f"{record.reason}: {record.detail}")
        if not isinstance(record, dict | list) or not record:
            return unusable(data, "it is empty, or not a JSON object")
        # In valid JSON a line end is only ever white space.
        line = data.removeprefix(b"\xef\xbb\xbf").strip().replace(b"\n", b" ").replace(b"\r", b" ")
        ends = self._ends(record)
        try:
            if ends and (marker := self._marker(record, line)):
                return marker
            layout, form = self._layout(record, line)
            if layout.name != "rows":
                return Message("whole", line, form)
            conversation, order = _conversation(record, layout.id), self._order(record, layout.order)
            return Message("utterance", line, form, conversation, order, ends)
        except UnusableError as error:
            return unusable(data, str(error))

    def _ends(self, record: Any) -> bool:
        return any(
            (as_key(at(record, path_to(name, [record]))) or "").casefold() == str(value).casefold()
            for name, value in self._end.items()
        )

    def _marker(self, record: Any, line: bytes) -> Message | None:
        """An end that says nothing."""
        sample, fields = Sample([record]), self._source.fields
        if any(map(sample.values, known_texts(sample, fields))):
            return None
        with suppress(UnusableError):
            layout, _ = self._layout(record, line)
            if layout.name != "rows" or at(record, layout.text):
                return None
        ids = [sample.find(name) or (name,) for name in fields.id or ()] or conversation_ids(sample)[:1]
        counter = [sample.find(fields.order) or (fields.order,)] if fields.order else sample.filled(POSITION)
        order = None
        with suppress(UnusableError):
            order = self._order(record, counter[:1])
        return Message("marker", line, "", _conversation(record, ids), order, ends=True)

    def _layout(self, record: Any, line: bytes) -> tuple[Layout, str]:
        outline = _outline(record, _OUTLINE_DEPTH)
        if outline not in self._known:
            if len(self._known) >= _REMEMBERED_OUTLINES:
                self._known.clear()
            layout = layout_of(line + b"\n", self._source)
            parts = layout.turns, layout.speaker, layout.text, layout.context, layout.continuation
            self._known[outline] = layout, repr((layout.name, layout.id, layout.order, *parts))
        return self._known[outline]

    def _order(self, record: Any, paths: Sequence[Path]) -> tuple[int, float]:
        text = order_text(record, paths) or ""
        if text.isascii() and text.isdecimal() and len(text) < 19:
            return int(text), 0.0
        dates = self._source.dates
        try:
            order = parse_order(pa.array([text]), None if dates is None else dates == "day_first")
        except FileError as error:
            raise UnusableError(f"it {error}") from error
        if not order.is_read[0]:
            raise UnusableError(f"its {' and '.join(map(dotted, paths))} is not a number or a time")
        return int(order.whole[0]), float(order.fraction[0])


def _conversation(record: Any, paths: Sequence[Path]) -> str:
    parts = [as_key(at(record, path)) for path in paths]
    if not parts or None in parts:
        raise UnusableError("it names no conversation. Check `fields.id`.")
    return json.dumps(parts)


def _outline(value: Any, depth: int) -> Hashable:
    """The keys of a value and which of them are filled, with the first item standing for a list."""
    if isinstance(value, dict) and depth:
        return tuple((key, _outline(inner, depth - 1)) for key, inner in value.items())
    if isinstance(value, list) and depth:
        return list, *(_outline(inner, depth - 1) for inner in value[:1])
    return None if value == "" else type(value).__name__


def _shard_of(data: bytes) -> Shard:
    return Shard("messages.jsonl", "messages.jsonl", len(data), 0.0)


class _OneFile(Files):
    def __init__(self, data: bytes) -> None:
        self._data = data

    def open(self, path: str) -> BinaryIO:
        return io.BytesIO(self._data)
