"""One call to a model as a conversation: the history in its request, and the reply in its response."""

from typing import Any

import xxhash

from turnmill.reading.presets.preset import Chat, Found, LeftOut, Message, Request
from turnmill.reading.presets.shared.api_messages import messages_of, role_of, text_in
from turnmill.reading.presets.shared.api_replies import Reply, reply_in, text_reply
from turnmill.reading.presets.shared.fields import Object, filled, list_in, object_in
from turnmill.reading.problems import Reason, RecordError
from turnmill.reading.values import as_key, as_text, at, is_blank, unpacked

HISTORIES = ("messages", "contents", "input", "prompt", "prompts")
_SYSTEM_PROMPTS = ("system", "instructions", "systemInstruction", "system_instruction", "system_prompt")
_ECHOED = ("instructions", "previous_response_id")
_SESSIONS = (
    "session_id",
    "sessionId",
    "conversation_id",
    "conversationId",
    "thread_id",
    "threadId",
    "chat_id",
)


def read_call(request: Any, response: Any, call_id: Any, session: Any, is_whole: bool = True) -> Found:
    """`is_whole` is False where the log itself says that the reply was cut off."""
    # A response of OpenAI's Responses repeats these, which a tracer may not log with the request.
    envelope = object_in(response)
    echoed = _ECHOED if envelope.get("object") == "response" else ()
    request = {key: envelope[key] for key in echoed if key in envelope} | request_in(request)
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
    sent = Request(tuple(messages), said, is_whole and reply.is_whole)
    family = as_key(session) or family_of([*messages, *said])
    if not sent.is_whole:
        left_out.insert(0, LeftOut.CUT_OFF)
        if not any(role_of(message) == "assistant" for message in messages):
            return [sent, *left_out]
    else:
        messages = _with_reply(messages, said, reply.continues)
    settings = request | object_in(request.get("config"))
    if (system := filled(settings, *_SYSTEM_PROMPTS)) and messages:
        text = system_text(system)
        if role_of(messages[0]) != "system" or text_in(messages[0].get("content")) != text:
            messages.insert(0, {"role": "system", "content": text})
    chat = Chat(messages=messages, id=as_key(session) or as_key(call_id), family=family)
    chat["tools"] = filled(settings, "tools", "functions") or at(request, ("toolConfig", "tools"))
    return [sent, chat, *left_out]


def request_in(given: Any) -> Object:
    """The arguments of the call. A tracer may log only the messages, and a proxy the whole HTTP request."""
    value = unpacked(given)
    if not isinstance(value, dict):
        return {"messages": value}
    if role_of(value):
        return {"messages": [value]}
    inner = (
        None if filled(value, *HISTORIES) else object_in(filled(value, "body", "json", "kwargs", "params"))
    )
    return inner or value


def history_in(request: Object) -> list[Any]:
    given = filled(request, *HISTORIES)
    history = unpacked(given)
    if isinstance(history, dict) and not role_of(history):
        return list_in(history.get("messages")) or ([given] if isinstance(given, str) else [])
    if not isinstance(history, list):
        return [history] if history else []
    if len(history) == 1 and isinstance(history[0], list) and not isinstance(at(history, ("1", "1")), str):
        return history[0]  # LangChain has a list for each prompt
    return [given] if isinstance(given, str) and not any(map(role_of, history)) else history


def system_text(given: Any) -> str:
    """Of a text, a list of parts, or Gemini's object that has one."""
    parts = given if isinstance(given, list) else list_in(at(given, ("parts",))) or [given]
    return "\n".join(filter(None, (text_in([each]) for each in parts)))


def session_in(*holders: Any) -> Any:
    return next((found for each in holders if (found := filled(object_in(each), *_SESSIONS))), None)


def family_of(messages: list[Message]) -> str:
    """A hash of the first exchange, which later requests repeat. They may change the system prompt."""
    opening = []
    for message in messages:
        if (role := role_of(message)) != "system":
            opening.append(text_in(message.get("content")))
        if role == "assistant" and len(opening) > 1:
            break
    return xxhash.xxh3_128_hexdigest("".join("".join(opening).split()).encode())


def _lacks_earlier_turns(request: Object, history: list[Any]) -> bool:
    """Whether the request only points to turns that the vendor has kept."""
    if filled(request, "previous_response_id", "cachedContent", "cached_content"):
        return True
    stored = request.get("conversation")
    if "input" in request and str(at(stored, ("id",)) or stored).startswith("conv_"):
        return True
    if isinstance(at(request.get("context"), ("1",)), int):  # Ollama's has the tokens of those turns
        return True
    # A summary that the vendor made stands first, once the program has dropped the turns before it.
    openers = (history[0], at(history[0], ("content", "1")))
    return any(at(each, ("type",)) == "compaction" for each in openers) or any(
        type(each) is dict and each.get("type") == "item_reference" for each in history
    )


def _reply(request: Object, response: Any) -> Reply | LeftOut:
    if is_blank(response):
        return LeftOut.FAILED
    if reply := reply_in(response):
        return reply
    asked = (at(request, ("response_format", "type")), at(request, ("text", "format", "type")))
    if "json_object" in asked or "json_schema" in asked:
        return Reply([{"role": "assistant", "content": as_text(response)}])
    if reply := text_reply(response):
        return reply
    raise RecordError(Reason.WRONG_TYPE, "the response is JSON with no reply in a known place. Use `reader`.")


def _with_reply(history: list[Message], said: list[Message], continues: bool) -> list[Message]:
    if not (history and said and role_of(history[-1]) == "assistant") or history[-1].get("tool_calls"):
        return [*history, *said]
    start, rest = text_in(history[-1].get("content")), text_in(said[0].get("content"))
    if start == rest:  # the program added the reply to its list before it logged the list
        return [*history[:-1], *said]
    return [*history[:-1], {"role": "assistant", "content": start + rest}] if continues else [*history, *said]
