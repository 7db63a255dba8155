"""Test the ARFF and KEEL reader."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from nnfuse.data import Feature, Schema, stream_queries
from nnfuse.exceptions import InputError

ARFF = """% comment
@relation 'wine tasting'
@attribute âge integer [0, 9]
@ATTRIBUTE 'the region' {'Côte d\\'Or', "a, b",
   NA, None}
@attribute rank{1,2,3}  % ordinal
@attribute class {good, Good, unused}
@data
1.7, 'Côte d\\'Or', 1, good  % first

% between
?, "a, b", 2.0, Good
{0 4, 1 NA, 3 Good}
{}
5\tNone\t3\tgood
"""


def test_arff_supports_ranges_quotes_accents_and_sparse_rows(read):
    table = read(ARFF, "any name.txt")
    assert [(feature.name, feature.categories) for feature in table.features] == [
        ("âge", ()),
        ("the region", ("Côte d'Or", "NA", "None", "a, b")),
        ("rank", ("1", "2", "3")),
    ]
    assert_array_equal(table.values, [[1.7, 0, 0], [np.nan, 3, 1], [4, 1, 0], [0, 0, 0], [5, 2, 2]])
    assert (table.classes, table.row_numbers.tolist()) == (("Good", "good"), [9, 12, 13, 14, 15])


def test_keel_inputs_and_outputs_select_features_and_target(read):
    table = read(
        "@relation r\n@attribute Type {1,2}\n@attribute Mean value real[0.0,9.0]\n@attribute B integer [0, 9]\n"
        "@attribute C real [0, 1]\n@inputs Mean value, C\n@outputs Type\n@data\n1, 1.5, 3, <null>\n2, 2.5, 4, 0.5\n"
    )
    assert (table.target_name, table.dropped) == ("Type", (("B", "not among the file's @inputs"),))
    assert_array_equal(table.values, [[1.5, np.nan], [2.5, 0.5]])


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("integer [0, 9]", "relational", 3),
        ("@data", "data", 8),
        ("1.7,", "1..7,", 9),
        ("1, good", "1, god", 9),
        ("1, good", "good", 9),
        ("1, good", "1, good, {2}", 9),
        ('?, "a, b"', '?, "a, b', 12),
        ("{0 4,", "{7 4,", 13),
    ],
)
def test_invalid_arff_error_reports_line(read, old, new, line):
    with pytest.raises(InputError, match=rf"line {line}\b"):
        read(ARFF.replace(old, new))


def make_arff(*lines, kind="numeric", classes="{x,y}"):
    return "\n".join(
        ["@relation r", f"@attribute a {kind}", "@attribute b numeric", f"@attribute c {classes}", "@data", *lines]
    )


@pytest.mark.parametrize("classes", ["{x y}", "{x,y} % class, {the label}", "{'x' \"y\"}", "{x,\ty}%note"])
@pytest.mark.parametrize("row", ["1,2,x%comment", "1\t2,x", "1,\t2\t'x' % it's", "1 2 x", "1,\t,2,x", "'1' 2,x"])
def test_arff_tokenization_matches_weka(read, classes, row):
    table = read(make_arff(row, "3,4,y", classes=classes))
    assert (table.values.tolist(), table.classes) == ([[1, 2], [3, 4]], ("x", "y"))


def test_arff_unquoted_values_may_contain_spaces_and_percent_signs(read):
    table = read(make_arff("1,2,very low", "3,4,50% % half", classes="{very low, 50%}"))
    assert table.classes == ("50%", "very low")


@pytest.mark.parametrize(
    ("pattern", "text_value", "value"),
    [
        ('"yyyyMMdd"', "19700201", 31),
        ('"dd/MM/yyyy"', "01/02/1970", 31),
        ("MM/dd/yy % American", "01/02/70", 1),
        ("\"d MMM yyyy 'at' hh:mm a\"", "'2 Jan 1970 at 06:00 PM'", 1.75),
        ("", "1970-01-02T12:00:00", 1.5),
        ("HHmm", "0105", 3900),
    ],
)
def test_arff_dates_follow_their_declared_format(read, pattern, text_value, value):
    text = make_arff(f"{text_value},1,x", "?,2,y", kind=f"date {pattern}")
    assert read(text, keep="a").values[0, 0] == value
    assert [dropped.name for dropped in read(text).dropped] == ["a"] * (pattern != "HHmm")


def test_arff_date_pattern_mismatch_reports_line(read):
    with pytest.raises(InputError, match="line 7: '1970-02-01' is not a date of the form yyyyMMdd"):
        read(make_arff("19700201,1,x", "1970-02-01,2,y", kind="date yyyyMMdd"))


def test_arff_date_stays_numeric_if_schema_is_numeric(source):
    schema = Schema((Feature("a", "numeric"),), "c", columns=("a", "b", "c"))
    (chunk,) = stream_queries(source(make_arff("19700201,1,x", kind="date yyyyMMdd")), schema)
    assert chunk.values.tolist() == [[19700201]]


@pytest.mark.parametrize(("requested_target", "target"), [(None, "e"), ("c", "c")])
def test_keel_outputs_are_not_features(read, requested_target, target):
    kinds = {"a": "real", "c": "{p, q}", "e": "{u, v}", "f": "{m, n}"}
    header = "".join(f"@attribute {name} {kind}\n" for name, kind in kinds.items())
    table = read(f"@relation r\n{header}@outputs c, e\n@data\n1.5, p, u, m\n2.5, q, v, n\n", target=requested_target)
    assert (table.target_name, [feature.name for feature in table.features]) == (target, ["a", "f"])


# The expected instants are those of SimpleDateFormat in OpenJDK 17, with the US locale and the UTC time zone.
@pytest.mark.parametrize(
    ("pattern", "text_value", "expected"),
    [
        ("EEE MMM dd HH:mm:ss zzz yyyy", "Tue Mar 03 10:15:00 PST 2020", "2020-03-03 18:15"),
        ("EEE MMM dd HH:mm:ss zzz yyyy", "Friday Jul 03 10:15:00 CEST 2020", "2020-07-03 08:15"),
        ("yyyy-MM-dd HH:mm z", "2020-07-03 10:15 GMT+05:30", "2020-07-03 04:45"),
        ("yyyy-MM-dd HH:mm z", "2020-07-03 10:15 -0800", "2020-07-03 18:15"),
        ("yyyy-MM-dd HH:mm zzzz", "2020-01-03 10:15 Pacific Standard Time", "2020-01-03 18:15"),
        ("yyyy-MM-dd kk:mm", "2020-03-03 24:30", "2020-03-03 00:30"),
        ("yyyy-MM-dd KK:mm a", "2020-03-03 00:30 PM", "2020-03-03 12:30"),
        ("yyyy-MM-dd'T'HH:mmX", "2020-03-03T10:30+02", "2020-03-03 08:30"),
        ("yyyy-MM-dd'T'HH:mmXXX", "2020-03-03T10:30Z", "2020-03-03 10:30"),
        ("dd MMM yyyy", "03 September 2020", "2020-09-03"),
        ("dd MMMM yyyy", "03 sep 2020", "2020-09-03"),
        ("dd/MM/yy", "01/01/65", "1965-01-01"),
        ("dd/MM/yy", "01/01/30", "2030-01-01"),
        ("dd/MM/yy", "01/01/2065", "2065-01-01"),
        ("yyyy-MM-dd HH:mm:ss.SSS", "2020-03-03 10:30:00.25", "2020-03-03 10:30:00.025"),
        ("yyyy-DDD G", "2020-100 AD", "2020-04-09"),
        ("YYYY-'W'ww-u", "2020-W10-3", "2020-03-04"),
        ("YYYY ww", "2021 01", "2020-12-27"),
        ("yyyy-MM W E", "2020-03 2 Tue", "2020-03-10"),
        ("yyyy-MM F E", "2020-03 2 Tue", "2020-03-10"),
        ("h 'o''clock' a, d.M.yyyy", "5 o'clock PM, 3.3.2020", "2020-03-03 17:00"),
        ("yyyy-MM-dd", "2020-03-03 10:00", "2020-03-03"),
    ],
)
def test_arff_dates_match_java(read, pattern, text_value, expected):
    table = read(make_arff(f'"{text_value}",1,x', "?,2,y", kind=f'date "{pattern}"'), keep="a")
    assert table.values[0, 0] == pytest.approx(pd.Timestamp(expected).timestamp() / 86_400, abs=1e-8)


def test_invalid_date_in_a_dropped_column_is_ignored(read, source):
    text = make_arff("19700201,1,x", "soon,2,y", kind="date yyyyMMdd")
    table = read(text, drop="a")
    assert next(stream_queries(source(text), table.schema)).values.tolist() == table.values.tolist() == [[1], [2]]
