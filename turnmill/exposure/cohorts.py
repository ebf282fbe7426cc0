"""Groups of episodes that a plan expects to show equally often: one source's, of one age."""

from typing import NamedTuple

import numpy as np

from turnmill.arrays import Ints
from turnmill.planning import Plan


class Cohorts(NamedTuple):
    starts: Ints  # of the runs of episode ids
    of_run: Ints
    examples: Ints  # an episode of each cohort

    @classmethod
    def of(cls, plan: Plan) -> "Cohorts":
        bounds = {0, *(segment.episodes for segment in plan.segments)}
        bounds |= {
            start for segment in plan.segments for share in segment.shares for start, _ in share.ranges
        }
        starts = np.array(sorted(bounds - {plan.episodes}))
        ends = [*(segment.first_step for segment in plan.segments[1:]), plan.total_steps]
        histories = np.column_stack([plan.sightings(starts, step) for step in ends])
        _, first, of_run = np.unique(histories, axis=0, return_index=True, return_inverse=True)
        return cls(starts, of_run.ravel(), starts[first])

    def of_episodes(self, ids: Ints) -> Ints:
        return self.of_run[np.searchsorted(self.starts, ids, "right") - 1]
