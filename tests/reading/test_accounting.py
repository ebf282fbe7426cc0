"""Nothing in a message is lost in silence, ordinary metadata stops nothing, and structure is no reply."""

# ruff: noqa: E501 - tables, with one record a line
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.reading.support import chat, lines, read, refusal, source_of, suggested, write
from tests.reading.test_misreads import (
    A2,
    CHAT,
    LONG_CHAT,
    Q2,
    A,
    Q,
    assistant,
    left_out,
    said,
    spelled,
    user,
)
from turnmill.core.errors import ShardError
from turnmill.core.limits import HEAD_BYTES
from turnmill.dedupe.protected import read_items
from turnmill.storage.files import Files

SECRET = "The second shelf is cracked."
WIRE_CALL = {"id": "c1", "type": "function", "function": {"name": "slots", "arguments": "{}"}}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "noon"}


def in_parts(message):
    return message | {"content": [{"type": "text", "text": message["content"]}]}


# Each gives the records of a conversation, and then the objects that make up its reply.
def as_messages(reply):
    return [said(user(), reply)], [reply]


def as_parts(reply):
    reply = in_parts(reply)
    return [said(in_parts(user()), reply)], [reply, reply["content"][0]]


def as_calls(reply):
    call = json.loads(json.dumps(WIRE_CALL))
    reply |= {"tool_calls": [call]}
    return [said(user(), reply, RESULT)], [reply, call, call["function"]]


def as_sharegpt(_):
    reply = {"from": "gpt", "value": A}
    return [{"conversations": [{"from": "human", "value": Q}, reply]}], [reply]


def as_nested_text(_):
    reply = {"role": "assistant", "body": {"content": A}}
    return [{"turns": [{"role": "user", "body": {"content": Q}}, reply]}], [reply, reply["body"]]


def as_rows(reply):
    reply |= {"chat_id": 1, "turn": 1}
    return [user(chat_id=1, turn=0), reply], [reply]


def as_nested_tree(reply):
    return [user(replies=[reply])], [reply]


def as_linked_tree(reply):
    reply |= {"id": 2, "parent_id": 1}
    return [user(id=1, parent_id=None), reply], [reply]


def as_exchanges(_):
    exchange = {"question": Q, "answer": A}
    return [{"turns": [exchange]}], [exchange]


def as_pair(reply):
    return [{"prompt": [user()], "completion": [reply]}], [reply]


def as_logged_call(reply):
    reply = in_parts(reply)
    response = {"choices": [{"message": reply, "finish_reason": "stop"}]}
    return [{"request": said(user()), "response": response}], [reply, reply["content"][0]]


def as_langchain(_):
    fields = {"content": A, "additional_kwargs": {}}
    reply = {"lc": 1, "id": ["langchain", "AIMessage"], "kwargs": fields}
    outputs = {"generations": [[{"message": reply}]]}
    return [{"run_type": "llm", "inputs": said(user()), "outputs": outputs}], [fields]


SHAPES = [as_messages, as_parts, as_calls, as_sharegpt, as_nested_text, as_rows, as_nested_tree, as_linked_tree, as_exchanges, as_pair, as_logged_call, as_langchain]  # fmt: skip
every_shape = pytest.mark.parametrize("shape", SHAPES)
PROSE = [SECRET, "the second shelf is badly cracked", "二番目の棚にひびが入っています。"]
CALLS = [{"name": "fire", "arguments": {"cone": 6}}, {"tool": "fire", "args": {}}, {"function": {"name": "fire", "arguments": "{}"}}]  # fmt: skip
FLAGS = [{"train": False}, {"loss_scale": 0}, {"doNotTrain": True}, {"should_train": "no"}, {"loss_mask": 0}]


def unknown_key(chance):
    return "".join(chance.choices("bgkvxz", k=5))


