"""Small moves between Arrow and NumPy, and arithmetic on runs of rows."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Hashes = NDArray[np.uint64]
Flags = NDArray[np.bool_]
Records = NDArray[np.void]


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The column as one array, without a copy where it is one already."""
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def values(column: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    result: NDArray[Any] = whole(column).to_numpy(zero_copy_only=False)
    return result


def offsets_of(sizes: NDArray[Any]) -> Ints:
    """Where each run starts, and then where the last one ends."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def owners(offsets: NDArray[Any]) -> Ints:
    """The run that each row belongs to."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def ranges(starts: NDArray[Any], sizes: NDArray[Any]) -> Ints:
    """The ranges from each start, of the given sizes, end to end."""
    offsets = offsets_of(sizes)
    rows: Ints = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], sizes)
    return rows


def run_sums(amounts: NDArray[Any], offsets: NDArray[Any]) -> Ints:
    """The sum of each run. Runs may be empty."""
    sums: Ints = np.diff(offsets_of(amounts)[offsets])
    return sums


def changes(*keys: NDArray[Any]) -> Flags:
    """True at the first row, and wherever any key differs from the row before."""
    changed = np.zeros(len(keys[0]), np.bool_)
    changed[:1] = True
    for key in keys:
        changed[1:] |= key[1:] != key[:-1]
    return changed


def run_offsets(opens: Flags) -> Ints:
    """The offsets of the runs that begin where `opens` is true."""
    return np.append(np.flatnonzero(opens), len(opens))


def string_offsets(strings: pa.Array) -> NDArray[np.int32]:
    """Where each string starts in the array's data buffer, and then where the last one ends."""
    return np.frombuffer(strings.buffers()[1], np.int32, len(strings) + 1, strings.offset * 4)
