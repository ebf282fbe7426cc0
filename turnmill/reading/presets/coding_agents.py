"""The session files of Claude Code, Codex CLI, pi and Gemini CLI, as their models saw them."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.messages.content_parts import kind_of
from turnmill.reading.presets.api_messages import as_parts, is_finished, messages_of, text_in
from turnmill.reading.presets.preset import (
    Context,
    FilePreset,
    Found,
    Message,
    Numbered,
    Object,
    as_context,
    branch_to,
    chats_of_session,
    first_values,
    json_values,
    object_in,
)
from turnmill.reading.problems import LeftOut, RecordError

Said = Iterator[Message | LeftOut]


def _sessions(
    file: ShardFile, is_header: Callable[[Object], bool], read: Callable[[list[Object]], Found]
) -> Numbered:
    """Each session's lines, read together. Where files were joined, each session starts with its header.

    A header right after another starts none: a fork of Codex's repeats that of its parent there.
    """
    sessions: list[tuple[int, list[Object]]] = []
    is_broken = False
    for number, record in json_values(file):
        if isinstance(record, RecordError):
            is_broken = bool(sessions)
            yield number, record
            continue
        line, last = object_in(record), sessions[-1][1][-1] if sessions else None
        if last is None or (is_header(line) and ("messages" in line or not is_header(last))):
            sessions.append((number, []))
            is_broken = False
        if is_broken:  # what follows a damaged line may answer it
            yield number, [LeftOut.NO_HISTORY]
        else:
            sessions[-1][1].append(line)
    yield from ((number, read(lines)) for number, lines in sessions)


def _as_history(kept: Context) -> Said:
    """What a compaction carries over. Its replies get loss in the context in which they were written."""
    for each in kept:
        if isinstance(each, dict):
            yield from as_context(each, LeftOut.RESENT) if each["role"] == "assistant" else [each]


def _user(content: Any) -> Message:
    return {"role": "user", "content": content}


# Claude Code writes a line for each part of a message, linked to the line before it.

# What the program writes in the user's name.
_NOTICE = re.compile(
    r"(?s)\s*(<(local-)?command-|Caveat: The messages below|\[Request interrupted"
    r"|(?>\s*<system-reminder>.*?</system-reminder>)+\s*$)"
)
_TYPED = re.compile(r"(?s)<command-(?:name|args)>(.*?)</command-")
_CLAUDE_CODE_METADATA = ("id", "type", "model", "usage", "stop_reason", "stop_sequence", "stop_details")
_CLAUDE_CODE_SIDE_FILES = r"(^|/)(tool-results/|memory/|sessions-index\.json$)|\.meta\.json$"


def _is_claude_code(file: ShardFile) -> bool:
    """Summaries and snapshots may come before the first message."""
    return any(
        {"parentUuid", "sessionId", "uuid"} <= record.keys() and "parts" not in record.object("message")
        for record in first_values(file, "parentUuid")
    )


def _read_claude_code(file: ShardFile) -> Numbered:
    """A conversation for each line with no parent: the first, that after a compaction, and a subagent's."""
    trees: dict[int, dict[str, Object]] = {}
    roots: dict[str | None, int] = {}
    last, records = Object(), [(number, record, object_in(record)) for number, record in json_values(file)]
    linked = {text_in(_attached(line)) for *_, line in records if "attachment" in line}
    for number, record, line in records:
        if (key := line.key("uuid")) is not None and key not in roots:
            roots[key] = roots.get(line.key("parentUuid"), number)
            trees.setdefault(roots[key], {})[key] = last = line
        elif (
            key is None
            and (prompt := _attached(line))
            and ("attachment" in line or text_in(prompt) not in linked)
        ):
            # Some versions link a queued prompt to no line, and some show it only as it leaves the queue.
            last.setdefault("queued", []).append(line)
        else:
            yield number, record if isinstance(record, RecordError) else [LeftOut.NOTICE]
    yield from ((number, _read_tree(lines)) for number, lines in trees.items())