def buried(value, chance):
    for _ in range(chance.randrange(3)):
        value = chance.choice([[value], {unknown_key(chance): value}])
    return json.dumps(value) if isinstance(value, dict) and chance.random() < 0.2 else value


@every_shape
def test_nothing_under_an_unknown_key_is_lost_in_silence(tmp_path, shape):
    chance = random.Random(shape.__name__)
    for value in (*chance.sample(PROSE, 2), *chance.sample(CALLS, 2), *chance.sample(FLAGS, 3)):
        records, holders = shape(assistant())
        key, holder = unknown_key(chance), chance.choice(holders)
        holder |= value if value in FLAGS and chance.random() < 0.5 else {key: buried(value, chance)}
        path = write(tmp_path, "a.jsonl", lines(*records))
        if value in FLAGS:
            assert [turn["masked"] for turn in read(path).turns[0][:2]] == [False, True], records
            continue
        with pytest.raises(ShardError, match=f"would be left unread.*`ignore: \\[{key}\\]`"):
            read(path)
        assert read(path, ignore=[key]).texts[0][:2] == [Q, A]


METADATA = {
    "sent": "Tue 4 March 2025, 10:00 a.m.", "user_agent": "Mozilla/5.0 (X11; Linux x86_64) like Gecko", "model": "The Studio Model 2",
    "shop": "Ana & Bo Ceramics Ltd.", "where": "12 Kiln Lane, Stoke on Trent", "title": "About the kiln, and when it is free.",
    "sentiment": "Curious to dive deeper", "citations": [{"title": "Hours", "excerpt": SECRET}], "metadata": {"why": SECRET, "weight": 0},
    "html_body": f"<p>{SECRET}</p>", "shown": f"<b>{A.upper()}</b>", "answering": Q, "usage": {"loss": 0}, "parcel": {"weight": 0},
    "intent": {"name": "ask", "parameters": {}}, "tool_call_count": 0, "reasoning_effort": "low", "feedback_comment": SECRET,
    "packet_loss": 0, "train": True, "function_call": None, "outcome": "not resolved", "request_id": "r 1", "tags": [SECRET],
    "llm": {"name": "m", "params": {"top_p": 1}}, "related_questions": [SECRET], "debug": {"msg": SECRET}, "events": [{"text": SECRET}],
}  # fmt: skip


@every_shape
def test_ordinary_metadata_stops_nothing(tmp_path, shape):
    records, (reply, *_) = shape(assistant())
    is_alone = shape in (as_rows, as_nested_tree, as_linked_tree)  # where the question is another record
    reply |= {key: value for key, value in METADATA.items() if not (is_alone and value == Q)}
    found = read(write(tmp_path, "a.jsonl", lines(*records)))
    assert (found.texts[0][:2], found.rejects, left_out(found)) == ([Q, A], [], {})
    assert not any(turn["masked"] for turn in found.turns[0])


def test_text_that_all_rows_of_a_conversation_repeat_describes_it(tmp_path):
    rows = [each | {"chat_id": 1, "about": SECRET} for each in (user(), assistant())]
    assert read(write(tmp_path, "a.jsonl", lines(*rows))).script == [CHAT]


def test_field_that_is_kept_is_accounted_for(tmp_path):
    path = write(tmp_path, "a.jsonl", lines(said(user(), assistant(aside=SECRET))))
    assert read(path, keep=["aside"]).field("aside") == [[None, SECRET]]


