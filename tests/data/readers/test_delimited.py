"""Test layout detection in delimited text, and the line numbers reported for malformed rows."""

import gzip

import numpy as np
import pytest

from nnfuse.data import DataSource, load_table
from nnfuse.data.readers import delimited
from nnfuse.exceptions import InputError

HEADER = "length,width,colour,kind\n"
ROWS = [f"{1 + row * 0.37:.2f},{row * 3 % 7},{('red', 'blue')[row % 3 > 0]},{'ab'[row % 2]}\n" for row in range(12)]
BODY = "".join(ROWS)
CLEAN = HEADER + BODY


def test_short_headerless_file_keeps_first_row(read):
    table = read("1,2,a\n3,4,b\n")
    assert table.values.tolist() == [[1, 2], [3, 4]]
    assert table.classes == ("a", "b")
    assert len(read("0,1,a\n2,3,b\n4,5,b\n").labels) == 3


def test_decimal_comma_is_detected_without_header(read):
    table = read("1,5;2,5;x\n3,5;4,25;y\n")
    assert table.values.tolist() == [[1.5, 2.5], [3.5, 4.25]]
    assert table.classes == ("x", "y")


@pytest.mark.parametrize(
    "text",
    [
        "Survey\n" + CLEAN,
        "Survey, spring 2020\n\n" + CLEAN,
        "Survey,,,\nYear:,2020,,\n,,,\n" + CLEAN,
        "One, two, three, four, five, six\n" + CLEAN,
        "One, two, three, four\n\n" + CLEAN,
        "size,,other,\n" + CLEAN,
        "# a comment\n# another, longer\n" + HEADER + "".join(ROWS[:5]) + "# more\n" + "".join(ROWS[5:]),
        "# " + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        HEADER + "cm,mm,,\n" + BODY,
        CLEAN + "Total,36,,\n",
        CLEAN + "36.42,36,,Total\n",
        CLEAN + "\nSource: our lab, 2020\n",
        CLEAN + "Exported by hand\n",
        CLEAN + "\x1a",
        HEADER + "".join(ROWS[:5]) + HEADER + "".join(ROWS[5:]),
        "\n\n" + CLEAN.replace("\n", "\n\n") + ",,,\n , , ,\n",
        CLEAN.replace("\n", ",,\n"),
        HEADER + BODY.replace("\n", ",\n"),
        HEADER.replace("\n", ",\n") + BODY,
        "".join(f",{line}\n" for line in CLEAN.splitlines()),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.replace(",", "   ").replace("\n", " \n "),
        CLEAN.replace(",", "\t").replace("red\t", "red\t\t"),
        CLEAN.replace(",", " ").replace(".", ","),
        "," + HEADER + "".join(f"{row % 6},{line}" for row, line in enumerate(ROWS)),
        HEADER + "".join(f'"{row + 1}",{line}' for row, line in enumerate(ROWS)),
    ],
)
def test_layout_variant_matches_clean_file(read, text):
    table, clean = read(text), read(CLEAN)
    assert (table.features, table.target_name, table.checksum) == (clean.features, clean.target_name, clean.checksum)


@pytest.mark.parametrize("extra", ["Survey\n{}", "{}Total,36,,\n", "{}\nSource: our lab\n"])
def test_skipped_lines_are_reported(read, extra):
    assert read(CLEAN).notes == ()
    assert read(extra.format(CLEAN)).notes[0].startswith("Skipped")


def test_preamble_is_skipped_without_header(read):
    assert read("Survey\n\n" + BODY).checksum == read(CLEAN).checksum


@pytest.mark.parametrize("names", ["0,1,2,3", "2019,2020,colour,group", "400,402,colour,class"])
def test_numeric_header_is_detected(read, names):
    table = read(f"{names}\n{BODY}")
    assert [feature.name for feature in table.features] == names.split(",")[:3]
    assert len(table.labels) == 12


@pytest.mark.parametrize("names", ["0,1,2", "x,1,group", "2020-01-01,2020-01-02,group", "x,,class"])
def test_unusual_header_preserves_row_count(read, names):
    assert len(read(names + "".join(f"\n0.{row}5,{row % 2},{row % 3}" for row in range(30))).labels) == 30


@pytest.mark.parametrize(
    "text",
    [
        "9.5,9.75,red,rare\n" + BODY,
        HEADER + BODY + "1.5,2,red,average\n",
        HEADER + BODY + "1.5,2,,total\n",
        BODY + "1.5,2,red,a|b\n",
        BODY.replace(",a", ",a;x").replace(",b", ",b;x") + "1.5,2,red,a;x\n",
    ],
)
def test_unusual_data_rows_are_not_skipped(read, text):
    assert read(text).values.shape == (13, 3)


