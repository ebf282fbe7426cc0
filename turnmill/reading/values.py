"""Reaching into records, and writing their values as text: for one record, and for whole Arrow columns."""

import ast
import datetime
import json
import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.core.arrays import offsets_of, values, whole
from turnmill.core.limits import MAX_VALUES
from turnmill.core.strings import WHITE_SPACE
from turnmill.reading.names import plain_name
from turnmill.reading.problems import Reason, RecordError

# The keys that lead to a value, spelled as the file spells them. The empty path is the record itself.
Path = tuple[str, ...]
# What a setting of `[]` stands for.
NO_FIELD: Path = ("",)

_LONGEST_PYTHON = 1 << 20
_CHARACTERS_JUDGED = 300
_CLOSED = re.compile(r"[.?!\u3002\uff1f\uff01\u061f\u0964][\"')\s]*$")
# Thai, Japanese and Chinese put no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]")


class SpelledNumber(float):
    """A JSON number that Python would write another way, such as 1.50."""

    spelling: str


def _number(spelling: str) -> float:
    if repr(number := float(spelling)) == spelling:
        return number
    spelled = SpelledNumber(number)
    spelled.spelling = spelling
    return spelled


_decoder = msgspec.json.Decoder(float_hook=_number)
_encoder = msgspec.json.Encoder(
    enc_hook=lambda value: float(value) if isinstance(value, float) else str(value), decimal_format="number"
)


def at(value: Any, path: Path | None) -> Any:
    """The value at the path, or None. A number reaches into a list, from 1."""
    if path is None:
        return None
    for key in path:
        if isinstance(value, dict):
            value = value.get(key)
        elif isinstance(value, list) and key.isdecimal() and 0 < int(key) <= len(value):
            value = value[int(key) - 1]
        else:
            return None
    return value


def first_of(value: dict[str, Any], keys: Iterable[str]) -> Any:
    """The value of the first key that has one."""
    for key in keys:  # several times as fast as a generator
        if (found := value.get(key)) is not None:
            return found
    return None


def has_field(record: Any, path: Path | None) -> bool:
    """Even if it is null."""
    holder = at(record, path and path[:-1])
    return at(record, path) is not None or bool(path and isinstance(holder, dict) and path[-1] in holder)


def is_name(value: Any) -> bool:
    """Short enough to name a speaker."""
    return not isinstance(value, dict | list | None) and len(str(value)) < 80 and str(value).count(" ") < 5


def is_blank(value: Any) -> bool:
    return not value if isinstance(value, (str, list, dict)) else value is None or value != value


def is_prose(value: Any) -> bool:
    """Words, as against a name, a label or an id. Some scripts put no spaces between words."""
    if not isinstance(value, str):
        return False
    is_unspaced = len(value) > 6 and sum(character >= "\u0e00" for character in value[:12]) > 5
    return (
        value.count(" ") > 2
        or is_unspaced
        or value.rstrip().endswith((".", "?", "!", "。", "\uff1f", "\uff01"))
    )


def is_sentence(text: str) -> bool:
    """Stricter than `is_prose`, since a name, an address or a date also has several words."""
    start, is_closed = text[:_CHARACTERS_JUDGED], bool(_CLOSED.search(text[-8:])) or "\n" in text.strip()
    if not start.isascii() and len(_UNSPACED.findall(start)) > (2 if is_closed else 11):
        return True
    words = [word.strip(".,;:!?\"'()").replace("'", "") for word in start.split()]
    small = sum(word.isalpha() and not word[0].isupper() for word in words)
    return small > 3 or (is_closed and small > 0 and len(words) > 1)


def path_to(name: str, records: Iterable[Any]) -> Path | None:
    """The path to a field, in the first record that has it. Case and spaces do not matter."""
    for record in records:
        if isinstance(record, dict) and name in record:
            return (name,)
        if found := _path_in(record, path_of(name)):
            return found
    return None


