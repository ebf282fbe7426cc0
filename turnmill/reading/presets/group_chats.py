"""Slack, Discord and Messenger, whose channels run for years and have to be cut into conversations."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from turnmill.core.limits import MAX_CHAT_MESSAGES
from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.presets.preset import (
    FilePreset,
    Numbered,
    Object,
    Row,
    json_head,
    json_items,
    json_lines,
    object_in,
)
from turnmill.reading.problems import LeftOut, Reason, RecordError
from turnmill.reading.shards import Shard
from turnmill.storage.files import FileInfo, Files

# So that a pause near the start does not cut off a piece too short to be of use.
_SHORTEST_PIECE = 10


class Post(NamedTuple):
    time: int  # in microseconds
    speaker: str | None
    text: str | LeftOut
    thread: str | None = None  # a conversation of its own
    channel: str | None = None  # where the message names it, and its file may mix several
    has_media: bool = False
    is_bot: bool = False
    number: int = 0
    record: Any = None


def pieces_of(posts: Iterable[Post]) -> Iterator[tuple[list[Post], bool]]:
    """A long chat cut at its longest pauses, each piece with whether there was a cut."""
    held: list[Post] = []
    is_cut = False
    for post in posts:
        held.append(post)
        if len(held) > MAX_CHAT_MESSAGES:
            places = reversed(range(_SHORTEST_PIECE, len(held)))
            cut = max(places, key=lambda at: abs(held[at].time - held[at - 1].time))
            yield held[:cut], True
            held, is_cut = held[cut:], True
    if held:
        yield held, is_cut


def _read_channel(
    messages: Iterable[tuple[int, Any]], channel: str, post_of: Callable[[Object], Post]
) -> Numbered:
    """A row for each message, so that the files of one channel or thread come together."""
    errors: list[tuple[int, RecordError]] = []

    def posts() -> Iterator[Post]:
        for number, message in messages:
            try:
                if isinstance(message, RecordError):
                    raise message
                if not isinstance(message, dict):
                    raise RecordError(Reason.WRONG_TYPE, "a message is not an object")
                yield post_of(Object(message))._replace(number=number, record=message)
            except RecordError as error:
                errors.append((number, error))

    for piece, is_cut in pieces_of(posts()):
        blind = _answers_to_media(piece)
        for post in piece:
            name = post.thread or (post.channel or channel) + f"/{piece[0].time}" * is_cut
            said = LeftOut.AFTER_MEDIA if post.number in blind else post.text
            row = Row(id=name, order=post.time, speaker=post.speaker, content=said, record=post.record)
            yield post.number, [said if isinstance(said, LeftOut) else row]
    yield from errors


def _answers_to_media(posts: list[Post]) -> set[int]:
    """The numbers of what bots say straight after someone's image or file."""
    found: set[int] = set()
    follows_media: dict[str | None, bool] = {}
    for post in sorted(posts, key=lambda post: post.time):
        if post.is_bot and follows_media.get(post.thread):
            found.add(post.number)
        elif not post.is_bot and post.text is not LeftOut.NOTICE:
            follows_media[post.thread] = post.has_media
    return found


# Slack's export, with a folder for each channel and a file for each day, and pages of its history API. A
# thread is one conversation, whichever files it lies in. So is the rest of a channel's day.

_SLACK_SAID = (None, "thread_broadcast", "reply_broadcast", "me_message", "file_share", "bot_message")
_DELETED = ("tombstone", "message_deleted")
_DAY = re.compile(r"\d{4}-\d\d-\d\d\.json")
_SLACK_MARKUP = re.compile(r"<([@#!]|(?=[a-z]+:))([^<>|]*)(?:\|([^<>]*))?>|&(amp|lt|gt);")
_ESCAPES = {"amp": "&", "lt": "<", "gt": ">"}
_SLACK_SIDE_FILES = (
    r"(^|/)((users|org_users|channels|groups|dms|mpims|integration_logs|canvases|lists|content_flags"
    r"|file_conversations|huddle_transcripts|canvas_in_the_conversation)\.json$|__uploads/)"
    r"|./attachments/(?!\d{4}-\d\d-\d\d\.json)"
)


def _is_slack(file: ShardFile) -> bool:
    head = json_head(file, "ts")
    first = head.first("messages", "[]") or head
    is_signed = not first.keys().isdisjoint(("user", "bot_id", "subtype"))
    return is_signed and first.get("type") == "message" and "ts" in first


def _read_slack(file: ShardFile) -> Numbered:
    head, name = json_head(file, "ts"), file.shard.name.partition(".json")[0]
    path = ("messages",) if "messages" in head else ()
    messages = json_items(file, path) if path or "[]" in head or not head else json_lines(file)
    return _read_channel(messages, name, partial(_slack_post, name, cache(partial(_slack_names, file))))


