"""Telling a file's format from its content, and how a JSON document holds its records."""

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from turnmill.config import Source
from turnmill.config.source import FeedbackFiles
from turnmill.reading import names
from turnmill.reading.detection.layouts import transcript_layout
from turnmill.reading.detection.rows import conversation_ids, nested_tree_layout
from turnmill.reading.detection.sample import Sample, choices, is_scalar, known_texts, only
from turnmill.reading.detection.turns import are_speaker_pairs, pairs_layout, turn_list, turn_lists
from turnmill.reading.formats.batches import Format
from turnmill.reading.formats.columnar import Arrow, Parquet, is_arrow
from turnmill.reading.formats.delimited import Delimited, dialect_of
from turnmill.reading.formats.json_files import (
    Arrangement,
    JsonDocument,
    JsonLines,
    decode_record,
    is_split_table,
)
from turnmill.reading.formats.plain_text import TextLines, WholeText
from turnmill.reading.formats.shard_file import ShardFile, refuse_other_encoding, set_encoding
from turnmill.reading.formats.spreadsheet import Spreadsheet, is_spreadsheet
from turnmill.reading.layouts.transcripts import is_transcript, is_transcript_file
from turnmill.reading.messages.turn_markers import is_rendered, separator_in
from turnmill.reading.names import plain_name
from turnmill.reading.preset_reader import is_open_to_presets
from turnmill.reading.presets import PRESETS, arrangement_of_document
from turnmill.reading.problems import AmbiguityError, FileError, Reason, RecordError
from turnmill.reading.values import Path, as_key, at, dotted, path_to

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
    """The file's format, or None for a file with nothing in it."""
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
            f'is not UTF-8 text. It may be UTF-16, which Windows calls "Unicode". {set_encoding("utf-16")}'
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
    document = JsonDocument(file, partial(_arrangement, source=source), source.fields)
    # It may be a log that has only its first line yet.
    return JsonLines(file) if is_whole and document.arrangement == Arrangement("whole") else document


def _arrangement(document: Any, source: Source) -> Arrangement:
    if isinstance(source, FeedbackFiles):
        return _arrangement_of_feedback(document)
    may_be_preset = not source.fields.records and (is_open_to_presets(source) or source.preset in PRESETS)
    return (may_be_preset and arrangement_of_document(document)) or _arrangement_of(document, source)


def _arrangement_of_feedback(document: Any) -> Arrangement:
    """A list of rows, an API's page with such a list, a table of pandas, or one row."""
    if not isinstance(document, dict):
        return Arrangement("items")
    if is_split_table(document) or all(isinstance(each, dict) for each in document.values()):
        return Arrangement("columns")
    lists = [
        key for key, each in document.items() if isinstance(each, list) and isinstance(at(each, ("1",)), dict)
    ]
    is_page = len(lists) == 1 and (plain_name(lists[0]) in names.RECORDS or len(document) == 1)
    return Arrangement("items", (*lists,)) if is_page else Arrangement("whole")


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


_JUDGED = 50
_JUDGED_ROWS = 1000
_MESSAGE_KEYS = {"role", "content", "from", "value", "name", "lossweight", *names.TRAINING_FLAGS}.union(
    *(names.IN_MESSAGE[group] for group in ("refusal", "reasoning", "calls", "call_id", "image"))
)


def _arrangement_of(document: Any, source: Source) -> Arrangement:
    """`document` may be only the start of the real one."""
    if name := source.fields.records:
        return Arrangement("items", path_to(name, [document]) or tuple(name.split(".")))
    if isinstance(document, list):
        return Arrangement("whole" if _is_one_conversation(document[:_JUDGED], source) else "items")
    if not isinstance(document, dict):
        return Arrangement("whole")
    if is_split_table(document) or _is_by_column(document, source):
        return Arrangement("columns")
    if _has_ids_for_keys(document, source):
        return Arrangement("items")
    listings = (key for key in document if plain_name(key) in names.RECORDS)
    has_listing = any(any(_holders(document[key], (key,), source)) for key in listings)
    has_fields = any(_is_field(key, source) for key in document)
    if has_fields and (source.fields.turns or not has_listing) and _is_one_record(document, source):
        return Arrangement("whole")
    if path := only([*_holders(document, (), source)], "list of records", "records"):
        if _is_one_record({key: value for key, value in document.items() if key != path[0]}, source):
            raise AmbiguityError(
                f"has both records, under {dotted(path)!r:.40}, and a list of turns beside them. Set "
                f"{choices('records', [path])}, or name the list in `fields.turns`."
            )
        return Arrangement("items", path)
    if has_fields or any(map(is_scalar, items := list(document.values()))):
        return Arrangement("whole")
    is_keyed = not items or _are_conversations(items, source) or _are_short(items, source)
    return Arrangement("items" if is_keyed else "whole")


