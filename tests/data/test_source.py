"""Test the bundled data sets against their catalog, and the validation of reader options."""

import gzip
import hashlib

import numpy as np
import pytest
from sklearn import datasets

from nnfuse.data import DataSource, load_catalog, load_table
from nnfuse.data.source import DATASET_DIRECTORY
from nnfuse.exceptions import InputError

# rows, features, classes
SHAPES = {
    "glass": (214, 9, 6),
    "zoo": (101, 16, 7),
    "iris": (150, 4, 3),
    "wine": (178, 13, 3),
    "wdbc": (569, 30, 2),
    "digits": (1797, 64, 10),
    "sonar": (208, 60, 2),
    "ionosphere": (351, 34, 2),
    "pima": (768, 8, 2),
    "vehicle": (846, 18, 4),
    "vowel": (990, 9, 11),
    "segment": (2310, 19, 7),
    "satimage": (6435, 36, 6),
    "wisconsin": (699, 9, 2),
    "credit-g": (1000, 20, 2),
    "vote": (435, 16, 2),
    "soybean": (683, 35, 19),
    "breast-cancer": (286, 9, 2),
    "dna": (3186, 180, 3),
    "letter": (20000, 16, 26),
    "shuttle": (58000, 9, 7),
    "diabetes": (442, 10, 0),
    "cpu": (209, 6, 0),
    "housing": (506, 12, 0),
    "ozone": (361, 12, 0),
    "servo": (167, 4, 0),
}


@pytest.mark.parametrize("name", SHAPES | dict(load_catalog()))
def test_bundled_dataset_matches_catalog(name):
    table, entry = load_table(DataSource(name), task=None), load_catalog()[name]
    assert (*table.values.shape, len(table.classes)) == (entry.rows, entry.features, entry.classes) == SHAPES[name]
    assert [feature.name for feature in table.features if feature.kind == "nominal"] == entry.nominal
    assert np.isnan(table.values).sum() == entry.missing
    assert [dropped.name for dropped in table.dropped] == (["speaker_id"] if name == "vowel" else [])
    assert len(table.notes) == (0 if entry.classes else 1)  # the note that regression was inferred
    content = (DATASET_DIRECTORY / entry.file).read_bytes()
    assert hashlib.sha256(gzip.decompress(content) if ".gz" in entry.file else content).hexdigest() == entry.checksum


@pytest.mark.parametrize("name", SHAPES)
def test_type_inference_on_bundled_file_matches_catalog(name):
    entry = load_catalog()[name]
    task = "classification" if entry.classes else "regression"
    integer_coded_columns = {"dna": entry.nominal, "breast-cancer": ["deg-malig"]}.get(name, ())
    inferred = load_table(
        DataSource(str(DATASET_DIRECTORY / entry.file), nominal=integer_coded_columns, drop=entry.subject_column),
        task=task,
    )
    assert inferred.checksum == load_table(DataSource(name), task=task).checksum


@pytest.mark.parametrize(("name", "original"), [("iris", "iris"), ("wine", "wine"), ("wdbc", "breast_cancer")])
def test_bundled_values_match_scikit_learn(name, original):
    table, bunch = load_table(DataSource(name)), getattr(datasets, f"load_{original}")()
    assert np.array_equal(table.values, bunch.data)
    assert [table.classes[label] for label in table.labels] == bunch.target_names[bunch.target].tolist()


def test_column_options_apply_to_bundled_dataset():
    table = load_table(DataSource("zoo", target="milk", drop=["type"], nominal=["legs"]))
    assert (table.classes, table.values.shape, table.nominal.all()) == (("false", "true"), (101, 15), True)


@pytest.mark.parametrize(
    "option",
    [{"separator": "ab"}, {"header": "maybe"}, {"skip": -1}, {"decimal": ";"}, {"encoding": "zip"}, {"dates": "x"}],
)
def test_invalid_option_error_names_option(option):
    with pytest.raises(InputError, match=next(iter(option))):
        DataSource("iris", **option)
