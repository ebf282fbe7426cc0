"""The writer's lock on disk, and the lease's rules against a bucket in memory."""

import itertools
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from turnmill.core.errors import TurnmillError
from turnmill.storage import lock
from turnmill.storage.files import Files, VersionChanged, Versioned
from turnmill.storage.lock import writer_lock

OUTPUT = "gs://bucket/out"
LOCK = "gs://bucket/out/store/lock"


class Bucket(Files):
    def __init__(self):
        self.objects = {}
        self._versions = itertools.count(1)
        self._guard = threading.Lock()

    def read_version(self, path):
        try:
            return self.objects[path]
        except KeyError:
            raise FileNotFoundError(path) from None

    def replace_version(self, path, data, version):
        with self._guard:
            if self.objects.get(path, Versioned(b"", "")).version != version:
                raise VersionChanged(path)
            self.objects[path] = Versioned(data, str(next(self._versions)))
            return self.objects[path].version

    def delete(self, paths):
        for path in paths:
            del self.objects[path]

    def claim_from_elsewhere(self):
        claim = msgspec.json.encode({"writer": "process 1 on another-host", "token": uuid.uuid4()})
        with self._guard:
            self.objects[LOCK] = Versioned(claim, str(next(self._versions)))


@pytest.fixture(autouse=True)
def quick_lease(tune):
    tune(HEARTBEAT_SECONDS=0.02, LEASE_SECONDS=0.2)


@pytest.fixture(params=["folder", "bucket"])
def place(request, tmp_path):
    return (str(tmp_path / "out"), Files()) if request.param == "folder" else (OUTPUT, Bucket())


def test_a_second_writer_is_refused_until_the_first_has_left(place):
    refused = pytest.raises(TurnmillError, match=r"Another run is writing to .*out \(process \d+ on ")
    with writer_lock(*place), refused, writer_lock(*place):
        pass
    with pytest.raises(KeyError), writer_lock(*place):
        raise KeyError
    with writer_lock(*place):
        pass


def test_racing_writers_never_overlap(place):
    inside, counts = [], []

    def write(_):
        try:
            with writer_lock(*place):
                inside.append(None)
                time.sleep(0.002)
                counts.append(len(inside))
                inside.pop()
        except TurnmillError:
            time.sleep(0.001)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(100)))
    assert set(counts) == {1}


def test_a_killed_writer_does_not_hold_a_folder(tmp_path):
    die = (
        "import os, sys; from turnmill.storage.files import Files\n"
        "from turnmill.storage.lock import writer_lock\n"
        "with writer_lock(sys.argv[1], Files()): os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", die, tmp_path]).returncode == -9
    assert (tmp_path / "store/lock").exists()
    with writer_lock(str(tmp_path), Files()):
        pass
    assert not (tmp_path / "store/lock").exists()


def test_an_output_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TurnmillError, match="Cannot write to"), writer_lock(str(tmp_path / "file"), Files()):
        pass


def test_a_silent_writer_elsewhere_is_waited_out(capsys):
    bucket = Bucket()
    bucket.claim_from_elsewhere()
    with writer_lock(OUTPUT, bucket):
        assert b"another-host" not in bucket.objects[LOCK].data
    assert "another-host" in capsys.readouterr().err
    assert bucket.objects == {}


def test_a_live_writer_elsewhere_keeps_its_lease(monkeypatch, tune):
    def on_another_machine(claim):
        raise FileNotFoundError

    monkeypatch.setattr(lock, "_has_died_here", on_another_machine)
    tune(LEASE_SECONDS=60)
    bucket = Bucket()
    refused = pytest.raises(TurnmillError, match="Another run")
    with writer_lock(OUTPUT, bucket), refused, writer_lock(OUTPUT, bucket):
        pass


def test_a_writer_that_loses_its_lease_stops_and_leaves_the_new_one():
    bucket = Bucket()

    def overtaken():
        with writer_lock(OUTPUT, bucket):
            bucket.claim_from_elsewhere()
            time.sleep(60)

    with pytest.raises(TurnmillError, match="lost its lock"):
        overtaken()
    assert b"another-host" in bucket.objects[LOCK].data


@pytest.mark.parametrize("failure", [VersionChanged(LOCK), TurnmillError("timed out")])
def test_a_renewal_whose_answer_is_lost_keeps_the_lease(failure):
    renewed = threading.Event()

    class Flaky(Bucket):
        def replace_version(self, path, data, version):
            version = super().replace_version(path, data, version)
            if version == "2":
                raise failure
            if version == "3":
                renewed.set()
            return version

    bucket = Flaky()
    with writer_lock(OUTPUT, bucket):
        assert renewed.wait(60)
    assert bucket.objects == {}


def test_someone_elses_file_is_never_taken_for_a_lock():
    bucket = Bucket()
    bucket.replace_version(LOCK, b"notes", "")
    with pytest.raises(TurnmillError, match="not Turnmill's lock"), writer_lock(OUTPUT, bucket):
        pass
    assert bucket.objects[LOCK].data == b"notes"
