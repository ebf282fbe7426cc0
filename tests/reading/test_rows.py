import csv
import io
import random
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.reading.support import lines, read, refusal, write
from turnmill.reading.layouts.order import parse_order
from turnmill.reading.problems import Reason

MOMENT = datetime(2024, 3, 4, 15, 6, tzinfo=UTC)


def table(*rows, header=("chat_id", "timestamp", "speaker", "text")):
    out = io.StringIO()
    csv.writer(out).writerows([header, *rows])
    return out.getvalue()


def orders(texts, day_first=True):
    whole, fraction, is_read = parse_order(pa.array(texts, pa.string()), day_first)
    return [(int(w), float(f)) if ok else None for w, f, ok in zip(whole, fraction, is_read, strict=True)]


def test_spellings_of_one_time():
    spellings = [
        "2024-03-04T15:06:00Z",
        "2024-03-04 15:06",
        "2024-03-04 16:06:00+01:00",
        "2024-03-04T15:06:00.000000000",
        "2024/3/4 15:06:00",
        "04/03/2024 15:06",
        "4.3.24, 15:06",
        "04-03-2024 3:06 PM",
        "4 Mar 2024 15:06:00",
        "March 4, 2024 3:06pm",
        "Mon Mar 04 15:06:00 +0000 2024",
        "2024-03-04 10:06 EST",
        "2024-03-04 15:06:00 UTC",
        "Mon Mar 04 2024 16:06:00 GMT+0100 (Central European Time)",
        "20240304T150600Z",
        "1709564760",
    ]
    expected = (int(MOMENT.timestamp()), 0.0)
    assert orders(spellings) == [expected] * len(spellings)
    assert orders(["3/4/2024 15:06"], day_first=False) == [expected]


def test_numbers_and_clocks():
    texts = ["10", "-1.25", "2,5", "1e3", "1234567890123456789", "1:02:03,5", "59:58"]
    assert orders(texts) == [
        (10, 0),
        (-2, 0.75),
        (2, 0.5),
        (1000, 0),
        (1234567890123456789, 0),
        (3723, 0.5),
        (3598, 0),
    ]


def test_what_is_no_order_costs_no_other():
    texts = [
        None,
        "NA",
        "May",
        "t1",
        "1,234",
        "2024-02-30",
        "01/13/2024",
        "2024-03-04 10:06 XYZ",
        "9" * 19,
        "nan",
    ]
    assert orders([*texts, "7", "1970-01-02"]) == [None] * len(texts) + [(7, 0), (86400, 0)]


def test_day_or_month_first_is_shown_or_asked_for(tmp_path):
    rows = [(1, "02/01/2024 10:00", "Ana", "a"), (1, "01/02/2024 10:00", "Bo", "b")]
    path = write(tmp_path, "a.csv", table(*rows))
    assert "`dates: day_first`" in refusal(path)
    assert read(path, dates="day_first").texts == [["a", "b"]]
    assert read(path, dates="month_first").texts == [["b", "a"]]
    shown = table(*rows, *[(2, "01/01/2024", "Bo", "c" * 50)] * 5000, (2, "01/13/2024", "Bo", "c"))
    assert read(write(tmp_path, "b.csv", shown)).texts[0] == ["b", "a"]


def test_rows_that_cannot_be_placed(tmp_path):
    rows = [
        (1, 1, "Ana", "a"),
        ("", "", "", " "),
        ("", 2, "Bo", "b"),
        (1, "soon", "Bo", "c"),
        (1, "", "Bo", "d"),
        (1, "", "Bo", "\xa0"),
    ]
    found = read(write(tmp_path, "a.csv", table(*rows)))
    assert (found.texts, found.counts["empty_rows"]) == ([["a"]], 1)
    assert found.reasons == [(4, Reason.MISSING_FIELD), (5, Reason.BAD_ORDER), (6, Reason.MISSING_FIELD)]


