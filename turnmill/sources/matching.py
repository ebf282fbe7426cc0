"""Which committed log each changed file goes on with, and so what is left to read of it.

A log is known by its content: a file that starts with all that was read of a log holds that log, whatever its
name, folder or compression. That covers growth, renaming, rotation and a moved project.
"""

import posixpath
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from turnmill.config import Source
from turnmill.config.private_names import is_recorded_as
from turnmill.config.source import FEEDBACK_OF, FeedbackFiles
from turnmill.core import tuning
from turnmill.core.errors import ShardChanged, ShardError
from turnmill.dataset.catalog import ShardRecord
from turnmill.reading import Shard, open_shard
from turnmill.reading.content import Content
from turnmill.reading.problems import FileError, blaming
from turnmill.reading.shards import live_name, origins, rotation_number, uncompressed_name
from turnmill.sources.growth import require_continuation, starts_with
from turnmill.sources.scanning import ScannedShard
from turnmill.storage.files import Files, is_remote

Prefix = tuple[int, str]  # the length and the checksum of what has been read of a log
# Of a prefix that a file starts with: a record in that file's offsets, and those that are free to move there.
Found = tuple[ShardRecord, deque[ShardRecord]]
# A file that has these as they were has only been touched.
_POSITION = attrgetter("path", "size", "read_to", "is_stray")
_UNTIL = " (until commit "
_EDITED = (
    "it has changed since it was committed. If it is a new log, let the source's path cover the rotated one "
    "too. Otherwise put new data in a new file, or build the dataset again with --overwrite, which drops "
    "what the file held before."
)


class Match(NamedTuple):
    scanned: ScannedShard
    earlier: ShardRecord | None  # the log that it goes on with
    is_copy: bool  # rotation is copying or compressing another file into it, and that one is read


