"""Files as people save them, damaged ones, and spans of them."""

import bz2
import gzip
import json
import lzma
from collections import namedtuple
from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.reading.support import Read, blocks_of, chat, lines, read, refusal, source_of, write
from turnmill.reading import Span, find_shards, open_shard, read_records, read_spans
from turnmill.reading.problems import Reason
from turnmill.storage.files import Files

RECORDS = [chat(f"Café {n}?", f"Reply {n}", id=f"c{n}") for n in range(40)]
TEXTS = [[f"Café {n}?", f"Reply {n}"] for n in range(40)]
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
TABLE = 'ticket_id,turn,speaker,text\n7,1,customer,"Café, or ""tea""?"\n7,2,agent,"NA\n42"\n'
SCRIPT = [['customer/user: Café, or "tea"?', "agent/assistant: NA\n42"]]


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_compressed_file_is_read_whole_or_refused(tmp_path, extension):
    data = COMPRESSORS[extension](lines(*RECORDS).encode())
    assert read(write(tmp_path, f"a.jsonl.{extension}", data + data)).texts == TEXTS * 2
    assert read(write(tmp_path, "unnamed", data)).texts == TEXTS
    assert "damaged or truncated" in refusal(write(tmp_path, f"b.jsonl.{extension}", data[:-9]))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\n \n"])
def test_json_lines_with_a_bom_and_any_line_end(tmp_path, line_end):
    text = "\ufeff" + lines(*RECORDS).rstrip().replace("\n", line_end)
    assert read(write(tmp_path, "a.JSONL", text)).texts == TEXTS


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r").rstrip(),
        'Ticket ID ;TURN;Speaker;Text\n7;1;customer;"Café, or ""tea""?"\n\n;;;\n7;2;agent;"NA\n42"\n',
        'ticket_id\tturn\tspeaker\ttext\n7\t1\tcustomer\t"Café, or ""tea""?"\n7\t2\tagent\t"NA\n42"\n',
        'ticket_id, turn, speaker, text\n7, 1, customer, "Café, or ""tea""?" \n7, 2, agent, "NA\n42"\n',
        'ticket_id,turn,speaker,text,\n7,1,customer,"Café, or ""tea""?"\n7,2,agent,"NA\n42",,\n',
        "Conversation\n\nExported,2024-03-14\n" + TABLE,
        "Who,,,What\n" + TABLE,
        "sep=,\n" + TABLE,
        "```csv\n" + TABLE + "```\n",
        TABLE.replace("7,2", "ticket_id,turn,speaker,text\n7,2"),
    ],
)
def test_table_as_people_save_it(tmp_path, text):
    found = read(write(tmp_path, "log.csv", text))
    assert (found.script, found.counts["records"]) == (SCRIPT, 2)


def test_tabbed_file_keeps_literal_quotes(tmp_path):
    rows = [['"Stop", she said', 'A 5" disk'], ['"Open', "and on"], ['"Whole"', 'x"']]
    text = "question\tanswer\n" + "".join("\t".join(row) + "\n" for row in rows)
    assert read(write(tmp_path, "a.tsv", text)).texts == rows


def test_bad_row_costs_no_other(tmp_path):
    text = (
        'question,answer\n"é\né",b\nc,d,e\n"f,g\nh,i\nj\n"k, l",m\n'.encode() + b"\xff,n\n" + "é,é\n".encode()
    )
    found = read(write(tmp_path, "a.csv", text))
    assert found.texts == [["é\né", "b"], ["h", "i"], ["k, l", "m"], ["é", "é"]]
    assert found.reasons == [
        (4, Reason.BAD_ROW),
        (5, Reason.BAD_ROW),
        (7, Reason.BAD_ROW),
        (9, Reason.NOT_UTF8),
    ]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", TABLE), ("a.jsonl", lines(*RECORDS)), ("a.txt", "Café\n")]
)
def test_other_encoding_needs_its_setting(tmp_path, encoding, name, text):
    path = write(tmp_path, name, text.encode(encoding))
    assert "`encoding" in refusal(path)
    assert read(path, encoding=encoding) == read(write(tmp_path / "clean", name, text))


