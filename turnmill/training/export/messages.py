"""OpenAI's chat format, which axolotl and hosted fine-tuning take."""

import re
from typing import Any

import msgspec

from turnmill.core.blocks import Role
from turnmill.training.export.lines import ExportedTurn, Line

_HOSTED_NAME = re.compile(r"[A-Za-z0-9_-]+")


def messages_record(line: Line) -> dict[str, Any]:
    tools = {"tools": msgspec.Raw(line.tools)} if line.tools else {}
    return {"messages": [*map(_message, line.turns)], **tools}


def hosted_obstacles(line: Line) -> list[str]:
    """What the line needs, and OpenAI's or Together's format has no place for."""
    spoken = [turn for turn in line.turns if turn.role != Role.SYSTEM]
    found = {
        "reasoning": any(turn.reasoning for turn in spoken),
        "an assistant that speaks first": spoken[0].role == Role.ASSISTANT,
        "a weight on a user's turn": any(turn.role == Role.USER and turn.weight == 0 for turn in spoken),
        "a name that is not ASCII letters, digits, _ and -": any(
            turn.name and not _HOSTED_NAME.fullmatch(turn.name) for turn in line.turns
        ),
    }
    return [obstacle for obstacle, is_found in found.items() if is_found]


def _message(turn: ExportedTurn) -> dict[str, Any]:
    message = {
        "role": turn.role.name.lower(),
        "name": turn.name,
        "reasoning_content": turn.reasoning,
        "content": turn.text,
        "tool_calls": [*map(_call, turn.calls)] or None,
        "tool_call_id": turn.call_id if turn.role == Role.TOOL else None,
        "weight": turn.weight,
    }
    return {key: value for key, value in message.items() if value is not None}


def _call(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["arguments"]
    # Arguments that were not an object are stored as they were written.
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": text}}
