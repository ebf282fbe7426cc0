"""Hugging Face's Trainer, made to follow a dataset's plan and to record it in each checkpoint."""

import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Sampler
from transformers import DataCollatorForSeq2Seq, Trainer, TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from turnmill.core.errors import UsageError
from turnmill.episodes.tokenizer import Encoder
from turnmill.training.arguments import (
    check_arguments,
    check_steps,
    check_template,
    check_tokens,
    checked_example,
)
from turnmill.training.dataset import Dataset
from turnmill.training.feeding import BatchShape, attention_crosses, collate_rows, reshaped, safe_shape
from turnmill.training.pytorch import Example, PlannedBatchSampler, training_set
from turnmill.training.steps import State


class FollowsPlan(Trainer):
    """Goes before any Trainer among a class's bases. `train_dataset` is what `open_dataset` returned.

    One optimizer step is one step of the plan, and a checkpoint records which plan that is.
    """

    data_collator: Any

    def __init__(self, *positional: Any, train_dataset: Dataset, **options: Any) -> None:
        if not isinstance(train_dataset, Dataset):
            raise UsageError("train_dataset must be what turnmill.open_dataset returns.")
        self.data = self._opened = train_dataset
        self._has_own_collator = options.get("data_collator") is not None
        if self._has_own_collator and train_dataset.settings.pack:
            raise UsageError(
                "A data_collator could let a row's sequences attend to each other. Leave it out."
            )
        options = self._with_defaults(options)
        evaluates_own = train_dataset.count("validation") > 0 and options.get("eval_dataset") is None
        stand_in = self._stand_in()
        options |= {"eval_dataset": stand_in} if evaluates_own else {}
        super().__init__(*positional, train_dataset=stand_in, **options)
        check_arguments(self.args, train_dataset)
        # Only now is the tokenizer final: a trainer may load it, or change its template.
        self._encoder = Encoder(self.processing_class, train_dataset.settings.chat_template)
        if template := train_dataset.settings.chat_template:
            # The tokenizer is saved with the model, which must be prompted as it was trained.
            self._encoder.tokenizer.chat_template = template
        # cuDNN compiles attention anew for each shape, which padding to a multiple keeps few.
        multiple = getattr(self.args, "pad_to_multiple_of", None) if self.args.device.type == "cuda" else None
        self._multiple: int = multiple or 1
        if train_dataset.settings.pack:
            check_tokens(self._encoder, train_dataset)
            self.data_collator = _RowCollator(self.data_collator, self._multiple)
        else:
            check_template(self._encoder, train_dataset)
        if evaluates_own:
            self.eval_dataset = self._validation_sample()
        self._shape: list[BatchShape | None] = []  # once it is known
        self._logged_to = 0
        self.add_callback(EpochEnds(lambda: self.data))

    def train(self, resume_from_checkpoint: Any = None, *positional: Any, **options: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = last_checkpoint(self.args.output_dir)
            if checkpoint is None:
                raise UsageError(f"{self.args.output_dir} has no checkpoint to resume from.")
        self.data = self._opened.resumed(saved_state(checkpoint)) if checkpoint else self._opened
        if self.data.start_step and not checkpoint:
            raise UsageError("A trainer resumes from its checkpoint. Open the dataset without `state`.")
        check_steps(self.args, self.data, self.get_total_train_batch_size(self.args))
        # One epoch of the loader holds all of the plan's.
        asked_epochs, self.args.num_train_epochs = self.args.num_train_epochs, 1
        self.add_callback(TurnmillPlan(self.data.plan_id))
        self._shape, self._logged_to = [], self.data.start_step
        try:
            return super().train(os.fspath(checkpoint) if checkpoint else None, *positional, **options)
        finally:
            self.remove_callback(TurnmillPlan)
            self.args.num_train_epochs = asked_epochs

    def get_train_dataloader(self) -> DataLoader:
        """A loader that Accelerate does not prepare, since that would shard the plan a second time."""
        args, accumulation = self.args, self.args.gradient_accumulation_steps
        place = {} if args.world_size > 1 else {"rank": 0, "world_size": 1}
        sampler = PlannedBatchSampler(self.data, accumulation=accumulation, **place)
        if self.data.settings.pack:
            collate: Any = partial(collate_rows, multiple=self._multiple)
        else:
            collate = _EpisodeCollator(self._encoder, self.data_collator)
        return DataLoader(
            training_set(self.data),
            batch_sampler=_FromStepZero(sampler, self.data.start_step * accumulation),
            collate_fn=collate,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
        )

    def training_step(self, model: Any, inputs: Any, *positional: Any, **options: Any) -> Any:
        if "attention_mask" not in inputs:
            inputs = self._kept_apart(model, inputs)
        elif not self._has_own_collator and (shape := self._safe_shape(model)):
            inputs = reshaped(inputs, shape, self._multiple)
        return super().training_step(model, inputs, *positional, **options)

    def prediction_step(self, model: Any, inputs: Any, *positional: Any, **options: Any) -> Any:
        if "attention_mask" not in inputs:
            inputs = self._kept_apart(model, inputs)
        return super().prediction_step(model, inputs, *positional, **options)

    def log(self, logs: dict[str, Any], *positional: Any, **options: Any) -> None:
        """Name the plan's steps that a loss is the mean of. They count from 0, and the trainer's from 1."""
        if "loss" in logs:
            done = self.state.global_step
            logs |= {"first_plan_step": self._logged_to, "last_plan_step": done - 1}
            self._logged_to = done
        super().log(logs, *positional, **options)

    def _kept_apart(self, model: Any, inputs: Any) -> Any:
        if "position_ids" not in inputs:
            return inputs
        if (shape := self._safe_shape(model)) is None:
            raise attention_crosses()
        return (
            reshaped(inputs, shape, self._multiple)
            if shape is BatchShape.FLAT and "seq_idx" in inputs
            else inputs
        )

    def _safe_shape(self, model: Any) -> BatchShape | None:
        """The shape that keeps sequences apart. It is tried at the first batch, once the model is set up."""
        if not self._shape:
            config = self.accelerator.unwrap_model(model).config
            # One long line costs FlashAttention nothing, and DataParallel would cut the bounds apart.
            is_flat = "flash" in str(config._attn_implementation) or getattr(self.args, "padding_free", False)
            shapes = [BatchShape.FLAT] if is_flat else [BatchShape.LINES, BatchShape.FLAT]
            if self.args.n_gpu > 1 and self.data.settings.pack:
                raise UsageError("One process cannot share packed rows between GPUs. Start it with torchrun.")
            with self.accelerator.autocast():
                self._shape = [None if self.args.n_gpu > 1 else safe_shape(model, shapes)]
        return self._shape[0]

    def _validation_sample(self) -> list[Any]:
        data = self.data
        if data.settings.pack:
            return [*map(_Packed, data.token_rows(data.validation_rows(), "validation").to_pylist())]
        episodes = data.episodes(data.validation_ids(), "validation").to_pylist()
        return [checked_example(self._encoder, each) for each in episodes]

    def _with_defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        return options

    def _stand_in(self) -> Any:
        """What the base class is given as its dataset, which it may look at but never trains on."""
        return training_set(self.data)


class PlannedTrainer(FollowsPlan):
    """`transformers.Trainer` for a causal language model. `processing_class` is its tokenizer."""

    def __init__(self, *positional: Any, processing_class: Any, **options: Any) -> None:
        super().__init__(*positional, processing_class=processing_class, **options)

    def _with_defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        if self._has_own_collator:
            return options
        tokenizer = options["processing_class"]
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return options | {"data_collator": DataCollatorForSeq2Seq(tokenizer)}


def last_checkpoint(folder: str) -> str | None:
    """The latest whole checkpoint, if any. The trainer's state is the last file of one to be written."""
    whole = (path.parent for path in Path(folder).glob(f"checkpoint-*/{TRAINER_STATE_NAME}"))
    steps = {int(step): str(path) for path in whole if (step := path.name.partition("-")[2]).isdecimal()}
    return steps[max(steps)] if steps else None


class _FromStepZero(Sampler):
    """Gives empty batches for a resumed trainer to skip, and then the plan's from the saved step."""

    def __init__(self, sampler: PlannedBatchSampler, skipped: int) -> None:
        self._sampler, self._skipped = sampler, skipped

    def __len__(self) -> int:
        return self._skipped + len(self._sampler)

    def __iter__(self) -> Iterator[list[Any]]:
        return chain(repeat([], self._skipped), self._sampler)


class _Packed(NamedTuple):
    """A row to evaluate on. From a dict, a trainer may remove `position_ids` as an unused column."""

    row: Example


class _RowCollator:
    """Packed rows, or the examples of an `eval_dataset` that the user passed."""

    def __init__(self, pad: Callable[[list[Any]], Any], multiple: int) -> None:
        self._pad, self._multiple = pad, multiple

    def __call__(self, examples: list[Any]) -> Any:
        if isinstance(examples[0], _Packed):
            return collate_rows([each.row for each in examples], self._multiple)
        return self._pad(examples)


class _EpisodeCollator:
    def __init__(self, encoder: Encoder, pad: Callable[[list[Any]], Any]) -> None:
        self._encoder, self._pad = encoder, pad

    def __call__(self, episodes: list[Example]) -> Any:
        return self._pad([checked_example(self._encoder, each) for each in episodes])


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
