"""How many workers this machine can take, within the limits of a container or a batch system."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from turnmill.core import tuning

_ROOT = Path("/")


def affordable_workers() -> int:
    """One for each core, or as many as fit in memory. Each may come to hold all that the launcher does."""
    each = psutil.Process().memory_info().rss + tuning.WORKER_BYTES
    return max(min(usable_cores(), usable_memory() // each), 1)


def usable_cores(root: Path = _ROOT) -> int:
    """The cores within this process's affinity and its quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _limits(root, "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory(root: Path = _ROOT) -> int:
    """The bytes that can be had without swapping, and within this process's limit."""
    limits = _limits(root, "memory", ["memory.max"], ["memory.high"], ["memory.limit_in_bytes"])
    used = psutil.Process().memory_info().rss
    return int(min([psutil.virtual_memory().available, *(limit - used for (limit,) in limits)]))


def _limits(root: Path, controller: str, *spellings: list[str]) -> Iterator[list[int]]:
    """The numbers of each limit that is set. A spelling is the files that hold it in one cgroup version."""
    for folder in _cgroups(root, controller):
        for names in spellings:
            # No limit reads as "max" in version 2, and as -1 in version 1.
            with suppress(OSError, ValueError):
                numbers = [int(word) for name in names for word in (folder / name).read_text().split()]
                if numbers[0] > 0:
                    yield numbers


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folder of this process's cgroup, and those above it, whose limits hold too."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount, own = root / "sys/fs/cgroup" / (controllers and controller), Path(path.lstrip("/"))
                yield from (mount / each for each in (own, *own.parents))
