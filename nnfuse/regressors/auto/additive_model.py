"""Linear and additive ridge regression, and the slopes with which `auto` extrapolates."""

from typing import Annotated, NamedTuple

import numpy as np

from nnfuse.array_types import Float64Array, Int64Array
from nnfuse.classifiers.auto.feature_encoding import EncodedRows, FeatureEncoder
from nnfuse.classifiers.auto.folds import FoldGroup
from nnfuse.classifiers.auto.serialization import check_array_shape
from nnfuse.serialization import SerializedKey
from nnfuse.utils.parallel import map_parallel

_PENALTIES = np.logspace(-6, 6, 25)
_MAX_SEGMENTS_PER_FEATURE, _MAX_SEGMENTS = 16, 512
"""The cost of a fit is cubic in the total number of segments."""
_MAX_DESIGN_ELEMENTS, _MIN_SAMPLE_ROWS = 10_000_000, 2000
"""A larger design matrix is subsampled, but not to fewer than `_MIN_SAMPLE_ROWS` rows."""
_OUTER_RANGE_FRACTION = 1 / 3
"""The fraction of a feature's range, at each end, over which the additive model's slope is measured."""


class AdditiveModel(NamedTuple):
    """A linear function of the z-scores and one-hot coordinates, plus a piecewise-linear function of each z-score.

    Attributes
    ----------
    intercepts : ndarray of shape (n_outputs,)
    coefficients : ndarray of shape (n_coordinates, n_outputs)
    knots : ndarray of shape (n_numeric, n_knots)
        Non-decreasing z-scores. A linear model has one knot.
    knot_values : ndarray of shape (n_numeric, n_knots, n_outputs)
        The piecewise-linear functions at the knots; 0 at the first.
    """

    intercepts: Annotated[Float64Array, SerializedKey("intercepts")]
    coefficients: Annotated[Float64Array, SerializedKey("coefficients")]
    knots: Annotated[Float64Array, SerializedKey("knots")]
    knot_values: Annotated[Float64Array, SerializedKey("knot_values")]

    def compute_outputs(self, rows: EncodedRows) -> Float64Array:
        """Return the predictions, of shape (n_rows, n_outputs)."""
        coordinates = rows.get_z_score_coordinates()
        # Unlike a BLAS product, einsum gives a row the same result in any batch.
        outputs: Float64Array = np.einsum("rc,co->ro", coordinates, self.coefficients) + self.intercepts
        for j, output in np.argwhere(self.knot_values.any(axis=1)):
            outputs[:, output] += np.interp(coordinates[:, j], self.knots[j], self.knot_values[j, :, output])
        return outputs

    def select_outputs(self, outputs: list[int]) -> "AdditiveModel":
        """Return the model of the target columns at the indices `outputs`."""
        return AdditiveModel(
            self.intercepts[outputs],
            self.coefficients.take(outputs, axis=1),
            self.knots,
            self.knot_values.take(outputs, axis=2),
        )

    def check_fields(self, encoder: FeatureEncoder, output_count: int) -> None:
        """Raise ValueError if a shape does not match the encoder or `output_count`."""
        check_array_shape(self.intercepts, (output_count,), "intercepts")
        check_array_shape(self.coefficients, (encoder.width, output_count), "coefficients")
        check_array_shape(self.knots, (len(encoder.numeric_features), None), "knots")
        check_array_shape(self.knot_values, (*self.knots.shape, output_count), "knot_values")


class CrossFittedModels(NamedTuple):
    """The result of `fit_additive_models`.

    Attributes
    ----------
    models : list[AdditiveModel]
        One fitted on each fold group's training rows, then one fitted on all rows.
    squared_errors : ndarray of shape (n_outputs,)
        The mean squared errors on the validation rows.
    """

    models: list[AdditiveModel]
    squared_errors: Float64Array


