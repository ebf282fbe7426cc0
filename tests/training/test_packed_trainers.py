"""Packed rows train a tiny model as their episodes would, one by one."""

import pyarrow.parquet as pq
import pytest

from tests.building import read_rows
from tests.training.inputs import predictions_in
from tests.training.samples import (
    TEMPLATE,
    build_sample,
    records,
    save_model,
    save_tokenizer,
    write_records,
)
from turnmill import TurnmillError, open_dataset
from turnmill.training.export import ExportFormat, export_dataset

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")

import datasets  # noqa: E402
import transformers  # noqa: E402
import trl  # noqa: E402

from tests.training.families import QUIET, one_by_one, tiny_model  # noqa: E402
from tests.training.test_trainers import make_trainer, run_example  # noqa: E402
from turnmill.training.feeding import check_attention, collate_rows  # noqa: E402
from turnmill.training.model_inputs import BatchShape, Feeding  # noqa: E402
from turnmill.training.pytorch import episode_loader  # noqa: E402
from turnmill.training.trainer import PlannedTrainer  # noqa: E402


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer):
    return save_model(tmp_path_factory.mktemp("model"), tokenizer)


def build_packed(folder, model, format="chat", count=16, **settings):
    episodes = {"format": format, "tokenizer": model, "max_tokens": 300, "pack": True}
    return build_sample(folder, count, episodes=episodes, **{"split": {"validation": 0.2}} | settings)


@pytest.fixture(scope="module", params=["chat", "text"])
def output(request, tmp_path_factory, model):
    return build_packed(tmp_path_factory.mktemp("packed"), model, request.param)


def gradients(net, loss):
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, [*net.parameters()])])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_loss_and_gradients_on_rows_equal_those_on_the_episodes(output, model, attention):
    data = open_dataset(output)
    net = transformers.AutoModelForCausalLM.from_pretrained(model, attn_implementation=attention)
    check_attention(net)
    inputs = next(iter(episode_loader(data, collate_rows))).to("cpu")
    ids = data.batch(0)["episode_id"].to_pylist()
    assert (
        len(ids) > len(inputs["seq_idx"][inputs["labels"] != -100].unique()) > len(inputs["input_ids"]) == 4
    )
    expected = one_by_one(data, net, ids)
    expected_gradients = gradients(net, expected)
    flat = Feeding(BatchShape.FLAT, attention, multiple=128).by_row(data.token_batch(0).to_pylist())
    for batch in (inputs, flat):
        loss = net(**batch).loss
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(gradients(net, loss), expected_gradients, rtol=1e-4, atol=1e-7)
    # The comparison can tell: with a mask of ones, attention crosses the sequences.
    crossed = net(**inputs, attention_mask=torch.ones_like(inputs["labels"])).loss
    assert (gradients(net, crossed) - expected_gradients).abs().max() > 1e-5


@pytest.mark.parametrize("kind", ["plain", "sft"])
def test_trainers_log_the_losses_of_the_planned_episodes(tmp_path, output, model, kind):
    data, net = open_dataset(output), transformers.AutoModelForCausalLM.from_pretrained(model)
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "use_cache": True}
    settings |= {"learning_rate": 0, "logging_steps": 1, "per_device_eval_batch_size": 64}
    trainer = make_trainer(kind, model, data, tmp_path, **settings)
    loss = one_by_one(data, net, data.validation_ids(), "validation")
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    trainer.train()
    logged = [each for each in trainer.state.log_history if "loss" in each]
    assert [(each["first_plan_step"], each["last_plan_step"]) for each in logged] == [
        (n, n) for n in data.steps()
    ]
    for each in logged:
        loss = one_by_one(data, net, data.batch(each["last_plan_step"])["episode_id"].to_numpy())
        assert each["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_a_model_is_saved_with_the_template_that_it_was_trained_on(tmp_path, model):
    template = "Hello. " + TEMPLATE
    episodes = {"format": "chat", "tokenizer": model, "chat_template": template}
    data = open_dataset(build_sample(tmp_path, 2, episodes=episodes))
    make_trainer("sft", model, data, tmp_path / "trained").save_model()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "trained").chat_template == template


def batches_seen(trainer):
    seen = []
    trainer.model.register_forward_pre_hook(
        lambda module, _, inputs: seen.append(inputs) if module.training else None, with_kwargs=True
    )
    trainer.train()
    return seen


