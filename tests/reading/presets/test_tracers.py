"""LiteLLM, Langfuse, LangSmith and OpenTelemetry."""

import json

import pytest

from tests.reading.presets.calls import ASKED, CALL, EXCHANGE, FRIDAY, as_cells, completion
from tests.reading.support import lines, read, refusal, suggested, write
from turnmill.reading.problems import Reason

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


def test_litellm_spend_log_that_stores_only_the_latest_turn(said, tmp_path):
    def row(tokens, messages=ASKED):
        spent = {"request_id": "r", "call_type": "acompletion", "prompt_tokens": tokens}
        sent = {"model": "m", "messages": messages}
        return as_cells(spent | {"proxy_server_request": sent, "response": completion()})

    shown = [{"role": "user", "content": "And this?\n[image omitted]"}]
    assert said("litellm", row(12), row(12, shown))[:2] == ([EXCHANGE], {"text missing from the log": 1})
    path = write(tmp_path, "log.jsonl", lines(row(12), row(900)))
    assert "only the latest turn" in refusal(path)
    assert said("litellm", row(900), **suggested(refusal(path))[0])[:2] == ([EXCHANGE], {})
    # A template's own prompt, Chinese and digits all take more tokens than English does.
    for text, tokens in (("Hi", 68), ("请把这段话翻译成英文" * 20, 230), ("1037, " * 60, 310)):
        assert len(said("litellm", row(tokens, [{"role": "user", "content": text}])).chats) == 1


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


def generation(output, asked=ASKED, **more):
    return {"type": "GENERATION", "input": asked, "output": output, **more}


def test_langfuse_with_langchain_and_anthropic_tools(said, tmp_path):
    tool = {"name": "slots", "input_schema": {"type": "object"}}
    called = {"role": "assistant", "content": "", "additional_kwargs": {"tool_calls": [CALL]}}
    history = [*ASKED, called, {"role": "tool", "content": "noon", "tool_call_id": "c1"}]
    (chat,) = said("langfuse", generation(REPLY, [*history, {"role": "tool", "content": tool}])).chats
    assert [each.replace("(no loss) ", "") for each in chat] == WITH_TOOL
    assert json.loads(read(tmp_path).conversations[0]["tools"])[0]["function"]["name"] == "slots"


@pytest.mark.parametrize("output", ['{"answer":"No","sure":true}', {"answer": "No", "sure": True}])
def test_langfuse_reply_that_is_json_is_whole_or_rejected(said, output):
    found = said("langfuse", generation(output, metadata={"finish_reason": "stop"}), generation(output))
    assert found[::2] == ([[EXCHANGE[0], 'assistant: {"answer":"No","sure":true}']], [Reason.WRONG_TYPE])


def test_langchain_call_that_could_not_be_parsed_gets_no_loss(said):
    broken = {
        "role": "assistant",
        "content": "",
        "invalid_tool_calls": [{"name": "slots", "args": '{"da', "id": "c"}],
    }
    assert said("langfuse", generation(broken)).chats == [
        [EXCHANGE[0], 'assistant: (no loss) <slots "{\\"da">']
    ]


FLAT = {
    "llm.input_messages.0.message.role": "user",
    "llm.input_messages.0.message.content": "Free on Friday?",
    "llm.output_messages.0.message.role": "assistant",
    "llm.output_messages.0.message.content": "Yes.",
}
LLM_RUN = {"run_type": "llm", "inputs": {"messages": ASKED}, "outputs": REPLY}


@pytest.mark.parametrize(
    ("preset", "record"),
    [
        ("langsmith", LLM_RUN | {"extra": {"invocation_params": {"max_tokens": 2}}, "completion_tokens": 2}),
        ("langsmith", LLM_RUN | {"outputs": REPLY | {"response_metadata": {"status": "incomplete"}}}),
        ("opentelemetry", {"attributes": FLAT | {"llm.finish_reason": "length"}}),
        ("opentelemetry", {"attributes": FLAT | {"gen_ai.response.finish_reasons": "length"}}),
        ("opentelemetry", {"attributes": FLAT | {"output.value": json.dumps(completion(finish="length"))}}),
        (
            "opentelemetry",
            {"attributes": FLAT | {"gen_ai.request.max_tokens": 2, "gen_ai.usage.output_tokens": 2}},
        ),
    ],
)
def test_each_sign_of_a_cut_off_reply(said, preset, record):
    assert said(preset, record)[:2] == ([], {"reply cut off": 1})


