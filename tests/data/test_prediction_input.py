"""Query rows, test files and in-memory data are encoded with the training schema."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from nnfuse.data import UNSEEN, Schema, encode_frame, infer_frame_features, load_test_table, stream_queries
from nnfuse.data.readers import delimited
from nnfuse.exceptions import InputError

NAN = np.nan
TRAINING_CSV = "id,size,doors,colour,class\n001,1.5,2,red,a\n002,2.5,5more,blue,b\n003,3.5,5more,red,a\n"
HEADERLESS_CSV = TRAINING_CSV.partition("\n")[2]


@pytest.fixture
def read_queries(read, source):
    """Return a function that gives the identifiers and encoded values of a query file."""

    def stream_text(text, training=TRAINING_CSV, **options):
        record = json.loads(json.dumps(read(training, **options).schema.to_json()))
        chunks = list(stream_queries(source(text, "new.csv"), Schema.from_json(record)))
        return pd.concat([chunk.identifiers for chunk in chunks]), np.vstack([chunk.values for chunk in chunks])

    return stream_text


@pytest.mark.parametrize(
    "text",
    [
        "id,size,doors,colour,class\n007,4.5,2,red,a\n008,?,5more,blue,\n",
        "colour,extra,doors,id,size\nred,x,2,007,4.5\nblue,y,5more,008,\n",
        "New cases\n\nID;Size;DOORS;Colour\n007;4,5;2.0; RED\n\n008;NA;5more;Blue\n",
        "007,4.5,2,red\n008,,5more,blue\n",
    ],
)
def test_columns_match_across_order_dialect_and_header(read_queries, text):
    identifiers, values = read_queries(text)
    assert identifiers.to_dict("list") == {"id": ["007", "008"]}
    assert_array_equal(values, [[4.5, 0, 1], [NAN, 1, 0]])


def test_feature_types_come_from_training_schema(read_queries, caplog):
    with caplog.at_level("INFO", "nnfuse"):
        _, values = read_queries("size,doors,colour\n1,2,green\n?,?,?\n2,3,\n")
    assert_array_equal(values, [[1, 0, UNSEEN], [NAN, NAN, NAN], [2, UNSEEN, NAN]])
    assert "not seen in training: 1 in 'doors', 1 in 'colour'" in caplog.text
    with pytest.raises(InputError, match="line 2, column 'size': 'big'"):
        read_queries("size,doors,colour\nbig,2,red\nbig,2,red\n")


@pytest.mark.parametrize("block_bytes", [8, 2**20])
def test_empty_rows_preserve_output_alignment(read_queries, monkeypatch, block_bytes):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", block_bytes)
    identifiers, values = read_queries("id,size,doors,colour\n,,,\n7,4.5,2,red\n,,,\n,,,\n\n8,1,2,red\n" + ",,,\n" * 9)
    assert identifiers["id"].tolist() == ["", "7", "", "", "8"]
    assert_array_equal(values[:, 0], [NAN, 4.5, NAN, NAN, 1])
    assert_array_equal(read_queries("x\n1\n\n2\n\n", "x,class\n1.5,a\n2.5,b\n")[1], [[1], [NAN], [2]])


def test_copied_columns_keep_their_text(read, source):
    query_source = source("colour,note,doors,id,size\nRED,a b,2,007,4.50\n", "new.csv")
    (chunk,) = stream_queries(query_source, read(TRAINING_CSV).schema, copy=["size", "2", "id"])
    assert chunk.identifiers.to_dict("list") == {"id": ["007"], "size": ["4.50"], "note": ["a b"]}
    assert chunk.values.tolist() == [[4.5, 0, 1]]
    with pytest.raises(InputError, match=r"copy: .* no column 'nite'"):
        list(stream_queries(query_source, read(TRAINING_CSV).schema, copy=["nite"]))


def test_training_and_query_units_are_recorded(read, source):
    schema = read("rate,mass,class\n8.35%,2,a\n9%,3.5,b\n").schema
    (chunk,) = stream_queries(source("rate,mass\n8.78,4 kg\n", "new.csv"), schema)
    assert ([feature.unit for feature in schema.features], chunk.units) == (["%", ""], {"rate": "", "mass": "kg"})


def test_absent_feature_column_is_reported(read_queries):
    with pytest.raises(InputError, match="lacks the column 'doors'"):
        read_queries("id,size,colour,class\n1,1.5,red,a\n")


@pytest.mark.parametrize(
    "text", ["9,4.5,2,red,a\n", "9,4.5,2,red\n", "4.5,2,red\n", "n,s,d,c\n9,4.5,2,red\n8,1,2,red\n"]
)
def test_headerless_columns_match_by_position(read_queries, text):
    assert read_queries(text, HEADERLESS_CSV, drop=1)[1][0].tolist() == [4.5, 0, 1]


def test_single_text_row_is_not_a_header(read_queries):
    assert read_queries("sun,cold\n", "sun,hot,y\nrain,cold,n\nsun,cold,y\nrain,hot,n\n")[1].tolist() == [[1, 0]]


def test_unmatched_column_count_is_rejected(read_queries):
    with pytest.raises(InputError, match="has 2 columns and the training data had 5"):
        read_queries("4.5,2\n", HEADERLESS_CSV, drop=1)


def test_training_missing_markers_apply_to_queries(read_queries):
    assert np.isnan(read_queries("size,doors,colour\n-999,2,red\n", missing=-999)[1][0, 0])


def test_peak_memory_is_independent_of_row_count(read, source, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 2**16)
    monkeypatch.setattr(delimited, "get_available_cores", lambda: 1)
    schema, peaks = read(TRAINING_CSV).schema, []
    for row_count in (20_000, 160_000):
        query_source = source(
            "id,size,doors,colour\n" + "".join(f"{row},{row},2,red\n" for row in range(row_count)), "new.csv"
        )
        tracemalloc.start()
        streamed_count = 0
        for chunk in stream_queries(query_source, schema):
            assert_array_equal(chunk.values[:, 0], np.arange(streamed_count, streamed_count + len(chunk.values)))
            assert chunk.row_numbers[0] == streamed_count + 2
            streamed_count += len(chunk.values)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert streamed_count == row_count
    assert peaks[1] < 1.5 * peaks[0]


def test_test_file_uses_training_codes(read, source):
    training_table = read(TRAINING_CSV)
    test_table = load_test_table(
        source("class,colour,doors,size\nb,red,2,1\n0,pink,2,2\n,red,2,3\nA,blue,2,4\n"), training_table
    )
    assert (test_table.features, test_table.classes, test_table.labels.tolist()) == (
        training_table.features,
        ("a", "b", "0"),
        [1, 2, 0],
    )
    assert test_table.values.tolist() == [[1, 0, 1], [2, 0, UNSEEN], [4, 0, 0]]
    with pytest.raises(InputError, match="lacks the column 'class'"):
        load_test_table(source("colour,doors,size\nred,2,1\n"), training_table)
    with pytest.raises(InputError, match="shares no class"):
        load_test_table(source("colour,doors,size,class\nred,2,1,0\n"), training_table)


def test_data_frame_with_text_and_missing_values_is_encoded():
    frame = pd.DataFrame(
        {
            "n": pd.array([1, None, 3], dtype="Int64"),
            "word": ["b", None, "a"],
            "flag": [True, False, True],
            "zone": pd.Categorical([10, 9, 10]),
            "day": pd.to_datetime(["1970-01-02", None, "1970-01-04"]),
        }
    )
    features, values = infer_frame_features(frame)
    assert [feature.kind for feature in features] == ["numeric", "nominal", "nominal", "nominal", "numeric"]
    assert_array_equal(values, [[1, 1, 1, 1, 1], [NAN, NAN, 0, 0, NAN], [3, 0, 1, 1, 3]])
    for equivalent in (frame, frame.iloc[:, ::-1].assign(extra=1), frame.to_numpy(), frame.to_numpy().tolist()):
        assert_array_equal(encode_frame(equivalent, features), values)
    assert_array_equal(encode_frame(frame[:1].assign(word="c", zone=9.0), features), [[1, UNSEEN, 1, 0, 1]])
    with pytest.raises(InputError, match="'flag'"):
        encode_frame(frame.drop(columns="flag"), features)


def test_arrays_match_by_position_and_are_copied():
    array = np.arange(6.0).reshape(3, 2)
    features, values = infer_frame_features(array)
    assert_array_equal(values, array)
    assert not np.shares_memory(values, array)
    assert_array_equal(encode_frame(pd.DataFrame(array, columns=["p", "q"]), features), array)
    assert_array_equal(encode_frame(pd.DataFrame(array, columns=["x1", "x0"]), features), array[:, ::-1])
    for invalid, message in [
        (np.ones((2, 3)), "3 features"),
        (np.ones(2), "two dimensions"),
        (array + np.inf, "infinity"),
    ]:
        with pytest.raises(InputError, match=message):
            encode_frame(invalid, features)
