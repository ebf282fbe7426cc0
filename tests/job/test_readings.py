"""A source's decision, from its first commit through its appends."""

import json

import pytest

from tests.building import build, read_pairs, read_rows
from tests.reading.support import chat, lines, write
from turnmill.commit.verify import find_damage
from turnmill.core.errors import ShardError, UsageError
from turnmill.dataset.folder import Store


def stored(out):
    return json.loads((out / "dataset.json").read_text())["sources"]["logs"]["readings"]


def test_decision_is_stored_and_serves_an_append(tmp_path):
    logs, out, header = tmp_path / "logs", tmp_path / "out", "chat_id,timestamp,speaker,text\n"
    write(logs, "a.csv", header + "1,13/01/2024,Ana,a\n1,14/01/2024,Bo,b\n")
    build([logs], out)
    fields = {"id": "chat_id", "speaker": "speaker", "text": "text", "order": "timestamp"}
    rows = {"layout": "rows", "fields": fields, "dates": "day_first"}
    assert stored(out) == [rows]
    # Alone, this file could not show whether the day or the month comes first.
    write(logs, "b.csv", header + "2,01/02/2024,Bo,d\n2,02/01/2024,Ana,c\n")
    write(logs, "c.jsonl", lines({"question": "e", "answer": "f"}))
    catalog = build([logs], out)
    assert sorted(read_pairs(out)) == [("a", "b"), ("c", "d"), ("e", "f")]
    assert stored(out) == [
        rows,
        {"layout": "pairs", "fields": {"context": "question", "continuation": "answer"}},
    ]
    assert find_damage(Store(str(out)), catalog) == []


def test_exchanges_of_a_session_are_one_conversation_that_can_grow(tmp_path):
    logs, out = tmp_path / "logs", tmp_path / "out"
    rows = [
        {"session_id": 1, "ts": n, "system": "S", "prompt": f"q{n}", "response": f"a{n}"} for n in range(3)
    ]
    write(logs, "a.jsonl", lines(rows[1], rows[0], rows[0]))
    build([logs], out, episodes={"targets": "assistant"})
    write(logs, "b.jsonl", lines(rows[2]))
    counts = build([logs], out, episodes={"targets": "assistant"}).funnel()
    assert read_pairs(out) == [("S\nq0", "a0"), ("S\nq0\na0\nq1", "a1"), ("S\nq0\na0\nq1\na1\nq2", "a2")]
    assert [counts[name] for name in ("records", "repeated_rows", "records_used")] == [4, 1, 3]


@pytest.mark.slow
def test_reader_shapes_the_dataset_and_cannot_change(tmp_path):
    code = "def read(record):\n    return {'question': record['x'], 'answer': record['y']}\n"
    source = {"path": tmp_path / "logs", "reader": f"{write(tmp_path, 'odd.py', code)}:read"}
    write(tmp_path / "logs", "a.jsonl", lines({"x": "a", "y": "b"}))
    build([source], tmp_path / "out")
    write(tmp_path / "logs", "b.jsonl", lines({"x": "c", "y": "d"}))
    build([source], tmp_path / "out")
    assert [row["continuation"] for row in read_rows(tmp_path / "out")] == ["b", "d"]
    write(tmp_path, "odd.py", code.replace("'y'", "'x'"))
    with pytest.raises(UsageError, match="reader"):
        build([source], tmp_path / "out")


@pytest.mark.slow
def test_what_a_stop_suggests_can_be_added_between_commits(tmp_path):
    logs, out, hidden = tmp_path / "logs", tmp_path / "out", chat("c", "secret", "d")
    hidden["messages"][1]["hidden"] = True
    hidden["messages"][2]["role"] = "assistant"
    write(logs, "a.jsonl", lines(chat("a", "b")))
    build([logs], out)
    write(logs, "b.jsonl", lines(hidden))
    with pytest.raises(ShardError, match=r"skip: \{hidden: true\}"):
        build([logs], out)
    # This one would have changed what is committed.
    with pytest.raises(UsageError, match="skip"):
        build([{"path": logs, "skip": {"hidden": True, "content": "b"}}], out)
    build([{"path": logs, "skip": {"hidden": True}}], out)
    assert read_pairs(out) == [("a", "b"), ("c", "d")]
