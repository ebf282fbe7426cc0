"""ShareGPT, as LLaMA-Factory defines it. It has no ids: a result follows its call."""

from typing import Any

import msgspec

from turnmill.core.blocks import Role
from turnmill.training.export.lines import ExportedTurn, Line

_SPEAKERS = {Role.SYSTEM: "system", Role.USER: "human", Role.ASSISTANT: "gpt", Role.TOOL: "observation"}
_ASKING, _ANSWERING = ("human", "observation"), ("gpt", "function_call")
# LLaMA-Factory puts this between the results of parallel calls.
_BETWEEN_RESULTS = "\n</tool_response>\n<tool_response>\n"


def sharegpt_record(line: Line) -> dict[str, Any]:
    messages: list[dict[str, Any]] = []
    for message in map(_message, _results_in_order(line.turns)):
        before = messages[-1]["from"] if messages else "system"
        if message["from"] == before == "observation":
            messages[-1]["value"] += _BETWEEN_RESULTS + message["value"]
            continue
        if message["from"] in _ANSWERING and before == "system":
            # The format has no place for an assistant that speaks first.
            messages.append({"from": "human", "value": ""})
        messages.append(message)
    # A column that a config names must be in every line.
    return {"conversations": messages, "tools": line.tools or ""}


def alternates(record: dict[str, Any]) -> bool:
    """Whether it asks and answers in turn, to the end. LLaMA-Factory skips any other conversation."""
    speakers = [message["from"] for message in record["conversations"]]
    speakers = speakers[speakers[0] == "system" :]
    is_paired = len(speakers) % 2 == 0
    return is_paired and all(each in (_ASKING, _ANSWERING)[n % 2] for n, each in enumerate(speakers))


def _results_in_order(turns: list[ExportedTurn]) -> list[ExportedTurn]:
    """Without ids, the results of parallel calls must come in the order of the calls."""
    keys, places, run = [], dict[str | None, int](), 0
    for number, turn in enumerate(turns):
        if turn.role != Role.TOOL:
            places, run = {call["id"]: place for place, call in enumerate(turn.calls)}, number
        keys.append((run, places.get(turn.call_id, len(places)) if turn.role == Role.TOOL else -1))
    return [turns[number] for number in sorted(range(len(turns)), key=keys.__getitem__)]


def _message(turn: ExportedTurn) -> dict[str, Any]:
    speaker, value = _SPEAKERS[turn.role], turn.text
    if turn.calls:
        calls = [{"name": call["name"], "arguments": call["arguments"]} for call in turn.calls]
        called = msgspec.json.encode(calls if len(calls) > 1 else calls[0]).decode()
        speaker, value = "function_call", f"{value}<tool_call>{called}</tool_call>" if value else called
    if turn.reasoning:
        value = f"<think>\n{turn.reasoning}\n</think>\n\n{value}"
    optional = {"name": turn.name, "reasoning": turn.reasoning, "weight": turn.weight}
    return {"from": speaker, "value": value} | {
        key: each for key, each in optional.items() if each is not None
    }
