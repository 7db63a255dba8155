"""Text columns of serialized vectors."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from nnfuse.data import Feature, Schema, encode_frame, infer_frame_features, load_test_table, stream_queries
from nnfuse.data.prediction_input import is_vector_frame
from nnfuse.exceptions import InputError

VECTORS = np.random.default_rng(0).normal(size=(12, 30)).round(4)
LABELS = list("ab" * 6)
SERIALIZERS = {
    "list": lambda vector: str(vector.tolist()),
    "numpy": str,
    "numpy_single_line": lambda vector: np.array2string(vector, max_line_width=10_000),
    "repr": repr,
    "numpy_scalars": lambda vector: str(list(vector)),
    "tuple": lambda vector: str(tuple(vector.tolist())),
    "nested": lambda vector: str([vector.tolist()]),
    "postgresql": lambda vector: "{" + ",".join(map(str, vector)) + "}",
    "unbracketed": lambda vector: " ".join(map(str, vector)),
}


def make_frame(serializer="list"):
    """Return `VECTORS` as a text column in the format `serializer`, with labels."""
    return pd.DataFrame({"emb": [SERIALIZERS[serializer](vector) for vector in VECTORS], "kind": LABELS})


def read_queries(source, schema):
    """Return the encoded values of all query rows in `source`."""
    return np.vstack([chunk.values for chunk in stream_queries(source, schema)])


@pytest.mark.parametrize("serializer", SERIALIZERS)
@pytest.mark.parametrize("columns", [["emb", "kind"], ["kind", "emb"]])
def test_serialized_vectors_are_features_in_training_and_queries(read, source, serializer, columns):
    frame = make_frame(serializer)[columns]
    table = read(frame.to_csv(index=False))
    assert (table.target_name, table.features[-1].name) == ("kind", "emb_29")
    assert_array_equal(table.values, VECTORS)
    assert_array_equal(load_test_table(source(frame.to_csv(index=False)), table).values, VECTORS)
    assert_array_equal(read_queries(source(frame[["emb"]].to_csv(index=False)), table.schema), VECTORS)


@pytest.mark.parametrize("columns", [["emb", "kind"], ["kind", "emb"]])
def test_headerless_vectors_are_matched_by_position(read, source, columns):
    frame = make_frame()[columns]
    table = read(frame.to_csv(index=False, header=False))
    assert_array_equal(read_queries(source(frame[["emb"]].to_csv(index=False, header=False)), table.schema), VECTORS)


def test_column_numbers_refer_to_the_unexpanded_file(read):
    table = read(make_frame().assign(size=VECTORS[:, 0]).to_csv(index=False), target=2)
    assert (table.target_name, table.features[-1].name) == ("kind", "size")


def test_missing_vector_gives_missing_elements(read, source):
    frame = make_frame().assign(size=VECTORS[:, 0])[["size", "emb", "kind"]]
    frame.loc[0, "emb"] = None
    table = read(frame.to_csv(index=False))
    assert np.isnan(table.values[0, 1:]).all()
    assert_array_equal(read_queries(source(frame[:1].to_csv(index=False)), table.schema), table.values[:1])


@pytest.mark.parametrize(
    ("value", "message"),
    [("[0.5, 1.5]", "length 2; expected 30"), ("[0.5 ... 1.5]", "saved with '...'"), ("[0.5, x]", "not a vector")],
)
def test_malformed_vector_is_rejected_unless_dropped(read, value, message):
    frame = make_frame().assign(size=VECTORS[:, 0])
    frame.loc[3, "emb"] = value
    with pytest.raises(InputError, match=f"line 5, column 'emb'.*{message}"):
        read(frame.to_csv(index=False), target="kind")
    assert len(read(frame.to_csv(index=False), target="kind", drop="emb").features) == 1


@pytest.mark.parametrize(
    "values", [["[0,10]", "(10,20]"], ["[0,10]", "[11,20]", ">20"], ["[1]", "[1, 2]", "[2, 3, 4]"]]
)
def test_intervals_and_tag_lists_remain_nominal(one_feature, values):
    assert set(one_feature(values * 5).features[0].categories) == set(values)


def test_model_with_an_unexpanded_column_still_reads_categories(source):
    schema = Schema((Feature("emb", "nominal", ("[0, 1]", "[1, 0]")),), "kind", columns=("emb", "kind"))
    assert read_queries(source('emb,kind\n"[1, 0]",a\n"[0, 1]",b\n'), schema).tolist() == [[1], [0]]


@pytest.mark.parametrize("serializer", ["list", "numpy"])
def test_data_frame_strings_equal_lists(serializer):
    strings, lists = make_frame(serializer)[["emb"]], pd.DataFrame({"emb": list(VECTORS)})
    features, values = infer_frame_features(strings)
    assert features == infer_frame_features(lists)[0]
    for actual in (values, encode_frame(strings, features), encode_frame(lists, features)):
        assert_array_equal(actual, VECTORS)


def test_long_multiline_numpy_vectors_are_read(read):
    vectors = np.random.default_rng(1).normal(size=(40, 768))
    frame = pd.DataFrame({"kind": list("ab" * 20), "emb": list(vectors)})
    np.testing.assert_allclose(read(frame.to_csv(index=False)).values, vectors, rtol=1e-4, atol=1e-8)


def test_serialized_vectors_count_as_vector_input(read):
    assert read(make_frame().to_csv(index=False)).is_vector
    assert is_vector_frame(make_frame()[["emb"]])
    assert not is_vector_frame(make_frame())
