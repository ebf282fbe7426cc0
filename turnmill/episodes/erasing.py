"""Taking text out of a block. Its turns stay as empty places, so that ids, rows and counts hold."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pyarrow as pa

from turnmill.core.arrays import Flags, run_any, whole
from turnmill.core.blocks import REJECTED, with_columns, without_unused_labels
from turnmill.episodes.block import LOGGED, Episodes
from turnmill.episodes.outcomes import RATED_OUT, WANTED, Outcome
from turnmill.episodes.packing import needed_token_ids

# All that an erased turn keeps, and all that a conversation keeps once it has no other turns.
_OF_TURNS = ("outcome", "row")
_OF_CONVERSATIONS = ("source", "kind", "size", "validation", "earlier", "valid_turns")


def erased(block: Episodes, turns: Flags) -> Episodes:
    """The block with nothing of these turns, not even hashes. They must end their conversations."""
    block = block.valid_only(~turns)
    heads, emptied = block.conversations, ~run_any(~turns, block.offsets)
    return replace(
        block,
        conversations=_blanked(heads, emptied, set(heads.column_names) - set(_OF_CONVERSATIONS)),
        turns=_blanked(block.turns, turns, set(block.turns.column_names) - set(_OF_TURNS)),
    )


def without_filtered_text(block: Episodes) -> Episodes:
    """Where an episode was filtered out, its conversation keeps only the turns that others need."""
    needed = block.windows(block.turns_with(*WANTED, *RATED_OUT)).covered(block.turns.num_rows)
    is_touched = block.owns(Outcome.REMOVED)[block.owner]
    unneeded = is_touched & ~needed
    turns = _blanked(
        block.turns, unneeded, {"text", "reasoning", "calls", LOGGED, REJECTED} & {*block.turns.column_names}
    )
    if "token_ids" in turns.column_names:
        turns = with_columns(turns, token_ids=needed_token_ids(block, (*WANTED, *RATED_OUT), ~is_touched))
    # A family is often the text of the first turn.
    heads = _blanked(block.conversations, unneeded[block.offsets[:-1]], ("family",))
    return replace(block, conversations=heads, turns=turns)


def _blanked(table: pa.Table, rows: Flags, names: Collection[str]) -> pa.Table:
    # Taking copies the values that stay. A mask alone would leave the others in the buffers.
    others = pa.array(np.arange(len(rows)), mask=rows)
    columns = {name: without_unused_labels(whole(table[name]).take(others)) for name in names}
    if "text" in columns:
        columns["text"] = columns["text"].fill_null("")
    return with_columns(table, **columns)
