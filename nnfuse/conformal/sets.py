"""Class-conditional (Mondrian) conformal prediction sets: each class has its own probability threshold."""

from functools import cached_property

import numpy as np

from nnfuse.array_types import BoolArray, CompactArray, Float64Array, Int64Array
from nnfuse.conformal.calibration import CalibrationData
from nnfuse.conformal.neighborhoods import NeighborhoodSearch
from nnfuse.conformal.quantiles import compute_conformal_rank
from nnfuse.engine import Model, TrainingSet

_PROBABILITY_DECIMALS = 9
"""Removes the offset of 1e-12 that marks the winner of a tied vote."""
_TIE_BREAKING_NEIGHBOR_COUNT = 200


class SetPredictor:
    """Computes the prediction sets of a classification model.

    A vote of k neighbors gives few distinct probabilities, and a rare class often gets 0. Including every tie would
    put that class in every set, so ties are ordered by a second vote, of 200 neighbors with weight 1 / rank².

    Parameters
    ----------
    model : Model
        Defines the distance.
    training : TrainingSet
        The model's rows.
    calibration : CalibrationData
        Their out-of-fold probabilities.

    Attributes
    ----------
    class_counts : ndarray of shape (n_classes,)
        The number of calibration rows of each class.
    """

    def __init__(self, model: Model, training: TrainingSet, calibration: CalibrationData) -> None:
        self._model, self._training, self._calibration = model, training, calibration
        self._labels = training.labels[calibration.rows]
        self._probabilities = calibration.outputs.round(_PROBABILITY_DECIMALS)
        self.class_counts = np.bincount(self._labels, minlength=training.n_classes)
        self._thresholds_by_coverage: dict[float, tuple[Float64Array, Float64Array]] = {}

    def predict_sets(
        self, values: CompactArray, probabilities: Float64Array, predictions: Int64Array, coverage: float
    ) -> BoolArray:
        """Select the classes that reach their thresholds, and the predicted class.

        Parameters
        ----------
        values : ndarray of shape (n_queries, n_features)
        probabilities : ndarray of shape (n_queries, n_classes)
        predictions : ndarray of shape (n_queries,)
            The model's outputs for `values`.
        coverage : float

        Returns
        -------
        ndarray of bool of shape (n_queries, n_classes)
        """
        if coverage not in self._thresholds_by_coverage:
            self._thresholds_by_coverage[coverage] = self._compute_thresholds(coverage)
        min_probabilities, min_votes = self._thresholds_by_coverage[coverage]
        probabilities = probabilities.round(_PROBABILITY_DECIMALS)
        is_included = probabilities >= min_probabilities
        is_tied = (probabilities == min_probabilities) & (min_votes > 0)
        is_tied[np.arange(len(values)), predictions] = False
        if len(tied_queries := np.flatnonzero(is_tied.any(axis=1))):
            votes = self._compute_votes(self._search, self._training.labels, values[tied_queries])
            is_included[tied_queries] &= ~is_tied[tied_queries] | (votes >= min_votes)
        is_included[np.arange(len(values)), predictions] = True
        return is_included

    def _compute_thresholds(self, coverage: float) -> tuple[Float64Array, Float64Array]:
        """Return each class's minimum probability, and the minimum vote at exactly that probability."""
        ranks = np.array([compute_conformal_rank(count, coverage) for count in self.class_counts.tolist()])
        is_calibrated = ranks <= self.class_counts
        sorted_indices = (self.class_counts.cumsum() - ranks)[is_calibrated]
        min_probabilities, min_votes = np.zeros((2, len(ranks)))
        order = np.lexsort((self._probabilities, self._labels))
        min_probabilities[is_calibrated] = self._probabilities[order[sorted_indices]]
        is_tied = (self._probabilities == min_probabilities[self._labels]) & is_calibrated[self._labels]
        is_tied &= np.bincount(self._labels, is_tied)[self._labels] > 1
        votes = self._compute_calibration_votes(is_tied)
        order = np.lexsort((votes, self._probabilities, self._labels))
        min_votes[is_calibrated] = votes[order[sorted_indices]]
        return min_probabilities, min_votes

    def _compute_calibration_votes(self, is_selected: BoolArray) -> Float64Array:
        """Return the true class's vote within its fold for the selected calibration rows, and 0 for the others."""
        votes, rows = np.zeros(len(is_selected)), self._calibration.rows
        for train_indices, held_out in self._calibration.iter_folds():
            if len(selected := held_out[is_selected[held_out]]):
                fold_training = self._training.select_rows(train_indices)
                search = NeighborhoodSearch(self._model, fold_training, _TIE_BREAKING_NEIGHBOR_COUNT)
                class_votes = self._compute_votes(
                    search, fold_training.labels, self._training.compact_values[rows[selected]]
                )
                votes[selected] = class_votes[np.arange(len(selected)), self._labels[selected]]
        return votes

    def _compute_votes(self, search: NeighborhoodSearch, labels: Int64Array, values: CompactArray) -> Float64Array:
        """Return the tie-breaking votes, of shape (n_queries, n_classes). `labels` belong to the rows of `search`."""
        class_count = self._training.n_classes

        def summarize_batch(_: slice, rows: Int64Array, __: Float64Array) -> Float64Array:
            keys = labels[rows] + class_count * np.arange(len(rows))[:, None]
            weights = np.tile(1 / np.arange(1, rows.shape[1] + 1) ** 2, len(rows))
            votes = np.bincount(keys.ravel(), weights, len(rows) * class_count)
            return np.asarray(votes, np.float64).reshape(len(rows), class_count)

        return search.summarize_neighbors(values, summarize_batch, class_count)

    @cached_property
    def _search(self) -> NeighborhoodSearch:
        """The search among all training rows, which a model with continuous probabilities never needs."""
        return NeighborhoodSearch(self._model, self._training, _TIE_BREAKING_NEIGHBOR_COUNT)
