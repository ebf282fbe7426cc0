"""The parts of a message, as each vendor spells text, reasoning, tool calls and their results."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from turnmill.reading.messages.html_text import html_text
from turnmill.reading.messages.tool_calls import ID_KEYS, calls_in
from turnmill.reading.names import plain_name
from turnmill.reading.problems import Reason, RecordError
from turnmill.reading.values import SpelledNumber, as_json, as_key, as_text, at, first_of, is_blank, unpacked

# What a part is, by the plain name of its type. The first that fits counts.
_KINDS = {
    "call": "(server|custom|mcp)?tool(call|use|invocation)|dynamictool|functioncall|executablecode",
    "result": r"\w*toolresult|(server|custom)?(tool|function)(call)?(response|output|return|result)"
    "|codeexecutionresult|observation",
    "thought": "reasoning(text|content)?|thought|think|(redacted)?thinking|summarytext",
    "wrapper": "guardcontent|citationscontent|searchresult",
    # These are for the API or the screen, and no part of what is said.
    "mark": "step(start|finish)|cachepoint|thoughtsignature|compaction|source(url|document)",
    "media": r"\w*(image|audio|video|file|document|inlinedata|assetpointer)\w*|blob|uri",
}
_TYPE_KEYS = ("content_type", "contentType", "part_kind")
RESULT_KEYS = ("content", "output", "response", "result", "value", "text", "outputs")
_TEXT_KEYS = (
    *("text", "value", "content", "thinking", "think", "reasoning"),
    *("refusal", "summary", "reasoningText"),
)
_WRAPPED_CALLS = ("tool_call", "function_call", "toolInvocation")
OWN_RESULT_KEYS = ("result", "output", "response", "errorText")


class Result(NamedTuple):
    text: str
    name: str | None
    call_id: str | None


@dataclass(slots=True)
class Parts:
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    earlier: "list[Parts | Result]" = field(default_factory=list)  # results, each after its calls
    has_failed: bool = False  # a part is an error, which the program showed in place of the rest

    def add(self, content: Any) -> None:
        if isinstance(content, dict):
            if not has_parts(content):
                raise RecordError(Reason.WRONG_TYPE, "the text is an object")
            content = content.get("parts", [content])
        if not isinstance(content, list):
            self.texts.append(_scalar(content))
            return
        for part in content:
            if isinstance(part, dict):
                self._add_part(part)
            elif isinstance(part, str):
                self.texts.append(part)
            elif part is not None:
                raise RecordError(Reason.WRONG_TYPE, "a part of the content is neither text nor an object")
        # A sentence is cut into parts where a citation starts or ends, and so is one with inline formatting.
        if len(content) > 1 and (len(set(map(type, content))) > 1 or any(map(_is_cited, content))):
            for each in (self, *self.earlier):
                if isinstance(each, Parts):
                    each.texts[:] = ["".join(each.texts)]

    def add_item(self, item: dict[str, Any]) -> bool:
        """Whether it is a call, a result or reasoning that stands beside the messages and not in one."""
        # Taskmaster has each function's arguments under its name.
        if isinstance(api := item.get("api"), dict):
            self.calls += calls_in([{"name": name, "arguments": given} for name, given in api.items()])
        elif "type" in item and kind_of(item) in ("call", "result", "thought"):
            self._add_part(item)
        else:
            return False
        return True

    def add_results(self, results: list[dict[str, Any]]) -> None:
        if results and self.calls:
            self.end_step()
        for each in results:
            call_id = as_key(first_of(each, ID_KEYS))
            self.earlier.append(Result(result_text(each), as_key(each.get("name")), call_id))

    def end_step(self) -> None:
        self.earlier.append(Parts(self.texts, self.thoughts, self.calls))
        self.texts, self.thoughts, self.calls = [], [], []

    def _add_part(self, part: dict[str, Any]) -> None:
        name = _type_of(part)
        kind = "thought" if part.get("thought") is True and not _kind(name) else _kind(name)
        if isinstance(inner := kind and first_of(part, (name, *_WRAPPED_CALLS)), dict):
            is_code = plain_name(name) == "executablecode"
            part = {"name": "code_execution", "arguments": inner} if is_code else part | inner
        if name == "error":
            self.has_failed = True
        elif kind == "call":
            if _is_named_call(part):
                part = {"toolName": part["type"].removeprefix("tool-")} | part
            self.calls += calls_in(part if part.get("value") is None else part["value"])
            self.add_results(own_results(part))
        elif kind == "result":
            if name == "observation" and self.texts:  # it answers those words, as another result does a call
                self.end_step()
            self.add_results([part])
        elif kind == "thought":
            self.thoughts += thoughts_in(_words(part))
        elif kind == "media" and at(part, ("source", "type")) == "text":  # a document that is given as text
            self.texts.append(_scalar(at(part, ("source", "data"))))
        elif kind == "wrapper":
            self.add(part.get("content") or [inner])
        elif kind == "media":
            raise RecordError(Reason.MEDIA, f"a part of a message is of type {name!r:.40}")
        elif kind is None and name != "text" and part.keys().isdisjoint(_TEXT_KEYS):
            what = f"of type {name!r:.40}" if name else f"with {', '.join(part):.60}"
            detail = f"a part of a message, {what}, has no text. Convert it with `reader: FILE:FUNCTION`."
            raise RecordError(Reason.WRONG_TYPE, detail)
        elif kind is None:
            text = _scalar(_words(part))
            self.texts.append(html_text(text) if name.lower() in ("html", "text/html") else text)


def has_parts(content: dict[str, Any]) -> bool:
    """Whether an object is a part, or holds a list of them."""
    return "parts" in content or "type" in content or "contentType" in content


def thoughts_in(given: Any) -> list[str]:
    """Reasoning is a text, or a list of texts or of objects that hold one. Some of those are encrypted."""
    pieces = given if isinstance(given, list) else [given]
    words = ((_words(each) or each.get("description")) if isinstance(each, dict) else each for each in pieces)
    return [each for each in words if isinstance(each, str)]


def own_results(calls: Any) -> list[dict[str, Any]]:
    """The results that some logs write into the calls that they answer."""
    results = []
    for call in calls if isinstance(calls := unpacked(calls), list) else [calls]:
        if isinstance(call, dict) and (held := first_of(call, OWN_RESULT_KEYS)) is not None:
            held = at(held, ("1", "functionResponse", "response")) or held
            results.append({"id": first_of(call, ID_KEYS), "content": held})
    return results


def results_beside(given: Any) -> list[dict[str, Any]]:
    """The results in a field such as `observation`: one, a list of them, or an object with that list."""
    listed = at(given, ("results",)) or given
    results = listed if isinstance(listed, list) else [listed]
    is_result = (isinstance(each, dict) and first_of(each, RESULT_KEYS) is not None for each in results)
    return [each if is_so else {"content": each} for each, is_so in zip(results, is_result, strict=True)]


def listed_results(content: Any, beside: Any) -> list[dict[str, Any]]:
    """The results in a tool's message that has a list of them, in its content or beside it."""
    if isinstance(beside, list):
        return results_beside(beside)
    parts = content if isinstance(content, list) else []
    return parts if all(kind_of(each) == "result" and first_of(each, ID_KEYS) for each in parts) else []


