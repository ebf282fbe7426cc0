"""Episodes by id."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from turnmill.arrays import Ints, split_by
from turnmill.episodes.columns import EpisodeColumns
from turnmill.store.blocks import load_block
from turnmill.store.catalog import Catalog
from turnmill.store.folder import Store


def fetch_episodes(store: Store, catalog: Catalog, ids: Ints, split: str = "train") -> pa.Table:
    """A few rows, straight from the store. It loads each block that holds one, and keeps none."""
    records = [record for record in catalog.blocks_of(split) if record.kept]

    def load(number: int) -> EpisodeColumns:
        return EpisodeColumns.of(load_block(store, records[number], settings=catalog.settings), catalog.kept)

    return gather_episodes(ids, [record.first_id for record in records], load)


def gather_episodes(ids: Ints, first_ids: Sequence[int], holder: Callable[[int], EpisodeColumns]) -> pa.Table:
    """The rows of these episodes in the order asked, from holders that start at `first_ids`."""
    holders = np.searchsorted(first_ids, ids, "right") - 1
    tables = [
        holder(number).table(some - first_ids[number], first_ids[number])
        for number, some in split_by(ids, holders)
    ]
    if len(tables) == 1:
        return tables[0]
    return pa.concat_tables(tables).take(np.argsort(np.argsort(holders, kind="stable")))
