"""Presence flags, Booleans, times and ordinal categories in every format that supports them."""

import io
import json
from datetime import time, timedelta
from itertools import product
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from nnfuse.data import UNSEEN, Feature, Schema, encode_frame, infer_frame_features, load_test_table, stream_queries
from nnfuse.exceptions import InputError

NAN = np.nan
SPELLINGS = [("True", "False"), ("1", "0"), ("yes", "NO"), ("Y", "N"), ("t", "f"), ("1.0", "0.0"), ("WAHR", "FALSCH")]


@pytest.fixture
def encode_queries(source):
    """Return a function that encodes a query file's first feature with a schema restored from JSON."""

    def encode_content(content, schema):
        schema = Schema.from_json(json.loads(json.dumps(schema.to_json())))
        return np.vstack([chunk.values for chunk in stream_queries(source(content, "new"), schema)])[:, 0]

    return encode_content


def make_query_csv(strings):
    """Return CSV text whose column `v` holds `strings`."""
    return "v,w\n" + "".join(f"{field},1\n" for field in strings)


def test_presence_flag_predicts_the_class(cli):
    rows = [f"{'1' * (row % 2)},{row * 7 % 5},{'ab'[row % 2]}" for row in range(20)]
    Path("flags.csv").write_text("\n".join(["flag,w,class", *rows]))
    Path("study.yaml").write_text("dataset: flags.csv\nclassifier: knn\nk: 1\ncv: {folds: 5}")
    cli("run", "study.yaml", "--no-report", "-j", 1)
    assert pd.read_csv("results/study/accuracy.csv")["accuracy"].tolist() == [1]


def test_presence_flags_are_nominal_in_every_format(one_feature, read, encode_queries):
    table, flags = one_feature(["1", "", "1", ""]), np.array([[1], [NAN], [1], [NAN]])
    arff = read("@relation r\n@attribute v numeric\n@attribute c {a,b}\n@data\n1,a\n?,b\n1,a\n?,b\n")
    for features, values in [(table.features, table.values), (arff.features, arff.values)] + [
        infer_frame_features(data) for data in (flags, pd.DataFrame(flags), pd.DataFrame(flags, dtype="float32"))
    ]:
        assert (features[0].kind, features[0].categories) == ("nominal", ("1",))
        assert_array_equal(values[:, 0], [0, NAN, 0, NAN])
    assert_array_equal(
        encode_queries(make_query_csv(["1.0", "", "0", "yes", "2"]), table.schema), [0, NAN, NAN, 0, UNSEEN]
    )
    fee = one_feature(["$0.50", "", "$0.50", ""]).schema
    assert_array_equal(encode_queries(make_query_csv(["$0.50", ".5", ""]), fee), [0, 0, NAN])
    assert one_feature(["1", "", "1", ""], numeric="v").features[0].kind == "numeric"


def test_boolean_spellings_are_equivalent(one_feature, encode_queries):
    for training_values in SPELLINGS:
        table = one_feature(training_values * 2)
        assert_array_equal(
            encode_queries(make_query_csv(sum(SPELLINGS, ())), table.schema), [*table.values[:2, 0]] * len(SPELLINGS)
        )
    assert one_feature(["yes", "Y", "1", "true", "no", "no", "0", "yes"]).features[0].categories == ("no", "yes")


def test_data_frame_boolean_dtypes_are_equivalent():
    for training_values, query_values in product(
        [[True, False], [1, 0], ["yes", "no"], pd.array([True, False])], repeat=2
    ):
        features, values = infer_frame_features(pd.DataFrame({"v": training_values}))
        assert_array_equal(encode_frame(pd.DataFrame({"v": query_values}), features), values)


def test_letter_codes_and_counts_are_not_boolean(one_feature, encode_queries):
    table = one_feature(["f", "n", "y", "t"])
    assert len(table.features[0].categories) == 4
    assert encode_queries(make_query_csv(["yes"]), table.schema).tolist() == [UNSEEN]
    with pytest.raises(InputError, match="'yes' is not a number"):
        encode_queries(make_query_csv(["yes"]), one_feature([0, 1, 5, 1]).schema)


def test_test_file_labels_match_across_boolean_spellings(read, source):
    training_table = read("x,class\n1.5,True\n2.5,False\n")
    assert (
        load_test_table(source("x,class\n1,1\n2,0\n", "test.csv"), training_table).labels.tolist()
        == training_table.labels.tolist()
    )


