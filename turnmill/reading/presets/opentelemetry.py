"""OpenTelemetry's spans and log records of calls to models, as OTLP, Jaeger, Tempo and tables have them.

The messages are in `gen_ai.input.messages`, or in one event each as before that, or in numbered attributes as
OpenLLMetry and OpenInference write them.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.presets.api_calls import read_call
from turnmill.reading.presets.api_messages import Reply, is_finished, reached_limit, reply_in
from turnmill.reading.presets.preset import (
    FilePreset,
    Found,
    Numbered,
    Object,
    RecordPreset,
    first_values,
    json_values,
    object_in,
)
from turnmill.reading.problems import LeftOut, Reason, RecordError
from turnmill.reading.values import as_key, at, first_of, is_blank, unpacked

# The keys under which an export nests its spans. `data` is Jaeger's, and `batches` and `trace` are Tempo's.
_OTLP = ("resourceSpans", "resourceLogs", "resource_spans", "resource_logs")
_SCOPES = ("scopeSpans", "instrumentationLibrarySpans", "scopeLogs", "scope_spans", "scope_logs")
_NESTING = (*_OTLP, *_SCOPES, "spans", "logRecords", "log_records", "data", "batches", "trace", "result")
_ATTRIBUTES = ("attributes", "SpanAttributes", "span_attributes", "LogAttributes", "tags", "fields")
_SPAN_IDS = ("context.spanId", "spanId", "spanID", "SpanId", "context.span_id", "span_id")
_TRACE_IDS = ("traceId", "TraceId", "trace_id")
_EVENT_NAMES = ("eventName", "event_name", "EventName", "event.name", "event", "name")
_EVENT = re.compile(r"gen_ai\.(?:(system|developer|user|assistant|tool)\.message|choice)")

# An attribute that has the messages of a request, under a name that is not one of _INPUTS.
_MESSAGES = re.compile(r"(prompt|request)\.messages$")
_CHATS = ("chat", "generate_content", "text_completion", None)
_INPUTS = ("gen_ai.input.messages", "gen_ai.prompt", "llm.input_messages")
_OUTPUTS = ("gen_ai.output.messages", "gen_ai.completion", "llm.output_messages")
_TOOLS = ("gen_ai.tool.definitions", "llm.request.functions", "llm.tools")
_FINISHES = ("gen_ai.response.finish_reasons", "gen_ai.response.finish_reason", "llm.finish_reason")
_TOKENS = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion")

# The log records of each span whose reply has not come yet.
_Waiting = defaultdict[tuple[str | None, str | None], list[Object]]


def _is_opentelemetry(record: Object) -> bool:
    """Jaeger's and Tempo's traces count whatever they hold, since the first may have no call to a model."""
    is_trace = {"traceID", "spans"} <= record.keys() or not record.first("batches").keys().isdisjoint(_SCOPES)
    return is_trace or not record.keys().isdisjoint(_OTLP) or any(map(_is_about_a_model, _spans(record)))


def _is_about_a_model(span: Object) -> bool:
    fields = _attributes(span)
    is_named = any(key.startswith(("gen_ai.", "llm.input_messages")) for key in fields)
    return is_named or "input_messages" in fields.object("llm") or bool(_event_in(span))


def _read_opentelemetry(record: Object) -> Found:
    waiting: _Waiting = defaultdict(list)
    yield from _read_record(record, waiting)
    yield from [LeftOut.NO_HISTORY] * len(waiting)


def _spans(record: Object) -> Iterator[Object]:
    """The spans or log records that a record holds, or else the record itself."""
    keys = [key for key in _NESTING if key in record and record.keys().isdisjoint(_ATTRIBUTES)]
    inner = [each for key in keys for each in record.objects(key) or [record.object(key)] if each]
    yield from (span for each in inner for span in _spans(each)) if inner else [record]


def _read_record(record: Object, waiting: _Waiting) -> Found:
    """A log has a record for each message of a request, and then one for each choice."""
    for span in _spans(record):
        if not (event := _event_in(span)):
            yield from _read_span(span, span.objects("events", "logs"))
            continue
        key = span.key(*_TRACE_IDS), span.key(*_SPAN_IDS)
        if event[1]:
            waiting[key].append(span)
        elif told := waiting.pop(key, None):
            yield from _read_span(span, [*told, span])
        else:
            yield LeftOut.OTHER_BRANCH if _body(span).get("index") else LeftOut.NO_HISTORY


def _read_span(span: Object, events: list[Object]) -> Found:
    fields = Object(item for each in (*events, span) for item in _attributes(each).items())
    # An agent's span has its question and its answer, without the steps between them.
    kind = fields.value("openinference.span.kind") or "LLM"
    if fields.value("gen_ai.operation.name") not in _CHATS or kind != "LLM":
        return [LeftOut.NO_CHAT]
    status = span.value("status.code", "status.status_code", "status_code", "StatusCode")
    status = status or fields.value("otel.status_code")
    if (
        fields.value("error.type")
        or fields.get("error") is True
        or status == 2
        or "ERROR" in str(status).upper()
    ):
        return [LeftOut.FAILED]
    told, chosen = _messages_in_events(events)
    if told and not any(first_of(each, ("content", "parts", "tool_calls")) for each in told):
        return [LeftOut.NO_HISTORY]  # the content was not captured
    parameters = fields.object("llm.invocation_parameters")
    request = {
        "messages": _listed(fields, _INPUTS) or told,
        "system": unpacked(fields.value("gen_ai.system_instructions")),
        "tools": _listed(fields, _TOOLS) or parameters.value("tools"),
    }
    if not request["messages"] and (unknown := next(filter(_MESSAGES.search, fields), None)):
        detail = f"a span has its messages in {unknown!r:.60}. Convert it with `reader: FILE:FUNCTION`."
        raise RecordError(Reason.MISSING_FIELD, detail)
    response = _listed(fields, _OUTPUTS) or chosen
    # Any other text is what the model said, even if it is JSON.
    if isinstance(response, str) and not reply_in(response):
        response = {"role": "assistant", "content": response}
    session = fields.value("gen_ai.conversation.id", "session.id")
    return read_call(request, response, span.value(*_SPAN_IDS), session, _is_whole(fields, parameters))


def _is_whole(fields: Object, parameters: Object) -> bool:
    """The finish reason may be in an attribute, in the response beside the messages, or nowhere."""
    if reason := next(iter(fields.array(*_FINISHES)), None) or fields.value(*_FINISHES):
        return is_finished({"finish_reason": reason})
    if isinstance(reply := reply_in(fields.object("output.value")), Reply) and not reply.is_whole:
        return False
    limits = Object({"max_tokens": fields.value("gen_ai.request.max_tokens")} | parameters)
    return not reached_limit(limits, fields.value(*_TOKENS))


def _attributes(span: Object) -> Object:
    """OTLP and Jaeger have them as a list of keys and values. A table may have a column for each."""
    for name in _ATTRIBUTES:
        listed = span.objects(name) if name in span else []
        if found := _pairs([each for each in listed if "key" in each]) or object_in(span.get(name)):
            return found
    return Object(
        (key.removeprefix("attributes."), value) for key, value in span.items() if not is_blank(value)
    )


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
    for name in names:
        if (whole := fields.value(name)) is not None:
            return _nested([*_spread(unpacked(whole))]) if name.startswith("llm.") else whole
    for name in names:
        spread = [(key[len(name) + 1 :], fields[key]) for key in fields if key.startswith(name + ".")]
        if isinstance(found := _nested(spread), list):
            return found
    return None


def _spread(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Phoenix's exports put OpenInference's attributes together in part, with keys such as `message.role`."""
    is_data = (
        path.endswith(("arguments", "json_schema", "parameters", "content")) and "_content" not in path[-8:]
    )
    if is_data or not value or not isinstance(value, dict | list):
        yield from [(path, value)] * (value is not None)
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _spread(inner, f"{path}.{key}" if path else str(key))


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


