"""What is known about single producers of data, one to a file."""

from collections.abc import Sequence
from typing import Any

from turnmill.reading.formats.json_document import Arrangement
from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.presets import (
    chatgpt,
    chatwoot,
    claude,
    claude_code,
    discord,
    intercom,
    langfuse,
    langsmith,
    litellm,
    messenger,
    opentelemetry,
    otter,
    parlai,
    request_log,
    slack,
    subtitles,
    whatsapp,
    zendesk,
)
from turnmill.reading.presets.preset import FilePreset, Preset, RecordPreset

# Where two fit, the earlier one wins.
_ALL: tuple[Preset, ...] = (
    chatgpt.PRESET,
    claude.PRESET,
    claude_code.PRESET,
    slack.PRESET,
    discord.PRESET,
    messenger.PRESET,
    whatsapp.PRESET,
    subtitles.PRESET,
    otter.PRESET,
    parlai.PRESET,
    zendesk.PRESET,
    intercom.PRESET,
    chatwoot.PRESET,
    litellm.PRESET,
    langfuse.PRESET,
    langsmith.PRESET,
    opentelemetry.PRESET,
    request_log.PRESET,
)
_ITEMS_JUDGED = 100
PRESETS = {preset.name: preset for preset in _ALL}


def preset_of_file(stored: ShardFile) -> FilePreset | None:
    """Asked before the file's format is."""
    return next((each for each in _ALL if isinstance(each, FilePreset) and each.fits(stored)), None)


def preset_of_records(records: Sequence[Any]) -> RecordPreset | None:
    """One record is enough, since a log also holds failed calls and events of other kinds."""
    objects = [record for record in records if isinstance(record, dict)]
    return next(
        (each for each in _ALL if isinstance(each, RecordPreset) and any(map(each.fits, objects))), None
    )


def arrangement_of_document(document: Any) -> Arrangement | None:
    """Where a JSON document has a preset's records: as a list, as itself, or in a page of an API's answer."""
    if isinstance(document, list):
        return Arrangement("items") if preset_of_records(document[:_ITEMS_JUDGED]) else None
    if preset_of_records([document]):
        return Arrangement("whole")
    lists = document.items() if isinstance(document, dict) else ()
    keys = [
        key for key, value in lists if isinstance(value, list) and preset_of_records(value[:_ITEMS_JUDGED])
    ]
    return Arrangement("items", (keys[0],)) if len(keys) == 1 else None
