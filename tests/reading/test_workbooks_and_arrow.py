"""The two formats that a library decodes."""

import zipfile

import pyarrow as pa
import pytest

from tests.reading.support import read, source_of
from turnmill.reading.formats.columnar import Arrow, is_arrow
from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.formats.spreadsheet import Spreadsheet, is_spreadsheet
from turnmill.reading.problems import FileError
from turnmill.reading.shards import find_shards
from turnmill.storage.files import Files

OFFICE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
FAQ = [["question", "answer"], ["How many shelves?", 12]]


def stored_at(path):
    return ShardFile(find_shards(source_of(path), Files())[0], Files(), "utf-8")


def records_of(found, stored):
    batches = found.first_batches(stored.shard)
    return {int(at): row for each in batches for at, row in zip(each.numbers, each.values(), strict=True)}


def cell(value, place):
    if isinstance(value, str):
        return f'<c r="{place}" t="inlineStr"><is><t xml:space="preserve">{value}</t></is></c>'
    return "" if value is None else f'<c r="{place}"><v>{value}</v></c>'


def row_of(values, number):
    cells = "".join(cell(value, f"{'ABC'[at]}{number}") for at, value in enumerate(values))
    return f'<row r="{number}">{cells}</row>'


def workbook(folder, sheets, before="", after="", hidden=()):
    with zipfile.ZipFile(folder / "a.xlsx", "w") as archive:
        listed = links = ""
        for at, (title, rows) in enumerate(sheets.items(), 1):
            state = "hidden" if title in hidden else "visible"
            listed += f'<sheet name="{title}" sheetId="{at}" state="{state}" r:id="r{at}"/>'
            links += f'<Relationship Id="r{at}" Type="{OFFICE}/worksheet" Target="worksheets/{at}.xml"/>'
            data = "".join(row_of(row, number) for number, row in enumerate(rows, 1))
            sheet = f"<worksheet>{before}<sheetData>{data}</sheetData>{after}</worksheet>"
            archive.writestr(f"xl/worksheets/{at}.xml", sheet)
        book = f'<workbook xmlns:r="{OFFICE}"><sheets>{listed}</sheets></workbook>'
        main = f'<Relationship Id="r" Type="{OFFICE}/officeDocument" Target="xl/workbook.xml"/>'
        archive.writestr("xl/workbook.xml", book)
        archive.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        archive.writestr("_rels/.rels", f"<Relationships>{main}</Relationships>")
    return folder / "a.xlsx"


def rows_in(path, **settings):
    stored = stored_at(path)
    assert is_spreadsheet(stored)
    return records_of(Spreadsheet(stored, source_of(path, **settings)), stored)


def test_title_and_empty_rows_are_skipped_and_numbers_read_as_shown(tmp_path):
    rows = [["Studio\nquestions"], [], *FAQ, [], ["How much?", 0.1 + 0.2]]
    assert rows_in(workbook(tmp_path, {"FAQ": rows})) == {
        4: {"question": "How many shelves?", "answer": "12"},
        6: {"question": "How much?", "answer": "0.3"},
    }


def test_merged_cell_stands_in_each_of_its_rows(tmp_path):
    rows = [["chat_id", "speaker", "text"], [7, "Ana", "Hi"], [None, "Bo", "Hello"]]
    path = workbook(tmp_path, {"Log": rows}, after='<mergeCells><mergeCell ref="A2:A3"/></mergeCells>')
    assert [row["chat_id"] for row in rows_in(path).values()] == ["7", "7"]


def test_visible_sheets_of_one_shape_are_all_read(tmp_path):
    path = workbook(tmp_path, {"May": FAQ, "Empty": [], "June": FAQ, "Lists": [["x"]]}, hidden=["Lists"])
    assert list(rows_in(path)) == [2, 4]


def test_sheets_of_two_shapes_name_the_setting_that_chooses(tmp_path):
    path = workbook(tmp_path, {"Notes": [["Ask Ana first."]], "FAQ": FAQ})
    with pytest.raises(FileError, match=r"'Notes', 'FAQ'.*`fields.records`"):
        rows_in(path)
    assert list(rows_in(path, fields={"records": "FAQ"})) == [2]
    with pytest.raises(FileError, match="has no sheet 'faqs'"):
        rows_in(path, fields={"records": "faqs"})


def test_vast_or_truncated_workbook_is_refused(tmp_path):
    path = workbook(tmp_path, {"FAQ": FAQ}, before='<dimension ref="A1:XFD1048576"/>')
    with pytest.raises(FileError, match="reaches XFD1048576"):
        rows_in(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(FileError, match="damaged workbook"):
        rows_in(path)


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_file_or_stream(tmp_path, writer):
    table, path = pa.table({"text": ["a", "b", "c"]}), tmp_path / "a.arrow"
    with writer(str(path), table.schema) as sink:
        sink.write_table(table, max_chunksize=2)
    stored = stored_at(path)
    assert is_arrow(stored)
    assert records_of(Arrow(stored), stored) == dict(enumerate(table.to_pylist(), 1))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(FileError, match="damaged or truncated Arrow"):
        records_of(Arrow(stored_at(path)), stored)


@pytest.mark.parametrize("is_workbook", [True, False])
def test_only_a_tool_result_keeps_its_white_space(tmp_path, is_workbook):
    rows = [
        ["id", "role", "content"],
        ["1", "user", " Show it. "],
        ["1", "tool", "  return 1 "],
        ["1 ", "tool", " 2"],
    ]
    if is_workbook:
        workbook(tmp_path, {"Chats": rows})
    else:
        (tmp_path / "a.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    assert [turn["text"] for turn in read(tmp_path).turns[0]] == ["Show it.", "  return 1 ", "2"]


def test_a_space_after_each_comma_is_no_part_of_a_result(tmp_path):
    (tmp_path / "a.csv").write_text("role, content\nuser, Show it.\ntool, 2\n")
    assert [turn["text"] for turn in read(tmp_path, fields={"id": []}).turns[0]] == ["Show it.", "2"]
