"""The embedded runner with worker processes. Under pytest they are spawned, and in a command forked."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import apache_beam as beam
import psutil
import pytest
from apache_beam.metrics import Metrics
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing.util import assert_that, equal_to

from turnmill.config import config_for_paths
from turnmill.core.errors import ShardError, TurnmillError, pack_error
from turnmill.pipelines.pool import WorkerPool
from turnmill.pipelines.runners import choose_runner
from turnmill.transforms._beam_internals import EmbeddedRunner
from turnmill.transforms._common import FanOut, listening

POOLED = ["--direct_running_mode=multi_processing", "--direct_num_workers=2"]


def test_side_inputs_tags_bundle_ends_and_metrics_survive_the_way_to_a_worker():
    class Split(beam.DoFn):
        def start_bundle(self):
            self.seen = 0

        def process(self, number, offset):
            self.seen += 1
            Metrics.counter("test", "sum").inc(number)
            yield beam.pvalue.TaggedOutput("odd", number + offset) if number % 2 else number

        def finish_bundle(self):
            yield beam.pvalue.TaggedOutput("seen", beam.window.GlobalWindows.windowed_value(self.seen))

    sent = []

    def spread(bundles):
        sent.append(len(bundles))
        return [bundle() for bundle in bundles]

    pipeline = beam.Pipeline(EmbeddedRunner(spread), PipelineOptions([]))
    offset = beam.pvalue.AsSingleton(pipeline | "Offset" >> beam.Create([10]))
    numbers = pipeline | beam.Create([4]) | FanOut("Counting", range)
    parts = numbers | beam.ParDo(Split(), offset).with_outputs(main="even")
    assert_that(parts.even, equal_to([0, 2]), "Even")
    assert_that(parts.odd, equal_to([11, 13]), "Odd")
    assert_that(parts.seen, equal_to([1] * 4), "Seen")
    counters = pipeline.run().metrics().query()["counters"]
    assert [each.committed for each in counters if each.key.metric.name == "sum"] == [6]
    assert sent[0] == 4


def test_a_combiner_sends_the_launcher_one_partial_result_for_each_worker():
    sent = []

    def spread(bundles):
        sent.append(len(bundles))
        return [bundle() for bundle in bundles]

    with beam.Pipeline(EmbeddedRunner(spread, workers=3), PipelineOptions([])) as pipeline:
        numbers = pipeline | beam.Create([100]) | FanOut("Counting", range)
        assert_that(numbers | beam.CombineGlobally(sum), equal_to([4950]))
    assert sent[0] == 3


def test_workers_share_the_tasks_report_progress_and_stop_at_the_first_error(tmp_path):
    def meet(number):
        # Neither task can finish unless the other has started.
        (tmp_path / f"{number}").write_text(str(os.getpid()))
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.01)

    def fail_or_hang(number):
        if number:
            raise RuntimeError(pack_error(ShardError("a.jsonl", "it is cut short")))
        time.sleep(600)

    def of(work):
        return lambda pipeline: pipeline | beam.Create([2]) | FanOut("Working", range) | beam.Map(work)

    progress = []
    with closing(choose_runner(config_for_paths(["logs"], "out"), POOLED)) as runner:
        runner.prepare(weight=0)
        with listening(lambda *report: progress.append(report)):
            runner.run(of(meet))
        workers = {int(path.read_text()) for path in tmp_path.iterdir()}
        assert len(workers - {os.getpid()}) == 2
        assert all(map(psutil.pid_exists, workers))
        with pytest.raises(ShardError, match=r"^a\.jsonl: it is cut short$"):
            runner.run(of(fail_or_hang))
        assert not any(map(psutil.pid_exists, workers))
    assert progress.count(("Working", 1, 2)) == 2


def test_a_worker_that_died_while_idle_fails_the_next_tasks_plainly():
    with closing(WorkerPool(1, fork=False, prepare=int, warm_up=int)) as pool:
        [(_, worker)] = pool.as_completed([os.getpid])
        os.kill(worker, signal.SIGKILL)
        while psutil.pid_exists(worker):
            time.sleep(0.01)
        with pytest.raises(TurnmillError, match="A worker process ended unexpectedly"):
            list(pool.as_completed([os.getpid]))


# It has no __main__ guard. Its work is one call that holds the GIL for hours.
ENDLESS = """
import os, re, signal, sys, threading
from turnmill.pipelines.process import CLOUD_CLIENTS, importing, set_up_logging, set_up_process

set_up_process()
set_up_logging()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
with importing(without=CLOUD_CLIENTS):
    import apache_beam as beam
    from turnmill import TurnmillError
    from turnmill.config import config_for_paths
    from turnmill.pipelines.pool import is_safe_to_fork
    from turnmill.pipelines.runners import choose_runner
    from turnmill.transforms._common import FanOut

if sys.argv[1] == "spawned":
    threading.Thread(target=threading.Event().wait, daemon=True).start()
print("forked" if is_safe_to_fork() else "spawned", flush=True)

def work(_):
    os.write(1, b"%d\\n" % os.getpid())
    re.match("(a+)+b", "a" * 60)

try:
    runner = choose_runner(config_for_paths(["logs"], "out"), sys.argv[2:])
    runner.prepare(weight=0)
    runner.run(lambda pipeline: pipeline | beam.Create([2]) | FanOut("Working", range) | beam.Map(work))
except KeyboardInterrupt:
    sys.exit(130)
except TurnmillError as error:
    sys.exit(str(error))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
@pytest.mark.parametrize("start", ["forked", pytest.param("spawned", marks=pytest.mark.slow)])
@pytest.mark.parametrize("ending", ["Ctrl-C", "killed launcher", "killed worker"])
def test_no_worker_outlives_its_run(tmp_path, start, ending):
    (tmp_path / "program.py").write_text(ENDLESS)
    (tmp_path / "here").mkdir()
    (tmp_path / "here/pickle.py").write_text("raise SystemExit('A worker imported from the current folder.')")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, tmp_path / "program.py", start, *POOLED]
    with subprocess.Popen(command, cwd=tmp_path / "here", start_new_session=True, **pipes) as launcher:
        try:
            assert launcher.stdout.readline() == f"{start}\n"
            workers = [psutil.Process(int(launcher.stdout.readline())) for _ in range(2)]
            assert not any(each.net_connections("all") for each in (psutil.Process(launcher.pid), *workers))
            if ending == "Ctrl-C":
                os.killpg(launcher.pid, signal.SIGINT)
            else:
                (launcher if ending == "killed launcher" else workers[0]).kill()
            # The workers have the same pipes, so this returns only once they have all ended.
            printed, errors = launcher.communicate(timeout=60)
        except BaseException:
            os.killpg(launcher.pid, signal.SIGKILL)
            raise
    assert printed == ""
    if ending == "Ctrl-C":
        assert (launcher.returncode, errors) == (130, "")
    elif ending == "killed worker":
        assert errors.startswith("A worker process ended unexpectedly")
        assert "Traceback" not in errors


FORKS = """
import sys
from turnmill.pipelines import pool, process

def start(self, size, fork, **_):
    sys.exit(f"forks: {fork}")

pool.WorkerPool.__init__ = start
process.main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_the_command_starts_no_thread_before_its_workers(logs, out):
    """A library that did would cost each large run a second or two, and nothing else would show it."""
    (logs / "a.csv").write_text("prompt,response\nHello,Hi\n")
    command = [sys.executable, "-c", FORKS, "run", logs, "--output", out, *POOLED]
    assert subprocess.run(command, capture_output=True, text=True).stderr == "forks: True\n"
