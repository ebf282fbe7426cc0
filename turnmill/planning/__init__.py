"""Stateless batch planning: which episodes each step shows, and how often each has been shown.

A `plan` is a list of `segment`s, each of which repeats `passes` over the rows that were live when it was
made. A pass is a `shuffle` of the sources' rows, and `rows` says which episodes a row holds. One of the
`top_ups` is a segment that shows only what the rows still lack.
"""

from turnmill.planning.plan import MANIFEST_SCHEMA, Plan, Progress, RowSlots, Showings, Slots
from turnmill.planning.sampler import EpochShuffledSampler
from turnmill.planning.segment import Segment, Share, segment_for

__all__ = [
    "MANIFEST_SCHEMA",
    "EpochShuffledSampler",
    "Plan",
    "Progress",
    "RowSlots",
    "Segment",
    "Share",
    "Showings",
    "Slots",
    "segment_for",
]