def _slack_post(name: str, names: Callable[[], dict[str, str]], message: Object) -> Post:
    subtype, thread, channel = map(message.key, ("subtype", "thread_ts", "channel"))
    thread = thread or (message.key("ts") if message.value("reply_count", "replies") else None)
    text: str | LeftOut = _SLACK_MARKUP.sub(partial(_slack_markup_text, names), message.text("text"))
    # Outside a thread, an integration's message is an alert and no part of the talk.
    is_alert = (subtype == "bot_message" and not thread) or message.get("user") == "USLACKBOT"
    if subtype in _DELETED:
        text = LeftOut.DELETED
    elif subtype not in _SLACK_SAID or is_alert:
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


def _slack_markup_text(names: Callable[[], dict[str, str]], found: re.Match[str]) -> str:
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


def _slack_names(file: ShardFile) -> dict[str, str]:
    """The members' names by their ids, where the source is a whole export."""
    if not _DAY.match(posixpath.basename(file.shard.name)) or "/" not in file.shard.name:
        return {}
    path = posixpath.join(posixpath.dirname(posixpath.dirname(file.shard.path)), "users.json")
    info = file.files.stat(path)
    return _slack_members(info, file.files) if info else {}


@lru_cache(maxsize=1)
def _slack_members(info: FileInfo, files: Files) -> dict[str, str]:
    file = ShardFile(Shard(info.path, "users.json", info.size, info.modified), files, "utf-8")
    users = (object_in(user) for _, user in json_items(file, ()))
    names = ("profile.display_name", "profile.real_name", "real_name", "name", "id")
    return {str(user.get("id")): str(user.value(*names)) for user in users}


SLACK = FilePreset("slack", "a Slack export", _is_slack, _read_slack, _SLACK_SIDE_FILES, gives="rows")


# A Discord channel, as DiscordChatExporter writes it in JSON or as Discord's API lists its messages.

# A message, a reply, and the answers to the two kinds of command. Discord writes all other types itself.
_DISCORD_SAID = ("Default", "Reply", "ChatInputCommand", "ContextMenuCommand", "0", "19", "20", "23", None)
_DISCORD_NAMES = ("name", "username", "id")
_THREAD_STARTER, _SOURCE_DELETED = "21", 8
# A user, a role or a channel; an emoji; a command; a time.
_DISCORD_MARKUP = re.compile(r"<(?:([@#])[!&]?(\d+)|a?(:\w+:)\d+|(/[\w -]+):\d+|t:(\d{1,10})(?::\w)?)>")


def _is_discord(file: ShardFile) -> bool:
    first = json_head(file, "channel_id").first("[]")
    is_listed = {"channel_id", "timestamp", "content"} <= first.keys() and first.key("author.username")
    return bool(is_listed) or {"guild", "channel", "messages"} <= json_head(file, "guild").keys()


def _read_discord(file: ShardFile) -> Numbered:
    head = json_head(file, "guild")
    messages = json_items(file, ("messages",) if head and "[]" not in head else ())
    return _read_channel(messages, head.key("channel.id") or file.shard.name, _discord_post)


def _discord_post(message: Object) -> Post:
    channel = message.key("channel_id")
    if message.key("type") == _THREAD_STARTER:  # which points to the message that the thread is about
        message = message.object("referenced_message") or message
    author, named = (
        message.object("author"),
        message.objects("mentions") + message.objects("mention_channels"),
    )
    names = {each.key("id"): each.key(*_DISCORD_NAMES) for each in named}
    text: str | LeftOut = _DISCORD_MARKUP.sub(partial(_discord_markup_text, names), message.text("content"))
    if isinstance(flags := message.get("flags"), int) and flags & _SOURCE_DELETED:
        text = LeftOut.DELETED
    elif message.key("type") not in _DISCORD_SAID:
        text = LeftOut.NOTICE
    return Post(
        time=message.time("timestamp"),
        speaker=author.key(*_DISCORD_NAMES),
        text=text or LeftOut.ATTACHMENT,
        channel=channel,
        has_media=bool(message.get("attachments")),
        is_bot=bool(author.value("isBot", "bot")),
    )


def _discord_markup_text(names: dict[str | None, str | None], found: re.Match[str]) -> str:
    sign, key, emoji, command, time = found.groups()
    if time:
        return f"{datetime.fromtimestamp(int(time), UTC):%Y-%m-%d %H:%M} UTC"
    return emoji or command or f"{sign}{names.get(key) or key}"


DISCORD = FilePreset(
    "discord", "a Discord export", _is_discord, _read_discord, side_files="_Files/", gives="rows"
)


