"""Holding a block's episodes to `max_tokens`: each gets a window that fits, or the reason why it has none.

Tokens do not add up across turns, so whole windows are counted. A search for a window is a generator, which
yields the windows that it wants counted and is sent their counts. That lets a block's searches share a call.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.config import EpisodeSettings
from turnmill.core.arrays import Ints, changes, offsets_of, run_offsets, values
from turnmill.core.blocks import Conversations, Role
from turnmill.core.errors import TurnmillError
from turnmill.episodes.tokens.encoding import BlockEncoder
from turnmill.episodes.tokens.messages import Window, listed_windows
from turnmill.episodes.tokens.template import SHORTEST, Refused
from turnmill.episodes.windows import Windows, is_emptied, whole_windows

BYTES_A_TOKEN = 4.0  # shapes only the first guess at a window

# Each block checks at most this many of its episodes, and its longest.
_SAMPLE = 8
# Those that are rendered whole for that, and those that the encoder tokenizes too, have at most this share of
# the block's bytes. So the check costs the same however the input is cut up, but for a few KB in each block.
_RENDERED_SHARE, _TOKENIZED_SHARE, _LEAST_CHECKED_BYTES = 1 / 256, 1 / 2048, 2 << 10
# Of the episodes that are far too long, one is counted each time a conversation has grown by this factor.
_GROWTH = 1.05


class Found(NamedTuple):
    """The window that a search ended at. It has no `tokens` if the template refuses it."""

    first: int
    tokens: int
    prompt: int  # the tokens before its continuation


# What a search yields, what it is sent, and one `Found` for each of its episodes.
Searching = Generator[list[Window], list[tuple[int, int]], list[Found]]


class Search:
    """Finds windows that the template takes and, with `overflow: window`, that fit `max_tokens`."""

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
        counts: dict[Window, tuple[int, int]] = {}
        while asking:
            wanted = [window for _, windows in asking.values() for window in windows if window not in counts]
            counts.update(zip(wanted, self._encoder.count(Windows(*np.array(wanted).T)), strict=True))
            for number, (search, windows) in list(asking.items()):
                try:
                    while all(window in counts for window in windows):
                        windows = search.send([counts[window] for window in windows])
                    asking[number] = search, windows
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
        room = self._limit * BYTES_A_TOKEN / 2  # about the bytes of the turns after `first` that fit
        while len(found) < len(windows):
            ahead = list(self._ahead(windows, len(found), first, room))
            for window, (tokens, prompt) in zip(ahead, (yield ahead), strict=True):
                if 0 < tokens <= self._limit:
                    found.append(Found(window[2], tokens, prompt))
                    continue
                found += yield from (self._jump(window) if tokens else self.longest(window))
                if 0 < found[-1].tokens <= self._limit:
                    first, room = found[-1].first, self._before[window[3] + 1] - self._before[window[2]]
                    break
        return found

    def _in_turn(self, window: Window) -> list[int]:
        """The turns at which a chat can go on so that the user speaks first and the two alternate.

        A model is prompted in that way, and many templates take nothing else.
        """
        start, lead, _, _ = window
        return self._from_assistant if lead > start and self._role[lead - 1] == Role.USER else self._from_user

    def _ahead(self, windows: Sequence[Window], done: int, first: int, room: float) -> Iterator[Window]:
        """The next episodes with this start, as far as the first whose turns take more than `room` bytes."""
        for number in range(done, len(windows)):
            start, lead, earliest, target = windows[number]
            yield start, lead, (opener := max(first, earliest)), target
            if self._before[target + 1] - self._before[opener] > room:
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


class Fitted(NamedTuple):
    windows: Windows
    encoded: pa.Table  # with the columns of ENCODED, for the episodes that have tokens
    needed: Ints  # the tokens of each episode that is too long, and 0 for the others
    too_long: dict[int, str]  # the causes, by episode
    refusals: dict[int, str]


def fit_windows(
    block: Conversations, texts: pa.Array, windows: Windows, settings: EpisodeSettings, committed: Windows
) -> Fitted:
    """Tokenize the episodes. One with more than `max_tokens` is dropped or shortened, as `overflow` says.

    `committed` are those that earlier commits made of the same conversations. They decide where windows jump.
    """
    for splices in (True, False):
        encoder = BlockEncoder(block, texts, settings, splices=splices)
        fitted = _fitted(block, texts, encoder, windows, settings, committed)
        if _sample_agrees(encoder, fitted, settings):
            return fitted
    raise TurnmillError(
        f"The quick way of making tokens does not give those of {settings.tokenizer} on this "
        "data. Set episodes.fast_tokens: false, which is slower, and run again."
    )


def _fitted(
    block: Conversations,
    texts: pa.Array,
    encoder: BlockEncoder,
    windows: Windows,
    settings: EpisodeSettings,
    committed: Windows,
) -> Fitted:
    limit = settings.max_tokens or math.inf
    owner, is_open = block.owner[windows.target], ~is_emptied(windows)
    looks_long = is_open & (encoder.bytes_of(windows) > 1.5 * BYTES_A_TOKEN * limit)
    needed, is_searched = np.zeros(len(owner), np.int64), np.zeros(len(block), np.bool_)
    shortens = settings.overflow == "window" and limit < math.inf

    # Most conversations fit whole, so those that look as if they might are encoded without a search.
    if shortens:
        is_searched[owner[looks_long]] = True
    elif looks_long.any():
        needed[looks_long] = _far_too_long(block, texts, encoder, windows.take(looks_long), limit)
    is_counted = is_open & (needed == 0)
    encoded = encoder.encode(windows, np.flatnonzero(is_counted & ~is_searched[owner]), needed)
    if shortens:
        is_searched[owner[needed > 0]] = True
    if shortens or settings.max_context_turns:
        # A shorter window may do for an episode that the template cannot show as it is.
        is_searched[block.owner[[target for *_, target in encoder.splitter.refusals]]] = True

    if len(searched := np.flatnonzero(is_counted & is_searched[owner])):
        earlier = committed.take(is_searched[block.owner[committed.target]] & ~is_emptied(committed))
        first, tokens = _search(Search(block, encoder, settings), windows.take(searched), earlier, settings)
        windows = windows._replace(first=windows.first.copy())
        windows.first[searched], needed[searched] = first, tokens * (tokens > limit)
        shortened = encoder.encode(windows, searched[(tokens > 0) & (tokens <= limit)], needed)
        whole = encoded.filter(~is_searched[owner[values(encoded["episode"])]])
        encoded = _in_order(pa.concat_tables([whole, shortened]))

    over = np.flatnonzero(needed)
    causes = _why_too_long(block, texts, encoder, windows.take(over), limit)
    too_long = dict(zip(over.tolist(), causes, strict=True))
    is_open[over] = is_open[values(encoded["episode"])] = False
    refused = np.flatnonzero(is_open)
    reasons = (encoder.splitter.refusals[window] for window in listed_windows(windows.take(refused)))
    return Fitted(windows, encoded, needed, too_long, dict(zip(refused.tolist(), reasons, strict=True)))


def _in_order(encoded: pa.Table) -> pa.Table:
    """The lines by episode. They come in long runs, which are quicker to slice than to sort."""
    order = np.argsort(values(encoded["episode"]))
    runs = pairwise(run_offsets(changes(order - np.arange(len(order)))))
    return pa.concat_tables(
        [encoded[:0], *(encoded.slice(order[start], stop - start) for start, stop in runs)]
    )


def _search(search: Search, own: Windows, earlier: Windows, settings: EpisodeSettings) -> tuple[Ints, Ints]:
    """The first turn and the tokens of the window at which the search for each of `own` ends."""
    if not settings.pack:
        found = np.array(search.run(map(search.longest, listed_windows(own))))
        return found[:, 0], found[:, 1]
    listed = sorted([*listed_windows(own), *listed_windows(earlier)], key=lambda window: window[-1])
    conversations = groupby(listed, lambda window: window[0])
    found = np.array(search.run(search.jumping(list(windows)) for _, windows in conversations))
    is_own = np.isin([window[-1] for window in listed], own.target)
    return found[is_own, 0], found[is_own, 1]


def _far_too_long(
    block: Conversations, texts: pa.Array, encoder: BlockEncoder, windows: Windows, limit: float
) -> Ints:
    """About the tokens of the episodes whose turns alone are over the limit, and 0 for the others.

    To count each of them would take time that grows with the square of a conversation's length.
    """
    # A template may leave out old reasoning, also where a tag marks it, and writes calls in its own way.
    is_copied = values(pc.and_(block.turns["reasoning"].is_null(), block.turns["calls"].is_null()))
    is_tagged = values(pc.match_substring_regex(texts, r"<\W*\w+\W*>"))
    is_copied = is_copied & ~(is_tagged & (block.per_turn("role") == Role.ASSISTANT))
    lengths = _turn_lengths(texts, encoder, windows) * is_copied
    far = np.flatnonzero(windows.total(lengths) + lengths[windows.target] > _GROWTH * limit)

    sizes = (np.log(encoder.bytes_of(windows.take(far))) / math.log(_GROWTH)).astype(np.int64)
    runs = run_offsets(changes(windows.start[far], sizes))
    counts = np.array([tokens for tokens, _ in encoder.count(windows.take(far[runs[1:] - 1]))], np.int64)
    needed = np.zeros(len(windows.target), np.int64)
    needed[far] = np.repeat(counts * (counts > limit), np.diff(runs))
    return needed


def _turn_lengths(texts: pa.Array, encoder: BlockEncoder, windows: Windows) -> Ints:
    """The tokens of each turn on its own, if it is in one of these windows. Other turns have 0."""
    chosen = windows.covered(len(texts))
    lengths = np.zeros(len(chosen), np.int64)
    lengths[chosen] = encoder.splitter.lengths(texts.filter(chosen))
    return lengths


def _why_too_long(
    block: Conversations, texts: pa.Array, encoder: BlockEncoder, windows: Windows, limit: float
) -> Iterator[str]:
    """A cause for each episode, which names its largest part.

    The words before the first colon are one of a few fixed phrases.
    """
    if not len(windows.target):
        return
    splitter, before = encoder.splitter, offsets_of(_turn_lengths(texts, encoder, windows))
    prompts_end = whole_windows(block, windows.target).lead.tolist()

    offered, known = splitter.messages.offered, dict[tuple[str, ...], tuple[int, str]]()

    def opening(start: int, stop: int) -> tuple[int, str]:
        if splitter.messages.is_chat:
            messages, tools = splitter.messages.chat((start, stop, stop, stop))
            given = ["the system prompt"] * (stop > start) + ["the tool definitions"] * (tools >= 0)
            with suppress(Refused):
                tokenized = splitter.tokenize([*messages[: stop - start], *SHORTEST], tools)
                return tokenized.start, " and ".join(given) or "the template's own text"
        return before[stop] - before[start], "the system prompt"

    @cache
    def shared_opening(start: int, stop: int) -> tuple[int, str]:
        if (key := (offered[start], *texts[start:stop].to_pylist())) not in known:
            known[key] = opening(start, stop)
        return known[key]

    for (start, lead, first, target), prompt_end in zip(listed_windows(windows), prompts_end, strict=True):
        turns = "turn" if target - first == 1 else "turns"
        tokens, part = max(
            shared_opening(start, prompt_end),
            (before[lead] - before[prompt_end], "the first user turn"),
            (before[target] - before[first], f"the {turns} before the continuation"),
            (before[target + 1] - before[target], "the continuation"),
        )
        yield f"{part}: {tokens:,} tokens, where max_tokens is {limit:,} for the whole episode"


def _sample_agrees(encoder: BlockEncoder, fitted: Fitted, settings: EpisodeSettings) -> bool:
    """Whether some episodes have the same tokens without the shortcuts. If not, others are wrong too."""
    encoded, splitter = fitted.encoded, encoder.splitter
    if splitter.is_slow or not len(encoded):
        return True
    episodes, tokens, loss = (values(column) for column in encoded.columns[:3])
    lines = np.unique([*range(0, len(encoded), len(encoded) // _SAMPLE + 1), tokens.argmax()])
    lines = lines[np.argsort(tokens[lines], kind="stable")]
    windows = fitted.windows.take(episodes[lines])
    spent = offsets_of(encoder.bytes_of(windows))[:-1] - _LEAST_CHECKED_BYTES
    shares = spent / encoder.bytes_before[-1]
    for line, window, share in zip(lines, listed_windows(windows), shares, strict=True):
        if share > _RENDERED_SHARE and line != lines[-1]:
            continue
        try:
            chat = splitter.messages.chat(window)
            ids, start, omission = splitter.tokenize(*chat, plainly=share < _TOKENIZED_SHARE)
        except Refused:
            return False
        counts_agree = (len(ids), len(ids) - start, omission) == (tokens[line], loss[line], None)
        if not counts_agree or (settings.pack and _stored_ids(encoded, line) != ids):
            return False
    return True


def _stored_ids(encoded: pa.Table, line: int) -> list[int]:
    """All the tokens of a line of ENCODED, with those that it borrows from the lines before it."""
    tokens = values(encoded["tokens"])
    ids = np.zeros(missing := tokens[line], np.int32)
    while missing:
        own = values(encoded["token_ids"][line].values)
        if (borrowed := tokens[line] - len(own)) < missing:
            ids[borrowed:missing], missing = own[: missing - borrowed], borrowed
        line -= 1
    return list(ids.tolist())
