"""Dataflow may give up on a work item half way, and may run one on two workers at once."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.building import alternating_rows, build, random_conversations, snapshot, write_messages, write_rows
from turnmill.storage.files import Files
from turnmill.transforms import _common


class WorkerLost(Exception):
    pass


def make_every_step_unreliable(monkeypatch, fails_after):
    process, write, attempt = _common._Call.process, Files.write, threading.local()
    failures = []

    def fragile_write(files, path, data, **options):
        write(files, path, data, **options)
        attempt.writes_left = getattr(attempt, "writes_left", -1) - 1
        if attempt.writes_left == 0:
            failures.append(path)
            raise WorkerLost

    def unreliable(self, element, *args, **kwargs):
        def run(writes_left):
            attempt.writes_left = writes_left
            with suppress(WorkerLost):
                return list(process(self, pickle.loads(pickle.dumps(element)), *args, **kwargs))

        with ThreadPoolExecutor(2) as pool:
            pool.submit(run, fails_after).result()
            _, outputs = pool.map(run, [-1, -1])
        return outputs

    monkeypatch.setattr(Files, "write", fragile_write)
    monkeypatch.setattr(_common._Call, "process", unreliable)
    return failures


@pytest.mark.slow
@pytest.mark.parametrize("fails_after", [1, 2])
def test_steps_that_fail_half_way_and_run_twice_change_nothing(tmp_path, monkeypatch, tune, fails_after):
    tune(SMALL_FILES=2)
    sources = [{"path": tmp_path / "chats", "max_conversations": 70}, tmp_path / "rows"]
    settings = {"split": {"validation": 0.3}, "episodes": {"max_per_continuation": 20}}
    for day in range(2):
        write_messages(tmp_path / f"chats/{day}.jsonl", random_conversations(day, 60))
        write_rows(tmp_path / f"rows/{day}.csv", alternating_rows(range(10), range(day * 3, day * 3 + 3)))
        build(sources, tmp_path / "calm", **settings)
        with monkeypatch.context() as patch:
            failures = make_every_step_unreliable(patch, fails_after)
            build(sources, tmp_path / "stormy", **settings)
        assert len(failures) >= 3
        assert snapshot(tmp_path / "stormy") == snapshot(tmp_path / "calm")
