"""Moves between Arrow and NumPy, arithmetic on runs of items, and quick sorting and finding of hashes."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from turnmill.core import tuning

Ints = NDArray[np.int64]
Hashes = NDArray[np.uint64]
Flags = NDArray[np.bool_]
Records = NDArray[np.void]

# Hashes are evenly spread, so a table with this many slots groups them faster than a sort or a search.
SLOTS = 1 << 16
# Arrow copies one run in the time in which NumPy takes this many items.
_LONG_RUN = 150


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The column as one array, without a copy where it is one already."""
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def values(column: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    array = whole(column)
    if array.type == pa.bool_() and len(array) and not array.null_count:  # Arrow unpacks a bit at a time
        first, skipped = divmod(array.offset, 8)
        packed = np.frombuffer(array.buffers()[1], np.uint8, offset=first)
        return np.unpackbits(packed, count=skipped + len(array), bitorder="little")[skipped:].view(np.bool_)
    result: NDArray[Any] = array.to_numpy(zero_copy_only=False)
    return result


def changed_where(
    column: pa.Array, chosen: Flags, change: Callable[..., pa.Array], *args: object
) -> pa.Array:
    """The column, with `change` applied to an array of its chosen values."""
    if not chosen.any():
        return column
    return pc.replace_with_mask(column, pa.array(chosen), change(column.filter(chosen), *args))


def offsets_of(sizes: NDArray[Any]) -> Ints:
    """Where each run starts, and then where the last one ends."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def owners(offsets: NDArray[Any]) -> Ints:
    """The run that each item belongs to."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def ranges(starts: NDArray[Any], sizes: NDArray[Any]) -> Ints:
    """The ranges from each start, of the given sizes, end to end."""
    offsets = offsets_of(sizes)
    items: Ints = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], sizes)
    return items


def joined_runs(items: NDArray[Any], starts: NDArray[Any], sizes: NDArray[Any]) -> NDArray[Any]:
    """The runs of items from each start, end to end. The result may be a view of `items`."""
    if sizes.sum() <= _LONG_RUN * len(sizes):
        return items.take(ranges(starts, sizes))
    return values(pa.LargeListViewArray.from_arrays(starts, sizes, items).flatten())


def runs_as_bytes(items: NDArray[Any], offsets: Ints) -> pa.Array:
    """Each run of items as one binary value, which Arrow copies, compares and hashes at once."""
    buffers = [None, pa.py_buffer(offsets.astype(np.int64) * items.itemsize), pa.py_buffer(items)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def run_sums(amounts: NDArray[Any], offsets: NDArray[Any]) -> Ints:
    """The sum of each run. Runs may be empty."""
    sums: Ints = np.diff(offsets_of(amounts)[offsets])
    return sums


def run_any(flags: Flags, offsets: NDArray[Any]) -> Flags:
    """Whether each run has a flagged item. Runs may be empty."""
    found: Flags = np.logical_or.reduceat(np.append(flags, False), offsets[:-1]) & (np.diff(offsets) > 0)
    return found


def changes(*keys: NDArray[Any]) -> Flags:
    """True at the first item, and wherever any key differs from the one before."""
    changed = np.zeros(len(keys[0]), np.bool_)
    changed[:1] = True
    for key in keys:
        changed[1:] |= key[1:] != key[:-1]
    return changed


def run_offsets(opens: Flags) -> Ints:
    """The offsets of the runs that begin where `opens` is true."""
    return np.append(np.flatnonzero(opens), len(opens))


def run_ranks(opens: Flags) -> Ints:
    """Each item's position in its run, from 0."""
    offsets = run_offsets(opens)
    return np.arange(len(opens)) - offsets[owners(offsets)]


def has_twin(opens: Flags) -> Flags:
    """The items whose run has more than one."""
    twinned: Flags = ~(opens & np.append(opens[1:], True))
    return twinned


def records(dtype: np.dtype[np.void], **fields: Any) -> Records:
    """A structured array, as long as its first field. A field that is left out is zero."""
    made = np.zeros(len(next(iter(fields.values()))), dtype)
    for name, column in fields.items():
        made[name] = column
    return made


def split_by(items: Records | pa.Table, labels: NDArray[Any]) -> Iterator[tuple[int, Any]]:
    """The items of each label, in their order."""
    order = np.argsort(labels, kind="stable")
    return runs_of(items.take(order), labels[order])


def runs_of(items: Records | pa.Table, labels: NDArray[Any]) -> Iterator[tuple[int, Any]]:
    """The items of each run of equal labels."""
    for start, stop in pairwise(run_offsets(changes(labels)).tolist()):
        yield int(labels[start]), items[start:stop]


def slices_by_weight(weights: NDArray[Any], limit: int) -> Iterator[slice]:
    """Consecutive slices that weigh at most `limit`, or hold a single heavier item."""
    offsets, start = offsets_of(weights), 0
    while start < len(weights):
        stop = max(start + 1, int(np.searchsorted(offsets, offsets[start] + limit, "right")) - 1)
        yield slice(start, stop)
        start = stop


def string_offsets(strings: pa.Array) -> NDArray[np.int32]:
    """Where each string starts in the array's data buffer, and then where the last one ends."""
    return np.frombuffer(strings.buffers()[1], np.int32, len(strings) + 1, strings.offset * 4)


def slots_of(hashes: Hashes) -> NDArray[np.int64]:
    """The low bits of each hash, as an index into a table of SLOTS."""
    return hashes.view(np.int64) & (SLOTS - 1)


def in_order(hashes: Hashes) -> tuple[Ints, Hashes]:
    """A stable `argsort`, and the sorted hashes.

    Sorting values is several times faster, so each hash carries its index in place of its low bits.
    """
    hashes = np.ascontiguousarray(hashes)  # a field of records is slow to take from
    low = np.uint64((1 << len(hashes).bit_length()) - 1)
    packed = hashes & ~low
    packed |= np.arange(len(hashes), dtype=np.uint64)
    packed.sort()
    packed &= low
    order = packed.view(np.int64)
    ordered = hashes.take(order)
    if (ordered[1:] < ordered[:-1]).any():  # two hashes differ in their low bits alone
        mended = np.argsort(ordered, kind="stable")
        return order[mended], ordered[mended]
    return order, ordered


def where_frequent(hashes: Hashes) -> Ints:
    """The indices of every frequent hash, and of a few others."""
    slots = slots_of(hashes)
    is_full = np.bincount(slots) > max(1, len(hashes) // tuning.FREQUENT_ONE_IN)
    return np.flatnonzero(is_full.take(slots)) if is_full.any() else slots[:0]


def is_among(hashes: Hashes, ordered: Hashes) -> Flags:
    """`np.isin` for a sorted list. If that is short, a table of slots rules out most hashes unsearched."""

    def is_found(some: Hashes) -> Flags:
        flags: Flags = ordered.take(np.searchsorted(ordered, some), mode="clip") == some
        return flags

    if len(ordered) > min(len(hashes), SLOTS):
        return is_found(hashes)
    table = np.zeros(SLOTS, np.bool_)
    table[slots_of(ordered)] = True
    found = table.take(slots_of(hashes))
    maybe = np.flatnonzero(found)
    found[maybe] = is_found(hashes[maybe])
    return found


def distinct_runs(numbers: NDArray[Any], offsets: Ints) -> pa.DictionaryArray:
    """Runs of numbers, each distinct one held once, as the bytes of 32-bit integers."""
    return runs_as_bytes(numbers.astype(np.int32), offsets).dictionary_encode()
