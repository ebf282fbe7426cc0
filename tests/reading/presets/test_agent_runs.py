"""ATIF and SWE-agent."""

import json

import pytest

from tests.reading.presets.calls import CALL, EXCHANGE, FRIDAY
from tests.reading.support import read
from turnmill.core.limits import HEAD_BYTES

ASKED, SAID = EXCHANGE
QUESTION, ANSWER = {"source": "user", "message": "Free on Friday?"}, {"source": "agent", "message": "Yes."}
TOOL = {"type": "function", "function": {"name": "slots", "parameters": {"type": "object"}}}


def atif(*steps, **more):
    numbered = [{"step_id": at} | step for at, step in enumerate(steps, 1)]
    return {
        "schema_version": "ATIF-v1.7",
        "session_id": "s",
        "agent": {"name": "a"},
        "steps": numbered,
    } | more


def step(ids, *results):
    calls = [{"tool_call_id": each, "function_name": "slots", "arguments": {"day": "Friday"}} for each in ids]
    return {"source": "agent", "message": "", "tool_calls": calls, "observation": {"results": [*results]}}


def test_atif_with_its_tools_and_subagents(said, tmp_path):
    called = step("a", {"source_call_id": "a", "content": "noon"}) | {"reasoning_content": "Look."}
    helper = atif(QUESTION, ANSWER, session_id=None, trajectory_id="t")
    run = atif(QUESTION, called, ANSWER, agent={"tool_definitions": [TOOL]}, subagent_trajectories=[helper])
    found = said("atif", run, atif(QUESTION, ANSWER, session_id="s-cont-1"))
    assert found.chats == [
        [ASKED, f"assistant: (thinks: Look.) {FRIDAY}", "tool: noon", SAID],
        EXCHANGE,
        EXCHANGE,
    ]
    assert len(set(found.families)) == 1
    assert [each["tools"] and json.loads(each["tools"]) for each in read(tmp_path).conversations] == [
        [TOOL],
        None,
        None,
    ]


def test_atif_commands_that_share_one_output(said, tmp_path):
    said("atif", atif(QUESTION, step("ab", {"content": "noon"}), ANSWER))
    (turns,) = read(tmp_path).turns
    assert [(each["call_id"], each["text"]) for each in turns[2:4]] == [("a", ""), (None, "noon")]


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ({"is_copied_context": True}, "reply resent as history"),
        ({"llm_call_count": 0}, "reply that the model did not write"),
        ({"extra": {"stop_reason": "max_tokens"}}, "reply cut off"),
    ],
)
def test_atif_step_that_is_only_context(said, flag, reason):
    found = said("atif", atif(QUESTION, ANSWER | flag, QUESTION, ANSWER))
    assert found[:2] == ([[ASKED, "assistant: (no loss) Yes.", *EXCHANGE]], {reason: 1})


@pytest.mark.parametrize(
    ("results", "opening"),
    [([{"content": "So far."}], "user: So far."), ([{"subagent_trajectory_ref": []}], ASKED)],
)
def test_atif_compaction_starts_a_conversation(said, results, opening):
    mark = {"context_management": {"type": "compaction", "boundary": "replace"}}
    compaction = {
        "source": "system",
        "message": "Compacted.",
        "observation": {"results": results},
        "extra": mark,
    }
    run = atif(QUESTION, ANSWER, compaction, QUESTION | {"message": "Go on."}, ANSWER)
    assert said("atif", run).chats == [EXCHANGE, [opening, "user: Go on.", SAID]]


def test_a_harbor_job_is_read_as_its_trajectories(said):
    files = {
        "config.json": {"job_name": "kiln"},
        "t1/agent/trajectory.json": atif(QUESTION, ANSWER),
        "t1/agent/episode-0/prompt.txt": "Free on Friday?",
        "t1/result.json": {"reward": 1},
        "t1/verifier/reward.txt": "1",
    }
    assert said("atif", files=files)[:2] == ([EXCHANGE], {"file without conversations": 4})


DOCS = (
    "slots:\n  docstring: lists free slots\n  signature: slots <day>\n  arguments:\n"
    "    - day (string) [required]: a weekday\n\nsubmit:\n  docstring: ends\n  signature: submit\n\n"
)


@pytest.mark.parametrize("steps", [1, HEAD_BYTES // 1000])
def test_swe_agent_whatever_its_size(said, tmp_path, steps):
    asked = {"role": "user", "content": "Free on Friday?", "agent": "main", "message_type": "observation"}
    reply = {"role": "assistant", "content": "Yes.", "thought": "Yes.", "action": "submit", "agent": "main"}
    history = [
        *(
            asked | {"is_demo": True},
            reply | {"is_demo": True},
            asked,
            reply | {"content": "", "tool_calls": [CALL]},
        ),
        *(asked | {"role": "tool", "content": "noon", "tool_call_ids": ["c1"]}, reply),
        reply | {"content": "Exit due to cost limit"},
    ]
    done = {
        "action": "ls",
        "observation": "a " * 600,
        "response": "Yes.",
        "thought": "Yes.",
        "messages": history[:2],
    }
    tools = {"command_docs": DOCS, "parse_function": {"type": "function_calling"}}
    run = {
        "trajectory": [done] * steps,
        "history": history,
        "replay_config": json.dumps({"agent": {"tools": tools}}),
    }
    found = said(
        "swe_agent", files={"a.traj": json.dumps(run, indent=1), "a.pred": {"model_patch": "a b c d"}}
    )
    assert found.chats == [
        [ASKED, "assistant: (no loss) Yes.", ASKED, f"assistant: {FRIDAY}", "tool: noon", SAID]
    ]
    assert found.left_out == {"reply that the model did not write": 2, "file without conversations": 1}
    slots, submit = (each["function"] for each in json.loads(read(tmp_path).conversations[0]["tools"]))
    assert slots["parameters"]["properties"] == {"day": {"type": "string", "description": "a weekday"}}
    assert (slots["parameters"]["required"], submit["description"]) == (["day"], "ends")
