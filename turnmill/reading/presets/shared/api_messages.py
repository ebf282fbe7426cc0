"""The messages of a model's API, from each vendor's spelling to the one that the message reader takes."""

from typing import Any

from turnmill.reading.messages.content_parts import kind_of
from turnmill.reading.presets.preset import LeftOut, Message
from turnmill.reading.presets.shared.fields import object_in
from turnmill.reading.problems import Reason, RecordError
from turnmill.reading.values import as_text, at, first_of

_ROLES = {"human": "user", "ai": "assistant", "model": "assistant", "function": "tool", "developer": "system"}
_USUAL = ("user", "assistant", "system", "tool")
_LANGCHAIN_TYPES = ("human", "ai", "system", "tool", "function")


def messages_of(items: list[Any], left_out: list[LeftOut]) -> list[Message]:
    """In OpenAI's Responses, a reply is several items: its reasoning, its text and each of its calls."""
    messages: list[Message] = []
    follows_step = False
    for item in items:
        is_plain = type(item) is dict and type(item.get("content")) is str and item.get("role") in _USUAL
        if (message := item if is_plain else _message(item)) is None:
            left_out.append(LeftOut.HOSTED_TOOL)
            continue
        is_step = not is_plain and not role_of(item) and kind_of(item) in ("call", "thought")
        if is_step or (follows_step and message["role"] == "assistant"):
            add_parts(messages, "assistant", message["content"])
        else:
            messages.append(message)
        follows_step = is_step
    return messages


def add_parts(messages: list[Message], role: str, content: Any) -> None:
    """Add to the last message if it has this role, so that reasoning stays with the call that it led to."""
    last = messages.pop() if messages and messages[-1]["role"] == role else {"role": role}
    messages.append(last | {"content": [*_as_parts(last.get("content")), *_as_parts(content)]})


def text_in(content: Any) -> str:
    """The words of a message, without its reasoning, calls and media."""
    if isinstance(content, str):
        return content
    parts = (each for each in _as_parts(content) if isinstance(each, dict) and not each.get("thought"))
    said = (each for each in parts if "text" in str(each.get("type") or "text"))
    texts = (first_of(each, ("text", "content")) for each in said)
    return "".join(text for text in texts if isinstance(text, str))


def role_of(item: Any) -> str | None:
    """None for what is not a message."""
    if not isinstance(item, dict):
        return None
    if (role := item.get("role")) in _USUAL:
        return str(role)
    if role is None and "lc" in item and isinstance(path := item.get("id"), list) and path:
        role = at(item, ("kwargs", "role")) or str(path[-1]).removesuffix("Chunk").removesuffix("Message")
    elif role is None and item.get("type") in _LANGCHAIN_TYPES:
        role = item["type"]
    elif role is None and "parts" in item:
        role = "user"  # Gemini's default
    return _ROLES.get(role.lower(), role.lower()) if isinstance(role, str) else None


def unwrapped(item: Message) -> Message:
    """LangChain saves a message's fields under `kwargs` or `data`, and some of them deeper still."""
    inner = item if "content" in item else object_in(first_of(item, ("kwargs", "data"))) or item
    if "additional_kwargs" in inner and (extras := object_in(inner["additional_kwargs"])):
        kept = ("tool_calls", "function_call", "refusal", "reasoning_content", "tool_call_id")
        return inner | {key: extras[key] for key in kept if key in extras and not inner.get(key)}
    return inner


def _message(item: Any) -> Message | None:
    """None for a step that the vendor ran itself, such as a web search."""
    if isinstance(item, str):
        return {"role": "user", "content": item}
    if isinstance(item, list) and len(item) == 2 and isinstance(item[0], str):
        item = {"role": item[0], "content": item[1]}
    if not isinstance(item, dict):
        raise RecordError(Reason.WRONG_TYPE, "a message is not an object")
    if (role := role_of(item)) is None:
        return _bare_item(item)
    message = unwrapped(item)
    content = first_of(message, ("content", "parts"))
    if isinstance(content, list):
        if message.get("tool_calls"):  # LangChain lists Anthropic's calls in both places
            content = [part for part in content if kind_of(part) != "call"]
        if role == "tool" and "result" in map(kind_of, content):
            role = "user"  # whose parts the message reader takes apart
    kept = {key: value for key, value in message.items() if key not in ("parts", "refusal", "type")}
    if message.get("status") == "incomplete":  # as a flag that the message reader knows
        kept["incomplete"] = True
    return kept | {"role": role, "content": content or message.get("refusal")}


def _bare_item(item: Message) -> Message | None:
    name, kind = str(item.get("type")), kind_of(item)
    if name == "image_generation_call":
        raise RecordError(Reason.MEDIA, "the reply is an image")
    if kind in ("call", "thought", "result"):
        return {"role": "user" if kind == "result" else "assistant", "content": [item]}
    if kind == "mark" or name.endswith(("_call", "_output")) or name.startswith("mcp_"):
        return None
    if "text" in item:
        return {"role": "user", "content": [item]}
    raise RecordError(Reason.MISSING_FIELD, "a message has no role")


def _as_parts(content: Any) -> list[Any]:
    if isinstance(content, list):
        return [{"type": "text", "text": each} if isinstance(each, str) else each for each in content]
    return [] if content is None else [{"type": "text", "text": as_text(content)}]
