"""Turnmill turns conversation logs into training data. Importing it does not import Beam."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from turnmill.core.errors import TurnmillError
    from turnmill.episodes.columns import episode_table
    from turnmill.exposure.api import Exposure
    from turnmill.planning import EpochShuffledSampler
    from turnmill.training import Dataset, open_dataset

__all__ = ["Dataset", "EpochShuffledSampler", "Exposure", "TurnmillError", "episode_table", "open_dataset"]

# Each is imported when it is first used, so that the command can prepare its process before Arrow loads.
_HOMES = {
    "Dataset": "training",
    "EpochShuffledSampler": "planning",
    "Exposure": "exposure.api",
    "TurnmillError": "core.errors",
    "episode_table": "episodes.columns",
    "open_dataset": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'turnmill' has no attribute {name!r}")
    return getattr(import_module(f"turnmill.{_HOMES[name]}"), name)
