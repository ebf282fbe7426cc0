"""However rows arrive, the episodes are those of one run, and no training id moves."""

import random

import pytest

import turnmill
from tests.building import build, read_pairs, read_rejects, read_rows, read_summary, write_rows
from turnmill.commit.verify import find_damage
from turnmill.dataset.folder import Store


def ids_of(out):
    return {row["episode_id"]: (row["context"], row["continuation"]) for row in read_rows(out)}


def test_a_completed_turn_replaces_its_first_part(logs, out):
    write_rows(logs / "1.csv", [("c", 0, "user", "Refund?"), ("c", 1, "assistant", "Your refund is")])
    plan = build([logs], out, batches={"size": 1}).plan().id
    write_rows(logs / "2.csv", [("c", 2, "assistant", "not approved.")])
    counts = build([logs], out, batches={"size": 1}).counts
    assert ids_of(out) == {1: ("Refund?", "Your refund is not approved.")}
    assert (counts["retired"], read_summary(out)["conversations"]) == (1, 1)
    # A trainer on the first plan goes on as planned.
    assert turnmill.open_dataset(out, plan=plan).batch(0)["continuation"].to_pylist() == ["Your refund is"]


@pytest.mark.slow
def test_a_late_row_takes_its_place_and_a_duplicate_comes_back(logs, out):
    turns = [(0, "user", "a"), (1, "assistant", "b"), (4, "user", "e")]
    write_rows(logs / "1.csv", [(name, *turn) for name in "cd" for turn in turns])
    build([logs], out)
    write_rows(logs / "2.csv", [("c", 2, "user", "c"), ("c", 3, "assistant", "d")])
    build([logs], out)
    assert [(row["episode_id"], row["conversation_id"], row["continuation"]) for row in read_rows(out)] == [
        (0, "c", "b"),
        (2, "d", "e"),
        (3, "c", "c"),
        (4, "c", "d"),
        (5, "c", "e"),
    ]
    assert read_rejects(out) == []


@pytest.mark.slow
def test_a_step_that_drops_a_grown_conversation_retires_all_of_it(logs, out):
    steps = [{"drop": {"matches": "as an AI"}}]
    write_rows(
        logs / "1.csv", [(c, t, who, c + who) for c in "cd" for t, who in enumerate(["user", "assistant"])]
    )
    build([logs], out, steps=steps)
    write_rows(logs / "2.csv", [("c", 2, "assistant", "as an AI")])
    build([logs], out, steps=steps)
    assert ids_of(out) == {1: ("duser", "dassistant")}


SETTINGS = [
    {"split": {"validation": 0.4, "by": ["conversation_id"]}},
    {"episodes": {"min_turns": 3, "max_context_turns": 2}},
    {"episodes": {"targets": "assistant"}, "split": {"validation": 0.3, "by": ["conversation_id"]}},
    {"steps": [{"system_prompt": "Be brief."}]},
]


@pytest.mark.parametrize("seed", range(len(SETTINGS)))
@pytest.mark.slow
def test_rows_in_any_order_end_with_the_episodes_of_one_run(tmp_path, logs, out, seed, tune):
    tune(SMALL_FILES=2)
    rng, settings = random.Random(seed), SETTINGS[seed % len(SETTINGS)]
    # With no words, none is nearly like another. That rule judges each version of a conversation alone.
    rows = [
        (f"c{c}", turn, rng.choice(["user", "assistant"]), rng.choice("+-"))
        for c in range(60)
        for turn in range(rng.randint(1, 6))
    ]
    rng.shuffle(rows)
    seen = {}
    for day, (start, stop) in enumerate([(0, 120), (120, 160), (160, 190), (190, None)]):
        write_rows(logs / f"{day}.csv", rows[start:stop])
        grown = build([logs], out, **settings)
        assert all(seen.setdefault(number, pair) == pair for number, pair in ids_of(out).items())
    once = build([logs], tmp_path / "once", **settings)

    assert sorted(read_pairs(out)) == sorted(read_pairs(tmp_path / "once"))
    # Validation also avoids the episodes that were in training until a late row changed them.
    trained = ["\n".join((*pair, "")) for pair in seen.values()]
    assert sorted(read_pairs(out, "validation")) == sorted(
        pair
        for pair in read_pairs(tmp_path / "once", "validation")
        if not any(text.startswith("\n".join((*pair, ""))) for text in trained)
    )
    assert grown.counts["retired"]
    # What a step adds is counted in each version of a conversation.
    for name in ("records_used", "merged", "short", *["utterances", "turns"] * ("steps" not in settings)):
        assert grown.counts.get(name) == once.counts.get(name)
    assert find_damage(Store(str(out)), grown) == []
