"""Claude Code, Codex CLI, pi and Gemini CLI."""

import json

import pytest

from tests.reading.presets.calls import EXCHANGE, FRIDAY
from tests.reading.support import lines, read
from turnmill.reading.problems import Reason

ASKED, SAID = EXCHANGE
CALLED = [ASKED, f"assistant: {FRIDAY}", "tool: noon", SAID]
DAY = {"day": "Friday"}


def text(words):
    return [{"type": "text", "text": words}]


def use(call_id="c1"):
    return [{"type": "tool_use", "id": call_id, "name": "slots", "input": DAY}]


def result(content="noon", call_id="c1"):
    return [{"type": "tool_result", "tool_use_id": call_id, "content": content}]


def line(role, content, reply=None, stop=None, **more):
    return {
        "type": role,
        "message": {"id": reply, "role": role, "content": content, "stop_reason": stop},
        **more,
    }


def claude_code(*records):
    """Each line follows the one before it, unless it names a parent."""
    return [
        {"uuid": str(at), "parentUuid": str(at - 1), "sessionId": "s"} | each
        for at, each in enumerate(records)
    ]


def test_claude_code_joins_a_message_and_its_parallel_calls(said):
    session = claude_code(
        line("user", "<command-name>/clear</command-name>"),
        line("user", "Free on Friday?"),
        line("assistant", text("No."), "r0"),
        line("assistant", use(), "r1", parentUuid="1"),
        line("assistant", use("c2"), "r1"),
        line("user", result(), parentUuid="3"),
        line("user", result("one", "c2"), parentUuid="4"),
        line("assistant", text("Yes."), "r2"),
        line("assistant", text("API Error"), isApiErrorMessage=True),
    )
    found = said("claude_code", {"type": "file-history-snapshot"}, *session)
    assert found.chats == [[ASKED, f"assistant: {FRIDAY} {FRIDAY}", "tool: noon", "tool: one", SAID]]
    assert found.left_out == {"system notice": 2, "discarded branch": 1, "failed call": 1}


@pytest.mark.parametrize("is_linked", [True, False])
def test_claude_code_prompt_that_was_queued_follows_all_results(said, is_linked):
    queued = {"type": "attachment", "attachment": {"type": "queued_command", "prompt": "And Monday?"}}
    before = [line("user", "Free on Friday?"), line("assistant", use(), "r1"), line("user", result())]
    after = [line("assistant", use("c2"), "r1"), line("user", result("one", "c2"))]
    session = claude_code(*before, *[queued] * is_linked, *after, line("assistant", text("Yes."), "r2"))
    session[3:3] = [] if is_linked else [queued]
    assert said("claude_code", *session).chats == [
        [ASKED, f"assistant: {FRIDAY} {FRIDAY}", "tool: noon", "tool: one", "user: And Monday?", SAID]
    ]


@pytest.mark.parametrize(
    ("expansion", "asked"),
    [([line("user", text("Free on Friday?"), isMeta=True)], ASKED), ([], "user: /free Friday")],
)
def test_claude_code_command_is_its_prompt(said, expansion, asked):
    command = line("user", "<command-name>/free</command-name>\n<command-args>Friday</command-args>")
    session = claude_code(command, *expansion, line("assistant", text("Yes."), "r1"))
    assert said("claude_code", *session).chats == [[asked, SAID]]


@pytest.mark.parametrize(
    ("stop", "reply"), [(None, "assistant: (no loss) Ye"), ("end_turn", "assistant: Ye")]
)
def test_claude_code_reply_that_the_user_stopped(said, stop, reply):
    stopped = line("user", text("[Request interrupted by user]"))
    session = claude_code(line("user", "Free on Friday?"), line("assistant", text("Ye"), "r1", stop), stopped)
    assert said("claude_code", *session).chats == [[ASKED, reply]]


