"""Reading feedback: any table of keys, scores and corrections, or the exports of Langfuse and LangSmith."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from turnmill.config import Source
from turnmill.config.source import Feedback
from turnmill.core.blocks import FIELD_PREFIX, LABEL, Rating, Rows, table_of
from turnmill.core.ledger import Count, Ledger
from turnmill.reading.formats.batches import ArrowBatch, Batch, reject_of
from turnmill.reading.layouts.building import Turn
from turnmill.reading.layouts.flags import flag_text, label_effects, rating_in
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.messages import turns_of
from turnmill.reading.layouts.order import parse_order, shows_day_first
from turnmill.reading.names import plain_name
from turnmill.reading.problems import AmbiguityError, FileError, Reason, RecordError
from turnmill.reading.values import as_key, as_text, at, first_of, is_blank, path_to, unpacked

# A row as it is read. The parts of its key are further columns, and so are the fields that were asked for.
FEEDBACK_SCHEMA = pa.schema(
    [
        ("score", pa.float64()),  # infinite for a word, NaN to withdraw one, and null to leave it as it is
        ("sets_correction", pa.bool_()),  # the row's text, or its lack of one, replaces any earlier
        ("text", pa.string()),  # these three are the corrected reply
        ("reasoning", pa.string()),
        ("calls", pa.string()),
        ("order", pa.int64()),
        ("order_fraction", pa.float64()),
        ("score_name", LABEL),
        ("shard", LABEL),
        ("record", pa.int64()),
    ]
)
KEY_PREFIX = "key:"
UNREADABLE = "unreadable feedback"

_SCORES = ("score", "rating")
# How databases, R, pandas and spreadsheets write a cell that has no value.
_MISSING = ("", "none", "null", "nan", "na", "n/a", "#n/a", "<na>", "\\n", "-")
_BLANK_WORDS = (*_MISSING, "neutral", "unrated", "skip", "skipped")
# Where an object that stands for a reply may have it, in the outputs of chains and the responses of APIs.
_HOLDS_REPLY = ("messages", "message", "choices", "outputs", "output", "answer", "response", "text")
_NO_SCORE = object()
_MANY_ROWS = 100

Cell = Callable[..., Any]  # gives a record's value for the first of some fields that has one


class _Row(NamedTuple):
    key: tuple[str | None, ...]
    score: Any  # _NO_SCORE if the row leaves it as it is
    correction: Any
    sets_correction: bool
    order: Any = None
    name: str | None = None


RowReader = Callable[[Cell, Feedback], _Row]


def read_feedback(batch: Batch, source: Source, fields: Sequence[str], is_first: bool) -> Rows:
    """A batch's rows that have a key. `fields` are read where a row has a correction.

    Raises FileError. The first batch of a file must have the fields that the settings name.
    """
    feedback, given = source.feedback, list(batch.values())
    assert feedback
    found = {index: each for index, each in enumerate(given) if isinstance(each, dict)}
    problems = {
        index: each if isinstance(each, RecordError) else RecordError(Reason.WRONG_TYPE, "it is no object")
        for index, each in enumerate(given)
        if index not in found
    }
    shapes = [*{tuple(each): each for each in found.values()}.values()]
    path = cache(lambda name: path_to(name, found.values() if "." in name else shapes))

    def cell(record: Any, *names: str) -> Any:
        for name in names:
            if not is_blank(value := at(record, path(name))):
                return value
        return None

    def has(name: str) -> bool:
        return path(name) is not None

    read = _row_reader(feedback, has)
    if is_first and shapes and feedback.path and (problem := _lacking(feedback, has, read, batch)):
        names = dict.fromkeys(f"{name!r:.40}" for each in shapes for name in each)
        raise FileError(f"{problem} Its fields are: {', '.join([*names][:20])}.")
    rows = {index: read(partial(cell, each), feedback) for index, each in found.items()}
    rows = {index: row for index, row in rows.items() if all(row.key) and _is_chosen(row, feedback)}
    if problem := mixed_names({row.name for row in rows.values()}, feedback):
        raise FileError(problem)

    layout, replies = replace(Layout("turns", source, ()), speaker=("role",), text=("content",)), {}
    for index, row in rows.items():
        try:
            if row.correction is not None and not (reply := _reply_in(row.correction, layout)).is_blank():
                replies[index] = reply
        except (RecordError, AmbiguityError) as error:
            detail = error.detail if isinstance(error, RecordError) else str(error)
            problems[index] = RecordError(Reason.WRONG_TYPE, f"its correction cannot be read: {detail}")
            rows[index] = row._replace(score=False)  # the reply was bad all the same

    lines, turns = batch.numbers[[*rows]], [replies.get(index) for index in rows]
    columns = {
        "score": [*_scores(rows.values(), lines, feedback)],
        "sets_correction": [row.sets_correction for row in rows.values()],
        "text": [turn.text if turn else "" for turn in turns],
        "reasoning": [turn and turn.reasoning for turn in turns],
        "calls": [turn and turn.calls for turn in turns],
        **_orders([as_key(row.order) for row in rows.values()], lines, feedback),
        "score_name": pa.array([row.name for row in rows.values()], pa.string()),
        "shard": batch.shard_labels().take(np.array([*rows], np.int64)),
        "record": lines,
    }
    for part in range(max(len(feedback.key), 1)):
        columns[f"{KEY_PREFIX}{part}"] = pa.array([row.key[part] for row in rows.values()], pa.string())
    for name in fields:
        texts = [as_text(cell(found[index], name)) if index in replies else None for index in rows]
        columns[FIELD_PREFIX + name] = pa.array(texts, pa.string())
    # A reject quotes nothing of its row, which no removal could tell to be someone's.
    rejects = [
        reject_of(batch.shard(index), int(batch.numbers[index]), error, "")
        for index, error in problems.items()
    ]
    rejects = [
        each._replace(reason=UNREADABLE, detail=f"{each.reason}: {each.detail}", record="")
        for each in (*batch.rejects, *rejects)
    ]
    counts = {
        Count.FEEDBACK_ROWS: len(batch) + len(batch.rejects),
        Count.FEEDBACK_UNREADABLE: len(rejects),
        Count.FEEDBACK_SKIPPED: len(found) - len(rows),
    }
    return Rows(table_of(FEEDBACK_SCHEMA, columns, len(rows)), source.name, Ledger().plus(counts, rejects))


def mixed_names(names: Iterable[str | None], feedback: Feedback) -> str | None:
    """A tracer's scores may measure anything, such as toxicity, so kinds are never mixed unasked."""
    if len(known := sorted(filter(None, names))) < 2 or feedback.name:
        return None
    return (
        f"has scores of several names: {', '.join(f'{each!r:.40}' for each in known[:10])}. "
        "Set `feedback.name` to the one that says whether a reply was good."
    )


