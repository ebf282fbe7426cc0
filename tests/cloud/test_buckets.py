"""Files and the lock against the emulators of Cloud Storage and S3."""

import io
import pickle
import random
import subprocess
import sys
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions

from turnmill.core.errors import ShardError, TurnmillError
from turnmill.storage import buckets, clients
from turnmill.storage.files import Files, VersionChanged
from turnmill.storage.lock import writer_lock
from turnmill.transforms._beam_internals import pipeline_client

pytestmark = pytest.mark.services
files = pickle.loads(pickle.dumps(Files()))


@pytest.fixture(params=["pipeline", "environment", "no extra"])
def reader(request, bucket, monkeypatch):
    """Reads with each client in turn, while `files` writes with the service's own."""
    scheme, name, _ = clients.split_url(bucket)
    monkeypatch.setattr(FileSystems, "_pipeline_options", PipelineOptions([]))
    with mock.patch.object(clients, "has_extra", return_value=request.param != "no extra"):
        client = (
            pipeline_client(scheme) if request.param == "pipeline" else clients.default_client(scheme, name)
        )

    class Reader:
        def through(self, call):
            with mock.patch.object(buckets, "_connect", return_value=client):
                return call()

        def __getattr__(self, method):
            return lambda *args, **kwargs: self.through(lambda: getattr(files, method)(*args, **kwargs))

    return Reader()


def test_no_name_is_a_pattern(bucket, reader):
    names = ["a/x1.gz", "a/x[1].gz", "a/deep/*?.gz", "a/ü ñ+%20#.gz", "ab"]
    for name in names:
        files.write(f"{bucket}/{name}", pa.py_buffer(name.encode()))
    assert [reader.read(f"{bucket}/{name}").decode() for name in names] == names
    assert reader.stat(f"{bucket}/a/x[1].gz").size == 9

    files.delete([f"{bucket}/a/x[1].gz", f"{bucket}/never-there"])
    left = [f"{bucket}/{name}" for name in sorted(names) if name != "a/x[1].gz"]
    assert [info.path for info in reader.walk(bucket)] == left
    assert [info.path for info in reader.walk(f"{bucket}/a")] == left[:-1]
    assert [info.path for info in reader.walk(f"{bucket}/a", recursive=False)] == left[1:-1]


def test_what_is_missing(bucket, reader):
    files.write(f"{bucket}/folder/file", b"")
    assert reader.read(f"{bucket}/folder/file") == b""
    assert [reader.stat(path) for path in (bucket, f"{bucket}/folder", f"{bucket}/none")] == [None] * 3
    assert reader.walk(f"{bucket}/none") == []
    for attempt in (reader.open, reader.read):
        with pytest.raises(FileNotFoundError):
            attempt(f"{bucket}/none")


def test_a_missing_bucket_is_named(bucket):
    with pytest.raises(TurnmillError, match="There is no bucket"):
        files.write(f"{bucket}-typo/file", b"x")


def test_a_listing_agrees_with_stat_past_its_first_page(bucket):
    paths = [f"{bucket}/{number:04}" for number in range(1005)]
    for path in paths:
        files.write(path, b"x")
    listed = files.walk(bucket)
    assert [info.path for info in listed] == paths
    assert files.list_page(bucket, True, paths[1]) == (listed[2:1002], paths[1001])
    assert files.list_page(bucket, True, paths[1001]) == (listed[1002:], "")
    assert listed[-1] == files.stat(paths[-1])
    files.delete(paths)
    assert files.walk(bucket) == []


def test_seeks_and_reads_match_a_local_file(bucket):
    chance = random.Random(0)
    data = chance.randbytes(3 << 20)
    files.write(f"{bucket}/data", data)
    with files.open(f"{bucket}/data") as remote, io.BytesIO(data) as local:
        for _ in range(40):
            place, size = chance.randrange(len(data) + 1000), chance.choice([0, 1, 9000, 1 << 20, -1])
            assert remote.seek(place) == local.seek(place)
            assert (remote.read(size), remote.readline()) == (local.read(size), local.readline())
        assert remote.seek(-8, io.SEEK_END) == len(data) - 8


def test_a_seek_fetches_little_and_a_scan_makes_few_requests(bucket, monkeypatch):
    path, fetched = f"{bucket}/data", []
    files.write(path, bytes(24 << 20))
    service = buckets._connect(path)
    get = service.get
    monkeypatch.setattr(service, "get", lambda path, span: fetched.append(len(span)) or get(path, span))
    with files.open(path) as file:
        file.seek(1 << 20)
        file.read(100)
        assert fetched == [256 << 10]
        while file.read(1 << 16):
            pass
    assert len(fetched) <= 5


def test_parquet_is_read_in_place(bucket, reader):
    table, sink = pa.table({"n": range(100_000)}), pa.BufferOutputStream()
    pq.write_table(table, sink, row_group_size=10_000)
    files.write(f"{bucket}/t.parquet", sink.getvalue())
    with reader.open(f"{bucket}/t.parquet") as file:
        assert reader.through(lambda: pq.ParquetFile(file).read_row_group(7)) == table.slice(70_000, 10_000)


def test_a_name_with_two_slashes_is_listed_and_read(bucket):
    files.write(f"{bucket}/logs//a", b"x")
    assert [files.read(info.path) for info in files.walk(f"{bucket}/logs")] == [b"x"]


def test_a_large_file_appears_whole_or_not_at_all(bucket):
    data = random.Random(0).randbytes(9 << 20)  # past the size at which both clients upload in parts
    with files.writing(f"{bucket}/a") as file:
        file.write(data)
    with pytest.raises(ZeroDivisionError), files.writing(f"{bucket}/a") as file:
        file.write(b"half" * (1 // 0))
    assert files.read(f"{bucket}/a") == data


def test_an_object_replaced_in_mid_read_is_not_spliced(bucket):
    files.write(f"{bucket}/data", b"a" * (1 << 20))
    with files.open(f"{bucket}/data") as file:
        file.read(10)
        files.write(f"{bucket}/data", b"b" * (1 << 20))
        with pytest.raises(ShardError, match="replaced while it was being read"):
            file.read()


def test_a_conditional_write_replaces_only_the_version_that_it_names(bucket):
    path = f"{bucket}/lock"
    first = files.replace_version(path, b"1", "")
    second = files.replace_version(path, b"2", first)
    for stale in ("", first):
        with pytest.raises(VersionChanged):
            files.replace_version(path, b"3", stale)
    assert files.read_version(path) == (b"2", second)


HOLD = """
import sys, time
from turnmill.storage.lock import writer_lock
from turnmill.storage.files import Files

with writer_lock(sys.argv[1], Files()):
    print("holding", flush=True)
    time.sleep(600)
"""


def test_a_writer_is_respected_while_alive_and_replaced_at_once_when_killed(bucket, tune, capsys):
    tune(LEASE_SECONDS=1)
    with subprocess.Popen([sys.executable, "-c", HOLD, bucket], stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline() == b"holding\n"
            with pytest.raises(TurnmillError, match=f"process {writer.pid} on"), writer_lock(bucket, files):
                pass
        finally:
            writer.kill()
    with writer_lock(bucket, files):
        assert "Waiting" not in capsys.readouterr().err
    assert files.walk(bucket) == []
