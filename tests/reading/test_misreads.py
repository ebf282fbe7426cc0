"""Records of no known producer, with something in them that must not be trained on as it stands."""

# ruff: noqa: E501 - tables, with one record a line
import json

import pytest

from tests.reading.support import chat, has_no_loss, lines, read, refusal, suggested, write
from turnmill.core.ledger import LEFT_OUT_AS

Q, A, Q2, A2, NOTE = (
    "Is the kiln free?",
    "It is free at noon.",
    "May I book it?",
    "It is yours.",
    "She pays late.",
)
CHAT = [f"user: {Q}", f"assistant: {A}"]
LONG_CHAT = [*CHAT, f"user: {Q2}", f"assistant: {A2}"]
CALL = {"role": "assistant", "tool_calls": [{"id": "c1", "name": "slots"}]}
OPENAI_CALL = {
    "role": "assistant",
    "tool_calls": [{"id": "c1", "function": {"name": "slots", "arguments": "{}"}}],
}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "noon"}


def user(text=Q, **fields):
    return {"role": "user", "content": text, **fields}


def assistant(text=A, **fields):
    return {"role": "assistant", "content": text, **fields}


def said(*messages, **fields):
    return {"messages": list(messages), **fields}


@pytest.fixture(params=[0, 300], ids=["first", "late"])
def path_to(request, tmp_path):
    """A file that ends with the record."""
    return lambda record: write(tmp_path, "a.jsonl", lines(*[chat("a", "b")] * request.param, record))


def spelled(found):
    """The last conversation, with what its turns hold beside their text."""
    return [
        f"{line}{' <call>' * bool(turn['calls'])}{' (no loss)' * has_no_loss(turn)}"
        + (f" (thinks: {turn['reasoning']})" if turn["reasoning"] else "")
        for line, turn in zip(found.script[-1], found.turns[-1], strict=True)
    ]


def left_out(found):
    return {
        name.removeprefix(LEFT_OUT_AS): n for name, n in found.counts.items() if name.startswith(LEFT_OUT_AS)
    }