def test_claude_code_result_beside_a_notice_is_kept(said):
    refused = line("user", [*result(), *text("<system-reminder>Be brief.</system-reminder>")])
    session = claude_code(line("user", "Free on Friday?"), line("assistant", use(), "r1"), refused)
    assert said("claude_code", *session).chats[0][:3] == CALLED[:3]


def item(kind="response_item", /, **payload):
    return {"timestamp": "2026-03-04T09:00:00Z", "type": kind, "payload": payload}


def words(role, said):
    return item(type="message", role=role, content=[{"type": "input_text", "text": said}])


META = item("session_meta", id="s", cwd="/kiln")
TURN = [words("user", "Free on Friday?"), words("assistant", "Yes.")]


def test_codex_with_its_instructions_and_tools(said, tmp_path):
    tool = {"name": "slots", "description": "Lists slots.", "inputSchema": {"type": "object"}}
    session = [
        item(
            "session_meta", id="s", cwd="/kiln", base_instructions={"text": "Be brief."}, dynamic_tools=[tool]
        ),
        TURN[0],
        item("event_msg", type="user_message", message="Free on Friday?"),
        item(
            type="reasoning",
            summary=[{"type": "summary_text", "text": "Look."}],
            content=None,
            encrypted_content="x",
        ),
        item(type="local_shell_call", call_id="c1", status="completed", action={"command": ["cal"]}),
        item(type="function_call_output", call_id="c1", output="noon"),
        item(type="ghost_snapshot", ghost_commit={"id": "a"}),
        TURN[1],
    ]
    step = 'assistant: (thinks: Look.) <local_shell {"command": ["cal"]}>'
    assert said("codex", *session)[:2] == (
        [["system: Be brief.", ASKED, step, "tool: noon", SAID]],
        {"system notice": 2},
    )
    (head,) = read(tmp_path).conversations
    assert json.loads(head["tools"])[0]["function"]["parameters"] == {"type": "object"}


def test_codex_in_its_first_format(said):
    start = '{"id":"s","timestamp":"t","instructions":null}\n{"record_type":"state"}\n'
    files = {"r.jsonl": start + lines(*(each["payload"] for each in TURN))}
    assert said("codex", files=files).chats == [EXCHANGE]


def test_codex_turn_that_was_taken_back(said):
    undone = [
        words("user", "Monday?"),
        words("user", "<turn_aborted>x</turn_aborted>"),
        words("assistant", "No."),
    ]
    found = said("codex", META, *TURN, *undone, item("event_msg", type="thread_rolled_back", num_turns=1))
    assert found[:2] == ([EXCHANGE], {"discarded branch": 3})


@pytest.mark.parametrize(
    ("compacted", "chats"),
    [
        ({"message": "So far."}, [EXCHANGE, [ASKED, "user: So far.", *EXCHANGE]]),
        (
            {"replacement_history": [each["payload"] for each in TURN]},
            [EXCHANGE, [ASKED, "assistant: (no loss) Yes.", *EXCHANGE]],
        ),
        ({"replacement_history": [{"type": "compaction", "encrypted_content": "x"}]}, [EXCHANGE * 2]),
    ],
)
def test_codex_compaction_starts_a_conversation_in_the_same_split(said, compacted, chats):
    found = said("codex", META, *TURN, item("compacted", **compacted), *TURN)
    assert (found.chats, len(set(found.families))) == (chats, 1)


def test_no_reply_is_kept_that_may_answer_a_damaged_line(said):
    found = said("codex", files={"r.jsonl": lines(META, *TURN) + '{"type": "resp\n' + lines(TURN[1])})
    assert found[:3] == ([EXCHANGE], {"text missing from the log": 1}, [Reason.NOT_JSON])
    asked, reply = line("user", "Free on Friday?"), line("assistant", text("Yes."))
    session = claude_code(asked, reply, asked, reply)
    found = said("claude_code", files={"r.jsonl": lines(*session[:2]) + '{"type": "us\n' + lines(session[3])})
    assert found[:3] == ([EXCHANGE], {"text missing from the log": 1}, [Reason.NOT_JSON])


