"""How input is cut into parts, and that neither the cuts nor the workers show in the result."""

import csv
import gzip
import io
import json
import subprocess
import sys

import pyarrow.csv
import pytest

from tests.building import configure
from turnmill.core.errors import ShardError
from turnmill.reading.formats.shard_file import ShardFile
from turnmill.sources.part_reader import AllShards
from turnmill.sources.parts import part_bytes
from turnmill.sources.scanning import scan_chunks
from turnmill.storage.files import Files

MB = 1 << 20


def chats(count, words=1000):
    for number in range(count):
        question = " ".join(f"q{number}x{word}" for word in range(words))
        messages = [
            {"role": "user", "content": question},
            {"role": "assistant", "content": f'A, "{number}"\n]'},
        ]
        yield {"id": f"c{number}", "messages": messages}


def as_lines(records):
    return "".join(json.dumps(each) + "\n" for each in records).encode()


def as_table(records):
    table = csv.writer(text := io.StringIO())
    table.writerow(["id", "prompt", "response"])
    table.writerows([each["id"], *(message["content"] for message in each["messages"])] for each in records)
    return text.getvalue().encode()


FILES = {
    "a.jsonl.gz": lambda records: gzip.compress(as_lines(records), 1),
    "a.json": lambda records: json.dumps({"conversations": records}, indent=1).encode(),
    "a.csv.gz": lambda records: gzip.compress(as_table(records), 1),
}


@pytest.mark.parametrize(("weight", "size"), [(0, 4), (191, 4), (192, 8), (384, 16), (10**6, 16)])
def test_a_smaller_input_has_smaller_parts(weight, size):
    assert part_bytes(weight * MB, 0, is_tokenized=False) == size * MB


@pytest.mark.parametrize(
    ("weight", "committed", "size"),
    [(100, 0, 4), (1000, 0, 4), (10_000, 0, 8), (10**5, 0, 16), (1000, 10**5, 16), (100, 10**5, 4)],
)
def test_parts_to_tokenize_stay_small_until_the_dataset_is_large(weight, committed, size):
    assert part_bytes(weight * MB, committed * MB, is_tokenized=True) == size * MB


def parts_of(path):
    shards = AllShards.of(configure([path], "out").sources, Files())
    scans = [
        scan for chunks in shards.chunks() for scan in scan_chunks(chunks, shards.reader.sources, Files())
    ]
    return shards.reader, shards.workload(scans).parts


def ids_in(reader, part):
    return [name for block in reader.conversations(part) for name in block.conversations["id"].to_pylist()]


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_cannot_be_cut_is_shared_in_stretches(logs, tune, monkeypatch, name):
    tune(PART_BYTES=MB, JSON_LINES_BYTES=MB)
    (logs / name).write_bytes(FILES[name]([*chats(800)]))
    reader, parts = parts_of(logs)
    passes, chunks = [], ShardFile.chunks

    def counted(file, *args, **kwargs):
        for chunk in chunks(file, *args, **kwargs):
            passes.append(len(chunk) / file.shard.size if len(chunk) > MB // 2 else 0)
            yield chunk

    # Backwards, each part starts from the top of the file, as it would on a worker of its own.
    backwards = [ids_in(reader, part) for part in reversed(parts)]
    monkeypatch.setattr(ShardFile, "chunks", counted)
    forwards = [ids_in(reader, part) for part in parts]
    assert forwards == backwards[::-1]
    assert [each for ids in forwards for each in ids] == [f"c{number}" for number in range(800)]
    assert max(map(len, forwards)) < 300
    assert name == "a.json" or sum(passes) < 1.5  # a document's start is read again to find its records


def test_the_rows_before_a_stretch_are_not_parsed(logs, tune, monkeypatch):
    tune(PART_BYTES=MB)
    (logs / "a.csv").write_bytes(as_table([*chats(800)]))
    reader, parts = parts_of(logs)
    parsed, read_csv = [], pyarrow.csv.read_csv
    monkeypatch.setattr(pyarrow.csv, "read_csv", lambda *args: parsed.append(read_csv(*args)) or parsed[-1])
    assert ids_in(reader, parts[-1])[-1] == "c799"
    assert sum(map(len, parsed)) < 400


def test_the_end_of_a_shared_array_is_still_checked(logs, tune):
    tune(PART_BYTES=MB)
    (logs / "a.json").write_text(json.dumps([*chats(500)])[:-1])
    reader, parts = parts_of(logs)
    assert len(parts) > 1
    with pytest.raises(ShardError, match="may be truncated"):
        [ids_in(reader, part) for part in parts]


STEP = """
import os
from words import MARK

def tidy(conversation):
    with open(os.path.join(os.path.dirname(__file__), f"pid-{os.getpid()}"), "w"):
        conversation["turns"][-1]["text"] += MARK
    return conversation
"""


@pytest.mark.slow
@pytest.mark.parametrize("steps", [["mask"], [{"python": "clean.py:tidy"}]], ids=["forked", "spawned"])
def test_the_output_is_the_same_with_any_number_of_workers(tmp_path, logs, out, steps):
    records = [*chats(5000, 300)]
    (logs / "a.jsonl.gz").write_bytes(FILES["a.jsonl.gz"](records[:4500]))
    (logs / "b.jsonl").write_bytes(as_lines(records[4000:]) + b"{broken\n")
    (tmp_path / "clean.py").write_text(STEP)
    (tmp_path / "words.py").write_text("MARK = '!'")
    settings = {"steps": steps, "split": {"validation": 0.1}, "near_duplicates": 0.8}
    (tmp_path / "job.yaml").write_text(
        json.dumps({"sources": [{"path": "logs"}], "output": "out", **settings})
    )

    def files_from(*flags):
        subprocess.run([sys.executable, "-m", "turnmill", "run", tmp_path / "job.yaml", *flags], check=True)
        moved = out.rename(tmp_path / flags[0].lstrip("-"))
        return {path.relative_to(moved): path.read_bytes() for path in moved.rglob("*") if path.is_file()}

    pooled = files_from("--direct_num_workers=3", "--direct_running_mode=multi_processing")
    if steps != ["mask"]:
        assert len([*tmp_path.glob("pid-*")]) > 1
    assert pooled == files_from("--direct_num_workers=1")
