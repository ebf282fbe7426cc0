"""Logs with an utterance in each row: reading the rows, and grouping those that have no order."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import count, repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from turnmill.core import tuning
from turnmill.core.arrays import (
    Hashes,
    Ints,
    changes,
    run_offsets,
    run_sums,
    slices_by_weight,
    string_offsets,
    values,
)
from turnmill.core.blocks import (
    DAY_LENGTH,
    ROW_SCHEMA,
    TURN_SCHEMA,
    Conversations,
    Kind,
    Role,
    Rows,
    stacked,
    table_of,
    with_columns,
)
from turnmill.core.ledger import Count, Ledger, Reject
from turnmill.core.limits import BLOCK_BYTES, REJECT_CHARACTERS
from turnmill.core.strings import trim
from turnmill.reading.formats.batches import Batch, decoded
from turnmill.reading.layouts.building import (
    Collected,
    Conversation,
    Item,
    Turn,
    conversations_block,
    ledger_of,
    turn_columns,
)
from turnmill.reading.layouts.checks import checked
from turnmill.reading.layouts.columns import message_columns, require, wanted_columns
from turnmill.reading.layouts.flags import effects_in
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.messages import PLAIN, dropped_for, has_content, turns_of
from turnmill.reading.layouts.order import YEAR_LAST, day_lengths, order_column, order_text, parse_order
from turnmill.reading.layouts.turns import are_messages
from turnmill.reading.names import METADATA, TURNS, is_reply, plain_name
from turnmill.reading.problems import LeftOut, MismatchError, Reason, RecordError, refuse_too_many
from turnmill.reading.values import (
    Path,
    as_key,
    at,
    column_at,
    dotted,
    has_field,
    is_blank,
    is_prose,
    key_column,
    unpacked,
)

_SCHEMA = pa.unify_schemas([ROW_SCHEMA, TURN_SCHEMA])
_BETWEEN_IDS = "\x1f"
_SCATTER = np.uint64(0x9E3779B97F4A7C15)


def require_id_and_order(row: Any, layout: Layout) -> None:
    """Raises MismatchError for a record that lacks the fields which place a row in its conversation."""
    if not isinstance(row, dict):
        raise MismatchError(Reason.WRONG_TYPE, "the row is not an object")
    ids = () if layout.fill_down else layout.id or ()
    for path in [layout.message_id] if layout.is_linked else [*(layout.order or ()), *ids]:
        if not has_field(row, path) or (layout.continuation and is_blank(at(row, path))):
            raise MismatchError(Reason.MISSING_FIELD, f"the row has no {dotted(path or ())!r}")
    is_unordered = layout.name == "rows" and layout.order is None
    if is_unordered and (key := layout.message_extras(row).filled("order", row)):
        raise MismatchError(Reason.OTHER_FIELDS, f"it has {key!r}, which the rows before it lack")
    if layout.order and not layout.dates and re.match(YEAR_LAST, order_text(row, layout.order) or ""):
        raise MismatchError(Reason.BAD_ORDER, "its date is written in another way than those before it")


def require_utterance(row: Any, layout: Layout) -> None:
    """In a table of mixed shapes, a whole conversation looks like a row with no speaker and no text."""
    if as_key(at(row, layout.text)) or as_key(at(row, layout.speaker)):
        return
    for key in layout.unread(row):
        parts = value if isinstance(value := unpacked(row[key]), dict) else {key: value}
        if any(map(_are_turns, parts, parts.values())) and not dropped_for([*effects_in(row, layout, True)]):
            detail = f"the row is no utterance, but has turns in {key!r}. Give such rows a file of their own"
            raise MismatchError(Reason.MISSING_FIELD, detail)


def _are_turns(key: str, value: Any) -> bool:
    has_words = bool(value) if isinstance(value, list) else is_prose(value)
    return has_words and (plain_name(key) in TURNS or is_reply(key) or are_messages(value))


def read_row(row: dict[str, Any], layout: Layout) -> list[Conversation | LeftOut]:
    require_utterance(row, layout)
    if not has_field(row, layout.text):
        has_words = any(is_prose(value) and plain_name(key) not in METADATA for key, value in row.items())
        if layout.message_extras(row).filled("text", row) or (has_words and not has_content(row, layout)):
            name = dotted(layout.text or ())
            raise MismatchError(Reason.MISSING_FIELD, f"the row has words, but no {name!r}")
    turns = checked(turns_of(row, layout), layout)
    return [turns[0].left_out] if turns[0].left_out and turns[0].is_empty() else [Conversation(turns)]


def rows_of_columns(records: pa.StructArray, batch: Batch, layout: Layout) -> Rows:
    """The fast path, as in `columns`."""
    ids, paths = layout.id or (), layout.order or ()
    require(not (layout.continuation or layout.label))
    for column in (column_at(records, path) for path in (*ids, *paths)):
        # One float among JSON's integers rounds the long ones.
        is_mixed = batch.mixes_numbers and pa.types.is_floating(column.type)
        require(not (column.null_count or (is_mixed and np.abs(values(column)).max() >= 2**53)))
    require(layout.order is not None or "order" not in layout.message_extras(records.type.names))
    turns = message_columns(records, layout, PLAIN) | wanted_columns(records, batch, layout)
    order, digest = order_column(records, paths), np.zeros(len(records), np.uint64)
    require(layout.dates or not pc.match_substring_regex(order, YEAR_LAST).true_count)
    for path in (path for path in _leaves(records.type) if paths and path not in paths):
        column = column_at(records, path)
        require(not (batch.mixes_numbers and pa.types.is_nested(column.type)))
        digest += _hashes(key_column(column), _seed(path))
    keys = [key_column(column_at(records, path)) for path in ids]
    cells = turns | {"index": np.arange(len(records)), "order": order, "digest": digest}
    said = (np.diff(string_offsets(trim(turns["text"]))) > 0) | (turns["role"] == Role.TOOL)
    if not said.all():
        for row in decoded(records.filter(~said & values(turns["speaker"].is_null()))):
            require(isinstance(row, dict))
            require_utterance(row, layout)
        cells = {name: pa.array(column).filter(said) for name, column in cells.items()}
        keys = [each.filter(said) for each in keys]
    found = Collected()
    found.counts[Count.EMPTY_ROWS], found.rejects = int(np.count_nonzero(~said)), [*batch.rejects]
    return _rows(cells, keys, found, batch, layout)


def rows_of_items(items: Iterable[Item], batch: Batch, layout: Layout) -> Rows:
    found, rows, digests = Collected(), list[Any](), list[int]()
    for item in items:
        found.add(item)
    for each in found.conversations:
        each.turns = [turn for turn in each.turns if not turn.is_empty()]
        row = each.turns[0].message if layout.preset and each.turns else each.record
        if each.is_media:
            each.turns, each.record = [Turn("")], None
        found.counts[Count.EMPTY_ROWS] += not each.turns
        digest = _digest_of(row, (), layout) if layout.order else 0
        rows += [row] * len(each.turns)
        digests += ((digest + nth) % 2**64 for nth in _numbers(each.turns))
    cells = turn_columns(found.conversations, layout) | {
        "index": np.array([each.index for each in found.conversations for _ in each.turns], np.int64),
        "order": pa.array([order_text(row, layout.order or ()) for row in rows], pa.string()),
        "digest": np.array(digests, np.uint64),
    }
    keys = [pa.array([as_key(at(row, path)) for row in rows], pa.string()) for path in layout.id or ()]
    return _rows(cells, keys, found, batch, layout)


def _numbers(turns: list[Turn]) -> Iterator[int]:
    """A number for each of a row's turns. Blank results come last, since format 2 stored none."""
    is_blank = [len(turns) > 1 and turn.is_blank() for turn in turns]
    said, blank = count(), count(is_blank.count(False))
    return (next(blank if each else said) for each in is_blank)


