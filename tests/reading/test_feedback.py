"""Feedback files, as people and tracers write them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.reading.support import lines
from turnmill.config import Source
from turnmill.core.blocks import Rating
from turnmill.core.errors import ShardError
from turnmill.core.fingerprints import text_digests
from turnmill.dataset.feedback import ratings_of_scores
from turnmill.reading import Span, find_shards
from turnmill.reading.reply_keys import keys_of
from turnmill.sources.feedback_reader import feedback_rows
from turnmill.storage.files import Files

_NAMES = {int(keys_of("logs", [text_digests([name])])[0]): name for name in ("a", "b", "c", "12")}


@pytest.fixture
def said(tmp_path):
    def read(content, file="ratings.jsonl", **settings):
        """The key, rating and correction of each row. One that leaves the rating alone has False."""
        path = tmp_path / file
        if content is not None:
            path.write_text(content if isinstance(content, str) else lines(*content))
        source = Source.parse({"path": "logs", "feedback": {"path": str(path), **settings}})
        spans = [Span(each, 0, each.size, 1) for each in find_shards(source.feedback_files, Files())]
        (rows,) = feedback_rows(spans, source, (), Files(), None)
        ratings = ratings_of_scores(rows.table, source.feedback.good_from)
        return [
            (
                _NAMES[row["key"]],
                row["score"] is not None and Rating(rating).name.lower(),
                row["calls"] or row["text"],
            )
            for row, rating in zip(rows.table.to_pylist(), ratings, strict=True)
        ]

    return read


@pytest.mark.parametrize(
    ("score", "settings", "rating"),
    [
        *((each, {}, "good") for each in (True, "TRUE", "Thumbs Up", "👍", "like", "yes", 1, "1,0")),
        *((each, {"good_from": 0.5}, "good") for each in ("0.5", "0,5")),
        *((each, {}, "bad") for each in (False, "thumbs_down", "👎", "negative", 0, -1, "0.0")),
        *((each, {}, "none") for each in (None, "", " ", "neutral", "N/A")),
        (4, {"good_from": 4}, "good"),
        (1, {"good_from": 4}, "bad"),
        (True, {"good_from": 4}, "good"),
        ("Meh", {"words": {"meh": "bad"}}, "bad"),
        (3, {"words": {"3": "unrated"}, "good_from": 4}, "none"),
    ],
)
def test_scores(said, score, settings, rating):
    assert said([{"id": "a", "rating": score}], key="id", **settings) == [("a", rating, "")]


def test_any_table_will_do(said, tmp_path):
    rows, expected = [{"id": 12.0, "vote": "down", "fix": " Better. "}], [("12", "bad", "Better.")]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    files = {
        "a.parquet": None,
        "a.csv": "ID;Vote;Fix\r\n12.0;down; Better.\r\n",
        "a.json": json.dumps(rows, indent=1),
        "b.json": json.dumps({"data": rows, "meta": {"page": 1}}),
        "c.json": json.dumps({name: {"0": value} for name, value in rows[0].items()}),
    }
    for name, content in files.items():
        assert said(content, name, key="id", score="vote", correction="fix") == expected, name


@pytest.mark.parametrize("cell", ["NULL", "NA", "N/A", "#N/A", "\\N", "nan", "None", "<NA>", " - "])
def test_a_cell_that_stands_for_no_value_is_no_correction(said, cell):
    table = f"id,rating,correction\na,up,{cell}\nb,{cell},None of them\n"
    assert said(table, "ratings.csv", key="id") == [("a", "good", ""), ("b", "none", "None of them")]


def test_a_flag_is_no_correction_but_a_message_may_say_anything(said):
    rows = [{"id": "a", "rating": 1, "correction": False}, {"id": "b", "correction": {"content": "None"}}]
    assert said(rows, key="id") == [("a", "good", ""), ("b", "none", "None")]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_another_encoding_names_the_setting_of_feedback(said, tmp_path, encoding):
    (tmp_path / "ratings.csv").write_text("id,rating,correction\na,down,café\n", encoding)
    with pytest.raises(ShardError, match=r"`feedback\.encoding"):
        said(None, "ratings.csv", key="id")
    assert said(None, "ratings.csv", key="id", encoding=encoding) == [("a", "bad", "café")]


def test_a_correction_may_be_a_message_with_calls(said):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    message = {"role": "assistant", "content": None, "tool_calls": [call]}
    rows = [
        {"id": "a", "correction": each} for each in (message, json.dumps(message), {"messages": [message]})
    ]
    found = said([*rows, {"id": "b", "correction": '{"answer": 42}'}], key="id")
    assert [json.loads(text)[0]["name"] for *_, text in found[:3]] == ["f"] * 3
    assert found[3] == ("b", "none", '{"answer": 42}')


def test_the_scores_of_langfuse(said):
    def score(kind, value, **more):
        return {"name": "user", "dataType": kind, "value": value, "timestamp": "2025-01-02T10:00:00Z", **more}

    rows = [
        score("BOOLEAN", 0, stringValue="False", traceId="c", observationId="a"),
        score("CATEGORICAL", 0, stringValue="good", traceId="b"),
        score("CORRECTION", 0, stringValue="Better.", traceId="b", name="output"),
        score("NUMERIC", 1.0, subject={"kind": "session", "id": "c"}),
        score("TEXT", "A note.", traceId="b", name="note"),
        score("NUMERIC", 1, datasetRunId="z"),
    ]
    expected = [("a", "bad", ""), ("b", "good", ""), ("b", False, "Better."), ("c", "good", "")]
    assert said(rows) == expected
    rows.append(score("CATEGORICAL", 0, stringValue="billing", traceId="a", name="topic"))
    with pytest.raises(ShardError, match=r"several names: 'topic', 'user'. Set `feedback.name`"):
        said(rows)
    assert said(rows, name="user") == expected


def test_the_feedback_of_langsmith(said):
    rows = [
        {
            "run_id": "a",
            "key": "user_score",
            "score": 0,
            "correction": {"output": "Better."},
            "session_id": "c",
        },
        {"run_id": "b", "key": "user_score", "score": None, "value": "thumbs_up"},
        {"run_id": "c", "key": "note", "comment": "Only a comment."},
    ]
    assert said(rows) == [("a", "bad", "Better."), ("b", "good", "")]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (
            "id,rating\na,up\nb,meh\n",
            {"key": "id"},
            r"line 3 has the score 'meh'.*`feedback.words: \{'meh': bad",
        ),
        (
            "ref,rating\na,up\n",
            {"key": "id"},
            "no field 'id', which `feedback.key` names. Its fields are: 'ref'",
        ),
        ("id,stars\na,1\n", {"key": "id"}, "has no score. Set `feedback.score`"),
        ("id,rating\na,1\nb,5\n", {"key": "id"}, "line 3 has the score 5, .*`feedback.good_from: 4`"),
        ("id,rating\na,0.1\n", {"key": "id"}, "line 2 has the score 0.1, .*`feedback.good_from"),
        (
            "id,rating\na,1\n",
            {"key": "id", "correction": "fix"},
            "no field 'fix', which `feedback.correction`",
        ),
        ("id,rating\na,1\n", {}, "not an export of Langfuse's scores or LangSmith's feedback"),
        (
            "id,rating,at\na,1,soon\n",
            {"key": "id", "order": "at"},
            "line 2 has 'soon', which is no number or time",
        ),
        ("id,rating,at\na,1,01/02/2025\n", {"key": "id", "order": "at"}, "Set `feedback.dates: day_first`"),
        ("id,rating\na,1,2,3\n", {"key": "id"}, "1 of 1 rows of feedback cannot be read, such as line 2"),
    ],
)
def test_bad_input_is_one_clear_error(said, content, settings, message):
    with pytest.raises(ShardError, match=message):
        said(content, "ratings.csv", **settings)
