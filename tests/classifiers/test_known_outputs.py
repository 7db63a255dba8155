"""Test classifiers on small inputs with analytically known outputs, and against scikit-learn and SciPy."""

from itertools import permutations

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

from nnfuse.data.targets import ClassificationTarget
from nnfuse.engine import Predictor, TrainingSet
from nnfuse.engine.cache import FitContext
from nnfuse.methods import make_method
from nnfuse.metrics import METRICS
from tests.classifiers.harness import evaluate_on_problem, get_explanations, make_training_set
from tests.oracles import rules
from tests.oracles.problems import make_problem


def make_numeric_training_set(rows, labels):
    values = np.array(rows, dtype=float).reshape(len(labels), -1)
    return TrainingSet(values, np.zeros(values.shape[1], bool), ClassificationTarget(np.array(labels), max(labels) + 1))


def predict_query(rows, labels, query, name="knn", **parameters):
    """Fit on unscaled rows, and return one query's probabilities and neighbors."""
    predictor = Predictor.fit(
        make_method(name, {"scale": "none"} | parameters), make_numeric_training_set(rows, labels), seed=0
    )
    (probabilities,), (neighbors,) = get_explanations(predictor, np.array(query, dtype=float).reshape(1, -1))
    return probabilities, neighbors


@pytest.mark.parametrize(("rows", "labels"), [([-1, 1], [0, 1]), ([1, -1], [1, 0])])
def test_complete_tie_goes_to_lowest_label(rows, labels):
    probabilities, _ = predict_query(rows, labels, 0, k=1)
    assert probabilities == pytest.approx([0.5, 0.5])
    assert probabilities[0] > probabilities[1]


@pytest.mark.parametrize("labels", [[1, 0], [0, 1]])
def test_tied_vote_goes_to_nearer_class(labels):
    assert predict_query([1, 5], labels, 0, k=2)[0].argmax() == labels[0]
    assert predict_query([1, 5], labels, 0, k=2, ties="label")[0].argmax() == 0


def test_tied_vote_at_equal_distance_goes_to_larger_class():
    assert predict_query([-1, 1, 9], [0, 1, 1], 0, k=2)[0].argmax() == 1


def test_distances_differing_by_rounding_error_tie():
    rows = [[0.1, 0.2, 0.3], [0.3, 0.2, 0.1], [9, 9, 9]]
    assert predict_query(rows, [0, 1, 2], [0, 0, 0], k=1, metric="manhattan")[0] == pytest.approx([0.5, 0.5, 0])


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev", "minkowski"])
def test_large_feature_offset_loses_no_precision(metric):
    probabilities, neighbors = predict_query([1e9, 1e9 + 3], [0, 1], 1e9 + 2, k=1, metric=metric)
    assert probabilities.tolist() == [0, 1]
    assert neighbors == [(1, 1.0, 1.0)]


def test_duplicate_rows_are_indexed_once():
    rows, labels = [1] * 5000 + [2], [0] * 5000 + [1]
    context = FitContext(make_numeric_training_set(rows, labels), 5)
    index = context.get_index(context.get_metric({"name": "euclidean"}, "none"))
    assert len(index.rows) == 2
    assert index.find_nearest(np.zeros((1, 1)), 5).counts.tolist() == [5000]
    probabilities, neighbors = predict_query(rows, labels, 2, k=5)
    assert probabilities == pytest.approx([0.8, 0.2])
    assert [neighbor.row for neighbor in neighbors] == [5000, *range(99)]


def test_queries_do_not_affect_scaling():
    predictor = Predictor.fit(make_method("knn", {"k": 1}), make_numeric_training_set([[0, 0], [1, 1]], [0, 1]), seed=0)
    assert predictor.predict_proba(np.array([[0.2, 1], [0.5, 100]]))[0].argmax() == 1


@pytest.mark.parametrize(
    ("weights", "query", "expected"),
    [("distance", 0, [4, 2, 1]), ("distance", 2, [0, 1, 0]), ("dudani", 0, [3, 2, 0]), ("uniform", 0, [1, 1, 1])],
)
def test_distance_weights_match_their_formulas(weights, query, expected):
    probabilities, _ = predict_query([1, 2, 4], [0, 1, 2], query, k=3, weights=weights)
    assert probabilities == pytest.approx(np.array(expected) / sum(expected))


@pytest.mark.parametrize("name", ["fused", "fused-radius"])
def test_duplicates_with_conflicting_labels_divide_their_multiplicity(name):
    for order in permutations(range(4)):
        rows, labels = np.array([[1, 1, 1, 8], [0, 1, 1, 2]])[:, order]
        assert predict_query(rows, labels, 1, name, k=2)[0] == pytest.approx([1 / 3, 2 / 3, 0])


