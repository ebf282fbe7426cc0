"""After a removal the text is in no file, does not return, and all else is as it was."""

import json
import shutil
import signal
from pathlib import Path

import pytest

import turnmill
from tests.building import (
    alternating_rows,
    build,
    chat,
    read_pairs,
    read_rejects,
    read_rows,
    remove,
    snapshot,
    write_rows,
)
from tests.job import crashing
from tests.removal.searching import files_with
from tests.training.samples import save_tokenizer
from turnmill.commit.verify import find_damage
from turnmill.core.errors import TurnmillError, UsageError
from turnmill.dataset.folder import Store


def line(name, customer, *texts):
    messages = [{"role": role, "content": text} for role, text in chat(*texts)]
    return json.dumps({"id": name, "customer": customer, "messages": messages}) + "\n"


def source(logs):
    return [{"path": logs, "keep": ["customer"], "max_rejected": 1}]


def assert_whole(out):
    assert find_damage(Store(str(out)), Store(str(out)).catalog()) == []


def by_id(out):
    return {row["episode_id"]: (row["conversation_id"], row["continuation"]) for row in read_rows(out)}


@pytest.fixture
def shop(logs, out):
    (logs / "a.jsonl").write_text(
        line("c0", "ann", "Hi", "Hello", "SECRET order", "SECRET reply")
        + line("c1", "bob", "Hi", "Hello")
        + line("c2", "ann", "SECRET alone")
        + line("c3", "ann", "SECRET broken", "x")[:-9]
        + "\n"
        + line("c4", "bob", "Alone too")
    )
    (logs / "b.jsonl").write_text(line("c5", "bob", "Open?", "Yes"))
    return build(source(logs), out, batches={"size": 1})


def test_a_customer_is_forgotten_for_good(shop, logs, out, tmp_path, monkeypatch):
    monkeypatch.setenv("TURNMILL_CACHE", str(tmp_path / "cache"))
    turnmill.open_dataset(out)
    assert files_with(tmp_path / "cache", "SECRET")
    remove(out, where=["customer=ann"])
    assert by_id(out) == {3: ("c5", "Yes"), 4: ("c1", "Hello")}
    assert files_with(out, "SECRET") == files_with(tmp_path / "cache", "SECRET") == []
    assert [each["record"] for each in read_rejects(out) if each["record"]] == ['["Alone too"]']
    assert_whole(out)

    before = snapshot(out)
    build(source(logs), out, batches={"size": 1})
    assert snapshot(out) == before
    shutil.copy(logs / "a.jsonl", logs / "copy.jsonl")
    assert build(source(logs), out).counts["removed_before"] == 2
    assert files_with(out, "SECRET") == []
    build([{"path": logs, "max_rejected": 1}], out, overwrite=True, episodes={"min_turns": 1})
    assert files_with(out, "SECRET") == []
    assert read_pairs(out) == [("Hi", "Hello"), ("Open?", "Yes")]


@pytest.mark.slow
def test_history_stays_exact_and_a_trainer_goes_on(shop, logs, out):
    planned = [batch.to_pylist() for batch in turnmill.open_dataset(out).batches()]
    step = next(number for number, (row,) in enumerate(planned) if row["conversation_id"] == "c5")
    remove(out, conversations=["c0"])
    with pytest.raises(TurnmillError, match="--from-step"):
        list(turnmill.open_dataset(out, plan=shop.plan().id).batches())

    continued = build(source(logs), out, batches={"size": 1}, from_step=4).plan().id
    data = turnmill.open_dataset(out, plan=continued, state={"plan": shop.plan().id, "step": 4})
    assert sorted(batch["episode_id"][0].as_py() for batch in data.batches()) == [3, 4]
    assert data.plan.showings_of([3], 4).steps.tolist() == [step]


@pytest.mark.slow
def test_a_removed_log_may_be_deleted_or_mended(shop, logs, out):
    remove(out, shards=["a.jsonl"])
    assert files_with(out, "SECRET") == files_with(out, "Alone") == []
    (logs / "a.jsonl").write_text(line("c0", "ann", "Mended?", "Yes") + line("c1", "bob", "Hi", "Hello"))
    build(source(logs), out)
    assert read_pairs(out) == [("Open?", "Yes"), ("Mended?", "Yes")]
    remove(out, shards=[read_rows(out)[-1]["shard"]])
    (logs / "a.jsonl").unlink()
    assert build(source(logs), out, overwrite=True).episodes("train") == 1


