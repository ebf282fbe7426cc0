"""Running a command, and measuring its wall time and the memory of its whole process tree."""

import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from statistics import median
from typing import NamedTuple

import psutil


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    printed: str


def measure(command: Sequence[object], cores: int | None = None) -> Cost:
    pin = None if cores is None else lambda: os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    os.sync()  # so that no run pays for the writes of the one before
    peaks, ended = [0], threading.Event()
    with tempfile.TemporaryFile("w+") as printed:
        start = time.perf_counter()
        child = subprocess.Popen([*map(str, command)], stdout=printed, preexec_fn=pin)
        sampler = threading.Thread(target=_sample, args=(psutil.Process(child.pid), peaks, ended))
        sampler.start()
        code = child.wait()
        seconds = time.perf_counter() - start
        ended.set()
        sampler.join()
        if code:
            raise SystemExit(f"Failed: {' '.join(map(str, command))}")
        printed.seek(0)
        return Cost(seconds, max(peaks) / 1e6, printed.read())


def median_cost(costs: Sequence[Cost]) -> Cost:
    return Cost(
        median(each.seconds for each in costs), median(each.megabytes for each in costs), costs[0].printed
    )


def _sample(root: psutil.Process, peaks: list[int], ended: threading.Event) -> None:
    tree = [root]
    while not ended.wait(0.05):
        with suppress(psutil.Error):
            # Finding children reads all of /proc, which would take a share of the cores being measured.
            if len(peaks) % 10 == 0:
                tree = [root, *root.children(recursive=True)]
            peaks.append(sum(each.memory_info().rss for each in tree if each.is_running()))
