"""OpenAssistant's trees, in which the replies to one message are ranked from 0."""

import math
from contextlib import suppress
from typing import Any

from turnmill.reading.values import as_key, at, path_to


def rank_of(message: dict[str, Any]) -> float:
    """A reply that nobody ranked comes last."""
    with suppress(ValueError):
        if not math.isnan(rank := float(as_key(at(message, path_to("rank", [message]))) or "nan")):
            return rank
    return math.inf
