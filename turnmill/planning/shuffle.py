"""A shuffle as a function: from a position to the item there and back, with no list of the items.

A seed keeps its order in every release, so all chance here comes from SHAKE-128 and integer arithmetic.
NumPy's generators make no such promise.
"""

import hashlib
from collections.abc import Callable, Iterator
from math import isqrt

import numpy as np
from numpy.typing import NDArray

from turnmill.core.arrays import Ints

# A Feistel network mixes badly when its halves are small, so up to this size a shuffle is a sorted list.
LISTED = 4096
# Four rounds leave a trace in pairs of positions that share a half.
ROUNDS = 6
# Positions a NumPy call, so that the working arrays stay in the processor's cache.
CHUNK = 1 << 15


def shuffle(size: int, purpose: str, *numbers: int) -> "Shuffle":
    """The permutation of range(size) that this purpose and these numbers name."""
    key = " ".join([purpose, *(f"{number:x}" for number in (size, *numbers))]).encode()
    return ListedShuffle(size, key) if size <= LISTED else FeistelShuffle(size, key)


def chunks(start: int, stop: int, size: int = CHUNK) -> Iterator[Ints]:
    """The numbers from `start` to `stop` - 1, in arrays of at most `size`."""
    return (np.arange(at, min(at + size, stop)) for at in range(start, stop, size))


class ListedShuffle:
    """Sorts the items by a random number each, which makes every order equally likely."""

    def __init__(self, size: int, key: bytes) -> None:
        self._items = np.argsort(_noise(key, size, "<u8"), kind="stable")
        self._positions = np.empty(size, np.int64)
        self._positions[self._items] = np.arange(size)

    def items(self, positions: Ints) -> Ints:
        return self._items[positions]

    def positions(self, items: Ints) -> Ints:
        return self._positions[items]


class FeistelShuffle:
    """Lays the positions out in a near-square grid, and rotates its rows and its columns in turn.

    Each row or column moves by its own random amount, read from a table. Less than one row of the grid is
    spare, so few positions land outside the range and have to go through again.
    """

    def __init__(self, size: int, key: bytes) -> None:
        self._size = size
        # Rows of odd length rotate by even permutations only, which would rule out half of all orders.
        self._width = isqrt(size) // 2 * 2
        self._height = -(-size // self._width)
        noise = _noise(key, ROUNDS // 2 * (self._height + self._width), "<u4").reshape(ROUNDS // 2, -1)
        self._row_shifts = noise[:, : self._height] % np.uint32(self._width)
        self._column_shifts = noise[:, self._height :] % np.uint32(self._height)

    def items(self, positions: Ints) -> Ints:
        return self._walk(self._mix, positions)

    def positions(self, items: Ints) -> Ints:
        return self._walk(self._unmix, items)

    def _walk(self, move: Callable[[Ints], Ints], cells: Ints) -> Ints:
        result = np.empty(len(cells), np.int64)
        for start in range(0, len(cells), CHUNK):
            result[start : start + CHUNK] = move(cells[start : start + CHUNK])
        outside = np.flatnonzero(result >= self._size)
        while len(outside):
            result[outside] = move(result[outside])
            outside = outside[result[outside] >= self._size]
        return result

    def _mix(self, cells: Ints) -> Ints:
        rows, columns = self._split(cells)
        for row_shifts, column_shifts in zip(self._row_shifts, self._column_shifts, strict=True):
            _add(columns, row_shifts.take(rows, mode="wrap"), self._width)
            _add(rows, column_shifts.take(columns, mode="wrap"), self._height)
        return self._join(rows, columns)

    def _unmix(self, cells: Ints) -> Ints:
        rows, columns = self._split(cells)
        for row_shifts, column_shifts in zip(self._row_shifts[::-1], self._column_shifts[::-1], strict=True):
            _subtract(rows, column_shifts.take(columns, mode="wrap"), self._height)
            _subtract(columns, row_shifts.take(rows, mode="wrap"), self._width)
        return self._join(rows, columns)

    def _split(self, cells: Ints) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
        rows = cells // self._width
        return rows.astype(np.uint32), (cells - rows * self._width).astype(np.uint32)

    def _join(self, rows: NDArray[np.uint32], columns: NDArray[np.uint32]) -> Ints:
        cells = rows.astype(np.int64)
        cells *= self._width
        cells += columns
        return cells


Shuffle = ListedShuffle | FeistelShuffle


def _noise(key: bytes, count: int, dtype: str) -> NDArray[np.unsignedinteger]:
    return np.frombuffer(hashlib.shake_128(key).digest(count * np.dtype(dtype).itemsize), dtype)


def _add(digits: NDArray[np.uint32], shifts: NDArray[np.unsignedinteger], modulus: int) -> None:
    # Of the two candidates, the wrong one is too large or has wrapped round. This is far cheaper than `%`.
    digits += shifts
    np.minimum(digits, digits - modulus, out=digits)


def _subtract(digits: NDArray[np.uint32], shifts: NDArray[np.unsignedinteger], modulus: int) -> None:
    digits -= shifts
    np.minimum(digits, digits + modulus, out=digits)
