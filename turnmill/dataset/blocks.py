"""Storing blocks of episodes, and loading the columns that a stage needs."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from turnmill.config import EpisodeSettings
from turnmill.core import tuning
from turnmill.core.arrays import changes, run_offsets
from turnmill.core.blocks import Earlier, Rating, label_codes, with_columns
from turnmill.dataset.catalog import BlockRecord, SourceCounts, StoredFile
from turnmill.dataset.folder import Store
from turnmill.dataset.tables import Tables, decode_tables, encode_tables, reduced, restored, stored_names
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.packing import TOKEN_COLUMNS, row_count, with_rows, with_tree_sizes, without_rows
from turnmill.episodes.ratings import FEEDBACK, RATING_COLUMNS, counted_ratings

# What `Episodes.windows` and `Episodes.sizes` read.
WINDOW_COLUMNS = ("role", "skipped", "length")
COUNT_COLUMNS = ("source", "earlier", "duplicate_of", "row", "loss_tokens", *WINDOW_COLUMNS, *RATING_COLUMNS)
# These columns may change after a block is stored, so they go to a small file of their own.
OUTCOME_COLUMNS = {
    "conversations": ("like", "similarity", "holds", "valid_turns"),
    "turns": ("outcome", "duplicate_of", "retired_as", "row", "computed", FEEDBACK),
}


_Key = tuple[str, frozenset[str] | None]  # a file's checksum, and the columns

_KEPT_COMMITS = 10
_in_use: list["RememberedTables"] = []


class RememberedTables:
    """A watch's memory of the columns that every commit reads of the committed blocks, such as fingerprints.

    A stored file never changes, so what was checked once stays good.
    """

    def __init__(self) -> None:
        self._tables: dict[_Key, Tables] = {}
        self._last_read: dict[_Key, int] = {}
        self._commit = self._bytes = 0

    @contextmanager
    def for_commit(self) -> Iterator[None]:
        """A commit's stages get their store by pickling, so they find this through the process."""
        self._commit += 1
        self._last_read = {
            key: at for key, at in self._last_read.items() if self._commit - at <= _KEPT_COMMITS
        }
        self._tables = {key: tables for key, tables in self._tables.items() if key in self._last_read}
        self._bytes = sum(map(_size, self._tables.values()))
        _in_use.append(self)
        try:
            yield
        finally:
            _in_use.remove(self)

    def load(self, stored: StoredFile, names: Collection[str] | None, load: Callable[[], Tables]) -> Tables:
        key = stored.checksum, None if names is None else frozenset(names)
        tables = self._tables.get(key) or load()
        # A block's text is read only by the commit that stores it, and is not worth keeping.
        recurs = self._last_read.get(key, self._commit) < self._commit
        if (
            recurs
            and key not in self._tables
            and self._bytes + _size(tables) <= tuning.REMEMBERED_TABLE_BYTES
        ):
            self._tables[key] = tables
            self._bytes += _size(tables)
        self._last_read[key] = self._commit
        return dict(tables)


def _size(tables: Tables) -> int:
    return sum(table.get_total_buffer_size() for table in tables.values())


def save_block(store: Store, block: Episodes, split: str, commit: int) -> BlockRecord:
    data = encode_tables(reduced(block.conversations, block.turns))
    return BlockRecord(
        split=split,
        commit=commit,
        turns=block.turns.num_rows,
        is_gathered=block.conversations["identity"].null_count < len(block),
        conversations=store.put("store/blocks/", data, ".arrow"),
        tallies=count_outcomes(block),
        text_bytes=int(block.per_turn("length").sum()),
    )


def save_outcomes(store: Store, record: BlockRecord, block: Episodes) -> BlockRecord:
    """The record of a block whose outcomes changed. Its Parquet files are left for the caller to judge."""
    if record.split == "validation" and record.rows:
        # No plan orders these rows, so they are made again from what is left.
        block = without_rows(block)
    tables = {"conversations": block.conversations, "turns": block.turns}
    data = encode_tables(
        {
            name: table.select([each for each in OUTCOME_COLUMNS[name] if each in table.column_names])
            for name, table in tables.items()
        }
    )
    return replace(record, outcomes=store.put("store/fates/", data, ".arrow"), tallies=count_outcomes(block))


