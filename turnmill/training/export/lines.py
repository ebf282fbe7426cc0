"""Episodes as conversations with loss flags, which is how other trainers take them."""

import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec

from turnmill.core.arrays import changes, run_offsets
from turnmill.core.blocks import Kind, Role
from turnmill.episodes.block import TOOL_COLUMNS, Episodes, tools_of
from turnmill.episodes.outcomes import Outcome

_TURN_COLUMNS = ("role", "name", "text", "reasoning", "calls", "call_id")
LINE_COLUMNS = ("kind", *TOOL_COLUMNS, "skipped", *_TURN_COLUMNS)

_HOSTED_NAME = re.compile(r"[A-Za-z0-9_-]+")

_SPEAKERS = {Role.SYSTEM: "system", Role.USER: "human", Role.ASSISTANT: "gpt", Role.TOOL: "observation"}
_ASKING, _ANSWERING = ("human", "observation"), ("gpt", "function_call")
# LLaMA-Factory puts this between the results of parallel calls.
_BETWEEN_RESULTS = "\n</tool_response>\n<tool_response>\n"


@dataclass
class ExportedTurn:
    role: Role
    name: str | None
    text: str
    reasoning: str | None
    call_id: str | None
    calls: list[dict[str, Any]] = field(default_factory=list)
    ends_episode: bool = False  # in this line
    is_repeat: bool = False  # it ends an episode in another line, or a duplicate of one
    weight: int | None = None  # where the role alone would not say whether to train on it


class Line(NamedTuple):
    """The episodes of one conversation whose contexts start at the same turn. It ends with the last."""

    turns: list[ExportedTurn]
    tools: str | None  # a JSON list

    @property
    def is_statement(self) -> bool:
        return len(self.turns) == 1

    def counts(self) -> Counter[str]:
        answers = [turn for turn in self.turns if turn.role == Role.ASSISTANT]
        episodes = sum(turn.ends_episode for turn in self.turns)
        return Counter(
            lines=1,
            episodes=episodes,
            not_answers=episodes - sum(turn.ends_episode for turn in answers),
            flagged=sum(not turn.ends_episode for turn in answers),
            repeats=sum(turn.is_repeat for turn in answers),
        )


def block_lines(block: Episodes) -> Iterator[Line]:
    """The lines of a block. Each kept episode is in exactly one of them."""
    windows = block.windows(block.rows(Outcome.KEPT))
    stored = [*zip(*(block.turns[name].to_pylist() for name in _TURN_COLUMNS), strict=True)]
    is_trained = block.has_outcome(Outcome.KEPT, Outcome.DUPLICATE).tolist()
    tools, kinds = tools_of(block), block.per_conversation("kind")
    for first, stop in pairwise(run_offsets(changes(windows.first, windows.start)).tolist()):
        targets = set(windows.target[first:stop].tolist())
        start, lead, opening, last = (int(each[stop - 1]) for each in windows)
        turns = []
        for index in (*range(start, lead), *range(opening, last + 1)):
            role, name, text, reasoning, calls, call_id = stored[index]
            turn = ExportedTurn(
                Role(role), name, text, reasoning, call_id, msgspec.json.decode(calls or "[]")
            )
            turn.ends_episode, turn.is_repeat = index in targets, is_trained[index] and index not in targets
            turns.append(turn)
        owner = block.owner[last]
        _give_roles(turns, kinds[owner] == Kind.DIALOGUE)
        _give_weights(turns, block.settings.assistant_only)
        _keep_apart(turns, block.settings.format)
        _give_call_ids(turns)
        yield Line(turns, tools[owner].as_py())


def _give_roles(turns: list[ExportedTurn], is_dialogue: bool) -> None:
    """Speakers without a role take turns as the user and the assistant. The last turn of a pair answers."""
    before = Role.SYSTEM
    for turn in turns:
        if turn.role == Role.UNKNOWN:
            # A user turn that only system prompts precede would end no episode.
            opens_with_target = before == Role.SYSTEM and turn.ends_episode
            answers = (before == Role.USER or opens_with_target) if is_dialogue else turn is turns[-1]
            turn.role = Role.ASSISTANT if answers else Role.USER
        before = turn.role


def _give_weights(turns: list[ExportedTurn], assistant_only: bool) -> None:
    """Hosted services take weights on the assistant's turns alone, so others have one only if they must."""
    has_spoken = False
    for turn in turns:
        if turn.role == Role.ASSISTANT:
            turn.weight = int(turn.ends_episode)
        elif turn.role == Role.USER and has_spoken and not (assistant_only or turn.ends_episode):
            turn.weight = 0
        has_spoken |= turn.role != Role.SYSTEM


def _keep_apart(turns: list[ExportedTurn], format: str) -> None:
    """Two speakers of one role need names, or their turns would be read back as one."""
    for before, turn in pairwise(turns):
        # Chat format joins calls too. Two turns that their flags kept apart may both be without loss here.
        joins_calls = format == "chat" and turn.weight == 0
        may_merge = turn.role != Role.TOOL and (joins_calls or not (before.calls or turn.calls))
        if may_merge and (before.role, before.name, before.weight) == (turn.role, turn.name, turn.weight):
            turn.name = f"{turn.name or turn.role.name.lower()}_2"


def _give_call_ids(turns: list[ExportedTurn]) -> None:
    """An id for each call that has none. A result that names no call answers the first one that is open."""
    unanswered: deque[str] = deque()
    made = (f"call{number:05}" for number in range(1, 10**9))  # Mistral takes nine letters or digits
    for turn in turns:
        if turn.calls:
            for call in turn.calls:
                call["id"] = call["id"] or next(made)
            unanswered = deque(call["id"] for call in turn.calls)
        elif turn.role == Role.TOOL:
            if turn.call_id and turn.call_id in unanswered:
                unanswered.remove(turn.call_id)
            elif not turn.call_id:
                turn.call_id = unanswered.popleft() if unanswered else next(made)


def messages_record(line: Line) -> dict[str, Any]:
    """The line in OpenAI's chat format, which axolotl and hosted fine-tuning take."""
    tools = {"tools": msgspec.Raw(line.tools)} if line.tools else {}
    return {"messages": [*map(_openai_message, line.turns)], **tools}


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


def _openai_message(turn: ExportedTurn) -> dict[str, Any]:
    message = {
        "role": turn.role.name.lower(),
        "name": turn.name,
        "reasoning_content": turn.reasoning,
        "content": turn.text,
        "tool_calls": [*map(_openai_call, turn.calls)] or None,
        "tool_call_id": turn.call_id if turn.role == Role.TOOL else None,
        "weight": turn.weight,
    }
    return {key: value for key, value in message.items() if value is not None}


def _openai_call(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["arguments"]
    # Arguments that were not an object are stored as they were written.
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": text}}


def sharegpt_record(line: Line) -> dict[str, Any]:
    """The line in ShareGPT, as LLaMA-Factory defines it. That has no ids: a result follows its call."""
    messages: list[dict[str, Any]] = []
    for message in map(_sharegpt_message, _results_in_order(line.turns)):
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
    """Whether a conversation asks and answers in turn, to the end. LLaMA-Factory skips any other."""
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


def _sharegpt_message(turn: ExportedTurn) -> dict[str, Any]:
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
