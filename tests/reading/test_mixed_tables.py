"""Tables whose rows are of several shapes, so that each leaves the columns of the others blank."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.reading.support import chat, lines, read, write

Q, A = "Where is my order?", "It ships today."
MESSAGES = chat(Q, A)["messages"]
WHOLE = [
    {"messages": MESSAGES},
    {"payload": MESSAGES},
    {"payload": {"messages": MESSAGES}},
    {"dialog": [Q, A]},
    {"transcript": f"User: {Q}\nAssistant: {A}"},
    {"question": Q, "answer": A},
]
ROWS = [{"chat_id": "a", "speaker": "AB"[at % 2], "text": str(at)} for at in range(6)]
ORDERED = [row | {"turn": at} for at, row in enumerate(ROWS)]


@pytest.fixture(params=["csv", "jsonl", "parquet"])
def table(request, tmp_path):
    def saved(*rows):
        path, blank = tmp_path / f"a.{request.param}", dict.fromkeys(key for row in rows for key in row)
        if request.param == "jsonl":
            return write(tmp_path, path.name, lines(*rows))
        if request.param == "parquet":
            pq.write_table(pa.Table.from_pylist([blank | row for row in rows]), path)
            return path
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, blank)
            writer.writeheader()
            for row in rows:
                writer.writerow({k: json.dumps(v) if type(v) in (list, dict) else v for k, v in row.items()})
        return path

    return saved


@pytest.mark.parametrize("whole", [*WHOLE[:2], *WHOLE[3:]])
def test_conversation_among_ordered_rows_is_read(table, whole):
    found = read(table(*ORDERED, {"chat_id": "b"} | whole))
    assert (sorted(found.texts), found.rejects) == ([[*"012345"], [Q, A]], [])


@pytest.mark.parametrize("whole", WHOLE)
def test_conversation_among_unordered_rows_is_rejected_by_name(table, whole):
    found = read(table(*ROWS, {"chat_id": "b"} | whole))
    (reject,) = found.rejects
    assert (found.texts, repr([*whole][-1]) in reject.detail) == ([[*"012345"]], True)


def test_conversation_among_linked_rows_is_rejected_by_name(table):
    linked = [row | {"id": at + 1, "parent_id": at or None} for at, row in enumerate(ROWS)]
    (reject,) = read(table(*linked, {"chat_id": "b", "id": 9, "messages": MESSAGES})).rejects
    assert "'messages'" in reject.detail


@pytest.mark.parametrize("other", [{"messages": MESSAGES}, {"speaker": "A", "text": Q}])
def test_other_shape_among_exchanges_is_not_empty(table, other):
    exchanges = [{"chat_id": "a", "question": f"{Q} {at}", "answer": A} for at in range(6)]
    assert not read(table(*exchanges, {"chat_id": "b"} | other)).counts["empty_rows"]


def test_empty_row_with_other_fields_stays_empty(table):
    event = {"chat_id": "a", "text": "", "event": "The ticket was closed.", "messages": "6"}
    sticker = {"chat_id": "a", "speaker": "A", "text": "", "mentions": [{"username": "B"}]}
    ignored = {"chat_id": "a", "text": "", "log": "It was sent twice."}
    deleted = {"chat_id": "a", "text": "", "transcript": Q, "deleted": True}
    found = read(table(*ROWS, event, sticker, ignored, deleted), ignore=["log"])
    assert (found.counts["empty_rows"], found.counts["left_out"], found.rejects) == (3, 1, [])
