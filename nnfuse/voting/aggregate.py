"""Combine the targets of each query's neighbors into a regression prediction: mean, median or local ridge fit."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from nnfuse.array_types import Float64Array
from nnfuse.jit import kernel
from nnfuse.parameters import hide_default, make_choice_parameter, make_number_parameter
from nnfuse.search import TIE_TOLERANCE, DistanceSpec
from nnfuse.search.neighbors import sort_by_key
from nnfuse.voting.vote import WeightedNeighbors

AGGREGATE = make_choice_parameter(
    "aggregate", ["mean", "median", "linear"], "how the neighbours' targets combine; linear is a local ridge fit"
)
RIDGE = hide_default(
    make_number_parameter(
        "ridge", 1, 1e-6, 1e6, "the penalty of aggregate: linear, relative to the total local variance"
    )
)
_SOLVER_TOLERANCE = 1e-24
"""The squared residual norm, relative to its initial value, at which conjugate gradients stop."""


class LocalCoordinates(NamedTuple):
    """The predictors of a local linear fit.

    Attributes
    ----------
    distance_spec : DistanceSpec
        Supplies the scaling of each coordinate, and the number of leading numeric coordinates.
    rows : ndarray of shape (n_points, n_coordinates)
        The training points in the metric's coordinates.
    queries : ndarray of shape (n_queries, n_coordinates)
        The queries in the same coordinates.
    """

    distance_spec: DistanceSpec
    rows: Float64Array
    queries: Float64Array


def aggregate_targets(
    neighbors: WeightedNeighbors,
    targets: Float64Array,
    parameters: Mapping[str, Any],
    get_coordinates: Callable[[], LocalCoordinates],
) -> Float64Array:
    """Predict one value for each query from its weighted neighbors.

    Parameters
    ----------
    neighbors : WeightedNeighbors
        The neighbors of each query, with distance weights already applied.
    targets : ndarray of shape (n_points,)
        The target of each training point.
    parameters : mapping
        The regressor's parameters, including `aggregate` and `ridge`.
    get_coordinates : callable
        Called only for `aggregate: linear`.

    Returns
    -------
    ndarray of shape (n_queries,)
        The predictions.
    """
    if parameters[AGGREGATE.name] == "mean":
        return compute_weighted_means(neighbors, targets)
    if parameters[AGGREGATE.name] == "median":
        return _compute_weighted_medians(neighbors, targets)
    distance_spec, rows, queries = get_coordinates()
    return _fit_local_ridges(
        neighbors,
        targets,
        rows,
        queries,
        distance_spec.weights,
        distance_spec.numeric_count,
        float(parameters["ridge"]),
    )


@kernel
def compute_weighted_means(neighbors: WeightedNeighbors, targets: Float64Array) -> Float64Array:
    """Compute the weighted mean of each query's neighbor targets.

    Parameters
    ----------
    neighbors : WeightedNeighbors
        The neighbors of each query.
    targets : ndarray of shape (n_points,)
        The target of each training point.

    Returns
    -------
    ndarray of shape (n_queries,)
        NaN for a query without neighbors.
    """
    means = np.empty(len(neighbors.starts))
    for query in range(len(means)):
        weighted_sum = total_weight = 0.0
        for entry in range(neighbors.starts[query], neighbors.ends[query]):
            weighted_sum += neighbors.weights[entry] * targets[neighbors.points[entry]]
            total_weight += neighbors.weights[entry]
        means[query] = weighted_sum / total_weight if total_weight > 0 else np.nan
    return means


@kernel
def _compute_weighted_medians(neighbors: WeightedNeighbors, targets: Float64Array) -> Float64Array:
    """Compute weighted medians. If half the weight ends exactly between two targets, use their midpoint."""
    medians = np.empty(len(neighbors.starts))
    values, entries = np.empty(len(neighbors.points)), np.empty(len(neighbors.points), np.int64)
    for query in range(len(medians)):
        start, end, total_weight = neighbors.starts[query], neighbors.ends[query], 0.0
        for entry in range(start, end):
            values[entry], entries[entry] = targets[neighbors.points[entry]], entry
            total_weight += neighbors.weights[entry]
        sort_by_key(values, entries, start, end)
        lower = upper = np.nan
        cumulative_weight = 0.0
        for index in range(start, end):
            cumulative_weight += neighbors.weights[entries[index]]
            if lower != lower and 2 * cumulative_weight >= total_weight * (1 - TIE_TOLERANCE):
                lower = values[index]
            if 2 * cumulative_weight > total_weight * (1 + TIE_TOLERANCE):
                upper = values[index]
                break
        medians[query] = (lower + upper) / 2
    return medians


@kernel
def _fit_local_ridges(
    neighbors: WeightedNeighbors,
    targets: Float64Array,
    rows: Float64Array,
    queries: Float64Array,
    scales: Float64Array,
    numeric_count: int,
    ridge: float,
) -> Float64Array:
    """Fit a weighted ridge regression to each query's neighbors, and evaluate it at the query.

    The predictors are the scaled differences from the query: 0 or 1 for a nominal coordinate, and 0 if a value is
    missing. The weights sum to k, and the penalty is `ridge` times the total weighted variance of the predictors.
    """
    predictions, width = compute_weighted_means(neighbors, targets), rows.shape[1]
    means = np.empty(width)
    for query in range(len(predictions)):
        start, count = neighbors.starts[query], neighbors.ends[query] - neighbors.starts[query]
        design, centered_targets = np.empty((count, width)), np.empty(count)
        total_weight = row_count = total_variance = total_squares = 0.0
        for entry in range(start, start + count):
            total_weight += neighbors.weights[entry]
            row_count += neighbors.multiplicities[entry]
        for j in range(width):
            means[j] = 0.0
        for i in range(count):
            for j in range(width):
                difference = rows[neighbors.points[start + i], j] - queries[query, j]
                if difference != difference:
                    difference = 0.0
                elif j >= numeric_count and difference != 0:
                    difference = 1.0
                design[i, j] = difference * scales[j]
                means[j] += neighbors.weights[start + i] / total_weight * design[i, j]
        for i in range(count):
            root_weight = np.sqrt(neighbors.weights[start + i] / total_weight)
            centered_targets[i] = root_weight * (targets[neighbors.points[start + i]] - predictions[query])
            for j in range(width):
                total_squares += (root_weight * design[i, j]) ** 2
                design[i, j] = root_weight * (design[i, j] - means[j])
                total_variance += design[i, j] ** 2
        if total_variance > _SOLVER_TOLERANCE * total_squares:  # otherwise the neighbors coincide, up to rounding
            spread = np.sqrt(total_variance)
            for i in range(count):
                for j in range(width):
                    design[i, j] /= spread
            coefficients = _solve_ridge(design, centered_targets, ridge / row_count)
            for j in range(width):
                predictions[query] -= coefficients[j] * means[j] / spread
    return predictions


@kernel
def _solve_ridge(design: Float64Array, targets: Float64Array, penalty: float) -> Float64Array:
    """Solve (XᵀX + penalty·I) β = Xᵀy by conjugate gradients, which needs no matrix of width² entries."""
    row_count, width = design.shape
    coefficients, residual, direction, product = np.zeros(width), np.zeros(width), np.empty(width), np.empty(width)
    squared_norm = 0.0
    for j in range(width):
        for i in range(row_count):
            residual[j] += design[i, j] * targets[i]
        direction[j] = residual[j]
        squared_norm += residual[j] ** 2
    threshold = _SOLVER_TOLERANCE * squared_norm
    for _ in range(4 * min(row_count, width) + 10):
        if not squared_norm > threshold:
            break
        for j in range(width):
            product[j] = penalty * direction[j]
        for i in range(row_count):
            projection = 0.0
            for j in range(width):
                projection += design[i, j] * direction[j]
            for j in range(width):
                product[j] += projection * design[i, j]
        curvature = next_squared_norm = 0.0
        for j in range(width):
            curvature += direction[j] * product[j]
        for j in range(width):
            coefficients[j] += squared_norm / curvature * direction[j]
            residual[j] -= squared_norm / curvature * product[j]
            next_squared_norm += residual[j] ** 2
        for j in range(width):
            direction[j] = residual[j] + next_squared_norm / squared_norm * direction[j]
        squared_norm = next_squared_norm
    return coefficients
