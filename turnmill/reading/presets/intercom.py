"""Intercom's conversations, as its API returns them one by one."""

from turnmill.reading.presets.preset import Found, LeftOut, Message, RecordPreset
from turnmill.reading.presets.shared.assisted import MEDIA, chat_until_media
from turnmill.reading.presets.shared.fields import Object, filled, in_order, object_in, required, string_in
from turnmill.reading.presets.shared.html_text import html_text
from turnmill.reading.values import as_key, unpacked

_CUSTOMERS = ("user", "lead", "contact")
# A reply that also assigns, opens or closes the conversation is filed under that action.
_SENT = ("comment", "quick_reply", "open", "close", "assignment", "assign_and_reopen", "assign_and_unsnooze")


def _fits(record: Object) -> bool:
    return "conversation_parts" in record and "author" in _opening(record)


def _read(record: Object) -> Found:
    listed = unpacked(required(record, "conversation_parts"))
    listed = listed.get("conversation_parts") if isinstance(listed, dict) else listed
    parts = in_order(listed, "`conversation_parts`")
    return chat_until_media(map(_message, [_opening(record), *parts]), record.get("id"))


def _opening(record: Object) -> Object:
    return object_in(filled(record, "source", "conversation_message"))


def _message(part: Object) -> Message | LeftOut:
    body, author = string_in(part.get("body")), object_in(part.get("author"))
    is_customer = author.get("type") in _CUSTOMERS
    has_media = bool(part.get("attachments")) or "<img" in body
    if part.get("redacted"):
        return LeftOut.DELETED
    if not body and not has_media:
        return LeftOut.NOTICE
    if not is_customer and part.get("part_type", "comment") not in _SENT:
        return LeftOut.PRIVATE
    if is_customer and has_media:
        return MEDIA
    if not (text := html_text(body)):
        return LeftOut.ATTACHMENT
    return {
        "role": "user" if is_customer else "assistant",
        "speaker": as_key(filled(author, "name", "id")),
        "content": text,
    }


PRESET = RecordPreset(name="intercom", title="Intercom conversations", fits=_fits, read=_read)
