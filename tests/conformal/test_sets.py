"""Prediction sets: class-conditional coverage, calibration under groups, and storage."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from nnfuse import KNNClassifier
from nnfuse.conformal import CalibrationData
from nnfuse.conformal.quantiles import compute_conformal_rank, count_required_scores
from nnfuse.persistence.model_file import SavedModel

FIXTURES = Path(__file__).parents[1] / "fixtures" / "models"


def make_imbalanced_data(row_count, seed):
    generator = np.random.default_rng(seed)
    labels = generator.choice(3, row_count, p=[0.65, 0.3, 0.05])
    return generator.normal(size=(row_count, 2)) + np.array([[0, 0], [2.5, 0], [0, 2]])[labels], labels


def write_imbalanced_csv(path, row_count, seed, classes=("a", "b", "rare")):
    features, labels = make_imbalanced_data(row_count, seed)
    pd.DataFrame(features.round(4), columns=["u", "v"]).assign(kind=np.array(classes)[labels]).to_csv(path, index=False)
    return np.array(classes)[labels]


def forbid_refits(monkeypatch):
    monkeypatch.setattr(CalibrationData, "from_refits", lambda *_: pytest.fail("calibration refitted the model"))


@pytest.mark.parametrize(("coverage", "row_count"), [(0.5, 1), (0.8, 4), (0.9, 9), (0.95, 19), (0.99, 99), (0.93, 14)])
def test_required_score_count_is_smallest_with_finite_threshold(coverage, row_count):
    assert count_required_scores(coverage) == row_count
    assert compute_conformal_rank(row_count, coverage) == row_count
    assert compute_conformal_rank(row_count - 1, coverage) > row_count - 1


@pytest.mark.parametrize("k", [1, 5, 40])
def test_sets_cover_each_class_and_stay_small(k):
    estimator = KNNClassifier(k).fit(*make_imbalanced_data(4000, 0))
    queries, labels = make_imbalanced_data(8000, 1)
    sets, predictions = estimator.predict_set(queries), estimator.predict(queries)
    assert sets.dtype == bool
    assert np.mean(predictions[labels == 2] == 2) < 0.5
    assert min(sets[labels == label, label].mean() for label in range(3)) > 0.85
    assert sets[labels != 2, 2].mean() < 0.4  # Without tie-breaking, this is 1 for k = 1 and k = 5.
    assert sets[np.arange(len(sets)), predictions].all()
    assert (estimator.predict_set(queries, 0.97) >= sets).all()


def test_calibration_holds_out_whole_groups():
    generator = np.random.default_rng(0)
    subjects = np.arange(600).repeat(5)
    features = generator.normal(size=(600, 4))[subjects] + generator.normal(scale=0.01, size=(3000, 4))
    labels = generator.integers(0, 2, 600)[subjects]
    coverages = []
    for groups in (subjects[:1500], None):
        sets = KNNClassifier(3).fit(features[:1500], labels[:1500], groups).predict_set(features[1500:])
        coverages.append(sets[np.arange(1500), labels[1500:]].mean())
    assert coverages[0] > 0.84
    assert coverages[1] < 0.65


def test_class_with_too_few_rows_is_in_every_set():
    features, labels = make_imbalanced_data(100, 0)
    labels[labels == 2], labels[:8] = 0, 2
    estimator = KNNClassifier(90).fit(features, labels)  # k exceeds a fold's training set
    with pytest.warns(UserWarning, match="contains '2'.* at least 9 calibration rows"):
        assert estimator.predict_set(features)[:, 2].all()


def test_fit_defers_calibration_and_pickle_stores_it(monkeypatch):
    features, labels = make_imbalanced_data(400, 0)
    with monkeypatch.context() as context:
        forbid_refits(context)
        estimator = KNNClassifier().fit(features, labels)
        uncalibrated = pickle.dumps(estimator)
    expected = estimator.predict_set(features + 0.1)
    assert np.array_equal(pickle.loads(uncalibrated).predict_set(features + 0.1), expected)
    forbid_refits(monkeypatch)
    assert np.array_equal(pickle.loads(pickle.dumps(estimator)).predict_set(features + 0.1), expected)


def test_sets_after_transformer_step():
    from sklearn.decomposition import PCA

    estimator = KNNClassifier(prepare=PCA(1)).fit(*make_imbalanced_data(2000, 0))
    queries, labels = make_imbalanced_data(2000, 1)
    assert estimator.predict_set(queries)[np.arange(2000), labels].mean() > 0.87


@pytest.mark.parametrize("coverage", [0, 1, 90, float("nan"), "0.9"])
def test_invalid_coverage_is_rejected(coverage):
    features, labels = make_imbalanced_data(50, 0)
    with pytest.raises(ValueError, match="above 0 and below 1"):
        KNNClassifier().fit(features, labels).predict_set(features, coverage)


@pytest.mark.parametrize("fit_options", [(), ("--no-cv",)])
def test_evaluate_reports_coverage_of_predicted_sets(cli, predicted, monkeypatch, fit_options):
    write_imbalanced_csv("train.csv", 1000, 0)
    labels = write_imbalanced_csv("test.csv", 1000, 1)
    cli("fit", "train.csv", "--k", 5, "-o", "model", *fit_options)
    if not fit_options:
        forbid_refits(monkeypatch)
    frame = predicted("model", "test.csv", "--coverage", 0.9)
    assert frame.drop(columns="prediction_set").equals(predicted("model", "test.csv"))
    sets = frame["prediction_set"].str.split("|")
    is_covered = np.array([label in classes for label, classes in zip(labels, sets, strict=True)])
    output = json.loads(cli("evaluate", "model", "test.csv", "--coverage", 0.9, "--json").stdout)
    assert output["scores"]["coverage"] == is_covered.mean() > 0.88
    assert output["scores"]["mean_set_size"] == pytest.approx(sets.str.len().mean())
    assert output["classes"]["rare"]["coverage"] == pytest.approx(is_covered[labels == "rare"].mean())
    assert "90% requested" in cli("evaluate", "model", "test.csv", "--coverage", 0.9).stdout
    for _ in range(2):
        cli("predict", "model", "test.csv", "--coverage", 0.9, "-o", "sets.csv")


def test_stored_calibration_equals_out_of_fold_predictions(cli):
    write_imbalanced_csv("train.csv", 200, 0)
    cli("fit", "train.csv", "--k", 5, "-o", "model", "--predictions", "oof.csv")
    frame, calibration = pd.read_csv("oof.csv").sort_values("row"), SavedModel.load(Path("model")).calibration
    assert calibration.test_folds.tolist() == (frame["fold"] - 1).tolist()
    assert calibration.outputs == pytest.approx([row[f"probability_{row['actual']}"] for _, row in frame.iterrows()])


def test_class_name_with_separator_is_quoted(cli, predicted):
    write_imbalanced_csv("train.csv", 300, 0, classes=("a|b", "c", "d"))
    cli("fit", "train.csv", "--k", 5, "-o", "model")
    assert '"a|b"|d' in set(predicted("model", "train.csv", "--coverage", 0.9)["prediction_set"])


@pytest.mark.parametrize("name", ["knn-format-1", "knn-decided-format-2", "knn-pso-format-1", "auto-format-1"])
def test_released_model_files_calibrate_on_their_training_rows(predicted, name):
    frame = predicted(FIXTURES / f"{name}.nnfuse", FIXTURES / "new.csv", "--coverage", 0.8)
    assert all(row.prediction in row.prediction_set.split("|") for row in frame.itertuples())


@pytest.mark.parametrize(
    ("key", "corrupt"),
    [
        ("calibration/folds", lambda array: array * 0),
        ("calibration/folds", lambda array: array[1:]),
        ("calibration/outputs", lambda array: array * np.nan),
        ("calibration/time_ordered", lambda array: ~array),
    ],
)
def test_corrupt_calibration_is_rejected(cli, rewrite, key, corrupt):
    cli("fit", "iris", "--k", 5, "-o", "model")
    rewrite("model", lambda _, arrays: arrays.update({key: corrupt(arrays[key])}))
    assert "calibration/" in cli("predict", "model", "iris", status=2).stderr
