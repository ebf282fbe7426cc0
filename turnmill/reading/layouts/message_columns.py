"""Plain messages as columns: a speaker, a name, text, calls and a weight."""

from collections.abc import Callable, Collection
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.arrays import Flags, Ints, offsets_of, string_offsets, values
from turnmill.blocks import Role, label_codes
from turnmill.limits import MAX_UTTERANCES
from turnmill.reading.layouts.building import Columns, speaker_labels
from turnmill.reading.layouts.flags import Flag, effect_of
from turnmill.reading.layouts.layout import Layout, Others
from turnmill.reading.layouts.messages import PLAIN, has_stand_ins, is_special, person_group, reply_in
from turnmill.reading.presets.spellings.envelopes import MAY_BE_WRAPPED
from turnmill.reading.presets.spellings.tool_calls import call_of
from turnmill.reading.problems import FileError, RecordError
from turnmill.reading.value_columns import column_at, is_text, key_column, text_column
from turnmill.reading.values import as_json, is_name

_IN_LISTS = (PLAIN - {"parent"}) | {"calls", "call_id"}


class NotPlainError(Exception):
    """Only Python can read the batch."""


def message_columns(messages: pa.StructArray, layout: Layout) -> Columns:
    """The turns of messages that hold a speaker, a name, text and a weight, and nothing else that matters."""
    others = others_in(messages, layout.message_extras, PLAIN if layout.name == "rows" else _IN_LISTS)
    text, speaker = column_at(messages, layout.text), column_at(messages, layout.speaker)
    if speaker.null_count and has_stand_ins(layout):
        unread = (each for each in messages.type if (each.name,) not in (layout.text, *(layout.id or ())))
        require(
            not any(each.name in others.get("speaker", ()) or each.type == pa.string() for each in unread)
        )
    calls = _call_columns(messages, others)
    if "calls" in calls and is_text(text):
        text = pc.if_else(calls["calls"].is_valid(), text_column(text).fill_null(""), text_column(text))
    require(not layout.reasoning and not text.null_count)
    is_in_parts = pa.types.is_list(text.type)
    text = _joined_parts(text) if is_in_parts else replies_in(text, layout)
    columns = spoken_columns(text, speaker, layout) | calls | {"masked": masked_in(messages, layout, True)}
    # A tool's list is its result, and not the parts of one.
    require(not (is_in_parts and (calls or Role.TOOL in columns["role"])))
    people = [layout.person] if layout.person else [(key,) for key in others.get(person_group(layout), ())]
    if people:
        require(len(people) == 1 and not speaker.null_count)
        columns["name"] = speaker_labels(_names_in(column_at(messages, people[0])))
        require(all(map(is_name, label_codes(columns["name"])[1])))
    return columns


def require(condition: object) -> None:
    if not condition:
        raise NotPlainError


def others_in(
    holders: pa.StructArray, sort: Callable[[list[str]], Others], handled: Collection[str]
) -> Others:
    """The fields that the layout does not name and that have a value. All must be of the handled groups."""
    require(pa.types.is_struct(holders.type) and not holders.null_count)
    others = sort([key for key in holders.type.names if not is_blank_column(column_at(holders, (key,)))])
    require(others.keys() <= {*handled, "flag", "metadata"})
    return others


def masked_in(holders: pa.StructArray, layout: Layout, is_message: bool, is_nested: bool = False) -> Flags:
    """Where a weight says not to train. Any other flag that does something takes Python."""
    others = (layout.message_extras if is_message else layout.record_extras)(holders.type.names)
    masked = np.zeros(len(holders), np.bool_)
    for key in others.get("flag", ()):
        if pa.types.is_nested((column := column_at(holders, (key,))).type):
            require(is_blank_column(column) or not effect_of(key, [key], layout, is_message, is_nested))
        else:
            codes, distinct = label_codes(key_column(column).dictionary_encode())
            try:
                effects = [effect_of(key, each, layout, is_message, is_nested) for each in distinct]
            except FileError:
                raise NotPlainError from None  # a batch may join files, and Python names the right one
            require({*effects} <= {None, Flag.NO_LOSS})
            masked |= np.array([*map(bool, effects), False])[codes]
    for key in () if is_nested else others.get("metadata", ()):
        if pa.types.is_struct((inner := column_at(holders, (key,))).type):
            require(is_message or "system" not in layout.record_extras(inner.type.names))
            masked |= masked_in(inner, layout, is_message, is_nested=True)
    return masked


def spoken_columns(text: pa.Array, speaker: pa.Array, layout: Layout) -> Columns:
    speakers = speaker_labels(_names_in(speaker))
    codes, distinct = label_codes(speakers)
    require(not any(is_special(name, layout.roles[name], layout) for name in distinct))
    roles = np.array([*(layout.roles[name] for name in distinct), Role.UNKNOWN], np.int8)
    return {"text": text, "speaker": speakers, "role": roles[codes]}


