"""Finding the windows that fit `max_tokens`.

Tokens do not add up across turns, so whole windows are counted. A search is a generator, which yields the
windows that it wants counted and is sent their counts. That lets a block's searches share each call.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from turnmill.config import EpisodeSettings
from turnmill.core.blocks import Conversations, Role
from turnmill.episodes.tokens.encoding import BlockEncoder
from turnmill.episodes.tokens.messages import Window
from turnmill.episodes.windows import Windows

BYTES_A_TOKEN = 4.0  # shapes only the first guess at a window


class Found(NamedTuple):
    """The window that a search ended at. It has no `tokens` if the template refuses it."""

    first: int
    tokens: int
    prompt: int  # the tokens before its continuation


# What a search yields, what it is sent, and one `Found` for each of its episodes.
Searching = Generator[list[Window], list[tuple[int, int]], list[Found]]


class Search:
    def __init__(self, block: Conversations, encoder: BlockEncoder, settings: EpisodeSettings) -> None:
        role = block.per_turn("role")
        self._encoder, self._role = encoder, role
        self._limit = (settings.overflow == "window" and settings.max_tokens) or math.inf
        self._before: list[int] = encoder.bytes_before.tolist()
        self._not_results: list[int] = np.flatnonzero(role != Role.TOOL).tolist()
        self._from_user: list[int] = np.flatnonzero(role == Role.USER).tolist()
        self._from_assistant: list[int] = np.flatnonzero(role == Role.ASSISTANT).tolist()
        self._is_chat = settings.format == "chat"

    def run(self, searches: Iterable[Searching]) -> list[Found]:
        """What the searches find, end to end."""
        asking = {number: (each, next(each)) for number, each in enumerate(searches)}
        found: list[list[Found]] = [[] for _ in asking]
        while asking:
            wanted = np.array([window for _, windows in asking.values() for window in windows])
            counts = self._encoder.count(Windows(*wanted.T))
            for number, (search, windows) in list(asking.items()):
                try:
                    asking[number] = search, search.send(list(islice(counts, len(windows))))
                except StopIteration as stop:
                    found[number] = stop.value
                    del asking[number]
        return [each for some in found for each in some]

    def longest(self, window: Window) -> Searching:
        """Drop the episode's oldest turns until it fits."""
        _, lead, first, _ = window
        [found] = yield from self._among(self._not_results, window, stops_if_refused=True)
        if found.tokens or (first == lead and self._limit == math.inf):
            return [found]
        return (yield from self._among(self._in_turn(window), window, stops_if_refused=False))

    def jumping(self, windows: Sequence[Window]) -> Searching:
        """Windows for a conversation's episodes, which keep one start for as long as they fit, and so fold.

        Then the start jumps ahead, to leave about half the limit of context.
        """
        first, found = 0, list[Found]()
        while len(found) < len(windows):
            ahead = list(self._ahead(windows, len(found), first))
            for window, (tokens, prompt) in zip(ahead, (yield ahead), strict=True):
                if 0 < tokens <= self._limit:
                    found.append(Found(window[2], tokens, prompt))
                    continue
                found += yield from (self._jump(window) if tokens else self.longest(window))
                if 0 < found[-1].tokens <= self._limit:
                    first = found[-1].first
                    break
        return found

    def _in_turn(self, window: Window) -> list[int]:
        """The turns at which a chat can go on so that the user speaks first and the two alternate.

        A model is prompted in that way, and many templates take nothing else.
        """
        start, lead, _, _ = window
        return self._from_assistant if lead > start and self._role[lead - 1] == Role.USER else self._from_user

    def _ahead(self, windows: Sequence[Window], done: int, first: int) -> Iterator[Window]:
        """The next episodes with this start, as far as they may fit."""
        for number in range(done, len(windows)):
            start, lead, earliest, target = windows[number]
            yield start, lead, (opener := max(first, earliest)), target
            if self._before[target] - self._before[opener] > self._limit * BYTES_A_TOKEN:
                return

    def _jump(self, window: Window) -> Searching:
        start, lead, _, target = window
        [longest] = yield from self.longest(window)
        if not 0 < longest.tokens <= self._limit:
            return [longest]
        before, share = self._before, min(self._limit / 2 / longest.prompt, 1)
        latest = before[target] - share * (before[target] - before[longest.first])
        openers = self._in_turn(window) if self._is_chat else self._not_results
        place = bisect_right(openers, latest, key=before.__getitem__) - 1
        if place < 0 or openers[place] <= longest.first:
            return [longest]
        [(tokens, prompt)] = yield [(start, lead, openers[place], target)]
        return [Found(openers[place], tokens, prompt) if 0 < tokens <= self._limit else longest]

    def _among(self, openers: Sequence[int], window: Window, *, stops_if_refused: bool) -> Searching:
        """Narrow down the windows that begin where this one does, or at a later one of `openers`."""
        (start, lead, first, target), before = window, self._before
        # The candidates that are left are low to high - 1. The one before any opener stands for `first`.
        lowest = low = bisect_right(openers, first) - 1
        high = max(bisect_left(openers, target), low + 1)
        fixed = before[lead] - before[start] + before[target + 1]
        budget, fitting = self._limit * BYTES_A_TOKEN, None
        while low < high:
            if fixed - before[first] <= budget:
                probe = low
            else:
                probe = bisect_left(openers, fixed - budget, lowest + 1, high, key=before.__getitem__)
                probe = min(max(probe, low), high - 1)
            opener = first if probe == lowest else openers[probe]
            [(tokens, prompt)] = yield [(start, lead, opener, target)]
            tried = Found(opener, tokens, prompt)
            if not tokens:
                if stops_if_refused:
                    return [tried]
                # Past the first candidate, halve what is left: a template may refuse every window.
                low = probe + 1 if probe == lowest else max(probe + 1, (probe + high) // 2)
                continue
            if tokens <= self._limit:
                high, fitting = probe, tried
            else:
                low = probe + 1
            budget = self._limit * (fixed - before[opener]) / tokens
        return [fitting or tried]
