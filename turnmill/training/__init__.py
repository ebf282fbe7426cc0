"""Reading a dataset as its plan orders it. Only `pytorch`, `trainer` and `sft` import torch."""

from turnmill.training.dataset import Batches, Dataset, open_dataset
from turnmill.training.steps import State

__all__ = ["Batches", "Dataset", "State", "open_dataset"]
