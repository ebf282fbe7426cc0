"""The fast path: regular batches, read without leaving Arrow.

Whatever `require` refuses goes to Python record by record. A test holds the two to the same result.
"""

from collections.abc import Collection
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.core.arrays import Flags, Ints, changes, offsets_of, owners, run_sums, string_offsets, values
from turnmill.core.blocks import FIELD_PREFIX, Conversations, Kind, Role, label_codes
from turnmill.core.ledger import Count
from turnmill.core.limits import MAX_UTTERANCES
from turnmill.core.strings import trim
from turnmill.reading.formats.batches import Batch
from turnmill.reading.layouts.building import Columns, conversations_block, ledger_of, speaker_labels
from turnmill.reading.layouts.checks import (
    CLOSERS,
    CUT_WORD,
    OPENERS,
    in_field,
    may_be_cut,
    may_be_structure,
    spells_out,
)
from turnmill.reading.layouts.flags import Flag, effect_of, is_read_within, may_forbid_training
from turnmill.reading.layouts.layout import Extras, Layout
from turnmill.reading.layouts.messages import PLAIN, is_special, reply_in
from turnmill.reading.layouts.order import order_column, parse_order
from turnmill.reading.layouts.transcripts import MAY_BE_LABELLED, is_plainly_transcript
from turnmill.reading.layouts.turns import time_path
from turnmill.reading.messages.envelopes import MAY_BE_WRAPPED
from turnmill.reading.messages.tool_calls import call_of, name_key, tools_in
from turnmill.reading.messages.turn_markers import MAY_BE_RENDERED, MAY_BE_SEPARATED
from turnmill.reading.names import OPENING, SOUGHT_IN_METADATA, Use, plain_name, use_of
from turnmill.reading.values import (
    Path,
    as_json,
    column_at,
    decode_json,
    is_blank_column,
    is_name,
    is_text,
    key_column,
    path_of,
    path_to,
    text_column,
)

_MAY_HOLD_TURNS = rf"{MAY_BE_RENDERED}|{MAY_BE_SEPARATED}"
# The extra fields that each layout reads here, or that do not matter to it.
_HANDLED = {
    "turns": {"id", "session", "opening", "context", "history", "turns", "speaker", "speakers", "tools"},
    "pairs": {"id", "system", "opening", "reply", "turns", "speaker", "speakers"},
    "text": {"id", "session", "opening", "context"},
}
_HANDLED_IN_LISTS = (PLAIN - {"parent"}) | {"calls", "call_id"}


def _byte_pairs(texts: Collection[str]) -> Flags:
    """Whether a byte, and the one after it, start any of these texts."""
    table = np.zeros((256, 256), np.bool_)
    for text in texts:
        table[tuple(text.encode()[:2])] = True
    return table.ravel()


_OPENS, _CLOSES = _byte_pairs(OPENERS), _byte_pairs([each[::-1] for each in CLOSERS])
_CUT_FOURS = np.frombuffer("".join(CUT_WORD[at : at + 4] for at in range(4)).encode(), np.uint32)
_OPENED = "^(?:" + "|".join(rf"\Q{each}\E" for each in OPENERS) + ")"


class NeedsPythonError(Exception):
    """Arrow might not read the batch as Python does."""


def require(condition: object) -> None:
    if not condition:
        raise NeedsPythonError


