"""Turnmill turns conversation logs into training data. Importing it does not import Beam."""

from turnmill.episodes.columns import episode_table
from turnmill.errors import TurnmillError
from turnmill.planning import EpochShuffledSampler

__all__ = ["EpochShuffledSampler", "TurnmillError", "episode_table"]
