"""Refusing the trainer settings under which a model would see something other than the plan."""

from collections.abc import Iterator
from typing import Any

from turnmill.core.errors import UsageError
from turnmill.episodes.tokenizer import Encoder
from turnmill.training.dataset import Dataset, encoded_rows

# The values that each setting may have, and what any other would do. Some exist only in SFTConfig.
_SETTINGS: dict[str, tuple[tuple[Any, ...], str]] = {
    "packing": ((False,), "regroup the episodes; episodes.pack does it exactly"),
    "shuffle_dataset": ((False,), "reorder the episodes"),
    "train_sampling_strategy": (("random", "sequential"), "regroup the episodes"),
    "dataloader_in_order": ((True,), "reorder the steps"),
    "ignore_data_skip": ((False,), "replay the first steps after a resume"),
    "auto_find_batch_size": ((False,), "change the batch size"),
    "assistant_only_loss": ((False,), "change the chat template; the loss is on the completion already"),
    "completion_only_loss": ((None, True), "train on each context again"),
}


def check_arguments(args: Any, data: Dataset) -> None:
    if data.settings.pack and args.n_gpu > 1:
        raise UsageError("One process cannot share packed rows between GPUs. Start it with torchrun.")
    if problems := list(_problems(args, data)):
        raise UsageError("These settings cannot follow the plan:\n" + "\n".join(problems))


def check_steps(args: Any, data: Dataset, total_batch_size: int) -> None:
    """The checks that depend on the plan, which a checkpoint may have pinned."""
    if args.max_steps > data.total_steps:
        raise UsageError(
            f"max_steps is {args.max_steps}, but the plan has {data.total_steps} steps. "
            "Lower max_steps, or raise batches.epochs and run Turnmill again."
        )
    parts = (args.train_batch_size, args.gradient_accumulation_steps, args.world_size)
    if total_batch_size != parts[0] * parts[1] * parts[2]:
        raise UsageError("Tensor, context and sequence parallelism are not supported. Use data parallelism.")
    for part, steps in data.plan.spans(data.start_step, data.total_steps):
        if (size := part.segment.batch_size) != total_batch_size:
            raise UsageError(
                f"The plan has batches of {size} at step {steps.start}, but the trainer's are of "
                f"{total_batch_size}: {parts[0]} a process, times {parts[1]} accumulation steps, times "
                f"{parts[2]} processes. Change per_device_train_batch_size or gradient_accumulation_steps."
            )


def check_tokenizer(encoder: Encoder, data: Dataset) -> None:
    """Stored tokens need their own tokenizer. Any other is tried now, and not hours into a job."""
    if not data.settings.pack:
        encoded_rows(encoder, data.varied_episodes())
    elif encoder.checksum(data.settings) != data.settings.tokenizer_checksum:
        raise UsageError(
            f"The dataset's rows were made with {data.settings.tokenizer}, and the trainer has another "
            "vocabulary or chat template. Name the trainer's tokenizer as episodes.tokenizer, and run "
            "Turnmill again with --rebuild."
        )


def _problems(args: Any, data: Dataset) -> Iterator[str]:
    for name, (allowed, effect) in _SETTINGS.items():
        if (value := getattr(args, name, allowed[0])) not in allowed:
            yield f"{name}={value!r} would {effect}. Leave it out."
    epochs = data.plan.progress(data.total_steps).epoch + 1
    # The default is the float 3.0, which tells it from a 3 that was asked for.
    is_default = isinstance(args.num_train_epochs, float) and args.num_train_epochs == 3
    # A continued plan has more epochs than the config says, and the same script must resume on it.
    if not is_default and args.num_train_epochs not in (epochs, data.plan.segments[0].epochs):
        yield (
            f"num_train_epochs={args.num_train_epochs:g} is not the plan's {epochs}. "
            "Leave it out, and set batches.epochs or max_steps."
        )
