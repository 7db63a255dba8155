"""Test the Parquet reader."""

import pandas as pd


def test_parquet_categorical_is_nominal_and_index_is_dropped(read):
    frame = pd.DataFrame({"zone": pd.Categorical(["1", "2", "1"]), "x": [1, 2, 4], "class": [0.0, 1.0, 1.0]})
    table = read(frame.set_axis(pd.Index(["p", "q", "r"], name="who")).to_parquet())
    assert [feature.kind for feature in table.features] == ["nominal", "numeric"]
    assert (table.classes, table.dropped[0].name) == (("0", "1"), "who")
