"""A dataset that was stored in format 1 opens, whole, and keeps its batch order. Never rebuild it."""

import shutil
from pathlib import Path

import pytest

import turnmill
from tests.building import build, chat, read_pairs, read_rows, write_messages, write_rows
from turnmill.commit.verify import find_damage
from turnmill.dataset.folder import Store


@pytest.fixture
def out(tmp_path):
    return shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "out")


def test_it_is_whole_and_its_plan_gives_its_manifests(out, tmp_path):
    assert find_damage(Store(str(out)), Store(str(out)).catalog()) == []
    data, episodes = turnmill.open_dataset(str(out), cache=str(tmp_path / "cache")), read_rows(out)
    assert [row for batch in data.batches() for row in batch.to_pylist()] == [
        episodes[slot["episode_id"]] | {"is_padding": slot["is_padding"]}
        for slot in read_rows(out, "manifests")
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
