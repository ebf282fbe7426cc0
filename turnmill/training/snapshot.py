"""One commit's episodes in mapped files, which outlast whatever later commits do to the dataset."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from turnmill.core.arrays import Ints
from turnmill.core.errors import TurnmillError
from turnmill.dataset.catalog import BlockRecord, Catalog
from turnmill.dataset.fetch import gather
from turnmill.dataset.folder import Store
from turnmill.dataset.plans import PackedRows, RowIndex, retirements
from turnmill.dataset.reader_files import ReaderFile, blocks_by_file, encode_file, file_name
from turnmill.dataset.tables import decode_tables
from turnmill.episodes.variety import varied_episodes
from turnmill.planning.rows import Gaps, RowTable
from turnmill.training.cache import mapped_files

SPLITS = ("train", "validation")


class Snapshot:
    def __init__(self, store: Store, catalog: Catalog, cache: str) -> None:
        self.store, self.catalog, self.cache = store, catalog, cache
        runs = [run for split in SPLITS for run in blocks_by_file(catalog, split)]
        makers = {file_name(catalog, run): partial(encode_file, store, catalog, run) for run in runs}
        buffers = dict(zip(makers, mapped_files(cache, store.root, makers), strict=True))
        parts = [self._decode(run[0], buffers[file_name(catalog, run)]) for run in runs]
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

    def _decode(self, first: BlockRecord, buffer: pa.Buffer) -> ReaderFile:
        try:
            return ReaderFile(first, decode_tables(buffer))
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