@pytest.mark.slow
def test_a_conversation_keeps_its_rows_in_other_shards(logs, out):
    for day, turns in enumerate(([0, 1], [2, 3], [4, 5])):
        write_rows(logs / f"{day}.csv", alternating_rows([7], turns))
    build([logs], out)
    remove(out, shards=["1.csv"])
    assert by_id(out) == {0: ("c7", "7.1"), 5: ("c7", "7.4"), 6: ("c7", "7.5")}
    assert files_with(out / "store/blocks", "7.2") == files_with(out / "store/rows", "7.2") == []
    assert_whole(out)


@pytest.mark.slow
def test_masked_values_are_still_told_apart(logs, out):
    (logs / "a.jsonl").write_text(
        line("c0", "a@b.example", "One?", "SECRET") + line("c1", "c@d.example", "Two?", "Yes")
    )
    build(source(logs), out, steps=["mask"])
    remove(out, conversations=["c0"])
    build(source(logs), out, overwrite=True, steps=[{"replace": {"pattern": "One", "with": "1"}}, "mask"])
    assert read_pairs(out) == [("Two?", "Yes")]
    with pytest.raises(TurnmillError, match="Nothing"):
        remove(out, where=["customer=a@b.example"])
    with pytest.raises(TurnmillError, match="every training episode"):
        remove(out, where=["customer=c@d.example"])


@pytest.mark.slow
def test_packed_rows_lose_the_tokens_too(logs, out, tmp_path):
    (logs / "a.jsonl").write_text(
        line("c0", "ann", "Hi", "Hello", "x", "y") + line("c1", "bob", "Hi", "Hello")
    )
    episodes = {
        "format": "chat",
        "tokenizer": str(save_tokenizer(tmp_path / "tokenizer")),
        "max_tokens": 200,
        "pack": True,
    }
    build(source(logs), out, episodes=episodes, batches={"size": 1})
    remove(out, where=["customer=ann"])
    assert_whole(out)
    (logs / "a.jsonl").write_text(line("c1", "bob", "Hi", "Hello"))
    build(source(logs), tmp_path / "without", episodes=episodes, batches={"size": 1})
    got, expected = (turnmill.open_dataset(each).token_batch(0) for each in (out, tmp_path / "without"))
    assert got.drop_columns("episode_ids") == expected.drop_columns("episode_ids")


@pytest.mark.parametrize(
    ("selector", "error", "words"),
    [
        ({"conversations": ["c9"]}, TurnmillError, "Nothing in .* matches"),
        ({"where": ["country=no"]}, UsageError, "did not keep the field 'country'.*customer"),
        ({"source": "other"}, UsageError, "no source 'other'"),
        ({"source": "logs"}, TurnmillError, "every training episode"),
        ({"where": ["customer"]}, UsageError, "FIELD=VALUE"),
    ],
)
def test_a_refusal_changes_nothing(shop, out, selector, error, words):
    before = snapshot(out)
    with pytest.raises(error, match=words):
        remove(out, **selector)
    assert snapshot(out) == before


def test_format_1_keeps_its_ids_and_plans(tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "store/format_1", tmp_path / "out")
    before, rows = Store(str(out)).catalog(), read_rows(out)
    times = turnmill.open_dataset(out).plan.times([0], 3).tolist()
    after = remove(out, conversations=["c0"], source="rows")
    assert (
        read_rows(out)
        == [row for row in rows if (row["source"], row["conversation_id"]) != ("rows", "c0")]
        != rows
    )
    assert [plan.id for plan in after.plans[:-1]] == [plan.id for plan in before.plans]
    assert turnmill.Exposure(out, plan=before.plan().id).episode(0, step=3)["times"] == times[0]
    assert_whole(out)


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.3, 0.7, 0.95])
def test_a_killed_removal_is_all_or_nothing(shop, out, tmp_path, share):
    clean = shutil.copytree(out, tmp_path / "clean")
    code, changes = crashing.run_until(None, None, clean, where=["customer=ann"], work=remove)
    assert code == 0
    either = [(folder / "dataset.json").read_bytes() for folder in (out, clean)]
    code, _ = crashing.run_until(int(share * changes), "kill", out, where=["customer=ann"], work=remove)
    assert code == -signal.SIGKILL
    assert (out / "dataset.json").read_bytes() in either
    assert_whole(out)
    crashing.run_until(None, None, out, where=["customer=ann"], work=remove)
    assert snapshot(out) == snapshot(clean)
