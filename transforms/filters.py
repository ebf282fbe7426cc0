"""The ways for users' own code to look into blocks."""

from collections.abc import Callable
from typing import Any

import apache_beam as beam

from turnmill.cleaning.steps.python import FilterStep
from turnmill.config.code import Function
from turnmill.episodes.block import Episodes
from turnmill.episodes.filters import filter_episodes, filter_step, final_episode_dicts
from turnmill.episodes.outcomes import Outcome
from turnmill.transforms._common import flat_map, map_each, record_metrics
from turnmill.transforms._inputs import episode_blocks, is_dataset
from turnmill.transforms._upstream import Upstream, as_plain_values
from turnmill.transforms.dedupe import LoadNewBlocks
from turnmill.transforms.steps import ApplySteps, as_function

Predicate = Callable[[dict[str, Any]], object]


class FilterConversations(ApplySteps):
    """Keeps the conversations for which `keep(conversation)` is true, and counts the others.

    In and out: `Conversations` blocks, before `AccumulateEpisodes`. A conversation is a dict of `id`,
    `source`, `kind` and `turns`, and a turn a dict of `speaker`, `role`, `text` and the kept fields.
    Metrics: filtered.
    """

    def __init__(self, keep: Predicate | str) -> None:
        super().__init__([FilterStep.parse({"function": as_function(keep)}, "FilterConversations")])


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
        blocks = blocks | LoadNewBlocks() if is_deduped else episode_blocks(blocks, self)
        return as_plain_values(blocks | "Unpack" >> flat_map(final_episode_dicts))


def _episodes(block: Episodes, keep: Function) -> Episodes:
    kept = filter_episodes(block, keep)
    record_metrics({"removed": len(block.rows(Outcome.KEPT)) - len(kept.rows(Outcome.KEPT))})
    return kept
