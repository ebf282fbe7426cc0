"""LiteLLM, Langfuse, LangSmith and OpenTelemetry."""

import json

import pytest

from tests.reading.presets.calls import ASKED, CALL, EXCHANGE, FRIDAY, as_cells, completion

REPLY = {"role": "assistant", "content": "Yes."}
WITH_TOOL = [EXCHANGE[0], f"assistant: {FRIDAY}", "tool: noon", EXCHANGE[1]]


def test_litellm(said):
    call = {
        "id": "r",
        "call_type": "acompletion",
        "status": "success",
        "messages": ASKED,
        "response": completion(),
    }
    spent = {"request_id": "r", "call_type": "acompletion", "messages": {}, "response": completion()}
    found = said(
        "litellm",
        call | {"status": "failure", "error_str": "Slow down.", "response": {}},
        call | {"call_type": "aembedding"},
        call | {"response": completion("redacted-by-litellm")},
        call | {"trace_id": "t", "metadata": {"requester_metadata": {"session_id": "s"}}},
        as_cells(spent | {"session_id": "made up", "proxy_server_request": {"messages": ASKED}}),
    )
    assert found.chats == [EXCHANGE] * 2
    assert found.left_out == {"failed call": 1, "not a chat request": 1, "text missing from the log": 1}
    assert found.families[0] == "s"
    assert found.families[1] != "made up"


def test_litellm_spend_log_that_stores_only_the_latest_turn(said):
    def row(tokens, messages=ASKED):
        spent = {"request_id": "r", "call_type": "acompletion", "prompt_tokens": tokens}
        sent = {"model": "m", "messages": messages}
        return as_cells(spent | {"proxy_server_request": sent, "response": completion()})

    shown = [{"role": "user", "content": "And this?\n[image omitted]"}]
    assert said("litellm", row(12), row(900), row(12, shown))[:2] == (
        [EXCHANGE],
        {"text missing from the log": 2},
    )


def test_langfuse(said):
    seen = {"id": "o", "traceId": "t", "type": "GENERATION", "input": ASKED, "output": REPLY}
    tool = {"role": "tool", "content": {"type": "function", "function": {"name": "slots"}}}
    found = said(
        "langfuse",
        seen | {"type": "SPAN"},
        seen | {"level": "ERROR", "output": "Slow down."},
        seen | {"modelParameters": {"max_tokens": 2}, "usageDetails": {"output": 2}},
        {"id": "t", "sessionId": "s", "input": "Free on Friday?", "output": "Yes.", "observations": [seen]},
        as_cells(seen | {"output": '"Yes."'}),
        seen | {"input": [*ASKED, tool], "output": "Yes."},
    )
    assert found[:2] == ([EXCHANGE] * 3, {"not a chat request": 1, "failed call": 1, "reply cut off": 1})
    assert found.families[0] == "s"


def saved(kind, **fields):
    return {"lc": 1, "type": "constructor", "id": ["langchain", "schema", "messages", kind], "kwargs": fields}


def test_langsmith(said):
    history = [
        saved("HumanMessage", content="Free on Friday?"),
        saved("AIMessage", content="", tool_calls=[], additional_kwargs={"tool_calls": [CALL]}),
        {"type": "tool", "data": {"content": "noon", "tool_call_id": "c1"}},
    ]

    def run(finish):
        message = saved("AIMessageChunk", content="Yes.", response_metadata={"finish_reason": finish})
        outputs = {"generations": [[{"text": "Yes.", "message": message}]]}
        return {
            "run_type": "llm",
            "session_id": "project",
            "inputs": {"messages": [history]},
            "outputs": outputs,
        }

    wrapped = {"run_type": "llm", "inputs": {"messages": ASKED}, "outputs": completion()}
    found = said(
        "langsmith",
        {
            "run_type": "chain",
            "inputs": {"q": "Free?"},
            "outputs": {"a": "Yes."},
            "child_runs": [run("stop")],
        },
        run("length"),
        wrapped | {"extra": {"metadata": {"thread_id": "t"}}},
        wrapped | {"error": "RateLimitError()", "outputs": None},
        history="targets",
    )
    assert found.chats == [WITH_TOOL, EXCHANGE]  # the whole run goes on from the one that was cut off
    assert found.left_out == {"not a chat request": 1, "reply cut off": 1, "failed call": 1}
    assert found.families[0] != "project"
    assert found.families[1] == "t"


