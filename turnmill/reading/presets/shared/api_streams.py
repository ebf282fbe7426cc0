"""Putting a streamed response together: each chunk says which part of the reply grows, and by what."""

import re
from collections.abc import Iterator
from typing import Any

from turnmill.reading.presets.shared.fields import Object, object_in

FINISHES = ("finish_reason", "stop_reason", "finishReason", "stopReason", "done_reason")
# Server-sent events, which may start with comments, or Ollama's JSON Lines.
_OPENS = re.compile(r'(:.*\s+)*+(data: ?\{|event: )|\{(?>.*"done": ?false).*\n\{')
_Part = dict[str, Any]
_GROWING = ("text", "thinking", "arguments", "input")


def is_chunk(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    if isinstance(item.get("done"), bool):  # Ollama's
        return isinstance(item.get("message"), dict) or isinstance(item.get("response"), str)
    is_event = str(item.get("type")).startswith(("message_start", "response."))
    return is_event or "choices" in item or "candidates" in item or "messageStart" in item


def chunks_in(body: str) -> list[Object]:
    """There are none in a text that is no stream."""
    lines = body.split("\n") if _OPENS.match(body) else ()
    return [chunk for line in lines if (chunk := object_in(line.removeprefix("data:")))]


def assembled(items: list[Any]) -> Object:
    """The assistant's message with its finish reason. The parts keep their vendor's spelling."""
    chunks = [object_in(item) for item in items]
    if any(chunk.get("error") or any(key.endswith("Exception") for key in chunk) for chunk in chunks):
        return Object(status="failed")
    if str(chunks[0].get("type")).startswith("response."):  # the last event of these has it all
        last = chunks[-1].object("response")
        return last if last.get("output") else Object(output=[], status="incomplete")
    chunks = [_first_choice(chunk) for chunk in chunks]
    parts: dict[Any, _Part] = {}
    for place, piece in _pieces(chunks):
        parts[place] = _grown(parts.get(place, {}), piece)
    endings = (chunk | chunk.object("delta", "messageStop") for chunk in reversed(chunks))
    finishes = ({key: ending[key]} for ending in endings for key in FINISHES if ending.get(key))
    finish = next(finishes, {} if chunks[-1].get("done") else {"finish_reason": "incomplete"})
    return Object(finish, role="assistant", content=[part for part in parts.values() if part])


def _first_choice(chunk: Object) -> Object:
    return next((each for each in chunk.objects("choices", "candidates") if not each.get("index")), chunk)


def _pieces(chunks: list[Object]) -> Iterator[tuple[Any, _Part]]:
    """Each piece, after what tells its part from the others. A part that comes whole gets a new number."""
    number = 0
    for chunk in chunks:
        if block := chunk.object("contentBlockStart", "contentBlockDelta"):  # Bedrock
            yield block.key("contentBlockIndex"), block.object("start", "delta")
        elif str(chunk.get("type")).startswith("content_block"):  # Anthropic
            added = chunk.object("delta") | {"type": None, "input": chunk.text("delta.partial_json")}
            yield chunk.key("index"), chunk.object("content_block") or added
        elif isinstance(chunk.get("content"), dict):  # Gemini
            for part in chunk.objects("content.parts"):
                is_text = part.get("text") is not None
                yield (number, bool(part.get("thought"))) if is_text else (number := number + 1), part
        elif "type" not in chunk:  # OpenAI and Ollama
            delta = chunk.object("delta", "message") or chunk
            if thought := delta.text("reasoning_content", "reasoning", "thinking"):
                yield "thought", {"type": "reasoning", "text": thought}
            yield "text", {"text": delta.text("content", "refusal", "text", "response")}
            for call in delta.objects("tool_calls"):
                number += bool(call.key("function.name"))
                yield call.key("index") or number, call | {"type": "tool_call"}


def _grown(part: _Part, piece: _Part) -> _Part:
    grown = dict(part)
    for key, value in piece.items():
        if isinstance(value, dict) and isinstance(part.get(key), dict):
            grown[key] = _grown(part[key], value)
        elif key in _GROWING and isinstance(value, str) and isinstance(part.get(key), str):
            grown[key] += value
        elif value not in (None, ""):
            grown[key] = value
    return grown
