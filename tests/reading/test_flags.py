"""Labels that mark a reply as bad, and those that only classify a record."""

import pytest

from tests.reading.support import chat, has_no_loss, lines, read, refusal, write
from turnmill.core.errors import ShardError

TRL = {"prompt": "a", "completion": "b"}
QA = {"question": "a", "answer": "b"}
CHAT = chat("a", "b")


def masked(path, **settings):
    return [has_no_loss(turns[-1]) for turns in read(path, **settings).turns]


@pytest.mark.parametrize(
    ("record", "fields", "is_masked"),
    [
        (TRL | {"label": False}, {}, True),
        (TRL | {"Label": "FALSE"}, {}, True),
        ({"prompt": CHAT["messages"][:1], "completion": CHAT["messages"][1:], "label": False}, {}, True),
        (TRL | {"weight": 0}, {}, True),
        (TRL | {"weight": 0, "label": 1}, {"label": "label"}, True),
        (QA | {"loss_weight": 0}, {"label": []}, True),
        (TRL | {"good": 0}, {"label": "good"}, True),
        (CHAT | {"kto_tag": False}, {}, True),
        (CHAT | {"kto_tag": 0}, {}, True),
        ({"dialogue": ["a", "b"], "kto_tag": 0}, {}, True),
        (CHAT | {"kto_tag": 1, "label": 0}, {}, False),
        (TRL | {"label": True}, {}, False),
        (TRL | {"label": False}, {"label": []}, False),
        ({"question": "a", "label": False}, {"context": "question", "continuation": "label"}, False),
        ({"dialogue": ["a", "b"], "label": False}, {}, False),
    ],
)
def test_record_marked_as_undesirable_is_not_trained_on(tmp_path, record, fields, is_masked):
    (turns,) = read(write(tmp_path, "a.jsonl", lines(record)), fields=fields).turns
    assert [*map(has_no_loss, turns)] == [is_masked] * 2


@pytest.mark.parametrize("before", [0, 1, 150])
@pytest.mark.parametrize(
    ("record", "name", "good", "bad"),
    [
        (QA, "label", True, False),
        (QA, "label", 1, 0),
        (QA, "Label", "1.0", "0.0"),
        (QA, "weight", 12, 0),
        (TRL, "label", 1, 0),
        (TRL, "label", 1, -1),
        (CHAT, "label", 1, 0),
        (CHAT, "label", None, False),
    ],
)
def test_mark_that_may_be_a_class_asks_wherever_it_is(tmp_path, record, name, good, bad, before):
    records = [*[record | {name: good}] * before, record | {name: bad}, record | {name: good}]
    path = write(tmp_path, "a.jsonl", lines(*records))
    assert f"`fields.label: {name}`" in refusal(path)
    assert masked(path, fields={"label": name}) == [False] * before + [True, False]
    assert masked(path, ignore=[name]) == masked(path, fields={"label": []}) == [False] * (before + 2)


@pytest.mark.parametrize("record", [QA, CHAT])
@pytest.mark.parametrize("classes", [["false", "true", "half-true"], [0, 1, 2]])
def test_label_with_other_classes_is_ignored(tmp_path, record, classes):
    path = write(tmp_path, "a.jsonl", lines(*(record | {"label": each} for each in classes * 50)))
    assert masked(path) == [False] * 150


def test_file_sorted_by_label_asks_unless_a_third_class_follows(tmp_path):
    two = "question,answer,label\n" + "a,b,0\n" * 2000 + "a,b,1\n" * 2000
    assert "`fields.label: label`" in refusal(write(tmp_path, "a.csv", two))
    assert masked(write(tmp_path, "a.csv", two + "a,b,2\n")) == [False] * 4001


def test_label_that_first_appears_late(tmp_path):
    path = write(tmp_path, "a.jsonl", lines(*[TRL] * 150, TRL | {"label": False}))
    assert masked(path) == [False] * 150 + [True]
    path = write(tmp_path, "a.jsonl", lines(*[CHAT] * 150, QA | {"label": 0}))
    assert "`fields.label: label`" in refusal(path)


def test_unclear_label_blames_its_own_file(tmp_path):
    write(tmp_path, "a.jsonl", lines(QA | {"label": 1}))
    path = write(tmp_path, "b.jsonl", lines(QA | {"label": 0}))
    with pytest.raises(ShardError) as caught:
        read(tmp_path)
    assert caught.value.path == str(path)
