"""CSV and its kin. Arrow parses what follows the standard; Python's `csv` takes the rest, row by row."""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from operator import call
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from turnmill.core.arrays import Ints, string_offsets, values, whole
from turnmill.core.blocks import Role
from turnmill.core.ledger import Reject
from turnmill.core.limits import BATCH_BYTES, HEAD_BYTES, MAX_COLUMNS, MAX_RECORD_BYTES, MAX_VALUES
from turnmill.core.strings import trim
from turnmill.reading.formats.batches import ArrowBatch, Batch, Format, reject_of
from turnmill.reading.formats.shard_file import ShardFile, is_utf8, refuse_other_encoding
from turnmill.reading.names import KNOWN, ROLES, plain_name
from turnmill.reading.problems import AmbiguityError, FileError, Reason, RecordError, too_large
from turnmill.reading.shards import Shard, Span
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


_NEWLINE, _QUOTE = b'\n"'
# What closes a table that was copied from a chat or a README.
_FENCE = ["```"]
_TOOL = "^({})$".format("|".join("_?".join(name) for name, role in ROLES.items() if role == Role.TOOL))


class _Parsed(NamedTuple):
    columns: list[pa.Array]
    lines: Ints  # where each row starts, from 0
    rejects: list[Reject]


class _WholeRows(NamedTuple):
    """The rows that end in one chunk."""

    parse: Callable[[], _Parsed]
    used_lines: int
    rest: bytes  # a row whose quoted cell goes on in the next chunk


