"""A launch meets an earlier job whose launcher has gone, just as that job commits."""

from contextlib import suppress

import pytest

from tests.building import build, chat, write_messages
from turnmill.commit.transaction import Transaction
from turnmill.commit.verify import find_damage
from turnmill.core.errors import TurnmillError
from turnmill.dataset.folder import CATALOG, CATALOG_COPY, Store
from turnmill.storage import buckets
from turnmill.storage.files import Files

pytestmark = pytest.mark.services


def stall_at_the_commit(monkeypatch, *args, **kwargs):
    """Run a job until it has passed every check, and return the write that it was about to make."""
    put, pending = buckets.write, []

    def stalling(path, *rest):
        if not path.endswith(CATALOG) or path.endswith(CATALOG_COPY):
            return put(path, *rest)
        pending.extend([path, *rest])
        raise TurnmillError("stalled")

    with monkeypatch.context() as patch:
        patch.setattr(buckets, "write", stalling)
        patch.setattr(Transaction, "abandon", lambda *_: None)
        with pytest.raises(TurnmillError, match="stalled"):
            build(*args, **kwargs)

    def finish():
        with suppress(TurnmillError):
            put(*pending)

    return finish


def whole_dataset(output):
    store = Store(output, Files())
    assert find_damage(store, store.catalog()) == []
    return store.catalog()


@pytest.fixture
def logs(tmp_path):
    return write_messages(tmp_path / "logs/a.jsonl", [chat("a", "b")]).parent


def test_a_stalled_job_cannot_undo_a_later_commit(bucket, logs, monkeypatch):
    finish = stall_at_the_commit(monkeypatch, [logs], bucket)
    write_messages(logs / "b.jsonl", [chat("c", "d")])
    build([logs], bucket)
    finish()
    assert whole_dataset(bucket).episodes("train") == 2


def test_a_job_that_commits_during_the_next_launch_keeps_its_files(bucket, logs, monkeypatch):
    build([logs], bucket)  # a first commit would simply be restored from its copy
    write_messages(logs / "a2.jsonl", [chat("e", "f")])
    finish, begin = stall_at_the_commit(monkeypatch, [logs], bucket), Transaction.begin
    write_messages(logs / "b.jsonl", [chat("c", "d")])
    with monkeypatch.context() as patch:
        patch.setattr(Transaction, "begin", lambda *args: (finish(), begin(*args))[1])
        with pytest.raises(TurnmillError, match="Another run has written"):
            build([logs], bucket)
    assert whole_dataset(bucket).episodes("train") == 2
    assert build([logs], bucket).episodes("train") == 3


def test_a_launch_with_nothing_new_fences_the_job_whose_files_it_clears(new_bucket, logs, monkeypatch):
    bucket = new_bucket("gs")
    first = build([logs], bucket)
    finish = stall_at_the_commit(monkeypatch, [logs], bucket, batches={"size": 2})
    build([logs], bucket)
    finish()
    assert whole_dataset(bucket) == first
