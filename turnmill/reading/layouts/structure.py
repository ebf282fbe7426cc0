"""Turns whose text is really structure: a placeholder, a call, a whole prompt, or printed messages.

Each is taken apart, given no loss, or rejected. `ignore` with the name of the text's field turns that off.
"""

import re
from contextlib import suppress

from turnmill.core.blocks import Role
from turnmill.reading.layouts.building import Turn
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.unread import refuse_unread
from turnmill.reading.messages.envelopes import words_and_calls
from turnmill.reading.messages.tool_calls import calls_in
from turnmill.reading.messages.turn_markers import END_TOKEN, rendered_pair
from turnmill.reading.names import ROLES
from turnmill.reading.problems import LeftOut, Reason, RecordError, refuse_too_many, setting
from turnmill.reading.values import as_json, at, trimmed, unpacked

_CUT = r"truncated|too (?:large|long|big)|more char"
_HIDDEN = r"omitted|not (?:logged|recorded|captured|stored|serializ)"
_WITHIN = r"[^\[\]<>()\n]{0,60}"
_PLACEHOLDER = (
    rf"(?i:(?:[\[<(]|__){_WITHIN}(?:{_CUT}|{_HIDDEN}|redacted){_WITHIN}(?:[\]>)]|__))\s*$"
    r"|\[object Object\]$|<[^\n]{1,120} at 0x[0-9a-fA-F]+>$|<[\w.]+ object[^\n<>]{0,80}>$|attachment://\w+$"
)
_PRINTED = (
    r"""role=['"<].{0,40} content=|content=['"].* (?:additional_kwargs|role)="""
    r"""|(?:[\[({]*["']?\w+["']?[=:] ?)?[\[(]*"""  # the name of a list of them
    r"\w*(?:Message|Completion|Response|Generation|Choice)\w*\((?:content|role|id|text|finish_reason)="
)
_SERIALIZED = (
    r"""(?:\{\s*["']messages["']:\s*)?\[?\s*\{\s*["']role["']:\s*["'](?:system|user|assistant)["']"""
)
_CALLS = r"""\[?\s*\{\s*["'](?:id|type|index|function|tool_calls)["']:.*["']function["']:\s*\{"""
_LABEL = r"\[?(?i:(system|user|human|assistant|ai))\]?:"
_FLATTENED = rf"{_LABEL}.*\n{_LABEL}|<\||<s>|<bos>|<start_of_turn>|\[INST\]"
_CUT_AT_END = rf"(?i:[\[<(]{_WITHIN}(?:{_CUT}){_WITHIN}[\]>)])$"

# Only a text that starts or ends like this is looked at. `columns` makes the same choice for Arrow.
_OPENERS = (
    *("[", "{", "<", "(", "__", "role=", "content=", "attachment:"),
    *(f"{case(label)}:" for label in ("system", "user", "human") for case in (str, str.title, str.upper)),
)
_CLOSERS = ("]", ")", ">", ">\n")
_STARTS = re.compile(f"(?s){_PLACEHOLDER}|{_PRINTED}|{_SERIALIZED}|{_CALLS}|{_FLATTENED}")
_ENDS = re.compile(f"{_CUT_AT_END}|{END_TOKEN}")
_ARE_CALLS = re.compile(f"(?s){_CALLS}")
_LAST_CHARACTERS = 120


def checked(turns: list[Turn], layout: Layout) -> list[Turn]:
    """The turns that any layout or preset gave, made well formed. Raises RecordError or AmbiguityError."""
    suspects = [
        turn
        for turn in turns
        if turn.unread or turn.text.startswith(_OPENERS) or turn.text.endswith(_CLOSERS)
    ]
    if not suspects:
        return turns
    if any(turn.unread for turn in suspects):
        refuse_unread(turns, layout)
    marked = {id(turn) for turn in suspects if may_be_structure(turn.text, turn.role)}
    if not marked or layout.ignores(layout.text_name):
        return turns
    for place, turn in enumerate(turns):
        if id(turn) in marked:
            _mend(turn, turns[place - 1] if place else None, turns[place + 1 : place + 2], layout)
    return turns if layout.source.layout == "pairs" else _with_prompt_taken_apart(turns)