def parted(role, finish=None, **part):
    return {"role": role, "parts": [part], "finish_reason": finish}


def span(finish="stop", **more):
    told = [
        parted("user", type="text", content="Free on Friday?"),
        parted("assistant", type="tool_call", id="c1", name="slots", arguments={"day": "Friday"}),
        parted("tool", type="tool_call_response", id="c1", response="noon"),
    ]
    return {
        "gen_ai.system_instructions": json.dumps([{"type": "text", "content": "Be brief."}]),
        "gen_ai.input.messages": json.dumps(told),
        "gen_ai.output.messages": json.dumps([parted("assistant", finish, type="text", content="Yes.")]),
        **more,
    }


def test_otlp_holds_many_spans_in_a_record(said):
    def typed(attributes, code=0):
        pairs = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
        return {"attributes": pairs, "status": {"code": code}}

    spans = [
        typed({"http.method": "POST"}),
        typed(span(**{"gen_ai.operation.name": "invoke_agent"})),
        typed(span(), code=2),
        typed(span(**{"gen_ai.conversation.id": "s"})),
        typed(span("length")),
    ]
    found = said("opentelemetry", {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}, history="targets")
    assert found.chats == [["system: Be brief.", *WITH_TOOL], ["system: Be brief.", *WITH_TOOL[:-1]]]
    assert found.left_out == {"not a chat request": 2, "failed call": 1, "reply cut off": 1}
    assert found.families[0] == "s"


def wrapped(value):
    """As OTLP's JSON has an attribute."""
    if isinstance(value, dict):
        return {"kvlistValue": {"values": [{"key": key, "value": wrapped(value[key])} for key in value]}}
    if isinstance(value, list):
        return {"arrayValue": {"values": [wrapped(each) for each in value]}}
    return {} if value is None else {"intValue" if isinstance(value, int) else "stringValue": str(value)}


def test_otlp_event_with_structured_messages_keeps_its_numbers(said):
    attributes = {
        "gen_ai.input.messages": [parted("user", type="text", content="Free on Friday?")],
        "gen_ai.output.messages": [parted("assistant", type="tool_call", name="slots", arguments={"day": 5})],
    }
    event = {"attributes": wrapped(attributes)["kvlistValue"]["values"]}
    found = said("opentelemetry", {"resourceLogs": [{"scopeLogs": [{"logRecords": [event]}]}]})
    assert found.chats == [[EXCHANGE[0], 'assistant: <slots {"day": 5}>']]


@pytest.mark.parametrize(
    "record",
    [
        {
            "attributes": {
                "gen_ai.prompt.0.role": "user",
                "gen_ai.prompt.0.content": "Free on Friday?",
                "gen_ai.completion.0.role": "assistant",
                "gen_ai.completion.0.content": "Yes.",
            }
        },
        {
            "attributes": {
                "llm.input_messages.0.message.role": "user",
                "llm.input_messages.0.message.contents.0.message_content.type": "text",
                "llm.input_messages.0.message.contents.0.message_content.text": "Free on Friday?",
                "llm.output_messages.0.message.role": "assistant",
                "llm.output_messages.0.message.content": "Yes.",
            }
        },
        {
            "attributes": {"gen_ai.system": "openai"},
            "events": [
                {"name": "gen_ai.user.message", "attributes": {"content": "Free on Friday?"}},
                {
                    "name": "gen_ai.choice",
                    "attributes": {"finish_reason": "stop", "message": json.dumps(REPLY)},
                },
            ],
        },
    ],
)
def test_earlier_conventions_of_opentelemetry(said, record):
    assert said("opentelemetry", record).chats == [EXCHANGE]