def kind_of(part: Any) -> str | None:
    """The kind of a message's part: one of _KINDS, or None for text."""
    return _kind(_type_of(part)) if isinstance(part, dict) else None


def text_of(content: Any) -> str:
    """The text of a value that should hold nothing else."""
    if isinstance(content, str):
        return content
    found = Parts()
    found.add(content)
    if found.calls or found.earlier:
        raise RecordError(Reason.WRONG_TYPE, "a tool call or result stands where text should")
    return joined(found.texts)


def result_text(result: dict[str, Any]) -> str:
    """A tool may answer in parts, like a person, or with any JSON. Bedrock's always answer in parts."""
    content = first_of(result, RESULT_KEYS)
    if is_blank(content) and isinstance(
        error := at(result, ("error", "message")) or result.get("error"), str
    ):
        return error
    if isinstance(content, dict) and content.keys() == {"type", "value"} and "toolCallId" in result:
        content = content["value"]  # the AI SDK says whether it is text or JSON
    parts = content if isinstance(content, list) else []
    if parts and "toolUseId" in result:
        texts = (text_of([each]) if at(each, ("json",)) is None else as_json(each["json"]) for each in parts)
        return joined([*texts])
    if parts and all(isinstance(at(part, ("type",)), str) and kind_of(part) == "result" for part in parts):
        return joined([*map(result_text, parts)])
    kinds = [plain_name(str(at(part, ("type",)))) for part in parts]
    if parts and all(re.fullmatch("(in|out)?(put)?(text|image|imageurl|audio)", kind) for kind in kinds):
        return text_of(content)
    return as_json(content) if isinstance(content, dict | list) else _scalar(content)


def joined(texts: list[str]) -> str:
    """Parts go on separate lines, unless they bring their own spacing."""
    if len(texts) < 2:
        return texts[0] if texts else ""
    pieces: list[str] = []
    for text in filter(None, texts):
        pieces += ["\n", text] if pieces and not (pieces[-1][-1].isspace() or text[0].isspace()) else [text]
    return "".join(pieces)


def _type_of(part: dict[str, Any]) -> str:
    """Gemini's and Bedrock's parts have no type, but a key that tells. A mark may stand beside that key."""
    if isinstance(name := part.get("type") or first_of(part, _TYPE_KEYS), str):
        return "tool_call" if _is_named_call(part) else name
    keys = [key for key in part if part[key] is not None and _kind(key)] if part.get("text") is None else []
    if not keys and {"name", "arguments", "id"} == part.keys():
        return "tool_call"
    if not keys and "call_id" in part and "content" in part and "role" not in part:
        return "tool_result"
    return min(keys, key=lambda key: _kind(key) == "mark", default="")


def _is_named_call(part: dict[str, Any]) -> bool:
    """The AI SDK has the tool's name in the type, as in `tool-search`."""
    return "toolCallId" in part and str(name := part.get("type")).startswith("tool-") and not _kind(name)


@lru_cache(maxsize=1024)
def _kind(name: str) -> str | None:
    return next((kind for kind, names in _KINDS.items() if re.fullmatch(names, plain_name(name)[:80])), None)


def _is_cited(part: Any) -> bool:
    return isinstance(part, dict) and bool(first_of(part, ("citations", "citation", "citationsContent")))


def _words(part: dict[str, Any]) -> Any:
    words = next((part[key] for key in _TEXT_KEYS if part.get(key) not in (None, [])), None)
    return words.get("value", words.get("text", words)) if isinstance(words, dict) else words


def _scalar(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, dict | list):
        raise RecordError(Reason.WRONG_TYPE, "the text is an object")
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise RecordError(Reason.NOT_UTF8, "the text is bytes that are not UTF-8") from None
    return value.spelling if isinstance(value, SpelledNumber) else as_text(value) or ""
