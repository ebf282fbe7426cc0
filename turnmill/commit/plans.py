"""Choosing the plan for a dataset as it now stands."""

from typing import NamedTuple

from msgspec.structs import replace

from turnmill.config import BatchSettings
from turnmill.core.errors import UsageError
from turnmill.dataset.catalog import Catalog, PlanRecord
from turnmill.dataset.folder import signature
from turnmill.dataset.plans import live_rows, retirements
from turnmill.planning import Plan, segment_for

_NO_PLAN = "--from-step continues a plan, and {} has none yet. Leave it out."


class Resume(NamedTuple):
    """Where a trainer is, for a new plan to keep the steps that it has taken."""

    from_step: int | None = None
    from_plan: str | None = None  # by default, the one that it is taken to be on


NO_RESUME = Resume()


def with_plan(
    catalog: Catalog, settings: BatchSettings, resume: Resume = NO_RESUME, *, is_automatic: bool = False
) -> Catalog:
    """The catalog with the right plan last. A plan that is not the current one has no manifests yet.

    A plan `is_automatic` where nobody asked for it, as after a removal. It stands in for the one before it.
    """
    plan = _next_plan(catalog, settings, *resume)
    content = sum(block.digest for block in catalog.blocks_of("train")) % 2**53
    plan_id = signature(plan.id, content)[:12]
    if catalog.plans and catalog.plan().id == plan_id:
        return catalog
    new = PlanRecord(
        plan_id, plan, stands_in_for=_followed(catalog).id if is_automatic and catalog.plans else None
    )
    record = next((each for each in catalog.plans if each.id == plan_id), new)
    return replace(
        catalog, plans=(*(each for each in catalog.plans if each is not record), record), manifests=()
    )


def require_resumable(catalog: Catalog | None, settings: BatchSettings, resume: Resume, output: str) -> None:
    """Refuse, before any work, a step or a plan that the dataset lacks."""
    if resume.from_step and not catalog:
        raise UsageError(_NO_PLAN.format(output))
    if resume.from_step and catalog:
        _next_plan(catalog, settings, *resume)


def _next_plan(
    catalog: Catalog, settings: BatchSettings, from_step: int | None, from_plan: str | None
) -> Plan:
    as_of = max((each.commit for each in retirements(catalog)), default=0)
    repeats = {name: record.source.repeat for name, record in catalog.sources.items()}
    segment = segment_for(settings, live_rows(catalog), repeats, from_step or 0, as_of)
    if not catalog.plans:
        if from_step:
            raise UsageError(_NO_PLAN.format("this dataset"))
        return Plan((segment,))
    current = catalog.plan().plan
    # A plan that was continued stays as it is until the episodes or the settings change.
    if from_step is None and replace(current.segments[-1], first_step=0) == segment:
        return current
    return (catalog.plan(from_plan) if from_plan else _followed(catalog)).plan.continued(segment)


def _followed(catalog: Catalog) -> PlanRecord:
    """The plan that a trainer under way is taken to be on: the current one, or the one it stands in for."""
    return catalog.plan(catalog.plan().stands_in_for)
