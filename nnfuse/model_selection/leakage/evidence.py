"""Statistical evidence of dependence between rows, shared by the leakage detectors.

The test statistic is the fraction of sampled rows whose nearest neighbor is related to them (same subject, or
adjacent in time), compared with the fraction expected for independent rows. One neighbor search serves all tests.
"""

from collections.abc import Collection
from dataclasses import dataclass
from math import log
from typing import Literal, Self

import numpy as np
import pandas as pd

from nnfuse.array_types import BoolArray, Float64Array, Int64Array, interpolate_linear
from nnfuse.data import Table
from nnfuse.data.source import format_option_hint
from nnfuse.metrics import FeatureStatistics
from nnfuse.metrics.minkowski import Euclidean
from nnfuse.model_selection.leakage.stems import SubjectSource
from nnfuse.search import TIE_TOLERANCE, UniqueRows, run_in_batches

_STEPS_PER_INVERSION = 50
_MAX_INVERSIONS = 2
"""Out-of-order steps tolerated in a sorted column, such as those from manually inserted rows."""
_MAX_SORTED_PARTS = 6
"""A file may concatenate sorted parts, such as the training and test rows of each class."""
_SAMPLE_ROWS = 2000

STRONG_EXCESS = 0.4
"""On real tables, shuffled cross-validation was clearly biased from this excess up."""
WEAK_EXCESS = 0.12
"""Four in five real tables were below this excess."""
_MIN_RATE_RATIO = 2.5
"""Minimum ratio of observed to expected rate. Concatenating two sources at most doubles the rate."""
_MIN_NEGATIVE_LOG_P = 8.0
"""Requires p < exp(-8), about 1 in 3,000. About a dozen tests are run per table."""

QUERY_COUNT = 600
"""A proportion estimated from this many queries has a standard error of at most 0.02."""
_RANK_SAMPLE_ROWS, _QUANTILE_COUNT = 1000, 17
_MAX_FEATURES = 256
"""A random subset of this many features is enough to show that related rows are close."""
_RANK_SPAN = 2.0
"""Range of a rank-transformed feature. A category mismatch has distance 1, which is half of it."""


@dataclass(frozen=True, eq=False)
class LeakageFinding:
    """A detected dependence between rows, and the grouping that prevents it from leaking.

    Attributes
    ----------
    kind : Literal['copies', 'subjects', 'order', 'time']
        Source of the dependence. "copies" denotes duplicate rows.
    groups : ndarray of shape (n_rows,)
        Group index of each row, from 0. There may be from two groups to nearly one per row.
    is_strong : bool
        Whether ungrouped folds are clearly biased. If false, they are used, and the grouped score is also reported.
    description : str
        Clause that states the dependence, such as "rows with the same 'patient_id' are similar".
    mitigation : str
        Clause that states the remedy, such as "folds are grouped by 'patient_id'".
    column : str | None
        The column that reproduces these folds when given as `cv.group` or `cv.time`, if any.
    times : ndarray of shape (n_rows,) or None
        If set, time series validation is used, and `groups` are blocks of consecutive times.
    subject_source : SubjectSource | None
        The column, or its stem, that names the subjects.
    subject_feature : int | None
        Index of the feature that identifies the subjects, if it is a feature.
    is_structural : bool
        Whether a key or a functional dependency identifies the subjects.
    predictive_identifier : str | None
        The subject column, if it was dropped although it predicts the target and the features do not identify it.
    """

    kind: Literal["copies", "subjects", "order", "time"]
    groups: Int64Array
    is_strong: bool
    description: str
    mitigation: str
    column: str | None = None
    times: Float64Array | None = None
    subject_source: SubjectSource | None = None
    subject_feature: int | None = None
    is_structural: bool = False
    predictive_identifier: str | None = None

    @property
    def feature_advice(self) -> str:
        """A sentence, with a leading space, on how to use `predictive_identifier` as a feature; empty without one."""
        if (name := self.predictive_identifier) is None:
            return ""
        options = f"{format_option_hint('keep', name)} and {format_option_hint('nominal', name)}"
        return f" '{name}' is dropped but predicts the target. If its values recur in new rows, set {options}."