def pairs(attributes):
    return [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]


TAGS = [{"key": key, "type": "string", "value": value} for key, value in FLAT.items()]
TEMPO = {
    "batches": [
        {"instrumentationLibrarySpans": [{"spans": [{"attributes": []}, {"attributes": pairs(FLAT)}]}]}
    ]
}


@pytest.mark.parametrize(
    "record",
    [
        {"data": [{"traceID": "t", "spans": [{"tags": []}, {"tags": TAGS}]}]},
        TEMPO,
        {"trace": {"resourceSpans": [{"scopeSpans": [{"spans": [{"attributes": pairs(FLAT)}]}]}]}},
        {"SpanId": "a", "SpanAttributes": FLAT},
        {f"attributes.{key}": value for key, value in FLAT.items()}
        | {"attributes.llm.input_messages.1.message.role": ""},
        {
            "attributes": {
                "llm": {"input_messages": [{"message": ASKED[0]}], "output_messages": [{"message": REPLY}]}
            }
        },
    ],
)
def test_spans_in_each_wrapper(said, record):
    assert said("opentelemetry", record).chats == [EXCHANGE]


def test_phoenix_table_with_a_call(said):
    call = {"tool_call.function.name": "slots", "tool_call.function.arguments": {"day": "Friday"}}
    asked = [
        {
            "message.role": "user",
            "message.contents": [{"message_content": {"type": "text", "text": "Free on Friday?"}}],
        }
    ]
    row = {
        "attributes.llm.input_messages": asked,
        "attributes.llm.output_messages": [{"message.role": "assistant", "message.tool_calls": [call]}],
    }
    assert said("opentelemetry", as_cells(row)).chats == [WITH_TOOL[:2]]


@pytest.mark.parametrize("is_otlp", [True, False])
def test_log_records_of_two_calls_across_lines(said, is_otlp):
    def event(span, name, **body):
        if not is_otlp:
            return {"span_id": span, "attributes": {"event.name": f"gen_ai.{name}"}, "body": body}
        record = {"spanId": span, "eventName": f"gen_ai.{name}", "body": {"stringValue": json.dumps(body)}}
        return {"resourceLogs": [{"scopeLogs": [{"logRecords": [record]}]}]}

    found = said(
        "opentelemetry_logs",
        event("a", "system.message", content="Be brief."),
        event("b", "user.message", content="And Monday?"),
        event("a", "user.message", content="Free on Friday?"),
        event("a", "choice", index=0, finish_reason="stop", message=REPLY),
        event("a", "choice", index=1, finish_reason="stop", message=REPLY),
        event("b", "choice", index=0, finish_reason="length", message=REPLY),
        event("c", "user.message"),
        event("c", "choice", index=0, finish_reason="stop", message={"role": "assistant"}),
        event("d", "user.message", content="Hello?"),
    )
    assert found.chats == [["system: Be brief.", *EXCHANGE]]
    assert found.left_out == dict.fromkeys(
        ["discarded branch", "reply cut off", "text missing from the log", "failed call"], 1
    )


def test_log_records_in_geminis_spelling_beside_their_spans(said):
    def event(name, role, text):
        body = json.dumps({"content": {"role": role, "parts": [{"text": text}]}})
        return {"spanId": "a", "eventName": f"gen_ai.{name}", "body": {"stringValue": body}}

    asked = event("user.message", "user", "Free on Friday?")
    events = [event("user.message", "model", "Hello."), asked, event("choice", "model", "Yes.")]
    record = {
        "resourceSpans": [{"scopeSpans": [{"spans": [{"spanId": "a"}]}]}],
        "resourceLogs": [{"scopeLogs": [{"logRecords": events}]}],
    }
    found = said("opentelemetry_logs", files={"a.json": record}, history="targets")
    assert found.chats == [["assistant: Hello.", *EXCHANGE]]
