"""From the logs that changed files hold, to the records that a commit stores and the content to read."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from turnmill.config import Source
from turnmill.core import tuning
from turnmill.core.errors import ShardChanged, ShardError
from turnmill.dataset.catalog import ShardRecord
from turnmill.reading import open_shard
from turnmill.reading.growth import require_continuation
from turnmill.reading.problems import blaming
from turnmill.sources.matching import Match, Matching
from turnmill.sources.shard_scan import ScannedShard
from turnmill.storage.files import Files, is_remote

# A file that has these as they were has only been touched.
_POSITION = attrgetter("path", "size", "read_to", "is_stray")
_UNTIL = " (until commit "
_EDITED = (
    "it has changed since it was committed. If it is a new log, let the source's path cover the rotated one "
    "too. Otherwise put new data in a new file, or build the dataset again with --overwrite, which drops "
    "what the file held before."
)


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
    matching = Matching(scanned, committed.records, in_place, files)
    paths = {shard.path for shard in scanned if not shard.damage}
    for record in matching.unheld():
        if record.path in paths and matching.is_edited(record):
            raise ShardError(record.path, _EDITED)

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
    records += [replace(each, path=f"{each.path}{_UNTIL}{committed.commit})") for each in displaced]
    return records, contents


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
            is_lost = not (shard.pin.length and matching.is_edited(record))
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
            if isinstance(error, ShardChanged) or (earlier.path == shard.path and not earlier.is_copy):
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
    """Rows and `on_clash` tell shards apart by name. So a shard keeps its name, and a new one takes none."""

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
    """Its name; then with the folders above it, if its namesake lies in another; and then numbered."""
    yield (name := wanted)
    if holders[name].endswith(f"/{name}") and holders[name] != path:
        for folder in reversed(path.split("/")[1 : -len(name.split("/"))]):
            yield (name := f"{folder}/{name}")
    folder, slash, file = wanted.rpartition("/")
    stem, dot, extensions = file.partition(".")
    yield from (f"{folder}{slash}{stem} ({number}){dot}{extensions}" for number in count(2))
