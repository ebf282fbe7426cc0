import pytest

from tests.reading.support import source_of, write
from turnmill.config import Source
from turnmill.reading import find_shards
from turnmill.storage.files import Files


def make(folder, *names):
    for name in names:
        write(folder, name, "x")


def names(path, output=None):
    return [shard.name for shard in find_shards(source_of(path), Files(), output and str(output))]


def test_folder_gives_data_at_any_depth_and_skips_the_rest(tmp_path):
    data = ["_2024.jsonl", "a.JSONL", "license_questions.txt", "notes.md", "part-00000", "sub/readme_qa.csv"]
    others = ["README.md", "LICENSE", "LICENSE-CC-BY-4.0", "_SUCCESS", ".a.jsonl", ".git/b.json", "job.yaml"]
    make(tmp_path, *data, *others, "a.jsonl.tmp", "a.jsonl.part", "~$a.csv", "sub/dataset_info.json")
    assert names(tmp_path) == data


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.jsonl", ["a.jsonl", "x1.jsonl", "x[1].jsonl"]),
        ("**/*.csv", ["b.csv", "d [2]/e/c.csv"]),
        ("**.csv", ["b.csv", "d [2]/e/c.csv"]),
        ("*/*/*.csv", ["d [2]/e/c.csv"]),
        ("d [2]/*/*.csv", ["e/c.csv"]),
        ("x[1].jsonl", ["x[1].jsonl"]),
        ("x[0-9].jsonl", ["x1.jsonl"]),
        (".hidden.jsonl", [".hidden.jsonl"]),
        ("*.parquet", []),
        ("missing/a.jsonl", []),
    ],
)
def test_patterns(tmp_path, pattern, expected):
    make(tmp_path, "a.jsonl", "x1.jsonl", "x[1].jsonl", "b.csv", "d [2]/e/c.csv", ".hidden.jsonl")
    assert names(f"{tmp_path}/{pattern}") == expected


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*", ["A.JSONL", "day=1/b.jsonl", "license-mit-questions.jsonl"]),
        ("day=*", ["day=1/b.jsonl"]),
        ("*.jsonl", ["A.JSONL", "license-mit-questions.jsonl"]),
    ],
)
def test_pattern_skips_no_data(tmp_path, pattern, expected):
    make(tmp_path, "A.JSONL", "day=1/b.jsonl", "license-mit-questions.jsonl", "LICENSE-MIT.txt")
    assert names(f"{tmp_path}/{pattern}") == expected


def test_several_paths_are_named_from_their_common_folder_and_read_once(tmp_path):
    make(tmp_path, "one/a.jsonl", "only/a.jsonl")
    source = Source(path=(f"{tmp_path}/only", f"{tmp_path}/one/a.jsonl", f"{tmp_path}/one/*"))
    assert [shard.name for shard in find_shards(source, Files())] == ["one/a.jsonl", "only/a.jsonl"]


def test_output_is_never_input(tmp_path):
    make(tmp_path, "in/a.jsonl", "in/out/rejects/r.jsonl", "in/outer.jsonl")
    make(tmp_path, "in/old/store/turnmill", "in/old/rejects/r.jsonl")
    (tmp_path / "in/link.jsonl").symlink_to(tmp_path / "in/out/rejects/r.jsonl")
    (tmp_path / "alias").symlink_to(tmp_path / "in/out")
    for path in ("in", "in/**/*.jsonl"):
        assert names(tmp_path / path, tmp_path / "alias") == ["a.jsonl", "outer.jsonl"]


def test_a_log_that_is_seen_under_two_of_its_names_is_one_shard(tmp_path):
    (tmp_path / "app.jsonl.1").write_text("{}")
    for name in ("app.jsonl.2", "other.jsonl"):
        (tmp_path / name).hardlink_to(tmp_path / "app.jsonl.1")
    found = find_shards(Source(path=(str(tmp_path),)), Files())
    assert [shard.name for shard in found] == ["app.jsonl.2", "other.jsonl"]
