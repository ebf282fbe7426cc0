"""What was dropped for a conversation comes back when that one goes, and only then."""

import json
from unittest import mock

import pytest

from tests.building import build, chat, read_pairs, read_rows, remove, write_messages, write_rows
from tests.removal.searching import files_with
from turnmill.commit import readmission
from turnmill.commit.verify import find_damage, unscreened_leaks
from turnmill.dataset.folder import Store

pytestmark = pytest.mark.slow

LONG = " ".join(f"word{n}" for n in range(60))


def owners(out, split="train"):
    assert find_damage(Store(str(out)), Store(str(out)).catalog()) == []
    return [row["conversation_id"] for row in read_rows(out, f"episodes/{split}")]


def test_a_cap_is_filled_again(logs, out):
    write_messages(logs / "a.jsonl", [chat(f"q{n}", "Bye") for n in range(5)])
    build([logs], out, episodes={"max_per_continuation": 2})
    gone, stays = owners(out)
    remove(out, conversations=[gone])
    assert len(now := owners(out)) == 2
    assert (now[0], gone in now) == (stays, False)


def test_the_first_near_duplicate_takes_its_originals_place(logs, out):
    write_messages(
        logs / "a.jsonl", [*(chat(LONG, end) for end in ("one", "two", "three")), chat("Hi", "Hello")]
    )
    build([logs], out, near_duplicates=0.8)
    assert owners(out) == ["c0", "c3"]
    remove(out, conversations=["c0"])
    assert owners(out) == ["c3", "c1"]
    remove(out, conversations=["c1"])
    assert owners(out) == ["c3", "c2"]


def test_a_near_duplicate_that_returns_may_still_hold_a_duplicate(logs, out):
    write_messages(
        logs / "a.jsonl", [chat(LONG, "one"), chat("Hi", "Hello", LONG, "two"), chat("Hi", "Hello")]
    )
    build([logs], out, near_duplicates=0.8)
    assert remove(out, conversations=["c0"]).counts["duplicate"] == 1
    assert owners(out) == ["c2", "c1", "c1"]


def test_one_that_came_back_keeps_its_place_in_reading_order(logs, out):
    other = LONG.replace("word", "other")
    words = [f"word{n}" for n in range(120)]
    family = [chat(" ".join(words[at : at + 100]), "Bye") for at in (0, 4, 9, 10)]
    write_messages(logs / "a.jsonl", [*family, chat(other, "one"), chat(other, "two")])
    build([logs], out, near_duplicates=0.8)
    remove(out, conversations=["c0"])
    remove(out, conversations=["c4"])
    assert owners(out) == ["c1", "c5"]
    build([logs], out, near_duplicates=0.7)
    assert owners(out) == ["c1", "c5"]


def test_a_near_duplicate_returns_when_its_retired_twin_is_erased(logs, out):
    words = [f"word{n}" for n in range(130)]
    # The similarity of the first two is 0.70, of the last two 0.89, and of the first and last 0.62.
    write_messages(logs / "a.jsonl", [chat(" ".join(words[at : at + 100]), "Bye") for at in (0, 16, 21)])
    build([logs], out, near_duplicates=0.8)
    assert owners(out) == ["c0", "c1"]
    build([logs], out, near_duplicates=0.67)
    assert owners(out) == ["c0"]
    remove(out, conversations=["c1"])
    assert owners(out) == ["c0", "c2"]


def test_exact_and_near_leaks_of_erased_episodes_stay_out_until_a_rebuild(tmp_path, out):
    train = write_messages(tmp_path / "train.jsonl", [chat("Hi", "Hello", LONG, "one"), chat("Open?", "Yes")])
    leaks = [chat("Hi", "Hello"), chat("Hey", "Hello", LONG, "two"), chat("Open?", "Yes")]
    sources = [
        train,
        {"path": write_messages(tmp_path / "held/a.jsonl", leaks).parent, "split": "validation"},
    ]
    build(sources, out)
    remove(out, conversations=["c0"], source="train")
    assert owners(out, "validation") == []
    later = [chat("Hi", "Hello"), chat("Ho", "Hello", LONG, "three"), chat("Shut?", "No")]
    write_messages(tmp_path / "held/b.jsonl", later)
    build(sources, out)
    assert read_pairs(out, "validation") == [("Shut?", "No")]
    assert files_with(out / "store/shown", "Hello", "word1") == []
    build(sources, out, rebuild=True)
    assert ("Hi", "Hello") in read_pairs(out, "validation")


def test_validation_avoids_what_a_late_row_has_retired(tmp_path, logs, out):
    write_rows(logs / "a.csv", [("r", 0, "user", "Hi"), ("r", 1, "assistant", "Hello")])
    held = write_messages(tmp_path / "held.jsonl", [chat("Hi", "Hello"), chat("Shut?", "No")])
    build([logs, {"path": held, "split": "validation"}], out)
    write_rows(logs / "b.csv", [("r", 2, "assistant", "there")])
    build([logs, {"path": held, "split": "validation"}], out)
    assert (read_pairs(out), read_pairs(out, "validation")) == ([("Hi", "Hello there")], [("Shut?", "No")])


def test_a_twin_that_format_2_let_into_validation_is_reported_and_dropped(tmp_path, logs, out):
    write_rows(logs / "a.csv", [("r", 0, "user", "Hi"), ("r", 1, "assistant", "Hello")])
    held = write_messages(tmp_path / "held.jsonl", [chat("Hi", "Hello"), chat("Shut?", "No")])
    sources = [logs, {"path": held, "split": "validation"}]
    build(sources, out)
    write_rows(logs / "b.csv", [("r", 2, "assistant", "there")])
    with mock.patch.object(readmission, "_stage_shown", return_value=None):
        catalog = build(sources, out)
    assert unscreened_leaks(Store(str(out)), catalog) == 1
    write_rows(logs / "c.csv", [("s", 0, "user", "Open?"), ("s", 1, "assistant", "Yes")])
    catalog = build(sources, out)
    assert (read_pairs(out, "validation"), unscreened_leaks(Store(str(out)), catalog)) == (
        [("Shut?", "No")],
        0,
    )


def test_a_leak_returns_if_its_twin_was_never_in_training(tmp_path, out):
    chats = [chat(f"Question {n}", "Bye") for n in range(2)]
    train, held = (write_messages(tmp_path / f"{name}.jsonl", chats) for name in ("train", "held"))
    build([train, {"path": held, "split": "validation"}], out, episodes={"max_per_continuation": 1})
    (capped,) = {"c0", "c1"} - set(owners(out))
    remove(out, conversations=[capped], source="train")
    assert owners(out, "validation") == [capped]


def test_a_new_protected_set_retires_and_a_rebuild_can_undo_it(tmp_path, logs, out):
    write_messages(logs / "a.jsonl", [chat("Hi", "Hello", LONG, "42"), chat("Hi", "Hello")])
    (tmp_path / "test.jsonl").write_text(json.dumps({"question": LONG, "answer": "42"}) + "\n")
    build([logs], out)
    before = read_pairs(out)
    build([logs], out, protect=[{"path": str(tmp_path / "test.jsonl")}])
    assert [(row["episode_id"], row["conversation_id"]) for row in read_rows(out)] == [(3, "c1")]
    build([logs], out, rebuild=True)
    assert read_pairs(out) == before
