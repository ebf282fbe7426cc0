"""Logs of calls to models: LiteLLM's, Bedrock's, a program's own, and Langfuse's and LangSmith's traces."""

import re
from typing import Any

from turnmill.reading.presets.api_calls import history_in, read_call, request_in, session_in
from turnmill.reading.presets.api_messages import (
    Reply,
    has_failed,
    is_finished,
    reached_limit,
    reply_in,
    role_of,
)
from turnmill.reading.presets.preset import Found, Object, RecordPreset, Request
from turnmill.reading.problems import AmbiguityError, LeftOut, Reason, RecordError
from turnmill.reading.values import as_json, as_text, at, decode_json, is_prose

# LiteLLM's standard logging payload, and the rows of its spend log.

_CHATS = ("completion", "responses", "messages", "generate_content")
# What LiteLLM writes in place of text that it was told to hide, or found too long to store.
_HIDDEN = ("redacted-by-litellm", "litellm_truncated", "truncated by litellm")
_OMITTED = ("[image omitted]", "[file omitted]", "[audio omitted]")
# What a chat template may add to a prompt.
_TEMPLATE_TOKENS = 100


def _is_litellm(record: Object) -> bool:
    has_outcome = "response" in record or "error_str" in record
    return "call_type" in record and has_outcome and ("messages" in record or "request_id" in record)


def _read_litellm(record: Object) -> Found:
    if has_failed(record):
        return [LeftOut.FAILED]
    if not any(kind in str(record.get("call_type", "completion")) for kind in _CHATS):
        return [LeftOut.NO_CHAT]
    sent, response = record.object("proxy_server_request"), record.value("response")
    request = Object(record.object("model_parameters") | (sent.object("body") or sent))
    if messages := record.value("messages"):
        request["messages"] = messages
    # A spend log that is set to keep only the latest turn has nothing else of the request.
    is_bare = bool(sent) and sent.keys() <= {"model", "messages", "input"}
    written = as_json([request, response])
    if any(mark in written for mark in _HIDDEN + _OMITTED * is_bare):
        return [LeftOut.NO_HISTORY]
    if is_bare:
        _refuse_missing_history(history_in(request), record.key("prompt_tokens") or "")
    # `trace_id`, and a spend log's `session_id`, are made up for each call unless the caller sent one.
    holders = (record.get("metadata"), record.value("metadata.requester_metadata"), request.get("metadata"))
    session = request.get("litellm_session_id") or session_in(*holders, "request_id" not in record and record)
    return read_call(request, response, record.value("id", "request_id"), session)


def _refuse_missing_history(history: list[Any], tokens: str) -> None:
    """No text has more tokens than bytes, though an image may.

    A call that lacks only a short history looks like a new chat, so one that shows it stops the whole log.
    """
    is_text = all(isinstance(at(each, ("content",)) or each, str) for each in history)
    most = len(as_json(history).encode()) + _TEMPLATE_TOKENS
    if history and is_text and tokens.isdecimal() and int(tokens[:12]) > most:
        raise AmbiguityError(
            "has a call with more prompt tokens than its logged request could have. LiteLLM may be set to "
            "keep only the latest turn, and then no call in its spend log is fit to train on, so log whole "
            "requests. If the requests are whole, set `ignore: [prompt_tokens]`."
        )


LITELLM = RecordPreset(
    "litellm", "a LiteLLM log", _is_litellm, _read_litellm, gives="calls", ignorable=("prompt_tokens",)
)


# Amazon Bedrock's log of model invocations, as it writes it to S3.

_BEDROCK_SIDE_FILES = r"(^|/)(data/[^/]+_(in|out)put[^/]*|amazon-bedrock-logs-permission-check)$"


def _is_bedrock(record: Object) -> bool:
    return record.get("schemaType") == "ModelInvocationLog"


def _read_bedrock(record: Object) -> Found:
    if has_failed(record):
        return [LeftOut.FAILED]
    request, response = record.value("input.inputBodyJson"), record.value("output.outputBodyJson")
    if not (request and response):  # a large body is in a file of its own
        return [LeftOut.NO_HISTORY]
    return read_call(request, response, record.get("requestId"), session_in(record.get("requestMetadata")))


BEDROCK = RecordPreset(
    "bedrock", "a Bedrock log", _is_bedrock, _read_bedrock, _BEDROCK_SIDE_FILES, gives="calls"
)


# A program's or a gateway's own log of calls to OpenAI, Anthropic, Gemini and APIs like theirs.

_REQUESTS = ("request", "request_body", "requestBody", "reqPayload", "req")
_ARGUMENTS = ("body", "inputs", "kwargs", "params")
_RESPONSES = ("response", "response_body", "responseBody", "respPayload", "res", "resp")
_OUTPUTS = ("output", "outputs", "completion", "result", "chunks", "response_chunks")
# Training sets also pair a list of messages with a reply, and may rate it or offer two.
_RATED = ("chosen", "rejected", "label", "kto_tag", "weight")


def _is_request_log(record: Object) -> bool:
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


def _read_request_log(record: Object) -> Found:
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
    """The record's request, and the history in it."""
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


REQUEST_LOG = RecordPreset(
    "request_log", "a log of requests and responses", _is_request_log, _read_request_log, gives="calls"
)


# Of a trace, only the calls to models are read.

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
