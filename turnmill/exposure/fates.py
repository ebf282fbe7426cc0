"""What became of the episode that ends in a turn, in the words that lookups use."""

from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from turnmill.episodes.block import Fate
from turnmill.exposure.shown import Shown


class Status(StrEnum):
    SHOWN = "shown"
    NOT_REACHED = "not_reached"
    NEVER_REACHED = "never_reached"
    ADDED_LATER = "added_later"
    HELD_OUT = "held_out"
    CONTEXT = "context"
    ECHO = "echo"
    TOO_LONG = "too_long"
    REFUSED = "refused"
    OVER_BUDGET = "over_budget"
    CAPPED = "capped"
    LEAK = "leak"
    DUPLICATE = "duplicate"
    REMOVED = "removed"
    REJECTED = "rejected"


REASONS = {
    Status.SHOWN: "shown",
    Status.NOT_REACHED: "not reached yet",
    Status.NEVER_REACHED: "not reached by the end of the plan",
    Status.ADDED_LATER: "added after this plan",
    Status.HELD_OUT: "held out for validation",
    Status.CONTEXT: "context only",
    Status.ECHO: "equal to its context",
    Status.TOO_LONG: "too long",
    Status.REFUSED: "refused by the chat template",
    Status.OVER_BUDGET: "over budget (max_conversations)",
    Status.CAPPED: "capped (max_per_continuation)",
    Status.LEAK: "held out, then dropped as a leak",
    Status.DUPLICATE: "a duplicate",
    Status.REMOVED: "filtered out",
    Status.REJECTED: "rejected",
}

STATUSES = list(Status)
_CODES = {status: code for code, status in enumerate(STATUSES)}
# A kept episode is held out, unless the plan says more.
_OF_FATE = np.array(
    [_CODES[Status.HELD_OUT if fate == Fate.KEPT else Status[fate.name]] for fate in Fate], np.int8
)


def statuses(shown: Shown) -> NDArray[np.int8]:
    """For each turn, an index into STATUSES."""
    codes, plan = _OF_FATE.take(shown.block.per_turn("fate")), shown.plan
    trained = np.where(shown.times > 0, _CODES[Status.SHOWN], _CODES[Status.NEVER_REACHED])
    trained[shown.ids >= plan.episodes] = _CODES[Status.ADDED_LATER]
    waiting = np.flatnonzero(trained == _CODES[Status.NEVER_REACHED])
    trained[waiting[plan.times(shown.ids[waiting], plan.total_steps) > 0]] = _CODES[Status.NOT_REACHED]
    codes[shown.rows] = trained
    return codes
