"""LiteLLM's standard logging payload, and the rows of its spend log."""

from turnmill.reading.presets.preset import Found, LeftOut, RecordPreset
from turnmill.reading.presets.shared.api_calls import read_call, session_in
from turnmill.reading.presets.shared.api_replies import has_failed
from turnmill.reading.presets.shared.fields import Object, filled, object_in
from turnmill.reading.values import as_json, as_key

_CHATS = ("completion", "responses", "messages", "generate_content")
# What LiteLLM writes in place of text that it was told to hide, or found too long to store.
_HIDDEN = ("redacted-by-litellm", "litellm_truncated", "truncated by litellm")
_OMITTED = ("[image omitted]", "[file omitted]", "[audio omitted]")
# What a chat template may add to a prompt.
_TEMPLATE_TOKENS = 100


def _fits(record: Object) -> bool:
    return (
        "call_type" in record
        and ("response" in record or "error_str" in record)
        and ("messages" in record or "request_id" in record)
    )


def _read(record: Object) -> Found:
    if has_failed(record):
        return [LeftOut.FAILED]
    if not any(kind in str(record.get("call_type", "completion")) for kind in _CHATS):
        return [LeftOut.NO_CHAT]
    sent = object_in(record.get("proxy_server_request"))
    request = object_in(record.get("model_parameters")) | object_in(sent.get("body", sent))
    if messages := filled(record, "messages"):
        request["messages"] = messages
    response = filled(record, "response")
    written = as_json([request, response])
    if any(mark in written for mark in _HIDDEN) or _is_latest_turn_only(record, sent):
        return [LeftOut.NO_HISTORY]
    # `trace_id`, and a spend log's `session_id`, are made up for each call unless the caller sent one.
    metadata = object_in(record.get("metadata"))
    session = request.get("litellm_session_id") or session_in(
        metadata,
        metadata.get("requester_metadata"),
        request.get("metadata"),
        "request_id" not in record and record,
    )
    return read_call(request, response, filled(record, "id", "request_id"), session)


def _is_latest_turn_only(record: Object, sent: Object) -> bool:
    """A spend log may be set to keep only that. It shows where a prompt has more tokens than bytes."""
    if not sent or not sent.keys() <= {"model", "messages", "input"}:
        return False
    written, tokens = as_json(sent), as_key(record.get("prompt_tokens")) or ""
    is_short = tokens.isdecimal() and int(tokens[:12]) > len(written.encode()) + _TEMPLATE_TOKENS
    return is_short or any(mark in written for mark in _OMITTED)


PRESET = RecordPreset(name="litellm", title="a LiteLLM log", fits=_fits, read=_read)
