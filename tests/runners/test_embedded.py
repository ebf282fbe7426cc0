import os
import tempfile
import threading
from contextlib import closing

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions

from tests.building import build
from tests.training.samples import write_records
from turnmill.config import config_for_paths
from turnmill.core import tuning
from turnmill.core.errors import TurnmillError
from turnmill.pipelines.runners import choose_runner, embedded
from turnmill.transforms._exchange import runs_in_one_process


def runner(*flags):
    return choose_runner(config_for_paths(["logs"], "out"), flags)


@pytest.mark.parametrize(
    ("flags", "weights", "started"),
    [
        ([], [1 << 20], []),
        ([], [40 << 20, 1 << 20, 30 << 20], [11]),
        ([], [40 << 20, 1 << 30, 1 << 30], [11, 16]),
        (["--direct_num_workers=32"], [1 << 30], [32]),
        (["--direct_num_workers=1"], [1 << 30], []),
        (["--direct_running_mode=in_memory"], [1 << 30], []),
        (["--direct_running_mode=multi_processing"], [0, 0], [16]),
    ],
)
def test_workers_are_started_for_large_jobs_and_kept(monkeypatch, flags, weights, started):
    sizes, closed = [], []

    class Counted:
        def __init__(self, size, **_):
            sizes.append(size)
            self.size = size

        def close(self):
            closed.append(self.size)

    monkeypatch.setattr(embedded, "WorkerPool", Counted)
    monkeypatch.setattr(embedded, "affordable_workers", lambda: 16)
    with closing(runner(*flags)) as again:
        for weight in weights:
            again.prepare(weight)
            again.close(idle_for=600)
    assert sizes == started == closed


def test_a_small_job_runs_on_the_calling_thread_which_ctrl_c_interrupts():
    here = os.getpid(), threading.get_ident()

    def interrupted(_):
        assert (os.getpid(), threading.get_ident()) == here
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        runner().run(lambda pipeline: pipeline | beam.Create([0, 1]) | beam.Map(interrupted) | beam.Map(str))


def test_any_other_failure_is_one_plain_message():
    with pytest.raises(TurnmillError, match="ZeroDivisionError: division by zero") as failure:
        runner().run(lambda pipeline: pipeline | beam.Create([0]) | beam.Map(lambda zero: 1 / zero))
    assert "Traceback" not in str(failure.value)


def test_repeated_runs_leave_no_threads_or_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    again = runner()
    threads = []
    for _ in range(6):
        again.run(lambda pipeline: pipeline | beam.Create([1, 2]) | beam.Map(str))
        threads.append(threading.active_count())
    assert threads[-1] <= threads[0] + 1
    assert list(tmp_path.iterdir()) == []


def test_a_dry_run_prints_the_steps_and_runs_none(capsys):
    runner("--dry_run").run(
        lambda pipeline: pipeline | beam.Create([0]) | "Divide" >> beam.Map(lambda x: 1 / x)
    )
    assert "\nDivide\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("FnApiRunner", [], True),
        ("BundleBasedDirectRunner", [], True),
        ("FnApiRunner", ["--direct_running_mode=multi_processing"], False),
        ("DirectRunner", [], False),
        ("PrismRunner", [], False),
    ],
)
def test_which_runners_stay_in_one_process(name, flags, expected):
    assert runs_in_one_process(beam.Pipeline(name, PipelineOptions(flags))) is expected


def with_cgroups(root, membership, limits):
    files = {"proc/self/cgroup": membership} | {
        f"sys/fs/cgroup/{name}": text for name, text in limits.items()
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("membership", "limits", "cores"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/job/step", {"job/cpu.max": "200000 100000", "job/step/cpu.max": "max 100000"}, 2),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ("3:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_cores_are_those_of_the_container(tmp_path, monkeypatch, membership, limits, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert embedded.usable_cores(with_cgroups(tmp_path, membership, limits)) == cores


@pytest.mark.parametrize(
    ("membership", "name"),
    [
        ("0::/job/step", "job/memory.max"),
        ("0::/", "memory.high"),
        ("4:memory:/a", "memory/memory.limit_in_bytes"),
    ],
)
def test_memory_is_that_of_the_container(tmp_path, membership, name):
    assert embedded.usable_memory(with_cgroups(tmp_path, membership, {name: "max"})) > 1000
    assert embedded.usable_memory(with_cgroups(tmp_path, membership, {name: "1000"})) < 1000


@pytest.mark.parametrize(("room", "workers"), [(0, 1), (3.5, 3), (100, 8)])
def test_there_are_no_more_workers_than_fit_in_memory(monkeypatch, tune, room, workers):
    tune(WORKER_BYTES=1 << 40)
    monkeypatch.setattr(embedded, "usable_cores", lambda: 8)
    monkeypatch.setattr(embedded, "usable_memory", lambda: int(room * tuning.WORKER_BYTES))
    assert embedded.affordable_workers() == workers


def test_workers_are_warmed_up_only_for_much_new_text(tmp_path, monkeypatch, tune):
    warmed = []
    monkeypatch.setattr(
        embedded.EmbeddedLauncher, "prepare", lambda _, weight, warm_up: warmed.append(bool(warm_up))
    )
    tune(CHARACTERS_BEFORE_FASTOKENS=100_000)
    for name, size in (("large", 100_000), ("small", 10)):
        write_records(tmp_path / f"logs/{name}.jsonl", [{"text": "a" * size}])
        build([tmp_path / "logs"], tmp_path / "out", workers=1)
    assert warmed == [True, False]
