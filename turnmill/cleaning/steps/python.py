"""A user's own function as a step, and the dicts that it takes and returns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from turnmill.cleaning.steps.step import Step, StepOutput
from turnmill.cleaning.turns import turn_texts
from turnmill.config.code import Function, describe_failure
from turnmill.core.blocks import (
    FIELD_PREFIX,
    LABEL,
    MERGED_KEYS,
    RATING,
    TURN_SCHEMA,
    Kind,
    Rating,
    Role,
    Turns,
    labels,
    logged_ratings,
    table_of,
    with_columns,
)
from turnmill.core.errors import ShardError
from turnmill.core.ledger import FILTERED_OUT
from turnmill.core.originals import CALL_COLUMNS, ORIGINAL_PREFIX
from turnmill.core.terminal import excerpt


class PythonStep(Step):
    """A user's function that takes a conversation, and returns it, changed or not, or None to drop it."""

    KIND, VALUE = "python", "function"

    function: Function

    @property
    def label(self) -> str:
        return self.name or self.function.short_name

    def apply(self, block: Turns) -> StepOutput:
        results, ids = [], block.conversations["id"].to_pylist()
        for number, result in enumerate(self._results(block)):
            try:
                if result is not None:
                    require_conversation(result)
            except ValueError as error:
                raise self._failure(block, number, f"it returned {error}") from error
            results.append(result)
        dropped = np.array([each is None for each in results])
        filled = [each or {"id": name, "turns": []} for each, name in zip(results, ids, strict=True)]
        return StepOutput(with_dicts(block, filled), dropped)

    def _results(self, block: Turns, texts: pa.Array | None = None) -> Iterator[Any]:
        function = self.function.load()
        for number, conversation in enumerate(conversation_dicts(block, texts)):
            try:
                yield function(conversation)
            except (Exception, SystemExit) as error:
                raise self._failure(block, number, describe_failure(error)) from error

    def _failure(self, block: Turns, number: int, problem: str) -> ShardError:
        (head,) = block.conversations.select(["shard", "record", "id"]).slice(number, 1).to_pylist()
        named = "" if head["id"] is None else f" (conversation {excerpt(head['id'], 60)})"
        ratings = logged_ratings(block.turns)[block.owner == number]
        part = "the feedback's correction of a reply in " if Rating.CORRECTION in ratings else ""
        return ShardError(
            head["shard"],
            f"the step {self.label} failed on {part}record {head['record']}{named}: {problem}. "
            "Mend the function, and run again.",
        )


class FilterStep(PythonStep):
    """`FilterConversations`: the function says whether to keep a conversation, and sees all of each turn."""

    KIND, WRITES_TEXT = "filter", False

    def apply(self, block: Turns) -> StepOutput:
        return StepOutput(
            block, np.array([not each for each in self._results(block, turn_texts(block.turns))])
        )

    def reason(self, name: str) -> str:
        return FILTERED_OUT


Conversation = dict[str, Any]

_ROLES = {role.name.lower(): role.value for role in Role}
_RATINGS = {rating.name.lower(): rating.value for rating in Rating}
# The keys that a turn has only where they apply, and the column of each.
_OPTIONAL = {"name": "name", "reasoning": "reasoning", "tool_call_id": "call_id"}
# The key under which a turn has what ties it to its own logged call, and to its feedback.
_LOGGED_CALL = "logged_call"


class _ToolCall(msgspec.Struct):
    name: str
    arguments: Any = {}
    id: str | None = None


class _MaskedValue(str):
    """A field's value after `mask`. The hash of the original goes with it, to whichever turn it ends in."""

    original: int


def conversation_dicts(block: Turns, texts: pa.Array | None = None) -> Iterator[Conversation]:
    """A dict for each conversation, as docs/steps.md describes it. `texts` replace the turns' own."""
    columns = {name: block.turns[FIELD_PREFIX + name] for name in block.fields} | {
        "speaker": block.turns["speaker"],
        "role": labels(block.per_turn("role"), list(_ROLES)),
        "text": block.turns["text"] if texts is None else texts,
    }
    turns = pa.table({name: each.cast(pa.string()) for name, each in columns.items()}).to_pylist()
    for name, column in _original_columns(block).items():
        for index, digest in _present(block.turns[column]):
            turns[index][name] = _MaskedValue(turns[index][name])
            turns[index][name].original = digest
    for key, column in _OPTIONAL.items():
        for index, value in _present(block.turns[column]) if key not in block.fields else ():
            turns[index][key] = value
    for index, calls in _present(block.turns["calls"]):
        turns[index]["tool_calls"] = msgspec.json.decode(calls)
    if names := _call_columns(block):
        for turn, call in zip(turns, block.turns.select(names).to_pylist(), strict=True):
            turn[_LOGGED_CALL] = call
    for index in np.flatnonzero(block.per_turn("masked")).tolist():
        turns[index]["loss"] = False
    ratings = logged_ratings(block.turns) * ~block.per_turn("masked")
    for index in np.flatnonzero(ratings).tolist():
        # A function that knows only of `loss` must not turn a bad reply into a target.
        turns[index] |= {"loss": False} if ratings[index] == Rating.BAD else {}
        turns[index]["rated"] = Rating(ratings[index]).name.lower()
    for index in np.flatnonzero(block.per_turn("committed")).tolist():
        turns[index]["committed"] = True
    heads = block.conversations.select(["id", "source", "kind"]).to_pylist()
    for index, tools in _present(block.conversations["tools"]):
        heads[index]["tools"] = msgspec.json.decode(tools)
    for head, (start, stop) in zip(heads, pairwise(block.offsets), strict=True):
        yield head | {"kind": Kind(head["kind"]).name.lower(), "turns": turns[start:stop]}