def _is_chosen(row: _Row, feedback: Feedback) -> bool:
    says_something = row.score is not _NO_SCORE or row.sets_correction
    return says_something and (row.name is None or not feedback.name or row.name in feedback.name)


def _row_reader(feedback: Feedback, has: Callable[[str], bool]) -> RowReader:
    if not feedback.score and has("data_type") and has("name") and has("value"):
        return _langfuse_row
    return _langsmith_row if not feedback.score and has("run_id") and has("key") else _plain_row


def _lacking(feedback: Feedback, has: Callable[[str], bool], read: RowReader, batch: Batch) -> str | None:
    """What is wrong with a batch's fields. A few objects of JSON may well leave out those that are empty."""
    if read is _plain_row and not feedback.key:
        return (
            "is not an export of Langfuse's scores or LangSmith's feedback. Set `feedback.key` to the field "
            "that it shares with the logs, and `feedback.score` to the one with the rating."
        )
    is_table, scores = isinstance(batch, ArrowBatch), (feedback.score,) if feedback.score else _SCORES
    says_something = read is not _plain_row or any(map(has, (*scores, feedback.correction or "correction")))
    needed: list[tuple[str, str | None]] = [("key", name) for name in feedback.key]
    needed += [("score", feedback.score)] * (is_table or len(batch) >= _MANY_ROWS or not says_something)
    needed += [("correction", feedback.correction)] * (is_table or not says_something)
    for setting, name in needed:
        if name and not has(name):
            return f"has no field {name!r}, which `feedback.{setting}` names."
    return None if says_something else "has no score. Set `feedback.score` to the field with the rating."


def _plain_row(cell: Cell, feedback: Feedback) -> _Row:
    score = cell(feedback.score) if feedback.score else cell(*_SCORES)
    order = feedback.order and cell(feedback.order)
    correction = _correction(cell, feedback)
    if not feedback.path and score is None and correction is None:
        # Most records of a log have no score, and some of those share their key with one that has.
        return _Row(_key(cell, feedback), _NO_SCORE, None, False)
    return _Row(_key(cell, feedback), score, correction, True, order)


def _correction(cell: Cell, feedback: Feedback) -> Any:
    value = cell(feedback.correction or "correction")
    is_missing = isinstance(value, bool) or (isinstance(value, str) and value.strip().lower() in _MISSING)
    return None if is_missing else value


def _key(cell: Cell, feedback: Feedback, *usual: str) -> tuple[str | None, ...]:
    return tuple(as_key(cell(name)) for name in feedback.key) or (as_key(cell(*usual)),)