def _read_tree(lines: dict[str, Object]) -> Found:
    kept = [*_kept_lines(lines)]
    yield from [LeftOut.OTHER_BRANCH] * (len(lines) - len(kept))
    said = [*_claude_code_messages([each for line in kept for each in (line, *line.get("queued", ()))])]
    root, first = next(iter(lines.values())), next((each for each in said if isinstance(each, dict)), {})
    is_answer = first.get("role") == "assistant" or "result" in map(kind_of, as_parts(first.get("content")))
    if is_answer and root.get("parentUuid"):  # the line that it answers is missing or damaged
        yield LeftOut.NO_HISTORY
    else:
        yield from chats_of_session([said], root.key("sessionId"), root.key("sessionId"))


def _kept_lines(lines: dict[str, Object]) -> Iterator[Object]:
    """The branch of the last message. Parallel calls and their results hang off it."""
    leaf = next((key for key in reversed(lines) if lines[key].get("message")), None)
    branch = branch_to(leaf, lines, "parentUuid")
    replies, calls = {line.key("message.id") for line in branch.values()} - {None}, set[str | None]()
    for key, line in lines.items():
        parts = line.objects("message.content")
        answers = any(part.key("tool_use_id") in calls for part in parts)
        if key in branch or line.key("message.id") in replies or answers:
            calls |= {part.key("id") for part in parts} - {None}
            yield line


def _claude_code_messages(lines: list[Object]) -> Said:
    """Calls run while their reply is being written, so results and prompts may stand among its lines."""
    reply, written, prompts, is_answered = Message(), Object(), list[Any](), False
    for line in lines:
        message = line.object("message")
        parts = as_parts(message.get("content") if message else _attached(line))
        if line.get("isApiErrorMessage") or message.get("model") == "<synthetic>":
            yield LeftOut.FAILED
        elif "assistant" in (line.get("type"), message.get("role")):
            if not _continues(line, written, is_interleaved=is_answered or bool(prompts)):
                yield from _prompts(prompts, is_needed=not is_answered)
                prompts, is_answered = [], False
                yield (
                    reply := message.without(*_CLAUDE_CODE_METADATA) | {"role": "assistant", "content": []}
                )
            reply["content"] += [
                each for each in as_parts(message.get("content")) if each not in reply["content"]
            ]
            reply["incomplete"], written = not is_finished(message), line
        elif "result" in map(kind_of, parts):
            is_answered = True
            yield message | _user(parts)
        elif parts:
            is_stopped = text_in(parts).startswith("[Request interrupted by user]") and not is_answered
            reply["incomplete"] = reply.get("incomplete") or (
                is_stopped and not prompts and not written.value("message.stop_reason")
            )
            prompts.append(parts)
        else:
            yield LeftOut.NOTICE
    yield from _prompts(prompts, is_needed=False)


def _attached(line: Object) -> Any:
    """A prompt that was typed while the agent worked, or a file that a prompt mentions."""
    if line.get("type") == "queue-operation" and line.get("operation") == "remove":
        return line.get("content")
    return line.value("attachment.prompt", "attachment.content.file.content")


def _continues(line: Object, before: Object, is_interleaved: bool) -> bool:
    """Whether two lines are of one reply. After a result, only more calls can be."""
    is_same = bool(before) and all(line.key(name) == before.key(name) for name in ("message.id", "requestId"))
    kinds = {kind_of(each.first("message.content")) for each in (line, before)}
    return is_same and (not is_interleaved or (kinds == {"call"} and bool(line.key("message.id"))))


def _prompts(prompts: list[Any], is_needed: bool) -> Said:
    """A command gives way to the prompt that it stands for. A notice stays if it is all that was asked."""
    typed = [each for each in prompts if not all(_NOTICE.match(text_in([part])) for part in each)]
    if is_needed and prompts and not typed:
        typed = [" ".join(_TYPED.findall(text_in(prompts[-1]))) or prompts[-1]]
    yield from map(_user, typed)
    yield from [LeftOut.NOTICE] * (len(prompts) - len(typed))