def pi(*entries, is_linked=True):
    whole = [each if "type" in each else {"type": "message", "message": each} for each in entries]
    links = [
        {"id": f"e{at}", "parentId": f"e{at - 1}"} if is_linked else {} for at in range(1, len(whole) + 1)
    ]
    header = {"type": "session", "id": "s", "timestamp": "2026-03-04T09:00:00Z", "cwd": "/kiln"}
    return [header, *(link | each for link, each in zip(links, whole, strict=True))]


def pi_reply(content, ending="stop", **more):
    return {"role": "assistant", "content": content, "api": "chat", "stopReason": ending, **more}


PI_ASKED = {"role": "user", "content": "Free on Friday?", "timestamp": 5}
PI_CALL = [{"type": "toolCall", "id": "c1", "name": "slots", "arguments": DAY}]


@pytest.mark.parametrize("is_linked", [True, False])
def test_pi_with_a_retry_and_a_compaction(said, is_linked):
    kept = {"firstKeptEntryId": "e5"} if is_linked else {"firstKeptEntryIndex": 5}
    session = pi(
        PI_ASKED,
        pi_reply(text("Ma"), "error", errorMessage="The server is busy."),
        pi_reply(PI_CALL, "toolUse"),
        {
            "role": "toolResult",
            "toolCallId": "c1",
            "toolName": "slots",
            "content": text("noon"),
            "isError": True,
        },
        pi_reply(text("Yes.")),
        {"type": "compaction", "summary": "So far.", **kept},
        {"role": "bashExecution", "command": "cal", "output": "May"},
        {"role": "bashExecution", "command": "env", "output": "KEY", "excludeFromContext": True},
        pi_reply([*text("It is"), *PI_CALL], "aborted"),
        is_linked=is_linked,
    )
    after = ["user: So far.", "assistant: (no loss) Yes.", "user: $ cal\nMay", "assistant: (no loss) It is"]
    assert said("pi", *session).chats == [CALLED, after]


def test_pi_keeps_the_last_branch(said):
    other = {"type": "branch_summary", "summary": "Not that.", "parentId": "e1"}
    found = said("pi", *pi(PI_ASKED, pi_reply(text("No.")), other, pi_reply(text("Yes."))))
    assert found[:2] == ([[ASKED, "user: Not that.", SAID]], {"discarded branch": 1})


def test_an_image_in_a_result_ends_the_conversation(said):
    seen = {"role": "toolResult", "toolCallId": "c1", "content": [{"type": "image", "data": "AA=="}]}
    found = said("pi", *pi(PI_ASKED, pi_reply(PI_CALL, "toolUse"), seen, pi_reply(text("Yes."))))
    assert found[:2] == ([CALLED[:2]], {"follows missing media": 2})


HEADER = {"sessionId": "s", "projectHash": "p"}
ANSWERS = [{"functionResponse": {"id": each, "name": "slots", "response": {"at": each}}} for each in "ab"]
GEMINI = [
    {"id": "1", "type": "user", "content": [{"text": "Free on Friday?"}]},
    {"id": "2", "type": "gemini", "content": "Yes."},
]


@pytest.mark.parametrize("saved_as", ["lines", "one line", "indented"])
def test_gemini_cli_has_each_result_once(said, saved_as):
    calls = [
        {"id": each, "name": "slots", "args": DAY, "result": ANSWERS, "description": "It looks."}
        for each in "ab"
    ]
    messages = [
        {"id": "a", "type": "user", "content": "/stats"},
        {"id": "b", "type": "info", "content": "No calls yet."},
        GEMINI[0],
        {
            "id": "c",
            "type": "gemini",
            "content": "",
            "toolCalls": calls,
            "thoughts": [{"subject": "Plan", "description": "Look."}],
        },
        {"id": "d", "type": "user", "content": ANSWERS},
        GEMINI[1],
    ]
    whole = json.dumps(HEADER | {"messages": messages}, indent=2 if saved_as == "indented" else None)
    files = {"s.jsonl": lines(HEADER, *messages)} if saved_as == "lines" else {"s.json": whole}
    step = f"assistant: (thinks: **Plan** Look.) {FRIDAY} {FRIDAY}"
    assert said("gemini_cli", files=files)[:2] == (
        [[ASKED, step, 'tool: {"at":"a"}', 'tool: {"at":"b"}', SAID]],
        {"system notice": 2},
    )


