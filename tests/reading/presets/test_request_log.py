import json

import pytest

from tests.reading.presets.calls import ASKED, CALL, EXCHANGE, FRIDAY, as_cells, completion
from tests.reading.support import lines
from turnmill import TurnmillError
from turnmill.reading.presets import preset_of_records
from turnmill.reading.problems import Reason

GOOD = {"request": {"messages": ASKED}, "response": completion()}
LATER = [*ASKED, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And Monday?"}]
GEMINI = {"contents": [{"parts": [{"text": "Free on Friday?"}]}]}


def chunk(finish=None, **delta):
    return {
        "object": "chat.completion.chunk",
        "choices": [{"index": 0, "delta": delta, "finish_reason": finish}],
    }


def candidate(*parts, **more):
    return {"candidates": [{"content": {"role": "model", "parts": list(parts)}, **more}]}


def anthropic(*content, stop="end_turn"):
    return {"type": "message", "role": "assistant", "content": list(content), "stop_reason": stop}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def output(words, **more):
    return {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": words}],
        **more,
    }


CHUNKS = [chunk(role="assistant"), chunk(content="Ye"), chunk(content="s."), chunk("stop"), {"choices": []}]
EVENTS = [
    {"type": "message_start", "message": anthropic(stop=None)},
    {"type": "content_block_start", "index": 0, "content_block": text("")},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Ye"}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "s."}},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
]
CHUNK_LINES = lines(*CHUNKS).splitlines(keepends=True)
OLLAMA = [
    {"message": {"role": "assistant", "content": "Ye"}, "done": False},
    {"message": {"role": "assistant", "content": "s."}, "done": False},
    {"message": {"role": "assistant", "content": ""}, "done": True, "done_reason": "stop"},
]


@pytest.mark.parametrize(
    "record",
    [
        as_cells(GOOD),
        {
            "request_body": json.dumps({"messages": ASKED}),
            "response_body": json.dumps(completion()),
            "status": 200,
        },
        {"body": {"messages": ASKED}, "response": {"status_code": 200, "body": completion()}, "error": None},
        {"request": {"method": "POST", "body": json.dumps({"messages": ASKED})}, "response": completion()},
        {"messages": ASKED, "response": anthropic(text("Yes."))},
        {"messages": ASKED, "response": "Yes.", "session_id": "s"},
        {"messages": LATER[:2], "response": completion()},
        {
            "request": GEMINI,
            "response": candidate({"text": "Yes.", "function_call": None}, finishReason="STOP"),
        },
        {**GEMINI, **candidate({"text": "Yes."})},
        {
            "request": {"input": "Free on Friday?"},
            "response": {"status": "completed", "output": [output("Yes.")]},
        },
        {
            "request": {"prompt": "Free on Friday?"},
            "response": {"choices": [{"text": "Yes.", "finish_reason": "stop"}]},
        },
        {"request": {"messages": ASKED}, "response": {"message": LATER[1], "done_reason": "stop"}},
        {
            "request": {"messages": ASKED},
            "response": {"output": {"message": LATER[1]}, "stopReason": "end_turn"},
        },
        {"params": {"messages": ASKED}, "result": {"type": "succeeded", "message": anthropic(text("Yes."))}},
        {"messages": ASKED, "response": CHUNKS},
        {
            "messages": ASKED,
            "response": "".join(f"data: {json.dumps(each)}\n\n" for each in CHUNKS) + "data: [DONE]",
        },
        {"messages": ASKED, "response": EVENTS},
        {"messages": ASKED, "response": ": waiting\n\n" + "".join(f"data:{line}" for line in CHUNK_LINES)},
        {"messages": ASKED, "response": OLLAMA},
        {"messages": ASKED, "response": completion(finish="stopstop")},
        {"messages": ASKED, "response": lines(*OLLAMA)},
        {
            "request": {"prompt": "Free on Friday?"},
            "response": [{"response": "Ye", "done": False}, {"response": "s.", "done": True, "context": [1]}],
        },
        {
            "request": {"prompt": "Free on Friday?"},
            "response": [
                {"choices": [{"text": "Ye"}]},
                {"choices": [{"text": "s.", "finish_reason": "stop"}]},
            ],
        },
        {"request": GEMINI, "response": candidate({"text": "Yes."}, {"thoughtSignature": "c2ln"})},
        {
            "messages": ASKED,
            "response": anthropic({"type": "compaction", "content": "A summary."}, text("Yes.")),
        },
        {
            "request": GEMINI,
            "response": [candidate({"text": "Ye"}), candidate({"text": "s."}, finishReason="STOP")],
        },
        {
            "input": ASKED,
            "response": [
                {"type": "response.created"},
                {"type": "response.completed", "response": {"output": [output("Yes.")]}},
            ],
        },
        {"messages": ASKED, "response": anthropic(text("Yes", citations=[{"url": "u"}]), text("."))},
        {"messages": [*ASKED, {"role": "assistant", "content": "Ye"}], "response": anthropic(text("s."))},
        {"messages": ASKED, "response": completion(None, refusal="Yes.")},
    ],
)
def test_one_exchange_however_it_is_logged(said, record):
    assert said("request_log", record)[:3] == ([EXCHANGE], {}, [])


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"response": None}, "failed call"),
        ({"response": {"error": {"message": "Slow down."}}}, "failed call"),
        ({"response": "Bad gateway", "status_code": 502}, "failed call"),
        ({"response": {"promptFeedback": {"blockReason": "SAFETY"}}}, "failed call"),
        (
            {"response": [*EVENTS[:3], {"type": "error", "error": {"type": "overloaded_error"}}]},
            "failed call",
        ),
        ({"response": completion("Ye", "length")}, "reply cut off"),
        ({"response": completion("Ye", "content_filter")}, "reply cut off"),
        ({"response": anthropic(text("Ye"), stop="max_tokens")}, "reply cut off"),
        ({"response": candidate({"text": "Ye"}, finishReason="MAX_TOKENS")}, "reply cut off"),
        ({"response": {"status": "incomplete", "output": [output("Ye")]}}, "reply cut off"),
        ({"response": "Ye", "finish_reason": "length"}, "reply cut off"),
        ({"response": {"object": "response", "previous_response_id": "r1"}}, "text missing from the log"),
        ({"response": CHUNKS[:2]}, "reply cut off"),
        ({"response": EVENTS[:3]}, "reply cut off"),
        ({"response": OLLAMA[:2]}, "reply cut off"),
        ({"response": OLLAMA[0]}, "reply cut off"),
        ({"response": [OLLAMA[0], {"error": "Out of memory."}]}, "failed call"),
        ({"response": anthropic(text("Ye"), stop="server_timeout")}, "reply cut off"),
        ({"response": candidate({"text": "Ye"}, finishReason="OTHER")}, "reply cut off"),
        ({"response": candidate({"text": "Ye"}, finishReason="MALFORMED_RESPONSE")}, "reply cut off"),
        ({"request": {"prompt": "And Monday?", "context": [1, 2]}}, "text missing from the log"),
        ({"request": {"input": [{"type": "compaction"}, *ASKED]}}, "text missing from the log"),
        ({"request": {"input": "glaze"}, "response": {"object": "list", "data": []}}, "not a chat request"),
        ({"request": {"input": "And Monday?", "previous_response_id": "r1"}}, "text missing from the log"),
    ],
)
def test_call_that_gives_no_target(said, fields, reason):
    assert said("request_log", GOOD | fields, GOOD)[:3] == ([EXCHANGE], {reason: 1}, [])


