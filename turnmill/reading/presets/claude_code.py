"""Claude Code's session files: a line for each part of a message, linked to the line before it."""

import re
from typing import Any

from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.presets.preset import FilePreset, LeftOut, Message, Numbered
from turnmill.reading.presets.shared.api_messages import add_parts, text_in
from turnmill.reading.presets.shared.assisted import MEDIA, branch_to, chat_until_media
from turnmill.reading.presets.shared.fields import Object, list_in, object_in
from turnmill.reading.presets.shared.files import json_lines
from turnmill.reading.problems import RecordError
from turnmill.reading.values import as_key, at

_LINES_JUDGED = 200
# What the program writes in the user's name.
_NOTICE = re.compile(
    r"\s*(<(local-)?command-|<bash-|<system-reminder>.*</system-reminder>\s*$|\[Request interrupted)",
    re.DOTALL,
)


def _fits(file: ShardFile) -> bool:
    """Summaries and snapshots may come before the first message."""
    lines = file.head.splitlines()[:_LINES_JUDGED] if b'"parentUuid"' in file.head else ()
    records = (object_in(line.decode(errors="replace")) for line in lines)
    return any({"parentUuid", "sessionId", "uuid"} <= record.keys() for record in records)


def _read(file: ShardFile) -> Numbered:
    """A conversation for each line with no parent: the first, that after a compaction, and a subagent's."""
    trees: dict[int, list[Object]] = {}
    roots: dict[str | None, int] = {}
    for number, line in json_lines(file):
        if isinstance(line, RecordError):
            yield number, line
        elif (key := as_key(at(line, ("uuid",)))) is None or key in roots:
            yield number, [LeftOut.NOTICE]
        else:
            roots[key] = roots.get(as_key(line.get("parentUuid")), number)
            trees.setdefault(roots[key], []).append(line)
    for number, lines in trees.items():
        session = as_key(lines[0].get("sessionId"))
        yield number, chat_until_media(_said(lines), session, family=session)


def _said(lines: list[Object]) -> list[Message | LeftOut]:
    kept = _kept_lines(lines)
    left_out, messages = [LeftOut.OTHER_BRANCH] * (len(lines) - len(kept)), list[Message]()
    for line in kept:
        message = object_in(line.get("message"))
        content = message.get("content")
        if line.get("isApiErrorMessage") or message.get("model") == "<synthetic>":
            left_out.append(LeftOut.FAILED)
        elif line.get("type") == "assistant":
            add_parts(messages, "assistant", content)
            messages[-1]["weight"] = int(message.get("stop_reason") != "max_tokens")
        elif line.get("type") != "user" or line.get("isMeta") or _NOTICE.match(text_in(content)):
            left_out.append(LeftOut.NOTICE)
        else:
            messages.append(MEDIA if _has_image(content) else {"role": "user", "content": content})
    return [*messages, *left_out]


def _kept_lines(lines: list[Object]) -> list[Object]:
    """The branch of the last message. Parallel calls and their results hang off it."""
    leaf = next((as_key(line["uuid"]) for line in reversed(lines) if line.get("message")), None)
    branch = branch_to(leaf, {as_key(line["uuid"]): line for line in lines}, "parentUuid")
    replies = {as_key(at(line, ("message", "id"))) for line in branch.values()} - {None}
    calls: set[str | None] = set()
    kept = []
    for line in lines:
        parts = list_in(at(line, ("message", "content")))
        answers = any(as_key(at(part, ("tool_use_id",))) in calls for part in parts)
        if as_key(line["uuid"]) in branch or as_key(at(line, ("message", "id"))) in replies or answers:
            kept.append(line)
            calls |= {as_key(at(part, ("id",))) for part in parts} - {None}
    return kept


def _has_image(content: Any) -> bool:
    parts = content if isinstance(content, list) else []
    return any(
        at(part, ("type",)) in ("image", "document") or _has_image(at(part, ("content",))) for part in parts
    )


PRESET = FilePreset(
    name="claude_code",
    title="a Claude Code session",
    fits=_fits,
    read=_read,
    side_files=re.compile(r"(^|/)(tool-results/|memory/|sessions-index\.json$)|\.meta\.json$"),
)
