"""`scale: auto` leaves vector inputs unscaled, and keeps the origin for metrics that depend on it."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import load_wine
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler

import nnfuse
from nnfuse import KNNClassifier
from nnfuse.persistence.model_file import SavedModel

SCIPY_METRICS = {
    "cosine": "cosine",
    "correlation": "correlation",
    "canberra": "canberra",
    "bray-curtis": "braycurtis",
    "chi-square": lambda a, b: np.sum((a - b) ** 2 / (np.abs(a) + np.abs(b))),
}


def make_vectors():
    generator = np.random.default_rng(0)
    labels = generator.integers(0, 4, 160)
    directions = generator.normal(size=(4, 12))[labels] + 1.5 * generator.normal(size=(160, 12))
    return directions * generator.lognormal(size=(160, 1)), labels


def assert_nearest_distances(model, queries, expected_distances):
    np.testing.assert_allclose(model.kneighbors(queries, 3)[0], np.sort(expected_distances)[:, :3], atol=1e-9)


@pytest.mark.parametrize("metric", SCIPY_METRICS)
def test_features_of_comparable_magnitude_give_scipy_distances(metric):
    X, y = make_vectors()
    model = KNNClassifier(metric=metric).fit(X[20:], y[20:])
    assert model.settings_["scale"] == "none"
    assert_nearest_distances(model, X[:20], cdist(X[:20], X[20:], SCIPY_METRICS[metric]))


@pytest.mark.parametrize("metric", [*SCIPY_METRICS, "euclidean"])
def test_mixed_units_are_scaled_and_only_euclidean_moves_the_origin(metric):
    X, y = load_wine(return_X_y=True)
    scaled = (MinMaxScaler() if metric == "euclidean" else MaxAbsScaler()).fit(X[20:]).transform(X)
    model = KNNClassifier(metric=metric).fit(X[20:], y[20:])
    assert_nearest_distances(model, X[:20], cdist(scaled[:20], scaled[20:], SCIPY_METRICS.get(metric, metric)))


def test_list_column_is_scaled_only_when_combined_with_other_features():
    X, y = make_vectors()
    frame = pd.DataFrame({"embedding": list(X), "age": np.arange(len(X))})
    assert KNNClassifier().fit(frame[["embedding"]], y).settings_["scale"] == "none"
    assert KNNClassifier().fit(frame, y).settings_["scale"] == "minmax"


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "canberra"])
def test_an_array_file_is_scaled_only_on_request(tmp_path, metric):
    X, y = make_vectors()
    np.savez(tmp_path / "vectors.npz", X=X, y=y)
    config = {"dataset": str(tmp_path / "vectors.npz"), "metric": metric, "cv": 3}
    default, unscaled, scaled = (
        nnfuse.run(config | extra).accuracy.iloc[0] for extra in ({}, {"scale": "none"}, {"scale": "minmax"})
    )
    assert default["accuracy"] == unscaled["accuracy"] != scaled["accuracy"]
    assert json.loads(default["params"])["scale"] == "none"


def test_study_resolves_scale_separately_for_vectors_and_table(tmp_path):
    X, y = make_vectors()
    np.savez(tmp_path / "vectors.npz", X=X, y=y)
    config = {"dataset": [str(tmp_path / "vectors.npz"), "wine"], "cv": 3}
    default, unscaled, scaled = (
        nnfuse.run(config | extra).accuracy["accuracy"].tolist()
        for extra in ({}, {"scale": "none"}, {"scale": "minmax"})
    )
    assert default == [unscaled[0], scaled[1]]


def test_resume_distinguishes_vectors_from_a_table_of_the_same_values(cli, tmp_path):
    X, y = make_vectors()
    accuracies = []
    for names in ({}, {"feature_names": [f"f{index}" for index in range(X.shape[1])]}):
        np.savez(tmp_path / "rows.npz", X=X, y=y, **names)
        (tmp_path / "study.yaml").write_text("dataset: [rows.npz, iris]\nmetric: [euclidean, cosine]\ncv: 3\n")
        cli("run", tmp_path / "study.yaml", "-o", tmp_path / "output")
        accuracies.append(pd.read_csv(tmp_path / "output" / "accuracy.csv")["accuracy"][0])
    assert accuracies[0] != accuracies[1]


def test_a_model_file_stores_the_resolved_scale(cli, tmp_path):
    X, y = make_vectors()
    np.savez(tmp_path / "vectors.npz", X=X, y=y)
    cli("fit", tmp_path / "vectors.npz", "-o", tmp_path / "model", "--k", 3, "--no-cv")
    assert SavedModel.load(tmp_path / "model").predictor.model.method.parameters["scale"] == "none"
