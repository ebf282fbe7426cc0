"""Lists whose order is not that of the conversation."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from turnmill.blocks import Role
from turnmill.reading.layouts.building import Turn
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.midnight import hours_of, only_midnight_goes_back
from turnmill.reading.layouts.order import order_text, parse_order
from turnmill.reading.names import MESSAGE_ID, POSITION, plain_name
from turnmill.reading.problems import AmbiguityError, Reason, RecordError, setting
from turnmill.reading.values import Path, as_key, at, dotted

# How many turns may lie between a call and its result, for the two to be put in order.
_LOOK_BACK = 200


def in_order(items: list[Any], layout: Layout) -> list[Any]:
    """By `fields.order`, or by the turns' own times where those go back. Of branches, the last one."""
    if len(items) < 2 or not isinstance(items[-1], dict):
        return items
    others = layout.message_extras(items[-1])
    if not others and not layout.order and not layout.parent:
        return items
    if layout.parent or "parent" in others:
        items = _on_last_branch(items, layout, others.get("parent", [""])[0])
    if "variant" in others:
        _refuse_variants(items, others["variant"][0], layout)
    if layout.order:
        if (keys := _sort_keys([order_text(item, layout.order) for item in items], layout)) is None:
            detail = f"a turn's {dotted(layout.order[-1])!r} is missing, or is not a number or a time"
            raise RecordError(Reason.BAD_ORDER, detail)
        return _sorted(items, keys)
    if layout.order is not None or not (time := time_path(items[-1], layout)):
        return items
    texts = [as_key(at(item, time)) for item in items]
    if has_newest_first(texts, layout):
        return items[::-1]
    # A counter may start again, and so may a time without its date.
    if (keys := _sort_keys(texts, layout)) is None or keys == sorted(keys):
        return items
    if plain_name(time[-1]) in POSITION or not np.isnan(hours_of(pa.array(texts))).all():
        return items
    # Two clocks may disagree by a little. Speakers who take turns only as listed show that they do.
    found = _sorted(items, keys)
    return items if _takes_turns(items, layout) and not _takes_turns(found, layout) else found


def time_path(message: dict[str, Any], layout: Layout) -> Path:
    """Where a message has its time or its count, or else where its metadata has. Empty if neither has."""
    others = layout.message_extras(message)
    holders = {(): others} | {
        (key,): layout.message_extras(message[key])
        for key in others.get("metadata", ())
        if isinstance(message[key], dict)
    }
    return next(((*path, found["time"][0]) for path, found in holders.items() if "time" in found), ())


def has_newest_first(times: list[Any], layout: Layout) -> bool:
    if not _descend(_sort_keys(times, layout) or [0]):
        return False
    return not only_midnight_goes_back(hours_of(pa.array(times)), np.zeros(len(times)))


def with_calls_in_place(turns: list[Turn]) -> list[Turn]:
    """Each result after its call, and reasoning that stands alone in the assistant's turn that follows it."""
    if not any(turn.call_id or turn.reasoning for turn in turns):
        return turns
    placed: list[Turn] = []
    uncalled: list[Turn] = []  # results whose id no call has had yet
    for turn in turns:
        last = placed[-1] if placed else None
        is_thought = last and last.reasoning and not (last.text or last.calls or last.left_out)
        # After words of the same speaker, it merges with those.
        merges = (
            len(placed) > 1
            and last
            and last.speaker
            and placed[-2].speaker == last.speaker
            and not placed[-2].calls
        )
        if last and is_thought and not merges and turn.role == Role.ASSISTANT and not turn.reasoning:
            turn.reasoning = placed.pop().reasoning
        early: list[Turn] = []
        while turn.calls and placed and _answers(placed[-1], turn) and not _is_called(placed):
            early.insert(0, placed.pop())
        if turn.calls and uncalled:
            far = [each for each in uncalled if _answers(each, turn)]
            if moved := {id(each) for each in far}:
                early = [*far, *(each for each in early if id(each) not in moved)]
                placed, uncalled = (
                    [each for each in some if id(each) not in moved] for some in (placed, uncalled)
                )
        elif turn.call_id and not any(_answers(turn, each) for each in reversed(placed[-_LOOK_BACK:])):
            uncalled = [*uncalled[-_LOOK_BACK:], turn]
        placed += [turn, *early]
    return placed