def test_history_before_a_cut_reply_is_kept(said):
    found = said(
        "request_log", {"messages": LATER, "response": completion("On", "length")}, history="targets"
    )
    assert found[:2] == ([[*EXCHANGE, "user: And Monday?"]], {"reply cut off": 1})


def test_only_the_first_choice_is_read(said):
    choices = [*completion()["choices"], *completion("No.")["choices"]]
    assert said("request_log", {"messages": ASKED, "choices": choices})[:2] == (
        [EXCHANGE],
        {"discarded branch": 1},
    )


def test_unknown_json_is_a_reply_only_where_json_was_asked_for(said):
    unknown = GOOD | {"response": '{"day": "Friday"}'}
    asked = unknown | {"request": {"messages": ASKED, "response_format": {"type": "json_object"}}}
    found = said("request_log", unknown, asked, GOOD | {"response": completion('{"role": "assistant"}')})
    assert [chat[-1] for chat in found.chats] == [
        'assistant: {"day": "Friday"}',
        'assistant: {"role": "assistant"}',
    ]
    assert found.rejects == [Reason.WRONG_TYPE]


@pytest.mark.parametrize(
    "record",
    [
        {
            "system": [text("Be brief.", cache_control={"type": "ephemeral"})],
            "messages": [
                *ASKED,
                anthropic(
                    {"type": "thinking", "thinking": "Look."},
                    {"type": "tool_use", "id": "c1", "name": "slots", "input": {"day": "Friday"}},
                ),
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "noon"}],
                },
            ],
            "response": anthropic(text("Yes.")),
        },
        {
            "systemInstruction": {"parts": [{"text": "Be brief."}]},
            "contents": [
                *GEMINI["contents"],
                {
                    "role": "model",
                    "parts": [
                        {"text": "Look.", "thought": True},
                        {"functionCall": {"name": "slots", "args": {"day": "Friday"}}},
                    ],
                },
                {"role": "function", "parts": [{"functionResponse": {"name": "slots", "response": "noon"}}]},
            ],
            "response": candidate({"text": "Yes."}),
        },
        {
            "instructions": "Be brief.",
            "input": [
                *ASKED,
                {"type": "reasoning", "content": [], "summary": [{"type": "summary_text", "text": "Look."}]},
                {"type": "function_call", "id": "fc1", "call_id": "c1", **CALL["function"]},
                {"type": "function_call_output", "call_id": "c1", "output": "noon"},
            ],
            "output": [{"type": "mcp_list_tools", "tools": []}, output("Yes.")],
        },
    ],
)
def test_system_prompt_reasoning_and_tools(said, record):
    steps = [f"assistant: (thinks: Look.) {FRIDAY}", "tool: noon"]
    found = said("request_log", record, history="targets")
    assert found.chats == [["system: Be brief.", EXCHANGE[0], *steps, EXCHANGE[1]]]


