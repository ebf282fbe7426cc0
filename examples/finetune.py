"""Fine-tune a causal language model on a Turnmill dataset, in exactly the planned batches.

    python examples/finetune.py out/chat out/model
    python examples/finetune.py out/chat out/adapter --lora 16 --learning-rate 2e-4
    torchrun --nproc-per-node 2 examples/finetune.py out/chat out/model

Stop it at any time. Started again, with any number of processes, it goes on from its last checkpoint,
and takes the plan that `turnmill run --from-step` has continued meanwhile.
"""

import argparse
import os

import torch
from transformers import TrainerCallback
from trl import SFTConfig

import turnmill
from turnmill.training.sft import PlannedSFTTrainer
from turnmill.training.trainer import Checkpoint, last_checkpoint, resumed


class StopAt(TrainerCallback):
    """Unlike `max_steps`, this leaves the learning rate's schedule that of the whole plan."""

    def __init__(self, step: int | None) -> None:
        self.step = step

    def on_train_begin(self, args, state, control, **_) -> None:
        self.start = state.global_step

    def on_step_end(self, args, state, control, **_) -> None:
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True
            control.should_evaluate = args.eval_strategy != "no"


def lora_config(rank: int):
    from peft import LoraConfig  # Only the `lora` extra installs PEFT.

    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", help="the output folder of `turnmill run`")
    parser.add_argument("output", help="the folder for checkpoints and the model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train only a LoRA adapter of this rank")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--accumulation", type=int, default=1, help="forward passes in a step")
    parser.add_argument("--save-steps", type=int, default=10)
    parser.add_argument("--stop-at", type=int, help="save a checkpoint at this step, and stop")
    options = parser.parse_args()

    data = turnmill.open_dataset(options.dataset)
    checkpoint = last_checkpoint(options.output)
    planned = resumed(data, Checkpoint.open(checkpoint)) if checkpoint else data
    parts = int(os.environ.get("WORLD_SIZE", 1)) * options.accumulation
    has_gpu = torch.cuda.is_available()
    args = SFTConfig(
        options.output,
        per_device_train_batch_size=max(1, planned.batch_size(planned.start_step) // parts),
        gradient_accumulation_steps=options.accumulation,
        learning_rate=options.learning_rate,
        max_length=data.settings.max_tokens,
        save_steps=options.save_steps,
        eval_strategy="epoch" if data.count("validation") else "no",
        save_total_limit=2,
        use_cpu=not has_gpu,
        bf16=has_gpu,
    )
    stop = StopAt(options.stop_at)
    adapter = lora_config(options.lora) if options.lora else None
    trainer = PlannedSFTTrainer(
        options.model, args, train_dataset=data, callbacks=[stop], peft_config=adapter
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"Trained from step {stop.start} to step {trainer.state.global_step} of {planned.total_steps}.")


if __name__ == "__main__":
    main()
