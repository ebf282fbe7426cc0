"""`--checkpoint` and `--losses`, on checkpoints that are written here without a trainer."""

import json
import subprocess
import sys

import pyarrow as pa
import pytest

from tests.building import build, chat, remove, write_messages
from tests.training.samples import save_tokenizer
from turnmill import Exposure, open_dataset
from turnmill.exposure.checkpoints import LOSS_SCHEMA, save_losses

EVALUATION = {"step": 2, "eval_loss": 1.5, "eval_loss/logs": 1.5}


def build_logs(folder, day, **settings):
    (folder / "logs").mkdir(exist_ok=True)
    write_messages(folder / f"logs/{day}.jsonl", [chat(f"Q{day}{n}", f"A{day}{n}") for n in range(4)])
    build([folder / "logs"], folder / "out", workers=1, batches={"size": 2, "epochs": 3}, **settings)
    return open_dataset(folder / "out")


def save_checkpoint(folder, data, step, loss=lambda step, episode: step + episode / 10, steps=None):
    lines = [
        {"step": at, "episode_id": each, "source": "logs", "loss": loss(at, each), "tokens": 2}
        for at in steps or range(step)
        for each in data.batch(at)["episode_id"].to_pylist()
    ]
    args = {"plan": data.plan_id, "losses": [save_losses(folder, pa.Table.from_pylist(lines, LOSS_SCHEMA))]}
    state = {"global_step": step, "max_steps": data.total_steps, "log_history": [EVALUATION]}
    (folder / f"checkpoint-{step}").mkdir()
    (folder / f"checkpoint-{step}/trainer_state.json").write_text(
        json.dumps(state | {"stateful_callbacks": {"TurnmillPlan": {"args": args}}})
    )


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A model that stayed on the first plan, while the dataset went on with another."""
    folder = tmp_path_factory.mktemp("job")
    old = build_logs(folder, 0)
    for step in (2, 6):
        save_checkpoint(folder / "model", old, step)
    return folder / "out", folder / "model", old, build_logs(folder, 1, from_step=2)


def test_a_lookup_answers_for_the_checkpoints_plan_and_step(turnmill, job):
    output, model, old, new = job
    of_plan = turnmill("exposure", output, "--text", "A10").out
    assert "3 times" in of_plan
    assert f"about plan {new.plan_id}" in of_plan
    assert f"other plans are {old.plan_id}" in of_plan
    answer = json.loads(turnmill("exposure", output, "--checkpoint", model, "--text", "A10", "--json").out)
    assert (answer["plan"], answer["step"], answer["as_continuation"]) == (old.plan_id, 6, 0)
    assert answer["checkpoint"] == str(model / "checkpoint-6")
    assert Exposure(output, checkpoint=model / "checkpoint-2").summary()["shown"] == {"1": 4}


def test_a_batch_is_that_of_the_checkpoints_plan(turnmill, job):
    output, model, old, _ = job
    lines = turnmill("batch", output, "--checkpoint", model, "--logged-step", 5, "--json").out.splitlines()
    assert [json.loads(each)["episode_id"] for each in lines] == old.batch(4)["episode_id"].to_pylist()
    assert (
        "saved before" in turnmill("batch", output, "--checkpoint", model / "checkpoint-2", "--step", 4).err
    )


def test_losses_by_source_by_showing_and_the_worst(turnmill, job):
    output, model, old, _ = job
    answer = json.loads(turnmill("exposure", output, "--checkpoint", model, "--losses", "--json").out)
    assert answer["sources"] == {"logs": {"loss": pytest.approx(2.65), "tokens": 24}}
    assert {name: each["loss"] for name, each in answer["showings"].items()} == pytest.approx(
        {"first": 0.65, "second": 2.65, "later": 4.65}
    )
    assert answer["validation"] == [{"step": 2, "loss": 1.5, "sources": {"logs": 1.5}}]
    worst = max(old.batch(5).to_pylist(), key=lambda each: each["episode_id"])
    assert len(answer["episodes"]) == 12
    assert [answer["episodes"][0][key] for key in ("episode_id", "step", "text")] == [
        worst["episode_id"],
        5,
        worst["continuation"],
    ]
    assert worst["continuation"] in turnmill("exposure", output, "--checkpoint", model, "--losses").out
    assert Exposure(output, checkpoint=model).losses(step=2)["sources"]["logs"]["tokens"] == 8


@pytest.mark.parametrize(
    ("steps", "expected"),
    [([3, 4, 5], {"second": 3, "later": 4.5}), ([0, 1, 5], {"first": 0.5, "later": 5})],
)
def test_showings_whose_losses_were_not_saved_still_came_first(job, tmp_path, steps, expected):
    output, _, old, _ = job
    save_checkpoint(tmp_path, old, 6, lambda step, _: step, steps)
    showings = Exposure(output, checkpoint=tmp_path).losses()["showings"]
    assert {name: each["loss"] for name, each in showings.items()} == expected


def test_a_loss_that_is_no_number_is_the_worst_and_removed_text_stays_gone(turnmill, tmp_path):
    data = build_logs(tmp_path, 0)
    save_checkpoint(tmp_path / "model", data, 2, lambda _, episode: float("nan") if episode == 1 else 1.0)
    [removed] = data.episodes([1]).to_pylist()
    remove(tmp_path / "out", conversations=[removed["conversation_id"]])
    answer = Exposure(tmp_path / "out", checkpoint=tmp_path / "model").losses()
    assert [answer["episodes"][0][key] for key in ("episode_id", "loss", "text")] == [1, None, None]
    assert answer["sources"] == {"logs": {"loss": 1.0, "tokens": 6}}
    assert "(erased)" in turnmill("exposure", "out", "--checkpoint", "model", "--losses").out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--losses"], "--checkpoint"),
        (["--checkpoint", "nowhere"], "is no checkpoint"),
        (["--checkpoint", "MODEL", "--plan", "x"], "only one of --plan and --checkpoint"),
        (["--checkpoint", "MODEL/checkpoint-2", "--step", "3"], "is at step 2"),
    ],
)
def test_what_cannot_be_answered_is_refused(turnmill, job, words, message):
    result = turnmill("exposure", job[0], *(each.replace("MODEL", str(job[1])) for each in words))
    assert result.code
    assert message in result.err


@pytest.mark.slow
def test_reading_losses_imports_no_trainer(job):
    code = f"import sys, turnmill; turnmill.Exposure({str(job[0])!r}, checkpoint={str(job[1])!r}).losses()"
    check = "assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", f"{code}; {check}"], check=True)


def test_one_evaluation_covers_a_small_source(tmp_path):
    sizes = {"large": 300, "small": 12}
    for name, size in sizes.items():
        write_messages(tmp_path / f"{name}.jsonl", [chat(f"Q{name}{n}", f"A{name}{n}") for n in range(size)])
    settings = {"split": {"validation": 0.3}, "batches": {"size": 2}, "exposure": {"evaluation_batches": 2}}
    build([tmp_path / f"{name}.jsonl" for name in sizes], tmp_path / "out", workers=1, **settings)
    data = open_dataset(tmp_path / "out")
    assert sorted(data.episodes(data.validation_ids(), "validation")["source"].to_pylist()) == [
        *["large"] * 3,
        "small",
    ]


def test_an_evaluation_takes_no_packed_row_that_was_left_empty(tmp_path):
    splits = {"taught": "train", "large": "validation", "small": "validation"}
    for name in splits:
        chats = [chat(f"{name} {n} " * 3, f"{name} {n}") for n in range(3)]
        write_messages(tmp_path / f"{name}.jsonl", chats)
    sources = [{"path": tmp_path / f"{name}.jsonl", "split": split} for name, split in splits.items()]
    episodes = {"tokenizer": save_tokenizer(tmp_path / "bytes", size=0), "max_tokens": 40, "pack": True}
    build(sources, tmp_path / "out", workers=1, episodes=episodes, batches={"size": 1})
    remove(tmp_path / "out", conversations=["c0"])
    batches = open_dataset(tmp_path / "out").validation_batches(tokens=True)
    assert [each["episode_ids"].to_pylist() for each in batches] == [[[0]], [[1]], [[2]], [[3]]]
    assert Exposure(tmp_path / "out").summary()["validation"] == {
        "episodes": 4,
        "per_evaluation": 4,
        "rows": 4,
    }
