import os
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
import yaml

from turnmill.pipelines.commit import writing
from turnmill.pipelines.runners import choose_runner
from turnmill.pipelines.watch import Watcher

# With this set, Google's client looks for no credentials, in child processes either.
os.environ["PUBSUB_EMULATOR_HOST"] = os.environ.get("TURNMILL_TEST_PUBSUB", "127.0.0.1:9")


class Driven:
    """A `Watcher` that polls only when told, at the time that it is told."""

    def __init__(self, writer, from_step, stop):
        self.stop = stop
        self.now, self.warnings, self.commits, self.inboxes = 0.0, [], [], {}
        self.watcher = Watcher(writer, self, from_step, clock=lambda: self.now)

    def warn(self, message):
        self.warnings.append(message)

    def committed(self, before, after):
        self.commits.append(after)

    def wait(self, seconds=3):
        """A poll now, and one after that time."""
        self.watcher.poll(self.inboxes)
        self.now += seconds
        self.watcher.poll(self.inboxes)


@pytest.fixture
def watching():
    with ExitStack() as stack:

        def start(config, from_step=None):
            stack.close()
            return Driven(
                stack.enter_context(writing(config, choose_runner(config, ["--direct_num_workers=1"]))),
                from_step,
                stack.close,
            )

        yield start


class Command:
    def __init__(self, arguments, log):
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen([sys.executable, *arguments], stdout=file, stderr=file)

    @property
    def said(self):
        return self._log.read_text()

    def until(self, condition):
        deadline = time.monotonic() + 120
        while not (condition in self.said if isinstance(condition, str) else condition()):
            assert self.process.poll() is None, self.said
            assert time.monotonic() < deadline, self.said
            time.sleep(0.05)

    def stop(self, signal):
        self.process.send_signal(signal)
        return self.end()

    def end(self):
        code = self.process.wait(120)
        assert "Traceback" not in self.said
        return code


@pytest.fixture
def watch_command(tmp_path):
    """Starts `turnmill watch` on these settings. `prelude` is Python to run in that process first."""
    started = []

    def start(settings, prelude=""):
        config = tmp_path / "config.yaml"
        config.write_text(yaml.safe_dump({"output": "out", **settings}))
        program = f"{prelude}\nfrom turnmill.pipelines.cli import main\nmain()"
        started.append(Command(["-c", program, "watch", str(config)], tmp_path / f"{len(started)}.log"))
        return started[-1]

    yield start
    for command in started:
        command.process.kill()
        command.process.wait()