CLAUDE_CODE = FilePreset(
    "claude_code", "a Claude Code session", _is_claude_code, _read_claude_code, _CLAUDE_CODE_SIDE_FILES
)


# Codex CLI's rollouts have the items of OpenAI's Responses, among events that repeat them for the screen.

# What Codex tells the model in the user's name, which starts no turn.
_INJECTED = re.compile(r"\s*(<[a-z_]+>|# AGENTS\.md instructions)")
_EVENT_ROLES = {"user_message": "user", "agent_message": "assistant"}
_CODEX_SIDE_FILES = r"(^|/)(history|session_index)\.jsonl$"


def _is_codex(file: ShardFile) -> bool:
    """The first versions wrote the items bare, after a line with the session's id."""
    if any(
        line.get("type") == "session_meta" and "payload" in line
        for line in first_values(file, "session_meta")
    ):
        return True
    return any(line == {"record_type": "state"} for line in first_values(file, "record_type"))


def _read_codex(file: ShardFile) -> Numbered:
    return _sessions(file, lambda line: line.get("type") == "session_meta", _read_rollout)


def _read_rollout(lines: list[Object]) -> Found:
    about, left_out = lines[0].object("payload") or lines[0], list[LeftOut]()
    # For each context, the items that a compaction carried over and those that followed.
    spells: list[tuple[list[Object], list[Object]]] = [([], [])]
    for line in _with_lone_events(lines[1:]):
        item, (kept, items) = line.object("payload") or line, spells[-1]
        is_item = line.get("type") == "response_item" or ("type" in line and item is line)
        if is_item and item.get("type") != "ghost_snapshot":
            items.append(Object(_user(item.get("content"))) if item.get("type") == "agent_message" else item)
        elif line.get("type") == "compacted" and (summary := _summary(item, [*kept, *items])):
            spells.append((summary, []))
        elif item.get("type") == "thread_rolled_back" and isinstance(count := item.get("num_turns"), int):
            left_out += _roll_back(spells, count)
        else:
            left_out.append(LeftOut.NOTICE)
    prompt = about.object("base_instructions").text("text")
    contexts: list[Context] = [
        [
            *[{"role": "system", "content": prompt}] * bool(prompt),
            *_as_history([*messages_of([*map(dict, kept)], [])]),
            *messages_of([*map(dict, items)], left_out),
        ]
        for kept, items in spells
    ]
    tools = [
        {
            "name": tool.get("name"),
            "description": tool.get("description"),
            "parameters": tool.get("inputSchema"),
        }
        for group in about.objects("dynamic_tools")
        for tool in group.objects("tools") or [group]
    ]
    yield from left_out
    yield from chats_of_session(contexts, about.key("id"), about.key("forked_from_id", "id"), tools, about)


def _with_lone_events(lines: list[Object]) -> Iterator[Object]:
    """The events of a role stand in for its messages where a file has none of those."""
    roles = {line.key("payload.role") for line in lines if line.get("type") == "response_item"}
    for line in lines:
        role = line.get("type") == "event_msg" and _EVENT_ROLES.get(line.text("payload.type"))
        yield (
            Object(type="message", role=role, content=line.value("payload.message"))
            if role and role not in roles
            else line
        )


def _summary(compacted: Object, before: list[Object]) -> list[Object]:
    """The items that replace the history. An encrypted summary gives none, so that the history stays."""
    items = [
        each for each in compacted.objects("replacement_history") if each.get("type") != "ghost_snapshot"
    ]
    if not items and (summary := compacted.text("message")):
        return [*(each for each in before if each.get("role") == "user"), Object(_user(summary))]
    return [] if any("compaction" in str(each.get("type")) for each in items) else items


