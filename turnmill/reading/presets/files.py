"""How a preset opens a file of JSON or text."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from turnmill.config import Fields
from turnmill.reading.formats.batches import Format
from turnmill.reading.formats.json_files import Arrangement, JsonDocument, JsonLines
from turnmill.reading.formats.json_scanner import completed
from turnmill.reading.formats.shard_file import ShardFile, refuse_other_encoding
from turnmill.reading.presets.preset import Object, object_in
from turnmill.reading.problems import FileError
from turnmill.reading.shards import Span
from turnmill.reading.values import Path

# Every part of every file is shown to each signature, so these keep a plain log from being searched.
_OPENS_JSON = re.compile(rb'[\s\[]*\{\s*"')
_OPENS_LIST = re.compile(rb"\s*\[\s*\{")
_INDENTED = re.compile(rb"\s*\{[ \t]*[\r\n]")
_BETWEEN_VALUES = re.compile(rb"\}\r?\n\{")
_VALUES_JUDGED = 200


def json_head(file: ShardFile, key: str) -> Object:
    """The file's first JSON value, as far as its head goes. A list is under `[]`. Empty without the key."""
    end = _BETWEEN_VALUES.search(file.head)
    first = file.head[: end.start() + 1] if end else file.head
    return _first_value(first) if f'"{key}"'.encode() in first else Object()


@lru_cache(maxsize=1)
def _first_value(head: bytes) -> Object:
    try:
        value = json.loads(completed(head).decode(errors="replace"))
    except (ValueError, FileError):
        return Object()
    return Object(value if isinstance(value, dict) else {"[]": value})


def json_items(file: ShardFile, path: Path | None) -> Iterator[tuple[int, Any]]:
    """The items of the list at the path, or with None the whole values. A bad one is a RecordError."""
    arrangement = Arrangement("whole") if path is None else Arrangement("items", path)
    return numbered(
        JsonDocument(file, lambda _: arrangement, Fields(records=".".join(path or ()) or None)), file
    )


def json_lines(file: ShardFile) -> Iterator[tuple[int, Any]]:
    return numbered(JsonLines(file), file)


def json_values(file: ShardFile) -> Iterator[tuple[int, Any]]:
    """The file's objects: one a line, indented, or in a list."""
    if _OPENS_LIST.match(file.head):
        return json_items(file, ())
    return json_items(file, None) if _INDENTED.match(file.head) else json_lines(file)


def first_values(file: ShardFile, word: str) -> list[Object]:
    """The first of `json_values`, as far as the head goes. There are none unless it has the word."""
    if f'"{word}"'.encode() not in file.head:
        return []
    if _OPENS_LIST.match(file.head):
        return _first_value(file.head).objects("[]")[:_VALUES_JUDGED]
    # A long first line may go on past the head.
    if _INDENTED.match(file.head) or len(lines := file.head.splitlines()) == 1:
        return [_first_value(file.head)]
    return [object_in(line.decode(errors="replace")) for line in lines[:_VALUES_JUDGED]]


def numbered(found: Format, file: ShardFile) -> Iterator[tuple[int, Any]]:
    for batch in found.batches(Span(file.shard, 0, file.shard.size, 1)):
        yield from zip(batch.numbers.tolist(), batch.values(), strict=True)


def head_lines(file: ShardFile, count: int = 200) -> list[str]:
    """The first lines that are not blank, of a text that is not JSON."""
    if _OPENS_JSON.match(file.head):
        return []
    lines = (line.decode(errors="replace") for line in file.whole_head.splitlines() if line.strip())
    return list(islice(lines, count))


def text_lines(file: ShardFile) -> Iterator[tuple[int, str]]:
    """Every line as it is, by number."""
    number = 1
    for data in file.lines(0, file.shard.size):
        refuse_other_encoding(data, number)
        for line in data.split(b"\n")[:-1]:
            try:
                yield number, line.decode()
            except UnicodeDecodeError:
                raise FileError(f"line {number} is not UTF-8. Mend it, or export the file again.") from None
            number += 1
