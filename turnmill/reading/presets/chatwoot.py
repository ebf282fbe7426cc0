"""Chatwoot's conversations with their messages, as its API returns them."""

import re

from turnmill.reading.presets.preset import Found, LeftOut, Message, RecordPreset
from turnmill.reading.presets.shared.assisted import MEDIA, chat_until_media
from turnmill.reading.presets.shared.fields import Object, filled, first_object, in_order, string_in
from turnmill.reading.values import as_key, as_text, at

# The API gives a message's type as a number, and a webhook as a word. A sender of type `user` is an agent.
_ROLES = {"0": "user", "incoming": "user", "1": "assistant", "outgoing": "assistant"}
_TYPES = (*_ROLES, "2", "activity", "3", "template")
# The database keeps a message's attributes as a string of JSON, within JSON.
_DELETED = re.compile(r'"deleted\\?": ?true')


def is_message(message: Object) -> bool:
    return "content" in message and as_key(message.get("message_type")) in _TYPES


def message_of(message: Object) -> Message | LeftOut:
    role, text = _ROLES.get(as_key(message.get("message_type")) or ""), string_in(message.get("content"))
    if str(message.get("private")).lower() in ("true", "t", "1"):
        return LeftOut.PRIVATE
    if _DELETED.search(as_text(message.get("content_attributes")) or ""):
        return LeftOut.DELETED
    if role is None:
        return LeftOut.NOTICE
    if role == "user" and message.get("attachments"):
        return MEDIA
    if not text:
        return LeftOut.ATTACHMENT
    return {"role": role, "speaker": as_key(at(message, ("sender", "name"))), "content": text}


def _fits(record: Object) -> bool:
    message = first_object(filled(record, "messages", "payload"))
    return is_message(message) and ("private" in message or "inbox_id" in message or "inbox_id" in record)


def _read(record: Object) -> Found:
    messages = in_order(filled(record, "messages", "payload"), "`messages`")
    chat_id = record.get("id") or first_object(messages).get("conversation_id")
    return chat_until_media(map(message_of, messages), chat_id)


PRESET = RecordPreset(name="chatwoot", title="Chatwoot conversations", fits=_fits, read=_read)
