"""Comparing staged blocks with each other, by their fingerprints alone."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import apache_beam as beam

from turnmill.dedupe.contest import VERDICT, Contest, Entrant, by_block, by_bucket, entrants, settle
from turnmill.store.catalog import BlockRecord
from turnmill.store.folder import Draft
from turnmill.transforms._exchange import Delivery, Exchange
from turnmill.transforms._steps import Collect, FanOut, flat_step, record_metrics


class HoldContests(beam.PTransform):
    """In and out: a `Draft`. Each contest in turn settles the fates of its blocks' episodes."""

    def __init__(self, kinds: Sequence[type[Contest]], spill: str | None) -> None:
        super().__init__()
        self._kinds, self._spill = kinds, spill

    def expand(self, draft: beam.PCollection) -> beam.PCollection:
        for kind in self._kinds:
            draft = draft | kind.__name__ >> _HoldContest(kind, self._spill)
        return draft


class _HoldContest(beam.PTransform):
    def __init__(self, kind: type[Contest], spill: str | None) -> None:
        super().__init__()
        self._kind, self._spill = kind, spill

    def expand(self, draft: beam.PCollection) -> beam.PCollection:
        entered = (
            draft
            | FanOut(self._kind.ACTIVITY, entrants, self._kind)
            | "Claim" >> flat_step(_enter).with_outputs("verdicts", "entrants", main="claims")
        )
        judged = (
            {"claims": entered.claims}
            | "By key" >> Exchange(self._spill)
            | "Judge" >> flat_step(_judge, self._kind)
        )
        settled = (
            {"entrant": entered.entrants, "own": entered.verdicts, "others": judged}
            | "By block" >> Exchange(self._spill)
            | "Settle" >> flat_step(_settle)
        )
        return (draft, settled) | "Record" >> Collect(_with_settled)


def _enter(task: tuple[Entrant, Contest]) -> Iterator[Any]:
    entrant, contest = task
    claims, verdicts = contest.enter(entrant)
    yield from by_bucket(claims, entrant)
    yield beam.pvalue.TaggedOutput("entrants", (entrant.number, entrant))
    yield beam.pvalue.TaggedOutput("verdicts", (entrant.number, verdicts))


def _judge(bucket: Delivery, kind: type[Contest]) -> Iterator[Any]:
    return by_block(kind.judge(bucket.records("claims", kind.CLAIM)))


def _settle(delivery: Delivery) -> Iterator[tuple[int, BlockRecord]]:
    (entrant,) = delivery.values["entrant"]
    delivery.values["own"] += delivery.values["others"]
    if len(verdicts := delivery.records("own", VERDICT)):
        record = settle(entrant, verdicts)
        record_metrics(_fates(record) - _fates(entrant.record))
        yield entrant.number, record


def _fates(record: BlockRecord) -> Counter[str]:
    return sum((Counter(tally.fates) for tally in record.tallies), Counter())


def _with_settled(draft: Draft, settled: list[tuple[int, BlockRecord]]) -> Draft:
    return draft.with_blocks(settled)
