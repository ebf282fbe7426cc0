import itertools
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing.util import assert_that, equal_to

from turnmill.config import config_for_paths
from turnmill.core.errors import ShardError, TurnmillError, pack_error
from turnmill.pipelines.runners import choose_runner
from turnmill.pipelines.runners.options import usable_cores
from turnmill.transforms._exchange import runs_in_one_process


def runner(*flags):
    return choose_runner(config_for_paths(["logs"], "out"), ["--direct_num_workers=2", *flags])


@pytest.mark.parametrize("mode", ["in_memory", "multi_processing"])
def test_work_is_spread_over_threads_of_this_process(tmp_path, mode):
    def meet(name):
        # Neither element can finish unless the other has started.
        (tmp_path / name).touch()
        for _ in range(1000):
            if len(list(tmp_path.iterdir())) == 2:
                return os.getpid()
            time.sleep(0.01)
        return None

    def build(pipeline):
        assert runs_in_one_process(pipeline)
        assert_that(pipeline | beam.Create(["a", "b"]) | beam.Map(meet), equal_to([os.getpid()] * 2))

    runner(f"--direct_running_mode={mode}").run(build)


def test_side_inputs_tags_and_bundle_ends_survive_the_stop_checks():
    class Split(beam.DoFn):
        def start_bundle(self):
            self.seen = 0

        def process(self, number, offset, window=beam.DoFn.WindowParam):
            self.seen += 1
            yield beam.pvalue.TaggedOutput("odd", number + offset) if number % 2 else number

        def finish_bundle(self):
            yield beam.pvalue.TaggedOutput("seen", beam.window.GlobalWindows.windowed_value(self.seen))

    def build(pipeline):
        offset = beam.pvalue.AsSingleton(pipeline | "Offset" >> beam.Create([10]))
        parts = pipeline | beam.Create(range(4)) | beam.ParDo(Split(), offset).with_outputs(main="even")
        assert_that(parts.even, equal_to([0, 2]), "Even")
        assert_that(parts.odd, equal_to([11, 13]), "Odd")
        assert_that(parts.seen | beam.CombineGlobally(sum), equal_to([4]), "Seen")

    runner().run(build)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_stops_the_other_thread_before_the_run_returns(tmp_path, failing):
    started, ended = tmp_path / "started", tmp_path / "ended"

    def work(number):
        while number == failing:
            if started.exists():
                raise RuntimeError(pack_error(ShardError("a.jsonl", "it is cut short")))
            time.sleep(0.01)
        started.touch()
        time.sleep(0.3)
        ended.touch()
        yield from itertools.count()

    with pytest.raises(ShardError, match=r"^a\.jsonl: it is cut short$"):
        runner().run(lambda pipeline: pipeline | beam.Create([0, 1]) | beam.FlatMap(work))
    assert ended.exists()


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


ENDLESS = """
from turnmill.pipelines.process import set_up_logging

set_up_logging()

import itertools, signal, sys, apache_beam as beam
from turnmill.config import config_for_paths
from turnmill.pipelines.runners import choose_runner

# A shell's background jobs start with SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)

def count(_):
    print("working", flush=True)
    for number in itertools.count():
        yield number

try:
    choose_runner(config_for_paths(["logs"], "out"), ["--direct_num_workers=2"]).run(
        lambda pipeline: pipeline | beam.Create([0, 1]) | beam.FlatMap(count)
    )
except KeyboardInterrupt:
    sys.exit(130)
"""


def test_ctrl_c_ends_the_run_and_beam_stays_off_the_terminal():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", ENDLESS], text=True, **pipes) as process:
        try:
            assert process.stdout.readline().startswith("working")
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[1] == ""
        finally:
            process.kill()
    assert process.returncode == 130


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


@pytest.mark.parametrize(
    ("limits", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "6400000 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_cores_are_those_of_the_container(tmp_path, monkeypatch, limits, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in limits.items():
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores
