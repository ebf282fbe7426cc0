"""Seeded random files: the parsers against the standard library, and the Arrow paths against Python."""

import csv
import io
import json
import random
from unittest.mock import Mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.reading.support import chat, lines, read, write
from turnmill.core.errors import ShardError
from turnmill.reading import spans
from turnmill.reading.formats.batches import ArrowBatch
from turnmill.reading.formats.json_files import JsonBatch
from turnmill.reading.formats.json_scanner import Document, completed, split_member

PIECES = [
    "a",
    "é",
    "字",
    " ",
    "\n",
    "\t",
    ",",
    ";",
    ":",
    '"',
    "\\",
    "[",
    "]",
    "{",
    "}",
    "2024-05-01",
    "null",
    "42",
]
ODD = [
    None,
    "",
    " ",
    0,
    False,
    1.5,
    7.0,
    True,
    "2024-05-01",
    "function_call",
    "bad",
    "user",
    "Ana: Is it free?\nBo: It is.",
    '{"role": "assistant", "content": "a"}',
    [],
    {},
    ["a"],
    {"a": 1},
    [{"type": "image"}],
    [{"type": "text", "text": "a "}, {"type": "text", "text": "b"}],
    [{"type": "thinking", "text": "a"}],
    "tool",
    "note",
    "It is a whole sentence.",
    "[truncated]",
    "a.<|im_end|>\n",
    "System: a\nUser: b",
    "role='user' content='a'",
    {"train": False},
    {"name": "f", "arguments": {"a": 1}},
]
MESSAGE_KEYS = [
    "role",
    "content",
    "name",
    "weight",
    "loss",
    "tool_calls",
    "reasoning",
    "from",
    "sender",
    "ts",
    "private",
    "type",
    "refusal",
    "tool_call_id",
    "index",
    "variant",
    "attachments",
    "Weight",
    "text",
    "tag",
    "x",
]
RECORD_KEYS = [
    "id",
    "conversation_id",
    "system",
    "tools",
    "image",
    "input",
    "history",
    "tag",
    "x",
    "label",
    "context",
    "response",
    "session_id",
    "rating",
    "instructions",
    "description",
]


def text(chance):
    return "".join(chance.choices(PIECES, k=chance.randrange(6)))


def value(chance, depth=3):
    kind = chance.randrange(5 if depth else 3)
    if kind < 3:
        return [text(chance), chance.randrange(100), None][kind]
    items = [value(chance, depth - 1) for _ in range(chance.randrange(4))]
    return items if kind == 3 else {text(chance): item for item in items}


def pieces(data, chance):
    size = chance.choice([1, 2, 3, 7, 1000])
    return [data[start : start + size] for start in range(0, len(data), size)]


def dumped(given, chance):
    return json.dumps(given, indent=chance.choice([None, 1]), ensure_ascii=chance.random() < 0.5).encode()


def test_scanner_finds_what_json_finds():
    chance = random.Random(0)
    for _ in range(60):
        items = [value(chance) for _ in range(chance.randrange(5))]
        keyed = {text(chance): item for item in items}
        document = Document(pieces(dumped({"other": keyed, 'li"st': items, "keyed": keyed}, chance), chance))
        assert document.enter('li"st')
        assert [json.loads(item) for some in document.items() for item in some] == items
        document.leave(1)
        assert not document.peek()
        members = [
            split_member(item)
            for some in Document(pieces(dumped(keyed, chance), chance)).items()
            for item in some
        ]
        assert {key: json.loads(item) for key, item in members} == keyed
        wholes = Document(pieces(b" ".join(dumped([item], chance) for item in items), chance)).values()
        assert [json.loads(item)[0] for some in wholes for item in some] == items


def test_any_start_of_a_document_completes_to_its_first_items():
    chance = random.Random(1)
    for _ in range(300):
        items = [value(chance) for _ in range(5)]
        data = dumped(items, chance)
        whole = json.loads(completed(data[: chance.randint(1, len(data))]))[:-1]
        assert whole == items[: len(whole)]


@pytest.mark.usefixtures("tiny_batches")
@pytest.mark.parametrize("by_arrow", [True, False])
def test_tables_read_as_written(tmp_path, monkeypatch, by_arrow):
    if not by_arrow:
        monkeypatch.setattr("pyarrow.csv.read_csv", Mock(side_effect=pa.ArrowInvalid))
    chance = random.Random(2)
    for _ in range(15):
        rows = [[f"{n}{text(chance)}.", text(chance).strip()] for n in range(20)]
        out, starts = io.StringIO(), []
        style = {
            "delimiter": chance.choice(",;\t|"),
            "quoting": chance.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
        }
        writer = csv.writer(out, lineterminator=chance.choice(["\n", "\r\n"]), **style)
        for row in [["question", "answer"], *rows]:
            out.write("\n" * chance.randrange(2))
            starts.append(out.getvalue().count("\n") + 1)
            writer.writerow(row)
        found = read(write(tmp_path, "a.csv", out.getvalue()))
        assert (found.texts, [each["record"] for each in found.conversations]) == (rows, starts[1:])


def test_transcripts_read_as_written(tmp_path):
    chance = random.Random(3)
    unlabelled = ["Note: no", "at 10:30", "https://x.org", "- a list", "[link](x)", "It is this: a", ""]
    for style in ("{}: ", "[{}] ", "<{}> ", "**{}:** ", "[09:41] {}: ", "{}:\n"):
        conversations = [
            [
                (speaker, "\n".join(["Well.", *chance.choices(unlabelled, k=chance.randrange(3))]).strip())
                for speaker in ["Ana", "Guest_2", *chance.choices(["Ana", "Émile"], k=4)]
            ]
            for _ in range(10)
        ]
        texts = (
            "\n".join(style.format(speaker) + said for speaker, said in turns) for turns in conversations
        )
        found = read(write(tmp_path, "a.jsonl", lines(*({"dialogue": each} for each in texts))))
        assert found.script == [[f"{speaker}: {said}" for speaker, said in turns] for turns in conversations]


def regular_record(layout, chance):
    said = [text(chance) + "." for _ in range(chance.randint(1, 3))]
    arguments = chance.choice([json.dumps({"b": said[0], "a": 1.0}), said[0], ""])
    call = {"id": str(chance.random()), "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {
        "messages": chat(*said, id=text(chance)),
        "messages with more": chat(*said, id=1, tag="t", x=[{"y": chance.random()}]),
        "weighted": {
            "tag": 0.5,
            "messages": [
                {"role": "user", "content": each, "weight": chance.choice([0.0, 0.5])} for each in said
            ],
        },
        "parts": chat(*([{"type": "text", "text": "a" + each}] * chance.randint(1, 2) for each in said)),
        "calls": {
            "tools": [{"name": "f", "parameters": dict(chance.sample([("a", 1), ("b", 2)], 2))}],
            "messages": [
                {
                    "role": "assistant",
                    "content": chance.choice([None, said[0]]),
                    "tool_calls": [call] * len(said),
                },
                {"role": "tool", "content": said[-1], "tool_call_id": call["id"]},
            ],
        },
        "timed": {"messages": [{"role": "user", "content": each, "ts": at} for at, each in enumerate(said)]},
        "speakerless": {"turns": [{"text": each} for each in said]},
        "parallel": {"dialogue": said, "speakers": [chance.choice(["user", "Bo", " "]) for _ in said]},
        "pairs": {"instruction": said[0], "input": text(chance), "output": said[-1], "system": text(chance)},
        "text": {"id": 1, "text": said[0]},
        "rows": {
            "chat_id": chance.randrange(3),
            "turn": chance.randrange(9),
            "role": "user",
            "content": text(chance),
            "tag": 1.5,
        },
    }[layout]


def disturb(record, chance):
    lists = [each for each in record.values() if isinstance(each, list) and isinstance(each[0], dict)]
    if lists and chance.random() < 0.6:
        chance.choice(lists[0])[chance.choice(MESSAGE_KEYS)] = chance.choice(ODD)
    else:
        record[chance.choice([*record, *RECORD_KEYS, "weight", "name"])] = chance.choice(ODD)


