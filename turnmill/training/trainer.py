"""Hugging Face's Trainer, made to follow a dataset's plan and to record it in each checkpoint."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import msgspec
import torch
from torch.utils.data import DataLoader
from transformers import DataCollatorForSeq2Seq, ProcessorMixin, Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from turnmill.core.errors import UsageError
from turnmill.core.terminal import say
from turnmill.episodes.tokenizer import IGNORED, Encoder
from turnmill.exposure.checkpoints import Checkpoint, TrainedPlan, carry_losses, last_checkpoint, save_losses
from turnmill.training.arguments import check_arguments, check_steps, check_tokenizer
from turnmill.training.dataset import Dataset, State
from turnmill.training.feeding import check_attention, choose_feeding, language_model, row_tokens
from turnmill.training.losses import BatchLosses, LossLog
from turnmill.training.model_inputs import IDLE_ROW, BatchShape, Feeding, ModelInputs
from turnmill.training.pytorch import (
    ROWS,
    BatchCollator,
    FromStepZero,
    PlannedBatchSampler,
    of_all_ranks,
    training_set,
    validation_sample,
)
from turnmill.training.tree_attention import using_attention


class FollowsPlan(Trainer):
    """Goes before any Trainer among a class's bases. `train_dataset` is what `open_dataset` returned.

    One optimizer step is one step of the plan, and a checkpoint records which plan that is.
    """

    data_collator: Any
    current_gradient_accumulation_steps: int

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
        check_tokenizer(self._encoder, train_dataset)
        self.data_collator = BatchCollator(
            self.data_collator, self._encoder, bool(train_dataset.settings.pack)
        )
        if evaluates_own:
            self.eval_dataset = validation_sample(train_dataset, self._encoder)
        if self.args.n_gpu <= 1:
            # Some classes opt out, and would then weigh a step's batches alike, however many labels each has.
            self.model_accepts_loss_kwargs = True
        # Text gives no gradient to a model's layers for images, and the ranks would wait for one.
        has_more_than_text = self._config.get_text_config() is not self._config
        handler = self.accelerator.ddp_handler
        if handler and has_more_than_text and self.args.ddp_find_unused_parameters is None:
            handler.find_unused_parameters = True
        self.feeding: Feeding | None = None  # chosen at the first batch, once the model is set up
        self._is_flat_checked = False
        self._logged_to, self._restarts_schedule = 0, False
        self._trained = TrainedPlan(train_dataset.plan_id)
        self._shown, self._evaluated = LossLog(), LossLog()
        self.add_callback(EpochEnds(lambda: self.data))

    def train(self, resume_from_checkpoint: Any = None, *positional: Any, **options: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = last_checkpoint(self.args.output_dir)
            if checkpoint is None:
                raise UsageError(f"{self.args.output_dir} has no checkpoint to resume from.")
        saved = Checkpoint.open(checkpoint) if checkpoint else None
        self.data = resumed(self._opened, saved)
        if self.data.start_step and not checkpoint:
            raise UsageError("A trainer resumes from its checkpoint. Open the dataset without `state`.")
        check_steps(self.args, self.data, self.get_total_train_batch_size(self.args))
        # One epoch of the loader holds all of the plan's.
        asked_epochs, self.args.num_train_epochs = self.args.num_train_epochs, 1
        self._begin(saved)
        self.add_callback(TurnmillPlan(**msgspec.to_builtins(self._trained)))
        try:
            return super().train(saved.path if saved else None, *positional, **options)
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
            batch_sampler=FromStepZero(sampler, self.data.start_step * accumulation),
            collate_fn=self.data_collator.planned,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
        )

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        step, accelerator = super().training_step, self.accelerator
        is_last, batches = accelerator.sync_gradients, self.current_gradient_accumulation_steps
        losses, shown = [], _losses_of(inputs)
        with self._passes(model, inputs) as passes:
            # A loss that is not summed over labels, such as that for balancing experts, is divided by this.
            self.current_gradient_accumulation_steps *= len(passes)
            for each in passes:
                accelerator.sync_gradients = is_last and each is passes[-1]
                with shown.watching(model, each) if shown else nullcontext():
                    losses.append(step(model, each, _divisor(each, num_items_in_batch)))
        self._shown.lines += shown.lines(self.state.global_step) if shown else []
        self.current_gradient_accumulation_steps = batches
        return sum(losses)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *more: Any, **options: Any
    ) -> Any:
        step, shown, results = super().prediction_step, _losses_of(inputs), []
        with self._passes(model, inputs, keeps_lines=not prediction_loss_only) as passes:
            labels = self._get_num_items_in_batch([inputs], self.args.device) if len(passes) > 1 else None
            for each in passes:
                with shown.watching(model, each) if shown else nullcontext():
                    if labels is None:
                        results.append(step(model, each, prediction_loss_only, *more, **options))
                    else:
                        results.append(self._evaluated_loss(model, each, _divisor(each, labels)))
        self._evaluated.lines += shown.lines(self.state.global_step) if shown else []
        return results[0] if labels is None else (sum(results), None, None)

    def evaluation_loop(self, *positional: Any, metric_key_prefix: str = "eval", **options: Any) -> Any:
        self._evaluated = LossLog()
        output = super().evaluation_loop(*positional, metric_key_prefix=metric_key_prefix, **options)
        # Rows are repeated to fill the last batch of every rank.
        output.metrics.update(self._evaluated.to_log(f"{metric_key_prefix}_loss", once_each=True))
        return output

    def create_scheduler(self, num_training_steps: int, *positional: Any, **options: Any) -> Any:
        steps = max(num_training_steps - self._trained.schedule_start, 1)
        return super().create_scheduler(steps, *positional, **options)

    def log(self, logs: dict[str, Any], *positional: Any, **options: Any) -> None:
        """Name the plan's steps that a loss is the mean of. They count from 0, and the trainer's from 1."""
        if "loss" in logs:
            done = self.state.global_step
            logs |= {"first_plan_step": self._logged_to, "last_plan_step": done - 1}
            logs |= self._shown.to_log("loss")
            self._logged_to = done
        super().log(logs, *positional, **options)

    def _begin(self, saved: Checkpoint | None) -> None:
        """Take over what a checkpoint recorded, and say which plan is followed."""
        data = self.data
        last_step = self.args.max_steps if self.args.max_steps > 0 else data.total_steps
        # The old schedule ends at a learning rate of nothing, at which new data would not be learnt.
        has_grown = saved is not None and saved.trained.plan != data.plan_id and last_step > saved.last_step
        self._restarts_schedule = has_grown and (self.lr_scheduler is None or self._created_lr_scheduler)
        self._trained = TrainedPlan(data.plan_id)
        if saved:
            start = saved.step if self._restarts_schedule else saved.trained.schedule_start
            files = carry_losses(saved, self.args.output_dir) if self.args.should_save else ()
            self._trained = TrainedPlan(data.plan_id, start, files)
        self.feeding, self._logged_to, self._shown = None, data.start_step, LossLog()
        if self.is_world_process_zero():
            restart = " The learning rate's schedule starts again, over those steps."
            say(_plan_followed(data, saved) + restart * self._restarts_schedule)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not (self._restarts_schedule and self._created_lr_scheduler):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        schedule = copy.deepcopy(self.lr_scheduler.state_dict())
        super()._load_optimizer_and_scheduler(checkpoint)
        self.lr_scheduler.load_state_dict(schedule)
        # The optimizer's state holds the rate too, which the next step would use.
        for group, rate in zip(self.optimizer.param_groups, self.lr_scheduler.get_last_lr(), strict=True):
            group["lr"] = rate

    def _save_checkpoint(self, *positional: Any, **options: Any) -> None:
        losses = self._shown.to_save()
        if self.args.should_save and len(losses):
            files = (*self._trained.losses, save_losses(self.args.output_dir, losses))
            self._trained = msgspec.structs.replace(self._trained, losses=files)
        # A resume may have put the checkpoint's own in its place.
        self.remove_callback(TurnmillPlan)
        self.add_callback(TurnmillPlan(**msgspec.to_builtins(self._trained)))
        super()._save_checkpoint(*positional, **options)

    def _evaluated_loss(self, model: Any, inputs: Any, labels: Any) -> Any:
        with torch.no_grad(), self.compute_loss_context_manager():
            return self.compute_loss(model, self._prepare_inputs(inputs), num_items_in_batch=labels)

    @contextmanager
    def _passes(self, model: Any, inputs: Any, keeps_lines: bool = False) -> Iterator[list[Any]]:
        """A batch's forward passes, of which every rank has equally many, under the attention that they need.

        With `keeps_lines` there is one, since the caller wants its logits line by line.
        """
        settings, given = self.data.settings, {name: inputs[name] for name in inputs if name != ROWS}
        is_as_given = self._has_own_collator or self.args.n_gpu > 1 or (keeps_lines and not settings.pack)
        if is_as_given or ROWS not in inputs:
            if "attention_mask" not in given and "position_ids" in given and not self._is_flat_checked:
                with self.accelerator.autocast():
                    check_attention(model, BatchShape.FLAT)
                self._is_flat_checked = True
            yield [given]
            return
        rows = inputs[ROWS].rows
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
            # A rank idles while others have passes left. The loss of such a pass is divided by infinity.
            for _ in range(max(of_all_ranks(len(passes))) - len(passes)):
                passes.append(self.feeding.by_row([IDLE_ROW]))
                passes[-1].share = 0
        # Between steps the model has its own attention, with which a callback may generate.
        with using_attention(self._config, self.feeding.attention):
            yield passes

    @property
    def _config(self) -> Any:
        return language_model(self.model).config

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


def resumed(data: Dataset, checkpoint: Checkpoint | None) -> Dataset:
    """The dataset as a trainer follows it from this checkpoint on."""
    return data.resumed(State(plan=checkpoint.trained.plan, step=checkpoint.step)) if checkpoint else data


def _plan_followed(data: Dataset, saved: Checkpoint | None) -> str:
    said = f"Turnmill follows plan {data.plan_id} from step {data.start_step:,} to step {data.total_steps:,}."
    if saved and saved.trained.plan != data.plan_id:
        return f"{said} It continues the checkpoint's plan {saved.trained.plan}."
    if saved and data.plan_id != data.current_plan_id:
        return (
            f"{said} That is the checkpoint's plan, and the dataset's current one is {data.current_plan_id}. "
            f"To train on what has been added, run `turnmill run CONFIG --from-step {saved.step} --plan "
            f"{data.plan_id}`, and resume again."
        )
    return said


def _losses_of(inputs: Any) -> BatchLosses | None:
    return BatchLosses(inputs[ROWS].rows) if ROWS in inputs and "labels" in inputs else None


def _divisor(inputs: Any, labels: Any) -> Any:
    is_idle = isinstance(inputs, ModelInputs) and not inputs.share
    return labels + torch.inf if is_idle else labels


def _tokenizer_of(processing_class: Any) -> Any:
    return processing_class.tokenizer if isinstance(processing_class, ProcessorMixin) else processing_class


class TurnmillPlan(TrainerCallback, ExportableState):
    """Puts a `TrainedPlan` into each checkpoint's trainer_state.json, under this class's name."""

    def __init__(self, **trained: Any) -> None:
        self._trained = trained

    def state(self) -> dict[str, Any]:
        return {"args": self._trained, "attributes": {}}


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
        # But it would evaluate only after the last checkpoint, whose logs would then lack the result.
        control.should_evaluate |= step == state.max_steps and args.eval_strategy == "epoch"

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if any("eval_loss" in log and log["step"] == state.global_step for log in state.log_history):
            control.should_evaluate = False
