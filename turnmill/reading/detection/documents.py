"""Judging how a JSON document holds its records."""

import re
from collections.abc import Iterator
from typing import Any

from turnmill.config import Source
from turnmill.reading import names
from turnmill.reading.detection.layouts import detect_layout
from turnmill.reading.detection.rows import conversation_ids
from turnmill.reading.detection.sample import Sample, is_scalar, only
from turnmill.reading.detection.turns import are_speaker_pairs
from turnmill.reading.formats.json_document import Arrangement
from turnmill.reading.names import plain_name
from turnmill.reading.problems import AmbiguityError, FileError
from turnmill.reading.values import Path, as_key, at, path_to

_JUDGED = 50
_MESSAGE_KEYS = frozenset(("role", "content", "from", "value", "name", *names.MESSAGE_EXTRAS))


def arrangement_of(document: Any, source: Source) -> Arrangement:
    """`document` may be only the start of the real one."""
    if name := source.fields.records:
        return Arrangement("items", path_to(name, [document]) or tuple(name.split(".")))
    if isinstance(document, list):
        return Arrangement("whole" if _is_one_conversation(document[:_JUDGED], source) else "items")
    if not isinstance(document, dict):
        return Arrangement("whole")
    if _is_by_column(document, source):
        return Arrangement("columns")
    if _is_keyed(document, source, by_digits=True):
        return Arrangement("items")
    if not _is_one_record(document, source) and (
        path := only([*_holders(document, (), source)], "list of records", "records")
    ):
        return Arrangement("items", path)
    return Arrangement("items" if _is_keyed(document, source, by_digits=False) else "whole")


def _is_one_conversation(items: list[Any], source: Source) -> bool:
    """Whether an array is the bare list of one conversation's turns."""
    sample = Sample(items)
    if (
        source.layout not in ("auto", "turns")
        or source.fields.turns
        or source.fields.id
        or not sample.records
    ):
        return False
    if sample.kind is list:
        return are_speaker_pairs(items)
    if sample.kind is str:
        return source.layout == "turns"
    if source.layout == "turns":
        return all(
            is_scalar(value)
            for path in sample.named(names.TURNS + names.WEAK_TURNS[1:])
            for value in sample.values(path)
        ) and bool(
            sample.find(source.fields.text) if source.fields.text else sample.named(names.TEXT, is_scalar)
        )
    return all(item.keys() <= _MESSAGE_KEYS and ("role" in item or "from" in item) for item in sample.records)


def _is_by_column(document: dict[str, Any], source: Source) -> bool:
    columns = list(document.values())
    if len(columns) < 2 or not any(_is_field(key, source) for key in document):
        return False
    if all(isinstance(column, dict) for column in columns):
        is_indexed = bool(columns[0]) and all(key.isdecimal() for key in columns[0])
        return is_indexed and all(list(column) == list(columns[0]) for column in columns)
    if not all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return False
    is_turns = any(plain_name(key) in names.TURNS for key in document) or source.fields.turns
    return (
        all(column and is_scalar(column[0]) for column in columns)
        and not is_turns
        and source.layout != "turns"
    )


def _is_keyed(document: dict[str, Any], source: Source, by_digits: bool) -> bool:
    """Whether the keys are ids. Those nearly always hold digits, and the names of fields seldom do."""
    if by_digits:
        found = [
            value for key, value in document.items() if re.search(r"\d", key) and not _is_field(key, source)
        ]
        is_alike = len({type(value) for value in found}) == 1 or not any(map(is_scalar, found[:1]))
        return 2 * len(found) > len(document) and is_alike
    return bool(document) and not any(
        is_scalar(value) or _is_field(key, source) for key, value in document.items()
    )


def _is_field(key: str, source: Source) -> bool:
    fields = source.fields
    given = (fields.turns, fields.text, fields.speaker, fields.continuation, *(fields.context or ()))
    return plain_name(key) in names.KNOWN or any(
        name and plain_name(name.split(".")[0]) == plain_name(key) for name in given
    )


def _is_one_record(document: dict[str, Any], source: Source) -> bool:
    """Whether the document is plainly one conversation, whatever other lists it has."""
    try:
        layout = detect_layout([document], source, ())
    except FileError:
        return False
    if layout.name != "turns":
        return layout.name in ("tree", "transcript") or (layout.name == "pairs" and len(document) > 1)
    items = at(document, layout.turns)
    is_listing = (
        bool(layout.turns) and plain_name(layout.turns[-1]) in names.RECORDS if layout.turns else False
    )
    has_speakers = layout.speaker is not None or layout.items == "speaker_pairs"
    return (
        isinstance(items, list)
        and (has_speakers or not is_listing)
        and not _are_rows(items, source)
        and (has_speakers or layout.items == "exchanges" or not _are_conversations(items, source))
    )


def _holders(value: Any, path: Path, source: Source) -> Iterator[Path]:
    """The paths to lists or keyed objects whose items are records."""
    if isinstance(value, list):
        is_listing = plain_name(path[-1]) in names.RECORDS and all(
            isinstance(item, str) for item in value[:1]
        )
        if value and (is_listing or _are_rows(value, source) or _are_conversations(value, source)):
            yield path
    elif isinstance(value, dict) and path and value and _is_keyed(value, source, by_digits=True):
        if _are_conversations(list(value.values()), source):
            yield path
    elif isinstance(value, dict) and len(path) < 2:
        for key, inner in value.items():
            yield from _holders(inner, (*path, key), source)


def _are_rows(items: list[Any], source: Source) -> bool:
    """Whether these are the utterances of more than one conversation."""
    sample = Sample(items[: 20 * _JUDGED])
    if sample.kind is not dict or not (sample.named(names.TEXT) or source.fields.text):
        return False
    ids = [path for name in source.fields.id or () if (path := sample.find(name))] or conversation_ids(
        sample
    )[:1]
    return source.layout == "rows" or any(len(set(map(as_key, sample.values(path)))) > 1 for path in ids)


def _are_conversations(items: list[Any], source: Source) -> bool:
    if all(map(is_scalar, items[:_JUDGED])):
        return False
    try:
        layout = detect_layout(items[:_JUDGED], source, ())
    except AmbiguityError as error:
        return "more than one" in str(error) and "its rows" not in str(error)
    except FileError:
        return False
    return layout.name not in ("rows", "text") or source.layout == layout.name
