"""`turnmill batch`: the episodes of one step."""

import json
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from textwrap import TextWrapper
from typing import Annotated, Any

import numpy as np
import typer

from turnmill.core.errors import UsageError
from turnmill.core.terminal import console, excerpt, say, warn
from turnmill.dataset.fetch import episode_sides, fetch_episodes, planned_episodes
from turnmill.dataset.folder import Store
from turnmill.dataset.plans import plan_of_rows
from turnmill.exposure.api import asked_about
from turnmill.exposure.report.wording import counted
from turnmill.pipelines.commands.arguments import CheckpointPath, Dataset, PlanId
from turnmill.pipelines.commands.display import subject_of
from turnmill.planning.rows import Gaps
from turnmill.storage.files import absolute

_SHOWN = 120
_LABEL_WIDTH = 19


def batch(
    dataset: Dataset,
    step: Annotated[int | None, typer.Option(metavar="S", help="The plan's step, from 0.")] = None,
    logged_step: Annotated[
        int | None, typer.Option(metavar="N", help="The step as Trainer logs it, from 1.")
    ] = None,
    rank: Annotated[int, typer.Option(metavar="R", help="Show only this process's share.")] = 0,
    world_size: Annotated[int, typer.Option(metavar="W", help="The number of training processes.")] = 1,
    plan: PlanId = None,
    checkpoint: CheckpointPath = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """Show the episodes of one training step."""
    store = Store(absolute(dataset))
    catalog = store.catalog()
    plan, saved, subject = asked_about(catalog, plan, checkpoint)
    record, steps = catalog.plan(plan), plan_of_rows(store, catalog, plan)
    step = _plan_step(step, logged_step, steps.total_steps)
    (rows, is_padding), as_of = steps.rows(step, rank, world_size), steps.segment_at(step).as_of
    sizes, ids = planned_episodes(store, catalog, rows, as_of)
    found = fetch_episodes(store, catalog, ids, None if as_json else _SHOWN)
    paddings = np.repeat(is_padding, sizes).tolist()
    episodes = (each | {"is_padding": flag} for each, flag in zip(found, paddings, strict=True))
    if as_json:
        for episode in episodes:
            print(json.dumps(episode))
    else:
        slots = np.repeat(rank * len(rows) + np.arange(len(rows)), sizes).tolist()
        heading = f"Step {step:,} of plan {record.id}, which Trainer logs as step {step + 1:,}"
        _print_batch(heading, episodes, slots)
        say(f"\n{subject_of(subject, record.id)}")
    if saved and step >= saved.step:
        warn(f"The checkpoint was saved before this step, after the one that Trainer logs as {saved.step:,}.")
    if retired := np.unique(ids[steps.table.retired_ids.holds(ids)]).tolist():
        warn(f"These episodes were retired after this step was planned: {', '.join(map(str, retired))}.")
    erased = Gaps(each.rows for block in catalog.blocks for each in block.erased if each.commit > as_of)
    if erased.holds(rows).any():
        warn("Episodes that were removed after this step was planned are left out.")


def _plan_step(step: int | None, logged_step: int | None, total: int) -> int:
    if step is not None and logged_step is None:
        return step
    if step is not None or logged_step is None:
        raise UsageError(
            "Give one of --step, which counts from 0, and --logged-step, as Trainer counts from 1."
        )
    if not 1 <= logged_step <= total:
        raise UsageError(f"--logged-step is {logged_step}. Trainer logs this plan's steps as 1 to {total}.")
    return logged_step - 1


def _print_batch(heading: str, episodes: Iterable[dict[str, Any]], slots: list[int]) -> None:
    """Each conversation's episodes under its name, which is never folded, so that it can be copied."""
    say(heading)
    # A packed step has thousands of episodes, for which a table of `rich` would take seconds.
    wrapper = TextWrapper(max(console().width - _LABEL_WIDTH, _LABEL_WIDTH))
    placed = (
        ((slot, each["is_padding"], each["source"], each["conversation_id"]), each)
        for slot, each in zip(slots, episodes, strict=True)
    )
    for (slot, is_padding, source, conversation), own in groupby(placed, key=itemgetter(0)):
        named = f", conversation {excerpt(conversation, _SHOWN)}" if conversation else ""
        say(f"\nSlot {slot}{' (padding)' * is_padding}: source {source}{named}")
        for _, episode in own:
            context, continuation = episode_sides(episode)
            ending = "…" * (len(context) > _SHOWN) + excerpt(context[-_SHOWN:], _SHOWN)
            tokens = counted(episode["tokens"], "token") if isinstance(episode.get("tokens"), int) else ""
            answer = f"→ {excerpt(continuation, _SHOWN)}"
            for label, text in ((f"episode {episode['episode_id']}", ending), (tokens, answer)):
                print(f"  {label} ".ljust(_LABEL_WIDTH) + f"\n{' ' * _LABEL_WIDTH}".join(wrapper.wrap(text)))