def test_a_row_hashes_the_same_in_every_format(tmp_path):
    row = {"chat_id": 7, "timestamp": MOMENT, "speaker": "Ana", "text": "Hi", "note": None}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    write(tmp_path, "b.jsonl", lines(row | {"timestamp": MOMENT.isoformat(), "chat_id": 7.0, "tags": None}))
    write(tmp_path, "c.csv", "Text,Speaker,Timestamp,Chat ID\nHi,Ana,4 Mar 2024 15:06,7\n")
    write(tmp_path, "d.csv", "text,speaker,timestamp,chat_id,note\nHi,Ana,4 Mar 2024 15:06,7,x\n")
    *same, other = [(row["identity"], row["row_digest"]) for row in read(tmp_path).rows]
    # Pinned, because later commits compare their rows with stored ones.
    assert same == [(4447614356154189944, 11782295117714787028)] * 3
    assert other[0] == same[0][0]
    assert other[1] != same[0][1]


def test_id_of_several_fields(tmp_path):
    text = "a,b,turn,speaker,text\nx/y,z,1,Ana,one\nx,y/z,1,Ana,two\n"
    found = read(write(tmp_path, "a.csv", text), fields={"id": ["a", "b"]})
    assert (found.texts, {row["id"] for row in found.rows}) == ([["one"], ["two"]], {"x/y/z"})


@pytest.mark.parametrize("order", [None, []])
def test_empty_id_makes_each_file_a_conversation(tmp_path, order):
    for name in "ab":
        write(tmp_path, f"{name}.csv", f"turn,speaker,text\n2,Bo,{name}2\n1,Ana,{name}1\n")
    expected = [["a1", "a2"], ["b1", "b2"]] if order is None else [["a2", "a1"], ["b2", "b1"]]
    assert read(tmp_path, fields={"id": [], "order": order}).texts == expected


@pytest.mark.usefixtures("tiny_batches")
@pytest.mark.parametrize("remembered", [0, 10**9])
def test_rows_without_an_order_group_in_file_order(tmp_path, tune, remembered):
    tune(REMEMBERED_ROW_BYTES=remembered)
    chance = random.Random(1)
    rows = [(n // 10 + chance.choice([0, 0, 1, 5]), "Ana", f"text {n}") for n in range(300)]
    expected = {}
    for key, _, text in rows:
        expected.setdefault(key, []).append(text)
    found = read(write(tmp_path, "a.csv", table(*rows, header=("chat_id", "speaker", "text"))))
    assert found.texts == list(expected.values())


def test_conversation_with_an_image_goes_as_a_whole(tmp_path):
    contents = [(1, "Look"), (2, "Hello"), (1, [{"type": "image"}]), (1, "A cat")]
    text = lines(*({"chat_id": key, "role": "user", "content": content} for key, content in contents))
    found = read(write(tmp_path, "a.jsonl", text))
    assert (found.texts, found.counts["media"]) == ([["Hello"]], 3)


def test_file_that_is_one_conversation_goes_whole_for_an_image(tmp_path):
    write(tmp_path, "a.csv", "role,text,image\nuser,What is this?,a.jpg\nassistant,A kiln.,\nuser,Thanks.,\n")
    write(tmp_path, "b.csv", "role,text,image\nuser,Hello,\nassistant,Hi,\n")
    found = read(tmp_path, fields={"id": []})
    assert (found.texts, found.counts["media"]) == ([["Hello", "Hi"]], 3)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize("huge", [2**63, -(2**63) - 1, 10**30, 1e30])
def test_order_beyond_64_bits_costs_only_its_row(tmp_path, name, huge):
    orders = [2**63 - 1, 2**63 - 2, huge, -1, -(2**63)]
    text = lines(*({"chat_id": 1, "turn": each, "text": str(at)} for at, each in enumerate(orders)))
    if name == "a.csv":
        text = "chat_id,turn,text\n" + "".join(f"1,{each},{at}\n" for at, each in enumerate(orders))
    found = read(write(tmp_path, name, text))
    assert (found.texts, [each.reason for each in found.rejects]) == ([[*"4310"]], [Reason.BAD_ORDER])
