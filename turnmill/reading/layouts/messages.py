"""One message: its speaker, its flags, and content that may be text, parts, calls or results."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from turnmill.core.blocks import Role
from turnmill.reading import names
from turnmill.reading.layouts.building import Turn
from turnmill.reading.layouts.checks import account_for, in_message, in_parts, take_calls_from_text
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
from turnmill.reading.messages.content_parts import (
    Parts,
    joined,
    listed_results,
    own_results,
    result_text,
    results_beside,
    thoughts_in,
)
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
from turnmill.reading.messages.tool_calls import calls_in, tools_in
from turnmill.reading.names import plain_name
from turnmill.reading.problems import LeftOut, Reason, RecordError, setting
from turnmill.reading.values import as_json, as_key, at, first_of, is_blank, is_name, trimmed, unpacked

# The extra fields that do not change what a message says.
PLAIN = frozenset(("speaker", "name", "person", "text", "time", "order", "parent", "open"))
_USUAL = PLAIN | {"calls", "call_id", "variant"}
_USUAL_SPEAKERS = frozenset(("system", "user", "assistant", "human", "gpt"))
_HOLDS_CONTENT = frozenset(
    ("text", "refusal", "reasoning", "calls", "api", "call_id", "image", "recording", "results", "system")
)
_IN_KWARGS = ("tool_calls", "function_call", "refusal", "reasoning_content", "tool_call_id")


def turns_of(message: dict[str, Any], layout: Layout) -> list[Turn]:
    """One turn, unless the message also carries tool results. `checks.checked` refuses what is unread."""
    is_nested = "additional_kwargs" in message or len(layout.text or ()) > 1
    if is_nested and (lifted := _lifted(message, layout)):
        return [replace(turn, message=message) for turn in turns_of(message | lifted, layout)]
    extras = layout.message_extras(message)
    turn = _with_speaker(message, layout, extras)
    if (content := at(message, layout.text)) is None or content == "":
        content = _other_content(turn, content, extras)
    if "call_id" in extras:
        turn.call_id = as_key(extras.value("call_id", message))
    role = turn.role
    calls = None if role == Role.TOOL else extras.value("calls", message)  # a result may repeat its call
    is_usual = extras.keys() <= _USUAL and not (layout.reasoning or layout.label or calls)
    if (
        is_usual
        and type(content) is str
        and (role == Role.TOOL or not is_wrapped(content))  # a result is kept as it is, whatever its JSON
        and not is_special(turn.speaker, role, layout)
    ):
        turn.text, turns = content, [turn]
    elif reason := dropped_for(effects := _effects(turn, layout, extras)):
        return [Turn("", message=message, left_out=reason)]
    else:
        _refuse_media(turn, content, extras)
        apply_flags(turn, effects)
        turns = _with_content(turn, content, calls, effects, layout, extras)
    if "open" in extras:
        lacks_result = role == Role.TOOL and content is None and not turns[-1].text
        read = (content, calls, turns[-1].reasoning)
        account_for(turns, in_message(message, read, layout, extras, is_step=lacks_result))
    if calls:
        account_for(turns, in_parts(calls, (extras["calls"][0],), layout))
    if role != Role.TOOL and isinstance(content, dict | list):
        account_for(turns, in_parts(content, layout.text or (), layout))
    return turns


def _lifted(message: dict[str, Any], layout: Layout) -> dict[str, Any]:
    """What stands beside a text in an object of its own, or under LangChain's `additional_kwargs`."""
    held = [(key, at(message, ("additional_kwargs", key))) for key in _IN_KWARGS]
    if isinstance(holder := at(message, (layout.text or ())[:-1] or None), dict):
        held += [(key, holder[key]) for key in layout.beside_text(holder)]
    return {key: value for key, value in held if not is_blank(value) and is_blank(message.get(key))}


def _other_content(turn: Turn, content: Any, extras: Extras) -> Any:
    """What a message says in another field than its layout's. An event's `value` is nothing that was said."""
    key = extras.filled("system", turn.message) if turn.role == Role.SYSTEM else None
    key = key or extras.filled("text", turn.message)
    is_event = "name" in turn.message or (turn.speaker is not None and turn.role == Role.UNKNOWN)
    return content if key is None or (key == "value" and is_event) else turn.message[key]


def turns_of_all(messages: list[dict[str, Any]], layout: Layout) -> list[Turn]:
    """`turns_of` each. Nearly all are a known speaker and one text, which needs none of its checks."""
    paths = (("role",) if layout.preset else layout.speaker or (), layout.text or ())
    if layout.source.skip or layout.label or any(len(path) != 1 for path in paths):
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


