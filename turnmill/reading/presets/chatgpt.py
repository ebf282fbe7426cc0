"""ChatGPT's data export, along the branch that the user was last shown."""

import re

from turnmill.reading.presets.preset import Found, LeftOut, Message, Object, RecordPreset
from turnmill.reading.presets.shared.assisted import MEDIA, branch_to, chat_until_media, leaves_of
from turnmill.reading.presets.shared.fields import object_in
from turnmill.reading.problems import Reason, RecordError
from turnmill.reading.values import as_key, at, unpacked

# Citations and widgets, which the page draws in place of these marks.
_MARK = re.compile(" ?\ue200(?!entity)[^\ue200\ue201]*\ue201|[\ue203-\ue206]| ?【[^【】†]*†[^【】]*】")
_ENTITY = re.compile("\ue200entity\ue202([^\ue200\ue201]*)\ue201")
_SIDE_FILES = (
    r"(^|/)(chat\.html|file[-_][A-Za-z0-9]{16}[^/]*|(user|user_settings|message_feedback|model_comparisons|sora|shopping"
    r"|shared_conversations|group_chats|export_manifest|library_files|conversation_asset_file_names)\.json)$"
    r"|(^|/)(dalle-generations|textdocs|user-[A-Za-z0-9]{20,})/"
)


def _fits(record: Object) -> bool:
    node = next(iter(record.object("mapping").values()), None)
    return isinstance(node, dict) and ("children" in node or "parent" in node)


def _read(record: Object) -> Found:
    nodes = {key: object_in(node) for key, node in record.object("mapping").items()}
    if not nodes:
        raise RecordError(Reason.MISSING_FIELD, "the record has no 'mapping'")
    if (leaf := record.key("current_node")) not in nodes:
        leaf = max(leaves_of(nodes, "parent"), key=lambda key: _time(nodes[key]), default=None)
    branch = branch_to(leaf, nodes, "parent")
    messages = [found for node in branch.values() if (found := _message(node.object("message")))]
    discarded = [LeftOut.OTHER_BRANCH for key in nodes if key not in branch and nodes[key].get("message")]
    return chat_until_media([*_in_steps(messages), *discarded], record.key("conversation_id", "id"))


def _in_steps(found: list[Message | LeftOut]) -> list[Message | LeftOut]:
    """The assistant's messages joined up to each result. The export lacks the results of some tools."""
    messages = [each for each in found if isinstance(each, dict)]
    left_out = [each for each in found if isinstance(each, LeftOut)]
    steps: list[Message] = []
    for message, following in zip(messages, [*messages[1:], {}], strict=False):
        last = steps[-1] if steps else {}
        is_unanswered = _is_call(message) and following.get("role") != "tool"
        if is_unanswered or (message["role"] == "tool" and last.get("role") != "tool" and not _is_call(last)):
            left_out.append(LeftOut.HOSTED_TOOL)
        elif message["role"] == last.get("role") == "assistant":
            last.update(message, content=last["content"] + message["content"])
        else:
            steps.append(message)
    return [*steps, *left_out]


def _is_call(message: Message) -> bool:
    return message.get("role") == "assistant" and message["content"][-1]["type"] == "tool_use"


def _time(node: Object) -> float:
    return time if isinstance(time := node.value("message.create_time"), int | float) else 0


def _message(message: Object) -> Message | LeftOut | None:
    content, metadata = message.object("content"), message.object("metadata")
    role, kind = message.key("author.role"), content.get("content_type")
    if kind == "user_editable_context":
        return {"role": "system", "content": _custom_instructions(content, metadata)}
    if _has_media(content) or (role == "user" and metadata.get("attachments")):
        return MEDIA
    if not (text := _text(content)):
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
    return {"role": role, "content": [{"type": "text", "text": text}], "weight": int(is_whole)}


def _custom_instructions(content: Object, metadata: Object) -> str:
    """The metadata has them as the user typed them, and the content has them inside ChatGPT's own prompt."""
    typed = [metadata.text(f"user_context_message_data.about_{who}_message") for who in ("user", "model")]
    texts = typed if any(typed) else [content.text("user_profile"), content.text("user_instructions")]
    return "\n".join(filter(None, texts))


def _has_media(content: Object) -> bool:
    """A spoken message comes with its transcription."""
    kinds = [part.get("content_type") for part in content.array("parts") if isinstance(part, dict)]
    return "image_asset_pointer" in kinds or (bool(kinds) and "audio_transcription" not in kinds)


def _text(content: Object) -> str:
    pieces = content.array("parts", "thoughts") or [content.value("text", "result", "content")]
    parts = (Object(each) if isinstance(each, dict) else Object(text=each) for each in pieces)
    return "\n".join(text for part in parts if (text := part.text("text", "content"))).strip()


PRESET = RecordPreset("chatgpt", "a ChatGPT export", _fits, _read, _SIDE_FILES)
