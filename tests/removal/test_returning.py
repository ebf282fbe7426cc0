"""Removed text stays out, also where the logs or the config have changed since."""

import json

import pytest

from tests.building import build, chat, read_pairs, read_rejects, remove, write_messages
from tests.removal.searching import files_with
from turnmill.commit.verify import find_damage
from turnmill.core.errors import TurnmillError
from turnmill.dataset.folder import Store

pytestmark = pytest.mark.slow

CHATS = [chat("Who?", "Mia Wong"), chat("Open?", "Yes")]


def test_a_longer_version_stays_out_but_the_id_is_free(logs, out):
    write_messages(logs / "a.jsonl", CHATS)
    build([logs], out)
    remove(out, conversations=["c0"])
    write_messages(logs / "b.jsonl", [chat("Who?", "Mia Wong", "Sure?", "Quite")])
    write_messages(logs / "c.jsonl", [chat("Shut?", "No")])
    build([logs], out)
    assert read_pairs(out) == [("Open?", "Yes"), ("Shut?", "No")]
    assert files_with(out, "Mia Wong") == []


@pytest.mark.parametrize("masks", [([], [{"mask": ["email"]}]), ([{"mask": ["email"]}], [])])
def test_a_reject_stays_blank_under_another_mask(logs, out, masks):
    path = write_messages(logs / "a.jsonl", CHATS[1:])
    path.write_text(path.read_text() + '{"id": "x", "messages": ["Mia Wong, mia@example.com" oops\n')
    sources = [{"path": logs, "max_rejected": 0.9}]
    build(sources, out, steps=masks[0])
    remove(out, conversations=["x"])
    build(sources, out, steps=masks[1], overwrite=True)
    assert files_with(out, "Mia Wong") == []


def test_what_a_step_had_dropped_stays_out_without_the_step(logs, out):
    write_messages(logs / "a.jsonl", CHATS)
    build([logs], out, steps=[{"drop": {"matches": "Mia"}}])
    remove(out, conversations=["c0"])
    build([logs], out, overwrite=True)
    assert files_with(out, "Mia Wong") == []


def test_a_removed_log_may_age_out_after_a_rotation(logs, out):
    removed = write_messages(logs / "a.jsonl", CHATS[:1])
    write_messages(logs / "b.jsonl", CHATS[1:])
    build([logs], out)
    remove(out, shards=["a.jsonl"])
    rotated = removed.rename(logs / "a.jsonl.1")
    build([logs], out)
    rotated.unlink()
    build([logs], out, overwrite=True)
    assert read_pairs(out) == [("Open?", "Yes")]


def test_nothing_is_read_without_the_list_of_what_was_removed(logs, out):
    write_messages(logs / "a.jsonl", CHATS)
    build([logs], out)
    (out / remove(out, conversations=["c0"]).removals.hashes.path).unlink()
    for overwrite in (False, True):
        with pytest.raises(TurnmillError, match=r"keeps removed data out.*new output folder"):
            build([logs], out, overwrite=overwrite)


def write_rows_of(path, *rows):
    names = ("conversation_id", "turn", "text", "customer")
    lines = (dict(zip(names, row, strict=True), role=("user", "assistant")[row[1] % 2]) for row in rows)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.mark.parametrize("days", [[[0], [1, 2]], [[1, 2], [0]], [[0, 1, 2]]])
def test_one_row_that_names_a_removed_customer_keeps_its_conversation_out(logs, out, days, tune):
    tune(PART_BYTES=10)
    sources = [{"path": logs, "keep": ["customer"]}]
    first = [("a", 0, "Hi", "mia"), ("a", 1, "Hello", ""), ("b", 0, "Open?", "bob"), ("b", 1, "Yes", "")]
    write_rows_of(logs / "first.jsonl", *first)
    build(sources, out)
    remove(out, where=["customer=mia"])
    for day in [*days, [3]]:
        for turn in day:
            write_rows_of(logs / f"{turn}.jsonl", ("c", turn, f"Elm Road {turn}", "" if turn else "mia"))
        catalog = build(sources, out)
    assert (read_pairs(out), files_with(out, "Elm Road")) == ([("Open?", "Yes")], [])
    assert find_damage(Store(str(out)), catalog) == []


def test_later_rejects_of_a_removed_customer_are_not_quoted(logs, out):
    write_messages(logs / "a.jsonl", CHATS[:1], customer="mia")
    write_messages(logs / "b.jsonl", CHATS[1:] * 4, customer="bob")
    sources = [{"path": logs, "keep": ["customer"], "max_rejected": 1}]
    build(sources, out)
    remove(out, where=["customer=mia"])
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]
    with (logs / "b.jsonl").open("a") as file:
        for customer, note in (("mia", "rash"), ("bob", "receipt")):
            print(json.dumps({"note": note, "messages": image, "customer": customer}), file=file)
        print(json.dumps({"note": "rash " * 500, "messages": image, "customer": "mia"}), file=file)
        print('{"messages": ["rash", cut', file=file)
        file.write('{"customer": "mia", "messages": [{"role": "user", "content": "rash')
    build(sources, out)
    assert files_with(out, "rash") == []
    assert ["receipt" in each["record"] for each in read_rejects(out) if each["record"]] == [True]


@pytest.mark.parametrize("steps", [[], [{"replace": {"pattern": "Who", "with": "Which"}}]])
def test_it_stays_out_of_a_rotated_log_whose_ids_are_read_from_another_field(logs, out, steps):
    path = write_messages(logs / "a.jsonl", [*CHATS, CHATS[0]], order_no="t")
    build([logs], out, steps=steps)
    remove(out, conversations=["c0"])
    path.rename(logs / "a.jsonl.1")
    catalog = build([{"path": logs, "fields": {"id": "order_no"}}], out, overwrite=True)
    assert (catalog.counts["removed_before"], read_pairs(out)) == (
        1,
        [("Open?", "Yes"), ("Who?", "Mia Wong")],
    )


@pytest.mark.parametrize("has_set", [True, False])
@pytest.mark.parametrize("shard", ["1.jsonl", "2.jsonl"])
def test_a_protected_conversation_keeps_its_rows_in_other_shards(tmp_path, logs, out, shard, has_set):
    item = "A baker has twelve trays of buns and sells seven of them before noon"
    (bench := tmp_path / "bench.jsonl").write_text(json.dumps({"question": item}) + "\n")
    protect = [{"path": str(bench), "fields": {"text": "question"}}]
    chats = write_messages(tmp_path / "chats.jsonl", CHATS[1:])
    write_rows_of(logs / "1.jsonl", ("a", 0, "Hi", ""), ("a", 1, "Hello", ""))
    write_rows_of(logs / "2.jsonl", ("a", 2, item, ""), ("a", 3, "Five", ""))
    sources = [chats, logs]
    build(sources, out, protect=protect)
    away = bench.rename(bench if has_set else tmp_path / "away")
    remove(out, shards=[shard])
    expected = [("Open?", "Yes"), ("Hi", "Hello")][: 1 + (shard == "2.jsonl")]
    assert read_pairs(out) == (expected if has_set else expected[:1])
    away.rename(bench)
    build(sources, out, protect=protect, rebuild=True)
    assert read_pairs(out) == expected