class Matching:
    """Matches one source's changed files to its records. Those `in_place` still have their file."""

    def __init__(
        self,
        scanned: Sequence[ScannedShard],
        records: Sequence[ShardRecord],
        in_place: Collection[str],
        files: Files,
    ) -> None:
        self._records, self._in_place, self._files = records, in_place, files
        self._recorded = {record.path: record for record in records}
        self._scanned = {each.path: each for each in scanned if self._is_sound(each, scanned)}
        self._copies = set(self._find_copies())
        self._by_head: dict[str | None, dict[Prefix, deque[ShardRecord]]] = defaultdict(dict)
        self._copied_from: dict[str, list[ShardRecord]] = defaultdict(list)
        self._index()
        self._held = {path: self._prefixes_in(each) for path, each in self._scanned.items()}
        self._earlier: dict[str, ShardRecord] = {}
        self._taken: set[str] = set()
        # A log stays with its path if it can, and a copy takes what is left.
        for path in sorted(self._scanned, key=lambda path: (path in self._copies, not self._stays(path))):
            self._assign(self._scanned[path])

    @property
    def matches(self) -> list[Match]:
        return [
            Match(each, self._earlier.get(path), path in self._copies) for path, each in self._scanned.items()
        ]

    def unheld(self) -> list[ShardRecord]:
        """The logs that are neither in place nor in any changed file."""
        held = {prefix for prefixes in self._held.values() for prefix in prefixes}
        return [
            record
            for record in self._records
            if record.has_own_records and record.path not in self._in_place
            if _prefix(record) not in held
        ]

    def is_edited(self, unheld: ShardRecord) -> bool:
        """Whether other content has the log's path, and it is not rotation that put it there."""
        path, live = unheld.path, live_name(unheld.path)
        came_from = self._earlier.get(path)
        if path not in self._scanned or path in self._copies or (came_from and came_from.read_to):
            return False
        is_reused = uncompressed_name(path) == live or rotation_number(path) is not None
        known = {*self._recorded, *self._scanned}
        rotated = {each for each in known if live_name(each) == live != uncompressed_name(each)}
        if not (is_reused and rotated) or self._scanned[path].opening == unheld.opening:
            return True
        # In a log that is rotated, a file that starts anew is a new log, unless all else is at rest.
        present = (each for each in rotated if each in self._in_place or each in self._scanned)
        others = [each for each in present if uncompressed_name(each) != uncompressed_name(path)]
        return bool(self._scanned[path].content.length and others) and all(map(self._is_at_rest, others))

    def _is_at_rest(self, path: str) -> bool:
        record = self._recorded.get(path)
        if not (record and record.read_to) or record.is_copy:
            return False
        return path in self._in_place or self._stays(path)

    def _is_sound(self, shard: ScannedShard, scanned: Sequence[ScannedShard]) -> bool:
        """A rotated log's archive may be unfinished while the file that it is made from is still there."""
        if not shard.damage:
            return True
        origin = uncompressed_name(shard.path)
        is_there = origin in self._in_place or any(each.path == origin for each in scanned)
        if is_there and origin not in (shard.path, live_name(origin)):
            return False
        raise ShardError(shard.path, shard.damage)

    def _find_copies(self) -> Iterator[str]:
        for path, shard in self._scanned.items():
            for origin in origins(path) if shard.content.length else ():
                if other := self._scanned.get(origin):
                    if shard.record.head in other.heads and other.continuing(shard.record):
                        yield path
                    elif other.record.read_to and shard.continuing(other.record):
                        yield origin  # it was listed a moment before its copy was made
                elif origin in self._recorded and self._is_copy_of(shard.record, self._recorded[origin]):
                    yield path

    def _is_copy_of(self, copy: ShardRecord, origin: ShardRecord) -> bool:
        found = (
            self._files.stat(origin.path) if copy.read_to <= origin.read_to or origin.head is None else None
        )
        if found is None or (origin.is_copy and origin.path not in self._in_place):
            return False
        with (
            suppress(FileError),
            Content(Shard(found.path, "", found.size, found.modified), self._files) as content,
        ):
            return starts_with(content, copy) and (
                origin.path in self._in_place or starts_with(content, origin)
            )
        return False

    def _index(self) -> None:
        heads = {head for each in self._scanned.values() for head in each.heads}
        for record in sorted((each for each in self._records if each.head in heads), key=lambda r: r.is_copy):
            if record.path not in self._in_place:
                self._by_head[record.head].setdefault(_prefix(record), deque()).append(record)
            else:
                for origin in origins(record.path):
                    self._copied_from[origin].append(record)
        # Format 1 has no heads. Its records are tried on the files with their size or their kind of name.
        self._displaced = []
        for record in self._records:
            if record.head is None and record.read_to and record.path not in self._in_place:
                for key in (f"size {record.size}", _family(record.path)):
                    self._by_head[key].setdefault(_prefix(record), deque()).append(record)
                if record.path in self._scanned:
                    self._displaced.append(record)

    def _prefixes_in(self, shard: ScannedShard) -> dict[Prefix, Found]:
        """The committed prefixes that the file starts with, the longest first."""
        keys = (
            *shard.heads,
            f"size {shard.changed.shard.size}",
            f"size {shard.content.length}",
            _family(shard.path),
        )
        groups = [group for key in keys for group in self._by_head.get(key, {}).values()]
        kin = (self._recorded[each] for each in origins(shard.path) if each in self._in_place)
        own = self._recorded.get(shard.path)
        single = [*filter(None, [own]), *kin, *self._copied_from[shard.path]]
        if not (own and own.read_to and shard.continuing(own)):
            single += self._displaced
        elif shard.changed.followed:  # it has only grown, so no shorter prefix need be read
            groups = [each for each in groups if each[0].head and each[0].read_to > own.read_to]
            single = [own]
        found: dict[Prefix, Found] = {}
        for group in (*groups, *(deque([record]) for record in single)):
            if _prefix(group[0]) not in found and (record := shard.continuing(group[0])):
                found[_prefix(group[0])] = record, group
        return dict(sorted(found.items(), key=lambda each: -each[1][0].read_to))

    def _stays(self, path: str) -> bool:
        """Whether the most that the file holds is the log that had its path."""
        own = self._recorded.get(path)
        return own is not None and next(iter(self._held[path]), None) == _prefix(own)

    def _assign(self, shard: ScannedShard) -> None:
        own = self._recorded.get(shard.path)
        for prefix, (example, group) in self._held[shard.path].items():
            while group and group[0].name in self._taken:
                group.popleft()
            is_own = own and _prefix(own) == prefix and own.name not in self._taken
            record = own if is_own else next(iter(group), None)
            if record and not (shard.path in self._copies and record.path in self._in_place):
                self._taken.add(record.name)
                self._earlier[shard.path] = replace(record, read_to=example.read_to, lines=example.lines)
                return