def _langfuse_row(cell: Cell, feedback: Feedback) -> _Row:
    """A correction is a score of its own type. The newer API has ids in `subject`, and words in `value`."""
    key = _key(cell, feedback, "observation_id", "trace_id", "session_id", "subject.id")
    kind, order = plain_name(str(cell("data_type"))), cell(feedback.order or "updated_at", "timestamp")
    if kind == "correction":
        text = cell("long_string_value", "string_value", "value")
        return _Row(key, _NO_SCORE, None if flag_text(text) == "0" else text, True, order)
    score = cell("string_value", "value") if kind == "categorical" else cell("value")
    if kind == "boolean":
        score = flag_text(score) in ("1", "true")
    return _Row(key, _NO_SCORE if kind == "text" else score, None, False, order, as_key(cell("name")))


def _langsmith_row(cell: Cell, feedback: Feedback) -> _Row:
    """Its `session_id` is that of the project. A row may have only a comment, or only a correction."""
    key = _key(cell, feedback, "run_id", "feedback_thread_id")
    score, correction = cell("score", "value"), _correction(cell, feedback)
    order, name = cell(feedback.order or "modified_at", "created_at"), as_key(cell("key"))
    is_chosen = not feedback.name or name in feedback.name
    if isinstance(score, dict | None) or (correction is not None and not is_chosen):
        score, name = _NO_SCORE, None
    return _Row(key, score, unpacked(correction), correction is not None, order, name)


def _reply_in(value: Any, layout: Layout) -> Turn:
    """The turn that a correction spells: as text, as a message, or as the last message of some output."""
    if isinstance(value, list) and isinstance(value[-1], dict) and "type" not in value[-1]:
        return _reply_in(value[-1], layout)
    if isinstance(value, dict) and not {"content", "tool_calls"} & value.keys():
        inner = next(iter(value.values())) if len(value) == 1 else first_of(value, _HOLDS_REPLY)
        if is_blank(inner):
            raise RecordError(Reason.MISSING_FIELD, "it is an object with no `content` or `output`")
        return _reply_in(inner, layout)
    message = value if isinstance(value, dict) else {"content": value}
    said = {name: message[name] for name in ("tool_calls", "reasoning_content") if name in message}
    turns = turns_of({"role": "assistant", "content": message.get("content"), **said}, layout)
    if len(turns) != 1:
        raise RecordError(Reason.WRONG_TYPE, "it is more than one reply")
    return turns[0]


def _scores(rows: Iterable[_Row], lines: Any, feedback: Feedback) -> Iterator[float | None]:
    known = dict.fromkeys(_BLANK_WORDS, math.nan) | {
        flag_text(word): {"good": math.inf, "bad": -math.inf, "unrated": math.nan}[meaning]
        for word, meaning in feedback.words.items()
    }
    for row, line in zip(rows, lines, strict=True):
        if row.score is _NO_SCORE:
            yield None
            continue
        if (word := flag_text(row.score)) not in known:
            known[word] = _score(row, int(line))
            _require_scale(known[word], int(line), feedback)
        yield known[word]


def _require_scale(score: float, line: int, feedback: Feedback) -> None:
    """A 1 is good beside 0 or -1, and the worst of five stars. So other numbers need `good_from`."""
    if feedback.good_from is None and 0 < score < math.inf and score != 1:
        raise FileError(
            f"line {line} has the score {score:g}, and nothing says which scores are good. Give the lowest "
            "good one, as in `feedback.good_from: 4` for stars, or 0.5 for scores from 0 to 1."
        )


def _score(row: _Row, line: int) -> float:
    value = row.score
    with suppress(ValueError):
        return float((as_key(value) or "").replace(",", "."))
    if rating := rating_in(label_effects(value)):
        return math.inf if rating == Rating.GOOD else -math.inf
    word = f"{as_key(value)!r:.40}"
    other = (
        f" If {row.name!r:.40} rates no reply, set `feedback.name` to the score that does."
        if row.name
        else ""
    )
    raise FileError(
        f"line {line} has the score {word}, which is not a number, true, false or a word such as "
        f"thumbs_down. Say what it means with `feedback.words: {{{word}: bad}}`, or good, or unrated.{other}"
    )


def _orders(given: Sequence[str | None], lines: Any, feedback: Feedback) -> dict[str, Any]:
    texts = pa.array(given, pa.string())
    shown = {feedback.dates == "day_first"} if feedback.dates else shows_day_first(texts)
    try:
        whole, fraction, is_read = parse_order(texts, shown.pop() if len(shown) == 1 else None)
    except AmbiguityError as error:
        raise FileError(str(error).replace("`dates", "`feedback.dates")) from error
    for index in np.flatnonzero(~is_read).tolist() if feedback.order or any(given) else ():
        if given[index] or not any(given):
            problem = f"{given[index]!r:.60}, which is no number or time," if given[index] else "nothing"
            raise FileError(f"line {lines[index]} has {problem} in the field that `feedback.order` names.")
    return {"order": np.where(is_read, whole, np.iinfo(np.int64).min), "order_fraction": fraction}
