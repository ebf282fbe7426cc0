"""Telling a file's format from its content, with its extension as a hint."""

import codecs
import re
from functools import partial

from turnmill.config import Source
from turnmill.reading.detection.documents import arrangement_of
from turnmill.reading.detection.pairs import is_transcript, separator_in
from turnmill.reading.formats.batches import Format
from turnmill.reading.formats.dialects import Dialect, dialect_of
from turnmill.reading.formats.json_batch import decode_record
from turnmill.reading.formats.json_document import Arrangement, JsonDocument
from turnmill.reading.formats.json_lines import JsonLines
from turnmill.reading.formats.plain_text import TextLines, WholeText
from turnmill.reading.formats.stored import Stored, refuse_other_encoding
from turnmill.reading.problems import FileError, Reason, RecordError

_LINE_EXTENSIONS = ("jsonl", "ndjson", "jsonlines", "jl")
_TABLE_EXTENSIONS = {"csv": ",", "tsv": "\t", "tab": "\t", "psv": "|"}
_LINES_JUDGED = 20
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or text",
    b"ARROW1": "an Arrow file. Write it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow stream. Write it as Parquet, with `to_parquet` in `datasets`",
    b"Obj\x01": "an Avro file. Write it as Parquet or JSON Lines",
    b"SQLite format": "a database. Export its table as CSV",
    b"%PDF": "a PDF. Save its text",
    b"<?xml": "XML. Convert it to JSON Lines",
    b"<!DOCTYPE": "a web page, perhaps from a download that failed. Fetch the data again",
    b"<!doctype": "a web page, perhaps from a download that failed. Fetch the data again",
    b"<html": "a web page, perhaps from a download that failed. Fetch the data again",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the data",
}


def detect_format(stored: Stored, source: Source) -> Format | None:
    """None for a file with nothing in it."""
    head, extension = stored.head, stored.extension
    if stored.is_parquet:
        from turnmill.reading.formats.parquet import Parquet

        return Parquet(stored)
    _refuse_foreign(head, extension)
    if stored.is_small and (not head or head.isspace()):
        return None
    if found := _json_format(stored, source):
        return found
    return _text_format(stored, source)


def _refuse_foreign(head: bytes, extension: str) -> None:
    if head.startswith(tuple(_FOREIGN)):
        what = next(what for magic, what in _FOREIGN.items() if head.startswith(magic))
        raise FileError(f"is in a format that Turnmill does not read. It is {what}.")
    if head[257:262] == b"ustar":
        raise FileError("is a tar archive, which Turnmill does not read. Unpack it.")
    if extension == "parquet" and head:
        raise FileError(
            "is named as Parquet, but does not start as Parquet does. Replace it with a whole copy."
        )
    start = head[:400]
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or 8 * start.count(0) > len(start):
        raise FileError(
            'is not UTF-8 text. If it is UTF-16, as Windows saves "Unicode", set the source\'s `encoding: utf-16`.'
        )


def _json_format(stored: Stored, source: Source) -> Format | None:
    extension, lines = stored.extension, _first_lines(stored.head, 2)
    is_named = extension in (*_LINE_EXTENSIONS, "json")
    if not lines:
        return JsonLines(stored) if is_named else None
    first = decode_record(lines[0]) if lines[0].endswith((b"}", b"]", b'"')) else None
    is_whole = isinstance(first, dict | list)
    opens = re.match(rb'\{\s*(["}]|$)|\[\s*([{\["\]]|$)', lines[0])
    if not (
        is_named or (opens and (is_whole or extension not in _TABLE_EXTENSIONS)) or _are_json_lines(stored)
    ):
        return None
    refuse_other_encoding(_whole_lines_of(stored), tolerated=source.max_rejected or 1e-9)
    if not source.fields.records:
        if (is_whole and len(lines) > 1) or (not is_whole and _are_json_lines(stored)):
            return JsonLines(stored)
        is_pretty = lines[0] in (b"{", b"[") or lines[0].endswith((b"[", b"{")) or lines[0].startswith(b"[")
        if extension in _LINE_EXTENSIONS and not is_whole and not is_pretty:
            return JsonLines(stored)
    if not lines[0].startswith((b"{", b"[")):
        problem = decode_record(lines[0])
        detail = problem.detail if isinstance(problem, RecordError) else "it starts with neither [ nor {"
        raise FileError(f"is not valid JSON: on its first line, {detail}.")
    document = JsonDocument(stored, partial(arrangement_of, source=source), bool(source.fields.records))
    # A log that has only its first line yet.
    return JsonLines(stored) if is_whole and document.arrangement == Arrangement("whole") else document


