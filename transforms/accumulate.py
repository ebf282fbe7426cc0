"""Making episodes of turns."""

from typing import Any

import apache_beam as beam

from turnmill.config import EpisodeSettings, SplitSettings
from turnmill.core.blocks import Conversations
from turnmill.episodes.accumulate import accumulate_episodes
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.tokenizer import with_tokenizer_pinned
from turnmill.transforms._common import map_each, record_metrics
from turnmill.transforms._inputs import conversation_blocks
from turnmill.transforms._upstream import Upstream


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
