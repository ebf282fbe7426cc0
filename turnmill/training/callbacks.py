"""Tying a trainer's checkpoints, epochs and logs to the plan."""

import json
import os
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from turnmill.core.errors import UsageError
from turnmill.training.dataset import Dataset
from turnmill.training.state import State


class TurnmillPlan(TrainerCallback, ExportableState):
    """Puts the plan's id into each checkpoint's trainer_state.json, under this class's name."""

    def __init__(self, plan: str) -> None:
        self._plan = plan

    def state(self) -> dict[str, Any]:
        return {"args": {"plan": self._plan}, "attributes": {}}


class EpochEnds(TrainerCallback):
    """Saves, evaluates and logs at the end of the plan's epochs, where the arguments ask for that."""

    def __init__(self, data: Callable[[], Dataset]) -> None:
        self._data = data

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        data, step = self._data(), state.global_step
        # The trainer sees to the last one itself.
        if step < state.max_steps and data.plan.progress(step).epoch_end == step:
            control.should_save |= args.save_strategy == "epoch"
            control.should_evaluate |= args.eval_strategy == "epoch"
            control.should_log |= args.logging_strategy == "epoch"


def saved_state(checkpoint: str) -> State:
    try:
        with open(os.path.join(checkpoint, TRAINER_STATE_NAME), "rb") as file:
            saved = json.load(file)
        plan = saved["stateful_callbacks"][TurnmillPlan.__name__]["args"]["plan"]
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(
            f"The checkpoint {checkpoint} does not say which plan it followed. Resume from one that this "
            "trainer saved, or load its model and train from step 0."
        ) from error
    return State(plan=plan, step=saved["global_step"])
