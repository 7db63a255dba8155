"""Calibration bins and cumulative gains, against scikit-learn and exhaustive enumeration."""

from itertools import permutations

import numpy as np
from sklearn.calibration import calibration_curve

from nnfuse.analysis.prediction_curves import compute_calibration_bins, compute_cumulative_outcomes


def test_calibration_bins_match_scikit_learn():
    generator = np.random.default_rng(0)
    probabilities = generator.random(400)
    outcomes = (generator.random(400) < probabilities**2).astype(float)
    expected_outcomes, expected_predictions = calibration_curve(outcomes, probabilities, n_bins=10, strategy="quantile")
    bins = compute_calibration_bins(probabilities, outcomes)
    np.testing.assert_allclose(bins.mean_outcomes, expected_outcomes)
    np.testing.assert_allclose(bins.mean_predictions, expected_predictions)


def test_equal_predictions_share_a_bin():
    predictions = np.repeat([0.0, 1.0], [190, 10])
    assert compute_calibration_bins(predictions, predictions).row_counts.tolist() == [190, 10]


def test_cumulative_outcomes_average_over_all_tie_orders():
    predictions, outcomes = np.array([0.5, 0.9, 0.5, 0.1, 0.5]), np.array([1.0, 0, 0, 1, 1])
    orders = [sorted(order, key=lambda index: -predictions[index]) for order in permutations(range(5))]
    expected = np.mean([outcomes[order].cumsum() for order in orders], axis=0)
    np.testing.assert_allclose(compute_cumulative_outcomes(predictions, outcomes, np.arange(1, 6) / 5), expected)