@dataclass(frozen=True)
class DependenceEvidence:
    """The observed and expected rates at which nearest neighbors are related.

    Attributes
    ----------
    observed : float
        Fraction of the nearest-neighbor pairs that are related.
    expected : float
        That fraction if each neighbor were a random row of its class.
    effective_pair_count : float
        Number of independent pairs behind `observed`.
    """

    observed: float
    expected: float
    effective_pair_count: float

    @classmethod
    def from_pairs(cls, is_related: BoolArray, null_probabilities: Float64Array, weights: Float64Array) -> Self:
        """Aggregate per-pair outcomes.

        Parameters
        ----------
        is_related : ndarray of bool of shape (n_pairs,)
            Whether each query's nearest neighbor is related to it.
        null_probabilities : ndarray of shape (n_pairs,)
            Probability of that outcome for independent rows.
        weights : ndarray of shape (n_pairs,)
            See `NeighborPairs.weights`.

        Returns
        -------
        DependenceEvidence
            All zeros if there are no pairs.
        """
        if not len(weights):
            return cls(0.0, 0.0, 0.0)
        return cls(float(np.mean(is_related)), float(np.mean(null_probabilities)), float(weights.sum()))

    @property
    def excess(self) -> float:
        """The observed rate minus the expected rate."""
        return self.observed - self.expected

    @property
    def is_significant(self) -> bool:
        """Whether the excess is significant by the Chernoff bound, which also holds for unequal null probabilities.

        P(rate ≥ observed) ≤ exp(−effective_pair_count × KL(observed ‖ expected)).
        """
        if self.excess <= 0:
            return False
        outcomes = (self.observed, self.expected), (1 - self.observed, 1 - self.expected)
        divergence = sum(observed * log(observed / max(expected, 1e-9)) for observed, expected in outcomes if observed)
        return self.effective_pair_count * divergence >= _MIN_NEGATIVE_LOG_P

    def has_significant_excess(self, min_excess: float) -> bool:
        """Test whether the excess is at least `min_excess`, large relative to the expected rate, and significant."""
        has_large_effect = self.observed >= _MIN_RATE_RATIO * self.expected or self.excess >= STRONG_EXCESS
        return self.excess >= min_excess and has_large_effect and self.is_significant


class NeighborPairs:
    """A sample of rows, each paired with its nearest neighbor.

    Duplicates are merged into one point, represented by one of its rows at random. Distances are Euclidean on ranks,
    so they are insensitive to units and outliers.

    Parameters
    ----------
    table : Table
        The data.
    unique_rows : UniqueRows
        The deduplicated rows of `table`.
    excluded_features : collection of int
        Features omitted from the distance, because they are the columns under test.

    Attributes
    ----------
    rows, labels : ndarray of shape (n_points,)
        Representative row index of each point, in file order, and its class.
    nominal : ndarray of bool of shape (n_used_features,)
        Mask of the nominal columns of `ranks`.
    ranks : ndarray of shape (n_points, n_used_features)
        Rank-transformed features.
    queries, nearest : ndarray of shape (n_queries,)
        The sampled points and their nearest neighbors, as indices into `rows`.
    weights : ndarray of shape (n_queries,)
        Contribution of each pair to the effective sample size.
    nearest_rows : ndarray of shape (n_queries,)
        Table index of each query's nearest row, which is a duplicate of it if one exists.
    """

    def __init__(self, table: Table, unique_rows: UniqueRows, excluded_features: Collection[int]) -> None:
        generator = np.random.default_rng(0)
        shuffled = generator.permutation(table.row_count)
        representatives = np.empty(len(unique_rows.counts), np.int64)
        representatives[unique_rows.inverse[shuffled]] = shuffled
        self.rows: Int64Array = np.sort(representatives)
        self.labels: Int64Array = table.target.leakage_strata[self.rows]
        used_features = np.setdiff1d(np.arange(len(table.features)), list(excluded_features))
        used_features = np.sort(generator.permutation(used_features)[:_MAX_FEATURES])
        self.nominal = table.nominal[used_features]
        self.ranks = _transform_to_ranks(
            table.as_float64[np.ix_(self.rows, used_features)], np.flatnonzero(~self.nominal), generator
        )
        queries = np.sort(
            generator.permutation(len(self.rows))[: QUERY_COUNT * (len(self.rows) > 1 and len(used_features) > 0)]
        )
        self.queries: Int64Array = queries
        self.nearest: Int64Array = self._find_nearest(queries, generator) if len(queries) else queries
        self.weights = _compute_pair_weights(self.queries, self.nearest)

        # The nearest row of a duplicated row is one of its duplicates.
        self.nearest_rows: Int64Array = self.rows[self.nearest]
        alternate_rows = np.full(len(representatives), -1)
        remaining_rows = shuffled[representatives[unique_rows.inverse[shuffled]] != shuffled]
        alternate_rows[unique_rows.inverse[remaining_rows]] = remaining_rows
        duplicate_rows = alternate_rows[unique_rows.inverse[self.rows[queries]]]
        self.nearest_rows[duplicate_rows >= 0] = duplicate_rows[duplicate_rows >= 0]

    def _find_nearest(self, queries: Int64Array, generator: np.random.Generator) -> Int64Array:
        """Find each query's nearest point. Ties are broken at random, to avoid bias toward one end of the file."""
        statistics = FeatureStatistics(self.ranks, self.nominal)
        if statistics.is_empty:
            return (queries + generator.integers(1, len(self.rows), len(queries))) % len(self.rows)
        metric = Euclidean(statistics, self.labels, int(self.labels.max()) + 1, "none")
        coordinates = metric.transform(self.ranks)
        index = metric.build_index(coordinates)
        nearest, draws = np.empty_like(queries), generator.random(len(queries))

        def search_batch(batch: slice) -> None:
            """Fill `nearest` for one slice of the queries."""
            neighbors = index.find_nearest(coordinates[queries[batch]], 1, queries[batch])
            for query, start, end in zip(range(len(queries))[batch], neighbors.starts, neighbors.ends, strict=True):
                tied = neighbors.points[start:end][
                    neighbors.distances[start:end] <= neighbors.distances[start] * (1 + TIE_TOLERANCE)
                ]
                nearest[query] = np.sort(tied)[int(draws[query] * len(tied))]

        run_in_batches(search_batch, len(queries), 1, len(coordinates))
        return nearest

    def compute_squared_distances(self, first: Int64Array, second: Int64Array) -> Float64Array:
        """Compute squared distances between pairs of points. Missing values contribute 0.

        Parameters
        ----------
        first, second : ndarray of shape (n_pairs,)
            Point indices.

        Returns
        -------
        ndarray of shape (n_pairs,)
            Squared Euclidean distances on ranks.
        """
        differences = np.nan_to_num(self.ranks[first] - self.ranks[second], copy=False)
        differences[:, self.nominal] = differences[:, self.nominal] != 0
        return np.asarray(np.einsum("ij,ij->i", differences, differences))


