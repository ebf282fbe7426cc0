"""Prefix trees train tiny models of the common families as their episodes would, one by one."""

# ruff: noqa: E402

import pickle
import random
from pathlib import Path

import numpy as np
import pytest

from tests.building import build, remove
from tests.training.samples import sentence, write_records
from turnmill import open_dataset
from turnmill.episodes.prefix_tree import TokenSequence, prefix_tree

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")

import peft
import transformers
import trl
from torch.nn.attention import flex_attention as flex
from transformers.integrations import flex_attention as integration

from tests.training.families import (
    QUIET,
    assert_same_gradient,
    assert_trains_as_one_by_one,
    gradient_of,
    one_by_one,
    tiny_model,
    trainer_for,
)
from tests.training.test_trainers import run_ranks
from turnmill.training import feeding, tree_attention
from turnmill.training.model_inputs import BatchShape, Feeding
from turnmill.training.pytorch import episode_loader
from turnmill.training.sft import PlannedSFTTrainer

LIMIT = 200
HALVES = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}


def chats(count):
    """One system prompt, and reasoning that the template leaves out of history, so that episodes branch."""
    rng = random.Random(0)
    for number in range(count):
        messages = [{"role": "system", "content": "You sell tea and coffee, and you say what each costs."}]
        for turn in range(rng.randint(1, 3)):
            answer = {"role": "assistant", "content": f"{number}.{turn}"}
            answer |= {"reasoning_content": "tea"} if number % 2 else {}
            messages += [{"role": "user", "content": sentence(rng)[:12]}, answer]
        yield {"id": f"c{number}", "messages": messages}


def build_chats(folder, tokenizer, pack):
    episodes = {"format": "chat", "tokenizer": tokenizer, "max_tokens": LIMIT, "pack": pack}
    settings = {"episodes": episodes, "split": {"validation": 0.25}, "batches": {"size": 4}}
    build([write_records(folder / "chats.jsonl", chats(32))], folder / "out", workers=1, **settings)
    return folder / "out"


@pytest.fixture(scope="module")
def outputs(tmp_path_factory, tokenizer):
    return {pack: build_chats(tmp_path_factory.mktemp("chats"), tokenizer, pack) for pack in ("tree", False)}


@pytest.fixture
def data(outputs):
    return open_dataset(outputs["tree"])


def whole_tokens(data):
    return sum(map(len, data.token_batch(0)["input_ids"].to_pylist()))


def tokens_fed(trainer):
    return [each["input_ids"].numel() for each in trainer.seen]


@pytest.mark.parametrize("kind", ["plain", "sft"])
@pytest.mark.parametrize(
    "family", ["llama", "qwen3", "qwen3_moe", "mistral", "gemma2", "gemma3", "gemma4", "gpt_oss"]
)
def test_a_tree_gives_the_gradient_of_its_episodes(tmp_path, data, family, kind, capsys):
    trainer = trainer_for(kind, tiny_model(family), data, tmp_path, gradient_checkpointing=True, **HALVES)
    assert_trains_as_one_by_one(trainer)
    assert sum(tokens_fed(trainer)) <= 4 * LIMIT < 0.7 * whole_tokens(data)
    assert "Turnmill feeds prefix trees with" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["plain", "sft"])
@pytest.mark.parametrize("pack", ["tree", False])
def test_trees_with_lora_and_in_evaluation(tmp_path, outputs, kind, pack):
    data, net = open_dataset(outputs[pack]), tiny_model("mistral")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    net, options = (net, {"peft_config": lora}) if kind == "sft" else (peft.get_peft_model(net, lora), {})
    settings = {"gradient_checkpointing": True, "per_device_eval_batch_size": 64}
    trainer = trainer_for(kind, net, data, tmp_path, options, **settings)
    assert_trains_as_one_by_one(trainer)
    assert sum(tokens_fed(trainer)) < 0.7 * whole_tokens(data)
    expected = one_by_one(data, trainer.model, data.validation_ids(), "validation").item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert "tree_ends" in trainer.seen[-1]


@pytest.mark.parametrize("kind", ["plain", "sft"])
def test_the_loss_that_balances_experts_is_added_to_a_tree(tmp_path, data, kind):
    net = tiny_model("qwen3_moe", router_aux_loss_coef=0.1, output_router_logits=True)
    alone = one_by_one(data, net, data.batch(0)["episode_id"].to_numpy()).item()
    trainer = trainer_for(kind, net, data, tmp_path, **HALVES)
    # That loss is 2 where two of the experts get each token, and all get equally many.
    assert trainer.train().training_loss - alone == pytest.approx(0.1 * 2, rel=0.3)
    assert trainer.feeding.as_trees


