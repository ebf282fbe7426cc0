"""Telling a misspelt key of a source's `roles` from one whose speaker has yet to speak."""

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
from turnmill.reading.layouts.layout import role_key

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
