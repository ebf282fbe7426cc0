"""Real trainers on a tiny model. TRL's own tokenizing of the Parquet files is what they are held to."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.building import read_rows
from tests.training.inputs import predictions_in
from tests.training.samples import (
    WORDS,
    build_sample,
    manifest_steps,
    records,
    save_model,
    save_tokenizer,
    write_records,
)
from turnmill import TurnmillError, open_dataset
from turnmill.episodes.tokenizer import Encoder

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")

import accelerate  # noqa: E402
import datasets  # noqa: E402
import transformers  # noqa: E402
import trl  # noqa: E402

from tests.training.families import QUIET  # noqa: E402
from turnmill.training.pytorch import PlannedBatchSampler, episode_loader  # noqa: E402
from turnmill.training.sft import PlannedSFTTrainer  # noqa: E402
from turnmill.training.trainer import PlannedTrainer  # noqa: E402

EXAMPLE = Path(__file__).parents[2] / "examples/finetune.py"


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer):
    return save_model(tmp_path_factory.mktemp("model"), tokenizer)


@pytest.fixture(scope="module")
def smol(tmp_path_factory, service):
    """A tiny model with the tokenizer of SmolLM2-135M-Instruct."""
    return save_model(tmp_path_factory.mktemp("smol"), service("TOKENIZER"))


@pytest.fixture(autouse=True)
def no_typed_special_token(monkeypatch):
    """TRL would make a special token of it, where Turnmill reads it as text."""
    monkeypatch.setattr("tests.training.samples.WORDS", [each for each in WORDS if each != "<|start|>"])


def prepared_by_trl(output, model, max_length=None):
    rows = datasets.load_dataset(str(output), cache_dir=str(output.parent / "datasets"))["train"]
    if "context" in rows.column_names:
        rows = rows.map(
            lambda row: {
                "prompt": row["context"] + "\n" if row["context"] else "",
                "completion": row["continuation"],
            }
        )
    args = trl.SFTConfig(str(output.parent / "unused"), max_length=max_length, **QUIET)
    return list(trl.SFTTrainer(model, args, train_dataset=rows).train_dataset)


def ids_by_tokens(output, model):
    """Each episode by its last prediction."""
    rows = prepared_by_trl(output, model)
    ids = {hash(tuple(row["input_ids"])): row["episode_id"] for row in rows}
    assert len(ids) == len(rows)
    return ids


def assert_tokens_match_trl(output, model, limit):
    encoder, rows = Encoder(transformers.AutoTokenizer.from_pretrained(model)), read_rows(output)
    expected = [
        {name: row[name] for name in ("input_ids", "labels")} for row in prepared_by_trl(output, model, limit)
    ]
    # Nothing predicts a first token, so its label changes no loss.
    expected = [each | {"labels": [-100, *each["labels"][1:]]} for each in expected]
    assert [*map(encoder.example, rows)] == expected
    assert [row["tokens"] for row in rows] == [len(each["input_ids"]) for each in expected]


@pytest.mark.parametrize("format", ["text", "chat"])
def test_trl_truncates_nothing_at_the_limit(tmp_path, smol, format):
    output = build_sample(tmp_path, episodes={"format": format, "tokenizer": smol, "max_tokens": 96})
    assert max(row["tokens"] for row in read_rows(output)) > 90
    assert_tokens_match_trl(output, smol, 96)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "gptoss", "mistral_nemo"])
def test_real_templates_render_tool_calls_as_the_input_has_them(tmp_path, service, name):
    template = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    # Their own tokenizers have the tokens that end an answer. Without those, one would be added.
    borrowed = transformers.AutoTokenizer.from_pretrained(service("TOKENIZER"))
    borrowed.add_tokens(["<|eot_id|>", "<|return|>"], special_tokens=True)
    borrowed.save_pretrained(tmp_path / "tokenizer")
    model = save_model(tmp_path / "model", tmp_path / "tokenizer", template)
    output = build_sample(tmp_path, 7, episodes={"format": "chat", "tokenizer": model, "max_tokens": 2000})
    if name != "mistral_nemo":  # with a system prompt, TRL's tokens leave out the user's last turn
        assert_tokens_match_trl(output, model, 2000)

    tokenizer, [record] = transformers.AutoTokenizer.from_pretrained(model), records(1)
    for message in record["messages"]:
        for call in message.get("tool_calls", ()):
            message["content"], call["function"]["arguments"] = "", json.loads(call["function"]["arguments"])
    last = [row for row in read_rows(output) if row["conversation_id"] == "c0"][-1]
    expected = tokenizer.apply_chat_template(record["messages"], tools=record["tools"], tokenize=False)
    assert tokenizer.decode(Encoder(tokenizer).example(last)["input_ids"]) == expected


def run_ranks(arguments, world_size):
    """The exit status of each process."""
    command = [sys.executable, *arguments]
    ranks = []
    for rank in range(world_size):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 9, "GLOO_SOCKET_IFNAME": "lo", **place}
        added = {"OMP_NUM_THREADS": 1, "PYTHONPATH": EXAMPLE.parents[1]} | (group if world_size > 1 else {})
        ranks.append(
            subprocess.Popen([*map(str, command)], env=os.environ | {k: str(v) for k, v in added.items()})
        )
    try:
        return [rank.wait(600) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def run_example(folder, arguments, *, world_size, accumulation, stop=None):
    """The predictions of each rank's batches, step by step. The processes die before their step `stop`."""
    folder.mkdir()
    passes = -1 if stop is None else stop * accumulation
    command = [Path(__file__).with_name("watched.py"), folder, passes, EXAMPLE, *arguments]
    command += ["--accumulation", accumulation, "--save-steps", 3]
    assert run_ranks(command, world_size) == [0 if stop is None else 9] * world_size
    logs = [
        [*map(json.loads, (folder / f"{rank}.jsonl").read_text().splitlines())] for rank in range(world_size)
    ]
    return [
        [sorted(batch) for log in logs for batch in log[start : start + accumulation]]
        for start in range(0, len(logs[0]), accumulation)
    ]


