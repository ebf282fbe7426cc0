"""One commit's episodes in mapped files, which outlast whatever later commits do to the dataset.

They include retired episodes, which earlier plans still show, unless those were erased.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from turnmill.core import tuning
from turnmill.core.arrays import Ints, slices_by_weight, values, whole
from turnmill.core.blocks import FIELD_PREFIX, with_columns
from turnmill.core.errors import TurnmillError
from turnmill.dataset.blocks import load_block
from turnmill.dataset.catalog import BlockRecord, Catalog
from turnmill.dataset.fetch import gather
from turnmill.dataset.folder import Store, signature
from turnmill.dataset.plans import PackedRows, RowIndex, retirements
from turnmill.dataset.retiring import unerased_ids
from turnmill.dataset.tables import decode_tables, encode_tables
from turnmill.episodes.block import Episodes
from turnmill.episodes.columns import READ_COLUMNS, EpisodeColumns
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.packing import TOKEN_COLUMNS, TokenRows, episode_rows, join_blocks
from turnmill.episodes.variety import varied_episodes
from turnmill.episodes.views import VIEW
from turnmill.planning.rows import Gaps, RowTable
from turnmill.training.cache import mapped_files

SPLITS = ("train", "validation")

# Goes up when the tables of a `_CacheFile` change, so that older files are not read.
_LAYOUT = 3
_STORED_BYTE_WEIGHT = 24


class _CacheFile:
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


class Snapshot:
    def __init__(self, store: Store, catalog: Catalog, cache: str) -> None:
        self.store, self.catalog, self.cache = store, catalog, cache
        runs = [run for split in SPLITS for run in _runs(catalog, split)]
        makers = {_name(catalog, run): partial(_encode, store, catalog, run) for run in runs}
        buffers = dict(zip(makers, mapped_files(cache, store.root, makers), strict=True))
        parts = [self._decode(run[0], buffers[_name(catalog, run)]) for run in runs]
        self._parts = {split: [part for part in parts if part.first.split == split] for split in SPLITS}

    def episodes(self, ids: Ints, split: str) -> pa.Table:
        parts = self._parts[split]
        return gather(ids, [part.first.first_id for part in parts], lambda n, some: parts[n].episodes(some))

    def token_rows(self, rows: Ints, split: str, retired: Gaps) -> pa.Table:
        """The stored tokens of packed rows, without the episodes that are `retired`."""
        parts = self._parts[split]
        firsts = [part.first.first_row for part in parts]
        return gather(rows, firsts, lambda n, some: parts[n].token_rows(some, retired))

    def table(self, as_of: int | None = None, split: str = "train") -> RowTable:
        """Which episodes each row holds, or held after the commit `as_of`."""
        catalog, parts = self.catalog, self._parts[split]
        known = retirements(catalog) if split == "train" else []
        retired = [each for each in known if as_of is None or each.commit <= as_of]
        if not catalog.settings.pack:
            return RowTable(retired)
        indexes = [(part.first, partial(self._row_index, split, n)) for n, part in enumerate(parts)]
        return PackedRows(catalog, retired, indexes)

    def first_tool_call(self) -> int | None:
        """The id of the first live training episode whose completion calls a tool."""
        retired = self.table().retired_ids
        for part in self._parts["train"]:
            messages = part.columns.tables.get("messages")
            if messages and "tool_calls" in messages.column_names:
                calls = messages["tool_calls"].is_valid().take(part.columns.tables["episodes"]["target"])
                ids = part.ids_at(np.flatnonzero(values(calls)))
                if len(ids := ids[~retired.holds(ids)]):
                    return int(ids[0])
        return None

    def varied_ids(self) -> Iterator[Ints]:
        """In chat format, a few live training episodes of each file, which have every form of message."""
        retired = self.table().retired_ids
        for part in self._parts["train"]:
            live = np.flatnonzero(~retired.holds(part.ids_at(np.arange(len(part.columns)))))
            yield part.ids_at(varied_episodes(part.columns, live))

    def __reduce__(self) -> tuple[Any, ...]:
        # A loader's worker maps the same files, which its parent keeps from being removed.
        return Snapshot, (self.store, self.catalog, self.cache)

    def _row_index(self, split: str, number: int) -> RowIndex:
        return self._parts[split][number].index()

    def _decode(self, first: BlockRecord, buffer: pa.Buffer) -> _CacheFile:
        try:
            return _CacheFile(first, decode_tables(buffer))
        except (pa.ArrowException, OSError) as error:
            raise TurnmillError(f"The reader's cache is damaged: {error}. Delete {self.cache}.") from error


def latest_snapshot(store: Store, catalog: Catalog, cache: str) -> Snapshot:
    """The snapshot of this commit, or of a later one if that removes its files while they are copied."""
    while True:
        try:
            return Snapshot(store, catalog, cache)
        except TurnmillError:
            before, catalog = catalog, store.catalog()
            if catalog == before:
                raise


def _runs(catalog: Catalog, split: str) -> list[Sequence[BlockRecord]]:
    """The blocks of each file. They are cut from the front, so an append changes only the last."""
    records = [record for record in catalog.blocks_of(split) if record.kept or len(unerased_ids(record))]
    weights = [
        max(sum(tally.bytes for tally in record.tallies), _STORED_BYTE_WEIGHT * record.weight)
        for record in records
    ]
    return [records[some] for some in slices_by_weight(np.array(weights, np.int64), tuning.CACHE_FILE_BYTES)]


def _name(catalog: Catalog, run: Sequence[BlockRecord]) -> str:
    first_id, first_row = run[0].first_id, run[0].first_row
    stored = [
        (each.conversations, each.outcomes, each.erased, each.first_id - first_id, each.first_row - first_row)
        for each in run
    ]
    return signature(_LAYOUT, catalog.settings.model_dump(), catalog.kept, stored)


def _encode(store: Store, catalog: Catalog, run: Sequence[BlockRecord]) -> pa.Buffer:
    block = _joined(store, catalog, run)
    tables = EpisodeColumns.of(block, catalog.kept).tables
    if messages := tables.get("messages"):
        tables["messages"] = with_columns(messages, content=messages["content"].cast(VIEW)).select(
            messages.column_names
        )
    index = {"ids": np.concatenate([unerased_ids(record) for record in run]) - run[0].first_id}
    if catalog.settings.pack:
        index = RowIndex.columns(index["ids"], episode_rows(block))
        tables |= TokenRows.of(block).tables
    return encode_tables(tables | {"index": pa.table(index)}, compressed=False)


def _joined(store: Store, catalog: Catalog, run: Sequence[BlockRecord]) -> Episodes:
    names = (*READ_COLUMNS, *TOKEN_COLUMNS, *(FIELD_PREFIX + name for name in catalog.kept))
    try:
        blocks = [_with_retired(load_block(store, record, names, catalog.settings)) for record in run]
    except OSError as error:
        raise TurnmillError(
            f"Cannot read {store.root}: {error}. Run `turnmill verify {store.root}`."
        ) from error
    return join_blocks(blocks, [record.first_row for record in run])


def _with_retired(block: Episodes) -> Episodes:
    """The conversations that have episodes to give, in which the retired ones count as kept."""
    if (is_retired := block.has_outcome(Outcome.RETIRED)).any():
        outcomes = np.where(is_retired, np.uint8(Outcome.KEPT), block.per_turn("outcome"))
        block = block.with_outcomes(outcomes, block.turns["duplicate_of"])
    return block.select(block.owns(Outcome.KEPT))
