"""Where a training job stands in a plan, what each step was planned to hold, and whether it can be given."""

from typing import TypedDict

import msgspec
import numpy as np

from turnmill.core.errors import TurnmillError, UsageError
from turnmill.dataset.catalog import Catalog, PlanRecord
from turnmill.planning import Plan, RowSlots
from turnmill.planning.rows import Gaps, RowTable
from turnmill.training.snapshot import Snapshot


class State(TypedDict):
    plan: str
    step: int  # the next one to train on


def pinned_plan(catalog: Catalog, plan_id: str | None, state: State | None) -> tuple[PlanRecord, int]:
    """The plan to follow, and the step to start at. `plan_id` may name a plan that continues the state's."""
    if state is None:
        return catalog.plan(plan_id), 0
    try:
        state = msgspec.convert(state, State)
    except msgspec.ValidationError as error:
        raise UsageError(f"That is not a reader's state: {error}. Pass what `state()` returned.") from None
    if not any(each.id == state["plan"] for each in catalog.plans):
        raise TurnmillError(
            f"The saved state follows plan {state['plan']}, which this dataset does not have: it is another "
            "dataset, or was overwritten since. Open the dataset that the job started on, or start afresh."
        )
    saved = catalog.plan(state["plan"])
    step = saved.plan.checked_step(state["step"])
    chosen = saved if plan_id is None else catalog.plan(plan_id)
    if not chosen.plan.keeps(saved.plan, step):
        raise UsageError(
            f"Plan {chosen.id} differs from the saved plan {saved.id} before step {step}, so a job cannot "
            "move over to it. "
            f"`turnmill run CONFIG --from-step {step} --plan {saved.id}` makes one that it can."
        )
    return chosen, step


class PlannedSteps:
    def __init__(self, snapshot: Snapshot, plan: Plan, plan_id: str) -> None:
        self._snapshot, self._plan, self._plan_id = snapshot, plan, plan_id
        self._erased = [each for record in snapshot.catalog.blocks for each in record.erased]
        # A plan may show an episode that was retired after its first segment was made.
        first = (each.ids for each in plan.table.retired if each.commit <= plan.segments[0].as_of)
        self.gone_ids = Gaps([*first, *(each.ids for each in self._erased)])
        self._tables: dict[int, tuple[RowTable, Gaps]] = {}

    def table_at(self, step: int) -> RowTable:
        """Which episodes the rows held when this step was planned."""
        return self._known_at(step)[0]

    def slots(self, start: int, most: int, rank: int, world_size: int) -> tuple[int, RowSlots]:
        """One rank's slots of up to `most` steps from `start`, and the step after them.

        They end with their segment, and before a step that cannot be given.
        """
        plan = self._plan
        slots = plan.rows(start, rank, world_size)
        size, lost = len(slots.rows), self._known_at(start)[1]
        stop = min(start + most, plan.part_at(start).stop)
        if stop == start + 1 and not lost:
            return stop, slots
        of_all_ranks = plan.rows_between(start, stop)
        if lost and len(gone := np.flatnonzero(lost.holds(of_all_ranks.rows))):
            stop = start + int(gone[0]) // (size * world_size)
            if stop == start:
                raise self._cannot_give(start, start)
        own = (each.reshape(-1, world_size, size)[: stop - start, rank].ravel() for each in of_all_ranks)
        return stop, RowSlots._make(own)

    def require(self, steps: range) -> None:
        """Refuse now, and not hours into a job, if one of the steps cannot be given."""
        for _, own in self._plan.spans(steps.start, steps.stop):
            if lost := self._known_at(own.start)[1]:
                rows = lost.listed()
                found = self._plan.row_showings(rows, rows, own.stop).steps
                if len(found := found[found >= own.start]):
                    raise self._cannot_give(int(found[0]), steps.start)

    def _known_at(self, step: int) -> tuple[RowTable, Gaps]:
        """The table of the step's segment, and the rows from which an episode has been erased since."""
        as_of = self._plan.segment_at(step).as_of
        if as_of not in self._tables:
            lost = Gaps(each.rows for each in self._erased if each.commit > as_of)
            self._tables[as_of] = self._snapshot.table(as_of), lost
        return self._tables[as_of]

    def _cannot_give(self, step: int, start: int) -> TurnmillError:
        return TurnmillError(
            f"Step {step} of plan {self._plan_id} held an episode that has been removed, so it cannot be "
            f"given as planned. To go on from step {start} without it, run `turnmill run CONFIG --from-step "
            f"{start} --plan {self._plan_id}`, and pass the id of the new plan to open_dataset as `plan`."
        )
