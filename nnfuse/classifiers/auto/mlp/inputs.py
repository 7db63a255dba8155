"""Input representations of the MLP: lookup tables in its first layer, and target encoding.

A lookup maps a feature value to a position in a table of learned vectors. Target encoding serves features with too
many distinct values to learn a vector for each, such as cities or numeric codes.
"""

from abc import ABC, abstractmethod
from typing import Annotated, NamedTuple

import numpy as np

from nnfuse.array_types import Float32Array, Float64Array, Int64Array
from nnfuse.classifiers.auto.feature_encoding import FeatureEncoder, get_category_codes
from nnfuse.classifiers.auto.serialization import check_array_shape
from nnfuse.data.table import TrainingSet
from nnfuse.engine.array_checks import check_condition
from nnfuse.metrics.feature_statistics import find_sorted_indices
from nnfuse.serialization import SerializedKey

MAX_LOW_CARDINALITY = 16
"""Up to this many categories, each gets a lookup row, and target encoding adds nothing."""
_MIN_CATEGORY_COUNT, _MIN_CATEGORY_FRACTION = 8, 0.001
"""Thresholds for a lookup row in a high-cardinality feature. A rarer category's row would memorise its labels."""

_SMOOTHING_CANDIDATES = 2.0 ** np.arange(-1, 9)
"""Pseudo-counts that shrink a value's mean targets towards those of its bin."""
_BIN_SMOOTHING = 5.0
_MAX_TABLE_ELEMENTS = 2**22
"""The limit on values × outputs. Beyond it, the rarest values are not encoded."""
_MISSING_SENTINEL = -np.finfo(np.float64).max


class NumericLookup(NamedTuple):
    """A lookup with one row per knot, which interpolates linearly between adjacent rows.

    Attributes
    ----------
    feature : int
        The column index.
    keys : ndarray of shape (n_knots,)
        The sorted knots.
    median : float
        Replaces missing values.
    kind : str
        The type tag in model files.
    """

    feature: Annotated[int, SerializedKey("feature")]
    keys: Annotated[Float64Array, SerializedKey("keys")]
    median: Annotated[float, SerializedKey("median")]
    kind: Annotated[str, SerializedKey("kind")] = "knots"

    @property
    def row_count(self) -> int:
        """The number of rows in the table."""
        return len(self.keys)

    def get_positions(self, values: Float64Array) -> Float64Array:
        """Return the fractional table position of each row of raw `values`."""
        column = values[:, self.feature]
        positions = np.interp(np.where(np.isnan(column), self.median, column), self.keys, np.arange(self.row_count))
        return np.fmin(np.fmax(positions, 0), self.row_count - 1)  # nearly equal knots can give an infinite slope


class CategoryLookup(NamedTuple):
    """A lookup with one row per frequent category, and a last row for all other categories.

    Attributes
    ----------
    feature : int
        The column index.
    keys : ndarray of shape (n_categories,)
        The sorted category codes.
    kind : str
        The type tag in model files.
    """

    feature: Annotated[int, SerializedKey("feature")]
    keys: Annotated[Float64Array, SerializedKey("keys")]
    kind: Annotated[str, SerializedKey("kind")] = "categories"

    @property
    def row_count(self) -> int:
        """The number of rows in the table."""
        return len(self.keys) + 1

    def get_positions(self, values: Float64Array) -> Float64Array:
        """Return the table position of each row of raw `values`."""
        return find_sorted_indices(self.keys, get_category_codes(values, self.feature)).astype(np.float64)


class MissingLookup(NamedTuple):
    """A missing-value indicator for a numeric feature, as a lookup with two rows.

    Attributes
    ----------
    feature : int
        The column index.
    kind : str
        The type tag in model files.
    """

    feature: Annotated[int, SerializedKey("feature")]
    kind: Annotated[str, SerializedKey("kind")] = "gaps"

    @property
    def row_count(self) -> int:
        """The number of rows in the table."""
        return 2

    def get_positions(self, values: Float64Array) -> Float64Array:
        """Return 1 for each row of raw `values` in which the feature is missing, otherwise 0."""
        return np.isnan(values[:, self.feature]).astype(np.float64)


