"""Turns as the messages that chat templates take."""

import json
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from turnmill.core.arrays import Ints, offsets_of, ranges, values, whole
from turnmill.core.blocks import Conversations, Kind, Role, labels
from turnmill.episodes.views import VIEW, take_views
from turnmill.episodes.windows import Windows

Message = dict[str, Any]


def _calls_type(arguments: pa.DataType) -> pa.DataType:
    function = pa.struct([("name", pa.string()), ("arguments", arguments)])
    call = pa.struct([("id", pa.string()), ("type", pa.string()), ("function", function)])
    return list_of(call)


def list_of(kind: pa.DataType) -> pa.DataType:
    """A list type with the name that Parquet gives to its items."""
    return pa.list_(pa.field("element", kind))


# Arguments differ from tool to tool, so no struct fits them all. `datasets` decodes JSON columns to objects.
_CALLS = _calls_type(pa.json_())
MESSAGE = pa.struct(
    [
        ("role", pa.string()),
        ("content", pa.string()),
        ("name", pa.string()),
        ("reasoning_content", pa.string()),
        ("tool_calls", _CALLS),
        ("tool_call_id", pa.string()),
    ]
)
_ROLES = [role.name.lower() for role in Role]
_ROLE_VIEWS = pa.array(_ROLES, VIEW)


def message_table(block: Conversations) -> pa.Table:
    """A message for each turn, and last an empty one from the user. Unused columns are left out."""
    roles = np.append(_roles(block), np.int8(Role.USER))
    optional = {"name": "name", "reasoning_content": "reasoning", "tool_call_id": "call_id"}
    columns = {key: whole(block.turns[name]) for key, name in optional.items()}
    columns["tool_calls"] = _tool_calls(whole(block.turns["calls"]))
    used = {
        key: pa.concat_arrays([column.cast(MESSAGE[key].type), pa.nulls(1, MESSAGE[key].type)])
        for key, column in columns.items()
        if column.null_count < len(column)
    }
    content = pa.concat_arrays([whole(block.turns["text"]), pa.array([""])])
    return pa.table({"role": roles, "content": content, **used})


def message_indices(windows: Windows, blank: int | None, *, with_targets: bool = False) -> tuple[Ints, Ints]:
    """The messages of all the contexts end to end, and where each context starts among them.

    Templates refuse an empty prompt, so a bare statement answers the `blank` message, if there is one.
    """
    start, lead, first, target = windows
    is_bare = (target == start) & (blank is not None)
    starts = np.column_stack([np.where(is_bare, blank or 0, start), first]).ravel()
    sizes = np.column_stack([lead - start + is_bare, target + with_targets - first])
    return ranges(starts, sizes.ravel()), offsets_of(sizes.sum(axis=1))


def message_lists(messages: pa.Table, indices: Ints, offsets: Ints, *, shared: bool) -> pa.Array:
    """Lists of these messages of a `message_table`. With `shared`, each distinct string is held once.

    Otherwise some are views, which `plain_table` makes ordinary.
    """
    roles = values(messages["role"])[indices]
    columns = {"role": labels(roles, _ROLES) if shared else take_views(_ROLE_VIEWS, roles)}
    for name in messages.column_names[1:]:
        column = whole(messages[name])
        if column.type == VIEW:
            columns[name] = take_views(column, indices)
        else:
            columns[name] = (
                _shared(column, indices) if shared and column.type == pa.string() else column.take(indices)
            )
    parts = [
        columns[each.name] if each.name in columns else pa.nulls(len(indices), each.type) for each in MESSAGE
    ]
    items = pa.StructArray.from_arrays(parts, MESSAGE.names)
    return pa.ListArray.from_arrays(offsets.astype(np.int32), items, list_of(items.type))


def for_template(message: Message) -> Message:
    """A message from a table, as templates expect it: with no null keys, and arguments as objects."""
    present = {key: value for key, value in message.items() if value is not None}
    if calls := present.get("tool_calls"):
        present["tool_calls"] = [call | {"function": _decoded(call["function"])} for call in calls]
    return present


def _decoded(function: dict[str, str]) -> dict[str, Any]:
    return {"name": function["name"], "arguments": json.loads(function["arguments"])}


def _roles(block: Conversations) -> Ints:
    """Pairs and statements need no speakers: their last turn is the assistant's, and others the user's."""
    role = block.per_turn("role")
    if role.all():
        return role
    is_last = block.position == block.per_conversation("size")[block.owner] - 1
    answers = is_last & (block.per_conversation("kind") != Kind.DIALOGUE)[block.owner]
    return np.where(role != Role.UNKNOWN, role, np.where(answers, Role.ASSISTANT, Role.USER)).astype(np.int8)


def _tool_calls(calls: pa.Array) -> pa.Array:
    if calls.null_count == len(calls):
        return calls
    listed = [each and [*map(_tool_call, msgspec.json.decode(each))] for each in calls.to_pylist()]
    return pa.array(listed, _calls_type(pa.string()))


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = {"name": call["name"], "arguments": msgspec.json.encode(call["arguments"]).decode()}
    return {"id": call["id"], "type": "function", "function": function}


def _shared(strings: pa.Array, indices: Ints) -> pa.Array:
    """`strings.take(indices)` as a dictionary of distinct, used strings, which Parquet stores as it is."""
    first = indices.min()
    used = np.zeros(indices.max() + 1 - first, np.bool_)
    places = indices - first
    used[places] = True
    distinct = strings[first : first + len(used)].filter(used).dictionary_encode()
    return distinct.take((np.cumsum(used, dtype=np.int32) - 1)[places])
