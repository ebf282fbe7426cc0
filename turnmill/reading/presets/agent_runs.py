"""The trajectories of agents that ran a task: Harbor's ATIF, and SWE-agent's."""

import re
from collections import defaultdict
from collections.abc import Iterator

from turnmill.reading.presets.api_messages import as_parts, is_finished, text_in
from turnmill.reading.presets.preset import (
    Context,
    Found,
    Message,
    Object,
    RecordPreset,
    as_context,
    chats_of_session,
)
from turnmill.reading.problems import LeftOut, Reason, RecordError

# The Agent Trajectory Interchange Format, in which a step has a reply, its calls and their results.

_ATIF_READ = ("source", "message", "observation", "is_copied_context", "llm_call_count", "tool_calls")
_ATIF_METADATA = ("step_id", "timestamp", "model_name", "reasoning_effort", "metrics", "extra")
# All that Harbor keeps in a job's folder beside the trajectories.
_HARBOR_SIDE_FILES = (
    r"(^|/)(agent/(?!trajectory[^/]*\.json(\.\w+)?$)|(verifier|artifacts)/"
    r"|(config|lock|results?)\.json$|(trial|job)\.log$|exception\.txt$)"
)
# Harbor's own agent, Terminus, gets no result for this call.
_SUBMIT = "mark_task_complete"


def _is_atif(record: Object) -> bool:
    is_named = str(record.get("schema_version")).startswith("ATIF")
    return is_named or {"step_id", "source", "message"} <= record.first("steps").keys()


def _read_atif(record: Object) -> Found:
    """A subagent's trajectory and a continuation share their run's split."""
    session = record.key("session_id", "trajectory_id")
    family, trajectories = session and re.sub(r"-(cont|summarization)-\d.*", "", session), [record]
    for trajectory in trajectories:
        trajectories += trajectory.objects("subagent_trajectories")
        # A converted Claude Code session has its subagents' steps among its own.
        threads: dict[str | None, list[Object]] = defaultdict(list)
        for step in trajectory.messages("steps"):
            if step.get("source") not in ("system", "user", "agent"):
                raise RecordError(Reason.UNUSABLE, "a step's `source` is none of system, user and agent")
            is_aside = step.value("extra.is_sidechain")
            threads[step.key("extra.agent_id", "extra.is_sidechain") if is_aside else None].append(step)
        contexts = [context for steps in threads.values() for context in _atif_contexts(steps)]
        chat_id = trajectory.key("trajectory_id", "session_id") or session
        yield from chats_of_session(contexts, chat_id, family, trajectory.value("agent.tool_definitions"))


def _atif_contexts(steps: list[Object]) -> list[Context]:
    contexts: list[Context] = [[]]
    for step in steps:
        results = step.objects("observation.results")
        if step.get("source") == "agent":
            contexts[-1] += _agent_step(step, results)
            continue
        shown = [{"role": "user", "content": each["content"]} for each in results if each.get("content")]
        if _is_compaction(step, results):
            contexts.append([LeftOut.NOTICE, *_instructions(steps, has_summary=bool(shown)), *shown])
        else:
            contexts[-1] += [_atif_message(step), *shown]
    return contexts


def _is_compaction(step: Object, results: list[Object]) -> bool:
    """Before ATIF had a mark for it, Terminus only pointed to the subagents that wrote the summary."""
    if boundary := step.value("extra.context_management.boundary"):
        return bool(boundary == "replace")
    return any("summarization" in str(each.get("subagent_trajectory_ref")) for each in results)


def _instructions(steps: list[Object], has_summary: bool) -> list[Message]:
    """What outlasts a compaction: the system prompt. Terminus has that in its first user message."""
    is_kept = steps[0].get("source") == "system" or (steps[0].get("source") == "user" and not has_summary)
    return [_atif_message(steps[0])] * (is_kept and not steps[0].value("extra.context_management"))


def _atif_message(step: Object) -> Message:
    role = "assistant" if step.get("source") == "agent" else step.get("source")
    return step.without(*_ATIF_READ, *_ATIF_METADATA) | {"role": role, "content": step.get("message")}


