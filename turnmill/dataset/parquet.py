"""The Parquet files that users read: episodes and manifests."""

import posixpath
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from turnmill.config import EpisodeSettings
from turnmill.core import tuning
from turnmill.core.arrays import Ints, slices_by_weight
from turnmill.core.blocks import FIELD_PREFIX
from turnmill.core.fingerprints import combine, scramble
from turnmill.dataset.blocks import load_block, pack_block
from turnmill.dataset.catalog import BlockRecord, Catalog, StoredFile
from turnmill.dataset.folder import Store
from turnmill.episodes.block import Episodes
from turnmill.episodes.columns import READ_COLUMNS, EpisodeColumns
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.packing import episode_rows, row_count
from turnmill.planning import MANIFEST_SCHEMA, Plan

# Readers decode a row group at a time, and contexts decode to many times their size on disk.
_ROW_GROUP_BYTES = 48 << 20
_FEWEST_ROWS, _LARGEST_GROUP = 512, 5  # a group grows to hold this many rows, up to this many times
_SLOTS_A_ROW_GROUP = 1 << 18

# Each context starts with the one before it, and this encoding stores only the difference.
_ENCODINGS = {
    "context": "DELTA_BYTE_ARRAY",
    "continuation": "DELTA_LENGTH_BYTE_ARRAY",
    **dict.fromkeys(["episode_id", "bytes", "tokens", "turn", "record"], "DELTA_BINARY_PACKED"),
}


def numbered_blocks(catalog: Catalog) -> Iterator[BlockRecord]:
    """The blocks with the ids and rows that they now start at. One whose ids move is written again."""
    starts = {"train": (0, 0), "validation": (0, 0)}
    for block in catalog.blocks:
        first_id, first_row = starts[block.split]
        episodes = block.episodes if block.first_id == first_id else None
        numbered = replace(block, first_id=first_id, first_row=first_row, episodes=episodes)
        starts[block.split] = numbered.next_id, numbered.next_row if catalog.settings.pack else 0
        yield numbered if block.kept else replace(numbered, digest=0, episodes=None)


