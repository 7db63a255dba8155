"""Test that aggregating large ties gives the same results as listing them, with short neighbour lists."""

import numpy as np
import pytest

from nnfuse.data.targets import ClassificationTarget
from nnfuse.engine import Predictor, TrainingSet
from nnfuse.methods import make_method
from nnfuse.search import EMPTY_INDICES, Index, aggregate_ties
from tests.oracles import brute_force
from tests.search.test_index import make_distance_spec


@pytest.fixture(autouse=True)
def enable_aggregation_for_small_data(monkeypatch):
    """Remove the size threshold of tie aggregation."""
    monkeypatch.setitem(aggregate_ties.__globals__, "MIN_AGGREGATION_POINTS", 0)


def count_by_tag_and_distance(tags, counts, distances):
    """Return the non-zero row count of each (tag, distance) pair."""
    totals = {}
    for key, count in zip(zip(tags.tolist(), distances.round(9).tolist(), strict=True), counts, strict=True):
        totals[key] = totals.get(key, 0) + count
    return {key: count for key, count in totals.items() if count}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("reduction", [1, 2, "largest", "gapped", "gower"])
def test_aggregated_ties_match_oracle(reduction, seed):
    rng, row_count = np.random.default_rng(seed), 1000
    numeric, k = seed % 2, int(rng.choice([1, 5, 30, 2000]))
    skewed = np.where(rng.random(row_count + 30) < 0.15, 0, rng.integers(0, 5000, row_count + 30))
    columns = [rng.integers(0, 3, row_count + 30) / 2, rng.integers(0, 1500, row_count + 30), skewed]
    values = np.column_stack(columns[1 - numeric :]).astype(float)
    values[:100, numeric:] = values[row_count : row_count + 3, numeric:] = 7  # a large cluster with identical codes
    values[-3:, 0] += 1.0  # beyond the range of the rows
    if reduction in ("gapped", "gower"):
        values[rng.random(values.shape) < 0.03] = np.nan
    rows, weights = values[:row_count], np.ones(values.shape[1])
    counts, tags = rng.geometric(0.7, row_count), rng.integers(0, 3, row_count)
    divisors = [rng.integers(1, 3, row_count) / 2] if seed > 3 else []
    excluded_points = rng.integers(-1, row_count, 30) if seed & 2 else EMPTY_INDICES
    queries = rows[excluded_points] if len(excluded_points) else values[row_count:]
    index = Index(make_distance_spec(reduction, numeric, weights), rows, counts, *divisors)
    aggregated_index = aggregate_ties(index, tags)
    neighbors = aggregated_index.find_nearest(queries, k, excluded_points)
    assert aggregated_index is not index
    for query, entries in enumerate(map(slice, neighbors.starts, neighbors.ends)):
        expected = brute_force.compute_distances(reduction, queries[query], rows, numeric, weights) / np.prod(
            divisors, axis=0
        )
        remaining_counts = counts - (np.arange(row_count) == (excluded_points[query] if len(excluded_points) else -1))
        is_neighbor = expected <= brute_force.compute_kth_distance(expected, remaining_counts, k) * (1 + 1e-9)
        listed = count_by_tag_and_distance(
            tags[neighbors.points[entries]], neighbors.counts[entries], neighbors.distances[entries]
        )
        assert listed == count_by_tag_and_distance(
            tags[is_neighbor], remaining_counts[is_neighbor], expected[is_neighbor]
        )
        assert (np.diff(neighbors.distances[entries]) >= 0).all()


def make_large_tie_case(name, row_count):
    """Return the values, nominal flag and classifier parameters of a named case with large ties."""
    rng = np.random.default_rng(0)
    if name == "many categories":
        return rng.integers(0, row_count // 2, (row_count, 2)).astype(float), True, {}
    if name == "chebyshev on categories":
        return rng.integers(0, 4, (row_count, 12)).astype(float), True, {"metric": "chebyshev"}
    values = rng.normal(size=(row_count, 5))
    values[3] = 999999
    return values, False, {"metric": name.split()[0]} if name.endswith("on numbers") else {}


CASES = [
    *[
        (classifier, name)
        for classifier in ("knn", "adaptive", "fuzzy-rough")
        for name in ("many categories", "chebyshev on categories", "hamming on numbers")
    ],
    ("knn", "vdm on numbers"),
    ("knn", "jaccard on numbers"),
    ("fused", "one outlier"),
]


@pytest.mark.parametrize(("classifier", "case"), CASES)
def test_large_ties_are_listed_only_for_explanations(classifier, case, monkeypatch):
    values, is_nominal, parameters = make_large_tie_case(case, 1540)
    labels = np.random.default_rng(1).integers(0, 3, 1500)
    training = TrainingSet(values[:1500], np.full(values.shape[1], is_nominal), ClassificationTarget(labels, 3))
    method, search, entries = make_method(classifier, {"k": 9, **parameters}), Index.find_nearest, []

    def record_list_length(index, queries, *arguments):
        neighbors = search(index, queries, *arguments)
        entries.append(len(neighbors.points) / len(queries))
        return neighbors

    monkeypatch.setattr(Index, "find_nearest", record_list_length)
    predictor = Predictor.fit(method, training, seed=0)
    probabilities = predictor.predict_proba(values[1500:])
    assert max(entries) < 30
    explanation = predictor.explain_predictions(values[1500:], 1500)[1]

    monkeypatch.setitem(aggregate_ties.__globals__, "MIN_AGGREGATION_POINTS", 10**9)
    monkeypatch.setattr("nnfuse.search.ties.MIN_CLUSTER_SIZE", 10**9)
    expected, listed = Predictor.fit(method, training, seed=0).explain_predictions(values[1500:], 1500)
    assert max(entries) > 100
    np.testing.assert_allclose(probabilities, expected, atol=1e-11)
    assert (np.sort(explanation.rows) == np.sort(listed.rows)).all()
