"""Planned batches for a plain list of ids."""

import operator
from collections.abc import Sequence
from typing import Protocol, TypeVar

from turnmill.core.errors import UsageError
from turnmill.planning.passes import pass_of
from turnmill.planning.segment import Segment

Id = TypeVar("Id")
Id_co = TypeVar("Id_co", covariant=True)


class Loader(Protocol[Id_co]):
    """What the sampler needs of gepa's `DataLoader`."""

    def all_ids(self) -> Sequence[Id_co]: ...


class EpochShuffledSampler:
    """Shuffles a list afresh for every pass, and fills a pass's last batch with the ids shown least.

    The order is that of a plan with the same seed, batch size and number of episodes, and has no last step.
    """

    def __init__(self, batch_size: int, seed: int = 0) -> None:
        if batch_size < 1:
            raise UsageError(f"batch_size is {batch_size}. It must be at least 1.")
        self.batch_size = operator.index(batch_size)
        self.seed = operator.index(seed)
        self._next_step: int | None = None

    def next_batch_ids(self, all_ids: Sequence[Id], step: int) -> list[Id]:
        """The batch of `step`. Earlier calls do not affect it; a list of another size has another order."""
        if len(all_ids) == 0:
            raise UsageError("The list of ids is empty. A batch needs at least one.")
        if step < 0:
            raise UsageError(f"The step is {step}. Steps count from 0.")
        segment = Segment(0, len(all_ids), self.batch_size, epochs=1, passes_per_epoch=1, seed=self.seed)
        number, steps = divmod(operator.index(step), segment.steps_per_pass)
        rows = pass_of(segment, number).places(steps * self.batch_size, (steps + 1) * self.batch_size)
        return [all_ids[row] for row in rows.tolist()]

    def next_minibatch_ids(self, loader: Loader[Id], state: object) -> list[Id]:
        """gepa's `batch_sampler` protocol: each call gives the next step, even within one iteration.

        The first call starts after the minibatches that `state` records, so a resumed run repeats none.
        """
        step = _minibatches_in(state) if self._next_step is None else self._next_step
        batch = self.next_batch_ids(loader.all_ids(), step)
        self._next_step = step + 1
        return batch


def _minibatches_in(state: object) -> int:
    # An iteration takes one minibatch for each task, and none if it merges. Versions of gepa that run a
    # single task record only its parent.
    trace = getattr(state, "full_program_trace", ())
    return sum(entry.get("n_tasks", "selected_program_candidate" in entry) for entry in trace)
