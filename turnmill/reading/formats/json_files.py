"""Files of JSON: one record a line, or an array, an object keyed by id, or whole values."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

from turnmill.config import Fields
from turnmill.core import tuning
from turnmill.core.limits import HEAD_BYTES, MAX_RECORD_BYTES
from turnmill.reading.formats.batches import Batch, Format, ValueBatch
from turnmill.reading.formats.json_batch import JsonBatch, decode_record
from turnmill.reading.formats.json_scanner import Document, completed, damaged, split_member
from turnmill.reading.formats.shard_file import ShardFile, whole_lines, with_unix_line_ends
from turnmill.reading.names import RECORDS, plain_name
from turnmill.reading.problems import AmbiguityError, FileError, RecordError
from turnmill.reading.shards import Shard, Span
from turnmill.reading.values import Path, dotted, json_problem

# An object with more is one of records, keyed by their ids.
_MANY_MEMBERS = 64


class JsonLines(Format):
    name, is_streamed = "JSON Lines", True

    def __init__(self, file: ShardFile) -> None:
        self._file = file
        self._ends_in_returns = b"\n" not in file.head and b"\r" in file.head.rstrip()
        self.splitting = "lines" if file.is_plain and not self._ends_in_returns else "whole"

    def batches(self, span: Span) -> Iterator[Batch]:
        if self._file.is_small and (span.start, span.stop) == (0, span.shard.size):
            return iter(self._all_of_small_file)
        chunks = self._file.chunks(span.start, span.stop, tuning.JSON_LINES_BYTES)
        return self._batches(chunks, span.first_line)

    def first_batches(self, shard: Shard) -> Iterator[Batch]:
        if self._file.is_small:
            return iter(self._all_of_small_file)
        return self._batches(self._file.chunks(size=HEAD_BYTES), 1)

    @cached_property
    def _all_of_small_file(self) -> list[Batch]:
        return list(self._batches([self._file.head], 1))

    def _batches(self, chunks: Iterable[bytes], line: int) -> Iterator[Batch]:
        for data in whole_lines(with_unix_line_ends(chunks) if self._ends_in_returns else chunks):
            batch, line = JsonBatch.of_lines(self._file.shard, data, line)
            yield batch


class Arrangement(NamedTuple):
    """How a document holds its records: as the items at a path, by column, or by being one."""

    kind: Literal["items", "columns", "whole"]
    path: Path = ()


class JsonDocument(Format):
    name = "JSON"

    def __init__(self, file: ShardFile, arrange: Callable[[Any], Arrangement], given: Fields) -> None:
        """`arrange` judges a document from its start. `given` has the fields that the config names."""
        self._file, self._arrange, self._records_named = file, arrange, bool(given.records)
        self._outline = _start_of(file.head) if file.is_small else _outline(file, given)
        self.arrangement = arrange(self._outline)
        if self.arrangement.kind != "items" and not file.is_small:
            # One record has to fit in memory, and what lies past the head may show that it is several.
            first = next(chain.from_iterable(Document(file.chunks()).values()))
            self._outline = _start_of(first)
            self.arrangement = arrange(self._outline)
        self.is_streamed = self.arrangement.kind != "columns"

    def batches(self, span: Span) -> Iterator[Batch]:
        document, first = Document(self._file.chunks()), 1
        if self.arrangement.kind == "columns":
            yield ValueBatch.numbered(span.shard, enumerate(_rows_of_columns(document), 1))
            return
        wholes = ((None, values) for values in document.values())
        for keys, items in self._items(document) if self.arrangement.kind == "items" else wholes:
            if items:
                yield JsonBatch.of_items(span.shard, items, first, keys)
                first += len(items)

    def _items(self, document: Document) -> Iterator[tuple[list[str] | None, list[bytes]]]:
        path = self.arrangement.path
        if not all(document.enter(key) for key in path) or document.peek() not in (b"[", b"{"):
            raise FileError(f"has no list of records under {dotted(path)!r}. Check `fields.records`.")
        is_keyed = document.peek() == b"{"
        for items in document.items():
            if is_keyed:
                members = [split_member(item) for item in items]
                yield [key for key, _ in members], [value for _, value in members]
            else:
                yield None, items
        if path and not self._records_named:
            self._refuse_more_records(document)
        elif path:
            document.leave(len(path))
        if document.peek():
            raise damaged("more text follows the end of its first value")

    def _refuse_more_records(self, document: Document) -> None:
        """A second list of records, such as a validation set, may start far past the head."""
        path, rest = self.arrangement.path, bytearray()
        for chunk in document.rest():
            rest += chunk
            if len(rest) > MAX_RECORD_BYTES:
                break
        others = decode_record(b'{"":' * len(path) + b"0" + rest) if len(rest) <= MAX_RECORD_BYTES else None
        if isinstance(others, RecordError):
            raise damaged(f"after {dotted(path)!r}, it is broken or truncated")
        if others is None or self._would_change_arrangement(others):
            raise AmbiguityError(
                f"holds records under {dotted(path)!r}, and more after them. Name the list to read in "
                "`fields.records`, and give each further list a source of its own."
            )

    def _would_change_arrangement(self, others: dict[str, Any]) -> bool:
        """Whether the members after the records hold more, or would have a small document read another way."""
        found, whole = self._arrange(others), self._outline | {key: others[key] for key in others if key}
        return bool(found.kind == "items" and found.path) or self._arrange(whole) != self.arrangement


def is_split_table(document: dict[str, Any]) -> bool:
    """Whether it has the names under `columns` and the rows under `data`."""
    names, rows = document.get("columns"), document.get("data")
    if not (isinstance(names, list) and isinstance(rows, list) and rows):
        return False
    return isinstance(rows[0], list) and all(isinstance(name, str) for name in names)


def _rows_of_columns(document: Document) -> list[Any]:
    """The records of a table, in any of the ways in which pandas writes one."""
    first, *others = chain.from_iterable(document.values())
    columns = decode_record(first)
    if isinstance(columns, RecordError) or others:
        raise damaged("its columns cannot be read" if others else columns.detail)
    if is_split_table(columns):
        names = columns["columns"]
        return [
            dict(zip(names, row, strict=True)) if isinstance(row, list) and len(row) == len(names) else row
            for row in columns["data"]
        ]
    lists = [list(column.values()) if isinstance(column, dict) else column for column in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]


def _outline(file: ShardFile, given: Fields) -> Any:
    """The start of a large document, as far as possible with the shape that a small one would show."""
    start = _start_of(file.head)
    if isinstance(start, list):
        return start[:-1] or start  # the last item is cut short
    # What stands after a long list may show that the list is only a part of one record. A list with a name
    # such as `data` is not worth passing over for that, so what follows it is judged once it has been read.
    keys = [*start] if isinstance(start, dict) else []
    if 0 < len(keys) < _MANY_MEMBERS and (given.turns or plain_name(keys[-1]) not in RECORDS):
        document = Document(file.chunks())
        with suppress(FileError):  # a member that is too large for one record
            members = chain.from_iterable(document.items())
            for key, value in map(split_member, islice(members, _MANY_MEMBERS)):
                start[key] = _start_of(value[:HEAD_BYTES] if value.startswith((b"[", b"{")) else value)
    return start


def _start_of(head: bytes) -> Any:
    """Bad text is let through here, since it only costs the record that holds it."""
    try:
        return json.loads(completed(head).decode(errors="replace"))
    except json.JSONDecodeError as error:
        raise damaged(f"on line {error.lineno}, {json_problem(error)}") from None
    except ValueError:
        raise damaged("a number has too many digits") from None