def file_count(record: BlockRecord, blocks: int) -> int:
    """How many Parquet files a block gets, in a dataset of this many blocks.

    A file that loses an episode is written again, so small files make that cheap. Each commit reads a little
    of every block, and in a large dataset that outweighs the writing. Such a one is spared the many files.
    """
    if record.split != "train":
        return 1  # the ids of all later episodes move when one is lost
    return max(min(record.text_bytes // tuning.EPISODE_FILE_BYTES, tuning.EPISODE_FILES // blocks), 1)


def write_episodes(
    store: Store, record: BlockRecord, settings: EpisodeSettings, kept: Sequence[str], count: int = 1
) -> BlockRecord:
    """Write those of the block's Parquet files that it lacks, in the size of which it would have `count`."""
    if settings.pack:
        record = pack_block(store, record, settings)
    names = [*READ_COLUMNS, "key", "row", *(FIELD_PREFIX + name for name in kept)]
    block = load_block(store, record, names, settings)
    columns, ids = EpisodeColumns.of(block, kept), record.ids()
    weights, files = _discounted(columns.weights()), record.episode_files()

    def encoded(places: Ints) -> pa.Buffer:
        groups = (places[some] for some in slices_by_weight(weights[places], _ROW_GROUP_BYTES))
        return _encode_episodes(columns.uncopied(each, ids[each], shared=True) for each in groups)

    # Each file is encoded while the one before it waits for the disk or the bucket.
    with ThreadPoolExecutor(1) as storing:
        new = {
            first: storing.submit(store.put, record.episode_prefix(first), encoded(places), ".parquet")
            for first, places in _missing_files(files, ids, count)
        }
    files |= {first: stored.result() for first, stored in new.items()}
    written = {first: stored for first, stored in sorted(files.items()) if stored}
    return replace(record, digest=episodes_digest(block, ids)).with_episode_files(written)


def _missing_files(files: dict[int, StoredFile | None], ids: Ints, count: int) -> Iterator[tuple[int, Ints]]:
    """The first id of each file that is to be written, and the places of its episodes among the `ids`."""
    bounds = [*np.searchsorted(ids, [*files]), len(ids)]
    for stored, (start, stop) in zip(files.values(), pairwise(bounds), strict=True):
        if not stored and (size := stop - start):
            for places in np.array_split(np.arange(start, stop), np.clip(count * size // len(ids), 1, size)):
                yield int(ids[places[0]]), places


def _discounted(weights: Ints) -> Ints:
    """Each row group stores its first context in full. So a group of very long ones may be larger."""
    discounted: Ints = np.clip(_ROW_GROUP_BYTES // _FEWEST_ROWS, weights // _LARGEST_GROUP, weights)
    return discounted


def episodes_digest(block: Episodes, ids: Ints) -> int:
    """A sum over the kept episodes and their ids, so it does not depend on where blocks end."""
    keys = block.per_turn("key")[block.turns_with(Outcome.KEPT)]
    if row_count(block):
        # A row is known by its first episode, since its number changes where blocks are joined.
        _, firsts, rows = np.unique(episode_rows(block), return_index=True, return_inverse=True)
        keys = combine(keys, ids[firsts][rows].astype(np.uint64))
    # JSON readers lose digits past 53 bits.
    return int(scramble(combine(keys, ids.astype(np.uint64))).sum()) % 2**53


def manifest_ranges(plan: Plan) -> Iterator[tuple[int, int]]:
    """The steps of each manifest file."""
    lines = plan.table.episodes_per_row * max(segment.batch_size for segment in plan.segments)
    steps = max(1, tuning.MANIFEST_LINES_A_FILE // lines)
    for start in range(0, plan.total_steps, steps):
        yield start, min(start + steps, plan.total_steps)


def manifest_steps(catalog: Catalog) -> list[tuple[int, int]]:
    """The steps of each manifest file that was written, which is named after the first."""
    starts = [int(posixpath.basename(stored.path).partition("-")[0]) for stored in catalog.manifests]
    return list(pairwise([*starts, catalog.plan().plan.total_steps]))


def write_manifest(store: Store, plan: Plan, start: int, stop: int) -> StoredFile:
    steps = max(1, _SLOTS_A_ROW_GROUP // plan.segment_at(start).batch_size)
    encodings = dict.fromkeys(["epoch", "step", "slot", "episode_id"], "DELTA_BINARY_PACKED")
    sink = pa.BufferOutputStream()
    with _writer(
        sink, MANIFEST_SCHEMA, encodings, use_dictionary=False, write_statistics=["epoch", "step"]
    ) as writer:
        for first in range(start, stop, steps):
            writer.write_table(plan.manifest(first, min(first + steps, stop)), _SLOTS_A_ROW_GROUP)
    return store.put(f"manifests/{start:012}-", sink.getvalue(), ".parquet")


def _encode_episodes(row_groups: Iterator[pa.Table]) -> pa.Buffer:
    first = next(row_groups)
    encodings = {name: _ENCODINGS[name] for name in first.column_names if name in _ENCODINGS}
    repetitive = [path for each in first.schema if each.name not in encodings for path in _leaves(each)]
    # Past its limit Parquet gives up on a dictionary, and would store a message again for each prompt.
    limit = {"dictionary_pagesize_limit": 1 << 30} if "prompt" in first.column_names else {}
    sink = pa.BufferOutputStream()
    with _writer(
        sink, first.schema, encodings, use_dictionary=repetitive, write_statistics=["episode_id"], **limit
    ) as writer:
        writer.write_table(first)
        for table in row_groups:
            writer.write_table(table.cast(first.schema))
    return sink.getvalue()


def _leaves(field: pa.Field) -> list[str]:
    """The paths by which Parquet knows the columns inside a field."""
    step = "list." if pa.types.is_list(field.type) else ""
    inner = (path for index in range(field.type.num_fields) for path in _leaves(field.type.field(index)))
    return [f"{field.name}.{step}{path}" for path in inner] or [field.name]


def _writer(
    sink: pa.BufferOutputStream, schema: pa.Schema, encodings: dict[str, str], **options: Any
) -> pq.ParquetWriter:
    # Without Arrow's own schema in the file, views and dictionaries read back as ordinary strings.
    return pq.ParquetWriter(
        sink,
        schema,
        column_encoding=encodings,
        compression="zstd",
        compression_level=1,
        store_schema=False,
        **options,
    )