def _path_in(value: Any, parts: Path) -> Path | None:
    if isinstance(value, list):
        return parts if at(value, parts) is not None else None
    if not isinstance(value, dict):
        return None
    # A key may hold dots itself, as in a flattened table.
    for length in range(1, len(parts) + 1):
        name, rest = ".".join(parts[:length]), parts[length:]
        alike = (key for key in value if plain_name(key) and plain_name(key) == plain_name(name))
        key = name if name in value else next(alike, None)
        if key is not None and (inner := _path_in(value[key], rest) if rest else ()) is not None:
            return (key, *inner)
    return None


def dotted(path: Path) -> str:
    return ".".join(path)


def spelled(path: Path) -> str:
    """The path as a config names it, with a backslash before a dot that is part of a key."""
    return ".".join(key.replace(".", r"\.") for key in path)


@lru_cache(maxsize=1024)
def path_of(name: str) -> Path:
    """The reverse of `spelled`."""
    return tuple(key.replace(r"\.", ".") for key in re.split(r"(?<!\\)\.", name))


def trimmed(text: str) -> str:
    return text.strip(WHITE_SPACE)


def as_json(value: Any) -> str:
    return _encoder.encode(value).decode()


def as_text(value: Any) -> str | None:
    """Scalars as people write them, and objects and lists as JSON."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool | dict | list):
        return as_json(value)
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def as_key(value: Any) -> str | None:
    """A value that is compared with others: trimmed, None if blank, and with 12.0 the same as 12."""
    text = as_text(int(value) if isinstance(value, float) and value.is_integer() else value)
    return trimmed(text or "") or None


def decode_json(data: bytes | str) -> Any:
    """Raises RecordError, or RecursionError for a value of unchecked depth."""
    try:
        return _decoder.decode(data)
    except (msgspec.DecodeError, UnicodeError):
        return _decode_leniently(data)


def _decode_leniently(data: bytes | str) -> Any:
    """Python's own parser takes the NaN that Python writes, and explains errors better."""
    try:
        text = data if isinstance(data, str) else data.decode()
        value = json.loads(text.removeprefix("\ufeff"), parse_float=_number)
        as_json(value)
    except UnicodeDecodeError as error:
        raise RecordError(Reason.NOT_UTF8, f"byte {error.start + 1} is not UTF-8") from None
    except UnicodeEncodeError:
        raise RecordError(Reason.SURROGATE, "a string holds half of a surrogate pair") from None
    except json.JSONDecodeError as error:
        raise RecordError(Reason.NOT_JSON, json_problem(error)) from None
    except ValueError:
        raise RecordError(Reason.NOT_JSON, "a number has too many digits") from None
    return value


