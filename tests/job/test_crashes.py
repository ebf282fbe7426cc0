"""Whenever the job stops, the last commit stays whole and the next run finishes the work."""

import os
import random
import shutil
import signal
from pathlib import Path

import pytest

from tests.building import (
    alternating_rows,
    build,
    chat,
    random_conversations,
    read_rows,
    snapshot,
    write_messages,
    write_rows,
)
from tests.job import crashing
from turnmill.commit.verify import find_damage
from turnmill.dataset.folder import Store
from turnmill.sources import parts

STAGES = ["build", "append", "overwrite"]
_rng = random.Random(0)
# The share of a run's changes after which it stops, spread evenly. The first few run in `make test`.
POINTS = [(STAGES[n % 3], (place + _rng.random()) / 50) for n, place in enumerate(_rng.sample(range(50), 50))]


class Scene:
    """Inputs, the output before a run, and the output after it if nothing goes wrong."""

    def __init__(self, folder, stage):
        self.sources, self.before = [folder / "chats", folder / "rows"], folder / "before"
        self.options = {"split": {"validation": 0.3}, "batches": {"size": 8}}
        self._add_day(folder, 0)
        self.before.mkdir()
        if stage != "build":
            build(self.sources, self.before, **self.options)
            self._add_day(folder, 1)
        if stage == "overwrite":
            self.options |= {"overwrite": True, "episodes": {"min_turns": 3}}
        clean = self.fresh(folder / "clean")
        code, self.changes = crashing.run_until(None, None, self.sources, clean, **self.options)
        assert code == 0
        self.clean = snapshot(clean)

    def _add_day(self, folder, day):
        for shard in range(3):
            write_messages(folder / f"chats/{day}-{shard}.jsonl", random_conversations(day * 3 + shard, 30))
        write_rows(folder / f"rows/{day}.csv", alternating_rows(range(10), range(day * 3, day * 3 + 3)))

    def fresh(self, out):
        return shutil.copytree(self.before, out)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    made = {}
    return lambda stage: (
        made.get(stage) or made.setdefault(stage, Scene(tmp_path_factory.mktemp(stage), stage))
    )


@pytest.fixture(autouse=True)
def small_parts(tune):
    tune(PART_BYTES=crashing.PART_BYTES)


def stop_and_finish(scene, out, share, fault):
    code, _ = crashing.run_until(
        int(share * scene.changes), fault, scene.sources, scene.fresh(out), **scene.options
    )
    if (out / "dataset.json").exists():
        either = scene.clean["dataset.json"], snapshot(scene.before).get("dataset.json")
        assert (out / "dataset.json").read_bytes() in either
        assert find_damage(Store(str(out)), Store(str(out)).catalog()) == []
    build(scene.sources, out, **scene.options)
    assert snapshot(out) == scene.clean
    return code


@pytest.mark.parametrize(
    ("stage", "share"),
    [pytest.param(*point, marks=[pytest.mark.slow] * (n >= 3)) for n, point in enumerate(POINTS)],
)
def test_a_killed_run_is_finished_by_the_next(scenes, tmp_path, stage, share):
    assert stop_and_finish(scenes(stage), tmp_path / "out", share, "kill") == -signal.SIGKILL


@pytest.mark.parametrize(
    "share", [0.3, 0.55, *(pytest.param(n / 100, marks=pytest.mark.slow) for n in (10, 45, 50, 53, 54))]
)
def test_a_full_disk_fails_the_run_and_harms_nothing(scenes, tmp_path, share):
    assert stop_and_finish(scenes("append"), tmp_path / "out", share, "full") == 1


def test_finished_shards_are_not_parsed_again(scenes, tmp_path, monkeypatch):
    scene, out = scenes("build"), tmp_path / "out"
    crashing.run_until(int(0.6 * scene.changes), "kill", scene.sources, out, **scene.options)
    assert not (out / "dataset.json").exists()
    monkeypatch.setattr(parts, "read_spans", lambda *_: pytest.fail("a shard was parsed again"))
    assert build(scene.sources, out, **scene.options).episodes("train") == len(read_rows(out))


def test_the_name_of_every_listed_file_is_on_disk_before_the_catalog_is_replaced(logs, out, monkeypatch):
    unsynced, at_commit, rename, fsync = set(), [], os.replace, os.fsync

    def renaming(old, new):
        if new == str(out / "dataset.json"):
            at_commit.append({*unsynced})
        unsynced.add(Path(new))
        rename(old, new)

    def syncing(descriptor):
        synced = os.fstat(descriptor)
        unsynced.difference_update(
            [each for each in unsynced if os.path.samestat(each.parent.stat(), synced)]
        )
        fsync(descriptor)

    monkeypatch.setattr(os, "replace", renaming)
    monkeypatch.setattr(os, "fsync", syncing)
    catalog = build([write_messages(logs / "a.jsonl", [chat("Tea?", "Yes.")])], out)
    assert [each & {out / stored.path for stored in catalog.files()} for each in at_commit] == [set()]
