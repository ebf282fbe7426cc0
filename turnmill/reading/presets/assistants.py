"""The exports of chat assistants: ChatGPT and Claude."""

import re
from collections.abc import Iterator

from turnmill.reading.presets.preset import (
    MEDIA,
    Found,
    Message,
    Object,
    RecordPreset,
    branch_to,
    chat_until_media,
    leaves_of,
    object_in,
    without_loss,
)
from turnmill.reading.problems import LeftOut, Reason, RecordError
from turnmill.reading.values import as_key, at, unpacked

# ChatGPT's data export, along the branch that the user was last shown.

# Citations and widgets, which the page draws in place of these marks.
_MARK = re.compile(" ?\ue200(?!entity)[^\ue200\ue201]*\ue201|[\ue203-\ue206]| ?【[^【】†]*†[^【】]*】")
_ENTITY = re.compile("\ue200entity\ue202([^\ue200\ue201]*)\ue201")
_CHATGPT_SIDE_FILES = (
    r"(^|/)(chat\.html|file[-_][A-Za-z0-9]{16}[^/]*|(user|user_settings|message_feedback|model_comparisons|sora|shopping"
    r"|shared_conversations|group_chats|export_manifest|library_files|conversation_asset_file_names)\.json)$"
    r"|(^|/)(dalle-generations|textdocs|user-[A-Za-z0-9]{20,})/"
)


def _is_chatgpt(record: Object) -> bool:
    node = next(iter(record.object("mapping").values()), None)
    return isinstance(node, dict) and ("children" in node or "parent" in node)


def _read_chatgpt(record: Object) -> Found:
    nodes = {key: object_in(node) for key, node in record.object("mapping").items()}
    if not nodes:
        raise RecordError(Reason.MISSING_FIELD, "the record has no 'mapping'")
    if (leaf := record.key("current_node")) not in nodes:
        leaf = max(leaves_of(nodes, "parent"), key=lambda key: _node_time(nodes[key]), default=None)
    branch = branch_to(leaf, nodes, "parent")
    messages = [found for node in branch.values() if (found := _chatgpt_message(node.object("message")))]
    discarded = [LeftOut.OTHER_BRANCH for key in nodes if key not in branch and nodes[key].get("message")]
    return chat_until_media([*_in_steps(messages), *discarded], record.key("conversation_id", "id"))


def _in_steps(found: list[Message | LeftOut]) -> list[Message | LeftOut]:
    """The assistant's messages joined up to each result.

    The export lacks the results of some tools. The reply that drew on such a result gets no loss.
    """
    messages = [each for each in found if isinstance(each, dict)]
    left_out = [each for each in found if isinstance(each, LeftOut)]
    steps: list[Message] = []
    lacks_result = False
    for message, following in zip(messages, [*messages[1:], {}], strict=False):
        last = steps[-1] if steps else {}
        is_unanswered = _is_call(message) and following.get("role") != "tool"
        if is_unanswered or (message["role"] == "tool" and last.get("role") != "tool" and not _is_call(last)):
            left_out.append(LeftOut.HOSTED_TOOL)
            lacks_result |= is_unanswered
            continue
        if lacks_result := lacks_result and message["role"] == "assistant":
            message = without_loss(message)
        if message["role"] == last.get("role") == "assistant":
            last.update(message, content=last["content"] + message["content"])
        else:
            steps.append(message)
    return [*steps, *left_out]


def _is_call(message: Message) -> bool:
    return message.get("role") == "assistant" and message["content"][-1]["type"] == "tool_use"


def _node_time(node: Object) -> float:
    return time if isinstance(time := node.value("message.create_time"), int | float) else 0


def _chatgpt_message(message: Object) -> Message | LeftOut | None:
    content, metadata = message.object("content"), message.object("metadata")
    role, kind = message.key("author.role"), content.get("content_type")
    if kind == "user_editable_context":
        return {"role": "system", "content": _custom_instructions(content, metadata)}
    if _has_media(content) or (role == "user" and metadata.get("attachments")):
        return MEDIA
    if not (text := _chatgpt_text(content)):
        return None
    if role == "tool":
        return {"role": role, "name": message.key("author.name"), "content": text}
    if role == "assistant" and (recipient := message.get("recipient") or "all") != "all":
        call = {"type": "tool_use", "name": recipient, "input": object_in(text) or {"input": text}}
        return {"role": role, "content": [call]}
    is_aside = message.get("channel") in ("analysis", "commentary") or kind == "thoughts"
    if role == "assistant" and (is_aside or metadata.get("is_thinking_preamble_message")):
        return {"role": role, "content": [{"type": "thinking", "thinking": text}]}
    is_hidden = metadata.get("is_visually_hidden_from_conversation") and role != "system"
    if is_hidden or kind not in ("text", "multimodal_text", "code", None):
        return LeftOut.NOTICE
    if role != "assistant":
        return {"role": role, "content": text}
    is_stopped = metadata.value("finish_details.type") in ("max_tokens", "interrupted", "content_filter")
    is_whole = not is_stopped and message.get("status") in (None, "finished_successfully")
    text = _MARK.sub("", _ENTITY.sub(lambda found: as_key(at(unpacked(found[1]), ("2",))) or "", text))
    return {"role": role, "content": [{"type": "text", "text": text}], "incomplete": not is_whole}


