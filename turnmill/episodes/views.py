"""Strings as views of 16 bytes, which can be cut, chosen and reordered without copying their text."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from turnmill.core.arrays import Ints, offsets_of, ranges, string_offsets, values, whole
from turnmill.episodes.windows import Windows

VIEW = pa.string_view()


def take_views(strings: pa.Array, indices: NDArray[Any]) -> pa.Array:
    """`strings.take(indices)`, which Arrow does not have for views."""
    _, views, *texts = strings.buffers()
    taken = np.frombuffer(views, "V16", len(strings), strings.offset * 16).take(indices)
    validity = strings.is_valid().take(indices).buffers()[1] if strings.null_count else None
    return pa.Array.from_buffers(VIEW, len(indices), [validity, pa.py_buffer(taken), *texts])


def plain_table(tables: Sequence[pa.Table], order: Ints | None = None) -> pa.Table:
    """The tables end to end, in this order, with ordinary strings for their views and dictionaries."""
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


# Arrow keeps a string of up to this many bytes inside its view.
_INLINE_BYTES = 12
_PAST_THE_END = 1 << 31


class Transcript(NamedTuple):
    """Texts end to end. `lines` has each of them with a newline after it."""

    lines: pa.Array

    @classmethod
    def of(cls, texts: pa.Array) -> "Transcript":
        return cls(pc.binary_replace_slice(texts, _PAST_THE_END, _PAST_THE_END, "\n"))

    def take(self, indices: Ints) -> pa.Array:
        """Some of the texts, as views."""
        return self._slices(indices, indices + 1)

    def contexts(self, windows: Windows) -> pa.Array:
        """The contexts, null where there is none. Unbroken ones are views, and take no memory."""
        broken = (windows.lead > windows.start) & (windows.first > windows.lead)
        if broken.any():
            prompts = self._slices(windows.start, windows.lead).cast(pa.string())
            turns = self._slices(windows.first, windows.target).cast(pa.string())
            joined = pc.binary_join_element_wise(prompts, turns, "\n")
            return pc.coalesce(joined, prompts, turns)
        return self._slices(
            np.where(windows.first > windows.lead, windows.first, windows.start), windows.target
        )

    def _slices(self, first: Ints, stop: Ints) -> pa.Array:
        """The texts from each `first` up to its `stop`, as string views into `lines`."""
        offsets, buffer = string_offsets(self.lines), self.lines.buffers()[2]
        data, starts = np.frombuffer(buffer, np.uint8), offsets.take(first)
        sizes = np.maximum(offsets.take(stop) - starts - 1, 0)

        # A view is a size, then either the text or its first four bytes, a buffer's number and a start.
        views = np.zeros((len(starts), 4), np.int32)
        views[:, 0], views[:, 3] = sizes, starts
        if len(data) > _INLINE_BYTES:
            prefixes = np.ndarray(len(data) - 3, np.int32, data, strides=1)
            views[:, 1] = prefixes[np.minimum(starts, len(prefixes) - 1)]
        near, places = np.flatnonzero(sizes <= _INLINE_BYTES), np.arange(_INLINE_BYTES)
        inline = data.take(starts[near, None] + places, mode="clip") * (places < sizes[near, None])
        views.view(np.uint8)[near, 4:] = inline

        present = stop > first
        validity = None if present.all() else pa.array(present).buffers()[1]
        return pa.Array.from_buffers(pa.string_view(), len(views), [validity, pa.py_buffer(views), buffer])
