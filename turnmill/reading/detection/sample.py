"""Some records of a source, or the turns in them, and what their fields hold."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from turnmill.config import Source
from turnmill.core.terminal import excerpt
from turnmill.reading.names import CHOSEN, REJECTED, plain_name
from turnmill.reading.problems import AmbiguityError, FileError, setting
from turnmill.reading.values import Path, as_key, at, dotted, is_blank, is_prose, path_to, spelled

Test = Callable[[Any], bool]
_DEPTH = 3
_LISTED = 30
_CHOSEN = frozenset(CHOSEN)


class Sample:
    """`fields` has the values at each path that are not blank. `given` has what the config names."""

    def __init__(self, records: Sequence[Any], source: Source) -> None:
        self.source, self.given = source, source.fields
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
        """Where the field is that the config names for this part. `of` is what an error calls the records."""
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
        """Without the paths that only repeat another, or stand in for it where it is absent."""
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
