"""Test whether a column identifies subjects, from its relation to the other columns and regardless of its name.

In a panel, the subject forms a key with another column, as (firm, year) does, and determines the subject's attributes.
A measurement can do both too, as age does in an age-by-year grid with a column of squared ages. The other columns are
smooth functions of a measurement, whereas subjects with adjacent numbers are unrelated.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import log

import numpy as np
import pandas as pd

from nnfuse.array_types import BoolArray, Float64Array, Int64Array
from nnfuse.data import Table
from nnfuse.data.quality_checks import sample_row_indices

MIN_SUBJECTS, MAX_SUBJECT_FRACTION = 5, 0.3
"""Fewer subjects cannot form folds. A value that covers a larger fraction of the rows is a category."""
_MIN_STRUCTURAL_SUBJECTS, _MIN_ROWS_PER_SUBJECT, _MIN_PRESENT_FRACTION = 10, 1.5, 0.8
_SCREENING_ROWS, _MAX_SAMPLED_SUBJECTS, _MAX_SAMPLED_ROWS = 1000, 500, 3000
_MAX_CANDIDATES, _EDGE_FEATURE_COUNT = 32, 32
"""In a wide table, candidates are compared with each other and the first and last `_EDGE_FEATURE_COUNT` features."""

_TOLERANCE = 0.02
"""Fraction of the row pairs that may violate a key or a functional dependency."""
_MIN_NEGATIVE_LOG_P = 10.0
_MIN_EXPLAINED_VARIANCE = 0.3
_MAX_SMOOTH_ROUGHNESS, _MIN_IRREGULAR_ROUGHNESS = 0.2, 0.6
"""Roughness is the variance between adjacent values of a column, relative to that between random values."""
_MAX_CLUSTERED_DISTANCE_RATIO = 0.5


@dataclass(frozen=True)
class ColumnStructure:
    """The relation of one column to the rest of its table. The default is no relation.

    Attributes
    ----------
    key_partner : str or None
        A column with which it forms a key.
    attributes : tuple of str
        The columns that it determines, other than smooth functions of it.
    determines_target : bool
        Whether it determines the target, other than smoothly.
    target_correlation : float
        The intraclass correlation of the target; Cohen's kappa for classes. 0 if it is not significant.
    is_clustered : bool
        Whether rows with equal values are much closer than rows with adjacent values, other than by binning.
    """

    key_partner: str | None = None
    attributes: tuple[str, ...] = ()
    determines_target: bool = False
    target_correlation: float = 0.0
    is_clustered: bool = False

    @property
    def evidence(self) -> str:
        """A predicate that states why the column identifies subjects; empty if the structure does not show that."""
        if self.key_partner:
            return f"forms a key with '{self.key_partner}'"
        if self.determines_target:
            return "determines the target"
        return "determines '{}' and '{}'".format(*self.attributes) if len(self.attributes) >= 2 else ""


def select_candidate_features(table: Table, excluded_features: Collection[int]) -> list[int]:
    """Select the features whose values could be subject codes: integers or categories that repeat, none dominant.

    Parameters
    ----------
    table : Table
        The data.
    excluded_features : collection of int
        Indices that are never selected.

    Returns
    -------
    list of int
        At most 32 feature indices, ascending. The outermost columns have priority, then the most evenly distributed.
    """
    sample = table.as_float64[sample_row_indices(table.row_count, _SCREENING_ROWS)]
    indices = np.setdiff1d(np.flatnonzero(~(sample[:20] != np.rint(sample[:20])).all(axis=0)), list(excluded_features))
    columns = np.sort(np.ascontiguousarray(sample.T[indices]), axis=1)
    is_present, ranks = ~np.isnan(columns), _rank_within_runs(columns)
    distinct_counts = ((ranks == 0) & is_present).sum(axis=1)
    is_possible = (
        ((columns == np.rint(columns)) | ~is_present).all(axis=1)
        & (is_present.mean(axis=1) >= _MIN_PRESENT_FRACTION)
        & (distinct_counts >= MIN_SUBJECTS)
        & (ranks.max(axis=1) < MAX_SUBJECT_FRACTION * len(sample))
    )
    unevenness = (2 * ranks.sum(axis=1) + len(sample)) * distinct_counts
    is_interior = np.minimum(indices, len(table.features) - 1 - indices) >= _MAX_CANDIDATES // 8
    order = np.lexsort((unevenness, is_interior))
    return sorted(indices[order[is_possible[order]][:_MAX_CANDIDATES]].tolist())


def _rank_within_runs(sorted_rows: Float64Array | Int64Array) -> Int64Array:
    """Count the preceding equal elements of each element, along axis 1. Their sum is the number of equal pairs."""
    indices = np.arange(sorted_rows.shape[1])
    is_start = np.ones(sorted_rows.shape, np.bool_)
    is_start[:, 1:] = sorted_rows[:, 1:] != sorted_rows[:, :-1]
    return np.asarray(indices - np.maximum.accumulate(is_start * indices, axis=1))


class StructureAnalyzer:
    """Compares candidate columns with the other columns and the target, on a bounded sample of the rows.

    Parameters
    ----------
    table : Table
        The data.
    candidates : collection of int
        The result of `select_candidate_features`.
    dropped_codes : mapping of str to ndarray of shape (n_rows,)
        The dropped columns as numeric codes, with NaN for missing.
    time_names : collection of str
        The columns that may hold times.
    row_codes : ndarray of shape (n_rows,)
        Equal for duplicate rows.
    """

    def __init__(
        self,
        table: Table,
        candidates: Collection[int],
        dropped_codes: Mapping[str, Float64Array],
        time_names: Collection[str],
        row_codes: Int64Array,
    ) -> None:
        indices = range(len(table.features))
        self._features = sorted({*indices[:_EDGE_FEATURE_COUNT], *indices[-_EDGE_FEATURE_COUNT:], *candidates})
        self._values, self._row_codes = table.values, row_codes
        self._other_columns = [*dropped_codes.values(), table.target.y]
        self._names = np.array([*(table.features[index].name for index in self._features), *dropped_codes, ""], object)
        self._is_time = np.array([name in time_names for name in self._names])
        self._is_feature = np.arange(len(self._names)) < len(self._features)
        self._is_nominal = np.array([*table.nominal[self._features], *[True] * len(dropped_codes), bool(table.classes)])
        sample = pd.DataFrame(self._select_rows(sample_row_indices(table.row_count, _SCREENING_ROWS)).T)
        self._lower, self._upper = sample.quantile([0.02, 0.98], interpolation="nearest").to_numpy()[:, :, None]

    def _select_rows(self, rows: Int64Array) -> Float64Array:
        """Return the compared columns, with the target last, in shape (n_columns, n_selected)."""
        return np.vstack([self._values[rows[:, None], self._features].T, *(col[rows] for col in self._other_columns)])

    def measure_structure(self, name: str, values: Float64Array, *, is_numeric: bool) -> ColumnStructure:
        """Measure the structure of one candidate.

        Parameters
        ----------
        name : str
            The column's name, which excludes it from the compared columns.
        values : ndarray of shape (n_rows,)
            Its numbers or codes, with NaN for missing.
        is_numeric : bool
            Whether it may be a measurement.

        Returns
        -------
        ColumnStructure
        """
        rows = np.flatnonzero(np.isin(values, values[sample_row_indices(len(values), _MAX_SAMPLED_SUBJECTS)]))
        subject_count, is_other = len(pd.unique(values[rows])), self._names != name
        if subject_count < MIN_SUBJECTS or len(rows) < _MIN_ROWS_PER_SUBJECT * subject_count:
            return ColumnStructure()
        rows = rows[sample_row_indices(len(rows), _MAX_SAMPLED_ROWS)]
        rows = rows[np.argsort(values[rows], kind="stable")]
        codes, columns = pd.factorize(values[rows])[0], self._select_rows(rows)
        if np.bincount(codes).max() > MAX_SUBJECT_FRACTION * len(rows):
            return ColumnStructure()
        has_enough_subjects = subject_count >= _MIN_STRUCTURAL_SUBJECTS
        is_key = _detect_keys(codes, columns) & is_other & (has_enough_subjects | self._is_time)
        is_key[-1] = False

        # Duplicate rows would make any column with many values determine all others.
        is_unique = ~pd.Index(self._row_codes[rows] * len(rows) + codes).duplicated()
        codes, columns = codes[is_unique], columns[:, is_unique]
        sizes, generator = np.bincount(codes), np.random.default_rng(0)
        repeats = np.flatnonzero(np.diff(codes) == 0)
        next_codes = np.where(codes + 1 < len(sizes), codes + 1, codes - 1)
        adjacent_rows = sizes.cumsum()[next_codes] - 1 - generator.integers(sizes[next_codes])
        within, mismatch_rate, pair_counts = self._compare_rows(columns[:, repeats], columns[:, repeats + 1])
        adjacent, _, _ = self._compare_rows(columns, columns[:, adjacent_rows])
        total, expected_mismatch_rate, _ = self._compare_rows(columns, columns[:, generator.permutation(len(codes))])
        total = total.clip(1e-12)
        is_informative = is_other & (pair_counts * expected_mismatch_rate >= _MIN_NEGATIVE_LOG_P)
        correlations = np.where(is_informative, 1 - within / total, 0)
        correlations[correlations * np.sqrt(pair_counts * np.minimum(2 * expected_mismatch_rate, 1)) < 4] = 0
        roughness = self._compute_roughness(columns, codes) if is_numeric else np.ones(len(total))
        is_determined = is_informative & (mismatch_rate <= _TOLERANCE * expected_mismatch_rate)
        # Subjects are often numbered in order of their class, so a column that they determine may be smooth.
        is_smooth = is_informative & (roughness <= _MAX_SMOOTH_ROUGHNESS) & ~(is_determined & self._is_nominal)
        has_subject_effect = (correlations >= _MIN_EXPLAINED_VARIANCE) & (roughness >= 2 * _MAX_SMOOTH_ROUGHNESS)
        has_subject_effect &= ~is_key
        if is_smooth.any() and not (has_subject_effect.any() or (is_key.any() and is_determined[-1])):
            return ColumnStructure()
        may_be_grid = is_numeric and not (has_subject_effect[:-1].any() or is_determined.any())
        if may_be_grid and any(
            roughness[-1] < _MIN_IRREGULAR_ROUGHNESS or self._has_smooth_target(columns, partner)
            for partner in columns[is_key & ~self._is_time]
        ):
            return ColumnStructure()
        is_attribute = is_determined & (roughness >= _MIN_IRREGULAR_ROUGHNESS) & has_enough_subjects
        is_compared = is_informative & self._is_feature
        distances = [(squares / total)[is_compared].sum() for squares in (within, adjacent)]
        is_clustered = has_enough_subjects and distances[0] < _MAX_CLUSTERED_DISTANCE_RATIO * distances[1]
        is_measurement = is_informative & ~self._is_nominal & ~is_determined
        return ColumnStructure(
            next(iter([*self._names[is_key & self._is_time], *self._names[is_key]]), None),
            tuple(self._names[is_attribute & self._is_feature]),
            bool(is_attribute[-1]),
            float(correlations[-1]),
            is_clustered and not _is_binning(codes, columns[is_measurement]),
        )

    def _has_smooth_target(self, columns: Float64Array, partner: Float64Array) -> bool:
        """Test whether the target, for a fixed `partner`, is smooth in the candidate that `columns` are sorted by."""
        order = np.argsort(partner, kind="stable")
        shuffled = np.lexsort((np.random.default_rng(0).random(len(partner)), partner))
        steps = np.flatnonzero(np.diff(partner[order]) == 0)
        adjacent, random = (
            self._compare_rows(columns[:, rows[steps]], columns[:, rows[steps + 1]])[0][-1]
            for rows in (order, shuffled)
        )
        return bool(adjacent < _MIN_IRREGULAR_ROUGHNESS * random)

    def _compute_roughness(self, columns: Float64Array, codes: Int64Array) -> Float64Array:
        """Compute half the von Neumann ratio of each column's means by code: about 1 if their order is random."""
        limits = np.abs([self._lower, self._upper]).max(axis=0)
        scaled = columns.clip(self._lower, self._upper) / np.where(limits > 0, limits, 1)
        means = pd.DataFrame(scaled.T).groupby(codes).mean()
        # The weights keep rare values, whose means are noisy, from dominating.
        weights = np.bincount(codes)
        weights = np.minimum(weights, np.roll(weights, 1))
        steps = (means.diff() ** 2).mul(weights, axis=0).iloc[1:].sum() / weights[1:].sum()
        variances = ((means - means.mean()) ** 2).mul(weights, axis=0).sum() / weights.sum()
        return np.asarray((steps / (2 * variances).where(variances > 1e-24)).fillna(1))

    def _compare_rows(self, first: Float64Array, second: Float64Array) -> tuple[Float64Array, Float64Array, Int64Array]:
        """Return each column's mean squared difference, mismatch rate and count of pairs without a missing value."""
        is_present = ~(np.isnan(first) | np.isnan(second))
        is_mismatch, pair_counts = (first != second) & is_present, is_present.sum(axis=1)
        spans = self._upper - self._lower
        differences = first.clip(self._lower, self._upper) - second.clip(self._lower, self._upper)
        squares = np.where(is_mismatch, differences / np.where(spans > 0, spans, 1), 0) ** 2
        mismatch_rates = is_mismatch.sum(axis=1) / pair_counts.clip(1)
        mean_squares = np.nansum(squares, axis=1) / pair_counts.clip(1)
        return np.where(self._is_nominal, mismatch_rates, mean_squares), mismatch_rates, pair_counts


