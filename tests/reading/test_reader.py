"""A source's `reader`."""

import pytest

from tests.reading.support import chat, lines, read, refusal, write

CODE = """
def pair(record):
    if record["kind"] == "ping":
        return None
    return {"question": record["x"], "answer": record["y"], "kind": record["kind"]}

def several(record):
    for x, y in zip(record["xs"], record["ys"]):
        yield {"prompt": x, "completion": y}

def messages(line):
    return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), line.split(" => "))]

def linked(record):
    return record if "text" in record else None

def rows(record):
    return [{"chat_id": record["k"], "turn": n, "speaker": n % 2, "text": text} for n, text in record["at"]]
"""


@pytest.fixture
def reader(tmp_path):
    return lambda name: f"{write(tmp_path, 'odd.py', CODE)}:{name}"


def test_reader_gives_a_record_or_none(tmp_path, reader):
    path = write(
        tmp_path, "a.jsonl", lines({"kind": "ping", "n": 1}, {"kind": "ask", "x": "a", "y": "b"}) + "{\n"
    )
    assert "`reader: FILE:FUNCTION`" in refusal(path)
    found = read(path, reader=reader("pair"), keep=["kind"])
    assert (found.texts, found.field("kind"), found.reasons) == (
        [["a", "b"]],
        [["ask"] * 2],
        [(3, "not valid JSON")],
    )
    assert (found.conversations[0]["record"], found.counts["left out: dropped by the reader"]) == (2, 1)


def test_reader_gives_several_records(tmp_path, reader):
    found = read(write(tmp_path, "a.jsonl", lines({"xs": "ac", "ys": "bd"})), reader=reader("several"))
    assert found.texts == [["a", "b"], ["c", "d"]]


def test_list_of_plain_messages_is_one_conversation(tmp_path, reader):
    found = read(write(tmp_path, "a.log", "a => b\nc => d\n"), reader=reader("messages"))
    assert found.script == read(write(tmp_path, "b.jsonl", lines(chat("a", "b"), chat("c", "d")))).script


def test_rows_of_a_reader_are_gathered(tmp_path, reader):
    path = write(tmp_path, "a.jsonl", lines({"k": 1, "at": [[2, "c"], [0, "a"]]}, {"k": 1, "at": [[1, "b"]]}))
    assert read(path, reader=reader("rows")).texts == [["a", "b", "c"]]


def test_failure_names_the_function_the_record_and_the_line(tmp_path, reader):
    path = write(tmp_path, "a.jsonl", lines({"kind": "ping"}, {"kind": "ask"}))
    message = refusal(path, reader=reader("pair"))
    assert "odd.py:pair failed on record 2: KeyError: 'x'" in message
    assert "odd.py, line 5" in message


def test_linked_row_that_the_reader_drops_is_no_reject(tmp_path, reader):
    rows = [{"id": 1, "parent_id": None, "text": "a"}, {"ping": 1}, {"id": 2, "parent_id": 1, "text": "b"}]
    found = read(write(tmp_path, "a.jsonl", lines(*rows)), reader=reader("linked"))
    assert (found.texts, found.rejects, found.counts["left_out"]) == ([["a", "b"]], [], 1)
