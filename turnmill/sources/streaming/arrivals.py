"""The files that a watch sees: listing them again and again, and telling which are ready to commit."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from turnmill.config import Config, Source
from turnmill.config.private_names import is_recorded_as
from turnmill.core import tuning
from turnmill.core.errors import ShardError, TurnmillError
from turnmill.dataset.catalog import ShardRecord
from turnmill.reading import Shard
from turnmill.reading.shards import live_name
from turnmill.sources.changes import Listing, is_unchanged
from turnmill.sources.growth import Ending, ending_of, open_for_writing
from turnmill.storage.files import FileInfo, Files, is_remote

Key = tuple[str, str]  # a source's name and a path
Ready = dict[Key, Shard]

# Only time can show that a table is finished, so it settles for as long as a prompt commit allows.
_TEXT_SETTLES = 2.5
# Several writers land shards at once, so a new name may sort a little before the last.
_RECENT = 100
_PATH = attrgetter("path")


@dataclass
class _Arrival:
    """A file that differs from its commit."""

    shard: Shard
    waiting_since: float
    changed_at: float
    ending: Ending | None = None
    offered: int = 0  # how many of these bytes a commit has taken or refused
    is_text: bool = False  # when it was last looked at
    was_closed: bool = False
    is_reopened: bool = False  # its writer closes it between writes
    waits_for: frozenset[Key] | None = None  # once refused: the other files that were on their way then


class Arrivals:
    """Follows the files that differ from their commit, until each is safe to read.

    Times are the caller's own. A file's time may come from another clock, so it only shows a change.
    """

    def __init__(self, config: Config, files: Files, committed: Iterable[ShardRecord]) -> None:
        self._sources, self._settings, self._files = config.inputs, config.watch, files
        self._arrivals: dict[Key, _Arrival] = {}
        self._unchanged: dict[Key, Shard] = {}
        self._inodes: dict[Key, int] = {}  # of the files as they were committed
        self.set_committed(committed)

    @property
    def settling_seconds(self) -> float:
        """The time after which a finished file of any format is ready."""
        return self._settings.settle_seconds * _TEXT_SETTLES

    def set_committed(self, committed: Iterable[ShardRecord]) -> None:
        self._committed = {(each.source, each.path): each for each in committed}

    def ready(self, found: Listing, now: float) -> Ready:
        """What to commit now, each at the size up to which it is safe to read."""
        self._note(found, now)
        waiting = self._waiting()
        written = open_for_writing(path for _, path in waiting)
        families: dict[Key, list[Key]] = defaultdict(list)
        for source, path in waiting:
            families[source, live_name(path)].append((source, path))
        ready: Ready = {}
        # A log and its rotated files go into one commit, or the new one could overtake the old one's end.
        for family in families.values():
            waited = now - min(waiting[key].waiting_since for key in family)
            sizes = {
                key: self._safe_size(waiting[key], self._sources[key[0]], key[1] in written, waited, now)
                for key in family
            }
            if all(sizes.values()) or waited >= self._settings.patience_seconds:
                ready |= {
                    key: waiting[key].shard._replace(size=size)
                    for key, size in sizes.items()
                    if size > waiting[key].offered and not self._would_shrink(key, size)
                }
        unready = waiting.keys() - ready.keys()
        return {
            key: shard for key, shard in ready.items() if not self._is_held_back(waiting[key], unready, now)
        }

    def listing(self, ready: Ready) -> Listing:
        """The listing for a commit: `ready`, and each other file that is still as it was committed."""
        listing: dict[str, list[Shard]] = {}
        for name in self._sources:
            if shards := [shard for key, shard in (self._unchanged | ready).items() if key[0] == name]:
                listing[name] = sorted(shards)
        return listing

    def followed(self, ready: Ready) -> set[str]:
        """The paths that still have the very file that was committed."""
        return {
            key[1] for key, shard in ready.items() if shard.inode and self._inodes.get(key) == shard.inode
        }

    def mark_offered(self, offered: Ready, now: float) -> None:
        """Note that these files were committed or set aside. None is offered again until it grows."""
        for key, shard in offered.items():
            if arrival := self._arrivals.get(key):
                arrival.waiting_since, arrival.waits_for = now, None
                arrival.offered = shard.size if arrival.shard._replace(size=shard.size) == shard else 0
            if key in self._committed and is_unchanged(shard, self._committed[key]):
                self._inodes[key] = shard.inode

    def set_aside(self, key: Key, offered: Ready, found: Listing, now: float) -> bool:
        """Whether a refusal stands. A file that is on its way, as in a rotation, may yet explain it."""
        self._note(found, now)
        if (arrival := self._arrivals.get(key)) is None or arrival.shard.inode != offered[key].inode:
            return False
        others = frozenset(each for each in self._waiting() if each[0] == key[0] and each not in offered)
        if others and arrival.waits_for is None:
            arrival.waits_for, arrival.waiting_since = others, now
            return False
        self.mark_offered({key: offered[key]}, now)
        return True

    def _waiting(self) -> dict[Key, _Arrival]:
        return {key: each for key, each in self._arrivals.items() if each.offered < each.shard.size}

    def _is_held_back(self, arrival: _Arrival, unready: set[Key], now: float) -> bool:
        is_patient = now - arrival.waiting_since < self._settings.patience_seconds
        return is_patient and not unready.isdisjoint(arrival.waits_for or ())

    def _note(self, found: Listing, now: float) -> None:
        before, self._arrivals, self._unchanged = self._arrivals, {}, {}
        for name, shards in found.items():
            for shard in shards:
                key = name, shard.path
                if key in self._committed and is_unchanged(shard, self._committed[key]):
                    self._unchanged[key], self._inodes[key] = shard, shard.inode
                else:
                    self._arrivals[key] = _continued(before.get(key), shard, now)

    def _safe_size(self, arrival: _Arrival, source: Source, is_open: bool, waited: float, now: float) -> int:
        shard, settings = arrival.shard, self._settings
        if source.pubsub or is_remote(shard.path):
            return shard.size  # it appeared whole
        arrival.was_closed = not is_open
        quiet = now - arrival.changed_at
        if waited < settings.settle_seconds:
            return 0
        # Finding where a table's last row ends takes a pass over it, which a busy log is spared until due.
        if arrival.is_text and waited < settings.patience_seconds and (is_open or not quiet):
            return 0
        try:
            committed = self._committed.get((source.name, shard.path))
            ending = arrival.ending = arrival.ending or ending_of(shard, source, self._files, committed)
        except OSError:
            return 0  # it went away just now
        arrival.is_text = ending.is_text
        needed = self.settling_seconds if ending.is_text else settings.settle_seconds
        if not ending.looks_whole or (ending.is_text and arrival.is_reopened):
            needed = max(needed, settings.patience_seconds)
        if not is_open and quiet >= needed:
            return shard.size
        if (ending.has_rows or ending.is_text) and waited < settings.patience_seconds:
            return 0
        return ending.lines_end or 0

    def _would_shrink(self, key: Key, size: int) -> bool:
        """Whether a cut takes back an unfinished last line that is committed already."""
        committed, whole = self._committed.get(key), self._arrivals[key].shard.size
        return committed is not None and size < whole and size <= committed.size <= whole


def _continued(last: _Arrival | None, shard: Shard, now: float) -> _Arrival:
    if last is None:
        return _Arrival(shard, now, now)
    if last.shard == shard:
        return last
    # A log that never pauses is still committed in time.
    since = last.waiting_since if last.offered < last.shard.size else now
    is_reopened = last.is_reopened or last.was_closed
    return _Arrival(
        shard, since, now, is_text=last.is_text, is_reopened=is_reopened, waits_for=last.waits_for
    )


def suspects(error: TurnmillError, ready: Ready, committed: Sequence[ShardRecord]) -> Sequence[Key]:
    """The shards that an error could mean. Some give a path, some a name in the dataset, and some nothing."""
    if not isinstance(error, ShardError):
        return list(ready)
    if by_path := [key for key in ready if key[1] == error.path]:
        return by_path
    # A committed log may have been rotated since. The live one goes last, as it must in a commit.
    logs = {(each.source, live_name(each.path)) for each in committed if each.name == error.path}
    name = re.sub(r" \(\d+\)", "", error.path)
    named = [
        key for key in ready if (key[0], live_name(key[1])) in logs or is_recorded_as(ready[key].name, name)
    ]
    return sorted(named or ready, key=lambda key: key[1] == live_name(key[1]))


class PolledFiles(Files):
    """Lists a bucket in two requests a poll. A large folder is listed whole only the first time.

    After that a listing covers the end, where names that start with a time appear, and one page of the rest,
    each page in turn. The other objects are given as they were last seen.
    """

    def __init__(self, files: Files) -> None:
        self._files = files
        self._folders: dict[tuple[str, bool], _Folder] = {}

    def stat(self, path: str) -> FileInfo | None:
        return self._files.stat(path)

    def walk(self, folder: str, recursive: bool = True) -> list[FileInfo]:
        known = self._folders.get((folder, recursive))
        if not is_remote(folder):
            return self._files.walk(folder, recursive)
        if known and len(known.objects) > tuning.LISTED_AT_ONCE:
            known.refresh()
        else:
            known = self._folders[folder, recursive] = _Folder(self._files, folder, recursive)
        return list(known.objects)

    def forget(self) -> None:
        """Have the next listing be a whole one."""
        self._folders.clear()


class _Folder:
    def __init__(self, files: Files, path: str, recursive: bool) -> None:
        self._files, self._path, self._recursive = files, path, recursive
        self.objects = files.walk(path, recursive)
        self._next_page_after = ""

    def refresh(self) -> None:
        recent = after = self.objects[-min(_RECENT, len(self.objects))].path
        while after := self._list_page(after):
            pass
        last = self._list_page(self._next_page_after)
        self._next_page_after = last if last < recent else ""

    def _list_page(self, after: str) -> str:
        """Bring one page up to date. Returns its last path, or nothing if the folder ends there."""
        page, last = self._files.list_page(self._path, self._recursive, after)
        stop = bisect_right(self.objects, last, key=_PATH) if last else None
        self.objects[bisect_right(self.objects, after, key=_PATH) : stop] = page
        return last
