"""Episodes as plain Python values, for users' own predicates and sinks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from turnmill.config.code import Function
from turnmill.config.steps import StepRecord
from turnmill.core.errors import UsageError
from turnmill.episodes.block import Episodes
from turnmill.episodes.columns import episode_tables
from turnmill.episodes.erasing import without_filtered_text
from turnmill.episodes.outcomes import RATED_OUT, WANTED, Outcome


def episode_dicts(block: Episodes) -> Iterator[dict[str, Any]]:
    for table in episode_tables(block):
        yield from table.to_pylist()


def final_episode_dicts(block: Episodes) -> Iterator[dict[str, Any]]:
    """`episode_dicts` for a sink, after which nothing could apply a budget or a cap."""
    is_limited = block.settings.max_per_continuation or (block.origin and block.origin.max_conversations)
    if is_limited and not block.is_deduped:
        raise UsageError(
            "max_conversations and max_per_continuation compare all episodes, which DedupeEpisodes does. "
            "Apply it before EpisodeRows."
        )
    return episode_dicts(block)


def filter_step(keep: Function) -> StepRecord:
    return StepRecord(keep.short_name, str(keep))


def filter_episodes(block: Episodes, keep: Function) -> Episodes:
    """It judges duplicates and bad replies too, since they may come back."""
    outcomes, judged = block.per_turn("outcome").copy(), block.has_outcome(*WANTED, *RATED_OUT)
    episodes = episode_dicts(
        block.with_outcomes(judged * np.uint8(Outcome.KEPT), block.turns["duplicate_of"])
    )
    chosen = np.array([*map(bool, map(keep.load(), episodes))], np.bool_)
    outcomes[np.flatnonzero(judged)[~chosen]] = Outcome.REMOVED
    steps = (*block.steps, filter_step(keep))
    return replace(
        without_filtered_text(block.with_outcomes(outcomes, block.turns["duplicate_of"])), steps=steps
    )
