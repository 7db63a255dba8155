"""The two steps of every centroid method, vectorized over centroid sets: assigning rows, and computing centers."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from nnfuse.array_types import Float64Array, Int64Array
from nnfuse.clustering.encoding import CentroidEncoding
from nnfuse.clustering.kernels import accumulate_means, assign_tiles, select_medians_and_modes
from nnfuse.search import merge_duplicates
from nnfuse.search.distance import ABSOLUTES, GOWER, REDUCTION_TRAITS

_TILE_ELEMENTS = 2560
"""The number of coordinates in a tile of rows: 20 KiB, which fits in the L1 cache."""


class Assignment(NamedTuple):
    """The nearest centroid of each row in each centroid set.

    Attributes
    ----------
    clusters : ndarray of shape (n_sets, n_rows)
        Centroid indices.
    totals : ndarray of shape (n_sets, n_rows)
        Reduction totals, which `ClusterSpace.to_distances` converts.
    """

    clusters: Int64Array
    totals: Float64Array


class ClusterSpace:
    """Weighted rows, prepared for repeated assignment to centroids.

    Parameters
    ----------
    encoding : CentroidEncoding
        The representation of centroids, with the metric.
    values : ndarray of shape (n_rows, n_features)
        The feature values. All methods but `assign_rows` and `to_distances` require training rows.
    weights : ndarray of shape (n_rows,), optional
        The number of rows that each represents. Default: 1.
    reference : ndarray of shape (n_reference, n_coordinates), optional
        The coordinates from which the origin and the unit of the computation are derived. Default: those of `values`.
        Queries need the training coordinates, since one distant query would reduce the precision of all others.

    Attributes
    ----------
    coordinates : ndarray of shape (n_rows, n_coordinates)
        The rows as `encoding.distance_spec` expects them.
    scales : ndarray of shape (n_coordinates,)
        The multiplier of each coordinate's differences in a reduction total.
    """

    def __init__(
        self,
        encoding: CentroidEncoding,
        values: Float64Array,
        weights: Float64Array | None = None,
        reference: Float64Array | None = None,
    ) -> None:
        self.encoding, self.values = encoding, values
        self.weights = np.ones(len(values)) if weights is None else weights
        self.coordinates = encoding.transform_values(values)
        spec, traits = encoding.distance_spec, REDUCTION_TRAITS[encoding.distance_spec.kind]
        is_numeric = np.arange(len(spec.weights)) < spec.numeric_count
        reference = self.coordinates if reference is None else reference
        low, high = (np.nan_to_num(function.reduce(reference)) for function in (np.fmin, np.fmax))
        # Centering and a common unit keep the totals within the range of float64 for any magnitude of the values.
        unit = float(((high - low) * spec.weights).max()) if traits.is_norm and is_numeric.all() else 1.0
        unit = unit or 1.0
        self._offsets = np.where(is_numeric & traits.is_shift_invariant, low, 0.0)
        self.scales = np.where(is_numeric, spec.weights / unit, 1.0)
        self._factor = spec.factor * unit ** (spec.power / spec.root)
        self._present_weights = ~np.isnan(self.coordinates) @ spec.costs if traits.is_mean else None
        tile_count = -(-len(values) // max(64, _TILE_ELEMENTS // len(self.scales)))
        tile_size = -(-len(values) // (16 * tile_count)) * 16  # the vectorized loops take 16 rows per iteration
        padded = np.zeros((tile_count * tile_size, len(self.scales)))
        padded[: len(values)] = self._scale_coordinates(self.coordinates)
        self._tiles = padded.reshape(tile_count, tile_size, -1).transpose(0, 2, 1).copy()

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def rows(self) -> Float64Array:
        """The encoded rows, of shape (n_rows, n_columns)."""
        return np.require(self.encoding.encode_values(self.values), np.float64, ["C", "W"])

    @cached_property
    def bounds(self) -> tuple[Float64Array, Float64Array]:
        """The lower and upper bounds of an encoded centroid, each of shape (n_columns,)."""
        # Give every category an interval of equal width; otherwise no step could flip a binary feature.
        margins = np.where(np.arange(self.rows.shape[1]) < self.encoding.continuous_count, 0, 0.499)
        return self.rows.min(axis=0) - margins, self.rows.max(axis=0) + margins

    @cached_property
    def continuous_scales(self) -> Float64Array:
        """Multipliers that make the continuous columns' differences comparable, of shape (n_continuous,)."""
        spans = self.bounds[1] - self.bounds[0]
        scales = self.scales if self.encoding.has_linear_coordinates else 1 / np.where(spans > 1e-300, spans, 1.0)
        return scales[: self.encoding.continuous_count]

    @cached_property
    def _sorted_columns(self) -> tuple[Int64Array, Float64Array]:
        """The sort order and the sorted values of the columns whose center is a median or a mode."""
        uses_medians = self.encoding.distance_spec.kind in (ABSOLUTES, GOWER)
        columns = np.ascontiguousarray(self.rows[:, 0 if uses_medians else self.encoding.continuous_count :].T)
        return np.argsort(columns), np.sort(columns)

    def _scale_coordinates(self, coordinates: Float64Array) -> Float64Array:
        """Center and weight coordinates for the kernel."""
        scaled = coordinates - self._offsets
        scaled *= self.scales
        return scaled

    def assign_rows(self, centroid_sets: Float64Array) -> Assignment:
        """Find each row's nearest centroid. The lowest index wins a tie.

        Parameters
        ----------
        centroid_sets : ndarray of shape (n_sets, k, n_columns)
            Encoded centroids.

        Returns
        -------
        Assignment
            One assignment per set.
        """
        spec = self.encoding.distance_spec
        coordinates = self.encoding.transform_centroids(centroid_sets.reshape(-1, centroid_sets.shape[2]))
        scaled_sets = np.ascontiguousarray(self._scale_coordinates(coordinates)).reshape(*centroid_sets.shape[:2], -1)
        set_count, (tile_count, _, tile_size) = len(scaled_sets), self._tiles.shape
        shape = (set_count, tile_count, tile_size)
        clusters, totals = np.empty(shape, np.int64), np.empty(shape)

        arrays = (spec.costs, self._tiles, scaled_sets, clusters, totals, np.empty(tile_size))
        assign_tiles(spec.kind, float(spec.power), spec.numeric_count, *arrays)
        return Assignment(
            clusters.reshape(set_count, -1)[:, : len(self)], totals.reshape(set_count, -1)[:, : len(self)]
        )

    def to_distances(self, totals: Float64Array, exponent: int = 1) -> Float64Array:
        """Convert reduction totals of shape (n_sets, n_rows) to distances raised to `exponent`."""
        if self._present_weights is not None:
            totals = np.divide(
                totals, self._present_weights, out=np.ones(totals.shape), where=self._present_weights > 0
            )
        distances: Float64Array = totals ** (exponent / self.encoding.distance_spec.root)
        # A square can leave the range of float64. Saturating its constant factor preserves the order of solutions.
        distances *= self._factor if exponent == 1 else min(max(self._factor, 1e-145), 1e145) ** exponent
        return distances

    def compute_centers(self, clusters: Int64Array, k: int) -> tuple[Float64Array, Float64Array]:
        """Compute cluster centers: modes of categories, and means of numbers, or medians under an L1 distance.

        Parameters
        ----------
        clusters : ndarray of shape (n_sets, n_rows)
            Cluster indices below `k`, or -1 for a row in no cluster.
        k : int
            The number of clusters.

        Returns
        -------
        centers : ndarray of shape (n_sets, k, n_columns)
            Encoded centroids; zeros for an empty cluster.
        sizes : ndarray of shape (n_sets, k)
            The total weight of each cluster.
        """
        clusters, (sorted_rows, sorted_values) = np.ascontiguousarray(clusters), self._sorted_columns
        centers, sizes = np.zeros((len(clusters), k, self.rows.shape[1])), np.zeros((len(clusters), k))
        mean_count = self.rows.shape[1] - len(sorted_rows)
        accumulate_means(self.rows, self.weights, clusters, mean_count, centers, sizes)
        if len(sorted_rows):
            median_count = self.encoding.continuous_count - mean_count
            select_medians_and_modes(
                sorted_rows, sorted_values, self.weights, clusters, median_count, sizes, centers, np.zeros((k, 3))
            )
        return centers, sizes

    def merge_duplicates(self) -> "ClusterSpace":
        """Merge equal rows into one weighted row, so that Hartigan's method can transfer them together."""
        unique_rows = merge_duplicates(self.values, np.zeros(len(self), np.int64))
        if len(unique_rows.first_rows) == len(self):
            return self
        weights = np.bincount(unique_rows.inverse, self.weights).astype(np.float64)
        return ClusterSpace(self.encoding, self.values[unique_rows.first_rows], weights)

    def select_sample(self, size: int, favors_outliers: bool, generator: np.random.Generator) -> "ClusterSpace":
        """Sample rows, with weights that make sums over the sample estimate sums over all rows.

        Parameters
        ----------
        size : int
            The number of draws. If there are no more rows than this, the result is `self`.
        favors_outliers : bool
            Whether half of the draws are proportional to the squared distance from the center (a lightweight coreset).
            A uniform sample misses the few distant rows that can dominate a sum of squares.
        generator : numpy.random.Generator
            The source of the draws.

        Returns
        -------
        ClusterSpace
            At most `size` rows.
        """
        if len(self) <= size:
            return self
        if not favors_outliers:
            return ClusterSpace(self.encoding, self.values[generator.choice(len(self), size, replace=False)])
        totals = self.assign_rows(self.compute_centers(np.zeros((1, len(self)), np.int64), 1)[0]).totals[0]
        importances = totals + (totals.mean() or 1.0)
        expected_counts = size * importances / importances.sum()
        # Systematic sampling in random order includes each row with probability min(1, expected count).
        order = generator.permutation(len(self))
        rows = order[np.diff(np.floor(expected_counts[order].cumsum() + generator.random()), prepend=0) > 0]
        return ClusterSpace(self.encoding, self.values[rows], 1 / np.minimum(expected_counts[rows], 1))