def read_columns(records: pa.StructArray, batch: Batch, layout: Layout) -> Conversations:
    require(layout.name in _HANDLED)
    require(not (layout.label or layout.system or layout.opening or layout.reasoning))
    extras = _extras(records, layout, _HANDLED[layout.name], is_message=False)
    require(not _masked(records, layout, is_message=False).any())
    if layout.name == "turns":
        kind, (sizes, items) = Kind.DIALOGUE, _flattened(column_at(records, layout.turns))
        turns = _turns(records, sizes, items, layout, extras) | wanted_columns(items, batch, layout)
    elif layout.name == "pairs":
        kind, (sizes, turns) = Kind.FACT, _pairs(records, layout, extras)
    else:
        kind, sizes, turns = Kind.EXPERIENCE, np.ones(len(batch), np.int64), _statements(records, layout)
    for name, column in wanted_columns(records, batch, layout).items():
        own, turns[name] = turns.get(name), column.take(owners(offsets_of(sizes)))
        if own is not None and own.null_count < len(own):  # a message's own value comes first
            turns[name] = pc.coalesce(own.cast("string"), turns[name].cast("string")).dictionary_encode()
    heads = {
        "id": _ids(records, batch, layout, extras),
        "shard": batch.shard_labels(),
        "record": batch.numbers,
        "kind": np.full(len(batch), kind, np.int8),
        "size": sizes.astype(np.int32),
    }
    if "tools" in extras:
        # Parsed JSON has lost the order of their keys. Most records have the same ones, which are read once.
        texts = batch.texts_of(extras["tools"][0]) or []
        require(len(extras["tools"]) == 1 and texts)
        tools = {text: tools_in(decode_json(text)) for text in set(texts)}
        heads["tools"] = [tools[text] for text in texts]
    ledger = ledger_of({Count.RECORDS_USED: len(batch)}, batch.rejects)
    return conversations_block(heads, turns, ledger, layout)


def wanted_columns(records: pa.Array, batch: Batch, layout: Layout) -> Columns:
    example, found = _example(records.type), {}
    for name in layout.wanted if example else ():
        column, path = column_at(records, path_to(name, [example])), path_of(name)
        spellings = sum(plain_name(key) == plain_name(path[0]) for key in example)
        require(spellings < 2 and not any(key.isdecimal() for key in path[1:]))
        # Parsed JSON shows neither the order of an object's keys, nor whether 1.0 was written as 1.
        is_whole = pa.types.is_floating(column.type) and (values(column) % 1 == 0).any()
        require(not (batch.mixes_numbers and (is_whole or pa.types.is_nested(column.type))))
        found[FIELD_PREFIX + name] = text_column(column).dictionary_encode()
    return found


def _turns(records: pa.StructArray, sizes: Ints, items: pa.Array, layout: Layout, extras: Extras) -> Columns:
    require(len(layout.turns) == 1 and not (layout.continuation or layout.order or layout.parent))
    if pa.types.is_struct(items.type):
        turns = message_columns(items, layout, _HANDLED_IN_LISTS)
        if layout.order is None and (time := time_path(_example(items.type), layout)):
            require(_never_go_back(items, time, sizes, layout.source.dates != "month_first"))
        if "calls" in turns and "call_id" in turns:
            (key,) = layout.message_extras(_filled_keys(items))["calls"]
            require(_results_follow_calls(column_at(items, (key,)), turns["call_id"], sizes))
        if "opening" in extras:  # where a user opens the turns, a `prompt` beside them is not the first
            spoken = np.flatnonzero(turns["role"] != Role.SYSTEM)
            firsts = spoken[np.unique(owners(offsets_of(sizes))[spoken], return_index=True)[1]]
            require((turns["role"][firsts] == Role.USER).all())
            require(not any(plain_name(key) in OPENING for key in extras["opening"]))
        return turns
    require("opening" not in extras and "speakers" not in extras)
    text = _texts(items)
    _require_words(text)
    if layout.speaker and not is_blank_column(beside := column_at(records, layout.speaker)):
        lengths, speakers = _flattened(beside)
        require((lengths == sizes).all())
        return {"text": text} | _speakers(speakers, layout)
    labelled = run_sums(values(pc.match_substring_regex(text, MAY_BE_LABELLED)), offsets_of(sizes))
    require(not (2 * labelled > sizes).any() and not layout.given.speaker)
    return {"text": text, "role": np.zeros(len(text), np.int8)}


