"""A block's turns as one text, of which contexts are slices."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.core.arrays import Ints, string_offsets
from turnmill.episodes.windows import Windows

# Arrow keeps a string of up to this many bytes inside its view.
_INLINE_BYTES = 12
_PAST_THE_END = 1 << 31


class Transcript(NamedTuple):
    """Texts end to end. `lines` has each of them with a newline after it."""

    lines: pa.Array

    @classmethod
    def of(cls, texts: pa.Array) -> "Transcript":
        return cls(pc.binary_replace_slice(texts, _PAST_THE_END, _PAST_THE_END, "\n"))

    def take(self, rows: Ints) -> pa.Array:
        """Some of the texts, as views."""
        return self._slices(rows, rows + 1)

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
