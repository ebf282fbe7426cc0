"""The keys by which feedback names replies. They hash the values as read, so masking keeps them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.config import Source
from turnmill.config.source import TRACE_FIELDS
from turnmill.core.arrays import Flags, Hashes, Ints, Records, changes, offsets_of, records, values, whole
from turnmill.core.blocks import FIELD_PREFIX, MERGED_KEYS, READ_KEYS, Conversations, Role, with_columns
from turnmill.core.fingerprints import combine, text_digests
from turnmill.core.marks import spelled
from turnmill.core.originals import CALL_COLUMNS, NO_VALUE, ORIGINAL_PREFIX, value_digests
from turnmill.reading.layouts.building import fields_in
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.names import CONVERSATION_ID, plain_name

# A turn's key. Where several of its keys are rated, the lowest `rank` counts, which names the fewest replies.
TURN_KEY = np.dtype([("turn", "<i8"), ("key", "<u8"), ("rank", "u1")])

# Says which of some keys are wanted.
KeyTest = Callable[[Hashes], Flags]


def every_key(keys: Hashes) -> Flags:
    return np.ones(len(keys), np.bool_)


def key_digests(table: pa.Table, column: str) -> Hashes:
    """`value_digests` in which 12.0 is 12, as a table with gaps in a column of ids writes it."""
    if column not in table.column_names:
        return np.full(len(table), NO_VALUE, np.uint64)
    given = whole(table[column]).dictionary_encode()
    plain = pc.replace_substring_regex(given.dictionary, r"^\s*(\d+)\.0\s*$", r"\1")
    column_as_read = {column: pa.DictionaryArray.from_arrays(given.indices, plain)}
    return value_digests(with_columns(table, **column_as_read), column)


def keys_of(source: str, parts: Sequence[Hashes]) -> Hashes:
    """The keys that the digests of some fields make in a source. A key is zero where a field has no value."""
    is_whole = np.all([each != NO_VALUE for each in parts], axis=0)
    return np.where(is_whole, combine(text_digests([f"feedback of {source}"]), *parts), np.uint64(0))


def id_column(field: str, source: Source) -> str | None:
    """The column that holds a field's value even if the field was not read, since it is the records' id."""
    readings = (source, *source.readings, *source.decided)
    if any(each.fields.id == (field,) for each in readings):
        return "id"
    if any(each.preset for each in readings) and plain_name(field) in ("id", "requestid"):
        return "request_id"
    is_usual = plain_name(field) in (*CONVERSATION_ID, "id")
    return "id" if is_usual and not any(each.fields.id for each in readings) else None


def keys_of_ids(source: Source, ids: Hashes) -> Hashes:
    """The keys that these digests of ids make, unless the source's feedback goes by other fields."""
    fields = source.feedback.key.values() if source.feedback else ()
    goes_by_id = len(fields) <= 1 and all(id_column(each, source) for each in fields)
    return keys_of(source.name, [ids[(ids != NO_VALUE) & goes_by_id]])


def keys_in_records(unread: Sequence[tuple[Any, Layout]], source: Source) -> list[str]:
    """For a reject of each record, the keys in its own fields and in those of its messages."""
    if not (unread and source.feedback and source.feedback.has_files):
        return [""] * len(unread)
    names, rows, owners = source.feedback.log_fields, list[dict[str, str | None]](), list[int]()
    for number, (record, layout) in enumerate(unread):
        shared, *own = fields_in(record, layout, (*names, "request_id"))
        ids = {"id": layout.id_of(record), "request_id": shared.get("request_id")}
        rows += [
            ids | {FIELD_PREFIX + name: (shared | each).get(name) for name in names}
            for each in (shared, *own)
        ]
        owners += [number] * (len(own) + 1)
    schema = pa.schema(dict.fromkeys(rows[0], pa.string()))
    keys = turn_keys(pa.Table.from_pylist(rows, schema), source)
    lists = _listed(keys["key"], np.array(owners)[keys["turn"]], len(unread))
    return [*map(spelled, lists.to_pylist())]


def key_columns(source: Source) -> list[str]:
    """The stored columns that `turn_keys` reads."""
    fields = [FIELD_PREFIX + name for name in source.feedback.log_fields] if source.feedback else []
    return [*fields, *(ORIGINAL_PREFIX + each for each in fields), *CALL_COLUMNS, MERGED_KEYS]