def _never_go_back(messages: pa.StructArray, time: Path, sizes: Ints, day_first: bool) -> bool:
    times, within = column_at(messages, time), np.diff(owners(offsets_of(sizes))) == 0
    if is_text(times):
        with suppress(pa.ArrowInvalid):  # far quicker than parsing, where all are written as ISO has them
            times = text_column(times).cast(pa.timestamp("ns", "UTC"))
    if times.null_count or not pa.types.is_primitive(times.type) or pa.types.is_boolean(times.type):
        whole, fraction, is_read = parse_order(order_column(messages, [time]), day_first)
        steps = np.where(np.diff(whole) == 0, np.diff(fraction), np.diff(whole))
        return bool(is_read.all() and (steps >= 0)[within].all())
    return not values(pc.less(times[1:], times[:-1]))[within].any()


def _results_follow_calls(lists: pa.Array, results: pa.Array, sizes: Ints) -> bool:
    """Whether each id that a conversation calls stands in a call before it does in any result."""
    calling = owners(offsets_of(values(pc.list_value_length(lists).fill_null(0))))
    rows = np.concatenate([calling, np.flatnonzero(values(results.is_valid()))])
    ids = pa.concat_arrays([key_column(column_at(lists.flatten(), ("id",))), results.drop_null()])
    keys = owners(offsets_of(sizes))[rows] * len(ids) + values(ids.fill_null("").dictionary_encode().indices)
    by_key = np.lexsort((rows, keys))
    firsts = by_key[changes(keys[by_key])]
    return not np.isin(keys[firsts[firsts >= len(calling)]], keys[: len(calling)]).any()


def _pairs(records: pa.StructArray, layout: Layout, extras: Extras) -> tuple[Ints, Columns]:
    first, *rest = (column_at(records, path) for path in layout.context or [None])
    prompts = [column_at(records, (key,)) for key in extras.get("system", ())]
    require(len(prompts) < 2 and all(map(is_text, [*rest, *prompts])) and not layout.source.separator)
    context, reply = _texts(first), _replies(column_at(records, layout.continuation), layout)
    for part in (trim(text_column(each).fill_null("")) for each in rest):
        context = trim(pc.binary_join_element_wise(trim(context), part, "\n"))
    require(len((layout.context or [()])[0]) == 1)
    require(not pc.match_substring_regex(context, rf"{_MAY_HOLD_TURNS}|(?s)^\s*\w+:.*:\s*$").true_count)
    require(extras.keys().isdisjoint(("turns", "speaker")) or np.diff(string_offsets(trim(reply))).all())
    _require_words(context)
    _require_words(reply, np.full(len(reply), Role.ASSISTANT, np.int8))
    for key in layout.beside_pair(_filled_keys(records)):
        if not _is_metadata(key, column := column_at(records, (key,)), layout):
            require(all(map(spells_out, column.to_pylist(), first.to_pylist())))
    system = text_column(next(iter(prompts), pa.nulls(len(records)))).fill_null("")
    present = np.ones((len(records), 3), np.bool_)
    present[:, 0] = np.diff(string_offsets(trim(system))) > 0
    record, side = np.nonzero(present)
    text = pa.concat_arrays([system, context, reply]).take(side * len(records) + record)
    roles = np.array([Role.SYSTEM, Role.USER, Role.ASSISTANT], np.int8)
    return present.sum(axis=1), {"text": text, "role": roles[side]}


def _statements(records: pa.StructArray, layout: Layout) -> Columns:
    text = _texts(column_at(records, layout.text or ()))
    if layout.source.layout != "text":
        suspects = text.filter(pc.match_substring_regex(text, f"{MAY_BE_LABELLED}|{_MAY_HOLD_TURNS}"))
        require(not any(is_plainly_transcript(each, layout.source) for each in suspects.to_pylist()))
    return {"text": text, "role": np.zeros(len(text), np.int8)}