READ = {
    "newest first": (said(assistant(A2, ts=4), user(Q2, ts=3), assistant(ts=2), user(ts=1)), LONG_CHAT),
    "newest first, with ties": (said(*(each | {"created_at": f"2025-03-01T10:0{at // 2}:00Z"} for at, each in reversed([*enumerate(chat(Q, A, Q2, A2)["messages"])]))), LONG_CHAT),
    "shuffled": (said(user(Q2, time="3 Mar 2025 10:00"), user(time="1 Mar 2025 10:00"), assistant(A2, time="10 Mar 2025 10:00"), assistant(time="2 Mar 2025 10:00")), LONG_CHAT),
    "another name for the time": (said(assistant(postedAt=60), user(postedAt=0)), CHAT),
    "a counter that runs down": (said(assistant(index=1), user(index=0)), CHAT),
    "times of several days": (said(user(time="15:00"), user(Q2, time="16:00"), assistant(time="09:00")), [CHAT[0], LONG_CHAT[2], CHAT[1]]),
    "a transcript with the newest first": ({"transcript": f"[2025-03-01T10:01:00Z] Bo: {A}\n[2025-03-01T10:00:00Z] Ana: {Q}"}, [f"Ana: {Q}", f"Bo: {A}"]),
    "a speaker in lower case": ({"transcript": f"Ana: {Q}\nthe desk: {A}\nAna: {Q2}\nthe desk: {A2}"}, [f"Ana: {Q}", f"the desk: {A}", f"Ana: {Q2}", f"the desk: {A2}"]),
    "a history of messages": ({"chat_history": [user(), assistant()], "question": Q2, "answer": A2}, LONG_CHAT),
    "a history in one string": ({"history": f"user: {Q}\nassistant: {A}", "question": Q2, "answer": A2}, LONG_CHAT),
    "a final answer": (said(user(), final_answer=A), CHAT),
    "reasoning as a role": (said(user(), {"role": "reasoning", "content": NOTE}, assistant()), [CHAT[0], f"{CHAT[1]} (thinks: {NOTE})"]),
    "a clock that is behind": (said(user(ts=11), assistant(ts=10), user(Q2, ts=20), assistant(A2, ts=22)), LONG_CHAT),
    "past midnight": (said(user(time="23:59"), assistant(time="00:01")), CHAT),
    "the month first": (said(user(time="01/02/2025 10:00"), assistant(time="02/01/2025 10:00")), CHAT),
    "a message as the reply": ({"prompt": Q, "completion": json.dumps(assistant())}, CHAT),
    "a message as Python prints it": ({"question": Q, "answer": repr(assistant())}, CHAT),
    "parts in a string": (said(user(json.dumps([{"type": "text", "text": Q}])), assistant()), CHAT),
    "JSON that is the reply": (said(user(), assistant('{"type": "slot", "role": "glazer"}')), [CHAT[0], 'assistant: {"type": "slot", "role": "glazer"}']),
    "a reasoning channel": (said(user(), assistant(NOTE, channel="analysis"), assistant(channel="final")), [CHAT[0], f"{CHAT[1]} (thinks: {NOTE})"]),
    "a call on a channel": (said(user(), assistant("{}", channel="commentary", recipient="functions.slots")), [CHAT[0], "assistant:  <call>"]),
    "reasoning beside a pair": ({"question": Q, "reasoning": NOTE, "answer": A}, [CHAT[0], f"{CHAT[1]} (thinks: {NOTE})"]),
    "a result in its call's message": (said(user(), assistant([{"type": "tool_use", "id": "c1", "name": "slots"}, {"type": "tool_result", "content": "noon"}, {"type": "text", "text": A}])), [CHAT[0], "assistant:  <call>", "tool: noon", CHAT[1]]),
    "a result listed first": (said(user(), RESULT, CALL, assistant()), [CHAT[0], "assistant:  <call>", "tool: noon", CHAT[1]]),
    "a result listed far ahead": (said(RESULT, user(), assistant(A2, weight=0), CALL, assistant()), [CHAT[0], f"assistant: {A2} (no loss)", "assistant:  <call>", "tool: noon", CHAT[1]]),
    "one far ahead of a call that Arrow reads": (said(RESULT, user(), OPENAI_CALL, assistant()), [CHAT[0], "assistant:  <call>", "tool: noon", CHAT[1]]),
    "results listed first, with one id": (said(user(), RESULT, CALL, assistant(), RESULT, CALL), [CHAT[0], "assistant:  <call>", "tool: noon", CHAT[1], "assistant:  <call>", "tool: noon"]),
    "times in the metadata": (said(assistant(metadata={"timestamp": 60}), user(metadata={"timestamp": 0})), CHAT),
    "one id for every call": (said(user(), CALL, RESULT, CALL, RESULT), [CHAT[0], *["assistant:  <call>", "tool: noon"] * 2]),
    "channels in the reply's text": (said(user(), assistant(f"<|channel|>analysis<|message|>{NOTE}<|end|><|start|>assistant<|channel|>final<|message|>{A}<|return|>")), [CHAT[0], f"{CHAT[1]} (thinks: {NOTE})"]),
    "a time with its words the other way": (said(assistant(date_created=60), user(date_created=0)), CHAT),
    "a system prompt in an object": (said(user(), assistant(), systemPrompt={"text": "Be brief."}), ["system: Be brief.", *CHAT]),
    "no error": (said(user(error=None, type=0), assistant(error=False, type=1), error="None", errors=2), CHAT),
    "a tool that failed": (said(user(), CALL, RESULT | {"is_error": True}), [CHAT[0], "assistant:  <call>", "tool: noon"]),
    "a refusal": (said(user(), assistant(None, refusal="No.")), [CHAT[0], "assistant: No."]),
    "a system prompt beside nested turns": ({"payload": said(user(), assistant(), system="Be brief.")}, ["system: Be brief.", *CHAT]),
    "speakers in `type`": ({"messages": [{"type": "human", "content": Q}, {"type": "tool", "name": "slots", "content": "noon"}]}, [f"human/user: {Q}", "tool: noon"]),
    "ordinary metadata": (said(user(id=1, edited=True, lang="en", status="read", attachments=[]), assistant(model="m", rating=5, public=True, type="text", finish_reason="stop"), title="About the kiln, and when it is free.", summary=NOTE, description=NOTE, private=True, status="failed", label="billing"), CHAT),
}  # fmt: skip