def episodes_in(predictions, ids):
    return sorted(ids[each] for each in predictions if each in ids)


def in_batches(episodes, size):
    """A tree has no order within a batch."""
    return [sorted(episodes[start : start + size]) for start in range(0, len(episodes), size)]


@pytest.mark.parametrize(("format", "world_sizes"), [("text", (1, 1)), ("chat", (2, 2, 1))])
def test_the_example_is_killed_and_resumed_and_sees_the_manifests(tmp_path, smol, format, world_sizes):
    settings = {
        "episodes": {"format": format, "tokenizer": smol, "max_tokens": 128},
        "split": {"validation": 0.2},
    }
    output = build_sample(tmp_path, 8, tools=False, batches={"size": 4, "epochs": 3}, **settings)
    planned, ids = manifest_steps(output), ids_by_tokens(output, smol)
    arguments = [output, tmp_path / "trained", "--model", smol]

    # Each run but the last dies one step after a checkpoint, and then the dataset grows.
    for run, world_size in enumerate(world_sizes):
        stop = 4 if run + 1 < len(world_sizes) else None
        seen = run_example(
            tmp_path / f"run{run}", arguments, world_size=world_size, accumulation=2, stop=stop
        )
        assert [[episodes_in(batch, ids) for batch in step] for step in seen] == [
            in_batches(step, 2 // world_size) for step in planned[3 * run :][:stop]
        ]
        write_records(tmp_path / f"logs/{run + 1}.jsonl", records(2, run + 1, tools=False))
        build_sample(tmp_path, **settings)

    before, after = map(transformers.AutoModelForCausalLM.from_pretrained, (smol, tmp_path / "trained"))
    assert not torch.equal(before.lm_head.weight, after.lm_head.weight)


def make_trainer(kind, model, data, folder, **settings):
    settings = QUIET | {"per_device_train_batch_size": 4} | settings
    if kind == "sft":
        return PlannedSFTTrainer(
            model, trl.SFTConfig(str(folder), **{"max_length": None} | settings), train_dataset=data
        )
    return PlannedTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(model),
        transformers.TrainingArguments(str(folder), **settings),
        train_dataset=data,
        processing_class=transformers.AutoTokenizer.from_pretrained(model),
    )


def train(trainer, ids, checkpoint=None):
    """The episodes that reach the model, batch by batch."""
    seen = []

    def note(module, _, inputs):
        if module.training:
            seen.append(episodes_in(predictions_in(inputs), ids))

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train(checkpoint)
    return seen


@pytest.mark.parametrize("kind", ["plain", "sft"])
@pytest.mark.parametrize("format", ["text", "chat"])
def test_trainers_follow_the_plan_across_epochs_and_a_resume(tmp_path, model, kind, format):
    settings = {
        "episodes": {"format": format},
        "split": {"validation": 0.3},
        "batches": {"size": 4, "epochs": 2},
    }
    output = build_sample(tmp_path, 8, **settings)
    planned, ids = [each for step in manifest_steps(output) for each in step], ids_by_tokens(output, model)
    data, folder = open_dataset(output), tmp_path / "trained"
    epoch = data.total_steps // 2

    first = make_trainer(
        kind, model, data, folder, save_strategy="epoch", eval_strategy="epoch", dataloader_num_workers=2
    )
    assert train(first, ids) == in_batches(planned, 4)
    assert [each["step"] for each in first.state.log_history if "eval_loss" in each] == [epoch, 2 * epoch]
    second = make_trainer(
        kind, model, data, folder, per_device_train_batch_size=1, gradient_accumulation_steps=4
    )
    assert train(second, ids, folder / f"checkpoint-{epoch}") == in_batches(planned[4 * epoch :], 1)


