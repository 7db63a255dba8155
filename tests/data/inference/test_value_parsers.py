"""Parsing of labels, numbers, missing-value markers, spelling variants and dates."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nnfuse.exceptions import InputError


def make_labeled_csv(*labels):
    """Return CSV text with one numeric feature and one row per label."""
    return "x,class\n" + "".join(f"{row}.5,{label}\n" for row, label in enumerate(labels))


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["NA", "None", "EU"], ("EU", "NA", "None")),
        (["1.1", "1.10"], ("1.1", "1.10")),
        (["10", "9", "-1"], ("-1", "9", "10")),
        (["+", "-"], ("+", "-")),
        (["007", "7"], ("007", "7")),
        (["1", "1", "1.0", "2"], ("1", "2")),
        (["yes", "yes", "Yes", "NO", "no", "no"], ("no", "yes")),
        (["good", "good", "good.", "ｇｏｏｄ", " bad "], ("bad", "good")),
        (["hid", "hId"], ("hId", "hid")),
        (["AA", "Aa", "aa"], ("AA", "Aa", "aa")),
        (["Europe", "NA", "Asia", "NA"], ("Asia", "Europe", "NA")),
    ],
)
def test_labels_are_normalized_and_sorted(read, labels, classes):
    table = read(make_labeled_csv(*labels))
    assert table.classes == classes
    assert len(table.labels) == len(labels)


@pytest.mark.parametrize("other_labels", [["0", "1"], ["yes", "no"], ["cat", "dog"]])
@pytest.mark.parametrize("marker", ["", "?", "NA", "#N/A"])
def test_unlabeled_rows_are_dropped_and_counted(read, other_labels, marker):
    table = read(make_labeled_csv(*other_labels, marker, *other_labels))
    assert table.values[:, 0].tolist() == [0.5, 1.5, 3.5, 4.5]
    assert table.row_numbers.tolist() == [2, 3, 5, 6]
    assert table.notes == ("Dropped 1 row with no label (line 4).",)


def test_spelling_merge_is_reported_and_disabled_by_verbatim(read):
    text = make_labeled_csv("Bill", "Bill", "bill", "n/a", "Ann")
    assert "'bill' as 'Bill'" in " ".join(read(text).notes)
    assert read(text, verbatim="class").classes == ("Ann", "Bill", "bill", "n/a")


@pytest.mark.parametrize("marker", ["?", "NA", "<null>", "", " ", "n/a", "Null", "-", ".", "#DIV/0!", " ? "])
def test_missing_markers_in_numeric_column_become_nan(one_feature, marker):
    table = one_feature(["1.5", marker, "2.5"])
    assert table.features[0].kind == "numeric"
    assert_array_equal(table.values[:, 0], [1.5, np.nan, 2.5])


def test_none_is_a_category_in_text_column(one_feature):
    table = one_feature(["None", "mild", "NA", "?", "mild"])
    assert table.features[0].categories == ("None", "mild")
    assert_array_equal(table.values[:, 0], [0, 1, np.nan, np.nan, 1])


@pytest.mark.parametrize(
    ("strings", "separator", "expected"),
    [
        (["1,234.5", "1,234", "12"], ",", [1234.5, 1234, 12]),
        (["1,234", "12"], ",", [1234, 12]),
        (["1.234,5", "1.234", "12"], ";", [1234.5, 1234, 12]),
        (["1,5", "1,234"], ",", [1.5, 1.234]),
        (["1.234", "5.678"], ";", [1.234, 5.678]),
        (["1 234,5", "1\u00a0234", "1'234"], ";", [1234.5, 1234, 1234]),
        (["$1.50", "-$2", "($3.25)", "4 €"], ",", [1.5, -2, -3.25, 4]),
        (["7%", "12.3 %"], ",", [0.07, 0.123]),
        (["−1.5", "+2", "1E-3", ".5", "３.５", "4-"], ",", [-1.5, 2, 0.001, 0.5, 3.5, -4]),
        (["12.5 kg", "7kg", "3"], ",", [12.5, 7, 3]),
    ],
)
def test_formatted_numbers_are_parsed(one_feature, strings, separator, expected):
    assert one_feature(strings, separator).values[:, 0].tolist() == expected


@pytest.mark.parametrize(("value", "comma", "point"), [("1,234", 1.234, 1234), ("1.234", 1234, 1.234)])
def test_ambiguous_number_requires_decimal_option(one_feature, value, comma, point):
    with pytest.raises(InputError, match=r"line 3, column 'v'.*--decimal comma"):
        one_feature(["987", value], ";")
    assert one_feature(["987", value], ";", decimal="comma").values[1, 0] == comma
    assert one_feature(["987", value], ";", decimal="point").values[1, 0] == point


@pytest.mark.parametrize("row_count", [5, 60])
@pytest.mark.parametrize("typo", ["12..5", "about 3", "1O"])
def test_typo_in_numeric_column_reports_line_and_column(one_feature, row_count, typo):
    values = [f"{row}.25" for row in range(row_count)]
    values[3] = typo
    with pytest.raises(InputError, match=f"line 5, column 'v': '{typo}'"):
        one_feature(values)
    assert np.isnan(one_feature(values, missing=typo).values[3, 0])
    assert one_feature(values, nominal="v").features[0].kind == "nominal"


def test_recurring_text_among_many_numbers_and_mixed_units_are_errors(one_feature):
    with pytest.raises(InputError, match="'<LOD'"):
        one_feature([f"{row}.25" for row in range(20)] + ["<LOD"] * 30)
    with pytest.raises(InputError, match="'5 lb'"):
        one_feature(["1 kg", "2 kg", "3 kg", "5 lb"])


def test_few_numbers_with_recurring_text_are_nominal(one_feature):
    values = ["2", "3", "4", "5more"] * 3
    table = one_feature(values)
    assert table.features[0].categories == ("2", "3", "4", "5more")
    assert "read as nominal" in table.notes[0]
    with pytest.raises(InputError, match="line 5"):
        one_feature(values, numeric="v")


def test_infinity_is_rejected_unless_declared_missing(one_feature):
    values = ["1.5", "-inf", "Infinity"]
    with pytest.raises(InputError, match=r"line 3.*--missing inf"):
        one_feature(values)
    assert_array_equal(one_feature(values, missing="inf").values[:, 0], [1.5, np.nan, np.nan])


def test_numeric_sentinel_can_be_declared_missing(one_feature):
    assert_array_equal(one_feature(["1.5", "-999.0", "-999"], missing=-999).values[:, 0], [1.5, np.nan, np.nan])


def test_booleans_are_nominal(one_feature):
    table = one_feature(["True", "False", "TRUE", "", "True"])
    assert table.features[0].categories == ("False", "True")
    assert_array_equal(table.values[:, 0], [1, 0, 1, np.nan, 1])


@pytest.mark.parametrize(
    "values",
    [
        ["1970-01-02", "1970-02-14"],
        ["02/01/1970", "14/02/1970"],
        ["1/2/1970", "2/14/1970"],
        ["02.01.1970", "1970-02-14T00:00:00Z"],
        ["2 Jan 1970", "February 14, 1970"],
    ],
)
def test_dates_are_dropped_by_default_and_kept_as_days(one_feature, values):
    assert [dropped.name for dropped in one_feature(values).dropped] == ["v"]
    options = {"dates": "day-first"} if "." in values[0] else {}
    assert one_feature(values, keep="v", **options).values[:, 0].tolist() == [1, 44]


def test_ambiguous_or_inconsistent_dates_are_rejected(one_feature):
    with pytest.raises(InputError, match=r"line 2.*--dates day-first"):
        one_feature(["01/02/1970", "03/04/1970"], keep="v")
    with pytest.raises(InputError, match=r"line 3.*not a day-first date"):
        one_feature(["13/02/1970", "02/13/1970"], keep="v")


@pytest.mark.parametrize("code", ["207a", "207B", "V27", "12-b"])
@pytest.mark.parametrize("number_count", [2, 5, 40])
@pytest.mark.parametrize("repeats", [1, 4])
def test_alphanumeric_codes_are_nominal_in_every_subset(one_feature, code, number_count, repeats):
    values = [str(136 + index * 37 % 101) for index in range(number_count)] * 4 + [code] * repeats
    assert set(one_feature(values).features[0].categories) == set(values)


@pytest.mark.parametrize("typo", ["1O", "34y", "10k"])
def test_typo_or_unit_among_integers_is_not_a_code(one_feature, typo):
    with pytest.raises(InputError, match=f"'{typo}' is not a number"):
        one_feature([str(index * 37 % 101) for index in range(40)] * 4 + [typo])


@pytest.mark.parametrize("value", ["1e308", "-2e300"])
def test_out_of_range_value_reports_line_and_column(one_feature, value):
    with pytest.raises(InputError, match=r"line 3, column 'v'.*beyond ±1e\+300"):
        one_feature(["0.5", value, "1.5"])
    assert np.isnan(one_feature(["0.5", value, "1.5"], missing=value).values[1, 0])
