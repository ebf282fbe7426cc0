"""Records that are each one utterance."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from turnmill.arrays import Flags, Hashes, Ints, string_offsets, values
from turnmill.blocks import DAY_LENGTH, ROW_SCHEMA, TURN_SCHEMA, Rows, table_of
from turnmill.ledger import Count, Reject
from turnmill.reading import names
from turnmill.reading.formats.batches import Batch
from turnmill.reading.layouts.building import Columns, Conversation, Turn, account, turn_columns
from turnmill.reading.layouts.columns import shard_labels, wanted_columns
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.message_columns import NotPlainError, message_columns
from turnmill.reading.layouts.messages import has_content, turns_of
from turnmill.reading.layouts.midnight import day_lengths
from turnmill.reading.layouts.order import YEAR_LAST, order_column, order_text, parse_order
from turnmill.reading.names import plain_name
from turnmill.reading.problems import LeftOut, MismatchError, Reason, RecordError
from turnmill.reading.value_columns import column_at, key_column
from turnmill.reading.values import Path, as_key, at, dotted, has_field, is_blank, is_prose
from turnmill.strings import trim

_SCHEMA = pa.unify_schemas([ROW_SCHEMA, TURN_SCHEMA])
_BETWEEN_IDS = "\x1f"


class _Cells(NamedTuple):
    """What either path finds in the rows that say something."""

    places: Ints  # in the batch
    turns: Columns
    ids: list[pa.Array]
    order: pa.Array
    digest: Hashes
    counts: Counter[str]  # of the other rows
    rejects: list[Reject]
    media: Sequence[int] = ()  # the places whose turn only stands in for a row with media


def require_place(row: Any, layout: Layout) -> None:
    """Raises MismatchError for a record that lacks the fields which place a row in its conversation."""
    if not isinstance(row, dict):
        raise MismatchError(Reason.WRONG_TYPE, "the row is not an object")
    needed = (
        [layout.message_id]
        if layout.is_linked
        else [*(layout.order or ()), *(layout.id or ()) * (not layout.fill_down)]
    )
    for path in needed:
        if not has_field(row, path) or (layout.continuation and is_blank(at(row, path))):
            raise MismatchError(Reason.MISSING_FIELD, f"the row has no {dotted(path or ())!r}")
    if (
        layout.name == "rows"
        and layout.order is None
        and (key := layout.message_extras(row).filled("order", row))
    ):
        raise MismatchError(Reason.OTHER_FIELDS, f"it has {key!r}, which the rows before it lack")
    if layout.order and not layout.dates and re.match(YEAR_LAST, order_text(row, layout.order) or ""):
        raise MismatchError(Reason.BAD_ORDER, "its date is written in another way than those before it")


def read_row(row: dict[str, Any], layout: Layout) -> list[Conversation | LeftOut]:
    if not has_field(row, layout.text):
        words = (
            key for key, value in row.items() if is_prose(value) and plain_name(key) not in names.METADATA
        )
        if layout.message_extras(row).filled("text", row) or (not has_content(row, layout) and any(words)):
            raise MismatchError(
                Reason.MISSING_FIELD, f"the row has words, but no {dotted(layout.text or ())!r}"
            )
    turns = turns_of(row, layout)
    return [turns[0].left_out] if turns[0].left_out and turns[0].is_empty() else [Conversation(turns)]


def rows_of_columns(records: pa.StructArray, batch: Batch, layout: Layout) -> Rows:
    """Rows in file order. Where the layout has no order, those columns are null. Raises NotPlainError."""
    ids, paths = layout.id or (), layout.order or ()
    turns, order = message_columns(records, layout), order_column(records, paths)
    leaves = [
        (path, column_at(records, path)) for path in _leaves(records.type) if paths and path not in paths
    ]
    if (
        layout.continuation
        or layout.label
        or any(column_at(records, path).null_count for path in (*ids, *paths))
        or (layout.order is None and "order" in layout.message_extras(records.type.names))
        or (not layout.dates and pc.match_substring_regex(order, YEAR_LAST).true_count)
        or (batch.mixes_numbers and any(pa.types.is_nested(column.type) for _, column in leaves))
    ):
        raise NotPlainError
    turns |= wanted_columns(records, batch, layout)
    digest = np.zeros(len(records), np.uint64)
    for path, column in leaves:
        digest += _hashes(key_column(column), _seed(path))
    keys, said = (
        [key_column(column_at(records, path)) for path in ids],
        np.diff(string_offsets(trim(turns["text"]))) > 0,
    )
    if not said.all():
        turns = {name: pa.array(column).filter(said) for name, column in turns.items()}
        keys, order, digest = [each.filter(said) for each in keys], order.filter(said), digest[said]
    counts = Counter[str]({Count.EMPTY_ROWS: len(said) - len(digest)})
    return _rows(
        _Cells(np.flatnonzero(said), turns, keys, order, digest, counts, batch.rejects), batch, layout
    )


def rows_of_values(
    found: Iterable[tuple[int, Any, Iterable[Conversation | Reject | str]]], batch: Batch, layout: Layout
) -> Rows:
    """`found` has each row's place in the batch, the row, and what `blocks_of` would be given for it."""
    spoken: list[tuple[int, Any, Conversation]] = []
    counts, rejects, media = Counter[str](), [], []
    for index, row, items in found:
        for each in items:
            if isinstance(each, Conversation):
                each.turns = [turn for turn in each.turns if not turn.is_empty()]
                counts[Count.EMPTY_ROWS] += not each.turns
                spoken.append((index, each.turns[0].message if layout.preset and each.turns else row, each))
            elif not isinstance(each, Reject):
                counts[each] += each != Count.RECORDS_USED
            else:
                rejects.append(each)
                if each.reason == Reason.MEDIA and not layout.groups_rows:
                    spoken.append((index, row, Conversation([Turn("")])))
                    media.append(index)
    rows = [row for _, row, each in spoken for _ in each.turns]
    digests = (
        (digest + nth) % 2**64
        for _, row, each in spoken
        for digest in [_digest_of(row, (), layout) if layout.order else 0]
        for nth in range(len(each.turns))
    )
    cells = _Cells(
        np.array([index for index, _, each in spoken for _ in each.turns], np.int64),
        turn_columns([each for _, _, each in spoken], layout),
        [pa.array([as_key(at(row, path)) for row in rows], pa.string()) for path in layout.id or ()],
        pa.array([order_text(row, layout.order or ()) for row in rows], pa.string()),
        np.fromiter(digests, np.uint64, len(rows)),
        counts,
        rejects,
        media,
    )
    return _rows(cells, batch, layout)