# A thread of Messenger or Instagram in Meta's JSON download, or in its download of encrypted chats.

_EVENTS = ("Call", "Subscribe", "Unsubscribe", "Plan", "Payment", "placeholder")
# Nothing but their words marks these as Meta's own.
_NOTICES = (
    r"Liked a message|A aimé un message|Curtiu uma mensagem",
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
# Meta writes in the account's language. These are what its notices are about, in German, French, Spanish,
# Portuguese, Italian, Dutch, Polish and Russian, so that their exact wording does not matter.
_TOPIC = re.compile(
    r"(?i)\b(groupe|grup|groep|групп|thème|th?ema\b|chat-?design|motyw|тему"
    "|anhang|pièce jointe|adjunto|anexo|allegato|bijlage|załącznik|вложени"
    "|spitzname|pseudo|apodo|apelido|soprannome|bijnaam|никнейм|umfrage|sondag|encuesta|enquete|ankiet|опрос"
    r"|(video)?(anruf|llamada|chiamata)|appel\b|chamada|oproep|połączeni|звонок)"
)
_MESSAGE = "messag|mensa[jg]e|nachricht|bericht|wiadomo|сообщени"
_REACTED = "r[eé]a(g|cted|ccion)|реаг"  # noqa: RUF001
_EMOJI = r"[^\w\x00-\u2100][^\w ]{0,15}"
_REACTION = re.compile(rf"(?i)(?=.*({_REACTED}))(?=.*({_MESSAGE}))(\S+ ){{1,6}}{_EMOJI}( \w+){{2,4}}\.? ?")
_LONGEST_REACTION = 120
# Every thread's file ends in a number.
_MESSENGER_SIDE_FILES = (
    r"(^|/)(photos|videos|audio|gifs|files|media|stickers_used|messages)/(?![^/]*_\d+\.json)[^/]+$"
    r"|(^|/)(autofill_information|secret_\w+|\w+_settings)\.json$"
)


def _is_messenger(file: ShardFile) -> bool:
    head = json_head(file, "timestamp_ms") or json_head(file, "threadName")
    keys = head.first("messages").keys()
    return {"sender_name", "timestamp_ms"} <= keys or ("threadName" in head and "senderName" in keys)


def _read_messenger(file: ShardFile) -> Numbered:
    for number, value in json_items(file, None):
        thread = object_in(value)
        if not isinstance(thread.get("messages"), list):
            missing = RecordError(Reason.MISSING_FIELD, "the thread has no list of 'messages'")
            yield number, value if isinstance(value, RecordError) else missing
        messages = list(enumerate(thread.array("messages"), 1))
        # A long thread is `message_1.json`, `message_2.json` and so on, each with its newest message first.
        name = re.sub(r"(?<=message)_\d+(?=\.json)", "", file.shard.name) + f"/{number}" * (number > 1)
        oldest_first = messages if thread.get("threadName") else messages[::-1]
        yield from _read_channel(oldest_first, thread.key("thread_path") or name, _messenger_post)


def _messenger_post(message: Object) -> Post:
    speaker = _mended(message.text("sender_name", "senderName"))
    text = _mended(message.text("content")) or message.text("text")
    is_event = message.get("type") in _EVENTS or "call_duration" in message or "users" in message
    if message.value("is_unsent", "isUnsent"):
        text = LeftOut.DELETED
    elif is_event or _is_notice(text, speaker, bool(message.get("share"))):
        text = LeftOut.NOTICE
    time = message.time("timestamp_ms", "timestamp", per_unit=1000)
    return Post(time, speaker or None, text or LeftOut.ATTACHMENT)


def _is_notice(text: str, speaker: str, shares: bool) -> bool:
    if _NOTICE.fullmatch(text) or (len(text) < _LONGEST_REACTION and _REACTION.fullmatch(text)):
        return True
    names = [each for each in ("You", speaker, speaker.partition(" ")[0]) if text.startswith(f"{each} ")]
    if any(_ACTION.fullmatch(text, len(each)) for each in names):
        return True
    # In other languages, it is one sentence that is about its own sender, or that stands for what was shared.
    is_sentence = text.endswith(".") and not re.search(r"[,.:!?\n]", text[:-1].removeprefix(speaker))
    return is_sentence and bool(({*names} - {"You"} or shares) and _TOPIC.search(text))


def _mended(text: str) -> str:
    """Meta escapes each byte of UTF-8 as if it were a character."""
    with suppress(UnicodeError):
        return text.encode("latin-1").decode()
    return text


MESSENGER = FilePreset(
    "messenger", "a Messenger export", _is_messenger, _read_messenger, _MESSENGER_SIDE_FILES, gives="rows"
)
