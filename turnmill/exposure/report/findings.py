"""The few things in a dataset that deserve a decision, each with the setting that addresses it.

The report has them all. A run also prints those that call for another run: private data, lost data and wasted
tokens. The shares in this file only decide what is worth a mention, and none of them is a safe limit.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from turnmill.config import EpisodeSettings
from turnmill.core.ledger import REFUSED, TOO_LONG, Count
from turnmill.dataset.catalog import Catalog, Measures
from turnmill.dataset.folder import Store
from turnmill.dataset.rejects import commonest_cause, stored_details
from turnmill.episodes.token_use import TokenUse
from turnmill.exposure.report.facts import Facts
from turnmill.exposure.report.wording import counted, number, private_data, share

_MOST = 6
_TREES = (
    "With pack: tree, a start that several sequences share takes room in a row only once, and the model "
    "learns the same. Change the setting, and run again with --rebuild."
)


class Finding(NamedTuple):
    """One thing in a dataset that deserves a decision."""

    headline: str
    advice: str
    setting: str
    section: str  # the id of the part of the page that has the counts
    quote: str | None = None  # users' text, which the page sets apart


def private_or_lost(store: Store, catalog: Catalog, measures: Measures) -> Iterator[Finding]:
    if measures.private:
        yield Finding(
            f"The model will train on {private_data(measures.private, measures.private_is_estimate)}",
            "A model can repeat what it has read. Add a mask step, and run again with --rebuild.",
            "steps: [mask]",
            "private",
        )
    if measures.placeholders:
        yield Finding(
            f"The model will learn to write {counted(measures.placeholders, 'placeholder')} such as <EMAIL>",
            "The mask step put them into replies or tool calls that are trained on. Have it write fake "
            "values instead, list the public values under allow, and run again with --overwrite.",
            "mask: {style: fake, allow: [...]}",
            "private",
        )
    counts = catalog.funnel()
    if calls := counts[Count.CALLS_WITHOUT_TOOLS]:
        yield Finding(
            f"The dataset has {counted(calls, 'tool call')} with no tool definitions",
            "A model would learn to call tools that its prompt never offered. Give the source a JSON file "
            "with the tools' definitions, and run again with --rebuild.",
            "sources[].tools",
            "funnel",
        )
    yield from _doubtful_feedback(catalog)
    yield from _lost_records(counts)
    yield from _lost_episodes(counts, store, catalog, measures)
    yield from _lost_conversations(counts, catalog.settings)


def wasted_tokens(use: TokenUse, settings: EpisodeSettings) -> Iterator[Finding]:
    """What other settings would save, if that is more than a tenth of the tokens that a pass feeds."""
    is_chat, section = settings.format == "chat", "tokens" if settings.tokenizer else "lengths"
    computed = use.computed or use.fed
    needs = [name for name in ("tokenizer", "max_tokens") if not getattr(settings, name)]
    if is_chat and not settings.pack and use.fed > 1.1 * use.unbroken:
        # Shortened windows slide here, and `pack` would make them jump.
        about = "at least " if use.shortened else "about "
        yield Finding(
            f"Packing would save {about}{1 - use.unbroken / use.fed:.0%} of the tokens fed",
            "Without packing, every episode feeds its whole context again. A packed row feeds a shared start "
            "once, and the model learns the same. Set pack, and run again with --rebuild."
            + f" Packing also needs {' and '.join(needs)}."
            * bool(needs),
            "episodes.pack: tree",
            section,
        )
    elif settings.pack and computed > 1.1 * use.unbroken:
        cost = f"{computed / use.unbroken:,.1f} times the tokens"
        if is_chat:
            cause, remedy = "The chat template rewrites history, which costs", "episodes.chat_template"
            advice = (
                "Two episodes share their tokens only if the later one starts with the earlier one. Name a "
                "template that leaves earlier turns as they were, such as one of TRL's for training."
            )
        else:
            cause, remedy = "Text format costs", "episodes.format: chat"
            advice = (
                "This tokenizer joins the end of a turn to the newline after it, so few episodes start with "
                "the tokens of the one before. In chat format they do."
            )
        if settings.pack is True:
            advice, remedy = _TREES, "episodes.pack: tree"
        yield Finding(f"{cause} {cost}", advice, remedy, section)
    elif settings.pack is True and use.fed > 1.1 * computed:
        headline = f"Shared starts take {1 - computed / use.fed:.0%} of the room in the rows"
        yield Finding(headline, _TREES, "episodes.pack: tree", section)


def _doubtful_feedback(catalog: Catalog) -> Iterator[Finding]:
    for name in dict.fromkeys(each.source for each in catalog.feedback):
        counts = catalog.funnel(name)
        keys, unmatched = counts[Count.FEEDBACK_KEYS], counts[Count.FEEDBACK_UNMATCHED]
        if (skipped := counts[Count.FEEDBACK_SKIPPED]) and not keys:
            yield Finding(
                f"None of {counted(skipped, 'row')} of feedback has a key and a score",
                "So no reply is rated by them. Check `key`, `score` and `name` against the files.",
                "sources[].feedback",
                "funnel",
            )
        if 2 * unmatched > keys:
            yield Finding(
                f"{number(unmatched)} of {counted(keys, 'key')} with feedback match no reply",
                "That feedback is kept, and applies when the replies arrive. If they are in the logs "
                "already, check that the key is the right field, and that both sides spell its values alike.",
                "sources[].feedback.key",
                "funnel",
            )
        if unreadable := counts[Count.FEEDBACK_UNREADABLE]:
            yield Finding(
                f"{counted(unreadable, 'row')} of feedback could not be read",
                "Each is in rejects/ with its line and the reason. Mend the files.",
                "sources[].feedback",
                "rejects",
            )


def _lost_records(counts: Counter[str]) -> Iterator[Finding]:
    if malformed := counts[Count.MALFORMED]:
        yield Finding(
            f"{number(malformed)} of {counted(counts[Count.RECORDS], 'record')} could not be read",
            "Each is in rejects/ with its line and the reason. Mend the files, or name the fields to read.",
            "sources[].fields",
            "rejects",
        )
    if media := counts[Count.MEDIA]:
        yield Finding(
            f"{counted(media, 'record')} needed an image or audio",
            "Each is in rejects/, since its text alone would teach the model to answer about what is not "
            "there. To use one, put a description in the place of its media.",
            "sources",
            "rejects",
        )
    if late := counts[Count.LATE]:
        yield Finding(
            f"{counted(late, 'row')} came too late",
            "An earlier version of Turnmill rejected each of them, because a later turn of its conversation "
            "was stored already. Run again with --rebuild to put them in their places.",
            "--rebuild",
            "rejects",
        )


def _lost_episodes(
    counts: Counter[str], store: Store, catalog: Catalog, measures: Measures
) -> Iterator[Finding]:
    if too_long := counts["too_long"]:
        replies = counts["items"] - sum(
            counts[each] for each in ("over_budget", "retired", "replaced", "erased")
        )
        most, kept = (replies // 100, "99%") if too_long > replies // 100 else (0, "all")
        limit = measures.tokens and measures.tokens.limit_losing(most)
        remedy = f"max_tokens: {limit} would keep {kept} of the replies." if limit else "Raise the limit."
        yield Finding(
            f"{counted(too_long, 'episode')} did not fit the length limit: {share(too_long, replies)} of the "
            "replies",
            f"{remedy} The lost episodes are listed in rejects/, each with what takes the most room in it. "
            "The most common cause is quoted here.",
            "episodes.max_tokens" if catalog.settings.max_tokens else "episodes.max_context_turns",
            "unseen",
            commonest_cause(stored_details(store, catalog.rejects, TOO_LONG)) or None,
        )
    if unpaired := counts["unpaired"]:
        yield Finding(
            f"{counted(unpaired, 'episode')} got no loss, since the context has a tool call with no result, "
            "or a result with no call",
            "A model would learn to answer from what it never saw. Check that the logs give each call and "
            "its result the same id, and that no step removes either. If Turnmill 0.2 or earlier built this "
            "dataset, it left out empty results. Run with --overwrite to read them from the logs.",
            "sources",
            "funnel",
        )
    if refused := counts["refused"]:
        yield Finding(
            f"The chat template refused {counted(refused, 'episode')}",
            "Mend the roles, or name another template. Each episode is in rejects/ with its cause. "
            "The most common cause is quoted here.",
            "episodes.chat_template",
            "rejects",
            commonest_cause(stored_details(store, catalog.rejects, REFUSED)) or None,
        )


def _lost_conversations(counts: Counter[str], settings: EpisodeSettings) -> Iterator[Finding]:
    if (short := counts[Count.SHORT]) > 0.05 * counts[Count.CONVERSATIONS]:
        yield Finding(
            f"{share(short, counts[Count.CONVERSATIONS])} of conversations are too short to use",
            f"They have fewer than {counted(settings.min_turns, 'turn')} after merging. "
            "If that is a surprise, check the speakers with turnmill preview.",
            "episodes.min_turns",
            "funnel",
        )
    if (unused := counts[Count.NO_TARGET]) > 0.05 * counts[Count.CONVERSATIONS]:
        yield Finding(
            f"{share(unused, counts[Count.CONVERSATIONS])} of conversations have no turn to train on",
            "All their turns are context only. If that is a surprise, check the roles and labels with "
            "turnmill preview.",
            "sources[].roles",
            "funnel",
        )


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
            "With a repeat below 1, each pass shows only some of a source's episodes. Add epochs, or raise "
            "the repeat.",
            "batches.epochs",
            "coverage",
        )
    pool = facts.summary["pool"]
    if facts.settings.possible and pool["histogram"][0]:
        yield Finding(
            f"{share(pool['never_shown_share'])} of the pool's pairs are never shown",
            "No training episode has such a cell with such a candidate. Add conversations that do.",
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
                f"{number(text['as_continuation'])} times. Set a cap to keep only a sample of them.",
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
                "The model will learn to say it. Dedupe keeps these replies, because the rest of each "
                "differs. To take the sentence out, add a replace step.",
                "steps: [replace]",
                "sentences",
                sentence.text,
            )
    leaks, held_out = facts.counts["leak"], facts.counts["leak"] + facts.counts["validation"]
    if leaks > 0.1 * held_out:
        yield Finding(
            f"{share(leaks, held_out)} of the held-out episodes were also in training",
            "Turnmill dropped them from validation, but it cannot find copies in other words. If "
            "conversations share a template or a user, split by that field.",
            "split.by",
            "unseen",
        )


def _uneven(facts: Facts) -> Iterator[Finding]:
    if (shared := facts.duplicates_between_sources) > 0.01 * facts.counts["items"]:
        yield Finding(
            f"Sources overlap in {counted(shared, 'episode')}",
            "Each is kept once, in the source that was read first, and is shown with that source's repeat.",
            "sources",
            "duplicates",
        )
    largest, shown = max(facts.by_source, key=lambda row: row["bytes_shown"]), facts.total("bytes_shown")
    if len(facts.by_source) > 1 and largest["bytes_shown"] > 0.8 * shown:
        yield Finding(
            f"One source is {share(largest['bytes_shown'], shown)} of the bytes shown",
            "To change the mix, give the sources a repeat or a share, or limit this one's max_conversations.",
            "sources[].repeat",
            "sources",
            largest["value"],
        )
    continuations, settings = facts.statistics.continuation_bytes, facts.catalog.settings
    contexts = facts.total("bytes_shown") - continuations
    if contexts > 5 * continuations > 0 and not (settings.max_context_turns or settings.max_tokens):
        yield Finding(
            f"The model reads {contexts / continuations:,.1f} bytes of context for each byte of continuation",
            "Each turn is read again in every later context of its conversation. A limit on the context "
            "drops the oldest turns.",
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
