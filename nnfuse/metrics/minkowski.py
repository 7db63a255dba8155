"""The Minkowski family, (Σ |x − y|^p)^(1/p) (Lin et al., Eq. 1), and the Mahalanobis distance.

Numeric features are scaled, and a nominal feature differs by 0 or 1.
"""

import math

import numpy as np

from nnfuse.array_types import CompactArray, Float64Array, Int64Array
from nnfuse.metrics.base import FittedMetric
from nnfuse.parameters import make_number_parameter
from nnfuse.search import DistanceSpec, Index, LazyCoordinates
from nnfuse.search.distance import ABSOLUTES, CUBES, MAXIMUM, POWERS, SQUARES

_SPECIALIZED_REDUCTIONS = {1.0: ABSOLUTES, 2.0: SQUARES, 3.0: CUBES}


def build_minkowski_distance_spec(width: int, p: float) -> DistanceSpec:
    """Return the unweighted Minkowski distance with exponent `p` over `width` numeric coordinates."""
    return DistanceSpec(_SPECIALIZED_REDUCTIONS.get(p, POWERS), width, np.ones(width), np.ones(width), power=p, root=p)


def build_minkowski_index(coordinates: Float64Array, counts: Int64Array, p: float) -> Index:
    """Build an exact index of a learned embedding, whose coordinates need no scaling or imputation.

    Parameters
    ----------
    coordinates : ndarray of shape (n_points, n_coordinates)
        The embedded points.
    counts : ndarray of shape (n_points,)
        The number of training rows that each point represents.
    p : float
        The Minkowski exponent.

    Returns
    -------
    Index
    """
    return Index(build_minkowski_distance_spec(coordinates.shape[1], p), coordinates, counts)


class Minkowski(FittedMetric):
    """The Minkowski distance with exponent `p`."""

    name = "minkowski"
    summary = "(Σ |x − y|^p)^(1/p)"
    parameter_specs = (make_number_parameter("p", 3, 0.1, 100, "the exponent"),)

    def fit(self, p: float) -> DistanceSpec:
        reduction = _SPECIALIZED_REDUCTIONS.get(p, POWERS)
        return self.build_distance_spec(reduction, self.feature_statistics.get_scaling(self.scale)[1], float(p))


class Euclidean(FittedMetric):
    """The Minkowski distance with p = 2."""

    name = "euclidean"
    summary = "√Σ (x − y)²"

    def fit(self) -> DistanceSpec:
        return self.build_distance_spec(SQUARES, self.feature_statistics.get_scaling(self.scale)[1], 2.0)

    def get_lazy_coordinates(self, compact_values: CompactArray) -> LazyCoordinates | None:
        return self.feature_statistics.get_lazy_coordinates(compact_values)


class NormalizedEuclidean(Euclidean):
    """The Euclidean distance divided by the square root of the number of selected features."""

    name = "normalized-euclidean"
    summary = "Euclidean / √features"

    def fit(self) -> DistanceSpec:
        return super().fit()._replace(factor=1 / math.sqrt(self.feature_statistics.width))


class Manhattan(FittedMetric):
    """The Minkowski distance with p = 1."""

    name = "manhattan"
    summary = "Σ |x − y|; also called cityblock"

    def fit(self) -> DistanceSpec:
        return self.build_distance_spec(ABSOLUTES, self.feature_statistics.get_scaling(self.scale)[1], 1.0)


class Chebyshev(FittedMetric):
    """The largest absolute difference over the features."""

    name = "chebyshev"
    summary = "max |x − y|"

    def fit(self) -> DistanceSpec:
        return self.build_distance_spec(MAXIMUM, self.feature_statistics.get_scaling(self.scale)[1], 1.0)


class Mahalanobis(FittedMetric):
    """The Euclidean distance after whitening with the Ledoit-Wolf covariance. A nominal mismatch adds 1."""

    name = "mahalanobis"
    summary = "Euclidean after whitening with a shrunk covariance"
    needs_only_ranges = False

    def fit(self) -> DistanceSpec:
        statistics = self.feature_statistics
        numeric_values = statistics.impute_missing(statistics.training_values)[:, : statistics.numeric_count]
        self._scaling = numeric_values.mean(axis=0), statistics.get_scaling(self.scale)[1]
        self._whitening = Whitening((numeric_values - self._scaling[0]) / self._scaling[1])
        # A matrix product may round equal rows differently.
        return self.build_distance_spec(SQUARES, np.ones(statistics.numeric_count), 2.0)._replace(floor=1e-22)

    def transform_prepared(self, prepared: Float64Array) -> Float64Array:
        rows = self.scale_numeric(prepared, self._scaling)
        rows[:, : self.feature_statistics.numeric_count] = self._whitening.transform(
            rows[:, : self.feature_statistics.numeric_count]
        )
        return rows


class Whitening:
    """ZCA whitening with a Ledoit-Wolf covariance, stored in at most min(n_rows, n_features) eigenvectors.

    The transform is symmetric, so each coordinate stays as close to its feature as whitening allows.

    Parameters
    ----------
    centered : ndarray of shape (n_rows, n_features)
        Rows with zero mean.
    min_shrinkage : float
        The lower bound on the shrinkage toward a multiple of the identity.
    """

    def __init__(self, centered: Float64Array, min_shrinkage: float = 1e-10) -> None:
        row_count, width = centered.shape
        self._magnitude = float(np.abs(centered).max(initial=0.0)) or 1.0
        centered = centered / self._magnitude
        if row_count >= width:
            variances, self._axes = np.linalg.eigh(centered.T @ centered / row_count)
        else:
            variances, gram_vectors = np.linalg.eigh(centered @ centered.T / row_count)
            self._axes = centered.T @ (gram_vectors / np.sqrt(row_count * np.maximum(variances, 1e-14)))
        variances = np.maximum(variances, 0)
        mean_variance = variances.sum() / max(width, 1) or 1.0
        dispersion = (variances**2).sum() - width * mean_variance**2
        estimation_error = ((np.einsum("ij,ij->i", centered, centered) ** 2).mean() - (variances**2).sum()) / row_count
        shrinkage = max(min_shrinkage, min(estimation_error / dispersion, 1.0) if dispersion > 0 else 1.0)
        self._null_space_gain = 0.0 if row_count >= width else (shrinkage * mean_variance) ** -0.5
        self._gains = ((1 - shrinkage) * variances + shrinkage * mean_variance) ** -0.5 - self._null_space_gain

    def transform(self, rows: Float64Array) -> Float64Array:
        """Whiten `rows` of shape (n_rows, n_features), without centering them."""
        whitened: Float64Array = (
            (rows @ self._axes * self._gains) @ self._axes.T + self._null_space_gain * rows
        ) / self._magnitude
        return whitened
