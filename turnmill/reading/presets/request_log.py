"""A program's or a gateway's own log of calls to OpenAI, Anthropic, Gemini and APIs like theirs."""

from typing import Any

from turnmill.reading.presets.preset import Found, LeftOut, Object, RecordPreset, Request
from turnmill.reading.presets.shared.api_calls import history_in, read_call, request_in, session_in
from turnmill.reading.presets.shared.api_messages import role_of
from turnmill.reading.presets.shared.api_replies import Reply, has_failed, is_finished, reply_in
from turnmill.reading.problems import Reason, RecordError
from turnmill.reading.values import is_prose

_REQUESTS = ("request", "request_body", "requestBody", "reqPayload", "req")
_ARGUMENTS = ("body", "inputs", "kwargs", "params")
_RESPONSES = ("response", "response_body", "responseBody", "respPayload", "res", "resp")
_OUTPUTS = ("output", "outputs", "completion", "result", "chunks", "response_chunks")
# Training sets also pair a list of messages with a reply, and may rate it or offer two.
_RATED = ("chosen", "rejected", "label", "kto_tag", "weight")


def _fits(record: Object) -> bool:
    if any(key in record for key in _RATED) or not (response := _response(record)):
        return False
    request, history = _request(record)
    if not history or ("prompt" in record and isinstance(record.get("completion"), list)):
        return False
    try:
        is_reply = isinstance(reply_in(response), Reply)
    except RecordError:
        return False
    is_logged = request is not record or session_in(record) or "finish_reason" in record
    return is_reply or bool(is_logged and role_of(history[-1]) in ("user", "tool"))


def _read(record: Object) -> Found:
    if has_failed(record):
        return [LeftOut.FAILED]
    (request, history), response = _request(record), _response(record)
    if not history and response and isinstance(reply_in(response), Reply):
        raise RecordError(Reason.MISSING_FIELD, "the record has a response, but not its request")
    session = session_in(record, record.get("metadata"), request.get("metadata"))
    call = (record.value("id", "request_id", "custom_id"), session, is_finished(record))
    if not response and history and role_of(history[-1]) == "assistant" and request is record:
        # A whole conversation among the calls.
        found = read_call(record | {"messages": history[:-1]}, history[-1], *call)
        return [each for each in found if not isinstance(each, Request)]
    prompt = record.value("system_prompt", "systemPrompt", "system_message")
    if is_prose(prompt) and history and role_of(history[0]) != "system":
        request = Object({"system_prompt": prompt} | request)
    return read_call(request, response, *call)


def _request(record: Object) -> tuple[Object, list[Any]]:
    """With its history."""
    for given in (record.value(*_REQUESTS, *_ARGUMENTS), record.object("input")):
        if given and (history := history_in(request := request_in(given))):
            return request, history
    return record, history_in(record)


def _response(record: Object) -> Any:
    """A record may be the response itself, with the request's fields added."""
    if (response := record.value(*_RESPONSES)) is not None:
        return response
    is_marked = record.get("object") == "response" or record.get("status") == "incomplete"
    is_response = (
        is_marked or record.value("choices", "candidates") or {"stop_reason", "content"} <= {*record}
    )
    return record if is_response else record.value(*_OUTPUTS)


PRESET = RecordPreset("request_log", "a log of requests and responses", _fits, _read)