def _custom_instructions(content: Object, metadata: Object) -> str:
    """The metadata has them as the user typed them, and the content has them inside ChatGPT's own prompt."""
    typed = [
        metadata.text(f"user_context_message_data.about_{who}_chatgpt_message") for who in ("user", "model")
    ]
    texts = typed if any(typed) else [content.text("user_profile"), content.text("user_instructions")]
    return "\n".join(filter(None, texts))


def _has_media(content: Object) -> bool:
    """A spoken message comes with its transcription."""
    kinds = [part.get("content_type") for part in content.array("parts") if isinstance(part, dict)]
    return "image_asset_pointer" in kinds or (bool(kinds) and "audio_transcription" not in kinds)


def _chatgpt_text(content: Object) -> str:
    pieces = content.array("parts", "thoughts") or [content.value("text", "result", "content")]
    parts = (Object(each) if isinstance(each, dict) else Object(text=each) for each in pieces)
    return "\n".join(text for part in parts if (text := part.text("text", "content"))).strip()


CHATGPT = RecordPreset("chatgpt", "a ChatGPT export", _is_chatgpt, _read_chatgpt, _CHATGPT_SIDE_FILES)


# Claude's data export, along the branch that the user kept.

_PARENT = "parent_message_uuid"
# What a message's text has in place of each use of a tool.
_UNSHOWN = re.compile(r"\n?```\nThis block is not supported on your current device yet\.\n```")
_CLAUDE_SIDE_FILES = r"(^|/)((users|projects|memories|manifest)\.json$|projects/)"


def _is_claude(record: Object) -> bool:
    first = record.first("chat_messages")
    is_known = "uuid" in first and first.get("sender") in ("human", "assistant")
    return "uuid" in record and (is_known or record.get("chat_messages") == [])


def _read_claude(record: Object) -> Found:
    messages = record.messages("chat_messages")
    branch = _kept_branch(messages, record.key("current_leaf_message_uuid"))
    yield from [LeftOut.OTHER_BRANCH] * (len(messages) - len(branch))
    yield from chat_until_media(
        (each for message in branch for each in _claude_messages(message)), record.key("uuid")
    )


def _kept_branch(messages: list[Object], leaf: str | None) -> list[Object]:
    by_id = {message.key("uuid"): message for message in messages}
    if not any(parent in by_id for message in messages if (parent := message.key(_PARENT))):
        # Older exports have no links. There, a reply that another reply follows was regenerated.
        senders = [message.get("sender") for message in messages]
        return [each for at, each in enumerate(messages) if senders[at : at + 2] != ["assistant"] * 2]
    leaf = leaf if leaf and leaf in by_id else next(iter(leaves_of(by_id, _PARENT)), None)
    return [*branch_to(leaf, by_id, _PARENT).values()]


def _claude_messages(message: Object) -> Iterator[Message | LeftOut]:
    """The message's own `text` runs its reasoning, its calls and its reply together."""
    if message.get("sender") != "assistant":
        yield _claude_question(message)
        return
    step: list[Object] = []
    reply: Message = {"role": "assistant"}
    for part in message.objects("content") or [Object(type="text", text=message.get("text"))]:
        if part.get("type") == "tool_result":
            yield reply | {"content": step}
            yield {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
            step = []
        elif part.get("type") in ("text", "thinking", "tool_use", "voice_note"):
            text, unshown = _UNSHOWN.subn("", part.text("text"))
            step.append(Object(part, text=text) if unshown else part)
            if unshown:
                reply = without_loss(reply)  # it draws on a result that the export lacks
            yield from [LeftOut.HOSTED_TOOL] * unshown
    is_whole = message.get("stop_reason") not in ("max_tokens", "user_canceled", "error")
    yield reply | {"content": step, "incomplete": not is_whole}


def _claude_question(message: Object) -> Message:
    """Pasted text and text files are in the export, and the reply depends on them. Other files are not."""
    parts, attachments = message.objects("content"), message.objects("attachments")
    files = {each.key("file_name") for each in message.objects("files_v2", "files")}
    unread = files - {each.key("file_name") for each in attachments}
    pasted = [each.text("extracted_content") for each in attachments]
    if unread or not all(pasted) or any(part.get("type") == "image" for part in parts):
        return MEDIA
    typed = "\n".join(part.text("text") for part in parts if part.get("text")) or message.text("text")
    return {"role": "user", "content": "\n\n".join([*pasted, typed])}


CLAUDE = RecordPreset("claude", "a Claude export", _is_claude, _read_claude, _CLAUDE_SIDE_FILES)
