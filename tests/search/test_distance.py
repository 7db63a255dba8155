"""Test the validation of distance specifications and the declared traits of each reduction."""

import numpy as np
import pytest

from nnfuse.exceptions import InputError
from nnfuse.metrics import FeatureStatistics
from nnfuse.search import DistanceSpec, Index, compute_pairwise_distances
from nnfuse.search.distance import REDUCTION_TRAITS, SQUARES

ROWS = np.random.default_rng(0).random((300, 4))
DISTANCE_SPEC = DistanceSpec(SQUARES, 4, np.ones(4), np.ones(4), 2.0, 2.0)
UNIT_COUNTS = np.ones(300, np.int64)


@pytest.mark.parametrize("width", [3, 5])
def test_mismatched_column_count_is_rejected(width):
    mismatched_rows = np.zeros((300, width))
    with pytest.raises(ValueError, match="Invalid search"):
        Index(DISTANCE_SPEC, ROWS, UNIT_COUNTS).find_nearest(mismatched_rows, 1)
    with pytest.raises(ValueError, match="column count"):
        Index(DISTANCE_SPEC, mismatched_rows, UNIT_COUNTS)
    with pytest.raises(ValueError, match="column count"):
        compute_pairwise_distances(DISTANCE_SPEC, mismatched_rows, mismatched_rows)
    with pytest.raises(InputError, match="training had 4"):
        FeatureStatistics(ROWS, np.zeros(4, bool)).select_features(mismatched_rows)


@pytest.mark.parametrize("kind", [-1, len(REDUCTION_TRAITS)])
def test_unknown_reduction_kind_is_rejected(kind):
    with pytest.raises(ValueError, match="kind is unknown"):
        Index(DISTANCE_SPEC._replace(kind=kind), ROWS, UNIT_COUNTS)
    with pytest.raises(ValueError, match="kind is unknown"):
        compute_pairwise_distances(DISTANCE_SPEC._replace(kind=kind), ROWS, ROWS)


@pytest.mark.parametrize("kind", range(len(REDUCTION_TRAITS)))
def test_reduction_satisfies_declared_traits(kind):
    traits, rows = REDUCTION_TRAITS[kind], 6 * ROWS[:40] - 3

    def compute_totals(queries, rows, power=1.0):
        return compute_pairwise_distances(DistanceSpec(kind, 4, np.ones(4), np.ones(4), power), queries, rows)

    baseline = compute_totals(rows, rows)
    if traits.is_shift_invariant:
        np.testing.assert_allclose(compute_totals(rows + 7, rows + 7), baseline)
    if traits.is_homogeneous:
        assert any(np.allclose(compute_totals(2 * rows, 2 * rows), 2**power * baseline) for power in (1, 2, 3))
    if traits.is_monotonic:
        assert (compute_totals(rows[:1], rows[0] + 1.5 * (rows - rows[0])) >= baseline[0]).all()
    if traits.is_euclidean:
        np.testing.assert_allclose(baseline, ((rows[:, None] - rows) ** 2).sum(axis=2))
    if traits.is_maximum:
        np.testing.assert_allclose(baseline, abs(rows[:, None] - rows).max(axis=2))
