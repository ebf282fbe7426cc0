"""Removing the output under a watch starts the dataset again."""

import shutil

import pytest

from tests.building import build, chat, configure, read_pairs, write_messages
from turnmill.dataset.folder import Store
from turnmill.pipelines.runners import choose_runner
from turnmill.pipelines.watch import watch


@pytest.mark.parametrize("during_a_commit", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_watch_builds_a_dataset_that_is_turnmills_own(logs, out, monkeypatch, during_a_commit):
    write_messages(logs / "a.jsonl", [chat("a", "b")])
    build([logs], out)
    write_messages(logs / "b.jsonl", [chat("c", "d")])
    warnings, commits, put = [], [], Store.put

    def remove_once():
        if not warnings and not commits and (out / "dataset.json").exists():
            shutil.rmtree(out)

    class Reporter:
        warn = warnings.append

        def committed(self, before, after):
            commits.append(after)

    def is_stopping():
        if not during_a_commit:
            remove_once()
        return bool(commits)

    monkeypatch.setattr(Store, "put", lambda *arguments: (remove_once(), put(*arguments))[1])
    config = configure([logs], out, watch={"settle_seconds": 0, "poll_seconds": 0.01})
    watch(config, choose_runner(config, []), Reporter(), pulled=(), from_step=None, is_stopping=is_stopping)
    assert warnings == [f"{out} was removed. Starting again with the shards that are there now."]
    assert read_pairs(out) == [("a", "b"), ("c", "d")]
    assert build([logs], out) == Store(str(out)).catalog()