def test_streamed_call_is_put_together(said):
    pieces = [{"name": "slots", "arguments": ""}, {"arguments": '{"day": '}, {"arguments": '"Friday"}'}]
    chunks = [chunk(tool_calls=[{"index": 0, "function": each}]) for each in pieces] + [chunk("tool_calls")]
    assert said("request_log", {"messages": ASKED, "response": chunks}).chats == [
        [EXCHANGE[0], f"assistant: {FRIDAY}"]
    ]


def test_streamed_calls_that_have_no_index_stay_apart(said):
    chunks = [chunk(tool_calls=[CALL]), chunk("tool_calls", tool_calls=[CALL | {"id": "c2"}])]
    found = said("request_log", {"messages": ASKED, "response": chunks})
    assert found.chats == [[EXCHANGE[0], f"assistant: {FRIDAY} {FRIDAY}"]]


def test_streamed_reasoning_and_call_of_anthropic(said):
    def event(kind, index, **fields):
        return {"type": f"content_block_{kind}", "index": index, **fields}

    events = [
        EVENTS[0],
        event("start", 0, content_block={"type": "thinking", "thinking": ""}),
        *(event("delta", 0, delta={"type": "thinking_delta", "thinking": each}) for each in ("Lo", "ok.")),
        event("delta", 0, delta={"type": "signature_delta", "signature": "c2ln"}),
        event("start", 1, content_block={"type": "tool_use", "id": "c1", "name": "slots", "input": {}}),
        *(event("delta", 1, delta={"partial_json": each}) for each in ("", '{"day": ', '"Friday"}')),
        event("stop", 1),
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}},
    ]
    found = said("request_log", {"messages": ASKED, "response": events})
    assert found.chats == [[EXCHANGE[0], f"assistant: (thinks: Look.) {FRIDAY}"]]


def test_ollama_reasoning_calls_and_images(said):
    call = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "slots", "arguments": {"day": "Friday"}}}],
    }
    chunks = [{"message": each, "done": False} for each in ({"thinking": "Lo"}, {"thinking": "ok."}, call)]
    generated = {"response": "Yes.", "thinking": "Look.", "done": True}
    found = said(
        "request_log",
        {"messages": ASKED, "response": [*chunks, OLLAMA[-1]]},
        {"request": {"prompt": "Free on Friday?"}, "response": generated},
        {"request": {"prompt": "What is it?", "images": ["aGk="]}, "response": generated},
    )
    assert [chat[-1] for chat in found.chats] == [
        f"assistant: (thinks: Look.) {each}" for each in (FRIDAY, "Yes.")
    ]
    assert found.rejects == [Reason.MEDIA]