FeatureLookup = NumericLookup | CategoryLookup | MissingLookup


def fit_lookups(training: TrainingSet, encoder: FeatureEncoder, segment_count: int) -> tuple[FeatureLookup, ...]:
    """Choose the lookups and their keys, without using labels.

    Parameters
    ----------
    training : TrainingSet
    encoder : FeatureEncoder
        Identifies the non-constant features.
    segment_count : int
        The number of equal-frequency segments of a numeric feature. One with few values gets a knot at each.

    Returns
    -------
    tuple[FeatureLookup, ...]
        Numeric lookups, then category lookups, then missing-value indicators.
    """
    values, lookups = training.values, list[FeatureLookup]()
    for feature, median in zip(encoder.numeric_features.tolist(), encoder.medians.tolist(), strict=True):
        sorted_values = np.sort(values[~np.isnan(values[:, feature]), feature])
        keys = np.unique(sorted_values)
        if len(keys) > segment_count + 1:
            keys = np.unique(sorted_values[np.linspace(0, len(sorted_values) - 1, segment_count + 1).astype(int)])
        if len(keys) > 2:  # a single segment is linear, and redundant with the z-score
            lookups.append(NumericLookup(feature, keys, median))
    for one_hot in encoder.one_hot_encodings:
        keys, counts = np.unique(get_category_codes(values, one_hot.feature), return_counts=True)
        if len(keys) > MAX_LOW_CARDINALITY:
            keys = keys[counts >= max(_MIN_CATEGORY_COUNT, _MIN_CATEGORY_FRACTION * len(values))]
        if len(keys):
            lookups.append(CategoryLookup(one_hot.feature, keys))
    missing_counts = np.isnan(values).sum(axis=0)
    lookups += map(
        MissingLookup,
        np.flatnonzero((missing_counts > 0) & (missing_counts < len(values)) & ~training.nominal).tolist(),
    )
    return tuple(lookups)


class TargetEncoding(NamedTuple):
    """The fitted target encoding of one feature.

    Attributes
    ----------
    feature : int
        The column index.
    values : ndarray of shape (n_values,)
        The sorted feature values.
    offsets : ndarray of shape (n_values, n_outputs)
        The effect of each value relative to its bin: a log ratio of class frequencies, or a difference of means.
    """

    feature: Annotated[int, SerializedKey("feature")]
    values: Annotated[Float64Array, SerializedKey("values")]
    offsets: Annotated[Float64Array, SerializedKey("logs")]

    def transform(self, values: Float64Array) -> Float64Array:
        """Encode raw `values` to shape (n_rows, n_outputs). An unseen value gets zeros."""
        positions = find_sorted_indices(self.values, _replace_missing(values[:, self.feature]))
        return np.where(positions[:, None] < len(self.values), self.offsets.take(positions, axis=0, mode="clip"), 0)

    def check_fields(self, output_count: int) -> None:
        """Raise ValueError if the table is empty or does not have `output_count` columns."""
        check_array_shape(self.values, (None,), "values")
        check_array_shape(self.offsets, (len(self.values), output_count), "logs")
        check_condition(len(self.values), "a target encoding has no 'values'")


