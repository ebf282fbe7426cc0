"""Reading the order of rows: numbers, clock times and dates, however they are spelled."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser
from numpy.typing import NDArray

from turnmill.core.arrays import Flags, Ints, changes, values
from turnmill.reading.problems import AmbiguityError
from turnmill.reading.values import Path, as_key, at, column_at, key_column

_INTEGER = r"^-?\d{1,19}$"
_ISO = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?"
YEAR_LAST = r"^(?P<first>\d\d?)(?P<mark>[/.-])(?P<second>\d\d?)[/.-](?P<year>\d{4}|\d\d)(?P<time>$|[ ,T].*)"
_NANOSECONDS = r":\d\d[.,]\d{6}(?P<digits>\d{1,3})"
_DATE_OR_TIME = re.compile(r"\d:\d\d|\b\d{4}\b|\d{8}T|\d-[a-zA-Z]{3}-\d")
_MISLEADING = re.compile(r"\d{4}-(1[3-9]|[2-9]\d)|[\d,.]+$")
_HOUR = 3600
# Only abbreviations that logs use in one sense.
_ZONES = {"UTC": 0, "GMT": 0, "Z": 0, "CET": 1, "CEST": 2, "JST": 9} | {
    "EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7,
}  # fmt: skip
_TIME_OF_DAY = (
    r"(?i)^(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d):?(?P<second>(?:\d\d)?)(?:[.,]\d+)?"
    r"[\s\pZ]*(?P<half>[ap]?)\.?m?\.?\s*(?:z|utc|gmt|[+-]\d\d:?\d\d)?$"
)
# Two times further apart than this are closer the other way round the clock.
_HALF_A_DAY = 12
# A pause this long is more likely midnight, in rows or files that are listed newest first.
_NEARLY_A_DAY = 20

Hours = NDArray[np.float64]


class Order(NamedTuple):
    """Numbers, or seconds since 1970. One float would not tell nanoseconds apart."""

    whole: Ints
    fraction: NDArray[np.float64]
    is_read: Flags


def order_text(row: Any, paths: Sequence[Path]) -> str | None:
    parts = [as_key(at(row, path)) for path in paths]
    return " ".join(filter(None, parts)) if parts and all(parts) else None


def order_column(records: pa.StructArray, paths: Sequence[Path]) -> pa.Array:
    """`order_text` for a column."""
    found = (column_at(records, path) for path in paths)
    # Arrow writes times far faster than Python.
    texts = [each.cast("string") if pa.types.is_timestamp(each.type) else key_column(each) for each in found]
    return pc.binary_join_element_wise(*texts, " ") if texts else pa.nulls(len(records), pa.string())


def parse_order(texts: pa.Array, day_first: bool | None) -> Order:
    """The order of each trimmed text. Times without a zone are taken as UTC."""
    order = _cast(texts.fill_null(""))
    if not len(left := np.flatnonzero(values(texts.is_valid()) & ~order.is_read)):
        return order
    distinct = texts.take(left).dictionary_encode()
    found = _cast(respelled := _respelled(distinct.dictionary, day_first))
    unread = np.flatnonzero(~found.is_read)
    for row, text in zip(unread.tolist(), respelled.take(unread).to_pylist(), strict=True):
        with suppress(ValueError, OverflowError):
            found.whole[row], found.fraction[row], found.is_read[row] = *_parse(text), True
    # Respelling cuts a time off at microseconds, which is all that the parsers take.
    nanos = pc.struct_field(pc.extract_regex(distinct.dictionary, _NANOSECONDS), 0).fill_null("")
    found.fraction[:] += values(pc.utf8_rpad(nanos, 3, "0").cast(pa.int16())) / 1e9
    for column, part in zip(order, found, strict=True):
        column[left] = part[values(distinct.indices)]
    return order


def sort_keys(texts: list[Any], dates: str | None) -> list[Any] | None:
    """A key for each text, or None if one is unreadable. Ambiguous dates are read so as to be sorted."""
    if None in texts:
        return None
    # Arrow takes far longer over a few values.
    for parse in (int, float, datetime.fromisoformat):
        with suppress(ValueError, TypeError):
            keys: list[Any] = [parse(text) for text in texts]
            return keys if min(keys) <= max(keys) else None
    ways = [dates == "day_first"] if dates else [True, False]
    orders = (parse_order(pa.array(texts), day_first) for day_first in ways)
    found = [[*zip(whole.tolist(), part.tolist(), strict=True)] for whole, part, read in orders if read.all()]
    return next((keys for keys in found if keys == sorted(keys)), next(iter(found), None))


def descend(keys: Sequence[Any]) -> bool:
    return bool(keys[0] > keys[-1]) and all(one >= other for one, other in pairwise(keys))


def has_newest_first(texts: list[Any], keys: list[Any] | None) -> bool:
    is_reversed = keys is not None and descend(keys)
    return is_reversed and not only_midnight_goes_back(hours_of(pa.array(texts)), np.zeros(len(texts)))


def shows_day_first(texts: pa.Array) -> set[bool]:
    """What dates such as 31/01/2024 show: True, False, both or neither."""
    parts = pc.extract_regex(texts, YEAR_LAST).drop_null()
    first, second = (values(parts.field(name).cast(pa.int8())) for name in ("first", "second"))
    # Nobody writes month.day.year.
    day_first = (first > 12).any() or pc.any(pc.equal(parts.field("mark"), ".")).as_py()
    return {answer for answer, is_shown in ((True, day_first), (False, (second > 12).any())) if is_shown}


def _cast(texts: pa.Array) -> Order:
    """The forms that Arrow converts, each at once where all the texts have it."""
    order = Order(np.zeros(len(texts), np.int64), np.zeros(len(texts)), np.zeros(len(texts), np.bool_))
    for pattern, kind in (
        (_INTEGER, pa.int64()),
        (_ISO + "$", pa.timestamp("us")),
        (_ISO + r"(Z|[+-]\d\d(:?\d\d)?)$", pa.timestamp("us", "UTC")),
        (r"^[+-]?(\d{1,15}\.\d*|\.\d+|\d(\.\d+)?[eE][+-]?(0?\d|1[0-7]))$", pa.float64()),
    ):
        if order.is_read.all():
            break
        fits = values(pc.match_substring_regex(texts, pattern))
        with suppress(pa.ArrowInvalid):
            column = texts.filter(fits).cast(kind)
            unit = 10**6 if pa.types.is_timestamp(kind) else 1
            whole, rest = np.divmod(values(column.cast(pa.int64()) if unit > 1 else column), unit)
            order.whole[fits], order.fraction[fits], order.is_read[fits] = whole, rest / unit, True
    return order


def _respelled(texts: pa.Array, day_first: bool | None) -> pa.Array:
    """Dates in numbers, as ISO spells them."""
    if day_first is None:
        refuse_ambiguous_dates(texts)
    day, month = (r"\1", r"\3") if day_first else (r"\3", r"\1")
    for pattern, replacement in (
        (YEAR_LAST, rf"\4-{month}-{day}\5"),
        (r"^([0-6]\d)-(\d\d?-\d\d?\b)", r"20\1-\2"),
        (r"^([7-9]\d)-(\d\d?-\d\d?\b)", r"19\1-\2"),
        (r"^(\d{4})[/.](\d\d?)[/.](\d\d?)", r"\1-\2-\3"),
        (r"^(\d{4})-(\d)-", r"\1-0\2-"),
        (r"^(\d{4}-\d\d)-(\d)($|\D)", r"\1-0\2\3"),
        (r"^(\d{4}-\d\d-\d\d),? +(\d:)", r"\1 0\2"),
        (r"(:\d\d)[.,](\d{1,6})\d*", r"\1.\2"),
        (r" (UTC|GMT)$", "Z"),
        # A decimal comma, unless it could separate thousands.
        (r"^(-?\d+),(\d\d?|\d{4,})$", r"\1.\2"),
    ):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def refuse_ambiguous_dates(texts: pa.Array) -> None:
    parts = pc.extract_regex(texts, YEAR_LAST)
    first, second = (pc.struct_field(parts, name).cast(pa.int8()) for name in ("first", "second"))
    if len(unclear := texts.filter(pc.not_equal(first, second))):
        raise AmbiguityError(
            f"has dates such as {unclear[0].as_py()!r:.40}, and its first rows do not show whether the "
            "day or the month comes first. Set `dates: day_first` or `dates: month_first`."
        )


def _parse(text: str) -> tuple[int, float]:
    """Parse one order of any form. `_cast` gives up on a whole form if one text is out of range."""
    if re.fullmatch(_INTEGER, text, re.ASCII):
        return int(text), 0.0
    if clock := re.fullmatch(r"(?:(\d{1,6}):)?(\d{1,6}):(\d\d)(\.\d+)?", text):
        return int(clock[1] or 0) * _HOUR + int(clock[2]) * 60 + int(clock[3]), float(clock[4] or 0)
    # The library makes a date of nearly anything, and swaps a month above 12 with the day.
    if len(text) > 80 or not _DATE_OR_TIME.search(text) or _MISLEADING.match(text):
        raise ValueError(text)
    bare = re.sub(r"GMT(?=[+-])| \(.*\)$", "", text)
    moment = parser.parse(bare, default=datetime(1972, 1, 1), tzinfos=_zone)
    since = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.fromtimestamp(0, UTC)
    return since.days * 24 * _HOUR + since.seconds, since.microseconds / 1e6


def _zone(name: str | None, offset: int | None) -> int:
    """Never the machine's own zone, which would make the result depend on where it runs."""
    if offset is None and name is not None and name not in _ZONES:
        raise ValueError(name)
    return _ZONES.get(name or "UTC", 0) * _HOUR if offset is None else offset


