"""The rejected side of a preference record. It is read as the chosen side is, and noted on that one."""

import re
from collections.abc import Sequence
from typing import Any

from turnmill.core.blocks import Role
from turnmill.reading import names
from turnmill.reading.layouts.building import Turn
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.turns import are_messages
from turnmill.reading.names import plain_name
from turnmill.reading.problems import LeftOut
from turnmill.reading.values import Path, at, trimmed, unpacked

_CALL_ID = re.compile(r'\{"id":(?:null|"[^"]*"),(?="name":)')
_REPLYING = (Role.ASSISTANT, Role.TOOL)


def with_rejected_side(record: dict[str, Any], key: str, rejected: Any, layout: Layout) -> Any:
    """The record with the value of its `key` in place of the chosen side. None if that is no reply."""
    path = layout.continuation or layout.turns or layout.text or ()
    chosen = next((path[: n + 1] for n, name in enumerate(path) if plain_name(name) in names.CHOSEN), None)
    # Without a `chosen` beside it, a plain `rejected` is more likely a flag or a date.
    if not path or isinstance(rejected, bool) or (not chosen and key.lower() == "rejected"):
        return None
    if not (chosen or layout.continuation or are_messages(unpacked(rejected))):
        # The conversation ends in the chosen reply, and only the words of the other are given.
        messages = unpacked(at(record, path))
        if not (are_messages(messages) and layout.text):
            return None
        rejected = [*messages[:-1], _with(_with({}, layout.text, rejected), *_speaker(messages[-1], layout))]
    of_chosen = layout.record_extras(record).get("reasoning", ())
    return _with({name: record[name] for name in record if name not in of_chosen}, chosen or path, rejected)


def note_rejected(chosen: list[Turn], rejected: list[Turn]) -> None:
    """Give the first chosen reply the turns that stand in its place. Both lists are whole conversations."""
    chosen, rejected = ([turn for turn in side if not turn.is_empty()] for side in (chosen, rejected))
    start = parting([*map(_compared, chosen)], [*map(_compared, rejected)])
    if start is None or not _is_one_answer([turn.role for turn in chosen[start:]]):
        return
    if all(turn.left_out != LeftOut.CUT_OFF for turn in rejected[start:]):
        chosen[start].rejected = rejected[start:]


def parting(chosen: Sequence[tuple[int, object]], rejected: Sequence[tuple[int, object]]) -> int | None:
    """Where two conversations, as roles and contents, give different answers to the same context.

    None unless the rejected one ends with that answer. Sides that part earlier answer different things.
    """
    pairs = enumerate(zip(chosen, rejected, strict=False))
    start = next((place for place, (one, other) in pairs if one != other), None)
    if start is None:
        return None
    while start and (chosen[start][0] == Role.TOOL or chosen[start - 1][0] == Role.ASSISTANT):
        start -= 1
    roles = [role for role, _ in rejected[start:]]
    return start if start and _is_one_answer(roles) and roles[0] == chosen[start][0] else None


def _is_one_answer(roles: list[int]) -> bool:
    return roles == [Role.UNKNOWN] or (
        roles[0] == Role.ASSISTANT and all(role in _REPLYING for role in roles)
    )


def _compared(turn: Turn) -> tuple[int, object]:
    return turn.role, (trimmed(turn.text), turn.reasoning, turn.calls and _CALL_ID.sub("", turn.calls))


def _speaker(message: Any, layout: Layout) -> tuple[Path, Any]:
    path = layout.speaker or ("role",)
    return path, at(message, path)


def _with(holder: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    holder = holder if isinstance(holder, dict) else {}
    return holder | {path[0]: _with(holder.get(path[0]), path[1:], value)}
