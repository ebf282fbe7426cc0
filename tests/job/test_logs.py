"""A log is known by its content, and each of its records is read once. No pipeline runs here."""

import gzip
import io
import lzma
import os
import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

from tests.soak.logs import POLICIES, Log, chats
from tests.streaming.helpers import whole
from turnmill.config import Source
from turnmill.core.errors import ShardChanged, ShardError
from turnmill.dataset.catalog import ShardRecord
from turnmill.reading import Shard
from turnmill.reading.content import Content
from turnmill.reading.deciding import decided
from turnmill.reading.problems import FileError
from turnmill.reading.shards import live_name
from turnmill.sources.changes import find_changes, gone_shards, list_shards
from turnmill.sources.matching import Committed, lost_by_overwriting
from turnmill.sources.parts import cut_into_parts, read_part
from turnmill.sources.scanning import ChangedShard, cut_into_chunks, scan_chunks, scanned_shards
from turnmill.storage.files import Files


class CountingFiles(Files):
    bytes_read = 0

    def open(self, path):
        files = self

        class Counted(io.FileIO):
            def read(self, size=-1):
                data = super().read(size)
                files.bytes_read += len(data)
                return data

        return Counted(path)


class Intaker:
    """The input side of a commit."""

    def __init__(self, folder, records=()):
        self.folder, self.files, self.readings = folder, CountingFiles(), ()
        self.records = {record.name: record for record in records}
        self.read = []  # the shard, line and first text of each conversation
        self.counts = Counter()

    @property
    def source(self):
        return Source(path=(str(self.folder),), name="logs").with_decision(self.readings)

    @property
    def texts(self):
        return sorted(text for _, _, text in self.read)

    def listing(self):
        return list_shards([self.source], self.files)

    def scan(self, changed):
        chunks = [chunk for item in cut_into_chunks(changed) for chunk in item]
        return list(scanned_shards(scan_chunks(chunks, {"logs": self.source}, self.files), self.files))

    def plan(self, follows=False):
        records = list(self.records.values())
        changed, runs = find_changes(self.listing(), records)
        if follows:
            by_path = {record.path: record for record in records}
            changed = [
                ChangedShard("logs", each.shard, followed=by_path.get(each.shard.path)) for each in changed
            ]
        committed = Committed(records, [each for start, stop in runs for each in records[start:stop]], 1)
        return cut_into_parts(self.scan(changed), {"logs": self.source}, self.files, committed)

    def commit(self, intake=None, follows=False):
        intake = intake or self.plan(follows)
        for block in [each for part in intake.parts for each in read_part(part, self.source, (), self.files)]:
            self.counts.update(block.ledger.counts)
            texts = block.turns["text"].take(block.offsets[:-1]).to_pylist()
            places = block.conversations.select(["shard", "record"]).to_pylist()
            self.read += [(*place.values(), text) for place, text in zip(places, texts, strict=True)]
        self.records |= {record.name: record for record in intake.shards}
        return self

    def lost_by_overwriting(self):
        scanned = self.scan(find_changes(self.listing()).changed)
        return [each.name for each in lost_by_overwriting(scanned, list(self.records.values()), self.files)]


def lines(names):
    return b"".join(whole(str(name), "Yes.") + b"\n" for name in names)


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


@pytest.fixture
def log(logs):
    (logs / "app.jsonl").write_bytes(lines("ab"))
    return logs / "app.jsonl"


@pytest.fixture
def small_pages(tune):
    tune(SHARD_PAGE_BYTES=256, PART_BYTES=1536, SCANNED_BYTES=1024)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(2))
def test_each_record_is_read_once_wherever_a_commit_falls(logs, small_pages, policy, seed):
    chance = random.Random(f"{policy}{seed}")
    log, intaker = Log(logs / "app.jsonl", chats(chance), chance, policy), Intaker(logs)
    while log.rotations < 6:
        log.step()
        if chance.random() < (0.6, 0.1)[seed]:
            intaker.commit(follows=chance.random() < 0.5)
            log.safe = log.progress
            assert (intaker.counts["records"], intaker.counts["malformed"]) == (log.safe.records, 0)


def as_parquet(names):
    table = io.BytesIO()
    pq.write_table(pa.table({"question": list(names), "answer": ["Yes."] * len(names)}), table)
    return table.getvalue()


@pytest.mark.parametrize("form", [lines, lambda names: gzip.compress(lines(names)), as_parquet])
def test_other_bytes_than_were_scanned_are_never_parsed(logs, form):
    (logs / "log").write_bytes(form("ab"))
    intaker = Intaker(logs)
    intake = intaker.plan()
    (logs / "log").write_bytes(form("ac"))
    with pytest.raises(ShardChanged):
        intaker.commit(intake)


