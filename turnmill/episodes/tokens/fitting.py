"""A block's episodes in tokens: each with a window that fits, or with the reason why it has none."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.config import EpisodeSettings
from turnmill.core.arrays import Ints, changes, offsets_of, run_offsets, values
from turnmill.core.blocks import Conversations, Role
from turnmill.core.errors import TurnmillError
from turnmill.episodes.tokens.encoding import BlockEncoder
from turnmill.episodes.tokens.messages import ChatEpisodes
from turnmill.episodes.tokens.search import BYTES_A_TOKEN, Search
from turnmill.episodes.tokens.splitting import listed_windows
from turnmill.episodes.tokens.template import SHORTEST, Refused
from turnmill.episodes.windows import Windows, is_emptied, whole_windows

# Each block holds this many of its episodes to the encoder, and its longest.
_SAMPLE = 24
# Of the episodes that are far too long, one is counted each time a conversation has grown by this factor.
_GROWTH = 1.05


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
    encoder, limit = BlockEncoder(block, texts, settings), settings.max_tokens or math.inf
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
        encoded = pa.concat_tables([whole, shortened]).sort_by("episode")

    over = np.flatnonzero(needed)
    causes = _why_too_long(block, texts, encoder, windows.take(over), limit)
    too_long = dict(zip(over.tolist(), causes, strict=True))
    is_open[over] = is_open[values(encoded["episode"])] = False
    _check_sample(encoder, windows, encoded, settings)
    refused = np.flatnonzero(is_open)
    reasons = (encoder.splitter.refusals[window] for window in listed_windows(windows.take(refused)))
    return Fitted(windows, encoded, needed, too_long, dict(zip(refused.tolist(), reasons, strict=True)))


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
    lengths = _turn_lengths(block, texts, encoder, windows) * is_copied
    far = np.flatnonzero(windows.total(lengths) + lengths[windows.target] > _GROWTH * limit)

    sizes = (np.log(encoder.bytes_of(windows.take(far))) / math.log(_GROWTH)).astype(np.int64)
    runs = run_offsets(changes(windows.start[far], sizes))
    counts = np.array([tokens for tokens, _ in encoder.count(windows.take(far[runs[1:] - 1]))], np.int64)
    needed = np.zeros(len(windows.target), np.int64)
    needed[far] = np.repeat(counts * (counts > limit), np.diff(runs))
    return needed


def _turn_lengths(block: Conversations, texts: pa.Array, encoder: BlockEncoder, windows: Windows) -> Ints:
    """The tokens of each turn on its own, in the conversations of these windows. Other turns have 0."""
    chosen = np.isin(block.owner, block.owner[windows.target])
    lengths = np.zeros(len(chosen), np.int64)
    lengths[chosen] = encoder.splitter.lengths(texts.filter(chosen))
    return lengths


def _why_too_long(
    block: Conversations, texts: pa.Array, encoder: BlockEncoder, windows: Windows, limit: float
) -> Iterator[str]:
    """Names each one's largest part. The words before the first colon are one of a few fixed phrases."""
    if not len(windows.target):
        return
    episodes, before = encoder.splitter.episodes, offsets_of(_turn_lengths(block, texts, encoder, windows))
    prompts_end = whole_windows(block, windows.target).lead.tolist()

    @cache
    def opening(start: int, stop: int) -> tuple[int, str]:
        if isinstance(episodes, ChatEpisodes):
            messages, tools = episodes.chat((start, stop, stop, stop))
            given = ["the system prompt"] * (stop > start) + ["the tool definitions"] * bool(tools)
            with suppress(Refused):
                tokenized = episodes.encoder.tokenize_chat([*messages[: stop - start], *SHORTEST], tools)
                return tokenized.start, " and ".join(given) or "the template's own text"
        return before[stop] - before[start], "the system prompt"

    for (start, lead, first, target), prompt_end in zip(listed_windows(windows), prompts_end, strict=True):
        turns = "turn" if target - first == 1 else "turns"
        tokens, part = max(
            opening(start, prompt_end),
            (before[lead] - before[prompt_end], "the first user turn"),
            (before[target] - before[first], f"the {turns} before the continuation"),
            (before[target + 1] - before[target], "the continuation"),
        )
        yield f"{part}: {tokens:,} tokens, where max_tokens is {limit:,} for the whole episode"


def _check_sample(
    encoder: BlockEncoder, windows: Windows, encoded: pa.Table, settings: EpisodeSettings
) -> None:
    """Stop if the shortcuts give other tokens than the encoder: some outside the sample will be wrong too."""
    if not settings.fast_tokens or not len(encoded):
        return
    episodes, tokens, loss, reused = (values(column) for column in encoded.columns[:4])
    sample = np.unique([*range(0, len(encoded), len(encoded) // _SAMPLE + 1), tokens.argmax()])
    for line, window in zip(sample, listed_windows(windows.take(episodes[sample])), strict=True):
        try:
            ids, start, omission = encoder.splitter.episodes.tokenize(window)
        except Refused:
            ids, start, omission = [], 0, None
        counts_agree = (len(ids), len(ids) - start, omission) == (tokens[line], loss[line], None)
        if not counts_agree or (settings.pack and encoded["token_ids"][line].as_py() != ids[reused[line] :]):
            raise TurnmillError(
                f"The quick way of making tokens does not give those of {settings.tokenizer} on this "
                "data. Set episodes.fast_tokens: false, which is slower, and run again."
            )
