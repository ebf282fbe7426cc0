"""Turnmill against its peers, and against itself on other inputs. docs/performance.md has the figures."""

import argparse
import compileall
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table

from benchmarks import corpus
from benchmarks.continuing import compare_continuing
from benchmarks.measure import Cost, measure, median_cost
from benchmarks.packing import compare_packing, packed_episodes
from benchmarks.profiling import print_gil_share

PEERS = sorted((Path(__file__).parent / "peers").glob("with_*.py"))


class Result(NamedTuple):
    cost: Cost
    answer: dict[str, Any]  # the episodes, and the pool histogram
    episode_bytes: int
    output_bytes: int


Entry = Callable[[], Result]


class Bench:
    def __init__(self, base: Path, work: Path, rounds: int) -> None:
        self.base, self.work, self.rounds = base, work, rounds
        self.out = work / "out"

    def turnmill(
        self,
        data: Path,
        cores: int | None = None,
        fresh: bool = True,
        flags: Sequence[str] = (),
        **settings: Any,
    ) -> Result:
        if fresh:
            shutil.rmtree(self.out, ignore_errors=True)
        config = self.work / "job.yaml"
        config.write_text(json.dumps({"sources": [{"path": str(data)}], "output": str(self.out), **settings}))
        cost = measure([sys.executable, "-m", "turnmill", "run", config, *flags], cores)
        summary = json.loads((self.out / "exposure/summary.json").read_text())
        answer = {"episodes": summary["episodes"], "histogram": summary["pool"]["histogram"]}
        return Result(cost, answer, _size(self.out / "episodes"), _size(self.out))

    def peer(self, script: Path) -> Result:
        shutil.rmtree(self.out, ignore_errors=True)
        cost = measure([sys.executable, script, self.base, self.out])
        return Result(
            cost, json.loads(cost.printed), (self.out / "episodes.parquet").stat().st_size, _size(self.out)
        )

    def rensa(self) -> Result:
        """It makes no episodes, so only its time and memory are to be compared."""
        shutil.rmtree(self.out, ignore_errors=True)
        cost = measure(
            [sys.executable, Path(__file__).parent / "peers/near_with_rensa.py", self.base, self.out]
        )
        return Result(cost, {"episodes": 0}, 0, _size(self.out))

    def variant(self, write: Callable[..., None], *args: Any) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self.work, prefix="input-"))
        write(self.base, folder, *args)
        return folder

    def compare(self, title: str, entries: dict[str, Entry], must_agree: bool = True) -> None:
        """Run the entries in turn, and print their medians as ratios to the first."""
        rounds = [{name: entry() for name, entry in entries.items()} for _ in range(self.rounds)]
        answers = {json.dumps(result.answer) for results in rounds for result in results.values()}
        if must_agree and len(answers) > 1:
            raise SystemExit(f"{title}: the results differ: {answers}")
        table = Table("", "episodes", "seconds", "peak MB", "episode MB", "output MB", title=title)
        first = None
        for name, result in rounds[0].items():
            cost = median_cost([results[name].cost for results in rounds])
            figures = cost.seconds, cost.megabytes, result.episode_bytes / 1e6, result.output_bytes / 1e6
            first = first or figures
            ratios = (f"{own:,.1f} ({own / base:.2f}x)" for own, base in zip(figures, first, strict=True))
            table.add_row(name, f"{result.answer['episodes']:,}", *ratios)
        Console(width=130).print(table)
        for folder in self.work.glob("input-*"):
            shutil.rmtree(folder)


def peers(bench: Bench) -> None:
    others = {script.stem.removeprefix("with_"): partial(bench.peer, script) for script in PEERS}
    bench.compare("Turnmill and its peers", {"turnmill": partial(bench.turnmill, bench.base), **others})


def packed(bench: Bench) -> None:
    compare_packing(bench.base, bench.work, bench.rounds)


def cores(bench: Bench) -> None:
    bench.compare("Cores", {f"{count} cores": partial(bench.turnmill, bench.base, count) for count in (2, 1)})


def gil(bench: Bench) -> None:
    shutil.rmtree(bench.out, ignore_errors=True)
    command = [sys.executable, "-m", "turnmill", "run", bench.base, "--output", bench.out]
    print_gil_share([*command, "--direct_num_workers=1"])


def reader(bench: Bench) -> None:
    for form in ("text", "chat"):
        bench.turnmill(bench.base, episodes={"format": form})
        ratios = measure([sys.executable, Path(__file__).with_name("reading.py"), bench.out]).printed
        print(f"Shuffled batches against `datasets`, {form} format\n{ratios}")


def shards(bench: Bench) -> None:
    inputs = {"as generated": bench.base} | {
        f"{n:,} shards": bench.variant(corpus.resharded, n) for n in (1, 10_000)
    }
    bench.compare("Shards", {name: partial(bench.turnmill, data) for name, data in inputs.items()})


def formats(bench: Bench) -> None:
    inputs = {
        "default": bench.base,
        "gzip": bench.variant(corpus.gzipped),
        "rows from CSV": bench.variant(corpus.as_rows),
    }
    entries: dict[str, Entry] = {name: partial(bench.turnmill, data) for name, data in inputs.items()}
    entries["chat format"] = partial(bench.turnmill, bench.base, episodes={"format": "chat"})
    bench.compare("Formats", entries, must_agree=False)