def test_a_change_in_any_page_of_a_large_log_is_noticed(logs, small_pages):
    data = lines(range(100))
    for at in range(0, len(data), 700):
        (logs / "app.jsonl").write_bytes(data)
        intake = Intaker(logs).plan()
        assert len(intake.parts) > 4
        (logs / "app.jsonl").write_bytes(data[:at] + b"~" + data[at + 1 :])
        with pytest.raises(ShardChanged):
            Intaker(logs).commit(intake)


def test_a_log_that_is_renamed_after_its_scan_is_still_the_one_that_is_read(log, logs):
    intaker = Intaker(logs)
    intake = intaker.plan()
    log.rename(f"{log}.1")
    log.write_bytes(lines("cd"))
    assert intaker.commit(intake).texts == [*"ab"]
    assert intaker.commit().texts == [*"abcd"]


def test_a_log_keeps_its_name_and_line_numbers_through_compression(log, logs):
    intaker = Intaker(logs).commit()
    for kept, new in (("abc", "d"), ("de", "f")):
        (logs / "app.jsonl.1.gz").write_bytes(gzip.compress(lines(kept)))
        log.write_bytes(lines(new))
        intaker.commit()
    assert sorted(intaker.read, key=lambda each: each[2]) == [
        *(("app.jsonl", line, text) for line, text in enumerate("abc", 1)),
        *(("app (2).jsonl", line, text) for line, text in enumerate("de", 1)),
        ("app (3).jsonl", 1, "f"),
    ]


def test_overwrite_finds_a_compressed_log_and_misses_one_that_was_rotated_away(log, logs):
    intaker = Intaker(logs).commit()
    for kept, new, lost in (("abc", "d", []), ("d", "e", ["app.jsonl"])):
        (logs / "app.jsonl.1.gz").write_bytes(gzip.compress(lines(kept)))
        log.write_bytes(lines(new))
        assert intaker.lost_by_overwriting() == lost
        assert intaker.commit().lost_by_overwriting() == lost


@pytest.mark.parametrize(("now", "lost"), [(None, ["app.jsonl"]), (b"", ["app.jsonl"]), (lines("x"), [])])
def test_overwrite_takes_an_edit_but_not_a_shard_that_is_gone_or_emptied(log, logs, now, lost):
    intaker = Intaker(logs).commit()
    log.unlink() if now is None else log.write_bytes(now)
    assert intaker.lost_by_overwriting() == lost


def test_a_moved_folder_whose_logs_grew_and_rotated_is_read_on(log, logs, tmp_path):
    intaker = Intaker(logs).commit()
    append(log, lines("c"))
    log.rename(f"{log}.1")
    log.write_bytes(lines("d"))
    intaker.folder = logs.rename(tmp_path / "moved")
    assert intaker.commit().texts == [*"abcd"]
    assert gone_shards(intaker.listing(), list(intaker.records.values())) == []


@pytest.mark.parametrize(
    ("edited", "added"),
    [("app.jsonl", None), ("app.jsonl.1", None), ("day-20240501.jsonl", "day-20240502.jsonl")],
)
def test_an_edit_is_not_taken_for_a_rotation(log, logs, edited, added):
    for name, text in (("app.jsonl.1", "c"), ("app.jsonl.2", "d"), ("day-20240501.jsonl", "e")):
        (logs / name).write_bytes(lines(text))
    intaker = Intaker(logs).commit()
    append(log, lines("f"))
    (logs / edited).write_bytes(lines("xy"))
    if added:
        (logs / added).write_bytes(lines("g"))
    with pytest.raises(ShardError, match=f"{edited}: it has changed since it was committed"):
        intaker.commit()


def test_equal_files_are_one_log_only_under_the_names_that_rotation_gives(log, logs):
    (logs / "app.jsonl.gz").write_bytes(gzip.compress(lines("ab")))
    (logs / "other.jsonl").write_bytes(lines("ab"))
    assert {shard for shard, _, _ in Intaker(logs).commit().read} == {"app.jsonl", "other.jsonl"}


def test_shards_from_other_folders_get_other_names_and_keep_them(logs):
    intaker = Intaker(logs)
    for text, day in enumerate(("x/mon", "x/tue", "y/tue", "x/tue")):
        intaker.folder = logs / day
        intaker.folder.mkdir(parents=True, exist_ok=True)
        append(intaker.folder / "a.jsonl", lines([text]))
        intaker.commit()
    assert [each[0] for each in intaker.read] == ["a.jsonl", "tue/a.jsonl", "y/tue/a.jsonl", "tue/a.jsonl"]


