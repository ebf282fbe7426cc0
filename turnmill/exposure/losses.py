"""What the model made of the episodes that it was shown, from the losses that its trainer saved."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.core.arrays import Ints, changes, run_ranks, values
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.checkpoints import Checkpoint, mean_losses
from turnmill.dataset.fetch import episode_sides, fetch_episodes
from turnmill.dataset.folder import Store
from turnmill.exposure.view import QUOTED, Answer, View, quoted
from turnmill.planning.rows import Gaps, as_runs

_WORST = 100
_SHOWINGS = ("first", "second", "later")
_SOURCE_PREFIX = "eval_loss/"


def loss_exposure(view: View, checkpoint: Checkpoint) -> Answer:
    losses, step = checkpoint.losses(), view.step
    losses = losses.filter(pc.less(losses["step"], step))
    ids, each = values(losses["episode_id"]), values(losses["loss"])
    earlier = _earlier_showings(view, values(losses["step"]), ids)
    numbered = losses.append_column("showing", pa.array(np.minimum(earlier, len(_SHOWINGS) - 1)))
    # A loss that is not a number is the worst of all, and JSON can give it only as null.
    worst = np.argsort(-np.where(np.isnan(each), np.inf, each), kind="stable")[:_WORST]
    texts = _texts(view.store, view.catalog, ids[worst])
    return {
        "recorded_steps": len(pc.unique(losses["step"])),
        "sources": mean_losses(losses, "source"),
        "showings": {_SHOWINGS[number]: mean for number, mean in mean_losses(numbered, "showing").items()},
        "validation": [
            _evaluation(log) for log in checkpoint.logs if "eval_loss" in log and log["step"] <= step
        ],
        "episodes": [
            line | {"loss": _finite(line["loss"])} | texts[line["episode_id"]]
            for line in losses.take(worst).to_pylist()
        ],
    }


def _earlier_showings(view: View, steps: Ints, ids: Ints) -> Ints:
    """How often each of these episodes was shown before. The plan tells of steps that saved no losses."""
    earlier = np.zeros(len(ids), np.int64)
    for start, stop in as_runs(steps):
        own = np.flatnonzero((start <= steps) & (steps < stop))
        own, times = (
            own[np.argsort(ids[own], kind="stable")],
            np.zeros(view.catalog.next_id("train"), np.int64),
        )
        for shown in replace(view, step=start).scan(lambda shown: shown) if start else ():
            times[shown.ids] = shown.times
        earlier[own] = times[ids[own]] + run_ranks(changes(ids[own]))
    return earlier


def _texts(store: Store, catalog: Catalog, ids: Ints) -> dict[int, Answer]:
    """Where each episode is from and what it says, unless `remove` has erased that."""
    texts = {int(each): dict.fromkeys(("conversation_id", "turn", "context", "text")) for each in ids}
    erased = Gaps(each.ids for block in catalog.blocks_of("train") for each in block.erased)
    if len(left := np.unique(ids[~erased.holds(ids)])):
        for episode in fetch_episodes(store, catalog, left).to_pylist():
            context, continuation = episode_sides(episode)
            texts[episode["episode_id"]] = {
                "conversation_id": episode["conversation_id"],
                "turn": episode["turn"],
                "context": "…" * (len(context) > QUOTED) + context[-QUOTED:],
                "text": quoted(continuation),
            }
    return texts


def _evaluation(log: dict[str, Any]) -> Answer:
    named = {
        name.removeprefix(_SOURCE_PREFIX): loss
        for name, loss in log.items()
        if name.startswith(_SOURCE_PREFIX)
    }
    return {"step": log["step"], "loss": _finite(log["eval_loss"]), "sources": named}


def _finite(loss: float) -> float | None:
    return loss if math.isfinite(loss) else None
