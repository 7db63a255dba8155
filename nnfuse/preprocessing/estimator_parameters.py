"""Inspection of imported estimators: nested components, missing-value support and class labels in parameters."""

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from numbers import Integral, Real
from typing import Any

import numpy as np

from nnfuse.data.table import TrainingSet, find_class_index
from nnfuse.exceptions import InputError


def is_pipeline(estimator: Any) -> bool:
    """Return whether `estimator` is a scikit-learn or imbalanced-learn `Pipeline`."""
    return any(
        base.__module__ == "sklearn.pipeline" and base.__name__ == "Pipeline" for base in type(estimator).__mro__
    )


def flatten_pipeline(estimator: Any) -> list[Any]:
    """List the stages of a pipeline in order, expanding nested pipelines.

    Parameters
    ----------
    estimator : object
        A pipeline, or any other estimator, which is then the only stage.

    Returns
    -------
    list
        The stages, without `"passthrough"` and None.
    """
    if is_pipeline(estimator):
        return [stage for _, member in estimator.steps for stage in flatten_pipeline(member)]
    return [] if estimator is None or isinstance(estimator, str) else [estimator]


def iter_estimators(root: Any, opaque_modules: tuple[str, ...] = ()) -> Iterator[Any]:
    """Traverse an estimator and the estimators in its attributes, depth first, visiting each once.

    Parameters
    ----------
    root : object
        An estimator, transformer or sampler.
    opaque_modules : tuple of str
        Modules whose meta-estimators are not descended into.

    Yields
    ------
    object
        Each instance that has `fit` or `fit_resample`.
    """
    pending, visited = [root], set()
    while pending:
        value = pending.pop()
        if id(value) in visited or isinstance(value, type):
            continue
        visited.add(id(value))
        if isinstance(value, list | tuple):
            pending += reversed(value)
        elif hasattr(value, "__dict__") and (hasattr(value, "fit") or hasattr(value, "fit_resample")):
            yield value
            if type(value).__module__ not in opaque_modules:
                pending += reversed(vars(value).values())


def get_sklearn_tags(estimator: Any) -> Any:
    """Return the scikit-learn tags of an instance, or None if it has none."""
    try:
        return estimator.__sklearn_tags__()
    except AttributeError:  # also raised by a meta-estimator around an untagged class
        return None


def supports_nan(estimator: Any) -> bool:
    """Return whether `estimator` declares the `allow_nan` tag, looking inside pipelines and hyperparameter searches."""
    if is_pipeline(estimator):
        return all(map(supports_nan, flatten_pipeline(estimator)))
    if any(base.__name__ == "BaseSearchCV" for base in type(estimator).__mro__):
        return supports_nan(estimator.estimator)
    tags = get_sklearn_tags(estimator)
    return bool(tags and tags.input_tags.allow_nan)


def has_missing_sentinel(estimator: Any) -> bool:
    """Return whether the estimator's `missing_values` parameter is a finite number, such as 0 or -999."""
    sentinel = getattr(estimator, "missing_values", None)
    return isinstance(sentinel, Real) and math.isfinite(sentinel)


def contains_imputer(estimator: Any) -> bool:
    """Return whether `estimator`, or one nested in it, is meant to process missing values.

    That is a class named like an imputer, one with a `missing_values` parameter, or a transformer from outside
    scikit-learn that declares `allow_nan`. In scikit-learn, that tag also marks scalers that only propagate NaN.
    """
    return any(
        any("impute" in base.__name__.casefold() for base in type(nested).__mro__)
        or "missing_values" in vars(nested)
        or (
            hasattr(nested, "transform")
            and not (is_pipeline(nested) or type(nested).__module__.startswith("sklearn."))
            and supports_nan(nested)
        )
        for nested in iter_estimators(estimator)
    )


_MAPPING_PARAMETERS = ("class_weight", "class_weights", "sampling_strategy", "shrinkage")
_SCALAR_PARAMETERS = ("pos_label", "outlier_label")
_GRID_PARAMETERS = ("param_grid", "param_distributions")
_BINARIZING_MODULES = ("sklearn.multiclass",)
"""Their inner estimators are fitted on binary problems, whose labels 0 and 1 are not the user's classes."""


