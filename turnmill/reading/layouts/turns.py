"""The turns of a record: a list of messages or strings, a prompt with its reply, or a bare statement."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from turnmill.core.blocks import Kind, Role
from turnmill.reading import names
from turnmill.reading.layouts import messages, transcripts
from turnmill.reading.layouts.building import Conversation, Turn
from turnmill.reading.layouts.checks import account_for, in_message, in_parts
from turnmill.reading.layouts.flags import effects_in
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.order import descend, has_newest_first, hours_of, order_text, sort_keys
from turnmill.reading.layouts.transcripts import turns_of_strings
from turnmill.reading.messages.content_parts import Parts, joined, text_of, thoughts_in
from turnmill.reading.messages.turn_markers import (
    is_separated,
    looks_rendered,
    pieces_of,
    rendered_pair,
    separator_in,
)
from turnmill.reading.names import plain_name
from turnmill.reading.problems import (
    AmbiguityError,
    MismatchError,
    Reason,
    RecordError,
    refuse_too_many,
    setting,
)
from turnmill.reading.values import (
    NO_FIELD,
    Path,
    as_key,
    at,
    dotted,
    has_field,
    is_prose,
    spelled,
    trimmed,
    unpacked,
)

_CALL_ID = re.compile(r'\{"id":"([^"]*)","name":')
_NO_OBJECT = Reason.WRONG_TYPE, "a turn is not an object"


def read_turns(record: Any, layout: Layout) -> Conversation:
    items = unpacked(at(record, layout.turns))
    if not isinstance(items, list):
        name = dotted(layout.turns) or "list of turns"
        if items is None or not layout.turns:
            raise MismatchError(Reason.MISSING_FIELD, f"the record has no {name}")
        raise MismatchError(Reason.WRONG_TYPE, f"{name} is not a list")
    if layout.turns[-1:] in (("choices",), ("candidates",)) and not layout.given.turns:
        raise AmbiguityError(
            "has a model's responses without their requests, as the output of a batch does. Join each to its "
            "request, in one record with `request` and `response`, by a script or `reader: FILE:FUNCTION`."
        )
    if layout.continuation:
        return Conversation([turn for item in _in_order(items, layout) for turn in _exchange(item, layout)])
    if not items or isinstance(items[0], dict):
        return Conversation(turns_of_messages(items, layout))
    if not isinstance(items[0], list):
        return Conversation(_strings(items, record, layout))
    if layout.speaker != ("1",):
        raise MismatchError(*_NO_OBJECT)
    said = ((messages.speaker_text(speaker), text) for speaker, text in map(_two, items))
    return Conversation([Turn(text_of(text), each, layout.roles[each]) for each, text in said])


def turns_of_messages(items: list[Any], layout: Layout) -> list[Turn]:
    refuse_too_many(len(items), "a record")
    if {*map(type, items)} - {dict}:
        raise RecordError(*_NO_OBJECT)
    key = layout.text[0] if layout.text else None
    if items and not any(key in item or messages.has_content(item, layout) for item in items):
        raise MismatchError(Reason.MISSING_FIELD, f"no turn has {dotted(layout.text or ('text',))!r}")
    turns = messages.turns_of_all(_in_order(items, layout), layout)
    if not any(turn.call_id or turn.reasoning or "mask" in turn.message for turn in turns):
        return turns
    if not layout.ignores("mask"):
        _apply_masks(turns)
    return _with_reasoning_attached(_results_after_calls(turns))


def _apply_masks(turns: list[Turn]) -> None:
    """Some logs set `mask` on their targets, and some on all else. The user's turns show which."""
    masks = [(turn, mask) for turn in turns if isinstance(mask := turn.message.get("mask"), int)]
    untrained = next((mask for turn, mask in masks if turn.role == Role.USER), None)
    for turn, mask in masks:
        turn.masked |= turn.role == Role.ASSISTANT and (
            mask is True if untrained is None else mask == untrained
        )


def turns_of_reply(reply: Any, layout: Layout, message: Any = None) -> list[Turn]:
    if isinstance(reply, list) and len(reply) > 1 and isinstance(reply[0], str):
        raise RecordError(Reason.WRONG_TYPE, "the continuation is a list of several texts")
    found = Parts()
    found.add(messages.reply_in(reply, layout))
    turns = messages.turns_of_parts(found, Turn("", None, Role.ASSISTANT, message))
    if not isinstance(reply, str):
        account_for(turns, in_parts(reply, layout.continuation or (), layout))
    return turns


