"""A trainer follows a continued plan by itself, and saves the loss of each showing."""

# ruff: noqa: E402

import shutil

import pytest

from tests.building import build
from tests.training.samples import records, write_records
from turnmill import Exposure, open_dataset
from turnmill.exposure.checkpoints import Checkpoint

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")

import transformers

from tests.training.families import assert_losses_are_those_alone, one_by_one, tiny_model, trainer_for

SAVING = {"max_steps": -1, "save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}


def build_two_sources(folder, tokenizer, pack=False, format="chat", **settings):
    if not (folder / "a").exists():
        for seed, name in enumerate("ab"):
            write_records(folder / name / "0.jsonl", records(5, seed, tools=False))
    episodes = {"format": format, "tokenizer": tokenizer, "max_tokens": 250, "pack": pack}
    settings |= {"episodes": episodes, "split": {"validation": 0.4}}
    batches = {"size": 2, "replay": 0}
    build([folder / "a", folder / "b"], folder / "out", workers=1, batches=batches, **settings)
    return open_dataset(folder / "out")


@pytest.fixture(scope="module")
def datasets(tmp_path_factory, tokenizer):
    # In text format, the labels of one episode follow those of the last with no gap.
    kinds = {"tree": ("tree", "chat"), "text": (True, "text"), "unpacked": (False, "chat")}
    folders = {name: tmp_path_factory.mktemp(name) for name in kinds}
    for name, kind in kinds.items():
        build_two_sources(folders[name], tokenizer, *kind)
    return {name: folder / "out" for name, folder in folders.items()}


@pytest.mark.parametrize(
    ("kind", "dataset", "family", "settings"),
    [
        ("sft", "tree", "llama", {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}),
        ("plain", "tree", "gemma2", {"gradient_checkpointing": True}),
        ("sft", "text", "llama", {}),
        ("plain", "unpacked", "llama", {"label_smoothing_factor": 0.1}),
        ("plain", "tree", "bloom", {}),
    ],
)
def test_each_loss_is_that_of_the_episode_alone(tmp_path, datasets, kind, dataset, family, settings):
    data = open_dataset(datasets[dataset])
    trainer = trainer_for(kind, tiny_model(family), data, tmp_path, **SAVING | settings)
    trainer.train()
    if not settings.get("label_smoothing_factor"):  # which keeps the labels from the model
        assert sum(int((each["labels"] != -100).sum()) for each in trainer.seen) == sum(
            Checkpoint.open(tmp_path).losses()["tokens"].to_pylist()
        )
    assert_losses_are_those_alone(trainer)

    logs = [each for each in trainer.state.log_history if "loss" in each] + [trainer.evaluate()]
    batches = [("loss", "train", data.batch(step)) for step in data.steps()]
    batches.append(("eval_loss", "validation", data.episodes(data.validation_ids(), "validation")))
    for log, (name, split, episodes) in zip(logs, batches, strict=True):
        ids = {}
        for each in episodes.to_pylist():
            ids.setdefault(f"{name}/{each['source']}", []).append(each["episode_id"])
        expected = {key: one_by_one(data, trainer.model, own, split).item() for key, own in ids.items()}
        assert {key: log[key] for key in log if "/" in key} == pytest.approx(expected, rel=1e-5)
    assert set(expected) == {"eval_loss/a", "eval_loss/b"}


def test_losses_are_saved_with_a_collator_of_the_users(tmp_path, datasets, tokenizer):
    padding = transformers.AutoTokenizer.from_pretrained(tokenizer, pad_token="<s>")
    options, data = (
        {"data_collator": transformers.DataCollatorForSeq2Seq(padding)},
        open_dataset(datasets["unpacked"]),
    )
    trainer = trainer_for("plain", tiny_model("llama"), data, tmp_path, options, **SAVING)
    trainer.train()
    assert_losses_are_those_alone(trainer)


def test_a_resume_takes_the_continued_plan_with_its_losses_and_a_new_schedule(tmp_path, tokenizer, capsys):
    def resumed(folder, checkpoint, **settings):
        data = open_dataset(tmp_path / "out")
        settings = (
            SAVING | {"save_total_limit": None, "learning_rate": 1e-12, "num_train_epochs": 1} | settings
        )
        trainer = trainer_for("sft", tiny_model("llama"), data, tmp_path / folder, **settings)
        trainer.train(checkpoint)
        rates = {
            each["step"] - 1: each["learning_rate"] * 1e12
            for each in trainer.state.log_history
            if "loss" in each
        }
        return trainer, rates, " ".join(capsys.readouterr().out.split())

    old = build_two_sources(tmp_path, tokenizer)
    resumed("model", None)
    end = old.total_steps
    write_records(tmp_path / "a/1.jsonl", records(8, 5, tools=False))
    unrelated = build_two_sources(tmp_path, tokenizer)
    trainer, _, said = resumed("model", True)
    assert (trainer.data.plan_id, trainer.state.global_step) == (old.plan_id, end)
    assert f"current one is {unrelated.plan_id}" in said
    assert f"--from-step {end} --plan {old.plan_id}" in said

    new = build_two_sources(tmp_path, tokenizer, from_step=end, from_plan=old.plan_id)
    added = new.total_steps - end
    falling = pytest.approx([1 - number / added for number in range(added)])
    trainer, rates, said = resumed("model", True, restore_callback_states_from_checkpoint=True)
    assert f"follows plan {new.plan_id} from step {end} to step {new.total_steps}. It continues" in said
    assert [rates[step] for step in range(end, new.total_steps)] == falling
    assert_losses_are_those_alone(trainer)
    assert Exposure(tmp_path / "out", checkpoint=tmp_path / "model").summary()["plan"] == new.plan_id

    # A crash after the move changes neither the schedule nor the losses, even in another folder.
    middle = end + 2 - end % 2
    assert Checkpoint.open(tmp_path / f"model/checkpoint-{middle}").step < new.total_steps
    trainer, rates, _ = resumed("elsewhere", tmp_path / f"model/checkpoint-{middle}")
    shutil.rmtree(tmp_path / "model")
    assert [rates[step] for step in range(end, new.total_steps)] == falling
    assert_losses_are_those_alone(trainer)


def test_the_last_checkpoint_has_the_last_evaluation(tmp_path, datasets):
    data = open_dataset(datasets["tree"])
    trainer = trainer_for("plain", tiny_model("llama"), data, tmp_path, eval_strategy="epoch", **SAVING)
    trainer.train()
    validation = Exposure(datasets["tree"], checkpoint=tmp_path).losses()["validation"]
    assert [each["step"] for each in validation] == [data.total_steps]
    assert sum("eval_loss" in each for each in trainer.state.log_history) == 1
