"""What a planned trainer's checkpoint says: its plan, its step, and the loss of each showing so far.

The losses are Parquet files in a folder beside the checkpoints, which outlasts their rotation. A checkpoint
lists the files of its own history, so those of an abandoned run in the same folder are never mixed in.
"""

import json
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from turnmill.core.arrays import Ints, changes, run_ranks, values
from turnmill.core.errors import UsageError
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.fetch import episode_sides, fetch_episodes
from turnmill.dataset.folder import Store
from turnmill.exposure.view import QUOTED, Answer, View, quoted
from turnmill.planning.rows import Gaps, as_runs
from turnmill.storage.files import Files

LOSS_SCHEMA = pa.schema(
    [
        ("step", pa.int64()),
        ("episode_id", pa.int64()),
        ("source", pa.string()),
        ("loss", pa.float64()),
        ("tokens", pa.int64()),
    ]
)

_STATE_FILE = "trainer_state.json"
_STATE_KEY = "TurnmillPlan"  # the callback that keeps a `TrainedPlan` in it
_LOSS_FOLDER = "losses"

_WORST = 100
_SHOWINGS = ("first", "second", "later")
_SOURCE_PREFIX = "eval_loss/"


class TrainedPlan(msgspec.Struct, frozen=True):
    plan: str
    schedule_start: int = 0  # the step at which the learning rate's schedule began
    losses: tuple[str, ...] = ()  # names of files


@dataclass(frozen=True)
class Checkpoint:
    path: str
    trained: TrainedPlan
    step: int  # the next one to train on
    last_step: int  # where the trainer meant to stop
    logs: list[dict[str, Any]]

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """A checkpoint, or the latest in a model's folder."""
        given = os.path.abspath(os.path.expanduser(path))
        found = last_checkpoint(given) or given
        try:
            saved = json.loads(Path(found, _STATE_FILE).read_bytes())
            trained = msgspec.convert(saved["stateful_callbacks"][_STATE_KEY]["args"], TrainedPlan)
            return cls(found, trained, saved["global_step"], saved["max_steps"], saved["log_history"])
        except OSError as error:
            raise UsageError(
                f"{given} is no checkpoint, and holds none. Name a trainer's output folder on this machine, "
                f"or a folder in it that has a {_STATE_FILE}."
            ) from error
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"The checkpoint {found} does not say which plan it followed. Use one that a planned trainer "
                "saved, or load its model and train from step 0."
            ) from error

    def loss_files(self) -> list[Path]:
        return [Path(self.path).parent / _LOSS_FOLDER / name for name in self.trained.losses]

    def losses(self) -> pa.Table:
        """A line for each showing, in the order of the steps. `loss` is the mean of its `tokens`."""
        if not self.trained.losses:
            raise UsageError(f"The checkpoint {self.path} was saved without the losses of its episodes.")
        try:
            return pa.concat_tables(pq.read_table(path, schema=LOSS_SCHEMA) for path in self.loss_files())
        except (OSError, pa.ArrowException) as error:
            raise UsageError(
                f"Cannot read the losses of {self.path}: {error}. Keep the folder `{_LOSS_FOLDER}` beside it."
            ) from error


def last_checkpoint(folder: str) -> str | None:
    """The latest whole checkpoint, if any. The trainer's state is the last file of one to be written."""
    whole = (path.parent for path in Path(folder).glob(f"checkpoint-*/{_STATE_FILE}"))
    steps = {int(step): str(path) for path in whole if (step := path.name.partition("-")[2]).isdecimal()}
    return steps[max(steps)] if steps else None


def save_losses(folder: str, losses: pa.Table) -> str:
    """Write them beside the checkpoints in `folder`, and return the file's name."""
    sink = pa.BufferOutputStream()
    pq.write_table(losses, sink, compression="zstd")
    content = sink.getvalue().to_pybytes()
    name = f"{losses['step'][0].as_py():08}-{xxhash.xxh3_64_hexdigest(content)}.parquet"
    Files().write(os.path.join(os.path.abspath(folder), _LOSS_FOLDER, name), content)
    return name


def carry_losses(checkpoint: Checkpoint, folder: str) -> tuple[str, ...]:
    """Bring a checkpoint's losses to a run that resumes in `folder`. Returns the names that exist."""
    found = [path for path in checkpoint.loss_files() if path.exists()]
    for path in found:
        if not (copy := Path(folder, _LOSS_FOLDER, path.name).absolute()).exists():
            Files().write(str(copy), path.read_bytes())
    return tuple(path.name for path in found)


def mean_losses(losses: pa.Table, by: str) -> dict[Any, dict[str, Any]]:
    """The `loss` for each token and the `tokens`, for each value of a column."""
    finite = losses.filter(pc.is_finite(losses["loss"]))
    weighted = finite.append_column("total", pc.multiply(finite["loss"], finite["tokens"]))
    sums = weighted.group_by(by).aggregate([("total", "sum"), ("tokens", "sum")]).sort_by(by)
    return {
        each[by]: {"loss": each["total_sum"] / each["tokens_sum"], "tokens": each["tokens_sum"]}
        for each in sums.to_pylist()
    }


def loss_exposure(view: View, checkpoint: Checkpoint) -> Answer:
    """What the model made of the episodes that it was shown."""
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
    for episode in fetch_episodes(store, catalog, np.unique(ids[~erased.holds(ids)]), QUOTED):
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
