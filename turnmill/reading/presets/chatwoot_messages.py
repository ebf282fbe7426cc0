"""Chatwoot's table of messages, as its database exports it."""

from turnmill.reading.presets.chatwoot import is_message, message_of
from turnmill.reading.presets.preset import Found, LeftOut, Object, RecordPreset, Row


def _fits(record: Object) -> bool:
    return {"conversation_id", "created_at", "private"} <= record.keys() and is_message(record)


def _read(record: Object) -> Found:
    if isinstance(said := message_of(record), LeftOut):
        return [said]
    speaker = record.key("sender_type") or ("Contact" if said["role"] == "user" else "User")
    chat_id, time = record.key("conversation_id"), record.get("created_at")
    return [Row(id=chat_id, order=time, speaker=speaker, role=said["role"], content=record.text("content"))]


PRESET = RecordPreset("chatwoot_messages", "Chatwoot messages", _fits, _read, gives="rows")
