import pytest

from tests.reading.support import lines, read, write
from turnmill.reading.problems import Reason


def node(text, *replies, **fields):
    return {"text": text, "role": "assistant", "replies": list(replies), **fields}


TREE = node(
    " root",
    node("unranked"),
    node("deleted", node("below deleted"), rank=0, deleted=True),
    node(" ", rank=0),
    node("tenth", rank=10),
    node("best", node("first", rank=None), node("second"), rank=2),
    node("tied", rank=2),
)


def flattened(message, key="m", parent=None):
    yield {name: value for name, value in message.items() if name != "replies"} | {
        "id": key,
        "parent_id": parent,
    }
    for at, reply in enumerate(message["replies"]):
        yield from flattened(reply, f"{key}{at}", key)


@pytest.fixture(params=[[TREE], [{"message_tree_id": "t", "prompt": TREE}], list(flattened(TREE))])
def path(request, tmp_path):
    return write(tmp_path, "a.jsonl", lines(*request.param))


def test_best_reply_is_followed(path):
    assert read(path).texts == [["root", "best", "first"]]


def test_all_branches_share_a_family(path):
    found = read(path, branches="all")
    endings = [["best", "first"], ["best", "second"], ["tied"], ["tenth"], ["unranked"]]
    assert found.texts == [["root", *ending] for ending in endings]
    assert {each["family"] for each in found.conversations} == {"root"}


def test_every_linked_row_is_accounted_for(tmp_path):
    links = [("b", "a"), ("a", ""), ("c", "a"), ("b", "a"), ("d", "gone"), ("e", "f"), ("f", "e"), ("c", "b")]
    text = "id,parent_id,role,text\n" + "".join(f"{key},{parent},user,text {key}\n" for key, parent in links)
    found = read(write(tmp_path, "a.csv", text))
    assert found.texts == [["text a", "text b"]]
    assert sorted(found.reasons) == [(line, Reason.BAD_LINK) for line in (6, 7, 8, 9)]
    assert [found.counts[fate] for fate in ("records_used", "other_branches", "repeated_rows")] == [2, 1, 1]


def test_message_ids_may_repeat_between_conversations(tmp_path):
    text = "thread_id,id,parent,role,text\nx,1,,user,a\ny,1,,user,b\ny,2,1,bot,c\nx,2,1,bot,d\n"
    assert read(write(tmp_path, "a.csv", text)).texts == [["a", "d"], ["b", "c"]]


@pytest.mark.parametrize("step", [1, -1])
def test_rows_below_one_with_media_count_as_media(tmp_path, step):
    parents = {"a": None, "B": "a", "c": "B", "d": "c", "e": "a", "F": None, "g": "F", "H": "gone"}
    rows = [{"id": key, "parent_id": parent, "role": "user", "text": key} for key, parent in parents.items()]
    rows = [row | {"image": "a.png"} if row["id"].isupper() else row for row in rows]
    found = read(write(tmp_path, "a.jsonl", lines(*rows[::step])))
    assert (found.texts, found.counts["media"], found.counts["malformed"]) == ([["a", "e"]], 6, 0)
