"""`nnfuse evaluate`, and `nnfuse describe` of a model file."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
from sklearn import metrics

FIXTURES = Path(__file__).parents[1] / "fixtures" / "models"


@pytest.fixture
def model(cli, mixed):
    mixed[50:].to_csv("labelled.csv", index=False)
    return json.loads(cli("fit", "train.csv", "-o", "model", "--k", 5, "--json").stdout)


def test_scores_match_scikit_learn(cli, predicted, model, mixed):
    output = json.loads(cli("evaluate", "model", "labelled.csv", "--json", "--positive", "B").stdout)
    y_true, rows = mixed["class"][50:], predicted("model", "labelled.csv")
    expected = {
        "accuracy": metrics.accuracy_score(y_true, rows["prediction"]),
        "balanced_accuracy": metrics.balanced_accuracy_score(y_true, rows["prediction"]),
        "roc_auc": metrics.roc_auc_score(y_true, rows.filter(like="probability_"), multi_class="ovr"),
        "recall": metrics.recall_score(y_true == "b", rows["prediction"] == "b"),
    }
    assert {name: output["scores"][name] for name in expected} == pytest.approx(expected, abs=5e-3)
    assert output["confusion"] == pd.crosstab(y_true.to_numpy(), rows["prediction"]).to_dict("index")
    stdout = cli("evaluate", "model", "labelled.csv").stdout
    assert re.search(
        rf"Accuracy +{expected['accuracy']:.1%} +\(fit estimated {model['scores']['accuracy']:.1%}", stdout
    )


def test_overlap_with_training_rows_is_reported(cli, model):
    assert "50 of the 50 rows of train are duplicates" in cli("evaluate", "model", "train.csv").stdout
    assert "duplicates" not in cli("evaluate", "model", "labelled.csv").stdout


def test_unknown_class_counts_as_error_and_single_class_has_no_auc(cli, model, mixed):
    mixed[50:].replace({"class": {"c": "z"}}).to_csv("other.csv", index=False)
    output = json.loads(cli("evaluate", "model", "other.csv", "--json").stdout)
    assert output["classes"]["z"]["recall"] == 0
    assert any("such as 'z'" in warning for warning in output["warnings"])
    mixed[50:].query("`class` == 'a'").to_csv("other.csv", index=False)
    assert json.loads(cli("evaluate", "model", "other.csv", "--json").stdout)["scores"]["roc_auc"] is None
    assert re.search("ROC AUC +n/a", cli("evaluate", "model", "other.csv").stdout)


def test_file_without_target_is_rejected(cli, model):
    assert "'class'" in cli("evaluate", "model", "new.csv", status=2).stderr


def test_describe_shows_model_size_estimate_and_features(cli, model):
    stdout = cli("describe", "model").stdout
    assert "50 rows, 4 features, 3 classes in 'class'" in stdout
    assert re.search(rf"Estimated on 10 folds\n +Accuracy +{model['scores']['accuracy']:.1%}", stdout)
    assert re.search("colour +blue, green, red", stdout)


def test_format_1_estimate_is_displayed(cli, rewrite):
    Path("model").write_bytes((FIXTURES / "knn-format-1.nnfuse").read_bytes())
    assert "The model has no estimate" in cli("describe", "model").stdout
    format_1_estimate = {
        "folds": 10,
        "folds_tested": 10,
        "accuracy": 0.7,
        "accuracy_std": 0.1,
        "tested": [15, 5],
        "right": [12, 2],
    }
    rewrite("model", lambda header, _: header.update(estimate=format_1_estimate))
    stdout = cli("describe", "model").stdout
    assert re.search(r"Accuracy +70.0%\n +Balanced accuracy +60.0%\n +ROC AUC +n/a\n +Majority baseline +75.0%", stdout)
    assert "ROC AUC" in cli("evaluate", "model", FIXTURES / "train.csv").stdout
