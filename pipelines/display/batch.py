"""The episodes of one step, for people."""

from itertools import groupby
from operator import itemgetter
from typing import Any

from rich.table import Column, Table

from turnmill.core.terminal import console, excerpt, say
from turnmill.exposure.report.wording import counted

_SHOWN = 120


def print_batch(heading: str, episodes: list[dict[str, Any]], slots: list[int]) -> None:
    """Each conversation's episodes under its name, which is never folded, so that it can be copied."""
    say(heading)
    places = [
        (slot, each["source"], each["conversation_id"]) for slot, each in zip(slots, episodes, strict=True)
    ]
    for (slot, source, conversation), own in groupby(zip(places, episodes, strict=True), key=itemgetter(0)):
        listed = [episode for _, episode in own]
        named = f", conversation {excerpt(conversation, _SHOWN)}" if conversation else ""
        say("")
        say(f"Slot {slot}{' (padding)' * listed[0]['is_padding']}: source {source}{named}")
        lines = Table.grid(Column(min_width=17), Column(overflow="fold"), padding=(0, 2))
        for episode in listed:
            context, continuation = _sides(episode)
            ending = "…" * (len(context) > _SHOWN) + excerpt(context[-_SHOWN:], _SHOWN)
            tokens = (
                f"  {counted(episode['tokens'], 'token')}" if isinstance(episode.get("tokens"), int) else ""
            )
            lines.add_row(f"  episode {episode['episode_id']}", ending)
            lines.add_row(tokens, f"→ {excerpt(continuation, _SHOWN)}")
        console().print(lines)


def _sides(row: dict[str, Any]) -> tuple[str, str]:
    if "context" in row:
        return row["context"] or "", row["continuation"]
    prompt, completion = ("\n".join(map(_message, row[side])) for side in ("prompt", "completion"))
    return prompt, completion


def _message(message: dict[str, Any]) -> str:
    called = (call["function"] for call in message["tool_calls"] or ())
    parts = (message["content"], *(f"{each['name']}({each['arguments']})" for each in called))
    return f"{message['role']}: {' '.join(filter(None, parts))}"
