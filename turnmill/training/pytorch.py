"""Datasets and a batch sampler for PyTorch's DataLoader."""

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from torch import distributed
from torch.utils.data import DataLoader, Sampler
from torch.utils.data import Dataset as TorchDataset

from turnmill.core.errors import TurnmillError, UsageError
from turnmill.training.dataset import Dataset

Example = dict[str, Any]  # an episode, or the tokens of a packed row


class EpisodeDataset(TorchDataset):
    """Episodes as dicts, indexed by `episode_id`."""

    def __init__(self, data: Dataset, split: str = "train") -> None:
        self._data, self._split = data, split

    def __len__(self) -> int:
        return self._data.count(self._split)

    def __getitem__(self, episode_id: int) -> Example:
        return self.__getitems__([episode_id])[0]

    def __getitems__(self, episode_ids: Sequence[int]) -> list[Example]:
        return list(self._data.episodes(episode_ids, self._split).to_pylist())


class RowDataset(TorchDataset):
    """The tokens of a packed dataset's rows as dicts, indexed by the step that shows one and its number."""

    def __init__(self, data: Dataset) -> None:
        self._data = data

    def __len__(self) -> int:
        return self._data.plan.row_stop

    def __getitem__(self, key: tuple[int, int]) -> Example:
        return self.__getitems__([key])[0]

    def __getitems__(self, keys: Sequence[tuple[int, int]]) -> list[Example]:
        return [
            row
            for step, own in groupby(keys, key=itemgetter(0))
            for row in self._data.packed_examples([number for _, number in own], step=step)
        ]


def training_set(data: Dataset) -> TorchDataset:
    """What a `PlannedBatchSampler` indexes."""
    return RowDataset(data) if data.settings.pack else EpisodeDataset(data)


class PlannedBatchSampler(Sampler):
    """One rank's episode ids at each step, from `start` or the saved state to the end of the last epoch.

    For a packed dataset it gives the keys of `RowDataset`.
    A step comes as `accumulation` batches. The rank and the world size default to those of
    `torch.distributed`, and then every rank must make its sampler, so that they can compare their plans.
    """

    def __init__(
        self,
        data: Dataset,
        *,
        start: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        accumulation: int = 1,
    ) -> None:
        self._plan, self._steps, self._accumulation = data.plan, data.steps(start), accumulation
        if rank is None and world_size is None:
            rank, world_size = _own_place(data.plan_id, self._steps.start)
        if rank is None or world_size is None:
            raise UsageError("Give both rank and world_size, or neither.")
        self._share = rank, world_size
        data.require(self._steps)
        for part, _ in data.plan.spans(self._steps.start, self._steps.stop):
            own = part.segment.rank_size(rank, world_size)
            if accumulation < 1 or own % accumulation:
                raise UsageError(
                    f"A rank's {own} rows a step cannot be cut into {accumulation} equal batches. "
                    "Change the gradient accumulation or the world size."
                )

    def __len__(self) -> int:
        return len(self._steps) * self._accumulation

    def __iter__(self) -> Iterator[list[Any]]:
        for step in self._steps:
            for rows in self._plan.rows(step, *self._share).rows.reshape(self._accumulation, -1).tolist():
                yield [(step, row) for row in rows] if self._plan.table.is_packed else rows


def episode_loader(
    data: Dataset,
    collate_fn: Callable[[list[Example]], Any] = list,
    *,
    start: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    accumulation: int = 1,
    **options: Any,
) -> DataLoader:
    """A DataLoader that follows the plan. `options`, such as `num_workers`, are DataLoader's.

    `collate_fn` is given episodes, or with `pack` the rows of `token_batch`. `TreeCollator` takes either.
    """
    if not options.get("in_order", True):
        raise UsageError("in_order=False would hand out the steps in another order. Leave it out.")
    sampler = PlannedBatchSampler(
        data, start=start, rank=rank, world_size=world_size, accumulation=accumulation
    )
    loader = DataLoader(training_set(data), batch_sampler=sampler, collate_fn=collate_fn, **options)
    # Otherwise `Accelerator.prepare` would shard it a second time, and each rank would skip steps.
    loader._is_accelerate_prepared = True
    return loader


def of_all_ranks(own: Any) -> list[Any]:
    """What each rank passes to this call."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return [own]
    gathered = [None] * distributed.get_world_size()
    distributed.all_gather_object(gathered, own)
    return gathered


def _own_place(plan_id: str, start: int) -> tuple[int, int]:
    if not (distributed.is_available() and distributed.is_initialized()):
        # torchrun sets these, whether or not the script has joined its group yet.
        return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    places = of_all_ranks(f"plan {plan_id} from step {start}")
    if len(set(places)) > 1:
        raise TurnmillError(
            f"The ranks disagree: they follow {' and '.join(sorted(set(places)))}. If the dataset is being "
            "committed to, give every rank the same `plan` or `state` in open_dataset."
        )
    return distributed.get_rank(), len(places)
