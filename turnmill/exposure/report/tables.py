"""The report's tables. Each has a bounded number of rows, whatever the dataset's size."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

from turnmill.core.blocks import FIELD_PREFIX
from turnmill.core.ledger import DROPPED_BY, Count
from turnmill.episodes.outcomes import DROP_REASONS, Outcome
from turnmill.exposure.overlaps import first_dropped, overlaps_of
from turnmill.exposure.report.facts import Facts
from turnmill.exposure.totals import AMOUNTS

_SOURCES = 30
_FIELDS = 20
_VALUES = 12
_EXAMPLES = 4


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
        yield name, None if column in totals.uncounted else _with_rest(totals.rows(column), _VALUES)


def overlap_examples(facts: Facts) -> list[list[dict[str, Any]]]:
    """A few conversations that hold a protected item, a few near-duplicates, and a few near leaks."""
    outcomes = (Outcome.PROTECTED, Outcome.NEAR_DUPLICATE, Outcome.LEAK)
    examples = [first_dropped(facts.store, facts.catalog, outcome, _EXAMPLES) for outcome in outcomes]
    described = overlaps_of(facts.store, facts.catalog, chain.from_iterable(examples))
    return [[described[location] for location in each] for each in examples]


def never_shown(facts: Facts) -> list[tuple[str, int, str, str]]:
    """Why, how many, of what, and the setting that decides it."""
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
