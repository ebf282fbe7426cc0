"""The job that fine-tuners run: chat format, a tokenizer, packing, masking, a split and near-duplicates."""

import gzip
import hashlib
import json
import os
import shutil
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.dataset
from rich.console import Console
from rich.table import Table

from benchmarks import logs
from benchmarks.measure import Cost, in_turn, measure

ROOT = Path(__file__).parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "turnmill").expanduser()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER = ROOT / "benchmarks/peers/packing_with_trl.py"
TURNMILL = [sys.executable, "-m", "turnmill"]
CLEANING = {"steps": ["mask"], "split": {"validation": 0.05}, "near_duplicates": 0.8}


class Job(NamedTuple):
    shape: str
    megabytes: int = 200
    max_tokens: int = 8192
    overflow: str | None = None


JOBS = {
    "agents": Job("agents", 40, 131_072),
    "agents-window": Job("agents", 40, overflow="window"),
    "requests": Job("requests"),
    "assistant": Job("assistant"),
    "rows": Job("rows"),
}


class RealBench:
    def __init__(self, work: Path, options: Namespace) -> None:
        self.work, self.options, self.out = work, options, work / "out"
        self.config = work / "job.yaml"

    def jobs(self) -> Iterator[tuple[str, Job, Path]]:
        """A label for each chosen job, the job, and its logs."""
        for name in self.options.jobs or JOBS:
            job = JOBS[name]
            folder = (self.options.logs or self.work / "logs").resolve() / job.shape
            if not self.options.logs and not folder.exists():
                logs.generate(folder, job.shape, self.options.megabytes or job.megabytes, self.options.seed)
            yield (
                f"{name}, {sum(path.stat().st_size for path in folder.iterdir()) / 1e6:,.0f} MB",
                job,
                folder,
            )

    def turnmill(self, job: Job, data: Path, cores: int | None = None) -> Cost:
        shutil.rmtree(self.out, ignore_errors=True)
        episodes = {"format": "chat", "tokenizer": str(self.tokenizer), "pack": True}
        episodes |= {"max_tokens": job.max_tokens, "overflow": job.overflow}
        settings = {"sources": [{"path": str(data)}], "output": str(self.out), "episodes": episodes}
        self.config.write_text(json.dumps(settings | CLEANING))
        return measure([*TURNMILL, "run", self.config], cores)

    def trl(self, job: Job, data: Path) -> Cost:
        shutil.rmtree(out := self.work / "peer", ignore_errors=True)
        return measure([self.python_with_trl, self.options.peer, data, out, self.tokenizer, job.max_tokens])

    @cached_property
    def python_with_trl(self) -> Path:
        """TRL brings torch, which is large, so it is in the environment that the trainers' tests use."""
        python = CACHE / "trainer/bin/python"
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", CACHE / "trainer"], check=True)
        # An earlier installation may have been interrupted.
        pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, "--constraint", ROOT / "constraints.txt", "trl", "torch"], check=True)
        return python

    @cached_property
    def tokenizer(self) -> Path:
        """A folder with the tokenizer, whose chat template is TRL's `qwen3_training`."""
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that torch is missing
        from transformers import AutoTokenizer

        saved, folder = CACHE / MODEL.rpartition("/")[2], self.work / "tokenizer"
        tokenizer = AutoTokenizer.from_pretrained(
            self.options.tokenizer or (saved if saved.exists() else MODEL)
        )
        [template] = self.python_with_trl.parents[1].glob("lib/*/site-packages/trl/*/qwen3_training.jinja")
        tokenizer.chat_template = template.read_text()
        tokenizer.save_pretrained(folder)
        return folder


def trl(bench: RealBench) -> None:
    lines = []
    for label, job, data in bench.jobs():
        entries = {"ours": partial(bench.turnmill, job, data), "theirs": partial(bench.trl, job, data)}
        ours, theirs = in_turn(entries, bench.options.rounds).values()
        measures = json.loads((bench.out / "dataset.json").read_text())["plans"][-1]["measures"]
        [tokens], their_tokens = measures["tokens"]["sources"].values(), json.loads(theirs.printed)["tokens"]
        lines.append(
            [
                label,
                *_both(ours.seconds, theirs.seconds),
                f"{theirs.seconds / ours.seconds:.2f}",
                f"{ours.megabytes:,.0f} / {theirs.megabytes:,.0f}",
                f"{tokens['fed'] / 1e6:.1f} / {their_tokens / 1e6:.1f}",
                f"{ours.launcher_share:.1%}",
            ]
        )
    columns = ["Turnmill s", "TRL s", "times as fast", "peak MB", "million tokens", "launcher's CPU"]
    _print("The real job against a TRL script, which does not mask, dedupe, split or plan", columns, lines)


def cores(bench: RealBench) -> None:
    every, lines = len(os.sched_getaffinity(0)), []
    for label, job, data in bench.jobs():
        outputs = set()

        def run(count: int, job: Job = job, data: Path = data, outputs: set[str] = outputs) -> Cost:
            cost = bench.turnmill(job, data, count)
            outputs.add(_digest(bench.out))
            return cost

        one, all_ = in_turn(
            {"one": partial(run, 1), "all": partial(run, every)}, bench.options.rounds
        ).values()
        if len(outputs) > 1:
            raise SystemExit(f"{label}: the output differs from one run to another.")
        lines.append(
            [label, *_both(one.seconds, all_.seconds), f"{one.seconds / all_.seconds:.2f}", *_rest(all_)]
        )
    columns = ["1 core, s", f"{every} cores, s", "times as fast", *_REST]
    _print("Cores. Each output is the same, byte for byte", columns, lines)


