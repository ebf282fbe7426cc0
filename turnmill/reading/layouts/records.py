"""One record, read by one layout: its turns, and then the fields that stand beside them."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from turnmill.core.blocks import Kind, Role
from turnmill.reading import names
from turnmill.reading.layouts.building import Conversation, Turn
from turnmill.reading.layouts.checks import (
    account_for,
    calls_within,
    checked,
    in_field,
    spells_out,
    take_calls_from_text,
)
from turnmill.reading.layouts.flags import MASKING, Flag, effects_in, label_effects, rating_in
from turnmill.reading.layouts.layout import Extras, Layout
from turnmill.reading.layouts.messages import refuse_attachment
from turnmill.reading.layouts.rows import read_row, require_id_and_order
from turnmill.reading.layouts.transcripts import read_transcript
from turnmill.reading.layouts.trees import read_nested_tree
from turnmill.reading.layouts.turns import are_messages, read_pair, read_statement, read_turns
from turnmill.reading.messages.content_parts import text_of
from turnmill.reading.messages.tool_calls import tools_in
from turnmill.reading.names import plain_name
from turnmill.reading.problems import AmbiguityError, LeftOut, MismatchError, Reason, RecordError, setting
from turnmill.reading.values import Path, at, dotted, first_of, is_prose, path_to, trimmed, unpacked

_MEDIA_SLOT = re.compile("<(image|audio|video)>")
_TEXT_KEYS = ("parts", "text", "content")
_READERS = {"turns": read_turns, "pairs": read_pair, "transcript": read_transcript, "text": read_statement}


def read_record(record: Any, layout: Layout, is_rejected: bool = False) -> Iterable[Conversation | LeftOut]:
    """Raises RecordError, or AmbiguityError for what it would leave unread. A row is a conversation here."""
    if layout.name == "tree" and not layout.is_linked:
        return read_nested_tree(record, layout)
    if layout.name in ("rows", "tree"):
        require_id_and_order(record, layout)
        if layout.continuation is None:
            return read_row(record, layout)
    conversation = _READERS.get(layout.name, read_pair)(record, layout)
    if not isinstance(record, dict):
        return [_checked(conversation, layout)]
    # What goes with nested turns may stand beside them, or at the top.
    path, turns, beside = layout.turns or (layout.context or [()])[0], conversation.turns, record
    if len(path) > 1 and isinstance(holder := at(record, path[:-1]), dict):
        beside = record | holder
    extras = layout.record_extras(beside)
    others = layout.beside_pair(record) if turns and layout.name != "turns" and not is_rejected else []
    if extras.keys() <= {"id"} and not (
        others or layout.label or layout.system or layout.opening or layout.reasoning
    ):
        return [_checked(conversation, layout)]
    _refuse_other_shape(turns, beside, layout, extras)
    effects = [*effects_in(beside, layout, is_message=False)]
    effects += label_effects(at(record, layout.label))
    if LeftOut.SKIPPED in effects:
        return [LeftOut.SKIPPED]
    if layout.is_trained_on:
        _refuse_media(turns, beside, extras)
    if conversation.kind != Kind.EXPERIENCE:
        conversation.tools = tools_in(extras.value("tools", beside))
        _add_extras(turns, beside, layout, extras)
        _refuse_unread(turns, beside, layout, extras)
    if layout.continuation and turns:  # the record is the reply's message
        if Flag.CALLS in effects:
            take_calls_from_text(turns[-1])
        for key in extras.get("steps", ()):
            account_for(turns, in_field((key,), beside[key], layout, is_step=True))
        for key in others:
            if not spells_out(record[key], at(record, (layout.context or [None])[0])):
                account_for(turns, in_field((key,), record[key], layout))
    if layout.ends_in_a_reply and turns and not any(turn.calls or turn.role == Role.TOOL for turn in turns):
        for key in layout.unread([*extras.get("trace", ()), *extras.get("steps", ())]):
            account_for(turns, calls_within((key,), beside[key], layout))
    turns = _checked(conversation, layout).turns
    for turn in turns if effects else ():
        # A pair's rating is that of its reply. It says nothing of the replies in its context.
        is_rated = turn is turns[-1] if layout.continuation else turn.role in (Role.ASSISTANT, Role.UNKNOWN)
        turn.masked |= any(each in MASKING for each in effects) or (LeftOut.BAD in effects and not is_rated)
        turn.rating = max(turn.rating, rating_in(effects if is_rated else ()))
    left_out = [each for each in effects if isinstance(each, LeftOut)][:1]
    if not is_rejected and (worse := extras.filled("rejected", beside)):
        left_out.append(LeftOut.REJECTED)
        if other := with_rejected_side(record, worse, beside[worse], layout):
            note_rejected(turns, _rejected_turns(other, layout))
    return [conversation, *left_out]


def _rejected_turns(record: Any, layout: Layout) -> list[Turn]:
    """A fault in a rejected side does not cost the chosen one its episodes."""
    try:
        first, *_ = read_record(record, layout, is_rejected=True)
    except (RecordError, AmbiguityError):
        return []
    return first.turns if isinstance(first, Conversation) else []


def _checked(conversation: Conversation, layout: Layout) -> Conversation:
    if conversation.kind != Kind.EXPERIENCE:
        count, conversation.turns = len(conversation.turns), checked(conversation.turns, layout)
        if conversation.kind == Kind.FACT and (
            len(conversation.turns) != count or conversation.turns[-1].calls
        ):
            conversation.kind = Kind.DIALOGUE
    return conversation


def _refuse_other_shape(turns: list[Turn], record: dict[str, Any], layout: Layout, extras: Extras) -> None:
    """Some fields make a record one of another shape, unless the config has settled that."""
    name, is_auto, is_pair = layout.name, layout.source.layout == "auto", len(turns) == 2
    is_statement = is_auto and name == "text"
    is_unanswered = name == "turns" and turns and turns[-1].role in (Role.USER, Role.TOOL)
    # In a table of mixed shapes, each conversation or utterance has a blank pair beside it.
    is_detected = is_auto and not (layout.given.context or layout.given.continuation)
    is_blank_pair = is_detected and name in ("pairs", "rows") and all(map(Turn.is_empty, turns))
    telling = {
        "reply": is_statement or (is_auto and is_unanswered and not layout.given.turns),
        "turns": is_statement or is_blank_pair,
        "speaker": is_statement or is_blank_pair,
        "context": is_pair and name in ("pairs", "rows") and not layout.given.context,
        "session": is_pair and is_auto and name == "pairs" and not layout.id,
    }
    for key in (extras.filled(group, record) for group, tells in telling.items() if tells):
        if key and record[key] not in [turn.text for turn in turns]:
            raise MismatchError(Reason.OTHER_FIELDS, f"it has {key!r}, which the others lack")


def _refuse_media(turns: list[Turn], record: dict[str, Any], extras: Extras) -> None:
    if extras.filled("image", record):
        raise RecordError(Reason.MEDIA, "the record has an image")
    # A text may link to the recording that it was taken from.
    is_linked = extras.filled("recording", record) or extras.filled("attachment", record)
    if is_linked and any(_MEDIA_SLOT.search(turn.text) for turn in turns):
        raise RecordError(Reason.MEDIA, "the text refers to the record's image, audio or video")
    if is_linked and any(turn.role == Role.ASSISTANT for turn in turns):
        refuse_attachment(record, extras)


def _add_extras(turns: list[Turn], record: dict[str, Any], layout: Layout, extras: Extras) -> None:
    """The last reply's reasoning or refusal, an opening turn, and a system prompt."""
    if turns and (last := turns[-1]).role == Role.ASSISTANT:
        if isinstance(thought := at(record, layout.reasoning) or extras.value("reasoning", record), str):
            last.reasoning = last.reasoning or thought
        if isinstance(refusal := extras.value("refusal", record), str):
            last.text = last.text or refusal
    first = next((place for place, turn in enumerate(turns) if turn.role != Role.SYSTEM), len(turns))
    text = text_of(at(record, layout.opening))
    if trimmed(text) and text not in [each.text for each in turns[: first + 1]]:
        is_greeting = first < len(turns) and turns[first].role == Role.USER
        turns.insert(first, Turn(text, role=Role.ASSISTANT if is_greeting else Role.USER))
    given = [at(record, layout.system), *(record[key] for key in extras.get("system", ()))]
    prompts = (first_of(each, _TEXT_KEYS) if isinstance(each, dict) else each for each in given)
    text = text_of(next((each for each in prompts if each and isinstance(each, str | list)), None))
    if trimmed(text) and not (first and turns[0].text == text):
        turns.insert(0, Turn(text, role=Role.SYSTEM))