def masking(bench: Bench) -> None:
    entries: dict[str, Entry] = {
        "plain": partial(bench.turnmill, bench.base),
        "masked": partial(bench.turnmill, bench.base, steps=["mask"]),
        "masked, two values in each conversation": partial(
            bench.turnmill, bench.variant(corpus.with_contacts), steps=["mask"]
        ),
    }
    bench.compare("Masking", entries, must_agree=False)
    lookup = measure([sys.executable, "-m", "turnmill", "exposure", bench.out, "--contains", "your order"])
    print(f"exposure --contains: {lookup.seconds:.1f} s")


def overlap(bench: Bench) -> None:
    run, protect = partial(bench.turnmill, bench.base), [str(bench.variant(corpus.evaluation_set))]
    entries: dict[str, Entry] = {
        "plain": run,
        "validation": partial(run, split={"validation": 0.05}),
        "near-duplicates": partial(run, near_duplicates=0.8),
        "those, masking and a protected set": partial(
            run, near_duplicates=0.8, steps=["mask"], protect=protect
        ),
        "near-duplicates alone, with rensa": bench.rensa,
    }
    bench.compare("Overlap", entries, must_agree=False)


def boilerplate(bench: Bench) -> None:
    entries: dict[str, Entry] = {
        f"{count:,} conversations, {own} of their words their own": partial(
            bench.turnmill, bench.variant(corpus.templated, count, own), near_duplicates=0.8
        )
        for own in (1, 10)
        for count in (100_000, 1_000_000)
    }
    bench.compare("Near-duplicates under one template", entries, must_agree=False)


def long(bench: Bench) -> None:
    inputs = {turns: bench.variant(corpus.lengthened, turns) for turns in (20, 1000)}
    entries: dict[str, Entry] = {
        f"{form}, {turns:,} turns": partial(bench.turnmill, data, episodes={"format": form})
        for form in ("text", "chat")
        for turns, data in inputs.items()
    }
    bench.compare("The same text in longer conversations", entries, must_agree=False)


def scale(bench: Bench) -> None:
    _ten_times(bench, "Scale")


def scale_cleaned(bench: Bench) -> None:
    cleaning = {
        "steps": ["mask"],
        "near_duplicates": 0.8,
        "protect": [str(bench.variant(corpus.evaluation_set))],
    }
    _ten_times(bench, "Scale, packed and cleaned", episodes=packed_episodes(), **cleaning)


def _ten_times(bench: Bench, title: str, **settings: Any) -> None:
    inputs = {"the corpus": bench.base, "ten times": bench.variant(corpus.multiplied, 10)}
    entries: dict[str, Entry] = {
        name: partial(bench.turnmill, data, **settings) for name, data in inputs.items()
    }
    bench.compare(title, entries, must_agree=False)


def append(bench: Bench) -> None:
    data = bench.variant(corpus.multiplied, 4)
    every = list(corpus.lines(bench.base))
    extra, added = data / "extra.jsonl", corpus.marked(b"".join(every[: len(every) * 4 // 100]), 4)

    def build() -> Result:
        extra.unlink(missing_ok=True)
        return bench.turnmill(data)

    def add() -> Result:
        extra.write_bytes(added)
        return bench.turnmill(data, fresh=False)

    bench.compare("Appending", {"four times the corpus": build, "1% more": add}, must_agree=False)


def rebuild(bench: Bench) -> None:
    run = partial(bench.turnmill, bench.base)
    bench.compare(
        "Rebuilding", {"a fresh build": run, "--rebuild": partial(run, flags=["--rebuild"], fresh=False)}
    )
    for words in (
        ["remove", "--conversation", json.loads(next(corpus.lines(bench.base)))["id"], "--yes"],
        ["verify"],
    ):
        cost = measure([sys.executable, "-m", "turnmill", words[0], bench.out, *words[1:]])
        print(f"{words[0]}: {cost.seconds:.1f} s, {cost.megabytes:,.0f} MB")


def continuing(bench: Bench) -> None:
    compare_continuing(bench.work)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def main() -> None:
    comparisons = {
        each.__name__: each
        for each in (
            peers,
            packed,
            cores,
            gil,
            reader,
            shards,
            formats,
            masking,
            overlap,
            boilerplate,
            long,
            scale,
            scale_cleaned,
            append,
            rebuild,
            continuing,
        )
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "names", nargs="*", default=["peers", "packed"], help=f"any of: {', '.join(comparisons)}"
    )
    parser.add_argument(
        "--corpus", type=Path, help="a folder of `messages` JSON Lines, in place of a generated one"
    )
    parser.add_argument("--conversations", type=int, default=240_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.names) - set(comparisons):
        parser.error(f"no comparison is named {', '.join(unknown)}")
    # pip has compiled the peers. With PYTHONDONTWRITEBYTECODE, each run would compile Turnmill again.
    for package in ("turnmill", "transforms", "pipelines"):
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=2)
    with tempfile.TemporaryDirectory(prefix="turnmill-bench-") as work:
        base = args.corpus.resolve() if args.corpus else Path(work, "corpus")
        if not args.corpus:
            base.mkdir()
            corpus.generate(base, args.conversations)
        for name in args.names:
            comparisons[name](Bench(base, Path(work), args.rounds))


if __name__ == "__main__":
    main()
