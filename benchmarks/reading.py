"""Shuffled reading from Turnmill's reader and from `datasets`: `python benchmarks/reading.py DATASET`."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import datasets

import turnmill

ROUNDS = 5
FAR_STEP = 50_000


def cpu_seconds(work: Callable[[], object]) -> float:
    """Of all threads, so that reading ahead is paid for."""
    start = time.process_time()
    work()
    return time.process_time() - start


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def compare(path: str, scratch: Path, steps: int) -> dict[str, float]:
    """Ratios of the reader to `datasets`, which is given the same ids and need not work them out."""
    data = turnmill.open_dataset(path, cache=scratch / "turnmill")
    peer = datasets.load_dataset(path, cache_dir=str(scratch / "datasets"))["train"]
    arrow_peer = peer.with_format("arrow")
    steps = min(steps, data.total_steps // ROUNDS)
    if data.batch(0).drop_columns("is_padding").to_pylist() != arrow_peer[ids_at(data, 0)].to_pylist():
        raise SystemExit("The reader and `datasets` give different rows.")

    speeds: dict[str, list[float]] = {}
    for start in range(0, ROUNDS * steps, steps):
        for name, ratio in speed_ratios(data, peer, range(start, start + steps)).items():
            speeds.setdefault(name, []).append(ratio)
    far = min(FAR_STEP, data.total_steps - 1)
    firsts = [[first_batch(path, scratch, step) for step in (0, far)] for _ in range(3 * ROUNDS)]
    near_cost, far_cost = map(statistics.median, zip(*firsts, strict=True))
    return {name: statistics.median(ratios) for name, ratios in speeds.items()} | {
        "cache size": folder_bytes(scratch / "turnmill") / folder_bytes(scratch / "datasets"),
        f"first batch, step {far:,} against step 0": far_cost / near_cost,
    }


def speed_ratios(data: turnmill.Dataset, peer: datasets.Dataset, steps: range) -> dict[str, float]:
    ids, arrow_peer = [ids_at(data, step) for step in steps], peer.with_format("arrow")
    # Once untimed, so that neither side pays for its pages to come in.
    for step, some in zip(steps, ids, strict=True):
        data.batch(step), arrow_peer[some]
    as_arrow = cpu_seconds(lambda: sum(len(arrow_peer[some]) for some in ids))
    as_lists = cpu_seconds(lambda: sum(len(peer[some]) for some in ids))
    calls = cpu_seconds(lambda: sum(len(data.batch(step)) for step in steps))
    iterating = cpu_seconds(lambda: sum(map(len, data.batches(steps.start, steps.stop))))
    converting = cpu_seconds(lambda: sum(len(data.batch(step).to_pydict()) for step in steps))
    return {
        "speed of batch(step), against dataset[ids]": as_lists / calls,
        "speed of batch(step), both as Arrow": as_arrow / calls,
        "speed of batches(), both as Arrow": as_arrow / iterating,
        "speed of batch(step), both as Python lists": as_lists / converting,
    }


def ids_at(data: turnmill.Dataset, step: int) -> list[int]:
    return data.plan.batch(step).episode_ids.tolist()


def first_batch(path: str, scratch: Path, step: int) -> float:
    data = turnmill.open_dataset(path, cache=scratch / "turnmill")
    return cpu_seconds(lambda: data.batch(step))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="the output folder of `turnmill run`")
    parser.add_argument("--steps", type=int, default=1000, help=f"in each of {ROUNDS} rounds")
    options = parser.parse_args()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory(prefix="turnmill-") as scratch:
        for name, ratio in compare(options.dataset, Path(scratch), options.steps).items():
            print(f"{ratio:6.2f}  {name}")


if __name__ == "__main__":
    main()
