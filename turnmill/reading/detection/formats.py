"""Telling a file's format from its content, with its extension as a hint."""

import codecs
import io
import re
from functools import partial
from itertools import islice
from typing import Any

from turnmill.config import Source
from turnmill.reading.detection.documents import arrangement_of
from turnmill.reading.formats.batches import Format
from turnmill.reading.formats.columnar import Arrow, Parquet, is_arrow
from turnmill.reading.formats.delimited import Delimited
from turnmill.reading.formats.dialects import dialect_of
from turnmill.reading.formats.json_batch import decode_record
from turnmill.reading.formats.json_document import Arrangement, JsonDocument
from turnmill.reading.formats.json_lines import JsonLines
from turnmill.reading.formats.plain_text import TextLines, WholeText
from turnmill.reading.formats.shard_file import ShardFile, refuse_other_encoding
from turnmill.reading.formats.spreadsheet import Spreadsheet, is_spreadsheet
from turnmill.reading.layouts.transcripts import is_transcript_file
from turnmill.reading.messages.chat_templates import is_rendered
from turnmill.reading.messages.ubuntu import separator_in
from turnmill.reading.presets import PRESETS, arrangement_of_document
from turnmill.reading.presets.applying import is_open_to_presets
from turnmill.reading.problems import AmbiguityError, FileError, Reason, RecordError

_LINE_EXTENSIONS = ("jsonl", "ndjson", "jsonlines", "jl")
_JSON_EXTENSIONS = (*_LINE_EXTENSIONS, "json")
DELIMITERS = {"csv": ",", "tsv": "\t", "tab": "\t", "psv": "|"}
_JSON_LINES_JUDGED = 20
_TEXT_LINES_JUDGED = 2000
_OPENS_JSON = re.compile(rb'\{\s*(["}]|$)|\[\s*([{\["\]]|$)')
_MARKUP = {"md": "Markdown", "xml": "XML", "html": "a web page"}
_LONG_DELIMITER = re.compile(r" [+$|#=@~]{3,12} ")
# A line that starts with a time, or that is a name and one.
_STAMP_LINE = re.compile(
    r"[\[(]?([\d/.-]{6,10},?[ T])?\d+:\d\d.*|(\S+ +){1,4}[\[(]?\d+:\d\d[\d:.]*( ?[AP]M)?[\])]?"
)
_FOREIGN: dict[bytes | tuple[bytes, ...], str] = {
    b"PK\x03\x04": "a zip archive. Unpack it",
    b"\xd0\xcf\x11\xe0": "an older Excel or Word file. Save it as .xlsx, CSV or text",
    b"Obj\x01": "an Avro file. Write it as Parquet or JSON Lines",
    b"SQLite format": "a database. Export its table as CSV",
    b"%PDF": "a PDF. Save its text",
    b"<?xml": "XML. Convert it to JSON Lines",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "a web page, perhaps from a download that failed. Fetch it again",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the data",
}


def detect_format(file: ShardFile, source: Source) -> Format | None:
    """None for a file with nothing in it."""
    if file.is_parquet:
        return Parquet(file)
    if is_spreadsheet(file):
        return Spreadsheet(file, source)
    if is_arrow(file):
        return Arrow(file)
    if file.is_small and (not file.head or file.head.isspace()):
        return None
    if source.pubsub and file.extension == "jsonl":
        return JsonLines(file)  # as messages land, whatever the first of them holds
    _refuse_foreign(file)
    lines = _first_lines(file.head, 2) or [b""]
    is_whole = lines[0].endswith((b"}", b"]")) and _is_json(lines[0])
    opens = _OPENS_JSON.match(lines[0]) and (is_whole or file.extension not in DELIMITERS)
    if file.extension in _JSON_EXTENSIONS or opens or _mostly_json_lines(file):
        refuse_other_encoding(file.whole_head, tolerated=source.max_rejected)
        return _json_format(file, source, lines, is_whole)
    refuse_other_encoding(file.whole_head)
    return _text_format(file, source)


def _refuse_foreign(file: ShardFile) -> None:
    head = file.head
    if what := next((what for magic, what in _FOREIGN.items() if head.startswith(magic)), None):
        raise FileError(f"is in a format that Turnmill does not read. It is {what}.")
    if head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:100]:
        raise FileError("is a tar archive, which Turnmill does not read. Unpack it.")
    if file.extension == "parquet":
        raise FileError("is named as Parquet, but does not start as one. Replace it with a whole copy.")
    start = head[:400]
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or 8 * start.count(0) > len(start):
        raise FileError(
            'is not UTF-8 text. If it is UTF-16, which Windows calls "Unicode", set the source\'s '
            "`encoding: utf-16`."
        )


