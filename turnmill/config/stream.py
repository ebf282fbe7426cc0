"""Settings for sources that never end."""

from turnmill.config.base import Settings


class PubSub(Settings):
    """A subscription whose messages land as shards in the source's folder."""

    subscription: str


class Watch(Settings):
    """How `turnmill watch` paces itself."""
