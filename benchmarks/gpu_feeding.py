"""One epoch as prefix trees, against varlen FlashAttention: `python benchmarks/gpu_feeding.py CONFIG`.

Both go through `PlannedSFTTrainer` with its default arguments and a random model of Qwen3-1.7B's shape. The
second is given whole sequences end to end, which is the best that other trainers can be set up to do. The
config names the sources, a tokenizer and `max_tokens`. It needs the `trainer` extra. Without a GPU the model
is tiny and plain attention stands in for both kernels, which shows only that the script runs.
"""

import argparse
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoTokenizer, Qwen3Config, Qwen3ForCausalLM, TrainerCallback
from trl import SFTConfig

import turnmill
from turnmill.config import Config, load_config
from turnmill.pipelines.commit import commit
from turnmill.pipelines.runners import choose_runner
from turnmill.training.model_inputs import BatchShape, Feeding
from turnmill.training.sft import PlannedSFTTrainer

HAS_GPU = torch.cuda.is_available()
NAMES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SIZES = dict(zip(NAMES, (2048, 6144, 28, 16, 8) if HAS_GPU else (16, 16, 1, 1, 1), strict=True))
VARLEN = Feeding(BatchShape.FLAT, "varlen")
WARM_UP_STEPS = 3


class Epoch(NamedTuple):
    feeding: str
    seconds: float
    tokens: int
    loss: float


def varlen(module: Any, query: Any, key: Any, value: Any, mask: Any, *, scaling: float, **bounds: Any) -> Any:
    """The FlashAttention kernel that comes with torch, so that no package has to be built."""
    starts, longest = bounds["cu_seq_lens_q"], bounds["max_length_q"]
    if not HAS_GPU:
        own = ([each[:, :, a:b] for each in (query, key, value)] for a, b in pairwise(starts.tolist()))
        parts = [scaled_dot_product_attention(*each, is_causal=True, scale=scaling) for each in own]
        return torch.cat(parts, dim=2).transpose(1, 2), None
    flat = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
    kernel = torch.ops.aten._flash_attention_forward
    return kernel(*flat, starts, starts, longest, longest, 0.0, True, False, scale=scaling)[0][None], None


def build(given: Config, folder: Path, pack: bool | str) -> turnmill.Dataset:
    changes = {
        "output": str(folder / "data"),
        "episodes": given.episodes.model_copy(update={"pack": pack}),
        # With one row a step, no step is filled up with rows that were shown already.
        "batches": type(given.batches)(size=1),
    }
    config = given.model_copy(update=changes)
    commit(config, runner=choose_runner(config, []))
    return turnmill.open_dataset(config.output, cache=folder / "cache")


def train(model: Any, data: turnmill.Dataset, folder: Path, feeding: Feeding | None, steps: int) -> Epoch:
    """It learns nothing, so that both ways should give one loss."""
    settings = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": not HAS_GPU, "bf16": HAS_GPU}
    settings |= {"per_device_train_batch_size": 1, "max_steps": steps, "learning_rate": 0, "max_length": None}
    tokenizer = AutoTokenizer.from_pretrained(data.settings.tokenizer)
    args = SFTConfig(str(folder), **settings)
    trainer = PlannedSFTTrainer(model, args, train_dataset=data, processing_class=tokenizer)
    tokens, losses, labels = [], [], []

    class Fixed(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            trainer.feeding = feeding

    def count(module: Any, _: Any, inputs: dict[str, Any], outputs: Any) -> None:
        if module.training:
            tokens.append(inputs["input_ids"].numel())
            losses.append(-outputs.log_probs.detach().sum())
            labels.append(outputs.label_mask.sum())

    trainer.add_callback(Fixed())
    with model.register_forward_hook(count, with_kwargs=True):
        start = time.perf_counter()
        trainer.train()
        loss = float(sum(losses) / sum(labels))  # which waits for the GPU
    return Epoch(str(trainer.feeding), time.perf_counter() - start, sum(tokens), loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", help="with episodes.tokenizer and episodes.max_tokens")
    config = load_config(parser.parse_args().config)
    AttentionInterface.register(VARLEN.attention, varlen)
    with tempfile.TemporaryDirectory(prefix="turnmill-") as scratch:
        folder = Path(scratch)
        ways = [
            (build(config, folder / "rows", True), VARLEN),
            (build(config, folder / "trees", "tree"), None),
        ]
        tokenizer = AutoTokenizer.from_pretrained(config.episodes.tokenizer)
        shape = SIZES if HAS_GPU else SIZES | {"vocab_size": len(tokenizer)}
        with torch.device("cuda" if HAS_GPU else "cpu"):
            model = Qwen3ForCausalLM(Qwen3Config(tie_word_embeddings=True, **shape))
        model = model.bfloat16() if HAS_GPU else model
        results = []
        for data, feeding in ways:
            warm_up = train(model, data, folder, feeding, min(WARM_UP_STEPS, data.total_steps))
            results.append((warm_up.seconds, train(model, data, folder, feeding, data.total_steps)))
    print(f"On {torch.cuda.get_device_name() if HAS_GPU else 'the CPU, with a tiny model'}:")
    for warm_up, epoch in results:
        ratio = results[0][1].seconds / epoch.seconds
        print(
            f"{epoch.feeding:34} {epoch.tokens:11,} tokens, loss {epoch.loss:.4f}, {epoch.seconds:7.1f} s "
            f"after {warm_up:5.1f} s of warming up: {ratio:5.2f} times as fast"
        )


if __name__ == "__main__":
    main()
