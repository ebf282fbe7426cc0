"""Records that hold a prompt and its reply, or a bare statement."""

from dataclasses import replace
from typing import Any

from xxhash import xxh3_128_hexdigest

from turnmill.blocks import Kind, Role
from turnmill.reading import names
from turnmill.reading.layouts.building import Conversation, Turn
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.transcripts import (
    is_plainly_transcript,
    is_transcript,
    labelled_pair,
    read_transcript,
    spoken_turns,
    turns_of_strings,
)
from turnmill.reading.layouts.turns import turns_of_history, turns_of_reply
from turnmill.reading.names import plain_name
from turnmill.reading.presets.spellings.chat_templates import looks_rendered, rendered_pair
from turnmill.reading.presets.spellings.content_parts import text_of
from turnmill.reading.presets.spellings.ubuntu import is_separated, pieces_of, separator_in
from turnmill.reading.problems import AmbiguityError, MismatchError, Reason, setting
from turnmill.reading.values import at, dotted, has_field, is_prose, spelled, trimmed, unpacked


def read_pair(record: Any, layout: Layout) -> Conversation:
    context, continuation = layout.context or (), layout.continuation or ()
    for paths in ([continuation], context):
        if not any(has_field(record, path) for path in paths):
            raise MismatchError(
                Reason.MISSING_FIELD, f"the record has no {' or '.join(map(dotted, paths))!r}"
            )
    sides, reply = [at(record, path) for path in context], at(record, continuation)
    if is_listed := len(sides) == 1 and _are_turns(sides[0]):
        turns = turns_of_history(unpacked(sides[0]), layout)
        is_whole = plain_name(context[0][-1]) in names.TURNS and not layout.source.fields.continuation
        if is_whole and turns and turns[-1].role == Role.ASSISTANT:
            raise MismatchError(Reason.OTHER_FIELDS, "its turns end with a reply of their own")
    else:
        parts = [text_of(side) for side in sides]
        prompt = parts[0] if len(parts) == 1 else "\n".join(filter(None, map(trimmed, parts)))
        turns, reply = _turns_of_prompt(prompt, reply, layout)
    if are_messages(listed := unpacked(reply)) and (is_listed or listed is reply):
        replies = turns_of_history(listed if isinstance(listed, list) else [listed], layout)
        # Preference data often repeats the prompt at the start of each answer.
        is_repeated = turns and any(
            (each.role, each.text) == (Role.USER, turns[-1].text) for each in replies[:-1]
        )
        turns = replies if is_repeated and len(replies) > len(turns) else turns + replies
    elif reply is not ...:
        turns += turns_of_reply(reply, layout)
    turns[:0] = _history(record, layout) if isinstance(record, dict) else []
    is_fact = not is_listed and len(turns) == 2 and turns[0].role == Role.USER and not turns[1].calls
    conversation = Conversation(turns, Kind.FACT if is_fact else Kind.DIALOGUE)
    if is_listed:
        # Each request of a chat repeats those before it, so all must fall in one split.
        opening = "".join([turn.text for turn in turns if turn.role != Role.SYSTEM][:2])
        session = layout.record_extras(record).value("session", record) if isinstance(record, dict) else None
        conversation.family = xxh3_128_hexdigest(
            ("".join(opening.split()) if session is None else str(session)).encode()
        )
    return conversation


def _history(record: dict[str, Any], layout: Layout) -> list[Turn]:
    if (key := layout.record_extras(record).filled("history", record)) is None:
        return []
    if isinstance(history := unpacked(record[key]), list):
        return turns_of_history(history, layout)
    if is_transcript(history, layout.source, is_named=True):
        return read_transcript(history, replace(layout, text=None)).turns
    if is_prose(history) and not layout.source.fields.context:
        joined = setting("fields.context", [key, *map(spelled, layout.context or ())])
        raise AmbiguityError(
            f"has text in {key!r} that would be left unread. If it belongs to the prompt, set {joined}. "
            f"If it is only metadata, set {setting('ignore', [key])}."
        )
    return []


def _turns_of_prompt(prompt: str, reply: Any, layout: Layout) -> tuple[list[Turn], Any]:
    """The turns, and what is left of the reply: `...` where they hold it."""
    said, source = reply if isinstance(reply, str) else "", layout.source
    if separator := source.separator or (is_separated(prompt) and separator_in(prompt)):
        (last,) = turns_of_strings([" ".join(pieces_of(text_of(reply), separator))], layout)
        return turns_of_strings(pieces_of(prompt, separator), layout), last.text
    if rendered := rendered_pair(prompt, said) or labelled_pair(prompt, said, source):
        return spoken_turns(rendered, layout), ... if isinstance(reply, str) else reply
    if source.layout != "pairs" and looks_rendered(prompt):
        raise MismatchError(Reason.OTHER_FIELDS, "its prompt has a chat template's tokens")
    return [Turn(prompt, role=Role.USER)], reply


def _are_turns(value: Any) -> bool:
    """A string that spells a list of strings is more likely a prompt that happens to be JSON."""
    if not isinstance(listed := unpacked(value), list):
        return False
    return not listed or are_messages(listed) or (listed is value and not isinstance(listed[0], dict))


def are_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    keys = [*map(plain_name, first)] if isinstance(first, dict) else []
    has_speaker = any(key in names.IN_MESSAGE["speaker"] for key in keys)
    return has_speaker or (bool(keys) and str(first.get("type")) in names.ROLES)


def read_statement(record: Any, layout: Layout) -> Conversation:
    if not layout.text and not isinstance(record, str):
        raise MismatchError(Reason.WRONG_TYPE, "the record is not a string, as the others are")
    if layout.text and not has_field(record, layout.text):
        raise MismatchError(Reason.MISSING_FIELD, f"the record has no {dotted(layout.text)!r}")
    text = text_of(at(record, layout.text or ()))
    if layout.source.layout != "text" and is_plainly_transcript(text, layout.source):
        raise MismatchError(Reason.OTHER_FIELDS, "it is a conversation, and the others are statements")
    return Conversation([Turn(text)], Kind.EXPERIENCE)
