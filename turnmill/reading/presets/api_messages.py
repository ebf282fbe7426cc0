"""The messages and replies of models' APIs, from each vendor's spelling to the one that layouts read."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from turnmill.reading.messages.content_parts import kind_of
from turnmill.reading.names import Use, plain_name, use_of
from turnmill.reading.presets.preset import Message, Object, object_in, without_loss
from turnmill.reading.problems import LeftOut, Reason, RecordError
from turnmill.reading.values import as_key, as_text, at, first_of, is_prose, unpacked

_ROLES = {"human": "user", "ai": "assistant", "model": "assistant", "function": "tool", "developer": "system"}
_USUAL = ("user", "assistant", "system", "tool")
_TOOL_ITEM = re.compile(r"(\w+?)_(call|call_output|output)")
_LANGCHAIN_KEYS = frozenset(("additional_kwargs", "invalid_tool_calls"))
_LANGCHAIN_TYPES = ("human", "ai", "system", "tool", "function")


def messages_of(items: list[Any], left_out: list[LeftOut]) -> list[Message]:
    """In OpenAI's Responses, a reply is several items: its reasoning, its text and each of its calls.

    A reply gets no loss after a tool that OpenAI ran itself, since the model would not see what that found.
    """
    messages: list[Message] = []
    follows_step = lacks_result = False
    for item in items:
        is_plain = type(item) is dict and type(item.get("content")) is str and item.get("role") in _USUAL
        is_plain = is_plain and _LANGCHAIN_KEYS.isdisjoint(item)
        if (message := item if is_plain else _message(item := _as_function_item(item))) is None:
            left_out.append(LeftOut.HOSTED_TOOL)
            lacks_result |= str(item.get("type")).endswith("_call")
            continue
        is_step = not is_plain and not role_of(item) and kind_of(item) in ("call", "thought")
        if is_step or (follows_step and message["role"] == "assistant"):
            _add_parts(messages, "assistant", message["content"])
        else:
            messages.append(message)
        follows_step = is_step
        if lacks_result := lacks_result and message["role"] == "assistant":
            messages[-1] = without_loss(messages[-1])
    return messages


def _add_parts(messages: list[Message], role: str, content: Any) -> None:
    """Add to the last message if it has this role, so that reasoning stays with the call that it led to."""
    last = messages.pop() if messages and messages[-1]["role"] == role else {"role": role}
    messages.append(last | {"content": [*as_parts(last.get("content")), *as_parts(content)]})


def text_in(content: Any) -> str:
    """The words of a message, without its reasoning, calls and media."""
    if isinstance(content, str):
        return content
    parts = (each for each in as_parts(content) if isinstance(each, dict) and not each.get("thought"))
    said = (each for each in parts if "text" in str(each.get("type") or "text"))
    texts = (first_of(each, ("text", "content")) for each in said)
    return "".join(text for text in texts if isinstance(text, str))


def role_of(item: Any) -> str | None:
    """The role of a message, or None for what is not a message."""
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
        inner = inner | {key: extras[key] for key in kept if key in extras and not inner.get(key)}
    # The arguments of these are not JSON, often since they were cut off.
    if invalid := inner.get("invalid_tool_calls"):
        calls = at(inner, ("additional_kwargs", "tool_calls")) or [*(inner.get("tool_calls") or ()), *invalid]
        return inner | {"tool_calls": calls, "invalid_tool_calls": None, "incomplete": True}
    return inner


def _message(item: Any) -> Message | None:
    """An item as a message, or None for a step that the vendor ran itself, such as a web search."""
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
    return kept | {"role": role, "content": content or message.get("refusal")}


def _as_function_item(item: Any) -> Any:
    """The Responses API has items of their own for tools such as `shell`, which the caller runs.

    Those that OpenAI runs itself have no `call_id`.
    """
    found = _TOOL_ITEM.fullmatch(str(at(item, ("type",)))) if kind_of(item) is None else None
    call_id = found and first_of(item, ("call_id", "id") if found[1] == "local_shell" else ("call_id",))
    if not (found and call_id):
        return item
    if found[2] == "call":
        arguments = first_of(item, ("action", "actions", "operation", "arguments"))
        return {"type": "function_call", "call_id": call_id, "name": found[1], "arguments": arguments}
    if found[1] == "computer":
        raise RecordError(Reason.MEDIA, "a tool's result is a screenshot")
    output = first_of(item, ("output", "tools", "status"))
    return {"type": "function_call_output", "call_id": call_id, "output": output}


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


def as_parts(content: Any) -> list[Any]:
    content = [content] if isinstance(content, dict) else content
    if isinstance(content, list):
        return [{"type": "text", "text": each} if isinstance(each, str) else each for each in content]
    return [] if content is None else [{"type": "text", "text": as_text(content)}]


# Putting a streamed response together: each chunk says which part of the reply grows, and by what.

_FINISHES = ("finish_reason", "stop_reason", "finishReason", "stopReason", "done_reason")
# Server-sent events, which may start with comments, or Ollama's JSON Lines.
_OPENS = re.compile(r'(:.*\s+)*+(data: ?\{|event: )|\{(?>.*"done": ?false).*\n\{')
_Part = dict[str, Any]
_GROWING = ("text", "thinking", "arguments", "input")


def _is_chunk(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    if isinstance(item.get("done"), bool):  # Ollama's
        return isinstance(item.get("message"), dict) or isinstance(item.get("response"), str)
    is_event = str(item.get("type")).startswith(("message_start", "response."))
    return is_event or "choices" in item or "candidates" in item or "messageStart" in item


def _chunks_in(body: str) -> list[Object]:
    """There are none in a text that is no stream."""
    lines = body.split("\n") if _OPENS.match(body) else ()
    return [chunk for line in lines if (chunk := object_in(line.removeprefix("data:")))]


def _assembled(items: list[Any]) -> Object:
    """The assistant's message with its finish reason. The parts keep their vendor's spelling."""
    chunks = [object_in(item) for item in items]
    if any(chunk.get("error") or any(key.endswith("Exception") for key in chunk) for chunk in chunks):
        return Object(status="failed")
    if str(chunks[0].get("type")).startswith("response."):  # the last event of these has it all
        last = chunks[-1].object("response")
        return last if last.get("output") else Object(output=[], status="incomplete")
    chunks = [_first_choice(chunk) for chunk in chunks]
    parts: dict[Any, _Part] = {}
    for place, piece in _pieces(chunks):
        parts[place] = _grown(parts.get(place, {}), piece)
    endings = (chunk | chunk.object("delta", "messageStop") for chunk in reversed(chunks))
    finishes = ({key: ending[key]} for ending in endings for key in _FINISHES if ending.get(key))
    finish = next(finishes, {} if chunks[-1].get("done") else {"finish_reason": "incomplete"})
    return Object(finish, role="assistant", content=[part for part in parts.values() if part])


def _first_choice(chunk: Object) -> Object:
    return next((each for each in chunk.objects("choices", "candidates") if not each.get("index")), chunk)


def _pieces(chunks: list[Object]) -> Iterator[tuple[Any, _Part]]:
    """Each piece, after what tells its part from the others. A part that comes whole gets a new number."""
    number = 0
    for chunk in chunks:
        if block := chunk.object("contentBlockStart", "contentBlockDelta"):  # Bedrock
            yield block.key("contentBlockIndex"), block.object("start", "delta")
        elif str(chunk.get("type")).startswith("content_block"):  # Anthropic
            added = chunk.object("delta") | {"type": None, "input": chunk.text("delta.partial_json")}
            yield chunk.key("index"), chunk.object("content_block") or added
        elif isinstance(chunk.get("content"), dict):  # Gemini
            for part in chunk.objects("content.parts"):
                is_text = part.get("text") is not None
                yield (number, bool(part.get("thought"))) if is_text else (number := number + 1), part
        elif "type" not in chunk:  # OpenAI and Ollama
            delta = chunk.object("delta", "message") or chunk
            if thought := delta.text("reasoning_content", "reasoning", "thinking"):
                yield "thought", {"type": "reasoning", "text": thought}
            yield "text", {"text": delta.text("content", "refusal", "text", "response")}
            for call in delta.objects("tool_calls"):
                number += bool(call.key("function.name"))
                yield call.key("index") or number, call | {"type": "tool_call"}


def _grown(part: _Part, piece: _Part) -> _Part:
    grown = dict(part)
    for key, value in piece.items():
        if isinstance(value, dict) and isinstance(part.get(key), dict):
            grown[key] = _grown(part[key], value)
        elif key in _GROWING and isinstance(value, str) and isinstance(part.get(key), str):
            grown[key] += value
        elif value not in (None, ""):
            grown[key] = value
    return grown


# Finding the reply in a model's response, and whether it is whole.

# Vendors keep adding reasons to stop early, so the others are listed. 1 is Gemini's number for `STOP`, and
# LangChain repeats a reason that several chunks have.
_FINISHED = re.compile(
    "(finishreason|stop(sequence|criteriamet)?|end(turn|oftext)?|eos(token)?|tool(calls?|use)|functioncall"
    "|completed?|finish(ed)?|done|success|normal|1|unspecified|unknown|none|null|nan)*+"
)
_FAILURES = ("error", "errored", "failure", "failed", "timeout", "cancelled", "canceled", "expired")
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens")
_PARTS = ("text", "tool_use", "thinking", "redacted_thinking")
_WRAPPERS = ("body", "message", "output", "response", "result", "content")
# No API has these, but a program's log may, and so may a reply that was asked to be JSON.
_ANSWERS = ("reply", "answer")
_ABOUT_CALLS = re.compile(
    r"\w*(id|model|usage|tokens|_reason|status|created)|(time|latency|duration|cost|meta)\w*"
)
_TEXTS = ("content", "text", "output_text", "completion", "generation", "output", "response", *_ANSWERS)


class Reply(NamedTuple):
    items: list[Any]
    is_whole: bool = True
    other_choices: int = 0
    continues: bool = False  # from the words that the request put in the assistant's mouth


def reply_in(response: Any) -> Reply | LeftOut | None:
    """The reply in a response, or None for a response of no known shape, such as plain text."""
    if isinstance(response, str):
        response = _chunks_in(response) or unpacked(response)
    if isinstance(response, list) and response:
        return _in_list(response)
    return _in_object(Object(response)) if isinstance(response, dict) else None


def text_reply(response: Any) -> Reply | None:
    """Plain text, or an object whose only words are one text. Other JSON may be an envelope."""
    value = unpacked(response)
    if isinstance(value, dict):
        key = next((key for key in _TEXTS if isinstance(value.get(key), str)), None)
        if key is None or any(is_prose(other) for name, other in value.items() if name != key):
            return None
        if key in _ANSWERS and not all(_ABOUT_CALLS.fullmatch(name.lower()) for name in value.keys() - {key}):
            return None
        steps = {name: held for name, held in value.items() if use_of(name) in (Use.STEP, Use.REASONING)}
        return Reply([steps | {"role": "assistant", "content": value[key]}], is_finished(value))
    return None if isinstance(value, list) else Reply([{"role": "assistant", "content": response}])


def has_failed(call: Object) -> bool:
    status = call.key("status_code", "statusCode", "http_status", "status") or ""
    if status.lower() in _FAILURES or (len(status) == 3 and status.isdecimal() and status >= "400"):
        return True
    error = call.value("error", "error_str", "error_message", "errorMessage", "errorCode")
    return (bool(error) and error not in ("false", "False", "None")) or call.get("success") is False


def is_finished(holder: dict[str, Any]) -> bool:
    """Whether a response, a choice or a message shows no sign of having been cut off."""
    if holder.get("status") in ("incomplete", "in_progress"):
        return False
    reason = first_of(holder, _FINISHES)
    if not reason and "response_metadata" in holder:
        return is_finished(object_in(holder["response_metadata"]))
    return not reason or bool(_FINISHED.fullmatch(plain_name(as_key(reason) or "")))


def reached_limit(parameters: Object, *counts: Any) -> bool:
    """Whether a count of a reply's tokens shows that it was cut off, where a log has no finish reason."""
    limit = parameters.key(*_LIMITS)
    return limit is not None and limit in map(as_key, counts)


