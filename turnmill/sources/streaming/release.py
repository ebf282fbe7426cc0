"""When a conversation's utterances are let go. `watch` and the stateful transform both ask `HeldState`."""

import pickle
from collections.abc import Iterable
from typing import NamedTuple

from turnmill.config.stream import Release
from turnmill.core.limits import MAX_UTTERANCES
from turnmill.sources.streaming.messages import Message

# As encoded. Dataflow takes 80 MB for one value, and a message has up to 10 MB.
MAX_HELD_BYTES = 16 << 20
_FRAME_BYTES = 16


def encoded_size(message: Message) -> int:
    """What it takes in a runner's state or shuffle. A short message takes four times its line."""
    return len(pickle.dumps(message)) + _FRAME_BYTES


class HeldState(NamedTuple):
    """All that the rule needs to know of the messages held for one conversation."""

    places: int = 0  # a bit for each order that has come, where orders count the turns
    is_counted: bool = True
    knows_last: bool = False  # an utterance has said that it ends the conversation
    reaches: int = 0  # the order of an end marker without text, which the utterances lead up to
    has_ended: bool = False
    size: int = 0

    def after(self, message: Message) -> "HeldState":
        state = self._replace(
            has_ended=self.has_ended or message.ends, size=self.size + encoded_size(message)
        )
        if message.order is None:
            return state
        place, fraction = message.order
        is_count = not fraction and 0 <= place <= MAX_UTTERANCES
        if message.kind == "marker":
            return state._replace(reaches=place) if is_count else state
        if not is_count:
            return state._replace(is_counted=False)
        return state._replace(places=self.places | 1 << place, knows_last=self.knows_last or message.ends)

    def wait(self, settings: Release) -> float:
        """The seconds of silence after which the messages are released."""
        if self.size > MAX_HELD_BYTES:
            return 0
        if not self.has_ended or (self.is_counted and self._has_gap(settings.first_order)):
            return settings.idle_seconds
        if self.is_counted and self.knows_last:
            return 0
        # Times show no gap, and a marker without text does not say which utterance is the last.
        return min(settings.grace_seconds, settings.idle_seconds)

    def _has_gap(self, first: int) -> bool:
        filled = self.places | (1 << first) - 1
        return self.places.bit_length() < max(self.reaches, 1) or bool(filled & (filled + 1))


def released(messages: Iterable[Message]) -> list[Message]:
    """The utterances among a conversation's messages, in order. Repeats stay, to be counted when read."""
    utterances = (message for message in messages if message.kind == "utterance")
    return sorted(utterances, key=lambda message: message.order or (0, 0.0))
