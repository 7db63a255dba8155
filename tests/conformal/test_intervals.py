"""Prediction intervals: coverage, adaptive width, calibration under groups, and storage."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_predict

from nnfuse import KNNRegressor
from nnfuse.persistence.model_file import SavedModel


def make_heteroscedastic_data(row_count, seed):
    generator = np.random.default_rng(seed)
    features = generator.random((row_count, 2))
    noise = generator.normal(size=row_count) * np.where(features[:, 1] > 0.7, 2, 0.2)
    return features, 3 * features[:, 0] + noise


def compute_coverage(intervals, y):
    return np.mean((intervals[:, 0] <= y) & (y <= intervals[:, 1]))


def write_csv(path, features, y):
    pd.DataFrame(features, columns=["u", "v"]).assign(price=y).to_csv(path, index=False)


@pytest.mark.parametrize("k", [1, 15])
@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_intervals_reach_requested_coverage(k, coverage):
    queries, y = make_heteroscedastic_data(4000, 1)
    intervals = KNNRegressor(k).fit(*make_heteroscedastic_data(3000, 0)).predict_interval(queries, coverage)
    assert intervals.shape == (4000, 2)
    assert compute_coverage(intervals, y) == pytest.approx(coverage, abs=0.03)


def test_intervals_adapt_to_noise_and_are_narrower_than_constant_width():
    (features, targets), (queries, y) = make_heteroscedastic_data(2000, 0), make_heteroscedastic_data(2000, 1)
    intervals = KNNRegressor(15).fit(features, targets).predict_interval(queries)
    widths, is_noisy = np.ptp(intervals, axis=1), queries[:, 1] > 0.7
    constant_width = 2 * np.quantile(np.abs(targets - cross_val_predict(KNNRegressor(15), features, targets)), 0.9)
    assert widths.mean() < 0.8 * constant_width
    assert widths[is_noisy].mean() > 4 * widths[~is_noisy].mean()
    assert compute_coverage(intervals[is_noisy], y[is_noisy]) > 0.78  # constant width covers about 2/3 of these


def test_width_increases_with_distance():
    estimator = KNNRegressor().fit(*make_heteroscedastic_data(500, 0))
    widths = np.ptp(estimator.predict_interval([[0.5, 0.1], [0.5, -1], [0.5, -5], [0.5, -1e200]]), axis=1)
    assert np.isfinite(widths).all()
    assert (widths[1:] > 2 * widths[:-1]).all()


def test_mean_coverage_of_small_training_sets():
    queries, y = make_heteroscedastic_data(300, 1000)
    estimators = [KNNRegressor().fit(*make_heteroscedastic_data(50, seed)) for seed in range(60)]
    assert (
        0.885 < np.mean([compute_coverage(estimator.predict_interval(queries), y) for estimator in estimators]) < 0.94
    )


def test_calibration_holds_out_whole_groups():
    generator = np.random.default_rng(0)
    subjects = np.arange(600).repeat(5)
    features = generator.normal(size=(600, 4))[subjects] + generator.normal(scale=0.01, size=(3000, 4))
    y = generator.normal(size=600)[subjects] + generator.normal(scale=0.05, size=3000)
    estimator = KNNRegressor(3).fit(features[:1500], y[:1500], subjects[:1500])
    assert compute_coverage(estimator.predict_interval(features[1500:]), y[1500:]) == pytest.approx(0.9, abs=0.05)


def test_lower_bound_of_non_negative_target_is_clipped():
    generator = np.random.default_rng(0)
    features, y = generator.random((300, 1)), generator.exponential(size=300)
    assert KNNRegressor().fit(features, y).predict_interval(features)[:, 0].min() == 0
    assert KNNRegressor().fit(features, y - 0.1).predict_interval(features)[:, 0].min() < -0.1


def test_exact_predictions_give_zero_width():
    features = np.arange(4.0).repeat(20)[:, None]
    assert KNNRegressor().fit(features, 2 * features[:, 0]).predict_interval([[1], [3]]).tolist() == [[2, 2], [6, 6]]


def test_too_few_rows_for_coverage_is_an_error():
    estimator = KNNRegressor(3).fit(*make_heteroscedastic_data(18, 0))
    assert np.isfinite(estimator.predict_interval([[0.5, 0.5]], 0.9)).all()
    with pytest.raises(ValueError, match="at least 19 calibration rows, but the model has 18"):
        estimator.predict_interval([[0.5, 0.5]], 0.95)


def test_pickle_preserves_intervals():
    features, y = make_heteroscedastic_data(200, 0)
    estimator = KNNRegressor().fit(features, y)
    expected = estimator.predict_interval(features)
    assert np.array_equal(pickle.loads(pickle.dumps(estimator)).predict_interval(features), expected)


@pytest.mark.parametrize("fit_options", [(), ("--no-cv",)])
def test_evaluate_reports_coverage_of_predicted_intervals(cli, predicted, fit_options):
    queries, y = make_heteroscedastic_data(1000, 1)
    write_csv("train.csv", *make_heteroscedastic_data(1000, 0))
    write_csv("test.csv", queries, y)
    cli("fit", "train.csv", "--k", 10, "-o", "model", *fit_options)
    frame = predicted("model", "test.csv", "--coverage", 0.9)
    assert list(frame) == ["prediction", "lower", "upper", "familiarity"]
    output = json.loads(cli("evaluate", "model", "test.csv", "--coverage", 0.9, "--json").stdout)
    assert output["scores"]["coverage"] == compute_coverage(frame[["lower", "upper"]].to_numpy(), y)
    assert output["scores"]["coverage"] == pytest.approx(0.9, abs=0.035)
    assert output["scores"]["mean_width"] == pytest.approx((frame["upper"] - frame["lower"]).mean())
    assert output["warnings"] == []
    write_csv("shifted.csv", queries, y + 1)
    assert "significantly below" in cli("evaluate", "model", "shifted.csv", "--coverage", 0.9).stdout


def test_time_ordered_calibration_uses_only_earlier_rows(cli):
    features, y = make_heteroscedastic_data(120, 0)
    write_csv("train.csv", np.column_stack([features[:, 0], np.arange(120)]), y)
    cli("fit", "train.csv", "--k", 5, "--time", "v", "-o", "model")
    calibration = SavedModel.load(Path("model")).calibration
    folds = [(train.tolist(), calibration.rows[held_out].tolist()) for train, held_out in calibration.iter_folds()]
    assert folds == [(list(range(start)), list(range(start, start + 20))) for start in range(20, 120, 20)]
