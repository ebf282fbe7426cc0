"""Settling a table's delimiter, quoting and header from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from turnmill.core.limits import MAX_RECORD_BYTES
from turnmill.reading.names import KNOWN, plain_name
from turnmill.reading.problems import AmbiguityError
from turnmill.reading.values import is_prose, trimmed

if TYPE_CHECKING:
    from _csv import Reader

_SAMPLE_ROWS = 60
_TITLE_ROWS = 20
# Stands in for the delimiter of a table that has one column.
_NO_DELIMITER = "\x1f"

csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool
    columns: tuple[str, ...]  # numbered from 1 where the table has no header
    header: tuple[str, ...]  # as written
    skipped_lines: int
    known_names: int
    regularity: float  # the share of rows that have the usual number of cells


def rows_of(lines: Iterable[str], delimiter: str, quoted: bool, strict: bool = False) -> "Reader":
    return csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=delimiter != " ",
        strict=strict,
    )


def dialect_of(lines: Sequence[str], delimiter: str | None, preferred: str, named: Iterable[str]) -> Dialect:
    """The dialect under which the lines make most sense. `named` are the columns that the config names."""
    named = {*map(plain_name, named)}
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.IGNORECASE):
        dialect = dialect_of(lines[1:] or [""], delimiter or declared[1], preferred, named)
        return dialect._replace(skipped_lines=dialect.skipped_lines + 1)
    if delimiter:
        return _under(delimiter, lines, named)
    tried = [_under(each, lines, named) for each in dict.fromkeys([preferred, ",", "\t", ";", "|"])]
    several = [dialect for dialect in tried if len(dialect.columns) > 1]
    best = max(several, key=lambda each: (each.known_names, round(each.regularity, 1)), default=None)
    single = _under(_NO_DELIMITER, lines, named)
    if best and (best.known_names > single.known_names or (best.regularity > 0.8 and not single.known_names)):
        return best
    return single


def _under(delimiter: str, lines: Sequence[str], named: Collection[str]) -> Dialect:
    quoted = delimiter != "\t" or not _has_literal_quotes(lines)
    reader, rows, ends = rows_of(lines, delimiter, quoted), [], [0]
    with suppress(csv.Error):
        for row in islice(reader, _SAMPLE_ROWS):
            rows.append([trimmed(cell) for cell in row])
            ends.append(reader.line_num)
    widths = Counter(len(row) for row in rows if any(row))
    width = max(widths, key=lambda each: (widths[each], each), default=0)
    regularity = widths[width] / max(1, widths.total())
    at = _header_row(rows, width, named)
    if at is None:
        return Dialect(delimiter, quoted, tuple(map(str, range(1, width + 1))), (), 0, 0, regularity)
    known = _known_names(rows[at], named)
    return Dialect(delimiter, quoted, _distinct(rows[at]), tuple(rows[at]), ends[at + 1], known, regularity)


def _has_literal_quotes(lines: Sequence[str]) -> bool:
    """Many writers of tabbed files never quote, so that a quote at the start of a cell is just text."""
    filled = [line for line in lines if "\t" in line]
    is_regular = len({line.count("\t") for line in filled}) == 1
    cells = (cell.strip() for line in filled for cell in line.split("\t") if '"' in cell)
    stray = (cell for cell in cells if not re.fullmatch(r'"(?:[^"]|"")*+"?|(?:[^"]|"")*+"', cell))
    return is_regular and next(stray, None) is not None


def _header_row(rows: Sequence[Sequence[str]], width: int, named: Collection[str]) -> int | None:
    """Titles and export details may stand above the header. Fields named by number say that there is none."""
    if named and all(name.isdecimal() for name in named):
        return None
    filled = [at for at, row in enumerate(rows[:_TITLE_ROWS]) if any(row)]
    if not filled:
        return None
    best = max(filled, key=lambda at: _known_names(rows[at], named))
    known = _known_names(rows[best], named)
    # Rows of sentences are no title, whatever words a later row happens to hold.
    follows_data = sum(len(row) == width and all(map(is_prose, row)) for row in rows[:best]) > 1
    if known >= 2 and not follows_data and (best == filled[0] or _could_be_header(rows[best])):
        return best
    first = next((at for at in filled if len(rows[at]) >= width), filled[0])
    if width == 1 or len(rows[first]) == 1:
        return first if _known_names(rows[first], named) else None
    return first if _could_be_header(rows[first]) else None


def _known_names(row: Sequence[str], named: Collection[str]) -> int:
    names = {plain_name(cell) for cell in row if len(cell) < 100}
    return len(names & KNOWN) + 2 * len(names.intersection(named))


def _could_be_header(row: Sequence[str]) -> bool:
    return not any(
        len(cell) > 60 or len(cell.split()) > 5 or re.fullmatch(r".*[.!?。]|[\d\W]+", cell) for cell in row
    )


def _distinct(header: Sequence[str]) -> tuple[str, ...]:
    """Columns without a name of their own go by their number."""
    uses = Counter(plain_name(name) for name in header)
    for name in header:
        if uses[plain_name(name)] > 1 and plain_name(name) in KNOWN and len(uses.keys() & KNOWN) > 1:
            raise AmbiguityError(f"has two columns named {name!r}. Rename one of them.")
    return tuple(name if name and header.count(name) == 1 else str(at) for at, name in enumerate(header, 1))