@pytest.mark.parametrize(
    "seconds",
    [
        {"11:21:23": 40883, "0:00:01": 1, "23:59": 86340},
        {"9:05 AM": 32700, "12:30 am": 1800, "12:00:05 PM": 43205, "3 p.m.": 54000},
        {"39:00:55.5": 140455.5, "-1:00:00": -3600, "120:00:00,25": 432000.25},
        {"59:30": 3570, "1:02:10": 3730, "48:05": 2885},
        {"1:23.4": 83.4, "2:05": 125},
        {"1 day, 2:00:00": 93600, "0 days 00:00:01.500000": 1.5, "-1 days +23:00:00": -3600, "2 days": 172800},
        {"1.02:00:00": 93600, "11:21:23+01:00": 40883, "11:21:24-05:00": 40884},
        {"PT1H30M": 5400, "P1DT0.5S": 86400.5},
        {"1h 30m": 5400, "45m": 2700, "2 min 5 s": 125},
    ],
)
def test_times_and_durations_are_parsed_as_seconds(one_feature, encode_queries, seconds):
    table = one_feature([*seconds, ""])
    assert_array_equal(table.values[:, 0], [*seconds.values(), NAN])
    for field, value in seconds.items():
        assert encode_queries(make_query_csv([f'"{field}"']), table.schema).tolist() == [value]


def test_unique_times_are_not_an_identifier_or_header(read):
    table = read("".join(f"{hour}:21:23,{'ab'[hour % 2]}\n" for hour in range(12)))
    assert table.values[:, 0].tolist() == [3600 * hour + 1283 for hour in range(12)]


@pytest.mark.parametrize("strings", [["5m", "3d", "5m"], ["1:2", "3:1", "1:2"], ["P1D2", "PT", "P1D2"]])
def test_time_like_codes_are_nominal(one_feature, strings):
    assert one_feature(strings).features[0].kind == "nominal"


def test_invalid_time_reports_line_and_column(one_feature):
    with pytest.raises(InputError, match="line 7, column 'v': '11:75' is not a time"):
        one_feature(["9:00", "9:15", "9:30", "10:00", "11:00", "11:75"])


def serialize_workbook(frame):
    """Return `frame` as the bytes of an .xlsx file."""
    workbook = openpyxl.Workbook()
    for row in [list(frame.columns), *frame.astype(object).where(frame.notna(), None).itertuples(index=False)]:
        workbook.active.append([field.to_pytimedelta() if isinstance(field, pd.Timedelta) else field for field in row])
    workbook.save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("save", [pd.DataFrame.to_parquet, serialize_workbook, lambda frame: frame.to_csv(index=False)])
def test_native_duration_and_time_dtypes_become_seconds(read, save):
    durations = [timedelta(hours=13 * n, seconds=n) for n in range(9)]
    frame = pd.DataFrame({"span": [*durations, None], "at": [time(n, 5) for n in range(10)], "class": list("ab" * 5)})
    expected = np.array([[*(46801 * n for n in range(9)), NAN], [3600 * n + 300 for n in range(10)]]).T
    table = read(save(frame))
    assert_array_equal(table.values, expected)
    for data in (frame, frame.convert_dtypes(dtype_backend="pyarrow"), frame.astype(object)):
        assert_array_equal(infer_frame_features(data[["span", "at"]])[1], expected)
        assert_array_equal(encode_frame(data, table.features), expected)


def test_schema_with_nominal_times_keeps_nominal_encoding(encode_queries):
    schema = Schema((Feature("v", "nominal", ("0 days 01:00:00", "9:05")),), "class", columns=("v", "class"))
    assert encode_queries(make_query_csv(["9:05", "9:06"]), schema).tolist() == [1, UNSEEN]
    assert encode_queries(pd.DataFrame({"v": [timedelta(hours=1)]}).to_parquet(), schema).tolist() == [0]


def test_ordered_categorical_is_encoded_by_rank(read, encode_queries):
    levels = ["poor", "fair", "good", "excellent"]
    health = pd.Categorical(["good", "poor", None, "excellent"], levels, ordered=True)
    frame = pd.DataFrame({"v": health, "class": list("abab")})
    table = read(frame.to_parquet(row_group_size=2))
    for features, values in [(table.features, table.values), infer_frame_features(frame[["v"]])]:
        assert (features[0].kind, features[0].categories) == ("numeric", tuple(levels))
        assert_array_equal(values[:, 0], [2, 0, NAN, 3])
    assert_array_equal(encode_queries(make_query_csv(["Fair", "superb"]), table.schema), [1, NAN])
    assert_array_equal(encode_frame(pd.DataFrame({"v": pd.Categorical(["poor", "fair"])}), table.features), [[0], [1]])
    assert read(frame.to_parquet(), nominal="v").features[0].kind == "nominal"


def test_numeric_parquet_categorical_is_nominal(read):
    table = read(pd.DataFrame({"v": pd.Categorical([10, 20, 30]), "class": list("aba")}).to_parquet())
    assert (table.features[0].kind, table.features[0].categories) == ("nominal", ("10", "20", "30"))
