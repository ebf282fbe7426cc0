"""A block's episodes in tokens: each with a window that fits, or with the reason why it has none."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from turnmill.config import EpisodeSettings
from turnmill.core.arrays import Ints, values
from turnmill.core.blocks import Conversations
from turnmill.core.errors import TurnmillError
from turnmill.episodes.tokens.encoding import BlockEncoder
from turnmill.episodes.tokens.messages import ChatEpisodes, TextEpisodes, Window
from turnmill.episodes.tokens.search import BYTES_A_TOKEN, Search
from turnmill.episodes.tokens.splitting import listed_windows
from turnmill.episodes.tokens.template import SHORTEST, Refused
from turnmill.episodes.windows import Windows, is_emptied

# Each block holds this many of its episodes to the encoder, and its longest.
_SAMPLE = 24


class Fitted(NamedTuple):
    windows: Windows
    encoded: pa.Table  # with the columns of ENCODED, for the episodes that have tokens
    too_long: dict[int, str]  # the causes, by episode
    refusals: dict[int, str]


def fit_windows(
    block: Conversations, texts: pa.Array, windows: Windows, settings: EpisodeSettings, committed: Windows
) -> Fitted:
    """Tokenize the episodes, and drop their oldest turns where they have more than `max_tokens`.

    `committed` are those that earlier commits made of the same conversations. They decide where windows jump.
    """
    encoder, limit = BlockEncoder(block, texts, settings), settings.max_tokens or math.inf
    owner, is_open = block.owner[windows.target], ~is_emptied(windows)

    # Most conversations fit whole, so those that look as if they might are encoded without a search.
    is_searched = np.zeros(len(block), np.bool_)
    is_searched[owner[encoder.bytes_of(windows) > 1.5 * BYTES_A_TOKEN * limit]] = True
    whole = encoder.encode(windows, np.flatnonzero(is_open & ~is_searched[owner]))
    whole_owner = owner[values(whole["episode"])]
    is_searched[whole_owner[values(whole["tokens"]) > limit]] = True
    if settings.max_tokens or settings.max_context_turns:
        # A shorter window may do for an episode that the template cannot show whole.
        is_searched[block.owner[[target for *_, target in encoder.splitter.refusals]]] = True
    encoded, too_long = whole, dict[int, str]()

    if len(searched := np.flatnonzero(is_open & is_searched[owner])):
        earlier = committed.take(is_searched[block.owner[committed.target]] & ~is_emptied(committed))
        first, tokens = _search(Search(block, encoder, settings), windows.take(searched), earlier, settings)
        windows = windows._replace(first=windows.first.copy())
        windows.first[searched] = first
        over = searched[tokens > limit]
        causes = _why_too_long(encoder.splitter.episodes, texts, windows.take(over), limit)
        too_long = dict(zip(over.tolist(), causes, strict=True))
        shortened = encoder.encode(windows, searched[(tokens > 0) & (tokens <= limit)])
        encoded = pa.concat_tables([whole.filter(~is_searched[whole_owner]), shortened]).sort_by("episode")

    is_open[[*too_long]] = is_open[values(encoded["episode"])] = False
    _check_sample(encoder, windows, encoded, settings)
    refused = np.flatnonzero(is_open)
    reasons = (encoder.splitter.refusals[window] for window in listed_windows(windows.take(refused)))
    return Fitted(windows, encoded, too_long, dict(zip(refused.tolist(), reasons, strict=True)))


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


def _why_too_long(
    episodes: ChatEpisodes | TextEpisodes, texts: pa.Array, windows: Windows, limit: float
) -> Iterator[str]:
    """Names each one's largest part. The words before the first colon are one of a few fixed phrases."""

    def count(start: int, stop: int) -> int:
        text = episodes.encoder.escaper.escape("\n".join(texts[start:stop].to_pylist()))
        return len(episodes.encoder.ids([text], special=False)[0])

    def opening(window: Window) -> tuple[int, str]:
        start, lead, _, _ = window
        if isinstance(episodes, ChatEpisodes):
            messages, tools = episodes.chat(window)
            given = ["the system prompt"] * (lead > start) + ["the tool definitions"] * bool(tools)
            with suppress(Refused):
                tokenized = episodes.encoder.tokenize_chat([*messages[: lead - start], *SHORTEST], tools)
                return tokenized.start, " and ".join(given) or "the template's own text"
        return count(start, lead), "the system prompt"

    for _, (*own,) in groupby(listed_windows(windows), lambda window: window[0]):
        shared = opening(own[0])  # by all the episodes of a conversation
        for _, _, first, target in own:
            before = count(first, target), "the turn before the continuation"
            tokens, part = max(shared, before, (count(target, target + 1), "the continuation"))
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
