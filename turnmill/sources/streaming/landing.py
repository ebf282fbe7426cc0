"""Messages become JSON Lines shards, which the commit pipeline reads like any others."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from turnmill.config import Source
from turnmill.dataset.folder import checksum
from turnmill.sources.streaming.messages import Message, as_file
from turnmill.storage.files import Files, join

# A file grows by being written again, and each commit checks all of it.
_GROWS_TO_BYTES = 2 << 20


class Landed(NamedTuple):
    name: str
    data: bytes


def named(messages: Sequence[Message], seconds: float) -> Landed:
    """Names sort by time, and follow from the content so that a retry does no harm."""
    data = as_file(messages)
    stamp = time.strftime("%Y-%m-%d/%H%M%S", time.gmtime(seconds)) + f"{seconds % 1:.6f}"[2:]
    return Landed(f"{stamp}-{checksum(data)[:16]}.jsonl", data)


def land(shard: Landed, source: Source, files: Files) -> str:
    """Write the shard unless it is there already, and give its path."""
    path = join(source.path[0], shard.name)
    # Cloud Storage allows one write a second to an object.
    if not files.stat(path):
        files.write(path, shard.data)
    return path


class GrowingShard:
    """Lands messages every second or so, without making a file each time. For a folder's only writer."""

    def __init__(self, source: Source, files: Files) -> None:
        self._source, self._files = source, files
        self._last: Landed | None = None

    def add(self, messages: Sequence[Message]) -> None:
        # After a write that failed, nobody knows what the file holds, so it grows no further.
        shard, last, self._last = named(messages, time.time()), self._last, None
        if last:
            shard = Landed(last.name, last.data + shard.data)
        self._files.write(join(self._source.path[0], shard.name), shard.data)
        if len(shard.data) < _GROWS_TO_BYTES:
            self._last = shard
