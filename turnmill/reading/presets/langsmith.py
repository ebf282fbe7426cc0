"""LangSmith's runs, listed flat or nested in their traces."""

from turnmill.reading.presets.preset import Found, LeftOut, Object, RecordPreset
from turnmill.reading.presets.shared.api_calls import read_call, request_in, session_in
from turnmill.reading.presets.shared.api_replies import has_failed


def _fits(record: Object) -> bool:
    return "run_type" in record and "inputs" in record


def _read(record: Object) -> Found:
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


PRESET = RecordPreset("langsmith", "a LangSmith export", _fits, _read)
