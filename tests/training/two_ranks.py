"""One of two processes that train and evaluate: two_ranks.py FOLDER DATASET. It fails by an assertion."""

import os
import sys

import torch

from tests.training.families import (
    assert_losses_are_those_alone,
    assert_trains_as_one_by_one,
    one_by_one,
    tiny_model,
    trainer_for,
)
from turnmill import open_dataset
from turnmill.training import feeding
from turnmill.training.pytorch import of_all_ranks

folder, data, rank = sys.argv[1], open_dataset(sys.argv[2]), int(os.environ["RANK"])
torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
halves = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}

for kind in ("plain", "sft"):
    # Its layers for images get no gradient, which a second step would find.
    trainer = trainer_for(kind, tiny_model("gemma3"), data, folder, **halves)
    assert_trains_as_one_by_one(trainer)
    assert trainer.feeding.as_trees
    saving = {"max_steps": 2, "save_strategy": "steps"}
    trainer = trainer_for(kind, tiny_model("gemma3"), data, f"{folder}/{kind}", **halves | saving)
    trainer.train()
    torch.distributed.barrier()
    assert_losses_are_those_alone(trainer)

    # Trees fail on one rank alone, and whole sequences take the ranks different numbers of passes.
    def refuse(*_):
        raise RuntimeError("no trees here")

    works, feeding._probe_trees = feeding._probe_trees, refuse if rank else lambda *_: None
    trainer = trainer_for(kind, tiny_model("llama"), data, folder, per_device_eval_batch_size=1, **halves)
    assert_trains_as_one_by_one(trainer)
    assert not trainer.feeding.as_trees
    assert any(of_all_ranks(any(each["input_ids"].numel() == 2 for each in trainer.seen)))
    expected = one_by_one(data, trainer.model, data.validation_ids(), "validation").item()
    metrics = trainer.evaluate()
    assert abs(metrics["eval_loss"] - expected) < 0.02 * expected  # a mean of the batches' means
    assert abs(metrics["eval_loss/chats"] - expected) < 1e-5 * expected
    feeding._probe_trees = works
