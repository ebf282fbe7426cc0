"""Turnmill turns conversation logs into training data. Importing it does not import Beam."""

from turnmill.episodes.columns import episode_table
from turnmill.errors import TurnmillError
from turnmill.exposure.api import Exposure
from turnmill.planning import EpochShuffledSampler
from turnmill.training import Dataset, open_dataset

__all__ = ["Dataset", "EpochShuffledSampler", "Exposure", "TurnmillError", "episode_table", "open_dataset"]
