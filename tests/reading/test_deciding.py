"""One decision for each source, which neither its files nor the order of its records can change."""

import random
import re
from itertools import pairwise

import pytest

from tests.reading.support import Read, chat, lines, read, refusal, source_of, write
from turnmill.commit.preview import preview_source
from turnmill.config import Config, Reading, Source
from turnmill.reading import Span, find_shards, read_records, read_spans
from turnmill.reading.deciding import decided, decided_by_records
from turnmill.reading.detection.decision import Decision
from turnmill.storage.files import Files

SHAPES = [
    lambda q, a: chat(q, a),
    lambda q, a: chat(q, a, system="Be brief.", id=q),
    lambda q, a: chat(q, response=a),
    lambda q, a: {"messages": [{"sender": "Ana", "text": q}, {"sender": "Bo", "text": a}]},
    lambda q, a: {"messages": [{"type": "human", "content": q}, {"type": "ai", "content": a}]},
    lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    lambda q, a: {"turns": [{"text": q}, {"text": a}]},
    lambda q, a: {"turns": [{"who": "Ana", "text": q}, {"who": "Ana", "text": a}]},
    lambda q, a: {"dialogue": [q, a, q]},
    lambda q, a: {"dialogue": [f"Ana: {q}", f"Ana: {a}", f"Bo: {q}"]},
    lambda q, a: {"dialogue": [q, a], "speakers": ["Ana", "Ana"]},
    lambda q, a: {"dialogue": [["Ana", q], ["Bo", a]]},
    lambda q, a: {"dialogue": f"Ana: {q}\nBo: {a}"},
    lambda q, a: {"history": [[q, a]]},
    lambda q, a: {"question": q, "answer": a},
    lambda q, a: {"question": q, "answer": a, "reasoning": q},
    lambda q, a: {"instruction": q, "output": a},
    lambda q, a: {"instruction": q, "input": a, "output": a},
    lambda q, a: {"prompt": q, "chosen": a, "rejected": q},
    lambda q, a: {"session_id": re.sub(r"\D", "", q) or "s", "turn": 1, "question": q, "answer": a},
    lambda q, a: {"chat_id": q, "turn": 1, "speaker": "Ana", "text": a},
    lambda q, a: {"text": q},
    lambda q, a: {"text": f"Ana: {q}\nBo: {a}"},
    lambda q, a: {"text": f"{q} __eou__ {a} __eou__"},
    lambda q, a: {"text": q, "response": a},
]


def outcome(found):
    """All that episodes are made of, in no order."""
    kinds = [each["kind"] for each in found.conversations]
    turns = [[(each["role"], each["reasoning"], each["masked"]) for each in some] for some in found.turns]
    kinds += [0] * (len(turns) - len(kinds))
    return sorted(map(repr, zip(found.script, turns, kinds, strict=True))), len(found.rejects)


def commit_by_commit(folder):
    """Each file is read as an append would read it, with what the ones before it stored."""
    source, stored, blocks = source_of(folder), [], []
    for shard in find_shards(source, Files()):
        now = decided(source, [shard], Files(), (), stored)
        blocks += read_spans([Span(shard, 0, shard.size, 1)], now, (), Files())
        stored = [Reading.parse(each) for each in blocks[-1].ledger.readings]
    return Read.of(blocks)


@pytest.mark.parametrize("seed", range(25))
def test_resharding_and_order_of_arrival_change_nothing(tmp_path, seed):
    chance = random.Random(seed)
    shapes = chance.sample(SHAPES, chance.randint(2, 4))
    alone, records = [], []
    for number, shape in enumerate(shapes):
        some = [
            shape(f"Is kiln {number}.{n} free?", f"It is, at {n}.") for n in range(chance.choice([1, 3, 30]))
        ]
        alone += outcome(read(write(tmp_path / "alone", f"{number}.jsonl", lines(*some))))[0]
        records += some
    expected = sorted(alone), 0
    for attempt in range(3):
        folder, cuts = tmp_path / str(attempt), sorted(chance.choices(range(1, len(records)), k=attempt * 2))
        for number, (start, stop) in enumerate(pairwise([0, *dict.fromkeys(cuts), len(records)])):
            write(folder, f"{number}.jsonl", lines(*records[start:stop]))
        assert outcome(read(folder)) == outcome(commit_by_commit(folder)) == expected
        records = records[::-1] if attempt else chance.sample(records, len(records))
    source = decided_by_records(source_of("x"), records[:1], "x")
    assert outcome(Read.of(read_records(records, source, (), "x"))) == expected


def test_no_shape_changes_how_another_is_read():
    records = [shape(f"Is kiln {n} free?", "It is, at noon.") for n, shape in enumerate(SHAPES)]
    alone = sorted(outcome(Read.of(read_records([each], source_of("x"), (), "x")))[0][0] for each in records)
    for first in records:
        decided_source = decided_by_records(source_of("x"), [first], "x")
        found = Read.of(read_records(records, decided_source, (), "x"))
        assert outcome(found) == (alone, 0), first


@pytest.mark.parametrize("shape", SHAPES)
def test_shape_far_into_a_source_is_read_as_it_is_alone(tmp_path, shape):
    record = shape("Is the kiln free?", "It is, at noon.")
    found = read(write(tmp_path, "a.jsonl", lines(*[chat("a", "b")] * 201, record)))
    if "turn" in record:
        assert "source of its own" in found.rejects[0].detail
    else:
        assert found.script[201:] == read(write(tmp_path, "b.jsonl", lines(record))).script


