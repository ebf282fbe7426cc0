"""Judging how a JSON document holds its records."""

import re
from collections.abc import Iterator
from typing import Any

from turnmill.config import Source
from turnmill.reading import names
from turnmill.reading.detection.layouts import transcript_layout
from turnmill.reading.detection.messages import known_texts
from turnmill.reading.detection.pairs import pairs_layout
from turnmill.reading.detection.rows import conversation_ids, nested_tree_layout
from turnmill.reading.detection.sample import Sample, choices, is_scalar, only
from turnmill.reading.detection.turns import are_speaker_pairs, turn_list, turn_lists
from turnmill.reading.formats.json_document import Arrangement, is_split_table
from turnmill.reading.layouts.transcripts import is_transcript
from turnmill.reading.names import plain_name
from turnmill.reading.problems import AmbiguityError, FileError
from turnmill.reading.values import Path, as_key, at, dotted, path_to

_JUDGED = 50
_JUDGED_ROWS = 1000
_MESSAGE_KEYS = {"role", "content", "from", "value", "name", *names.TRAINING_FLAGS}.union(
    *(names.IN_MESSAGE[group] for group in ("refusal", "reasoning", "calls", "call_id", "image"))
)


def arrangement_of(document: Any, source: Source) -> Arrangement:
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
    listings = [value for key, value in document.items() if plain_name(key) in names.RECORDS]
    has_listing = any(isinstance(each, list) and _are_conversations(each, source) for each in listings)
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