def _roll_back(spells: list[tuple[list[Object], list[Object]]], turns: int) -> Iterator[LeftOut]:
    while turns > 0 and (spells[-1][1] or len(spells) > 1):
        if not spells[-1][1]:
            spells.pop()
            continue
        item = spells[-1][1].pop()
        turns -= item.get("role") == "user" and not _INJECTED.match(text_in(item.get("content")))
        yield LeftOut.OTHER_BRANCH


CODEX = FilePreset("codex", "a Codex CLI session", _is_codex, _read_codex, _CODEX_SIDE_FILES)


# pi writes a line for each message, linked to the one before it. Its first version had no links.

_PI_READ = ("type", "id", "parentId", "stopReason", "toolCallId", "toolName")
_PI_METADATA = ("timestamp", "api", "provider", "model", "usage", "errorMessage", "isError", "details")


def _is_pi(file: ShardFile) -> bool:
    headers = (line for line in first_values(file, "session") if line.get("type") == "session")
    return any({"id", "timestamp", "cwd"} <= header.keys() for header in headers)


def _read_pi(file: ShardFile) -> Numbered:
    return _sessions(file, lambda line: line.get("type") == "session", _read_pi_session)


def _read_pi_session(lines: list[Object]) -> Found:
    entries: dict[str | None, Object] = {}
    for place, line in enumerate(lines[1:], 1):
        # A line whose parent is missing follows the line before it.
        is_linked = line.key("parentId") in entries or line.get("parentId", "") is None
        parent = line.get("parentId") if is_linked else next(reversed(entries), None)
        entries[line.key("id") or str(place)] = Object(line, parentId=parent)
    branch = branch_to(next(reversed(entries), None), entries, "parentId")
    yield from [LeftOut.OTHER_BRANCH] * (len(entries) - len(branch))
    contexts: list[Context] = [[]]
    said: dict[str | None, Message | LeftOut] = {}
    for key, entry in branch.items():
        if entry.get("type") == "compaction":
            first = entry.key("firstKeptEntryId", "firstKeptEntryIndex")
            kept = [*said.values()][[*said].index(first) :] if first in said else []
            contexts.append([_user(entry.text("summary")), *_as_history(kept)])
        else:
            contexts[-1].append(said.setdefault(key, _pi_message(entry)))
    # A fork names its parent's file, whose name ends with the parent's id.
    forked = re.sub(r".*_|\.jsonl$", "", lines[0].text("parentSession", "branchedFrom"))
    yield from chats_of_session(contexts, lines[0].key("id"), forked or lines[0].key("id"), record=lines[0])


def _pi_message(entry: Object) -> Message | LeftOut:
    message = entry.object("message") or entry
    others, ending = message.without(*_PI_READ, *_PI_METADATA), message.get("stopReason")
    match message.get("role") or entry.get("type"):
        case "assistant" if ending == "error":
            return LeftOut.FAILED
        case "assistant":
            # The calls of an aborted reply were never run.
            parts = as_parts(message.get("content"))
            parts = [each for each in parts if ending != "aborted" or kind_of(each) != "call"]
            return others | {"content": parts, "incomplete": not is_finished(message)}
        case "toolResult":
            call = {"tool_call_id": message.get("toolCallId"), "name": message.get("toolName")}
            return others | call | {"role": "tool", "content": message.get("content") or ""}
        case "bashExecution" if not message.get("excludeFromContext"):
            return _user(f"$ {message.text('command')}\n{message.text('output')}")
        case "custom_message" | "branch_summary" | "branchSummary" | "hookMessage":
            return _user(message.value("content", "summary"))
        case "custom" if message is not entry:
            return _user(message.get("content"))
    return others if "role" in message and message["role"] != "bashExecution" else LeftOut.NOTICE


PI = FilePreset("pi", "a pi session", _is_pi, _read_pi)


# Gemini CLI saves a session as one object, or as lines that add, rewrite or take back its messages.

_GEMINI_READ = ("id", "is_copied", "type", "toolCalls", "thoughts")
_GEMINI_METADATA = ("timestamp", "model", "tokens", "displayContent")
_GEMINI_SIDE_FILES = r"(^|/)(logs\.json|shell_history|\.project_root)$|(^|/)(checkpoints|tool-outputs|bin)/"


