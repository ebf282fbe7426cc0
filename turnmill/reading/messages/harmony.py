"""OpenAI's Harmony, in which a reply is several messages, each with a channel and perhaps a recipient."""

import re
from typing import Any

_CHANNEL = re.compile(r"(?s)<\|channel\|>(\w+)(.*?)<\|message\|>(.*?)(?=<\|(?:end|return|call|start)\|>|\Z)")


def parts_in(text: str) -> list[dict[str, Any]]:
    """Of a reply that its server returned with the tokens in it."""
    parts = []
    for channel, header, said in _CHANNEL.findall(text):
        call = call_to(header.partition("to=")[2].partition("<")[0].strip(), said)
        parts.append(call or {"type": "reasoning" if channel == "analysis" else "text", "text": said})
    return parts


def call_to(recipient: Any, content: Any) -> dict[str, Any] | None:
    if not isinstance(recipient, str) or not recipient.startswith("functions."):
        return None
    return {"type": "tool_call", "name": recipient.removeprefix("functions."), "arguments": content}
