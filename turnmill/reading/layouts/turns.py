"""Records that hold a list of turns."""

from typing import Any

from turnmill.blocks import Role
from turnmill.reading import names
from turnmill.reading.layouts.building import Conversation, Turn
from turnmill.reading.layouts.flags import MASKING, effects_in
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.messages import (
    has_content,
    reply_in,
    speaker_text,
    turns_of_all,
    turns_of_parts,
)
from turnmill.reading.layouts.sequence import in_order, with_calls_in_place
from turnmill.reading.layouts.transcripts import turns_of_strings
from turnmill.reading.presets.spellings.content_parts import Parts, text_of
from turnmill.reading.problems import LeftOut, MismatchError, Reason, RecordError, refuse_too_many
from turnmill.reading.values import NO_FIELD, Path, at, dotted, has_field, is_prose, unpacked


def read_turns(record: Any, layout: Layout) -> Conversation:
    items = unpacked(at(record, layout.turns))
    if not isinstance(items, list):
        name, is_absent = dotted(layout.turns) or "list of turns", items is None or not layout.turns
        if is_absent:
            raise MismatchError(Reason.MISSING_FIELD, f"the record has no {name}")
        raise MismatchError(Reason.WRONG_TYPE, f"{name} is not a list")
    if layout.continuation:
        listed = in_order(items, layout)
        return Conversation([turn for item in listed for turn in turns_of_exchange(item, layout)])
    if items and not isinstance(items[0], dict | list):
        return Conversation(_turns_of_strings(items, record, layout))
    if items and isinstance(items[0], list):
        if layout.speaker != ("1",):
            raise MismatchError(Reason.WRONG_TYPE, "a turn is not an object")
        said = ((speaker_text(speaker), text) for speaker, text in map(_two, items))
        return Conversation([Turn(text_of(text), each, layout.roles[each]) for each, text in said])
    return Conversation(turns_of_messages(items, layout))


def turns_of_messages(items: list[Any], layout: Layout) -> list[Turn]:
    refuse_too_many(len(items), "a record")
    if {*map(type, items)} - {dict}:
        raise RecordError(Reason.WRONG_TYPE, "a turn is not an object")
    key = layout.text[0] if layout.text else None
    if bare := [item for item in items if key not in item and not has_content(item, layout)]:
        name = dotted(layout.text or ("text",))
        if len(bare) == len(items):
            raise MismatchError(Reason.MISSING_FIELD, f"no turn has {name!r}")
        if any(is_prose(value) for item in bare for key, value in item.items() if (key,) != layout.speaker):
            raise MismatchError(Reason.MISSING_FIELD, f"a turn has words, but no {name!r}")
    return with_calls_in_place(turns_of_all(in_order(items, layout), layout))


def _turns_of_strings(items: list[Any], record: Any, layout: Layout) -> list[Turn]:
    if any(isinstance(item, dict) for item in items) or not any(isinstance(item, str) for item in items):
        raise MismatchError(Reason.WRONG_TYPE, "a turn is not an object")
    path, texts = speaker_list(record, layout), [text_of(item) for item in items]
    if path is None:
        return turns_of_strings(texts, layout)
    speakers, roles = [speaker_text(each) for each in unpacked(at(record, path))], layout.roles_in(path[-1])
    if len(speakers) != len(items):
        raise RecordError(Reason.WRONG_TYPE, f"there are {len(items)} turns but {len(speakers)} speakers")
    return [Turn(text, each, roles[each]) for text, each in zip(texts, speakers, strict=True)]


def speaker_list(record: Any, layout: Layout) -> Path | None:
    """The list of speakers that runs beside a list of texts."""
    if isinstance(unpacked(at(record, layout.speaker)), list):
        return layout.speaker
    holder, texts = at(record, layout.turns[:-1]), unpacked(at(record, layout.turns))
    if layout.speaker == NO_FIELD or not isinstance(holder, dict):
        return None
    if given := layout.source.fields.speaker:
        raise MismatchError(Reason.MISSING_FIELD, f"the record has no list in {given!r}")
    beside = ((key, unpacked(holder[key])) for key in layout.record_extras(holder).get("speakers", ()))
    keys = (key for key, found in beside if isinstance(found, list) and len(found) == len(texts))
    return next(((*layout.turns[:-1], key) for key in keys), None)


def turns_of_exchange(item: Any, layout: Layout) -> list[Turn]:
    """A prompt and its reply, as the fields of an object or as a list of two."""
    paths = (*(layout.context or ())[:1], layout.continuation)
    if isinstance(item, dict) and any(has_field(item, path) for path in paths):
        (prompt, reply), message = (at(item, path) for path in paths), item
    elif isinstance(item, list):
        (prompt, reply), message = _two(item), None
    else:
        raise MismatchError(Reason.MISSING_FIELD, "a turn is not a prompt with its reply, as the others are")
    system = layout.record_extras(item).value("system", item) if message else None
    effects = [*effects_in(item, layout, is_message=True)] if message else []
    reasons = [each for each in effects if isinstance(each, LeftOut)]
    if gone := [each for each in reasons if each not in MASKING]:
        return [Turn("", left_out=gone[0])]
    replies = turns_of_reply(reply, layout, message)
    replies[-1].masked, replies[-1].left_out = (
        any(each in MASKING for each in effects),
        next(iter(reasons), None),
    )
    opening = [Turn(system, None, Role.SYSTEM, message)] if isinstance(system, str) else []
    return [
        *opening,
        Turn(text_of(prompt), None, Role.USER, message),
        *replies,
    ]


def turns_of_reply(reply: Any, layout: Layout, message: Any = None) -> list[Turn]:
    if isinstance(reply, list) and len(reply) > 1 and isinstance(reply[0], str):
        raise RecordError(Reason.WRONG_TYPE, "the continuation is a list of several texts")
    found = Parts()
    found.add(reply_in(reply, layout))
    return turns_of_parts(found, Turn("", None, Role.ASSISTANT, message))


def turns_of_history(items: list[Any], layout: Layout) -> list[Turn]:
    """What comes before a pair's reply: messages, strings, [role, text] or [prompt, reply]."""
    if all(isinstance(item, dict) for item in items):
        return turns_of_messages(items, layout)
    if not any(isinstance(item, dict | list) for item in items):
        return turns_of_strings([text_of(item) for item in items], layout)
    turns = []
    for first, second in map(_two, items):
        is_spoken = str(first).lower() in names.ROLES
        spoken = [Turn(text_of(second), first, layout.roles[first])] if is_spoken else None
        turns += spoken or turns_of_exchange([first, second], layout)
    return turns


def _two(item: Any) -> tuple[Any, Any]:
    if not isinstance(item, list) or len(item) != 2:
        raise RecordError(Reason.WRONG_TYPE, "a turn is not a list of two, as the others are")
    return item[0], item[1]
