"""Reading a dataset as its plan orders it. `open_dataset` and the exports need no torch."""

from turnmill.training.dataset import Batches, Dataset, State, open_dataset

__all__ = ["Batches", "Dataset", "State", "open_dataset"]
