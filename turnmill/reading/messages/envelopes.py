"""Texts that are not a reply, but what an API wrapped around one."""

import re
from collections.abc import Sequence
from typing import Any

from turnmill.reading.messages import harmony
from turnmill.reading.names import plain_name
from turnmill.reading.problems import Reason, RecordError, setting
from turnmill.reading.values import at, first_of, path_of, unpacked

_IN_RESPONSES = (
    *("choices.1.message", "choices.1.finish_reason", "candidates.1.content"),
    *("finish_reason", "stop_reason", "error.message", "request_id", "requestId"),
)
_TELLING_KEYS = "role|type|choices|candidates|usage|finish_reason|stop_reason|error|request_id|requestId"
WRAPPED_STARTS = ("[", "{", "<|")
# For Arrow too, which need show Python only the texts that look like this.
MAY_BE_WRAPPED = rf"""(?s)^\[?\s*\{{.*["']({_TELLING_KEYS})["']\s*:|^(<\|start\|>assistant)?<\|channel\|>"""
_MAY_BE_WRAPPED = re.compile(MAY_BE_WRAPPED)


def is_wrapped(text: str) -> bool:
    return text.startswith(WRAPPED_STARTS) and bool(_MAY_BE_WRAPPED.match(text))


def unwrapped(content: Any, name: str, ignored: Sequence[str]) -> Any:
    """The parts in a text that is the JSON of a message or of its parts. Any other JSON is the reply."""
    if not isinstance(content, str) or not is_wrapped(content):
        return content
    if plain_name(name) in map(plain_name, ignored):
        return content
    if content.startswith("<|"):
        return harmony.parts_in(content) or content
    value = unpacked(content)
    first = value[0] if isinstance(value, list) and value else value
    if at(first, ("role",)) in ("assistant", "model") and value in (first, [first]):
        parts = first_of(first, ("content", "parts")) or []
        calls = [{"type": "tool_call", "value": first["tool_calls"]}] if first.get("tool_calls") else []
        if parts or calls:
            return (parts if isinstance(parts, list) else [{"text": parts}]) + calls
    if isinstance(value, list) and all(_is_part(each) for each in value):
        return value
    usage = at(first, ("usage",))
    has_usage = isinstance(usage, dict) and any("token" in key.lower() for key in usage)
    is_completion = at(first, ("object",)) == "text_completion"
    if has_usage or is_completion or any(at(first, path_of(name)) for name in _IN_RESPONSES):
        raise RecordError(
            Reason.WRONG_TYPE,
            f"{name!r} holds an API's response. Take the reply out with `reader: FILE:FUNCTION`, or set "
            f"{setting('ignore', [name])} to train on the JSON.",
        )
    return content


def _is_part(value: Any) -> bool:
    """Strictly, since a reply may be a list of objects that have a type of their own."""
    kind = at(value, ("type",))
    if kind in ("text", "input_text", "output_text"):
        return {"text"} <= {*value} <= {"type", "text", "annotations"}
    return kind in ("image_url", "tool_use", "tool_result", "thinking")