class TargetEncoder(ABC):
    """Fits smoothed target encodings of one feature on subsets of the training rows.

    A bin is the interval between two knots, or all values of a nominal feature. The MLP learns the effect of each
    bin, so a value is encoded relative to its bin.

    Parameters
    ----------
    feature : int
        The column index.
    column : ndarray of shape (n_rows,)
    knots : ndarray of shape (n_knots,)
        Empty for a nominal feature.
    prior : ndarray of shape (n_outputs,)
        The mean targets that a bin without rows gets.
    """

    def __init__(self, feature: int, column: Float64Array, knots: Float64Array, prior: Float64Array) -> None:
        self._feature, self._prior = feature, prior
        self._values, self._codes, self._value_counts = np.unique(
            _replace_missing(column), return_inverse=True, return_counts=True
        )
        self._value_bins = np.searchsorted(knots, self._values)
        self._smoothing = 1.0

    def select_smoothing(self, folds: Int64Array) -> float:
        """Set the smoothing to the candidate with the highest cross-validated likelihood.

        Parameters
        ----------
        folds : ndarray of shape (n_rows,)
            Each row's fold index.

        Returns
        -------
        float
            The gain in log likelihood over predicting from the bins alone.
        """
        if len(self._values) > 0.9 * len(self._codes) or np.diff(self._value_bins).all():
            return 0.0  # few values repeat, or each bin has only one value

        bins = self._value_bins[self._codes]
        bin_sums, row_priors = self._sum_scored_targets(bins, folds)
        bin_means = _smooth_mean(bin_sums, _sum_out_of_fold(bins, folds), row_priors)
        value_sums, value_counts = self._sum_scored_targets(self._codes, folds)[0], _sum_out_of_fold(self._codes, folds)
        gains = [
            self._compute_gain(_smooth_mean(value_sums, value_counts, bin_means, smoothing), bin_means)
            for smoothing in _SMOOTHING_CANDIDATES
        ]
        self._smoothing = _SMOOTHING_CANDIDATES[np.argmax(gains)]
        return float(max(gains))

    def fit_encoding(self, row_indices: Int64Array) -> TargetEncoding:
        """Fit an encoding.

        Parameters
        ----------
        row_indices : ndarray of shape (n_selected,)
            The only rows whose targets are used.

        Returns
        -------
        TargetEncoding
        """
        frequent_codes = np.sort(
            np.argsort(-self._value_counts, kind="stable")[: _MAX_TABLE_ELEMENTS // len(self._prior) + 1]
        )

        def estimate_means(keys: Int64Array, key_count: int, prior: Float64Array, smoothing: float) -> Float64Array:
            """Return the smoothed mean targets of the keys below `key_count`. The key `key_count` is ignored."""
            sums, counts = self._sum_targets(keys, row_indices, key_count + 1), np.bincount(keys, None, key_count + 1)
            return _smooth_mean(sums[:-1], counts[:-1, None], prior, smoothing)

        codes = self._codes[row_indices]
        bin_means = estimate_means(self._value_bins[codes], self._value_bins[-1] + 1, self._prior, _BIN_SMOOTHING)
        bin_means = bin_means[self._value_bins[frequent_codes]]
        positions = np.full(len(self._values), len(frequent_codes))
        positions[frequent_codes] = np.arange(len(frequent_codes))
        value_means = estimate_means(positions[codes], len(frequent_codes), bin_means, self._smoothing)
        return TargetEncoding(
            self._feature, self._values[frequent_codes], self._compute_offsets(value_means, bin_means)
        )

    @abstractmethod
    def _sum_targets(self, keys: Int64Array, row_indices: Int64Array, key_count: int) -> Float64Array:
        """Sum the targets at `row_indices` by their `keys`, to shape (key_count, n_outputs)."""

    @abstractmethod
    def _sum_scored_targets(self, keys: Int64Array, folds: Int64Array) -> tuple[Float64Array, Float64Array]:
        """Return, for the output on which each row is scored, its out-of-fold sum by key and its prior."""

    @abstractmethod
    def _compute_gain(self, value_means: Float64Array, bin_means: Float64Array) -> float:
        """Return the log likelihood ratio of two out-of-fold predictions of each row's scored output."""

    @abstractmethod
    def _compute_offsets(self, value_means: Float64Array, bin_means: Float64Array) -> Float64Array:
        """Return `TargetEncoding.offsets`."""


class ClassFrequencyEncoder(TargetEncoder):
    """Encodes a value by its class frequencies.

    Parameters
    ----------
    feature, column, knots
        See `TargetEncoder`.
    labels : ndarray of shape (n_rows,)
    n_classes : int
    """

    def __init__(
        self, feature: int, column: Float64Array, knots: Float64Array, labels: Int64Array, n_classes: int
    ) -> None:
        prior = (np.bincount(labels, minlength=n_classes) + 0.5) / (len(labels) + n_classes / 2)
        super().__init__(feature, column, knots, prior)
        self._labels, self._n_classes = labels, n_classes

    def _sum_targets(self, keys: Int64Array, row_indices: Int64Array, key_count: int) -> Float64Array:
        """Return the contingency table of keys and labels."""
        counts = np.bincount(keys * self._n_classes + self._labels[row_indices], minlength=key_count * self._n_classes)
        return counts.reshape(key_count, -1).astype(np.float64)

    def _sum_scored_targets(self, keys: Int64Array, folds: Int64Array) -> tuple[Float64Array, Float64Array]:
        """Score each row on its own class."""
        return _sum_out_of_fold(keys * self._n_classes + self._labels, folds), self._prior[self._labels]

    def _compute_gain(self, value_means: Float64Array, bin_means: Float64Array) -> float:
        """Use the categorical likelihood."""
        return float(np.log(value_means / bin_means).sum())

    def _compute_offsets(self, value_means: Float64Array, bin_means: Float64Array) -> Float64Array:
        """Return the log ratios of the frequencies, centred across classes."""
        log_ratios = np.log(value_means / bin_means)
        offsets: Float64Array = log_ratios - log_ratios.mean(axis=1, keepdims=True)
        return offsets


class TargetMeanEncoder(TargetEncoder):
    """Encodes a value by its mean numeric targets.

    Parameters
    ----------
    feature, column, knots
        See `TargetEncoder`.
    targets : ndarray of shape (n_rows, n_outputs)
        Columns with mean 0.
    """

    def __init__(self, feature: int, column: Float64Array, knots: Float64Array, targets: Float32Array) -> None:
        super().__init__(feature, column, knots, np.zeros(targets.shape[1]))
        self._targets = targets

    def _sum_targets(self, keys: Int64Array, row_indices: Int64Array, key_count: int) -> Float64Array:
        """Sum each target column."""
        sums = [np.bincount(keys, column, key_count) for column in self._targets[row_indices].T]
        return np.column_stack(sums).astype(np.float64)

    def _sum_scored_targets(self, keys: Int64Array, folds: Int64Array) -> tuple[Float64Array, Float64Array]:
        """Score every row on the last column."""
        return _sum_out_of_fold(keys, folds, self._targets[:, -1]), self._prior[-1:]

    def _compute_gain(self, value_means: Float64Array, bin_means: Float64Array) -> float:
        """Use the Gaussian likelihood, with each prediction's own residual variance."""
        value_error, bin_error = ((np.array([value_means, bin_means]) - self._targets[:, -1]) ** 2).mean(axis=1) + 1e-12
        return float(len(self._targets) / 2 * np.log(bin_error / value_error))

    def _compute_offsets(self, value_means: Float64Array, bin_means: Float64Array) -> Float64Array:
        """Return the differences of the means."""
        return value_means - bin_means


def _sum_out_of_fold(keys: Int64Array, folds: Int64Array, weights: Float32Array | None = None) -> Float64Array:
    """For each row, sum the `weights` (default 1) of the rows that have the same key and are in other folds."""
    keys = np.unique(keys, return_inverse=True)[1]
    fold_keys = keys * (folds.max() + 1) + folds
    return np.asarray(np.bincount(keys, weights)[keys] - np.bincount(fold_keys, weights)[fold_keys], np.float64)


def _smooth_mean(
    sums: Float64Array, counts: Int64Array | Float64Array, prior: Float64Array, smoothing: float = _BIN_SMOOTHING
) -> Float64Array:
    """Return `sums / counts`, shrunk towards `prior` by `smoothing` pseudo-counts."""
    return (sums + smoothing * prior) / (counts + smoothing)


def _replace_missing(column: Float64Array) -> Float64Array:
    """Replace NaN by a sentinel, so that missing is one more value."""
    return np.where(np.isnan(column), _MISSING_SENTINEL, column)
