"""Records that hold a prompt and its reply, or a bare statement."""

from dataclasses import replace
from typing import Any

from xxhash import xxh3_128_hexdigest

from turnmill.core.blocks import Kind, Role
from turnmill.reading import names
from turnmill.reading.layouts import transcripts
from turnmill.reading.layouts.building import Conversation, Turn
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.turns import turns_of_history, turns_of_reply
from turnmill.reading.messages.content_parts import text_of
from turnmill.reading.messages.turn_markers import (
    is_separated,
    looks_rendered,
    pieces_of,
    rendered_pair,
    separator_in,
)
from turnmill.reading.names import plain_name
from turnmill.reading.problems import AmbiguityError, MismatchError, Reason, setting
from turnmill.reading.values import at, dotted, has_field, is_prose, spelled, trimmed, unpacked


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
    if is_prose(history) and not layout.given.context:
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
