"""The plain-text renderer of `ReportTable`."""

from nnfuse.report.document import FormattedValue, ReportTable, TableRow
from nnfuse.report.number_format import format_fraction, format_integer
from nnfuse.report.renderers.text import render_plain_text


def test_columns_align_by_display_width():
    rows = [
        TableRow(["猫"], [format_fraction(0.5, 0.031), format_integer(1200)]),
        TableRow(["a\nb c"], [format_fraction(float("nan")), FormattedValue("7", annotation="of 9")]),
    ]
    assert render_plain_text(ReportTable("classes", "Title", ["Class"], ["Recall", "Rows"], rows, ["Note"])) == [
        "Title",
        "  Class  Recall         Rows",
        "  猫      50.0% ± 3.1  1,200",
        "  a b c     n/a            7 (of 9)",
        "  Note",
    ]


def test_empty_title_and_header_are_omitted():
    assert render_plain_text(ReportTable("listing", "", [""], [""], [TableRow(["x"], [format_integer(3)])])) == [
        "  x  3"
    ]
