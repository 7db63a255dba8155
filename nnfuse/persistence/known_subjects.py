"""The part of a model file that holds the fit for known subjects, and the data that routes queries to it."""

from collections.abc import Mapping
from math import isfinite
from typing import Any

import numpy as np

from nnfuse.array_types import NamedArrays
from nnfuse.engine import TrainingSet
from nnfuse.engine.array_checks import check_condition, check_shape
from nnfuse.engine.subject_routing import RoutedPredictor, SubjectRouter
from nnfuse.model_selection.leakage import SubjectSource

HEADER_KEY = "known_subjects"
_ARRAY_PREFIX, _HASHES_NAME = "known_subjects/", "subject_hashes"


def serialize_known_subjects(
    predictor: RoutedPredictor, fitted_array_prefix: str
) -> tuple[dict[str, Any], NamedArrays]:
    """Return the header entry and the arrays of `predictor`, whose fitted arrays also get `fitted_array_prefix`."""
    model, router = predictor.known_subject_predictor.model, predictor.router
    stem = router.source.stem if router.source else None
    header = {
        "method": model.method.to_json(),
        "feature": router.feature_index,
        "column": router.source and router.source.column,
        "stem": stem and [stem.start, stem.stop],
        "max_distance": router.max_distance,
    }
    arrays = {_ARRAY_PREFIX + fitted_array_prefix + name: array for name, array in model.get_stored_arrays().items()}
    return header, arrays | {_HASHES_NAME: router.subject_hashes}


def select_known_subject_arrays(arrays: NamedArrays) -> NamedArrays:
    """Return the arrays of the fit for known subjects, under the names that they would have as the main model."""
    return {name.removeprefix(_ARRAY_PREFIX): arrays[name] for name in arrays if name.startswith(_ARRAY_PREFIX)}


def read_router(stored: Mapping[str, Any], arrays: NamedArrays, training: TrainingSet) -> SubjectRouter:
    """Parse and validate the header entry `stored`. Raises ValueError, TypeError or KeyError if it is malformed."""
    index, column, stem = stored["feature"], stored["column"], stored["stem"]
    check_condition(
        index is None or (type(index) is int and index in np.flatnonzero(training.nominal)),
        f"the subject feature is {index!r}; expected the index of a nominal feature",
    )
    has_valid_stem = stem is None or (len(stem) == 2 and all(isinstance(bound, int | None) for bound in stem))
    check_condition(
        has_valid_stem and isinstance(column, str | None) and isfinite(stored["max_distance"]),
        f"'{HEADER_KEY}' has an invalid column, stem or max_distance",
    )
    source = None if column is None else SubjectSource(column, stem and slice(*stem))
    return SubjectRouter(index, source, check_shape(arrays, _HASHES_NAME, np.int64, None), stored["max_distance"])
