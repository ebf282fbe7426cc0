"""Finding the files of a source, and the names that rotation gives a log.

Names only show which files may be related. Content shows which are.
"""

import fnmatch
import os
import posixpath
import re
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from turnmill.config import Source
from turnmill.core import tuning
from turnmill.storage.files import FileInfo, Files, is_remote, join

_OUTPUT_MARKER = "/store/turnmill"
_DIGEST_BYTES = 8

_NOT_DATA = re.compile(
    r"""
    (.*/)?(\.|__macosx/|__pycache__/|_temporary/|_delta_log/|beam-temp-|~\$).*
    | (.*/)?( _success | _metadata | _common_metadata | _(started|committed)_\d+ | thumbs\.db | desktop\.ini
        | (readme|(data_?)?licen[sc]e|copying|notice|changelog|citation)
          ( (\.(md|txt|rst|cff))? | [-_][\w-]+\.md | -(cc|mit|apache|bsd)([\w-]|\.\d)*(\.(md|txt))? )
        | (sha\d+|md5)sums(\.txt)? | makefile | requirements\.txt | dataset_(infos?|dict)\.json )
    | .*( ~ | _\$folder\$ | \.( tmp|temp|part|partial|crdownload|download|inprogress|swp|lock|crc|md5|sha\d+
        | ya?ml|toml|ini|cfg|py|pyc|sh|ipynb | png|jpe?g|gif|svg|webp|wav|mp3|mp4|flac|ogg|m4a ) )
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst|lz4)$", re.IGNORECASE)
_EXTENSION, _DATE = r"\.[A-Za-z]\w*", r"[-._]\d{4}-?\d\d-?\d\d[-._T:\d]*"
_NUMBER = r"\.(?P<number>0|[1-9]\d{0,3})"
# app.jsonl.1 and app.jsonl-20240501; then app.1.jsonl and app-2024-05-01.jsonl
_ROTATED = (
    re.compile(rf"(?P<stem>.*[^/])(?:{_NUMBER}|{_DATE})(?P<extension>)"),
    re.compile(rf"(?P<stem>.*[^/])(?:\.\d+|{_DATE})(?P<extension>{_EXTENSION})"),
)


class ScannedContent(NamedTuple):
    """A shard's content as the scan found it, against which every later read is checked."""

    compression: str | None
    hole: int  # the NULs before its content
    length: int  # of its content
    digests: tuple[tuple[int, bytes], ...]  # runs of pages: where each starts, and its pages' digests

    @staticmethod
    def run(start: int, digests: Sequence[int]) -> tuple[int, bytes]:
        return start, struct.pack(f"<{len(digests)}Q", *digests)

    def digests_between(self, start: int, stop: int) -> list[int]:
        """The digests of the last run's pages, from the page that starts at `start`."""
        _, found = _part_of(self.digests[-1], start, stop)
        return list(struct.unpack(f"<{len(found) // _DIGEST_BYTES}Q", found))

    def allows(self, start: int, digests: Sequence[int]) -> bool:
        """Whether these pages are as they were scanned, as far as their digests are known."""
        read, stop = self.run(start, digests), start + len(digests) * tuning.SHARD_PAGE_BYTES
        known = (_part_of(run, start, stop) for run in self.digests)
        return all(_part_of(read, at, stop)[1].startswith(expected) for at, expected in known)

    def narrowed(self, start: int, stop: int) -> "ScannedContent":
        """Only the digests that the reader of one span needs, which include both ends of the shard."""
        first, every = self.digests[0], self.digests[-1]
        ends = first, _part_of(every, self.length - 1, self.length)
        return self._replace(digests=(*ends, _part_of(every, start, stop)))


def _part_of(run: tuple[int, bytes], start: int, stop: int) -> tuple[int, bytes]:
    """The pages of a run that overlap a range."""
    (at, digests), page = run, tuning.SHARD_PAGE_BYTES
    first, last = max((start - at) // page, 0), max(-((at - stop) // page), 0)
    return at + first * page, digests[first * _DIGEST_BYTES : last * _DIGEST_BYTES]


class Shard(NamedTuple):
    path: str
    name: str  # relative to the source's folder, so that it does not depend on where the data lies
    size: int  # as stored; once it is scanned, of its content
    modified: float
    etag: str = ""
    inode: int = 0
    content: ScannedContent | None = None

    def with_content(self, content: ScannedContent) -> "Shard":
        return self._replace(size=content.length, content=content)


class Span(NamedTuple):
    """A range of a shard's content."""

    shard: Shard
    start: int
    stop: int
    first_line: int  # from 1
    stretch: tuple[int, int] | None = None  # the share that is wanted, where it must all be read in order


def find_shards(source: Source, files: Files, output: str | None = None) -> list[Shard]:
    """The data files that the source's paths name, each once and sorted by path."""
    matches = [_match(path, files) for path in source.path]
    root = "/".join(os.path.commonprefix([folder.split("/") for folder, _ in matches]))  # noqa: RUF071
    resolve = _resolver()
    own = None if output is None else resolve(output).rstrip("/") + "/"
    shards: dict[str, Shard] = {}
    for info in sorted(info for _, found in matches for info in found):
        real = resolve(info.path)
        if not (own and real.startswith(own)):
            name = info.path[len(root) :].lstrip("/")
            shards.setdefault(real, Shard(info.path, name, info.size, info.modified, info.etag, info.inode))
    return _each_log_once(list(shards.values()))


def _each_log_once(shards: list[Shard]) -> list[Shard]:
    """A log that is rotated while its folder is listed may be seen under both names."""
    seen = Counter(shard.inode for shard in shards)
    keys = (
        (each.inode, live_name(each.path)) if each.inode and seen[each.inode] > 1 else each for each in shards
    )
    return sorted(dict(zip(keys, shards, strict=True)).values())


def _match(path: str, files: Files) -> tuple[str, list[FileInfo]]:
    """The folder that names start from, and the files."""
    if info := files.stat(path):
        return posixpath.dirname(path), [info]
    path = path.rstrip("/")
    if found := files.walk(path):
        return path, list(_data_among(found, path))
    parts = path.split("/")
    wild = next((at for at, part in enumerate(parts) if re.search(r"[*?]", part)), len(parts))
    # Brackets are first read as part of a folder's name, and only then as a pattern.
    for start in [wild, *reversed([at for at in range(wild) if "[" in parts[at]])]:
        folder, pattern = "/".join(parts[:start]), parts[start:]
        if pattern and (found := _glob(folder or ("/" if start else "."), pattern, files)):
            return folder or ("/" if start else "."), found
    return "/".join(parts[: min(wild, len(parts) - 1)]), []


def _glob(folder: str, pattern: Sequence[str], files: Files) -> list[FileInfo]:
    # A folder that `data/*` matches is read, as it is where a shell expands the pattern.
    patterns = [pattern, [*pattern, "**"]] if re.fullmatch(r"[^.]*\*", pattern[-1]) else [pattern]
    found = files.walk(folder, recursive=len(patterns[-1]) > 1 or "**" in pattern[0])
    skipped = len(join(folder, ""))
    # A hidden or temporary file that the pattern spells out is asked for.
    candidates = found if pattern[-1].startswith(".") else _data_among(found, folder)
    return [
        info for info in candidates if any(_fits(info.path[skipped:].split("/"), each) for each in patterns)
    ]


def _fits(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return len(pattern) == 1 or _fits(parts, pattern[1:]) or _fits(parts[1:], pattern)
    if pattern[0].startswith("**"):
        return _fits(parts, ["**", "*" + pattern[0].lstrip("*"), *pattern[1:]])
    literal_brackets = pattern[0].replace("[", "[[]")
    stem, dot, extension = parts[0].partition(".")
    fits = any(
        fnmatch.fnmatchcase(name, each)
        for name in (parts[0], stem + dot + extension.lower())
        for each in (pattern[0], literal_brackets)
    )
    return fits and _fits(parts[1:], pattern[1:])


def _data_among(found: Sequence[FileInfo], folder: str) -> Iterator[FileInfo]:
    outputs = tuple(
        info.path.removesuffix(_OUTPUT_MARKER) + "/" for info in found if info.path.endswith(_OUTPUT_MARKER)
    )
    skipped = len(join(folder, ""))
    for info in found:
        if not info.path.startswith(outputs) and not _NOT_DATA.fullmatch(info.path[skipped:]):
            yield info


def _resolver() -> Callable[[str], str]:
    """`realpath`, which looks at each folder once."""
    real_folder = cache(os.path.realpath)

    def resolve(path: str) -> str:
        if is_remote(path):
            return path
        folder, name = os.path.split(path)
        return os.path.realpath(path) if os.path.islink(path) else os.path.join(real_folder(folder), name)

    return resolve


def uncompressed_name(path: str) -> str:
    return _COMPRESSED.sub("", path)


def live_name(path: str) -> str:
    """The name under which it was written: logs/app.jsonl for logs/app.jsonl.2.gz."""
    path = uncompressed_name(path)
    found = _ROTATED[0].fullmatch(path) or _ROTATED[1].fullmatch(path)
    return found["stem"] + found["extension"] if found else path


def origins(path: str) -> list[str]:
    """The files that rotation may have copied or compressed into this one."""
    return [each for each in dict.fromkeys((uncompressed_name(path), live_name(path))) if each != path]


def rotation_number(path: str) -> int | None:
    """2 for app.jsonl.2.gz. Each rotation gives such a name to another log."""
    found = _ROTATED[0].fullmatch(uncompressed_name(path))
    return int(found["number"]) if found and found["number"] else None
