"""One predictor for both new and known subjects.

A fit on grouped folds learns to ignore what identifies a subject, which is right for new subjects and loses accuracy
on further rows of the training subjects. An ungrouped fit has the opposite bias. Each query goes to one of the two.
"""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnfuse.array_types import BoolArray, CompactArray, Float64Array, Int64Array
from nnfuse.data.quality_checks import sample_row_indices
from nnfuse.data.readers.raw_table import RawColumn
from nnfuse.data.table import TrainingSet
from nnfuse.engine.base import MethodSpec
from nnfuse.engine.explanation import NeighborExplanation
from nnfuse.engine.predictor import Predictor
from nnfuse.model_selection.leakage import SubjectSource

_DISTANCE_SAMPLE_ROWS = 2000
_KNOWN_DISTANCE_QUANTILE = 0.97
"""Without an identifier, this fraction of the further rows of known subjects is routed to the ungrouped fit."""


@dataclass(frozen=True, eq=False)
class SubjectRouter:
    """The data that decides whether a query belongs to a training subject. The first that applies is used.

    Attributes
    ----------
    feature_index : int or None
        A nominal feature whose categories are the training subjects.
    source : SubjectSource or None
        An identifier column, which a query file may lack.
    subject_hashes : ndarray of shape (n_subjects,)
        The hashes of the training subjects in `source`.
    max_distance : float
        The largest distance from a query of a known subject to its nearest training row, in the ungrouped fit.
    """

    feature_index: int | None
    source: SubjectSource | None
    subject_hashes: Int64Array
    max_distance: float = 0.0


class RoutedPredictor(Predictor):
    """A predictor for new subjects that delegates the rows of known subjects to a second predictor.

    The inherited attributes, the decision rule and `kneighbors` are those of the predictor for new subjects.

    Parameters
    ----------
    new_subject_predictor : Predictor
        Fitted with groups, on the result of `mask_subject_feature`.
    known_subject_predictor : Predictor
        Fitted on the same rows, without groups.
    router : SubjectRouter
    """

    def __init__(
        self, new_subject_predictor: Predictor, known_subject_predictor: Predictor, router: SubjectRouter
    ) -> None:
        super().__init__(new_subject_predictor.model, new_subject_predictor.training, new_subject_predictor._runner)
        self._new_subject_predictor, self.known_subject_predictor = new_subject_predictor, known_subject_predictor
        self.router = router
        self._subjects: NDArray[np.int64] | None = None

    def with_identifiers(self, identifiers: Mapping[str, RawColumn]) -> "RoutedPredictor":
        """Return a copy for one set of queries, whose identifier columns have the shape (n_queries,)."""
        predictor, source = copy(self), self.router.source
        if source and source.column in identifiers:
            predictor._subjects = source.hash_subjects(identifiers[source.column])
        return predictor

    def detect_known_subjects(self, values: CompactArray) -> BoolArray:
        """Return the mask of the queries, of shape (n_queries, n_features), that belong to a training subject."""
        if self.router.feature_index is not None:
            return np.asarray(values[:, self.router.feature_index] >= 0)
        subjects = np.zeros(len(values), np.int64) if self._subjects is None else self._subjects
        is_known = np.isin(subjects, self.router.subject_hashes)
        if len(unidentified := np.flatnonzero(subjects == 0)):
            distances = self.known_subject_predictor.kneighbors(values[unidentified], 1)[1][:, 0]
            is_known[unidentified] = distances <= self.router.max_distance
        return is_known

    def predict(self, values: CompactArray) -> NDArray[Any]:
        """Predict each query's class or value; see `Predictor.predict`."""
        if self.training.n_classes and self.model.class_multipliers is not None:
            return self.apply_decision_rule(self.predict_proba(values))
        return self._dispatch_queries(values, lambda predictor, queries: [predictor.predict(queries)])[0]

    def predict_proba(self, values: CompactArray) -> Float64Array:
        """Predict each query's class probabilities; see `Predictor.predict_proba`."""
        return self._dispatch_queries(values, lambda predictor, queries: [predictor.predict_proba(queries)])[0]

    def explain_predictions(self, values: CompactArray, max_rows: int) -> tuple[Float64Array, NeighborExplanation]:
        """Explain each query by the fit that predicts it; see `Predictor.explain_predictions`."""

        def explain_queries(predictor: Predictor, queries: CompactArray) -> list[NDArray[Any]]:
            outputs, explanation = predictor.explain_predictions(queries, max_rows)
            return [outputs, *explanation]

        outputs, *arrays = self._dispatch_queries(values, explain_queries)
        return outputs, NeighborExplanation(*arrays)

    def _dispatch_queries(
        self, values: CompactArray, compute: Callable[[Predictor, CompactArray], list[NDArray[Any]]]
    ) -> list[NDArray[Any]]:
        """Call `compute` for the queries of each predictor, and merge the resulting arrays in query order."""
        is_known = self.detect_known_subjects(values)
        if not is_known.any():
            return compute(self._new_subject_predictor, values)
        results = compute(self.known_subject_predictor, values[is_known])
        if is_known.all():
            return results
        order = np.argsort(np.argsort(~is_known, kind="stable"))
        new_results = compute(self._new_subject_predictor, values[~is_known])
        return [np.concatenate(pair)[order] for pair in zip(results, new_results, strict=True)]


def mask_subject_feature(training: TrainingSet, feature_index: int | None) -> TrainingSet:
    """Return `training` with the feature at `feature_index`, if any, missing in every row, so that fits ignore it."""
    if feature_index is None:
        return training
    values = training.values.copy()
    values[:, feature_index] = np.nan
    return replace(training, compact_values=values)


def fit_routed_predictor(
    method: MethodSpec, training: TrainingSet, router: SubjectRouter, *, seed: int, score: str | None
) -> Predictor:
    """Fit a method with and without groups.

    Parameters
    ----------
    method : MethodSpec
        The method to fit.
    training : TrainingSet
        The rows, with their groups and any subject feature.
    router : SubjectRouter
        Its `max_distance` is computed here.
    seed : int
        The seed of both fits.
    score : str or None
        The score that tuning optimizes.

    Returns
    -------
    Predictor
        A `RoutedPredictor`, unless the two fits are equal, as they are for a method that learns nothing.
    """
    grouped = Predictor.fit(method, mask_subject_feature(training, router.feature_index), seed=seed, score=score)
    ungrouped = Predictor.fit(method, replace(training, groups=None), seed=seed, score=score)
    if router.feature_index is not None:
        return RoutedPredictor(grouped, ungrouped, router)
    arrays = grouped.model.get_stored_arrays(), ungrouped.model.get_stored_arrays()
    is_equal = grouped.model.method.to_json() == ungrouped.model.method.to_json() and all(
        np.array_equal(array, arrays[1].get(name, ())) for name, array in arrays[0].items()
    )
    if is_equal or len(ungrouped.prepared.training) < 2:
        return grouped
    return RoutedPredictor(grouped, ungrouped, replace(router, max_distance=compute_max_known_distance(ungrouped)))


def compute_max_known_distance(predictor: Predictor) -> float:
    """Compute `SubjectRouter.max_distance` from the leave-one-out distances of a sample of `predictor`'s rows."""
    queries = predictor.training.values[sample_row_indices(len(predictor.training), _DISTANCE_SAMPLE_ROWS)]
    distances = predictor.kneighbors(queries, 2)[1][:, 1]  # a training row is its own nearest neighbor
    return float(np.quantile(distances, _KNOWN_DISTANCE_QUANTILE, method="higher"))