def _event_in(event: Object) -> re.Match[str] | None:
    """The name of an event that has a message or a choice. Its group is the message's role."""
    names = (as_key(each.get(name)) for each in (event, _attributes(event)) for name in _EVENT_NAMES)
    return next(filter(None, (_EVENT.fullmatch(name) for name in names if name)), None)


def _body(event: Object) -> Object:
    body, fields = event.object("body", "Body"), _attributes(event)
    body = object_in(_plain(body)) if body.keys() & {"kvlistValue", "stringValue"} else body
    if body or "body" in event:
        return body
    return fields.object("gen_ai.event.content") or Object(fields.without(*_EVENT_NAMES[:-1]))


def _messages_in_events(events: list[Object]) -> tuple[list[Any], dict[str, Any]]:
    """The request's messages, and the response."""
    told, choices = [], []
    for event, name in ((each, name) for each in events if (name := _event_in(each))):
        body = _body(event)
        if name[1]:
            # Google's agents call every event a user's, and have the true role within the content.
            inner = body["content"] if isinstance(at(body, ("content", "parts")), list) else body
            told.append({"role": name[1], "tool_call_id": body.get("id"), **inner})
        else:
            said = body.value("message", "content")  # Gemini's choices have a message in `content`
            is_message = isinstance(said, dict) or ("message" in body and object_in(said))
            choices.append(body | {"message": object_in(said) if is_message else {"content": said}})
    return told, {"choices": choices}


OPENTELEMETRY = RecordPreset(
    "opentelemetry", "OpenTelemetry spans", _is_opentelemetry, _read_opentelemetry, gives="calls"
)


# An exporter cuts a log into batches wherever it likes, so the records of one call may be on several lines.


def _is_log(file: ShardFile) -> bool:
    records = first_values(file, "gen_ai.user.message") or first_values(file, "gen_ai.system.message")
    return any(_event_in(span) for record in records for span in _spans(record))


def _read_log(file: ShardFile) -> Numbered:
    waiting: _Waiting = defaultdict(list)
    number = 0
    for number, record in json_values(file):
        yield number, record if isinstance(record, RecordError) else _read_record(object_in(record), waiting)
    if waiting:
        yield number + 1, [LeftOut.FAILED] * len(waiting)


OPENTELEMETRY_LOGS = FilePreset(
    "opentelemetry_logs", "an OpenTelemetry log", _is_log, _read_log, gives="calls"
)
