"""From merged turns to episodes: their contexts, fingerprints and splits."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from turnmill.cleaning.turns import trim_turns, turn_texts
from turnmill.config import EpisodeSettings, SplitSettings
from turnmill.core.arrays import Hashes, Ints, offsets_of, string_offsets, values, whole
from turnmill.core.blocks import RATING, Conversations, Earlier, Turns, table_of, with_columns
from turnmill.core.fingerprints import Sequences, combine, text_digests
from turnmill.core.ledger import REFUSED, TOO_LONG, Count, Reject
from turnmill.episodes.block import EPISODE_SCHEMA, Episodes, tools_of
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.ratings import rated_outcomes
from turnmill.episodes.results import has_unpaired
from turnmill.episodes.targets import choose_split, count_outcomes, find_targets, rejects_of, usable_in_format
from turnmill.episodes.tokens.fitting import fit_windows
from turnmill.episodes.windows import Windows, is_emptied, keeping_request, starting_from, whole_windows

_NO_CONTEXT_LEFT = "max_context_turns: it leaves only tool results, without their calls"


def accumulate_episodes(block: Conversations, settings: EpisodeSettings, split: SplitSettings) -> Episodes:
    """Give each turn that ends an episode its window, fingerprint and first outcome."""
    settings = settings.with_overflow()
    if not isinstance(block, Turns):
        block = trim_turns(block)  # merging was left out, so nothing has trimmed them
    block = usable_in_format(block, settings)
    is_target = find_targets(block, settings)
    targets = np.flatnonzero(is_target)
    texts = turn_texts(block.turns)

    windows, refusals, counted = _windows(block, targets, settings), dict[int, str](), {}
    too_long = dict.fromkeys(np.flatnonzero(is_emptied(windows)).tolist(), _NO_CONTEXT_LEFT)
    if settings.tokenizer:
        committed = _windows(block, _committed_targets(block, settings), settings)
        windows, encoded, needed, over, refusals = fit_windows(block, texts, windows, settings, committed)
        too_long, counted = too_long | over, _per_turn(encoded, targets, len(texts))
        counted["needed"] = _spread(needed, targets, len(texts))

    lines = Sequences.of_lines(texts)
    turns, contexts = lines.turns(), lines.contexts(windows)
    continuations = turns.take(targets, axis=1)
    if settings.format == "chat":
        keys = _chat_keys(block, turns, windows)
    else:
        keys = combine(contexts, continuations)

    outcomes = np.full(len(targets), Outcome.KEPT, np.uint8)
    outcomes[(contexts == continuations).all(axis=0)] = Outcome.ECHO
    if settings.format == "chat":
        outcomes[has_unpaired(block, windows)] = Outcome.UNPAIRED
    outcomes[list(too_long)] = Outcome.TOO_LONG
    outcomes[list(refusals)] = Outcome.REFUSED
    outcomes[(block.per_conversation("earlier") == Earlier.OVER_BUDGET)[block.owner[targets]]] = (
        Outcome.OVER_BUDGET
    )

    counts = count_outcomes(block, is_target)
    if settings.format == "chat":
        counts[Count.CALLS_WITHOUT_TOOLS] = _calls_without_tools(block, targets[outcomes == Outcome.KEPT])

    per_episode = {
        "outcome": outcomes,
        "key": keys[0],
        "check": keys[1],
        "skipped": windows.first - windows.lead,
    }
    if settings.format == "chat" and (is_shortened := windows.first > windows.lead).any():
        per_episode["pinned"] = (windows.lead - whole_windows(block, targets).lead) * is_shortened
    columns = {name: _spread(column, targets, len(texts)) for name, column in per_episode.items()} | counted
    columns |= {"length": np.diff(string_offsets(texts)), "digest": turns[0], "digest_check": turns[1]}
    added = table_of(EPISODE_SCHEMA, columns, len(texts))
    rejects = [
        *_rejects(block, texts, targets, TOO_LONG, too_long),
        *_rejects(block, texts, targets, REFUSED, refusals),
    ]
    episodes = Episodes(
        conversations=with_columns(block.conversations, validation=choose_split(block, turns[0], split)),
        turns=with_columns(block.turns, **{name: added[name] for name in added.column_names}),
        settings=settings,
        split=split,
        **block.about(ledger=block.ledger.plus(counts, rejects)),
    )
    needs_good = bool(block.origin and block.origin.feedback and block.origin.feedback.require)
    if not (needs_good or RATING in block.turns.column_names):
        return episodes
    return episodes.with_outcomes(rated_outcomes(episodes, needs_good))


def _windows(block: Conversations, targets: Ints, settings: EpisodeSettings) -> Windows:
    windows = whole_windows(block, targets)
    if settings.format == "chat":
        windows = keeping_request(block, windows)
    if settings.max_context_turns:
        return starting_from(block, windows, targets - settings.max_context_turns)
    return windows


def _committed_targets(block: Conversations, settings: EpisodeSettings) -> Ints:
    """The turns that end the episodes which earlier commits made."""
    if not (committed := block.per_turn("committed")).any():
        return np.flatnonzero(committed)
    flipped = replace(block, turns=with_columns(block.turns, committed=~committed))
    return np.flatnonzero(find_targets(flipped, settings))


def _calls_without_tools(block: Conversations, targets: Ints) -> int:
    lacks_tools = values(tools_of(block).is_null())[block.owner]
    return int((lacks_tools & values(block.turns["calls"].is_valid()))[targets].sum())


def _per_turn(encoded: pa.Table, targets: Ints, turns: int) -> dict[str, Any]:
    ends = targets[values(encoded["episode"])]
    ids = whole(encoded["token_ids"])
    offsets = offsets_of(_spread(values(ids.value_lengths().fill_null(0)), ends, turns)).astype(np.int32)
    has_none = pa.array(~_spread(values(ids.is_valid()), ends, turns))
    counts = {
        name: _spread(values(encoded[name]), ends, turns) for name in ("tokens", "loss_tokens", "reused")
    }
    return counts | {"token_ids": pa.ListArray.from_arrays(offsets, ids.flatten(), mask=has_none)}


def _chat_keys(block: Conversations, turns: Hashes, windows: Windows) -> Hashes:
    """Fingerprints that also tell apart roles, names, the parts of a message, and the tools on offer."""
    part_lengths = (np.diff(string_offsets(whole(block.turns[name]))) for name in ("reasoning", "text"))
    shape = combine(
        text_digests(block.turns["name"]),
        block.per_turn("role").astype(np.uint64),
        *(lengths.astype(np.uint64) for lengths in part_lengths),
    )
    messages = combine(turns, shape)
    contexts = Sequences(messages, np.arange(len(shape) + 1)).contexts(windows)
    tools = text_digests(tools_of(block))[block.owner[windows.target]]
    return combine(contexts, messages.take(windows.target, axis=1), tools)


def _spread(per_episode: NDArray[Any], targets: Ints, turns: int) -> NDArray[Any]:
    per_turn = np.zeros(turns, per_episode.dtype)
    per_turn[targets] = per_episode
    return per_turn


def _rejects(
    block: Conversations, texts: pa.Array, targets: Ints, reason: str, details: dict[int, str]
) -> list[Reject]:
    episodes = sorted(details)
    quoted = pa.FixedSizeListArray.from_arrays(texts.take(targets[episodes]), 1)
    rejects = rejects_of(block, block.owner[targets[episodes]], reason, "", quoted)
    return [each._replace(detail=details[episode]) for each, episode in zip(rejects, episodes, strict=True)]
