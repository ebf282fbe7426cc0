"""One source: where its shards are, and how to read them."""

import re
from pathlib import PurePosixPath
from typing import Any, Literal

from pydantic import Field, model_validator

from turnmill.config.base import Names, Settings
from turnmill.config.stream import PubSub


class Fields(Settings):
    """Names of fields in the records. Dots reach into objects."""

    id: Names | None = None
    turns: str | None = None
    speaker: str | None = None
    text: str | None = None
    order: str | None = None
    parent: str | None = None
    context: str | None = None
    continuation: str | None = None


class Source(Settings):
    path: Names = Field(min_length=1)
    name: str = ""
    layout: Literal["auto", "turns", "rows", "tree", "transcript", "pairs", "text"] = "auto"
    fields: Fields = Fields()
    roles: dict[str, Literal["user", "assistant", "system", "tool"]] = Field(default_factory=dict)
    keep: Names = ()
    split: Literal["train", "validation"] | None = None
    encoding: str = "utf-8"
    max_rejected: float = Field(default=0.05, ge=0, le=1)
    max_conversations: int | None = Field(default=None, ge=1)
    repeat: float = Field(default=1.0, gt=0)
    pubsub: PubSub | None = None

    @model_validator(mode="after")
    def _named_after_path(self) -> "Source":
        if not self.name:
            object.__setattr__(self, "name", _plain_name(self.path[0]))
        return self

    def reading_settings(self) -> dict[str, Any]:
        """The settings that shape this source's episodes, and so cannot change between commits."""
        free = {"path", "name", "max_rejected", "repeat", "pubsub"}
        return self.model_dump(mode="json", exclude=free, exclude_defaults=True)


def _plain_name(path: str) -> str:
    """The last part of the path that is not a pattern, without its extensions."""
    plain = [part for part in PurePosixPath(path).parts if not re.search(r"[*?]|^[./]+$", part)]
    return (plain[-1].split(".")[0] if plain else "") or "input"
