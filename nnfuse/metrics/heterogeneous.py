"""Distances for mixed numeric and nominal features: Gower, HEOM and the value difference metrics.

HVDM and IVDM follow Wilson and Martinez (1997), and represent a value by its class probabilities.
"""

from collections.abc import Callable

import numpy as np

from nnfuse.array_types import Float64Array, Int64Array
from nnfuse.data.table import TrainingSet
from nnfuse.jit import compact_kernel, kernel
from nnfuse.metrics.base import FittedMetric, count_categories, estimate_coordinate_bytes
from nnfuse.parameters import make_number_parameter
from nnfuse.search import TIE_TOLERANCE, DistanceSpec
from nnfuse.search.distance import GOWER, SQUARES, SQUARES_WITH_MISSING


class Gower(FittedMetric):
    """The mean of |x − y| / range (0 or 1 if nominal) over the features present in both rows; 1 if there are none."""

    name = "gower"
    summary = "mean range-scaled difference over the features both rows have"
    imputes_missing = False
    uses_scale = False

    def fit(self) -> DistanceSpec:
        return self.build_distance_spec(GOWER, self.feature_statistics.maximum - self.feature_statistics.minimum, 1.0)

    def compute_diameter(self, rows: Float64Array) -> float:
        return 1.0


class Heom(FittedMetric):
    """√Σ d², where d is |x − y| / range, 0 or 1 if nominal, and 1 if either value is missing (Lin et al., Eq. 2)."""

    name = "heom"
    summary = "Euclidean over ranges; 1 for a mismatch or a missing value"
    imputes_missing = False
    uses_scale = False

    def fit(self) -> DistanceSpec:
        return self.build_distance_spec(
            SQUARES_WITH_MISSING, self.feature_statistics.maximum - self.feature_statistics.minimum, 2.0
        )


WIDTH = make_number_parameter("width", 0.1, 0, 1, "neighbourhood radius, as a fraction of a feature's range")


class Vdm(FittedMetric):
    """Σ (P(x) − P(y))² (Lin et al., Eq. 3-4). Equally frequent values are at distance 0.

    P is the fraction of training rows within `width` × range of the value, inclusive, or equal to it if nominal.
    """

    name = "vdm"
    summary = "Σ (P(x) − P(y))², P the fraction of training rows near a value"
    parameter_specs = (WIDTH,)
    uses_scale = False
    needs_only_ranges = False

    def fit(self, width: float) -> DistanceSpec:
        statistics = self.feature_statistics
        self._sorted_values = statistics.impute_missing(statistics.training_values).T.copy()
        self._sorted_values.sort()
        self._radii = np.zeros(statistics.width)
        self._radii[: statistics.numeric_count] = (width + TIE_TOLERANCE) * (statistics.maximum - statistics.minimum)
        weights = np.full(statistics.width, 1 / len(statistics.training_values))
        return DistanceSpec(SQUARES, statistics.width, weights, np.ones(statistics.width), 2.0, 1.0)

    def transform_prepared(self, prepared: Float64Array) -> Float64Array:
        return _count_within_radius(self._sorted_values, self._radii, prepared)