def fit_additive_models(
    rows: EncodedRows,
    targets: Float64Array,
    fold_groups: list[FoldGroup],
    generator: np.random.Generator,
    *,
    is_linear: bool,
) -> CrossFittedModels:
    """Fit ridge regressions, with the penalty that minimises each target column's validation error.

    Parameters
    ----------
    rows : EncodedRows
        All training rows.
    targets : ndarray of shape (n_rows, n_outputs)
    fold_groups : list[FoldGroup]
    generator : np.random.Generator
        Subsamples large data sets.
    is_linear : bool
        Whether to omit the piecewise-linear functions.

    Returns
    -------
    CrossFittedModels
    """
    numeric_count = len(rows.encoder.numeric_features)
    segment_count = 0 if is_linear else min(_MAX_SEGMENTS_PER_FEATURE, _MAX_SEGMENTS // max(numeric_count, 1))
    max_rows = max(_MIN_SAMPLE_ROWS, _MAX_DESIGN_ELEMENTS // (rows.encoder.width + segment_count * numeric_count))
    sample_indices = generator.permutation(len(targets))[:max_rows]
    z_scores = rows.encoder.compute_z_scores(rows.values[sample_indices])
    z_scores.sort(axis=0)
    knots = z_scores[np.linspace(0, len(z_scores) - 1, segment_count + 1).round().astype(np.int64)].T.copy()
    features, segments = np.nonzero(np.diff(knots) > 1e-9)
    starts, ends = knots[features, segments], knots[features, segments + 1]

    def build_design_matrix(row_indices: Int64Array) -> Float64Array:
        """Return the coordinates, and for each segment a column that rises from 0 to 1 across it."""
        coordinates = rows.select_rows(row_indices).get_z_score_coordinates()
        return np.hstack([coordinates, ((coordinates[:, features] - starts) / (ends - starts)).clip(0, 1)])

    train_splits = [*(fold_group.train_indices[:max_rows] for fold_group in fold_groups), sample_indices]
    paths = map_parallel(
        lambda indices: _compute_ridge_path(build_design_matrix(indices), targets[indices]), train_splits
    )
    errors = []
    for fold_group, (intercepts, coefficients) in zip(fold_groups, paths, strict=False):
        indices = np.concatenate(list(fold_group.validation_indices_by_fold.values()))[:max_rows]
        errors.append(build_design_matrix(indices) @ coefficients + intercepts[:, None] - targets[indices])
    squared_errors = (np.concatenate(errors, axis=1) ** 2).mean(axis=1)
    best_penalties, outputs, models = squared_errors.argmin(axis=0), np.arange(targets.shape[1]), []
    for intercepts, coefficients in paths:
        linear, rises = np.split(coefficients[best_penalties, :, outputs].T, [rows.encoder.width])
        increments = np.zeros((*knots.shape, len(outputs)))
        increments[features, segments + 1] = rises
        models.append(
            AdditiveModel(intercepts[best_penalties, outputs], linear.copy(), knots, increments.cumsum(axis=1))
        )
    return CrossFittedModels(models, squared_errors.min(axis=0))


def _compute_ridge_path(design: Float64Array, targets: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return the intercepts, (n_penalties, n_outputs), and coefficients, (n_penalties, n_columns, n_outputs).

    One eigendecomposition, of the smaller of the two Gram matrices, serves all of `_PENALTIES`.
    """
    column_means, target_means = design.mean(axis=0), targets.mean(axis=0)
    design, targets = design - column_means, targets - target_means
    is_wide = design.shape[1] > len(design)
    eigenvalues, eigenvectors = np.linalg.eigh(design @ design.T if is_wide else design.T @ design)
    projections = eigenvectors.T @ (targets if is_wide else design.T @ targets)
    solutions = eigenvectors @ (projections / (np.maximum(eigenvalues, 0) + _PENALTIES[:, None])[:, :, None])
    coefficients = design.T @ solutions if is_wide else solutions
    return target_means - column_means @ coefficients, coefficients


def compute_extrapolation_slopes(linear: AdditiveModel, additive: AdditiveModel) -> Float64Array:
    """Compute each numeric feature's slope below and above its training range, for the first output.

    A slope is the smaller in magnitude of the linear model's and the additive model's near that end of the range,
    and 0 if their signs differ. A linear effect is therefore continued, and one that saturates is not.

    Parameters
    ----------
    linear, additive : AdditiveModel

    Returns
    -------
    ndarray of shape (2, n_numeric)
        The change in the output per unit of z-score.
    """
    numeric_count = len(additive.knots)
    slopes = np.tile(additive.coefficients[:numeric_count, 0], (2, 1))
    for j, (knots, values) in enumerate(zip(additive.knots, additive.knot_values[:, :, 0], strict=True)):
        if step := _OUTER_RANGE_FRACTION * (knots[-1] - knots[0]):
            inner_values = np.interp([knots[0] + step, knots[-1] - step], knots, values)
            slopes[:, j] += np.array([inner_values[0] - values[0], values[-1] - inner_values[1]]) / step
    linear_slopes = linear.coefficients[:numeric_count, 0]
    return slopes.clip(np.minimum(linear_slopes, 0), np.maximum(linear_slopes, 0))