LEFT_OUT = {
    "a private note": (said(user(), assistant(NOTE, private=True), assistant()), CHAT, "private note"),
    "one that is not public": (said(user(), assistant(NOTE, public=False), assistant()), CHAT, "private note"),
    "one of that type": (said(user(), assistant(NOTE, messageType="INTERNAL_NOTE"), assistant()), CHAT, "private note"),
    "one in the metadata": (said(user(), assistant(NOTE, metadata={"internal": True}), assistant()), CHAT, "private note"),
    "one with a role of its own": (said(user(), {"role": "note", "content": NOTE}, assistant()), CHAT, "private note"),
    "a rated exchange": ({"exchanges": [{"query": Q, "response": A, "feedback": "down"}]}, [CHAT[0], f"{CHAT[1]} (no loss)"], "reply marked as bad"),
    "an event": (said(user(), assistant("Bo joined", type="event"), assistant()), CHAT, "system notice"),
    "a discarded reply": (said(user(), assistant(A2, discarded=True), assistant()), CHAT, "discarded branch"),
    "a thumb down": (said(user(), assistant(feedback="thumbs_down")), [CHAT[0], f"{CHAT[1]} (no loss)"], "reply marked as bad"),
    "a bad pair": ({"question": Q, "answer": A, "label": "bad"}, [f"{each} (no loss)" for each in CHAT], "reply marked as bad"),
    "a reply cut off": (said(user(), assistant(finish_reason="length")), [CHAT[0], f"{CHAT[1]} (no loss)"], "reply cut off"),
    "an error beside a pair": ({"question": Q, "answer": A, "error": "The upstream server took too long to answer."}, [f"{each} (no loss)" for each in CHAT], "failed call"),
    "an error beside a chat": (said(user(), assistant(), error={"code": 500}), [f"{each} (no loss)" for each in CHAT], "failed call"),
    "a status code": ({"question": Q, "answer": A, "status_code": 429}, [f"{each} (no loss)" for each in CHAT], "failed call"),
    "a message with an error": (said(user(), assistant(error=True)), [CHAT[0], f"{CHAT[1]} (no loss)"], "failed call"),
    "a reply that was stopped": (said(user(), assistant(status="cancelled")), [CHAT[0], f"{CHAT[1]} (no loss)"], "reply cut off"),
    "a truncated pair": ({"question": Q, "answer": A, "truncated": True}, [f"{each} (no loss)" for each in CHAT], "reply cut off"),
    "a deleted message": (said(user(), assistant(NOTE, deleted_at="2025-03-01"), assistant(deleted_at=None)), CHAT, "deleted message"),
    "a flag as PostgreSQL writes it": (said(user(public="t"), assistant(NOTE, public="f"), assistant()), CHAT, "private note"),
    "a line between days": ({"transcript": f"Ana: {Q}\n--- 4 March 2025 ---\nBo: {A}"}, [f"Ana: {Q}", f"Bo: {A}"], "system notice"),
    "a change of status": (said(user(), assistant(NOTE, type="status_change"), assistant()), CHAT, "system notice"),
    "a notice between dashes": ({"transcript": f"Ana: {Q}\n--- Bo is typing ---\nBo: {A}"}, [f"Ana: {Q}", f"Bo: {A}"], "system notice"),
    "a rejected reply": ({"prompt": Q, "chosen": A, "rejected": A2}, CHAT, "rejected reply"),
    "a notice in a transcript": ({"transcript": f"Ana: {Q}\n*** Bo has joined the chat ***\nBo: {A}"}, [f"Ana: {Q}", f"Bo: {A}"], "system notice"),
    "one with its time": ({"transcript": f"[10:00] Ana: {Q}\n[10:01] Ticket moved to the studio\n[10:02] ~ Bo: {A}"}, [f"Ana: {Q}", f"~ Bo: {A}"], "system notice"),
}  # fmt: skip

