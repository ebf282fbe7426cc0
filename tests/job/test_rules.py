"""The whole job, held to the plain reference."""

from collections import Counter

import pytest

from tests import reference
from tests.building import (
    build,
    chat,
    random_conversations,
    read_pairs,
    read_rejects,
    read_rows,
    read_summary,
    write_messages,
)
from turnmill.core.errors import TurnmillError, UsageError
from turnmill.dataset.funnel import funnel_sums


@pytest.fixture
def tiny_parts(tune):
    """Cut even a small corpus into many parts and partitions."""
    tune(PART_BYTES=5000, PARTITION_KEYS=100, FREQUENT_ONE_IN=50)


def write_shards(folder, conversations, size=25):
    for start in range(0, len(conversations), size):
        write_messages(folder / f"{start:04}.jsonl", conversations[start : start + size])
    return folder


@pytest.mark.usefixtures("tiny_parts")
@pytest.mark.parametrize(("seed", "window"), [(0, None), (1, None), (2, 1), (3, 2), (4, 3)])
def test_rows_and_pool_equal_the_reference(tmp_path, seed, window):
    train, validation = random_conversations(seed, 200), random_conversations(seed + 100, 100)
    sources = [
        {"path": write_shards(tmp_path / "held", validation), "split": "validation"},
        write_shards(tmp_path / "in", train),
    ]
    out = tmp_path / "out"
    catalog = build(sources, out, episodes={"max_context_turns": window})

    expected = reference.dataset(train, validation, window)
    assert (
        read_pairs(out),
        read_pairs(out, "validation"),
        read_summary(out)["pool"]["histogram"],
    ) == expected
    for split in ("train", "validation"):
        rows = read_rows(out, f"episodes/{split}")
        assert [row["episode_id"] for row in rows] == list(range(len(rows)))
        assert all(row["bytes"] == len((row["context"] + row["continuation"]).encode()) for row in rows)
    counts = Counter(catalog.counts)
    for each in funnel_sums(counts):
        assert counts[each.whole[0]] == sum(counts[name] for name in (*each.dropped, *each.remaining))


def test_result_does_not_depend_on_how_the_work_is_cut(tmp_path, request):
    data = write_shards(tmp_path / "in", random_conversations(5, 300))
    settings = {"split": {"validation": 0.3}, "episodes": {"max_per_continuation": 9}, "batches": {"size": 7}}
    sources = [{"path": data, "max_conversations": 150}]
    whole = build(sources, tmp_path / "whole", workers=1, **settings)
    request.getfixturevalue("tiny_parts")
    cut = build(sources, tmp_path / "cut", workers=2, **settings)

    assert len(cut.blocks) > len(whole.blocks)
    assert cut.counts == whole.counts
    assert read_summary(tmp_path / "cut") == read_summary(tmp_path / "whole")
    for folder in ("episodes/train", "episodes/validation", "manifests"):
        assert read_rows(tmp_path / "cut", folder) == read_rows(tmp_path / "whole", folder)


def test_summary_equals_a_replay_of_the_manifests(tmp_path):
    sources = [
        {"path": write_messages(tmp_path / f"{name}.jsonl", random_conversations(seed, 40)), "repeat": repeat}
        for seed, (name, repeat) in enumerate({"often": 2.5, "seldom": 0.25}.items())
    ]
    build(sources, tmp_path / "out", batches={"size": 9, "epochs": 3})
    shown = Counter(row["episode_id"] for row in read_rows(tmp_path / "out", "manifests"))
    replay = Counter(str(shown[row["episode_id"]]) for row in read_rows(tmp_path / "out"))
    assert read_summary(tmp_path / "out")["shown"] == replay


def test_rows_say_where_they_came_from(tmp_path):
    data = write_messages(tmp_path / "logs/a.jsonl", [chat("x"), chat("q", "r", "s")], topic="bikes")
    build([{"path": data.parent, "keep": ["topic"]}], tmp_path / "out")
    assert read_rows(tmp_path / "out")[1] == {
        "episode_id": 1, "context": "q\nr", "continuation": "s", "kind": "dialogue", "bytes": 4,
        "source": "logs",
        "conversation_id": "c1", "turn": 2, "shard": "a.jsonl", "record": 2, "topic": "bikes",
    }  # fmt: skip
    assert [(each["line"], each["reason"]) for each in read_rejects(tmp_path / "out")] == [(1, "too short")]


def test_an_experience_never_equals_an_episode_but_a_fact_may(tmp_path):
    (tmp_path / "facts.jsonl").write_text(
        '{"question": "q", "answer": "r"}\n{"question": "s", "answer": " "}\n'
    )
    (tmp_path / "notes.jsonl").write_text('"q\\nr"\n"r"\n"r"\n')
    sources = [
        write_messages(tmp_path / "chats.jsonl", [chat("q", "r")]),
        tmp_path / "facts.jsonl",
        tmp_path / "notes.jsonl",
    ]
    catalog = build(sources, tmp_path / "out")
    assert read_pairs(tmp_path / "out") == [("q", "r"), (None, "q\nr"), (None, "r")]
    assert (catalog.counts["duplicate"], catalog.counts["empty_side"]) == (2, 1)


def test_split_by_keeps_a_group_together_whatever_the_seed(tmp_path):
    for user in range(30):
        write_messages(
            tmp_path / f"in/{user}.jsonl", [chat(f"{user}.{n}", "ok") for n in range(4)], user=user
        )
    held_out = []
    for seed in (0, 1):
        out = tmp_path / f"out{seed}"
        build(
            [{"path": tmp_path / "in", "keep": ["user"]}],
            out,
            split={"validation": 0.4, "by": ["user"]},
            batches={"seed": seed},
        )
        held_out.append({row["user"] for row in read_rows(out, "episodes/validation")})
        assert not held_out[-1] & {row["user"] for row in read_rows(out)}
    assert held_out[0] == held_out[1]
    assert 5 < len(held_out[0]) < 20


@pytest.mark.usefixtures("tiny_parts")
def test_cap_and_budget_keep_a_spread_sample(tmp_path):
    data = write_shards(tmp_path / "in", [chat(f"q{n}", "same", f"more{n}") for n in range(400)])
    catalog = build(
        [{"path": data, "max_conversations": 40}], tmp_path / "out", episodes={"max_per_continuation": 10}
    )
    ends = Counter(continuation for _, continuation in read_pairs(tmp_path / "out"))
    assert ends.pop("same") == 10
    assert len(ends) == 40
    assert {int(end.removeprefix("more")) // 100 for end in ends} == {0, 1, 2, 3}
    assert (catalog.counts["capped"], catalog.counts["over_budget"]) == (30, 720)


@pytest.mark.parametrize(
    ("conversations", "source", "settings", "error", "words"),
    [
        ([chat("alone")], {}, {}, TurnmillError, "No training episodes.*1 shorter than min_turns"),
        ([[("user", "a"), ("system", "b")] * 2], {}, {}, UsageError, "roles"),
        (
            [[("Ann", "a"), ("Bo", "b")]],
            {},
            {"episodes": {"targets": "assistant"}},
            UsageError,
            "'Ann', 'Bo'.*roles",
        ),
        ([chat("a", "b")], {"keep": ["topik"]}, {}, UsageError, "topik"),
    ],
)
def test_a_failed_run_names_the_cause_and_publishes_nothing(
    tmp_path, conversations, source, settings, error, words
):
    data = write_messages(tmp_path / "a.jsonl", conversations)
    with pytest.raises(error, match=words):
        build([{"path": data, **source}], tmp_path / "out", **settings)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["store"]
