import hashlib
from collections import Counter
from math import isqrt

import numpy as np
import pytest

from turnmill.planning import Plan, Segment
from turnmill.planning.shuffle import CHUNK, LISTED, shuffle


def order(size, seed=0, number=0):
    """One pass of a plan that needs no padding."""
    return Plan((Segment(0, size, 1, number + 1, 1, seed),)).batches(number * size, (number + 1) * size)[0]


def assert_uniform(counts):
    """Chi-squared is within five standard deviations of its mean, on either side."""
    counts = np.ravel(counts)
    freedom = len(counts) - 1
    statistic = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    assert abs(statistic - freedom) < 5 * (2 * freedom) ** 0.5


def is_odd(items):
    items, swaps = items.tolist(), 0
    for position in range(len(items)):
        while (item := items[position]) != position:
            items[position], items[item] = items[item], item
            swaps += 1
    return swaps % 2


@pytest.mark.parametrize("size", [1, 2, 3, 64, LISTED, LISTED + 1, 65**2, 66**2, 66**2 + 1, 2 * CHUNK + 7])
def test_a_shuffle_is_a_permutation_with_an_inverse(size):
    permutation, positions = shuffle(size, "test", 1), np.arange(size)
    items = permutation.items(positions)
    assert np.array_equal(np.sort(items), positions)
    assert np.array_equal(permutation.positions(items), positions)


@pytest.mark.parametrize("size", [LISTED + 1, 2**32 + 1, 10**10])
def test_the_vector_code_equals_plain_arithmetic(size):
    width = isqrt(size) // 2 * 2
    height = -(-size // width)
    noise = hashlib.shake_128(f"test {size:x} -1f".encode()).digest(12 * (height + width))

    def word(index):
        return int.from_bytes(noise[4 * index : 4 * index + 4], "little")

    def item(position):
        row, column = divmod(position, width)
        for table in range(0, 3 * (height + width), height + width):
            column = (column + word(table + row)) % width
            row = (row + word(table + height + column)) % height
        cell = row * width + column
        return cell if cell < size else item(cell)

    permutation, positions = shuffle(size, "test", -31), np.linspace(0, size - 1, 1000).astype(np.int64)
    items = permutation.items(positions)
    assert items.tolist() == [item(position) for position in positions.tolist()]
    assert np.array_equal(permutation.positions(items), positions)


@pytest.mark.parametrize(("size", "orders"), [(2, 2), (3, 6), (4, 24), (5, 120)])
def test_every_order_of_a_small_set_is_equally_likely(size, orders):
    passes = 40 * orders
    ids = Plan((Segment(0, size, size, passes, 1, 0),)).batches(0, passes).episode_ids
    counts = Counter(map(tuple, ids.reshape(passes, size).tolist()))
    assert len(counts) == orders
    assert_uniform(list(counts.values()))


@pytest.mark.parametrize("size", [LISTED + 1, 100_003])
def test_positions_and_their_pairs_are_uniform_over_seeds(size):
    positions = np.array([0, 1, isqrt(size) // 2 * 2, size - 1])
    items = np.array([shuffle(size, "test", seed).items(positions) for seed in range(3000)])
    for other in items.T[1:]:
        assert_uniform(np.bincount(items[:, 0] * 10 // size * 10 + other * 10 // size, minlength=100))
        assert_uniform(np.bincount((other - items[:, 0]) % size % 16))


@pytest.mark.parametrize("size", [16, 256, 65**2, 66**2, 4**7])
def test_odd_and_even_permutations_are_both_reached(size):
    assert 8 <= sum(is_odd(order(size, seed)) for seed in range(40)) <= 32


@pytest.mark.parametrize("size", [3000, LISTED + 1, 250_000])
def test_neighbours_are_unrelated(size):
    ids, width = order(size), isqrt(size) // 2 * 2
    limit = 4.5 / size**0.5
    assert abs(np.corrcoef(np.arange(size), ids)[0, 1]) < limit
    for lag in (1, 2, width):
        assert abs(np.corrcoef(ids[:-lag], ids[lag:])[0, 1]) < limit
        gaps = (ids[lag:] - ids[:-lag]) % size
        assert_uniform(np.bincount(gaps * 50 // size))
        # Random gaps miss a share 1/e of all values; any lattice in the order would make them miss more.
        assert len(np.unique(gaps)) / len(gaps) == pytest.approx(1 - 1 / np.e, abs=limit)


@pytest.mark.parametrize("size", [500, 20_000])
def test_no_seed_or_pass_resembles_another(size):
    orders = [order(size, seed, number) for seed in (-1, 0, 1, 2, 2**32, 2**64) for number in range(3)]
    for index, one in enumerate(orders):
        for other in orders[:index]:
            assert np.count_nonzero(one == other) < 10
            assert abs(np.corrcoef(one, other)[0, 1]) < 4.5 / size**0.5