def require_conversation(given: Any) -> None:
    """Raises ValueError with what a function returned in place of a conversation."""
    if not isinstance(given, dict) or not isinstance(given.get("turns"), list):
        raise ValueError(f"{given!r:.60}, and should return the conversation's dict, or None to drop it")
    for turn in given["turns"]:
        if not isinstance(turn, dict) or not isinstance(turn.get("text"), str):
            raise ValueError("a turn that is not a dict with a `text`, which must be a string")
        if turn.get("role", "unknown") not in _ROLES:
            raise ValueError(f"the role {turn['role']!r:.40}. The roles are: {', '.join(_ROLES)}")
        turn["text"].encode()  # a lone surrogate is a ValueError too
        if turn.get("tool_calls"):
            try:
                _calls(turn)
            except (msgspec.ValidationError, TypeError) as error:
                raise ValueError(
                    f"`tool_calls` that are not a list of names and arguments: {error}"
                ) from error


def with_dicts(block: Turns, conversations: Sequence[Conversation]) -> Turns:
    """The block with these in place of its own conversations, one for each."""
    turns = [turn for conversation in conversations for turn in conversation["turns"]]

    def strings(key: str, dicts: Sequence[dict[str, Any]] = turns) -> pa.Array:
        return pa.array([None if each.get(key) is None else str(each[key]) for each in dicts], pa.string())

    columns = {
        "speaker": strings("speaker"),
        "role": [_ROLES[turn.get("role", "unknown")] for turn in turns],
        "text": [turn["text"] for turn in turns],
        "calls": [_calls(turn) if turn.get("tool_calls") else None for turn in turns],
        "masked": [None if turn.get("loss", True) or turn.get("rated") == "bad" else True for turn in turns],
        "committed": [turn.get("committed") for turn in turns],
        **{column: strings(key) for key, column in _OPTIONAL.items() if key not in block.fields},
        **{FIELD_PREFIX + name: strings(name).cast(LABEL) for name in block.fields},
    }
    if any(ratings := [_RATINGS.get(str(turn.get("rated")), 0) for turn in turns]):
        columns[RATING] = pa.array(ratings, pa.int8())
    for name, column in _original_columns(block).items():
        columns[column] = pa.array([getattr(turn.get(name), "original", None) for turn in turns], pa.uint64())
    if names := _call_columns(block):
        calls = pa.Table.from_pylist(
            [turn.get(_LOGGED_CALL) or {} for turn in turns], block.turns.select(names).schema
        )
        columns |= zip(names, calls.columns, strict=True)
    heads = with_columns(
        block.conversations,
        id=strings("id", conversations),
        size=pa.array([len(each["turns"]) for each in conversations], pa.int32()),
        tools=pa.array(
            [_json(each["tools"]) if each.get("tools") else None for each in conversations], pa.string()
        ),
    )
    return replace(block, conversations=heads, turns=table_of(TURN_SCHEMA, columns, len(turns)))


def _call_columns(block: Turns) -> list[str]:
    return [name for name in (*CALL_COLUMNS, MERGED_KEYS) if name in block.turns.column_names]


def _original_columns(block: Turns) -> dict[str, str]:
    """For each masked field that the dicts show, the column with the hashes of its original values."""
    shown = (name for name in block.fields if name not in ("speaker", "role", "text"))
    columns = {name: ORIGINAL_PREFIX + FIELD_PREFIX + name for name in shown}
    return {name: column for name, column in columns.items() if column in block.turns.column_names}


def _present(column: pa.ChunkedArray) -> Iterator[tuple[int, Any]]:
    return zip(np.flatnonzero(column.is_valid()).tolist(), column.drop_null().to_pylist(), strict=True)


def _calls(turn: dict[str, Any]) -> str:
    calls = msgspec.convert(turn["tool_calls"], list[_ToolCall])
    return _json([{"id": each.id, "name": each.name, "arguments": each.arguments} for each in calls])


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