def scale(bench: RealBench) -> None:
    lines = []
    for label, job, data in bench.jobs():
        (tenth := bench.work / "tenth").mkdir()
        for path in data.iterdir():
            with path.open("rb") as file:
                (tenth / path.name).write_bytes(file.read(path.stat().st_size // 10) + file.readline())
        entries = {each.name: partial(bench.turnmill, job, each) for each in (tenth, data)}
        small, large = in_turn(entries, bench.options.rounds).values()
        ratios = (f"{large.seconds / small.seconds:.2f}", f"{large.megabytes / small.megabytes:.2f}")
        lines.append([label, *_both(small.seconds, large.seconds), *ratios, *_rest(large)])
        shutil.rmtree(tenth)
    _print(
        "Ten times the input", ["a tenth, s", "all, s", "times as long", "times the memory", *_REST], lines
    )


def one_file(bench: RealBench) -> None:
    lines = []
    for label, job, data in bench.jobs():
        if not (paths := sorted(data.glob("*.jsonl"))):
            continue
        text, zipped, array = (
            b"".join(map(Path.read_bytes, paths)),
            bench.work / "a.jsonl.gz",
            bench.work / "a.json",
        )
        zipped.write_bytes(gzip.compress(text, 1))
        array.write_bytes(b"[%s]" % text.strip().replace(b"\n", b",\n"))
        entries = {each.name: partial(bench.turnmill, job, each) for each in (data, zipped, array)}
        base, *others = in_turn(entries, bench.options.rounds).values()
        lines.append([label, *(_against(each, base) for each in (base, *others))])
    _print("One file that cannot be cut", ["JSON Lines", "one gzip file", "one JSON array"], lines)


_READ = """
import sys, turnmill
data = turnmill.open_dataset(sys.argv[1], cache=sys.argv[2])
for step in range(min(int(sys.argv[3]), data.total_steps)):
    data.token_batch(step)
"""


def commands(bench: RealBench) -> None:
    """Each command is run once, since some change the dataset."""
    out, scratch, columns, cells = bench.out, bench.work / "scratch", [], dict[str, list[str]]()
    for label, job, data in bench.jobs():
        built = bench.turnmill(job, data)
        episodes = pyarrow.dataset.dataset(sorted(map(str, out.glob("episodes/**/*.parquet"))))
        [conversation] = episodes.head(1, columns=["conversation_id"])["conversation_id"].to_pylist()
        words: dict[str, list[Any]] = {
            "preview": ["preview", bench.config],
            "run, with nothing new": ["run", bench.config],
            "show": ["show", out],
            "batch": ["batch", out, "--step", 0],
            "exposure --totals": ["exposure", out, "--totals"],
            "exposure --contains": ["exposure", out, "--contains", "is not"],
            "exposure --conversation": ["exposure", out, "--conversation", conversation],
            "export messages": ["export", out, "--format", "messages", "--output", scratch],
            "export tokens": ["export", out, "--format", "tokens", "--output", scratch],
            "verify": ["verify", out],
            "remove": ["remove", out, "--conversation", conversation, "--yes"],
            "run --rebuild": ["run", bench.config, "--rebuild"],
        }
        reader = [sys.executable, "-c", _READ, out, scratch]
        entries = {"reader, first batch": [*reader, 1], "reader, whole plan": [*reader, sys.maxsize]}
        columns.append(label)
        cells.setdefault("run", []).append(_against(built, built))
        for name, command in (entries | {name: TURNMILL + each for name, each in words.items()}).items():
            cells.setdefault(name, []).append(_against(measure(command), built))
            shutil.rmtree(scratch, ignore_errors=True)
    _print(
        "Each command, against the run that built the dataset", columns, [[n, *c] for n, c in cells.items()]
    )


_REST = ["CPU s", "launcher's CPU", "peak MB"]


def _rest(cost: Cost) -> list[str]:
    return [f"{cost.cpu_seconds:.1f}", f"{cost.launcher_share:.1%}", f"{cost.megabytes:,.0f}"]


def _both(*seconds: float) -> list[str]:
    return [f"{each:.1f}" for each in seconds]


def _against(cost: Cost, base: Cost) -> str:
    ratio = cost.seconds / base.seconds
    return f"{cost.seconds:.1f} s ({ratio:.2f}x), {cost.cpu_seconds:.1f} CPU s, {cost.megabytes:,.0f} MB"


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        digest.update(bytes(path) + path.read_bytes())
    return digest.hexdigest()


def _print(title: str, columns: Sequence[str], lines: Sequence[Sequence[str]]) -> None:
    table = Table("", *columns, title=title)
    for line in lines:
        table.add_row(*line)
    Console(width=130).print(table)


COMPARISONS = {each.__name__: each for each in (trl, cores, scale, one_file, commands)}
