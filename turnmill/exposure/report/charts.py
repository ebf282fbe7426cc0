"""The numbers behind the report's plots. Positions are percentages, so a plot fits any width."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from turnmill.core import tuning
from turnmill.episodes.token_use import percentiles
from turnmill.exposure.statistics import MOST_TURNS, Statistics
from turnmill.planning import Plan

_BARS = 30
_TICKS = 7
_POINTS = 61
_SAMPLE = 10_000

_TITLES = {
    "turns": ("Turns in a conversation", "conversation"),
    "continuation": ("Bytes in a continuation", "episode"),
    "context": ("Bytes in a context", "episode"),
    "tokens": ("Tokens in an episode", "episode"),
}


class Bar(NamedTuple):
    span: str
    amount: int
    tick: str  # empty where labels would crowd


class Histogram(NamedTuple):
    title: str
    unit: str
    bars: list[Bar]
    percentiles: dict[str, int]


class Coverage(NamedTuple):
    points: str  # for a polyline in a box of 100 by 100
    is_estimate: bool


def histograms(statistics: Statistics) -> list[Histogram]:
    lengths = statistics.lengths | {"tokens": statistics.totals.token_lengths}
    return [_histogram(name, lengths[name]) for name in _TITLES if lengths.get(name)]


def coverage(plan: Plan) -> Coverage:
    """The share of the training episodes that have been shown, against the step."""
    # Each segment's first pass is where the curve bends.
    bends = [each.first_step + done for each in plan.segments[-10:] for done in (0, each.steps_per_pass)]
    steps = sorted({*bends, *(plan.total_steps * point // (_POINTS - 1) for point in range(_POINTS))})
    steps = [step for step in steps if step <= plan.total_steps]
    is_plain = len(plan.segments) == 1 and not plan.segments[0].shares and plan.rows_are_episodes
    is_estimate = plan.episodes > tuning.EXACTLY_CHARTED_EPISODES and not is_plain
    if is_estimate:
        ids = plan.table.retired_ids.numbers(np.arange(_SAMPLE) * plan.episodes // _SAMPLE)
        sample = plan.table.rows_of(ids)
        shares = [np.count_nonzero(plan.row_times(sample, step)) / _SAMPLE for step in steps]
    else:
        shares = (plan.coverage(steps) / plan.episodes).tolist()
    points = (
        f"{100 * x / plan.total_steps:.2f},{100 - 100 * y:.2f}" for x, y in zip(steps, shares, strict=True)
    )
    return Coverage(" ".join(points), is_estimate)


def _tick(start: int) -> str:
    """Bins start at round binary numbers."""
    for suffix, unit in (("M", 1 << 20), ("K", 1 << 10)):
        if start and start % unit == 0:
            return f"{start // unit}{suffix}"
    return str(start)


def _histogram(name: str, counts: Mapping[int, int]) -> Histogram:
    low, high = min(counts), max(counts)
    if name == "turns":
        width = (high - low) // _BARS + 1
        edges = [*range(low, high + width + 1, width)]
    else:
        every = sorted({0, 1, *(each << shift for shift in range(40) for each in (2, 3))})
        edges = every[bisect_right(every, low) - 1 : bisect_right(every, high) + 1]
    binned: Counter[int] = Counter()
    for length, count in counts.items():
        binned[bisect_right(edges, length) - 1] += count

    bars, spacing = [], -(-(len(edges) - 1) // _TICKS)
    for index, (start, stop) in enumerate(pairwise(edges)):
        span = f"{start:,}" if stop == start + 1 else f"{start:,} to {stop - 1:,}"
        if name == "turns" and stop > MOST_TURNS:
            span = f"{start:,} or more"
        bars.append(Bar(span, binned[index], "" if index % spacing else _tick(start)))
    return Histogram(*_TITLES[name], bars, percentiles(counts))