@pytest.mark.parametrize("kind", ["plain", "sft"])
@pytest.mark.parametrize(
    ("family", "said"),
    [
        ("qwen3_5", ["feeds padded sequences", "has linear_attention layers", "without `causal_conv1d`"]),
        ("gpt_neo", ["feeds whole sequences", "other logits than it does alone"]),
        ("bloom", ["feeds padded sequences", "affected by those before it"]),
    ],
)
def test_other_models_get_whole_sequences_in_the_same_memory(tmp_path, data, kind, family, said, capsys):
    trainer = trainer_for(kind, tiny_model(family), data, tmp_path, per_device_eval_batch_size=64, **HALVES)
    assert_trains_as_one_by_one(trainer)
    assert max(tokens_fed(trainer)) <= 2 * LIMIT
    printed = capsys.readouterr().out
    assert [each for each in said if each not in printed] == []
    expected = one_by_one(data, trainer.model, data.validation_ids(), "validation").item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_window_that_the_masks_lack_is_found(tmp_path, data, monkeypatch):
    monkeypatch.setattr(tree_attention, "layer_windows", lambda config: {"full_attention": None})
    trainer = trainer_for("plain", tiny_model("mistral", sliding_window=LIMIT - 40), data, tmp_path)
    assert_trains_as_one_by_one(trainer)
    assert not trainer.feeding.as_trees


def test_trees_are_used_in_half_precision(tmp_path, data):
    trainer = trainer_for("sft", tiny_model("gemma3"), data, tmp_path, bf16=True)
    trainer.train()
    assert trainer.feeding.as_trees


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_5"])
def test_a_checkpoint_that_also_takes_images_is_loaded_by_name(tmp_path, outputs, tokenizer, family):
    tiny_model(family).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(tmp_path)
    args = trl.SFTConfig(str(tmp_path / "trained"), max_length=None, max_steps=1, **QUIET | HALVES)
    trainer = PlannedSFTTrainer(str(tmp_path), args, train_dataset=open_dataset(outputs[False]))
    assert trainer.train().global_step == 1


@pytest.mark.parametrize("pack", ["tree", False])
def test_metrics_get_a_line_of_logits_for_each_row(tmp_path, outputs, pack):
    data, options = open_dataset(outputs[pack]), {"compute_metrics": lambda found: {"n": len(found[0])}}
    metrics = trainer_for("plain", tiny_model("llama"), data, tmp_path, options).evaluate()
    assert metrics["eval_n"] == len(data.validation_rows())


@pytest.mark.parametrize(("family", "pack"), [("gemma3", "tree"), ("llama", False), ("bloom", "tree")])
def test_the_collator_for_plain_pytorch(outputs, family, pack):
    data, net = open_dataset(outputs[pack]), tiny_model(family)
    one_by_one(data, net, data.batch(0)["episode_id"].to_numpy()).backward()
    expected = gradient_of(net)
    net.zero_grad()
    collator = pickle.loads(pickle.dumps(feeding.TreeCollator(net, data)))
    passes = next(iter(episode_loader(data, collator, num_workers=1)))
    for inputs in passes:
        (net(**inputs.to("cpu")).loss * inputs.share).backward()
    assert_same_gradient(gradient_of(net), expected)
    assert (len(passes) == 1) == collator.feeding.as_trees == (family != "bloom")


def test_two_processes_agree_on_the_feeding_and_get_the_gradient_of_all_episodes(tmp_path, outputs):
    assert run_ranks([Path(__file__).with_name("two_ranks.py"), tmp_path, outputs["tree"]], 2) == [0, 0]


def test_long_sequences_that_share_nothing_go_into_several_lines():
    rows = [
        {"input_ids": [n] * size, "labels": [n] * size} for n, size in enumerate([1500, 900, 600, 700, 800])
    ]
    [inputs] = Feeding(BatchShape.LINES, "sdpa", as_trees=True).passes(rows)
    assert inputs["input_ids"].shape == (3, 1500)


