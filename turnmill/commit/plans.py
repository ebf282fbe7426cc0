"""Choosing the plan for a dataset as it now stands."""

from typing import NamedTuple

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from turnmill.config import BatchSettings
from turnmill.core.errors import UsageError
from turnmill.dataset.catalog import PLAN_FILES, Catalog, PlanEntry, PlanRecord
from turnmill.dataset.folder import Store, checksum, signature
from turnmill.dataset.plans import encode_top_up, live_rows, plan_of_rows, retirements, source_repeats
from turnmill.planning import Plan, Segment, segment_for
from turnmill.planning.segment import MAX_TOPPED_UP, TopUp

_NO_PLAN = "--from-step continues a plan, and {} has none yet. Leave it out."


class Resume(NamedTuple):
    """Where a trainer is, for a new plan to keep the steps that it has taken."""

    from_step: int | None = None
    from_plan: str | None = None  # by default, the one that it is taken to be on


NO_RESUME = Resume()


def with_plan(
    store: Store,
    catalog: Catalog,
    settings: BatchSettings,
    resume: Resume = NO_RESUME,
    *,
    is_automatic: bool = False,
) -> Catalog:
    """The catalog with the right plan last. A plan that is not the current one has no manifests yet.

    A plan `is_automatic` where nobody asked for it, as after a removal. It stands in for the one before it.
    """
    new, listing = _chosen(store, catalog, settings, resume)
    if catalog.plans and catalog.plan().id == new.id:
        return catalog
    if listing:
        store.put(PLAN_FILES, listing, ".arrow")
    if is_automatic and catalog.plans:
        new = replace(new, stands_in_for=_followed(catalog).id)
    entry = next((each for each in catalog.plans if each.id == new.id), new)
    earlier = (_without_measures(store, each) for each in catalog.plans if each is not entry)
    return replace(catalog, plans=(*earlier, entry), manifests=())


def has_plan(store: Store, catalog: Catalog, settings: BatchSettings, resume: Resume) -> bool:
    """Whether the current plan is the right one already. This writes nothing."""
    return bool(catalog.plans) and _chosen(store, catalog, settings, resume)[0].id == catalog.plan().id


def require_resumable(catalog: Catalog | None, settings: BatchSettings, resume: Resume, output: str) -> None:
    """Refuse, before any work, a step or a plan that the dataset lacks."""
    if resume.from_step and not catalog:
        raise UsageError(_NO_PLAN.format(output))
    if resume.from_step and catalog:
        segment = segment_for(settings, live_rows(catalog), {}, resume.from_step, _as_of(catalog))
        _continued(catalog, segment, resume.from_plan)


def _chosen(
    store: Store, catalog: Catalog, settings: BatchSettings, resume: Resume
) -> tuple[PlanEntry, pa.Buffer | None]:
    """The right plan, and the file that is still to be stored if it ends in a new top-up."""
    repeats = source_repeats(store, catalog)
    segment = segment_for(settings, live_rows(catalog), repeats, resume.from_step or 0, _as_of(catalog))
    base, listing = catalog.plan() if catalog.plans else None, None
    if base and resume.from_step is None and _basis(base.plan.segments[-1]) == _basis(segment):
        # A plan that was continued stays as it is until the episodes or the settings change.
        segment = base.plan.segments[-1]
    elif (base := _continued(catalog, segment, resume.from_plan)) and settings.replay is not None:
        segment, listing = _top_up(plan_of_rows(store, catalog, base.id), segment, settings.replay)
    plan = base.plan.continued(segment) if base else Plan((segment,))
    content = sum(block.digest for block in catalog.blocks_of("train")) % 2**53
    continues = base.id if base and segment.first_step else None
    return PlanEntry.of(signature(plan.id, content)[:12], plan, continues), listing


def _as_of(catalog: Catalog) -> int:
    return max((each.commit for each in retirements(catalog)), default=0)


def _basis(segment: Segment) -> str:
    """A checksum of the rows and the settings that a segment was planned for."""
    return segment.top_up.basis if segment.top_up else signature(replace(segment, first_step=0))[:16]


def _continued(catalog: Catalog, segment: Segment, plan_id: str | None) -> PlanRecord | None:
    """The plan of which the segment keeps some steps, if it keeps any. Refuses a step that the plan lacks."""
    if not catalog.plans:
        if segment.first_step:
            raise UsageError(_NO_PLAN.format("this dataset"))
        return None
    record = catalog.plan(plan_id) if plan_id else _followed(catalog)
    return record if len(record.plan.continued(segment).segments) > 1 else None


def _top_up(plan: Plan, segment: Segment, replay: float) -> tuple[Segment, pa.Buffer]:
    """The segment that shows only what the rows still lack of this one's showings, and its file."""
    if segment.episodes > MAX_TOPPED_UP:
        raise UsageError(
            f"batches.replay takes a dataset of up to {MAX_TOPPED_UP:,} rows, and this one has "
            f"{segment.episodes:,}. Leave it out, or use episodes.pack for fewer rows."
        )
    listed = plan.top_up(segment, replay)
    data = encode_top_up(listed)
    top_up = TopUp(int(listed.counts.sum()), _basis(segment), checksum(data), len(data))
    return replace(segment, epochs=1, passes_per_epoch=1, shares=(), top_up=top_up), data


def _without_measures(store: Store, entry: PlanEntry) -> PlanEntry:
    """The entry with its measures in a file, since every reader parses dataset.json and few ask for them."""
    if not entry.measures:
        return entry
    stored = store.put(PLAN_FILES, msgspec.json.encode(entry.measures), ".json")
    return replace(entry, measures=None, measures_file=stored)


def _followed(catalog: Catalog) -> PlanRecord:
    """The plan that a trainer under way is taken to be on: the current one, or the one it stands in for."""
    return catalog.plan(catalog.plan().stands_in_for)
