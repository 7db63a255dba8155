"""Normalized conformal intervals: prediction ± quantile × difficulty, where difficulty estimates the absolute error."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from nnfuse.array_types import CompactArray, Float64Array, Int64Array
from nnfuse.conformal.calibration import CalibrationData
from nnfuse.conformal.neighborhoods import NeighborhoodSearch
from nnfuse.conformal.quantiles import compute_conformal_rank, count_required_scores
from nnfuse.engine import Model, TrainingSet
from nnfuse.exceptions import InputError

_NEIGHBOR_COUNT, _DISTANCE_NEIGHBOR_COUNT = 20, 5
_DISAGREEMENT, _DISTANCE, _PREDICTION = range(3)
"""The columns of a statistics array."""
_TAIL_QUANTILE = 0.01
_MAX_RELATIVE_TERM = 1e12
"""Keeps a term finite for a query whose distance overflows."""
_MIN_COEFFICIENTS = np.array([0.01, 0.01, 0.01, 0, 0])
"""Difficulty is thus positive, and strictly increasing in disagreement and distance."""
_CROSS_FIT_COUNT = 5
_MIN_ROWS_FOR_FITTING = 30
_DEFAULT_COEFFICIENTS = np.array([0.5, 0.25, 0.25, 0, 0])


@dataclass(frozen=True, eq=False)
class _DifficultyTerms:
    """Converts statistics to the five non-negative terms of difficulty, each with mean 1 on the calibration rows.

    The terms are a constant, disagreement, distance, and the prediction's offsets from its low and high quantiles.
    """

    prediction_range: Float64Array
    max_typical_distance: float
    means: Float64Array

    @classmethod
    def from_statistics(cls, statistics: Float64Array) -> Self:
        """Fit the quantiles and the means on `statistics` of shape (n_rows, 3)."""
        quantiles = np.quantile(statistics, [_TAIL_QUANTILE, 1 - _TAIL_QUANTILE], axis=0)
        means = _expand_statistics(statistics, quantiles[:, _PREDICTION]).mean(axis=0)
        return cls(quantiles[:, _PREDICTION], float(quantiles[1, _DISTANCE]) or 1.0, np.where(means > 0, means, 1))

    def transform(self, statistics: Float64Array) -> Float64Array:
        """Return the terms, of shape (n_rows, 5)."""
        terms = _expand_statistics(statistics, self.prediction_range)
        return np.asarray(np.minimum(terms / self.means, _MAX_RELATIVE_TERM))

    def compute_excess_distances(self, statistics: Float64Array) -> Float64Array:
        """Return each distance's relative excess over the 99th percentile, beyond which no fit has evidence."""
        return np.asarray((statistics[:, _DISTANCE] / self.max_typical_distance - 1).clip(0, _MAX_RELATIVE_TERM))


def _expand_statistics(statistics: Float64Array, prediction_range: Float64Array) -> Float64Array:
    """Compute the unscaled terms of difficulty."""
    disagreement, distance, prediction = statistics.T
    offsets = np.maximum([prediction - prediction_range[0], prediction_range[1] - prediction], 0)
    return np.column_stack([np.ones(len(statistics)), disagreement, distance, *offsets])


def _fit_coefficients(terms: Float64Array, errors: Float64Array) -> Float64Array:
    """Regress the winsorized absolute errors, relative to their mean, on `terms` by non-negative least squares."""
    from scipy.optimize import nnls

    if len(errors) < _MIN_ROWS_FOR_FITTING:
        return _DEFAULT_COEFFICIENTS
    errors = errors.clip(max=np.quantile(errors, 1 - _TAIL_QUANTILE))
    if not errors.any():
        return _DEFAULT_COEFFICIENTS
    return np.asarray(_MIN_COEFFICIENTS + nnls(terms, errors / errors.mean() - terms @ _MIN_COEFFICIENTS)[0])