def flattened(lists: pa.Array) -> tuple[Ints, pa.Array]:
    require((pa.types.is_list(lists.type) or pa.types.is_large_list(lists.type)) and not lists.null_count)
    sizes = values(pc.list_value_length(lists)).astype(np.int64)
    require(sizes.max(initial=0) <= MAX_UTTERANCES)
    return sizes, lists.flatten()


def texts_in(column: pa.Array) -> pa.Array:
    require(is_text(column) and not column.null_count)
    return text_column(column)


def _call_columns(messages: pa.StructArray, others: Others) -> Columns:
    """Calls as OpenAI writes them, and the ids that results answer."""
    require(all(len(others.get(group, ())) < 2 for group in ("calls", "call_id")))
    columns: Columns = {}
    for key in others.get("call_id", ()):
        columns["call_id"] = _ids_in(column_at(messages, (key,)))
    for key in others.get("calls", ()):
        lists = column_at(messages, (key,))
        sizes, calls = flattened(lists.drop_null())
        require(pa.types.is_struct(calls.type) and {*calls.type.names} <= {"id", "type", "index", "function"})
        functions, arguments = (
            texts_in(column_at(calls, ("function", part))) for part in ("name", "arguments")
        )
        parts = (each.to_pylist() for each in (_ids_in(column_at(calls, ("id",))), functions, arguments))
        found = list(map(call_of, *parts))
        texts = [
            as_json(found[start:stop]) if stop > start else None
            for start, stop in pairwise(offsets_of(sizes).tolist())
        ]
        columns["calls"] = pc.replace_with_mask(
            pa.nulls(len(lists), pa.string()), lists.is_valid(), pa.array(texts, pa.string())
        )
    if len(columns) == 2:
        # Python moves a result that stands just before its call.
        results, following = columns["call_id"][:-1], columns["calls"][1:]
        both = pc.and_(results.is_valid(), following.is_valid())
        pairs = zip(results.filter(both).to_pylist(), following.filter(both).to_pylist(), strict=True)
        require(not any(f'"id":"{result}"' in call for result, call in pairs))
    return columns


def _ids_in(column: pa.Array) -> pa.Array:
    require(not pa.types.is_nested(column.type))
    return key_column(column)


def _joined_parts(lists: pa.Array) -> pa.Array:
    """Of content whose parts are all text, and need a line end between them."""
    sizes, parts = flattened(lists)
    require(pa.types.is_struct(parts.type) and not parts.null_count)
    filled = {key for key in parts.type.names if not is_blank_column(column_at(parts, (key,)))}
    require(filled == {"type", "text"})
    kinds, texts = texts_in(column_at(parts, ("type",))), texts_in(column_at(parts, ("text",)))
    require({*kinds.unique().to_pylist()} <= {"text", "input_text", "output_text"})
    if (sizes == 1).all():
        return texts
    several = texts.filter(np.repeat(sizes > 1, sizes))
    require(not pc.match_substring_regex(several, r"^$|^[\pZ\pC]|[\pZ\pC]$").true_count)
    return pc.binary_join(pa.ListArray.from_arrays(offsets_of(sizes).astype(np.int32), texts), "\n")


def replies_in(column: pa.Array, layout: Layout) -> pa.Array:
    """Texts of which none is the JSON of a message."""
    text = texts_in(column)
    offsets, data = string_offsets(text), np.frombuffer(text.buffers()[2] or b" ", np.uint8)
    first = data.take(offsets[:-1], mode="clip")
    # "[" and "{" differ in one bit. Many replies start with "<think>", and few with "<|".
    is_open, tagged = first | 0x20 == ord("{"), np.flatnonzero(first == ord("<"))
    is_open[tagged] = data.take(offsets[tagged] + 1, mode="clip") == ord("|")
    opens = text.filter(is_open)
    try:
        suspects = (
            opens.filter(pc.match_substring_regex(opens, MAY_BE_WRAPPED)).to_pylist() if len(opens) else []
        )
        require(all(reply_in(each, layout) is each for each in suspects))
    except RecordError:
        raise NotPlainError from None
    return text


def _names_in(column: pa.Array) -> pa.Array:
    require(not pa.types.is_nested(column.type))
    return text_column(column) if is_text(column) else key_column(column)


def is_blank_column(column: pa.Array) -> bool:
    if column.null_count == len(column):
        return True
    if is_text(column):
        return not pc.max(pc.binary_length(text_column(column))).as_py()
    return pa.types.is_list(column.type) and not len(column.flatten())