def translate_label_parameters(estimator: Any, training: TrainingSet) -> Any:
    """Replace the class labels in an estimator's parameters, nested ones included, by label codes.

    Parameters
    ----------
    estimator : object
        An unfitted estimator. It is not modified.
    training : TrainingSet
        The rows that it will be fitted on. Code i is the i-th class that has a row.

    Returns
    -------
    object
        A translated copy, or `estimator` if no parameter contains a label.

    Raises
    ------
    InputError
        If a label is not a class of the data set.
    """
    if not (training.n_classes and any(_iter_label_parameters(estimator))):
        return estimator
    estimator, translator = deepcopy(estimator), _LabelTranslator(training)
    for owner, parameter, value in list(_iter_label_parameters(estimator)):
        setattr(owner, parameter, translator.translate_value(parameter, value))
    return estimator


def _iter_label_parameters(estimator: Any) -> Iterator[tuple[Any, str, Any]]:
    """Yield (owner, parameter name, value) for each parameter that may contain class labels."""
    for owner in iter_estimators(estimator, _BINARIZING_MODULES):
        for parameter, value in vars(owner).items():
            is_constant_label = parameter == "constant" and getattr(owner, "strategy", None) == "constant"
            if parameter in _GRID_PARAMETERS or _contains_labels(parameter, value) or is_constant_label:
                yield owner, parameter, value


def _contains_labels(parameter: str, value: Any) -> bool:
    """Return whether `value` consists of labels, as opposed to an option such as "balanced" or a ratio."""
    if parameter in _SCALAR_PARAMETERS:
        return isinstance(value, str | Real) and value != "most_frequent"
    if parameter == "sampling_strategy" and isinstance(value, list | tuple):
        return True
    return parameter in _MAPPING_PARAMETERS and isinstance(value, Mapping)


class _LabelTranslator:
    """Maps the labels of a data set to the codes of one training set."""

    def __init__(self, training: TrainingSet) -> None:
        self._classes = training.classes or tuple(map(str, range(training.n_classes)))
        self._codes = {index: code for code, index in enumerate(np.unique(training.labels).tolist())}

    def translate_value(self, parameter: str, value: Any) -> Any:
        """Translate one parameter value, omitting the classes that have no training row."""
        if parameter in _GRID_PARAMETERS:
            return [self._translate_grid(grid) for grid in (value if isinstance(value, Sequence) else [value])]
        labels = value if isinstance(value, Mapping | list | tuple) else [value]
        indices = {label: self._find_class_index(label, parameter) for label in labels}
        codes = {label: self._codes[index] for label, index in indices.items() if index in self._codes}
        if isinstance(value, Mapping):
            return {code: value[label] for label, code in codes.items()}
        if isinstance(value, list | tuple):
            return list(codes.values())
        if not codes:
            raise InputError(f"{parameter} names the class '{value}', which has no training row in this fold.")
        return codes[value]

    def _translate_grid(self, grid: Mapping[str, Any]) -> dict[str, Any]:
        """Translate the candidates of a scikit-learn search grid."""
        translated = dict(grid)
        for path, candidates in grid.items():
            parameter = path.rpartition("__")[2]
            if isinstance(candidates, list | tuple):
                translated[path] = [
                    self.translate_value(parameter, value) if _contains_labels(parameter, value) else value
                    for value in candidates
                ]
        return translated

    def _find_class_index(self, label: Any, parameter: str) -> int:
        """Match a label by text, then by numeric value. If no class is numeric, an integer is a class index."""
        if str(label) not in self._classes and isinstance(label, Real):
            numeric_names = [_parse_number(name) for name in self._classes]
            if label in numeric_names:
                return numeric_names.index(float(label))
            is_index = (
                isinstance(label, Integral) and not isinstance(label, bool) and 0 <= int(label) < len(numeric_names)
            )
            if is_index and all(number is None for number in numeric_names):
                return int(float(label))
        return find_class_index(str(label), self._classes, parameter)


def _parse_number(text: str) -> float | None:
    """Return the numeric value of a class name, or None."""
    try:
        return float(text)
    except ValueError:
        return None
