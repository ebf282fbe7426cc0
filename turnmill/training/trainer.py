"""Hugging Face's Trainer, made to follow a dataset's plan and to record it in each checkpoint."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Sampler
from transformers import DataCollatorForSeq2Seq, ProcessorMixin, Trainer, TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from turnmill.core.errors import UsageError
from turnmill.core.terminal import say
from turnmill.episodes.tokenizer import IGNORED, Encoder
from turnmill.training.arguments import (
    check_arguments,
    check_steps,
    check_template,
    check_tokens,
    checked_example,
)
from turnmill.training.dataset import Dataset
from turnmill.training.feeding import check_attention, choose_feeding, language_model, row_tokens
from turnmill.training.model_inputs import BatchShape, Feeding, ModelInputs, collate_rows
from turnmill.training.pytorch import Example, PlannedBatchSampler, of_all_ranks, training_set
from turnmill.training.steps import State
from turnmill.training.tree_attention import using_attention

_ROWS = "turnmill_rows"  # the key under which a batch of the dataset carries its `_DeviceRows`
# What a rank runs while others have passes left. Its loss is divided by infinity.
_IDLE_ROW = {"input_ids": [0, 0], "labels": [IGNORED, 0]}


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
        tokenizer = _tokenizer_of(self.processing_class)
        self._encoder = Encoder(tokenizer, train_dataset.settings.chat_template)
        if template := train_dataset.settings.chat_template:
            # The tokenizer is saved with the model, which must be prompted as it was trained.
            tokenizer.chat_template = self.processing_class.chat_template = template
        # cuDNN compiles attention anew for each shape, which padding to a multiple keeps few.
        multiple = getattr(self.args, "pad_to_multiple_of", None) if self.args.device.type == "cuda" else None
        self._multiple: int = multiple or 1
        if train_dataset.settings.pack:
            check_tokens(self._encoder, train_dataset)
            if self.args.n_gpu > 1:
                raise UsageError("One process cannot share packed rows between GPUs. Start it with torchrun.")
        else:
            check_template(self._encoder, train_dataset)
        self.data_collator = _BatchCollator(self.data_collator)
        if evaluates_own:
            self.eval_dataset = self._validation_sample()
        if self.args.n_gpu <= 1:
            # Some classes opt out, and would then weigh a step's batches alike, however many labels each has.
            self.model_accepts_loss_kwargs = True
        # Text gives no gradient to a model's layers for images, and the ranks would wait for one.
        has_more_than_text = self._config.get_text_config() is not self._config
        if (
            has_more_than_text
            and self.args.ddp_find_unused_parameters is None
            and self.accelerator.ddp_handler
        ):
            self.accelerator.ddp_handler.find_unused_parameters = True
        self.feeding: Feeding | None = None  # chosen at the first batch, once the model is set up
        self._is_flat_checked = False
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
        self.feeding, self._logged_to = None, self.data.start_step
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
        return DataLoader(
            training_set(self.data),
            batch_sampler=_FromStepZero(sampler, self.data.start_step * accumulation),
            collate_fn=_PlanCollator(None if self.data.settings.pack else self._encoder, self.data_collator),
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
        )

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        step, accelerator = super().training_step, self.accelerator
        is_last, batches = accelerator.sync_gradients, self.current_gradient_accumulation_steps
        losses = []
        with self._passes(model, inputs) as passes:
            # A loss that is not summed over labels, such as that for balancing experts, is divided by this.
            self.current_gradient_accumulation_steps *= len(passes)
            for each in passes:
                accelerator.sync_gradients = is_last and each is passes[-1]
                losses.append(step(model, each, _divisor(each, num_items_in_batch)))
        self.current_gradient_accumulation_steps = batches
        return sum(losses)

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, **options: Any) -> Any:
        with self._passes(model, inputs, keeps_lines=not prediction_loss_only) as passes:
            if len(passes) == 1:
                return super().prediction_step(model, passes[0], prediction_loss_only, **options)
            labels, loss = self._get_num_items_in_batch([inputs], self.args.device), 0
            with torch.no_grad(), self.compute_loss_context_manager():
                for each in passes:
                    divisor = _divisor(each, labels)
                    loss += self.compute_loss(model, self._prepare_inputs(each), num_items_in_batch=divisor)
            return loss, None, None

    def log(self, logs: dict[str, Any], *positional: Any, **options: Any) -> None:
        """Name the plan's steps that a loss is the mean of. They count from 0, and the trainer's from 1."""
        if "loss" in logs:
            done = self.state.global_step
            logs |= {"first_plan_step": self._logged_to, "last_plan_step": done - 1}
            self._logged_to = done
        super().log(logs, *positional, **options)

    @contextmanager
    def _passes(self, model: Any, inputs: Any, keeps_lines: bool = False) -> Iterator[list[Any]]:
        """A batch's forward passes, of which every rank has equally many, under the attention that they need.

        With `keeps_lines` there is one, since the caller wants its logits line by line.
        """
        settings, given = self.data.settings, {name: inputs[name] for name in inputs if name != _ROWS}
        is_as_given = self._has_own_collator or self.args.n_gpu > 1 or (keeps_lines and not settings.pack)
        if is_as_given or _ROWS not in inputs:
            if "attention_mask" not in given and "position_ids" in given and not self._is_flat_checked:
                with self.accelerator.autocast():
                    check_attention(model, BatchShape.FLAT)
                self._is_flat_checked = True
            yield [given]
            return
        rows = inputs[_ROWS].rows
        if self.feeding is None:
            with self.accelerator.autocast():
                choice = choose_feeding(model, settings, rows, self._multiple)
            self.feeding = choice.feeding
            if self.is_world_process_zero():
                say(str(choice))
        passes = (
            [self.feeding.by_row(rows)] if keeps_lines else self.feeding.passes(rows, row_tokens(settings))
        )
        if settings.pack and not self.feeding.as_trees:
            for _ in range(max(of_all_ranks(len(passes))) - len(passes)):
                passes.append(self.feeding.by_row([_IDLE_ROW]))
                passes[-1].share = 0
        # Between steps the model has its own attention, with which a callback may generate.
        with using_attention(self._config, self.feeding.attention):
            yield passes

    @property
    def _config(self) -> Any:
        return language_model(self.model).config

    def _validation_sample(self) -> list[Any]:
        data = self.data
        if data.settings.pack:
            return [*map(_OwnRow, data.token_rows(data.validation_rows(), "validation").to_pylist())]
        episodes = data.episodes(data.validation_ids(), "validation").to_pylist()
        return [_OwnRow(checked_example(self._encoder, each)) for each in episodes]

    def _with_defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        return options

    def _stand_in(self) -> Any:
        """What the base class is given as its dataset, which it may look at but never trains on."""
        return training_set(self.data)


class PlannedTrainer(FollowsPlan):
    """`transformers.Trainer` for a causal language model. `processing_class` is its tokenizer."""

    def __init__(self, *positional: Any, processing_class: Any, **options: Any) -> None:
        super().__init__(*positional, processing_class=processing_class, **options)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Weigh the model's mean loss by its labels, since not every model heeds `num_items_in_batch`."""
        if num_items_in_batch is None or self.compute_loss_func or self.label_smoother or self.args.n_gpu > 1:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True)
        labels = (inputs["labels"][:, 1:] != IGNORED).sum()
        # The ranks' gradients are averaged, though the labels of all of them were counted.
        ranks = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
        loss = loss * (labels * ranks / num_items_in_batch).to(loss.device)
        return (loss, outputs) if return_outputs else loss

    def _with_defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        if self._has_own_collator:
            return options
        tokenizer = _tokenizer_of(options["processing_class"])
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