def _are_json_lines(stored: Stored) -> bool:
    """Whether most lines are records, though the first may be broken."""
    lines, extension = _first_lines(stored.head, _LINES_JUDGED), stored.extension
    if lines[0] in (b"[", b"{") or extension in _TABLE_EXTENSIONS:
        return False
    is_named = extension in (*_LINE_EXTENSIONS, "json")
    if (
        lines[0].startswith(b"[")
        and lines[-1].endswith(b"]")
        and lines[1:2]
        and lines[1].startswith(b"{")
        and extension == "json"
    ):
        return False
    found = [
        decode_record(line) for line in lines if line.startswith((b"{", b"[", b'"') if is_named else b"{")
    ]
    whole = sum(not isinstance(each, RecordError) or each.reason != Reason.NOT_JSON for each in found)
    return 2 * whole >= len(lines)


def _text_format(stored: Stored, source: Source) -> Format:
    data = _whole_lines_of(stored)
    refuse_other_encoding(data)
    text = data.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    lines = [line + "\n" for line in text.split("\n", 2000)[:2000]]
    fields, extension = source.fields, stored.extension
    given = (
        *(fields.id or ()),
        *(fields.context or ()),
        fields.speaker,
        fields.text,
        fields.order,
        fields.continuation,
    )
    named = [name for name in (*given, fields.turns, fields.parent) if name]
    is_table = (
        extension in _TABLE_EXTENSIONS
        or bool(source.delimiter or named)
        or source.layout in ("rows", "pairs")
    )
    if is_table or source.layout == "auto":
        dialect = dialect_of(lines, source.delimiter, _TABLE_EXTENSIONS.get(extension, "\t"), named)
        if (
            is_table and (dialect.header or len(dialect.columns) > 1 or extension == "csv")
        ) or _is_plainly_table(dialect):
            from turnmill.reading.formats.delimited import Delimited

            return Delimited(stored, dialect)
    filled = [line.strip() for line in lines if line.strip()]
    separator = source.separator or separator_in(text)
    if source.layout == "text" or (
        separator
        and 2 * sum(separator in line.strip().removesuffix(separator) for line in filled) > len(filled)
    ):
        return TextLines(stored)
    is_one = (
        source.layout == "transcript"
        or source.speakers
        or (is_transcript(text, source) and _is_dense(text, filled, source))
    )
    return WholeText(stored) if is_one else TextLines(stored)


def _is_plainly_table(dialect: Dialect) -> bool:
    is_tabbed = dialect.delimiter == "\t" and len(dialect.columns) > 1 and dialect.regularity > 0.9
    return is_tabbed or (dialect.known_names > 1 and dialect.regularity > 0.6)


def _is_dense(text: str, lines: list[str], source: Source) -> bool:
    """Among statements, a few lines start with `Update:` by chance."""
    from turnmill.reading.layouts.transcripts import labels_in

    found = labels_in(text[:20_000], source)
    return (
        bool(separator_in(text) or source.separator)
        or not text[: found[0].start].strip()
        or 4 * len(found) > text.count("\n", 0, 20_000)
    )


def _first_lines(head: bytes, count: int) -> list[bytes]:
    end = b"\n" if b"\n" in head else b"\r"
    lines, start = [], 0
    while len(lines) < count and start < len(head):
        stop = head.find(end, start) + 1 or len(head)
        if line := head[start:stop].strip():
            lines.append(line)
        start = stop
    return lines


def _whole_lines_of(stored: Stored) -> bytes:
    """The head, which may stop inside a character, without its unfinished line."""
    head = stored.head
    if stored.is_small:
        return head
    return head[: max(head.rfind(b"\n"), head.rfind(b"\r")) + 1] or head.rstrip(bytes(range(128, 256)))
