"""Masking every column of a table that holds a record's text."""

from collections.abc import Callable
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from turnmill.cleaning.masking.documents import mask_documents, mask_named, mask_texts
from turnmill.cleaning.masking.masker import Masker
from turnmill.core.arrays import whole
from turnmill.core.blocks import FIELD_PREFIX, with_columns
from turnmill.core.originals import with_masked
from turnmill.core.strings import WHITE_SPACE

# The keys that Turnmill reads in tool calls and tool definitions.
_STRUCTURE = frozenset({"id", "name", "arguments", "type", "function", "description", "parameters"})


def mask_table(table: pa.Table, masker: Masker) -> pa.Table:
    """Mask a table of conversations, of turns, or of ordered rows."""
    for name in table.column_names:
        column = whole(table[name])
        if column.null_count == len(column):
            continue
        if name in ("text", "reasoning"):
            table = with_columns(table, **{name: mask_texts(column, masker)})
        elif name in ("calls", "tools"):
            table = with_columns(table, **{name: mask_documents(column, masker, _STRUCTURE)})
        elif name in ("name", "call_id"):
            table = with_columns(table, **{name: _each_distinct(column, masker)})
        elif name == "speaker":
            table = with_columns(table, speaker=_speakers(table, masker))
        elif name == "id" or name.startswith(FIELD_PREFIX):
            mask = partial(mask_named, names=name.removeprefix(FIELD_PREFIX), masker=masker)
            table = with_masked(table, name, _each_distinct(column, mask))
    return table


def _each_distinct(column: pa.Array, mask: Callable[[pa.Array], pa.Array]) -> pa.Array:
    encoded = column.dictionary_encode()
    masked = mask(encoded.dictionary)
    if masked.equals(encoded.dictionary):
        return column
    spread = masked.take(encoded.indices)
    return spread.dictionary_encode() if pa.types.is_dictionary(column.type) else spread


def _speakers(table: pa.Table, masker: Masker) -> pa.Array:
    """Two people whose speakers or names now read the same must still not merge, so each gets a tag."""
    speakers, names = whole(table["speaker"]), whole(table["name"])
    speakers = _each_distinct(speakers, partial(_tagged, masker=masker))
    tagged = _each_distinct(names, partial(_tagged, masker=masker))
    if tagged is names:
        return speakers
    plain = speakers.cast(pa.string())
    both = pc.binary_join_element_wise(plain, tagged.cast(pa.string()), " ")
    return pc.if_else(pc.not_equal(tagged, names).fill_null(False), both, plain).dictionary_encode()


def _tagged(labels: pa.Array, masker: Masker) -> pa.Array:
    pairs = zip(labels.to_pylist(), masker(labels).to_pylist(), strict=True)
    return pa.array([old if new == old else f"{new} #{_tag(old)}" for old, new in pairs], pa.string())


def _tag(label: str) -> str:
    return xxhash.xxh3_64_hexdigest(label.strip(WHITE_SPACE).casefold().encode())[:12]