def hours_of(texts: pa.Array) -> Hours:
    """The hours since midnight of each text that is a time without a date, and NaN for the others."""
    parts = pc.extract_regex(texts, _TIME_OF_DAY)
    digits = (pc.utf8_lpad(pc.struct_field(parts, name), 1, "0") for name in ("hour", "minute", "second"))
    hour, minute, second = (values(each.cast(pa.float64())) for each in digits)
    half = pc.utf8_lower(pc.struct_field(parts, "half")).fill_null("")
    hour = np.where(values(pc.equal(half, "")), hour, hour % 12 + 12 * values(pc.equal(half, "p")))
    hours: Hours = hour + minute / 60 + second / 3600
    return hours


def day_lengths(texts: pa.Array) -> NDArray[np.int32]:
    """How much the order of each time of day grows in a day, and 0 for other texts."""
    # The order of `23:58` is in minutes, since it could as well be minutes and seconds.
    is_short = values(pc.match_substring_regex(texts, r"^\d+:\d\d([.,]\d+)?$").fill_null(False))
    return np.where(np.isnan(hours_of(texts)), 0, np.where(is_short, 24 * 60, 24 * 3600)).astype(np.int32)


def may_pass_midnight(hours: Hours, conversations: NDArray[Any]) -> Flags:
    """The rows of conversations that sorting would leave with too long a gap: half a day, if it moves any."""
    listed, by_time = np.argsort(conversations, kind="stable"), np.lexsort((hours, conversations))
    moved = conversations[listed[_steps(hours, conversations, listed) < 0]]
    owners, gaps = conversations[by_time], _steps(hours, conversations, by_time)
    return np.isin(conversations, owners[gaps > np.where(np.isin(owners, moved), _HALF_A_DAY, _NEARLY_A_DAY)])


def only_midnight_goes_back(hours: Hours, conversations: NDArray[Any]) -> bool:
    """Whether some conversation passes midnight, and all are listed in order."""
    steps = _steps(hours, conversations, np.argsort(conversations, kind="stable"))
    back = steps[steps < 0]
    return bool(len(back) and (back < -_HALF_A_DAY).all())


def _steps(hours: Hours, conversations: NDArray[Any], rows: Ints) -> Hours:
    """How much later each of these rows is than the one before it in its conversation."""
    return np.where(changes(conversations[rows]), 0, np.diff(hours[rows], prepend=0))
