"""What each step of a plan was planned to hold, and whether the dataset can still give it."""

import numpy as np

from turnmill.core.errors import TurnmillError
from turnmill.planning import Plan, RowSlots
from turnmill.planning.rows import Gaps, RowTable
from turnmill.training.snapshot import Snapshot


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
