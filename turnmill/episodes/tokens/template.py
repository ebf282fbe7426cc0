"""What a chat template makes of an episode, and whether a model can be trained on that."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from turnmill.core.errors import UsageError
from turnmill.episodes.chat import Message

_OTHER_TEMPLATE = "Name another template as episodes.chat_template"
_FOR_TOOLS = f"{_OTHER_TEMPLATE}, one that supports tools, or set episodes.format: text."
_CALL_LEFT_OUT = f"it ends in a tool call, which the template leaves out. {_FOR_TOOLS}"
CONTEXT_LEFT_OUT = f"its context has a tool call or result, which the template leaves out. {_FOR_TOOLS}"
_REASONING_LEFT_OUT = f"it ends in nothing but reasoning, which the template leaves out. {_OTHER_TEMPLATE}."
_ANSWER_LEFT_OUT = f"the template leaves out the text of its answer. {_OTHER_TEMPLATE}."
_NO_END = (
    "the template closes an answer with no token, and the tokenizer has no eos_token to add, so the model "
    f"would never learn to stop. {_OTHER_TEMPLATE}, or save the tokenizer with an eos_token."
)
_OTHER_OPENING = (
    "the template opens this answer in another way than it prompts the model in use, as when it prompts with "
    "<think> and the answer has no reasoning. Copy the template, and put {% set enable_thinking = false %} "
    "first or, if it has no such switch, delete <think> from its generation prompt. Name the copy as "
    "episodes.chat_template, and serve the model with it."
)

# Letters and digits pass through any escaping, so the mark shows where a part of a message went.
_MARK = "Zq7mark"
_ASKS_THE_DATE = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")
_AFTER_A_TAG = re.compile(r"\s*<[^<>]+>\s*(\S.*)", re.DOTALL)
# Two tags of one name with no more than a label between them, as in `<|channel>thought\n<channel|>`.
_EMPTY_REASONING = re.compile(r"(<\W*(\w+)\W*>)\w*\s*<\W*\2\W*>\s*\Z")

SHORTEST: list[Message] = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]

_ARGUMENTS = {"key": _MARK}
_TOOL = {
    "name": "probe",
    "description": "?",
    "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}},
}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": _ARGUMENTS}}
_CALLING: list[Message] = [SHORTEST[0], {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
_UNSORTED = {"name": "probe", "arguments": {"zone": "7", "key": "Tea.", "cups": 2}}
TOOLS = [{"type": "function", "function": _TOOL}]
AGENT_RUN: list[Message] = [
    *_CALLING,
    {"role": "tool", "content": "?", "name": "probe", "tool_call_id": _CALL["id"]},
    SHORTEST[1] | {"tool_calls": [_CALL | {"id": "call00002", "function": _UNSORTED}]},
    {"role": "tool", "content": "?", "tool_call_id": "call00002"},
    SHORTEST[1] | {"reasoning_content": "So."},
]
# Its ids are not in order, which shows a template that sorts by them.
_SECOND_CALL = _CALL | {"id": "call00000", "function": _UNSORTED}
CALLS_AT_ONCE: list[Message] = [
    SHORTEST[0],
    SHORTEST[1] | {"tool_calls": [_CALL, _SECOND_CALL]},
    {"role": "tool", "content": "One.", "tool_call_id": _CALL["id"]},
    {"role": "tool", "content": "Two.", "tool_call_id": _SECOND_CALL["id"]},
    SHORTEST[1],
]


class Refused(UsageError):
    """The chat template cannot show an episode as it is."""


class OpensOtherwise(Refused):
    """The template writes the episode as `text`, which does not start with its prompt."""

    def __init__(self, *args: object, text: str = "") -> None:
        super().__init__(*args)
        self.text = text


class Rendered(NamedTuple):
    """`text` is the `prompt` that the model gets in use, and then the continuation."""

    prompt: str
    text: str


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str | None = None, today: datetime | None = None) -> None:
        self._tokenizer, self._given, self._today = tokenizer, source, today
        # A tokenizer may have several, by name.
        self.source: str | dict[str, str] | None = source or tokenizer.chat_template
        self._wants_text: dict[bool, bool] = {}  # with tools and without, which may choose between those

    def apply(self, messages: list[Message], tools: Any, *, prompts: bool = False) -> str:
        """The template's own text. With `prompts`, it ends by prompting for an answer."""
        if any("tool_calls" in each for each in messages) and self._wants_arguments_as_text(bool(tools)):
            messages = [*map(_with_text_arguments, messages)]
        return self._apply(messages, tools, prompts)

    def control_tokens(self) -> set[str]:
        """The tokens that users' text must not become: the special ones, and those that frame a turn.

        Other added tokens, such as <think>, stand in logs where the model wrote them.
        """
        tokenizer = self._tokenizer
        added = {each.content: each.special for each in tokenizer.added_tokens_decoder.values()}
        tokens = {each for each, is_special in added.items() if is_special} | {*tokenizer.all_special_tokens}
        if not self.source:
            return tokens
        if tokenizer.sanitize_control_tokens:
            named = tokenizer.chat_control_tokens
            tokens.update([each for each in added if each in str(self.source)] if named is None else named)
        # DeepSeek's tokenizers do not call the markers of their turns special.
        with suppress(Refused, ValueError):  # text format needs no template that works
            prompt = self.apply([{"role": "user", "content": _MARK}], None, prompts=True)
            before, _, after = map(str.strip, prompt.partition(_MARK))
            tokens.update(each for each in added if before.endswith(each) or after.startswith(each))
        return tokens

    def render(self, messages: list[Message], tools: Any) -> Rendered:
        """Some templates write a history in one way as a prompt, and in another once it is answered.

        Mistral's drop the system prompt then. The prompt's way is the one that the model meets in use.
        """
        prompt, end = self.apply(messages[:-1], tools, prompts=True), self.missing_end(messages[-1])
        text = self._answered(messages, tools) + end
        if text.startswith(prompt):
            return Rendered(prompt, text)
        *history, asked, answer = messages
        history.append(asked | {"content": asked["content"] + _MARK})
        _, *opening = self.apply(history, tools, prompts=True).split(_MARK)
        _, *answered = self._answered([*history, answer], tools).split(_MARK)
        if len(opening) == len(answered) == 1 and (said := _continuation(opening[0], answered[0])):
            return Rendered(prompt, prompt + said + end)
        raise OpensOtherwise(_OTHER_OPENING, text=text)

    def missing_end(self, answer: Message) -> str:
        """The token that teaches the model to stop, or "" if the template closes an answer with one."""
        end = self._missing_ends["tool" if "tool_calls" in answer else "user"]
        if end is None:
            raise Refused(_NO_END)
        return end

    def omission(self, messages: list[Message], tools: Any, rendered: Rendered) -> str | None:
        """What the episode needs and the template leaves out. One that knows no tools raises nothing."""
        *context, answer = messages
        is_shown = answer["content"] and answer["content"] in rendered.text[len(rendered.prompt) :]
        if is_shown and not any("tool_calls" in each or each["role"] == "tool" for each in messages):
            return None
        needed: dict[str, str] = {}  # each mark, and what its absence means

        def marked(text: str, absence: str) -> str:
            needed[mark := f"{_MARK}{len(needed)}x"] = absence
            return text + mark

        def with_marks(message: Message, absence: str) -> Message:
            if message["role"] == "tool":
                return message | {"content": marked(message["content"], absence)}
            calls = [
                call | {"function": call["function"] | {"name": marked(call["function"]["name"], absence)}}
                for call in message.get("tool_calls", ())
            ]
            return message | {"tool_calls": calls} if calls else message

        if "tool_calls" in answer:
            answer = with_marks(answer, _CALL_LEFT_OUT)
        elif answer["content"]:
            answer = answer | {"content": marked(answer["content"], _ANSWER_LEFT_OUT)}
        else:
            reasoning = marked(answer.get("reasoning_content", ""), _REASONING_LEFT_OUT)
            answer = answer | {"reasoning_content": reasoning}
        text = self.apply([*(with_marks(each, CONTEXT_LEFT_OUT) for each in context), answer], tools)
        return next((absence for mark, absence in needed.items() if mark not in text), None)

    def _apply(self, messages: list[Message], tools: Any, prompts: bool = False) -> str:
        source = self._tokenizer.get_chat_template(self._given, tools)
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=prompts,
                tokenize=False,
                chat_template=_dated(source, self._today) if self._today else source,
            )
        except (TemplateError, TypeError, AttributeError) as error:  # filters raise the last two
            raise Refused(str(error)) from error
        return text

    def _wants_arguments_as_text(self, has_tools: bool) -> bool:
        """Whether the template copies JSON text, and fails on an object or prints Python's repr of it."""
        if has_tools not in self._wants_text:
            tools = TOOLS if has_tools else None
            of_object = of_text = ""
            with suppress(Refused):
                of_object = self._apply(_CALLING, tools)
            with suppress(Refused):
                of_text = self._apply([*map(_with_text_arguments, _CALLING)], tools)
            takes_objects = _MARK in of_object and repr(_ARGUMENTS) not in of_object
            self._wants_text[has_tools] = not takes_objects and json.dumps(_ARGUMENTS) in of_text
        return self._wants_text[has_tools]

    def _answered(self, messages: list[Message], tools: Any) -> str:
        return self.apply(messages, tools).removesuffix(self._unasked_prompt)

    @cached_property
    def _missing_ends(self) -> dict[str, str | None]:
        """The token to add after an answer, by the role that speaks next. GLM stops at that role's marker."""
        tokenizer, chat = self._tokenizer, [each | {"content": _MARK} for each in SHORTEST]
        added = [each.content for each in tokenizer.added_tokens_decoder.values() if each.content.strip()]
        ends: dict[str, str | None] = {"user": "", "tool": ""}
        with suppress(Refused):
            *before, closing = self._answered(chat, None).split(_MARK)
            if len(before) != 2 or any(token in closing for token in added):
                return ends
            ends = dict.fromkeys(ends, tokenizer.eos_token)
            # A token that also opens the answer, or the whole text, is none to stop at.
            markers = [each for each in added if each not in before[1] and each != tokenizer.bos_token]
            for role in ends:
                text = self.apply([*chat, {"role": role, "content": "?"}], None).rpartition(_MARK)[2]
                ends[role] = next((each for each in markers if text.startswith(closing + each)), ends[role])
        return ends

    @cached_property
    def _unasked_prompt(self) -> str:
        """The prompt that some templates write even after the last answer. It must not get loss."""
        try:
            prompt, text = self.apply(SHORTEST[:1], None, prompts=True), self.apply(SHORTEST, None)
        except Refused:
            return ""
        # What both end with is then the tag that closes a turn, and that prompt.
        found = _AFTER_A_TAG.fullmatch(text[len(text) - shared_start(prompt[::-1], text[::-1]) :])
        return found[1] if found else ""


def _with_text_arguments(message: Message) -> Message:
    """Arguments become what the `tojson` of templates writes. Those that were never JSON are text already."""

    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        if isinstance(arguments := function["arguments"], str):
            return function
        return function | {"arguments": json.dumps(arguments, ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _continuation(opening: str, answered: str) -> str | None:
    """What the model must say after a prompt that ends in `opening`, if it can then give this answer.

    Gemma 4's prompt tells the model not to reason, with an empty block that its answers are written without.
    """
    if answered.startswith(opening):
        return answered.removeprefix(opening)
    if (empty := _EMPTY_REASONING.search(opening)) and answered.startswith(opening[: empty.start()]):
        said = answered[empty.start() :]
        return None if said.startswith(empty[1]) else said
    return None


def shared_start(one: Sequence[object], other: Sequence[object]) -> int:
    """How many items the two have in common at their start."""
    differing = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


@cache
def _dated(source: str, today: datetime) -> str:
    """The template with this date written in. `transformers` lets no caller pass it a clock."""
    return _ASKS_THE_DATE.sub(lambda call: repr(today.strftime(call[2])), source)
