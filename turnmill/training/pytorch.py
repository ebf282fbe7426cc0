"""What a DataLoader needs to follow a plan: datasets, a batch sampler, and the trainers' collator."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, repeat
from operator import itemgetter
from typing import Any, NamedTuple

from torch import distributed
from torch.utils.data import DataLoader, Sampler
from torch.utils.data import Dataset as TorchDataset

from turnmill.core.errors import TurnmillError, UsageError
from turnmill.episodes.tokenizer import Encoder
from turnmill.training.dataset import Dataset, encoded_rows
from turnmill.training.model_inputs import collate_rows

Example = dict[str, Any]  # an episode, or the tokens of a packed row

ROWS = "turnmill_rows"  # the key under which a batch of the dataset carries its `_DeviceRows`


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


class FromStepZero(Sampler):
    """Gives empty batches for a resumed trainer to skip, and then the plan's from the saved step."""

    def __init__(self, sampler: PlannedBatchSampler, skipped: int) -> None:
        self._sampler, self._skipped = sampler, skipped

    def __len__(self) -> int:
        return self._skipped + len(self._sampler)

    def __iter__(self) -> Iterator[list[Any]]:
        return chain(repeat([], self._skipped), self._sampler)


class _OwnRow(NamedTuple):
    """A packed row or an episode's tokens. From a dict, a trainer may remove what it takes for unused."""

    row: Example


@dataclass
class _DeviceRows:
    """Loaders pass this on as it is, where they would search a list for tensors."""

    rows: list[Example]


class BatchCollator:
    """A planned trainer's collator. Its batches keep their rows, to be fed as the model allows."""

    def __init__(self, pad: Callable[[list[Any]], Any], encoder: Encoder, is_packed: bool) -> None:
        self._pad, self._encoder, self._is_packed = pad, encoder, is_packed

    def __call__(self, examples: list[Any]) -> Any:
        """Rows of `validation_sample`, or the examples of an `eval_dataset` that the user passed."""
        is_own = isinstance(examples[0], _OwnRow)
        return self._batch([each.row for each in examples]) if is_own else self._pad(examples)

    def planned(self, examples: list[Example]) -> Any:
        """What `training_set` gives."""
        return self._batch(examples if self._is_packed else encoded_rows(self._encoder, examples))

    def _batch(self, rows: list[Example]) -> Any:
        # The trainer counts labels and tokens in these tensors, whichever way the rows are then fed.
        if self._is_packed:
            tensors = collate_rows(rows)
        else:
            tensors = self._pad([{name: row[name] for name in ("input_ids", "labels")} for row in rows])
        return {**tensors, ROWS: _DeviceRows(rows)}


def validation_sample(data: Dataset, encoder: Encoder) -> list[Any]:
    """What one evaluation runs on."""
    if data.settings.pack:
        rows = data.packed_examples(data.validation_rows(), "validation")
    else:
        rows = encoded_rows(encoder, data.episodes(data.validation_ids(), "validation").to_pylist())
    return [*map(_OwnRow, rows)]