@compact_kernel
def _count_within_radius(sorted_values: Float64Array, radii: Float64Array, rows: Float64Array) -> Float64Array:
    """Count the training values within each feature's radius of each element of `rows`.

    `sorted_values` has shape (n_features, n_training_rows). Branchless binary searches are interleaved 64 at a time,
    so that their memory latencies overlap.
    """
    counts = np.empty(rows.shape)
    lower_bounds, upper_bounds = np.empty(64), np.empty(64)
    below, within = np.empty(64, np.uint64), np.empty(64, np.uint64)
    for j in range(rows.shape[1]):
        column = sorted_values[j]
        for start in range(0, len(rows), 64):
            size = min(64, len(rows) - start)
            for i in range(size):
                lower_bounds[i], upper_bounds[i] = rows[start + i, j] - radii[j], rows[start + i, j] + radii[j]
                below[i] = within[i] = 0
            remaining = len(column)
            while remaining > 0:
                half = np.uint64((remaining + 1) // 2)
                last = half - np.uint64(1)
                for i in range(size):
                    below[i] += half * np.uint64(column[below[i] + last] < lower_bounds[i])
                    within[i] += half * np.uint64(column[within[i] + last] <= upper_bounds[i])
                remaining //= 2
            for i in range(size):
                counts[start + i, j] = within[i] - below[i]
    return counts


def _compute_class_probabilities(bins: Int64Array, labels: Int64Array, bin_count: int, n_classes: int) -> Float64Array:
    """Return the class frequencies of each bin, of shape (bin_count, n_classes); zeros for an empty bin."""
    counts = np.bincount((bins * n_classes + labels).ravel(), minlength=bin_count * n_classes).reshape(bin_count, -1)
    table: Float64Array = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    return table


def _reduce_dimensions(tables: Float64Array) -> Float64Array:
    """Rotate tables of shape (n_tables, n_bins, n_classes) into at most n_bins coordinates, preserving distances."""
    if tables.shape[1] >= tables.shape[2]:
        return tables
    axes = np.linalg.qr(tables.transpose(0, 2, 1))[0]
    coordinates = np.zeros((*tables.shape[:2], tables.shape[1]))
    for label in range(tables.shape[2]):  # a matrix product might round equal rows differently
        coordinates += tables[:, :, label, None] * axes[:, None, label]
    return coordinates


class CategoryTables:
    """Class-probability coordinates of all nominal features. Unseen categories map to 0, and missing ones to NaN.

    Parameters
    ----------
    codes : ndarray of shape (n_rows, n_nominal)
        The training category codes.
    labels : ndarray of shape (n_rows,)
        The training class indices.
    n_classes : int
        The number of classes in the data set.
    """

    def __init__(self, codes: Float64Array, labels: Int64Array, n_classes: int) -> None:
        sorted_values = np.sort(codes.T)
        is_first = ~np.isnan(sorted_values)
        is_first[:, 1:] &= sorted_values[:, 1:] != sorted_values[:, :-1]
        sizes = is_first.sum(axis=1)
        self._known_codes, self._starts = sorted_values[is_first], np.append(0, sizes.cumsum())
        self.widths: Int64Array = np.minimum(sizes, n_classes)

        bins = _find_code_indices(codes, self._known_codes, self._starts)
        probabilities = _compute_class_probabilities(bins, labels[:, None], len(self._known_codes) + 2, n_classes)
        self._table = np.zeros((len(probabilities), self.widths.max(initial=0)))
        self._table[-1] = np.nan
        for size in set(sizes.tolist()):
            indices = self._starts[:-1][sizes == size, None] + np.arange(size)
            self._table[indices, : min(size, n_classes)] = _reduce_dimensions(probabilities[indices])

    def write_coordinates(self, codes: Float64Array, rows: Float64Array) -> None:
        """Write the coordinates of `codes` into the last columns of `rows`."""
        _copy_rows(
            _find_code_indices(codes, self._known_codes, self._starts),
            self._table,
            self.widths,
            rows,
            rows.shape[1] - int(self.widths.sum()),
        )


@kernel
def _find_code_indices(codes: Float64Array, known_codes: Float64Array, starts: Int64Array) -> Int64Array:
    """Find each code in its feature's slice of `known_codes`. Unseen gives `len(known_codes)`, missing one more."""
    indices = np.empty(codes.shape, np.int64)
    for i in range(len(codes)):
        for j in range(codes.shape[1]):
            code, index, remaining = codes[i, j], np.uint64(starts[j]), starts[j + 1] - starts[j]
            while remaining > 1:
                half = np.uint64(remaining // 2)
                index += half * np.uint64(known_codes[index + half] <= code)
                remaining -= remaining // 2
            indices[i, j] = np.int64(index) if known_codes[index] == code else len(known_codes) + (code != code)
    return indices


@kernel
def _copy_rows(indices: Int64Array, table: Float64Array, widths: Int64Array, rows: Float64Array, start: int) -> None:
    """Copy the first `widths[j]` entries of each feature's table row into `rows`, from column `start`."""
    for i in range(len(indices)):
        column = np.uint64(start)
        for j in range(len(widths)):
            for coordinate in range(widths[j]):
                rows[i, column] = table[np.uint64(indices[i, j]), coordinate]
                column += np.uint64(1)


FeatureMapper = Callable[[Float64Array], Float64Array]
"""Maps one feature's values, of shape (n_rows,), to coordinates of shape (n_rows, n_coordinates)."""


class Hvdm(FittedMetric):
    """√Σ d², where d is 1 if either value is missing, and |x − y| / 4σ for a numeric feature.

    For a nominal feature, d is the Euclidean distance between class probabilities, which are 0 for an unseen
    category.
    """

    name = "hvdm"
    summary = "numeric differences / 4σ; categories by class probabilities"
    imputes_missing = False
    uses_scale = False
    needs_only_ranges = False
    is_supervised = True

    @classmethod
    def estimate_bytes(cls, training: TrainingSet) -> int:
        return estimate_coordinate_bytes(training, np.minimum(count_categories(training), training.n_classes))

    def fit(self) -> DistanceSpec:
        return self._fit_coordinates(1 / (4 * self.feature_statistics.moments[1]), [])

    def _fit_coordinates(self, numeric_weights: Float64Array, mappers: list[FeatureMapper]) -> DistanceSpec:
        """Lay out the coordinates. Numeric features have either one weight each or one mapper each."""
        self._unmapped_count, self._mappers = len(numeric_weights), mappers
        self._categories = CategoryTables(
            self._select_nominal(self.feature_statistics.training_values), self.labels, self.n_classes
        )
        numeric_widths = [1] * self._unmapped_count + [mapper(np.zeros(1)).shape[1] for mapper in mappers]
        widths = np.append(np.array(numeric_widths, np.int64), self._categories.widths)
        self.source_features = np.repeat(self.source_features, widths)
        weights = np.concatenate([numeric_weights, np.ones(len(self.source_features) - self._unmapped_count)])
        return DistanceSpec(SQUARES_WITH_MISSING, len(weights), weights, 1 / widths[self.source_features], 2.0, 2.0)

    def _select_nominal(self, selected: Float64Array) -> Float64Array:
        """Return the nominal columns of `selected` as a contiguous array."""
        return np.ascontiguousarray(selected[:, self.feature_statistics.numeric_count :])

    def transform_prepared(self, prepared: Float64Array) -> Float64Array:
        if self._unmapped_count == self.feature_statistics.width:
            return prepared
        rows = np.empty((len(prepared), len(self.source_features)))
        rows[:, : self._unmapped_count] = prepared[:, : self._unmapped_count]
        for j, mapper in enumerate(self._mappers):
            start, end = np.searchsorted(self.source_features, [j, j + 1])
            rows[:, start:end] = np.where(np.isnan(prepared[:, j, None]), np.nan, mapper(prepared[:, j]))
        self._categories.write_coordinates(self._select_nominal(prepared), rows)
        return rows

    def compute_diameter(self, rows: Float64Array) -> float:
        """Bound class-probability distances by √2, since their bounding box would depend on the class order."""
        numeric_values = rows[:, : self._unmapped_count]
        spans = (np.fmax.reduce(numeric_values) - np.fmin.reduce(numeric_values)) * self.distance_spec.weights[
            : self._unmapped_count
        ]
        squares = np.maximum(spans**2, np.isnan(numeric_values).any(axis=0)).sum() + 2 * (
            self.feature_statistics.width - self._unmapped_count
        )
        return 1.0 if self.feature_statistics.is_empty else float(np.sqrt(squares))


class Ivdm(Hvdm):
    """HVDM with class probabilities for numeric features too, from max(5, n_classes) equal-width bins.

    Probabilities are interpolated between bin midpoints, and reach 0 half a bin outside the range. Each feature
    contributes its squared Euclidean distance once, and the square root of the sum is taken.
    """

    name = "ivdm"
    summary = "class probabilities, interpolated for numeric features"

    @classmethod
    def estimate_bytes(cls, training: TrainingSet) -> int:
        """Add, for each numeric feature, one coordinate per class and a table of bins × classes."""
        widths = np.full(np.count_nonzero(~training.nominal), training.n_classes)
        return (
            super().estimate_bytes(training) + estimate_coordinate_bytes(training, widths) + 8 * int((widths**2).sum())
        )

    def fit(self) -> DistanceSpec:
        # Interpolation may round equal probabilities differently.
        return self._fit_coordinates(
            np.empty(0), [self._fit_interpolator(j) for j in range(self.feature_statistics.numeric_count)]
        )._replace(floor=1e-24)

    def _fit_interpolator(self, feature_index: int) -> FeatureMapper:
        """Fit the mapping from a numeric feature's values to interpolated class probabilities."""
        bin_count = max(5, len(np.unique(self.labels)))
        minimum = self.feature_statistics.minimum[feature_index]
        span = self.feature_statistics.maximum[feature_index] - minimum

        def to_bin_units(values: Float64Array) -> Float64Array:
            positions: Float64Array = np.nan_to_num((values - minimum) / span * bin_count)
            return positions

        column = self.feature_statistics.training_values[:, feature_index]
        bins = np.minimum((to_bin_units(column) + TIE_TOLERANCE).astype(np.int64), bin_count - 1)
        is_present = ~np.isnan(column)
        table = np.zeros((bin_count + 3, min(bin_count, self.n_classes)))  # with empty bins beyond both ends
        table[1:-2] = _reduce_dimensions(
            _compute_class_probabilities(bins[is_present], self.labels[is_present], bin_count, self.n_classes)[None]
        )[0]

        def interpolate_probabilities(values: Float64Array) -> Float64Array:
            positions_clipped = np.clip(to_bin_units(values) + 0.5, 0, bin_count + 1)
            below = positions_clipped.astype(np.int64)
            return table[below] + (positions_clipped - below)[:, None] * (table[below + 1] - table[below])

        return interpolate_probabilities
