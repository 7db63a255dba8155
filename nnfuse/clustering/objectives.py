"""The quantities that clustering minimizes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nnfuse.array_types import Float64Array
from nnfuse.clustering.space import Assignment, ClusterSpace
from nnfuse.metrics import get_metric_class
from nnfuse.metrics.minkowski import Euclidean
from nnfuse.parameters import hide_default, make_choice_parameter

OBJECTIVE = hide_default(
    make_choice_parameter(
        "objective",
        ["auto", "sse", "mean_distance", "quantization"],
        "the quantity to minimise; auto is sse under euclidean, otherwise mean_distance",
    )
)


def resolve_objective(parameters: Mapping[str, Any]) -> str:
    """Return the name of the objective for a method's parsed `parameters`, with "auto" resolved from the metric."""
    objective: str = parameters.get("objective", "auto")
    if objective != "auto":
        return objective
    return "sse" if issubclass(get_metric_class(parameters["metric"]["name"]), Euclidean) else "mean_distance"


def compute_objective(
    objective: str, space: ClusterSpace, assignment: Assignment, k: int, penalty: float | None = None
) -> Float64Array:
    """Compute an objective for each centroid set.

    Parameters
    ----------
    objective : {"sse", "mean_distance", "quantization"}
        The sum of squared row-to-centroid distances, their mean distance, or the mean over clusters of the mean
        distance (Malini Devi et al., Eq. 7).
    space : ClusterSpace
        The rows.
    assignment : Assignment
        Their nearest centroids.
    k : int
        The number of centroids per set.
    penalty : float, optional
        Eq. 7 rewards empty and singleton clusters, so in a search each contributes this value instead. By default,
        Eq. 7 is computed over the non-empty clusters.

    Returns
    -------
    ndarray of shape (n_sets,)
        Lower is better.
    """
    terms = space.to_distances(assignment.totals, 2 if objective == "sse" else 1)
    terms *= space.weights
    if objective != "quantization":
        return terms.sum(axis=1) / (1.0 if objective == "sse" else space.weights.sum())  # type: ignore[no-any-return]
    set_count = len(terms)
    bins = (assignment.clusters + k * np.arange(set_count)[:, None]).ravel()
    sums, sizes = (
        np.bincount(bins, weights, set_count * k).reshape(set_count, k)
        for weights in (terms.ravel(), np.tile(space.weights, set_count))
    )
    means = sums / np.maximum(sizes, 1)
    errors: Float64Array = (
        means.sum(axis=1) / (sizes > 0).sum(axis=1)
        if penalty is None
        else np.where(sizes > 1, means, penalty).mean(axis=1)
    )
    return errors