def _refuse_unread(turns: list[Turn], record: dict[str, Any], layout: Layout, extras: Extras) -> None:
    """Refuse unread fields by their names, since most sentences beside a conversation only describe it."""
    if not layout.is_trained_on:
        return
    second = extras.filled("rewrite", record) if layout.name in ("pairs", "rows") else None
    if second and is_prose(record[second]) and not layout.given.continuation:
        raise AmbiguityError(
            f"has a second reply in {second!r}. If it is the one to train on, set "
            f"{setting('fields.continuation', second)}. If not, set {setting('ignore', [second])}."
        )
    for key, what, remedy in _suspects(turns, record, layout, extras):
        text = at(record, path_to(key, [record]))
        if is_prose(text) and not any(trimmed(text) in turn.text for turn in turns):
            raise AmbiguityError(
                f"has text in {key!r} that would be left unread. If it is the {what}, set {remedy}. "
                f"If it is only metadata, set {setting('ignore', key.split('.')[-1:])}."
            )


def _suspects(turns: list[Turn], record: Any, layout: Layout, extras: Extras) -> Iterable[tuple[str, ...]]:
    """Each field that may be part of the conversation, with which part, and the setting that reads it."""
    objects = [key for key in extras.get("metadata", ()) if isinstance(record[key], dict)]
    nested = [f"{a}.{b}" for a in objects for b in layout.record_extras(record[a]).get("system", ())]
    for key in [*extras.get("instructions", ()), *nested] if layout.ends_in_a_reply else ():
        yield key, "system prompt", setting("fields.system", key)
    roles = [turn.role for turn in turns if turn.role != Role.SYSTEM]
    if layout.name not in ("turns", "transcript") or not roles:
        return
    # A ticket's first words stand beside its comments.
    is_ticket = "subject" in record or layout.turns in (("comments",), ("replies",))
    is_opened = roles[0] == Role.USER or (roles[0] == Role.UNKNOWN and not is_ticket)
    for key in extras.get("opening", ()):
        if not is_opened or plain_name(key) in names.OPENING:
            yield key, "first turn", setting("fields.opening", key)
    is_settled = roles[-1] == Role.ASSISTANT or layout.given.turns or layout.given.text
    for key in extras.get("reply", ()):
        if not is_settled and plain_name(key) in names.PLAIN_REPLIES:
            context = setting("fields.context", dotted(layout.turns or layout.text or ()))
            yield key, "reply", f"{context} and {setting('fields.continuation', key)}"


