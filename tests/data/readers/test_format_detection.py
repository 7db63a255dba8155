"""Test LIBSVM, JSON, MATLAB, Feather, Stata, compressed and sharded files written by their usual libraries."""

import bz2
import gc
import gzip
import io
import json
import lzma
import pickle
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.io import savemat
from sklearn.datasets import dump_svmlight_file

from nnfuse import limits
from nnfuse.data import (
    DataSource,
    discover_datasets,
    load_table,
    load_test_table,
    stream_queries,
)
from nnfuse.exceptions import InputError

Y = np.arange(30) % 3
X = (np.random.default_rng(0).uniform(0.1, 0.9, (30, 4)) + Y[:, None]).round(3)
FRAME = pd.DataFrame(X, columns=list("abcd")).assign(label=Y)
CSV = FRAME.to_csv(index=False).encode()


def serialize_to_bytes(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def make_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def make_mat(**variables):
    return serialize_to_bytes(lambda file: savemat(file, variables))


def make_libsvm(**options):
    return serialize_to_bytes(lambda file: dump_svmlight_file(X, Y, file, **options))


def load_path(path, **options):
    return load_table(DataSource(str(path), **options))


def load_queries(source, table):
    return np.concatenate([batch.values for batch in stream_queries(source, table.schema)])


def assert_matches_reference(table):
    assert_allclose(table.values, X, rtol=1e-12)
    assert_array_equal(table.labels, Y)
    assert table.classes == ("0", "1", "2")


JSON_LINES = FRAME.to_json(orient="records", lines=True).encode()
FILES = {
    "one_based.libsvm": make_libsvm(zero_based=False),
    "zero_based.scale": make_libsvm(comment="a comment"),
    "no_extension": make_libsvm(query_id=np.arange(30) // 10),
    "lines.jsonl": JSON_LINES,
    "array.json": FRAME.to_json(orient="records").encode(),
    "indented.json": FRAME.to_json(orient="records", indent=2).encode(),
    "xy.mat": make_mat(X=X, Y=Y[:, None]),
    "fea_gnd.mat": make_mat(fea=sparse.csc_matrix(X), gnd=Y.astype(float)),
    "transposed.mat": make_mat(data=X.T, labels=np.eye(3)[Y].T),
    "struct.mat": make_mat(dataset={"X": X, "y": Y.astype(str).astype(object)}),
    "frame.feather": serialize_to_bytes(FRAME.to_feather),
    "stata_114.dta": serialize_to_bytes(lambda file: FRAME.to_stata(file, write_index=False)),
    "stata_118.dta": serialize_to_bytes(lambda file: FRAME.to_stata(file, write_index=False, version=118)),
    "bzip.csv.bz2": bz2.compress(CSV),
    "lzma.CSV.XZ": lzma.compress(CSV),
    "archive.zip": make_zip({"d/t.csv": CSV, "__MACOSX/d/._t.csv": b"\0", "d/README.txt": "About", "d/t.names": "a"}),
}


@pytest.mark.parametrize("name", FILES)
def test_format_matches_reference_under_any_name_and_compression(read, source, name):
    table = read(FILES[name], name)
    assert_matches_reference(table)
    assert_matches_reference(load_test_table(source(FILES[name], "wrong.txt"), table))
    assert_allclose(load_queries(source(FILES[name], name), table), X)
    if not name.lower().endswith((".bz2", ".xz", ".zip")):
        for content in (gzip.compress(FILES[name]), lzma.compress(FILES[name]), make_zip({name: FILES[name]})):
            assert_matches_reference(read(content, "compressed"))


@pytest.mark.parametrize("name", ["one_based.libsvm", "zero_based.scale", "lines.jsonl", "indented.json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_format_accepts_bom_crlf_and_blank_lines(read, name, encoding):
    assert_matches_reference(read(("\n" + FILES[name].decode()).replace("\n", " \r\n\r\n").encode(encoding)))


def test_directory_lists_every_format_and_ignores_other_files(tmp_path):
    other_files = {
        "metadata.json": json.dumps({"title": "x", "files": [{"a": 1}]}, indent=1).encode(),
        "backup.zip": make_zip({"lines.jsonl": JSON_LINES}),
        "several.zip": make_zip({"a.csv": CSV, "b.csv": CSV}),
        "model.pkl": pickle.dumps(X),
    }
    for name, content in (FILES | other_files).items():
        (tmp_path / name).write_bytes(content)
    assert [dataset.name for dataset in discover_datasets(str(tmp_path))] == sorted(
        name.split(".")[0] for name in FILES
    )


def test_commands_accept_each_format(cli):
    Path("data").mkdir()
    Path("data/sharded").mkdir()
    for index in range(3):
        FRAME[index * 10 : index * 10 + 10].to_parquet(f"data/sharded/part-0000{index}.parquet", index=False)
    names = ["one_based.libsvm", "lines.jsonl", "xy.mat", "frame.feather", "stata_114.dta", "archive.zip"]
    for name in names:
        Path("data", name).write_bytes(FILES[name])
    assert [summary["rows"] for summary in json.loads(cli("describe", "data", "--json").stdout)] == [30] * 7
    for name in [*names, "sharded"]:
        cli("fit", f"data/{name}", "--classifier", "knn", "-o", f"{name}.nnfuse")
        predictions = pd.read_csv(io.StringIO(cli("predict", f"{name}.nnfuse", f"data/{name}").stdout))
        assert_array_equal(predictions["prediction"], Y)
        assert "100" in cli("evaluate", f"{name}.nnfuse", f"data/{name}").stdout
    Path("held_out").mkdir()
    FRAME.assign(a=X[:, 0] + 0.1, b=X[:, 1] - 0.1).to_csv("held_out/part-00000.csv", index=False)
    Path("study.yaml").write_text("dataset: [data, {path: data/sharded, test: held_out, name: t}]\nclassifier: knn")
    cli("run", "study.yaml", "-o", "results", "--jobs", "1")
    assert len(pd.read_csv("results/accuracy.csv")) == 8


def test_libsvm_omitted_features_are_zero_and_qid_is_excluded(read):
    table = read("# title\n+1 qid:7 1:0.3 4:-1 # note\n\n-1 qid:7 2:1.2\n1.0 qid:8\n")
    assert table.values.tolist() == [[0.3, 0, 0, -1], [0, 1.2, 0, 0], [0, 0, 0, 0]]
    assert (table.classes, table.labels.tolist(), table.row_numbers.tolist()) == (("-1", "1"), [1, 0, 1], [2, 4, 5])
    assert [column.name for column in table.dropped] == ["qid"]


@pytest.mark.parametrize(
    ("training", "query", "expected"),
    [
        ("1 1:0.5 3:2\n2 2:1\n", "1 2:7\n", [0, 7, 0]),
        ("1 1:0.5 3:2\n2 2:1\n", "1 1:7 9:4\n", [7, 0, 0]),
        ("1 1:0.5 3:2\n2 2:1\n", "1:7 3:4\n", [7, 0, 4]),
        ("1 0:0.5 2:2\n2 1:1\n", "1 1:7\n", [0, 7, 0]),
        ("a,b,c,label\n1.5,2,3,x\n2.5,1,4,y\n", "0 1:7 3:4\n", [7, 0, 4]),
    ],
)
def test_libsvm_queries_use_training_indices(read, source, training, query, expected):
    assert load_queries(source(query, "query"), read(training)).tolist() == [expected]


@pytest.mark.parametrize(
    ("training", "query"),
    [
        ("1 1:0.5 3:2\n2 2:1\n", "1 0:7 2:4\n"),
        ("1 0:0.5 2:2\n2 1:1\n", "1 1:7 3:4\n"),
        ("a,b,c,label\n1.5,2,3,x\n2.5,1,4,y\n", "0 2:7\n"),
    ],
)
def test_libsvm_index_base_mismatch_is_rejected(read, source, training, query):
    with pytest.raises(InputError, match="zero-based"):
        load_queries(source(query, "query"), read(training))


@pytest.mark.parametrize("header", ["", "shift time\n"])
def test_times_of_day_are_not_libsvm(read, header):
    assert read(header + "1 12:30\n2 13:45\n" * 5, target=1).reader_options["format"] == "delimited text"


def test_table_of_ratios_with_header_is_not_libsvm(read):
    assert read("class\todds\n" + "x\t3:1\ny\t5:2\n" * 5, target=1).reader_options["format"] == "delimited text"


def test_libsvm_with_two_digit_counts_is_not_read_as_times(read):
    assert read("1 2:10 3:12\n-1 3:10 4:11\n").values.tolist() == [[0, 10, 12, 0], [0, 0, 10, 11]]


def test_json_key_y_is_the_target_in_any_position(read):
    assert read('{"y":0,"u":0.1,"v":1}\n{"y":1,"u":2.5,"v":0}\n').target_name == "y"


def test_octave_text_format_is_rejected(read):
    with pytest.raises(InputError, match="Octave"):
        read("# Created by Octave 6\n# name: X\n 1 2\n 3 4\n", "data.mat")


def test_json_key_order_absent_keys_and_nested_values(read):
    records = [
        {"label": "a", "u": 0.5, "tags": ["x"]},
        {"v": {"w": 2.5}, "label": "b", "u": None, "emb": [1.5, 2.5], "tags": []},
        {"u": 1.5, "v": {"w": 3.5}, "emb": [3.5, 4.5], "label": "a"},
    ]
    table = read("\n".join(map(json.dumps, records)))
    assert (table.target_name, [feature.name for feature in table.features]) == (
        "label",
        ["v.w", "u", "emb_0", "emb_1"],
    )
    assert_array_equal(table.values, [[np.nan, 0.5, np.nan, np.nan], [2.5, np.nan, 1.5, 2.5], [3.5, 1.5, 3.5, 4.5]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 1:1 2:2\n2 3:1 2:2\n1 1:1\n", "line 2: invalid LIBSVM row.*sorted"),
        ("1 1:1 2:2\n2 1:1 2:2\n1 1:1 2\n", "line 3: invalid LIBSVM row"),
        ("1 1:0,3 2:1,2\n2 1:0,4 2:1,5\n", "line 1: invalid LIBSVM row"),
        ("1 1: 0.3 2: 1.2\n2 1: 0.4 2: 1.5\n", "line 1: invalid LIBSVM row"),
        ("1,2 1:1 2:2\n2 1:1\n", "multi-label"),
        ("1 1:1 1355191:2\n2 1:1\n", "1,355,191 columns.*dense"),
        ("1 1:1 90000:2\n2 1:1\n" * 3000, "6,000 rows and 90,000 columns.*dense"),
        (make_mat(X=sparse.csc_matrix((30_000, 20_000)), y=np.zeros(30_000, np.uint8)), "dense"),
        (JSON_LINES[:-9], "line 30: invalid JSON"),
        (FRAME.to_json(), "single JSON object"),
        (FRAME.to_json(orient="values"), "one object per row"),
        (b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM" + bytes(400), r"v7\.3.*-v7"),
        (FILES["xy.mat"][:300], "damaged or incomplete MATLAB"),
        (make_mat(X=X, Y=Y[:-1]), "29 labels"),
        (FILES["frame.feather"][:300], "Feather"),
        (FILES["stata_118.dta"][:300], "Stata"),
        (FILES["bzip.csv.bz2"][:-9], "damaged or incomplete bzip2"),
        (FILES["lzma.CSV.XZ"][:-9], "damaged or incomplete xz"),
        (make_zip({"a.csv": CSV, "b.csv": CSV}), "2 data files.*a.csv, b.csv"),
        (pickle.dumps(FRAME), "binary file of unsupported format.*pickle"),
        (np.random.default_rng(0).bytes(2000), "binary file of unsupported format"),
        (gzip.compress(X.tobytes()), "binary file of unsupported format"),
        ("a,b,c\n" + "x,1.5,2.5,p\ny,2.5,3.5,q\n" * 5, "3 names but the rows have 4 fields"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "binary",
)
def test_invalid_file_error_names_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize("compress", [bz2.compress, lzma.compress, lambda content: make_zip({"a.csv": content})])
def test_decompressed_size_is_limited(read, monkeypatch, compress):
    monkeypatch.setattr(limits, "MAX_UNCOMPRESSED_BYTES", 100)
    with pytest.raises(InputError, match="decompresses to more"):
        read(compress(CSV))


def test_extracted_file_is_deleted(read, tmp_path, monkeypatch):
    (temporary_directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    assert_matches_reference(read(make_zip({"a.parquet": serialize_to_bytes(FRAME.to_parquet)})))
    gc.collect()
    assert not list(temporary_directory.iterdir())


def test_short_header_names_numeric_columns(read, source):
    table = read("width,height,mass\n" + "OAK,1.2,0.4,503\nELM,1.4,0.7,611\n" * 5, target=1)
    assert ([feature.name for feature in table.features], table.classes) == (
        ["width", "height", "mass"],
        ("ELM", "OAK"),
    )
    assert load_queries(source("width,height,mass\nOAK,1.2,0.4,5\n"), table).tolist() == [[1.2, 0.4, 5]]
    table = read("width,height\n" + "1.2,0.4,OAK\n1.4,0.7,ELM\n" * 5)
    assert [feature.name for feature in table.features] == ["width", "height"]


@pytest.mark.parametrize("cached_value", [b"<v></v>", b"<v>0</v>"])
def test_formulas_without_saved_values_are_rejected(read, cached_value):
    workbook = openpyxl.Workbook()
    workbook.active.append([None, "age", "sex", "risk"])
    for row in range(2, 12):
        workbook.active.append([None, 20.5 + row, "mf"[row % 2], f'=IF(B{row}>25,"high","low")'])
    with zipfile.ZipFile(io.BytesIO(serialize_to_bytes(workbook.save))) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for empty_value in (b"<v></v>", b"<v />", b"<v/>"):
        members = {name: content.replace(empty_value, cached_value) for name, content in members.items()}
    with pytest.raises(InputError, match=r"'risk' has formulas with no saved values.*D2"):
        read(make_zip(members))
    assert read(make_zip(members), drop="risk").target_name == "sex"
    members = {name: content.replace(cached_value, b"<v>1</v>", 5) for name, content in members.items()}
    members = {name: content.replace(b"<v></v>", b"<v>0</v>") for name, content in members.items()}
    assert read(make_zip(members), target="risk").classes == ("0", "1")


SHARD_WRITERS = {
    "part-{:05}-8f3a-c000.snappy.parquet": lambda frame, path: frame.to_parquet(path, index=False),
    "part-{:05}": lambda frame, path: frame.to_csv(path, index=False, header=False),
    "part.{}.csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "part-{:05}.json": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "train-{:05}-of-00016.parquet": lambda frame, path: frame.to_parquet(path, index=False),
}


@pytest.mark.parametrize("pattern", SHARD_WRITERS)
def test_shards_are_one_dataset(tmp_path, pattern):
    (directory := tmp_path / "export").mkdir()
    (directory / "_SUCCESS").touch()
    for index in range(16):  # the last shard is empty
        SHARD_WRITERS[pattern](FRAME[2 * index : 2 * index + 2], directory / pattern.format(index))
    for location in (directory, directory / "*-*" if "-" in pattern else directory / "part*", tmp_path):
        (dataset,) = discover_datasets(str(location))
        assert dataset.name.startswith("export")
        assert_matches_reference(load_path(dataset.location))
    (directory / "other.csv").write_bytes(CSV)
    assert [len(load_path(dataset.location).labels) for dataset in discover_datasets(str(directory))] == [30, 30]


def test_hive_partition_key_becomes_column(tmp_path):
    FRAME.to_parquet(tmp_path / "export", partition_cols=["label"], basename_template="part-{i}.parquet", index=False)
    (dataset,) = discover_datasets(str(tmp_path / "export"))
    table, order = load_path(dataset.location), np.argsort(Y, kind="stable")
    assert (table.values.tolist(), table.labels.tolist()) == (X[order].tolist(), Y[order].tolist())


def test_shard_columns_are_matched_by_name(tmp_path):
    FRAME[:15].to_csv(tmp_path / "part-00000.csv", index=False)
    FRAME[15:].iloc[:, ::-1].to_csv(tmp_path / "part-00001.csv", index=False)
    assert_matches_reference(load_path(tmp_path))
    FRAME.drop(columns="b").to_csv(tmp_path / "part-00002.csv", index=False)
    with pytest.raises(InputError, match=r"part-00002.*column 'b'"):
        load_path(tmp_path)


@pytest.mark.parametrize("file_name", ["labels.txt", "labels.csv"])
@pytest.mark.parametrize("header", ["", "city\n"])
@pytest.mark.parametrize("third_label", ["Rome, Italy", "Monaco"])
def test_label_file_keeps_commas_in_labels(tmp_path, file_name, header, third_label):
    labels = np.array(["Paris, France", "Lyon, France", third_label])[Y]
    np.save(tmp_path / "X.npy", X)
    (tmp_path / file_name).write_text(header + "\n".join(labels))
    table = load_path(tmp_path / "X.npy")
    assert_array_equal(np.array(table.classes)[table.labels], labels)


@pytest.mark.parametrize(
    "keys",
    ["x_train y_train x_val y_val", "X y X_valid y_valid", "trainX trainY valX valY", "X_Train Y_Train X_Dev Y_Dev"],
)
def test_validation_arrays_are_the_test_rows(source, keys):
    arrays = dict(zip(keys.split(), (X[:21], Y[:21], X[21:], Y[21:]), strict=True))
    data_source = source(serialize_to_bytes(lambda file: np.savez(file, **arrays)), "splits.npz")
    table = load_table(data_source)
    assert_array_equal(table.values, X[:21])
    assert_array_equal(load_test_table(data_source, table).values, X[21:])


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_parquet_tensor_column_is_flattened(read, shape):
    table = pa.table({"emb": pa.FixedShapeTensorArray.from_numpy_ndarray(X.reshape(-1, *shape)), "label": Y})
    assert_matches_reference(read(serialize_to_bytes(lambda file: pq.write_table(table, file))))


def test_utf8_text_with_many_control_characters_is_not_binary(read):
    table = read("x,label\n" + "0.5,\x07é\n8.5,b\n" * 5)
    assert table.values.shape == (10, 1)
    assert len(table.classes) == 2


def test_matlab_matrix_is_a_table_and_image_array_is_a_vector(read):
    assert not read(make_mat(X=X * [1, 10, 100, 1000], y=Y), "data.mat").is_vector
    assert read(make_mat(X=X.reshape(-1, 2, 2), y=Y), "data.mat").is_vector


@pytest.mark.parametrize(
    ("module", "signature", "extra"), [("python_calamine", b"PK\3\4", "excel"), ("pyarrow", b"PAR1", "parquet")]
)
def test_missing_optional_dependency_error_names_extra(read, monkeypatch, module, signature, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "nnfuse.data.readers.parquet", raising=False)
    with pytest.raises(InputError, match=rf"nnfuse\[{extra}\]"):
        read(signature)
