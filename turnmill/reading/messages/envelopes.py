"""Texts that hold more than a reply: an API's JSON around it, or a format's tokens within it."""

import re
from collections.abc import Sequence
from typing import Any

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
        return _harmony_parts(content) or content
    value = unpacked(content)
    first = value[0] if isinstance(value, list) and value else value
    is_langchain = at(first, ("type",)) == "ai" and "additional_kwargs" in first
    if (is_langchain or at(first, ("role",)) in ("assistant", "model")) and value in (first, [first]):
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
    """Whether a value is surely a message's part. A reply may also be a list of objects with a type."""
    kind = at(value, ("type",))
    if kind in ("text", "input_text", "output_text"):
        return {"text"} <= {*value} <= {"type", "text", "annotations"}
    return kind in ("image_url", "tool_use", "tool_result", "thinking")


# OpenAI's Harmony, in which a reply is several messages, each with a channel and perhaps a recipient.

_CHANNEL = re.compile(r"(?s)<\|channel\|>(\w+)(.*?)<\|message\|>(.*?)(?=<\|(?:end|return|call|start)\|>|\Z)")


def _harmony_parts(text: str) -> list[dict[str, Any]]:
    """The parts of a reply that its server returned with Harmony's tokens in it."""
    parts = []
    for channel, header, said in _CHANNEL.findall(text):
        call = harmony_call(header.partition("to=")[2].partition("<")[0].strip(), said)
        parts.append(call or {"type": "reasoning" if channel == "analysis" else "text", "text": said})
    return parts


def harmony_call(recipient: Any, content: Any) -> dict[str, Any] | None:
    if not isinstance(recipient, str) or not recipient.startswith("functions."):
        return None
    return {"type": "tool_call", "name": recipient.removeprefix("functions."), "arguments": content}


# ShareGPT as LLaMA-Factory writes it: one string has a turn's words and calls, and one all their results.

_TAGGED_CALL = re.compile(r"(?s)(?!\s*[{\[])(.*?)<tool_call>(.*)</tool_call>\s*")
_BETWEEN_RESULTS = "\n</tool_response>\n<tool_response>\n"
_OBSERVER = "observation"


def is_caller(speaker: str | None) -> bool:
    """Whether what this speaker says is a tool call in JSON."""
    return speaker is not None and plain_name(speaker) in ("functioncall", "toolcall")


def is_about_tools(speaker: str | None) -> bool:
    return speaker == _OBSERVER or is_caller(speaker)


def words_and_calls(content: Any) -> tuple[str, Any]:
    tagged = _TAGGED_CALL.fullmatch(content) if isinstance(content, str) else None
    return (tagged[1], tagged[2]) if tagged else ("", content)


def results_in(text: str, speaker: str | None) -> list[str]:
    return text.split(_BETWEEN_RESULTS) if speaker == _OBSERVER else [text]


def without_reasoning(content: Any, reasoning: str) -> Any:
    """A message may have it both in a field and in its text."""
    return (
        content.removeprefix(f"<think>\n{reasoning}\n</think>\n\n") if isinstance(content, str) else content
    )