# Each with the field that the message names, and what the first setting that it suggests gives.
STOPPED = {
    "a hidden message": (said(user(), assistant(NOTE, hidden=True), assistant()), "hidden", CHAT),
    "a kind that is a number": (said(user(message_type=0), assistant(NOTE, message_type=2), assistant(message_type=1)), "message_type", CHAT),
    "a reply that was not chosen": (said(user(), assistant(A2, selected=False), assistant(selected=True)), "selected", CHAT),
    "regenerated replies": (said(user(id=1, parent_id=None), assistant(A2, id=2, parent_id=1), assistant(id=3, parent_id=1)), "parent_id", CHAT),
    "a system prompt": (said(user(), assistant(), preamble="Answer in one line."), "preamble", ["system: Answer in one line.", *CHAT]),
    "an opening message": (said(assistant(), description=Q), "description", CHAT),
    "variants of a reply": (said(user(), assistant(A2, variant=0), assistant(variant=1)), "variant", CHAT),
    "a system prompt in the settings": (said(user(), assistant(), config={"system": "Answer in one line."}), "config.system", ["system: Answer in one line.", *CHAT]),
    "a ticket's description": ({"description": Q, "comments": [{"author": "Bo", "body": A}]}, "description", [CHAT[0], f"Bo: {A}"]),
    "a greeting": (said(user(), assistant(), greeting="Welcome to the studio!"), "greeting", ["assistant: Welcome to the studio!", *CHAT]),
    "a reply to named speakers": ({"dialogue": [f"Ana: {Q}", f"Bo: {A}"], "response": Q2}, "response", [f"Ana: {Q}", f"Bo: {A}", f"assistant: {Q2}"]),
    "a reply within a message": (said(user(response=A), user(Q2)), "response", [CHAT[0], LONG_CHAT[2]]),
    "a corrected reply": ({"question": Q, "answer": A2, "corrected_answer": A}, "corrected_answer", CHAT),
    "a wrong answer": ({"question": Q, "answer": A, "is_correct": False}, "is_correct", [f"{each} (no loss)" for each in CHAT]),
}  # fmt: skip


@pytest.mark.parametrize("name", READ)
def test_record_is_read_as_it_was_meant(path_to, name):
    record, script = READ[name]
    found = read(path_to(record))
    assert (spelled(found), found.rejects, left_out(found)) == (script, [], {})


@pytest.mark.parametrize("name", LEFT_OUT)
def test_what_is_left_out_is_counted(path_to, name):
    record, script, reason = LEFT_OUT[name]
    found = read(path_to(record))
    assert (spelled(found), found.rejects, left_out(found)) == (script, [], {reason: 1})


@pytest.mark.parametrize("name", STOPPED)
def test_what_would_be_left_unread_stops_the_run(tmp_path, name):
    record, field, script = STOPPED[name]
    message = refusal(write(tmp_path, "a.jsonl", lines(record)))
    assert repr(field) in message
    results = [read(write(tmp_path, "b.jsonl", lines(record)), **each) for each in suggested(message)]
    assert spelled(results[0]) == script
    assert all(each.turns and not each.rejects for each in results)


@pytest.mark.parametrize("name", STOPPED)
def test_one_late_record_is_a_reject_and_stops_nothing(tmp_path, name):
    record, field, _ = STOPPED[name]
    found = read(write(tmp_path, "a.jsonl", lines(*[chat("a", "b")] * 300, record)))
    assert (len(found.turns), found.reasons) == (300, [(301, "needs a setting")])
    assert repr(field) in found.rejects[0].detail