def turns_of_history(items: list[Any], layout: Layout) -> list[Turn]:
    """What comes before a pair's reply: messages, strings, [role, text] or [prompt, reply]."""
    if all(isinstance(item, dict) for item in items):
        return turns_of_messages(items, layout)
    if not any(isinstance(item, dict | list) for item in items):
        return turns_of_strings([text_of(item) for item in items], layout)
    turns = []
    for first, second in map(_two, items):
        if str(first).lower() in names.ROLES:
            turns.append(Turn(text_of(second), first, layout.roles[first]))
        else:
            turns += _exchange([first, second], layout)
    return turns


def speaker_list(record: Any, layout: Layout) -> Path | None:
    """The list of speakers that runs beside a list of texts."""
    if isinstance(unpacked(at(record, layout.speaker)), list):
        return layout.speaker
    holder, texts = at(record, layout.turns[:-1]), unpacked(at(record, layout.turns))
    if layout.speaker == NO_FIELD or not isinstance(holder, dict):
        return None
    if layout.given.speaker:
        raise MismatchError(Reason.MISSING_FIELD, f"the record has no list in {layout.given.speaker!r}")
    beside = ((key, unpacked(holder[key])) for key in layout.record_extras(holder).get("speakers", ()))
    keys = (key for key, found in beside if isinstance(found, list) and len(found) == len(texts))
    return next(((*layout.turns[:-1], key) for key in keys), None)


def _strings(items: list[Any], record: Any, layout: Layout) -> list[Turn]:
    if any(isinstance(item, dict) for item in items) or not any(isinstance(item, str) for item in items):
        raise MismatchError(*_NO_OBJECT)
    path, texts = speaker_list(record, layout), [text_of(item) for item in items]
    if path is None:
        return turns_of_strings(texts, layout)
    speakers, roles = [*map(messages.speaker_text, unpacked(at(record, path)))], layout.roles_in(path[-1])
    if len(speakers) != len(items):
        raise RecordError(Reason.WRONG_TYPE, f"there are {len(items)} turns but {len(speakers)} speakers")
    return [Turn(text, each, roles[each]) for text, each in zip(texts, speakers, strict=True)]


def _exchange(item: Any, layout: Layout) -> list[Turn]:
    """A prompt and its reply, as a list of two or as the fields of an object."""
    if isinstance(item, list):
        prompt, reply = _two(item)
        return [Turn(text_of(prompt), role=Role.USER), *turns_of_reply(reply, layout)]
    paths = (*(layout.context or ())[:1], layout.continuation)
    if not (isinstance(item, dict) and any(has_field(item, path) for path in paths)):
        raise MismatchError(Reason.MISSING_FIELD, "a turn is not a prompt with its reply, as the others are")
    effects, system = [*effects_in(item, layout, True)], layout.record_extras(item).value("system", item)
    if reason := messages.dropped_for(effects):
        return [Turn("", left_out=reason)]
    replies = turns_of_reply(at(item, paths[-1]), layout, item)
    messages.apply_flags(replies[-1], effects)
    opening = [Turn(system, None, Role.SYSTEM, item)] if isinstance(system, str) else []
    extras, prompt = layout.message_extras(item), text_of(at(item, paths[0]))
    replies[-1].reasoning = joined(thoughts_in(extras.value("reasoning", item))) or replies[-1].reasoning
    account_for(replies, in_message(item, (), layout, extras))
    return [*opening, Turn(prompt, None, Role.USER, item), *replies]


def _two(item: Any) -> list[Any]:
    if not isinstance(item, list) or len(item) != 2:
        raise RecordError(Reason.WRONG_TYPE, "a turn is not a list of two, as the others are")
    return item


def time_path(message: dict[str, Any], layout: Layout) -> Path:
    """The path to a message's time or count, in itself or else in its metadata. Empty if it has none."""
    for path in [(), *((key,) for key in layout.message_extras(message).get("metadata", ()))]:
        holder = at(message, path)
        if isinstance(holder, dict) and (keys := layout.message_extras(holder).get("time")):
            return *path, keys[0]
    return ()


def _in_order(items: list[Any], layout: Layout) -> list[Any]:
    """The turns sorted by `fields.order`, or by their times if those go back. Only the last branch stays."""
    if len(items) < 2 or not isinstance(items[-1], dict):
        return items
    extras = layout.message_extras(items[-1])
    if layout.parent or "parent" in extras:
        items = _on_last_branch(items, layout.parent or (extras["parent"][0],), layout)
    if "variant" in extras:
        _refuse_variants(items, extras["variant"][0], layout)
    if not (paths := layout.order):
        if layout.order is not None or not extras or not (time := time_path(items[-1], layout)):
            return items
        paths = (time,)
    texts = [order_text(item, paths) for item in items]
    keys = sort_keys(texts, layout.source.dates)
    if keys is None and layout.order:
        detail = f"a turn's {dotted(paths[-1])!r} is missing, or is not a number or a time"
        raise RecordError(Reason.BAD_ORDER, detail)
    if keys is None or keys == sorted(keys):
        return items
    # Ties keep their order, which in a list that has the newest first is the reverse one.
    places = sorted(range(len(items)), key=keys.__getitem__)
    ordered = items[::-1] if descend(keys) else [items[place] for place in places]
    if layout.order or has_newest_first(texts, keys):
        return ordered
    # A counter may start again, and so may a time without its date.
    if plain_name(paths[0][-1]) in names.POSITION or not np.isnan(hours_of(pa.array(texts))).all():
        return items
    # Two clocks may disagree by a little. Speakers who take turns only as listed show that they do.
    return items if _takes_turns(items, layout) and not _takes_turns(ordered, layout) else ordered