STEP = [CHAT[0], "assistant:  <call>", "tool: noon", CHAT[1]]
UNTRAINED = [CHAT[0], f"{CHAT[1]} (no loss)"]
READ = {
    "an observation": (said(user(), assistant("grep free kiln.txt", observation="noon, and later"), assistant()), [CHAT[0], "assistant: grep free kiln.txt", "tool: noon, and later", CHAT[1]]),
    "results beside their calls": (said(user(), assistant("", tool_calls=[WIRE_CALL], tool_results=[{"tool_call_id": "c1", "output": "noon"}]), assistant()), STEP),
    "a result in its call": (said(user(), assistant("", toolCalls=[{"tool": "slots", "params": {}, "result": "noon"}]), assistant()), STEP),
    "a result in its call's part": (said(user(), assistant([{"type": "tool-call", "toolName": "slots", "output": "noon"}, {"type": "text", "text": A}])), STEP),
    "LangChain's calls": (said(user(), assistant("", additional_kwargs={"tool_calls": [WIRE_CALL]}), RESULT, assistant()), STEP),
    "an API's calls as text": (said(user(), assistant(json.dumps([WIRE_CALL])), RESULT, assistant()), STEP),
    "JSON that is said to be a call": (said(user(), assistant('{"name": "slots", "arguments": {}}', finish_reason="tool_calls"), RESULT, assistant()), STEP),
    "the same in a logged call": ({"request": said(user()), "response": {"choices": [{"message": assistant('{"name": "slots"}'), "finish_reason": "tool_calls"}]}}, STEP[:2]),
    "JSON that was asked for": (said(user(), assistant('{"name": "slots", "arguments": {}}')), [CHAT[0], 'assistant: {"name": "slots", "arguments": {}}']),
    "messages that were asked for": (said(user(), assistant(json.dumps([user(), assistant()]))), [CHAT[0], f"assistant: {json.dumps([user(), assistant()])}"]),
    "reasoning in a list": (said(user(), assistant(reasoning_details=[{"text": SECRET}, {"data": "gAAAA"}])), [CHAT[0], f"{CHAT[1]} (thinks: {SECRET})"]),
    "a thought that the reply starts with": (said(user(), assistant(f"{A} ls", thought=A)), [CHAT[0], f"{CHAT[1]} ls"]),
    "a flattened prompt": (said(user(f"System: Be brief.\nHuman: {Q}\nAI: {A}\nHuman: {Q2}\nAI:"), assistant(A2)), ["System/system: Be brief.", f"Human/user: {Q}", f"AI/assistant: {A} (no loss)", f"Human/user: {Q2}", LONG_CHAT[3]]),
    "one in a pair": ({"prompt": f"system: Be brief.\nuser: {Q}", "completion": A}, ["system: Be brief.", *CHAT]),
    "a rendered one": (said(user(f"<|im_start|>user\n{Q}<|im_end|>\n<|im_start|>assistant\n"), assistant(f"{A}<|im_end|>\n")), CHAT),
    "a dialogue to sum up": (said(user(f"User: {Q}\nAssistant: {A}"), assistant(A2)), [f"user: User: {Q}\nAssistant: {A}", LONG_CHAT[3]]),
    "a reply about a token": (said(user(), assistant("It ends in <|im_end|>")), [CHAT[0], "assistant: It ends in <|im_end|>"]),
    "a placeholder": (said(user(), assistant("[REDACTED]")), [CHAT[0], "assistant: [REDACTED] (no loss)"]),
    "a question that is one": (said(user("<input too large>"), assistant()), ["user: <input too large> (no loss)", UNTRAINED[1]]),
    "a secret that was redacted": (said(user("[REDACTED]"), assistant()), ["user: [REDACTED]", CHAT[1]]),
    "a reply that the log cut": (said(user(), assistant("It is… [truncated]")), [CHAT[0], "assistant: It is… [truncated] (no loss)"]),
    "a result that the agent saw cut": (said(user(), assistant("", tool_calls=[WIRE_CALL]), RESULT | {"content": "[truncated]"}), [*STEP[:2], "tool: [truncated]"]),
    "HTML that says that it is": (said(user(), assistant({"contentType": "html", "content": f"<p>{A}</p>"})), CHAT),
    "an aborted reply": (said(user(), assistant(stopReason="aborted")), UNTRAINED),
    "one in progress": (said(user(), assistant(status="in_progress")), UNTRAINED),
    "a span with no loss": (said(user(), assistant(train_detail=[{"begin_offset": 0, "train": False}])), UNTRAINED),
    "an aborted one in ShareGPT": ({"conversations": [{"from": "user", "value": Q}, {"from": "assistant", "value": A, "status": "cancelled"}]}, UNTRAINED),
    "a flag beside a pair": ({"question": Q, "answer": A, "loss_scale": 0}, [f"{CHAT[0]} (no loss)", UNTRAINED[1]]),
    "calls beside a text in an object": ({"turns": [{"role": "user", "message": {"content": Q}}, {"role": "assistant", "message": {"content": "", "tool_calls": [WIRE_CALL]}}]}, STEP[:2]),
    "HTML beside its plain text": (said(user(f"<p>{Q}</p>", stripped=Q), assistant(f"<div>{A}</div>", stripped=A)), CHAT),
    "a speaker deep in an object": ({"value": [{"from": {"user": {"id": who}}, "text": text} for who, text in (("Ana", Q), ("Bo", A))]}, [f"Ana: {Q}", f"Bo: {A}"]),
    "a masked reply": (said(user(), assistant(mask=True)), UNTRAINED),
    "a thought as an event": (said(user(), assistant(SECRET, type="ThoughtEvent"), assistant()), [CHAT[0], f"{CHAT[1]} (thinks: {SECRET})"]),
    "a thought beside a pair": ({"question": Q, "answer": A, "thought_process": SECRET}, [CHAT[0], f"{CHAT[1]} (thinks: {SECRET})"]),
    "a call that is named by its type": (said(user(), assistant([{"type": "tool-slots", "toolCallId": "c1", "input": {}, "output": "noon"}, {"type": "source-url", "url": "u"}, {"type": "text", "text": A}])), STEP),
    "parts with no type": (said(user(), assistant([{"id": "c1", "name": "slots", "arguments": "{}"}]), assistant([{"call_id": "c1", "content": "noon"}]), assistant()), STEP),
    "several results in a tool's message": (said(user(), assistant("", tool_calls=[WIRE_CALL]), {"role": "tool", "content": [{"type": "tool-result", "toolCallId": "c1", "output": {"type": "text", "value": each}} for each in ("noon", "one")]}), [*STEP[:3], "tool: one"]),
    "a result that repeats its call": (said(user(), assistant("", tool_calls=[WIRE_CALL]), RESULT | {"tool_call": WIRE_CALL}, assistant()), STEP),
    "a result that is an error": (said(user(), assistant("", tool_calls=[WIRE_CALL]), RESULT | {"content": "", "error": {"message": "noon"}}, assistant()), STEP),
    "a result under the assistant's name": (said(user(), assistant("", tool_calls=[WIRE_CALL]), assistant("noon", type="tool_result"), assistant()), STEP),
    "a call that failed": (said(user(), assistant([{"type": "tool-slots", "toolCallId": "c1", "errorText": "noon"}, {"type": "text", "text": A}])), STEP),
    "calls beside a logged text": ({"request": said(user()), "response": {"text": "", "toolCalls": [{"toolName": "slots"}]}}, STEP[:2]),
    "a speaker named as the creator": (said({"creator": {"name": "Ana"}, "text": Q}, {"creator": {"name": "Bo"}, "text": A}), [f"Ana: {Q}", f"Bo: {A}"]),
    "an observation as a part": (said(user(), assistant([{"type": "text", "text": "ls"}, {"type": "observation", "text": "noon"}])), [CHAT[0], "assistant: ls", "tool: noon"]),
    "an error as a part": (said(user(), assistant([{"type": "text", "text": A}, {"type": "error", "text": SECRET}])), UNTRAINED),
    "another API's call as text": (said(user(), assistant('{"type": "tool_use", "id": "c1", "name": "slots", "input": {}}'), RESULT, assistant()), STEP),
    "a prompt under headings": (said(user(f"### system:\nBe brief.\n\n### user:\n{Q}\n\n### assistant:\n"), assistant(f"{A}<|eot_id|><pad>")), ["system: Be brief.", *CHAT]),
    "roles beside a text in an object": (said({"kwargs": {"type": "user", "content": Q}}, {"kwargs": {"type": "assistant", "content": A}}), CHAT),
    "a help desk's HTML": ({"comments": [{"author": "Ana", "body": f"<div>{Q}<br></div>"}, {"author": "Bo", "body": f"<p>{A}</p>"}]}, [f"Ana: {Q}", f"Bo: {A}"]),
    "a step that did not end its task": (said(user(), assistant(done=False, reward=0)), CHAT),
    "a mask that marks the targets": (said(user(mask=False), assistant(mask=False), user(Q2, mask=False), assistant(A2, mask=True)), [*UNTRAINED, *LONG_CHAT[2:]]),
}  # fmt: skip


