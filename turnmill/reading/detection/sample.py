"""Some records of a source, or the turns in them, and which of their fields hold a text or a speaker."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from turnmill.config import Source
from turnmill.core.terminal import excerpt
from turnmill.reading import names
from turnmill.reading.layouts.flags import is_flag
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.messages.html_text import html_text
from turnmill.reading.names import CHOSEN, REJECTED, plain_name
from turnmill.reading.problems import AmbiguityError, FileError, setting
from turnmill.reading.values import Path, as_key, at, dotted, is_blank, is_name, is_prose, path_to, spelled

Test = Callable[[Any], bool]
_DEPTH = 3
_LISTED = 30
_CHOSEN = frozenset(CHOSEN)


class Sample:
    """`fields` has the values at each path that are not blank. `given` has what the config names.

    `among` has all the first records, where these are only those of one shape.
    """

    def __init__(self, records: Sequence[Any], source: Source, among: Sequence[Any] = ()) -> None:
        self.source, self.given, self.among = source, source.fields, among
        # Records of another type than most are left out: they will be rejects.
        kinds = Counter(type(record) for record in records if isinstance(record, dict | list | str))
        self.kind = max(kinds, key=lambda kind: (kinds[kind], kind is dict), default=None)
        self.records: list[Any] = [record for record in records if type(record) is self.kind]
        self.fields: dict[Path, list[Any]] = defaultdict(list)
        for record in self.records:
            self._add(record, ())
        self.fields = dict(self.fields)

    def of(self, records: Sequence[Any]) -> "Sample":
        return Sample(records, self.source)

    def values(self, path: Path | None) -> list[Any]:
        if path in self.fields:
            return self.fields[path]
        return [value for record in self.records if not is_blank(value := at(record, path))]

    def mostly(self, path: Path, test: Test) -> bool:
        found = self.values(path)
        return 2 * sum(map(test, found)) >= len(found)

    def named(self, known: Sequence[str], test: Test | None = None) -> list[Path]:
        """The top-level fields with one of these names, in the order of the names."""
        found = [path for path in self.fields if len(path) == 1 and plain_name(path[0]) in known]
        found.sort(key=lambda path: known.index(plain_name(path[0])))
        return [path for path in found if test is None or self.mostly(path, test)]

    def filled(self, known: Sequence[str], test: Test | None = None) -> list[Path]:
        return [path for path in self.named(known, test) if self.fields[path]]

    def top(self) -> list[Path]:
        """The top-level fields that have a value."""
        return [path for path, found in self.fields.items() if found and len(path) == 1]

    def find(self, name: str | None) -> Path | None:
        return path_to(name, self.records) if name else None

    def require(self, part: str, of: str = "records", name: str = "") -> Path:
        """The path of the field that the config names for a part. An error calls the records `of`."""
        if (path := self.find(name := name or getattr(self.given, part))) is None:
            fields = f"{self.listing()}." + " Lists and columns count from 1." * ("0" in name.split("."))
            raise FileError(f"`fields.{part}` names {name!r}, but its {of} have only: {fields}")
        return path

    def require_all(self, part: str, of: str = "records") -> tuple[Path, ...]:
        return tuple(self.require(part, of, name) for name in getattr(self.given, part) or ())

    def repeats(self, path: Path) -> bool:
        found = self.values(path)
        return len(set(map(as_key, found))) < len(found)

    def distinct(self, paths: Iterable[Path]) -> list[Path]:
        """The paths, less those that only repeat another or stand in for it where it is absent."""
        kept: list[Path] = []
        for path in sorted(paths, key=lambda path: -len(self.values(path))):
            if all(self._differ(path, other) for other in kept):
                kept.append(path)
        return kept

    def listing(self) -> str:
        objects = {path[:-1] for path in self.fields}
        found = [excerpt(dotted(path), 40) for path in self.fields if path not in objects and path]
        return ", ".join(found[:_LISTED] + ["…"] * (len(found) > _LISTED)) or "no named fields"

    def _differ(self, one: Path, other: Path) -> bool:
        pairs = ((at(record, one), at(record, other)) for record in self.records)
        return any(a != b and not is_blank(a) and not is_blank(b) for a, b in pairs)

    def _add(self, value: Any, path: Path) -> None:
        if path or not isinstance(value, dict):
            self.fields[path] += () if is_blank(value) else (value,)
        if isinstance(value, dict) and len(path) < _DEPTH:
            is_preference = not _CHOSEN.isdisjoint(map(plain_name, value))
            for key, inner in value.items():
                if not (is_preference and plain_name(key) in REJECTED):
                    self._add(inner, (*path, key))


def only(paths: Sequence[Path], what: str, part: str) -> Path | None:
    """The one path, or None; never a guess between several."""
    if len(paths) > 1:
        raise AmbiguityError(f"has more than one {what}. Set {choices(part, sorted(paths))}.")
    return paths[0] if paths else None


def choices(part: str, paths: Sequence[Path]) -> str:
    return " or ".join(setting(f"fields.{part}", spelled(path)) for path in paths[:6])


def paths_to_prose(value: Any, path: Path = ()) -> Iterator[Path]:
    """At any depth, with the first item standing for a list."""
    if isinstance(value, dict | list) and len(path) < 2 * _DEPTH:
        for key, inner in value.items() if isinstance(value, dict) else zip(["1"], value, strict=False):
            yield from paths_to_prose(inner, (*path, key))
    elif is_prose(value):
        yield path


def is_string(value: Any) -> bool:
    return isinstance(value, str)


def is_scalar(value: Any) -> bool:
    return not isinstance(value, dict | list)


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
    # A line of a session may hold its message as an object.
    held = (path for path, some in messages.fields.items() if len(path) == 2 and some)
    inner: list[Path] = [
        path
        for path in held
        if {*map(plain_name, path)} <= {*names.TEXT} and messages.mostly(path, _is_content)
    ]
    return worded or found or inner or messages.named(names.TEXT)[:1]


def usual_speakers(messages: Sample, text: Path | None = None) -> list[Path]:
    found = [_within(messages, path) for path in messages.filled(names.SPEAKER) if path != text]
    return [path for path in found if messages.mostly(path, is_name)]


def has_speaker(messages: Sample) -> bool:
    return bool(messages.find(name) if (name := messages.given.speaker) else usual_speakers(messages))


def _is_content(value: Any) -> bool:
    """Text, or parts that hold it."""
    if isinstance(value, dict):
        return "parts" in value or "contentType" in value
    return isinstance(value, str) or (isinstance(value, list) and isinstance(value[0], dict | str))


def _without_markup(messages: Sample, text: Path) -> Path:
    """The field that has the words of this one's HTML, since a help desk keeps each text both ways."""
    marked = [each for each in messages.records if is_string(said := at(each, text)) and said.startswith("<")]
    words = [(each, plain) for each in marked if (plain := html_text(at(each, text))) != at(each, text)]
    for path in (path for path in messages.fields if words and path != text):
        copies = sum(str(at(each, path)).split() == plain.split() for each, plain in words)
        if 2 * copies > len(words):
            return path
    return text