def _ids(records: pa.StructArray, batch: Batch, layout: Layout, extras: Extras) -> pa.Array:
    """`Layout.id_of` for a column."""
    named = pa.nulls(len(batch), pa.string())
    keys = pa.array([key or None for key in batch.keys], pa.string()) if batch.keys else named
    for part in (key_column(column_at(records, path)) for path in layout.id or ()):
        named = pc.coalesce(pc.binary_join_element_wise(named, part, "/"), named, part)
    if layout.given.id is not None:
        return pc.coalesce(named, keys)
    usual = [column_at(records, (key,)) for key in extras.get("id", ())]
    scalars = (key_column(each) for each in usual if not pa.types.is_nested(each.type))
    return pc.coalesce(keys, named, *scalars)


def message_columns(messages: pa.StructArray, layout: Layout, handled: Collection[str]) -> Columns:
    """The turns of messages that hold a speaker, a name, text, calls and a weight, and little else."""
    extras = _extras(messages, layout, handled, is_message=True)
    text, speaker = column_at(messages, layout.text), column_at(messages, layout.speaker)
    if len(layout.text or ()) > 1:
        require(not layout.beside_text(_filled_keys(column_at(messages, (layout.text or ())[:-1]))))
    if speaker.null_count and layout.has_fallback_speaker:
        unread = [each for each in messages.type if (each.name,) not in (layout.text, *(layout.id or ()))]
        require("speaker" not in extras and not any(each.type == pa.string() for each in unread))
    readers = {"call_id": _keys, "calls": _calls}
    require(all(len(extras.get(name, ())) < 2 for name in readers))
    tools = {name: readers[name](column_at(messages, (*extras[name],))) for name in readers if name in extras}
    if "calls" in tools and is_text(text):
        text = pc.if_else(tools["calls"].is_valid(), text_column(text).fill_null(""), text_column(text))
    require(not layout.reasoning and not text.null_count)
    columns = _speakers(speaker, layout) | tools | {"masked": _masked(messages, layout, is_message=True)}
    require("calls" not in tools or not tools["calls"].filter(columns["role"] == Role.TOOL).drop_null())
    if is_in_parts := pa.types.is_list(text.type):  # but a tool's list is its result, not the parts of one
        require(not tools and Role.TOOL not in columns["role"])
    columns["text"] = _joined_parts(text) if is_in_parts else _replies(text, layout)
    require("text" not in extras or np.diff(string_offsets(columns["text"])).all())  # or that field is read
    _require_words(columns["text"], columns["role"])
    if "calls" in tools:
        _require_uncut(tools["calls"], columns["role"])
    unread = [key for key in extras.get("open", ()) if key not in extras.get("calls", ())]
    require(not unread or name_key(dict.fromkeys(messages.type.names, "")) in (None, "name"))
    require(all(_is_metadata(key, column_at(messages, (key,)), layout) for key in unread))
    people = [layout.person] if layout.person else [(key,) for key in extras.get(layout.person_group, ())]
    if people:
        require(len(people) == 1 and not speaker.null_count)
        columns["name"] = _names(column_at(messages, people[0]))
        require(all(map(is_name, label_codes(columns["name"])[1])))
    return columns


def _extras(holders: pa.StructArray, layout: Layout, handled: Collection[str], is_message: bool) -> Extras:
    """The extra fields that have a value. All must be of the handled groups."""
    extras = (layout.message_extras if is_message else layout.record_extras)(_filled_keys(holders))
    require(extras.keys() <= {*handled, "flag", "metadata"})
    return extras


