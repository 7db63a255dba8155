"""Task inference from the target column, and validation of a regression target."""

import numpy as np
import pandas as pd
import pytest

from nnfuse.data import DataSource, load_table
from nnfuse.data.targets import RegressionTarget
from nnfuse.exceptions import InputError

GENERATOR = np.random.default_rng(0)


@pytest.fixture
def load_target(tmp_path):
    def load_with_target(values, name="y", task=None, **options):
        features = np.random.default_rng(1).random(len(values))
        pd.DataFrame({"x": features, name: values}).to_csv(tmp_path / "data.csv", index=False)
        return load_table(DataSource(str(tmp_path / "data.csv"), **options), task=task)

    return load_with_target


@pytest.mark.parametrize(
    ("name", "values", "task"),
    [
        ("y", GENERATOR.random(12), "regression"),
        ("y", GENERATOR.integers(0, 50, 3000) / 10, "regression"),
        ("target", GENERATOR.integers(25, 346, 442), "regression"),
        ("age", GENERATOR.integers(18, 70, 2000), "regression"),
        ("y", np.arange(2000) % 100, "classification"),
        ("quality", GENERATOR.integers(3, 9, 200), "classification"),
        ("rating", GENERATOR.integers(1, 11, 200) / 2, "classification"),
        ("class", np.arange(600) % 30 * 100, "classification"),
        ("diagnosis", np.arange(600) % 30 + 250.01, "classification"),
    ],
)
def test_task_is_inferred_from_the_values(load_target, name, values, task):
    table = load_target(values, name, target=name)
    assert table.target.task == task
    assert any("the task is regression" in note for note in table.notes) == (task == "regression")


def test_explicit_task_or_column_type_overrides_inference(load_target):
    assert load_target([1, 2, 3] * 5, task="regression").target.y.tolist() == [1, 2, 3] * 5
    assert load_target(np.arange(600) % 30 / 10, nominal=("y",)).target.task == "classification"


def test_formatted_and_missing_values_are_parsed(load_target):
    values = GENERATOR.uniform(1000, 9000, 30).round(2)
    table = load_target([f"${value:,.2f}" for value in values] + ["NA", "?"], "price")
    assert table.target.y.tolist() == values.tolist()
    assert any("Dropped 2 rows with no target value" in note for note in table.notes)


@pytest.mark.parametrize("task", [None, "regression"])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([2.5] * 30, r"is constant \(2.5 in every row\)|holds only '2.5'"),
        ([*np.arange(30) / 7, np.inf], "line 32.*is infinite"),
        ([*np.arange(30) / 7, 1e200], "line 32.*is beyond"),
        ([*np.arange(30) / 7, "12..5"], "line 32.*is not a number"),
        ([*np.arange(30) / 7, *[np.nan] * 31], "is missing in 31 of 61 rows"),
    ],
)
def test_invalid_target_is_rejected(load_target, values, message, task):
    with pytest.raises(InputError, match=message):
        load_target(values, task=task)


def test_last_column_is_not_assumed_if_another_is_named_as_a_class(tmp_path):
    pd.DataFrame({"species": ["a", "b"] * 20, "x": 1, "width": GENERATOR.random(40)}).to_csv(
        tmp_path / "data.csv", index=False
    )
    with pytest.raises(InputError, match="Candidate targets: 'species'"):
        load_table(DataSource(str(tmp_path / "data.csv")), task=None)


@pytest.mark.parametrize("zero_fraction", [0, 0.5, 0.97, 0.999])
def test_quantile_strata_are_ordered_and_large_enough_to_split(zero_fraction):
    y = np.maximum(np.random.default_rng(0).permutation(1000) - 1000 * zero_fraction + 1, 0)
    strata = RegressionTarget(y).strata
    assert (np.diff(strata[np.argsort(y)]) >= 0).all()
    assert len(set(strata[y == y.min()])) == 1
    assert np.bincount(strata).min() >= 10
    assert strata.max() + 1 == {0: 10, 0.5: 6, 0.97: 2, 0.999: 1}[zero_fraction]


@pytest.mark.parametrize(
    ("header", "labels", "candidate"),
    [
        ("width,height,mass\n", ("OAK", "ELM"), "column1"),
        ("", ("OAK", "ELM"), "column1"),
        ("", (1, 2, 3), "column1"),
        ("tree_type,width,height,mass\n", ("OAK", "ELM"), "tree_type"),
        ("churn,width,height,charges\n", (0, 1), "churn"),
        ("label,width,height,y\n", ("OAK", "ELM"), "label"),
        ("type,z,x,y\n", ("ring", "disk"), "type"),
        ("class,width,height,outcome\n", ("OAK", "ELM"), "class"),
    ],
)
def test_default_numeric_target_is_rejected_if_another_column_may_be_the_class(tmp_path, header, labels, candidate):
    path = tmp_path / "data.csv"
    rows = [f"{labels[index % len(labels)]},{index / 7},{index % 11 / 3},{index**2 / 9}\n" for index in range(60)]
    path.write_text(header + "".join(rows))
    with pytest.raises(InputError, match=f"Candidate targets: '{candidate}'"):
        load_table(DataSource(str(path)), task=None)
    assert load_table(DataSource(str(path), target=4), task=None).target.task == "regression"
    assert load_table(DataSource(str(path), target=1), task=None).target.n_classes == len(labels)


@pytest.mark.parametrize("header", ["color,width,y", "type,width,target", "smoker,bmi,charges", "fuel_type,age,price"])
def test_default_numeric_target_is_accepted_beside_a_categorical_feature(tmp_path, header):
    path = tmp_path / "data.csv"
    path.write_text(header + "".join(f"\n{'ab'[index % 2]},{index % 11 / 3},{index**2 / 9}" for index in range(60)))
    table = load_table(DataSource(str(path)), task=None)
    assert table.target.task == "regression"
    assert any("the task is regression" in note and "--target" in note for note in table.notes)


@pytest.mark.parametrize(
    ("values", "message"),
    [(1900 + np.arange(60) * 2, "holds years"), (np.where(np.arange(60) % 5, np.arange(60) / 7, np.nan), "12 of 60")],
)
def test_default_target_with_years_or_missing_values_is_rejected(tmp_path, values, message):
    path = tmp_path / "data.csv"
    pd.DataFrame({"sick": ["no", "yes"] * 30, "dose": np.arange(60) % 7 / 3, "last": values}).to_csv(path, index=False)
    with pytest.raises(InputError, match=f"{message}.*Candidate targets: 'sick'"):
        load_table(DataSource(str(path)), task=None)


def test_explicit_regression_competes_only_with_numeric_targets(tmp_path):
    path = tmp_path / "data.csv"
    frame = pd.DataFrame({"class": ["suv", "van"] * 30, "size": np.arange(60) % 7 / 3, "mpg": np.arange(60) / 7})
    frame.to_csv(path, index=False)
    assert load_table(DataSource(str(path)), task="regression").target_name == "mpg"
    frame.rename(columns={"size": "target"}).to_csv(path, index=False)
    with pytest.raises(InputError, match="could be the column 'target'"):
        load_table(DataSource(str(path)), task="regression")
