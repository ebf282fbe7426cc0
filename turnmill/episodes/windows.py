"""An episode as four turn numbers, so that no context has to be built to be known."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from turnmill.core.arrays import Flags, Ints, offsets_of
from turnmill.core.blocks import Conversations, Role


class Windows(NamedTuple):
    """Indexes into a block's turns. A context is the turns [start, lead) and then [first, target)."""

    start: Ints  # the conversation's first turn
    lead: Ints  # the turn after those that always stay: its system prompts, and in a chat its request
    first: Ints  # equal to `lead` unless old turns were dropped
    target: Ints

    def take(self, chosen: Ints | Flags | slice) -> "Windows":
        return Windows(*(turns[chosen] for turns in self))

    def total(self, amounts: NDArray[Any]) -> Ints:
        """The sum of a per-turn amount over each context."""
        before = offsets_of(amounts)
        sums: Ints = before.take(self.target) - before.take(self.start)
        if self.first is not self.lead:
            sums -= before.take(self.first) - before.take(self.lead)
        return sums

    def ending(self, amounts: NDArray[Any], least: int) -> "Windows":
        """The contexts cut down to last turns whose amounts exceed `least`, where they have such turns."""
        before = offsets_of(amounts)
        first = np.maximum(np.searchsorted(before, before[self.target] - least) - 1, self.first)
        return self._replace(lead=np.where(first > self.first, self.start, self.lead), first=first)

    def covered(self, turns: int) -> Flags:
        """Which of a block's turns are in some episode's context, or end it."""
        opened = np.bincount(np.append(self.start, self.first), minlength=turns + 1)
        closed = np.bincount(np.append(self.lead, self.target + 1), minlength=turns + 1)
        return np.cumsum(opened - closed)[:-1] > 0


def whole_windows(block: Conversations, targets: Ints) -> Windows:
    """For each target, the context of all its earlier turns."""
    starts, owner = block.offsets[:-1], block.owner.take(targets)
    start = lead = starts.take(owner)
    if (is_system := block.per_turn("role") == Role.SYSTEM.value).any():
        lead = np.minimum(next_turn_where(~is_system, starts).take(owner), targets)
    return Windows(start, lead, lead, targets)


def keeping_request(block: Conversations, windows: Windows) -> Windows:
    """These whole windows, with all up to the first user turn among the turns that always stay."""
    request = next_turn_where(block.per_turn("role") == Role.USER, windows.lead)
    lead = np.where(request < windows.target, request + 1, windows.lead)
    return windows._replace(lead=lead, first=lead)


def starting_from(block: Conversations, windows: Windows, first: Ints) -> Windows:
    """The windows without their turns before `first`, nor the tool results that this cuts off from a call."""
    first = np.maximum(first, windows.first)
    answered = next_turn_where(block.per_turn("role") != Role.TOOL, first)
    return windows._replace(first=np.where(first > windows.lead, np.minimum(answered, windows.target), first))


def is_emptied(windows: Windows) -> Flags:
    """Flags the windows in which dropping old turns left nothing to continue from."""
    emptied: Flags = (windows.first > windows.lead) & (windows.first == windows.target)
    return emptied


def next_turn_where(flags: Flags, turns: Ints) -> Ints:
    """For each of these turns, the first flagged one from there on, or else the number of all turns."""
    if flags.all():
        return turns
    flagged = np.append(np.flatnonzero(flags), len(flags))
    return flagged[np.searchsorted(flagged, turns)]
