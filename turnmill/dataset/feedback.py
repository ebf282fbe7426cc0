"""Feedback as a dataset stores it, as hashes of keys, scores and masked corrections, and which row counts.

A row is kept after it is joined, since its reply may come later, and a later row may prove to be older.
"""

from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from turnmill.cleaning.turns import is_said, turn_texts
from turnmill.core.arrays import (
    Flags,
    Hashes,
    Ints,
    Records,
    changes,
    is_among,
    offsets_of,
    records,
    run_any,
    run_offsets,
    values,
    whole,
)
from turnmill.core.blocks import TEXT_COLUMNS, Rating, with_columns
from turnmill.core.fingerprints import text_digests
from turnmill.dataset.blocks import load_tables
from turnmill.dataset.catalog import FeedbackRecord
from turnmill.dataset.folder import Store
from turnmill.dataset.tables import encode_tables
from turnmill.dedupe.filter import places_in

NO_RATING = -1  # in place of a rating: the row leaves it as it is, or the turn has no note for the key

# A row of feedback. Its place is its file's number and its index, so places are in reading order.
SAID = np.dtype(
    [
        ("key", "<u8"),
        ("place", "<u8"),
        ("order", "<i8"),
        ("order_fraction", "<f8"),
        ("correction", "<u8"),
        ("source", "<i4"),
        ("rating", "i1"),
        ("sets_correction", "?"),
        ("is_new", "?"),
    ]
)


def save_feedback(
    store: Store, table: pa.Table, source: str, commit: int, counts: Mapping[str, int]
) -> FeedbackRecord:
    """Store rows that have a `key`, `marks`, and the other columns of FEEDBACK_SCHEMA."""
    table = with_hashed_corrections(table)
    names = pc.unique(table["score_name"].cast(pa.string())).drop_null().to_pylist()
    stored = store.put("store/feedback/", encode_tables({"feedback": table}), ".arrow")
    return FeedbackRecord(source, commit, len(table), stored, dict(counts), tuple(sorted(names)))


def load_feedback(store: Store, record: FeedbackRecord, columns: Collection[str] | None = None) -> pa.Table:
    return load_tables(store, record.file, columns)["feedback"]


def load_said(store: Store, record: FeedbackRecord, number: int, good_from: float | None = None) -> Records:
    """A SAID for each row of the file that has this number."""
    names = ("key", "order", "order_fraction", "correction", "sets_correction")
    table = load_feedback(store, record, (*names, "score"))
    return records(
        SAID,
        **{name: values(table[name]) for name in names},
        place=places_in(number, np.arange(len(table))),
        rating=np.where(values(table["score"].is_valid()), ratings_of_scores(table, good_from), NO_RATING),
    )


def latest_by_key(said: Records) -> tuple[Records, Ints, Ints, Ints]:
    """The rows by key and age, each key's offset, and the rows whose rating and correction count, or -1."""
    said = said.take(np.lexsort([said[name] for name in ("place", "order_fraction", "order", "key")]))
    offsets = run_offsets(changes(said["key"]))
    rated = _latest(said["rating"] != NO_RATING, offsets)
    return said, offsets, rated, _latest(said["sets_correction"], offsets)


def _latest(chosen: Flags, offsets: Ints) -> Ints:
    """The last of the chosen items in each run, or -1."""
    if not len(chosen):
        return np.zeros(0, np.int64)
    last: Ints = np.maximum.reduceat(np.where(chosen, np.arange(len(chosen)), -1), offsets[:-1])
    return last


def with_hashed_corrections(table: pa.Table) -> pa.Table:
    """`correction` is the `digest` that a corrected reply has as a turn, or zero. An erased one keeps it."""
    has_text = is_said(table)
    hashes = np.zeros(len(table), np.uint64)
    if "correction" in table.column_names:
        hashes[:] = values(table["correction"])
    hashes[has_text] = text_digests(turn_texts(table.filter(has_text)))
    return with_columns(table, correction=hashes)


def ratings_of_scores(table: pa.Table, good_from: float | None) -> NDArray[np.int8]:
    """The `Rating` of each row. Scores are stored as they are, so that a rebuild can change `good_from`."""
    scores = values(table["score"].fill_null(np.nan))
    is_good = scores > 0 if good_from is None else scores >= good_from
    return np.where(is_good, Rating.GOOD, np.where(np.isnan(scores), Rating.NONE, Rating.BAD)).astype(np.int8)


def has_mark(table: pa.Table, marks: Hashes) -> Flags:
    """The rows with a correction that has one of these sorted marks, by which `remove` knows it."""
    lists = whole(table["marks"])
    offsets = offsets_of(values(pc.list_value_length(lists).fill_null(0)))
    return run_any(is_among(values(lists.flatten()), marks), offsets)


def marks_as_read(table: pa.Table) -> Hashes:
    """The first mark of each of these corrections, which is of its key and its text before any mask."""
    marks: Hashes = values(pc.list_element(table["marks"], 0))
    return marks


def without_corrections(table: pa.Table, chosen: Flags) -> pa.Table:
    """The table without the text of these rows. Their replies still count as corrected, and stay out."""
    others = pa.array(np.arange(len(table)), mask=chosen)
    left = {name: whole(table[name]).take(others) for name in (*TEXT_COLUMNS, "marks")}
    return with_columns(with_hashed_corrections(table), **left | {"text": left["text"].fill_null("")})
