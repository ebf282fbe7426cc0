"""What a commit does to committed episodes: it retires some, and brings back those that they kept out."""

from functools import partial
from operator import attrgetter, call

import apache_beam as beam

from turnmill.commit.earlier_versions import plan_retiring_changed
from turnmill.commit.readmission import plan_copies, plan_reopening, with_copies, with_reopened
from turnmill.store.folder import Draft
from turnmill.transforms._common import ForEach, map_each


class Supersede(beam.PTransform):
    """In and out: a `Draft`. Its committed blocks lose the episodes that new rows have changed."""

    def expand(self, draft: beam.PCollection) -> beam.PCollection:
        return (
            draft
            | "Note blocks" >> map_each(Draft.noting_committed)
            | ForEach("Retiring changed episodes", plan_retiring_changed, call, Draft.with_blocks)
        )


class Reopen(ForEach):
    """In and out: a `Draft`. What was like a conversation that is gone is open to be compared again."""

    def __init__(self) -> None:
        super().__init__("Reopening drops", partial(plan_reopening, will_compare=True), call, with_reopened)


class Revive(beam.PTransform):
    """In and out: a `Draft`, which gains the episodes that were dropped for those it has lost."""

    def expand(self, draft: beam.PCollection) -> beam.PCollection:
        return (
            draft
            | ForEach("Finding episodes to bring back", plan_reopening, call, plan_copies)
            | ForEach("Bringing episodes back", attrgetter("tasks"), call, with_copies)
        )
