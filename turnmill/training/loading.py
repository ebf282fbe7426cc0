"""What the planned trainers' loaders run: a batch keeps its rows, to be fed as the model allows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any, NamedTuple

from torch.utils.data import Sampler

from turnmill.episodes.tokenizer import IGNORED, Encoder
from turnmill.training.arguments import checked_example
from turnmill.training.dataset import Dataset
from turnmill.training.model_inputs import collate_rows
from turnmill.training.pytorch import Example, PlannedBatchSampler

ROWS = "turnmill_rows"  # the key under which a batch of the dataset carries its `_DeviceRows`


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
    """Rows of the dataset, or the examples of an `eval_dataset` that the user passed."""

    def __init__(self, pad: Callable[[list[Any]], Any]) -> None:
        self._pad = pad

    def __call__(self, examples: list[Any]) -> Any:
        if not isinstance(examples[0], _OwnRow):
            return self._pad(examples)
        rows = [each.row for each in examples]
        # The trainer counts labels and tokens in these tensors, whichever way the rows are then fed.
        if "position_ids" in rows[0]:
            tensors = collate_rows(rows)
        else:
            tensors = self._pad([{name: row[name] for name in ("input_ids", "labels")} for row in rows])
        return {**tensors, ROWS: _DeviceRows(rows)}


class PlanCollator:
    """Packed rows, or with an encoder episodes, from the plan."""

    def __init__(self, encoder: Encoder | None, collate: Callable[[list[Any]], Any]) -> None:
        self._encoder, self._collate = encoder, collate

    def __call__(self, examples: list[Example]) -> Any:
        rows = [_row_of(self._encoder, each) for each in examples] if self._encoder else examples
        return self._collate([*map(_OwnRow, rows)])


def validation_sample(data: Dataset, encoder: Encoder) -> list[Any]:
    """What one evaluation runs on, for a `BatchCollator`."""
    if data.settings.pack:
        return [*map(_OwnRow, data.packed_examples(data.validation_rows(), "validation"))]
    episodes = data.episodes(data.validation_ids(), "validation").to_pylist()
    return [_OwnRow(_row_of(encoder, each)) for each in episodes]


def _row_of(encoder: Encoder, episode: Example) -> Example:
    tokens = checked_example(encoder, episode)
    labels = sum(label != IGNORED for label in tokens["labels"])
    return {
        **tokens,
        "episode_ids": [episode["episode_id"]],
        "loss_tokens": [labels],
        "source": episode["source"],
    }