# The rejected side of a preference record is read as the chosen side is, and noted on that one.


_CALL_ID = re.compile(r'\{"id":(?:null|"[^"]*"),(?="name":)')
_REPLYING = (Role.ASSISTANT, Role.TOOL)


def with_rejected_side(record: dict[str, Any], key: str, rejected: Any, layout: Layout) -> Any:
    """The record with the value of its `key` in place of the chosen side. None if that is no reply."""
    path = layout.continuation or layout.turns or layout.text or ()
    chosen = next((path[: n + 1] for n, name in enumerate(path) if plain_name(name) in names.CHOSEN), None)
    # Without a `chosen` beside it, a plain `rejected` is more likely a flag or a date.
    if not path or isinstance(rejected, bool) or (not chosen and key.lower() == "rejected"):
        return None
    if not (chosen or layout.continuation or are_messages(unpacked(rejected))):
        # The conversation ends in the chosen reply, and only the words of the other are given.
        messages = unpacked(at(record, path))
        if not (are_messages(messages) and layout.text):
            return None
        rejected = [*messages[:-1], _with(_with({}, layout.text, rejected), *_speaker(messages[-1], layout))]
    of_chosen = layout.record_extras(record).get("reasoning", ())
    return _with({name: record[name] for name in record if name not in of_chosen}, chosen or path, rejected)


def note_rejected(chosen: list[Turn], rejected: list[Turn]) -> None:
    """Give the first chosen reply the turns that stand in its place. Both lists are whole conversations."""
    chosen, rejected = ([turn for turn in side if not turn.is_empty()] for side in (chosen, rejected))
    start = parting([*map(_compared, chosen)], [*map(_compared, rejected)])
    if start is None or not _is_one_answer([turn.role for turn in chosen[start:]]):
        return
    if all(turn.left_out != LeftOut.CUT_OFF for turn in rejected[start:]):
        chosen[start].rejected = rejected[start:]


def parting(chosen: Sequence[tuple[int, object]], rejected: Sequence[tuple[int, object]]) -> int | None:
    """Where two conversations, as roles and contents, give different answers to the same context.

    None unless the rejected one ends with that answer. Sides that part earlier answer different things.
    """
    pairs = enumerate(zip(chosen, rejected, strict=False))
    start = next((place for place, (one, other) in pairs if one != other), None)
    if start is None:
        return None
    while start and (chosen[start][0] == Role.TOOL or chosen[start - 1][0] == Role.ASSISTANT):
        start -= 1
    roles = [role for role, _ in rejected[start:]]
    return start if start and _is_one_answer(roles) and roles[0] == chosen[start][0] else None


def _is_one_answer(roles: list[int]) -> bool:
    return roles == [Role.UNKNOWN] or (
        roles[0] == Role.ASSISTANT and all(role in _REPLYING for role in roles)
    )


def _compared(turn: Turn) -> tuple[int, object]:
    return turn.role, (trimmed(turn.text), turn.reasoning, turn.calls and _CALL_ID.sub("", turn.calls))


def _speaker(message: Any, layout: Layout) -> tuple[Path, Any]:
    path = layout.speaker or ("role",)
    return path, at(message, path)


def _with(holder: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    holder = holder if isinstance(holder, dict) else {}
    return holder | {path[0]: _with(holder.get(path[0]), path[1:], value)}
