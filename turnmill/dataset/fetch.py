"""Episodes by id."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from turnmill.core.arrays import Ints, runs_of
from turnmill.dataset.blocks import load_block
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.folder import Store
from turnmill.episodes.columns import EpisodeColumns
from turnmill.episodes.views import plain_table


def fetch_episodes(store: Store, catalog: Catalog, ids: Ints, split: str = "train") -> pa.Table:
    """A few live episodes, straight from the store. It loads each block that holds one, and keeps none."""
    records = [record for record in catalog.blocks_of(split) if record.kept]

    def load(number: int, some: Ints) -> pa.Table:
        block = load_block(store, records[number], settings=catalog.settings)
        return EpisodeColumns.of(block, catalog.kept).uncopied(
            np.searchsorted(records[number].ids(), some), some
        )

    return gather(ids, [record.first_id for record in records], load)


def gather(numbers: Ints, firsts: Sequence[int], load: Callable[[int, Ints], pa.Table]) -> pa.Table:
    """A line for each of the numbers, in the order asked, from parts that start at the `firsts`."""
    if len(firsts) == 1 or not len(numbers):
        return plain_table([load(0, numbers)])
    # NumPy sorts narrow integers in linear time.
    parts = (np.searchsorted(firsts, numbers, "right") - 1).astype(np.min_scalar_type(len(firsts)))
    by_part, order = np.argsort(parts, kind="stable"), np.empty(len(numbers), np.int64)
    order[by_part] = np.arange(len(numbers))
    return plain_table([load(part, some) for part, some in runs_of(numbers[by_part], parts[by_part])], order)
