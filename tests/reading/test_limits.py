import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.reading.support import blocks_of, chat, lines, read, refusal, source_of, write
from turnmill.core import limits
from turnmill.reading.problems import Reason


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("a.jsonl", b'{"text": "'),
        ("a.json", b'[{"text": "'),
        ("a.csv", b'question,answer\n"'),
        ("a.txt", b""),
    ],
)
def test_record_too_large(tmp_path, name, start):
    data = pa.compress(start + b"a" * (limits.MAX_RECORD_BYTES + 1), "zstd", asbytes=True)
    assert "larger than 32 MB" in refusal(write(tmp_path, name + ".zst", data))


def test_nesting_too_deep(tmp_path):
    assert "more than 500 levels" in refusal(write(tmp_path, "a.json", "[" * 100_000))


@pytest.mark.parametrize(("depth", "closed"), [(500, 500), (500, 0), (100_000, 100_000)])
def test_a_line_that_is_too_deep_is_rejected_whether_or_not_it_decodes(tmp_path, depth, closed):
    deep = '{"messages": [], "x": ' + '["]",' * depth + "0" + "]" * closed + "}\n"
    found = read(write(tmp_path, "a.jsonl", lines(chat("a"), chat("b")) + deep))
    assert found.reasons == [(3, Reason.TOO_DEEP)]


def test_too_many_values(tmp_path):
    crowded = lines(chat("a", x=[0] * limits.MAX_VALUES))
    assert read(write(tmp_path, "a.jsonl", crowded + lines(chat("b")))).reasons == [(1, "too many values")]
    assert "more than 2,000,000 values" in refusal(write(tmp_path, "a.json", crowded))


def test_repeated_parquet_values_come_in_bounded_blocks(tmp_path):
    table = pa.table({"question": ["a"] * 20_000 + ["b" * 20_000] * 1500, "answer": ["c"] * 21_500})
    pq.write_table(table, tmp_path / "a.parquet")
    blocks = list(blocks_of(source_of(tmp_path / "a.parquet")))
    assert sum(map(len, blocks)) == len(table)
    assert max(block.turns["text"].nbytes for block in blocks) <= limits.BLOCK_BYTES


def test_deepest_nesting_is_read(tmp_path):
    deep = "[" * (limits.MAX_NESTING - 1) + "]" * (limits.MAX_NESTING - 1)
    found = read(write(tmp_path, "a.jsonl", lines(chat("a", x=json.loads(deep)))), keep=["x"])
    assert found.field("x") == [[deep]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", lambda count: lines(chat(*["a"] * count))),
        ("a.csv", lambda count: "chat_id,speaker,text\n" + "1,Ana,a\n" * count),
    ],
)
def test_utterances_up_to_the_limit(tmp_path, name, content):
    (block,) = blocks_of(source_of(write(tmp_path, name, content(limits.MAX_UTTERANCES))))
    assert block.turns.num_rows == limits.MAX_UTTERANCES
    assert "more than 20,000 utterances" in refusal(write(tmp_path, name, content(limits.MAX_UTTERANCES + 1)))


def test_compression_bomb(tmp_path):
    text = lines(chat("a", "b")).encode() + b" " * (limits.EXPANSION_ALLOWANCE + limits.MB)
    data = pa.compress(text, "zstd", asbytes=True)
    assert "decompress it first" in refusal(write(tmp_path, "a.jsonl.zst", data))


@pytest.mark.slow
def test_hopeless_file_is_not_read_to_its_end(tmp_path):
    text = lines(chat("a", "b")) + "{x}\n" * (limits.MAX_HOPELESS_REJECTS + 1)
    assert "`max_rejected`" in refusal(write(tmp_path, "a.jsonl", text))


def test_reject_is_cut_short(tmp_path):
    found = read(write(tmp_path, "a.jsonl", lines(chat("a", "b")) + "é" * 50_000))
    assert found.rejects[0].record == "é" * limits.REJECT_CHARACTERS
