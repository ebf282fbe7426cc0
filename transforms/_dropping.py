"""The rules that compare a draft's stored blocks with each other, in their order."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsList, TaggedOutput

from turnmill.commit.feedback import (
    CHANGE,
    REPLY,
    TEXT_REQUEST,
    FeedbackTask,
    JoinTask,
    join_tasks,
    judge,
    with_feedback,
)
from turnmill.commit.filtering import KeyTask, Numbered, filter_tasks
from turnmill.commit.late_rows import drop_earlier_tasks
from turnmill.commit.readmission import (
    copy_tasks,
    drop_shown_tasks,
    equals_of_bad_tasks,
    newly_bad_tasks,
    reopening_tasks,
    with_copies,
    with_newly_bad,
    with_reopened,
)
from turnmill.commit.screening import REQUEST, compare_tasks, screening_tasks, with_compared, with_screened
from turnmill.config.overlap import OverlapSettings
from turnmill.core.arrays import Records
from turnmill.core.partitions import Parcel
from turnmill.dataset.feedback import SAID
from turnmill.dataset.folder import Draft
from turnmill.dataset.history import Revised
from turnmill.dedupe.duplicates import Duplicates
from turnmill.dedupe.filter import DROP, CrossBlockFilter, to_blocks
from turnmill.dedupe.quotas import ContinuationCap, SourceBudget
from turnmill.dedupe.similarity import BAND, CANDIDATE, Thresholds, find_candidates, likeliest
from turnmill.episodes.outcomes import Outcome
from turnmill.transforms._common import FanOut, ForEach, flat_map, map_each, record_metrics
from turnmill.transforms._exchange import Group
from turnmill.transforms._upstream import Upstream


class DropAcrossBlocks(beam.PTransform):
    """In and out: a `Draft`. It leaves out the rules that `upstream` shows to have nothing to do.

    With `appends`, the draft has committed blocks, which may lose episodes and regain others.
    """

    def __init__(
        self, upstream: Upstream, overlap: OverlapSettings, *, appends: bool = False, dedupes: bool = True
    ) -> None:
        super().__init__()
        self._upstream, self._overlap, self._appends, self._dedupes = upstream, overlap, appends, dedupes

    def expand(self, draft: beam.PCollection) -> beam.PCollection:
        upstream, overlap, appends = self._upstream, self._overlap, self._appends
        sources, episodes = upstream.sources, upstream.episodes
        compares = overlap.near_duplicates or (self._dedupes and upstream.may_have_validation)
        if sources is None or any(source.max_conversations for source in sources):
            draft |= ApplyFilter(SourceBudget, upstream)
        if upstream.rated:
            draft |= MatchFeedback(upstream)
        # Whole conversations go first, so that no episode is dropped as a duplicate of one of theirs.
        if compares or overlap.protect:
            screen = partial(screening_tasks, settings=overlap)
            draft |= ForEach("Reading words", screen, partial(_counting_drops, with_screened))
        if appends and overlap.protect:
            draft |= _drop_earlier_versions("Retiring protected conversations", Outcome.PROTECTED)
        if appends and compares:
            draft |= ForEach("Reopening drops", partial(reopening_tasks, will_compare=True), with_reopened)
        if compares:
            draft |= DropAlike(overlap.near_duplicates, upstream)
        if appends and compares:
            shown = partial(drop_shown_tasks, near_duplicates=overlap.near_duplicates)
            draft |= ForEach(
                "Finding leaks of retired episodes", shown, partial(_counting_drops, Draft.with_blocks)
            )
            draft |= _drop_earlier_versions("Dropping leaked conversations", Outcome.LEAK)
        if appends and self._dedupes:
            draft |= Readmit()
        if self._dedupes:
            draft |= ApplyFilter(Duplicates, upstream)
        if episodes is None or episodes.max_per_continuation:
            draft |= ApplyFilter(ContinuationCap, upstream)
        return draft


class ApplyFilter(beam.PTransform):
    """In and out: a `Draft`. The filter drops some of its blocks' episodes."""

    def __init__(self, kind: type[CrossBlockFilter], upstream: Upstream) -> None:
        super().__init__(kind.__name__)
        self._kind, self._upstream = kind, upstream

    def expand(self, draft: beam.PCollection) -> beam.PCollection:
        kind = self._kind
        tasks = draft | FanOut(kind.ACTIVITY, filter_tasks, kind)
        found = tasks | _MatchKeys(partial(_drops_in, kind), self._upstream)
        changed = found | "By block" >> self._upstream.exchange() | "Drop" >> flat_map(_drop)
        return draft | "Record" >> map_each(partial(_counting_drops, Draft.with_blocks), AsList(changed))