@pytest.mark.parametrize(
    "record",
    [
        {"history": chat(Q)["messages"], "result": {"said": A}},
        {"messages": chat(Q)["messages"], "upstream": {"parts": [{"said": A}]}},
        {"question": Q, "answer": {"said": A, "tokens": 5}},
    ],
)
def test_reply_under_an_unknown_name_is_found(tmp_path, record):
    path = write(tmp_path, "a.jsonl", lines(record))
    (settings,) = suggested(refusal(path))
    assert read(path, **settings).script == [CHAT]


def test_error_in_every_record_may_be_its_subject(tmp_path):
    path = write(
        tmp_path, "a.jsonl", lines(*[{"question": Q, "answer": A, "error": "It has no such name."}] * 9)
    )
    (settings,) = suggested(refusal(path))
    assert spelled(read(path, **settings)) == CHAT


def test_long_value_in_skip_matches_only_itself(tmp_path):
    records = (chat(Q, A, topic=topic) for topic in (NOTE * 3, Q * 3, None))
    assert len(read(write(tmp_path, "a.jsonl", lines(*records)), skip={"topic": NOTE * 3}).turns) == 2


def test_chatwoot_tells_sides_and_notices_by_number(tmp_path):
    given = [
        (0, Q, False, "contact"),
        (2, "Assigned to Bo", False, None),
        (1, NOTE, True, "user"),
        (1, A, False, "user"),
    ]
    messages = [
        {"message_type": kind, "content": text, "private": is_private, "sender": sender and {"type": sender}}
        for kind, text, is_private, sender in given
    ]
    found = read(write(tmp_path, "a.json", {"meta": {}, "payload": messages}))
    assert (found.script, left_out(found)) == ([CHAT], {"system notice": 1, "private note": 1})


@pytest.mark.parametrize(
    "envelope",
    [{"choices": [{"message": assistant()}]}, {"error": {"message": NOTE}}, {"data": A, "request_id": "r1"}],
)
def test_whole_response_is_no_reply(tmp_path, envelope):
    response = json.dumps(envelope)
    path = write(tmp_path, "a.jsonl", lines(chat(Q, response)))
    (reject,) = read(path).rejects
    (settings,) = suggested(reject.detail)
    assert read(path, **settings).texts == [[Q, response]]


@pytest.mark.parametrize("attached", [{"attachments": [{"name": "glaze.jpg"}]}, {"image_url": "glaze.jpg"}])
def test_answer_about_an_attachment_is_no_episode(tmp_path, attached):
    path = write(tmp_path, "a.jsonl", lines(said(user(**attached), assistant())))
    assert (read(path).turns, read(path).counts["media"]) == ([], 1)
    assert read(path, ignore=list(attached)).script == [CHAT]


@pytest.mark.parametrize(
    "text",
    [
        f"1\n00:00:01,000 --> 00:00:02,000\nCustomer: {Q}\n\n2\n00:00:03,000 --> 00:00:04,000\nAgent: {A}\n",
        f"[00:01]\nCustomer: {Q}\n00:00:03\nAgent: {A}\n",
        f"Customer: [10:00] {Q}\nAgent: [10:01] {A}\n",
        f"Customer: {Q} (10:00 AM)\nAgent: {A} (10:01 AM)\n",
        f"Customer: {Q} Agent: {A}",
        f"[Customer] {Q}\nAgent: {A}",
    ],
)
def test_transcript_holds_only_what_was_said(tmp_path, text):
    found = read(write(tmp_path, "a.jsonl", lines({"transcript": text})))
    assert found.script == [[f"Customer/user: {Q}", f"Agent/assistant: {A}"]]


def test_time_that_is_said_stays(tmp_path):
    text = "User: Plan my day.\nAssistant: Here:\n10:00 - Glaze\n[11:00]\nThe session ended."
    assert read(write(tmp_path, "a.txt", text)).texts[0][1] == text.partition("Assistant: ")[2]
    assert read(write(tmp_path, "a.txt", "Ana: When?\nBo:\n10:30\nAna: Good.")).texts[0][1] == "10:30"


