"""Settings for sources that never end."""

import re
from typing import Any

from pydantic import Field, field_validator

from turnmill.config.base import Settings

# One message must never stop a stream, and two that tie in order are read as they would be in one file.
_FIXED_FOR_MESSAGES = {"max_rejected": 1.0, "on_clash": "keep_both", "encoding": "utf-8"}


class Release(Settings):
    """When the utterances of a conversation are let go."""

    end: dict[str, bool | str] = Field(default={"end": True})
    # A count from 1 cannot be told from a count from 0 whose first turn is delayed.
    first_order: int = Field(default=0, ge=0, le=1)
    idle_seconds: float = Field(default=600, gt=0)
    # Pub/Sub sends a lost message again after ten seconds, unless the subscription says otherwise.
    grace_seconds: float = Field(default=15, ge=0)


class PubSub(Release):
    """A subscription whose messages land as shards in the source's folder."""

    subscription: str
    writers: int = Field(default=4, ge=1, le=1000)

    @field_validator("subscription")
    @classmethod
    def _is_full_name(cls, name: str) -> str:
        if not re.fullmatch(r"projects/[a-z][-a-z0-9:.]*[a-z0-9]/subscriptions/[A-Za-z][-\w.~+%]*", name):
            raise ValueError(
                f"should read projects/PROJECT/subscriptions/NAME, not {name!r:.80}. "
                "A topic keeps no messages, so create a subscription to it."
            )
        return name


class Watch(Settings):
    """How `turnmill watch` paces itself."""

    poll_seconds: float | None = Field(default=None, gt=0)
    settle_seconds: float = Field(default=1, ge=0)
    patience_seconds: float = Field(default=30, ge=0)
    refresh_seconds: float = Field(default=60, gt=0)


def for_messages(source: dict[str, Any]) -> dict[str, Any]:
    """The settings of a Pub/Sub source, with those that follow from that. Raises ValueError."""
    for name, fixed in _FIXED_FOR_MESSAGES.items():
        if source.get(name) not in (None, fixed):
            raise ValueError(f"with pubsub, {name} is always {fixed}. Leave it out.")
    path = source.get("path") or ""
    paths = path if isinstance(path, list | tuple) else [path]
    if len(paths) > 1 or re.search(r"[*?]", str(paths[0])):
        raise ValueError(
            "with pubsub, path is the one folder where messages land. Give it without a pattern."
        )
    pubsub = source["pubsub"]
    named = {"subscription": pubsub} if isinstance(pubsub, str) else pubsub
    return source | _FIXED_FOR_MESSAGES | {"pubsub": named}