def _prefix(record: ShardRecord) -> Prefix:
    return record.read_to, record.checksum


def _family(path: str) -> str:
    return f"name {posixpath.basename(path).partition('.')[0]}"


class Committed(NamedTuple):
    records: Sequence[ShardRecord] = ()
    in_place: Sequence[ShardRecord] = ()  # those whose file is listed as it was
    commit: int = 0

    def of(self, source: str) -> "Committed":
        records, in_place = ([each for each in some if each.source == source] for some in self[:2])
        return Committed(records, in_place, self.commit)


class NewContent(NamedTuple):
    """A shard is to be read from `start` up to its record's `read_to`."""

    scanned: ScannedShard
    record: ShardRecord
    start: int = 0
    first_line: int = 1


def record_shards(
    scanned: Sequence[ScannedShard], committed: Committed, source: Source, files: Files
) -> tuple[list[ShardRecord], list[NewContent]]:
    """The records that change with one source's changed files, and what to read of those files."""
    in_place = {record.path for record in committed.in_place}
    # Ratings that go back to what they were must be read again, to override those that came between.
    known = [each for each in committed.records if not is_rewritten_feedback(each)]
    matching = Matching(scanned, known, in_place, files)
    paths = {shard.path for shard in scanned if not shard.damage}
    edited = [each for each in matching.unheld() if each.path in paths and matching.is_edited(each)]
    # People edit their ratings, and export them anew. Such a file is read again, as a new shard.
    if edited and not isinstance(source, FeedbackFiles):
        raise ShardError(edited[0].path, _EDITED)

    names = _Names(committed.records, source)
    records, contents, touched = [], [], []
    for match in matching.matches:
        earlier, new = match.earlier, _new_content(match, names, source, files)
        if earlier and _POSITION(new.record) == _POSITION(earlier):
            if (new.record.modified, new.record.etag) != (earlier.modified, earlier.etag):
                touched.append(new)
            continue
        records.append(new.record)
        if not match.is_copy:
            contents.append(new)
        if earlier and earlier.path in in_place and earlier.name == new.record.name:
            name = names.new(earlier.name, earlier.path)
            records.append(replace(earlier, name=name, is_copy=True, unfinished=None))
    # A new time alone is worth a commit only if scanning the files again at each run would cost more.
    size = sum(new.record.size for new in touched)
    if size > tuning.RESCANNED_BYTES or any(is_remote(new.record.path) for new in touched):
        records += [new.record for new in touched]
        contents += [new for new in touched if not new.record.is_copy]

    # A log that has lost its path to another file stays known by its content.
    placed = {new.name for new in (*records, *(each.record for each in touched))}
    displaced = (each for each in committed.records if each.path in paths and each.name not in placed)
    for each in displaced:
        path = f"{each.path}{_UNTIL}{committed.commit})"
        records.append(replace(each, path=path, is_removed=each.is_removed or each in edited))
    return records, contents


def is_rewritten_feedback(record: ShardRecord) -> bool:
    """Whether the record is of what a file of feedback held before it was edited or exported again."""
    return record.source.startswith(FEEDBACK_OF) and record.is_removed and _UNTIL in record.path


def versions_of_feedback(
    records: Sequence[ShardRecord], names: Collection[str]
) -> frozenset[tuple[str, str]]:
    """The rated source and the shard's name of all that the files of feedback with these names have held."""
    own = {each: each.path.partition(_UNTIL)[0] for each in records if each.source.startswith(FEEDBACK_OF)}
    named = set()
    for record, path in own.items():
        unnumbered = "/".join(path.split("/")[-len(record.name.split("/")) :])
        if any(is_recorded_as(name, unnumbered) for name in names):
            named.add((record.source, path))
    return frozenset(
        (each.source.removeprefix(FEEDBACK_OF), each.name)
        for each, path in own.items()
        if (each.source, path) in named
    )


