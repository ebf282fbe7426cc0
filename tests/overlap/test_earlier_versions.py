"""A conversation that grows over several commits is judged as a whole."""

import json

import pytest

from tests.building import build, chat, read_pairs, read_rows, remove, write_messages, write_rows
from turnmill.commit.verify import find_damage
from turnmill.dataset.folder import Store

pytestmark = pytest.mark.slow

LONG = " ".join(f"word{n}" for n in range(80))


def rows(name, first, *texts):
    return [(name, n, ("user", "assistant")[n % 2], text) for n, text in enumerate(texts, first)]


def test_a_near_leak_takes_its_earlier_versions_out_of_validation(logs, out):
    train = write_messages(logs / "train.jsonl", [chat("Hi", "Hello", LONG, "one"), chat("Open?", "Yes")])
    sources = [train, {"path": logs / "held", "split": "validation"}]
    write_rows(logs / "held/1.csv", [*rows("r", 0, "Hey", "Howdy"), *rows("s", 0, "Shut?", "No")])
    build(sources, out)
    write_rows(logs / "held/2.csv", rows("r", 2, LONG, "two"))
    catalog = build(sources, out)
    assert read_pairs(out, "validation") == [("Shut?", "No")]
    assert (catalog.counts["leak"], find_damage(Store(str(out)), catalog)) == (3, [])
    remove(out, conversations=["c0"])
    assert read_pairs(out, "validation") == [("Shut?", "No")]  # its twin was in training


def test_a_protected_item_retires_the_earlier_versions(tmp_path, logs, out):
    (tmp_path / "eval.jsonl").write_text(json.dumps({"question": LONG, "answer": "4"}) + "\n")
    protect = [{"path": str(tmp_path / "eval.jsonl")}]
    write_rows(logs / "1.csv", [*rows("r", 0, "Hi", "Hello"), *rows("s", 0, "Hi", "Hello")])
    build([logs], out, protect=protect)
    write_rows(logs / "2.csv", rows("r", 2, LONG, "4"))
    catalog = build([logs], out, protect=protect)
    assert [(row["episode_id"], row["conversation_id"]) for row in read_rows(out)] == [(1, "s")]
    assert find_damage(Store(str(out)), catalog) == []


@pytest.mark.parametrize("is_protected_later", [False, True])
def test_so_does_an_item_in_a_turn_that_ends_no_episode(tmp_path, logs, out, is_protected_later):
    (tmp_path / "eval.jsonl").write_text(json.dumps({"question": LONG, "answer": "4"}) + "\n")
    protect, episodes = [{"path": str(tmp_path / "eval.jsonl")}], {"targets": "assistant"}
    for day, own in enumerate(
        [[*rows("r", 0, "Hi", "Hello"), *rows("s", 0, "Hey", "Yes")], rows("r", 2, LONG)]
    ):
        write_rows(logs / f"{day}.csv", own)
        build([logs], out, episodes=episodes, protect=[] if is_protected_later else protect)
    catalog = build([logs], out, episodes=episodes, protect=protect)
    assert read_pairs(out) == [("Hey", "Yes")]
    assert find_damage(Store(str(out)), catalog) == []


@pytest.mark.parametrize("twin_arrives", [1, 2])
def test_a_near_duplicate_of_a_version_that_proves_protected_is_kept(tmp_path, logs, out, twin_arrives):
    item = LONG.replace("word", "item")
    (tmp_path / "eval.jsonl").write_text(json.dumps({"question": item, "answer": "4"}) + "\n")
    settings = {"protect": [{"path": str(tmp_path / "eval.jsonl")}], "near_duplicates": 0.8}
    for day, own in enumerate([rows("r", 0, LONG, "one"), rows("r", 2, item, "4")], 1):
        write_rows(logs / f"{day}.csv", own + rows("s", 0, LONG, "two") * (day == twin_arrives))
        catalog = build([logs], out, **settings)
    build([logs], tmp_path / "whole", **settings)
    assert read_pairs(out) == read_pairs(tmp_path / "whole") == [(LONG, "two")]
    assert find_damage(Store(str(out)), catalog) == []


def test_a_survivor_that_grows_does_not_give_way_to_its_own_twin(logs, out):
    write_rows(logs / "1.csv", [*rows("r", 0, LONG, "one"), *rows("s", 0, LONG, "two")])
    build([logs], out, near_duplicates=0.8)
    write_rows(logs / "2.csv", rows("r", 2, "Thanks"))
    build([logs], out, near_duplicates=0.8)
    assert [continuation for _, continuation in read_pairs(out)] == ["one", "Thanks"]


def test_a_record_that_extends_a_survivor_is_no_version_of_it(tmp_path, logs, out):
    write_messages(logs / "1.jsonl", [chat(LONG, "one"), chat(LONG, "two")])
    build([logs], out, near_duplicates=0.8)
    write_messages(logs / "2.jsonl", [chat(LONG, "one", "Thanks", "Bye")])
    appended, whole = (build([logs], each, near_duplicates=0.8) for each in (out, tmp_path / "whole"))
    assert read_pairs(out) == read_pairs(tmp_path / "whole") == [(LONG, "one")]
    assert appended.counts == whole.counts


@pytest.mark.parametrize("split", ["train", "validation"])
def test_one_that_only_began_alike_regains_its_early_episodes(tmp_path, logs, out, split):
    train = write_messages(logs / "train.jsonl", [chat(LONG, "one")])
    sources = [train, {"path": logs / "rows", "split": split}]
    settings = {"near_duplicates": 0.8} if split == "train" else {}
    write_rows(logs / "rows/1.csv", rows("r", 0, f"Well {LONG}", "two"))
    build(sources, out, **settings)
    write_rows(logs / "rows/2.csv", rows("r", 2, LONG.replace("word", "other"), "three"))
    appended, whole = (build(sources, each, **settings) for each in (out, tmp_path / "whole"))
    assert read_pairs(out, split) == read_pairs(tmp_path / "whole", split)
    for name in ("turns", "train", "validation", "leak", "near_duplicate"):
        assert appended.counts.get(name) == whole.counts.get(name)
    assert find_damage(Store(str(out)), appended) == []