def _in_list(items: list[Any]) -> Reply | LeftOut | None:
    if _is_chunk(items[0]):
        is_stream = len(items) > 1 or "type" in items[0] or "messageStart" in items[0]
        return _in_object(_assembled(items) if is_stream else Object(items[0]))
    if all(role_of(each) == "assistant" and "type" not in each for each in items):
        return _of_message(items[0], items[0], len(items) - 1)  # tracers list each choice
    if any(role_of(each) == "assistant" or _is_output_item(each) for each in items):
        return Reply(items, all(is_finished(unwrapped(object_in(each))) for each in items))
    if all(at(each, ("type",)) in _PARTS for each in items):
        return Reply([{"role": "assistant", "content": items}])
    return None


def _is_output_item(item: Any) -> bool:
    """Whether it is reasoning or a call, as OpenAI's Responses lists them beside the message."""
    kind = str(at(item, ("type",)))
    return kind in ("reasoning", "function_call") or (kind.endswith("_call") and "call_id" in item)


def _in_object(response: Object) -> Reply | LeftOut | None:
    if has_failed(response) or response.value("promptFeedback.blockReason"):
        return LeftOut.FAILED
    choices = response.array("choices", "candidates", "generations")
    if choices and isinstance(choices[0], list):  # LangChain has a list for each prompt
        choices = choices[0]
    if choices and isinstance(choices[0], dict):
        return _of_choice(Object(choices[0]), response, len(choices) - 1)
    if "done" in response and _is_chunk(response):
        return _in_object(_assembled([response]))
    if _is_output_item(response):  # a tracer may log the only item of a response without its list
        return _in_list([dict(response)])
    if role_of(response) == "assistant":
        return _of_message(response, response)._replace(continues=_continues(response))
    if response.get("object") in ("list", "embedding") or isinstance(response.get("results"), list):
        return LeftOut.NO_CHAT
    for key in _WRAPPERS:
        # A string under `content` or `output` is the reply itself, even if it spells JSON.
        is_text = key != "body" and isinstance(response.get(key), str)
        inner = None if is_text else reply_in(response.get(key))
        if isinstance(inner, Reply):
            is_whole = inner.is_whole and is_finished(response)
            return inner._replace(is_whole=is_whole, continues=inner.continues or _continues(response))
        if inner:
            return inner
    if response.get("output") == [] or response.get("choices") == []:
        return LeftOut.FAILED if is_finished(response) else Reply([], is_whole=False)
    return None


def _of_choice(choice: Object, response: Object, others: int) -> Reply | LeftOut | None:
    if "delta" in choice and not choice.get("message"):
        return _in_object(_assembled([choice]))
    holder = choice | choice.object("generation_info")
    if isinstance(message := first_of(choice, ("message", "content")), dict):
        return _of_message(message, holder, others)
    if first_of(choice, _FINISHES) is None and "generations" not in response:
        return None
    return _of_message({"content": choice["text"]}, holder, others) if choice.get("text") else LeftOut.FAILED


def _of_message(message: Message, holder: dict[str, Any], others: int = 0) -> Reply:
    message = unwrapped(message)
    if holder.get("finish_reason") == "tool_calls" and not message.get("tool_calls"):  # they are in its text
        message = message | {"finish_reason": "tool_calls"}
    return Reply([message | {"role": "assistant"}], is_finished(holder) and is_finished(message), others)


def _continues(response: Object) -> bool:
    """Anthropic and Bedrock do."""
    return "stop_reason" in response or "stopReason" in response
