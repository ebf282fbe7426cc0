"""The tables from which the reader gives batches. `turnmill verify` builds them too, with this same code.

They include retired episodes, which earlier plans still show, unless those were erased.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from turnmill.core import tuning
from turnmill.core.arrays import Ints, slices_by_weight, values, whole
from turnmill.core.blocks import FIELD_PREFIX, with_columns
from turnmill.core.errors import TurnmillError
from turnmill.dataset.blocks import load_block
from turnmill.dataset.catalog import BlockRecord, Catalog
from turnmill.dataset.folder import Store, signature
from turnmill.dataset.plans import RowIndex
from turnmill.dataset.scan import ScannedBlock, in_parallel
from turnmill.dataset.tables import encode_tables
from turnmill.episodes.block import Episodes
from turnmill.episodes.columns import READ_COLUMNS, EpisodeColumns
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.packing import TOKEN_COLUMNS, TokenRows, episode_rows, join_blocks
from turnmill.episodes.views import VIEW
from turnmill.planning.rows import Gaps

# This goes up when the tables of a `ReaderFile` change, so that older files in a cache are not read.
_LAYOUT = 4
_STORED_BYTE_WEIGHT = 24


class ReaderFile:
    """The episodes of one file. It counts ids and rows from 0, since validation's move at each commit."""

    def __init__(self, first: BlockRecord, tables: dict[str, pa.Table]) -> None:
        self.first, self.columns = first, EpisodeColumns(tables)
        self._index = {name: values(tables["index"][name]) for name in tables["index"].column_names}
        self._ids: Ints = self._index["ids"]
        self._tokens = TokenRows(tables) if "pieces" in tables else None

    def episodes(self, ids: Ints) -> pa.Table:
        places = ids - self.first.first_id
        if self._ids[-1] >= len(self._ids):
            places = np.searchsorted(self._ids, places)
        return self.columns.uncopied(places, ids)

    def ids_at(self, places: Ints) -> Ints:
        return self.first.first_id + self._ids[places]

    def index(self) -> RowIndex:
        return RowIndex(self.first.first_id, self.first.first_row, **self._index)

    def token_rows(self, rows: Ints, retired: Gaps) -> pa.Table:
        assert self._tokens
        is_out = (lambda places: retired.holds(self.ids_at(places))) if retired else None
        table = self._tokens.table(rows - self.first.first_row, is_out)
        places = whole(table["places"])
        ids = pa.ListArray.from_arrays(places.offsets, self.ids_at(values(places.values)))
        return table.drop_columns("places").append_column("episode_ids", ids)


def blocks_by_file(catalog: Catalog, split: str) -> list[Sequence[BlockRecord]]:
    """The blocks of each file. They are cut from the front, so an append changes only the last."""
    records = [record for record in catalog.blocks_of(split) if record.kept or len(record.unerased_ids())]
    weights = [
        max(sum(tally.bytes for tally in record.tallies), _STORED_BYTE_WEIGHT * record.weight)
        for record in records
    ]
    return [records[some] for some in slices_by_weight(np.array(weights, np.int64), tuning.CACHE_FILE_BYTES)]


def file_name(catalog: Catalog, run: Sequence[BlockRecord]) -> str:
    first_id, first_row = run[0].first_id, run[0].first_row
    stored = [
        (each.conversations, each.outcomes, each.erased, each.first_id - first_id, each.first_row - first_row)
        for each in run
    ]
    return signature(_LAYOUT, catalog.settings.model_dump(), catalog.kept, stored)


def encode_file(store: Store, catalog: Catalog, run: Sequence[BlockRecord]) -> pa.Buffer:
    block = _joined(store, catalog, run)
    tables = EpisodeColumns.of(block, catalog.kept).tables
    if messages := tables.get("messages"):
        tables["messages"] = with_columns(messages, content=messages["content"].cast(VIEW)).select(
            messages.column_names
        )
    index = {"ids": np.concatenate([record.unerased_ids() for record in run]) - run[0].first_id}
    if catalog.settings.pack:
        index = RowIndex.columns(index["ids"], episode_rows(block))
        tables |= TokenRows.of(block).tables
    return encode_tables(tables | {"index": pa.table(index)}, compressed=False)


def _joined(store: Store, catalog: Catalog, run: Sequence[BlockRecord]) -> Episodes:
    names = (*READ_COLUMNS, *TOKEN_COLUMNS, *(FIELD_PREFIX + name for name in catalog.kept))

    def load(record: BlockRecord) -> Episodes:
        block = ScannedBlock(0, record, load_block(store, record, names, catalog.settings)).as_numbered()
        return block.select(block.owns(Outcome.KEPT))

    try:
        blocks = list(in_parallel(load, run, lambda record: record.weight))
    except OSError as error:
        raise TurnmillError(
            f"Cannot read {store.root}: {error}. Run `turnmill verify {store.root}`."
        ) from error
    return join_blocks(blocks, [record.first_row for record in run])