def _rows(cells: _Cells, batch: Batch, layout: Layout) -> Rows:
    count, shards = len(cells.places), shard_labels(batch).take(cells.places)
    # With `id: []`, the file is the conversation.
    ids = cells.ids or [shards.dictionary_decode()]
    is_by_line = not layout.order and not layout.groups_rows
    columns = {
        "id": pc.binary_join_element_wise(*ids, "/"),
        "identity": _hashes(
            pc.binary_join_element_wise(*ids, *[shards.dictionary_decode()] * is_by_line, _BETWEEN_IDS),
            xxh3_64_intdigest(layout.source.name.encode()),
        ),
        "shard": shards,
        "record": batch.numbers[cells.places],
        "masked": np.zeros(count, np.bool_),
    }
    has_id = has_order = values(columns["id"].is_valid())
    stands_in = np.isin(cells.places, cells.media)
    if not layout.groups_rows:
        texts = pa.array(columns["record"]).cast(pa.string()) if is_by_line else cells.order
        order, fraction, has_order = parse_order(texts, layout.dates != "month_first")
        if layout.dates == "time_of_day":
            columns[DAY_LENGTH] = day_lengths(cells.order)
        # As a number, so that two spellings of one time are equal.
        digest = (
            cells.digest + order.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + fraction.view(np.uint64)
        )
        columns |= {
            "order": pa.array(order, mask=stands_in),
            "order_fraction": fraction,
            "row_digest": digest,
        }
    table, is_good = table_of(_SCHEMA, columns | cells.turns, count), has_id & has_order & ~stands_in
    rejects = [*cells.rejects, *_unplaced(cells, table["id"], is_good | stands_in, batch, layout)]
    used = np.count_nonzero(np.diff(cells.places[is_good], prepend=-1))
    ledger = account({**cells.counts, Count.RECORDS_USED: int(used)}, rejects)
    kept = is_good | (stands_in & has_id)
    return Rows(table if kept.all() else table.filter(kept), layout.source.name, ledger)


def _unplaced(
    cells: _Cells, ids: pa.ChunkedArray, is_good: Flags, batch: Batch, layout: Layout
) -> Iterator[Reject]:
    order_names = " and ".join(repr(dotted(path)) for path in layout.order or ())
    for row in np.flatnonzero(~is_good & (np.diff(cells.places, prepend=-1) > 0)):
        found_id, order = ids[row].as_py(), cells.order[row].as_py()
        if found_id is None:
            error = RecordError(
                Reason.MISSING_FIELD, f"the row has no {' or '.join(map(dotted, layout.id or ()))}"
            )
        elif order is None:
            error = RecordError(Reason.MISSING_FIELD, f"the row has no {order_names}")
        else:
            error = RecordError(Reason.BAD_ORDER, f"{order!r:.60} in {order_names} is not a number or a time")
        yield batch.reject(cells.places[row], error, found_id)


def _hashes(texts: pa.Array, seed: int) -> Hashes:
    """The hash of each text, and 0 for null."""
    distinct = texts.dictionary_encode()
    each = map(xxh3_64_intdigest, values(distinct.dictionary.cast(pa.binary())), repeat(seed))
    hashes = np.append(np.fromiter(each, np.uint64, len(distinct.dictionary)), np.uint64(0))
    return hashes.take(values(distinct.indices.fill_null(-1)))


def _seed(path: Path) -> int:
    return xxh3_64_intdigest(plain_name(dotted(path)).encode())


def _digest_of(value: Any, path: Path, layout: Layout) -> int:
    """A sum over the fields, so that neither their order nor a blank one matters."""
    if isinstance(value, dict):
        return sum(_digest_of(inner, (*path, key), layout) for key, inner in value.items())
    key = None if path in (layout.order or ()) else as_key(value)
    return 0 if key is None else xxh3_64_intdigest(key.encode(), _seed(path))


def _leaves(kind: pa.DataType, path: Path = ()) -> Iterator[Path]:
    if not pa.types.is_struct(kind):
        yield path
        return
    for each in kind:
        yield from _leaves(each.type, (*path, each.name))
