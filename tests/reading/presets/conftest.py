"""Reading records or files through their preset, into lines that a test can spell out."""

import json
from typing import NamedTuple

import pytest

from tests.reading.support import has_no_loss, lines, read, source_of, write
from turnmill.core.blocks import Role
from turnmill.core.ledger import LEFT_OUT_AS
from turnmill.reading import find_shards
from turnmill.reading.deciding import decided
from turnmill.storage.files import Files


class Said(NamedTuple):
    chats: list
    left_out: dict
    rejects: list
    families: list


def spelled(turn):
    who = Role(turn["role"]).name.lower() if turn["role"] else turn["speaker"]
    calls = json.loads(turn["calls"] or "[]")
    marks = [has_no_loss(turn) and "(no loss)", turn["reasoning"] and f"(thinks: {turn['reasoning']})"]
    parts = [turn["text"].strip(), *(f"<{call['name']} {json.dumps(call['arguments'])}>" for call in calls)]
    return " ".join(filter(None, [f"{who}:", *marks, *parts]))


@pytest.fixture
def said(tmp_path):
    def run(preset, /, *records, files=None, **settings):
        for name, content in (files or {"log.jsonl": lines(*records)}).items():
            write(tmp_path, name, content)
        source = source_of(tmp_path, **settings)
        readings = decided(source, find_shards(source, Files()), Files()).decided
        assert [each.preset for each in readings] == [preset]
        found = read(tmp_path, **settings)
        chats = [
            [spelled(each) for each in turns if each["text"].strip() or each["calls"]]
            for turns in found.turns
        ]
        left_out = {
            name.removeprefix(LEFT_OUT_AS): count
            for name, count in found.counts.items()
            if name.startswith(LEFT_OUT_AS)
        }
        families = [each["family"] for each in found.conversations]
        return Said(chats, left_out, [each.reason for each in found.rejects], families)

    return run
