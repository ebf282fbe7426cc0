"""Intercom's conversations, as its API returns them one by one."""

from turnmill.reading.presets.preset import Found, LeftOut, Message, Object, RecordPreset
from turnmill.reading.presets.shared.assisted import MEDIA, chat_until_media
from turnmill.reading.presets.shared.html_text import html_text

_OPENING = ("source", "conversation_message")
_CUSTOMERS = ("user", "lead", "contact")
# A reply that also assigns, opens or closes the conversation is filed under that action.
_SENT = ("comment", "quick_reply", "open", "close", "assignment", "assign_and_reopen", "assign_and_unsnooze")


def _fits(record: Object) -> bool:
    return "conversation_parts" in record and "author" in record.object(*_OPENING)


def _read(record: Object) -> Found:
    parts = (record.object("conversation_parts") or record).messages("conversation_parts")
    return chat_until_media(map(_message, [record.object(*_OPENING), *parts]), record.key("id"))


def _message(part: Object) -> Message | LeftOut:
    body, is_customer = part.text("body"), part.value("author.type") in _CUSTOMERS
    has_media = bool(part.get("attachments")) or "<img" in body
    if part.get("redacted"):
        return LeftOut.DELETED
    if not body and not has_media:
        return LeftOut.NOTICE
    if not is_customer and part.get("part_type", "comment") not in _SENT:
        return LeftOut.PRIVATE
    if is_customer and has_media:
        return MEDIA
    role, speaker = "user" if is_customer else "assistant", part.key("author.name", "author.id")
    text = html_text(body)
    return {"role": role, "speaker": speaker, "content": text} if text else LeftOut.ATTACHMENT


PRESET = RecordPreset("intercom", "Intercom conversations", _fits, _read)