def may_be_structure(text: str, role: int) -> bool:
    """A tool may answer with anything, and the model saw its answer as it is."""
    if role == Role.TOOL:
        return bool(_ARE_CALLS.match(text))
    is_closed = text.endswith(_CLOSERS)
    if is_closed and _ENDS.search(text[-_LAST_CHARACTERS:]):
        return True
    return (is_closed or text.startswith(_OPENERS)) and bool(_STARTS.match(text))


def take_calls_from_text(turn: Turn) -> None:
    """For a reply that is known to call tools. Its text stays if it spells no calls."""
    words, calls = words_and_calls(turn.text)
    with suppress(RecordError):
        if not turn.calls and (found := calls_in(at(unpacked(calls), ("tool_calls",)) or calls)):
            turn.text, turn.calls = words, as_json(found)


def _mend(turn: Turn, before: Turn | None, after: list[Turn], layout: Layout) -> None:
    text, is_asking = turn.text, turn.role in (Role.USER, Role.SYSTEM)
    if turn.role == Role.TOOL:
        if before and before.role == Role.USER and _are_calls(text):  # a tracer gave it the wrong role
            turn.role, turn.speaker, turn.call_id, turn.masked = Role.ASSISTANT, "assistant", None, True
            take_calls_from_text(turn)
    elif turn.role == Role.ASSISTANT and _are_calls(text):
        take_calls_from_text(turn)
    elif re.match(_PLACEHOLDER, text):
        # People are asked for secrets, and a reply to one that was redacted is still a good reply.
        if not (is_asking and "redacted" in text.lower()):
            for each in [turn, *after] if is_asking else [turn]:
                each.masked = True
            turn.left_out = turn.left_out or LeftOut.NO_HISTORY
    elif re.match(f"(?s){_PRINTED}", text) or (
        re.match(_SERIALIZED, text) and (is_asking or unpacked(text) is text)
    ):
        raise RecordError(
            Reason.WRONG_TYPE,
            "a turn's text is messages as a program prints them. Take them apart with "
            f"`reader: FILE:FUNCTION`, or set {setting('ignore', [layout.text_name])} to read it as it is.",
        )
    elif is_asking or not (ending := _ENDS.search(text, max(0, len(text) - _LAST_CHARACTERS))):
        return
    elif re.match(_CUT_AT_END, ending[0]):
        turn.masked, turn.left_out = True, turn.left_out or LeftOut.CUT_OFF
    elif turn.role == Role.ASSISTANT and not re.search(r"\w $", text[: ending.start()][-2:]):
        turn.text = text[: ending.start()]  # after a word and a space, the reply is speaking of the token


def _are_calls(text: str) -> bool:
    """Only an API gives a call an id. A name and arguments alone may be the JSON that was asked for."""
    value = unpacked(text)
    listed = at(value, ("tool_calls",)) or value
    calls = listed if isinstance(listed, list) else [listed]
    return bool(calls) and all(at(each, ("id",)) and at(each, ("function", "name")) for each in calls)


def _with_prompt_taken_apart(turns: list[Turn]) -> list[Turn]:
    """The only question may be a whole chat, flattened. The replies in it are only history."""
    first = int(turns[0].role == Role.SYSTEM)
    if [turn.role for turn in turns[first:]] != [Role.USER, Role.ASSISTANT]:
        return turns
    prompt = turns[first]
    found = _labelled(prompt.text) or rendered_pair(prompt.text, "") * prompt.text.startswith(("<", "["))
    said = [(ROLES.get(who.lower(), Role.UNKNOWN), who, text) for who, text in found if trimmed(text)]
    if not said or said[-1][0] != Role.USER or not all(role for role, _, _ in said):
        return turns
    apart = [
        Turn(trimmed(text), speaker, role, prompt.message, masked=prompt.masked or role == Role.ASSISTANT)
        for role, speaker, text in said
    ]
    return [*turns[:first], *apart, turns[-1]]


def _labelled(text: str) -> list[tuple[str, str]]:
    if not (text.startswith(_OPENERS) and re.match(_LABEL, text)):
        return []
    _, *pieces = re.split(f"(?m)^{_LABEL}", text)
    refuse_too_many(len(pieces) // 2, "a prompt")
    return [*zip(pieces[::2], pieces[1::2], strict=True)] if len(pieces) > 2 else []
