"""Chatwoot's table of messages, as its database exports it."""

from turnmill.reading.presets.chatwoot import is_message, message_of
from turnmill.reading.presets.preset import Found, LeftOut, RecordPreset, Row
from turnmill.reading.presets.shared.fields import Object
from turnmill.reading.values import as_key


def _fits(record: Object) -> bool:
    return {"conversation_id", "created_at", "private"} <= record.keys() and is_message(record)


def _read(record: Object) -> Found:
    if isinstance(said := message_of(record), LeftOut):
        return [said]
    speaker = as_key(record.get("sender_type")) or ("Contact" if said["role"] == "user" else "User")
    chat_id, time = record.get("conversation_id"), record.get("created_at")
    return [Row(id=chat_id, order=time, speaker=speaker, role=said["role"], content=record.get("content"))]


PRESET = RecordPreset(
    name="chatwoot_messages", title="Chatwoot messages", gives="rows", fits=_fits, read=_read
)