def json_problem(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if after.startswith("```"):
        return "a Markdown code fence is not JSON"
    if before.endswith(",") and after.startswith(("]", "}")):
        return "a comma follows the last item"
    return f"{error.msg.removesuffix(' at')} at column {error.colno}"


def unpacked(value: Any) -> Any:
    """The list or object that a string spells, as a table's cells do; any other value as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    if len(value) > MAX_VALUES and value.count(",") + value.count("[") > MAX_VALUES:
        return value
    with suppress(RecordError, RecursionError):
        return decode_json(value)
    # pandas writes lists as Python does. NumPy leaves out the commas, which Python would read as one string.
    with suppress(SyntaxError, ValueError, TypeError, MemoryError, RecursionError, RecordError):
        is_python = len(value) < _LONGEST_PYTHON and value.startswith(("['", '["', "[{'", "[['", "[('", "{'"))
        if is_python and repr(listed := ast.literal_eval(value)) == value:
            return decode_json(as_json(listed))
    return value


# The functions below do the same for whole columns.


def column_at(records: pa.StructArray, path: Path | None) -> pa.Array:
    """`at` for a column of records."""
    if path is None:
        return pa.nulls(len(records))
    column = records
    for key in path:
        if not pa.types.is_struct(column.type) or column.type.get_field_index(key) < 0:
            return pa.nulls(len(records))
        column = pc.struct_field(column, column.type.get_field_index(key))
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string(), pa.string_view(), pa.null())


def is_blank_column(column: pa.Array) -> bool:
    if column.null_count == len(column):
        return True
    if is_text(column):
        return not pc.max(pc.binary_length(text_column(column))).as_py()
    return pa.types.is_list(column.type) and not len(column.flatten())


def text_column(column: pa.Array, convert: Callable[[Any], str | None] = as_text) -> pa.Array:
    """`as_text`, or another such function, for a column."""
    if is_text(column) or pa.types.is_integer(column.type):
        return column.cast(pa.string())
    if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
        return pa.array(map(convert, python_values(column)), pa.string())
    distinct = whole(column.dictionary_encode())
    return pa.array(map(convert, python_values(distinct.dictionary)), pa.string()).take(distinct.indices)


def key_column(column: pa.Array) -> pa.Array:
    """`as_key` for a column."""
    text = pc.utf8_trim(text_column(column, as_key), WHITE_SPACE)
    blank = pc.equal(pc.binary_length(text), 0)
    return pc.if_else(blank, None, text) if blank.true_count else text


def python_values(column: pa.Array) -> list[Any]:
    """Arrow gives every object all the keys that any of them has. Those that are null go again."""
    found: list[Any] = _nanoseconds_as_text(column).to_pylist(maps_as_pydicts="lossy")
    return [_without_nulls(value) for value in found] if pa.types.is_nested(column.type) else found


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def _nanoseconds_as_text(column: pa.Array) -> pa.Array:
    """At any depth. Python's own types cannot hold such times, and Arrow hands them only to pandas."""
    kind = column.type
    if not _has_nanoseconds(kind):
        return column
    if pa.types.is_dictionary(kind):
        return _nanoseconds_as_text(column.dictionary_decode())
    if pa.types.is_struct(kind):
        fields = [_nanoseconds_as_text(each) for each in column.flatten()]
        return pa.StructArray.from_arrays(fields, [each.name for each in kind], mask=column.is_null())
    if not pa.types.is_nested(kind):
        return _times_as_text(column)
    lists = column.cast(pa.list_(kind.field(0))) if pa.types.is_map(kind) else column
    offsets = offsets_of(values(pc.list_value_length(lists).fill_null(0)))
    items = _nanoseconds_as_text(lists.flatten())
    if pa.types.is_map(kind):
        return pa.MapArray.from_arrays(offsets, *items.flatten(), mask=column.is_null())
    return pa.LargeListArray.from_arrays(offsets, items, mask=column.is_null())


def _has_nanoseconds(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return _has_nanoseconds(kind.value_type)
    inner = (kind.field(at).type for at in range(kind.num_fields))
    return getattr(kind, "unit", None) == "ns" or any(map(_has_nanoseconds, inner))


def _times_as_text(column: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(column.type):
        coarser = pa.timestamp("us", column.type.tz)
    else:
        coarser = pa.time64("us") if pa.types.is_time(column.type) else pa.duration("us")
    micros, nanos = np.divmod(values(column.cast(pa.int64()).fill_null(0)), 1000)
    times = pa.array(micros, mask=values(column.is_null())).cast(coarser).to_pylist()
    return pa.array(map(_iso, times, nanos.tolist()), pa.string())


def _iso(time: datetime.datetime | datetime.time | datetime.timedelta | None, nanos: int) -> str | None:
    """The time in ISO form, with three more digits for its nanoseconds where they are not 0."""
    if time is None:
        return None
    if isinstance(time, datetime.timedelta):
        text = f"{time}.000000" if nanos and not time.microseconds else str(time)
    else:
        text = time.isoformat(timespec="microseconds" if nanos else "auto")
    return re.sub(r"\.\d{6}", rf"\g<0>{nanos:03}", text) if nanos else text
