"""Angular distances: cosine and Pearson correlation."""

import numpy as np

from nnfuse.array_types import CompactArray, Float64Array
from nnfuse.data.table import TrainingSet
from nnfuse.metrics.base import FittedMetric, count_categories, estimate_coordinate_bytes
from nnfuse.search import DistanceSpec, LazyCoordinates
from nnfuse.search.distance import SQUARES

_CONSTANT_ROW_TOLERANCE = 1e-12
"""A row whose values differ by less than this fraction of their magnitude is constant up to rounding."""


class Cosine(FittedMetric):
    """Cosine distance 1 − cos, computed as ½‖x̂ − ŷ‖² to keep small angles accurate.

    Nominal features are one-hot encoded, with an extra coordinate for unseen categories. A zero row is mapped to a
    dedicated last axis, so its distance is 0 to another zero row and 1 to any other row.
    """

    name = "cosine"
    summary = "1 − cos of the angle between scaled rows"
    depends_on_origin = True

    @classmethod
    def estimate_bytes(cls, training: TrainingSet) -> int:
        return estimate_coordinate_bytes(training, count_categories(training))

    def fit(self) -> DistanceSpec:
        self._offsets, divisors = self.feature_statistics.get_scaling(self.scale)
        self._multipliers = 1 / divisors
        # A row at the mean is a zero vector, regardless of rounding in the mean.
        self._zero_tolerance = 1e-12 if self.scale == "standard" else 0.0
        self.source_features = self.feature_statistics.get_encoded_sources(marks_unseen=True)
        width = len(self.source_features) + 1
        return DistanceSpec(SQUARES, width, np.ones(width), np.ones(width), 2.0, 1.0, 0.5, floor=1e-28)

    def transform_prepared(self, prepared: Float64Array) -> Float64Array:
        if not self.feature_statistics.categories:
            return (
                LazyCoordinates.from_values(prepared)
                .to_unit_vectors(self._offsets, self._multipliers, self._zero_tolerance)
                .dense
            )
        encoded = self.feature_statistics.encode_imputed(prepared, self.scale, marks_unseen=True)
        ones = np.ones(len(self.source_features))
        return LazyCoordinates.from_values(encoded).to_unit_vectors(0 * ones, ones, self._zero_tolerance).dense

    def get_lazy_coordinates(self, compact_values: CompactArray) -> LazyCoordinates | None:
        rows = (
            None if self.feature_statistics.categories else self.feature_statistics.get_lazy_coordinates(compact_values)
        )
        return None if rows is None else rows.to_unit_vectors(self._offsets, self._multipliers, self._zero_tolerance)

    def get_weighted_distance_spec(self, weights: Float64Array) -> DistanceSpec:
        return self.distance_spec

    def get_weighted_coordinates(self, rows: Float64Array, weights: Float64Array) -> Float64Array:
        width = len(self.source_features)
        return (
            LazyCoordinates.from_values(rows, np.arange(width))
            .to_unit_vectors(np.zeros(width), weights[self.source_features])
            .dense
        )

    def get_weighted_coordinate_sets(self, rows: Float64Array, weights: Float64Array) -> Float64Array:
        width = len(self.source_features)
        scaled = (rows[:, :width] * weights.take(self.source_features, axis=1)[:, None]).reshape(-1, width)
        unit_vectors = LazyCoordinates.from_values(scaled).to_unit_vectors(np.zeros(width), np.ones(width))
        return unit_vectors.dense.reshape(len(weights), len(rows), -1)

    def compute_diameter(self, rows: Float64Array) -> float:
        return min(super().compute_diameter(rows), 2.0 if rows.min() < 0 else 1.0)


class Correlation(FittedMetric):
    """Correlation distance 1 − r (Pearson): the cosine distance ½‖x̂ − ŷ‖² of rows centered on their means.

    Nominal features are one-hot encoded. A constant row, whose r is undefined, is mapped to a dedicated last axis,
    so its distance is 0 to another constant row and 1 to any other row.
    """

    name = "correlation"
    summary = "1 − Pearson's r between scaled rows"
    depends_on_origin = True
    depends_on_categories = True

    @classmethod
    def estimate_bytes(cls, training: TrainingSet) -> int:
        return estimate_coordinate_bytes(training, count_categories(training))

    def fit(self) -> DistanceSpec:
        self.source_features = self.feature_statistics.get_encoded_sources()
        width = len(self.source_features) + 1
        return DistanceSpec(SQUARES, width, np.ones(width), np.ones(width), 2.0, 1.0, 0.5, floor=1e-24)

    def transform_prepared(self, prepared: Float64Array) -> Float64Array:
        rows = self.feature_statistics.encode_imputed(prepared, self.scale)
        if self.scale == "standard":  # remove the rounding error of a value at the mean
            rows[np.abs(rows) < _CONSTANT_ROW_TOLERANCE] = 0
        return _to_centered_unit_vectors(rows, np.ones(len(self.source_features)))

    def get_weighted_distance_spec(self, weights: Float64Array) -> DistanceSpec:
        return self.distance_spec

    def get_weighted_coordinates(self, rows: Float64Array, weights: Float64Array) -> Float64Array:
        """Compute coordinates for the weighted r, in which a feature of weight 0 does not affect the row mean."""
        return _to_centered_unit_vectors(rows[:, :-1], weights[self.source_features])

    def compute_diameter(self, rows: Float64Array) -> float:
        return 2.0


def _to_centered_unit_vectors(rows: Float64Array, weights: Float64Array) -> Float64Array:
    """Center and normalize each row under `weights`, appending an indicator column for constant rows."""
    directions, normalized_weights = np.zeros((len(rows), len(weights) + 1)), weights**2 / ((weights**2).sum() or 1)
    centered = np.multiply(rows, weights > 0, out=directions[:, :-1])
    magnitudes = np.maximum(centered.max(axis=1), -centered.min(axis=1))
    centered /= np.where(magnitudes > 0, magnitudes, 1)[:, None]  # prevents overflow in the squares
    centered -= np.einsum("ij,j->i", centered, normalized_weights)[:, None]
    centered *= np.sqrt(normalized_weights)
    norms = np.sqrt(np.einsum("ij,ij->i", centered, centered))
    centered /= np.where(norms < _CONSTANT_ROW_TOLERANCE, np.inf, norms)[:, None]
    directions[:, -1] = norms < _CONSTANT_ROW_TOLERANCE
    return directions
