"""Choosing and reordering strings as views of 16 bytes, so that their text is copied once, at the end."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from turnmill.core.arrays import Ints, offsets_of, ranges, values, whole

VIEW = pa.string_view()


def take_views(strings: pa.Array, rows: NDArray[Any]) -> pa.Array:
    """`strings.take(rows)`, which Arrow does not have for views."""
    _, views, *texts = strings.buffers()
    taken = np.frombuffer(views, "V16", len(strings), strings.offset * 16).take(rows)
    validity = strings.is_valid().take(rows).buffers()[1] if strings.null_count else None
    return pa.Array.from_buffers(VIEW, len(rows), [validity, pa.py_buffer(taken), *texts])


def plain_table(tables: Sequence[pa.Table], order: Ints | None = None) -> pa.Table:
    """The rows of the tables, in this order, with ordinary strings for their views and dictionaries."""
    return pa.table(
        {name: _plain([whole(each[name]) for each in tables], order) for name in tables[0].column_names}
    )


def _plain(parts: list[pa.Array], order: Ints | None) -> pa.Array:
    kind = parts[0].type
    if pa.types.is_struct(kind):
        columns = [_plain([part.field(each.name) for part in parts], order) for each in kind]
        return pa.StructArray.from_arrays(columns, kind.names)
    if all(part.null_count == len(part) for part in parts):
        is_text = kind == VIEW or pa.types.is_dictionary(kind)
        return pa.nulls(sum(map(len, parts)), pa.string() if is_text else kind)
    if pa.types.is_list(kind) and any(each.type == VIEW for each in kind.value_field.flatten()):
        sizes = np.concatenate([np.diff(values(part.offsets)) for part in parts])
        if order is not None:
            order, sizes = ranges(offsets_of(sizes)[order], sizes[order]), sizes[order]
        items = _plain([part.flatten() for part in parts], order)
        return pa.ListArray.from_arrays(
            offsets_of(sizes).astype(np.int32), items, pa.list_(kind.value_field.with_type(items.type))
        )
    if pa.types.is_dictionary(kind):
        parts = [part.dictionary_decode() for part in parts]
    elif any(part.type == VIEW for part in parts):
        parts = [part.cast(VIEW) for part in parts]
    joined = pa.concat_arrays(parts) if len(parts) > 1 else parts[0]
    if joined.type == VIEW:
        return (joined if order is None else take_views(joined, order)).cast(pa.string())
    return joined if order is None else joined.take(order)
