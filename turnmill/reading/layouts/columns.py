"""Plain records, read without leaving Arrow. Python takes any other batch, with the same result."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.arrays import Ints, offsets_of, owners, run_sums, string_offsets, values
from turnmill.blocks import FIELD_PREFIX, Conversations, Kind, Role, labels
from turnmill.ledger import Count
from turnmill.reading import names
from turnmill.reading.formats.batches import Batch
from turnmill.reading.layouts.building import Columns, account, conversations_block
from turnmill.reading.layouts.labels import MAY_BE_LABELLED
from turnmill.reading.layouts.layout import Layout, Others
from turnmill.reading.layouts.message_columns import (
    NotPlainError,
    flattened,
    is_blank_column,
    masked_in,
    message_columns,
    others_in,
    replies_in,
    require,
    spoken_columns,
    texts_in,
)
from turnmill.reading.layouts.order import order_column, parse_order
from turnmill.reading.layouts.sequence import time_path
from turnmill.reading.layouts.transcripts import is_plainly_transcript
from turnmill.reading.names import plain_name
from turnmill.reading.presets.spellings.chat_templates import MAY_BE_RENDERED
from turnmill.reading.presets.spellings.tool_calls import tools_in
from turnmill.reading.presets.spellings.ubuntu import MAY_BE_SEPARATED
from turnmill.reading.problems import RecordError
from turnmill.reading.value_columns import column_at, is_text, key_column, text_column
from turnmill.reading.values import Path, decode_json, path_of, path_to
from turnmill.strings import trim

_Turns = tuple[Ints, Columns, pa.StructArray | None]  # each record's size, the turns, and their messages
_MAY_HOLD_TURNS = rf"{MAY_BE_RENDERED}|{MAY_BE_SEPARATED}"


def read_columns(records: pa.StructArray, batch: Batch, layout: Layout) -> Conversations:
    """Raises NotPlainError."""
    require(
        layout.name in _READERS and not (layout.label or layout.system or layout.opening or layout.reasoning)
    )
    read, kind, handled = _READERS[layout.name]
    others = others_in(records, layout.record_extras, {"id", *handled})
    require(not masked_in(records, layout, is_message=False).any())
    sizes, turns, messages = read(records, layout, others)
    for name, column in wanted_columns(records, batch, layout).items():
        turns[name] = column.take(owners(offsets_of(sizes)))
    for name, own in wanted_columns(messages, batch, layout).items() if messages is not None else ():
        if own.null_count < len(own):
            turns[name] = pc.coalesce(
                own.dictionary_decode(), turns[name].dictionary_decode()
            ).dictionary_encode()
    heads = {
        "id": _ids(records, batch, layout, others),
        "shard": shard_labels(batch),
        "record": batch.numbers,
        "kind": np.full(len(batch), kind, np.int8),
        "size": sizes.astype(np.int32),
    }
    if "tools" in others:
        heads["tools"] = _tools(batch, others["tools"])
    return conversations_block(heads, turns, account({Count.RECORDS_USED: len(batch)}, batch.rejects), layout)


def shard_labels(batch: Batch) -> pa.Array:
    codes = np.zeros(len(batch)) if batch.shard_codes is None else batch.shard_codes
    return labels(codes, [shard.name for shard in batch.shards])


def wanted_columns(records: pa.StructArray, batch: Batch, layout: Layout) -> Columns:
    example, found = _example(records.type), {}
    for name in layout.wanted:
        column, path = column_at(records, path_to(name, [example])), path_of(name)
        spellings = sum(plain_name(key) == plain_name(path[0]) for key in example)
        require(spellings < 2 and not any(key.isdecimal() for key in path[1:]))
        # Parsed JSON shows neither the order of an object's keys, nor whether 1.0 was written as 1.
        is_whole = (
            pa.types.is_floating(column.type) and (column.to_numpy(zero_copy_only=False) % 1 == 0).any()
        )
        require(not (batch.mixes_numbers and (is_whole or pa.types.is_nested(column.type))))
        found[FIELD_PREFIX + name] = text_column(column).dictionary_encode()
    return found


def _read_turns(records: pa.StructArray, layout: Layout, others: Others) -> _Turns:
    require(len(layout.turns) == 1 and not (layout.continuation or layout.order or layout.parent))
    sizes, items = flattened(column_at(records, layout.turns))
    if pa.types.is_struct(items.type):
        turns = message_columns(items, layout)
        if layout.order is None and (time := time_path(_example(items.type), layout)):
            require(_never_go_back(items, time, sizes))
        require("opening" not in others or _opened_by_users(turns["role"], sizes, others))
        return sizes, turns, items
    require("opening" not in others and "speakers" not in others)
    text = texts_in(items)
    if layout.speaker and not is_blank_column(beside := column_at(records, layout.speaker)):
        lengths, speakers = flattened(beside)
        require((lengths == sizes).all())
        return sizes, spoken_columns(text, speakers, layout), None
    labelled = run_sums(values(pc.match_substring_regex(text, MAY_BE_LABELLED)), offsets_of(sizes))
    require(not (2 * labelled > sizes).any() and not layout.source.fields.speaker)
    return sizes, spoken_columns(text, pa.nulls(len(text)), layout), None


def _opened_by_users(roles: Any, sizes: Ints, others: Others) -> bool:
    """Then a `prompt` or a `description` beside the turns is not the first of them."""
    spoken = np.flatnonzero(roles != Role.SYSTEM)
    firsts = spoken[np.unique(owners(offsets_of(sizes))[spoken], return_index=True)[1]]
    is_named = any(plain_name(key) in names.OPENING for key in others["opening"])
    return not is_named and bool((roles[firsts] == Role.USER).all())


def _never_go_back(messages: pa.StructArray, time: Path, sizes: Ints) -> bool:
    times, within = column_at(messages, time), np.diff(owners(offsets_of(sizes))) == 0
    if is_text(times):
        with suppress(pa.ArrowInvalid):  # far quicker than parsing, where all are written as ISO has them
            times = text_column(times).cast(pa.timestamp("ns", "UTC"))
    if times.null_count or not pa.types.is_primitive(times.type) or pa.types.is_boolean(times.type):
        whole, fraction, is_read = parse_order(order_column(messages, [time]), day_first=True)
        steps = np.where(np.diff(whole) == 0, np.diff(fraction), np.diff(whole))
        return bool(is_read.all() and (steps >= 0)[within].all())
    return not values(pc.less(times[1:], times[:-1]))[within].any()


def _read_pairs(records: pa.StructArray, layout: Layout, others: Others) -> _Turns:
    first, *rest = (column_at(records, path) for path in layout.context or [None])
    prompts = [column_at(records, (key,)) for key in others.get("system", ())]
    require(len(prompts) < 2 and all(map(is_text, [*rest, *prompts])) and not layout.source.separator)
    context, reply = texts_in(first), replies_in(column_at(records, layout.continuation), layout)
    for part in rest:
        context = trim(
            pc.binary_join_element_wise(trim(context), trim(text_column(part).fill_null("")), "\n")
        )
    require(len((layout.context or [()])[0]) == 1)
    require(not pc.match_substring_regex(context, rf"{_MAY_HOLD_TURNS}|(?s)^\s*\w+:.*:\s*$").true_count)
    system = text_column(next(iter(prompts), pa.nulls(len(records)))).fill_null("")
    present = np.ones((len(records), 3), np.bool_)
    present[:, 0] = np.diff(string_offsets(trim(system))) > 0
    record, side = np.nonzero(present)
    text = pa.concat_arrays([system, context, reply]).take(side * len(records) + record)
    roles = np.array([Role.SYSTEM, Role.USER, Role.ASSISTANT], np.int8)
    return present.sum(axis=1), {"text": text, "role": roles[side]}, None


def _read_statements(records: pa.StructArray, layout: Layout, others: Others) -> _Turns:
    text = texts_in(column_at(records, layout.text or ()))
    if layout.source.layout != "text":
        suspects = text.filter(pc.match_substring_regex(text, f"{MAY_BE_LABELLED}|{_MAY_HOLD_TURNS}"))
        require(not any(is_plainly_transcript(each, layout.source) for each in suspects.to_pylist()))
    return np.ones(len(text), np.int64), {"text": text, "role": np.zeros(len(text), np.int8)}, None


def _ids(records: pa.StructArray, batch: Batch, layout: Layout, others: Others) -> pa.Array:
    """`Layout.id_of` for a column."""
    named = keys = pa.nulls(len(batch), pa.string())
    for part in (key_column(column_at(records, path)) for path in layout.id or ()):
        named = pc.coalesce(pc.binary_join_element_wise(named, part, "/"), named, part)
    if batch.keys:
        keys = pa.array([key or None for key in batch.keys], pa.string())
    if layout.source.fields.id is not None:
        return pc.coalesce(named, keys)
    usual = (column_at(records, (key,)) for key in others.get("id", ()))
    return pc.coalesce(
        keys, named, *(key_column(each) for each in usual if not pa.types.is_nested(each.type))
    )


def _tools(batch: Batch, keys: list[str]) -> pa.Array:
    """Parsed JSON has lost the order of their keys. Most records have the same ones, which are read once."""
    texts = batch.texts_of(keys[0]) or []
    require(len(keys) == 1 and texts)
    try:
        found = {text: tools_in(decode_json(text)) for text in set(texts)}
    except RecordError:
        raise NotPlainError from None
    return pa.array([found[text] for text in texts], pa.string())


def _example(kind: pa.DataType) -> Any:
    """An object with all of the type's keys."""
    return {each.name: _example(each.type) for each in kind} if pa.types.is_struct(kind) else 0


# With each layout, its kind and the groups of a record's other fields that do not matter or that it reads.
_READERS = {
    "turns": (
        _read_turns,
        Kind.DIALOGUE,
        ("session", "opening", "context", "history", "turns", "speaker", "speakers", "tools"),
    ),
    "pairs": (_read_pairs, Kind.FACT, ("system", "opening", "reply", "turns", "speaker", "speakers")),
    "text": (_read_statements, Kind.EXPERIENCE, ("session", "opening", "context")),
}
