"""A Discord channel, as DiscordChatExporter writes it in JSON or as Discord's API lists its messages."""

import re
from datetime import UTC, datetime
from functools import partial

from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.presets.preset import FilePreset, LeftOut, Numbered
from turnmill.reading.presets.shared.fields import (
    Object,
    filled,
    first_object,
    list_in,
    microseconds,
    object_in,
    string_in,
)
from turnmill.reading.presets.shared.files import json_head, json_items
from turnmill.reading.presets.shared.group_chats import Post, read_channel
from turnmill.reading.values import as_key, at

# A message, a reply, and the answers to the two kinds of command. Discord writes all other types itself.
_SAID = ("Default", "Reply", "ChatInputCommand", "ContextMenuCommand", "0", "19", "20", "23", None)
_THREAD_STARTER, _SOURCE_DELETED = "21", 8
# A user, a role or a channel; an emoji; a command; a time.
_MARKUP = re.compile(r"<(?:([@#])[!&]?(\d+)|a?(:\w+:)\d+|(/[\w -]+):\d+|t:(\d{1,10})(?::\w)?)>")


def _fits(file: ShardFile) -> bool:
    head = json_head(file, "guild") or json_head(file, "channel_id")
    if isinstance(head, dict):
        return {"guild", "channel", "messages"} <= head.keys()
    first = first_object(head)
    return {"channel_id", "timestamp", "content"} <= first.keys() and bool(at(first, ("author", "username")))


def _read(file: ShardFile) -> Numbered:
    head = json_head(file, "guild")
    channel = as_key(at(head, ("channel", "id"))) or file.shard.name
    return read_channel(json_items(file, ("messages",) if isinstance(head, dict) else ()), channel, _post)


def _post(message: Object) -> Post:
    channel = as_key(message.get("channel_id"))
    if as_key(message.get("type")) == _THREAD_STARTER:  # which points to the message that the thread is about
        message = object_in(message.get("referenced_message")) or message
    author, flags = object_in(message.get("author")), message.get("flags")
    named = map(object_in, [*list_in(message.get("mentions")), *list_in(message.get("mention_channels"))])
    names = {as_key(each.get("id")): _name(each) for each in named}
    text: str | LeftOut = _MARKUP.sub(partial(_shown, names), string_in(message.get("content")))
    if isinstance(flags, int) and flags & _SOURCE_DELETED:
        text = LeftOut.DELETED
    elif as_key(message.get("type")) not in _SAID:
        text = LeftOut.NOTICE
    return Post(
        time=microseconds(message.get("timestamp")),
        speaker=_name(author),
        text=text or LeftOut.ATTACHMENT,
        channel=channel,
        has_media=bool(message.get("attachments")),
        is_bot=bool(filled(author, "isBot", "bot")),
    )


def _shown(names: dict[str | None, str | None], found: re.Match[str]) -> str:
    sign, key, emoji, command, time = found.groups()
    if time:
        return f"{datetime.fromtimestamp(int(time), UTC):%Y-%m-%d %H:%M} UTC"
    return emoji or command or f"{sign}{names.get(key) or key}"


def _name(user: Object) -> str | None:
    return as_key(filled(user, "name", "username", "id"))


PRESET = FilePreset(
    name="discord",
    title="a Discord export",
    gives="rows",
    fits=_fits,
    read=_read,
    side_files=re.compile("_Files/"),
)
