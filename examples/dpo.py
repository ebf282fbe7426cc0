"""Train a model to prefer the chosen side of each pair that `turnmill export --format preference` wrote.

python examples/dpo.py out/pairs out/dpo --model out/model
"""

import argparse

import datasets
import torch
from trl import DPOConfig, DPOTrainer

# Without these types, messages with and without tool calls would be forced into one shape.
MESSAGES = datasets.List(datasets.Json())
COLUMNS = datasets.Features(
    prompt=MESSAGES, chosen=MESSAGES, rejected=MESSAGES, tools=datasets.Value("string")
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pairs", help="the output folder of `turnmill export`")
    parser.add_argument("output", help="the folder for the model")
    parser.add_argument("--model", required=True, help="the fine-tuned model to start from")
    parser.add_argument("--batch-size", type=int, default=2, help="pairs on each device in a step")
    parser.add_argument("--max-steps", type=int, default=-1, help="stop early, after this many steps")
    options = parser.parse_args()

    splits = datasets.load_dataset(options.pairs, features=COLUMNS)
    has_gpu = torch.cuda.is_available()
    args = DPOConfig(
        options.output,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        num_train_epochs=1,
        max_steps=options.max_steps,
        max_length=None,  # The default would cut the replies off long conversations.
        eval_strategy="epoch" if "validation" in splits else "no",
        save_strategy="no",
        use_cpu=not has_gpu,
        bf16=has_gpu,
    )
    trainer = DPOTrainer(
        options.model, args=args, train_dataset=splits["train"], eval_dataset=splits.get("validation")
    )
    trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"Trained for {trainer.state.global_step} steps on {len(splits['train'])} pairs.")


if __name__ == "__main__":
    main()
