"""Check the class counts that the threshold search computes for all thresholds in one pass."""

import numpy as np
from sklearn.metrics import confusion_matrix

from nnfuse.engine.threshold_tuning import _iter_thresholded_inputs, tune_multipliers
from nnfuse.scoring import ScoringInput, get_score


def test_counts_equal_confusion_matrix_at_every_threshold():
    rng = np.random.default_rng(0)
    y_true, alternatives = rng.integers(0, 4, 300), rng.choice([0, 1, 3], 300)
    log_ratios = rng.choice([-np.inf, -2, -1, 0, 0.5, 3, np.inf, np.nan], 300)
    thresholds = np.array([-3, -1, 0.2, 3, 4])
    inputs = _iter_thresholded_inputs(ScoringInput(y_true, y_true, 5), 2, log_ratios, alternatives, thresholds)
    for threshold, scoring_input in zip(thresholds, inputs, strict=True):
        expected_predictions = np.where(log_ratios > threshold, 2, alternatives)
        expected_matrix = confusion_matrix(y_true, expected_predictions, labels=range(5))
        np.testing.assert_array_equal(scoring_input.predicted_counts, expected_matrix.sum(axis=0))
        np.testing.assert_array_equal(scoring_input.correct_counts, expected_matrix.diagonal())
        np.testing.assert_array_equal(scoring_input.y_pred, expected_predictions)


def test_rows_are_not_recounted_for_each_threshold(monkeypatch):
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet([1, 1], 500)
    y_true = (rng.random(500) < probabilities[:, 1]).astype(np.int64)
    calls, count_labels = [], ScoringInput._count_labels
    monkeypatch.setattr(ScoringInput, "_count_labels", lambda *arguments: calls.append(1) or count_labels(*arguments))
    scoring_input = ScoringInput(y_true, probabilities.argmax(axis=1), 2, probabilities)
    tune_multipliers(scoring_input, get_score("balanced_accuracy").compute, np.ones(2))
    assert 0 < len(calls) <= 15
