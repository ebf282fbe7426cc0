"""A Discord channel, as DiscordChatExporter writes it in JSON or as Discord's API lists its messages."""

import re
from collections.abc import Iterator

from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.presets.preset import FilePreset, Found, LeftOut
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
from turnmill.reading.problems import RecordError
from turnmill.reading.values import as_key, at

# A message, a reply, and the answers to the two kinds of command. Discord writes all other types itself.
_SAID = ("Default", "Reply", "ChatInputCommand", "ContextMenuCommand", "0", "19", "20", "23", None)
_MENTION = re.compile(r"<@!?(\d+)>")
_EMOJI = re.compile(r"<a?(:\w+:)\d+>")


def _fits(stored: ShardFile) -> bool:
    head = json_head(stored, "guild") or json_head(stored, "channel_id")
    if isinstance(head, dict):
        return {"guild", "channel", "messages"} <= head.keys()
    first = first_object(head)
    return {"channel_id", "timestamp", "content"} <= first.keys() and "username" in object_in(
        first.get("author")
    )


def _read(stored: ShardFile) -> Iterator[tuple[int, Found | RecordError]]:
    head = json_head(stored, "guild")
    channel = as_key(at(head, ("channel", "id"))) or stored.shard.name
    return read_channel(json_items(stored, ("messages",) if isinstance(head, dict) else ()), channel, _post)


def _post(message: Object) -> Post:
    author = object_in(message.get("author"))
    names = {as_key(at(each, ("id",))): _name(object_in(each)) for each in list_in(message.get("mentions"))}
    text = _MENTION.sub(
        lambda found: f"@{names.get(found[1]) or found[1]}", string_in(message.get("content"))
    )
    return Post(
        time=microseconds(message.get("timestamp")),
        speaker=_name(author),
        text=(_EMOJI.sub(r"\1", text) or LeftOut.ATTACHMENT)
        if as_key(message.get("type")) in _SAID
        else LeftOut.NOTICE,
        channel=as_key(message.get("channel_id")),
        has_media=bool(message.get("attachments")),
        is_bot=bool(filled(author, "isBot", "bot")),
    )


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