def test_lines_with_times_are_no_statements(tmp_path):
    path = write(
        tmp_path, "a.txt", f"10:00:01 From Ana Li to Everyone: {Q}\n10:00:09 From Bo Li to Everyone: {A}\n"
    )
    assert "time stamps" in refusal(path)


def test_flags_on_rows(tmp_path):
    text = f"ticket_id,turn,role,text,is_private\n1,1,user,{Q},false\n1,2,agent,{NOTE},TRUE\n1,3,agent,{A},false\n"
    found = read(write(tmp_path, "a.csv", text))
    assert (found.texts, found.counts["left_out"], left_out(found)) == ([[Q, A]], 1, {"private note": 1})
    assert read(tmp_path / "a.csv", ignore=["is_private"]).texts == [[Q, NOTE, A]]
    assert read(tmp_path / "a.csv", skip={"turn": 3}).texts == [[Q]]


def test_flag_on_a_linked_row_is_counted(tmp_path):
    text = f"id,parent_id,role,text,rating\n1,,user,{Q},\n2,1,assistant,{A},bad\n"
    found = read(write(tmp_path, "a.csv", text))
    assert (spelled(found)[-1], left_out(found)) == (f"{CHAT[1]} (no loss)", {"reply marked as bad": 1})


def test_row_of_a_failed_call_is_no_target(tmp_path):
    text = f"chat_id,turn,role,text,status\n1,1,user,{Q},cancelled\n1,2,assistant,{NOTE},error\n"
    assert spelled(read(write(tmp_path, "a.csv", text))) == [CHAT[0], f"assistant: {NOTE} (no loss)"]


def test_fields_beside_a_logged_call_count_as_those_beside_a_pair(tmp_path):
    def logged(**fields):
        return read(write(tmp_path, "a.jsonl", lines({"request": said(user()), "response": A, **fields})))

    for fields in ({"truncated": True}, {"metadata": {"finish_reason": "length"}}):
        found = logged(**fields)
        assert (spelled(found)[-1], left_out(found)) == (f"{CHAT[1]} (no loss)", {"reply cut off": 1})
    assert logged(attachments=["glaze.jpg"]).counts["media"] == 1
    assert spelled(logged(system_prompt="Be brief.")) == ["system: Be brief.", *CHAT]


def test_merged_cells_name_the_rows_below_them(tmp_path):
    text = f"Conversation ID,Speaker,Message\n1,Ana,{Q}\n,Bo,{A}\n2,Ana,{Q2}\n,Bo,{A2}\n"
    assert read(write(tmp_path, "a.csv", text)).texts == [[Q, A], [Q2, A2]]


def test_two_sides_of_a_translation_are_no_statements(tmp_path):
    write(tmp_path, "train.en", "Good day.\nThank you.\n")
    write(tmp_path, "train.de", "Guten Tag.\nDanke.\n")
    assert "paste" in refusal(tmp_path)
    assert len(read(tmp_path, layout="text").turns) == 4
    write(tmp_path, "train.de", "Guten Tag.\n")
    assert len(read(tmp_path).turns) == 3


def test_order_of_a_list_can_be_named_or_kept(tmp_path):
    path = write(tmp_path, "a.jsonl", lines(said(assistant(n=10, ts=2), user(n=9, ts=3))))
    assert read(path, fields={"order": "n"}).script == [CHAT]
    path = write(tmp_path, "a.jsonl", lines(said(user(ts=3), assistant(ts=2))))
    assert read(path, fields={"order": []}).script == [CHAT]


