"""Planned batches for a plain list of ids."""

import operator
from collections.abc import Sequence
from typing import Any, TypeVar

from turnmill.errors import UsageError
from turnmill.planning.passes import pass_of
from turnmill.planning.segment import Segment

Id = TypeVar("Id")


class EpochShuffledSampler:
    """Shuffles a list afresh for every pass, and fills a pass's last batch with the ids shown least.

    The order is that of a plan with the same seed, batch size and number of episodes, and has no last step.
    """

    def __init__(self, batch_size: int, seed: int = 0) -> None:
        if batch_size < 1:
            raise UsageError(f"batch_size is {batch_size}. It must be at least 1.")
        self.batch_size = operator.index(batch_size)
        self.seed = operator.index(seed)
        self._next_step = 0

    def next_batch_ids(self, all_ids: Sequence[Id], step: int) -> list[Id]:
        """The batch of `step`. Earlier calls do not affect it; a list of another size has another order."""
        if len(all_ids) == 0:
            raise UsageError("The list of ids is empty. A batch needs at least one.")
        if step < 0:
            raise UsageError(f"The step is {step}. Steps count from 0.")
        segment = Segment(0, len(all_ids), self.batch_size, epochs=1, passes_per_epoch=1, seed=self.seed)
        number, steps = divmod(operator.index(step), segment.steps_per_pass)
        rows = pass_of(segment, number).episode_ids(steps * self.batch_size, (steps + 1) * self.batch_size)
        return [all_ids[row] for row in rows.tolist()]

    def next_minibatch_ids(self, loader: Any, state: Any) -> list[Any]:
        step = max(self._next_step, state.i)
        self._next_step = step + 1
        return self.next_batch_ids(loader.all_ids(), step)