def _masked(holders: pa.StructArray, layout: Layout, is_message: bool, is_nested: bool = False) -> Flags:
    """The records or messages whose weight says not to train. Any other flag needs the Python reader."""
    extras = (layout.message_extras if is_message else layout.record_extras)(holders.type.names)
    require(is_message or not (is_nested and "system" in extras))
    masked = np.zeros(len(holders), np.bool_)
    for key in extras.get("flag", ()):
        if pa.types.is_nested((column := column_at(holders, (key,))).type):
            is_inert = not (is_read_within(key) or effect_of(key, [key], layout, is_message, is_nested))
            require(is_inert or is_blank_column(column))
        else:
            codes, distinct = label_codes(key_column(column).dictionary_encode())
            effects = [effect_of(key, each, layout, is_message, is_nested) for each in distinct]
            require({*effects} <= {None, Flag.NO_LOSS, Flag.CALLS})
            masked |= np.array([*(each == Flag.NO_LOSS for each in effects), False])[codes]
            if Flag.CALLS in effects:
                calling = np.array([*(each == Flag.CALLS for each in effects), False])[codes]
                calls = column_at(holders, (*extras.get("calls", ["tool_calls"])[:1],)).filter(calling)
                require(is_message and _flattened(calls)[0].all())
    for key in () if is_nested else extras.get("metadata", ()):
        if pa.types.is_struct((inner := column_at(holders, (key,))).type):
            masked |= _masked(inner, layout, is_message, is_nested=True)
    return masked


def _speakers(column: pa.Array, layout: Layout) -> Columns:
    codes, distinct = label_codes(speakers := _names(column))
    require(not any(is_special(name, layout.roles[name], layout) for name in distinct))
    roles = np.array([*(layout.roles[name] for name in distinct), Role.UNKNOWN], np.int8)
    return {"speaker": speakers, "role": roles[codes]}


def _calls(lists: pa.Array) -> pa.Array:
    """Calls as OpenAI writes them."""
    sizes, calls = _flattened(lists.drop_null())
    require(pa.types.is_struct(calls.type) and {*calls.type.names} <= {"id", "type", "index", "function"})
    require({*_filled_keys(column_at(calls, ("function",)))} <= {"name", "arguments"})
    parts = [_texts(column_at(calls, ("function", part))).to_pylist() for part in ("name", "arguments")]
    found = list(map(call_of, _keys(column_at(calls, ("id",))).to_pylist(), *parts))
    texts = [as_json(found[a:b]) if b > a else None for a, b in pairwise(offsets_of(sizes).tolist())]
    return pc.replace_with_mask(pa.nulls(len(lists), "string"), lists.is_valid(), pa.array(texts, "string"))


def _joined_parts(lists: pa.Array) -> pa.Array:
    """The text of each list of parts, where all are text and need a line end between them."""
    sizes, parts = _flattened(lists)
    require({*_filled_keys(parts)} == {"type", "text"})
    kinds, texts = _texts(column_at(parts, ("type",))), _texts(column_at(parts, ("text",)))
    require({*kinds.unique().to_pylist()} <= {"text", "input_text", "output_text"})
    if (sizes == 1).all():
        return texts
    several = texts.filter(np.repeat(sizes > 1, sizes))
    require(not pc.match_substring_regex(several, r"^$|^[\pZ\pC]|[\pZ\pC]$").true_count)
    return pc.binary_join(pa.ListArray.from_arrays(offsets_of(sizes).astype(np.int32), texts), "\n")


def _replies(column: pa.Array, layout: Layout) -> pa.Array:
    """Texts of which none is the JSON of a message."""
    text = _texts(column)
    offsets, data = string_offsets(text), np.frombuffer(text.buffers()[2] or b" ", np.uint8)
    first = data.take(offsets[:-1], mode="clip")
    # "[" and "{" differ in one bit. Many replies start with "<think>", and few with "<|".
    is_open, tagged = first | 0x20 == ord("{"), np.flatnonzero(first == ord("<"))
    is_open[tagged] = data.take(offsets[tagged] + 1, mode="clip") == ord("|")
    if is_open.any():
        opens = text.filter(is_open)
        suspects = opens.filter(pc.match_substring_regex(opens, MAY_BE_WRAPPED)).to_pylist()
        require(all(reply_in(each, layout) is each for each in suspects))
    return text


