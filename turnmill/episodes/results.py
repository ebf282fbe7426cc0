"""Pairing tool results with the calls that they answer."""

from collections import deque
from collections.abc import Sized
from typing import NamedTuple

import msgspec
import numpy as np

from turnmill.core.arrays import Flags, Ints, changes, owners, run_offsets, values
from turnmill.core.blocks import Conversations, Role
from turnmill.episodes.windows import Windows
from turnmill.reading.values import unpacked

_NEVER = np.iinfo(np.int64).max


class _StoredCall(msgspec.Struct):
    id: str | None
    name: str


class _Pairs(NamedTuple):
    """The turns of each call in a block, in the order in which the calls were made."""

    called: Ints
    answered: Ints  # or _NEVER


def result_order(block: Conversations) -> Ints:
    """The order of the turns in which each run of results follows that of its calls. Strays come last."""
    is_result = block.per_turn("role") == Role.TOOL
    opens = changes(block.owner, is_result) | ~is_result
    if opens.all():
        return np.arange(len(opens))
    answered, call = _pairs(block).answered, np.full(len(opens), _NEVER)
    call[answered[answered < _NEVER]] = np.flatnonzero(answered < _NEVER)
    return np.lexsort((call, owners(run_offsets(opens))))


def answered_calls(block: Conversations) -> dict[int, tuple[int, int]]:
    """For each result that answers a call, the turn of that call and its place among the turn's calls."""
    called, answered = _pairs(block)
    places = np.arange(len(called)) - np.searchsorted(called, called)
    calls = [*zip(answered.tolist(), zip(called.tolist(), places.tolist(), strict=True), strict=True)]
    # A result that lists those of several calls goes with the first.
    return {result: call for result, call in reversed(calls) if result != _NEVER}


def has_unpaired(block: Conversations, windows: Windows) -> Flags:
    """The contexts with a call that no result in them answers, or a result after no assistant turn."""
    role, (called, answered) = block.per_turn("role"), _pairs(block)
    is_unpaired = (role == Role.TOOL) & ~_follows(block, Role.ASSISTANT) & ~_follows(block, Role.TOOL)
    is_unpaired[called[answered == _NEVER]] = True
    found: Flags = windows.total(is_unpaired) > 0

    # A result may come after further replies, for which its call was still open.
    after, until = np.searchsorted(windows.target, [called, answered], "right")
    for call in np.flatnonzero((answered < _NEVER) & (after < until)):
        some, turn = slice(after[call], until[call]), called[call]
        found[some] |= (turn < windows.lead[some]) | (turn >= windows.first[some])
    return found


def _pairs(block: Conversations) -> _Pairs:
    """A result answers the call with its id. Without ids, it answers the first open call of its name, or
    else the first open call. The latest reply's calls come before older ones, since logs reuse ids.
    """
    is_result = block.per_turn("role") == Role.TOOL
    turns = np.flatnonzero(is_result | values(block.turns["calls"].is_valid()))
    columns = block.turns.select(["calls", "call_id", "name"]).take(turns).to_pydict().values()
    opens_conversation, opens_reply = changes(block.owner[turns]), ~_follows(block, Role.ASSISTANT)
    is_alone = ~opens_reply & ~np.roll(is_result & (block.position > 0), -1)
    decode = msgspec.json.Decoder(list[_StoredCall]).decode

    called, answered = list[int](), list[int]()
    # The numbers of the calls that a result may mean, by what it says of them.
    waiting: dict[tuple[str, str | None], deque[int]] = {}
    of_reply: dict[tuple[str, str | None], deque[int]] = {}
    for turn, is_first, calls, call_id, name in zip(
        turns.tolist(), opens_conversation, *columns, strict=True
    ):
        if is_first:
            waiting, of_reply = {}, {}
        if is_result[turn]:
            for key in [("id", call_id), ("id", None)] if call_id else [("name", name), ("any", None)]:
                if (number := _first_open(waiting.get(key, deque()), answered)) is not None:
                    answered[number] = turn
                    break
            if not call_id and is_alone[turn] and _lists_each(block, turn, of_reply.get(("any", None), ())):
                for number in of_reply["any", None]:
                    answered[number] = min(answered[number], turn)
            continue
        of_reply = {} if opens_reply[turn] else of_reply
        for call in decode(calls):
            for key in (("id", call.id or None), ("name", call.name), ("any", None)):
                waiting[key] = of_reply.setdefault(key, deque())
                waiting[key].append(len(called))
            called.append(turn)
            answered.append(_NEVER)
    return _Pairs(np.array(called, np.int64), np.array(answered, np.int64))


def _lists_each(block: Conversations, result: int, calls: Sized) -> bool:
    """Whether a result is a list with an item for each call, as where one message has all results."""
    items = unpacked(block.turns["text"][result].as_py()) if len(calls) > 1 else None
    return isinstance(items, list) and len(items) == len(calls)


def _first_open(calls: deque[int], answered: list[int]) -> int | None:
    while calls and answered[calls[0]] < _NEVER:
        calls.popleft()
    return calls[0] if calls else None


def _follows(block: Conversations, role: Role) -> Flags:
    """The turns that come right after one of this role in their conversation."""
    follows: Flags = np.roll(block.per_turn("role") == role, 1) & (block.position > 0)
    return follows