def _takes_turns(items: list[Any], layout: Layout) -> bool:
    return all(at(one, layout.speaker) != at(other, layout.speaker) for one, other in pairwise(items))


def _refuse_variants(items: list[Any], key: str, layout: Layout) -> None:
    for two in () if plain_name(key) in map(plain_name, layout.source.skip) else pairwise(items):
        first, second = (as_key(at(each, (key,))) for each in two)
        if first and second and first != second and not _takes_turns([*two], layout):
            raise AmbiguityError(
                f"has replies in a row that differ in {key!r}, as regenerated ones do. To leave one out, "
                f"set `skip: {{{key}: {first!r:.40}}}`. To merge them, set {setting('ignore', [key])}."
            )


def _on_last_branch(items: list[Any], parent: Path, layout: Layout) -> list[Any]:
    """The messages on other branches are flagged as discarded."""
    parents = [as_key(at(item, parent)) for item in items]
    own = next((key for key in items[-1] if plain_name(key) in names.MESSAGE_ID), "")
    places = {as_key(at(item, layout.message_id or (own,))): place for place, item in enumerate(items)}
    # Where only some messages name a parent, they quote it.
    if len(set(parents)) == len(parents) or len(places) < len(items) or None in parents[1:]:
        return items
    if layout.parent is None:
        raise AmbiguityError(
            f"has turns that branch: several have the same {parent[0]!r}, as regenerated replies do. Set "
            f"{setting('fields.turns', dotted(layout.turns))} and {setting('fields.parent', parent[0])} to "
            f"follow the last branch. To read them all in a row, set {setting('ignore', parent)}."
            if layout.turns
            else f"has turns that branch by {parent[0]!r}. Choose a branch with `reader: FILE:FUNCTION`."
        )
    kept, place = set[int](), len(items) - 1
    while place not in kept:
        kept.add(place)
        place = places.get(parents[place], place)
    return [item if place in kept else item | {"discarded": True} for place, item in enumerate(items)]


def _results_after_calls(turns: list[Turn]) -> list[Turn]:
    """A result that stands before its call goes right after it. Some logs give every call the same id."""
    calls: dict[str | None, list[int]] = defaultdict(list)
    for place, turn in enumerate(turns):
        for call_id in _CALL_ID.findall(turn.calls) if turn.calls else ():
            calls[call_id].append(place)
    due = enumerate([calls.get(turn.call_id) for turn in turns])
    ranks = [called.pop(0) + 0.5 if called and called[0] > place else place for place, called in due]
    return [turns[place] for place in sorted(range(len(turns)), key=ranks.__getitem__)]


def _with_reasoning_attached(turns: list[Turn]) -> list[Turn]:
    """Reasoning that stands alone goes into the assistant's next turn, unless it merges with the last one."""
    kept = turns[:1]
    for last, turn in pairwise(turns):
        is_alone = last.reasoning and not (last.text or last.calls or last.left_out)
        merges = len(kept) > 1 and last.speaker and kept[-2].speaker == last.speaker and not kept[-2].calls
        if is_alone and not merges and turn.role == Role.ASSISTANT and not turn.reasoning:
            turn.reasoning, turn.unread = kept.pop().reasoning, last.unread + turn.unread
        kept.append(turn)
    return kept


