"""How blocks are encoded, where a runner does not fuse the steps on either side."""

import pickle
from typing import Any

import apache_beam as beam
import pyarrow as pa

from turnmill.core.blocks import Block, Conversations, Turns
from turnmill.episodes.block import Episodes


class BlockCoder(beam.coders.Coder):
    """Pickle, with a cheap size. Beam samples sizes between fused steps, by default through encoding."""

    def encode(self, value: Any) -> bytes:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

    def decode(self, encoded: bytes) -> Any:
        return pickle.loads(encoded)

    def estimate_size(self, value: Any) -> int:
        parts = vars(value).values() if isinstance(value, Block) else ()
        return sum(part.get_total_buffer_size() for part in parts if isinstance(part, pa.Table))


for _kind in (Block, Conversations, Turns, Episodes):
    beam.coders.registry.register_coder(_kind, BlockCoder)
