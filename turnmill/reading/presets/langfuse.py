"""Langfuse's observations, as its API, its tables and its exports to storage give them."""

import re
from typing import Any

from turnmill.reading.presets.preset import Found, LeftOut, Object, RecordPreset
from turnmill.reading.presets.shared.api_calls import history_in, read_call, request_in, session_in
from turnmill.reading.values import at, decode_json

_TYPES = ("GENERATION", "SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EMBEDDING")
_QUOTED = re.compile(r'"(?:[^"\\\n]|\\.)*+"')
_SIDE_FILES = r"(^|/)(traces|scores|manifests)/\d{4}-\d\d-\d\dT"


def _fits(record: Object) -> bool:
    observation = record.first("observations") or record
    return observation.get("type") in _TYPES and "input" in observation and "output" in observation


def _read(record: Object) -> Found:
    observations = record.objects("observations") if record.first("observations") else [record]
    return [found for each in observations for found in _read_observation(each, record)]


def _read_observation(record: Object, trace: Object) -> Found:
    """The spans around a generation repeat its question and answer, without the prompt that led to it."""
    if record.get("type") != "GENERATION":
        return [LeftOut.NO_CHAT]
    if record.get("level") == "ERROR":
        return [LeftOut.FAILED]
    parameters = record.object("modelParameters", "model_parameters")
    request = Object(parameters | request_in(_unquoted(record.value("input"))))
    # The LangChain integration lists the tool definitions after the messages.
    history = history_in(request)
    if tools := [each["content"] for each in history if at(each, ("content", "type")) == "function"]:
        messages = [each for each in history if at(each, ("content", "type")) != "function"]
        request.update(messages=messages, tools=tools)
    # Langfuse keeps no finish reason, so the count of tokens has to show a reply that was cut off.
    used = record.object("usageDetails", "usage_details", "usage").key("output")
    limit = parameters.key("max_tokens", "max_completion_tokens", "max_output_tokens")
    is_whole = limit is None or limit != (used or record.key("completionTokens", "outputUsage"))
    session = session_in(record, trace, record.get("metadata"))
    return read_call(request, _unquoted(record.value("output")), record.get("id"), session, is_whole)


def _unquoted(value: Any) -> Any:
    """An export writes every input and output as JSON, also where it is a string."""
    return decode_json(value) if isinstance(value, str) and _QUOTED.fullmatch(value) else value


PRESET = RecordPreset("langfuse", "a Langfuse export", _fits, _read, _SIDE_FILES)
