"""Storing blocks of episodes, and loading the columns that a stage needs."""

from collections.abc import Collection
from itertools import pairwise

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from turnmill.config import EpisodeSettings
from turnmill.core.arrays import changes, run_offsets
from turnmill.core.blocks import Earlier, label_codes, with_columns
from turnmill.dataset.catalog import BlockRecord, SourceCounts, StoredFile
from turnmill.dataset.distinct import reduced, restored, stored_names
from turnmill.dataset.folder import Store
from turnmill.dataset.remembered import remembered
from turnmill.dataset.tables import decode_tables, encode_tables
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.packing import PACKING_COLUMNS, row_count, with_rows, without_rows

# What `Episodes.windows` and `Episodes.sizes` read.
WINDOW_COLUMNS = ("role", "skipped", "length")
COUNT_COLUMNS = ("source", "earlier", "duplicate_of", "retired_as", "row", *WINDOW_COLUMNS)
# What may change after a block is stored. Its file of outcomes has those of them that the block has.
OUTCOME_COLUMNS = {
    "conversations": ("like", "similarity", "holds", "valid_turns"),
    "turns": ("outcome", "duplicate_of", "retired_as", "row"),
}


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
    """The record of a block whose outcomes changed. Its Parquet file is then out of date."""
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
    return replace(
        record,
        outcomes=store.put("store/fates/", data, ".arrow"),
        tallies=count_outcomes(block),
        episodes=None,
    )


def pack_block(store: Store, record: BlockRecord, settings: EpisodeSettings) -> BlockRecord:
    """The record of the block with its kept episodes in rows."""
    assert settings.max_tokens
    block = load_block(store, record, {*COUNT_COLUMNS, *PACKING_COLUMNS})
    return save_outcomes(store, record, with_rows(block, settings.max_tokens))


def load_block(
    store: Store,
    record: BlockRecord,
    columns: Collection[str] | None = None,
    settings: EpisodeSettings | None = None,
) -> Episodes:
    """The block with its latest outcomes, and either all its columns or the named ones."""
    names = None if columns is None else {"size", "valid_turns", "outcome", *columns}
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

    return remembered(stored, names, load)


def count_outcomes(block: Episodes) -> tuple[SourceCounts, ...]:
    """The counts of each run of conversations from one source."""
    codes, names = label_codes(block.conversations["source"])
    earlier, outcomes = block.per_conversation("earlier"), block.per_turn("outcome")
    admitted = (
        block.has_items() & ~block.owns(Outcome.OVER_BUDGET, Outcome.ERASED) & (earlier <= Earlier.UNSEEN)
    )
    owners = block.owns(Outcome.KEPT) & (earlier != Earlier.TRAINED_ON)
    kept = block.rows(Outcome.KEPT)
    sizes = block.sizes(block.windows(kept))

    tallies = []
    for start, stop in pairwise(run_offsets(changes(codes))):
        rows = block.offsets[[start, stop]]
        counts = np.bincount(outcomes[slice(*rows)], minlength=max(Outcome) + 1)
        tallies.append(
            SourceCounts(
                source=names[codes[start]],
                outcomes={
                    outcome.label: int(counts[outcome]) for outcome in Outcome if outcome and counts[outcome]
                },
                admitted=int(admitted[start:stop].sum()),
                conversations=int(owners[start:stop].sum()),
                bytes=int(sizes[slice(*np.searchsorted(kept, rows))].sum()),
                rows=row_count(block, rows[1]) - row_count(block, rows[0]),
            )
        )
    return tuple(tallies)