def _transform_to_ranks(
    values: Float64Array, numeric_features: Int64Array, generator: np.random.Generator
) -> Float64Array:
    """Replace numeric features, in place, by approximate ranks interpolated linearly between a few quantiles."""
    sample = values[generator.permutation(len(values))[:_RANK_SAMPLE_ROWS]]
    for feature, sorted_values in zip(numeric_features, np.sort(sample.T[numeric_features]), strict=True):
        sorted_values = sorted_values[: sorted_values.searchsorted(np.inf)]
        if len(sorted_values):
            knots = np.unique(
                sorted_values[np.arange(_QUANTILE_COUNT) * (len(sorted_values) - 1) // (_QUANTILE_COUNT - 1)]
            )
            midranks = (sorted_values.searchsorted(knots, "left") + sorted_values.searchsorted(knots, "right")) / 2
            values[:, feature] = interpolate_linear(
                values[:, feature], knots, midranks * (_RANK_SPAN / len(sorted_values))
            )
    return np.ascontiguousarray(values)


def _compute_pair_weights(queries: Int64Array, nearest: Int64Array) -> Float64Array:
    """Return 0.5 for mutual nearest neighbors, which are one observation, and 1 for other pairs."""
    indices = queries.searchsorted(nearest).clip(max=len(queries) - 1)
    return np.where((queries[indices] == nearest) & (nearest[indices] == queries), 0.5, 1.0)


def detect_monotonic_columns(values: Float64Array, is_step: BoolArray | None = None) -> BoolArray:
    """Test which columns are monotonic and not constant, tolerating a few inversions.

    Parameters
    ----------
    values : ndarray of shape (n_rows, n_columns)
        Values in row order.
    is_step : ndarray of bool of shape (n_rows - 1,) or None
        Mask of the consecutive row pairs to compare. Defaults to all.

    Returns
    -------
    ndarray of bool of shape (n_columns,)
        True for each sorted column.
    """
    steps = np.diff(values, axis=0)[slice(None) if is_step is None else is_step]
    rises, falls = (steps > 0).sum(axis=0), (steps < 0).sum(axis=0)
    max_inversions = np.minimum((rises + falls) // _STEPS_PER_INVERSION, _MAX_INVERSIONS)
    return np.asarray((rises + falls > 0) & (np.minimum(rises, falls) <= max_inversions))


def compute_sort_strata(table: Table, rows: Int64Array, excluded_features: set[int]) -> Int64Array:
    """Stratify rows by their class and by every feature, or numeric target, that the file is sorted by.

    Sorting makes adjacent rows similar without making them dependent, so order is informative only within a stratum.
    A secondary sort key is detected after stratifying by the primary key.

    Parameters
    ----------
    table : Table
        The data.
    rows : ndarray of shape (n_selected,)
        Row indices in ascending order.
    excluded_features : set[int]
        Indices of the features that never count as sort keys.

    Returns
    -------
    ndarray of shape (n_selected,)
        Stratum index of each row.
    """
    strata, nominal = table.target.leakage_strata[rows], table.nominal
    remaining_features = np.setdiff1d(np.arange(len(nominal)), list(excluded_features))
    strata = _stratify_by_sorted_target(table, rows, strata)
    if _is_sorted_in_parts(table, rows[:_SAMPLE_ROWS], remaining_features[:_MAX_FEATURES]):
        return np.arange(len(rows))
    while len(remaining_features):
        order = np.argsort(strata, kind="stable")
        sorted_strata, sorted_rows = strata[order], rows[order]
        # A sample rules out nearly every column, which avoids a pass over the table.
        sample = table.as_float64[np.ix_(sorted_rows[:_SAMPLE_ROWS], remaining_features)]
        steps = np.diff(sample, axis=0)[np.diff(sorted_strata[:_SAMPLE_ROWS]) == 0]
        is_possible = np.minimum((steps > 0).sum(axis=0), (steps < 0).sum(axis=0)) <= _MAX_INVERSIONS
        sort_keys = [
            feature
            for feature in remaining_features[is_possible | nominal[remaining_features]]
            if _is_sort_key(table.as_float64[:, feature], sorted_rows, sorted_strata, bool(nominal[feature]))
        ]
        if not sort_keys:
            break
        for feature in sort_keys:
            codes = np.unique(table.as_float64[rows, feature], return_inverse=True)[1]
            strata = np.unique(strata * len(rows) + codes, return_inverse=True)[1]
        remaining_features = np.setdiff1d(remaining_features, sort_keys)
    return _stratify_by_sorted_target(table, rows, strata)


def _stratify_by_sorted_target(table: Table, rows: Int64Array, strata: Int64Array) -> Int64Array:
    """Refine `strata` by the value of a regression target, if the file is sorted by it within each stratum."""
    order = np.argsort(strata, kind="stable")
    if table.target.task != "regression" or not _is_sort_key(table.target.y, rows[order], strata[order], False):
        return strata
    return np.unique(strata * table.row_count + table.target.deduplication_key[rows], return_inverse=True)[1]


def _is_sorted_in_parts(table: Table, rows: Int64Array, features: Int64Array) -> bool:
    """Test whether `rows` concatenate a few parts that are each sorted lexicographically by discrete `features`."""
    values = table.as_float64[np.ix_(rows, features)]
    has_changed = np.nan_to_num(np.diff(values, axis=0)) != 0
    if not has_changed.any() or has_changed.mean(axis=0)[has_changed.any(axis=0)].min() > 0.5:
        return False
    key_order = np.argsort(has_changed.sum(axis=0), kind="stable")  # the primary key changes least often
    for order in (np.arange(len(features)), key_order):
        deciding_keys = order[has_changed[:, order].argmax(axis=1)]
        inversion_count = 0
        for key in np.unique(deciding_keys):
            column = pd.factorize(values[:, key])[0] if table.nominal[features[key]] else values[:, key]
            steps = np.diff(column)[deciding_keys == key]
            inversion_count += min(np.sum(steps > 0), np.sum(steps < 0))
        if inversion_count <= min(_MAX_SORTED_PARTS - 1, len(rows) // _STEPS_PER_INVERSION):
            return True
    return False


def _is_sort_key(column: Float64Array, sorted_rows: Int64Array, strata: Int64Array, is_nominal: bool) -> bool:
    """Test whether `column`, taken in the order `sorted_rows`, is sorted within each stratum."""
    if not is_nominal:
        return bool(detect_monotonic_columns(column[sorted_rows, None], np.diff(strata) == 0)[0])
    return all(
        _are_categories_contiguous(column[sorted_rows[:end]], strata[:end]) for end in (_SAMPLE_ROWS, None)
    ) and bool(np.any(np.diff(np.nan_to_num(column[sorted_rows], nan=-1))[np.diff(strata) == 0]))


def _are_categories_contiguous(codes: Float64Array, strata: Int64Array) -> bool:
    """Test whether each category forms one run per stratum. Categories may be sorted in any order."""
    keys = strata * (len(codes) + 1) + np.unique(codes, return_inverse=True)[1]
    runs = keys[np.append(True, np.diff(keys) != 0)]
    return len(np.unique(runs)) == len(runs)