def test_adaptive_ranks_zero_radius_rows_last():
    assert [neighbor.row for neighbor in predict_query([0, 0, 50], [0, 1, 2], 0, "adaptive", k=1)[1]] == [2]
    assert predict_query([0, 0, 50], [0, 1, 2], 0, "adaptive", k=2)[0] == pytest.approx([0.25, 0.25, 0.5])


@pytest.mark.parametrize("p", [0.1, 2])
def test_local_mean_at_query_has_zero_distance_despite_rounding(p):
    metric = {"name": "minkowski", "p": p}
    assert predict_query([0.1, 0.3, 0.21], [0, 0, 1], 0.2, "local-mean", k=2, metric=metric)[0] == pytest.approx(
        np.array([0.01, 0.1 / 1.5]) / (0.01 + 0.1 / 1.5)
    )


@pytest.mark.parametrize("kind", ["grid", "nominal", "mixed", "gaps", "duplicates", "many classes"])
@pytest.mark.parametrize("ties", ["nearest", "label"])
def test_local_mean_with_one_neighbor_equals_1nn_under_ties(kind, ties):
    problem = make_problem(kind, rows=80, queries=100)
    for metric in (name for name, metric_class in METRICS.items() if metric_class.has_coordinates):
        methods = [make_method(name, {"k": 1, "metric": metric, "ties": ties}) for name in ("local-mean", "knn")]
        local_mean, knn = evaluate_on_problem(methods, problem)
        np.testing.assert_array_equal(local_mean.predictions, knn.predictions, err_msg=metric)


@pytest.mark.parametrize("k", [1, 2, 3, 4, 5])
def test_local_mean_distance_under_ties_approximates_the_mean_over_row_orders(k):
    tied_rows = np.array([[5, 0], [-5, 0], [0, 5], [3, -4], [-3, -4]], dtype=float)
    ranks = np.arange(1, k + 1)
    expected = np.mean(
        [
            np.average(np.linalg.norm(np.cumsum(order, axis=0)[:k], axis=1) / ranks, weights=1 / ranks)
            for order in permutations(tied_rows)
        ]
    )
    probabilities, _ = predict_query([*tied_rows, [1, 0]], [0] * 5 + [1], [0, 0], "local-mean", k=k, scale="none")
    # Class 1 is at distance 1, and probabilities are inversely proportional to distance.
    assert probabilities[1] / probabilities[0] == pytest.approx(expected, rel=1e-9 if k == 1 else 0.06)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev", "cosine", "minkowski"])
def test_knn_equals_scikit_learn_where_no_distances_tie(metric, weights):
    problem = make_problem("real", rows=600, queries=204)
    queries = problem.queries[4:]
    for k in (1, 4, 30):
        neighbors = KNeighborsClassifier(k, weights=weights, metric=metric, p=3)
        reference = make_pipeline(MinMaxScaler(), neighbors).fit(problem.values, problem.labels)
        method = make_method("knn", {"k": k, "metric": metric, "scale": "minmax", "weights": weights, "ties": "label"})
        actual = Predictor.fit(method, make_training_set(problem), seed=0).predict_proba(queries)
        np.testing.assert_allclose(actual, reference.predict_proba(queries), atol=1e-9)
        assert (actual.argmax(axis=1) == reference.predict(queries)).all()


@pytest.mark.parametrize("k", [1, 2, 5, 12])
@pytest.mark.parametrize("name", ["fused", "fused-radius"])
def test_fusion_finds_an_optimal_assignment_of_rows_to_ranks(name, k):
    problem = make_problem("real", rows=50, queries=30)
    oracle = rules.Classifier(name, problem, {"name": "euclidean"}, k)
    predictor = Predictor.fit(make_method(name, {"k": k}), make_training_set(problem), seed=0)
    for query, neighbors in zip(problem.queries, get_explanations(predictor, problem.queries)[1], strict=True):
        metric_distances = np.array(oracle.metric.compute_distances(query))
        secondary_distances = np.array(
            oracle.density_metric.compute_distances(query) if name == "fused" else metric_distances / oracle.radii
        ).round(12)
        ranks = np.minimum(
            [
                np.lexsort(keys).argsort()
                for keys in ((secondary_distances, metric_distances), (metric_distances, secondary_distances))
            ],
            k,
        )
        union = np.flatnonzero(ranks.min(axis=0) < k)
        slots = np.minimum(np.arange(len(union)), k)
        displacements = np.abs(ranks[:, union, None] - slots)
        costs = 1e6 * displacements.sum(axis=0) + (displacements**2).sum(axis=0)
        is_neighbor = np.isin(union, [neighbor.row for neighbor in neighbors])
        assert is_neighbor.sum() == len(neighbors) == k
        constrained_costs = costs + 1e12 * (is_neighbor[:, None] != (slots < k))
        assert (
            constrained_costs[linear_sum_assignment(constrained_costs)].sum()
            == costs[linear_sum_assignment(costs)].sum()
        )
