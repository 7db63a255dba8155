"""Confidence intervals of scores on clustered rows."""

import numpy as np
import pytest
from scipy import stats

from nnfuse.scoring import ScoringInput, get_score
from nnfuse.workflows.confidence_interval import compute_confidence_interval


def compute_accuracy_interval(is_correct, *clusterings):
    scoring_input = ScoringInput(np.ones(len(is_correct), np.int64), is_correct.astype(np.int64), 2)
    return compute_confidence_interval(get_score("accuracy"), is_correct.mean(), scoring_input, clusterings)


def test_interval_covers_the_true_accuracy_only_with_clusters():
    generator, subjects = np.random.default_rng(0), np.arange(30).repeat(20)
    samples = [generator.random(600) < generator.beta(1.4, 0.6, 30)[subjects] for _ in range(100)]
    for clusterings, (lowest, highest) in (([subjects], (0.9, 0.99)), ([], (0, 0.7))):
        intervals = [compute_accuracy_interval(is_correct, *clusterings) for is_correct in samples]
        assert lowest <= np.mean([low <= 0.7 <= high for low, high in intervals]) <= highest


def test_perfect_accuracy_has_the_wilson_interval_of_the_cluster_count():
    expected = stats.binomtest(25, 25).proportion_ci(method="wilson")
    assert compute_accuracy_interval(np.ones(100, bool), np.arange(100) // 4) == pytest.approx(tuple(expected))


def test_mean_error_has_the_t_interval_of_the_cluster_means():
    generator = np.random.default_rng(0)
    errors = generator.uniform(1, 3, 12).repeat(10) + generator.random(120)
    means = errors.reshape(12, 10).mean(axis=1)
    scoring_input = ScoringInput(errors, np.zeros(120), 0)
    interval = compute_confidence_interval(get_score("mae"), errors.mean(), scoring_input, [np.arange(120) // 10])
    assert interval == pytest.approx(stats.t.interval(0.95, 11, means.mean(), stats.sem(means)))