def pack_block(store: Store, record: BlockRecord, settings: EpisodeSettings) -> BlockRecord:
    """The record of the block with its kept episodes in rows. Rows that it has already stay as they are.

    What training rows cost is counted anew, since some may have lost episodes.
    """
    assert settings.max_tokens
    if record.rows and record.split != "train":
        return record
    block = load_block(store, record, {*COUNT_COLUMNS, *TOKEN_COLUMNS})
    if not record.rows:
        block = with_rows(block, settings.max_tokens, as_trees=settings.pack == "tree")
    return save_outcomes(store, record, with_tree_sizes(block) if record.split == "train" else block)


def load_block(
    store: Store,
    record: BlockRecord,
    columns: Collection[str] | None = None,
    settings: EpisodeSettings | None = None,
) -> Episodes:
    """The block with its latest outcomes, and either all its columns or the named ones."""
    names = None if columns is None else {"size", "valid_turns", "outcome", "retired_as", *columns}
    if names and "skipped" in names:
        names.add("pinned")  # it says where the skipped turns begin
    tables = load_tables(store, record.conversations, names)
    if record.outcomes:
        for name, later in load_tables(store, record.outcomes).items():
            tables[name] = with_columns(
                tables[name], **dict(zip(later.column_names, later.columns, strict=True))
            )
    return Episodes(tables["conversations"], tables["turns"], settings=settings or EpisodeSettings())


def load_tables(
    store: Store, stored: StoredFile, names: Collection[str] | None = None
) -> dict[str, pa.Table]:
    def load() -> dict[str, pa.Table]:
        if names is None:
            tables = decode_tables(store.get(stored))
        else:
            wanted = stored_names(names)
            with store.open(stored) as file:
                tables = decode_tables(file, lambda _, name: name in wanted)
        return restored(tables, names) if "distinct" in tables else tables

    return _in_use[-1].load(stored, names, load) if _in_use else load()


def count_outcomes(block: Episodes) -> tuple[SourceCounts, ...]:
    """The counts of each run of conversations from one source."""
    codes, names = label_codes(block.conversations["source"])
    earlier, outcomes = block.per_conversation("earlier"), block.per_turn("outcome")
    admitted = (
        block.has_items() & ~block.owns(Outcome.OVER_BUDGET, Outcome.ERASED) & (earlier <= Earlier.UNSEEN)
    )
    owners = block.owns(Outcome.KEPT) & (earlier != Earlier.TRAINED_ON)
    kept = block.turns_with(Outcome.KEPT)
    sizes, ratings = block.sizes(block.windows(kept)), counted_ratings(block)
    lengths = block.per_turn("length")[kept]
    loss = block.per_turn("loss_tokens")[kept] if "loss_tokens" in block.turns.column_names else 0 * kept

    tallies = []
    for start, stop in pairwise(run_offsets(changes(codes))):
        rows = block.offsets[[start, stop]]
        own = slice(*np.searchsorted(kept, rows))
        counts = np.bincount(outcomes[slice(*rows)], minlength=max(Outcome) + 1)
        rated = np.bincount(ratings[slice(*rows)], minlength=len(Rating))
        tallies.append(
            SourceCounts(
                source=names[codes[start]],
                outcomes={
                    outcome.label: int(counts[outcome]) for outcome in Outcome if outcome and counts[outcome]
                },
                admitted=int(admitted[start:stop].sum()),
                conversations=int(owners[start:stop].sum()),
                bytes=int(sizes[own].sum()),
                rows=row_count(block, rows[1]) - row_count(block, rows[0]),
                ratings={each.name.lower(): int(rated[each]) for each in Rating if each and rated[each]},
                continuation_bytes=int(lengths[own].sum()),
                loss_tokens=int(loss[own].sum()),
            )
        )
    return tuple(tallies)
