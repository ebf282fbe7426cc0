"""Where records of one shape keep each part of a conversation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Self

from turnmill.config import Fields, Reading, Source
from turnmill.config.source import Dates, LayoutName
from turnmill.core.blocks import Role
from turnmill.reading import names
from turnmill.reading.layouts.flags import is_flag
from turnmill.reading.names import plain_name
from turnmill.reading.values import NO_FIELD, Path, as_key, at, dotted, is_blank, path_of, spelled, trimmed

_PATHS = [name for name in Fields.model_fields if name != "records"]
_Keys = frozenset[str]


class Extras(dict[str, list[str]]):
    """The keys that a layout does not name, grouped by what they suggest: `{"tools": ["functions"]}`."""

    def filled(self, group: str, holder: Mapping[str, Any]) -> str | None:
        """The first key of the group that has a value."""
        for key in self.get(group, ()):
            if not is_blank(holder[key]):
                return key
        return None

    def value(self, group: str, holder: Mapping[str, Any]) -> Any:
        return holder[key] if group in self and (key := self.filled(group, holder)) else None


@dataclass(frozen=True)
class Layout:
    """The parts are those of a config's `Reading`.

    Paths start at the record, and the empty one is the record itself. Where a record has several messages,
    `speaker`, `person`, `text` and `order` start at each.
    """

    name: LayoutName
    source: Source = field(compare=False, repr=False)
    wanted: tuple[str, ...] = field(default=(), compare=False)  # the fields to keep beside the turns
    preset: str | None = None
    id: tuple[Path, ...] | None = None
    turns: Path = ()  # the list of turns, or a nested tree's root
    speaker: Path | None = None
    person: Path | None = None
    text: Path | None = None
    order: tuple[Path, ...] | None = None
    parent: Path | None = None
    message_id: Path | None = None
    replies: Path | None = None
    context: tuple[Path, ...] | None = None
    continuation: Path | None = None
    system: Path | None = None
    opening: Path | None = None
    reasoning: Path | None = None
    label: Path | None = None
    dates: Dates | None = None
    fill_down: bool = False
    ignore: tuple[str, ...] = ()

    @classmethod
    def of(cls, reading: Reading, source: Source, wanted: tuple[str, ...] = ()) -> Self:
        parts: dict[str, Any] = {
            name: path_of(given) if isinstance(given, str) else tuple(map(path_of, given))
            for name in _PATHS
            if (given := getattr(reading.fields, name)) is not None
        }
        parts |= {"dates": reading.dates, "fill_down": reading.fill_down, "ignore": reading.ignore}
        name = "turns" if reading.layout == "auto" else reading.layout
        return cls(name, source, wanted, reading.preset, **parts)

    @cached_property
    def reading(self) -> Reading:
        if self.preset:
            return Reading(preset=self.preset)
        fields: dict[str, Any] = {}
        for name in _PATHS:
            if (part := getattr(self, name)) is not None and name in ("id", "order", "context"):
                fields[name] = tuple(map(spelled, part))
            elif part:
                fields[name] = spelled(part)
        flags = {"dates": self.dates, "fill_down": self.fill_down, "ignore": self.ignore}
        return Reading.parse({"layout": self.name, "fields": fields, **flags})

    @property
    def given(self) -> Fields:
        """The parts that the config names. The others were detected."""
        return self.source.fields

    @property
    def groups_rows(self) -> bool:
        """Whether utterances have no order but that of their file, and so are grouped within it."""
        return self.name == "rows" and not (self.order or self.continuation)

    @property
    def is_gathered(self) -> bool:
        """Whether a conversation's rows may come from any span of the source, and from later commits."""
        return self.name == "rows" and not self.groups_rows

    @property
    def is_linked(self) -> bool:
        return self.name == "tree" and self.parent is not None

    @property
    def needs_whole_file(self) -> bool:
        """Whether a record's conversation depends on the rest of its file."""
        return self.is_linked or self.groups_rows or self.fill_down

    @property
    def ends_in_a_reply(self) -> bool:
        """Whether a record is a talk with a model, and not one between people."""
        return bool(self.continuation) or (self.name == "turns" and self.speaker in (("role",), ("from",)))

    @cached_property
    def has_fallback_speaker(self) -> bool:
        """Whether another field may name the speaker of a message that lacks the layout's."""
        is_named = self.given.speaker is not None or self.speaker == NO_FIELD
        return not is_named and not (self.name == "rows" and self.speaker)

    @cached_property
    def person_group(self) -> str:
        """Beside a role, `author` and `sender` name the person as `name` does."""
        is_role = self.speaker and plain_name(self.speaker[-1]) == "role"
        return "person" if is_role and self.given.speaker is None else "name"

    @cached_property
    def is_trained_on(self) -> bool:
        return self.source.is_trained_on

    @cached_property
    def trains_on_history(self) -> bool:
        """Only the config can ask for that. An older dataset may have a guess among its stored readings."""
        listed = (each.history for each in self.source.readings if each.preset == self.preset)
        return (self.source.history or next(listed, None)) == "targets"

    @cached_property
    def as_pair(self) -> "Layout":
        """What judges the fields beside a logged call, which are those beside any prompt and its reply."""
        return replace(self, continuation=NO_FIELD)

    @cached_property
    def roles(self) -> "Roles":
        return self.roles_in(self.speaker[-1] if self.speaker else "")

    def roles_in(self, key: str) -> "Roles":
        """The roles of the speakers in a field. In one named `speaker`, `system` is the assistant."""
        return self._roles[plain_name(key) in ("speaker", "speakers")]

    def message_extras(self, keys: Iterable[str]) -> Extras:
        return _extras(tuple(keys), True, *self._configured_keys)

    def beside_text(self, keys: Iterable[str]) -> list[str]:
        """Of an object that holds the text, as `message` may, the keys that count as the message's own."""
        extras = self.message_extras(key for key in keys if (key,) != (self.text or ())[-1:])
        return [key for group, some in extras.items() if group not in names.ABOUT_MESSAGE for key in some]

    def beside_pair(self, keys: Iterable[str]) -> list[str]:
        """The keys of a pair's record that nothing reads, and that may hold a part of its prompt.

        There are none once the config names a side, since it has then chosen among the record's texts.
        """
        if not self.continuation or self.given.context or self.given.continuation:
            return []
        unread = self.message_extras(keys).get("open", ())
        return [key for key in unread if plain_name(key) in names.BACKGROUND]

    def record_extras(self, keys: Iterable[str]) -> Extras:
        return _extras(tuple(keys), False, *self._configured_keys)

    def unread(self, keys: Iterable[str]) -> list[str]:
        named, ignored, *_ = self._configured_keys
        return [key for key in keys if key not in named and plain_name(key) not in ignored]

    def ignores(self, key: str) -> bool:
        """Whether the config says that a field is only metadata."""
        return plain_name(key) in self._configured_keys[1]

    @cached_property
    def text_name(self) -> str:
        """The field that holds what is said, as `ignore` names it to have that read as it is."""
        return dotted(self.continuation or self.text or ("content",))

    def id_of(self, record: Any, key: str | None = None) -> str | None:
        """`key` is what a document files the record under."""
        named = "/".join(part for path in self.id or () if (part := as_key(at(record, path))))
        if self.given.id is not None or not isinstance(record, dict):
            return named or key
        usual = (record[each] for each in self.record_extras(record).get("id", ()))
        scalars = (as_key(each) for each in usual if not isinstance(each, dict | list))
        return key or named or next(filter(None, scalars), None)

    @cached_property
    def _roles(self) -> tuple["Roles", "Roles"]:
        return Roles(self.source, system=Role.SYSTEM), Roles(self.source, system=Role.ASSISTANT)

    @cached_property
    def _configured_keys(self) -> tuple[_Keys, _Keys, _Keys, _Keys]:
        """The keys that the layout names, and the plain names that are ignored, skipped by, or known of."""
        named = frozenset(path_of(name)[0] for name in self.reading.fields.names())
        ignored = frozenset(map(plain_name, (*self.ignore, *self.source.ignore)))
        # What lies on the way to a deep text is still to be accounted for.
        read = named - {*(self.text or ())[:-2]} | {*(self.text or ())[-1:]}
        wanted = (path_of(name)[0] for name in (*self.wanted, *["tools"] * bool(self.source.tools)))
        settled = frozenset(map(plain_name, (*read, *wanted)))
        return named, ignored, frozenset(map(plain_name, self.source.skip)), settled


