"""Chatwoot's conversations with their messages, as its API returns them."""

import re

from turnmill.reading.presets.preset import Found, LeftOut, Message, Object, RecordPreset
from turnmill.reading.presets.shared.assisted import MEDIA, chat_until_media
from turnmill.reading.values import as_text

# The API gives a message's type as a number, and a webhook as a word. A sender of type `user` is an agent.
_ROLES = {"0": "user", "incoming": "user", "1": "assistant", "outgoing": "assistant"}
_TYPES = (*_ROLES, "2", "activity", "3", "template")
# The database keeps a message's attributes as a string of JSON, within JSON.
_DELETED = re.compile(r'"deleted\\?": ?true')


def is_message(message: Object) -> bool:
    return "content" in message and message.key("message_type") in _TYPES


def message_of(message: Object) -> Message | LeftOut:
    role, text = _ROLES.get(message.key("message_type") or ""), message.text("content")
    if str(message.get("private")).lower() in ("true", "t", "1"):
        return LeftOut.PRIVATE
    if _DELETED.search(as_text(message.get("content_attributes")) or ""):
        return LeftOut.DELETED
    if role is None:
        return LeftOut.NOTICE
    if role == "user" and message.get("attachments"):
        return MEDIA
    return (
        {"role": role, "speaker": message.key("sender.name"), "content": text} if text else LeftOut.ATTACHMENT
    )


def _fits(record: Object) -> bool:
    message = record.first("messages", "payload")
    return is_message(message) and ("private" in message or "inbox_id" in message or "inbox_id" in record)


def _read(record: Object) -> Found:
    chat_id = record.key("id") or record.first("messages", "payload").key("conversation_id")
    return chat_until_media(map(message_of, record.messages("messages", "payload")), chat_id)


PRESET = RecordPreset("chatwoot", "Chatwoot conversations", _fits, _read)
