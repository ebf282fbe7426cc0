"""Rendering the page, with its tables and plots.

The page follows from the data and the settings alone: it has no time, and no path of a machine. Each table
has a bounded number of lines. A plot's positions are percentages, so it fits any width.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from inspect import getmembers, isfunction
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from turnmill.config import ExposureSettings
from turnmill.core import tuning
from turnmill.core.blocks import FIELD_PREFIX
from turnmill.core.ledger import DROPPED_BY, NO_LOSS_BY, Count
from turnmill.core.terminal import excerpt
from turnmill.dataset.catalog import Measures, StoredFile
from turnmill.dataset.folder import Draft
from turnmill.dataset.funnel import feedback_lines, funnel_sums
from turnmill.episodes.outcomes import DROP_REASONS, Outcome
from turnmill.episodes.token_use import percentiles
from turnmill.exposure.report import wording
from turnmill.exposure.report.facts import Facts
from turnmill.exposure.report.findings import findings
from turnmill.exposure.report.wording import token_table
from turnmill.exposure.sample import TextSample
from turnmill.exposure.statistics import AMOUNTS, FIELD_VALUES, MOST_TURNS, HeavyHitters, Statistics
from turnmill.exposure.turns import first_dropped, overlaps_of
from turnmill.planning import Plan

_SOURCES = 30
_FIELDS = 20
_VALUES = 12
_EXAMPLES = 4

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


def write_report(
    draft: Draft,
    settings: ExposureSettings,
    measures: Measures,
    statistics: Statistics,
    heavy: HeavyHitters,
    sample: TextSample,
) -> StoredFile:
    facts = Facts(draft.store, draft.catalog, settings, measures, statistics, heavy, sample)
    page = _template().render(
        facts=facts,
        summary=facts.summary,
        counts=facts.counts,
        funnel=funnel_sums(facts.counts),
        feedback=feedback_lines(facts.counts),
        without_loss=sorted(name for name in facts.counts if name.startswith(NO_LOSS_BY)),
        findings=findings(facts),
        overlap_examples=overlap_examples(facts),
        sources=sources(facts),
        breakdowns=breakdowns(facts),
        token_table=token_table(facts.tokens, draft.catalog.settings, with_showings=True),
        field_values=FIELD_VALUES,
        unseen=never_shown(facts),
        rejects=rejects(facts),
        showings=showings(facts),
        histograms=histograms(statistics),
        coverage=coverage(facts.plan),
    )
    return draft.store.put("store/reports/", page.encode(), ".html")


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("turnmill.exposure.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # which would take longer than rendering does
    )
    environment.filters.update(getmembers(wording, isfunction), excerpt=excerpt)
    return environment.get_template("report.html")


def sources(facts: Facts) -> list[dict[str, Any]]:
    """Every source, also one that gives no training episode. The smallest are added up in a last row."""
    totals = {row["value"]: row for row in facts.by_source}
    rows = []
    for name in dict.fromkeys([*totals, *facts.catalog.sources]):
        record = facts.catalog.sources[name]
        read = {
            key.value: record.counts.get(key, 0) for key in (Count.RECORDS, Count.UTTERANCES, Count.MERGED)
        }
        rows.append(dict.fromkeys(AMOUNTS, 0) | read | totals.get(name, {"value": name}))
    return _with_rest(rows, _SOURCES)


def breakdowns(facts: Facts) -> Iterator[tuple[str, list[dict[str, Any]] | None]]:
    """Each kept field and its totals, or None where it has too many values to count."""
    totals = facts.statistics.totals
    for name in facts.catalog.kept[:_FIELDS]:
        column = FIELD_PREFIX + name
        yield name, None if column in totals.uncounted else _with_rest(totals.by_value(column), _VALUES)


def overlap_examples(facts: Facts) -> list[list[dict[str, Any]]]:
    """A few conversations that hold a protected item, a few near-duplicates, and a few near leaks."""
    outcomes = (Outcome.PROTECTED, Outcome.NEAR_DUPLICATE, Outcome.LEAK)
    examples = [first_dropped(facts.store, facts.catalog, outcome, _EXAMPLES) for outcome in outcomes]
    described = overlaps_of(facts.store, facts.catalog, chain.from_iterable(examples))
    return [[described[location] for location in each] for each in examples]


def never_shown(facts: Facts) -> list[tuple[str, int, str, str]]:
    """Each reason why data is never shown: its words, a count, its unit, and the setting that decides it."""
    counts = facts.counts
    rows = [
        ("Held out for validation", counts["validation"], "episode", "split.validation"),
        ("Not reached by the plan", facts.measures.shown.get(0, 0), "episode", "batches.epochs"),
        *(
            (reason.counted.capitalize(), counts[outcome.label], "episode", reason.setting)
            for outcome, reason in DROP_REASONS.items()
            if outcome != Outcome.DUPLICATE  # its text is shown all the same
        ),
        *(
            (name[0].upper() + name[1:], count, "conversation", "steps")
            for name, count in counts.items()
            if name.startswith(DROPPED_BY)
        ),
        ("Too short", counts[Count.SHORT], "conversation", "episodes.min_turns"),
        ("With no turn to train on", counts[Count.NO_TARGET], "conversation", "episodes.targets"),
        ("With an empty side", counts[Count.EMPTY_SIDE], "conversation", ""),
        ("Filtered out", counts[Count.FILTERED], "conversation", ""),
        ("Rejected", counts[Count.MALFORMED] + counts[Count.MEDIA] + counts[Count.LATE], "record", ""),
    ]
    return [row for row in rows if row[1]]


def rejects(facts: Facts) -> list[tuple[str, int, list[str]]]:
    """Each reason, its count, and the sources that have it, the worst first."""
    reasons: dict[str, Counter[str]] = {}
    for name, record in facts.catalog.sources.items():
        for reason, count in record.reasons.items():
            reasons.setdefault(reason, Counter())[name] = count
    rows = [
        (reason, each.total(), [name for name, _ in each.most_common()]) for reason, each in reasons.items()
    ]
    return sorted(rows, key=lambda row: (-row[1], row[0]))


def showings(facts: Facts) -> list[dict[str, Any]]:
    """Training episodes by their number of showings, for the commonest numbers."""
    commonest = sorted(facts.measures.shown.items(), key=lambda each: -each[1])
    rows = _with_rest([{"value": times, "episodes": episodes} for times, episodes in commonest], _VALUES)
    return sorted(rows, key=lambda row: ("rest" in row, row.get("value")))


def _with_rest(rows: list[dict[str, Any]], most: int) -> list[dict[str, Any]]:
    """At most this many rows. A last one with `rest` stands for that many others."""
    if len(rows) <= most:
        return rows
    rest = rows[most - 1 :]
    sums = {name: sum(row[name] for row in rest) for name in rest[0] if name != "value"}
    return [*rows[: most - 1], sums | {"rest": len(rest)}]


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
