"""Appending a PCollection of records to a dataset."""

import json

import apache_beam as beam
import pytest
from apache_beam.testing.util import assert_that, equal_to

from tests.building import (
    build,
    chat,
    message_records,
    read_pairs,
    read_rows,
    remove,
    snapshot,
    write_messages,
)
from turnmill.commit.verify import find_damage
from turnmill.config import Source
from turnmill.core.errors import TurnmillError, UsageError
from turnmill.dataset.folder import Store
from turnmill.sources.part_reader import PartReader
from turnmill.sources.records import RecordParts, hashed
from turnmill.transforms import (
    AccumulateEpisodes,
    ApplySteps,
    DedupeEpisodes,
    EpisodeRows,
    ReadConversations,
    WriteEpisodes,
    append_to,
)


def append(out, records, new=None, source=(), **settings):
    with append_to(out, **settings) as dataset, beam.Pipeline("FnApiRunner") as p:
        deduped = (
            p
            | beam.Create(records)
            | ReadConversations(dataset, name="tickets", **dict(source))
            | ApplySteps(dataset.config.steps)
            | AccumulateEpisodes()
            | DedupeEpisodes(dataset)
        )
        deduped | WriteEpisodes(dataset)
        if new is not None:
            assert_that(deduped | EpisodeRows() | beam.Map(lambda row: row["continuation"]), equal_to(new))
    return Store(str(out)).catalog()


def rows(conversation, turns, customer="ann"):
    return [
        {"conversation_id": conversation, "turn_id": turn, "customer": customer}
        | {"speaker": ("user", "assistant")[turn % 2], "text": f"{conversation}{turn}"}
        for turn in turns
    ]


def test_a_record_has_one_hash_in_every_form():
    forms = (
        {"a": 1, "b": "x"},
        {"b": "x", "a": 1},
        beam.Row(a=1, b="x"),
        json.dumps({"b": "x", "a": 1}).encode(),
        (b"a key from Kafka", b'{"a": 1, "b": "x"}'),
        (None, b'{"a": 1, "b": "x"}'),
    )
    assert len({hashed(each)[0] for each in forms}) == 1
    assert hashed({"a": 2, "b": "x"})[0] != hashed(forms[0])[0]


def test_each_record_is_read_once_however_the_ranges_change(out, tune):
    store, source = Store(str(out)), Source(path="tickets")
    reader, seen, read = PartReader({"tickets": source}, {"tickets": ()}, (), store.files), (), []
    records = [*map(hashed, message_records([chat(f"q{n}", "r") for n in range(60)]))]
    for stop, part_bytes in ((20, 900), (40, 700), (50, 10**6), (60, 1500)):
        tune(PART_BYTES=part_bytes)
        plan = RecordParts(reader, "tickets", "records", seen).planned_by(records[:5], 100 * stop)
        parts = [[each for each in records[:stop] if plan.part_of(each[0]) == n] for n in range(plan.parts)]
        results = [[*plan.read(n, part, {}, store)] for n, part in enumerate(parts)]
        seen = [each[0].hashes for each in results]
        read += [
            name for each in results for block in each[1:] for name in block.conversations["id"].to_pylist()
        ]
        assert sorted(read) == sorted(f"c{n}" for n in range(stop))


def test_records_are_masked_deduped_against_the_store_and_appended_once(logs, out):
    write_messages(logs / "a.jsonl", [chat("a", "b")])
    build([logs], out, steps=["mask"])
    tickets = message_records([chat("a", "b"), chat("help", "ask ann@example.com")])
    with pytest.raises(UsageError, match=r"steps \(were \[mask\], are none\)"):
        append(out, tickets)
    assert append(out, tickets, ["ask <EMAIL>"], steps=["mask"]).counts["duplicate"] == 1
    once = snapshot(out)
    assert read_pairs(out) == [("a", "b"), ("help", "ask <EMAIL>")]
    append(out, tickets[::-1], [], steps=["mask"])
    assert snapshot(out) == once


@pytest.mark.slow
def test_rows_grow_and_stay_removed_and_outlast_the_commands(tmp_path, logs, out):
    first, keep = [*rows("a", [0, 1]), *rows("b", [0, 1], "bob"), *rows("c", [1, 0])], {"keep": ["customer"]}
    append(out, first, source=keep)
    append(tmp_path / "backwards", first[::-1], source=keep)
    assert snapshot(out) == snapshot(tmp_path / "backwards")
    remove(out, where=["customer=bob"])
    append(out, [*first, *rows("a", [2]), *rows("b", [2], "bob"), *rows("d", [0, 1], "bob")], ["a2"], keep)
    expected = [("a0", "a1"), ("a0\na1", "a2"), ("c0", "c1")]
    assert sorted(read_pairs(out)) == expected

    write_messages(logs / "a.jsonl", [chat("x", "y")], customer="ann")
    build([logs], out)
    with pytest.raises(TurnmillError, match=r"would lose data.*'tickets'"):
        build([logs], out, overwrite=True)
    catalog = build([logs], out, rebuild=True)
    assert sorted(read_pairs(out)) == [*expected, ("x", "y")]
    assert {row.get("customer") for row in read_rows(out)} == {"ann", None}
    assert find_damage(Store(str(out)), catalog) == []