def read_pair(record: Any, layout: Layout) -> Conversation:
    context, continuation = layout.context or (), layout.continuation or ()
    for paths in ([continuation], context):
        if not any(has_field(record, path) for path in paths):
            missing = " or ".join(map(dotted, paths))
            raise MismatchError(Reason.MISSING_FIELD, f"the record has no {missing!r}")
    sides, reply = [at(record, path) for path in context], at(record, continuation)
    if len(sides) > 1 or not _are_turns(sides[0]):
        parts = [text_of(side) for side in sides]
        prompt = parts[0] if len(parts) == 1 else "\n".join(filter(None, map(trimmed, parts)))
        turns = _turns_of_pair(prompt, reply, layout)
        turns[:0] = _history(record, layout)
        is_fact = len(turns) == 2 and turns[0].role == Role.USER and not turns[1].calls
        return Conversation(turns, Kind.FACT if is_fact else Kind.DIALOGUE)
    turns = turns_of_history(unpacked(sides[0]), layout)
    is_whole = plain_name(context[0][-1]) in names.TURNS and not layout.given.continuation
    if is_whole and turns and turns[-1].role == Role.ASSISTANT:
        raise MismatchError(Reason.OTHER_FIELDS, "its turns end with a reply of their own")
    turns = _with_reply(turns, listed if are_messages(listed := unpacked(reply)) else reply, layout)
    turns[:0] = _history(record, layout)
    # Each request of a chat repeats those before it, so all must fall in one split.
    opening = "".join([turn.text for turn in turns if turn.role != Role.SYSTEM][:2])
    session = layout.record_extras(record).value("session", record) if isinstance(record, dict) else None
    family = "".join(opening.split()) if session is None else str(session)
    return Conversation(turns, family=xxh3_128_hexdigest(family.encode()))


def _turns_of_pair(prompt: str, reply: Any, layout: Layout) -> list[Turn]:
    """The prompt may hold several turns, between separators, a template's tokens or labels."""
    said, source = reply if isinstance(reply, str) else "", layout.source
    if separator := source.separator or (is_separated(prompt) and separator_in(prompt)):
        (last,) = transcripts.turns_of_strings([" ".join(pieces_of(text_of(reply), separator))], layout)
        turns = transcripts.turns_of_strings(pieces_of(prompt, separator), layout)
        return turns + turns_of_reply(last.text, layout)
    if rendered := rendered_pair(prompt, said) or transcripts.labelled_pair(prompt, said, source):
        turns = transcripts.spoken_turns(rendered, layout)
        return turns if isinstance(reply, str) else _with_reply(turns, reply, layout)
    if source.layout != "pairs" and looks_rendered(prompt):
        raise MismatchError(Reason.OTHER_FIELDS, "its prompt has a chat template's tokens")
    return _with_reply([Turn(prompt, role=Role.USER)], reply, layout)


def _with_reply(turns: list[Turn], reply: Any, layout: Layout) -> list[Turn]:
    if not are_messages(reply):
        return turns + turns_of_reply(reply, layout)
    replies = turns_of_history(reply if isinstance(reply, list) else [reply], layout)
    # Preference data often repeats the prompt at the start of each answer.
    asked = [each.text for each in replies[:-1] if each.role == Role.USER]
    return replies if turns and turns[-1].text in asked and len(replies) > len(turns) else turns + replies


def _history(record: Any, layout: Layout) -> list[Turn]:
    if not isinstance(record, dict) or not (key := layout.record_extras(record).filled("history", record)):
        return []
    if isinstance(history := unpacked(record[key]), list):
        return turns_of_history(history, layout)
    if transcripts.is_transcript(history, layout.source, is_named=True):
        return transcripts.read_transcript(history, replace(layout, text=None)).turns
    if is_prose(history) and layout.is_trained_on and not layout.given.context:
        joined = setting("fields.context", [key, *map(spelled, layout.context or ())])
        raise AmbiguityError(
            f"has text in {key!r} that would be left unread. If it belongs to the prompt, set {joined}. "
            f"If it is only metadata, set {setting('ignore', [key])}."
        )
    return []


def _are_turns(value: Any) -> bool:
    """A string that spells a list of strings is more likely a prompt that happens to be JSON."""
    if not isinstance(listed := unpacked(value), list):
        return False
    return not listed or are_messages(listed) or (listed is value and not isinstance(listed[0], dict))


def are_messages(value: Any) -> bool:
    if not isinstance(first := value[0] if isinstance(value, list) and value else value, dict):
        return False
    has_speaker = any(plain_name(key) in names.IN_MESSAGE["speaker"] for key in first)
    return has_speaker or str(first.get("type")) in names.ROLES


def read_statement(record: Any, layout: Layout) -> Conversation:
    if not layout.text and not isinstance(record, str):
        raise MismatchError(Reason.WRONG_TYPE, "the record is not a string, as the others are")
    if layout.text and not has_field(record, layout.text):
        raise MismatchError(Reason.MISSING_FIELD, f"the record has no {dotted(layout.text)!r}")
    text = text_of(at(record, layout.text or ()))
    if layout.source.layout != "text" and transcripts.is_plainly_transcript(text, layout.source):
        raise MismatchError(Reason.OTHER_FIELDS, "it is a conversation, and the others are statements")
    return Conversation([Turn(text)], Kind.EXPERIENCE)