def _answers(result: Turn, call: Turn) -> bool:
    return result.call_id is not None and f'"id":"{result.call_id}"' in (call.calls or "")


def _is_called(turns: list[Turn]) -> bool:
    """Whether the last result follows a call with its id. Some logs give every call the same one."""
    call = next((turn for turn in reversed(turns) if turn.role != Role.TOOL), None)
    return call is not None and _answers(turns[-1], call)


def _sorted(items: list[Any], keys: Sequence[Any]) -> list[Any]:
    """Ties keep their order, which in a list that has the newest first is the reverse one."""
    if _descend(keys):
        return items[::-1]
    return [items[place] for place in sorted(range(len(items)), key=keys.__getitem__)]


def _descend(keys: Sequence[Any]) -> bool:
    return bool(keys[0] > keys[-1]) and all(one >= other for one, other in pairwise(keys))


def _refuse_variants(items: list[Any], key: str, layout: Layout) -> None:
    for one, other in pairwise(items):
        numbers = [as_key(at(each, (key,))) for each in (one, other)]
        is_skipped = plain_name(key) in map(plain_name, layout.source.skip)
        if (
            at(one, layout.speaker) == at(other, layout.speaker)
            and numbers[0] != numbers[1]
            and all(numbers)
            and not is_skipped
        ):
            raise AmbiguityError(
                f"has replies in a row that differ in {key!r}, as regenerated ones do. To leave one out, "
                f"set `skip: {{{key}: {numbers[0]!r:.40}}}`. To merge them, set {setting('ignore', [key])}."
            )


def _takes_turns(items: list[Any], layout: Layout) -> bool:
    return all(at(one, layout.speaker) != at(other, layout.speaker) for one, other in pairwise(items))


def _sort_keys(texts: list[Any], layout: Layout) -> list[Any] | None:
    """None unless all can be read. Of dates that can be read in two ways, the way that leaves them sorted."""
    if None in texts:
        return None
    # Arrow takes far longer over a few values.
    for parse in (int, float, datetime.fromisoformat):
        with suppress(ValueError, TypeError):
            keys: list[Any] = [parse(text) for text in texts]
            return keys if min(keys) <= max(keys) else None
    dates = layout.source.dates
    orders = [
        parse_order(pa.array(texts), each) for each in ([dates == "day_first"] if dates else [True, False])
    ]
    found = [[*zip(whole.tolist(), part.tolist(), strict=True)] for whole, part, read in orders if read.all()]
    return next((keys for keys in found if keys == sorted(keys)), next(iter(found), None))


def _on_last_branch(items: list[Any], layout: Layout, usual: str) -> list[Any]:
    """The others become empty messages that say why."""
    parents = [as_key(at(item, layout.parent or (usual,))) for item in items]
    own = next((key for key in items[-1] if plain_name(key) in MESSAGE_ID), "")
    places = {as_key(at(item, layout.message_id or (own,))): place for place, item in enumerate(items)}
    # Where only some messages name a parent, they quote it.
    if len(set(parents)) == len(parents) or len(places) < len(items) or None in parents[1:]:
        return items
    if layout.parent is None:
        raise AmbiguityError(
            f"has turns that branch: several have the same {usual!r}, as regenerated replies do. Set "
            f"{setting('fields.turns', dotted(layout.turns))} and {setting('fields.parent', usual)} to "
            f"follow the last branch. To read them all in a row, set {setting('ignore', [usual])}."
            if layout.turns
            else f"has turns that branch by {usual!r}. Choose a branch with `reader: FILE:FUNCTION`."
        )
    kept, place = set[int](), len(items) - 1
    while place not in kept:
        kept.add(place)
        place = places.get(parents[place], place)
    return [item if place in kept else item | {"discarded": True} for place, item in enumerate(items)]
