"""Reading an evaluation set, whose items are then looked for in conversations."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from turnmill.cleaning.gather import gather_alone
from turnmill.cleaning.turns import merge_speaker_turns, turn_texts
from turnmill.cleaning.words import BYTES_AT_ONCE, Ragged, words_of
from turnmill.config import Source
from turnmill.core.arrays import offsets_of, run_sums, slices_by_weight, string_offsets
from turnmill.core.blocks import Conversations, Kind, Role, Rows, stacked
from turnmill.core.errors import ShardError, UsageError
from turnmill.core.terminal import excerpt
from turnmill.dedupe.protected import ItemIndex
from turnmill.reading import Span, find_shards, read_spans
from turnmill.reading.deciding import decided
from turnmill.storage.files import Files


class Items(NamedTuple):
    """The items of one set, in the order of its records."""

    texts: pa.LargeListArray  # the turns of each
    words: Ragged  # of each of those turns


def read_items(source: Source, files: Files) -> Items:
    """An item is the field named `text`; or else a pair's context, the user's turns, or a statement."""
    where = ", ".join(source.path)
    if source.layout == "auto" and source.fields.names() == [source.fields.text]:
        source = source.model_copy(update={"layout": "text"})
    try:
        found = [_items_of(block) for block in _blocks(source, files)]
    except ShardError as error:
        # Not a ShardError, since `watch` would set the file aside and go on without its protection.
        raise UsageError(f"The evaluation set cannot be read. {error}") from error
    texts = pa.concat_arrays(found) if found else pa.array([], pa.large_list(pa.string()))
    turns = texts.values
    parts = slices_by_weight(np.diff(string_offsets(turns)), BYTES_AT_ONCE)
    words = [words_of(turns[some]) for some in parts]
    if not any(len(some.hashes) for some in words):
        raise UsageError(
            f"The evaluation set {where} is empty: it has no item with any words. Check its path."
        )
    return Items(texts, Ragged.chained(words))


def index_of(sets: Sequence[Items]) -> ItemIndex:
    """The items of all the sets, numbered through."""
    sizes = np.concatenate([np.diff(each.texts.offsets) for each in sets])
    return ItemIndex.of(Ragged.chained(each.words for each in sets), offsets_of(sizes))


def _blocks(source: Source, files: Files) -> Iterator[Conversations]:
    if not (shards := find_shards(source, files)):
        raise UsageError(f"The evaluation set {', '.join(source.path)} matches no data file. Check its path.")
    source, rows = decided(source, shards, files), []
    for block in read_spans([Span(shard, 0, shard.size, 1) for shard in shards], source, (), files):
        # An item that is not read would be trained on, so no share of rejects is allowed.
        if block.ledger.rejects:
            reject = block.ledger.rejects[0]
            problem = f"line {reject.line}: {reject.reason} ({excerpt(reject.detail, 200)})"
            raise ShardError(reject.shard, f"{problem}. Mend it, or name the field that holds the items.")
        if isinstance(block, Rows):
            rows.append(block.table)
        else:
            yield block
    if rows:
        yield gather_alone(Rows(stacked(rows), source.name), source)


def _items_of(unmerged: Conversations) -> pa.LargeListArray:
    block = merge_speaker_turns(unmerged)
    is_statement = (block.per_conversation("kind") == Kind.EXPERIENCE)[block.owner]
    is_item = np.isin(block.per_turn("role"), (Role.USER, Role.UNKNOWN)) | is_statement
    offsets = offsets_of(run_sums(is_item, block.offsets))
    return pa.LargeListArray.from_arrays(offsets, turn_texts(block.turns).filter(is_item))
