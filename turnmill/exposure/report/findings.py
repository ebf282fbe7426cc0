"""The few things in a dataset that deserve a decision, each with the setting that addresses it.

The shares in this file only decide what is worth a mention. None of them is a safe limit.
"""

from collections.abc import Iterator
from itertools import chain, islice

from turnmill.core.ledger import Count
from turnmill.exposure.report.facts import Facts
from turnmill.exposure.report.warnings import Finding, private_or_lost, wasted_tokens
from turnmill.exposure.report.wording import counted, number, share

_MOST = 6


def findings(facts: Facts) -> list[Finding]:
    """The most pressing first: data that is private or lost, then data that is shown unevenly."""
    every = chain(
        private_or_lost(facts.store, facts.catalog, facts.measures),
        _unshown(facts),
        wasted_tokens(facts.tokens.total, facts.catalog.settings),
        _repeated(facts),
        _uneven(facts),
        _doubtful_settings(facts),
    )
    return list(islice(every, _MOST))


def _unshown(facts: Facts) -> Iterator[Finding]:
    if unreached := facts.measures.shown.get(0):
        yield Finding(
            f"The plan never shows {counted(unreached, 'training episode')}",
            "A source with a repeat below 1 takes several passes to go round once. Add passes, or raise it.",
            "batches.epochs",
            "coverage",
        )
    pool = facts.summary["pool"]
    if facts.settings.possible and pool["histogram"][0]:
        yield Finding(
            f"{share(pool['never_shown_share'])} of the pool's pairs are never shown",
            "No training episode carries them. Add data that does.",
            "sources",
            "pool",
        )
    held_out, trained = facts.counts["validation"], facts.counts["train"]
    if held_out > trained:
        yield Finding(
            f"{share(held_out, held_out + trained)} of the episodes are held out",
            "Check each source's split. With split.by, a field that has few values can hold out far more "
            "than split.validation asks for.",
            "split",
            "unseen",
        )


def _repeated(facts: Facts) -> Iterator[Finding]:
    for text in facts.ranking("as_continuation").texts[:1]:
        is_capped = facts.catalog.settings.max_per_continuation is not None
        if not is_capped and text["episodes"] >= max(10, 0.001 * facts.plan.episodes):
            yield Finding(
                f"One continuation is the target of {counted(text['episodes'], 'episode')}",
                f"Their contexts differ, so dedupe keeps them all, and the plan trains on it "
                f"{number(text['as_continuation'])} times. A cap keeps a seeded sample of them.",
                "episodes.max_per_continuation",
                "repeated",
                text["text"],
            )
    sample = facts.sample
    for sentence in sample.sentences[:1]:
        if sentence.replies >= max(10, 0.01 * sample.replies):
            yield Finding(
                f"One sentence recurs in {number(sentence.replies)} different replies"
                + f" of {number(sample.replies)} sampled" * (sample.share < 1),
                "The rest of each reply differs, so neither dedupe nor a cap thins it out, and the model "
                "will learn to say it. A replace step takes it out.",
                "steps: [replace]",
                "sentences",
                sentence.text,
            )
    leaks, held_out = facts.counts["leak"], facts.counts["leak"] + facts.counts["validation"]
    if leaks > 0.1 * held_out:
        yield Finding(
            f"{share(leaks, held_out)} of the held-out episodes were also in training",
            "Turnmill dropped them from validation. Looser copies may remain: if conversations share a "
            "template or a user, split by that field.",
            "split.by",
            "unseen",
        )


def _uneven(facts: Facts) -> Iterator[Finding]:
    if (shared := facts.duplicates_between_sources) > 0.01 * facts.counts["items"]:
        yield Finding(
            f"Sources overlap in {counted(shared, 'episode')}",
            "Each is kept once, in the source that was read first, whose repeat then applies to it.",
            "sources",
            "duplicates",
        )
    largest, shown = max(facts.by_source, key=lambda row: row["bytes_shown"]), facts.total("bytes_shown")
    if len(facts.by_source) > 1 and largest["bytes_shown"] > 0.8 * shown:
        yield Finding(
            f"One source is {share(largest['bytes_shown'], shown)} of the bytes shown",
            "To change the mix, weight the sources, or budget this one with max_conversations.",
            "sources[].repeat",
            "sources",
            largest["value"],
        )
    continuations, settings = facts.statistics.continuation_bytes, facts.catalog.settings
    contexts = facts.total("bytes_shown") - continuations
    if contexts > 5 * continuations > 0 and not (settings.max_context_turns or settings.max_tokens):
        yield Finding(
            f"The model reads {contexts / continuations:,.1f} bytes of context for each byte of continuation",
            "A turn is read again in every later context of its conversation. A window drops the oldest.",
            "episodes.max_context_turns",
            "lengths",
        )


def _doubtful_settings(facts: Facts) -> Iterator[Finding]:
    for name, record in facts.catalog.sources.items():
        merged, utterances = (record.counts.get(each, 0) for each in (Count.MERGED, Count.UTTERANCES))
        if merged > 0.5 * utterances:
            yield Finding(
                f"{share(merged, utterances)} of one source's utterances were merged",
                "That is right if people write in bursts. Otherwise the speaker field may be the wrong one.",
                "sources[].fields.speaker",
                "sources",
                name,
            )
            break
    showings = {row["value"]: row["showings"] for row in facts.by_role}
    if showings.get("user", 0) > 0.2 * facts.total("showings") and showings.get("assistant"):
        yield Finding(
            f"{share(showings['user'], facts.total('showings'))} of showings train on user turns",
            "That suits a model of the whole dialogue. For an assistant, train on its own turns alone.",
            "episodes.targets: assistant",
            "totals",
        )
    if not facts.measures.validation:
        yield Finding(
            "Nothing is held out",
            "With no validation episodes, nothing will show when the model starts to memorise.",
            "split.validation",
            "unseen",
        )
