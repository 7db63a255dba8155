"""The out-of-fold outputs that conformal prediction is calibrated on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from nnfuse.array_types import BoolArray, Float64Array, Int64Array, NamedArrays
from nnfuse.engine import (
    EvaluationFailure,
    EvaluationResult,
    MethodSpec,
    TrainingSet,
    evaluate_methods,
    find_k_limit_violation,
)
from nnfuse.engine.array_checks import check_condition, check_finite, check_shape
from nnfuse.exceptions import InputError
from nnfuse.model_selection.fold_assignment import assign_folds
from nnfuse.model_selection.splits import Splits
from nnfuse.scoring import ScoringInput

REFIT_FOLD_COUNT = 5
_SUFFICIENT_ROWS, _SUFFICIENT_STRATUM_ROWS = 20_000, 200
"""Refitting stops once this many rows or groups are held out, with this many rows, or all, of each class."""
_UNTESTED = -1
_FOLDS_KEY, _OUTPUTS_KEY, _TIME_SERIES_KEY = "calibration/folds", "calibration/outputs", "calibration/time_ordered"
_KNOWN_SUBJECTS_PREFIX = "known_subjects/"


@dataclass(frozen=True, eq=False)
class CalibrationData:
    """One output for each held-out training row, from a model that was fitted without the row's fold.

    Attributes
    ----------
    test_folds : ndarray of shape (n_training_rows,)
        The fold that held out each row; −1 if none did.
    outputs : ndarray of shape (n_held_out_rows,)
        In row order: the predicted value for regression, or the probability of the row's true class.
    is_time_series : bool
        Whether each fold's model was fitted on earlier folds only.
    known_subjects : CalibrationData or None
        For a `RoutedPredictor`, the outputs of its fit for known subjects.
    """

    test_folds: Int64Array
    outputs: Float64Array
    is_time_series: bool = False
    known_subjects: "CalibrationData | None" = None

    @classmethod
    def from_cross_validation(cls, splits: Splits, row_indices: Int64Array, scoring_input: ScoringInput) -> Self:
        """Reuse the predictions of a cross-validation.

        Parameters
        ----------
        splits : Splits
            The folds, of which the first repeat was evaluated in whole or in part.
        row_indices : ndarray of shape (n_held_out_rows,)
            The training row of each prediction.
        scoring_input : ScoringInput
            The predictions, with probabilities for classification.

        Returns
        -------
        CalibrationData
        """
        test_folds = np.full(splits.test_fold.shape[1], _UNTESTED)
        test_folds[row_indices] = splits.test_fold[0, row_indices]
        outputs = _select_outputs(scoring_input.y_true, scoring_input.y_pred, scoring_input.probabilities)
        return cls(test_folds, outputs[np.argsort(row_indices)], splits.is_time_series)

    @classmethod
    def from_refits(cls, method: MethodSpec, training: TrainingSet) -> Self:
        """Cross-validate a fitted model's method on its training rows, without splitting a group.

        Parameters
        ----------
        method : MethodSpec
            The model's final parameters. k is reduced where it exceeds a fold's training set.
        training : TrainingSet
            The model's rows before preprocessing.

        Returns
        -------
        CalibrationData
            Equal for equal arguments, because the seed is fixed.
        """
        if len(training) < 2:
            raise InputError("Calibration for coverage needs at least 2 training rows; the model has 1.")
        strata, targets = training.target.strata, training.target.y
        folds = assign_folds(strata, training.groups, REFIT_FOLD_COUNT, np.random.default_rng(0))
        outputs, is_tested = np.empty(len(training)), np.zeros(len(training), np.bool_)
        for fold in np.unique(folds):
            is_test = folds == fold
            result = _evaluate_fold(method, training.select_rows(~is_test), training.select_rows(is_test))
            outputs[is_test] = _select_outputs(targets[is_test], result.predictions, result.probabilities)
            is_tested |= is_test
            if _is_sufficient(is_tested, strata, training.groups):
                break
        return cls(np.where(is_tested, folds, _UNTESTED), outputs[is_tested])

    @classmethod
    def from_arrays(cls, arrays: NamedArrays, row_count: int) -> Self | None:
        """Validate and read the calibration arrays of a model file.

        Parameters
        ----------
        arrays : mapping of str to ndarray
            All arrays of the file.
        row_count : int
            The number of training rows.

        Returns
        -------
        CalibrationData or None
            None if the file has no calibration.

        Raises
        ------
        ValueError, KeyError
            If an array is inconsistent or missing.
        """
        if _FOLDS_KEY not in arrays:
            return None
        test_folds = check_shape(arrays, _FOLDS_KEY, np.int16, row_count).astype(np.int64)
        is_time_series = bool(check_shape(arrays, _TIME_SERIES_KEY, np.bool_, 1)[0])
        has_training_rows = test_folds.min() == _UNTESTED or (np.ptp(test_folds) > 0 and not is_time_series)
        check_condition(
            test_folds.min() >= _UNTESTED and test_folds.max() >= 0 and has_training_rows,
            f"{_FOLDS_KEY} does not divide the rows into training and test rows",
        )
        outputs = check_finite(arrays, _OUTPUTS_KEY, int(np.sum(test_folds >= 0)))
        known_arrays = {
            key: arrays[_KNOWN_SUBJECTS_PREFIX + key]
            for key in (_FOLDS_KEY, _OUTPUTS_KEY, _TIME_SERIES_KEY)
            if _KNOWN_SUBJECTS_PREFIX + key in arrays
        }
        return cls(test_folds, outputs, is_time_series, cls.from_arrays(known_arrays, row_count))

    def to_arrays(self) -> NamedArrays:
        """Return the arrays that a model file stores, by name."""
        known_arrays = self.known_subjects.to_arrays() if self.known_subjects else {}
        return {
            **{_KNOWN_SUBJECTS_PREFIX + key: array for key, array in known_arrays.items()},
            _FOLDS_KEY: self.test_folds.astype(np.int16),
            _OUTPUTS_KEY: self.outputs,
            _TIME_SERIES_KEY: np.array([self.is_time_series]),
        }

    @property
    def rows(self) -> Int64Array:
        """The training row of each output, of shape (n_held_out_rows,)."""
        return np.flatnonzero(self.test_folds != _UNTESTED)

    def iter_folds(self) -> Iterator[tuple[Int64Array, Int64Array]]:
        """Yield each fold's training row indices, and the indices of its held-out rows in `outputs`."""
        output_folds = self.test_folds[self.rows]
        for fold in np.unique(output_folds):
            is_training = self.test_folds < fold if self.is_time_series else self.test_folds != fold
            yield np.flatnonzero(is_training), np.flatnonzero(output_folds == fold)


