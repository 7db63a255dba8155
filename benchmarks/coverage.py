"""Measure the coverage and width of 90% prediction intervals on held-out rows of real data sets."""

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

from benchmarks import accuracy_tables as tables
from nnfuse.conformal import ConformalPredictor
from nnfuse.conformal.quantiles import compute_conformal_rank
from nnfuse.data import encode_frame, infer_frame_features
from nnfuse.data.table import Schema
from nnfuse.data.targets import RegressionTarget
from nnfuse.engine import Predictor, TrainingSet
from nnfuse.methods import make_method

_COVERAGE = 0.9
_MAX_ROWS, _TINY_ROW_COUNT = 5000, 300


def measure_intervals(regressor: str, X: pd.DataFrame, y: np.ndarray) -> dict[str, float]:
    """Fit on two thirds of the rows, and compare adaptive with constant-width intervals on the rest.

    Both are calibrated on the same out-of-fold predictions.
    """
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=1 / 3, random_state=0)
    features, values = infer_frame_features(X_train)
    nominal = np.array([feature.kind == "nominal" for feature in features])
    training = TrainingSet(values, nominal, RegressionTarget(y_train), schema=Schema(features))
    predictor = Predictor.fit(make_method(regressor, {}, task="regression"), training, seed=0)
    conformal, queries = ConformalPredictor(predictor), encode_frame(X_test, features)
    predictions = predictor.predict(queries)
    lower, upper = conformal.predict_intervals(queries, predictions, _COVERAGE).T
    errors = np.sort(np.abs(y_train[conformal.calibration.rows] - conformal.calibration.outputs))
    constant_half_width = errors[compute_conformal_rank(len(errors), _COVERAGE) - 1]
    return {
        "coverage": np.mean((lower <= y_test) & (y_test <= upper)),
        "constant-width coverage": np.mean(np.abs(y_test - predictions) <= constant_half_width),
        "width ratio": np.mean(upper - lower) / (2 * constant_half_width),
    }


def run_coverage_benchmark(tiny: bool = False) -> None:
    """Print each data set's coverage and width ratio, and their means. `tiny` uses a sample of one data set."""
    sources = tables.REGRESSION_DATASETS[: 1 if tiny else None]
    max_rows = _TINY_ROW_COUNT if tiny else _MAX_ROWS
    datasets = {source.name: tables.load_regression_dataset(source, max_rows) for source in sources}
    for regressor in ("knn", "auto"):
        with threadpool_limits(1):
            results = pd.DataFrame({name: measure_intervals(regressor, *data) for name, data in datasets.items()}).T
        results.loc["mean"] = results.mean()
        print(f"{regressor}\n{results.round(3).to_string()}")