def test_a_table_is_read_on_in_its_archive(logs):
    (logs / "faq.csv").write_text("question,answer\na,1\n")
    intaker = Intaker(logs).commit()
    (logs / "faq.csv.1.gz").write_bytes(gzip.compress(b"question,answer\na,1\nb,2\n"))
    (logs / "faq.csv").write_text("question,answer\nc,3\n")
    assert sorted(intaker.commit().read) == [
        ("faq (2).csv", 2, "c"),
        ("faq.csv", 2, "a"),
        ("faq.csv", 3, "b"),
    ]


def test_a_broken_archive_is_refused_unless_it_is_being_made(logs):
    (logs / "app.jsonl.1.gz").write_bytes(gzip.compress(lines("ab"))[:-9])
    with pytest.raises(ShardError, match="truncated gzip"):
        Intaker(logs).commit()
    (logs / "app.jsonl.1").write_bytes(lines("ab"))
    assert Intaker(logs).commit().texts == [*"ab"]


@pytest.mark.parametrize("size", range(1, 8))
def test_an_archive_is_known_from_its_first_byte(logs, size):
    path = logs / "faq.csv.1.xz"
    path.write_bytes(lzma.compress(b"question,answer\nq,a\n")[:size])
    with pytest.raises(FileError, match="truncated xz"):
        Content(Shard(str(path), path.name, size, 0.0), Files())


def test_a_large_hole_is_not_read(logs):
    with (logs / "app.jsonl").open("wb") as file:
        file.seek(1 << 30)
        file.write(lines("ab"))
    intaker = Intaker(logs).commit()
    assert intaker.read == [("app.jsonl", 1, "a"), ("app.jsonl", 2, "b")]
    assert intaker.files.bytes_read < 1 << 20


def format_1_record(path, read_to, newlines):
    data = path.read_bytes()
    checksum = xxhash.xxh3_128_hexdigest(xxhash.xxh3_128_digest(data))
    return ShardRecord("logs", str(path), path.name, len(data), 0, checksum, read_to or len(data), newlines)


def test_records_of_format_1_follow_their_logs(log, logs, tmp_path):
    append(log, lines("c")[:9])
    (packed := logs / "old.jsonl.gz").write_bytes(gzip.compress(lines("x")))
    (grown := logs / "grown.jsonl").write_bytes(lines("y"))
    records = [format_1_record(*each) for each in ((log, len(lines("ab")), 2), (packed, 0, 0), (grown, 0, 1))]
    (logs / "app.jsonl.1.gz").write_bytes(gzip.compress(lines("abc")))
    log.write_bytes(lines("d"))
    packed.rename(logs / "renamed.jsonl.gz")
    append(grown, lines("z"))
    for folder in (logs, tmp_path / "moved"):
        intaker = Intaker(logs.rename(folder), records)
        assert intaker.lost_by_overwriting() == []
        assert [each[1:] for each in intaker.commit().read] == [(1, "d"), (3, "c"), (2, "z")]


def test_a_touched_file_is_recorded_once_that_costs_less_than_reading_it_again(log, logs, tune):
    intaker = Intaker(logs).commit()
    os.utime(log, (1, 1))
    assert intaker.plan().shards == ()
    tune(RESCANNED_BYTES=10)
    assert intaker.commit().texts == [*"ab"]
    assert find_changes(intaker.listing(), list(intaker.records.values())).changed == []


def table(names):
    return b"".join(f'{name},"Yes,\nindeed."\n'.encode() for name in names)


@pytest.mark.parametrize(
    ("name", "header", "form"), [("app.jsonl", b"", lines), ("app.csv", b"question,answer\n", table)]
)
def test_a_followed_log_costs_no_more_for_being_long_and_gets_the_same_checksum(logs, name, header, form):
    (log := logs / name).write_bytes(header + form([f"{'long ' * 2000}"] * 1600))
    intaker = Intaker(logs)
    intaker.readings = decided(intaker.source, intaker.listing()["logs"], intaker.files).decided
    intaker.commit()
    append(log, form("a"))
    intaker.commit(follows=True)
    append(log, form(range(10)))
    (in_full,) = intaker.plan().shards
    intaker.files.bytes_read, intaker.read = 0, []
    (record,) = intaker.commit(follows=True).records.values()
    assert (record.checksum, record.lines) == (in_full.checksum, in_full.lines)
    assert [text for _, _, text in intaker.read] == [*"0123456789"]
    assert intaker.files.bytes_read < log.stat().st_size / 3


@pytest.mark.parametrize(
    ("name", "live"),
    [
        ("app.jsonl.2.gz", "app.jsonl"),
        ("app.log-20240501", "app.log"),
        ("app.log.2024-05-01_13", "app.log"),
        ("app.1.csv.zst", "app.csv"),
        ("app-2024-05-01-1.log.gz", "app.log"),
        ("part-00001.jsonl", "part-00001.jsonl"),
        ("v1.2/chat", "v1.2/chat"),
    ],
)
def test_the_name_that_a_log_was_written_under(name, live):
    assert live_name(name) == live
