"""Exports and request logs, read with no config, against the conversations that they hold."""

import json
from itertools import groupby
from pathlib import Path

import pytest

from tests.building import build, read_pairs, read_rows
from tests.reading.support import lines, read, write
from turnmill.core.blocks import Role

EXPORTS = Path(__file__).parent / "exports"
CASES = json.loads((EXPORTS / "cases.json").read_text())
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["source"]["path"])


def spelled(role, reasoning, text, calls):
    return " ".join(filter(None, [f"{role}:", reasoning and f"(thinks: {reasoning})", text, calls]))


def spelled_chat(row):
    return tuple(
        spelled(
            each["role"],
            each.get("reasoning_content"),
            each["content"],
            "<call>" * len(each.get("tool_calls") or ()),
        )
        for each in row["prompt"] + row["completion"]
    )


def merged(turns, is_chat):
    said = [turn for turn in turns if turn["text"].strip() or turn["calls"] or turn["reasoning"]]
    for _, run in groupby(said, lambda turn: (not turn["calls"] and turn["speaker"]) or id(turn)):
        run = list(run)
        text = " ".join(turn["text"].strip() for turn in run).strip()
        reasoning = " ".join(turn["reasoning"] for turn in run if turn["reasoning"])
        calls = run[0]["calls"] and "<call>"
        yield (spelled(Role(run[0]["role"]).name.lower(), reasoning, text, calls) if is_chat else text)


def openings(conversations, is_chat):
    """Each episode, as the turns up to and including its continuation."""
    return {
        tuple(turns[: at + 1])
        for turns in conversations
        for at in range(1, len(turns))
        if not is_chat or turns[at].startswith("assistant:")
    }


@every_case
def test_reading(case):
    found, is_chat = read(EXPORTS / case["source"]["path"]), case["format"] == "chat"
    conversations = [list(merged(turns, is_chat)) for turns in found.turns]
    assert openings(conversations, is_chat) == openings(case["conversations"], is_chat)
    assert not found.rejects


@pytest.mark.slow
@every_case
def test_episodes(case, out):
    source = case["source"] | {"path": EXPORTS / case["source"]["path"]}
    build([source], out, workers=1, episodes={"format": case["format"]})
    expected = openings(case["conversations"], case["format"] == "chat")
    if case["format"] == "text":
        assert sorted(read_pairs(out)) == sorted(("\n".join(turns[:-1]), turns[-1]) for turns in expected)
        return
    assert sorted(map(spelled_chat, read_rows(out))) == sorted(expected)


@pytest.mark.parametrize("has_sessions", [True, False])
def test_no_chat_is_in_both_splits(tmp_path, out, has_sessions):
    records = [json.loads(line) for line in (EXPORTS / "request_log_split.jsonl").read_text().splitlines()]
    kept = [{key: each[key] for key in each if has_sessions or key != "session_id"} for each in records]
    path = write(tmp_path, "log.jsonl", lines(*kept))
    build([path], out, workers=1, episodes={"targets": "assistant"}, split={"validation": 0.2})
    train, validation = (
        [reply.split(",")[0] for _, reply in read_pairs(out, name)] for name in ("train", "validation")
    )
    assert len(train) + len(validation) == 200
    assert validation
    assert set(train).isdisjoint(validation)