class MatchFeedback(beam.PTransform):
    """In and out: a `Draft`. Its replies meet its feedback, and it gains the episodes of corrections."""

    def __init__(self, upstream: Upstream) -> None:
        super().__init__()
        self._upstream = upstream

    def expand(self, draft: beam.PCollection) -> beam.PCollection:
        upstream = self._upstream
        tasks = draft | FanOut("Joining feedback", join_tasks, upstream.rated, upstream.repeatable_steps)
        sent = tasks | "Send keys" >> flat_map(_send_named).with_outputs("task", "said", main="replies")
        judged = (
            {"said": sent.said, "replies": sent.replies}
            | "By key" >> upstream.exchange()
            | "Judge" >> flat_map(_judge).with_outputs("requests", "growth", main="changes")
        )
        texts = (
            {"task": sent.task, "requests": judged.requests}
            | "By file" >> upstream.exchange()
            | "Send corrections" >> flat_map(_send_corrections)
        )
        rerated = (
            {"task": sent.task, "changes": judged.changes, "texts": texts}
            | "By block" >> upstream.exchange()
            | "Rate" >> flat_map(_rate)
        )
        return draft | "Record" >> map_each(with_feedback, AsList(rerated), AsList(judged.growth))


class DropAlike(beam.PTransform):
    """In and out: a `Draft`. Its blocks lose their near-duplicates and near leaks."""

    def __init__(self, near_duplicates: float | None, upstream: Upstream) -> None:
        super().__init__()
        self._near_duplicates, self._upstream = near_duplicates, upstream

    def expand(self, draft: beam.PCollection) -> beam.PCollection:
        near_duplicates, upstream = self._near_duplicates, self._upstream
        tasks = draft | FanOut("Finding alike conversations", compare_tasks, near_duplicates)
        found = tasks | _MatchKeys(partial(_candidates_in, Thresholds.of(near_duplicates)), upstream)
        asked = (
            found
            | "By later block" >> upstream.exchange()
            | "Ask" >> flat_map(_ask).with_outputs("chosen", main="requests")
        )
        answers = (
            {"task": found["task"], "requests": asked.requests}
            | "By asked block" >> upstream.exchange()
            | "Send shingles" >> flat_map(_answer)
        )
        changed = (
            {"task": found["task"], "chosen": asked.chosen, "answers": answers}
            | "By asking block" >> upstream.exchange()
            | "Confirm" >> flat_map(_confirm)
        )
        fold = partial(_counting_drops, with_compared)
        return draft | "Record" >> map_each(fold, AsList(changed), near_duplicates)


class Readmit(beam.PTransform):
    """In and out: a `Draft`. It loses the equals of newly bad replies, and gains what all losses set free."""

    def expand(self, draft: beam.PCollection) -> beam.PCollection:
        return (
            draft
            | ForEach("Listing bad replies", newly_bad_tasks, with_newly_bad)
            | ForEach("Retiring equals", equals_of_bad_tasks, partial(_counting_drops, Draft.with_blocks))
            | ForEach("Finding episodes to bring back", reopening_tasks, with_reopened)
            | ForEach("Bringing episodes back", copy_tasks, with_copies)
        )


