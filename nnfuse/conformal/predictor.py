"""The conformal interface of a fitted model, which calibrates on first use."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnfuse.array_types import BoolArray, CompactArray, Float64Array
from nnfuse.conformal.calibration import CalibrationData
from nnfuse.conformal.intervals import IntervalPredictor
from nnfuse.conformal.quantiles import count_required_scores
from nnfuse.conformal.sets import SetPredictor
from nnfuse.engine import Model, Predictor
from nnfuse.engine.subject_routing import RoutedPredictor
from nnfuse.methods import make_method

_MAX_NAMED_CLASSES = 5


class ConformalPredictor:
    """Adds prediction intervals or prediction sets to a fitted model. Constructing it computes nothing.

    Concurrent first calls may each calibrate, with equal results. The two fits of a `RoutedPredictor` have
    different errors, so each is calibrated separately.

    Parameters
    ----------
    predictor : Predictor
        The fitted model and its training rows.
    calibration : CalibrationData, optional
        Stored out-of-fold outputs. By default, the first use computes them by refitting.

    Attributes
    ----------
    calibration : CalibrationData or None
        None until it is given or computed.
    """

    def __init__(self, predictor: Predictor, calibration: CalibrationData | None = None) -> None:
        self._predictor, self.calibration = predictor, calibration

    def predict_intervals(
        self, values: CompactArray, predictions: Float64Array, coverage: float, predictor: Predictor | None = None
    ) -> Float64Array:
        """Compute intervals that contain the true value with probability `coverage`.

        Parameters
        ----------
        values : ndarray of shape (n_queries, n_features)
        predictions : ndarray of shape (n_queries,)
            The model's predictions for `values`.
        coverage : float
            Above 0 and below 1.
        predictor : Predictor, optional
            The model with the identifiers of `values`, if it was given them for predicting.

        Returns
        -------
        ndarray of shape (n_queries, 2)
            Lower and upper bounds.

        Raises
        ------
        InputError
            If there are too few calibration rows for `coverage`.
        """

        def compute_intervals(conformal: ConformalPredictor, rows: BoolArray | slice) -> Float64Array:
            return conformal._interval_predictor.predict_intervals(values[rows], predictions[rows], coverage)

        return self._dispatch_queries(values, predictor or self._predictor, compute_intervals)

    def predict_sets(
        self, values: CompactArray, probabilities: Float64Array, coverage: float, predictor: Predictor | None = None
    ) -> BoolArray:
        """Compute sets that contain the true class with probability `coverage` or more, whichever class that is.

        Parameters
        ----------
        values : ndarray of shape (n_queries, n_features)
        probabilities : ndarray of shape (n_queries, n_classes)
            The model's probabilities for `values`.
        coverage : float
            Above 0 and below 1.
        predictor : Predictor, optional
            The model with the identifiers of `values`, if it was given them for predicting.

        Returns
        -------
        ndarray of bool of shape (n_queries, n_classes)
            Each row includes the predicted class.
        """
        predictions = self._predictor.apply_decision_rule(probabilities)

        def compute_sets(conformal: ConformalPredictor, rows: BoolArray | slice) -> BoolArray:
            return conformal._set_predictor.predict_sets(values[rows], probabilities[rows], predictions[rows], coverage)

        return self._dispatch_queries(values, predictor or self._predictor, compute_sets)

    def _dispatch_queries(
        self,
        values: CompactArray,
        predictor: Predictor,
        compute: Callable[["ConformalPredictor", BoolArray | slice], NDArray[Any]],
    ) -> NDArray[Any]:
        """Call `compute` for each query with the calibration of the fit that `predictor` routes it to."""
        results = compute(self, slice(None))
        if isinstance(predictor, RoutedPredictor) and (is_known := predictor.detect_known_subjects(values)).any():
            results[is_known] = compute(self._known_subject_conformal, is_known)
        return results

    @cached_property
    def _known_subject_conformal(self) -> "ConformalPredictor":
        """The conformal predictor of a `RoutedPredictor`'s fit for known subjects."""
        assert isinstance(self._predictor, RoutedPredictor)
        return ConformalPredictor(self._predictor.known_subject_predictor, self.ensure_calibration().known_subjects)

    def collect_warnings(self, coverage: float) -> list[str]:
        """Calibrate, and name the classes that are in every set because they have too few rows for `coverage`.

        Parameters
        ----------
        coverage : float

        Returns
        -------
        list of str
            At most one warning.

        Raises
        ------
        InputError
            If a regression model has too few calibration rows for `coverage`.
        """
        training, required_count = self._predictor.training, count_required_scores(coverage)
        if training.target.task == "regression":
            self._interval_predictor.get_score_quantile(coverage)
            return []
        labels = np.flatnonzero(self._set_predictor.class_counts < required_count)
        names = ", ".join(f"'{training.classes[label]}'" for label in labels[:_MAX_NAMED_CLASSES])
        names += f" and {len(labels) - _MAX_NAMED_CLASSES:,} more" * (len(labels) > _MAX_NAMED_CLASSES)
        warning = (
            f"Every prediction set contains {names}: at coverage {coverage}, a class needs at least "
            f"{required_count:,} calibration rows to be excluded."
        )
        return [warning] if len(labels) else []

    def ensure_calibration(self) -> CalibrationData:
        """Return `calibration`, after computing it if necessary."""
        if self.calibration is None:
            self.calibration = CalibrationData.from_refits(self._predictor.model.method, self._predictor.training)
        return self.calibration

    def _get_distance_model(self) -> Model:
        """Return the model that defines neighborhoods. Weights learned after a transformer fit no raw feature."""
        predictor = self._predictor
        if predictor.prepared.transform:
            return Model(make_method("knn", {}, task=predictor.model.method.task))
        return predictor.model.with_scale(predictor.prepared.scale)

    @cached_property
    def _interval_predictor(self) -> IntervalPredictor:
        """The calibrated intervals of a regression model."""
        return IntervalPredictor(self._get_distance_model(), self._predictor.training, self.ensure_calibration())

    @cached_property
    def _set_predictor(self) -> SetPredictor:
        """The calibrated sets of a classification model."""
        return SetPredictor(self._get_distance_model(), self._predictor.training, self.ensure_calibration())
