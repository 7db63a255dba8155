"""The `dataset` section: directories, patterns, partition files and test files."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

import nnfuse
from nnfuse.exceptions import InputError
from nnfuse.experiment.plan import make_plan

KEEL_HEADER = (
    "@relation blobs\n" + "".join(f"@attribute {name} real\n" for name in "xyz") + "@attribute kind {a, b, c}\n"
)


@pytest.fixture
def data_directory(write_file, blobs):
    for name in ("b.csv", "a.csv", "c.tsv"):
        write_file(f"data/{name}", blobs.to_csv(index=False, sep="\t" if "tsv" in name else ","))
    write_file("data/README.txt", "Three data sets.")


@pytest.fixture
def partition_files(write_file, blobs):
    """Write ten KEEL partitions, whose training files are shuffled and have a wrong label that no test file has."""
    folds = np.random.default_rng(0).permutation(90) % 10
    for fold in range(10):
        training = blobs[folds != fold].sample(frac=1, random_state=fold)
        training.iloc[0, 3] = "a" if training.iloc[0, 3] != "a" else "b"
        for role, rows in (("tra", training), ("tst", blobs[folds == fold])):
            text = f"{KEEL_HEADER}@inputs x, y, z\n@outputs kind\n@data\n{rows.to_csv(index=False, header=False)}"
            write_file(f"keel/blobs-10-fold/blobs-10-{fold + 1}{role}.dat", text)
    return [[f"keel/blobs-10-fold/blobs-10-{fold}{role}.dat" for role in ("tra", "tst")] for fold in range(1, 11)]


@pytest.mark.parametrize(
    ("raw_value", "names"),
    [
        ("data/", "a b c"),
        ("data", "a b c"),
        ("data/*.csv", "a b"),
        ("[iris, {path: data, target: kind}]", "iris a b c"),
    ],
)
def test_directory_or_pattern_expands_to_sorted_files(write_file, data_directory, raw_value, names):
    assert list(make_plan(write_file("c.yaml", f"dataset: {raw_value}")).datasets) == names.split()


@pytest.mark.parametrize(
    ("raw_value", "expected_message"),
    [
        ("{path: data, name: one}", "cannot share one `name`"),
        ("data/*.arff", "No data file matches"),
        ("*.csv", "in quotes"),
        ("{path: blobs.csv, test: data}", "is a directory"),
        ("{path: blobs.csv, positive: d}", "Choose from: a, b, c"),
    ],
)
def test_invalid_dataset_entry_is_rejected(write_file, data_directory, raw_value, expected_message):
    with pytest.raises(InputError, match=expected_message):
        make_plan(write_file("c.yaml", f"dataset: {raw_value}"))


@pytest.mark.parametrize("raw_value", ["keel", "keel/blobs-10-fold/"])
def test_partition_folds_equal_separate_runs(partition_files, raw_value):
    tree = {"name": "sklearn.tree.ExtraTreeClassifier"}
    config = {"classifier": ["knn", tree], "scores": ["accuracy", "brier"]}
    partitioned = nnfuse.run(config | {"dataset": raw_value})
    separate = nnfuse.run(
        config | {"dataset": [{"path": training, "test": test} for training, test in partition_files]}
    )
    for label, folds in partitioned.folds.groupby("classifier"):
        separate_folds = separate.folds[separate.folds["classifier"] == label]
        columns = ["train_rows", "test_rows", "accuracy", "brier"]
        assert folds[columns].to_numpy().tolist() == separate_folds[columns].to_numpy().tolist()
    assert partitioned.accuracy["accuracy"][0] == pytest.approx(separate.accuracy["accuracy"][::2].mean(), abs=1e-15)
    assert partitioned.run["datasets"]["blobs"]["rows"] == 90


def test_serialized_config_reproduces_datasets_and_splits(partition_files, data_directory, patients):
    datasets = [
        "keel",
        "data",
        "patients.csv",
        "vowel",
        {"path": partition_files[0][0], "test": partition_files[0][1], "positive": "b"},
    ]
    first = make_plan({"dataset": datasets})
    second = make_plan(first.config.to_json())

    def get_dataset_keys(plan):
        return [
            (name, dataset.task_data.splits.digest, dataset.task_data.training.positive)
            for name, dataset in plan.datasets.items()
        ]

    assert get_dataset_keys(first) == get_dataset_keys(second)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require Unicode file names")
def test_latin_1_file_names_are_supported(cli, write_file, blobs):
    data, config = os.fsdecode(b"caf\xe9.csv"), os.fsdecode(b"\xe9tude.yaml")
    Path("blobs.csv").rename(data)
    cli("init", data, "-o", config)
    cli("run", config, "--set", "classifier=knn", "--set", "cv.folds=2")
    (report,) = Path("results").glob("*tude/report.html")
    assert "caf" in report.read_text(encoding="utf-8")


@pytest.mark.parametrize(("name", "expected"), [("E\u0301tude a\u0300 deux", "Étude à deux"), ("हिन्दी/x", "हिन्दी_x")])
def test_directory_name_preserves_combining_marks(name, expected):
    assert make_plan({"dataset": "iris", "name": name}).config.directory_name == expected
