"""Replies that a chat's later requests send again."""

import pytest

from tests.reading.support import chat, lines, source_of
from turnmill.config import Reading
from turnmill.reading import read_records


def call(*texts, finish="stop"):
    *history, reply = chat(*texts)["messages"]
    choice = {"finish_reason": finish, "message": reply}
    return {"request": {"messages": history}, "response": {"choices": [choice]}}


CUT = call("Free?", "It is fr", finish="length")
NEXT = call("Free?", "It is fr", "Go on.", "Free at noon.")
RESENT = ["user: Free?", "assistant: (no loss) It is fr", "user: Go on.", "assistant: Free at noon."]
WHOLE = [line.replace("(no loss) ", "") for line in RESENT]


@pytest.mark.parametrize("settings", [{}, {"preset": "request_log"}])
@pytest.mark.parametrize(
    "files", [{"a.jsonl": lines(CUT, NEXT)}, {"a.jsonl": lines(NEXT), "b.jsonl": lines(CUT)}]
)
def test_reply_that_was_cut_off_is_no_target_when_it_is_resent(said, files, settings):
    found = said("request_log", files=files, **settings)
    assert (found.chats, found.left_out) == ([RESENT], {"reply cut off": 1, "reply resent as history": 1})


def test_history_is_context_also_where_the_log_lacks_its_requests(said):
    assert said("request_log", NEXT)[:2] == ([RESENT], {"reply resent as history": 1})
    assert said("request_log", call("Free?", "No."), NEXT).chats[1] == RESENT


def test_greeting_has_no_call_of_its_own(said):
    record = call("Free?", "Yes.")
    record["request"]["messages"].insert(0, {"role": "assistant", "content": "Welcome!"})
    assert said("request_log", record).chats[0][0] == "assistant: (no loss) Welcome!"


@pytest.mark.parametrize(
    "mark", [{"status": "incomplete"}, {"response_metadata": {"finish_reason": "length"}}]
)
def test_resent_reply_that_says_it_was_cut_off_is_no_target(said, mark):
    record = call("Free?", "It is fr", "Go on.", "Free at noon.")
    record["request"]["messages"][1] |= mark | {"content": [{"type": "output_text", "text": "It is fr"}]}
    assert said("request_log", record, history="targets").chats == [RESENT]


@pytest.mark.parametrize("history", ["context", "targets"])
def test_reply_that_was_rated_bad_is_no_target_when_it_is_resent(said, history):
    bad = call("Free?", "It is fr") | {"feedback": "thumbs_down"}
    assert said("request_log", NEXT, bad, history=history).chats == [RESENT]


def test_setting_decides_what_history_is(said):
    assert said("request_log", NEXT, history="context").chats == [RESENT]
    assert said("request_log", CUT, NEXT, history="targets").chats == [WHOLE]


def test_whole_conversation_among_the_calls_keeps_its_targets(said):
    whole = chat("Free?", "It is fr", "Go on.", "Free at noon.")
    assert said("request_log", whole, preset="request_log", history="context").chats == [WHOLE]


def test_only_the_config_makes_history_a_target():
    stored = [Reading(preset="request_log", history="targets")]
    for source, expected in (
        (source_of("x").with_decision(stored), True),
        (source_of("x", readings=stored), False),
    ):
        (block,) = read_records([NEXT], source, (), "x")
        assert block.per_turn("masked")[1] == expected
