"""Slack's export, with a folder for each channel and a file for each day, and pages of its history API.

A thread is one conversation, whichever files it lies in. So is the rest of a channel's day.
"""

import posixpath
import re
from collections.abc import Callable
from functools import cache, lru_cache, partial

from turnmill.reading.presets.preset import FilePreset, LeftOut, Numbered, Object, ShardFile
from turnmill.reading.presets.shared.fields import object_in
from turnmill.reading.presets.shared.files import json_head, json_items, json_lines
from turnmill.reading.presets.shared.group_chats import Post, read_channel
from turnmill.reading.shards import Shard
from turnmill.storage.files import FileInfo, Files

_SAID = (None, "thread_broadcast", "reply_broadcast", "me_message", "file_share", "bot_message")
_DELETED = ("tombstone", "message_deleted")
_DAY = re.compile(r"\d{4}-\d\d-\d\d\.json")
_MARKUP = re.compile(r"<([@#!]|(?=[a-z]+:))([^<>|]*)(?:\|([^<>]*))?>|&(amp|lt|gt);")
_ESCAPES = {"amp": "&", "lt": "<", "gt": ">"}
_SIDE_FILES = (
    r"(^|/)((users|org_users|channels|groups|dms|mpims|integration_logs|canvases|lists|content_flags"
    r"|file_conversations|huddle_transcripts|canvas_in_the_conversation)\.json$|__uploads/)"
    r"|./attachments/(?!\d{4}-\d\d-\d\d\.json)"
)


def _fits(file: ShardFile) -> bool:
    head = json_head(file, "ts")
    first = head.first("messages", "[]") or head
    is_signed = not first.keys().isdisjoint(("user", "bot_id", "subtype"))
    return is_signed and first.get("type") == "message" and "ts" in first


def _read(file: ShardFile) -> Numbered:
    head, name = json_head(file, "ts"), file.shard.name.partition(".json")[0]
    path = ("messages",) if "messages" in head else ()
    messages = json_items(file, path) if path or "[]" in head or not head else json_lines(file)
    return read_channel(messages, name, partial(_post, name, cache(partial(_names, file))))


def _post(name: str, names: Callable[[], dict[str, str]], message: Object) -> Post:
    subtype, thread, channel = map(message.key, ("subtype", "thread_ts", "channel"))
    thread = thread or (message.key("ts") if message.value("reply_count", "replies") else None)
    text: str | LeftOut = _MARKUP.sub(partial(_shown, names), message.text("text"))
    # Outside a thread, an integration's message is an alert and no part of the talk.
    is_alert = (subtype == "bot_message" and not thread) or message.get("user") == "USLACKBOT"
    if subtype in _DELETED:
        text = LeftOut.DELETED
    elif subtype not in _SAID or is_alert:
        text = LeftOut.NOTICE
    return Post(
        time=message.time("ts"),
        speaker=message.key("user", "username", "bot_id"),
        text=text or LeftOut.ATTACHMENT,
        thread=thread and posixpath.join(posixpath.dirname(name), thread),
        channel=channel and f"{name}/{channel}",
        has_media=bool(message.value("files", "file")),
        is_bot=bool(message.get("bot_id")),
    )


def _shown(names: Callable[[], dict[str, str]], found: re.Match[str]) -> str:
    """A mention, a link or an escaped sign as Slack shows it."""
    sign, target, label, escape = found.groups()
    if escape:
        return _ESCAPES[escape]
    if sign == "@":
        return "@" + (label or names().get(target, target))
    if sign:
        return "#" + (label or target) if sign == "#" else label or "@" + target
    shown = label if label and target.endswith(label) else f"{label} ({target})" if label else target
    return shown.replace("&amp;", "&")


def _names(file: ShardFile) -> dict[str, str]:
    """The members, where the source is a whole export."""
    if not _DAY.match(posixpath.basename(file.shard.name)) or "/" not in file.shard.name:
        return {}
    path = posixpath.join(posixpath.dirname(posixpath.dirname(file.shard.path)), "users.json")
    info = file.files.stat(path)
    return _members(info, file.files) if info else {}


@lru_cache(maxsize=1)
def _members(info: FileInfo, files: Files) -> dict[str, str]:
    file = ShardFile(Shard(info.path, "users.json", info.size, info.modified), files, "utf-8")
    users = (object_in(user) for _, user in json_items(file, ()))
    names = ("profile.display_name", "profile.real_name", "real_name", "name", "id")
    return {str(user.get("id")): str(user.value(*names)) for user in users}


PRESET = FilePreset("slack", "a Slack export", _fits, _read, _SIDE_FILES, gives="rows")
