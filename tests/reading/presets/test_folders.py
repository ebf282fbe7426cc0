"""Whole exports as they are downloaded, and logs in the other forms that they are saved in."""

import csv
import io

import pytest

from tests.reading.presets.calls import ASKED, EXCHANGE, as_cells, completion
from tests.reading.presets.test_assistants import YES, chatgpt, claude, node
from tests.reading.support import chat, lines, read, refusal, write

SEEN = {"id": "o", "type": "GENERATION", "input": ASKED, "output": {"role": "assistant", "content": "Yes."}}
CALL = {"id": "r", "request": {"messages": ASKED}, "response": completion()}


def table(record):
    text = io.StringIO()
    csv.writer(text).writerows([record, as_cells(record).values()])
    return text.getvalue()


@pytest.mark.parametrize(
    ("preset", "files"),
    [
        (
            "chatgpt",
            {
                "chat.html": "<html><script>var jsonData = []</script></html>",
                "conversations.json": [chatgpt(node("user", "Free on Friday?"), YES)],
                "file-AbCdEfGh12345678AbCdEf-faq.csv": "question,answer\nWho?,Ana.\n",
                "message_feedback.json": [{"conversation_id": "k", "rating": "thumbsUp", "content": "{}"}],
                "user.json": {"id": "u", "email": "ana@example.com"},
            },
        ),
        (
            "claude",
            {
                "conversations.json": [
                    claude(),
                    claude(("human", "Free on Friday?", {}), ("assistant", "Yes.", {})),
                ],
                "projects.json": [{"uuid": "p", "docs": [{"filename": "a", "content": "Fire at noon."}]}],
                "users.json": [{"uuid": "u", "full_name": "Ana"}],
            },
        ),
        (
            "langfuse",
            {
                "p/observations/2025-03-01T10-00-00.jsonl": lines(SEEN),
                "p/scores/2025-03-01T10-00-00.jsonl": lines({"name": "tone", "comment": "It reads well."}),
                "p/traces/2025-03-01T10-00-00.jsonl": lines({"input": "Free on Friday?", "output": "No."}),
            },
        ),
        ("langfuse", {"traces/page.json": {"data": [SEEN], "meta": {"page": 1}}}),
        ("langfuse", {"a.csv": table(SEEN)}),
        ("request_log", {"a.csv": table(CALL)}),
        ("request_log", {"a.json": [CALL]}),
        ("request_log", {"a.json": CALL}),
    ],
)
def test_only_the_conversations_are_read(said, preset, files):
    found = said(preset, files=files)
    assert ([chat for chat in found.chats if chat], found.rejects) == ([EXCHANGE], [])
    assert sum(found.left_out.values()) == len(files) - 1


def test_roles_name_the_assistant_of_a_chat(said):
    files = {
        "_chat.txt": "[1/3/25, 9:05:00] Ana: Free on Friday?\n[1/3/25, 9:06:00] Desk: Yes.\n",
        "1.opus": b"\0\1",
    }
    assert said("whatsapp", files=files, roles={"Ana": "user", "Desk": "assistant"}).chats == [EXCHANGE]


def test_reply_that_the_log_rates_as_bad_gets_no_loss(said):
    found = said("request_log", CALL | {"feedback": "thumbs_down"}, CALL | {"label": "bad"})
    assert found.chats == [[EXCHANGE[0], "assistant: (no loss) Yes."]] * 2


def test_config_names_the_id_of_a_presets_records(tmp_path):
    path = write(tmp_path, "a.jsonl", lines(CALL | {"ticket": {"number": 7}}))
    assert [each["id"] for each in read(path, fields={"id": "ticket.number"}).conversations] == ["7"]


def test_whole_conversation_beside_a_log_is_no_failed_call(tmp_path):
    call = {"call_type": "completion", "messages": ASKED, "response": completion()}
    path = write(tmp_path, "a.jsonl", lines(call, chat("Glaze?", "Blue.", model="m")))
    assert read(path).texts == [["Free on Friday?", "Yes."], ["Glaze?", "Blue."]]


@pytest.mark.parametrize(
    ("preset", "words"), [("whatsapp", "line 1"), ("subtitles", "WEBVTT"), ("otter", "a name and a time")]
)
def test_named_preset_refuses_another_kind_of_file(tmp_path, preset, words):
    assert words in refusal(write(tmp_path, "a.txt", "Fire at noon.\n"), preset=preset)