def _json_format(file: ShardFile, source: Source, lines: list[bytes], is_whole: bool) -> Format:
    """`is_whole` says that the first of the lines is a complete object or array."""
    first, is_named_lines = lines[0], file.extension in _LINE_EXTENSIONS
    if not source.fields.records:
        if is_whole and (len(lines) > 1 or (is_named_lines and first.startswith((b"{", b'["')))):
            return JsonLines(file)
        goes_on = first.startswith(b"[") or (len(lines) > 1 and first.endswith((b"[", b"{", b"},")))
        if not is_whole and ((is_named_lines and not goes_on) or _mostly_json_lines(file)):
            return JsonLines(file)
    if first and not first.startswith((b"{", b"[")):
        problem = decode_record(first)
        detail = problem.detail if isinstance(problem, RecordError) else "it starts with neither [ nor {"
        raise FileError(f"is not valid JSON: on its first line, {detail}.")
    document = JsonDocument(file, partial(_arrangement, source=source), bool(source.fields.records))
    # It may be a log that has only its first line yet.
    return JsonLines(file) if is_whole and document.arrangement == Arrangement("whole") else document


def _arrangement(document: Any, source: Source) -> Arrangement:
    may_be_preset = not source.fields.records and (is_open_to_presets(source) or source.preset in PRESETS)
    return (may_be_preset and arrangement_of_document(document)) or arrangement_of(document, source)


def _mostly_json_lines(file: ShardFile) -> bool:
    """Whether most lines are records, though the first is not."""
    lines = _first_lines(file.head, _JSON_LINES_JUDGED)
    if not lines or file.extension in DELIMITERS:
        return False
    if lines[0].startswith(b"[") and file.extension not in _LINE_EXTENSIONS:
        return False  # an array that has lost its commas is damaged
    openers = (b"{", b"[", b'"') if file.extension in _JSON_EXTENSIONS else b"{"
    return 2 * sum(line.startswith(openers) and _is_json(line) for line in lines) >= len(lines)


def _is_json(line: bytes) -> bool:
    found = decode_record(line)
    return not isinstance(found, RecordError) or found.reason != Reason.NOT_JSON


def _text_format(file: ShardFile, source: Source) -> Format:
    text = file.whole_head.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    lines = [line + "\n" for line in text.split("\n", _TEXT_LINES_JUDGED)[:_TEXT_LINES_JUDGED]]
    filled = [line.strip() for line in lines if not line.isspace()]
    named = source.fields.names()
    dialect = dialect_of(lines, source.delimiter, DELIMITERS.get(file.extension, "\t"), named)
    has_header = dialect.known_names > 1 and dialect.regularity > 0.6
    if not dialect.columns:
        return TextLines(file)
    has_columns = len(dialect.columns) > 1
    is_asked = source.delimiter or named or source.layout in ("rows", "pairs") or file.extension in DELIMITERS
    if (is_asked and (has_columns or dialect.header)) or has_header or file.extension == "csv":
        return Delimited(file, dialect)
    separator = source.separator or separator_in(text)
    with_turns = sum(separator in line.removesuffix(separator) for line in filled) if separator else 0
    if source.layout == "text" or 2 * max(with_turns, sum(map(is_rendered, filled))) > len(filled):
        return TextLines(file)
    if source.layout == "auto" and is_rendered(text):
        raise AmbiguityError(
            "has a chat template's tokens on many lines, and nothing shows where a conversation ends. Write "
            "one conversation to each record of JSON Lines, or set `layout: transcript` if the file is one."
        )
    if source.layout == "transcript" or is_transcript_file(text, source):
        return WholeText(file)
    is_tabbed = dialect.delimiter == "\t" and has_columns and dialect.regularity > 0.9
    return Delimited(file, dialect) if is_tabbed else TextLines(file)


def refuse_as_statements(file: ShardFile) -> None:
    """Any text would pass for statements, so what is plainly something else has to be asked for."""
    lines = [line.decode(errors="replace") for line in _first_lines(file.whole_head, _TEXT_LINES_JUDGED)]
    token = _LONG_DELIMITER.search(lines[0]) if lines else None
    if any(separator_in(line) or is_rendered(line) for line in lines[:1]):
        return
    if markup := _MARKUP.get(file.extension):
        what = f"is {markup}, which Turnmill does not read. Convert it or leave it out of `path`"
    elif token and len(lines) > 1 and all(token[0] in line for line in lines[:-1]):
        what = f"has fields separated by {token[0].strip()!r}, which Turnmill does not read. Put tabs there"
    elif 4 * sum(bool(_STAMP_LINE.fullmatch(line)) for line in lines) > len(lines):
        what = "has time stamps, but no speakers that Turnmill knows. Write each turn as `Speaker: words`"
    else:
        return
    raise FileError(f"{what}, or set `layout: text` to read each line as a statement.")


def _first_lines(head: bytes, count: int) -> list[bytes]:
    lines = (line.strip() for line in io.BytesIO(head if b"\n" in head else head.replace(b"\r", b"\n")))
    return list(islice(filter(None, lines), count))
