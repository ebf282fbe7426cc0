"""A Discord channel, as DiscordChatExporter writes it in JSON or as Discord's API lists its messages."""

import re
from datetime import UTC, datetime
from functools import partial

from turnmill.reading.presets.preset import FilePreset, LeftOut, Numbered, Object, ShardFile
from turnmill.reading.presets.shared.files import json_head, json_items
from turnmill.reading.presets.shared.group_chats import Post, read_channel

# A message, a reply, and the answers to the two kinds of command. Discord writes all other types itself.
_SAID = ("Default", "Reply", "ChatInputCommand", "ContextMenuCommand", "0", "19", "20", "23", None)
_NAMES = ("name", "username", "id")
_THREAD_STARTER, _SOURCE_DELETED = "21", 8
# A user, a role or a channel; an emoji; a command; a time.
_MARKUP = re.compile(r"<(?:([@#])[!&]?(\d+)|a?(:\w+:)\d+|(/[\w -]+):\d+|t:(\d{1,10})(?::\w)?)>")


def _fits(file: ShardFile) -> bool:
    first = json_head(file, "channel_id").first("[]")
    is_listed = {"channel_id", "timestamp", "content"} <= first.keys() and first.key("author.username")
    return bool(is_listed) or {"guild", "channel", "messages"} <= json_head(file, "guild").keys()


def _read(file: ShardFile) -> Numbered:
    head = json_head(file, "guild")
    messages = json_items(file, ("messages",) if head and "[]" not in head else ())
    return read_channel(messages, head.key("channel.id") or file.shard.name, _post)


def _post(message: Object) -> Post:
    channel = message.key("channel_id")
    if message.key("type") == _THREAD_STARTER:  # which points to the message that the thread is about
        message = message.object("referenced_message") or message
    author, named = (
        message.object("author"),
        message.objects("mentions") + message.objects("mention_channels"),
    )
    names = {each.key("id"): each.key(*_NAMES) for each in named}
    text: str | LeftOut = _MARKUP.sub(partial(_shown, names), message.text("content"))
    if isinstance(flags := message.get("flags"), int) and flags & _SOURCE_DELETED:
        text = LeftOut.DELETED
    elif message.key("type") not in _SAID:
        text = LeftOut.NOTICE
    return Post(
        time=message.time("timestamp"),
        speaker=author.key(*_NAMES),
        text=text or LeftOut.ATTACHMENT,
        channel=channel,
        has_media=bool(message.get("attachments")),
        is_bot=bool(author.value("isBot", "bot")),
    )


def _shown(names: dict[str | None, str | None], found: re.Match[str]) -> str:
    sign, key, emoji, command, time = found.groups()
    if time:
        return f"{datetime.fromtimestamp(int(time), UTC):%Y-%m-%d %H:%M} UTC"
    return emoji or command or f"{sign}{names.get(key) or key}"


PRESET = FilePreset("discord", "a Discord export", _fits, _read, side_files="_Files/", gives="rows")