@pytest.mark.parametrize("name", READ)
def test_record_is_read_as_it_was_meant(tmp_path, name):
    record, script = READ[name]
    found = read(write(tmp_path, "a.jsonl", lines(record)))
    assert (spelled(found), found.rejects) == (script, [])


KEPT = [
    "Use less clay (if the pot is too big)", "(The rest is omitted for brevity)", "Add some (8 or more characters)", '["hidden"]',
    '<input type="hidden">', "<div><p>Kiln</p></div>", "Use <s>old</s>", 'Message(content="hi").send()', 'content="wide" role="img"',
]  # fmt: skip
UNFINISHED = [
    {"status": {"type": "incomplete"}}, {"metadata": {"finish_details": {"type": "max_tokens"}}}, {"info": {"finish": "length"}},
    {"incomplete_details": {"reason": "max_output_tokens"}}, {"done": False}, {"loss_mask": [0, 0]}, {"metadata": {"loss_weight": 0}},
    {"sample_weight": 0}, {"is_target": False}, *({"content": each} for each in ("REDACTED", "<MASKED>", "(no content)", "It is… (cut: truncated)")),
]  # fmt: skip


def test_words_and_code_that_look_like_structure_stay_whole(tmp_path):
    asked = ["(sorry, that was too long)", f"{json.dumps([user()])} why is this refused?", "User: a\nSystem: Linux\nUser: b"]  # fmt: skip
    chats = [*([Q, each] for each in KEPT), *([each, A] for each in asked)]
    found = read(write(tmp_path, "a.jsonl", lines(*(chat(*each) for each in chats))))
    assert found.texts == chats
    assert not any(turn["masked"] for turns in found.turns for turn in turns)