def _rows(cells: dict[str, Any], ids: list[pa.Array], found: Collected, batch: Batch, layout: Layout) -> Rows:
    """`cells` has the turns, with each one's index in the batch, its order as text, and its digest."""
    index, texts, digest = np.asarray(cells.pop("index")), cells.pop("order"), np.asarray(cells.pop("digest"))
    shards, lines = batch.shard_labels().take(index), batch.numbers[index]
    ids = ids or [shards.dictionary_decode()]  # with `id: []`, the file is the conversation
    # The lines of two files cannot be put in one order.
    scope = [shards.dictionary_decode()] if layout.is_gathered and not layout.order else []
    order, fraction, has_order = lines, np.zeros(len(index)), np.ones(len(index), np.bool_)
    if layout.order:
        order, fraction, has_order = parse_order(texts, layout.dates != "month_first")
    is_media = np.isin(index, [each.index for each in found.conversations if each.is_media])
    if layout.dates == "time_of_day" and layout.is_gathered:
        cells = {DAY_LENGTH: day_lengths(texts)} | cells
    seed = xxh3_64_intdigest(layout.source.name.encode())
    cells |= {
        "id": pc.binary_join_element_wise(*ids, "/"),
        "identity": _hashes(pc.binary_join_element_wise(*ids, *scope, _BETWEEN_IDS), seed),
        "order": pa.array(order, mask=is_media),
        "order_fraction": fraction,
        # The order counts as a number, so that two spellings of one time are equal.
        "row_digest": digest + order.view(np.uint64) * _SCATTER + fraction.view(np.uint64),
        "shard": shards,
        "record": lines,
    }
    has_id = values(cells["id"].is_valid())
    is_used = has_id & has_order & ~is_media
    for row in np.flatnonzero(changes(index) & ~is_used & ~is_media):
        own_id = cells["id"][row].as_py()
        found.rejects.append(batch.reject(index[row], _problem(own_id, texts[row].as_py(), layout), own_id))
    found.counts[Count.RECORDS_USED] = int(np.count_nonzero(changes(index[is_used])))
    table, kept = table_of(_SCHEMA, cells, len(index)), is_used | (is_media & has_id)
    ledger = ledger_of(found.counts, found.rejects)
    return Rows(table if kept.all() else table.filter(kept), layout.source.name, ledger)


def _problem(own_id: str | None, order: str | None, layout: Layout) -> RecordError:
    named = " and ".join(repr(dotted(path)) for path in layout.order or ())
    if own_id is not None and order is not None:
        return RecordError(Reason.BAD_ORDER, f"{order!r:.60} in {named} is not a number or a time")
    missing = " or ".join(map(dotted, layout.id or ())) if own_id is None else named
    return RecordError(Reason.MISSING_FIELD, f"the row has no {missing}")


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


def _leaves(kind: pa.DataType, path: Path = ()) -> list[Path]:
    if not pa.types.is_struct(kind):
        return [path]
    return [leaf for each in kind for leaf in _leaves(each.type, (*path, each.name))]


def group_rows(read: Callable[[], Iterator[Rows]], layout: Layout) -> Iterator[Conversations]:
    """Conversations in the order of their first rows. `read` gives the file's rows from the start.

    A first pass finds where each conversation ends. The second holds a row only until its conversation, and
    those that began before it, are complete, so a file whose conversations lie together takes flat memory.
    """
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