def _detect_keys(codes: Int64Array, columns: Float64Array) -> BoolArray:
    """Test which `columns`, of shape (n_columns, n_rows), almost never repeat within a code, against expectation."""
    is_key = np.zeros(len(columns), np.bool_)
    for index, column in enumerate(columns):
        column_codes = pd.factorize(column)[0]
        present_codes, column_codes = codes[column_codes >= 0], column_codes[column_codes >= 0]
        pair_count = len(column_codes) * (len(column_codes) - 1) // 2
        expected = _count_equal_pairs(present_codes) * _count_equal_pairs(column_codes) / max(pair_count, 1)
        if expected >= _MIN_NEGATIVE_LOG_P + log(len(columns)) / 2:
            joint_codes = pd.factorize(column_codes * len(codes) + present_codes)[0]
            is_key[index] = _count_equal_pairs(joint_codes) <= _TOLERANCE * expected
    return is_key


def _is_binning(codes: Int64Array, columns: Float64Array) -> bool:
    """Test whether `codes` are disjoint intervals of one of `columns`, as an income band is of the income."""
    sorted_codes = codes[np.argsort(columns, axis=1, kind="stable")]
    return bool(np.any(np.count_nonzero(np.diff(sorted_codes, axis=1), axis=1) <= codes.max()))


def _count_equal_pairs(codes: Int64Array) -> int:
    """Count the unordered pairs of rows with equal `codes`."""
    sizes = np.bincount(codes)
    return int(sizes @ (sizes - 1)) // 2