def plain_trainer(net, model, data, folder, **options):
    args = transformers.TrainingArguments(str(folder), per_device_train_batch_size=4, max_steps=2, **QUIET)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return PlannedTrainer(net, args, train_dataset=data, processing_class=tokenizer, **options)


@pytest.mark.parametrize(
    "config",
    [
        transformers.BloomConfig(vocab_size=300, hidden_size=16, n_layer=1, n_head=2),
        transformers.MambaConfig(vocab_size=300, hidden_size=16, num_hidden_layers=1),
    ],
    ids=lambda config: config.model_type,
)
def test_a_model_that_crosses_sequences_is_refused_rows_and_gets_padded_sequences(tmp_path, model, config):
    net = transformers.AutoModelForCausalLM.from_config(config)
    with pytest.raises(TurnmillError, match="affected by those before it"):
        check_attention(net)
    packed = open_dataset(build_packed(tmp_path / "packed", model))
    seen = batches_seen(plain_trainer(net, model, packed, tmp_path))
    assert all("attention_mask" in each and "position_ids" not in each for each in seen)
    seen = batches_seen(plain_trainer(net, model, open_dataset(build_sample(tmp_path, 4)), tmp_path))
    assert [len(each["attention_mask"]) for each in seen] == [4, 4]


def test_a_collator_of_the_users_is_kept_and_may_flatten_only_what_the_model_keeps_apart(tmp_path, model):
    data = open_dataset(build_sample(tmp_path, 4))
    options = {"data_collator": transformers.DataCollatorWithFlattening()}
    net = transformers.AutoModelForCausalLM.from_pretrained(model, use_cache=False)
    seen = batches_seen(plain_trainer(net, model, data, tmp_path, **options))
    assert [(each["position_ids"] == 0).sum() for each in seen] == [4, 4]
    with pytest.raises(TurnmillError, match="affected by those before it"):
        plain_trainer(tiny_model("bloom"), model, data, tmp_path, **options).train()


def test_another_tokenizer_or_a_collator_is_refused(tmp_path, output, model):
    other = save_model(tmp_path / "model", save_tokenizer(tmp_path / "tokenizer", size=280))
    with pytest.raises(TurnmillError, match="another vocabulary"):
        make_trainer("plain", other, open_dataset(output), tmp_path)
    with pytest.raises(TurnmillError, match="data_collator"):
        plain_trainer(None, model, open_dataset(output), tmp_path, data_collator=list)


def test_two_processes_are_killed_and_resumed_and_see_the_manifests(tmp_path, model):
    output = build_packed(tmp_path, model, batches={"size": 4, "epochs": 2})
    data, planned = open_dataset(output), []
    manifest = read_rows(output, "manifests")
    for step in data.steps():
        rows = data.token_batch(step).to_pylist()
        assert [each for row in rows for each in row["episode_ids"]] == [
            line["episode_id"] for line in manifest if line["step"] == step
        ]
        planned.append([sorted(predictions_in(collate_rows([row]))) for row in rows])
    arguments = [output, tmp_path / "trained", "--model", model]
    assert run_example(tmp_path / "a", arguments, world_size=2, accumulation=2, stop=4) == planned[:4]
    write_records(tmp_path / "logs/1.jsonl", records(2, 1))
    build_packed(tmp_path, model)
    assert run_example(tmp_path / "b", arguments, world_size=1, accumulation=4) == planned[3:]


def test_sft_trainer_trains_on_the_tokens_export_as_it_is(tmp_path, output, model):
    export_dataset(str(output), ExportFormat.TOKENS, str(tmp_path / "export"))
    splits = datasets.load_dataset(str(tmp_path / "export"), cache_dir=str(tmp_path / "datasets"))
    data, net = open_dataset(output), transformers.AutoModelForCausalLM.from_pretrained(model)
    assert splits["validation"].to_list() == pq.read_table(tmp_path / "export/validation.parquet").to_pylist()
    args = trl.SFTConfig(
        str(tmp_path), per_device_train_batch_size=len(splits["train"]), max_steps=1, **QUIET
    )
    result = trl.SFTTrainer(model, args, train_dataset=splits["train"]).train()
    loss = one_by_one(data, net, range(data.count()))
    assert result.training_loss == pytest.approx(loss.item(), rel=1e-5)
