"""Arrow tables as bytes, to be stored or sent between workers.

A block is first `reduced`: it keeps each distinct turn once, and no fingerprint that others imply. Logs
repeat themselves, and hashes do not compress. Both savings are checked against the block before they are
made, so `restored` gives back whatever `reduced` was given.
"""

from collections.abc import Callable, Collection, Mapping
from io import RawIOBase

import numpy as np
import pyarrow as pa

from turnmill.core.arrays import Hashes, changes, in_order, offsets_of, run_offsets, values, whole
from turnmill.core.blocks import with_columns, without_unused_labels
from turnmill.core.fingerprints import one_line_keys
from turnmill.episodes.outcomes import Outcome

_NULLS = "nulls"
# The columns that files know by another name.
_STORED_NAMES = {"turns.outcome": "turns.fate", "turns.duplicate_of": "turns.rival"}
_OWN_NAMES = {stored: own for own, stored in _STORED_NAMES.items()}

Tables = dict[str, pa.Table]

# Equal turns share these columns. They go to the table `distinct`, into which each turn has an index.
_SHARED = ("text", "length", "digest", "digest_check")
_ROW = "distinct_row"
# Each half of an episode's fingerprint, and the half of the turns' hashes that it follows from.
_HALVES = {"key": "digest", "check": "digest_check"}


def encode_tables(tables: Mapping[str, pa.Table], *, compressed: bool = True) -> pa.Buffer:
    """One Arrow IPC file of a single row, in which the list `table.column` holds that whole column."""
    columns, nulls = {}, []
    for table_name, table in tables.items():
        for name, column in zip(table.column_names, map(whole, table.columns), strict=True):
            stored = _STORED_NAMES.get(f"{table_name}.{name}", f"{table_name}.{name}")
            # A column of nothing but nulls still has buffers, so only its type is kept.
            if column.null_count == len(column):
                nulls.append(pa.field(stored, column.type))
            else:
                columns[stored] = pa.LargeListArray.from_arrays(
                    [0, len(column)], without_unused_labels(column)
                )
    metadata = {name: str(len(table)) for name, table in tables.items()}
    batch = pa.record_batch(columns, metadata={**metadata, _NULLS: pa.schema(nulls).serialize().hex()})
    codec = "zstd" if compressed else None
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(
        sink, batch.schema, options=pa.ipc.IpcWriteOptions(compression=codec, use_threads=False)
    ) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def decode_tables(
    source: RawIOBase | bytes | pa.Buffer, wanted: Callable[[str, str], bool] = lambda table, column: True
) -> dict[str, pa.Table]:
    """The tables, with the columns that are wanted. The others are not read."""
    schema = pa.ipc.open_file(source).schema
    metadata = {name.decode(): value.decode() for name, value in schema.metadata.items()}
    nulls = pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(metadata.pop(_NULLS))))
    sizes = {name: int(size) for name, size in metadata.items()}
    tables: dict[str, dict[str, pa.Array]] = {name: {} for name in sizes}

    chosen = [index for index, name in enumerate(schema.names) if wanted(*_split(name))]
    if chosen:
        # Arrow copies the columns that are named, and maps them all if none is.
        included = chosen if len(chosen) < len(schema) else None
        options = pa.ipc.IpcReadOptions(included_fields=included, use_threads=False)
        batch = pa.ipc.open_file(source, options=options).get_batch(0)
        for name, column in zip(batch.column_names, batch.columns, strict=True):
            table, name = _split(name)
            tables[table][name] = column.values
    for field in nulls:
        table, name = _split(field.name)
        if wanted(table, name):
            tables[table][name] = pa.nulls(sizes[table], field.type)
    return {name: pa.table(columns) for name, columns in tables.items()}


def _split(stored: str) -> list[str]:
    return _OWN_NAMES.get(stored, stored).split(".", 1)


def reduced(conversations: pa.Table, turns: pa.Table) -> Tables:
    turns = _with_differences(conversations, turns)
    is_first, rows = _numbered(values(turns["digest"].fill_null(0)))
    distinct = {name: whole(turns[name]).filter(is_first) for name in _SHARED if name in turns.column_names}
    distinct = {name: each for name, each in distinct.items() if each.take(rows) == whole(turns[name])}
    return {
        "conversations": conversations,
        "turns": turns.drop_columns(list(distinct)).append_column(_ROW, rows),
        "distinct": pa.table(distinct),
    }


def stored_names(names: Collection[str]) -> set[str]:
    """The stored columns from which these are restored."""
    stored = set(names)
    for half in stored & _HALVES.keys():
        stored |= {f"{half}_difference", "size", "outcome", _HALVES[half]}
    return stored | {_ROW} if stored.intersection(_SHARED) else stored


def restored(tables: Tables, names: Collection[str] | None = None) -> Tables:
    """The block's two tables, with all columns or the named ones."""
    conversations, turns = tables["conversations"], tables["turns"]
    if _ROW in turns.column_names:
        rows, distinct = whole(turns[_ROW]), tables["distinct"]
        shared = {name: whole(distinct[name]).take(rows) for name in distinct.column_names}
        turns = with_columns(turns.drop_columns(_ROW), **shared)
    for half in _HALVES:
        if (stored := f"{half}_difference") in turns.column_names:
            found = values(turns[stored]) ^ _implied(conversations, turns, half)
            turns = with_columns(turns.drop_columns(stored), **{half: found})
    kept = [name for name in turns.column_names if names is None or name in names]
    return {"conversations": conversations, "turns": turns.select(kept)}


def _numbered(digests: Hashes) -> tuple[pa.Array, pa.Array]:
    """Whether each turn is the first with its digest, and which of those first turns it is equal to."""
    order, ordered = in_order(digests)
    offsets = run_offsets(changes(ordered))
    firsts, is_first = order.take(offsets[:-1]), np.zeros(len(order), np.bool_)
    is_first[firsts] = True
    numbers = np.empty(len(order), np.int32)
    numbers[order] = np.repeat(np.cumsum(is_first, dtype=np.int32).take(firsts) - 1, np.diff(offsets))
    return pa.array(is_first), pa.array(numbers)


def _with_differences(conversations: pa.Table, turns: pa.Table) -> pa.Table:
    """Store each fingerprint as its difference from the implied one, if most of those are zero."""
    if "digest_check" not in turns.column_names:
        return turns
    differences = {}
    for half in _HALVES:
        if turns[half].null_count:  # some turns are erased
            return turns.drop_columns("digest_check")
        difference = values(turns[half]) ^ _implied(conversations, turns, half)
        if 2 * np.count_nonzero(difference) > np.count_nonzero(values(turns[half])):
            return turns.drop_columns("digest_check")
        differences[f"{half}_difference"] = difference
    return with_columns(turns.drop_columns(list(_HALVES)), **differences)


def _implied(conversations: pa.Table, turns: pa.Table, half: str) -> Hashes:
    digests = values(turns[_HALVES[half]].fill_null(0))
    keys = one_line_keys(digests, offsets_of(values(conversations["size"])))
    keys *= values(turns["outcome"]) != Outcome.CONTEXT.value
    return keys