def test_first_records_decide_whichever_files_they_are_in(tmp_path):
    header = "chat_id,timestamp,speaker,text\n"
    write(tmp_path, "a.csv", header + "1,02/01/2024,Ana,a\n1,01/02/2024,Bo,b\n")
    write(tmp_path, "b.csv", header + "2,13/01/2024,Ana,c\n")
    assert read(tmp_path).texts == [["a", "b"], ["c"]]


def test_prompt_that_quotes_a_talk_stays_a_statement(tmp_path):
    prompts = ["Why?", "How?", "User : Hi\nAgent : Hello\nUser : Go on from here."]
    assert read(write(tmp_path, "a.jsonl", lines(*prompts))).texts == [[each] for each in prompts]


def test_file_that_goes_against_the_decided_order_stops_the_run(tmp_path):
    header = "chat_id,index,timestamp,speaker,text\n"
    write(tmp_path, "a.csv", header + "".join(f"1,{n},{n},Ana,a\n" for n in range(300)))
    write(tmp_path, "b.csv", header + "2,0,20,Bo,second\n2,1,10,Ana,first\n")
    assert "`fields.order: timestamp`" in refusal(tmp_path)


def test_mixed_source_has_a_list_that_a_config_can_give(tmp_path):
    write(tmp_path, "a.jsonl", lines(*[{"gen.ai": chat("a", "b")}] * 300))
    write(tmp_path, "b.csv", "Q,A\nc,d\n")
    source = source_of(tmp_path)
    offered = preview_source(source, Config(sources=(source,), output="out"), Files()).source
    assert [each.as_typed() for each in offered.readings] == [
        {"layout": "turns", "fields": {"turns": r"gen\.ai.messages", "speaker": "role", "text": "content"}},
        {"layout": "pairs", "fields": {"context": "Q", "continuation": "A"}},
    ]
    assert read(tmp_path, readings=[each.as_typed() for each in offered.readings]) == read(tmp_path)
    own = [{"layout": "pairs", "fields": {"context": "A", "continuation": "Q"}}]
    assert read(tmp_path, readings=own).texts[-1] == ["d", "c"]


def test_stored_reading_is_applied_and_not_decided_again(tmp_path):
    source = source_of(write(tmp_path, "a.jsonl", lines({"chat": [["hi", "there"], ["bye", "now"]]})))
    stored = [
        Reading.parse({"layout": "turns", "fields": {"turns": "chat", "context": "1", "continuation": "2"}})
    ]
    (shard,) = find_shards(source, Files())
    now = decided(source, [shard], Files(), (), stored)
    assert now.decided == tuple(stored)
    found = Read.of(read_spans([Span(shard, 0, shard.size, 1)], now, (), Files()))
    assert found.texts == [["hi", "there", "bye", "now"]]
    assert Source.parse(now.model_dump(mode="json")) == source


@pytest.mark.parametrize("name", ["0.log", "nohup.out", "notes.txt", "output"])
@pytest.mark.parametrize(
    "text",
    ["Server started on port 80.\nDone.\n", "INFO\tstarted up fine now.\n" * 3, "2025-03-01 10:00:00 up\n"],
)
def test_stray_text_beside_records_gives_no_rows(tmp_path, name, text):
    write(tmp_path, "chats.jsonl", lines(chat("a", "b")))
    write(tmp_path, name, text)
    found = read(tmp_path)
    assert (found.texts, found.counts[f"left out: stray file {name}"]) == ([["a", "b"]], 1)


def test_output_of_a_program_that_comes_first_decides_nothing(tmp_path):
    write(tmp_path, "nohup.out", "Server started on port 80.\n")
    assert read(tmp_path).texts == []
    assert read(tmp_path / "nohup.out").texts == [["Server started on port 80."]]


def test_line_of_a_log_among_chats_is_a_reject(tmp_path):
    found = read(
        write(tmp_path, "a.jsonl", lines(*[{"message": "started"}] * 2, chat("a", "b"), chat("c", "d", id=1)))
    )
    assert (len(found.turns), found.reasons) == (2, [(1, "missing field"), (2, "missing field")])


def test_length_of_the_first_records_does_not_change_the_decision(tmp_path):
    long = [chat("a", "b " * 150_000)] * 10
    rows = [{"chat_id": 1, "turn": at, "speaker": "AB"[at], "text": "Hello."} for at in range(2)]
    assert read(write(tmp_path, "a.jsonl", lines(*long, *rows))).script[-1] == ["A: Hello.", "B: Hello."]
    instructed = chat("a", "b", instructions="Answer in a few words.")
    assert "instructions" in refusal(write(tmp_path, "b.jsonl", lines(*long, instructed)))


def test_later_part_of_a_file_is_read_by_the_decision_alone(tmp_path, monkeypatch):
    rows = [{"chat_id": 1, "turn": at, "speaker": "AB"[at % 2], "text": "Hello."} for at in range(4)]
    source = source_of(write(tmp_path, "a.jsonl", lines(*rows)))
    (shard,) = find_shards(source, Files())
    source = decided(source, [shard], Files())
    monkeypatch.delattr(Decision, "attempts")
    span = Span(shard, len(lines(*rows[:2])), shard.size, 3)
    assert Read.of(read_spans([span], source, (), Files())).script == [["A: Hello.", "B: Hello."]]