def outcome(path, settings):
    try:
        return read(path, **settings)
    except ShardError as error:
        return error.problem


@pytest.mark.parametrize(
    "layout",
    [
        "messages",
        "messages with more",
        "weighted",
        "timed",
        "parts",
        "calls",
        "speakerless",
        "parallel",
        "pairs",
        "text",
        "rows",
    ],
)
def test_arrow_gives_what_python_gives(tmp_path, monkeypatch, layout):
    chance, by_arrow = random.Random(layout), []
    for read_by_arrow in (spans.read_columns, spans.rows_of_columns):
        monkeypatch.setattr(spans, read_by_arrow.__name__, noting(read_by_arrow, by_arrow))
    for attempt in range(30):
        records = [regular_record(layout, chance) for _ in range(5)]
        if attempt:
            disturb(chance.choice(records), chance)
        paths = [write(tmp_path, "a.jsonl", lines(*records))]
        if attempt % 3 == 0 and (table := as_table(records)):
            pq.write_table(table, tmp_path / "a.parquet")
            paths.append(tmp_path / "a.parquet")
        settings = chance.choice([{}, {"keep": ["tag"]}, {"roles": {"first": "user", "second": "assistant"}}])
        for path in paths:
            with_arrow = outcome(path, settings)
            # Or the two would agree only because Python read both.
            assert attempt or (layout, path.suffix) == ("calls", ".parquet") or by_arrow.pop() is not None
            with monkeypatch.context() as patch:
                for batch in (JsonBatch, ArrowBatch):
                    patch.setattr(batch, "columns", lambda *_: None)
                assert outcome(path, settings) == with_arrow, (path.name, records)
    assert len(by_arrow) > 5


@pytest.mark.parametrize("layout", ["messages", "rows"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_an_irregular_record_sends_only_its_piece_to_python(tmp_path, monkeypatch, tune, layout, name):
    chance, by_arrow = random.Random(layout), []
    for read_by_arrow in (spans.read_columns, spans.rows_of_columns):
        monkeypatch.setattr(spans, read_by_arrow.__name__, noting(read_by_arrow, by_arrow))
    for _ in range(10):
        records = [regular_record(layout, chance) for _ in range(40)]
        disturb(chance.choice(records), chance)
        records.insert(chance.randrange(40), 7)
        path = write(tmp_path, name, lines(*records) if name == "a.jsonl" else json.dumps(records, indent=1))
        tune(RETRIED_JSON_BYTES=1 << 20)
        by_arrow.clear()
        whole = outcome(path, {})
        assert not by_arrow
        tune(RETRIED_JSON_BYTES=400)
        assert outcome(path, {}) == whole
        assert len(by_arrow) > 2 or isinstance(whole, str)  # a stop comes before any piece is read


def test_arrow_and_python_agree_on_where_results_go(tmp_path, monkeypatch):
    chance, path = random.Random(4), tmp_path / "a.jsonl"
    calls = [{"id": each, "function": {"name": "f", "arguments": "{}"}} for each in "ab"]
    messages = [
        {"role": "user", "content": "Well?"},
        *({"role": "assistant", "tool_calls": some} for some in (calls[:1], calls[1:], calls)),
        *({"role": "tool", "content": each, "tool_call_id": each} for each in "ab"),
    ]
    for _ in range(40):
        path.write_text(lines(*({"messages": [messages[0], *chance.choices(messages, k=3)]} for _ in "12")))
        with monkeypatch.context() as patch:
            with_arrow = read(path)
            patch.setattr(JsonBatch, "columns", lambda *_: None)
            assert read(path) == with_arrow


def noting(function, results):
    return lambda *given: results.append(function(*given)) or results[-1]


def as_table(records):
    try:
        table = pa.Table.from_struct_array(pa.array(records))
        pq.write_table(table, io.BytesIO())
    except pa.ArrowException:
        return None
    return table
