"""Finding the text and the speaker among the fields of messages."""

from dataclasses import replace
from typing import Any

from turnmill.reading import names
from turnmill.reading.detection.sample import Sample, choices, is_scalar, is_string, only
from turnmill.reading.layouts.flags import is_flag
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.names import plain_name
from turnmill.reading.presets import parlai
from turnmill.reading.problems import AmbiguityError
from turnmill.reading.values import Path, as_key, at, dotted, is_name, is_prose


def with_message_fields(layout: Layout, messages: Sample, of: str) -> Layout:
    """`of` is what to call the messages in an error."""
    text = messages.require("text", of) if messages.given.text else _text(messages, of)
    if (given := messages.given.speaker) is not None:
        speaker = _within(messages, messages.require("speaker", of)) if given else None
        return replace(layout, text=text, speaker=speaker)
    speaker, person = _speaker(messages, text, of), None
    if speaker and plain_name(speaker[-1]) == "role":
        with_role = [each for each in messages.records if at(each, speaker)]
        people = (path for path in messages.filled(names.PERSON, is_scalar) if path != text)
        person = next((path for path in people if any(at(each, path) for each in with_role)), None)
    # A `name` is read wherever it appears.
    return replace(layout, text=text, speaker=speaker, person=None if person == ("name",) else person)


def known_texts(messages: Sample) -> list[Path]:
    """The field that the config names, or else those that go by a text's name."""
    if messages.given.text:
        return [path] if (path := messages.find(messages.given.text)) else []
    return usual_texts(messages)


def usual_texts(messages: Sample) -> list[Path]:
    found = messages.filled(names.TEXT, _is_content)
    # `line` is as often a number, and a table's cells are all strings.
    worded = [path for path in found if not messages.mostly(path, lambda value: str(value)[:20].isdecimal())]
    return worded or found or messages.named(names.TEXT)[:1]


def usual_speakers(messages: Sample, text: Path | None = None) -> list[Path]:
    found = [_within(messages, path) for path in messages.filled(names.SPEAKER) if path != text]
    return [path for path in found if messages.mostly(path, is_name)]


def has_speaker(messages: Sample) -> bool:
    return bool(messages.find(name) if (name := messages.given.speaker) else usual_speakers(messages))


def _is_content(value: Any) -> bool:
    """Text, or parts that hold it."""
    if isinstance(value, dict):
        return "parts" in value
    return isinstance(value, str) or (isinstance(value, list) and isinstance(value[0], dict | str))


def _text(messages: Sample, of: str) -> Path:
    prose = [path for path, found in messages.fields.items() if found and messages.mostly(path, is_prose)]
    found = messages.distinct(usual_texts(messages) or prose)
    if (text := only(found, f"text field in its {of}", "text")) is None:
        raise AmbiguityError(f"has {of} with only: {messages.listing()}. Name their text in `fields.text`.")
    return text


def _speaker(messages: Sample, text: Path, of: str) -> Path | None:
    """By its name where most messages have it, and else by values that are roles."""
    count, known = len(messages.records), usual_speakers(messages, text)
    changing = [path for path in known if not _is_per_conversation(messages, path)]
    dense = [path for path in changing if 2 * len(messages.values(path)) >= count and path != ("name",)]
    unknown = [path for path in messages.top() if path not in (text, *known)]
    labels = [path for path in unknown if sum(map(is_name, messages.fields[path])) == count]
    roles = [path for path in labels if messages.mostly(path, names.is_role)]
    if found := dense or roles or changing:
        return found[0]
    # Were it left unread, nothing would merge, and nobody would be told.
    if path := next((path for path in labels if _may_be_speaker(messages, path, of)), None):
        raise AmbiguityError(
            f"has {of} in which {dotted(path)!r:.40} could be the speaker. Set "
            f"{choices('speaker', [path])}, or `fields.speaker: []` if there is none."
        )
    # A table's column may be empty in its first rows.
    blank = [path for path in messages.named(names.SPEAKER) if of == "rows" and not messages.fields[path]]
    return next(iter(known + blank), None)


def _is_per_conversation(messages: Sample, path: Path) -> bool:
    """As a `user_id` is, when a log copies it to the bot's rows too."""
    ids = [*map(messages.find, messages.given.id or ())] or messages.filled(names.CONVERSATION_ID)[:1]
    if not ids or plain_name(path[-1]) in names.USUAL_SPEAKERS:
        return False
    keys = [tuple(as_key(at(row, each)) for each in (*ids, path)) for row in messages.records]
    return len({key[:-1] for key in keys}) == len(set(keys)) < len(keys)


def _may_be_speaker(messages: Sample, path: Path, of: str) -> bool:
    """Whether a field under an unknown name has a few values that recur, and is no flag or number."""
    name, found = plain_name(path[0]), messages.fields[path]
    is_label = is_string(found[0]) and not found[0].isdecimal() and name not in names.KNOWN
    is_telling = (
        ((is_label or name.startswith(("is", "inbound"))) and not is_flag(name))
        or any(word in name for word in ("speaker", "author", "sender"))
        or (name in names.RECORD_ID and of != "rows" and parlai.are_speakers(found))
    )
    is_taken = name in map(plain_name, messages.given.names())
    return is_telling and not is_taken and 1 < len(set(map(as_key, found))) < len(found)


def _within(messages: Sample, path: Path) -> Path:
    """The part of a speaker that is an object."""
    filled = (each for each, found in messages.fields.items() if found)
    inner = {plain_name(each[-1]): each for each in filled if each[:-1] == path}
    return next((inner[name] for name in names.WITHIN_SPEAKER if name in inner), path)
