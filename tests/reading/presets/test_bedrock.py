"""Bedrock's Converse API, and its own log of invocations."""

import json

import pytest

from tests.reading.presets.calls import ASKED, EXCHANGE, FRIDAY
from tests.reading.support import lines, read, write
from turnmill.reading.problems import Reason

USE = {"toolUse": {"toolUseId": "c1", "name": "slots", "input": {"day": "Friday"}}}
CACHED = {"cachePoint": {"type": "default"}}


def message(role, *content):
    return {"role": role, "content": [{"text": each} if isinstance(each, str) else each for each in content]}


def answer(*content, stop="end_turn"):
    return {"output": {"message": message("assistant", *content)}, "stopReason": stop}


def invocation(request, response):
    bodies = {"input": {"inputBodyJson": request}, "output": {"outputBodyJson": response}}
    return {"schemaType": "ModelInvocationLog", "requestId": "r", **bodies}


def delta(index, **fields):
    return {"contentBlockDelta": {"contentBlockIndex": index, "delta": fields}}


QUESTION = message("user", "Free on Friday?")
CONVERSE = {"messages": [QUESTION]}
START, STOP = {"messageStart": {"role": "assistant"}}, {"messageStop": {"stopReason": "end_turn"}}


@pytest.mark.parametrize(
    ("sent", "got"),
    [
        (CONVERSE, answer("Yes.")),
        (CONVERSE, [START, delta(0, text="Ye"), delta(0, text="s."), STOP, {"metadata": {}}]),
        (CONVERSE, answer({"citationsContent": {"content": [{"text": "Yes"}], "citations": [{}]}}, ".")),
        (
            {"messages": [message("user", {"guardContent": {"text": {"text": "Free on Friday?"}}})]},
            answer("Yes."),
        ),
        ({"messages": [message("user", "Free on Friday?", CACHED)]}, answer("Yes.")),
        ({"messages": [QUESTION, message("assistant", "Ye")]}, answer("s.")),
        ({"messages": ASKED}, {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]}),
    ],
)
def test_one_exchange(said, sent, got):
    assert said("bedrock", invocation(sent, got))[:3] == ([EXCHANGE], {}, [])


def test_invocations_that_give_no_target(said):
    calls = lines(
        invocation(CONVERSE, answer("Yes.")),
        invocation(CONVERSE, answer("Ye", stop="malformed_model_output")),
        invocation(CONVERSE, [START, delta(0, text="Ye")]),
        invocation(
            CONVERSE, [START, delta(0, text="Ye"), {"throttlingException": {"message": "Slow down."}}]
        ),
        {"schemaType": "ModelInvocationLog", "errorCode": "ThrottlingException"},
        invocation(None, answer("Yes.")) | {"input": {"inputBodyS3Path": "s3://b/data/r_input.json.gz"}},
    )
    found = said("bedrock", files={"10/log.json": calls, "10/data/r_input.json": CONVERSE})
    assert found.chats == [EXCHANGE]
    assert found.left_out == {
        "reply cut off": 2,
        "failed call": 2,
        "text missing from the log": 1,
        "file without conversations": 1,
    }


@pytest.mark.parametrize(
    ("result", "text"), [({"text": "noon"}, "noon"), ({"json": {"at": 12}}, '{"at":12}')]
)
def test_tools(said, tmp_path, result, text):
    returned = message("user", {"toolResult": {"toolUseId": "c1", "content": [result]}})
    spec = {"toolSpec": {"name": "slots", "inputSchema": {"json": {"type": "object"}}}}
    request = {
        "system": [{"text": "Be brief."}, CACHED],
        "messages": [QUESTION, message("assistant", USE), returned],
        "toolConfig": {"tools": [spec, CACHED]},
    }
    record = {"request": request, "response": answer("Yes.")}
    steps = [f"assistant: {FRIDAY}", f"tool: {text}"]
    found = said("request_log", record, history="targets")
    assert found.chats == [["system: Be brief.", EXCHANGE[0], *steps, EXCHANGE[1]]]
    (conversation,) = read(write(tmp_path, "log.jsonl", lines(record))).conversations
    assert json.loads(conversation["tools"]) == [
        {"type": "function", "function": {"name": "slots", "parameters": {"type": "object"}}}
    ]


def test_streamed_reasoning_and_call(said):
    events = [
        START,
        delta(0, reasoningContent={"text": "Look."}),
        delta(0, reasoningContent={"signature": "c2ln"}),
        {
            "contentBlockStart": {
                "contentBlockIndex": 1,
                "start": {"toolUse": {"toolUseId": "c1", "name": "slots"}},
            }
        },
        delta(1, toolUse={"input": '{"day": '}),
        delta(1, toolUse={"input": '"Friday"}'}),
        STOP,
    ]
    found = said("request_log", {"request": CONVERSE, "response": events})
    assert found.chats == [[EXCHANGE[0], f"assistant: (thinks: Look.) {FRIDAY}"]]


def test_answer_about_a_tools_image_is_rejected(said):
    returned = message("user", {"toolResult": {"toolUseId": "c1", "content": [{"image": {"format": "png"}}]}})
    record = invocation({"messages": [QUESTION, message("assistant", USE), returned]}, answer("Yes."))
    assert said("bedrock", record)[::2] == ([], [Reason.MEDIA])