class Delimited(Format):
    is_streamed = True

    def __init__(self, file: ShardFile, dialect: Dialect) -> None:
        if len(dialect.columns) > MAX_COLUMNS:
            raise FileError(f"has more than {MAX_COLUMNS:,} columns, which is the limit.")
        self._file, self.dialect = file, dialect
        self.name = "TSV" if dialect.delimiter == "\t" else "CSV"
        self.splitting = file.growth
        above = file.head.split(b"\n", dialect.skipped_lines)[: dialect.skipped_lines]
        self._is_padded = any(f"{dialect.delimiter} ".encode() in header for header in above[-1:])

    def batches(self, span: Span) -> Iterator[Batch]:
        return map(call, self.deferred_batches(span))

    def deferred_batches(self, span: Span) -> Iterator[Callable[[], Batch]]:
        return self._batches(self._file.lines(span.start, span.stop), span.first_line)

    def first_batches(self, shard: Shard) -> Iterator[Batch]:
        return map(call, self._batches(self._file.lines(0, shard.size, HEAD_BYTES), 1))

    def lines_in_open_cell(self, start: int = 0, line: int = 1) -> int:
        """The whole lines of a last row whose quoted cell is still open at the last line end.

        Only parsing shows that. It begins at `start`, where a row is known to begin on this `line`.
        """
        file = self._file
        stop = file.shard.size - (len(file.last_lines(0)) if file.is_plain else 0)
        last = deque(self._whole_rows(file.lines(start, stop), line), maxlen=1)
        return last[0][0].rest.count(b"\n") if last else 0

    def _batches(self, chunks: Iterable[bytes], line: int) -> Iterator[Callable[[], Batch]]:
        return (partial(self._batch, *each) for each in self._whole_rows(chain(chunks, [b""]), line))

    def _whole_rows(self, chunks: Iterable[bytes], line: int) -> Iterator[tuple[_WholeRows, int]]:
        """Each chunk's rows, with its first line. An empty chunk says that no more will come."""
        rest = b""
        for chunk in chunks:
            data = rest + chunk
            while line <= self.dialect.skipped_lines and data:
                data, line = data[data.index(b"\n") + 1 :], line + 1
            if not data:
                continue
            refuse_other_encoding(data, line)
            self._refuse_crowded(data)
            rows = (chunk and self._by_quotes(data, line)) or self._by_python(data, line, is_last=not chunk)
            yield rows, line
            line, rest = line + rows.used_lines, rows.rest
            if len(rest) > MAX_RECORD_BYTES:
                raise too_large(f"the row on line {line}, which may lack a closing quote,")

    def _refuse_crowded(self, data: bytes) -> None:
        """A chunk is only this large where it holds one long row."""
        marks = (self.dialect.delimiter.encode(), b'"', b"\n")
        if len(data) > 2 * BATCH_BYTES and sum(map(data.count, marks)) > BATCH_BYTES + MAX_VALUES:
            raise FileError(
                f"has a row with more than {MAX_VALUES:,} delimiters, quotes and lines, the limit."
            )

    def _batch(self, rows: _WholeRows, first_line: int) -> Batch:
        """Empty rows are no records. Nor is the header again, as in files that were joined."""
        parsed = rows.parse()
        columns = [*map(trim, parsed.columns)] if self._is_padded else trimmed_cells(parsed.columns)
        kept = np.logical_or.reduce([np.diff(string_offsets(column)) > 0 for column in columns])
        if len(self.dialect.header) > 1:
            named = zip(columns, self.dialect.header, strict=True)
            kept &= np.logical_or.reduce([values(pc.not_equal(column, name)) for column, name in named])
        records = pa.StructArray.from_arrays(columns, self.dialect.columns)
        return ArrowBatch(
            shards=[self._file.shard],
            numbers=parsed.lines[kept] + first_line,
            records=records if kept.all() else records.filter(kept),
            rejects=parsed.rejects,
        )

    def _by_quotes(self, data: bytes, first_line: int) -> _WholeRows | None:
        """Where quotes follow the standard, they alone show where rows end, so parsing can wait."""
        array, dialect = np.frombuffer(data, np.uint8), self.dialect
        newlines = np.flatnonzero(array == _NEWLINE)
        quotes = np.flatnonzero(array == _QUOTE) if dialect.quoted else newlines[:0]
        last_lines = np.flatnonzero(np.searchsorted(quotes, newlines) % 2 == 0)
        if not len(last_lines) or not _quotes_whole_cells(array, quotes, dialect.delimiter):
            return None
        ends = newlines[last_lines]
        lines = np.concatenate([[0], last_lines[:-1] + 1])[np.diff(ends, prepend=-1) > 1]

        def parse() -> _Parsed:
            parsed = self._by_arrow(pa.py_buffer(data)[: ends[-1] + 1], lines)
            return parsed or self._by_python(data[: ends[-1] + 1], first_line, is_last=True).parse()

        return _WholeRows(parse, int(last_lines[-1]) + 1, data[ends[-1] + 1 :])

    def _by_arrow(self, data: pa.Buffer, lines: Ints) -> _Parsed | None:
        dialect = self.dialect
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=dialect.columns
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.delimiter, quote_char=dialect.quoted and '"', newlines_in_values=True
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(dialect.columns, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        return _Parsed([*map(whole, table.columns)], lines, []) if table.num_rows == len(lines) else None

    def _by_python(self, data: bytes, first_line: int, is_last: bool) -> _WholeRows:
        lines = [line + "\n" for line in data.decode(errors="surrogateescape").split("\n")[:-1]]
        is_sound, rows, starts, rejects, used = is_utf8(data), [], [], [], 0
        for start, used, row in self._rows(lines, is_last):
            try:
                if row is None:
                    raise RecordError(Reason.BAD_ROW, "a quote opens a cell that is never closed")
                if any(map(trimmed, row)) and row != _FENCE:
                    rows.append(self._fitted(row, is_sound))
                    starts.append(start)
            except RecordError as error:
                text = "".join(lines[start:used])[:-1]
                rejects.append(reject_of(self._file.shard, first_line + start, error, text))
        width = len(self.dialect.columns)
        columns = [pa.array([row[at] for row in rows], pa.string()) for at in range(width)]
        rest = "".join(lines[used:]).encode(errors="surrogateescape")
        return _WholeRows(partial(_Parsed, columns, np.array(starts, np.int64), rejects), used, rest)

    def _rows(self, lines: list[str], is_last: bool) -> Iterator[tuple[int, int, list[str] | None]]:
        """Each row's first line, the line after it, and its cells. A stray quote costs no other line."""
        delimiter, start = self.dialect.delimiter, 0
        # Spaces between a closing quote and the delimiter, which `csv` refuses.
        padding = re.compile(rf'(?<=") +(?={re.escape(delimiter)}|$)')
        while start < len(lines):
            offset = start
            following = (lines[at] for at in range(offset, len(lines)))
            reader = rows_of(following, delimiter, self.dialect.quoted, strict=True)
            try:
                for row in reader:
                    yield start, offset + reader.line_num, row
                    start = offset + reader.line_num
            except csv.Error as error:
                if "unexpected end of data" in str(error) and not is_last:
                    return
                stop = offset + reader.line_num
                try:
                    unpadded = [*lines[start : stop - 1], padding.sub("", lines[stop - 1])]
                    yield start, stop, next(rows_of(unpadded, delimiter, quoted=True, strict=True))
                except csv.Error:
                    stop = start + 1
                    yield start, stop, self._with_literal_quotes(lines[start])
                start = stop

    def _with_literal_quotes(self, line: str) -> list[str] | None:
        """The cells of a line such as `"Hello" he said`. An open quote may mean that its end is lost."""
        if line.count('"') % 2 and self.dialect.delimiter != "\t":
            return None
        return next(rows_of([line], self.dialect.delimiter, quoted=False))

    def _fitted(self, row: list[str], is_sound: bool) -> list[str]:
        if not is_sound and not is_utf8("".join(row).encode(errors="surrogateescape")):
            raise RecordError(Reason.NOT_UTF8, "the row holds bytes that are not UTF-8")
        width, header = len(self.dialect.columns), self.dialect.header
        # A delimiter at the end of the header or of the row adds a cell that means nothing.
        if any(map(trimmed, row[width:])) or (len(row) < width and (not header or any(header[len(row) :]))):
            raise RecordError(Reason.BAD_ROW, f"it has {len(row)} cells, and the table {width} columns")
        return row + [""] * (width - len(row))


def trimmed_cells(columns: list[pa.Array]) -> list[pa.Array]:
    """The columns without white space around their cells, except a tool's result, which may be indented.

    That is the only padded cell in a row whose speaker is a tool. If others are too, the file is padded.
    """
    cells = [trim(column) for column in columns]
    padded = [
        np.diff(string_offsets(a)) != np.diff(string_offsets(b)) for a, b in zip(columns, cells, strict=True)
    ]
    if not len(rows := np.flatnonzero(np.sum(padded, axis=0) == 1)):
        return cells
    is_result = np.zeros(len(padded[0]), np.bool_)
    for column in columns:
        is_result[rows] |= values(pc.match_substring_regex(column.take(rows), _TOOL, ignore_case=True))
    return [pc.if_else(is_result, *each) for each in zip(columns, cells, strict=True)]


def _quotes_whole_cells(array: np.ndarray, quotes: Ints, delimiter: str) -> bool:
    """Whether every quote opens a cell, closes one, or is doubled. The text ends in a line end."""
    edges = [ord(delimiter), _NEWLINE, _QUOTE]
    outside = np.concatenate([quotes[0::2] - 1, quotes[1::2] + 1])
    return bool(np.isin(array[outside], edges).all())