def _compute_statistics(
    search: NeighborhoodSearch, targets: Float64Array, values: CompactArray, predictions: Float64Array
) -> Float64Array:
    """Return each query's disagreement, distance and prediction. `targets` belong to the rows of `search`."""

    def summarize_batch(batch: slice, rows: Int64Array, distances: Float64Array) -> Float64Array:
        weights = np.arange(1, rows.shape[1] + 1) ** -0.5
        disagreement = np.average(np.abs(targets[rows] - predictions[batch, None]), axis=1, weights=weights)
        distance = np.nan_to_num(distances[:, :_DISTANCE_NEIGHBOR_COUNT].mean(axis=1), posinf=1e150)
        return np.column_stack([disagreement, distance, predictions[batch]])

    return search.summarize_neighbors(values, summarize_batch, 3)


class IntervalPredictor:
    """Computes the prediction intervals of a regression model.

    Parameters
    ----------
    model : Model
        Defines the distance.
    training : TrainingSet
        The model's rows.
    calibration : CalibrationData
        Their out-of-fold predictions.
    """

    def __init__(self, model: Model, training: TrainingSet, calibration: CalibrationData) -> None:
        self._targets, rows = np.asarray(training.target.y, np.float64), calibration.rows
        statistics = np.empty((len(rows), 3))
        for train_indices, held_out in calibration.iter_folds():
            statistics[held_out] = _compute_statistics(
                NeighborhoodSearch(model, training.select_rows(train_indices), _NEIGHBOR_COUNT),
                self._targets[train_indices],
                training.compact_values[rows[held_out]],
                calibration.outputs[held_out],
            )
        self._search = NeighborhoodSearch(model, training, _NEIGHBOR_COUNT)
        self._terms = _DifficultyTerms.from_statistics(statistics)
        terms, errors = self._terms.transform(statistics), np.abs(self._targets[rows] - calibration.outputs)
        self._coefficients = _fit_coefficients(terms, errors)
        # Cross-fitting: no row's error influences the coefficients that normalize it.
        difficulties = self._terms.compute_excess_distances(statistics)
        for block in np.array_split(np.argsort(calibration.test_folds[rows], kind="stable"), _CROSS_FIT_COUNT):
            difficulties[block] += terms[block] @ _fit_coefficients(
                np.delete(terms, block, 0), np.delete(errors, block)
            )
        self._scores = np.sort(errors / difficulties)
        self._is_non_negative = bool(self._targets.min() >= 0)

    def get_score_quantile(self, coverage: float) -> float:
        """Return the half-width at difficulty 1. Raises InputError if there are too few rows for `coverage`."""
        rank = compute_conformal_rank(len(self._scores), coverage)
        if rank > len(self._scores):
            raise InputError(
                f"coverage={coverage} needs at least {count_required_scores(coverage):,} calibration rows, but the "
                f"model has {len(self._scores):,}. Request a lower coverage, or fit on more rows."
            )
        return float(self._scores[rank - 1])

    def predict_intervals(self, values: CompactArray, predictions: Float64Array, coverage: float) -> Float64Array:
        """Compute an interval around each prediction.

        Parameters
        ----------
        values : ndarray of shape (n_queries, n_features)
        predictions : ndarray of shape (n_queries,)
            The model's predictions for `values`.
        coverage : float

        Returns
        -------
        ndarray of shape (n_queries, 2)
            Lower and upper bounds. If no training target is negative, a lower bound is clipped at 0, unless the
            query is far from the training rows or its prediction is negative.
        """
        quantile = self.get_score_quantile(coverage)
        statistics = _compute_statistics(self._search, self._targets, values, predictions)
        excess_distances = self._terms.compute_excess_distances(statistics)
        half_widths = quantile * (self._terms.transform(statistics) @ self._coefficients + excess_distances)
        lower_bounds = predictions - half_widths
        if self._is_non_negative:
            lower_bounds[(lower_bounds < 0) & (predictions >= 0) & (excess_distances == 0)] = 0
        return np.column_stack([lower_bounds, predictions + half_widths])
