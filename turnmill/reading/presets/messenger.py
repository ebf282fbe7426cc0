"""A thread of Messenger or Instagram in Meta's JSON download, or in its download of encrypted chats."""

import re
from contextlib import suppress

from turnmill.reading.presets.preset import FilePreset, LeftOut, Numbered, Object, ShardFile
from turnmill.reading.presets.shared.fields import object_in
from turnmill.reading.presets.shared.files import json_head, json_items
from turnmill.reading.presets.shared.group_chats import Post, read_channel
from turnmill.reading.problems import Reason, RecordError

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
_SIDE_FILES = (
    r"(^|/)(photos|videos|audio|gifs|files|media|stickers_used|messages)/(?![^/]*_\d+\.json)[^/]+$"
    r"|(^|/)(autofill_information|secret_\w+|\w+_settings)\.json$"
)


def _fits(file: ShardFile) -> bool:
    head = json_head(file, "timestamp_ms") or json_head(file, "threadName")
    keys = head.first("messages").keys()
    return {"sender_name", "timestamp_ms"} <= keys or ("threadName" in head and "senderName" in keys)


def _read(file: ShardFile) -> Numbered:
    for number, value in json_items(file, None):
        thread = object_in(value)
        if not isinstance(thread.get("messages"), list):
            missing = RecordError(Reason.MISSING_FIELD, "the thread has no list of 'messages'")
            yield number, value if isinstance(value, RecordError) else missing
        messages = list(enumerate(thread.array("messages"), 1))
        # A long thread is `message_1.json`, `message_2.json` and so on, each with its newest message first.
        name = re.sub(r"(?<=message)_\d+(?=\.json)", "", file.shard.name) + f"/{number}" * (number > 1)
        oldest_first = messages if thread.get("threadName") else messages[::-1]
        yield from read_channel(oldest_first, thread.key("thread_path") or name, _post)


def _post(message: Object) -> Post:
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


PRESET = FilePreset("messenger", "a Messenger export", _fits, _read, _SIDE_FILES, gives="rows")
