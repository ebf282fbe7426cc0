"""Making episodes of turns, filtering them, and giving them to a user's own sink."""

from typing import Any

import apache_beam as beam

from turnmill.cleaning.steps.python import FilterStep
from turnmill.config import EpisodeSettings, SplitSettings
from turnmill.config.code import Function
from turnmill.core.blocks import Conversations
from turnmill.core.errors import UsageError
from turnmill.episodes.accumulate import accumulate_episodes
from turnmill.episodes.block import Episodes
from turnmill.episodes.filters import filter_episodes, filter_step, final_episode_dicts
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.tokenizer import with_tokenizer_pinned
from turnmill.transforms._common import flat_map, map_each, record_metrics
from turnmill.transforms._upstream import (
    Upstream,
    as_plain_values,
    conversation_blocks,
    episode_blocks,
    is_dataset,
)
from turnmill.transforms.dedupe import LoadNewBlocks
from turnmill.transforms.steps import Predicate, as_function


class AccumulateEpisodes(beam.PTransform):
    """Makes an episode of each target turn and its context, and gives each conversation a split.

    In: `Conversations` blocks, bounded or not. Out: `Episodes` blocks, whose `turnmill.episode_table` is a
    row for each episode. The keywords are the config's `episodes` settings, and `split` its split settings.

    Metrics: conversations, conversations_used, short, empty_side, no_target, episodes, echo, too_long.
    """

    def __init__(self, *, split: SplitSettings | dict[str, Any] | None = None, **settings: Any) -> None:
        super().__init__()
        self._settings = EpisodeSettings.parse(settings, "AccumulateEpisodes")
        self._split = SplitSettings.parse(split or {}, "AccumulateEpisodes, split")

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        blocks, settings = conversation_blocks(blocks, self), with_tokenizer_pinned(self._settings)
        upstream = Upstream.of(blocks)
        if upstream.transaction:
            settings = settings.with_overflow(upstream.transaction.config.episodes)
        episodes = blocks | "Accumulate" >> map_each(_accumulate, settings, self._split).with_output_types(
            Episodes
        )
        return upstream._replace(episodes=settings, split=self._split).mark(episodes, Episodes)


def _accumulate(block: Conversations, settings: EpisodeSettings, split: SplitSettings) -> Episodes:
    episodes = accumulate_episodes(block, settings, split)
    outcomes = {"episodes": Outcome.KEPT, "echo": Outcome.ECHO, "too_long": Outcome.TOO_LONG}
    record_metrics(episodes.ledger.counts - block.ledger.counts)
    record_metrics({name: episodes.has_outcome(outcome).sum() for name, outcome in outcomes.items()})
    return episodes


class FilterEpisodes(beam.PTransform):
    """Keeps the episodes for which `keep(episode)` is true. A dropped one's turn stays in later contexts.

    In and out: `Episodes` blocks. An episode is a dict of its columns and its `split`.
    Metrics: removed.
    """

    def __init__(self, keep: Predicate | str) -> None:
        super().__init__()
        self._keep = FilterStep.parse({"function": as_function(keep)}, "FilterEpisodes").function

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        blocks = episode_blocks(blocks, self)
        kept = blocks | "Filter" >> map_each(_episodes, self._keep).with_output_types(Episodes)
        return Upstream.of(blocks).with_steps(lambda _: [filter_step(self._keep)]).mark(kept, Episodes)


class EpisodeRows(beam.PTransform):
    """The way out of blocks, to a sink of your own. Out: a dict for each episode.

    In: `Episodes` blocks; or what `DedupeEpisodes(dataset)` gives, of which it takes the new episodes.
    """

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        is_deduped = is_dataset(blocks) and Upstream.of(blocks).transaction
        if not is_deduped and Upstream.of(blocks).rated:
            raise UsageError(
                "These episodes have feedback to meet. Apply JoinFeedback or DedupeEpisodes first."
            )
        blocks = blocks | LoadNewBlocks() if is_deduped else episode_blocks(blocks, self)
        return as_plain_values(blocks | "Unpack" >> flat_map(final_episode_dicts))


def _episodes(block: Episodes, keep: Function) -> Episodes:
    kept = filter_episodes(block, keep)
    record_metrics({"removed": len(block.turns_with(Outcome.KEPT)) - len(kept.turns_with(Outcome.KEPT))})
    return kept
