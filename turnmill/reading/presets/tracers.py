"""The traces of Langfuse, LangSmith and OpenTelemetry, of which only the calls to models are read."""

import re
from typing import Any

from turnmill.reading.presets.api_calls import history_in, read_call, request_in, session_in
from turnmill.reading.presets.api_messages import has_failed, is_finished
from turnmill.reading.presets.preset import Found, LeftOut, Object, RecordPreset, object_in
from turnmill.reading.values import at, decode_json, first_of, unpacked

# Langfuse's observations, as its API, its tables and its exports to storage give them.

_TYPES = ("GENERATION", "SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EMBEDDING")
_QUOTED = re.compile(r'"(?:[^"\\\n]|\\.)*+"')
_LANGFUSE_SIDE_FILES = r"(^|/)(traces|scores|manifests)/\d{4}-\d\d-\d\dT"


def _is_langfuse(record: Object) -> bool:
    observation = record.first("observations") or record
    return observation.get("type") in _TYPES and "input" in observation and "output" in observation


def _read_langfuse(record: Object) -> Found:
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


LANGFUSE = RecordPreset(
    "langfuse", "a Langfuse export", _is_langfuse, _read_langfuse, _LANGFUSE_SIDE_FILES, gives="calls"
)


# LangSmith's runs, listed flat or nested in their traces.


def _is_langsmith(record: Object) -> bool:
    return "run_type" in record and "inputs" in record


def _read_langsmith(record: Object) -> Found:
    """A chain around a model's run repeats its question and answer, without the prompt that led to it."""
    runs = [record]
    for run in runs:
        runs += run.messages("child_runs") if run.value("child_runs") else []
        if str(run.get("run_type")).lower() not in ("llm", "chat_model"):
            yield LeftOut.NO_CHAT
        elif has_failed(run):
            yield LeftOut.FAILED
        else:
            request = run.object("extra.invocation_params") | request_in(run.get("inputs"))
            response = run.array("outputs.messages")[-1:] or run.object("outputs")
            # The run's own `session_id` is that of its project.
            yield from read_call(request, response, run.get("id"), session_in(run.value("extra.metadata")))


LANGSMITH = RecordPreset("langsmith", "a LangSmith export", _is_langsmith, _read_langsmith, gives="calls")


# OpenTelemetry spans and events of model calls, in OTLP's JSON or with their attributes as an object. The
# messages are in `gen_ai.input.messages`, or in one event each as before that, or in numbered attributes as
# OpenLLMetry and OpenInference write them.

_NESTING = (("resourceSpans", "scopeSpans", "spans"), ("resourceLogs", "scopeLogs", "logRecords"))
_CHATS = ("chat", "generate_content", "text_completion", None)
_INPUTS = ("gen_ai.input.messages", "gen_ai.prompt", "llm.input_messages")
_OUTPUTS = ("gen_ai.output.messages", "gen_ai.completion", "llm.output_messages")


def _is_opentelemetry(record: Object) -> bool:
    if any(path[0] in record for path in _NESTING):
        return True
    is_span = "attributes" in record or "gen_ai.input.messages" in record
    return is_span and any(key.startswith(("gen_ai.", "llm.input_messages")) for key in _attributes(record))


def _read_opentelemetry(record: Object) -> Found:
    spans = [record]
    for path in _NESTING:
        for key in path if path[0] in record else ():
            spans = [inner for outer in spans for inner in outer.objects(key)]
    return [found for span in spans for found in _read_span(span)]


def _read_span(span: Object) -> Found:
    events = span.objects("events")
    fields = Object(item for each in (*events, span) for item in _attributes(each).items())
    # An agent's span has its question and its answer, without the steps between them.
    if fields.get("gen_ai.operation.name") not in _CHATS:
        return [LeftOut.NO_CHAT]
    status = span.value("status.code", "status.status_code", "status_code")
    if fields.get("error.type") or status == 2 or "ERROR" in str(status).upper():
        return [LeftOut.FAILED]
    told, chosen = _messages_in_events(events)
    request = {
        "messages": _listed(fields, _INPUTS) or told,
        "system": unpacked(fields.get("gen_ai.system_instructions")),
        "tools": _listed(fields, ("gen_ai.tool.definitions", "llm.request.functions", "llm.tools")),
    }
    is_whole = is_finished(
        {"finish_reason": next(iter(fields.array("gen_ai.response.finish_reasons")), None)}
    )
    session = fields.value("gen_ai.conversation.id", "session.id")
    span_id = span.value("context.spanId", "spanId", "context.span_id", "span_id")
    return read_call(request, _listed(fields, _OUTPUTS) or chosen, span_id, session, is_whole)


def _attributes(span: Object) -> Object:
    """OTLP has them as a list of keys and values."""
    return _pairs(span.objects("attributes")) or object_in(span.get("attributes", span))


def _pairs(pairs: list[Object]) -> Object:
    return Object((str(pair.get("key")), _plain(pair.get("value"))) for pair in pairs)


def _plain(value: Any) -> Any:
    """OTLP wraps each value in an object that names its type, and writes an integer as a string."""
    if not isinstance(value, dict):
        return value
    if "kvlistValue" in value:
        return dict(_pairs(Object(value).objects("kvlistValue.values")))
    if "arrayValue" in value:
        return [_plain(each) for each in Object(value).array("arrayValue.values")]
    number = str(value.get("intValue"))[:20]
    return int(number) if number.removeprefix("-").isdecimal() else next(iter(value.values()), None)


def _listed(fields: Object, names: tuple[str, ...]) -> Any:
    """An attribute's list, also where it is spread over keys such as `NAME.0.role`."""
    if (whole := fields.value(*names)) is not None:
        return whole
    for name in names:
        spread = [(key[len(name) + 1 :], fields[key]) for key in fields if key.startswith(name + ".")]
        if isinstance(found := _nested(spread), list):
            return found
    return None


def _nested(spread: list[tuple[str, Any]], depth: int = 8) -> Any:
    groups: dict[str, list[tuple[str, Any]]] = {}
    for path, value in spread:
        if not path or not depth:
            return value
        key, _, rest = path.partition(".")
        groups.setdefault("content" if key == "contents" else key, []).append((rest, value))
    found = {key: _nested(inner, depth - 1) for key, inner in groups.items()}
    if found and all(key.isdecimal() for key in found):
        return [found[key] for key in sorted(found, key=lambda key: (len(key), key))]
    # OpenInference names the kind of each item once more.
    return first_of(found, ("message", "tool_call", "message_content", "tool", "json_schema")) or found


def _messages_in_events(events: list[Object]) -> tuple[list[Any], dict[str, Any]]:
    """The request's messages, and the response."""
    told, choices = [], []
    for event in events:
        body = _attributes(event)
        body = body.object("gen_ai.event.content") or body
        match str(event.get("name")).split("."):
            case ["gen_ai", role, "message"]:
                told.append({"role": role, "tool_call_id": body.get("id"), **body})
            case ["gen_ai", "choice"]:
                choices.append(body | {"message": body.object("message") or {"content": body.get("message")}})
    return told, {"choices": choices}


OPENTELEMETRY = RecordPreset(
    "opentelemetry", "OpenTelemetry spans", _is_opentelemetry, _read_opentelemetry, gives="calls"
)
