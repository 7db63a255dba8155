"""Test the Excel reader."""

import datetime
import io

import openpyxl
import pytest

from nnfuse.exceptions import InputError


def make_workbook(**sheets):
    workbook, file = openpyxl.Workbook(), io.BytesIO()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(file)
    return file.getvalue()


def test_excel_cell_types_preamble_and_worksheet_selection(read):
    rows = [[datetime.date(2024, 1, 2), 1.234, True, 1], [datetime.date(2024, 1, 3), "2,5", False, 2]]
    content = make_workbook(
        About=[["Read me first"]],
        Data=[[], ["Loans"], [], ["day", "x", "member", "class"], *rows],
        Other=[["y", "class"], [1.5, "a"], [2.5, "b"]],
    )
    with pytest.raises(InputError, match="no sheet 'Dat'"):
        read(content, sheet="Dat")
    table = read(content)
    assert table.values.tolist() == [[1.234, 1], [2.5, 0]]
    assert (table.classes, table.row_numbers.tolist(), table.dropped[0].name) == (("1", "2"), [5, 6], "day")
    assert "Read the sheet 'Data'" in " ".join(table.notes)
    assert read(content, sheet="Other").classes == read(content, sheet=3).classes == ("a", "b")


def test_vertically_merged_label_applies_to_each_row(read):
    workbook = openpyxl.load_workbook(
        io.BytesIO(make_workbook(Data=[["x", "class"], [1.5, "a"], [2.5], [3.5, "b"], [4.5]]))
    )
    workbook.active.merge_cells("B2:B3")
    workbook.save(file := io.BytesIO())
    table = read(file.getvalue())
    assert (table.values[:, 0].tolist(), table.labels.tolist()) == ([1.5, 2.5, 3.5], [0, 0, 1])


def test_invalid_number_error_reports_row(read):
    with pytest.raises(InputError, match="row 5, column 'x'"):
        read(make_workbook(Data=[["x", "class"], [1.5, "a"], [2.5, "b"], [3.5, "b"], ["1..5", "a"]]))
