"""Arrow tables as bytes, to be stored or sent between workers."""

from collections.abc import Callable, Mapping
from io import RawIOBase

import pyarrow as pa

from turnmill.core.arrays import whole
from turnmill.core.blocks import without_unused_labels

_NULLS = "nulls"
# The columns that files know by another name.
_STORED_NAMES = {"turns.outcome": "turns.fate", "turns.duplicate_of": "turns.rival"}
_OWN_NAMES = {stored: own for own, stored in _STORED_NAMES.items()}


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