@pytest.mark.parametrize("window", [None, 1, 100, 300])
def test_the_blocks_of_flex_attention_cover_the_dense_mask(window):
    rng = np.random.default_rng(0)
    for _ in range(8):
        # Runs of equal tokens make long shared starts, and branches at any depth.
        drawn = (np.repeat(rng.integers(0, 2, 4), rng.integers(1, 300, 4)) for _ in range(rng.integers(1, 6)))
        sequences = [TokenSequence(ids, np.full_like(ids, -100)) for ids in drawn]
        way = Feeding(BatchShape.FLAT, tree_attention.FLEX, as_trees=True, multiple=128)
        inputs = way.inputs(sequences, [[*range(len(sequences))]])
        line = inputs["tree_ends"][0], inputs["position_ids"][0]
        assert line[0].tolist()[: len(prefix_tree(sequences).ends)] == prefix_tree(sequences).ends.tolist()
        mask, dense = tree_attention.block_mask(*line, window), tree_attention.dense_mask(*line, window)
        exact = flex.create_block_mask(mask.mask_mod, 1, None, len(dense), len(dense), "cpu")
        by_rule, whole = (
            flex.BlockMask.from_kv_blocks(*listed).to_dense()[0, 0].bool()
            for listed in (
                (mask.kv_num_blocks, mask.kv_indices),
                (mask.full_kv_num_blocks, mask.full_kv_indices),
            )
        )
        by_rule, whole = (
            each.repeat_interleave(128, 0).repeat_interleave(128, 1) for each in (by_rule, whole)
        )
        assert torch.equal(whole | (by_rule & dense), dense)
        assert not (whole & by_rule).any()
        assert torch.equal(mask.full_kv_num_blocks, exact.full_kv_num_blocks)
        assert window or torch.equal(mask.kv_num_blocks, exact.kv_num_blocks)


@pytest.fixture
def tries_flex(monkeypatch):
    monkeypatch.setattr(feeding, "_FLEX_DEVICES", ("cpu",))


@pytest.fixture
def flex_on_the_cpu(monkeypatch, tries_flex):
    """Traced as on a GPU, but run by torch's reference code, which applies the rule and no blocks."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    traced = torch.compile(flex.flex_attention, backend="aot_eager")
    monkeypatch.setattr(integration, "WrappedFlexAttention", lambda training: lambda: traced)


@pytest.mark.parametrize(("kind", "family"), [("plain", "gemma2"), ("sft", "gemma3")])
def test_flex_attention_gives_the_gradient_of_the_episodes(tmp_path, data, flex_on_the_cpu, kind, family):
    net = tiny_model(family)
    own = net.config.get_text_config()._attn_implementation
    trainer = trainer_for(kind, net, data, tmp_path, gradient_checkpointing=True)
    assert_trains_as_one_by_one(trainer)
    assert str(trainer.feeding) == "prefix trees with flex_attention"
    assert net.config.get_text_config()._attn_implementation == own


def test_uncompiled_flex_attention_is_exact_or_not_used(tmp_path, data, flex_on_the_cpu, monkeypatch):
    monkeypatch.setattr(integration, "WrappedFlexAttention", lambda training: lambda: flex.flex_attention)
    trainer = trainer_for("plain", tiny_model("gemma2"), data, tmp_path, gradient_checkpointing=True)
    assert_trains_as_one_by_one(trainer)


def test_flex_attention_is_tried_at_two_widths(data, tries_flex, monkeypatch):
    """torch compiles another kernel at the second width, which must not fail in the midst of training."""
    widths = set()

    def for_one_width(query, key, value, block_mask, scale, **_):
        widths.add(query.shape[2])
        if len(widths) > 1:
            raise RuntimeError("no dynamic shapes")
        places = torch.arange(query.shape[2])
        allowed = block_mask.mask_mod(0, 0, places[:, None], places)
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, allowed, scale=scale)

    monkeypatch.setattr(integration, "compile_friendly_flex_attention", for_one_width)
    as_wide_as_the_probe = [{"input_ids": [5] * 400, "labels": [5] * 400}]
    choice = feeding.choose_feeding(tiny_model("llama"), data.settings, as_wide_as_the_probe)
    assert choice.refusals == {"prefix trees with flex_attention": "no dynamic shapes"}


def test_the_collator_needs_no_step_that_its_loader_skips(tmp_path, tokenizer):
    output = build_chats(tmp_path, tokenizer, False)
    remove(output, conversations=[open_dataset(output).batch(0)["conversation_id"][0].as_py()], from_step=1)
    data = open_dataset(output)
    assert next(iter(episode_loader(data, feeding.TreeCollator(tiny_model("llama"), data), start=1)))


@pytest.mark.parametrize("fault", ["compiling", "forward", "backward"])
def test_flex_attention_that_fails_its_check_is_not_used(
    tmp_path, data, tries_flex, monkeypatch, fault, capsys
):
    def faulty(query, key, value, block_mask, scale, **_):
        if fault == "compiling":
            raise RuntimeError("out of shared memory")
        places = torch.arange(query.shape[2])
        allowed = None if fault == "forward" else block_mask.mask_mod(0, 0, places[:, None], places)
        key = key.detach() + 0 * key
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, allowed, scale=scale)

    monkeypatch.setattr(integration, "compile_friendly_flex_attention", faulty)
    assert_trains_as_one_by_one(trainer_for("sft", tiny_model("llama"), data, tmp_path))
    cause = "out of shared memory" if fault == "compiling" else "its results are not those of plain attention"
    expected = f"Turnmill feeds prefix trees with sdpa. Not prefix trees with flex_attention: {cause}."
    assert expected in capsys.readouterr().out