def test_dates_of_a_list_are_read_as_the_config_says(tmp_path):
    path = write(tmp_path, "a.jsonl", lines(said(assistant(time="02/01/2025"), user(time="01/02/2025"))))
    assert read(path, dates="day_first").script == [CHAT[::-1]]
    assert read(path, dates="month_first").script == [CHAT]


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        ({"question": Q, "answer": A, "n": 1}, {"fields": {"order": "n"}}),
        ({"dialogue": [Q, A], "n": 1}, {"fields": {"order": "n"}}),
        ({"text": Q, "s": A}, {"layout": "text", "fields": {"system": "s"}}),
        (chat(Q, A), {"branches": "all"}),
        (chat(Q, A), {"fill_down": True}),
        (chat(Q, A), {"separator": "##"}),
        (chat(Q, A), {"speakers": ["Ana"]}),
    ],
)
def test_setting_that_would_do_nothing_is_refused(tmp_path, record, settings):
    assert "would do nothing" in refusal(write(tmp_path, "a.jsonl", lines(record)), **settings)


def test_lists_count_from_1(tmp_path):
    path = write(tmp_path, "a.jsonl", lines({"question": Q, "answers": [A, A2]}))
    assert "count from 1" in refusal(path, fields={"continuation": "answers.0"})


def test_turns_named_in_a_preference_file_ask_for_their_prompt(tmp_path):
    path = write(
        tmp_path, "a.jsonl", lines({"prompt": Q, "chosen": [assistant()], "rejected": [assistant(A2)]})
    )
    settings, _ = suggested(refusal(path, fields={"turns": "chosen"}))
    assert read(path, fields={"turns": "chosen", **settings["fields"]}).script == read(path).script == [CHAT]


def test_sharegpt_as_llama_factory_writes_it(tmp_path):
    call = '<think>\nHm\n</think>\n\nI will look.<tool_call>{"name": "slots"}</tool_call>'
    values = [
        ("human", Q),
        ("function_call", call),
        ("observation", "9\n</tool_response>\n<tool_response>\n12"),
    ]
    turns = [{"from": speaker, "value": value} for speaker, value in values]
    turns[1]["reasoning_content"] = "Hm"
    assert spelled(read(write(tmp_path, "a.jsonl", lines({"conversations": turns}))))[1:] == [
        "function_call/assistant: I will look. <call> (thinks: Hm)", "observation/tool: 9", "observation/tool: 12",
    ]  # fmt: skip


def test_the_parts_of_a_message_are_not_its_conversation(tmp_path):
    said = [
        {"role": role, "content": [{"type": "text", "text": text}]}
        for role, text in (("user", Q), ("assistant", A))
    ]
    said[1]["content"].append({"type": "tool_use", "id": "c1", "name": "slots", "input": {}})
    path = write(tmp_path, "a.jsonl", lines(*({"type": "message", "message": each} for each in said)))
    assert "`reader: FILE:FUNCTION`" in refusal(path)


def test_a_role_names_the_speaker_where_most_events_are_calls(tmp_path):
    events = [
        {"type": "message", "role": "user", "text": Q},
        {"type": "tool_call", "name": "slots", "id": "c1"},
        {"type": "tool_result", "tool_call_id": "c1", "text": "noon"},
    ]
    found = read(write(tmp_path, "a.jsonl", lines({"events": events})))
    assert spelled(found)[0] == f"user: {Q}"


def test_requests_and_responses_are_not_read_without_their_roles(tmp_path):
    def message(kind, *parts):
        return {"kind": kind, "parts": [{"part_kind": name, "content": text} for name, text in parts]}

    messages = [message("request", ("user-prompt", Q)), message("response", ("thinking", NOTE), ("text", A))]
    path = write(tmp_path, "a.jsonl", lines(*[{"messages": messages}] * 2))
    assert "'kind' could be the speaker" in refusal(path)
    found = read(path, fields={"speaker": "kind"}, roles={"request": "user", "response": "assistant"})
    assert spelled(found)[1] == f"response/assistant: {A} (thinks: {NOTE})"


def test_how_a_run_ended_is_no_turn(tmp_path):
    messages = [*chat(Q, A)["messages"], {"role": "exit", "content": "The step limit was reached."}]
    found = read(write(tmp_path, "a.jsonl", lines({"messages": messages})))
    assert [turn["text"] for turn in found.turns[0] if turn["text"]] == [Q, A]
    assert found.counts[LEFT_OUT_AS + "system notice"] == 1
