"""Rows without an order, grouped into conversations within their file.

A first pass finds where each conversation ends. The second holds a row only until its conversation, and
those that began before it, are complete, so a file whose conversations lie together takes flat memory.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.core import tuning
from turnmill.core.arrays import Hashes, Ints, changes, run_offsets, run_sums, slices_by_weight, values
from turnmill.core.blocks import ROW_SCHEMA, Conversations, Kind, Rows, stacked, with_columns
from turnmill.core.ledger import Count, Ledger, Reject
from turnmill.core.limits import BLOCK_BYTES, REJECT_CHARACTERS
from turnmill.reading.layouts.building import conversations_block
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.problems import Reason, refuse_too_many
from turnmill.reading.values import as_key, at


def group_rows(read: Callable[[], Iterator[Rows]], layout: Layout) -> Iterator[Conversations]:
    """Conversations in the order of their first rows. `read` gives the file's rows from the start."""
    seen: list[pa.StructArray] = []
    remembered: list[Rows] = []
    with_media: list[int] = []
    size = 0
    for rows in read():
        seen.append(rows.table["identity"].value_counts())
        refuse_too_many(pc.max(seen[-1].field("counts")).as_py() or 0, "an id")
        with_media += rows.table["identity"].filter(rows.table["order"].is_null()).to_pylist()
        size += rows.table.nbytes + REJECT_CHARACTERS * len(rows.ledger.rejects)
        remembered = [*remembered, rows] if size <= tuning.REMEMBERED_ROW_BYTES else []
    if not seen:
        return
    identities, ranks, ready_after = _schedule(seen)
    waiting: dict[int, list[pa.Table]] = defaultdict(list)
    for step, rows in enumerate(remembered or read()):
        table, ledger = _without_media(rows, with_media)
        rank = ranks[np.searchsorted(identities, values(table["identity"]))]
        table, due = with_columns(table, rank=rank), ready_after[rank]
        for when in np.unique(due).tolist():
            waiting[when].append(table.filter(due == when))
        yield from _conversations(stacked(waiting.pop(step, [table[:0]])), ledger, layout)


def filled_down(rows: Iterable[Any], layout: Layout) -> Iterator[Any]:
    """Each row without an id, with that of the row above."""
    above: dict[str, Any] = {}
    for row in rows:
        if isinstance(row, dict):
            above |= {path[0]: row[path[0]] for path in layout.id or () if as_key(at(row, path))}
        yield row | above if isinstance(row, dict) else row


def _schedule(seen: list[pa.StructArray]) -> tuple[Hashes, Ints, Ints]:
    """The sorted identities, the rank of each by first row, and the step after which each rank can go."""
    steps = np.repeat(np.arange(len(seen)), [len(each) for each in seen])
    found, counts = (values(column) for column in pa.concat_arrays(seen).flatten())
    identities, first, inverse = np.unique(found, return_index=True, return_inverse=True)
    refuse_too_many(np.bincount(inverse, counts).max(initial=0), "an id")
    ranks = np.argsort(np.argsort(first))
    last_step = np.zeros(len(identities), np.int64)
    np.maximum.at(last_step, ranks[inverse], steps)
    return identities, ranks, np.maximum.accumulate(last_step)


def _without_media(rows: Rows, identities: list[int]) -> tuple[pa.Table, Ledger]:
    """A conversation that needs an image goes as a whole. Its row without an order is rejected already."""
    if not identities:
        return rows.table, rows.ledger
    lost = np.isin(values(rows.table["identity"]), np.array(identities, np.uint64))
    why = Reason.MEDIA.value, "another row of its conversation has media"
    rejects = [
        Reject(row["shard"], row["record"], *why, row["text"][:REJECT_CHARACTERS], row["id"])
        for row in rows.table.filter(lost & values(rows.table["order"].is_valid())).to_pylist()
    ]
    counts = {Count.MEDIA: len(rejects), Count.RECORDS_USED: -len(rejects)}
    return rows.table.filter(~lost), rows.ledger.plus(counts, rejects)


def _conversations(table: pa.Table, ledger: Ledger, layout: Layout) -> Iterator[Conversations]:
    order = np.argsort(values(table["rank"]), kind="stable")
    offsets = run_offsets(changes(values(table["rank"])[order]))
    sizes = np.diff(offsets)
    weights = run_sums(values(pc.binary_length(table["text"]))[order], offsets)
    for part in list(slices_by_weight(weights, BLOCK_BYTES // 2)) or [slice(0, 0)]:
        firsts = table.select(["id", "shard", "record"]).take(order[offsets[part]])
        heads = dict(zip(firsts.column_names, firsts.columns, strict=True))
        heads |= {"size": sizes[part].astype(np.int32), "kind": np.full(len(firsts), Kind.DIALOGUE, np.int8)}
        rows = order[offsets[part.start] : offsets[part.stop]]
        taken = table.drop_columns([*ROW_SCHEMA.names, "rank"]).take(rows)
        turns = {name: taken[name].combine_chunks() for name in taken.column_names}
        yield conversations_block(heads, turns, ledger, layout)
        ledger = Ledger()
