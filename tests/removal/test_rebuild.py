"""A rebuild needs no log, and equals a fresh build."""

import shutil
from pathlib import Path

import pytest

from tests.building import (
    alternating_rows,
    build,
    chat,
    message_lines,
    random_conversations,
    read_pairs,
    read_rejects,
    read_rows,
    snapshot,
    write_messages,
    write_rows,
)
from tests.removal.searching import files_with
from turnmill.commit.verify import find_damage
from turnmill.core.errors import UsageError
from turnmill.dataset.folder import Store

FIRST = {"split": {"validation": 0.3}, "episodes": {"max_per_continuation": 3}}


def sources(folder, **settings):
    return [{"path": folder / "chats", "keep": ["topic"], "max_rejected": 0.5, **settings}, folder / "rows"]


def rejected(out):
    return sorted((each["shard"], each["line"], each["reason"], each["record"]) for each in read_rejects(out))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rebuild")
    for shard in range(3):
        path = write_messages(folder / f"chats/{shard}.jsonl", random_conversations(shard, 40), topic="t")
        write_rows(
            folder / f"rows/{shard}.csv", alternating_rows(range(shard * 3, 12), [shard * 2, shard * 2 + 1])
        )
    path.write_text(
        path.read_text() + "{broken, to ann@shop.example\n" + message_lines([chat("ann@shop.example")])
    )
    build(sources(folder), folder / "out", **FIRST)
    return folder


@pytest.fixture
def out(built, tmp_path):
    return shutil.copytree(built / "out", tmp_path / "out")


@pytest.mark.parametrize(
    "settings",
    [
        {"episodes": {"format": "chat", "min_turns": 3}, "split": {"validation": 0.5}},
        pytest.param({"steps": ["mask", {"drop": {"matches": "^c$"}}]}, marks=pytest.mark.slow),
    ],
)
def test_it_equals_a_fresh_build(built, out, tmp_path, settings):
    fresh = build(sources(built), tmp_path / "fresh", **settings)
    with pytest.raises(UsageError, match="--rebuild"):
        build(sources(built), out, **settings)
    moved = [shutil.move(built / name, tmp_path / name) for name in ("chats", "rows")]
    try:
        rebuilt = build(sources(built), out, rebuild=True, **settings)
    finally:
        for path in moved:
            shutil.move(path, built)
    for folder in ("episodes/train", "episodes/validation", "manifests"):
        assert read_rows(out, folder) == read_rows(tmp_path / "fresh", folder)
    assert rebuilt.plan().id == fresh.plan().id
    assert find_damage(Store(str(out)), rebuilt) == []
    if "steps" in settings:
        assert files_with(out, "ann@shop") == []
    else:
        assert rebuilt.counts == fresh.counts
        assert rejected(out) == rejected(tmp_path / "fresh")


@pytest.mark.slow
def test_old_steps_are_not_applied_twice_and_new_shards_get_them_all(logs, out, tmp_path):
    doubling, marking = (
        {"replace": {"pattern": "a", "with": "aa"}},
        {"replace": {"pattern": "b", "with": "B"}},
    )
    source = {"path": write_messages(logs / "1.jsonl", [[("Ann", "a"), ("Bot", "b")]]).parent}
    build([source], tmp_path / "own", steps=[doubling])
    (logs / "1.jsonl").unlink()
    write_messages(logs / "2.jsonl", [[("Ann", "ab"), ("Bot", "ba")]])
    build([source], tmp_path / "own", rebuild=True, steps=[doubling, marking])
    assert read_pairs(tmp_path / "own") == [("aa", "B"), ("aaB", "Baa")]
    with pytest.raises(UsageError, match=r"step replace .* was never stored"):
        build([source], tmp_path / "own", rebuild=True, steps=[marking])


@pytest.mark.slow
def test_speakers_may_get_the_roles_that_chat_format_needs(logs, tmp_path):
    write_messages(logs / "1.jsonl", [[("Ann", "Hi"), ("Kim", "Hello"), ("Ann", "Bye")]])
    build([logs], tmp_path / "own")
    source = {"path": logs, "roles": {"Ann": "user", "Kim": "assistant"}}
    build([source], tmp_path / "own", rebuild=True, episodes={"targets": "assistant"})
    assert read_pairs(tmp_path / "own") == [("Hi", "Hello")]


@pytest.mark.parametrize(
    ("source", "settings", "words"),
    [
        ({"keep": ["topic", "mood"]}, {}, "read without the field 'mood'"),
        ({}, {"episodes": {"min_turns": 1}}, "too short for min_turns: 2"),
        ({"encoding": "cp1252"}, {}, "another encoding"),
        ({"name": "other"}, {}, "holds the source 'chats'"),
    ],
)
def test_what_the_store_cannot_give_is_refused(built, out, source, settings, words):
    before = snapshot(out)
    with pytest.raises(UsageError, match=words):
        build(sources(built, **source), out, rebuild=True, **settings)
    assert snapshot(out) == before


def test_format_1_is_rebuilt_with_no_log(tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "store/format_1", tmp_path / "one")
    before, pairs = Store(str(out)).catalog(), read_pairs(out)
    listed = [each | {"path": each["path"][0]} for each in before.config["sources"]]
    listed = [{key: each[key] for key in ("path", "name", "keep", "split")} for each in listed]
    after = build(listed, out, rebuild=True, episodes={"max_context_turns": 1})
    assert sorted(read_pairs(out)) == sorted({(context.rpartition("\n")[2], text) for context, text in pairs})
    assert find_damage(Store(str(out)), after) == []
