"""Claude Code's session files: a line for each part of a message, linked to the line before it."""

import re
from collections.abc import Iterator

from turnmill.reading.presets.preset import FilePreset, Found, LeftOut, Message, Numbered, Object, ShardFile
from turnmill.reading.presets.shared.api_messages import add_parts, text_in
from turnmill.reading.presets.shared.assisted import MEDIA, branch_to, chat_until_media
from turnmill.reading.presets.shared.fields import object_in
from turnmill.reading.presets.shared.files import json_lines
from turnmill.reading.problems import RecordError

_LINES_JUDGED = 200
# What the program writes in the user's name.
_NOTICE = re.compile(
    r"(?s)\s*(<(local-)?command-|<bash-|<system-reminder>.*</system-reminder>\s*$|\[Request interrupted)"
)
_SIDE_FILES = r"(^|/)(tool-results/|memory/|sessions-index\.json$)|\.meta\.json$"


def _fits(file: ShardFile) -> bool:
    """Summaries and snapshots may come before the first message."""
    lines = file.head.splitlines()[:_LINES_JUDGED] if b'"parentUuid"' in file.head else ()
    records = (object_in(line.decode(errors="replace")) for line in lines)
    return any({"parentUuid", "sessionId", "uuid"} <= record.keys() for record in records)


def _read(file: ShardFile) -> Numbered:
    """A conversation for each line with no parent: the first, that after a compaction, and a subagent's."""
    trees: dict[int, dict[str, Object]] = {}
    roots: dict[str | None, int] = {}
    for number, record in json_lines(file):
        line = object_in(record)
        if (key := line.key("uuid")) is None or key in roots:
            yield number, record if isinstance(record, RecordError) else [LeftOut.NOTICE]
        else:
            roots[key] = roots.get(line.key("parentUuid"), number)
            trees.setdefault(roots[key], {})[key] = line
    yield from ((number, _read_tree(lines)) for number, lines in trees.items())


def _read_tree(lines: dict[str, Object]) -> Found:
    kept, messages = [*_kept_lines(lines)], list[Message]()
    yield from [LeftOut.OTHER_BRANCH] * (len(lines) - len(kept))
    for line in kept:
        message = line.object("message")
        content = message.get("content")
        if line.get("isApiErrorMessage") or message.get("model") == "<synthetic>":
            yield LeftOut.FAILED
        elif line.get("type") == "assistant":
            add_parts(messages, "assistant", content)
            messages[-1]["weight"] = int(message.get("stop_reason") != "max_tokens")
        elif line.get("type") != "user" or line.get("isMeta") or _NOTICE.match(text_in(content)):
            yield LeftOut.NOTICE
        else:
            messages.append(MEDIA if _has_image(message) else {"role": "user", "content": content})
    session = next(iter(lines.values())).key("sessionId")
    yield from chat_until_media(messages, session, family=session)


def _kept_lines(lines: dict[str, Object]) -> Iterator[Object]:
    """The branch of the last message. Parallel calls and their results hang off it."""
    leaf = next((key for key in reversed(lines) if lines[key].get("message")), None)
    branch = branch_to(leaf, lines, "parentUuid")
    replies, calls = {line.key("message.id") for line in branch.values()} - {None}, set[str | None]()
    for key, line in lines.items():
        parts = line.objects("message.content")
        answers = any(part.key("tool_use_id") in calls for part in parts)
        if key in branch or line.key("message.id") in replies or answers:
            calls |= {part.key("id") for part in parts} - {None}
            yield line


def _has_image(holder: Object) -> bool:
    parts = holder.objects("content") if isinstance(holder.get("content"), list) else ()
    return any(part.get("type") in ("image", "document") or _has_image(part) for part in parts)


PRESET = FilePreset("claude_code", "a Claude Code session", _fits, _read, _SIDE_FILES)