def _is_one_conversation(items: list[Any], source: Source) -> bool:
    """Whether an array is the bare list of one conversation's turns."""
    sample, fields = Sample(items, source), source.fields
    if source.layout not in ("auto", "turns") or fields.turns or fields.id or not sample.records:
        return False
    if sample.kind is list:
        return are_speaker_pairs(items)
    if source.layout == "turns":
        return sample.kind is str or bool(known_texts(sample) and not _are_conversations(items, source))
    return sample.kind is dict and is_bare_chat(sample.records)


def is_bare_chat(items: list[Any]) -> bool:
    """Whether these are messages with nothing that could name a conversation."""
    keys = ({*item} if isinstance(item, dict) else set() for item in items)
    return all(each & {"role", "from"} and {*map(plain_name, each)} <= _MESSAGE_KEYS for each in keys)


def _is_by_column(document: dict[str, Any], source: Source) -> bool:
    columns = list(document.values())
    if len(columns) < 2 or not any(_is_field(key, source) for key in document):
        return False
    if all(isinstance(column, dict) for column in columns):
        is_indexed = bool(columns[0]) and all(key.isdecimal() for key in columns[0])
        return is_indexed and all(list(column) == list(columns[0]) for column in columns)
    if not all(isinstance(each, list) and 0 < len(each) == len(columns[0]) for each in columns):
        return False
    first_row = {key: column[0] for key, column in document.items()}
    if source.layout == "transcript" or any(is_transcript(cell, source) for cell in first_row.values()):
        return True
    # Lists also run side by side within one conversation.
    has_turns = source.fields.turns or any(plain_name(key) in names.TURNS for key in document)
    return source.layout != "turns" and not has_turns and all(map(is_scalar, first_row.values()))


def _has_ids_for_keys(document: dict[str, Any], source: Source) -> bool:
    """Ids nearly always hold digits, and the names of fields seldom do."""
    found = [value for key, value in document.items() if re.search(r"\d", key) and not _is_field(key, source)]
    if found and is_scalar(found[0]):
        return len(found) == len(document) and len(set(map(type, found))) == 1
    return 2 * len(found) > len(document)


def _is_field(key: str, source: Source) -> bool:
    given = (plain_name(name.split(".")[0]) for name in source.fields.names())
    return plain_name(key) in names.KNOWN or plain_name(key) in given


def _is_one_record(document: dict[str, Any], source: Source) -> bool:
    """Whether the document is plainly one conversation, whatever other lists it has."""
    sample = Sample([document], source)
    if name := source.fields.turns:
        found = at(document, sample.find(name))
        return found is not None and not (isinstance(found, list) and path_to(name, found[:_JUDGED]))
    # What lies under an id belongs to one record of many.
    paths = [path for path in sample.fields if not re.search(r"\d", "".join(path[:-1]))]
    lists = [found for path in paths if (found := turn_list(sample, path))]
    spoken = [at(document, each.path) for each in lists if each.has_speakers]
    return any(not _are_rows(items, source) for items in spoken) or bool(sample.named(names.REPLIES))


def _holders(value: Any, path: Path, source: Source) -> Iterator[Path]:
    """The paths to lists or keyed objects whose items are records."""
    if isinstance(value, list) and value:
        are_short = plain_name(path[-1]) not in names.TURNS and _are_short(value, source)
        if are_short or _are_rows(value, source) or _are_conversations(value, source):
            yield path
    elif isinstance(value, dict) and path and _has_ids_for_keys(value, source):
        if _are_conversations(list(value.values()), source):
            yield path
    elif isinstance(value, dict) and len(path) < 2:
        for key, inner in value.items():
            yield from _holders(inner, (*path, key), source)


def _are_rows(items: Any, source: Source) -> bool:
    """Whether these are the utterances of more than one conversation."""
    sample = Sample(items[:_JUDGED_ROWS] if isinstance(items, list) else [], source)
    if sample.kind is not dict or not known_texts(sample):
        return False
    ids = [*filter(None, map(sample.find, source.fields.id or ()))] or conversation_ids(sample)[:1]
    are_several = any(len(set(map(as_key, sample.values(path)))) > 1 for path in ids)
    return are_several or source.layout == "rows" or bool(source.fields.parent)


def _are_conversations(items: list[Any], source: Source) -> bool:
    sample = Sample([item for item in items[:_JUDGED] if not is_scalar(item)], source)
    if not sample.records or are_speaker_pairs(sample.records):
        return False
    try:
        lists = turn_lists(sample)
        has_turns = any(each.has_speakers or (each.is_named and each.path) for each in lists)
        return has_turns or bool(nested_tree_layout(sample) or transcript_layout(sample))
    except FileError as error:
        return isinstance(error, AmbiguityError)


def _are_short(items: list[Any], source: Source) -> bool:
    """Whether these are pairs or statements."""
    try:
        return source.layout == "text" or pairs_layout(Sample(items[:_JUDGED], source)) is not None
    except FileError as error:
        return isinstance(error, AmbiguityError)
