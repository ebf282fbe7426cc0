"""The plain job, which makes text episodes of short chats: against its peers, and with other settings."""

import json
import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table

from benchmarks import corpus
from benchmarks.continuing import compare_continuing
from benchmarks.measure import Cost, measure, median_cost

PEERS = sorted((Path(__file__).parent / "peers").glob("with_*.py"))


class Result(NamedTuple):
    cost: Cost
    answer: dict[str, Any]  # the episodes, and the pool histogram
    episode_bytes: int
    output_bytes: int


Entry = Callable[[], Result]


class PlainBench:
    def __init__(self, work: Path, options: Namespace) -> None:
        self.work, self.options, self.rounds = work, options, options.rounds
        self.out = work / "out"

    @cached_property
    def base(self) -> Path:
        if self.options.corpus:
            return self.options.corpus.resolve()
        (folder := self.work / "corpus").mkdir()
        corpus.generate(folder, self.options.conversations)
        return folder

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
        columns = ["episodes", "seconds", "peak MB", "episode MB", "output MB", "launcher's CPU"]
        table = Table("", *columns, title=title)
        first = None
        for name, result in rounds[0].items():
            cost = median_cost([results[name].cost for results in rounds])
            figures = cost.seconds, cost.megabytes, result.episode_bytes / 1e6, result.output_bytes / 1e6
            first = first or figures
            ratios = (f"{own:,.1f} ({own / base:.2f}x)" for own, base in zip(figures, first, strict=True))
            table.add_row(name, f"{result.answer['episodes']:,}", *ratios, f"{cost.launcher_share:.1%}")
        Console(width=130).print(table)
        for folder in self.work.glob("input-*"):
            shutil.rmtree(folder)


def peers(bench: PlainBench) -> None:
    others = {script.stem.removeprefix("with_"): partial(bench.peer, script) for script in PEERS}
    bench.compare("Turnmill and its peers", {"turnmill": partial(bench.turnmill, bench.base), **others})


def plain_cores(bench: PlainBench) -> None:
    entries = {"one core": 1, "all cores": None}
    bench.compare(
        "Cores", {name: partial(bench.turnmill, bench.base, count) for name, count in entries.items()}
    )


def reader(bench: PlainBench) -> None:
    for form in ("text", "chat"):
        bench.turnmill(bench.base, episodes={"format": form})
        ratios = measure([sys.executable, Path(__file__).with_name("reading.py"), bench.out]).printed
        print(f"Shuffled batches against `datasets`, {form} format\n{ratios}")


def shards(bench: PlainBench) -> None:
    inputs = {"as generated": bench.base} | {
        f"{n:,} shards": bench.variant(corpus.resharded, n) for n in (1, 10_000)
    }
    bench.compare("Shards", {name: partial(bench.turnmill, data) for name, data in inputs.items()})


def formats(bench: PlainBench) -> None:
    inputs = {
        "default": bench.base,
        "gzip": bench.variant(corpus.gzipped),
        "rows from CSV": bench.variant(corpus.as_rows),
    }
    entries: dict[str, Entry] = {name: partial(bench.turnmill, data) for name, data in inputs.items()}
    entries["chat format"] = partial(bench.turnmill, bench.base, episodes={"format": "chat"})
    bench.compare("Formats", entries, must_agree=False)


def masking(bench: PlainBench) -> None:
    entries: dict[str, Entry] = {
        "plain": partial(bench.turnmill, bench.base),
        "masked": partial(bench.turnmill, bench.base, steps=["mask"]),
        "masked, two values in each conversation": partial(
            bench.turnmill, bench.variant(corpus.with_contacts), steps=["mask"]
        ),
    }
    bench.compare("Masking", entries, must_agree=False)


def overlap(bench: PlainBench) -> None:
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


def boilerplate(bench: PlainBench) -> None:
    entries: dict[str, Entry] = {
        f"{count:,} conversations, {own} of their words their own": partial(
            bench.turnmill, bench.variant(corpus.templated, count, own), near_duplicates=0.8
        )
        for own in (1, 10)
        for count in (100_000, 1_000_000)
    }
    bench.compare("Near-duplicates under one template", entries, must_agree=False)


def long(bench: PlainBench) -> None:
    inputs = {turns: bench.variant(corpus.lengthened, turns) for turns in (20, 1000)}
    entries: dict[str, Entry] = {
        f"{form}, {turns:,} turns": partial(bench.turnmill, data, episodes={"format": form})
        for form in ("text", "chat")
        for turns, data in inputs.items()
    }
    bench.compare("The same text in longer conversations", entries, must_agree=False)


def plain_scale(bench: PlainBench) -> None:
    inputs = {"the corpus": bench.base, "ten times": bench.variant(corpus.multiplied, 10)}
    entries: dict[str, Entry] = {name: partial(bench.turnmill, data) for name, data in inputs.items()}
    bench.compare("Scale", entries, must_agree=False)


def append(bench: PlainBench) -> None:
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


def feedback(bench: PlainBench) -> None:
    """Each entry adds to a copy of one dataset, which a tenth of its conversations were rated in."""
    ratings, built = bench.work / "ratings", bench.work / "rated"
    data, every = bench.variant(corpus.multiplied, 1), list(corpus.lines(bench.base))
    ids = [json.loads(line)["id"] for line in corpus.lines(data)]
    source = {"path": str(data), "feedback": {"path": str(ratings), "key": "id"}}

    def rate(name: str, chosen: Sequence[str]) -> None:
        rows = (f"{each},{('down', 'up', 'up', 'up')[number % 4]}\n" for number, each in enumerate(chosen))
        (ratings / name).write_text("".join(["id,rating\n", *rows]))

    def add(logs: bytes = b"", rated: Sequence[str] = ()) -> Result:
        shutil.rmtree(bench.out)
        shutil.copytree(built, bench.out)
        (data / "extra.jsonl").write_bytes(logs)
        rate("new.csv", rated)
        return bench.turnmill(data, fresh=False, sources=[source])

    ratings.mkdir()
    rate("first.csv", ids[::10])
    bench.turnmill(data, sources=[source])
    shutil.copytree(bench.out, built)
    entries = {
        "100 conversations": partial(add, corpus.marked(b"".join(every[:100]), 4)),
        "100 ratings, of the latest logs": partial(add, rated=ids[-1001::10][:100]),
        "100 ratings, of all the logs": partial(add, rated=ids[1 :: len(ids) // 100][:100]),
    }
    bench.compare("Feedback", entries, must_agree=False)


def continuing(bench: PlainBench) -> None:
    compare_continuing(bench.work)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


COMPARISONS = {
    each.__name__: each
    for each in (
        peers,
        plain_cores,
        plain_scale,
        reader,
        shards,
        formats,
        masking,
        overlap,
        boilerplate,
        long,
        append,
        feedback,
        continuing,
    )
}
