"""Finding the reply in a model's response, and whether it is whole."""

import re
from typing import Any, NamedTuple

from turnmill.reading.names import plain_name
from turnmill.reading.presets.preset import LeftOut, Message, Object
from turnmill.reading.presets.shared.api_messages import role_of, unwrapped
from turnmill.reading.presets.shared.api_streams import FINISHES, assembled, chunks_in, is_chunk
from turnmill.reading.presets.shared.fields import object_in
from turnmill.reading.values import as_key, at, first_of, is_prose, unpacked

# Vendors keep adding reasons to stop early, so the others are listed. 1 is Gemini's number for `STOP`, and
# LangChain repeats a reason that several chunks have.
_FINISHED = re.compile(
    "(finishreason|stop(sequence|criteriamet)?|end(turn|oftext)?|eos(token)?|tool(calls?|use)|functioncall"
    "|completed?|finish(ed)?|done|success|normal|1|unspecified|unknown|none|null|nan)*+"
)
_FAILURES = ("error", "errored", "failure", "failed", "timeout", "cancelled", "canceled", "expired")
_PARTS = ("text", "tool_use", "thinking", "redacted_thinking")
_ITEMS = ("reasoning", "function_call")
_WRAPPERS = ("body", "message", "output", "response", "result", "content")
_TEXTS = ("content", "text", "output_text", "completion", "output", "response", "reply", "answer")


class Reply(NamedTuple):
    items: list[Any]
    is_whole: bool = True
    other_choices: int = 0
    continues: bool = False  # from the words that the request put in the assistant's mouth


def reply_in(response: Any) -> Reply | LeftOut | None:
    """None for a response of no known shape, such as plain text."""
    if isinstance(response, str):
        response = chunks_in(response) or unpacked(response)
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
        return Reply([{"role": "assistant", "content": value[key]}], is_finished(value))
    return None if isinstance(value, list) else Reply([{"role": "assistant", "content": response}])


def has_failed(call: Object) -> bool:
    status = call.key("status_code", "statusCode", "http_status", "status") or ""
    if status.lower() in _FAILURES or (len(status) == 3 and status.isdecimal() and status >= "400"):
        return True
    error = call.value("error", "error_str", "error_message", "errorMessage", "errorCode")
    return (bool(error) and error not in ("false", "False", "None")) or call.get("success") is False


def is_finished(holder: dict[str, Any]) -> bool:
    """Of a response, a choice or a message."""
    if holder.get("status") in ("incomplete", "in_progress"):
        return False
    reason = first_of(holder, FINISHES)
    if not reason and "response_metadata" in holder:
        reason = object_in(holder["response_metadata"]).value(*FINISHES)
    return not reason or bool(_FINISHED.fullmatch(plain_name(as_key(reason) or "")))


def _in_list(items: list[Any]) -> Reply | LeftOut | None:
    if is_chunk(items[0]):
        is_stream = len(items) > 1 or "type" in items[0] or "messageStart" in items[0]
        return _in_object(assembled(items) if is_stream else Object(items[0]))
    if all(role_of(each) == "assistant" and "type" not in each for each in items):
        return _of_message(items[0], items[0], len(items) - 1)  # tracers list each choice
    if any(role_of(each) == "assistant" or at(each, ("type",)) in _ITEMS for each in items):
        return Reply(items, all(is_finished(unwrapped(object_in(each))) for each in items))
    if all(at(each, ("type",)) in _PARTS for each in items):
        return Reply([{"role": "assistant", "content": items}])
    return None


def _in_object(response: Object) -> Reply | LeftOut | None:
    if has_failed(response) or response.value("promptFeedback.blockReason"):
        return LeftOut.FAILED
    choices = response.array("choices", "candidates", "generations")
    if choices and isinstance(choices[0], list):  # LangChain has a list for each prompt
        choices = choices[0]
    if choices and isinstance(choices[0], dict):
        return _of_choice(Object(choices[0]), response, len(choices) - 1)
    if "done" in response and is_chunk(response):
        return _in_object(assembled([response]))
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
        return _in_object(assembled([choice]))
    holder = choice | choice.object("generation_info")
    if isinstance(message := first_of(choice, ("message", "content")), dict):
        return _of_message(message, holder, others)
    if first_of(choice, FINISHES) is None and "generations" not in response:
        return None
    return _of_message({"content": choice["text"]}, holder, others) if choice.get("text") else LeftOut.FAILED


def _of_message(message: Message, holder: dict[str, Any], others: int = 0) -> Reply:
    message = unwrapped(message)
    return Reply([message | {"role": "assistant"}], is_finished(holder) and is_finished(message), others)


def _continues(response: Object) -> bool:
    """Anthropic and Bedrock do."""
    return "stop_reason" in response or "stopReason" in response