class _OwnRow(NamedTuple):
    """A packed row or an episode's tokens. From a dict, a trainer may remove what it takes for unused."""

    row: Example


@dataclass
class _DeviceRows:
    """Loaders pass this on as it is, where they would search a list for tensors."""

    rows: list[Example]


class _BatchCollator:
    """Rows of the dataset, or the examples of an `eval_dataset` that the user passed."""

    def __init__(self, pad: Callable[[list[Any]], Any]) -> None:
        self._pad = pad

    def __call__(self, examples: list[Any]) -> Any:
        if not isinstance(examples[0], _OwnRow):
            return self._pad(examples)
        rows = [each.row for each in examples]
        # The trainer counts labels and tokens in these tensors, whichever way the rows are then fed.
        tensors = collate_rows(rows) if "position_ids" in rows[0] else self._pad([*map(dict, rows)])
        return {**tensors, _ROWS: _DeviceRows(rows)}


class _PlanCollator:
    """Packed rows, or with an encoder episodes, from the plan."""

    def __init__(self, encoder: Encoder | None, collate: Callable[[list[Any]], Any]) -> None:
        self._encoder, self._collate = encoder, collate

    def __call__(self, examples: list[Example]) -> Any:
        rows = [checked_example(self._encoder, each) for each in examples] if self._encoder else examples
        return self._collate([*map(_OwnRow, rows)])


def _divisor(inputs: Any, labels: Any) -> Any:
    is_idle = isinstance(inputs, ModelInputs) and not inputs.share
    return labels + torch.inf if is_idle else labels


def _tokenizer_of(processing_class: Any) -> Any:
    return processing_class.tokenizer if isinstance(processing_class, ProcessorMixin) else processing_class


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