def _select_outputs(
    y_true: Int64Array | Float64Array, y_pred: Int64Array | Float64Array, probabilities: Float64Array | None
) -> Float64Array:
    """Return each true class's probability or, without probabilities, the predicted values."""
    if probabilities is None:
        return y_pred.astype(np.float64)
    return np.asarray(probabilities[np.arange(len(y_true)), y_true.astype(np.int64)])


def _evaluate_fold(method: MethodSpec, training: TrainingSet, test_set: TrainingSet) -> EvaluationResult:
    """Fit `method` on `training`, and predict `test_set`. A failure is raised."""
    if violation := find_k_limit_violation(method, len(training)):
        method = method.with_parameters({"k": violation.max_k})
    (result,) = evaluate_methods([method], training, test_set.compact_values, seed=0, probabilities=True)
    if isinstance(result, EvaluationFailure):
        raise result.error
    return result


def _is_sufficient(is_tested: BoolArray, strata: Int64Array, groups: Int64Array | None) -> bool:
    """Test whether further folds would barely change the quantiles."""
    unit_count = is_tested.sum() if groups is None else len(np.unique(groups[is_tested]))
    required_counts = np.bincount(strata).clip(max=_SUFFICIENT_STRATUM_ROWS)
    return bool(unit_count >= _SUFFICIENT_ROWS and (np.bincount(strata, is_tested) >= required_counts).all())
