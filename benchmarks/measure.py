"""Running a command, and measuring its time and the memory of all its processes. It needs Linux."""

import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from statistics import median
from typing import NamedTuple

import psutil

# Each look at a process walks its page tables, and takes a share of the cores that are being measured.
_SECONDS_BETWEEN_SAMPLES = 0.25


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # at the peak, with each page that processes share counted once
    cpu_seconds: float
    launcher_share: float  # of the CPU time: what the first process spent itself
    printed: str


def measure(command: Sequence[object], cores: int | None = None) -> Cost:
    pin = None if cores is None else lambda: os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    os.sync()  # so that no run pays for the writes of the one before
    peaks, ended = [0], threading.Event()
    with tempfile.TemporaryFile("w+") as printed:
        start = time.perf_counter()
        child = psutil.Popen([*map(str, command)], stdin=subprocess.DEVNULL, stdout=printed, preexec_fn=pin)
        sampler = threading.Thread(target=_sample, args=(child, peaks, ended), daemon=True)
        sampler.start()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)  # its times can be read until it is reaped
        seconds, spent = time.perf_counter() - start, child.cpu_times()
        ended.set()
        sampler.join()
        if child.wait():
            raise SystemExit(f"Failed: {' '.join(map(str, command))}")
        printed.seek(0)
        own = spent.user + spent.system
        whole = own + spent.children_user + spent.children_system
        return Cost(seconds, max(peaks) / 1e6, whole, own / whole, printed.read())


def median_cost(costs: Sequence[Cost]) -> Cost:
    *figures, printed = zip(*costs, strict=True)
    return Cost(*map(median, figures), printed[0])


def in_turn(entries: Mapping[str, Callable[[], Cost]], rounds: int) -> dict[str, Cost]:
    """The median cost of each entry. They take turns, so that a slow spell of the machine hits them all."""
    found = [{name: entry() for name, entry in entries.items()} for _ in range(rounds)]
    return {name: median_cost([costs[name] for costs in found]) for name in entries}


def _sample(root: psutil.Process, peaks: list[int], ended: threading.Event) -> None:
    while not ended.wait(_SECONDS_BETWEEN_SAMPLES):
        with suppress(psutil.Error):
            tree = [root, *root.children(recursive=True)]
            peaks.append(sum(each.memory_full_info().pss for each in tree))
