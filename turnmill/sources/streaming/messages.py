"""What a message is: a whole record, an utterance, an end marker, or of no use.

The source's decision says which, as it does for the records of a file. A stream has no rules of its own.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from turnmill.config import Source
from turnmill.config.source import Release
from turnmill.core.blocks import Conversations, Rows
from turnmill.core.limits import MAX_RECORD_BYTES
from turnmill.reading import Shard
from turnmill.reading.detection.decision import Decision
from turnmill.reading.detection.rows import conversation_ids
from turnmill.reading.detection.sample import Sample, known_texts
from turnmill.reading.formats.batches import ValueBatch
from turnmill.reading.formats.json_files import JsonBatch, decode_record
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.order import order_text, parse_order
from turnmill.reading.names import POSITION
from turnmill.reading.problems import FileError, MismatchError, RecordError
from turnmill.reading.spans import read_batches
from turnmill.reading.user_records import as_record, converted
from turnmill.reading.values import Path, as_json, as_key, at, dotted, path_to

_SHARD = Shard("messages.jsonl", "messages.jsonl", 0, 0.0)


class Message(NamedTuple):
    kind: Literal["whole", "utterance", "marker", "unusable"]
    line: bytes  # what a shard holds for it, without a line end
    conversation: str = ""  # of an utterance or a marker
    order: tuple[int, float] | None = None
    ends: bool = False
    problem: str = ""


class UnusableError(Exception):
    """Why a message cannot be read."""


def unusable(data: bytes, problem: str) -> Message:
    """A message whose line keeps the bytes and the cause. It is no JSON, so it is read as a reject."""
    cause, kept = json.dumps(problem), json.dumps(data.decode(errors="surrogateescape"))
    return Message("unusable", f"unusable {cause} {kept}".encode()[: MAX_RECORD_BYTES - 1], problem=problem)


def body_of(given: Any) -> bytes:
    """The JSON of a message that a pipeline hands in as bytes, text, a dict or a Row."""
    if isinstance(given, str):
        return given.encode(errors="surrogatepass")
    if isinstance(given, bytes):
        return given
    record = as_record(given)
    return b"" if isinstance(record, RecordError) else as_json(record).encode()


def as_file(messages: Sequence[Message]) -> bytes:
    return b"".join(message.line + b"\n" for message in messages)


def read_messages(messages: Sequence[Message], source: Source) -> Iterator[Conversations | Rows]:
    batch, _ = JsonBatch.of_lines(_SHARD, as_file(messages), 1)
    return read_batches([batch], Decision(source, source.wanted, is_stream=True))


class MessageReader:
    """Tells what kind a message is. It never raises, since a stream would retry the message for ever."""

    def __init__(self, source: Source, release: Release) -> None:
        self._source, self._end = source, release.end
        self._decision = Decision(source, is_stream=True)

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
            layout, row = self._layout(record)
            if layout.name != "rows" or layout.preset:
                return Message("whole", line)
            conversation, order = _conversation(row, layout.id or ()), self._order(row, layout.order or ())
            return Message("utterance", line, conversation, order, ends)
        except UnusableError as error:
            return unusable(data, str(error))

    def _ends(self, record: Any) -> bool:
        return any(
            (as_key(at(record, path_to(name, [record]))) or "").casefold() == str(value).casefold()
            for name, value in self._end.items()
        )

    def _marker(self, record: Any, line: bytes) -> Message | None:
        """The record as an end marker, or None if it has text."""
        sample, fields = Sample([record], self._source), self._source.fields
        if any(map(sample.values, known_texts(sample))):
            return None
        with suppress(UnusableError):
            layout, row = self._layout(record)
            if layout.name != "rows" or at(row, layout.text or layout.continuation):
                return None
        ids = [sample.find(name) or (name,) for name in fields.id or ()] or conversation_ids(sample)[:1]
        counter = [sample.find(name) or (name,) for name in fields.order or ()] or sample.filled(POSITION)[:1]
        order = None
        with suppress(UnusableError):
            order = self._order(record, counter)
        return Message("marker", line, _conversation(record, ids), order, ends=True)

    def _layout(self, record: Any) -> tuple[Layout, Any]:
        """The layout and the record, or the first record that the source's `reader` makes of it."""
        try:
            records = [*converted(ValueBatch.numbered(_SHARD, [(1, record)]), self._source.reader).values()]
            layout, found = self._decision.attempts(records)[0]
        except FileError as error:
            raise UnusableError(str(error)) from error
        if isinstance(found, MismatchError | FileError):
            raise UnusableError(found.detail if isinstance(found, MismatchError) else f"it {found}")
        return layout, records[0]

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
