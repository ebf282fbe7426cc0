"""Tool calls and definitions, from each vendor's shape to one."""

import re
from contextlib import suppress
from typing import Any

from turnmill.reading.problems import Reason, RecordError
from turnmill.reading.values import as_json, as_key, at, decode_json, first_of, unpacked

NAME_KEYS = ("function_name", "functionName", "toolName", "tool_name", "tool", "action", "name")
ARGUMENT_KEYS = (
    *("arguments", "input", "args", "parameters", "params"),
    *("tool_input", "toolInput", "tool_args", "action_input"),
)
ID_KEYS = ("call_id", "tool_use_id", "toolUseId", "tool_call_id", "toolCallId", "source_call_id", "id")
_LIKE_ARGUMENTS = re.compile(r"(?i)(args|arguments|params|parameters|inputs?|payload)(_?json)?$")
_IN_CALLS = frozenset((*ARGUMENT_KEYS, "input_schema"))
_NAMES = ("name", *NAME_KEYS, "function")
_DECLARATIONS = ("function_declarations", "functionDeclarations")


def calls_in(given: Any) -> list[dict[str, Any]]:
    """The calls in a list, a single object, or the JSON of either."""
    given = unpacked(given)
    return [_call(unpacked(each)) for each in (given if isinstance(given, list) else [given])]


def name_key(given: dict[str, Any]) -> str | None:
    """The key of the tool's name, if the object is shaped like a call or a definition."""
    if given.keys().isdisjoint(_IN_CALLS) or first_of(given, _IN_CALLS) is None:
        return None
    return next((key for key in (*NAME_KEYS, "function") if isinstance(given.get(key), str)), None)


def _call(given: Any) -> dict[str, Any]:
    inner = first_of(given, ("function", "custom")) if isinstance(given, dict) else None
    function = inner if isinstance(inner, dict) else given
    name = first_of(function, _NAMES) if isinstance(function, dict) else None
    if not isinstance(name, str):
        raise RecordError(Reason.BAD_CALL, "a tool call should be a JSON object with a name")
    if (arguments := first_of(function, ARGUMENT_KEYS)) is None:
        arguments = first_of(function, [*filter(_LIKE_ARGUMENTS.search, function)])
    return call_of(as_key(first_of(given, ID_KEYS)), name, arguments)


def call_of(call_id: str | None, name: str, arguments: Any) -> dict[str, Any]:
    parsed = {} if arguments in (None, "") else unpacked(arguments)
    return {"id": call_id, "name": name, "arguments": parsed if isinstance(parsed, dict) else arguments}


def decoded_arguments(arguments: Any) -> Any:
    """The object that the arguments spell, however often it was encoded as JSON. Any others as they are."""
    decoded = arguments
    with suppress(RecordError):
        while isinstance(decoded, str) and decoded.lstrip().startswith('"'):
            decoded = decode_json(decoded)
    decoded = unpacked(decoded)
    return decoded if isinstance(decoded, dict) else arguments


def tools_in(given: Any) -> str | None:
    """The JSON of a record's tool definitions, or None where it has none."""
    given = unpacked(given)
    if isinstance(given, str) and given.lstrip().startswith(("[", "{")):
        raise RecordError(Reason.BAD_CALL, "the record's tools are not valid JSON")
    listed = (unpacked(each) for each in (given if isinstance(given, list) else [given]))
    groups = (first_of(tool, _DECLARATIONS) or [tool] for tool in listed if isinstance(tool, dict))
    tools = [_definition(tool) for group in groups if isinstance(group, list) for tool in group if tool]
    tools = [tool for tool in tools if not at(tool, ("cachePoint",))]
    return as_json(tools) if tools else None


def _definition(tool: Any) -> Any:
    function = tool.get("function", tool.get("toolSpec", tool)) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        return tool  # one of a vendor's built-in tools
    renamed = {"parameters" if key == "input_schema" else key: value for key, value in function.items()}
    if at(renamed, ("inputSchema", "json")):
        renamed["parameters"] = renamed.pop("inputSchema")["json"]
    if "parameters" in renamed:
        renamed["parameters"] = unpacked(renamed["parameters"])
    usual = {key: renamed.pop(key) for key in ("name", "description", "parameters") if key in renamed}
    others = {key: value for key, value in renamed.items() if (key, value) != ("type", "function")}
    return {"type": "function", "function": usual | others}
