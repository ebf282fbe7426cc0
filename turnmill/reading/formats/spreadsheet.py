"""Excel workbooks. A sheet is read as the table that saving it as CSV would give."""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from turnmill.config import Source
from turnmill.core.limits import MAX_SHEET_CELLS, MAX_WORKBOOK_BYTES, MB
from turnmill.reading.formats.batches import ArrowBatch, Batch, Format
from turnmill.reading.formats.delimited import Dialect, dialect_of, trimmed_cells
from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.problems import AmbiguityError, FileError
from turnmill.reading.shards import Span
from turnmill.reading.values import as_text, trimmed

_ROWS_JUDGED = 60
_BATCH_ROWS = 4096
_LAST_CELL = re.compile(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,7})"')


class _Table(NamedTuple):
    title: str
    dialect: Dialect
    rows: list[list[str]]  # from the sheet's first row


def is_spreadsheet(file: ShardFile) -> bool:
    """A workbook is a zip archive, so only its name or its members tell it from any other."""
    is_named = file.extension in ("xlsx", "xlsm")
    return file.head.startswith(b"PK\x03\x04") and (is_named or b"xl/workbook.xml" in file.head)


class Spreadsheet(Format):
    """The visible sheets, or the one in `fields.records`. Row numbers run on from sheet to sheet."""

    name = "Excel"

    def __init__(self, file: ShardFile, source: Source) -> None:
        named = [name for name in source.fields.names() if name != source.fields.records]
        tables = (_table(sheet, named) for sheet in _sheets(file, source.fields.records))
        self._tables = [table for table in tables if table.dialect.columns]
        if len({frozenset(table.dialect.columns) for table in self._tables}) > 1:
            titles = ", ".join(repr(table.title) for table in self._tables)
            raise AmbiguityError(
                f"has sheets with different columns: {titles}. Name the one to read in `fields.records`, and "
                "give each further sheet a source of its own."
            )

    def batches(self, span: Span) -> Iterator[Batch]:
        before = 0
        for _, dialect, rows in self._tables:
            numbered = islice(enumerate(rows, before + 1), dialect.skipped_lines, None)
            filled = ((at, row) for at, row in numbered if _is_record(row, dialect))
            while part := dict(islice(filled, _BATCH_ROWS)):
                columns = [pa.array(cells, pa.string()) for cells in zip(*part.values(), strict=True)]
                records = pa.StructArray.from_arrays(trimmed_cells(columns), dialect.columns)
                yield ArrowBatch(shards=[span.shard], numbers=np.fromiter(part, np.int64), records=records)
            before += len(rows)


def _is_record(row: list[str], dialect: Dialect) -> bool:
    return any(cells := tuple(map(trimmed, row))) and cells != dialect.header


def _sheets(file: ShardFile, wanted: str | None) -> list[CalamineSheet]:
    try:
        with file.open() as raw:
            _refuse_too_large(zipfile.ZipFile(raw))
            raw.seek(0)
            book = CalamineWorkbook.from_filelike(raw)
        if wanted and wanted not in book.sheet_names:
            titles = ", ".join(map(repr, book.sheet_names))
            raise FileError(f"has no sheet {wanted!r}, only {titles}. Check `fields.records`.")
        sheets = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
        shown = [each.name for each in sheets if each.visible == SheetVisibleEnum.Visible]
        names = [wanted] if wanted else shown
        return [book.get_sheet_by_name(each, load_merged_cells=True) for each in names]
    except (CalamineError, zipfile.BadZipFile, zlib.error) as error:
        raise FileError(f"is a damaged workbook ({error}). Replace it with a whole copy.") from error


def _refuse_too_large(archive: zipfile.ZipFile) -> None:
    if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
        raise FileError(
            f"unpacks to more than {MAX_WORKBOOK_BYTES // MB} MB, the limit for a workbook. Save it as CSV."
        )
    for name in archive.namelist():
        if name.startswith("xl/worksheets/") and (last := _LAST_CELL.search(archive.open(name).read(4096))):
            width = sum((letter - ord("@")) * 26**at for at, letter in enumerate(reversed(last[1])))
            if width * int(last[2]) > MAX_SHEET_CELLS:
                raise FileError(
                    f"has a sheet that reaches {(last[1] + last[2]).decode()}, past the limit of "
                    f"{MAX_SHEET_CELLS:,} cells. Delete the unused rows and columns, or save it as CSV."
                )


def _table(sheet: CalamineSheet, named: Sequence[str]) -> _Table:
    rows = [[_text(cell) for cell in row] for row in sheet.to_python(skip_empty_area=False)]
    # A cell that is merged downwards, such as a conversation's id, stands in each of its rows.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        for row in rows[top + 1 : bottom + 1] if rows and left < len(rows[0]) else ():
            row[left] = rows[top][left]
    # One line for each row, so that the lines above the header count rows.
    start = io.StringIO()
    csv.writer(start).writerows([" ".join(cell.splitlines()) for cell in row] for row in rows[:_ROWS_JUDGED])
    return _Table(sheet.name, dialect_of(start.getvalue().splitlines() or [""], ",", ",", named), rows)


def _text(cell: Any) -> str:
    """Excel stores 12 as 12.0, and shows 15 digits of any number."""
    if isinstance(cell, bool):
        return str(cell).upper()
    return f"{cell:.15g}" if isinstance(cell, float) else as_text(cell) or ""