def _require_words(texts: pa.Array, roles: Any = None) -> None:
    """Texts of which none is structure. A look at a few bytes of each clears nearly all."""
    offsets, data = string_offsets(texts), np.frombuffer(texts.buffers()[2] or b" ", np.uint8)

    def pairs_at(places: Any, step: int) -> Any:
        return data.take(places, mode="clip").astype(np.uint16) << 8 | data.take(places + step, mode="clip")

    opened = np.flatnonzero(_OPENS.take(pairs_at(offsets[:-1], 1)))
    is_suspect = _CLOSES[pairs_at(offsets[1:] - 1, -1)]
    is_suspect[opened] |= values(pc.match_substring_regex(texts.take(opened), _OPENED))
    roles = np.zeros(len(texts), np.int8) if roles is None else roles
    is_suspect &= (roles != Role.TOOL) | (np.roll(roles, 1) == Role.USER)
    if is_suspect.any():
        require(not any(map(may_be_structure, texts.filter(is_suspect).to_pylist())))
    _require_uncut(texts, roles)


def _require_uncut(texts: pa.Array, roles: Any) -> None:
    """Wherever the word stands, some four of its bytes are aligned, and numbers are far quicker to search."""
    offsets, data = string_offsets(texts), texts.buffers()[2] or b""
    fours = np.frombuffer(data, np.uint32, (offsets[-1] - offsets[0]) // 4, offsets[0])
    found = np.concatenate([np.flatnonzero(fours == each) for each in _CUT_FOURS])
    for index in np.unique(np.searchsorted(offsets, offsets[0] + 4 * found, "right") - 1).tolist():
        require(not may_be_cut(texts[index].as_py() or "", roles[index]))


def _is_metadata(key: str, column: pa.Array, layout: Layout) -> bool:
    """Whether `checks.in_field` would find nothing in any value of the column."""
    if (use := use_of(key)) == Use.METADATA or layout.ignores(key) or is_blank_column(column):
        return True
    while pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
        column = column.flatten()
    if pa.types.is_struct(column.type):
        inner = column.type.names
        if use == Use.HOLDER:
            inner = [each for each in inner if use_of(each) in SOUGHT_IN_METADATA]
            require(key != "additional_kwargs" or not _filled_keys(column.drop_null()))
        elif use == Use.STEP or name_key(dict.fromkeys(inner, "")) or any(map(may_forbid_training, inner)):
            return False
        return all(_is_metadata(each, column_at(column, (each,)), layout) for each in inner)
    if not is_text(column):
        return not pa.types.is_nested(column.type)
    texts = text_column(column).drop_null()
    suspects = texts if use == Use.STEP else texts.filter(pc.match_substring_regex(texts, r"[^!-~]|^[\[{]"))
    return not any(any(in_field((key,), each, layout)) for each in suspects.unique().to_pylist())


def _flattened(lists: pa.Array) -> tuple[Ints, pa.Array]:
    require((pa.types.is_list(lists.type) or pa.types.is_large_list(lists.type)) and not lists.null_count)
    sizes = values(pc.list_value_length(lists)).astype(np.int64)
    require(sizes.max(initial=0) <= MAX_UTTERANCES)
    return sizes, lists.flatten()


def _texts(column: pa.Array) -> pa.Array:
    require(is_text(column) and not column.null_count)
    return text_column(column)


def _keys(column: pa.Array) -> pa.Array:
    require(not pa.types.is_nested(column.type))
    return key_column(column)


def _names(column: pa.Array) -> pa.Array:
    return speaker_labels(text_column(column) if is_text(column) else _keys(column))


def _filled_keys(holders: pa.StructArray) -> list[str]:
    require(pa.types.is_struct(holders.type) and not holders.null_count)
    return [key for key in holders.type.names if not is_blank_column(column_at(holders, (key,)))]


def _example(kind: pa.DataType) -> Any:
    """An object with all of the type's keys."""
    return {each.name: _example(each.type) for each in kind} if pa.types.is_struct(kind) else 0
