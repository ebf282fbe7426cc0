"""Claude's data export, along the branch that the user kept."""

import re
from collections.abc import Iterator

from turnmill.reading.presets.preset import Found, LeftOut, Message, Object, RecordPreset
from turnmill.reading.presets.shared.assisted import MEDIA, branch_to, chat_until_media, leaves_of

_PARENT = "parent_message_uuid"
# What a message's text has in place of each use of a tool.
_UNSHOWN = re.compile(r"\n?```\nThis block is not supported on your current device yet\.\n```")
_SIDE_FILES = r"(^|/)((users|projects|memories|manifest)\.json$|projects/)"


def _fits(record: Object) -> bool:
    first = record.first("chat_messages")
    is_known = "uuid" in first and first.get("sender") in ("human", "assistant")
    return "uuid" in record and (is_known or record.get("chat_messages") == [])


def _read(record: Object) -> Found:
    messages = record.messages("chat_messages")
    branch = _kept_branch(messages, record.key("current_leaf_message_uuid"))
    yield from [LeftOut.OTHER_BRANCH] * (len(messages) - len(branch))
    yield from chat_until_media((each for message in branch for each in _said(message)), record.key("uuid"))


def _kept_branch(messages: list[Object], leaf: str | None) -> list[Object]:
    by_id = {message.key("uuid"): message for message in messages}
    if not any(parent in by_id for message in messages if (parent := message.key(_PARENT))):
        # Older exports have no links. There, a reply that another reply follows was regenerated.
        senders = [message.get("sender") for message in messages]
        return [each for at, each in enumerate(messages) if senders[at : at + 2] != ["assistant"] * 2]
    leaf = leaf if leaf and leaf in by_id else next(iter(leaves_of(by_id, _PARENT)), None)
    return [*branch_to(leaf, by_id, _PARENT).values()]


def _said(message: Object) -> Iterator[Message | LeftOut]:
    """The message's own `text` runs its reasoning, its calls and its reply together."""
    if message.get("sender") != "assistant":
        yield _asked(message)
        return
    step: list[Object] = []
    for part in message.objects("content") or [Object(type="text", text=message.get("text"))]:
        if part.get("type") == "tool_result":
            yield {"role": "assistant", "content": step}
            yield {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
            step = []
        elif part.get("type") in ("text", "thinking", "tool_use", "voice_note"):
            text, unshown = _UNSHOWN.subn("", part.text("text"))
            step.append(Object(part, text=text) if unshown else part)
            yield from [LeftOut.HOSTED_TOOL] * unshown
    is_whole = message.get("stop_reason") not in ("max_tokens", "user_canceled", "error")
    yield {"role": "assistant", "content": step, "weight": int(is_whole)}


def _asked(message: Object) -> Message:
    """Pasted text and text files are in the export, and the reply depends on them. Other files are not."""
    parts, attachments = message.objects("content"), message.objects("attachments")
    files = {each.key("file_name") for each in message.objects("files_v2", "files")}
    unread = files - {each.key("file_name") for each in attachments}
    pasted = [each.text("extracted_content") for each in attachments]
    if unread or not all(pasted) or any(part.get("type") == "image" for part in parts):
        return MEDIA
    typed = "\n".join(part.text("text") for part in parts if part.get("text")) or message.text("text")
    return {"role": "user", "content": "\n\n".join([*pasted, typed])}


PRESET = RecordPreset("claude", "a Claude export", _fits, _read, _SIDE_FILES)
