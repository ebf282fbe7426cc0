"""The traces of Langfuse and LangSmith, of which only the calls to models are read."""

import re
from typing import Any

from turnmill.reading.presets.api_calls import history_in, read_call, request_in, session_in
from turnmill.reading.presets.api_messages import Reply, has_failed, is_finished, reached_limit, reply_in
from turnmill.reading.presets.preset import Found, LeftOut, Object, RecordPreset
from turnmill.reading.problems import Reason, RecordError
from turnmill.reading.values import as_text, at, decode_json

# Langfuse's observations, as its API, its tables and its exports to storage give them.

_TYPES = ("GENERATION", "SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EMBEDDING")
_DEFINES = {"function", "parameters", "input_schema", "function_declarations", "toolSpec"}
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
    if record.get("type") != "GENERATION" or "embedding" in str(record.get("name")).lower():
        return [LeftOut.NO_CHAT]
    if record.get("level") == "ERROR":
        return [LeftOut.FAILED]
    parameters = record.object("modelParameters", "model_parameters")
    request = Object(parameters | request_in(_unquoted(record.value("input"))))
    history, metadata = history_in(request), record.object("metadata")
    if tools := [each["content"] for each in history if _is_definition(each)]:
        request.update(messages=[each for each in history if not _is_definition(each)], tools=tools)
    response = _unquoted(record.value("output"))
    # Of a streamed reply there are only its words, which may be JSON.
    is_bare = response and metadata.value("finish_reason", "response_format", "text_format")
    if is_bare and not isinstance(reply_in(response), Reply):
        response = {"role": "assistant", "content": as_text(response)}
    is_whole = is_finished(metadata) and not reached_limit(parameters, *_output_tokens(record))
    return _read_generation(
        request, response, record.get("id"), session_in(record, trace, metadata), is_whole
    )


def _is_definition(message: Any) -> bool:
    """The LangChain integration lists the tool definitions after the messages, as the model takes them."""
    content = at(message, ("content",))
    if not isinstance(content, dict) or message.get("tool_call_id"):
        return False
    return content.get("type") == "function" or (
        message.get("role") == "tool" and bool(content.keys() & _DEFINES)
    )


def _output_tokens(record: Object) -> tuple[Any, int]:
    """The reply's tokens without and with those of its reasoning, which Langfuse counts apart."""
    usage = record.object("usageDetails", "usage_details", "usage")
    counts = (count for name, count in usage.items() if name.startswith("output") and isinstance(count, int))
    return usage.get("output") or record.value("completionTokens", "outputUsage"), sum(counts)


def _read_generation(request: Object, response: Any, call_id: Any, session: Any, is_whole: bool) -> Found:
    """A program may trace its own function as a generation, whose arguments are not what the model saw."""
    if response and not history_in(request):
        if "messages" in request:  # the tracer was told to hide them
            return [LeftOut.NO_HISTORY]
        detail = (
            "a reply's request has no messages in a known place. Convert it with `reader: FILE:FUNCTION`."
        )
        raise RecordError(Reason.MISSING_FIELD, detail)
    return read_call(request, response, call_id, session, is_whole)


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
            request = Object(run.object("extra.invocation_params") | request_in(run.object("inputs") or None))
            response = run.array("outputs.messages")[-1:] or run.object("outputs")
            # The run's own `session_id` is that of its project.
            session = session_in(run.value("extra.metadata"))
            is_whole = not reached_limit(
                request, run.value("completion_tokens", "outputs.usage_metadata.output_tokens")
            )
            yield from _read_generation(request, response, run.get("id"), session, is_whole)


LANGSMITH = RecordPreset("langsmith", "a LangSmith export", _is_langsmith, _read_langsmith, gives="calls")
