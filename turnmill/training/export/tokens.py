"""Token ids and labels, a sequence a line, so that no trainer can let one attend to another."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from turnmill.core.arrays import Ints, slices_by_weight, values, whole
from turnmill.episodes.block import Episodes
from turnmill.episodes.columns import EpisodeColumns
from turnmill.episodes.packing import sequence_tables
from turnmill.episodes.tokenizer import load_encoder

SCHEMA = pa.schema(
    [
        ("input_ids", pa.list_(pa.int32())),
        ("attention_mask", pa.list_(pa.int8())),
        ("labels", pa.list_(pa.int32())),
        ("episode_ids", pa.list_(pa.int64())),
    ]
)
_BYTES_AT_ONCE = 4 << 20


def block_sequences(block: Episodes, ids: Ints) -> Iterator[pa.Table]:
    """The sequences of the block's kept episodes, which have these ids, in reading order."""
    for table in _stored(block, ids) if block.settings.pack else _encoded(block, ids):
        tokens = whole(table["input_ids"])
        ones = pa.ListArray.from_arrays(tokens.offsets, np.ones(len(tokens.values), np.int8))
        yield table.append_column("attention_mask", ones).select(SCHEMA.names).cast(SCHEMA)


def _stored(block: Episodes, ids: Ints) -> Iterator[pa.Table]:
    for table in sequence_tables(block):
        places = whole(table["places"])
        yield table.append_column(
            "episode_ids", pa.ListArray.from_arrays(places.offsets, ids[values(places.values)])
        )


def _encoded(block: Episodes, ids: Ints) -> Iterator[pa.Table]:
    """An episode joins the sequence of the next one in its conversation, if its tokens open that one's."""
    columns, encoder = EpisodeColumns.of(block, ()), load_encoder(block.settings)
    conversations = values(columns.tables["episodes"]["owner"])
    schema, sequences = SCHEMA.remove(SCHEMA.get_field_index("attention_mask")), list[dict[str, Any]]()
    for some in slices_by_weight(columns.weights(), _BYTES_AT_ONCE):
        places = np.arange(some.start, some.stop)
        for place, episode in zip(places, columns.table(places, ids[some]).to_pylist(), strict=True):
            new = encoder.example(episode) | {"episode_ids": [episode["episode_id"]]}
            if place and conversations[place] == conversations[place - 1]:
                last, size = sequences[-1], len(sequences[-1]["input_ids"])
                if new["input_ids"][:size] == last["input_ids"]:
                    new["labels"][:size], new["episode_ids"][:0] = last["labels"], last["episode_ids"]
                    sequences.pop()
            sequences.append(new)
        finished = len(sequences) - (some.stop < len(columns))
        yield pa.Table.from_pylist(sequences[:finished], schema)
        del sequences[:finished]
