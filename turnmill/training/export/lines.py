"""Episodes as conversations with loss flags, which is how other trainers take them."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count, pairwise
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from turnmill.core.arrays import Flags, Hashes, changes, is_among, run_offsets
from turnmill.core.blocks import Conversations, Kind, Rating, Role
from turnmill.core.fingerprints import combine, openings, text_digests
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.folder import Store
from turnmill.dataset.scan import ScannedBlock, scan
from turnmill.episodes.block import TOOL_COLUMNS, Episodes, tools_of, verdicts
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.ratings import RATING_COLUMNS, ratings_of
from turnmill.episodes.results import answered_calls

_TURN_COLUMNS = ("role", "name", "text", "reasoning", "calls", "call_id")
LINE_COLUMNS = ("kind", *TOOL_COLUMNS, "skipped", *_TURN_COLUMNS)

_HOSTED_NAME = re.compile(r"[A-Za-z0-9_-]+")

_SPEAKERS = {Role.SYSTEM: "system", Role.USER: "human", Role.ASSISTANT: "gpt", Role.TOOL: "observation"}
_ASKING, _ANSWERING = ("human", "observation"), ("gpt", "function_call")
# LLaMA-Factory puts this between the results of parallel calls.
_BETWEEN_RESULTS = "\n</tool_response>\n<tool_response>\n"

REPLY_COLUMNS = ("role", "masked", "digest", "key", *TOOL_COLUMNS, *RATING_COLUMNS)

# These episodes were kept, or were dropped for a reason that says nothing against their replies.
_HARMLESS = (
    Outcome.KEPT, Outcome.CAPPED, Outcome.LEAK, Outcome.ECHO, Outcome.TOO_LONG, Outcome.REFUSED,
    Outcome.UNPAIRED,
)  # fmt: skip


@dataclass
class ExportedTurn:
    role: Role
    name: str | None
    text: str
    reasoning: str | None
    call_id: str | None
    calls: list[dict[str, Any]] = field(default_factory=list)
    index: int = 0  # among the turns of its block
    ends_episode: bool = False  # in this line
    weight: int | None = None  # where the role alone would not say whether to train on it


class Line(NamedTuple):
    """The episodes of one conversation whose contexts start at the same turn. It ends with the last."""

    turns: list[ExportedTurn]
    tools: str | None  # a JSON list

    @property
    def is_statement(self) -> bool:
        return len(self.turns) == 1

    @property
    def answers(self) -> list[ExportedTurn]:
        return [turn for turn in self.turns if turn.role == Role.ASSISTANT]

    def counts(self) -> Counter[str]:
        episodes = sum(turn.ends_episode for turn in self.turns)
        not_answers = episodes - sum(turn.ends_episode for turn in self.answers)
        return Counter(lines=1, episodes=episodes, not_answers=not_answers)

    def only_teaching(self, allowed: Flags) -> "Line":
        """The line up to its last episode before any answer that is not allowed. It may be left empty."""
        barred = next((turn.index for turn in self.answers if not allowed[turn.index]), None)
        if barred is None:
            return self
        last = max(
            (turn.index for turn in self.answers if turn.ends_episode and turn.index < barred), default=-1
        )
        return self._replace(turns=[turn for turn in self.turns if turn.index <= last])


class StoredTurns:
    """The turns of a block, as Python values."""

    def __init__(self, block: Conversations) -> None:
        self._turns = [*zip(*(block.turns[name].to_pylist() for name in _TURN_COLUMNS), strict=True)]
        self._answered = answered_calls(block)

    def take(self, indices: Iterable[int], after: int = 0) -> list[ExportedTurn]:
        """Each call has an id, and each result that of its call. Made-up ids count on from `after`."""
        made = (f"call{number:05}" for number in count(after + 1))  # Mistral takes nine letters or digits
        turns: dict[int, ExportedTurn] = {}
        for index in indices:
            role, name, text, reasoning, calls, call_id = self._turns[index]
            calls = [call | {"id": call["id"] or next(made)} for call in msgspec.json.decode(calls or "[]")]
            if role == Role.TOOL:
                caller, place = self._answered.get(index, (-1, 0))
                call_id = turns[caller].calls[place]["id"] if caller in turns else call_id or next(made)
            turns[index] = ExportedTurn(Role(role), name, text, reasoning, call_id, calls, index)
        return [*turns.values()]


def block_lines(block: Episodes) -> Iterator[Line]:
    """The lines of a block. Each kept episode is in exactly one of them."""
    windows, stored = block.windows(block.turns_with(Outcome.KEPT)), StoredTurns(block)
    tools, kinds = tools_of(block), block.per_conversation("kind")
    for first, stop in pairwise(run_offsets(changes(windows.first, windows.start)).tolist()):
        targets = set(windows.target[first:stop].tolist())
        start, lead, opening, last = (int(each[stop - 1]) for each in windows)
        turns = stored.take((*range(start, lead), *range(opening, last + 1)))
        for turn in turns:
            turn.ends_episode = turn.index in targets
        owner = block.owner[last]
        _give_roles(turns, kinds[owner] == Kind.DIALOGUE)
        _give_weights(turns, block.settings.assistant_only)
        _keep_apart(turns, block.settings.format)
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
        # ShareGPT gives every turn a weight, by whether it ends an episode.
        weighs_alike = before.weight == turn.weight or before.ends_episode == turn.ends_episode
        if may_merge and weighs_alike and (before.role, before.name) == (turn.role, turn.name):
            turn.name = f"{turn.name or turn.role.name.lower()}_2"


def _with_calls_joined(turns: list[ExportedTurn]) -> list[ExportedTurn]:
    """One turn for a reply that makes calls over several messages, with its results in the calls' order."""
    joined = turns[:1]
    for turn in turns[1:]:
        last = joined[-1]
        if last.role == turn.role == Role.ASSISTANT and (last.calls or turn.calls):
            text, reasoning = (
                " ".join(filter(None, each))
                for each in ((last.text, turn.text), (last.reasoning, turn.reasoning))
            )
            joined[-1] = replace(
                last,
                text=text,
                reasoning=reasoning or None,
                calls=last.calls + turn.calls,
                weight=last.weight or turn.weight,
            )
        else:
            joined.append(turn)
    return _results_in_order(joined)