def _is_gemini(file: ShardFile) -> bool:
    return any(
        {"sessionId", "projectHash"} <= line.keys() and "type" not in line
        for line in first_values(file, "projectHash")
    )


def _read_gemini(file: ShardFile) -> Numbered:
    return _sessions(file, lambda line: "projectHash" in line, _read_gemini_session)


def _read_gemini_session(lines: list[Object]) -> Found:
    contexts: list[dict[str | None, Object]] = [{}]
    for line in lines:
        messages = contexts[-1]
        if "$rewindTo" in line:
            while messages:
                yield LeftOut.OTHER_BRANCH
                if messages.popitem()[0] == line.key("$rewindTo"):
                    break
        elif "type" in line:
            messages[line.key("id") or str(len(messages))] = line
        elif given := line.objects("$set.messages", "messages"):
            listed = {each.key("id") or str(at): each for at, each in enumerate(given)}
            if any(each.get("type") == "gemini" for key, each in messages.items() if key not in listed):
                contexts.append({key: Object(each, is_copied=True) for key, each in listed.items()})
            else:  # old results may have been blanked since, but the replies were written from the first ones
                contexts[-1] = {key: messages.get(key, each) for key, each in listed.items()}
    session = lines[0].key("sessionId")
    said: list[Context] = [[*_gemini_messages([*each.values()])] for each in contexts]
    yield from chats_of_session(said, session, session, record=lines[0])


def _gemini_messages(entries: list[Object]) -> Said:
    answered: set[str | None] = set()
    for entry, following in zip(entries, [*entries[1:], Object()], strict=False):
        parts, others = as_parts(entry.get("content")), entry.without(*_GEMINI_READ, *_GEMINI_METADATA)
        is_command = text_in(parts).startswith(("/", "?")) and following.get("type") != "gemini"
        if entry.get("type") in ("info", "warning", "error") or (entry.get("type") == "user" and is_command):
            yield LeftOut.NOTICE
        elif entry.get("type") == "user":
            yield others | _user([*_unanswered(parts, answered)])
        else:
            answered.clear()
            reply = others | {"role": "assistant", "content": _gemini_reply(entry, parts)}
            yield from _as_history([reply]) if "is_copied" in entry else [reply]
            results = [part for call in entry.objects("toolCalls") for part in _gemini_result(call)]
            yield from [_user([*_unanswered(results, answered)])] * bool(results)


def _gemini_reply(entry: Object, parts: list[Any]) -> list[Any]:
    """Later versions have the thoughts and the calls among the parts too."""
    if not any(object_in(part).get("thought") for part in parts):
        thoughts = [(each.text("subject"), each.text("description")) for each in entry.objects("thoughts")]
        texts = (f"**{subject}** {text}" if subject else text for subject, text in thoughts)
        parts = [*({"text": text, "thought": True} for text in texts), *parts]
    if "call" in map(kind_of, parts):
        return parts
    calls = ({key: call.get(key) for key in ("id", "name", "args")} for call in entry.objects("toolCalls"))
    return [*parts, *({"functionCall": call} for call in calls)]


def _gemini_result(call: Object) -> list[Any]:
    if not isinstance(result := call.get("result"), str):
        return as_parts(result)
    return [
        {"functionResponse": {"id": call.get("id"), "name": call.get("name"), "response": {"output": result}}}
    ]


def _unanswered(parts: list[Any], answered: set[str | None]) -> Iterator[Any]:
    """A result may be saved with its own call, with the calls beside it, and in the next message."""
    for part in parts:
        if (call := object_in(part).key("functionResponse.id")) is None or call not in answered:
            answered.add(call)
            yield part


GEMINI_CLI = FilePreset("gemini_cli", "a Gemini CLI session", _is_gemini, _read_gemini, _GEMINI_SIDE_FILES)
