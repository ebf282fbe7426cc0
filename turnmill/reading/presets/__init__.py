"""What is known about single producers of data. The general reader reaches presets only through this file."""

from collections.abc import Sequence
from typing import Any

from turnmill.reading.formats.json_files import Arrangement
from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.presets.agent_runs import ATIF, SWE_AGENT
from turnmill.reading.presets.assistants import CHATGPT, CLAUDE
from turnmill.reading.presets.call_logs import BEDROCK, LANGFUSE, LANGSMITH, LITELLM, REQUEST_LOG
from turnmill.reading.presets.coding_agents import CLAUDE_CODE, CODEX, GEMINI_CLI, PI
from turnmill.reading.presets.group_chats import DISCORD, MESSENGER, SLACK
from turnmill.reading.presets.help_desks import CHATWOOT, CHATWOOT_MESSAGES, INTERCOM, ZENDESK
from turnmill.reading.presets.meetings import OTTER, SUBTITLES
from turnmill.reading.presets.opentelemetry import OPENTELEMETRY, OPENTELEMETRY_LOGS
from turnmill.reading.presets.parlai import PARLAI
from turnmill.reading.presets.preset import FilePreset, Found, Object, RecordPreset, Request
from turnmill.reading.presets.whatsapp import WHATSAPP

__all__ = [
    "PARLAI",
    "PRESETS",
    "FilePreset",
    "Found",
    "Object",
    "RecordPreset",
    "Request",
    "arrangement_of_document",
    "preset_of_file",
    "preset_of_records",
]

# Where two fit, the earlier one wins.
_ALL: tuple[RecordPreset | FilePreset, ...] = (
    *(CHATGPT, CLAUDE, CLAUDE_CODE, CODEX, PI, GEMINI_CLI, ATIF, SWE_AGENT),
    *(SLACK, DISCORD, MESSENGER, WHATSAPP, SUBTITLES, OTTER, PARLAI),
    *(ZENDESK, INTERCOM, CHATWOOT_MESSAGES, CHATWOOT),
    *(LITELLM, LANGFUSE, LANGSMITH, OPENTELEMETRY, OPENTELEMETRY_LOGS, BEDROCK, REQUEST_LOG),
)
PRESETS = {each.name: each for each in _ALL}
_OF_FILES = [each for each in _ALL if isinstance(each, FilePreset)]
_OF_RECORDS = [each for each in _ALL if isinstance(each, RecordPreset)]
_ITEMS_JUDGED = 100


def preset_of_file(file: ShardFile) -> FilePreset | None:
    """The preset that knows this file. It is looked for before the file's format is."""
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
