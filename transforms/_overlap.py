"""Dropping the conversations that hold a protected item, or are like an earlier one."""

from collections.abc import Iterator
from operator import attrgetter, call
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import TaggedOutput

from turnmill.commit.decontamination import Screen, Screened, plan_screen, with_screened
from turnmill.commit.earlier_versions import plan_dropping_earlier
from turnmill.commit.filtering import Numbered
from turnmill.commit.near_duplicates import REQUEST, CompareTask, compare_tasks, with_compared
from turnmill.config.overlap import OverlapSettings
from turnmill.dedupe.filter import by_block
from turnmill.overlap.candidates import BAND, CANDIDATE, Thresholds, find_candidates, likeliest
from turnmill.store.catalog import BlockRecord
from turnmill.store.folder import Draft
from turnmill.transforms._common import Collect, FanOut, ForEach, flat_map, map_each
from turnmill.transforms._exchange import Exchange, Group
from turnmill.transforms._filtering import record_drops


class ScreenWords(beam.PTransform):
    """In and out: a `Draft`. Its blocks get their sketches, and lose what holds a protected item."""

    def __init__(self, settings: OverlapSettings) -> None:
        super().__init__()
        self._settings = settings

    def expand(self, draft: beam.PCollection) -> beam.PCollection:
        return (
            draft
            | "Read protected sets" >> map_each(plan_screen, self._settings)
            | ForEach("Reading words", attrgetter("tasks"), call, _with_screened)
        )


class DropAlike(beam.PTransform):
    """In and out: a `Draft` whose blocks have sketches. They lose their near-duplicates and near leaks."""

    def __init__(self, settings: OverlapSettings, spill: str | None) -> None:
        super().__init__()
        self._settings, self._spill = settings, spill

    def expand(self, draft: beam.PCollection) -> beam.PCollection:
        settings, spill = self._settings, self._spill
        sent = (
            draft
            | FanOut("Finding alike conversations", compare_tasks, settings)
            | "Send bands" >> flat_map(_send_bands).with_outputs("tasks", main="bands")
        )
        candidates = (
            {"bands": sent.bands}
            | "By band" >> Exchange(spill)
            | "Find candidates" >> flat_map(_find_candidates, Thresholds.of(settings.near_duplicates))
        )
        asked = (
            {"task": sent.tasks, "candidates": candidates}
            | "By later block" >> Exchange(spill)
            | "Ask" >> flat_map(_ask).with_outputs("chosen", main="requests")
        )
        answers = (
            {"task": sent.tasks, "requests": asked.requests}
            | "By asked block" >> Exchange(spill)
            | "Send shingles" >> flat_map(_answer)
        )
        changed = (
            {"task": sent.tasks, "chosen": asked.chosen, "answers": answers}
            | "By asking block" >> Exchange(spill)
            | "Confirm" >> flat_map(_confirm)
        )
        return (draft, changed) | "Record" >> Collect(with_compared, settings)


class DropEarlierStages(ForEach):
    """In and out: a `Draft`. A growing conversation that proves a leak or protected loses every version."""

    def __init__(self) -> None:
        super().__init__("Dropping earlier versions", plan_dropping_earlier, call, _with_dropped)


def _with_dropped(draft: Draft, changed: list[Numbered]) -> Draft:
    for number, record in changed:
        record_drops(draft.catalog.blocks[number], record)
    return draft.with_blocks(changed)


def _with_screened(screen: Screen, results: list[Screened]) -> Draft:
    for number, record, _ in results:
        record_drops(screen.draft.catalog.blocks[number], record)
    return with_screened(screen, results)


def _send_bands(task: CompareTask) -> Iterator[Any]:
    yield from task.by_bucket(task.bands())
    yield TaggedOutput("tasks", (task.info.number, task))


def _find_candidates(bucket: Group, thresholds: Thresholds) -> Iterator[Any]:
    for candidates in find_candidates(bucket.records("bands", BAND), thresholds):
        yield from by_block(candidates)


def _ask(group: Group) -> Iterator[Any]:
    (task,) = group.values["task"]
    if len(chosen := likeliest(group.records("candidates", CANDIDATE))):
        yield from task.requests(chosen)
        yield TaggedOutput("chosen", (group.key, chosen))


def _answer(group: Group) -> Iterator[Any]:
    (task,) = group.values["task"]
    if len(requests := group.records("requests", REQUEST)):
        yield from task.answers(requests)


def _confirm(group: Group) -> Iterator[tuple[int, BlockRecord]]:
    (task,) = group.values["task"]
    if len(chosen := group.records("chosen", CANDIDATE)):
        record = task.drop(task.matches(chosen, group.values["answers"]))
        record_drops(task.record, record)
        yield group.key, record