def rotated_away(before: Sequence[ShardRecord], after: Sequence[ShardRecord]) -> list[ShardRecord]:
    """The logs that have lost their path in between, and are in no other file."""
    pairs = zip(before, after, strict=False)
    lost = [old for old, new in pairs if old.path != new.path and new.path.startswith(old.path + _UNTIL)]
    kept = {record.checksum for record in after if _UNTIL not in record.path} if lost else set()
    return [record for record in lost if record.has_own_records and record.checksum not in kept]


def lost_by_overwriting(
    scanned: Sequence[ScannedShard], records: Sequence[ShardRecord], files: Files
) -> Iterator[ShardRecord]:
    """The logs that no file holds any longer. One that was edited, or only left out of the config, is not."""
    matching = Matching(scanned, records, (), files)
    by_path = {shard.path: shard for shard in scanned}
    for record in matching.unheld():
        if shard := by_path.get(record.path):
            is_lost = not (shard.content.length and matching.is_edited(record))
        else:
            is_lost = not ((found := files.stat(record.path)) and found.size)
        if is_lost:
            yield record


def _new_content(match: Match, names: "_Names", source: Source, files: Files) -> NewContent:
    shard, earlier, is_copy = match
    record = shard.record
    if earlier and earlier.is_stray:
        # It is counted once however it changes, and read from its start should it come to hold records.
        return NewContent(shard, replace(record, name=earlier.name), record.read_to if record.is_stray else 0)
    if earlier and not is_copy and earlier.read_to and earlier.read_to != record.read_to:
        try:
            with blaming(shard.path):
                opened = open_shard(shard.shard._replace(name=earlier.name), source, files)
                require_continuation(opened, earlier.read_to, earlier.ends_row)
        except ShardError as error:
            is_own = earlier.path == shard.path and not (earlier.is_copy or isinstance(source, FeedbackFiles))
            if isinstance(error, ShardChanged) or is_own:
                raise
            earlier = None  # it is read whole, as a shard of its own
    if earlier is None:
        return NewContent(shard, replace(record, name=names.new(record.name, shard.path), is_copy=is_copy))
    if earlier.read_to >= record.read_to:
        record = shard.record_to(earlier.read_to, earlier.lines)
        record = replace(record, is_copy=earlier.is_copy, is_removed=earlier.is_removed)
    else:
        record = replace(record, is_copy=is_copy)
    return NewContent(shard, replace(record, name=earlier.name), earlier.read_to, earlier.lines + 1)


class _Names:
    """Gives each new shard a name that no other has, since utterances and `on_clash` go by those names."""

    def __init__(self, records: Sequence[ShardRecord], source: Source) -> None:
        self._source = source
        self._paths = {record.name: record.path for record in records}

    def new(self, wanted: str, path: str) -> str:
        # `wanted` is hidden already, but the folders that tell it from a namesake are not.
        shown = self._source.hidden_paths([path])[0] if wanted in self._paths else path
        is_own = self._paths.get(wanted) == path
        names = _names_for(wanted, path if is_own else shown, self._paths)
        name = next(each for each in names if each not in self._paths)
        self._paths[name] = path
        return name


def _names_for(wanted: str, path: str, holders: Mapping[str, str]) -> Iterator[str]:
    """Names to try: the shard's own, then with the folders that tell it from a namesake, then numbered."""
    yield (name := wanted)
    if holders[name].endswith(f"/{name}") and holders[name] != path:
        for folder in reversed(path.split("/")[1 : -len(name.split("/"))]):
            yield (name := f"{folder}/{name}")
    folder, slash, file = wanted.rpartition("/")
    stem, dot, extensions = file.partition(".")
    yield from (f"{folder}{slash}{stem} ({number}){dot}{extensions}" for number in count(2))
