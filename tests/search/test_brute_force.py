"""Test brute-force search with distances defined by a function."""

import numba
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from nnfuse.search import EMPTY_INDICES, DistanceSpec, Index, InvalidDistanceError, compute_pairwise_distances
from nnfuse.search.distance import ABSOLUTES


def compute_manhattan(a, b):
    """Return the Manhattan distance, in interpreted Python."""
    total = 0.0
    for j in range(len(a)):
        total += abs(a[j] - b[j])
    return total


@numba.njit
def compute_compiled_manhattan(a, b):
    """Return the Manhattan distance, in compiled code."""
    return np.abs(a - b).sum()


def to_sorted_lists(neighbors):
    """Return each query's sorted (point, count, distance) entries."""
    entries = list(zip(neighbors.points, neighbors.counts, neighbors.distances.round(9), strict=True))
    return [sorted(entries[start:end]) for start, end in zip(neighbors.starts, neighbors.ends, strict=True)]


@pytest.mark.parametrize("function", [compute_manhattan, compute_compiled_manhattan])
@pytest.mark.parametrize("seed", range(8))
def test_function_matches_equivalent_builtin_reduction(function, seed, monkeypatch):
    monkeypatch.setattr("nnfuse.search.index.BLOCK_PAIRS", 500)
    rng = np.random.default_rng(seed)
    rows, counts = rng.integers(0, 4, (90, 3)) * 0.1, rng.geometric(0.6, 90)
    divisors = [rng.integers(1, 3, 90) / 2] if seed & 1 else []
    excluded_points = rng.integers(-1, 90, 23) if seed & 2 else EMPTY_INDICES
    queries, k = (
        rows[excluded_points] if len(excluded_points) else rng.integers(0, 5, (23, 3)) * 0.1,
        [1, 6, 500][seed % 3],
    )
    builtin_index = Index(DistanceSpec(ABSOLUTES, 3, np.ones(3), np.ones(3)), rows, counts, *divisors)
    index = Index(DistanceSpec.from_function(function), rows, counts, *divisors)
    assert to_sorted_lists(index.find_nearest(queries, k, excluded_points)) == to_sorted_lists(
        builtin_index.find_nearest(queries, k, excluded_points)
    )
    np.testing.assert_allclose(
        compute_pairwise_distances(index.distance_spec, queries, rows), cdist(queries, rows, "cityblock")
    )


@pytest.mark.parametrize("value", [np.nan, -1e-3])
def test_invalid_distance_error_reports_rows(value):
    distance_spec, rows = DistanceSpec.from_function(lambda a, b: value if b[0] == 3 else 1.0), np.arange(5.0)[:, None]
    with pytest.raises(InvalidDistanceError, match=r"\[0\.\] and \[3\.\]"):
        Index(distance_spec, rows, np.ones(5, np.int64)).find_nearest(rows, 1)
    with pytest.raises(InvalidDistanceError, match=r"\[0\.\] and \[3\.\]"):
        compute_pairwise_distances(distance_spec, rows, rows)


def test_function_receives_readonly_rows():
    def mutate_arguments(a, b):
        b -= a
        return abs(b).sum()

    with pytest.raises(ValueError, match="read-only"):
        compute_pairwise_distances(DistanceSpec.from_function(mutate_arguments), np.eye(2), np.eye(2))
