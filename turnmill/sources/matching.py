"""Which committed log each changed file goes on with, for `run`, `watch` and `--overwrite` alike.

A log is known by its content: a file that starts with all that was read of a log holds that log, whatever its
name, folder or compression. That covers growth, renaming, rotation and a moved project.
"""

import posixpath
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from turnmill.core.errors import ShardError
from turnmill.dataset.catalog import ShardRecord
from turnmill.reading import Shard
from turnmill.reading.content import Content
from turnmill.reading.problems import FileError
from turnmill.reading.rotation import live_name, origins, rotation_number, uncompressed_name
from turnmill.sources.checksums import starts_with
from turnmill.sources.shard_scan import ScannedShard
from turnmill.storage.files import Files

Prefix = tuple[int, str]  # the length and the checksum of what has been read of a log
# Of a prefix that a file starts with: a record in that file's offsets, and those that are free to move there.
Found = tuple[ShardRecord, deque[ShardRecord]]


class Match(NamedTuple):
    scanned: ScannedShard
    earlier: ShardRecord | None  # the log that it goes on with
    is_copy: bool  # rotation is copying or compressing another file into it, and that one is read


class Matching:
    """Of one source's changed files. Records that are `in_place` still have their file, unchanged."""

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
        return bool(self._scanned[path].pin.length and others) and all(map(self._is_at_rest, others))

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
            for origin in origins(path) if shard.pin.length else ():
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
        """Those that the file starts with, the longest first."""
        keys = (
            *shard.heads,
            f"size {shard.changed.shard.size}",
            f"size {shard.pin.length}",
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