def test_a_job_moves_to_a_continued_plan_with_another_batch_size(tmp_path, model):
    output, folder = build_sample(tmp_path, 4), tmp_path / "trained"
    make_trainer("sft", model, open_dataset(output), folder, max_steps=2).train()
    (folder / "checkpoint-3").mkdir()  # as a kill while saving leaves it
    write_records(tmp_path / "logs/1.jsonl", records(2, 1))
    build_sample(tmp_path, size=3, from_step=2)
    data = open_dataset(output)
    trainer = make_trainer("sft", model, data, folder, per_device_train_batch_size=3)
    assert train(trainer, ids_by_tokens(output, model), True) == [*map(sorted, manifest_steps(output)[2:])]

    build_sample(tmp_path, overwrite=True)
    with pytest.raises(TurnmillError, match="overwritten since"):
        make_trainer("sft", model, open_dataset(output), folder).train(True)


@pytest.fixture(scope="module")
def output(tmp_path_factory, model):
    return build_sample(tmp_path_factory.mktemp("sample"), episodes={"tokenizer": model, "max_tokens": 100})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"packing": True, "max_length": 100}, "packing=True"),
        ({"shuffle_dataset": True}, "shuffle_dataset"),
        ({"train_sampling_strategy": "group_by_length"}, "train_sampling_strategy"),
        ({"dataloader_in_order": False}, "dataloader_in_order"),
        ({"ignore_data_skip": True}, "ignore_data_skip"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"completion_only_loss": False}, "completion_only_loss"),
        ({"num_train_epochs": 2}, "batches.epochs"),
        ({"num_train_epochs": 3}, "num_train_epochs=3 is not the plan's 1"),
        ({"max_steps": 10**6}, "the plan has"),
        ({"gradient_accumulation_steps": 2}, "batches of 4 at step 0, but the trainer's are of 8"),
        ({"max_length": 99}, "may be longer"),
    ],
)
def test_settings_that_would_leave_the_plan_are_refused(tmp_path, model, output, settings, message):
    with pytest.raises(TurnmillError, match=message):
        make_trainer("sft", model, open_dataset(output), tmp_path, **settings).train()


def test_fewer_epochs_than_planned_are_refused_and_arguments_can_be_used_again(tmp_path, model):
    data = open_dataset(build_sample(tmp_path, 2, batches={"size": 4, "epochs": 2}))
    with pytest.raises(TurnmillError, match="num_train_epochs=1 is not the plan's 2"):
        make_trainer("sft", model, data, tmp_path / "trained", num_train_epochs=1)
    first = make_trainer("sft", model, data, tmp_path / "trained", num_train_epochs=2)
    first.train()
    assert PlannedSFTTrainer(model, first.args, train_dataset=data).train().global_step == data.total_steps


@pytest.mark.parametrize("kind", ["plain", "sft"])
def test_a_template_that_leaves_out_tool_calls_is_refused(tmp_path, smol, kind):
    output = build_sample(tmp_path, 4, episodes={"format": "chat"})
    with pytest.raises(TurnmillError, match="refuses episode 0: it ends in a tool call"):
        make_trainer(kind, smol, open_dataset(output), tmp_path / "trained")


def test_a_limit_that_another_tokenizer_counted_is_refused(tmp_path, output):
    other = save_model(tmp_path / "model", save_tokenizer(tmp_path / "tokenizer", size=280))
    with pytest.raises(TurnmillError, match="another vocabulary"):
        make_trainer("sft", other, open_dataset(output), tmp_path, max_length=100)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_loader_is_right_with_several_workers_and_ranks(output, context):
    data, rows = open_dataset(output), read_rows(output)
    data = open_dataset(output, state=data.state(3))
    options = {"world_size": 2, "num_workers": 2, "multiprocessing_context": context}
    ranks = zip(*(episode_loader(data, rank=rank, **options) for rank in range(2)), strict=True)
    assert [first + second for first, second in ranks] == [
        [rows[each] for each in step] for step in manifest_steps(output)[3:]
    ]


def test_accelerate_does_not_shard_a_loader_again(output):
    loader = episode_loader(open_dataset(output), rank=1, world_size=2)
    assert accelerate.Accelerator(cpu=True).prepare(loader) is loader


def test_a_sampler_takes_its_rank_from_torchrun(output, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    data = open_dataset(output)
    assert [*PlannedBatchSampler(data)] == [step[2:] for step in manifest_steps(output)]
    with pytest.raises(TurnmillError, match="cannot be cut into 4"):
        PlannedBatchSampler(data, accumulation=4)