class _MatchKeys(beam.PTransform):
    """In: `KeyTask`s. Out, by block: its `task`, what it found `alone`, and what `match` found `together`."""

    def __init__(self, match: Callable[[Group], Iterable[Records]], upstream: Upstream) -> None:
        super().__init__("MatchKeys")
        self._match, self._upstream = match, upstream

    def expand(self, tasks: beam.PCollection) -> Any:
        sent = tasks | "Send keys" >> flat_map(_send_keys).with_outputs("task", "alone", main="keys")
        partitions = {"keys": sent.keys} | "By key" >> self._upstream.exchange()
        found = partitions | "Match" >> flat_map(_found_by_block, self._match)
        return {"task": sent.task, "alone": sent.alone, "together": found}


def _drop_earlier_versions(activity: str, reason: Outcome) -> ForEach:
    tasks = partial(drop_earlier_tasks, reason=reason)
    return ForEach(activity, tasks, partial(_counting_drops, Draft.with_blocks))


def _counting_drops(fold: Callable[..., Draft], draft: Draft, *args: Any) -> Draft:
    """A later rule may give an episode another reason, so a metric can also go down."""
    after, change = fold(draft, *args), Counter[str]()
    for old, new in zip(draft.catalog.blocks, after.catalog.blocks, strict=True):
        for before, now in zip(old.tallies, new.tallies, strict=True) if new != old else ():
            change.update(now.outcomes)
            change.subtract(before.outcomes)
    del change[Outcome.KEPT.label]
    record_metrics(change)
    return after


def _send_named(task: JoinTask) -> Iterator[Any]:
    parcel = task.to_partitions()
    yield TaggedOutput("said", parcel) if isinstance(task.sender, FeedbackTask) else parcel
    yield TaggedOutput("task", (task.sender.number, task.sender))


def _judge(partition: Group) -> Iterator[Any]:
    changes, requests, growth = judge(partition.records(SAID, "said"), partition.records(REPLY, "replies"))
    record_metrics({"replies_rated": len(changes)})
    yield to_blocks(changes, partition.key)
    yield TaggedOutput("requests", to_blocks(requests, partition.key))
    yield TaggedOutput("growth", growth)


def _send_corrections(file: Group) -> Iterator[Parcel]:
    if len(requests := file.records(TEXT_REQUEST, "requests")):
        yield file.values["task"][0].texts(requests)


def _rate(block: Group) -> Iterator[Revised]:
    if len(changes := block.records(CHANGE, "changes")):
        yield block.values["task"][0].apply(changes, block.table("texts") if block.values["texts"] else None)


def _send_keys(task: KeyTask) -> Iterator[Any]:
    keys, found = task.keys()
    yield task.to_partitions(keys)
    yield TaggedOutput("task", (task.info.number, task))
    yield TaggedOutput("alone", to_blocks(found, task.info.number))


def _found_by_block(partition: Group, match: Callable[[Group], Iterable[Records]]) -> Iterator[Parcel]:
    return (to_blocks(found, partition.key) for found in match(partition))


def _drops_in(kind: type[CrossBlockFilter], partition: Group) -> Iterable[Records]:
    return [kind.drops(partition.records(kind.KEY, "keys"))]


def _candidates_in(thresholds: Thresholds, partition: Group) -> Iterable[Records]:
    return find_candidates(partition.records(BAND, "keys"), thresholds)


def _drop(block: Group) -> Iterator[Numbered]:
    if len(drops := block.records(DROP, "alone", "together")):
        yield block.key, block.values["task"][0].apply(drops)


def _ask(block: Group) -> Iterator[Any]:
    if len(chosen := likeliest(block.records(CANDIDATE, "alone", "together"))):
        yield block.values["task"][0].requests(chosen)
        yield TaggedOutput("chosen", to_blocks(chosen, block.key))


def _answer(block: Group) -> Iterator[Any]:
    if len(requests := block.records(REQUEST, "requests")):
        yield from block.values["task"][0].answers(requests)


def _confirm(block: Group) -> Iterator[Numbered]:
    (task,) = block.values["task"]
    if len(chosen := block.records(CANDIDATE, "chosen")):
        yield block.key, task.drop(task.matches(chosen, block.table("answers")))
