"""Test reading embeddings from .npy and .npz files, and from list columns in Parquet and data frames."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from nnfuse.data import (
    DataSource,
    discover_datasets,
    encode_frame,
    infer_frame_features,
    load_table,
    load_test_table,
    stream_queries,
)
from nnfuse.data.inference.column_types import ColumnReader
from nnfuse.exceptions import InputError

Y = np.arange(24) % 3
X = (np.random.default_rng(0).normal(size=(24, 20)) + 3 * Y[:, None]).astype(np.float32)
CLASS_NAMES = np.array(["ant", "bee big", "cat"])[Y]


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_path(location, **options):
    return load_table(DataSource(location, **options))


def assert_matches_reference(table):
    assert_array_equal(table.values, X)
    assert_array_equal(table.labels, Y)
    assert (table.values.dtype, table.values.flags.c_contiguous) == (np.float64, True)


@pytest.mark.parametrize(
    "arrays",
    [
        {"X": X, "y": Y},
        {"arr_0": X, "arr_1": CLASS_NAMES},
        {"labels": CLASS_NAMES.astype("S"), "embeddings": X.astype(">f8"), "ids": np.arange(24), "fold": Y[::-1]},
        {"images": X.reshape(24, 4, 5), "y": np.eye(3)[Y], "class_names": np.array(["a", None])},
        {"data": np.asfortranarray(X), "target": Y[:, None].astype(np.float16), "model": np.array("small")},
        {"x_test": X[:5], "y_test": Y[:5], "x_train": X, "y_train": Y},
    ],
)
def test_npz_naming_conventions_give_same_table(arrays):
    np.savez_compressed("set.npz", **arrays)
    table = load_path("set.npz")
    assert_matches_reference(table)
    test = load_test_table(DataSource("set.npz"), table)
    rows = 5 if "x_test" in arrays else 24
    assert (test.values.tolist(), test.labels.tolist()) == (X[:rows].tolist(), Y[:rows].tolist())


def test_npz_feature_names_and_auxiliary_arrays_are_selectable():
    names = [f"f{n}" for n in range(20)]
    np.savez("set.npz", X=X, y=Y, feature_names=names, site=np.arange(24) // 6, other=X[:, :3])
    table = load_table(DataSource("set.npz"), reserved_columns=["site"])
    assert ([feature.name for feature in table.features], table.reserved_columns["site"].max()) == (names, 3)
    assert load_path("set.npz", sheet="other").values.shape == (24, 3)
    assert load_path("set.npz", target="site").values.shape == (24, 20)
    np.savez("split.npz", x_train=X, y_train=Y, x_test=X[:6], y_test=Y[:6])
    assert [len(load_path("split.npz", sheet=sheet).labels) for sheet in ("test", "x_test")] == [6, 6]


def test_npz_with_one_array_per_column_is_a_table():
    np.savez("set.npz", y=Y, **{f"f{n}": column for n, column in enumerate(X.T)})
    assert_matches_reference(load_path("set.npz"))


def test_npy_labels_come_from_last_column_or_label_file():
    np.save("last.npy", np.c_[X, Y])
    assert_matches_reference(load_path("last.npy"))
    np.save("rows.npy", X)
    with pytest.raises(InputError, match="--labels FILE"):
        load_path("rows.npy")
    np.save("a.npy", CLASS_NAMES)
    np.savetxt("b.txt", Y)
    Path("c.txt").write_text("\n".join(CLASS_NAMES) + "\n\n")
    pd.DataFrame({"id": np.arange(24), "topic": CLASS_NAMES}).to_csv("d.csv", index=False)
    pd.Series(Y).to_csv("e.csv")
    for labels in ("a.npy", "b.txt", "c.txt", "d.csv", "e.csv"):
        table = load_path("rows.npy", labels=labels)
        assert_matches_reference(table)
        assert table.classes in (("0", "1", "2"), ("ant", "bee big", "cat"))
    for count in (23, 25):
        Path("f.txt").write_text("\n".join(np.resize(CLASS_NAMES, count)))
        with pytest.raises(InputError, match=f"has {count} labels"):
            load_path("rows.npy", labels="f.txt")


@pytest.mark.parametrize(
    ("rows", "labels"), [("X_train", "y_train"), ("embeddings", "labels"), ("news", "news_labels")]
)
def test_label_file_is_found_by_name_and_not_discovered_as_dataset(rows, labels):
    np.save(rows, X)
    np.save(labels, Y)
    assert_matches_reference(load_path(f"{rows}.npy"))
    assert [dataset.name for dataset in discover_datasets(".")] == [rows]


def test_structured_array_fields_become_columns():
    records = np.zeros(24, [("emb", "f4", 20), ("class", "U9")])
    records["emb"], records["class"] = X, CLASS_NAMES
    np.save("records.npy", records)
    assert_matches_reference(load_path("records.npy"))


class UnpickleDetector:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_object_arrays_are_rejected_without_unpickling():
    np.save("a.npy", np.array([UnpickleDetector()]))
    np.savez("b.npz", X=X, y=np.array([UnpickleDetector()] * 24))
    np.savez("c.npz", X=np.array([UnpickleDetector()] * 24), y=Y)
    np.savez("d.npz", X=X, topic=np.array([UnpickleDetector()] * 24))
    for location in ("a.npy", "b.npz", "c.npz", "d.npz"):
        with pytest.raises(InputError, match="Python objects"):
            load_path(location)
    assert not Path("ran").exists()


@pytest.mark.parametrize(("shape", "message"), [((10**9, 10**4), "the limit"), ((10**6, 100), "damaged")])
def test_oversized_declared_shape_is_rejected(shape, message):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": shape})
    Path("a.npy").write_bytes(file.getvalue())
    with zipfile.ZipFile("b.npz", "w") as archive:
        archive.write("a.npy", "X.npy")
    for location in ("a.npy", "b.npz"):
        with pytest.raises(InputError, match=message):
            load_path(location)


def test_invalid_npz_error_names_cause(monkeypatch):
    monkeypatch.setattr("nnfuse.limits.RATIO_CHECK_THRESHOLD_BYTES", 1000)
    infinite = np.where(np.arange(24)[:, None] == 4, np.inf, X)
    for arrays, message in [
        ({"X": np.zeros((2000, 500))}, "decompresses to more"),
        ({"X": X, "y": Y[1:]}, "24 rows, but y has 23"),
        ({"X": infinite, "y": Y}, "row 5, column 'column1': infinity"),
        ({"X": X, "y": X[:, :2]}, "expected one label or a one-hot encoding"),
        ({"X": X + 1j, "y": Y}, "Complex"),
        ({"X": X[:0], "y": Y[:0]}, "no rows"),
    ]:
        np.savez_compressed("set.npz", **arrays)
        with pytest.raises(InputError, match=message):
            load_path("set.npz")
    Path("set.npz").write_bytes(Path("set.npz").read_bytes()[:-30])
    with pytest.raises(InputError, match="damaged"):
        load_path("set.npz")


@pytest.mark.parametrize("list_type", [pa.list_(pa.float32()), pa.large_list(pa.float64()), pa.list_(pa.float32(), 20)])
def test_parquet_list_column_is_expanded(list_type):
    columns = {"topic": CLASS_NAMES, "tags": [["a"]] * 24, "emb": pa.array(X.tolist(), list_type)}
    pq.write_table(pa.table(columns), "set.parquet", row_group_size=10)
    table = load_path("set.parquet")
    assert_matches_reference(table)
    assert (table.target_name, table.features[19].name, table.dropped[0].name) == ("topic", "emb_19", "tags")


def test_null_lists_are_missing_and_ragged_lists_are_rejected():
    frame = pd.DataFrame({"emb": [None, [1.5, None], [3, 4], [5, 6]], "tokens": [[1], [2, 3], [4], [5]]})
    frame.assign(label=["a", "b", "a", None]).to_parquet("set.parquet")
    with pytest.raises(InputError, match=r"row 2, column 'tokens'.*--drop tokens"):
        load_path("set.parquet")
    table, expected = load_path("set.parquet", drop="tokens"), [[np.nan, np.nan], [1.5, np.nan], [3, 4], [5, 6]]
    assert_array_equal(table.values, expected[:3])
    assert_array_equal(next(stream_queries(DataSource("set.parquet"), table.schema)).values, expected)
    assert_array_equal(infer_frame_features(frame[["emb"]])[1], expected)
    assert_array_equal(encode_frame(frame[["emb"]], table.features), expected)
    with pytest.raises(InputError, match="'tokens' contains lists"):
        infer_frame_features(frame)


def test_numeric_blocks_skip_per_column_type_inference(monkeypatch):
    monkeypatch.setattr("nnfuse.data.readers.parquet.ELEMENTS_PER_CHUNK", 1)
    monkeypatch.delattr(ColumnReader, "infer_feature")
    monkeypatch.delattr(ColumnReader, "encode_column")
    rows, labels = np.tile(X, (200, 1)) + np.arange(4800)[:, None], np.tile(Y, 200)
    np.savez("a.npz", X=rows, y=labels)
    pd.DataFrame({"emb": list(rows), "y": labels}).to_parquet("b.parquet")
    pd.DataFrame(rows).add_prefix("x").assign(y=labels).to_parquet("c.parquet")
    for location in ("a.npz", "b.parquet", "c.parquet"):
        table = load_path(location, drop=3)
        assert_array_equal(table.values, np.delete(rows, 2, axis=1))
        assert_array_equal(load_test_table(DataSource(location), table).values, table.values)


@pytest.mark.parametrize("training", ["set.npz", "set.parquet"])
def test_predict_accepts_npy_npz_and_parquet_queries(cli, training):
    np.savez("set.npz", X=X, y=CLASS_NAMES)
    pd.DataFrame({"emb": list(X), "label": CLASS_NAMES}).to_parquet("set.parquet")
    np.save("new.npy", X[:3])
    np.savez("new.npz", id=["p", "q", "r"], X=X[:3])
    pd.DataFrame({"emb": list(X[:3])}).to_parquet("new.parquet")
    cli("fit", training, "--classifier", "knn", "-j", 1, "-o", "model")
    for query_file in ("new.npy", "new.parquet", "new.npz"):
        predictions = pd.read_csv(io.StringIO(cli("predict", "model", query_file).stdout))
        assert predictions["prediction"].tolist() == CLASS_NAMES[:3].tolist()
    assert predictions["id"].tolist() == ["p", "q", "r"]


def test_list_column_beyond_size_limit_is_rejected(monkeypatch):
    monkeypatch.setattr("nnfuse.limits.RATIO_CHECK_THRESHOLD_BYTES", 1000)
    pq.write_table(pa.table({"emb": [[0.5], np.zeros(10**6)], "y": [0, 1]}), "set.parquet")
    with pytest.raises(InputError, match="decompresses to more"):
        load_path("set.parquet")


@pytest.mark.parametrize("name", ["set.npy", "set.npz", "set.parquet"])
def test_corrupt_file_loads_or_raises_input_error(name):
    np.save("set.npy", np.c_[X[:, :2], Y])
    np.savez_compressed("set.npz", X=X[:, :2], y=CLASS_NAMES)
    pq.write_table(pa.table({"emb": X[:, :2].tolist(), "y": Y}), "set.parquet")
    original, rng, rejected_count = Path(name).read_bytes(), np.random.default_rng(0), 0
    for _ in range(60):
        damaged = bytearray(original)
        damaged[rng.integers(4, len(original))] = rng.integers(256)
        Path(name).write_bytes(damaged)
        try:
            load_path(name)
        except InputError:
            rejected_count += 1
    assert rejected_count