@pytest.mark.parametrize("fields", UNFINISHED, ids=json.dumps)
def test_reply_that_is_flagged_or_missing_gets_no_loss(tmp_path, fields):
    (turns,) = read(write(tmp_path, "a.jsonl", lines(said(user(), assistant() | fields)))).turns
    assert [turn["masked"] for turn in turns] == [False, True]


def test_arguments_are_found_under_any_name_for_them(tmp_path):
    reply = assistant("", tool_calls=[{"name": "slots", "tool_kwargs": {"note": SECRET}}])
    ((_, turn),) = read(write(tmp_path, "a.jsonl", lines(said(user(), reply)))).turns
    assert json.loads(turn["calls"])[0]["arguments"] == {"note": SECRET}


def test_linked_line_that_is_no_message_cuts_no_branch(tmp_path):
    rows = [{"id": 1, "cwd": "/"}, user(id=2, parent_id=1), {"id": 3, "parent_id": 2}, assistant(id=4, parent_id=3)]  # fmt: skip
    assert read(write(tmp_path, "a.jsonl", lines(*rows)), layout="tree").script == [CHAT]


def test_skip_can_name_a_field_of_a_whole_session(tmp_path):
    items = ({"type": "response_item", "payload": each | {"type": "message"}} for each in (user(), assistant()))  # fmt: skip
    path = write(tmp_path, "a.jsonl", lines({"type": "session_meta", "payload": {"id": "s", "cwd": "/own"}}, *items))  # fmt: skip
    assert [read(path, skip={"cwd": each}).script for each in ("/own", "/shop")] == [[], [CHAT]]


