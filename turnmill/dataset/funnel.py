"""The counts from records in to rows out, as sums that a person can check."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from turnmill.core.ledger import DROPPED_BY, RATED, TURNS_DROPPED_BY, Count
from turnmill.episodes.outcomes import DROP_REASONS


class Sum(NamedTuple):
    """`whole` less each of `dropped` is the total of `remaining`. Keys are those of `Catalog.funnel`."""

    whole: tuple[str, str]
    dropped: dict[str, str]
    remaining: dict[str, str]

    def lines(self) -> Iterator[tuple[str, str, str]]:
        """The sign, the count's name and its words, for each line of the sum."""
        yield "", *self.whole
        yield from (("-", name, words) for name, words in self.dropped.items())
        yield from (("=+"[bool(index)], *line) for index, line in enumerate(self.remaining.items()))


FUNNEL = (
    Sum(
        (Count.RECORDS, "records read"),
        {
            Count.MALFORMED: "malformed",
            Count.UNFINISHED: "unfinished last lines",
            Count.MEDIA: "in need of an image or audio",
            Count.EMPTY_ROWS: "empty rows",
            Count.LEFT_OUT: "left out on purpose",
            Count.OTHER_BRANCHES: "messages off the branches followed",
            Count.REPEATED_ROWS: "repeated rows",
            Count.LATE: "late rows",
            Count.REMOVED_ROWS: "rows removed before",
        },
        {Count.RECORDS_USED: "records used"},
    ),
    Sum(
        (Count.UTTERANCES, "utterances"),
        {Count.EMPTY_UTTERANCES: "empty", Count.MERGED: "merged into the one before"},
        {Count.TURNS: "turns"},
    ),
    Sum(
        (Count.CONVERSATIONS, "conversations"),
        {
            Count.REMOVED_BEFORE: "removed before",
            Count.FILTERED: "filtered out",
            Count.SHORT: "shorter than min_turns",
            Count.EMPTY_SIDE: "with an empty side",
            Count.NO_TARGET: "with no turn to train on",
            Count.EXTENDED: "extensions of earlier ones",
        },
        {Count.CONVERSATIONS_USED: "conversations used"},
    ),
    Sum(
        ("items", "episodes accumulated"),
        {outcome.label: reason.counted for outcome, reason in DROP_REASONS.items()},
        {"train": "training episodes written", "validation": "validation episodes written"},
    ),
)


# What is known of how good the replies were. These counts are no sum, since a key may name many replies.
FEEDBACK_COUNTS: dict[str, str] = {
    Count.FEEDBACK_ROWS: "rows of feedback",
    Count.FEEDBACK_UNREADABLE: "of those, unreadable",
    Count.FEEDBACK_SKIPPED: "of those, with no key or no chosen score",
    Count.FEEDBACK_KEYS: "keys with feedback",
    Count.FEEDBACK_UNMATCHED: "of those, unmatched so far",
    f"{RATED}good": "replies rated good",
    f"{RATED}bad": "replies rated bad",
    f"{RATED}corrected": "replies corrected",
    f"{RATED}correction": "episodes made of corrections",
}


def feedback_lines(counts: Mapping[str, int]) -> dict[str, str]:
    """The FEEDBACK_COUNTS that are worth showing."""
    always = (
        (Count.FEEDBACK_UNMATCHED, f"{RATED}good", f"{RATED}bad") if counts.get(Count.FEEDBACK_ROWS) else ()
    )
    return {name: words for name, words in FEEDBACK_COUNTS.items() if counts.get(name) or name in always}


# How the counts of steps begin, in the sums where they stand.
_OF_STEPS: dict[str, str] = {Count.UTTERANCES: TURNS_DROPPED_BY, Count.CONVERSATIONS: DROPPED_BY}


def funnel_sums(counts: Iterable[str]) -> list[Sum]:
    """The sums, with a line for each step that has one of these counts."""
    sums = []
    for each in FUNNEL:
        prefix = _OF_STEPS.get(each.whole[0])
        steps = {name: name for name in counts if prefix and name.startswith(prefix)}
        # Steps come after merging, and before a conversation is found to be too short.
        sums.append(
            each._replace(dropped=steps | each.dropped if prefix == DROPPED_BY else each.dropped | steps)
        )
    return sums
