"""ShareGPT as LLaMA-Factory writes it: one string has a turn's words and calls, and one all their results."""

import re
from typing import Any

from turnmill.reading.names import plain_name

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