@pytest.mark.parametrize(
    "record",
    [
        said(user(), assistant(tool_calls=[WIRE_CALL | {"result": "noon"}])),  # were the words before it?
        said(user(), assistant("41 passed", observation="run")),
        said(user(), assistant(tool="slots", tool_input={"day": 5})),
        said(user(), assistant(command="ls -la")),
        said(user(), assistant(metadata={"reasoning": SECRET})),
        {"question": Q, "answer": A, "tool_calls": [WIRE_CALL]},
        {"question": Q, "answer": A, "steps": [{"tool": "slots", "tool_input": "Friday"}]},
        said(user(), assistant(), tool_calls=[WIRE_CALL]),
        said(user(), assistant(metadata={"tools_used": [WIRE_CALL]})),
        said(user(), assistant("", tool_calls=[WIRE_CALL]), {"role": "tool", "data": "noon"}),
    ],
)
def test_step_that_cannot_be_placed_stops_the_run(tmp_path, record):
    path = write(tmp_path, "a.jsonl", lines(record))
    assert read(path, **suggested(refusal(path))[0]).turns


@pytest.mark.parametrize(
    "text",
    [
        f"role='user' content='{Q}' name=None",
        f"[HumanMessage(content='{Q}', additional_kwargs={{}})]",
        f"messages=[HumanMessage(content='{Q}')]",
        json.dumps([user(), assistant()]),
        json.dumps(said(user()))[:-10],
        json.dumps([{"content": Q, "role": "user"}]),
        f"[ModelRequest(parts=[UserPromptPart(content='{Q}')])]",
        f"Human: {Q}\nAI: \nTool: noon",
    ],
)
def test_printed_messages_are_no_question(tmp_path, text):
    path = write(tmp_path, "a.jsonl", lines(chat(text, A)))
    (reject,) = read(path).rejects
    assert read(path, **suggested(reject.detail)[0]).texts == [[text, A]]


def test_tools_in_a_message_are_those_of_its_conversation(tmp_path):
    system = {"role": "system", "content": "Be brief.", "tools": [{"name": "slots", "description": SECRET}]}
    (found,) = read(write(tmp_path, "a.jsonl", lines(said(system, user(), assistant())))).conversations
    assert json.loads(found["tools"]) == [{"type": "function", "function": system["tools"][0]}]


def test_label_can_name_a_field_of_messages(tmp_path):
    path = write(tmp_path, "a.jsonl", lines(said(user(), assistant(ok=0), user(Q2), assistant(A2, ok=1))))
    assert left_out(read(path, fields={"label": "ok"})) == {"reply marked as bad": 1}


def test_suggestion_shows_what_it_trains_on_as_the_steps_would_leave_it(tmp_path):
    turns = [{"speaker": "user", "en": Q, "de": "Ist er frei?"}, {"speaker": "bot", "en": "Ask ana@example.com now.", "de": "Ja, mittags."}]  # fmt: skip
    message = refusal(write(tmp_path, "a.jsonl", lines({"turns": turns})), steps=["mask"])
    assert '`fields.text: de` (which trains on "Ja, mittags.") or `fields.text: en` (which trains on "Ask ' in message  # fmt: skip
    assert "example.com" not in message


def test_suggestion_that_does_not_work_is_not_printed(tmp_path):
    broken = [user([{"kind": 1}]), assistant([{"kind": 2}])]
    message = refusal(write(tmp_path, "a.jsonl", lines({"a": broken, "b": [user(), assistant()]})))
    assert f'Set `fields.turns: b` (which trains on "{A}").' in message


