"""Masking all that a block holds of a record: each column of its tables, and its rejects."""

import re
from collections.abc import Sequence
from functools import partial

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from turnmill.cleaning.escapes import without_backslashes
from turnmill.cleaning.masking.documents import (
    each_distinct,
    is_valid_json,
    mask_documents,
    mask_named,
    mask_texts,
)
from turnmill.cleaning.masking.masker import Masker
from turnmill.cleaning.rejected import with_changed_turns
from turnmill.config.private_names import tag
from turnmill.core.arrays import Flags, changed_where, values, whole
from turnmill.core.blocks import FIELD_PREFIX, REJECTED, with_columns
from turnmill.core.ledger import Reject
from turnmill.core.limits import REJECT_CHARACTERS
from turnmill.core.originals import original_id, with_masked
from turnmill.core.strings import WHITE_SPACE

# The keys that Turnmill reads in tool calls and tool definitions.
_STRUCTURE = frozenset({"id", "name", "arguments", "type", "function", "description", "parameters"})


def mask_table(table: pa.Table, masker: Masker, is_done: Flags | None = None) -> pa.Table:
    """Mask a table of conversations, of turns, or of ordered rows. `is_done` flags the texts to skip."""
    for name in table.column_names:
        column = whole(table[name])
        if column.null_count == len(column):
            continue
        if name in ("text", "reasoning"):
            table = with_columns(table, **{name: _texts(column, masker, is_done)})
        elif name == "calls":
            table = with_columns(table, calls=_calls(column, masker))
        elif name == REJECTED:
            table = with_columns(
                table, **{name: with_changed_turns(column, partial(mask_table, masker=masker))}
            )
        elif name == "call_id":
            table = with_columns(table, call_id=each_distinct(column, partial(_call_ids, masker=masker)))
        elif name == "tools":
            tools = each_distinct(column, partial(mask_documents, masker=masker, spared=_STRUCTURE))
            table = with_columns(table, tools=tools)
        elif name == "name":
            table = with_columns(table, name=each_distinct(column, masker))
        elif name == "speaker":
            table = with_columns(table, speaker=_speakers(table, masker))
        elif name in ("id", "request_id") or name.startswith(FIELD_PREFIX):
            mask = partial(mask_named, names=name.removeprefix(FIELD_PREFIX), masker=masker)
            table = with_masked(table, name, each_distinct(column, mask))
    return table


def _texts(texts: pa.Array, masker: Masker, is_done: Flags | None) -> pa.Array:
    return (
        mask_texts(texts, masker) if is_done is None else changed_where(texts, ~is_done, mask_texts, masker)
    )


def _calls(calls: pa.Array, masker: Masker) -> pa.Array:
    masked = mask_documents(calls, masker, _STRUCTURE)
    is_changed = values(pc.not_equal(calls, masked).fill_null(False))
    return changed_where(masked, is_changed, _with_distinct_ids, calls.filter(is_changed))


def _with_distinct_ids(masked: pa.Array, originals: pa.Array) -> pa.Array:
    decode, written = msgspec.json.Decoder(list[dict[str, msgspec.Raw]]).decode, []
    for text, original in zip(masked.to_pylist(), originals.to_pylist(), strict=True):
        calls = decode(text)
        for call, before in zip(calls, decode(original), strict=True):
            if call.get("id") != before.get("id"):
                call["id"] = msgspec.Raw(f'"{_hidden_id(msgspec.json.decode(before["id"]))}"')
        written.append(msgspec.json.encode(calls).decode())
    return pa.array(written, pa.string())


def _call_ids(ids: pa.Array, masker: Masker) -> pa.Array:
    pairs = zip(ids.to_pylist(), mask_named(ids, "id", masker).to_pylist(), strict=True)
    return pa.array([old if new == old else _hidden_id(old) for old, new in pairs], pa.string())


def _hidden_id(call_id: str) -> str:
    """An id that holds something private is replaced whole, so that its call and its result still meet."""
    return f"call_{tag(call_id)}"


def _speakers(table: pa.Table, masker: Masker) -> pa.Array:
    """Two people whose speakers or names now read the same must still not merge, so each gets a tag."""
    speakers, names = whole(table["speaker"]), whole(table["name"])
    speakers = each_distinct(speakers, partial(_tagged, masker=masker))
    tagged = each_distinct(names, partial(_tagged, masker=masker))
    if tagged is names:
        return speakers
    plain = speakers.cast(pa.string())
    both = pc.binary_join_element_wise(plain, tagged.cast(pa.string()), " ")
    return pc.if_else(pc.not_equal(tagged, names).fill_null(False), both, plain).dictionary_encode()


def _tagged(labels: pa.Array, masker: Masker) -> pa.Array:
    pairs = zip(labels.to_pylist(), masker(labels).to_pylist(), strict=True)
    return pa.array([old if new == old else f"{new} #{_speaker_tag(old)}" for old, new in pairs], pa.string())


def _speaker_tag(label: str) -> str:
    return xxhash.xxh3_64_hexdigest(label.strip(WHITE_SPACE).casefold().encode())[:12]


# The record of a reject may be broken, escaped or cut short, so that patterns would miss.

# What may be the start of something private: the last word, with any groups of digits before it.
_OPEN_END = r"""(?:[+(]?\d[\d ().-]{0,40})?[^\s"'<>]{0,200}\s{0,8}\Z"""
# A detail quotes a value as Python writes it, and cuts one of 40 characters or more.
_LONG_QUOTE = re.compile(r"""(?<!\S)(?:(['"])(?:(?!\1).){39,59}|[\[{].{39,59})""")
# Cutting a record may also leave the start of what a user's own pattern or function would have found.
_UNSURE_CHARACTERS = 100


def mask_rejects(rejects: Sequence[Reject], masker: Masker) -> tuple[Reject, ...]:
    if not rejects:
        return ()
    records = _masked([_readable(each.record) for each in rejects], masker)
    details = _masked([_LONG_QUOTE.sub("…", each.detail) for each in rejects], masker)
    ids = _masked([each.conversation_id for each in rejects], masker)
    return tuple(
        _with_id(reject, new_id)._replace(record=_closed(record, reject), detail=detail)
        for reject, record, detail, new_id in zip(rejects, records, details, ids, strict=True)
    )


def _masked(texts: Sequence[str | None], masker: Masker) -> list[str]:
    masked: list[str] = mask_texts(pa.array(texts, pa.string()), masker).to_pylist()
    return masked


def _readable(record: str) -> str:
    """JSON as it is, and any other record with its escapes spelled out."""
    if record[:1] in "{[" and is_valid_json(record):
        return record
    # NUL stands between the letters of UTF-16 that was read as UTF-8.
    return without_backslashes(record).replace("\0", "")


def _closed(masked: str, reject: Reject) -> str:
    """The record without its end, if it was cut there: by the log's writer, or to fit a reject."""
    if not masked or masked.endswith("…") or is_valid_json(masked):
        return masked
    if len(reject.record.encode()) >= REJECT_CHARACTERS - len("\ufeff".encode()):
        masked = masked[:-_UNSURE_CHARACTERS]
    elif masked.rstrip().endswith(("}", "]")):
        return masked
    return _without_open_end(masked)


def _without_open_end(text: str) -> str:
    return text[:-256] + re.sub(_OPEN_END, "…", text[-256:], count=1)


def _with_id(reject: Reject, masked: str | None) -> Reject:
    if reject.conversation_id is None or masked == reject.conversation_id:
        return reject
    return reject._replace(
        conversation_id=masked, original_id=reject.original_id or original_id(reject.conversation_id)
    )
