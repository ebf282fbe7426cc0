"""Where a training job stands: a plan and a step. No rank or world size is part of it."""

from typing import TypedDict

import msgspec

from turnmill.core.errors import TurnmillError, UsageError
from turnmill.dataset.catalog import Catalog, PlanRecord
from turnmill.planning import Plan
from turnmill.planning.segment import Segment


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
    saved = next((each for each in catalog.plans if each.id == state["plan"]), None)
    if saved is None:
        raise TurnmillError(
            f"The saved state follows plan {state['plan']}, which this dataset does not have: it is another "
            "dataset, or was overwritten since. Open the dataset that the job started on, or start afresh."
        )
    step = saved.plan.checked_step(state["step"])
    chosen = saved if plan_id is None else catalog.plan(plan_id)
    if _before(chosen.plan, step) != _before(saved.plan, step):
        raise UsageError(
            f"Plan {chosen.id} differs from the saved plan {saved.id} before step {step}, so a job cannot "
            "move over to it. "
            f"`turnmill run CONFIG --from-step {step} --plan {saved.id}` makes one that it can."
        )
    return chosen, step


def _before(plan: Plan, step: int) -> list[Segment]:
    """What decides the batches before `step`. More epochs change none of them."""
    return [msgspec.structs.replace(each, epochs=1) for each in plan.segments if each.first_step < step]
