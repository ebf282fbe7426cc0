"""Accounting for every field of a message: what it holds is in the conversation's turns, or is metadata.

A field is judged by its value, at any depth, unless its name says that it only describes the message.
"""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from turnmill.core.blocks import Role
from turnmill.reading.layouts.building import Turn, Unread
from turnmill.reading.layouts.flags import forbids_training
from turnmill.reading.layouts.layout import Extras, Layout
from turnmill.reading.messages.content_parts import OWN_RESULT_KEYS, RESULT_KEYS, kind_of
from turnmill.reading.messages.tool_calls import ARGUMENT_KEYS, ID_KEYS, NAME_KEYS, name_key
from turnmill.reading.names import SOUGHT_IN_METADATA, SYSTEM_PROMPT, Use, plain_name, use_of
from turnmill.reading.problems import AmbiguityError, setting
from turnmill.reading.values import Path, as_json, dotted, is_sentence, spelled, unpacked

_FLAG, _TEXT, _CALL, _RESULT = "a flag", "text", "a tool's call or definition", "a tool's call or result"
# The keys of a part or a call that the reader always takes, or that only say how the call is shown.
_READ = frozenset(("type", "text", "value", "index", "message", *NAME_KEYS, *ARGUMENT_KEYS, *ID_KEYS))
_WRAPPERS = ("parts", "content", "function", "custom")
_NOTHING = re.compile(r"(?i)\W*(none|null|nan|n/a|false|true|no|yes|auto|[\d.]+)?\W*")
_NO_WORDS = re.compile(r"<[^<>]*>|[\W_]")
_NAMED_AT_ONCE = 4


def account_for(turns: Sequence[Turn], found: Iterable[Unread]) -> None:
    """Obey the flags among a message's leftovers, and note on its last turn what its turns do not hold."""
    said = None
    for each in found:
        if each.kind == _FLAG:
            for turn in turns:
                turn.masked = True
        elif not (said := said or _Said(turns)).holds(each):
            turns[-1].unread += (each,)


def refuse_unread(turns: Sequence[Turn], layout: Layout) -> None:
    """Raises AmbiguityError, unless what one message left unread only repeats another."""
    said = _Said(turns)
    lost = ((turn, each) for turn in turns for each in turn.unread if not said.holds(each))
    if (found := next(lost, None)) is None:
        return
    turn, first = found
    keys = [*dict.fromkeys(each.key for each in turn.unread if not said.holds(each))][:_NAMED_AT_ONCE]
    is_settable = turn.role == Role.ASSISTANT and not layout.preset and first.path == (first.key,)
    is_text = (
        is_settable
        and first.kind == _TEXT
        and (turn.message is None or isinstance(turn.message.get(first.key), str))
    )
    sides = setting("fields.context", [first.key, *map(spelled, layout.context or ())])
    prompt = f" If it belongs to the prompt, set {sides}." * (is_text and turn.message is None)
    reasoning = f" If it is the reasoning, set {setting('fields.reasoning', first.key)}." * is_text
    raise AmbiguityError(
        f"has a message with {first.kind} in {dotted(first.path)!r:.80}, which would be left unread. If it "
        f"is only metadata, set {setting('ignore', keys)}.{prompt}{reasoning} To make it a part of the "
        "conversation, convert the records with `reader: FILE:FUNCTION`."
    )


def in_message(
    message: dict[str, Any], read: Sequence[Any], layout: Layout, extras: Extras, is_step: bool = False
) -> Iterator[Unread]:
    """What a message holds beside the values in `read`, which the reader has taken."""
    for key in extras.get("open", ()):
        if (value := message[key]) and value not in read and not _is_passed_over(key, value, layout):
            yield from in_field((key,), value, layout, is_step)
    # Here a `name` is the speaker's, so it takes a name such as `tool` to make the message a call.
    if "open" in extras and (name := name_key(message)) and name != "name" and not layout.ignores(name):
        yield Unread((name,), name, _CALL, f'"name":{as_json(message[name])}')


def _is_passed_over(key: str, value: Any, layout: Layout) -> bool:
    """Whoever names `fields.text` has chosen it from the texts of a message, such as its translations."""
    is_rival = isinstance(value, str) and use_of(key) == Use.UNKNOWN and not value.startswith(("[", "{"))
    return is_rival and layout.given.text is not None and plain_name(key) not in SYSTEM_PROMPT