def may_be_named(block: Conversations) -> Flags:
    """The replies, but not those that are only resent, which have the fields of a later call."""
    flags = np.isin(block.per_turn("role"), (Role.ASSISTANT, Role.UNKNOWN))
    if "opening" in block.turns.column_names:
        flags &= values(block.turns["opening"].is_null()) | values(block.turns["record"].is_valid())
    return flags


def turn_keys(
    turns: pa.Table,
    source: Source,
    heads: pa.Table | None = None,
    owner: Ints | slice = slice(None),
    passes: KeyTest = every_key,
) -> Records:
    """The TURN_KEYs of a table of turns or rows. `heads[owner]` has each turn's conversation, for its ids."""
    if not (source.feedback and source.feedback.has_files):
        return np.zeros(0, TURN_KEY)

    def digests(*columns: str | None) -> Hashes:
        """For each turn, the digest of the first of these columns that has a value."""
        found = np.full(len(turns), NO_VALUE, np.uint64)
        for table, column in ((table, column) for column in columns for table in (turns, heads)):
            if column and table is not None and column in table.column_names and (found == NO_VALUE).any():
                own = key_digests(table, column)
                found = np.where(found == NO_VALUE, own if table is turns else own[owner], found)
        return found

    if fields := source.feedback.key.values():
        kinds = [[digests(FIELD_PREFIX + name, id_column(name, source)) for name in fields]]
    else:
        kinds = [[digests(each)] for each in ("request_id", *(FIELD_PREFIX + f for f in TRACE_FIELDS), "id")]
    found = [
        records(TURN_KEY, turn=np.arange(len(turns)), key=keys_of(source.name, parts), rank=rank)
        for rank, parts in enumerate(kinds)
    ]
    found.append(_merged_keys(turns))
    every = np.concatenate([each.compress((each["key"] != 0) & passes(each["key"])) for each in found])
    every = every.take(np.lexsort([every["rank"], every["key"], every["turn"]]))
    distinct: Records = every[changes(every["turn"], every["key"])]
    return distinct


def with_merged_keys(block: Conversations, opens: Flags) -> Conversations:
    """The block, in which the first utterance of each run lists the keys of those that merge into it."""
    if not (block.origin and block.origin.feedback and block.origin.feedback.has_files):
        return block
    keys = _merged_keys(block.turns)
    if not opens.all():
        own = turn_keys(block.turns.filter(~opens), block.origin)
        own["turn"] = np.flatnonzero(~opens)[own["turn"]]
        keys = np.concatenate([keys, own[own["rank"] == 0]], dtype=TURN_KEY)
        keys["turn"] = np.flatnonzero(opens)[np.cumsum(opens) - 1][keys["turn"]]
        keys = np.unique(keys)
    lists = _listed(keys["key"], keys["turn"], len(opens))
    return replace(block, turns=with_columns(block.turns, **{MERGED_KEYS: lists}))


def with_read_keys(block: Conversations) -> Conversations:
    """The block, in which each conversation lists its keys. One that is made of stored rows needs none."""
    source, heads = block.origin, block.conversations
    if not (source and source.feedback and source.feedback.has_files) or READ_KEYS in heads.column_names:
        return block
    keys = turn_keys(block.turns, source, heads, block.owner)
    keys["turn"] = block.owner[keys["turn"]]
    keys = keys.take(np.lexsort([keys["key"], keys["turn"]]))
    keys = keys[changes(keys["turn"], keys["key"]) & values(heads["identity"].is_null())[keys["turn"]]]
    lists = _listed(keys["key"], keys["turn"], len(block))
    return replace(block, conversations=with_columns(heads, **{READ_KEYS: lists}))


def read_keys(heads: pa.Table) -> Hashes:
    """All that `with_read_keys` has listed for these conversations."""
    has_any = READ_KEYS in heads.column_names
    return values(whole(heads[READ_KEYS]).flatten()) if has_any else np.zeros(0, np.uint64)


def _listed(keys: Hashes, owners: Ints, count: int) -> pa.Array:
    offsets = offsets_of(np.bincount(owners, minlength=count)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, keys.copy())


def _merged_keys(turns: pa.Table) -> Records:
    if MERGED_KEYS not in turns.column_names:
        return np.zeros(0, TURN_KEY)
    lists = whole(turns[MERGED_KEYS])
    owners = np.repeat(np.arange(len(lists)), values(pc.list_value_length(lists).fill_null(0)))
    return records(TURN_KEY, turn=owners, key=values(lists.flatten()))
