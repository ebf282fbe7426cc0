"""What the launcher makes of a listing, before any shard is read."""

import pytest

from tests.building import configure
from turnmill.commit.draft import configured
from turnmill.commit.publish import write_derived_files
from turnmill.config import Source
from turnmill.core.errors import TurnmillError, UsageError
from turnmill.dataset.catalog import FORMAT_VERSION, Catalog, ShardRecord
from turnmill.dataset.folder import Store
from turnmill.reading import Shard
from turnmill.sources.changes import (
    list_shards,
    require_matches,
    require_same_settings,
    unmatched_paths,
)
from turnmill.storage.files import Files


def record(path, source="logs", name="a.jsonl"):
    return ShardRecord(source, str(path), name, size=5, modified=0, checksum="", read_to=5, lines=1)


def committed(sources, *shards):
    return configured(Catalog(FORMAT_VERSION, shards=shards), configure(sources, "out"))


def test_each_path_must_match_unless_it_was_read_before(tmp_path):
    (tmp_path / "a.jsonl").write_text("{}")
    (tmp_path / "empty").mkdir()
    paths = tuple(str(tmp_path / name) for name in ("a.jsonl", "a.*", "empty", "old/*.jsonl"))
    sources = [Source(path=paths, name="logs")]
    unmatched = unmatched_paths(sources, list_shards(sources, Files()), Files())
    assert unmatched == [("logs", paths[3])]

    require_matches(unmatched, committed([{"path": paths[3], "name": "logs"}]), [record("old/a.jsonl")])
    with pytest.raises(TurnmillError, match=r"No file matches .*old/"):
        require_matches(unmatched, committed([{"path": paths[0], "name": "logs"}]), [record(paths[0])])


def test_sources_that_swap_their_shards_are_refused():
    sources = [{"path": "/1/a.jsonl", "name": "a"}, {"path": "/2/a.jsonl", "name": "a-2"}]
    catalog = committed(sources, record("/2/a.jsonl", "a"), record("/1/a.jsonl", "a-2"))
    listing = {each["name"]: [Shard(each["path"], "a.jsonl", 5, 0)] for each in sources}
    with pytest.raises(UsageError, match=r"a source's `name` \(was a, is a-2\)"):
        require_same_settings(configure(sources, "out"), catalog, listing, catalog.shards)


def test_a_commit_without_a_report_leaves_no_older_one(tmp_path):
    (tmp_path / "report.html").write_text("old")
    write_derived_files(Store(str(tmp_path)), committed(["logs"]))
    assert [path.name for path in tmp_path.iterdir() if path.is_file()] == ["README.md"]