def test_run_that_ends_at_the_user_needs_no_setting(tmp_path):
    run = said(user(), assistant(), user(Q2), reward=1, grader={"goal": SECRET})
    assert read(write(tmp_path, "a.jsonl", lines(run))).script == [LONG_CHAT[:3]]
    assert "fields.continuation" in refusal(write(tmp_path, "a.jsonl", lines(run | {"api": {"result": A2}})))


@pytest.mark.parametrize("size", [10, HEAD_BYTES // 2])
def test_size_does_not_change_how_a_document_is_read(tmp_path, size):
    steps = [said(user(), assistant("x" * size))] * 3
    run = {"steps": steps, "history": [user(), assistant()], "info": {"exit_status": "submitted"}}
    found = read(write(tmp_path, "a.json", run), preset="none", keep=["info.exit_status"])
    assert (found.script, found.field("info.exit_status")) == ([CHAT], [["submitted"] * 2])
    messages = [{"content": "x" * size, "role": role} for role in ("user", "assistant") * 2]
    assert [len(each) for each in read(write(tmp_path, "b.json", messages)).turns] == [4]


@pytest.mark.parametrize("size", [10, HEAD_BYTES // 8])
@pytest.mark.parametrize("record", [chat, lambda q, a: {"question": q, "answer": a}], ids=["chats", "pairs"])
def test_turns_after_a_list_named_data_are_seen_at_any_size(tmp_path, record, size):
    path = write(
        tmp_path, "a.json", {"data": [record(Q, "x" * size)] * 12, "messages": [user(), assistant()]}
    )
    assert "a list of turns beside them" in refusal(path)
    assert len(read(path, fields={"records": "data"}).turns) == 12
    assert read(path, fields={"turns": "messages"}).script == [CHAT]


LOGGER_CUT = (
    "It is... (litellm_truncated skipped 4000 chars. Truncation is a DB storage safeguard.) ...at noon."
)
CUT_CALL = WIRE_CALL | {"function": {"name": "slots", "arguments": json.dumps({"day": LOGGER_CUT})}}
CUT_WITHIN = {
    "a reply": ([user(), assistant("It is [... 4,000 characters truncated ...] at noon."), user(), assistant()], [True, False]),
    "a question": ([user(), assistant(), user(LOGGER_CUT), assistant(), user(), assistant()], [False, True, True]),
    "a result": ([user(), assistant("", tool_calls=[WIRE_CALL]), RESULT | {"content": LOGGER_CUT}, assistant()], [False, True]),
    "a call": ([user(), assistant("", tool_calls=[CUT_CALL]), RESULT, assistant()], [True, True]),
    "reasoning": ([user(), assistant(reasoning=LOGGER_CUT)], [True]),
    "an output that the agent saw cut": ([user("$ ls\n[... 4000 characters truncated ...]\nz"), assistant()], [False]),
    "a mark on its own line": ([user(), assistant("It is\n[truncated 4000 chars]\nat noon.")], [True]),
    "a quoted mark": ([user(), assistant('Return s[:80] + "[... 20 chars truncated ...]" instead.')], [False]),
    "an aside": ([user(), assistant("It was cut (12 characters truncated) by the column.")], [False]),
    "the logger's word": ([user("What is litellm_truncated?"), assistant()], [False]),
    "a reply about cutting": ([user(), assistant("Names (truncated to 8 characters) are fine.")], [False]),
}  # fmt: skip


@pytest.mark.parametrize("name", CUT_WITHIN)
def test_text_that_a_log_cut_in_its_middle(tmp_path, name):
    messages, masked = CUT_WITHIN[name]
    found = read(write(tmp_path, "a.jsonl", lines(said(*messages))))
    assert [turn["masked"] for turn in found.turns[0] if turn["speaker"] == "assistant"] == masked
    assert left_out(found) == ({"text missing from the log": 1} if any(masked) else {})


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize("key", ["evidence", "text"])
def test_text_beside_a_pair_is_not_lost_in_silence(tmp_path, name, key):
    pair = {key: SECRET, "question": Q, "answer": A}
    path = write(tmp_path, name, lines(pair) if "json" in name else "\n".join(map(",".join, (pair, map(json.dumps, pair.values())))))  # fmt: skip
    ignored, in_prompt = (read(path, **each) for each in suggested(refusal(path)))
    assert ignored.texts == read(path, keep=[key]).texts == [[Q, A]]
    assert in_prompt.texts == [[f"{SECRET}\n{Q}", A]]


def test_metadata_and_copies_beside_a_pair_stop_nothing(tmp_path):
    pair = METADATA | {"question": Q, "answer": A, "text": f"Answer this question. {Q}\n\nResponse:"}
    pair |= dict.fromkeys(("seed", "section", "resolution", "explanation"), SECRET)
    assert read(write(tmp_path, "a.jsonl", lines(pair))).texts == [[Q, A]]


def test_late_pair_with_unread_text_is_a_reject(tmp_path):
    pairs = [{"question": Q, "answer": A, "evidence": None}] * 300 + [
        {"question": Q, "answer": A, "evidence": SECRET}
    ]
    pq.write_table(pa.Table.from_pylist(pairs), tmp_path / "a.parquet")
    for path in (tmp_path / "a.parquet", write(tmp_path, "a.jsonl", lines(*pairs))):
        assert read(path).reasons == [(301, "needs a setting")]


MARKED_UP = f"<p>{Q}</p>", f"<div>{A}<br></div>"


@pytest.mark.parametrize(
    "records",
    [
        [chat(*MARKED_UP)],
        [dict(zip(("question", "answer"), MARKED_UP, strict=True))],
        [said({"role": "customer", "content": Q}, {"role": "agent", "content": MARKED_UP[1]})],
        [{"chat_id": 1, "turn": at, "speaker": "AB"[at], "text": text} for at, text in enumerate(MARKED_UP)],
    ],
)
def test_html_that_may_be_only_markup_needs_a_setting(tmp_path, records):
    path = write(tmp_path, "a.jsonl", lines(*records))
    as_words, as_written = (read(path, **each) for each in suggested(refusal(path)))
    assert (as_words.texts, as_written.texts[0][1]) == ([[Q, A]], MARKED_UP[1])


def test_one_record_of_html_among_others_stays(tmp_path):
    path = write(tmp_path, "a.jsonl", lines(chat(Q, A), chat(*MARKED_UP), chat(Q, A)))
    assert read(path).texts[1] == [*MARKED_UP]


def test_html_that_a_model_is_asked_about_stays(tmp_path):
    assert read(write(tmp_path, "a.jsonl", lines(chat(MARKED_UP[0], A)))).texts == [[MARKED_UP[0], A]]


def test_cut_is_found_at_any_offset_in_a_regular_batch(tmp_path):
    for shift in range(4):
        reply = "a" * shift + " [9 chars truncated] b"
        found = read(write(tmp_path, "a.jsonl", lines(chat(Q, A), chat(Q, reply))))
        assert [turns[-1]["masked"] for turns in found.turns] == [False, True]


@pytest.mark.parametrize(
    "record",
    [
        {"question": Q, "answer": A, "evidence": SECRET, "instructions": SECRET, "corrected_answer": SECRET},
        {"question": Q, "answer": A, "label": 0, "error": SECRET, "history": SECRET, "image": "a.png"},
        {"question": Q, "answer": "[HumanMessage(content='hi')]"},
        {"question": Q, "choices": [A, SECRET], "answer": 1},
        {"problem": Q, "solution": A, "answer": "12"},
        said(user(hidden=True), assistant(aside=SECRET)),
    ],
)
def test_what_guards_training_stops_no_evaluation_set(tmp_path, record):
    source = source_of(write(tmp_path, "a.jsonl", lines(*[record] * 6)))
    assert read_items(source, Files()).texts.to_pylist() == [[Q]] * 6