def test_code_that_gemini_ran_is_a_call_with_its_result(said):
    ran = [{"executableCode": {"code": "free(5)"}}, {"codeExecutionResult": {"output": "noon"}}]
    found = said("request_log", {"request": GEMINI, "response": candidate(*ran, {"text": "Yes."})})
    steps = ['assistant: <code_execution {"code": "free(5)"}>', "tool: noon"]
    assert found.chats == [[EXCHANGE[0], *steps, EXCHANGE[1]]]


def test_answer_about_an_image_is_rejected(said):
    shown = [
        {"role": "user", "content": [text("What is it?"), {"type": "image_url", "image_url": {"url": "u"}}]}
    ]
    assert said("request_log", {"messages": shown, "response": completion()})[::2] == ([], [Reason.MEDIA])


def test_requests_of_a_chat_are_one_family_even_if_the_system_prompt_changes(said):
    later = {
        "messages": [{"role": "system", "content": "It is 10:01."}, *LATER],
        "response": completion("No."),
    }
    other = {"messages": ASKED, "response": completion("No.")}
    first, second, third, named = said("request_log", GOOD, later, other, later | {"session_id": 7}).families
    assert (second, third != first, named) == (first, True, "7")


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": ASKED, "completion": [LATER[1]]},
        {"messages": ASKED, "response": LATER[1], "label": False},
        {"instruction": "Give JSON.", "input": "Ana is a cook.", "output": '{"name": "Ana", "role": "cook"}'},
        {"input": "Two and two?", "choices": [{"text": "4"}, {"text": "5"}]},
        {"messages": LATER},
    ],
)
def test_training_sets_are_no_logs(record):
    assert preset_of_records([record]) is None


def test_a_reply_after_a_search_that_the_log_lacks_gets_no_loss(said):
    search = {"type": "web_search_call", "status": "completed"}
    found = said("request_log", {"input": ASKED, "object": "response", "output": [search, output("Yes.")]})
    assert found.chats == [[EXCHANGE[0], "assistant: (no loss) Yes."]]
    assert found.left_out == {"step of a hosted tool": 1}


def test_responses_tools_that_the_caller_runs_are_calls(said):
    steps = [
        {"type": "web_search_call", "id": "w", "status": "completed"},
        {"type": "shell_call", "call_id": "a", "action": {"commands": ["cal"]}},
        {"type": "apply_patch_call", "call_id": "b", "operation": {"path": "a"}},
        {"type": "shell_call_output", "call_id": "a", "output": [{"stdout": "May"}]},
        {"type": "apply_patch_call_output", "call_id": "b", "status": "failed"},
    ]
    found = said(
        "request_log", {"request": {"input": [*ASKED, *steps]}, "response": completion()}, history="targets"
    )
    called = 'assistant: (no loss) <shell {"commands": ["cal"]}> <apply_patch {"path": "a"}>'
    assert found.chats == [[EXCHANGE[0], called, 'tool: [{"stdout":"May"}]', "tool: failed", EXCHANGE[1]]]
    assert found.left_out == {"step of a hosted tool": 1, "reply resent as history": 1}


def test_a_preamble_is_the_system_prompt(said):
    call = {"request": {"messages": ASKED, "preamble": "Be brief."}, "response": completion()}
    assert said("request_log", call).chats == [["system: Be brief.", *EXCHANGE]]


@pytest.mark.parametrize("key", ["documents", "history", "chat_history", "context", "examples"])
def test_what_a_request_holds_beside_its_messages_is_not_lost_in_silence(said, key):
    held = [{"text": "The shop is open on Friday from nine to five."}]
    call = {"request": {"messages": ASKED, key: held}, "response": completion()}
    with pytest.raises(TurnmillError, match=key):
        said("request_log", call)
    assert said("request_log", call, ignore=[key]).chats == [EXCHANGE]
