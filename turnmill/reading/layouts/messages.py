"""One message: its speaker, its flags, and content that may be text, parts, calls or results."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from turnmill.core.blocks import Role
from turnmill.reading import names
from turnmill.reading.layouts.building import Turn
from turnmill.reading.layouts.flags import (
    MASKING,
    Effect,
    Flag,
    effect_of_role,
    effects_in,
    label_effects,
    rating_in,
)
from turnmill.reading.layouts.layout import Extras, Layout
from turnmill.reading.messages.content_parts import Parts, joined, result_text
from turnmill.reading.messages.envelopes import (
    WRAPPED_STARTS,
    harmony_call,
    is_about_tools,
    is_caller,
    is_wrapped,
    results_in,
    unwrapped,
    without_reasoning,
    words_and_calls,
)
from turnmill.reading.messages.tool_calls import calls_in
from turnmill.reading.problems import AmbiguityError, LeftOut, Reason, RecordError, setting
from turnmill.reading.values import as_json, as_key, at, first_of, is_blank, is_name, is_prose, unpacked

# The extra fields that do not change what a message says.
PLAIN = frozenset(("speaker", "name", "person", "text", "time", "order", "parent"))
_USUAL = PLAIN | {"calls", "call_id", "variant"}
_USUAL_SPEAKERS = frozenset(("system", "user", "assistant", "human", "gpt"))
_HOLDS_CONTENT = frozenset(("text", "refusal", "reasoning", "calls", "api", "call_id", "image", "recording"))


def turns_of(message: dict[str, Any], layout: Layout) -> list[Turn]:
    """One turn, unless the message also carries tool results."""
    extras = layout.message_extras(message)
    turn = _with_speaker(message, layout, extras)
    if (content := at(message, layout.text)) is None:
        content = extras.value("text", message)
    if "call_id" in extras:
        turn.call_id = as_key(extras.value("call_id", message))
    if extras.keys() <= _USUAL and not layout.reasoning and not is_special(turn.speaker, turn.role, layout):
        calls = extras.value("calls", message)
        if (calls and content is None) or (isinstance(content, str) and not is_wrapped(content)):
            turn.text, turn.calls = content or "", as_json(calls_in(calls)) if calls else None
            return [turn]
    effects = _effects(turn, layout)
    if reason := dropped_for(effects):
        return [Turn("", message=message, left_out=reason)]
    _refuse_media(turn, content, extras)
    apply_flags(turn, effects)
    return _with_content(turn, content, Flag.REASONING in effects, layout, extras)


def turns_of_all(messages: list[dict[str, Any]], layout: Layout) -> list[Turn]:
    """`turns_of` each. Nearly all are a known speaker and one text, which needs none of its checks."""
    paths = (("role",) if layout.preset else layout.speaker or (), layout.text or ())
    if layout.source.skip or any(len(path) != 1 for path in paths):
        return [turn for message in messages for turn in turns_of(message, layout)]
    ((speaker_key,), (text_key,)), turns = paths, list[Turn]()
    roles = layout.roles_in(speaker_key)
    for message in messages:
        speaker, text = message.get(speaker_key), message.get(text_key)
        if type(text) is list and len(text) == 1 and type(part := text[0]) is dict and len(part) == 2:
            text = part.get("type") == "text" and part.get("text")
        is_usual = len(message) == 2 and type(speaker) is str and speaker in _USUAL_SPEAKERS
        if is_usual and type(text) is str and not text.startswith(WRAPPED_STARTS):
            turns.append(Turn(text, speaker, roles[speaker], message))
        else:
            turns += turns_of(message, layout)
    return turns


def has_content(message: dict[str, Any], layout: Layout) -> bool:
    """Whether the message has a place for content, even an empty one."""
    has_text = bool(layout.text and layout.text[0] in message)
    return has_text or "type" in message or not _HOLDS_CONTENT.isdisjoint(layout.message_extras(message))


def speaker_text(speaker: Any) -> str | None:
    if isinstance(speaker, dict):
        speaker = first_of(speaker, names.WITHIN_SPEAKER)
    if speaker and isinstance(speaker, dict | list):
        raise RecordError(Reason.WRONG_TYPE, "a speaker is a list or an object")
    return None if is_blank(speaker) else speaker if isinstance(speaker, str) else as_key(speaker)


def _with_speaker(message: dict[str, Any], layout: Layout, extras: Extras) -> Turn:
    """A turn that has no words yet."""
    given, roles, key = at(message, layout.speaker), layout.roles, None
    if given is None and layout.has_fallback_speaker and (key := _speaker_key(message, layout, extras)):
        given, roles = message[key], layout.roles_in(key)
    speaker = given if isinstance(given, str) else speaker_text(given)
    turn = Turn("", speaker, roles[speaker], message)
    if speaker is not None and (layout.person or "person" in extras):
        person = extras.filled(layout.person_group, message)
        name = at(message, layout.person or ((person,) if person and person != key else None))
        turn.name = speaker_text(name) if is_name(name) else None
    return turn


def _speaker_key(message: dict[str, Any], layout: Layout, extras: Extras) -> str | None:
    for key in extras.get("speaker", ()):
        if not is_blank(given := message[key]) and (isinstance(given, dict) or is_name(given)):
            return key
    unnamed = ["type"] if layout.speaker else [key for key in message if (key,) != layout.text]
    said = ((key, message.get(key)) for key in unnamed if key not in extras.get("text", ()))
    roles = (key for key, value in said if is_name(value) and names.is_role(value))
    return next((key for key in roles if not is_caller(message[key])), None)


def is_special(speaker: str | None, role: int, layout: Layout) -> bool:
    """Whether what this speaker says is something other than a turn's words."""
    is_role = role == Role.UNKNOWN and layout.speaker == ("role",)
    return is_about_tools(speaker) or (is_role and bool(effect_of_role(speaker)))


