"""A value of the wrong type, anywhere in an export, costs its record at most."""

import json
from pathlib import Path

import pytest

from tests.reading.support import lines, read, source_of, write
from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.presets import preset_of_file, preset_of_records
from turnmill.reading.presets.preset import Object
from turnmill.reading.problems import RecordError
from turnmill.reading.shards import find_shards
from turnmill.storage.files import Files

EXPORTS = Path(__file__).parents[1] / "exports"
WRONG = (None, 7, "x", [], [None], [["x"]], {"x": {}})


def damaged(value):
    """The value with each one of its parts replaced in turn."""
    yield from WRONG
    if isinstance(value, dict):
        yield from (value | {key: each} for key, inner in value.items() for each in damaged(inner))
    elif isinstance(value, list):
        for at, inner in enumerate(value[:3]):
            yield from ([*value[:at], each, *value[at + 1 :]] for each in damaged(inner))
    elif isinstance(value, str) and value.startswith(("[", "{")):
        yield from map(json.dumps, damaged(json.loads(value)))


@pytest.mark.parametrize(
    "name",
    [
        *("chatgpt.json", "claude_tools.json", "intercom.jsonl", "zendesk.jsonl", "litellm.jsonl"),
        *("langfuse_strings.jsonl", "otel.jsonl", "reqresp.jsonl", "responses_io.jsonl"),
    ],
)
def test_damaged_record_is_read_or_rejected(name):
    text = (EXPORTS / name).read_text()
    record = json.loads(text)[0] if name.endswith(".json") else json.loads(text.splitlines()[0])
    preset, outcomes = preset_of_records([record]), set()
    for each in damaged(record):
        preset_of_records([each])
        try:
            outcomes.add(bool(isinstance(each, dict) and [*preset.read(Object(each))]))
        except RecordError:
            outcomes.add("rejected")
    assert {True, "rejected"} <= outcomes


@pytest.mark.parametrize("name", ["slack_history.json", "discord.json", "messenger.json"])
def test_damaged_message_is_read_or_rejected(tmp_path, name):
    document = json.loads((EXPORTS / name).read_text())
    first, second, *_ = document["messages"]
    path = write(tmp_path, name, document | {"messages": [first, *damaged(second)]})
    stored = ShardFile(find_shards(source_of(path), Files())[0], Files(), "utf-8")
    outcomes = {isinstance(found, RecordError) for _, found in preset_of_file(stored).read(stored)}
    assert outcomes == {False, True}


@pytest.mark.parametrize(
    "name",
    [
        *("call_spelling_a.json", "call_with_result_a.json", "event_log_a.jsonl", "queued_prompt_a.jsonl"),
        *("otel_log_events.jsonl", "span_wrapper_a.json", "responses_shell_and_patch.jsonl"),
    ],
)
def test_damaged_trace_is_read_or_rejected(tmp_path, name):
    text = (EXPORTS.parent / "traces" / name).read_text()
    records = [json.loads(each) for each in ([text] if name.endswith(".json") else text.splitlines())]
    broken = (each for record in records for each in damaged(record))
    found = read(write(tmp_path, "a.jsonl", lines(*records, *broken)))
    assert found.conversations or found.rejects
