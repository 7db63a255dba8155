"""Test fuzzy kNN against the formulas of Keller, Gray and Givens."""

import numpy as np
import pytest

from nnfuse.methods import make_method
from tests.classifiers.harness import evaluate_on_problem
from tests.oracles.distances import Metric
from tests.oracles.problems import KINDS, make_problem
from tests.oracles.rules import compute_multiplicities


def compute_memberships(oracle, problem, init_k):
    one_hot_labels = np.eye(problem.n_classes)[problem.labels]
    if init_k == 0 or len(one_hot_labels) == 1:
        return one_hot_labels
    multiplicities = [
        np.insert(compute_multiplicities(np.delete(oracle.compute_distances(row), i), init_k), i, 0)
        for i, row in enumerate(problem.values)
    ]
    return 0.51 * one_hot_labels + 0.49 * (multiplicities @ one_hot_labels) / np.sum(
        multiplicities, axis=1, keepdims=True
    )


@pytest.mark.parametrize("kind", KINDS)
def test_probabilities_match_keller_formulas(kind):
    problem = make_problem(kind)
    for metric, k, m, init_k in [("euclidean", 5, 2, 3), ("heom", 3, 1.5, 0), ("manhattan", 8, 4, 50)]:
        oracle, k = Metric(metric, problem.values, problem.nominal, problem.labels), min(k, len(problem.labels))
        fuzzy_labels = compute_memberships(oracle, problem, init_k)
        (result,) = evaluate_on_problem(
            [make_method("fuzzy-knn", {"metric": metric, "k": k, "m": m, "init_k": init_k})], problem
        )
        for query, actual in zip(problem.queries, result.probabilities, strict=True):
            distances = np.array(oracle.compute_distances(query))
            weights = compute_multiplicities(distances, k) * (
                distances ** (-2 / (m - 1)) if distances.all() else distances == 0
            )
            assert actual == pytest.approx(weights @ fuzzy_labels / weights.sum(), abs=1e-9)


def test_tuning_does_not_leak_held_out_labels_through_memberships():
    """Under leave-one-out, a row's label would enter its neighbors' memberships, and init_k = 3 would always win."""
    method = make_method("fuzzy-knn", {"k": 5, "init_k": [0, 3]}, ["init_k"])
    selected_values = [
        evaluate_on_problem([method], make_problem("real", seed, rows=200))[0].tuned_values["init_k"]
        for seed in range(20)
    ]
    assert selected_values.count(0) >= 5