def test_header_detection_in_all_nominal_file(read):
    body = "".join(f"{('sun', 'rain')[row % 2]},{('hot', 'cold')[row % 3 > 0]},{'yn'[row > 4]}\n" for row in range(9))
    assert len(read(body).labels) == len(read("sky,air,play\n" + body).labels) == 9
    with pytest.raises(InputError, match="--header true"):
        read("sun,air,play\n" + body)
    assert read("sun,air,play\n" + body, header="yes").target_name == "play"


def test_reader_options_override_detection(read):
    assert (
        read("junk,junk,junk,junk\n" + CLEAN.replace(",", ":"), separator=":", skip=1).checksum == read(CLEAN).checksum
    )
    assert len(read("0,1,2\n0.5,0.25,1\n1.5,0.75,2\n", header=False).labels) == 3
    assert read("x,класс\n1.5,да\n2.5,нет\n".encode("cp1251"), encoding="cp1251").classes == ("да", "нет")


@pytest.mark.parametrize("word", ["−", "é", "Ωmega", "日本", "€", "Straße", "Łódź"])
def test_utf8_is_not_detected_as_cp1252(read, word):
    assert word in read(CLEAN.replace(",a\n", f",{word}\n")).classes


def test_cp1252_is_detected_after_long_ascii_prefix(read):
    assert read((CLEAN + BODY * 2000 + "1.5,2,red,é\n").encode("cp1252")).classes == ("a", "b", "é")


def test_duplicate_and_empty_column_names_are_replaced(read):
    table = read("x,,x,x_2,class\n1.5,2,3,4,a\n2.5,1,4,3,b\n")
    assert [feature.name for feature in table.features] == ["x", "column2", "x_3", "x_2"]
    assert "duplicate name 'x'" in table.notes[0]


@pytest.mark.parametrize("block_size", [30, 2**20])
@pytest.mark.parametrize("row", [0, 5, 11])
@pytest.mark.parametrize("header", [HEADER, ""])
@pytest.mark.parametrize(
    "malformed_row",
    ["1.5,2,a", "1.5,2", "1.5,2,red,a,9", "1.5,2,red,a,,9", '1.5,2,"red,a', "1.5,2,r\0d,a", "1..5,2,red,a"],
)
def test_malformed_row_error_reports_line(read, monkeypatch, block_size, row, header, malformed_row):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", block_size)
    lines = [*ROWS[:row], malformed_row + "\n", *ROWS[row + 1 :]]
    with pytest.raises(InputError, match=rf"line {row + 1 + bool(header)}\b"):
        read(header + "".join(lines))


def test_line_numbers_account_for_multiline_fields(read):
    with pytest.raises(InputError, match="line 17,"):
        read(HEADER + '1.5,2,"dark\nred\nish",a\n' + BODY + "1..5,2,red,a\n")


def test_unmatched_quotes_that_merge_rows_are_rejected(read):
    with pytest.raises(InputError, match="line 14: an unmatched quote"):
        read(CLEAN + '1.5,2,"red,a\n' + ROWS[0] + '1.5,2,red",a\n')


def test_text_in_later_chunk_preserves_earlier_number_spelling(read, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 5000)
    text = "doors,class\n" + "2.50,a\n4,b\n" * 1500 + "5more,a\n5more,b\n"
    assert read(text).features[0].categories == ("2.50", "4", "5more")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no rows"),
        (HEADER, "no rows"),
        ("a\nb\na\nb\n", "has a single column"),
        (gzip.compress(CLEAN.encode())[:-12], "damaged or incomplete gzip"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not text"),
        (b"PAR1 and no more", "Parquet"),
        (b"PK\x03\x04 and no more", "workbook"),
    ],
)
def test_non_tabular_content_is_rejected(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_invalid_location_error_suggests_correction(source, tmp_path):
    source(CLEAN, "loans.csv")
    for location, message in [("glas", "'glass'"), (tmp_path / "loan.csv", "'loans.csv'"), (tmp_path, "a directory")]:
        with pytest.raises(InputError, match=message):
            load_table(DataSource(str(location)))


def test_row_numbers_are_file_line_numbers(read):
    table = read("Title\n\n" + HEADER + ROWS[0] + "\n" + "".join(ROWS[1:]))
    assert np.array_equal(table.row_numbers, [4, *range(6, 17)])
