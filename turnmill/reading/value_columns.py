"""The functions of `values` for whole columns."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from turnmill.arrays import whole
from turnmill.reading.nanoseconds import nanoseconds_as_text
from turnmill.reading.values import Path, as_key, as_text
from turnmill.strings import WHITE_SPACE


def column_at(records: pa.StructArray, path: Path | None) -> pa.Array:
    """`at` for a column of records."""
    if path is None:
        return pa.nulls(len(records))
    column = records
    for key in path:
        if not pa.types.is_struct(column.type) or column.type.get_field_index(key) < 0:
            return pa.nulls(len(records))
        column = pc.struct_field(column, column.type.get_field_index(key))
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string(), pa.string_view(), pa.null())


def is_blank_column(column: pa.Array) -> bool:
    if column.null_count == len(column):
        return True
    if is_text(column):
        return not pc.max(pc.binary_length(text_column(column))).as_py()
    return pa.types.is_list(column.type) and not len(column.flatten())


def text_column(column: pa.Array, convert: Callable[[Any], str | None] = as_text) -> pa.Array:
    """`as_text`, or another such function, for a column."""
    if is_text(column) or pa.types.is_integer(column.type):
        return column.cast(pa.string())
    if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
        return pa.array(map(convert, python_values(column)), pa.string())
    distinct = whole(column.dictionary_encode())
    return pa.array(map(convert, python_values(distinct.dictionary)), pa.string()).take(distinct.indices)


def key_column(column: pa.Array) -> pa.Array:
    """`as_key` for a column."""
    text = pc.utf8_trim(text_column(column, as_key), WHITE_SPACE)
    blank = pc.equal(pc.binary_length(text), 0)
    return pc.if_else(blank, None, text) if blank.true_count else text


def python_values(column: pa.Array) -> list[Any]:
    """Arrow gives every object all the keys that any of them has. Those that are null go again."""
    found: list[Any] = nanoseconds_as_text(column).to_pylist(maps_as_pydicts="lossy")
    return [_without_nulls(value) for value in found] if pa.types.is_nested(column.type) else found


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