@lru_cache(maxsize=4096)  # most objects of a source have the same keys
def _extras(
    keys: tuple[str, ...], is_message: bool, named: _Keys, ignored: _Keys, skipped: _Keys, settled: _Keys
) -> Extras:
    plain = {key: name for key in keys if (name := plain_name(key)) not in ignored}
    unread = [key for key in plain if key not in named]
    found = {
        group: sorted((key for key in unread if plain[key] in known), key=lambda key: known.index(plain[key]))
        for group, known in (names.IN_MESSAGE if is_message else names.IN_RECORD).items()
    }
    found["flag"] = [key for key in plain if plain[key] in skipped or (key not in named and is_flag(key))]
    if is_message:  # these may hold something that is said
        unsettled = (key for key in plain if plain[key] not in settled and key not in found["flag"])
        found["open"] = [key for key in unsettled if names.use_of(key) != names.Use.METADATA]
    return Extras({group: some for group, some in found.items() if some})


def role_key(name: str) -> str:
    """The form in which a speaker is matched with a key of `roles`."""
    return trimmed(name).casefold()


class Roles(dict[str | None, int]):
    """The role of each speaker, worked out when it is first asked for."""

    def __init__(self, source: Source, system: Role) -> None:
        super().__init__({None: Role.UNKNOWN})
        self._known = names.ROLES | {"system": system}
        self.given = {role_key(name): Role[role.upper()] for name, role in source.roles.items()}

    def __missing__(self, speaker: str) -> int:
        self[speaker] = self.given.get(role_key(speaker), self._known.get(plain_name(speaker), Role.UNKNOWN))
        return self[speaker]