def template_messages(turns: list[ExportedTurn]) -> list[dict[str, Any]]:
    """The turns as chat templates take them, which is with each call's arguments as an object."""
    return [_openai_message(turn, lambda arguments: arguments) for turn in _with_calls_joined(turns)]


def messages_record(line: Line) -> dict[str, Any]:
    """The line in OpenAI's chat format, which axolotl and hosted fine-tuning take."""
    tools = {"tools": msgspec.Raw(line.tools)} if line.tools else {}
    return {"messages": [_openai_message(turn, _as_text) for turn in line.turns], **tools}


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


def _openai_message(turn: ExportedTurn, spell: Callable[[Any], Any]) -> dict[str, Any]:
    calls = [
        {
            "id": call["id"],
            "type": "function",
            "function": {"name": call["name"], "arguments": spell(call["arguments"])},
        }
        for call in turn.calls
    ]
    message = {
        "role": turn.role.name.lower(),
        "name": turn.name,
        "reasoning_content": turn.reasoning,
        "content": turn.text,
        "tool_calls": calls or None,
        "tool_call_id": turn.call_id if turn.role == Role.TOOL else None,
        "weight": turn.weight,
    }
    return {key: value for key, value in message.items() if value is not None}


def _as_text(arguments: Any) -> str:
    # Arguments that were not an object are stored as they were written.
    return arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()


def sharegpt_record(line: Line) -> dict[str, Any]:
    """The line in ShareGPT, as LLaMA-Factory defines it. That has no ids: a result follows its call."""
    messages: list[dict[str, Any]] = []
    for message in map(_sharegpt_message, _with_calls_joined(line.turns)):
        before = messages[-1]["from"] if messages else "system"
        if message["from"] == before == "observation":
            messages[-1]["value"] += _BETWEEN_RESULTS + message["value"]
            continue
        if message["from"] in _ANSWERING and before == "system":
            # The format has no place for an assistant that speaks first.
            messages.append(_sharegpt_message(ExportedTurn(Role.USER, None, "", None, None)))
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
    # LLaMA-Factory takes a file's keys and their types from its first 10 MB, so each message has them all.
    weight = int(turn.ends_episode) if turn.weight is None else turn.weight
    return {
        "from": speaker,
        "value": value,
        "name": turn.name or "",
        "reasoning": turn.reasoning or "",
        "weight": weight,
    }


def chat_openings(block: Episodes) -> Hashes:
    """For each turn, a hash of its conversation up to and including it, with the roles and the tools."""
    turns = combine(block.per_turn("digest"), block.per_turn("role").astype(np.uint64))
    return combine(openings(block, turns), text_digests(tools_of(block))[block.owner])


class KnownReplies(NamedTuple):
    """Hashes of all the episodes of a split, for trainers that learn from every reply, whatever its weight.

    A reply that is only context here may be an episode elsewhere, as in a resent history, a branch, or a
    conversation that grew. It may also have been rated bad there. So replies go by their fingerprints.
    """

    openings: Hashes  # sorted
    keys: Hashes  # of the episode that ends at each of those
    harmless: Hashes  # the sorted keys of those that a trainer may learn from

    @classmethod
    def of(cls, store: Store, catalog: Catalog, split: str) -> Self:
        def hashes_in(each: ScannedBlock) -> tuple[Hashes, ...]:
            block, keys = each.block, each.block.per_turn("key")
            ends, is_harmless = keys != 0, np.isin(verdicts(block), _HARMLESS)
            return chat_openings(block)[ends], keys[ends], keys[is_harmless], keys[_is_bad(block)]

        found = scan(store, catalog, hashes_in, REPLY_COLUMNS, only=lambda record: record.split == split)
        ends, keys, harmless, bad = map(
            np.concatenate, zip((np.zeros(0, np.uint64),) * 4, *found, strict=True)
        )
        order = np.argsort(ends, kind="stable")
        return cls(ends[order], keys[order], np.setdiff1d(harmless, bad))

    def keys_in(self, block: Episodes) -> Hashes:
        """For each turn, a hash that equal replies to equal contexts share."""
        own, ends = block.per_turn("key"), chat_openings(block)
        elsewhere = self.keys.take(np.searchsorted(self.openings, ends), mode="clip")
        return np.where(own != 0, own, np.where(is_among(ends, self.openings), elsewhere, ends))

    def may_teach(self, block: Episodes, keys: Hashes) -> Flags:
        """The turns that are not flagged, rated bad or filtered out. `keys` are those of `keys_in`."""
        is_greeting = (block.position == 0) & ~block.per_turn("masked")
        flags: Flags = (is_among(keys, self.harmless) | is_greeting) & ~_is_bad(block)
        return flags | block.has_outcome(Outcome.KEPT)


def _is_bad(block: Episodes) -> Flags:
    """A version of a turn that a later one has replaced may have a rating that was changed since."""
    is_rated_bad = np.isin(ratings_of(block), (Rating.BAD, Rating.CORRECTED))
    flags: Flags = is_rated_bad & (verdicts(block) != Outcome.REPLACED)
    return flags
