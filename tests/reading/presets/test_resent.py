"""Replies that a chat's later requests send again."""

import pytest

from tests.building import build, read_pairs
from tests.reading.support import chat, lines, write
from turnmill.reading.detection.decision import SAMPLE_RECORDS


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


def test_history_is_a_target_where_the_log_lacks_its_requests(said):
    assert said("request_log", call("Other?", "N", finish="length"), NEXT).chats == [WHOLE]
    assert said("request_log", call("Free?", "No."), NEXT).chats[1] == WHOLE


def test_history_is_context_in_a_partial_log_that_resends_a_cut_off_reply(said):
    assert said("request_log", CUT, NEXT, call("Open?", "Yes.", "Until?", "Six.")).chats[0] == RESENT


def test_history_is_context_in_a_log_that_opens_with_first_requests_only(said):
    firsts = [call(f"Free on day {day}?", "Yes.") for day in range(2 * SAMPLE_RECORDS)]
    assert said("request_log", *firsts, CUT, NEXT).chats[-1] == RESENT


@pytest.mark.parametrize(
    "mark", [{"status": "incomplete"}, {"response_metadata": {"finish_reason": "length"}}]
)
def test_resent_reply_that_says_it_was_cut_off_is_no_target(said, mark):
    record = call("Free?", "It is fr", "Go on.", "Free at noon.")
    record["request"]["messages"][1] |= mark | {"content": [{"type": "output_text", "text": "It is fr"}]}
    assert said("request_log", record).chats == [RESENT]


@pytest.mark.parametrize("first", [CUT, call("Free?", "It is fr") | {"feedback": "thumbs_down"}])
def test_history_is_context_in_a_busy_log_that_opens_with_the_middle_of_chats(said, first):
    middles = [call(f"Free on day {day}?", "Yes.", "When?", "Noon.") for day in range(2 * SAMPLE_RECORDS)]
    assert said("request_log", first, *middles, NEXT).chats[-1] == RESENT


def test_history_is_a_target_in_a_partial_log_whose_replies_are_all_whole(said):
    found = said("request_log", call("Free?", "It is fr"), NEXT, call("Open?", "Yes.", "Until?", "Six."))
    assert found.chats[1] == WHOLE


def test_setting_decides_what_history_is(said):
    assert said("request_log", NEXT, history="context").chats == [RESENT]
    assert said("request_log", CUT, NEXT, history="targets").chats == [WHOLE]


def test_whole_conversation_among_the_calls_keeps_its_targets(said):
    whole = chat("Free?", "It is fr", "Go on.", "Free at noon.")
    assert said("request_log", whole, preset="request_log", history="context").chats == [WHOLE]


def test_later_commit_keeps_the_decision(tmp_path, out):
    first = lines(call("Open?", "Yes."), call("Open?", "Yes.", "Until?", "Six."), CUT)
    for name, content in (("a.jsonl", first), ("b.jsonl", lines(NEXT))):
        build(
            [write(tmp_path / "log", name, content).parent],
            out,
            workers=1,
            episodes={"format": "text", "targets": "assistant"},
        )
    assert sorted(reply for _, reply in read_pairs(out)) == ["Free at noon.", "Six.", "Yes."]
