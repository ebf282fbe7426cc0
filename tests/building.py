"""Writing small corpora, running the job on them, and reading the result as a user would."""

import csv
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq

from turnmill.commit.plans import Resume
from turnmill.commit.selection import Selector
from turnmill.config import Config, Source
from turnmill.pipelines import removal
from turnmill.pipelines.commit import commit
from turnmill.pipelines.runners import choose_runner
from turnmill.reading import read_records

# Few texts, so that they repeat; and some that differ only in where a turn ends.
TEXTS = [
    "a",
    "b",
    "c",
    "a\nb",
    "b\nc",
    "a b",
    " a ",
    "",
    "\ufeff",
    "é漢😀",
    "a turn too long for a view to hold",
]
SPEAKERS = ["user"] * 4 + ["assistant"] * 4 + [" User", "system", "tool"]


def random_conversations(seed, count, texts=TEXTS, speakers=SPEAKERS):
    rng = random.Random(seed)
    return [
        [(rng.choice(speakers), rng.choice(texts)) for _ in range(rng.randint(1, 8))] for _ in range(count)
    ]


def chat(*texts):
    return [(("user", "assistant")[n % 2], text) for n, text in enumerate(texts)]


def message_records(conversations, **fields):
    return [
        {"id": f"c{n}", **fields, "messages": [{"role": who, "content": text} for who, text in turns]}
        for n, turns in enumerate(conversations)
    ]


def message_lines(conversations, **fields):
    return "".join(json.dumps(record) + "\n" for record in message_records(conversations, **fields))


def block_of(records):
    (block,) = read_records(list(records), Source(path="test"), (), "test")
    return block


def write_messages(path, conversations, **fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(message_lines(conversations, **fields))
    return path


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("conversation_id", "turn_id", "speaker", "text"), *rows])


def alternating_rows(conversations, turns):
    return [(f"c{c}", t, ("user", "assistant")[t % 2], f"{c}.{t}") for c in conversations for t in turns]


def configure(sources, output, **settings):
    """A config. A source is a path, or a dict of settings."""
    given = [each if isinstance(each, dict) else {"path": each} for each in sources]
    listed = [each | {"path": str(each["path"])} for each in given]
    return Config.parse({"sources": listed, "output": str(output), **settings})


def build(
    sources, output, *, workers=2, overwrite=False, rebuild=False, from_step=None, from_plan=None, **settings
):
    """Run the job, and return the committed catalog."""
    config = configure(sources, output, **settings)
    runner = choose_runner(config, [f"--direct_num_workers={workers}"])
    return commit(
        config, runner=runner, overwrite=overwrite, rebuild=rebuild, resume=Resume(from_step, from_plan)
    ).after


def remove(output, where=(), conversations=(), shards=(), source=None, from_step=None):
    selector = Selector.of(list(where), list(conversations), list(shards), source)
    return removal.remove(str(output), selector, lambda *_: True, from_step)


def read_rows(output, folder="episodes/train"):
    tables = [pq.read_table(path) for path in sorted((output / folder).glob("*.parquet"))]
    return pa.concat_tables(tables).to_pylist() if tables else []


def read_pairs(output, split="train"):
    return [(row["context"], row["continuation"]) for row in read_rows(output, f"episodes/{split}")]


def read_rejects(output):
    paths = sorted((output / "rejects").glob("*.jsonl"))
    return [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]


def read_summary(output):
    return json.loads((output / "exposure/summary.json").read_text())


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
