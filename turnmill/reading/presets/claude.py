"""Claude's data export, along the branch that the user kept."""

import re
from collections.abc import Iterator

from turnmill.reading.presets.preset import Found, LeftOut, Message, RecordPreset
from turnmill.reading.presets.shared.assisted import MEDIA, branch_to, chat_until_media, leaves_of
from turnmill.reading.presets.shared.fields import (
    Object,
    filled,
    first_object,
    in_order,
    list_in,
    object_in,
    required,
    string_in,
)
from turnmill.reading.values import as_key, at

_SAID = ("thinking", "tool_use", "voice_note")
_PARENT = "parent_message_uuid"
# What a message's text has in place of each use of a tool.
_UNSHOWN = re.compile(r"\s*```\nThis block is not supported on your current device yet\.\n```")


def _fits(record: Object) -> bool:
    first = first_object(record.get("chat_messages"))
    is_known = "uuid" in first and first.get("sender") in ("human", "assistant")
    return "uuid" in record and (is_known or record.get("chat_messages") == [])


def _read(record: Object) -> Found:
    messages = in_order(required(record, "chat_messages"), "`chat_messages`")
    branch = _kept_branch(messages, as_key(record.get("current_leaf_message_uuid")))
    said = [each for message in branch for each in _messages(message)]
    return chat_until_media(
        [*said, *[LeftOut.OTHER_BRANCH] * (len(messages) - len(branch))], record.get("uuid")
    )


def _kept_branch(messages: list[Object], leaf: str | None) -> list[Object]:
    by_id = {as_key(message.get("uuid")): message for message in messages}
    if not by_id.keys() & {as_key(message.get(_PARENT)) for message in messages} - {None}:
        # Older exports have no links. There, a reply that another reply follows was regenerated.
        senders = [message.get("sender") for message in messages]
        return [each for at, each in enumerate(messages) if senders[at : at + 2] != ["assistant"] * 2]
    leaf = leaf if leaf and leaf in by_id else next(iter(leaves_of(by_id, _PARENT)), None)
    return [*branch_to(leaf, by_id, _PARENT).values()]


def _messages(message: Object) -> Iterator[Message | LeftOut]:
    """The message's own `text` runs its reasoning, its calls and its reply together."""
    parts = [object_in(part) for part in list_in(message.get("content"))]
    if message.get("sender") != "assistant":
        yield _asked(message, parts)
        return
    weight = int(message.get("stop_reason") not in ("max_tokens", "user_canceled", "error"))
    step: list[Object] = []
    for part in parts or [{"type": "text", "text": message.get("text")}]:
        if part.get("type") == "tool_result":
            yield {"role": "assistant", "content": step}
            yield {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
            step = []
        elif part.get("type") == "text":
            text, unshown = _UNSHOWN.subn("", string_in(part.get("text")))
            step.append(part | {"text": text})
            yield from [LeftOut.HOSTED_TOOL] * unshown
        elif part.get("type") in _SAID:
            step.append(part)
    yield {"role": "assistant", "content": step, "weight": weight}


def _asked(message: Object, parts: list[Object]) -> Message:
    """Pasted text and text files are in the export, and the reply depends on them. Other files are not."""
    attachments = [object_in(each) for each in list_in(message.get("attachments"))]
    read = {as_key(each.get("file_name")) for each in attachments}
    files = [as_key(at(each, ("file_name",))) for each in list_in(filled(message, "files_v2", "files"))]
    pasted = [string_in(each.get("extracted_content")) for each in attachments]
    if not all(pasted) or not read.issuperset(files) or any(part.get("type") == "image" for part in parts):
        return MEDIA
    typed = [string_in(part["text"]) for part in parts if part.get("text")] or [
        string_in(message.get("text"))
    ]
    return {"role": "user", "content": "\n\n".join([*pasted, "\n".join(typed)])}


PRESET = RecordPreset(
    name="claude",
    title="a Claude export",
    fits=_fits,
    read=_read,
    side_files=re.compile(r"(^|/)((users|projects|memories|manifest)\.json$|projects/)"),
)