def _text(messages: Sample, of: str) -> Path:
    prose = [path for path, found in messages.fields.items() if found and messages.mostly(path, is_prose)]
    found = messages.distinct(usual_texts(messages) or prose)
    found = [*dict.fromkeys(_without_markup(messages, path) for path in found)]
    if (text := only(found, f"text field in its {of}", "text")) is None:
        raise AmbiguityError(f"has {of} with only: {messages.listing()}. Name their text in `fields.text`.")
    return text


def _speaker(messages: Sample, text: Path, of: str) -> Path | None:
    """The speaker's field: by its name if most messages have it, and else by values that are roles."""
    count, known = len(messages.records), usual_speakers(messages, text)
    changing = [path for path in known if not _is_per_conversation(messages, path)]
    dense = [path for path in changing if 2 * len(messages.values(path)) >= count and path != ("name",)]
    unknown = [path for path in messages.top() if path not in (text, *known)]
    labels = [path for path in unknown if sum(map(is_name, messages.fields[path])) == count]
    beside = [path for path in messages.fields if len(path) > 1 and path[:-1] == text[:-1] and path != text]
    filled = [path for path in beside if len(messages.fields[path]) == count]
    roles = [path for path in (*labels, *filled) if messages.mostly(path, names.is_role)]
    # In a log of events, only the messages have a role. The `type` of the others says who speaks there.
    sparse = [path for path in changing if path == ("role",) and messages.mostly(path, names.is_role)]
    if found := dense or sparse or roles or changing:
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
    """Whether a field is the same throughout a conversation, as a `user_id` that the bot's rows repeat."""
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
        or {*map(as_key, found)} == {"request", "response"}
        or (name in names.RECORD_ID and of != "rows" and _are_speakers(found))
    )
    is_taken = name in map(plain_name, messages.given.names())
    return is_telling and not is_taken and 1 < len(set(map(as_key, found))) < len(found)


def _within(messages: Sample, path: Path) -> Path:
    """The part of a speaker that is an object."""
    below = (each for each, found in messages.fields.items() if found and each[: len(path)] == path != each)
    named = (each for each in below if plain_name(each[-1]) in names.WITHIN_SPEAKER)
    return min(
        named, key=lambda each: (len(each), names.WITHIN_SPEAKER.index(plain_name(each[-1]))), default=path
    )


def _are_speakers(ids: list[object]) -> bool:
    """ParlAI keeps the speaker in a turn's `id`. Speakers both stay and come back, as no real id does."""
    runs = [value for value, _ in groupby(ids)]
    return all(isinstance(each, str) for each in ids) and len(set(runs)) < len(runs) < len(ids)
