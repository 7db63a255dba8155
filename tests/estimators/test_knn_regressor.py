"""KNNRegressor: scikit-learn compatibility, input validation and pickling."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.cross_decomposition import PLSRegression
from sklearn.datasets import make_friedman1
from sklearn.neighbors import KNeighborsRegressor
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

from nnfuse import KNNRegressor

X, Y = make_friedman1(400, 5, noise=1, random_state=0)


def compute_max_target(distances, targets, multiplicities):
    return targets.max()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_passes_scikit_learn_checks():
    check_estimator(KNNRegressor())
    check_dataframe_column_names_consistency("KNNRegressor", KNNRegressor())


def test_predictions_neighbors_and_explanations_match_scikit_learn():
    parameters = {"n_neighbors": 7, "weights": "distance", "p": 3}
    model = KNNRegressor(scale="none", **parameters).fit(X[:300], Y[:300])
    oracle = KNeighborsRegressor(**parameters).fit(X[:300], Y[:300])
    assert model.predict(X[300:]) == pytest.approx(oracle.predict(X[300:]), rel=1e-12)
    assert (model.kneighbors(X[300:])[1] == oracle.kneighbors(X[300:])[1]).all()
    explanation = model.explain(X[300:])
    weighted_sums = (explanation["target"] * explanation["weight"]).groupby(explanation["query"]).sum()
    assert weighted_sums.tolist() == pytest.approx(oracle.predict(X[300:]))


def test_linear_aggregate_extrapolates_a_trend():
    x = np.linspace(0, 1, 200)[:, None]
    assert KNNRegressor(50, aggregate="linear").fit(x, 3 * x[:, 0]).predict([[2.0]]) == pytest.approx([6], rel=0.02)


@pytest.mark.parametrize(
    "parameters",
    [
        {"n_neighbors": range(1, 30), "aggregate": ["mean", "linear"], "scoring": "mae"},
        {"prepare": PLSRegression(2), "n_neighbors": [3, 9]},
        {"rule": compute_max_target},
    ],
    ids=["tuned", "supervised step", "rule"],
)
def test_pickle_preserves_predictions_and_intervals(parameters):
    model = KNNRegressor(**parameters).fit(X[:300], Y[:300])
    intervals = model.predict_interval(X[300:], 0.8)
    restored = pickle.loads(pickle.dumps(model))
    assert (restored.predict(X[300:]) == model.predict(X[300:])).all()
    assert (restored.predict_interval(X[300:], 0.8) == intervals).all()
    assert 0.68 < np.mean((intervals[:, 0] <= Y[300:]) & (Y[300:] <= intervals[:, 1])) < 0.92


def test_fit_copies_the_target():
    y = Y.copy()
    model = KNNRegressor(1).fit(X, y)
    y[:] = 0
    assert model.explain(X[:1])["target"].tolist() == [Y[0]]


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([1, 2, np.inf], "y is inf at position 2"),
        (pd.array([1, None, 3], "Int64"), "y has no value at position 1"),
        (["a", "b", "c"], "y must be numeric"),
        ([1, 2], "X has 3 rows, but y has 2 values"),
    ],
)
def test_invalid_target_is_rejected(y, message):
    with pytest.raises(ValueError, match=message):
        KNNRegressor(1).fit(X[:3], y)
