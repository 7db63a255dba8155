"""`fit_model` does the work of `nnfuse fit` without the command line, on the folds of `nnfuse run`."""

import json
from pathlib import Path

import pytest

import nnfuse
from nnfuse.data import DataSource
from nnfuse.workflows.fit import FitOptions, fit_model


def test_fit_model_matches_command_without_output(cli, capsys):
    result = fit_model(DataSource("wine"), FitOptions(parameters={"k": "1..5"}, fold_count=3, seed=2))
    assert capsys.readouterr().out == ""
    assert not list(Path().iterdir())
    expected = json.loads(cli("fit", "wine", "-o", "model", "--k", "1..5", "--folds", 3, "--seed", 2, "--json").stdout)
    assert result.saved_model.estimate.scores == expected["scores"]
    assert result.saved_model.predictor.model.method.to_json() == expected["method"]


@pytest.mark.parametrize(("name", "expected_handling"), [("iris", None), ("sonar", "apart"), ("glass", "both")])
def test_fit_and_run_give_identical_accuracy(name, expected_handling):
    assessment = fit_model(DataSource(name), FitOptions(parameters={"k": "1"}, group="auto")).assessment
    expected = nnfuse.run({"dataset": name, "k": 1, "cv": {"group": "auto"}}).accuracy.iloc[0]
    assert assessment.folds.handling == expected_handling
    assert assessment.estimate.report.scores["accuracy"] == expected["accuracy"]
    assert assessment.estimate.default_score_std == expected["accuracy_std"]
    secondary_accuracy = (
        assessment.to_json()["estimates"][1]["scores"]["accuracy"] if expected_handling == "both" else None
    )
    assert secondary_accuracy == expected.get("accuracy_apart")
