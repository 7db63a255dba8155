"""The output of `nnfuse explain`."""

import re

import numpy as np
import pandas as pd
import pytest

from nnfuse.workflows.feature_effects import compute_feature_effects


def get_fields(output, label):
    """Return the fields of the last table row that starts with `label`."""
    return [re.split(r"\s{2,}", line)[1:] for line in output.splitlines() if line.startswith(f"{label} ")][-1]


@pytest.mark.parametrize("classifier", ["knn", "auto"])
def test_prediction_and_neighbors_match_predict(cli, predicted, mixed, classifier):
    cli("fit", "train.csv", "-o", "model", "--no-cv", "--classifier", classifier)
    expected = predicted("model", "new.csv", "--top", 3).iloc[4]
    output = cli("explain", "model", "new.csv", "--row", 5, "--top", 3).stdout
    assert f"(line 6, id r54)\nPredicted class: {expected['prediction']}\n" in output
    assert get_fields(output, "id") == [expected[f"neighbor_{rank}_name"] for rank in (1, 2, 3)]
    assert get_fields(output, "Weight") == [f"{expected[f'neighbor_{rank}_weight']:.1%}" for rank in (1, 2, 3)]
    assert get_fields(output, "colour")[0] == "violet"
    assert cli("explain", "model", "new.csv", "--line", 6, "--top", 3).stdout == output


def test_values_use_file_notation_and_differences_are_marked(cli, tmp_path):
    header = "price;rate;day;kind;time"
    rows = [f"$1,{index}50.50;{index}.5%;2{index}/03/2024;[b]{'xy'[index % 2]};1{index}:30" for index in range(10)]
    rows = [f"{row};{index * 1.37}" for index, row in enumerate(rows)]
    (tmp_path / "train.csv").write_text("\n".join([f"{header};y", *rows]))
    (tmp_path / "new.csv").write_text(f"{header}\n$1,049.10;0.4%;19/03/2024;[b]x;10:15\n")
    options = [part for name in header.split(";") for part in ("--keep", name)]
    cli("fit", "train.csv", "-o", "model", "--no-cv", "--k", 2, "--task", "regression", "--target", "y", *options)
    output = cli("explain", "model", "new.csv", "--top", 2).stdout
    assert "Predicted y: 1.370\n" in output
    assert get_fields(output, "price") == ["$1,049.10", "$1,050.50", "*$1,250.50"]
    assert get_fields(output, "rate") == ["0.4%", "0.5%", "*2.5%"]
    assert get_fields(output, "day") == ["19/03/2024", "20/03/2024", "*22/03/2024"]
    assert get_fields(output, "time") == ["10:15", "10:30", "*12:30"]
    assert get_fields(output, "kind") == ["[b]x"] * 3


@pytest.mark.parametrize("feature_count", [40, 400])
def test_wide_table_shows_decisive_feature_first(cli, feature_count):
    values = np.random.default_rng(0).normal(size=(80, feature_count)).round(2)
    values[:, 33] *= 100
    frame = pd.DataFrame(values).add_prefix("x").assign(y=np.where(values[:, 33] > 0, "high", "low"))
    frame.to_csv("wide.csv", index=False)
    cli("fit", "wide.csv", "-o", "model", "--no-cv", "--k", 3, "--scale", "none", "--target", "y")
    output = cli("explain", "model", "wide.csv", "--row", 2, "--top", 12).stdout
    assert re.search(r"Effect\n.*\nx33 .* \+[3-6]\d\.\d", output)
    assert f"Showing 12 of {feature_count} features" in output
    assert max(map(len, output.splitlines())) <= 80


@pytest.mark.parametrize("feature_count", [5, 3000])
def test_effects_of_linear_function_equal_centered_terms(feature_count):
    training_values, coefficients = np.random.default_rng(0).normal(size=(320, feature_count)), np.zeros(feature_count)
    coefficients[[1, -1]] = 2, -3
    effects = compute_feature_effects(lambda values: values @ coefficients, np.ones(feature_count), training_values)
    assert np.nan_to_num(effects) == pytest.approx(coefficients * (1 - training_values.mean(axis=0)), abs=0.06)


def test_absent_row_is_rejected_with_valid_range(cli, mixed):
    cli("fit", "train.csv", "-o", "model", "--no-cv", "--k", 3)
    assert "rows 1 to 20, on lines 2 to 21" in cli("explain", "model", "new.csv", "--row", 21, status=2).stderr
    assert "mutually exclusive" in cli("explain", "model", "new.csv", "--row", 1, "--line", 2, status=2).stderr
