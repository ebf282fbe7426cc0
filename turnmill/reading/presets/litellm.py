"""LiteLLM's standard logging payload, and the rows of its spend log."""

from turnmill.reading.presets.preset import Found, LeftOut, Object, RecordPreset
from turnmill.reading.presets.shared.api_calls import read_call, session_in
from turnmill.reading.presets.shared.api_replies import has_failed
from turnmill.reading.values import as_json

_CHATS = ("completion", "responses", "messages", "generate_content")
# What LiteLLM writes in place of text that it was told to hide, or found too long to store.
_HIDDEN = ("redacted-by-litellm", "litellm_truncated", "truncated by litellm")
_OMITTED = ("[image omitted]", "[file omitted]", "[audio omitted]")
# What a chat template may add to a prompt.
_TEMPLATE_TOKENS = 100


def _fits(record: Object) -> bool:
    has_outcome = "response" in record or "error_str" in record
    return "call_type" in record and has_outcome and ("messages" in record or "request_id" in record)


def _read(record: Object) -> Found:
    if has_failed(record):
        return [LeftOut.FAILED]
    if not any(kind in str(record.get("call_type", "completion")) for kind in _CHATS):
        return [LeftOut.NO_CHAT]
    sent, response = record.object("proxy_server_request"), record.value("response")
    request = record.object("model_parameters") | (sent.object("body") or sent)
    if messages := record.value("messages"):
        request["messages"] = messages
    written = as_json([request, response])
    if any(mark in written for mark in _HIDDEN) or _is_latest_turn_only(record, sent):
        return [LeftOut.NO_HISTORY]
    # `trace_id`, and a spend log's `session_id`, are made up for each call unless the caller sent one.
    holders = (record.get("metadata"), record.value("metadata.requester_metadata"), request.get("metadata"))
    session = request.get("litellm_session_id") or session_in(*holders, "request_id" not in record and record)
    return read_call(request, response, record.value("id", "request_id"), session)


def _is_latest_turn_only(record: Object, sent: Object) -> bool:
    """A spend log may be set to keep only that. It shows where a prompt has more tokens than bytes."""
    if not sent or not sent.keys() <= {"model", "messages", "input"}:
        return False
    written, tokens = as_json(sent), record.key("prompt_tokens") or ""
    is_short = tokens.isdecimal() and int(tokens[:12]) > len(written.encode()) + _TEMPLATE_TOKENS
    return is_short or any(mark in written for mark in _OMITTED)


PRESET = RecordPreset("litellm", "a LiteLLM log", _fits, _read)