@pytest.mark.parametrize("at", [0, 20])
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"messages": [{"role": "user", "content": "cut', Reason.NOT_JSON),
        (b'{"messages": [', Reason.NOT_JSON),
        (b"{", Reason.NOT_JSON),
        (b"[", Reason.NOT_JSON),
        (b'{"messages": []} {"messages": []}', Reason.NOT_JSON),
        (b'{"messages": [{"role": "user", "content": "\xff"}]}', Reason.NOT_UTF8),
        (b'{"messages": [], "other": "\xff"}', Reason.NOT_UTF8),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', Reason.SURROGATE),
        (b'{"messages": [{"role": "user", "content": {"a": 1}}]}', Reason.WRONG_TYPE),
        (b'{"messages": [null]}', Reason.WRONG_TYPE),
        (b'{"messages": "hello"}', Reason.WRONG_TYPE),
        (b'{"messages": [{"role": "user", "words": "hello"}]}', Reason.MISSING_FIELD),
        (b'{"id": 5}', Reason.MISSING_FIELD),
        (b"null", Reason.MISSING_FIELD),
        (b"[1, 2]", Reason.MISSING_FIELD),
        (b'{"messages": [], "x": ' + b"[" * 600 + b"]" * 600 + b"}", Reason.TOO_DEEP),
    ],
    ids=lambda value: str(value)[:50],
)
def test_bad_line_costs_no_other(tmp_path, line, reason, at):
    data = lines(*RECORDS[:at]).encode() + line + b"\n" + lines(*RECORDS[at:]).encode()
    found = read(write(tmp_path, "a.jsonl", data))
    assert (found.texts, found.reasons) == (TEXTS, [(at + 1, reason)])
    assert found.rejects[0].record == line.decode(errors="backslashreplace")


def test_bad_text_in_an_array_costs_only_its_record(tmp_path):
    text = json.dumps([chat("a", "\ud800"), *RECORDS])
    found = read(write(tmp_path, "a.json", text))
    assert (found.texts, found.reasons) == (TEXTS, [(1, Reason.SURROGATE)])


def test_keys_and_types_may_differ_between_records(tmp_path):
    text = lines(
        chat("a", "b", id="x", score=1),
        chat("2024-05-01", 42, id=7.0, score=float("nan")),
        {"conversations": [{"from": "human", "value": "c"}], "score": {"a": [1]}},
        {"question": "d", "answer": "e"},
    )
    found = read(write(tmp_path, "a.jsonl", text), keep=["score"])
    assert found.texts == [["a", "b"], ["2024-05-01", "42"], ["c"], ["d", "e"]]
    assert [each["id"] for each in found.conversations] == ["x", "7", None, None]
    assert [values[0] for values in found.field("score")] == ["1", None, '{"a":[1]}', None]


@pytest.mark.parametrize("copies", [1, 100])
@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-1],
        lambda text: text[:-30],
        lambda text: text[:-1] + "}",
        lambda text: text + "[]",
        lambda text: "} {".join(text.rsplit("}, {", 1)),
    ],
)
def test_broken_array_is_refused(tmp_path, damage, copies):
    assert "not valid JSON" in refusal(write(tmp_path, "a.json", damage(json.dumps(RECORDS * copies))))


def test_second_list_of_records_is_noticed_however_far_in(tmp_path):
    path = write(tmp_path, "a.json", {"train": RECORDS * 100, "valid": RECORDS})
    assert "fields.records" in refusal(path)
    assert read(path, fields={"records": "valid"}).texts == TEXTS


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("a.jsonl", lambda text: lines(chat(text, "b"), chat(text, "b"))),
        ("a.log", lambda text: lines(chat(text, "b"), chat(text, "b"))),
        ("a.json", lambda text: [chat(text, "b"), chat(text, "b")]),
        ("a.json", lambda text: {"d1": chat(text, "b"), "d2": chat(text, "b")}),
        ("a.json", lambda text: {"data": [chat(text, "b"), chat(text, "b")]}),
        ("a.csv", lambda text: "question,answer\n" + f'"{text}",b\n' * 2),
    ],
)
def test_first_record_may_be_longer_than_the_head(tmp_path, name, written):
    text = "é, [so]\n" * 50_000 + "on"
    assert read(write(tmp_path, name, written(text))).texts == [[text, "b"]] * 2