def _effects(turn: Turn, layout: Layout) -> list[Effect]:
    """The effects of a turn's flags, and of a role such as `note`, which is the assistant's."""
    effects = [*effects_in(turn.message, layout, is_message=True)]
    if turn.role == Role.UNKNOWN and layout.speaker == ("role",) and (effect := effect_of_role(turn.speaker)):
        effects.append(effect)
        turn.role = Role.ASSISTANT
    if layout.name in ("rows", "tree"):
        effects += label_effects(at(turn.message, layout.label))
    if turn.role == Role.TOOL:  # whose failure is part of the conversation
        return [each for each in effects if each not in (LeftOut.FAILED, LeftOut.CUT_OFF)]
    return effects


def dropped_for(effects: Sequence[Effect]) -> LeftOut | None:
    reasons = (each for each in effects if isinstance(each, LeftOut))
    return next((each for each in reasons if each not in (*MASKING, LeftOut.BAD)), None)


def apply_flags(turn: Turn, effects: Sequence[Effect]) -> None:
    turn.masked, turn.rating = any(each in MASKING for each in effects), rating_in(effects)
    turn.left_out = next((each for each in effects if isinstance(each, LeftOut)), None)


def _with_content(turn: Turn, content: Any, is_thought: bool, layout: Layout, extras: Extras) -> list[Turn]:
    message, found, results = turn.message, Parts(), []
    if isinstance(thought := at(message, layout.reasoning) or extras.value("reasoning", message), str):
        found.thoughts.append(thought)
        content = without_reasoning(content, thought)
    if calls := extras.value("calls", message):
        found.calls += calls_in(calls)
    if turn.role == Role.ASSISTANT and (call := harmony_call(extras.value("recipient", message), content)):
        found.calls += calls_in(call)
    elif is_caller(turn.speaker) and not is_blank(content):
        words, calls = words_and_calls(content)
        found.texts.append(words)
        found.calls += calls_in(calls)
    elif turn.role == Role.TOOL:
        text = result_text(message if content is None else {"content": content})
        *before, last = results_in(text, turn.speaker)
        results = [replace(turn, text=text, call_id=None) for text in before]
        found.texts.append(last)
    elif content is None and found.add_item(message):
        turn.role = turn.role or Role.ASSISTANT
    else:
        _refuse_unread(message, content, layout, extras)
        is_text = turn.role in (Role.USER, Role.SYSTEM) and not isinstance(unpacked(content), list)
        found.add(content if is_text else reply_in(content, layout))
        if isinstance(refusal := extras.value("refusal", message), str) and refusal not in found.texts:
            found.texts.append(refusal)
    if is_thought:
        found.thoughts, found.texts = [*found.thoughts, *found.texts], []
    return [*results, *turns_of_parts(found, turn)]


def turns_of_parts(parts: Parts, turn: Turn) -> list[Turn]:
    """The turn with this content, after the calls and results that came before its last words."""
    earlier: list[Turn] = []
    for each in parts.earlier:
        if isinstance(each, Parts):
            earlier += turns_of_parts(each, replace(turn, left_out=None))
        else:
            earlier.append(Turn(each.text, "tool", Role.TOOL, turn.message, each.name, call_id=each.call_id))
    turn.text, turn.reasoning = joined(parts.texts), joined(parts.thoughts) or None
    turn.calls = as_json(parts.calls) if parts.calls else None
    return earlier if earlier and turn.is_blank() else [*earlier, turn]


def reply_in(content: Any, layout: Layout) -> Any:
    name = ".".join(layout.continuation or layout.text or ("content",))
    return unwrapped(content, name, layout.source.ignore)


def _refuse_media(turn: Turn, content: Any, extras: Extras) -> None:
    if extras.filled("image", turn.message):
        raise RecordError(Reason.MEDIA, "a message has an image")
    if is_blank(content) and extras.filled("recording", turn.message):
        raise RecordError(Reason.MEDIA, "a message is only a recording")
    # People who talk to each other send files too, but only an assistant is taught to answer about them.
    if turn.role == Role.USER:
        refuse_attachment(turn.message, extras)


def refuse_attachment(holder: dict[str, Any], extras: Extras) -> None:
    for key in extras.get("attachment", ()):
        value = unpacked(holder[key])
        # A text such as `none` or `email` names no file.
        if value and (isinstance(value, dict | list) or re.search(r"(?i)[./:]\w|^[1-9]|^true$", str(value))):
            detail = f"the replies may be about its {key!r}. If they are not, set {setting('ignore', [key])}."
            raise RecordError(Reason.MEDIA, detail)


def _refuse_unread(message: dict[str, Any], content: Any, layout: Layout, extras: Extras) -> None:
    for key in extras.get("reply", ()):
        value = message[key]
        is_said = is_prose(value) or (bool(value) and isinstance(value, list) and key.startswith("tool"))
        if is_said and value != content and not layout.given.text:
            raise AmbiguityError(
                f"has a message with {key!r} beside its text, which would be left unread. Convert such "
                f"messages with `reader: FILE:FUNCTION`, or set {setting('ignore', [key])}."
            )
