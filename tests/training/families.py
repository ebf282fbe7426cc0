"""Tiny models of the common families, and a trainer's first gradient beside that of episodes one by one."""

import copy

import pytest
import torch
import transformers
import trl

from turnmill.episodes.tokenizer import load_encoder
from turnmill.exposure.checkpoints import Checkpoint
from turnmill.training.sft import PlannedSFTTrainer
from turnmill.training.trainer import PlannedTrainer

QUIET = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "dataloader_pin_memory": False}
SIZES = {
    "vocab_size": 300,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.2,
}
MIXED = SIZES | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
HYBRID = SIZES | {
    "layer_types": ["linear_attention", "full_attention"],
    **{
        f"linear_{name}": 4 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")
    },
}
FAMILIES = {
    "llama": SIZES,
    "qwen3": SIZES,
    "qwen3_moe": SIZES | EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8},
    "mistral": SIZES | {"sliding_window": 12},
    "gemma2": MIXED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gemma3": {"text_config": MIXED, "vision_config": VISION | {"image_size": 16, "patch_size": 1}},
    "gemma4": {
        "text_config": MIXED
        | {"global_head_dim": 32, "vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 4}
    },
    "gpt_oss": MIXED | EXPERTS | {"num_local_experts": 4},
    "qwen3_5": {
        "text_config": HYBRID,
        "vision_config": {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1},
    },
    "gpt_neo": {
        **{"vocab_size": 300, "hidden_size": 16, "num_layers": 1, "num_heads": 2, "initializer_range": 0.2},
        "attention_types": [[["local"], 1]],
    },
    "bloom": {"vocab_size": 300, "hidden_size": 16, "n_layer": 1, "n_head": 2},
}


def tiny_model(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(FAMILIES[family]) | changes)
    has_images = "text_config" in FAMILIES[family]
    maker = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
    return maker.from_config(config)


def episode_losses(data, net, ids, split="train"):
    """The summed loss of each of these episodes alone, and its number of labels."""
    for example in map(load_encoder(data.settings).example, data.episodes(ids, split).to_pylist()):
        labels = torch.tensor(example["labels"][1:])
        logits = net(input_ids=torch.tensor([example["input_ids"]]), use_cache=False).logits[0, :-1]
        yield torch.nn.functional.cross_entropy(logits, labels, reduction="sum"), int((labels != -100).sum())


def one_by_one(data, net, ids, split="train"):
    """The mean loss of these episodes' labels."""
    losses, labels = zip(*episode_losses(data, net, ids, split), strict=True)
    return sum(losses) / sum(labels)


def gradient_of(net):
    own = (each for each in net.parameters() if each.requires_grad)
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in own])


def assert_same_gradient(found, expected):
    error = float((found - expected).norm() / expected.norm())
    assert error < 1e-4, error


def trainer_for(kind, net, data, folder, options=None, **settings):
    """It learns nothing, and keeps the inputs and the gradient of each step."""
    settings = QUIET | {"per_device_train_batch_size": data.batch_size(), "logging_steps": 1} | settings
    settings = {"max_steps": 1, "learning_rate": 0, "max_grad_norm": 0, "save_strategy": "no"} | settings
    tokenizer = transformers.AutoTokenizer.from_pretrained(data.settings.tokenizer)
    options = {"train_dataset": data, "processing_class": tokenizer} | (options or {})
    if kind == "sft":
        trainer = PlannedSFTTrainer(net, trl.SFTConfig(str(folder), max_length=None, **settings), **options)
    else:
        trainer = PlannedTrainer(net, transformers.TrainingArguments(str(folder), **settings), **options)
    trainer.gradients, trainer.seen = [], []

    class Gradients(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            trainer.gradients.append(gradient_of(trainer.model))

    def note(module, _, inputs):
        if "labels" in inputs:
            trainer.seen.append(inputs)

    trainer.add_callback(Gradients())
    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    return trainer


def assert_trains_as_one_by_one(trainer):
    data, net = trainer.data, trainer.model
    expected = one_by_one(data, net, data.batch(0)["episode_id"].to_numpy())
    expected.backward()
    gradient = gradient_of(net)
    net.zero_grad()
    assert abs(trainer.train().training_loss - expected.item()) < 1e-5 * expected.item()
    assert_same_gradient(trainer.gradients[0], gradient)


def assert_losses_are_those_alone(trainer):
    """The last checkpoint has a line for each showing of the plan so far."""
    data, saved = trainer.data, Checkpoint.open(trainer.args.output_dir)
    shown = [(step, each) for step in range(saved.step) for each in data.batch(step).to_pylist()]
    with torch.no_grad():
        alone = list(episode_losses(data, trainer.model, [each["episode_id"] for _, each in shown]))
    expected = sorted(
        (step, each["episode_id"], each["source"], loss.item() / tokens, tokens)
        for (step, each), (loss, tokens) in zip(shown, alone, strict=True)
    )
    found = sorted(tuple(each.values()) for each in saved.losses().to_pylist())
    assert found == [(*each[:3], pytest.approx(each[3], rel=1e-4), each[4]) for each in expected]