def test_keyed_object_gives_ids(tmp_path):
    keyed = {f"dlg-{n}": RECORDS[n % 40]["messages"] for n in range(4000)}
    assert [each["id"] for each in read(write(tmp_path, "a.json", keyed)).conversations] == list(keyed)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.zip", b"PK\x03\x04...", "Unpack it"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.parquet", b"PAR1\x15\x04", "damaged or truncated Parquet"),
        ("a.json", b"// chats\n[\n]", "no comments"),
        ("a.json", b'[\n{"a": 1,}]', "line 2, a comma follows"),
    ],
)
def test_unreadable_file_says_what_it_is(tmp_path, name, content, words):
    assert words in refusal(write(tmp_path, name, content))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", ""),
        ("a.json", " []\n"),
        ("a.csv", "id,speaker,text\n"),
        ("a.txt", "\n"),
        ("a.gz", gzip.compress(b"", mtime=0)),
    ],
)
def test_empty_file_gives_nothing(tmp_path, name, content):
    assert read(write(tmp_path, name, content)).counts["records"] == 0


def test_spans_of_lines_add_up_to_the_file(tmp_path):
    data = ("\ufeff" + lines(*RECORDS[:20]) + "\nbroken\n" + lines(*RECORDS[20:])).encode()
    source = source_of(write(tmp_path, "a.log", data))
    (shard,) = find_shards(source, Files())
    cuts = [0, *(data.index(b"\n", at) + 1 for at in (10, 1500, 3000)), len(data)]
    spans = [Span(shard, start, stop, data.count(b"\n", 0, start) + 1) for start, stop in pairwise(cuts)]
    assert open_shard(shard, source, Files()).splitting == "lines"
    blocks = [block for span in spans for block in read_spans([span], source, (), Files())]
    assert Read.of(blocks) == Read.of(blocks_of(source))


def test_spans_of_parquet_add_up_to_the_file(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet", row_group_size=7)
    source = source_of(tmp_path / "a.parquet")
    (shard,) = find_shards(source, Files())
    spans = [Span(shard, start, min(start + 900, shard.size), 1) for start in range(0, shard.size, 900)]
    found = Read.of(block for span in spans for block in read_spans([span], source, (), Files()))
    assert open_shard(shard, source, Files()).splitting == "row_groups"
    assert (found.texts, [each["record"] for each in found.conversations]) == (TEXTS, list(range(1, 41)))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", lines(RECORDS[0]), "lines"),
        ("a.jsonl", lines(RECORDS[0]) + '{"mess', "lines"),
        ("a.jsonl", lines({"chat_id": 1, "turn": 1, "role": "user", "text": "a"}), "lines"),
        ("a.jsonl", lines({"chat_id": 1, "role": "user", "text": "a"}), "whole"),
        ("a.jsonl", lines(*RECORDS).replace("\n", "\r"), "whole"),
        ("a.jsonl", gzip.compress(lines(*RECORDS).encode()), "whole"),
        ("a.jsonl", json.dumps(RECORDS), "whole"),
        ("a.csv", TABLE, "appended"),
    ],
    ids=lambda value: str(value)[:12] if isinstance(value, str) else "gzip",
)
def test_splitting(tmp_path, name, content, expected):
    source = source_of(write(tmp_path, name, content))
    assert open_shard(find_shards(source, Files())[0], source, Files()).splitting == expected


def test_small_files_share_a_block_and_keep_their_names(tmp_path):
    for n, record in enumerate(RECORDS):
        write(tmp_path, f"{n:02}.jsonl", "\n" + lines(record) + "{\n" * (n == 5))
    write(tmp_path, "20.csv", "question,answer\nq,a\n")
    (block,) = blocks_of(source_of(tmp_path))
    found = Read.of([block])
    assert found.texts == [*TEXTS[:20], ["q", "a"], *TEXTS[20:]]
    assert [(each["shard"], each["record"]) for each in found.conversations[19:22]] == [
        ("19.jsonl", 2), ("20.csv", 2), ("20.jsonl", 2),
    ]  # fmt: skip
    assert [(reject.shard, reject.line) for reject in found.rejects] == [("05.jsonl", 3)]


def test_python_values():
    Message = namedtuple("Message", "role content")
    given = [
        {"messages": (Message("user", "a"),)},
        json.dumps(chat("b")),
        json.dumps(chat("c")).encode(),
        chat("\ud800"),
    ]
    found = Read.of(read_records(given, source_of("x"), (), "mine"))
    assert (found.texts, found.reasons) == ([["a"], ["b"], ["c"]], [(4, Reason.SURROGATE)])


def test_stray_line_in_parlai_text_costs_only_its_conversation(tmp_path):
    found = read(write(tmp_path, "a.txt", "1 a\tb\n2 c\td\n1 e\tf\nstray\n1 g\th\n"))
    assert (found.texts, found.reasons) == ([["a", "b", "c", "d"], ["g", "h"]], [(3, "missing field")])
