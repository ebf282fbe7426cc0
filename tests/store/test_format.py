"""Datasets that releases stored open, whole, and keep their batch order. Never rebuild them.

`format_2` is in chat format, of model-written text. It got a late row, and then lost a customer and a
conversation to `remove`. `format_3` has the calls and ratings of examples/gateway, masked. It lost a
customer, and its plan was continued with `replay` after one more correction.
"""

import json
import shutil
from pathlib import Path

import pytest

import turnmill
from tests.building import build, chat, read_pairs, read_rows, write_messages, write_rows
from tests.training.samples import write_records
from turnmill.commit.verify import find_damage
from turnmill.dataset.folder import Store


@pytest.fixture
def out(tmp_path, request):
    return shutil.copytree(Path(__file__).parent / getattr(request, "param", "format_1"), tmp_path / "out")


@pytest.mark.parametrize("out", ["format_1", "format_2", "format_3"], indirect=True)
def test_it_is_whole_and_its_plan_gives_its_manifests(out, tmp_path):
    assert find_damage(Store(str(out)), Store(str(out)).catalog()) == []
    data = turnmill.open_dataset(str(out), cache=str(tmp_path / "cache"))
    episodes = {row["episode_id"]: row for row in read_rows(out)}
    # The steps that a continued plan kept may hold retired episodes, which the manifests leave out.
    first = data.plan.segments[-1].first_step
    assert [row for batch in data.batches(first) for row in batch.to_pylist()] == [
        episodes[slot["episode_id"]] | {"is_padding": slot["is_padding"]}
        for slot in read_rows(out, "manifests")
        if slot["step"] >= first
    ]


def test_its_fingerprints_and_rows_still_serve_an_append(out, tmp_path):
    before = read_pairs(out)
    write_messages(tmp_path / "chats/new.jsonl", [chat("Hi", "Hello", "Something new")], topic="t")
    write_rows(tmp_path / "rows/new.csv", [("c0", 3, "assistant", "0.3")])
    sources = [
        {"path": tmp_path / "chats", "keep": ["topic"], "split": "train"},
        {"path": tmp_path / "rows", "split": "train"},
    ]
    build(sources, out)
    assert read_pairs(out) == [*before, ("Hi\nHello", "Something new"), ("0.0\n0.1\n0.2", "0.3")]


def test_its_conversations_are_sketched_for_a_new_rule(out, tmp_path):
    before = read_pairs(out)
    write_messages(
        tmp_path / "chats/new.jsonl", [chat("Hi!", "Hello", "Is the shop open", "Until six")], topic="t"
    )
    catalog = build(
        [{"path": tmp_path / "chats", "keep": ["topic"], "split": "train"}], out, near_duplicates=0.8
    )
    assert (read_pairs(out), catalog.counts["near_duplicate"]) == (before, 3)
    assert all(block.sketches for block in catalog.blocks)
    assert find_damage(Store(str(out)), catalog) == []


@pytest.mark.parametrize("out", ["format_2"], indirect=True)
def test_format_2_takes_an_append_and_keeps_out_what_was_removed(out, tmp_path):
    before, plans = read_rows(out), Store(str(out)).catalog().plans
    maps = chat("Do you sell maps", "On the first floor", "And globes", "No")
    known, new = chat("Is the shop open", "Until six"), chat("Any rope", "Ten metres")
    write_messages(tmp_path / "chats/bob.jsonl", [known, new, maps], customer="bob")
    write_messages(tmp_path / "chats/mia.jsonl", [chat("It is me again", "Hello")], customer="mia")
    rows = [("r1", 2, "user", "Still refused"), ("r1", 3, "assistant", "Sorry"), ("r2", 2, "user", "Thanks")]
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows/new.jsonl").write_text(
        "".join(
            json.dumps({"conversation_id": name, "turn": turn, "role": role, "text": text, "customer": ""})
            + "\n"
            for name, turn, role, text in [*rows, ("r2", 3, "assistant", "You are welcome")]
        )
    )
    sources = [
        {"path": tmp_path / name, "keep": ["customer"], "split": "train"} for name in ("chats", "rows")
    ]
    catalog = build(sources, out, episodes={"format": "chat"})
    after = read_rows(out)
    assert after[: len(before)] == before
    assert [row["completion"][0]["content"] for row in after[len(before) :]] == [
        "Ten metres",
        "You are welcome",
    ]
    assert [each.id for each in catalog.plans[:-1]] == [each.id for each in plans]
    assert (catalog.format_version, find_damage(Store(str(out)), catalog)) == (3, [])


@pytest.mark.parametrize("out", ["format_3"], indirect=True)
def test_format_3_takes_ratings_of_its_stored_calls_and_keeps_out_what_was_removed(out, tmp_path):
    def replies():
        return {row["completion"][0]["content"] for row in read_rows(out)}

    before, asked = replies(), [{"role": "user", "content": "Any rope?"}]
    answer = {
        "choices": [{"message": {"role": "assistant", "content": "Ten metres."}, "finish_reason": "stop"}]
    }
    call = {"request_id": "r99", "customer": "omar", "request": {"messages": asked}, "response": answer}
    write_records(tmp_path / "calls/new.jsonl", [call])
    (tmp_path / "ratings").mkdir()
    (tmp_path / "ratings/new.csv").write_text("request_id,thumb,better_reply\nr2,down,Ask us by phone.\n")
    feedback = {"key": "request_id", "score": "thumb", "correction": "better_reply"}
    source = {"name": "support", "path": tmp_path / "calls", "keep": ["customer"]}
    source["feedback"] = feedback | {"path": str(tmp_path / "ratings")}
    catalog = build([source], out, steps=[{"mask": {"style": "fake"}}], episodes={"format": "chat"})
    assert (before - replies(), replies() - before) == ({"Ask us in the shop."}, {"Ask us by phone."})
    assert find_damage(Store(str(out)), catalog) == []
