"""The settings that drop a conversation for the text that it shares with others."""

import os
from itertools import count
from typing import Annotated, Any, Self

import numpy as np
from msgspec import Struct
from pydantic import AfterValidator, BeforeValidator, Field

from turnmill.config.base import Settings
from turnmill.config.source import Source
from turnmill.core.arrays import Flags

# The keys of a source that say what becomes of its conversations, and not how they are read.
_NOT_FOR_SETS = (
    "keep", "tools", "steps", "feedback", "split", "max_rejected", "max_conversations", "repeat", "share",
    "pubsub",
)  # fmt: skip


def _as_sources(given: Any) -> Any:
    """The protected sets as a list of settings. A set may be just its path, and one needs no list."""
    listed = given if isinstance(given, list | tuple) else [given]
    sets = [{"path": each} if isinstance(each, str | os.PathLike) else each for each in listed]
    return [
        each | {"path": os.fspath(each["path"])}
        if isinstance(each, dict) and isinstance(each.get("path"), os.PathLike)
        else each
        for each in sets
    ]


def _checked(sets: tuple[Source, ...]) -> tuple[Source, ...]:
    """The protected sets, with numbers for those of one name, since many benchmarks are a `test.jsonl`."""
    named: dict[str, Source] = {}
    for each in sets:
        if unused := [key for key in _NOT_FOR_SETS if getattr(each, key) != Source.model_fields[key].default]:
            raise ValueError(f"a protected set is not trained on, so it takes no `{unused[0]}`.")
        numbered = (f"{each.name}-{number}" if number > 1 else each.name for number in count(1))
        name = next(name for name in numbered if name not in named)
        named[name] = each.model_copy(update={"name": name})
    return tuple(named.values())


ProtectedSets = Annotated[tuple[Source, ...], BeforeValidator(_as_sources), AfterValidator(_checked)]
# Below this, conversations that share little more than a greeting would be alike.
Similarity = Annotated[float, Field(ge=0.3, le=1)]


class OverlapSettings(Settings):
    near_duplicates: Similarity | None = None
    protect: ProtectedSets = ()

    def anchored(self, base: str) -> Self:
        return self.model_copy(update={"protect": tuple(each.anchored(base) for each in self.protect)})


class ProtectedRecord(Struct, frozen=True, omit_defaults=True):
    """What a dataset knows of a protected set. It has none of its text."""

    name: str
    checksum: str  # of its words
    items: int
    found: bytes = b""  # a bit for each item, set if a conversation was dropped for holding it
    rule: int = 1  # the version of the search that the conversations have passed

    @property
    def is_found(self) -> Flags:
        bits = np.unpackbits(np.frombuffer(self.found.ljust(self.items // 8 + 1, b"\0"), np.uint8))
        return bits[: self.items].astype(np.bool_)


class Screening(Struct, frozen=True):
    """The rules that all of a dataset's conversations have been held to."""

    near_duplicates: float | None = None
    protected: tuple[ProtectedRecord, ...] = ()
    near_leaks: bool = False
