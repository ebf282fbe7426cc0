"""A seeded soak: python -m tests.soak --kills 1000.

In each round, three logs are written and rotated while `run` and `watch` read them. The commands are killed,
bits of the output are flipped, and the project is moved. The result must equal one clean run over all that
was written. A round that fails is repeated alone with --seed and --kills 1.
"""

import argparse
import itertools
import logging
import random
import shutil
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

from tests.building import configure, read_pairs
from tests.soak.children import in_child, run, watch
from tests.soak.logs import POLICIES, Log, chats, table_rows, utterances
from turnmill.commit.verify import find_damage
from turnmill.core import tuning
from turnmill.dataset.folder import Store

_KILLS_IN_A_ROUND = 25
_LOGS = {
    "chats/app.jsonl": (chats, b""),
    "rows/turns.jsonl": (utterances, b""),
    "faq/faq.csv": (table_rows, b"question,answer\n"),
}
# So that a few kilobytes take the paths of large logs and old datasets.
_SMALL = {
    "SHARD_PAGE_BYTES": 512,
    "SCANNED_BYTES": 2048,
    "PART_BYTES": 3072,
    "SHARDS_IN_CATALOG": 4,
    "SMALL_FILES": 4,
}


class SoakError(Exception):
    pass


class Round:
    def __init__(self, seed, folder, tally):
        self._chance, self._folder, self._tally = random.Random(seed), folder, tally
        self._project, self._operations = folder / "project", 300
        policies = list(POLICIES)
        self.policies = [
            policies[(len(_LOGS) * seed + n + seed // 3) % len(policies)] for n in range(len(_LOGS))
        ]
        self._logs = [
            Log(self._project / name, records(self._chance), self._chance, policy, header)
            for (name, (records, header)), policy in zip(_LOGS.items(), self.policies, strict=True)
        ]

    def play(self, kills):
        chance, goal = self._chance, self._tally["kills"] + kills
        while self._tally["kills"] < goal:
            for _ in range(chance.randrange(16)):
                chance.choice(self._logs).step()
            event = chance.choices(
                (self._kill, self._finish, self._flip, self._move, self._overwrite), (25, 2, 2, 1, 0.5)
            )
            event[0]()
        for log in self._logs:
            log.finish()
        self._expect(self._command(run), "done")
        self._compare()
        self._tally.update(rotations=sum(log.rotations for log in self._logs))
        self._tally.update(records=sum(len(log.written) for log in self._logs), rounds=1)

    def _kill(self):
        ending = self._command(
            self._chance.choice((run, watch)), self._chance.randrange(self._operations), 0.03
        )
        self._tally["kills"] += self._expect(ending, "killed", "done") == "killed"

    def _finish(self):
        command = self._chance.choice((run, watch))
        ending = self._command(command, busy=0.03)
        self._expect(ending, "done")
        self._operations = min(max(ending.operations, 200), 400) if command is run else self._operations

    def _overwrite(self):
        """It may refuse, but never lose a record. The last comparison shows that."""
        ending = self._command(partial(run, overwrite=True))
        if "would lose data" not in ending.message:
            self._tally["overwrites"] += self._expect(ending, "done") == "done"

    def _flip(self):
        """A command may refuse the damaged file or do without it, but must not pass the damage on."""
        out = self._project / "out"
        files = sorted(path for path in out.rglob("*") if path.is_file() and path.stat().st_size)
        files = [path for path in files if path.name != "README.md"]  # that one is the user's too
        if not files:
            return
        path = self._chance.choice(files)
        whole = path.read_bytes()
        flipped = bytearray(whole)
        flipped[self._chance.randrange(len(whole))] ^= 1 << self._chance.randrange(8)
        path.write_bytes(flipped)
        self._tally["flipped bits"] += 1
        self._expect(self._command(self._chance.choice((run, watch))), "done", "refused")
        if path.exists() and path.read_bytes() == flipped:
            path.write_bytes(whole)

    def _move(self):
        self._tally["moves"] += 1
        moved = self._project.rename(self._folder / f"project-{self._tally['moves']}")
        for log in self._logs:
            log.path = moved / log.path.relative_to(self._project)
        self._project = moved

    def _command(self, command, killed_at=None, busy=0.0):
        """`busy` is the chance that a log changes between two of the command's file operations."""
        # What the child does when varies with its threads, so it must not draw on the round's own chance.
        chance, before = random.Random(self._chance.random()), [log.progress for log in self._logs]

        def before_operation(number):
            if chance.random() < busy:
                chance.choice(self._logs).step()
            return number == killed_at

        config = _config(self._project)
        ending = in_child(partial(command, config, chance.choice((1, 1, 2))), self._folder, before_operation)
        # A watch may rightly still be waiting for a log to settle.
        if ending.kind == "done" and command is not watch:
            for log, progress in zip(self._logs, before, strict=True):
                log.safe = progress
        return ending

    def _expect(self, ending, *kinds):
        if ending.kind not in kinds:
            raise SoakError(f"A command {ending.kind}: {ending.message}")
        return ending.kind

    def _compare(self):
        clean = self._folder / "clean"
        for name, log in zip(_LOGS, self._logs, strict=True):
            (clean / name).parent.mkdir(parents=True)
            (clean / name).write_bytes(log.header + b"".join(log.written))
        self._expect(in_child(partial(run, _config(clean), 1), "nowhere", bool), "done")
        soaked, expected = _outcome(self._project / "out"), _outcome(clean / "out")
        if wrong := [name for name in expected if soaked[name] != expected[name]]:
            raise SoakError(
                "\n".join(f"{name}: {soaked[name]!s:.400}, and not {expected[name]!s:.400}" for name in wrong)
            )


def _config(project):
    # Rows that a commit cuts may hash to another split, so theirs is given.
    sources = [project / "chats", {"path": project / "rows", "split": "train"}, project / "faq"]
    return configure(sources, project / "out", split={"validation": 0.2})


def _outcome(out):
    store = Store(str(out))
    catalog = store.catalog()
    counts = {
        name: catalog.counts.get(name, 0) for name in ("records", "records_used", "malformed", "unfinished")
    }
    episodes = {split: sorted(read_pairs(out, split)) for split in ("train", "validation")}
    return {"counts": counts, **episodes, "damage": find_damage(store, catalog)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    arguments, tally = parser.parse_args(), Counter()
    logging.disable()
    vars(tuning).update(_SMALL)
    _warm_up()
    for seed in itertools.count(arguments.seed):
        folder = Path(tempfile.mkdtemp(prefix="turnmill-soak-"))
        this = Round(seed, folder, tally)
        try:
            this.play(_KILLS_IN_A_ROUND)
        except SoakError as error:
            sys.exit(f"Round {seed} ({'; '.join(this.policies)}) failed, and is kept in {folder}.\n{error}")
        shutil.rmtree(folder)
        print(", ".join(f"{count:,} {name}" for name, count in sorted(tally.items())), flush=True)
        if tally["kills"] >= arguments.kills:
            break
    print("Every round equals its clean run.")


def _warm_up():
    """One run imports what Beam and Arrow import late, so that no child has to."""
    with tempfile.TemporaryDirectory() as folder:
        Round(0, Path(folder), Counter())
        run(_config(Path(folder) / "project"), 1)


main()
