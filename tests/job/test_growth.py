"""Memory, requests and bytes must follow what a job needs."""

import pytest

from benchmarks.aging import costs, land
from benchmarks.bucket import CountingBucket
from tests.building import alternating_rows, build, chat, read_pairs, write_messages, write_rows
from turnmill.core.errors import ShardError
from turnmill.core.limits import MAX_UTTERANCES
from turnmill.dataset.catalog import Catalog, ShardRecord
from turnmill.dataset.folder import Store
from turnmill.sources.parts import cut_into_parts
from turnmill.sources.shard_records import all_shards, with_shards


def test_rows_that_all_have_one_id_are_refused_before_all_are_loaded(logs, out, tune, monkeypatch):
    tune(LARGE_GROUP_BYTES=1000)
    monkeypatch.setattr("turnmill.transforms._gathering.gather_conversations", None)
    write_rows(logs / "a.csv", alternating_rows([7], range(MAX_UTTERANCES + 1)))
    with pytest.raises(ShardError, match=r"a\.csv: conversation 'c7' has more than 20,000 utterances"):
        build([logs], out)


def test_repeated_rows_do_not_count_towards_that_limit(logs, out, tune):
    tune(LARGE_GROUP_BYTES=1000)
    write_rows(logs / "a.csv", alternating_rows([7], range(3)) * (MAX_UTTERANCES // 2))
    assert build([logs], out).episodes("train") == 2


@pytest.fixture
def counting():
    with CountingBucket().connected() as bucket:
        yield bucket


def test_an_object_with_a_new_time_or_the_same_bytes_again_is_not_downloaded(counting, out):
    land(counting, range(2))
    first = build(["gs://bucket/landed"], out)
    counting.touch("gs://bucket/landed/00000000.jsonl")
    land(counting, range(1, 2))
    counting.downloads.clear()
    assert (build(["gs://bucket/landed"], out), counting.downloads) == (first, {})


def test_an_object_that_is_replaced_after_its_scan_is_scanned_again_unasked(counting, out, monkeypatch):
    land(counting, range(1))
    path, scans = "gs://bucket/landed/00000000.jsonl", []

    def replacing(*arguments):
        scans.append(cut_into_parts(*arguments))
        if len(scans) == 1:
            counting.put(path, counting.get(path).data.replace(b" 0", b" 7"))
        return scans[-1]

    monkeypatch.setattr("turnmill.commit.new_shards.cut_into_parts", replacing)
    first = build(["gs://bucket/landed"], out)
    assert (read_pairs(out), len(scans)) == ([("user 7", "assistant 7")], 2)
    assert build(["gs://bucket/landed"], out) == first


@pytest.mark.slow
def test_a_poll_and_a_commit_cost_no_more_after_ten_times_the_shards(tune):
    tune(LISTED_AT_ONCE=120, SHARDS_IN_CATALOG=20, HEARTBEAT_SECONDS=3600, LEASE_SECONDS=36000)
    young, old = (costs(shards, commits=1) for shards in (150, 1500))
    assert old["poll"]["requests"] == young["poll"]["requests"] == 3
    assert "dataset.json downloads" not in old["commit"]
    for name in ("requests", "bytes up", "dataset.json bytes"):
        assert old["commit"][name] < 1.2 * young["commit"][name]


def test_shard_records_leave_the_catalog_for_a_few_files_and_the_latest_counts(tmp_path, tune):
    tune(SHARDS_IN_CATALOG=3)
    store, catalog, expected = Store(str(tmp_path)), Catalog(2), {}
    for number in range(200):
        name = str(number if number % 5 else number // 2)
        expected[name] = ShardRecord("logs", name, name, number, 0, "", 0, 0)
        catalog = with_shards(store, catalog, [expected[name]])
        assert len(catalog.shards) <= 3
        assert len(catalog.earlier_shards) <= 5
    all_shards(store, Catalog(2))  # so that they are read from their files
    assert all_shards(store, catalog) == list(expected.values())


def test_a_run_that_joins_the_files_of_earlier_shards_reads_none_that_it_has_deleted(logs, out, tune):
    tune(SHARDS_IN_CATALOG=0)
    for day in range(2):
        write_messages(logs / f"{day}.jsonl", [chat(f"Day {day}?", "Yes.")])
        catalog = build([logs], out, workers=1)
    assert (len(catalog.earlier_shards), catalog.episodes("train")) == (1, 2)
