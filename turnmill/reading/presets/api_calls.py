"""One call to a model as a conversation: the history in its request, and the reply in its response."""

from typing import Any

import xxhash

from turnmill.reading.presets.api_messages import Reply, messages_of, reply_in, role_of, text_in, text_reply
from turnmill.reading.presets.preset import Chat, Found, Message, Object, Request, object_in
from turnmill.reading.problems import LeftOut, Reason, RecordError
from turnmill.reading.values import as_key, as_text, at, is_blank, unpacked

_HISTORIES = ("messages", "contents", "input", "prompt", "prompts")
_SYSTEM_PROMPTS = (
    *("system", "instructions", "systemInstruction", "system_instruction", "system_prompt"),
    *("preamble", "developer_prompt"),
)
# The model saw these too, but only the program that sent them knows where they stood in its prompt.
_GROUNDS = frozenset(("documents", "history", "chat_history", "context", "examples"))
_SESSIONS = ("session_id", "sessionId", "conversation_id", "conversationId", "thread_id", "threadId")


def read_call(request: Any, response: Any, call_id: Any, session: Any, is_whole: bool = True) -> Found:
    """`is_whole` is False where the log itself says that the reply was cut off."""
    request = request_in(request)
    if (envelope := object_in(response)).get("object") == "response":
        # A response of OpenAI's Responses repeats these, which a tracer may not log with the request.
        echoed = {key: envelope.get(key) for key in ("instructions", "previous_response_id")}
        request = Object(echoed | request)
    history = history_in(request)
    if not history:
        return [LeftOut.NO_CHAT]
    if _lacks_earlier_turns(request, history):
        return [LeftOut.NO_HISTORY]
    if request.get("images"):
        raise RecordError(Reason.MEDIA, "the request has an image")
    reply = _reply(request, response)
    if isinstance(reply, LeftOut):
        return [reply]
    left_out = [LeftOut.OTHER_BRANCH] * reply.other_choices
    messages, said = messages_of(history, left_out), messages_of(reply.items, left_out)
    if messages and (grounds := _GROUNDS & request.keys()):
        # As fields of a message they are accounted for, so text in them stops the run unless it is ignored.
        messages[-1] = messages[-1] | {key: request[key] for key in sorted(grounds)}
    session = as_key(session)
    is_whole = is_whole and reply.is_whole
    # A last message of the assistant's is the start of the new reply.
    earlier = messages[:-1] if is_whole else messages
    sent = Request(as_key(call_id), session, [each for each in earlier if each["role"] == "assistant"])
    family = session or _family([*messages, *said])
    if is_whole:
        messages = _with_reply(messages, said, reply.continues)
    else:
        left_out.insert(0, LeftOut.CUT_OFF)
        if not any(message["role"] == "assistant" for message in messages):
            return [sent, *left_out]
    settings = Object(request | request.object("config")) if "config" in request else request
    chat = Chat(messages=_with_system(messages, settings), id=session or sent.id, family=family)
    chat["tools"] = settings.value("tools", "functions", "toolConfig.tools")
    return [sent, chat, *left_out]


def request_in(given: Any) -> Object:
    """The arguments of the call. A tracer may log only the messages, and a proxy the whole HTTP request."""
    value = unpacked(given)
    if not isinstance(value, dict) or role_of(value):
        return Object(messages=[value] if isinstance(value, dict) else value)
    request = Object(value)
    return (not request.value(*_HISTORIES) and request.object("body", "json", "kwargs", "params")) or request


def history_in(request: Object) -> list[Any]:
    given = request.value(*_HISTORIES)
    history = unpacked(given)
    if isinstance(history, dict) and not role_of(history):
        return Object(history).array("messages") or ([given] if isinstance(given, str) else [])
    if not isinstance(history, list):
        return [history] if history else []
    if len(history) == 1 and isinstance(history[0], list) and not isinstance(at(history, ("1", "1")), str):
        return history[0]  # LangChain has a list for each prompt
    return [given] if isinstance(given, str) and not any(map(role_of, history)) else history


def session_in(*holders: Any) -> Any:
    found = (object_in(each).value(*_SESSIONS, "chat_id") for each in holders if each)
    return next(filter(None, found), None)


def _family(messages: list[Message]) -> str:
    """A hash of the first exchange, which later requests repeat. Not so its system prompt or reasoning."""
    opening = []
    for message in messages:
        if (role := message["role"]) != "system":
            opening.append(text_in(message.get("content")).rpartition("</think>")[2])
        if role == "assistant" and len(opening) > 1:
            break
    return xxhash.xxh3_128_hexdigest("".join("".join(opening).split()).encode())


def _lacks_earlier_turns(request: Object, history: list[Any]) -> bool:
    """Whether the request only points to turns that the vendor has kept."""
    stored = "input" in request and request.key("conversation.id", "conversation")
    # Ollama's `context` has the tokens of those turns.
    has_tokens = isinstance(at(request, ("context", "1")), int)
    # A summary that the vendor made stands first, once the program has dropped the turns before it.
    is_summed_up = "compaction" in (at(history[0], ("type",)), at(history[0], ("content", "1", "type")))
    return bool(
        request.value("previous_response_id", "cachedContent", "cached_content")
        or str(stored).startswith("conv_")
        or has_tokens
        or is_summed_up
        or "item_reference" in [each.get("type") for each in history if type(each) is dict]
    )


def _reply(request: Object, response: Any) -> Reply | LeftOut:
    if is_blank(response):
        return LeftOut.FAILED
    if reply := reply_in(response):
        return reply
    asked = (request.value("response_format.type"), request.value("text.format.type"))
    if "json_object" in asked or "json_schema" in asked:
        return Reply([{"role": "assistant", "content": as_text(response)}])
    if reply := text_reply(response):
        return reply
    raise RecordError(Reason.WRONG_TYPE, "the response is JSON with no reply in a known place. Use `reader`.")


def _with_system(messages: list[Message], settings: Object) -> list[Message]:
    if not (messages and (system := settings.value(*_SYSTEM_PROMPTS))):
        return messages
    parts = at(system, ("parts",)) or system  # Gemini has a message there
    texts = (text_in([each]) for each in (parts if isinstance(parts, list) else [parts]))
    text = "\n".join(filter(None, texts))
    is_listed = messages[0]["role"] == "system" and text_in(messages[0].get("content")) == text
    return messages if is_listed else [{"role": "system", "content": text}, *messages]


def _with_reply(history: list[Message], said: list[Message], continues: bool) -> list[Message]:
    if not (history and said and history[-1]["role"] == "assistant") or history[-1].get("tool_calls"):
        return [*history, *said]
    start, rest = text_in(history[-1].get("content")), text_in(said[0].get("content"))
    if start == rest:  # the program added the reply to its list before it logged the list
        return [*history[:-1], *said]
    return [*history[:-1], {"role": "assistant", "content": start + rest}] if continues else [*history, *said]
