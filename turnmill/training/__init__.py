"""Reading a dataset as its plan orders it. Only `pytorch`, `trainer` and `sft` import torch."""

from turnmill.training.dataset import Batches, Dataset, State, open_dataset

__all__ = ["Batches", "Dataset", "State", "open_dataset"]
