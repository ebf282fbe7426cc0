"""Which local files are open for writing, as far as Linux shows."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from turnmill.sources.chunk_scan import ChangedShard
from turnmill.storage.files import is_remote


def with_writers(changed: list[ChangedShard]) -> list[ChangedShard]:
    written = open_for_writing(each.shard.path for each in changed)
    return [replace(each, is_open=each.shard.path in written) for each in changed]


def open_for_writing(paths: Iterable[str]) -> set[str]:
    wanted: dict[tuple[int, int], str] = {}
    for path in paths:
        if not is_remote(path):
            with suppress(OSError):
                info = os.stat(path)
                wanted[info.st_dev, info.st_ino] = path
    return {wanted[identity] for identity in _written_files() if identity in wanted} if wanted else set()


def _written_files() -> Iterator[tuple[int, int]]:
    for process in filter(str.isdecimal, _names_in("/proc")):
        for descriptor in _names_in(f"/proc/{process}/fd"):
            link = f"/proc/{process}/fd/{descriptor}"
            with suppress(OSError):
                if os.lstat(link).st_mode & stat.S_IWUSR:
                    info = os.stat(link)
                    yield info.st_dev, info.st_ino


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
