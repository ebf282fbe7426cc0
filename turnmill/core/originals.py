"""Telling apart the values of an id or a field, also where masking has made them all read the same.

Beside a column in which it changed something, masking leaves a column with the hash of each value as it was.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.core.arrays import Flags, Hashes, values, whole
from turnmill.core.blocks import CALL_SCHEMA, with_columns
from turnmill.core.fingerprints import text_digests
from turnmill.core.strings import trim

ORIGINAL_PREFIX = "original:"
ORIGINAL_ID = ORIGINAL_PREFIX + "id"
# All that the turns of a joined chat have of their calls, masked or not.
CALL_COLUMNS = (*CALL_SCHEMA.names, ORIGINAL_ID, ORIGINAL_PREFIX + "request_id")


def value_digest(value: str) -> int:
    """What `value_digests` gives wherever a column had this value."""
    return int(_digests(pa.array([value], pa.string()))[0])


def value_digests(table: pa.Table, column: str) -> Hashes:
    """A hash of each value of a column as it was read, trimmed. No value is the empty text."""
    digests = _digests(whole(table[column]))
    if ORIGINAL_PREFIX + column not in table.column_names:
        return digests
    return values(pc.coalesce(table[ORIGINAL_PREFIX + column], pa.array(digests)))


def has_value(table: pa.Table, column: str, *wanted: str) -> Flags:
    """Where the column had one of these values when it was read."""
    return np.isin(value_digests(table, column), np.array([*map(value_digest, wanted)], np.uint64))


def original_ids(table: pa.Table) -> list[str]:
    """What a reject keeps of each id that was masked. It is empty for the other ids."""
    if ORIGINAL_ID not in table.column_names:
        return [""] * len(table)
    return ["" if digest is None else f"{digest:016x}" for digest in table[ORIGINAL_ID].to_pylist()]


def original_id(conversation_id: str) -> str:
    """What `original_ids` gives for this id once it is masked."""
    return f"{value_digest(conversation_id):016x}"


def with_masked(table: pa.Table, column: str, masked: pa.Array) -> pa.Table:
    """The table with a column's masked values in its place, and the hashes of those that changed."""
    changed = values(pc.not_equal(table[column], masked).fill_null(False))
    if not changed.any():
        return table
    name = ORIGINAL_PREFIX + column
    if name in table.column_names:
        changed = changed | values(table[name].is_valid())
    return with_columns(
        table, **{column: masked, name: pa.array(value_digests(table, column), mask=~changed)}
    )


def _digests(column: pa.Array) -> Hashes:
    if pa.types.is_dictionary(column.type):
        return text_digests(pa.DictionaryArray.from_arrays(column.indices, trim(column.dictionary)))
    return text_digests(trim(column))


NO_VALUE = value_digest("")
