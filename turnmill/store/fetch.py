"""A few episodes by id, straight from the stored blocks."""

import numpy as np
import pyarrow as pa

from turnmill.arrays import Ints, split_by
from turnmill.episodes.block import Fate
from turnmill.episodes.columns import EpisodeColumns, plain
from turnmill.store.blocks import load_block
from turnmill.store.catalog import Catalog
from turnmill.store.folder import Store


def fetch_episodes(store: Store, catalog: Catalog, ids: Ints, split: str = "train") -> pa.Table:
    """The rows of these episodes, in the order asked. It loads each block that holds one, and keeps none."""
    records = [record for record in catalog.blocks_of(split) if record.kept]
    holders = np.searchsorted([record.first_id for record in records], ids, "right") - 1
    tables = []
    for number, some in split_by(ids, holders):
        block = load_block(store, records[number], settings=catalog.settings)
        rows = block.rows(Fate.KEPT)[some - records[number].first_id]
        windows = block.windows(rows)
        tables.append(plain(EpisodeColumns(block, catalog.kept).table(windows, block.sizes(windows), some)))
    return pa.concat_tables(tables).take(np.argsort(np.argsort(holders, kind="stable")))
