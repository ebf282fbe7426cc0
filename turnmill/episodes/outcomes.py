"""What becomes of an episode. The closing table, the report and lookups all take their words from here."""

from enum import IntEnum
from typing import NamedTuple


class Outcome(IntEnum):
    """Of the episode that ends in a turn. Datasets store the numbers. Where two meet, the higher stands."""

    CONTEXT = 0  # the turn ends no episode
    KEPT = 1
    ECHO = 2
    TOO_LONG = 3
    REFUSED = 4
    OVER_BUDGET = 5
    CAPPED = 6
    LEAK = 7
    DUPLICATE = 8
    REMOVED = 9
    NEAR_DUPLICATE = 10
    PROTECTED = 11
    UNPAIRED = 12  # its context has a call without a result, or a result after no reply
    RETIRED = 13  # it has a training id, and earlier plans still show it
    ERASED = 14
    REPLACED = 15  # it has no training id, and a later version or copy of its conversation stands for it
    BAD = 16  # its reply was rated bad, or corrected
    EQUALS_BAD = 17  # another episode with its context and reply was
    UNRATED = 18  # its source requires a good rating
    CORRECTION_DROPPED = 19  # a step dropped the correction, so the turn has the logged reply in its place

    @property
    def label(self) -> str:
        return self.name.lower()


# The outcomes of an episode that is in the dataset, or would be were it not for others.
WANTED = (
    Outcome.KEPT,
    Outcome.CAPPED,
    Outcome.LEAK,
    Outcome.DUPLICATE,
    Outcome.NEAR_DUPLICATE,
    Outcome.EQUALS_BAD,
)
# The outcomes of an episode that only its own rating keeps out. Later feedback may change that.
RATED_OUT = (Outcome.BAD, Outcome.UNRATED)


class DropReason(NamedTuple):
    counted: str  # after a number of episodes
    why: str  # of one episode
    setting: str = ""  # that decides it


# In the order in which they apply.
DROP_REASONS = {
    Outcome.ECHO: DropReason("equal to their context", "equal to its context"),
    Outcome.UNPAIRED: DropReason(
        "after an unpaired call or result", "its context has a call with no result, or a result with no call"
    ),
    Outcome.REMOVED: DropReason("filtered out", "filtered out"),
    Outcome.TOO_LONG: DropReason("too long", "too long", "episodes.max_tokens"),
    Outcome.REFUSED: DropReason(
        "refused by the chat template", "refused by the chat template", "episodes.tokenizer"
    ),
    Outcome.OVER_BUDGET: DropReason(
        "over max_conversations", "over budget (max_conversations)", "sources[].max_conversations"
    ),
    Outcome.BAD: DropReason("rated bad or corrected", "rated bad", "sources[].feedback"),
    Outcome.UNRATED: DropReason("not rated good", "not rated good", "sources[].feedback.require"),
    Outcome.CORRECTION_DROPPED: DropReason(
        "corrections dropped by a step", "a step dropped the correction of this reply", "steps"
    ),
    Outcome.PROTECTED: DropReason(
        "with a protected item", "its conversation holds a protected item", "protect"
    ),
    Outcome.NEAR_DUPLICATE: DropReason(
        "in near-duplicates", "its conversation is a near-duplicate", "near_duplicates"
    ),
    Outcome.EQUALS_BAD: DropReason("equal to one rated bad", "equal to an episode that was rated bad"),
    Outcome.DUPLICATE: DropReason("duplicates", "a duplicate"),
    Outcome.LEAK: DropReason(
        "leaks, dropped from validation", "held out, then dropped as a leak", "split.by"
    ),
    Outcome.CAPPED: DropReason(
        "over max_per_continuation", "capped (max_per_continuation)", "episodes.max_per_continuation"
    ),
    Outcome.RETIRED: DropReason("retired", "retired"),
    Outcome.REPLACED: DropReason("replaced by a later commit", "replaced by a later commit"),
    Outcome.ERASED: DropReason("removed", "removed (turnmill remove)"),
}
