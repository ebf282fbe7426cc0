"""Erasing corrections: from the stored feedback, and from the episodes that were made of them.

A rating has no text, so it stays. A reply whose correction is erased stays out of training.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.commit.removal.selection import Selector
from turnmill.core.arrays import Flags, Hashes, run_any, values
from turnmill.core.blocks import Rating, logged_ratings
from turnmill.core.fingerprints import combine
from turnmill.core.marks import is_marked
from turnmill.dataset.blocks import load_block
from turnmill.dataset.catalog import Catalog, FeedbackRecord
from turnmill.dataset.feedback import (
    has_mark,
    load_feedback,
    marks_as_read,
    save_feedback,
    without_corrections,
)
from turnmill.dataset.folder import Draft, Store
from turnmill.dataset.history import erase, with_revisions
from turnmill.dataset.scan import ScannedBlock, scan
from turnmill.episodes.ratings import RATING_COLUMNS, notes_of

_COLUMNS = ("marks", "shard", "key", "correction")


def count_corrections(store: Store, catalog: Catalog, selector: Selector) -> int:
    """How many the selector names by themselves, whether or not their replies have come."""
    marks = np.sort(selector.marks)
    found = (
        _selected(load_feedback(store, each, _COLUMNS), each, selector, marks) for each in catalog.feedback
    )
    return sum(int(each.sum()) for each in found)


def erase_corrections(draft: Draft, selector: Selector, marks: Hashes, commit: int) -> tuple[Draft, Hashes]:
    """The draft without the corrections that are selected or marked, and the sorted marks with theirs."""
    store, files, erased = draft.store, [], [marks]
    for record in draft.catalog.feedback:
        table = load_feedback(store, record, _COLUMNS)
        if (chosen := _selected(table, record, selector, marks)).any():
            erased.append(combine(values(table["key"]), values(table["correction"]))[chosen])
            erased.append(marks_as_read(table.filter(chosen)))
            table = without_corrections(load_feedback(store, record), chosen)
            record = save_feedback(store, table, record.source, record.commit, record.counts)
        files.append(record)
    marks = np.unique(np.concatenate(erased))

    def chosen_in(each: ScannedBlock) -> tuple[int, Flags]:
        block, notes = each.block, notes_of(each.block)
        notes = notes[logged_ratings(block.turns)[notes["turn"]] == Rating.CORRECTION]
        is_chosen = is_marked(notes["key"], marks) | is_marked(
            combine(notes["key"], notes["correction"]), marks
        )
        turns = np.isin(np.arange(block.turns.num_rows), notes["turn"][is_chosen])
        return each.number, run_any(turns, block.offsets)[block.owner]

    blocks = draft.catalog.blocks
    found = (
        scan(store, draft.catalog, chosen_in, RATING_COLUMNS) if files or draft.catalog.feedback_keys else ()
    )
    revisions = [
        (number, erase(store, blocks[number], commit, load_block(store, blocks[number]), turns)[0])
        for number, turns in found
        if turns.any()
    ]
    return with_revisions(draft, revisions).having(feedback=tuple(files)), marks


def _selected(table: pa.Table, record: FeedbackRecord, selector: Selector, marks: Hashes) -> Flags:
    chosen = has_mark(table, marks)
    if selector.column in (None, "shard") and selector.source in (None, record.source):
        has_text = values(pc.list_value_length(table["marks"]).fill_null(0)) > 0
        chosen |= has_text & selector.has_value(table)
    return chosen