def _agent_step(step: Object, results: list[Object]) -> Iterator[Message | LeftOut]:
    calls = [
        {
            "id": each.key("tool_call_id"),
            "name": each.get("function_name"),
            "arguments": each.get("arguments"),
        }
        for each in step.objects("tool_calls")
    ]
    reply = _atif_message(step) | {"tool_calls": calls, "incomplete": not is_finished(step.object("extra"))}
    if step.get("is_copied_context") or step.key("llm_call_count") == "0":
        yield from as_context(reply, LeftOut.RESENT if step.get("is_copied_context") else LeftOut.SCRIPTED)
    else:
        yield reply
    # Commands typed into one terminal share its output, which names none of them and follows the last.
    answered = [each.key("source_call_id") for each in results]
    waiting = [call for call in calls if call["id"] is None or call["id"] not in answered]
    for call in waiting[: max(len(waiting) - answered.count(None), 0)]:
        if None in answered or (results and call["name"] == _SUBMIT):
            yield {"role": "tool", "content": "", "tool_call_id": call["id"]}
    for result, call_id in zip(results, answered, strict=True):
        if result.get("content") is None and result.get("subagent_trajectory_ref"):
            yield LeftOut.NO_HISTORY
        else:
            others = result.without("source_call_id", "subagent_trajectory_ref", "extra")
            yield others | {"role": "tool", "content": result.get("content") or "", "tool_call_id": call_id}


ATIF = RecordPreset("atif", "ATIF trajectories", _is_atif, _read_atif, _HARBOR_SIDE_FILES)


# SWE-agent's `.traj` files. Their `history` has the messages, which their `trajectory` repeats as steps.

_SWE_READ = ("agent", "is_demo", "thinking_blocks", "tool_call_ids")
# The thought and the action are parsed out of the content.
_SWE_METADATA = ("thought", "action", "message_type", "tags", "cache_control")
_SWE_SIDE_FILES = r"\.(pred|patch|log|yaml)$|(^|/)(all_preds\.jsonl|(preds|results)\.json)$"
_COMMAND = re.compile(r"(?ms)^(\w+):\n  docstring: (.*?)\s*^  signature: (.*?)(?=^\w+:\n  docstring: |\Z)")
_ARGUMENT = re.compile(r"(?m)^    - (\S+) \((\w+)\) \[(required|optional)\]: (.*)")


def _is_swe_agent(record: Object) -> bool:
    """The start of a large file shows only its steps."""
    has_steps = {"action", "observation", "response", "thought"} <= record.first("trajectory").keys()
    is_run = "trajectory" in record or "message_type" in record.first("history")
    return has_steps or (is_run and {"role", "agent"} <= record.first("history").keys())


def _read_swe_agent(record: Object) -> Found:
    contexts: dict[str | None, Context] = defaultdict(list)
    for entry in record.messages("history"):
        contexts[entry.key("agent")] += _swe_messages(entry)
    config = record.object("replay_config")
    task = config.key("problem_statement.id") or record.key("instance_id")
    return chats_of_session([*contexts.values()], task, task, _swe_tools(config.object("agent.tools")))


def _swe_messages(entry: Object) -> Iterator[Message | LeftOut]:
    message = entry.without(*_SWE_READ, *_SWE_METADATA)
    if entry.get("role") != "assistant":
        yield {"tool_call_id": next(iter(entry.array("tool_call_ids")), None)} | message
    elif text_in(entry.get("content")).startswith("Exit due to "):  # which SWE-agent writes when it gives up
        yield LeftOut.SCRIPTED
    else:
        message["content"] = [*entry.array("thinking_blocks"), *as_parts(entry.get("content"))]
        yield from as_context(message, LeftOut.SCRIPTED) if entry.get("is_demo") else [message]


def _swe_tools(settings: Object) -> list[Message]:
    """A file has the tools only as their documentation. Without function calling, that is in the prompt."""
    if settings.value("parse_function.type") != "function_calling":
        return []
    tools = []
    for name, description, usage in _COMMAND.findall(settings.text("command_docs")):
        arguments = _ARGUMENT.findall(usage)
        parameters = {
            "type": "object",
            "properties": {key: {"type": kind, "description": text} for key, kind, _, text in arguments},
            "required": [key for key, _, need, _ in arguments if need == "required"],
        }
        tools.append({"name": name, "description": description, "parameters": parameters})
    return tools


SWE_AGENT = RecordPreset(
    "swe_agent", "SWE-agent trajectories", _is_swe_agent, _read_swe_agent, _SWE_SIDE_FILES
)
