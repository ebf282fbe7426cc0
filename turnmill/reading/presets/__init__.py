"""What is known about single producers of data, one to a file."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from turnmill.reading.formats.json_document import Arrangement
from turnmill.reading.presets.preset import FilePreset, Object, RecordPreset, ShardFile

# Each is a module with a PRESET. Where two fit, the earlier one wins.
_MODULES = (
    *("chatgpt", "claude", "claude_code"),
    *("slack", "discord", "messenger", "whatsapp", "subtitles", "otter", "parlai"),
    *("zendesk", "intercom", "chatwoot", "chatwoot_messages"),
    *("litellm", "langfuse", "langsmith", "opentelemetry", "bedrock", "request_log"),
)
_ALL = [import_module(f"{__name__}.{name}").PRESET for name in _MODULES]
PRESETS: dict[str, RecordPreset | FilePreset] = {each.name: each for each in _ALL}
_OF_FILES = [each for each in _ALL if isinstance(each, FilePreset)]
_OF_RECORDS = [each for each in _ALL if isinstance(each, RecordPreset)]
_ITEMS_JUDGED = 100


def preset_of_file(file: ShardFile) -> FilePreset | None:
    """Asked before the file's format is."""
    return next((each for each in _OF_FILES if each.fits(file)), None)


def preset_of_records(records: Sequence[Any]) -> RecordPreset | None:
    """One record is enough, since a log also holds failed calls and events of other kinds."""
    objects = [Object(record) for record in records if isinstance(record, dict)]
    return next((each for each in _OF_RECORDS if any(map(each.fits, objects))), None)


def arrangement_of_document(document: Any) -> Arrangement | None:
    """Where a JSON document has a preset's records: as a list, as itself, or in a page of an API's answer."""
    if _are_records(document):
        return Arrangement("items")
    if preset_of_records([document]):
        return Arrangement("whole")
    keys = [key for key in document if _are_records(document[key])] if isinstance(document, dict) else []
    return Arrangement("items", (keys[0],)) if len(keys) == 1 else None


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and bool(preset_of_records(value[:_ITEMS_JUDGED]))