def test_gemini_cli_rewrites_takes_back_and_compresses(said):
    summary, last = (
        {"id": "5", "type": "user", "content": "So far."},
        GEMINI[1] | {"id": "6", "content": "Noon."},
    )
    session = [
        *(HEADER, GEMINI[0], GEMINI[1] | {"content": "Ye"}, GEMINI[1]),
        *(GEMINI[0] | {"id": "3"}, GEMINI[1] | {"id": "4"}, {"$rewindTo": "3"}),
        {"$set": {"messages": [GEMINI[0] | {"content": "[masked]"}, GEMINI[1]]}},
        {"$set": {"messages": [summary, GEMINI[1] | {"id": "7", "content": "Got it."}]}},
        *(GEMINI[0], last),
    ]
    assert said("gemini_cli", *session).chats == [
        EXCHANGE,
        ["user: So far.", "assistant: (no loss) Got it.", ASKED, "assistant: Noon."],
    ]


@pytest.mark.parametrize("is_attached", [True, False])
def test_claude_code_prompt_that_left_the_queue_is_read_once(said, is_attached):
    attached = [{"type": "attachment", "attachment": {"prompt": "And Monday?"}}] * is_attached
    session = claude_code(line("user", "Free on Friday?"), *attached, line("assistant", text("Yes."), "r1"))
    session.insert(1, {"type": "queue-operation", "operation": "remove", "content": "And Monday?"})
    assert said("claude_code", *session).chats == [[ASKED, "user: And Monday?", SAID]]


def test_claude_code_prompt_between_reminders_is_kept(said):
    asked = "<system-reminder>a</system-reminder> When? <system-reminder>b</system-reminder>"
    session = claude_code(line("user", "Free on Friday?"), line("user", asked))
    assert said("claude_code", *session).chats == [[ASKED, f"user: {asked}"]]


def test_codex_prompt_that_is_only_an_event(said):
    asked = item("event_msg", type="user_message", message="Free on Friday?")
    assert said(
        "codex", META, asked, item("event_msg", type="agent_message", message="Yes."), TURN[1]
    ).chats == [EXCHANGE]


def test_pi_line_with_a_missing_parent_and_a_result_in_a_result(said):
    answer = {
        "role": "toolResult",
        "toolCallId": "c1",
        "content": [{"type": "toolResult", "content": "noon"}],
    }
    stray = {"type": "message", "parentId": "c1", "message": answer}
    assert said("pi", *pi(PI_ASKED, pi_reply(PI_CALL, "toolUse"), stray, pi_reply(text("Yes.")))).chats == [
        CALLED
    ]


@pytest.mark.parametrize("as_list", [True, False])
@pytest.mark.parametrize(
    ("preset", "session"),
    [
        ("codex", [item("session_meta", id="f", forked_from_id="s"), META, *TURN]),
        ("pi", pi(PI_ASKED, pi_reply(text("Yes.")))),
        ("gemini_cli", [HEADER, *GEMINI]),
        ("gemini_cli", [HEADER | {"messages": GEMINI}]),
    ],
)
def test_sessions_that_were_joined_into_one_file_stay_apart(said, preset, session, as_list):
    assert (
        said(preset, files={"a.json": session * 2 if as_list else lines(*session * 2)}).chats
        == [EXCHANGE] * 2
    )
