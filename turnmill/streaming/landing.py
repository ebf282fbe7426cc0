"""Messages become JSON Lines shards, which the commit pipeline reads like any others."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from turnmill.config import Source
from turnmill.files import Files, join
from turnmill.reading import Shard
from turnmill.store.folder import checksum
from turnmill.streaming.messages import Message, UnusableError, as_file, layout_of, require_readable, unusable

# A file grows by being written again, and each commit checks all of it.
_GROWS_TO_BYTES = 2 << 20
# Of all the growing files, which are many only if the messages have many forms.
_KEPT_BYTES = 16 << 20
_NAME = re.compile(r"(?P<set>.*)-\d+-of-(?P<size>\d+)\.jsonl")


class Landed(NamedTuple):
    name: str
    data: bytes


def sorted_into_files(messages: Iterable[Message], source: Source) -> list[list[Message]]:
    """Groups that the reader takes as one file each, reading every message as it would read it alone."""
    forms = defaultdict(list)
    for message in messages:
        forms[message.form].append(message)
    rejects = forms.pop("", [])
    files = []
    for group in (group for alike in forms.values() for group in _readable_groups(alike, source)):
        if group[0].kind == "unusable":
            rejects += group
        else:
            files.append(group)
    return [*files, rejects] if rejects else files


def named(groups: Sequence[Sequence[Message]], seconds: float) -> list[Landed]:
    """One set of shards. Names sort by time, and follow from the content so that a retry does no harm."""
    contents = [as_file(group) for group in groups]
    stamp = time.strftime("%Y-%m-%d/%H%M%S", time.gmtime(seconds)) + f"{seconds % 1:.6f}"[2:]
    prefix = f"{stamp}-{checksum(b''.join(contents))[:16]}"
    return [Landed(f"{prefix}-{n}-of-{len(contents)}.jsonl", data) for n, data in enumerate(contents, 1)]


def land(shards: Iterable[Landed], source: Source, files: Files) -> Iterator[str]:
    """Write the shards that are not there yet, and give the paths of all."""
    for name, data in shards:
        path = join(source.path[0], name)
        # Cloud Storage allows one write a second to an object.
        if not files.stat(path):
            files.write(path, data)
        yield path


def in_whole_sets(shards: Sequence[Shard]) -> list[Shard]:
    """A conversation may span a set. Were only a part of it committed, the rest could be late."""
    names = [_NAME.fullmatch(shard.name) for shard in shards]
    found = Counter(name["set"] for name in names if name)
    return [
        shard
        for shard, name in zip(shards, names, strict=True)
        if not name or found[name["set"]] >= int(name["size"])
    ]


class GrowingShards:
    """Lands messages every second or so, without making a file each time. For a folder's only writer."""

    def __init__(self, source: Source, files: Files) -> None:
        self._source, self._files = source, files
        self._growing: dict[str, Landed] = {}

    def add(self, groups: Sequence[Sequence[Message]]) -> None:
        utterances = [group for group in groups if group[0].kind == "utterance"]
        if _share_conversations(utterances):
            list(land(named(utterances, time.time()), self._source, self._files))
            groups = [group for group in groups if group[0].kind != "utterance"]
        for group in groups:
            self._grow(group)

    def _grow(self, group: Sequence[Message]) -> None:
        form, (shard,) = group[0].form, named([group], time.time())
        if last := self._growing.pop(form, None):
            with suppress(UnusableError):
                if form:
                    _require_same_layout(last.data + shard.data, group[0], self._source)
                shard = Landed(last.name, last.data + shard.data)
        self._files.write(join(self._source.path[0], shard.name), shard.data)
        if len(shard.data) + sum(len(other.data) for other in self._growing.values()) > _KEPT_BYTES:
            self._growing.clear()
        if len(shard.data) < _GROWS_TO_BYTES:
            self._growing[form] = shard


def _share_conversations(groups: Sequence[Sequence[Message]]) -> bool:
    each = [{message.conversation for message in group} for group in groups]
    return sum(map(len, each)) > len(set().union(*each))


def _readable_groups(messages: list[Message], source: Source) -> Iterator[list[Message]]:
    """An odd value could make the reader refuse a file, and with it the good messages there."""
    try:
        data = as_file(messages)
        _require_same_layout(data, messages[0], source)
        require_readable(data, source)
    except UnusableError as error:
        if half := len(messages) // 2:
            yield from _readable_groups(messages[:half], source)
            yield from _readable_groups(messages[half:], source)
        else:
            yield [unusable(messages[0].line, str(error))]
    else:
        yield messages


def _require_same_layout(data: bytes, example: Message, source: Source) -> None:
    together, alone = layout_of(data, source), layout_of(as_file([example]), source)
    is_rows, has_same_keys = together.name == "rows", (together.id, together.order) == (alone.id, alone.order)
    if (
        together.name != alone.name
        or is_rows != (example.kind == "utterance")
        or (is_rows and not has_same_keys)
    ):
        raise UnusableError("it reads differently from other messages with its fields. Set `layout`.")
