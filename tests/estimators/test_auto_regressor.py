"""AutoKNNRegressor: scikit-learn compatibility, data frames, pickling and model files."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

from nnfuse import AutoKNNRegressor


@pytest.fixture(scope="module")
def houses():
    generator = np.random.default_rng(0)
    area, district = generator.uniform(30, 200, 400).round(1), generator.choice(["north", "south", "center"], 400)
    price = (area * np.where(district == "center", 5000, 2000) * generator.lognormal(0, 0.1, 400)).round()
    age = np.where(generator.random(400) < 0.1, np.nan, generator.integers(0, 80, 400))
    return pd.DataFrame({"area": area, "district": district, "age": age, "price": price})


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_passes_scikit_learn_checks():
    check_estimator(AutoKNNRegressor())
    check_dataframe_column_names_consistency("AutoKNNRegressor", AutoKNNRegressor())


def test_pickle_preserves_predictions_intervals_and_explanations(houses):
    X, y = houses.drop(columns="price"), houses["price"]
    model = AutoKNNRegressor().fit(X[:300], y[:300])
    restored = pickle.loads(pickle.dumps(model))
    assert model.score(X[300:], y[300:]) > 0.93
    assert model.feature_weights_.argmin() == 2
    assert sum(model.member_weights_.values()) == pytest.approx(1)
    assert (restored.predict(X[300:]) == model.predict(X[300:])).all()
    assert (restored.predict_interval(X[300:]) == model.predict_interval(X[300:])).all()
    assert restored.explain(X[300:]).equals(model.explain(X[300:]))
    assert model.kneighbors(X[:5], 1)[1].ravel().tolist() == list(range(5))


def test_model_file_predicts_like_the_estimator(houses, cli, tmp_path):
    houses[:300].to_csv(tmp_path / "train.csv", index=False)
    houses[300:].drop(columns="price").to_csv(tmp_path / "new.csv", index=False)
    cli("fit", "train.csv", "--target", "price", "-o", "houses.nnfuse")
    cli("predict", "houses.nnfuse", "new.csv", "-o", "predictions.csv")
    X = houses.drop(columns="price")
    expected = AutoKNNRegressor().fit(X[:300], houses["price"][:300]).predict(X[300:])
    assert pd.read_csv(tmp_path / "predictions.csv")["prediction"].to_numpy() == pytest.approx(expected, rel=1e-5)
