"""A thread of Messenger or Instagram in Meta's JSON download, or in its download of encrypted chats."""

import re
from collections.abc import Iterator
from contextlib import suppress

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
from turnmill.reading.problems import Reason, RecordError
from turnmill.reading.values import as_key, at

_EVENTS = ("Call", "Subscribe", "Unsubscribe", "Plan", "Payment", "placeholder")
# Nothing but their words marks these as Meta's own.
_NOTICES = (
    r"Liked a message",
    r"(.{1,60} r|R)eacted \S+ to your message",
    r"You are now connected on Messenger",
    r"Say hi to your new Facebook friend, .+",
    r"The (video )?(call|chat) ended",
    r"This poll is no longer available",
    r".{1,60}'s poll has multiple updates",
)
# These follow the sender's name, or `You`.
_ACTIONS = (
    r"sent (an attachment|a (link|photo|voice message|(live )?location))",
    r"(pinned|unpinned|unsent) a message",
    r"(joined|left|created|started) (the|an?) (group|(audio |video )?(call|chat))",
    r"missed (your|a) (video )?(call|chat)( (from|with) .+)?",
    r"(added|removed) .+ (to|from) the group",
    r"named the group .+",
    r"changed the (group photo|(chat )?theme.*)",
    r"(set|cleared) (the|your|his|her|their) (own )?(nickname|emoji|quick reaction).*",
    r"created a poll: .+|voted for .+ in the poll.*",
    r"waved at .+",
)
_NOTICE, _ACTION = re.compile(rf"({'|'.join(_NOTICES)})\.? ?"), re.compile(rf" ({'|'.join(_ACTIONS)})\.")
# Every thread's file ends in a number.
_SIDE_FILES = re.compile(
    r"(^|/)(photos|videos|audio|gifs|files|media|stickers_used|messages)/(?![^/]*_\d+\.json)[^/]+$"
    r"|(^|/)(autofill_information|secret_\w+|\w+_settings)\.json$"
)


def _fits(stored: ShardFile) -> bool:
    head = object_in(json_head(stored, "timestamp_ms") or json_head(stored, "threadName"))
    keys = first_object(head.get("messages")).keys()
    return {"sender_name", "timestamp_ms"} <= keys or ("threadName" in head and "senderName" in keys)


def _read(stored: ShardFile) -> Iterator[tuple[int, Found | RecordError]]:
    for number, thread in json_items(stored, None):
        if isinstance(thread, RecordError):
            yield number, thread
            continue
        if not isinstance(at(thread, ("messages",)), list):
            yield number, RecordError(Reason.MISSING_FIELD, "the thread has no list of 'messages'")
        messages = list(enumerate(list_in(at(thread, ("messages",))), 1))
        # A long thread is `message_1.json`, `message_2.json` and so on, each with its newest message first.
        name = re.sub(r"(?<=message)_\d+(?=\.json)", "", stored.shard.name) + (
            f"/{number}" if number > 1 else ""
        )
        oldest_first = messages if at(thread, ("threadName",)) else messages[::-1]
        yield from read_channel(oldest_first, as_key(at(thread, ("thread_path",))) or name, _post)


def _post(message: Object) -> Post:
    speaker = _mended(string_in(filled(message, "sender_name", "senderName")))
    text = _mended(string_in(message.get("content"))) or string_in(message.get("text"))
    if filled(message, "is_unsent", "isUnsent"):
        text = LeftOut.DELETED
    elif (
        message.get("type") in _EVENTS
        or "call_duration" in message
        or "users" in message
        or _is_notice(text, speaker)
    ):
        text = LeftOut.NOTICE
    time = microseconds(filled(message, "timestamp_ms", "timestamp"), per_unit=1000)
    return Post(time, speaker or None, text or LeftOut.ATTACHMENT)


def _is_notice(text: str, speaker: str) -> bool:
    subjects = ("You", speaker, speaker.partition(" ")[0])
    is_action = any(text.startswith(each) and _ACTION.fullmatch(text, len(each)) for each in subjects)
    return is_action or bool(_NOTICE.fullmatch(text))


def _mended(text: str) -> str:
    """Meta escapes each byte of UTF-8 as if it were a character."""
    with suppress(UnicodeError):
        return text.encode("latin-1").decode()
    return text


PRESET = FilePreset(
    name="messenger", title="a Messenger export", gives="rows", fits=_fits, read=_read, side_files=_SIDE_FILES
)
