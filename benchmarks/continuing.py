"""What opening costs after a year of daily continuations: python -m benchmarks.continuing [EPISODES DAYS]."""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import turnmill
from turnmill.commit.plans import Resume
from turnmill.config import Config
from turnmill.dataset import plans
from turnmill.pipelines.commit import commit
from turnmill.pipelines.runners import choose_runner


def write_day(path: Path, numbers: range) -> None:
    with path.open("w") as file:
        for number in numbers:
            turns = [{"role": role, "content": f"{role} {number}"} for role in ("user", "assistant")]
            file.write(json.dumps({"messages": turns}) + "\n")


def opening_seconds(output: Path, cache: Path) -> float:
    """The CPU time to open the dataset and get its last batch, once the reader's cache is filled."""
    spent = []
    for _ in range(21):
        plans._loaded.clear()
        start = time.process_time()
        data = turnmill.open_dataset(output, cache=cache)
        data.batch(data.total_steps - 1)
        spent.append(time.process_time() - start)
    return statistics.median(spent[1:])


def compare_continuing(work: Path, episodes: int = 1_000_000, days: int = 365) -> None:
    """Each day goes on from near the plan's end. It adds little, so that only the continuations differ."""
    logs, output, daily = work / "daily", work / "continued", max(episodes // 10_000, 1)
    logs.mkdir()
    config = Config.parse(
        {"sources": [{"path": str(logs)}], "output": str(output), "batches": {"replay": 0.25}}
    )
    runner, step, first = choose_runner(config, []), None, None
    for day in range(days + 1):
        stop = episodes + day * daily
        write_day(logs / f"{day:03}.jsonl", range(stop - daily if day else 0, stop))
        start = time.process_time()
        after = commit(config, runner=runner, resume=Resume(step)).after
        assert after
        running, step = time.process_time() - start, after.plan().plan.total_steps - day % 2
        if day in (1, days):
            seconds = opening_seconds(output, work / "cache")
            first = first or seconds
            size = (output / "dataset.json").stat().st_size
            print(
                f"Continuation {day}: the run takes {running:.1f} s, dataset.json has {size:,} bytes, and "
                f"opening it for a batch takes {1000 * seconds:.1f} ms ({seconds / first:.2f}x)"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="turnmill-bench-") as folder:
        compare_continuing(Path(folder), *map(int, sys.argv[1:]))
