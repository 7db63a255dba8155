"""Distances built from one term per feature: Bray-Curtis, Canberra, chi-square, Lorentzian and Hassanat."""

import math

import numpy as np

from nnfuse.array_types import Float64Array
from nnfuse.metrics.base import FittedMetric, PairwiseMetric
from nnfuse.search import DistanceSpec
from nnfuse.search.distance import HASSANAT


class BrayCurtis(PairwiseMetric):
    """Σ |x − y| / Σ |x + y|, which is in [0, 1] for non-negative values and 0 between two zero rows.

    It is capped at 10⁶, since the distance between opposite rows would be infinite up to rounding.
    """

    name = "bray-curtis"
    summary = "Σ |x − y| / Σ |x + y|"
    depends_on_origin = True

    @staticmethod
    def compute_distance(a: Float64Array, b: Float64Array) -> float:
        difference_sum = magnitude_sum = 0.0
        for j in range(len(a)):
            difference_sum += abs(a[j] - b[j])
            magnitude_sum += abs(a[j] + b[j])
        return min(difference_sum / magnitude_sum, 1e6) if magnitude_sum > 0 else 1e6 if difference_sum > 0 else 0.0


class Canberra(PairwiseMetric):
    """Σ |x − y| / (|x| + |y|), with 0/0 = 0. A term is 1 for opposite signs, or if exactly one value is 0."""

    name = "canberra"
    summary = "Σ |x − y| / (|x| + |y|)"
    depends_on_origin = True

    @staticmethod
    def compute_distance(a: Float64Array, b: Float64Array) -> float:
        total = 0.0
        for j in range(len(a)):
            magnitude = abs(a[j]) + abs(b[j])
            total += abs(a[j] - b[j]) / (magnitude if magnitude > 0 else 1.0)
        return total


class ChiSquare(PairwiseMetric):
    """Σ (x − y)² / (|x| + |y|), with 0/0 = 0.

    For counts and histograms this is the usual (x − y)² / (x + y). The absolute values keep it non-negative
    otherwise.
    """

    name = "chi-square"
    summary = "Σ (x − y)² / (|x| + |y|)"
    depends_on_origin = True

    @staticmethod
    def compute_distance(a: Float64Array, b: Float64Array) -> float:
        total = 0.0
        for j in range(len(a)):
            difference, magnitude = a[j] - b[j], abs(a[j]) + abs(b[j])
            total += difference * (difference / (magnitude if magnitude > 0 else 1.0))
        return total


class Lorentzian(PairwiseMetric):
    """Σ ln(1 + |x − y|), which approximates Manhattan for small differences and damps large ones."""

    name = "lorentzian"
    summary = "Σ ln(1 + |x − y|)"

    @staticmethod
    def compute_distance(a: Float64Array, b: Float64Array) -> float:
        # Accumulate Π (1 + difference) − 1, which is accurate for small differences and needs one logarithm.
        # The product is flushed to `total` before it can overflow.
        total = product = 0.0
        for j in range(len(a)):
            difference = abs(a[j] - b[j])
            if product + difference > 1e150:
                total, product = total + math.log1p(product) + math.log1p(difference), 0.0
            else:
                product = product * (1 + difference) + difference
        return total + math.log1p(product)


class Hassanat(FittedMetric):
    """Σ |x − y| / (1 + max(x, y) + max(0, −min(x, y))) over scaled features; a nominal mismatch adds 1."""

    name = "hassanat"
    summary = "a sum of terms bounded by 1; robust to outliers"

    def fit(self) -> DistanceSpec:
        self._scaling = self.feature_statistics.get_scaling(self.scale)
        return self.build_distance_spec(HASSANAT, np.ones(self.feature_statistics.numeric_count), 1.0)

    def transform_prepared(self, prepared: Float64Array) -> Float64Array:
        return self.scale_numeric(prepared, self._scaling)