def spells_out(value: Any, prompt: Any, reply: str) -> bool:
    """Whether a field is its record's pair once more, in some template."""
    return (
        isinstance(value, str)
        and isinstance(prompt, str)
        and prompt.strip() in value
        and reply.strip() in value
    )


def in_parts(parts: Any, path: Path, layout: Layout) -> Iterator[Unread]:
    """What content parts or calls hold beside what the reader takes from them."""
    for part in parts if isinstance(parts, list) else [parts]:
        for key, value in part.items() if isinstance(part, dict) else ():
            if key in _READ or (key == "function" and type(value) is dict and value.keys() <= _READ):
                continue
            if key in RESULT_KEYS and kind_of(part) in ("result", "mark"):
                continue
            if not layout.ignores(key) and forbids_training(key, value, is_part=True):
                yield Unread((*path, key), key, _FLAG, "")
            elif ((kind := kind_of({"type": key})) == "call" or key in _WRAPPERS) and type(value) is not str:
                yield from in_parts(value, (*path, key), layout)
            elif kind != "result":
                yield from in_field((*path, key), value, layout, is_step=key in OWN_RESULT_KEYS)


def in_field(
    path: Path, value: Any, layout: Layout, is_step: bool = False, key: str = ""
) -> Iterator[Unread]:
    """In a step, such as a tool's result, any word counts. `key` is the outermost field that is not known."""
    use = use_of(path[-1])
    if use == Use.METADATA or layout.ignores(path[-1]):
        return
    if use == Use.HOLDER:
        for inner in value if isinstance(value, dict) else ():
            if use_of(inner) in SOUGHT_IN_METADATA:
                yield from in_field((*path, inner), value[inner], layout)
        return
    if use == Use.TRACE and not is_step:
        yield from calls_within(path, value, layout, key)
        return
    key, is_step, value = key or path[-1], is_step or use == Use.STEP, unpacked(value)
    if isinstance(value, list):
        for item in value:
            yield from in_field(path, item, layout, is_step, key)
    elif isinstance(value, str):
        is_code = use == Use.CODE and layout.name != "rows" and " " in value
        if not _NOTHING.fullmatch(value[:40]) if is_step else is_code or is_sentence(value):
            yield Unread(path, key, _RESULT if is_step else _TEXT, value)
    elif isinstance(value, dict) and (name := name_key(value)):
        yield Unread(path, key, _CALL, f'"name":{as_json(value[name])}')
    elif isinstance(value, dict):
        for inner, held in value.items():
            if not (is_step or layout.ignores(inner)) and forbids_training(inner, held):
                yield Unread((*path, inner), key, _FLAG, "")
            else:
                yield from in_field((*path, inner), held, layout, is_step, key)


def calls_within(path: Path, value: Any, layout: Layout, key: str = "") -> Iterator[Unread]:
    """The whole calls in a field that may otherwise say anything."""
    found = in_field((*path[:-1], ""), value, layout, key=key or path[-1])
    return (each._replace(path=path) for each in found if each.kind == _CALL)


class _Said:
    """All that some turns hold, to look for copies in."""

    def __init__(self, turns: Sequence[Turn]) -> None:
        self._turns, self._texts = turns, dict[tuple[bool, bool], str]()

    def holds(self, unread: Unread) -> bool:
        """A copy may be inside JSON, or differ in its markup, case and spacing."""
        text, is_step = unread.text, unread.kind == _RESULT
        if text in self._text(is_step) or as_json(text)[1:-1] in self._text(is_step):
            return True
        return unread.kind == _TEXT and _bare_words(text) in self._text(is_step, is_bare=True)

    def _text(self, is_step: bool, is_bare: bool = False) -> str:
        """A reply that repeats a tool's result is no copy of that step."""
        if (is_step, is_bare) not in self._texts:
            parts = [part for each in self._turns for part in (each.calls, each.tools)]
            for turn in self._turns:
                parts += [turn.text, turn.reasoning] if turn.role == Role.TOOL or not is_step else []
            text = "\n".join(filter(None, parts))
            self._texts[is_step, is_bare] = _bare_words(text) if is_bare else text
        return self._texts[is_step, is_bare]


def _bare_words(text: str) -> str:
    return _NO_WORDS.sub("", html.unescape(text)).casefold()
