"""Recording the path of a file whose name holds what `mask` hides, and finding that file again.

`Chat with +1 415 555 0123.txt` is recorded as `Chat with <PHONE> #TAG.txt`. The tag is a hash of the name
less its extensions, by which the file is known among those of its folder.
"""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

import xxhash

from turnmill.storage.files import Files, is_remote

Mask = Callable[[Sequence[str]], Sequence[str]]

# Only known extensions, since an e-mail address ends as a file's name does. Rotation may have added more.
_ENDING = re.compile(
    r"(?i)\.(jsonl?|ndjson|txt|[ct]sv|parquet|xlsx|arrow|srt|vtt|log|gz|bz2|xz|zst|lz4)"
    r"([-._][\d_.:T-]+)?(\.[a-z]\w{1,3})?( \(until commit \d+\))?$"
)
_TAGGED = re.compile(r".* #([g-v]{12})(.*)", re.DOTALL)
# A tag has no digits, which a pattern could take for a number.
_LETTERS = str.maketrans("0123456789abcdef", "ghijklmnopqrstuv")


def hidden_labels(labels: Sequence[str], mask: Mask) -> list[str]:
    """Each label masked, with a tag if that changed it, so that no two come to read the same."""
    return [
        label if masked == label or _TAGGED.match(label) else f"{masked} #{tag(label)}"
        for label, masked in zip(labels, mask(labels), strict=True)
    ]


def hidden_paths(paths: Sequence[str], mask: Mask) -> list[str]:
    names = {name: _split(name) for path in paths for name in _parts(path)[1]}
    stems = hidden_labels([stem for stem, _ in names.values()], mask)
    hidden = {name: stem + ending for (name, (_, ending)), stem in zip(names.items(), stems, strict=True)}
    return ["/".join([*root, *map(hidden.__getitem__, own)]) for root, own in map(_parts, paths)]


def is_recorded_as(path: str, recorded: str) -> bool:
    """Whether `recorded` is this path, hidden or not."""
    names, known = path.split("/"), recorded.split("/")
    return len(names) == len(known) and all(
        name == each
        or ((found := _TAGGED.match(each)) and (tag(_split(name)[0]), _split(name)[1]) == found.groups())
        for name, each in zip(names, known, strict=True)
    )


def revealer(files: Files) -> Callable[[str], str]:
    """The reverse of `hidden_paths`, which lists each folder once. A name that is gone stays hidden."""

    @cache
    def stems_in(folder: str) -> dict[str, str]:
        names = []
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            if is_remote(folder):
                names = [info.path[len(folder) :].partition("/")[0] for info in files.walk(folder)]
            else:
                names = os.listdir(folder or ".")
        return {tag(stem): stem for stem, _ in map(_split, names)}

    def reveal(path: str) -> str:
        if " #" not in path:
            return path
        folder = ""
        for name in path.split("/"):
            found = _TAGGED.match(name)
            stem = found and stems_in(folder).get(found[1])
            folder += f"{stem + found[2] if found and stem else name}/"
        return folder[:-1]

    return reveal


def _parts(path: str) -> tuple[list[str], list[str]]:
    """The scheme and bucket, which cannot be found by listing, and the names below them."""
    names, start = path.split("/"), 3 * is_remote(path)
    return names[:start], names[start:]


def _split(name: str) -> tuple[str, str]:
    at = found.start() if (found := _ENDING.search(name)) else len(name)
    return name[:at], name[at:]


def tag(label: str) -> str:
    """Twelve letters that tell a hidden value from others."""
    return xxhash.xxh3_64_hexdigest(os.fsencode(label))[:12].translate(_LETTERS)
