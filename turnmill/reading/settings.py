"""Checking a source's settings against what its files hold: unused settings, remedies and misspelt roles."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from turnmill.config import Source
from turnmill.core.arrays import values
from turnmill.core.blocks import Role, label_codes
from turnmill.core.errors import UsageError
from turnmill.core.terminal import excerpt
from turnmill.reading.layouts.flags import is_unclear
from turnmill.reading.layouts.layout import Layout, role_key
from turnmill.reading.problems import FileError


def refuse_unused_settings(source: Source, layouts: Sequence[Layout]) -> None:
    """Raises FileError for a setting that none of the layouts would follow."""
    unused = [_unused(source, layout) for layout in layouts]
    for name in unused[0] if unused else ():
        if all(name in each for each in unused):
            kind = f"preset {layouts[0].preset!r}" if layouts[0].preset else f"layout {layouts[0].name!r}"
            raise FileError(f"has the {kind}, in which `{name}` would do nothing. Remove it.")


def without_remedies(source: Source, committed: Source) -> Source:
    """The source without the settings that were added to get past a stop, which no committed record met."""
    added = {
        key for key, value in source.skip.items() if key not in committed.skip and is_unclear(key, value)
    }
    skip = {key: value for key, value in source.skip.items() if key not in added}
    ignore = committed.ignore if {*committed.ignore} <= {*source.ignore} else source.ignore
    return source.model_copy(update={"skip": skip, "ignore": ignore})


def _unused(source: Source, layout: Layout) -> list[str]:
    name, used = layout.name, {part for part, given in layout.reading.fields if given} | {"records"}
    if used & {"turns", "text"}:
        used |= {"turns", "text"}  # either names a transcript, or a list of strings
    if layout.is_linked or layout.preset:
        used |= {"id", "label"}
    if name in ("text", "tree") or (name == "rows" and not layout.continuation):
        used -= {"system", "opening"}
    if name == "text":
        used -= {"reasoning"}
    others = {
        "separator": source.separator and name not in ("transcript", "pairs"),
        "speakers": source.speakers and layout.text and name != "transcript",
        "fill_down": source.fill_down and not layout.fill_down,
        "history": source.history and not layout.preset,
        "branches": source.branches != "best" and name != "tree",
    }
    fields = [f"fields.{part}" for part, given in source.fields if given and part not in used]
    return fields + [setting for setting, is_unused in others.items() if is_unused]


_SPEAKERS_LISTED = 20
# Shorter words, like numbers, tell speakers apart: `Speaker A` is no misspelling of `Speaker B`.
_SHORTEST_WORD = 4


class Speakers(NamedTuple):
    """What some turns show about the keys of `roles`."""

    first: tuple[str, ...] = ()  # for an error message
    keys: tuple[str, ...] = ()  # those that name a speaker
    near: tuple[tuple[str, str], ...] = ()  # a key, and an unlisted speaker of another role, spelt nearly so


def speakers_in(turns: pa.Table, source: Source) -> Speakers:
    if not source.roles or not len(turns):
        return Speakers()
    codes, names = label_codes(turns["speaker"])
    used, rows = np.unique(codes, return_index=True)
    roles = values(turns["role"])[rows].tolist()
    spoken = {names[code]: role for code, role in zip(used.tolist(), roles, strict=True) if code >= 0}
    folded, listed = {*map(role_key, spoken)}, {*map(role_key, source.roles)}
    keys = tuple(key for key in source.roles if role_key(key) in folded)
    absent = {each: key for key in source.roles if role_key(key) not in folded for each in _spellings(key)}
    near = {
        (absent[each], speaker)
        for speaker, role in spoken.items()
        if absent and role_key(speaker) not in listed
        for each in _spellings(speaker) & absent.keys()
        if role != Role[source.roles[absent[each]].upper()]
    }
    return Speakers(tuple(sorted(spoken)[: _SPEAKERS_LISTED + 1]), keys, tuple(sorted(near)))


def refuse_misspelt_roles(source: Source, found: Sequence[Speakers]) -> None:
    """`found` must cover all that the source has read, or a key may only seem to name nobody."""
    used = {key for each in found for key in each.keys}
    if not (near := sorted({pair for each in found for pair in each.near if pair[0] not in used})):
        return
    key, speaker = near[0][0], excerpt(near[0][1], 40)
    names = sorted({excerpt(name, 40) for each in found for name in each.first})
    seen = ", ".join(map(repr, names[:_SPEAKERS_LISTED])) + " and more" * (len(names) > _SPEAKERS_LISTED)
    raise UsageError(
        f"Source {source.name!r}: `roles` makes {key!r} the {source.roles[key]}, but the speakers are "
        f"{seen}. If it means {speaker!r}, correct the key. If not, list {speaker!r} under `roles` too."
    )


def _spellings(name: str) -> set[str]:
    """Two names share one if they differ in punctuation, or in a letter that is added, changed or moved."""
    words = re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    whole, start, found = "".join(words), 0, set[str]()
    for word in words:
        if word.isalpha() and len(word) >= _SHORTEST_WORD:
            found.update(whole[:at] + whole[at + 1 :] for at in range(start, start + len(word)))
        start += len(word)
    return (found | {whole}) - {""}
