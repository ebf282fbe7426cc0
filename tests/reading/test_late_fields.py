"""Fields that first appear after the records from which a file's layout is judged."""

import json

import pytest

from tests.reading.support import chat, has_no_loss, lines, read, refusal, write
from turnmill.reading.problems import Reason

Q, A = "Where is my order?", "It ships today."
CHAT = [f"user: {Q}", f"assistant: {A}"]
ALPACA = {"instruction": Q, "output": A}
NAMELESS = {"turns": [{"text": Q}, {"text": A}]}


@pytest.fixture
def late(tmp_path):
    return lambda usual, last: write(tmp_path, "a.jsonl", lines(*[usual] * 150, last))


@pytest.mark.parametrize(
    ("usual", "last", "script"),
    [
        (NAMELESS, {"turns": [{"sender": "Ana", "text": Q}]}, [f"Ana: {Q}"]),
        (NAMELESS, {"turns": [{"speaker": "SYSTEM", "text": A}]}, [f"SYSTEM/assistant: {A}"]),
        (chat(Q, A), {"messages": [{"author": "user", "content": Q}]}, CHAT[:1]),
        ({"dialogue": [Q, A]}, {"dialogue": [Q, A], "speakers": ["user", "assistant"]}, CHAT),
        ({"chat_id": 1, "text": Q}, {"chat_id": 2, "speaker": "Ana", "text": Q}, [f"Ana: {Q}"]),
        ({"chat_id": 1, "Who": "", "text": Q}, {"chat_id": 2, "Who": "Ana", "text": Q}, [f"Ana: {Q}"]),
        (chat(Q, A), chat(Q, A, system_message="Be brief."), ["system: Be brief.", *CHAT]),
        (chat(Q, A), chat(Q, response=A), CHAT),
        (chat(Q, A), chat(Q, A, answer="today"), CHAT),
        (ALPACA, ALPACA | {"context": "No. 5"}, [f"user: {Q}\nNo. 5", CHAT[1]]),
        ({"text": Q}, {"text": Q, "response": A}, CHAT),
        ({"text": Q}, chat(Q, A, text=Q), CHAT),
    ],
)  # fmt: skip
def test_late_field_is_read(late, usual, last, script):
    found = read(late(usual, last))
    assert (found.script[-1], found.rejects) == (script, [])


def test_late_flags_and_calls(late):
    reply = {"role": "assistant", "content": A}
    assert read(late(chat(Q, A), {"messages": [reply | {"weight": 0}]})).turns[-1][0]["masked"]
    assert has_no_loss(read(late(chat(Q, A), chat(Q, A, kto_tag=False))).turns[-1][1])
    for key in ("tool_calls", "toolCalls"):
        found = read(late(chat(Q, A), {"messages": [reply | {key: [{"name": "f"}]}]}))
        assert found.turns[-1][0]["calls"] == '[{"id":null,"name":"f","arguments":{}}]'


def test_late_field_with_two_readings_is_rejected_until_it_is_named(late):
    path = late({"question": Q, "answer": A}, {"context": "No. 5", "question": Q, "answer": A})
    (reject,) = read(path).rejects
    assert (reject.line, reject.reason, "'context'" in reject.detail) == (151, Reason.OTHER_FIELDS, True)
    assert read(path, fields={"context": ["context", "question"]}).texts[-2:] == [[Q, A], [f"No. 5\n{Q}", A]]


def test_late_order_names_the_setting(late):
    row = {"chat_id": 1, "speaker": "Ana", "text": Q}
    path = late(row, row | {"timestamp": 5})
    assert "fields.order" in refusal(path)
    assert len(read(path, fields={"order": []}).texts[0]) == 151


@pytest.mark.parametrize("chats", [1, 5])
def test_table_of_pairs_and_chats_loses_neither(tmp_path, chats):
    cell = json.dumps(chat(Q, A)["messages"]).replace('"', '""')
    text = "question,answer,messages\n" + "a,b,\n" * 3 + f',,"{cell}"\n' * chats
    assert read(write(tmp_path, "a.csv", text)).texts == [["a", "b"]] * 3 + [[Q, A]] * chats
