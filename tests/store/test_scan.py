"""The scan gives results in order, reads only what it is asked for, and holds little at a time."""

import threading

import pyarrow as pa
import pytest

from tests.building import build, chat, remove, write_messages
from turnmill.dataset.folder import Store
from turnmill.dataset.scan import in_parallel, scan


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setattr(pa, "cpu_count", lambda: 2)


def test_results_come_in_order_although_the_work_overlaps():
    second_is_done = threading.Event()

    def work(number):
        if number == 1:
            second_is_done.set()
        assert second_is_done.wait(10)
        return number

    assert [*in_parallel(work, range(20), lambda _: 1)] == [*range(20)]


@pytest.mark.parametrize(("weight", "ahead"), [(1, 3), (1 << 30, 1)])
def test_few_items_are_begun_before_their_turn(weight, ahead):
    begun = []
    results = in_parallel(begun.append, range(100), lambda _: weight)
    next(results)
    results.close()
    assert len(begun) <= ahead
    assert not [each for each in threading.enumerate() if each.name.startswith("turnmill-scan")]


def test_a_failure_reaches_the_caller_after_the_results_before_it():
    results = in_parallel(lambda number: 6 // number, [3, 0, 2], lambda _: 1)
    assert next(results) == 2
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_blocks_have_the_columns_asked_for_and_the_ids_of_their_episodes(logs, out):
    write_messages(logs / "1.jsonl", [chat("a", "b"), chat("c", "d"), chat("e", "f")])
    build([logs], out, workers=1)
    remove(out, conversations=["c1"])
    store = Store(str(out))

    def texts(scanned):
        assert "digest" not in scanned.block.turns.column_names
        return dict(zip(scanned.ids, scanned.block.turns["text"].take(scanned.ends).to_pylist(), strict=True))

    assert [*scan(store, store.catalog(), texts, ["text"])] == [{0: "b", 2: "f"}]
    assert not [*scan(store, store.catalog(), texts, only=lambda record: record.split == "validation")]