def _effects(turn: Turn, layout: Layout, extras: Extras) -> list[Effect]:
    """The effects of a turn's flags, and of a role such as `note`, which is the assistant's."""
    effects = (
        [*effects_in(turn.message, layout, is_message=True)]
        if "flag" in extras or "metadata" in extras
        else []
    )
    if turn.role == Role.UNKNOWN and layout.speaker == ("role",) and (effect := effect_of_role(turn.speaker)):
        effects.append(effect)
        turn.role = Role.ASSISTANT
    if Flag.RESULT in effects and turn.role == Role.ASSISTANT and type(at(turn.message, layout.text)) is str:
        turn.role, turn.speaker = Role.TOOL, "tool"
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


def _with_content(
    turn: Turn, content: Any, calls: Any, effects: Sequence[Effect], layout: Layout, extras: Extras
) -> list[Turn]:
    message, found, results = turn.message, Parts(), []
    if thoughts := thoughts_in(at(message, layout.reasoning) or extras.value("reasoning", message) or []):
        content = without_reasoning(content, thoughts[0])
        # Some agents cut their `thought` out of the reply, which still has it.
        is_copy = isinstance(content, str) and content.startswith(thoughts[0]) and "thought" in message
        found.thoughts += [] if is_copy else thoughts
    if calls:
        found.calls += calls_in(calls)
    if turn.role == Role.ASSISTANT and (call := harmony_call(extras.value("recipient", message), content)):
        found.calls += calls_in(call)
    elif is_caller(turn.speaker) and not is_blank(content):
        words, calls = words_and_calls(content)
        found.texts.append(words)
        found.calls += calls_in(calls)
    elif turn.role == Role.TOOL and (several := listed_results(content, extras.value("results", message))):
        found.add_results(several)
    elif turn.role == Role.TOOL:
        text = result_text(message if is_blank(content) else {"content": content})
        *before, last = results_in(text, turn.speaker)
        results = [replace(turn, text=text, call_id=None) for text in before]
        found.texts.append(last)
    elif content is None and found.add_item(message):
        turn.role = turn.role or Role.ASSISTANT
    else:
        is_text = turn.role in (Role.USER, Role.SYSTEM) and not isinstance(unpacked(content), list)
        found.add(content if is_text else reply_in(content, layout))
        if isinstance(refusal := extras.value("refusal", message), str) and refusal not in found.texts:
            found.texts.append(refusal)
    if Flag.REASONING in effects:
        found.thoughts, found.texts = [*found.thoughts, *found.texts], []
    if turn.role == Role.ASSISTANT and (calls or "results" in extras):
        _add_results(found, message, calls, extras)
    turns = [*results, *turns_of_parts(found, turn)]
    if Flag.CALLS in effects and turn.role == Role.ASSISTANT:
        take_calls_from_text(turn)
    if "tools" in extras and layout.name != "rows":
        turns[0].tools = tools_in(extras.value("tools", message))
    return turns


def _add_results(found: Parts, message: dict[str, Any], calls: Any, extras: Extras) -> None:
    """The results within a reply. Unless they are observations, its words may have come before or after."""
    key, has_words = extras.filled("results", message), any(map(trimmed, found.texts))
    # One word under `observation` may be the kind of an event, whose `content` is the result.
    is_kind = key and not calls and isinstance(message[key], str) and message[key].isidentifier()
    if key and not is_kind and (plain_name(key) in names.OBSERVATIONS or (calls and not has_words)):
        found.end_step()
        found.add_results(results_beside(message[key]))
    elif calls and not has_words:
        found.add_results(own_results(calls))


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
    if parts.has_failed:
        turn.masked, turn.left_out = True, turn.left_out or LeftOut.FAILED
    return earlier if earlier and turn.is_blank() else [*earlier, turn]


def reply_in(content: Any, layout: Layout) -> Any:
    return unwrapped(content, layout.text_name, layout.source.ignore)


def _refuse_media(turn: Turn, content: Any, extras: Extras) -> None:
    if extras.filled("image", turn.message):
        raise RecordError(Reason.MEDIA, "a message has an image")
    if is_blank(content) and extras.filled("recording", turn.message):
        raise RecordError(Reason.MEDIA, "a message is only a recording")
    # People who talk to each other send files too, but only an assistant is taught to answer about them.
    if turn.role == Role.USER:
        refuse_attachment(turn.message, extras)


def _is_stored_text(key: str, value: Any) -> bool:
    """A log may keep each long text once, under its hash."""
    return (
        isinstance(value, str) and not value.startswith("data:") and bool(re.fullmatch("[0-9a-f]{4,}", key))
    )


def refuse_attachment(holder: dict[str, Any], extras: Extras) -> None:
    for key in extras.get("attachment", ()):
        value = unpacked(holder[key])
        if isinstance(value, dict) and all(map(_is_stored_text, value, value.values())):
            continue
        # A text such as `none` or `email` names no file.
        if value and (isinstance(value, dict | list) or re.search(r"(?i)[./:]\w|^[1-9]|^true$", str(value))):
            detail = f"the replies may be about its {key!r}. If they are not, set {setting('ignore', [key])}."
            raise RecordError(Reason.MEDIA, detail)
