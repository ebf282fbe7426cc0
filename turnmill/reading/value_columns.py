"""The functions of `values` for whole columns."""

import datetime
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.core.arrays import offsets_of, values, whole
from turnmill.core.strings import WHITE_SPACE
from turnmill.reading.values import Path, as_key, as_text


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
    found: list[Any] = _nanoseconds_as_text(column).to_pylist(maps_as_pydicts="lossy")
    return [_without_nulls(value) for value in found] if pa.types.is_nested(column.type) else found


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def _nanoseconds_as_text(column: pa.Array) -> pa.Array:
    """At any depth. Python's own types cannot hold such times, and Arrow hands them only to pandas."""
    kind = column.type
    if not _has_nanoseconds(kind):
        return column
    if pa.types.is_dictionary(kind):
        return _nanoseconds_as_text(column.dictionary_decode())
    if pa.types.is_struct(kind):
        fields = [_nanoseconds_as_text(each) for each in column.flatten()]
        return pa.StructArray.from_arrays(fields, [each.name for each in kind], mask=column.is_null())
    if not pa.types.is_nested(kind):
        return _times_as_text(column)
    lists = column.cast(pa.list_(kind.field(0))) if pa.types.is_map(kind) else column
    offsets = offsets_of(values(pc.list_value_length(lists).fill_null(0)))
    items = _nanoseconds_as_text(lists.flatten())
    if pa.types.is_map(kind):
        return pa.MapArray.from_arrays(offsets, *items.flatten(), mask=column.is_null())
    return pa.LargeListArray.from_arrays(offsets, items, mask=column.is_null())


def _has_nanoseconds(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return _has_nanoseconds(kind.value_type)
    inner = (kind.field(at).type for at in range(kind.num_fields))
    return getattr(kind, "unit", None) == "ns" or any(map(_has_nanoseconds, inner))


def _times_as_text(column: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(column.type):
        coarser = pa.timestamp("us", column.type.tz)
    else:
        coarser = pa.time64("us") if pa.types.is_time(column.type) else pa.duration("us")
    micros, nanos = np.divmod(values(column.cast(pa.int64()).fill_null(0)), 1000)
    times = pa.array(micros, mask=values(column.is_null())).cast(coarser).to_pylist()
    return pa.array(map(_iso, times, nanos.tolist()), pa.string())


def _iso(time: datetime.datetime | datetime.time | datetime.timedelta | None, nanos: int) -> str | None:
    """As a time in microseconds is written, with three more digits where they are not 0."""
    if time is None:
        return None
    if isinstance(time, datetime.timedelta):
        text = f"{time}.000000" if nanos and not time.microseconds else str(time)
    else:
        text = time.isoformat(timespec="microseconds" if nanos else "auto")
    return re.sub(r"\.\d{6}", rf"\g<0>{nanos:03}", text) if nanos else text
