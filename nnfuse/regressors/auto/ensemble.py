"""The fitted ensemble of the `auto` regressor, and its evaluation on queries.

A member is a trend, optionally corrected by kriging the trend's residuals in one embedding, under one target
transform. Arrays over the members have the shape (1 + n_kriging_rules, n_trends, n_transforms); index 0 of the first
axis has no kriging.
"""

from itertools import product
from typing import Annotated, NamedTuple

import numpy as np

from nnfuse.array_types import BoolArray, Float64Array, Int64Array, NamedArrays
from nnfuse.classifiers.auto.ensemble import (
    MAX_DUPLICATES,
    EnsembleMember,
    EnsemblePredictor,
    MemberOutput,
    ReferenceSet,
    build_report_arrays,
    check_report_arrays,
    check_search_fields,
)
from nnfuse.classifiers.auto.feature_encoding import EncodedRows, FeatureEncoder
from nnfuse.classifiers.auto.metric_learning import LinearEmbedding, PiecewiseLinearEmbedding
from nnfuse.classifiers.auto.mlp.member import AveragedMlps
from nnfuse.classifiers.auto.serialization import check_array_shape, flatten_record, restore_record
from nnfuse.data.table import TrainingSet
from nnfuse.data.targets import RegressionTarget
from nnfuse.engine.array_checks import check_condition
from nnfuse.engine.cache import FitContext
from nnfuse.regressors.auto.additive_model import AdditiveModel
from nnfuse.regressors.auto.target_transforms import PowerTransform, TargetNormalizer
from nnfuse.search import EMPTY_INDICES
from nnfuse.serialization import SerializedKey

TREND_NAMES = ("mean", "MLP", "additive model", "linear model")
MEAN_TREND, MLP_TREND, ADDITIVE_TREND, LINEAR_TREND = range(len(TREND_NAMES))

_ARRAY_PREFIX = "ensemble"


class RegressionEnsemble(NamedTuple):
    """The complete fitted state of the `auto` regressor.

    Attributes
    ----------
    encoder : FeatureEncoder
    normalizer : TargetNormalizer
    transforms : tuple[PowerTransform, ...]
        The linear transform and, for a skewed target, a second one. Each trend has one output per transform.
    embeddings : tuple[PiecewiseLinearEmbedding | LinearEmbedding, ...]
        Explanations report distances in the first.
    kriging_rules : tuple[EnsembleMember, ...]
    mlps : AveragedMlps
    additive_model, linear_model : AdditiveModel
    weights : ndarray of shape (1 + n_kriging_rules, n_trends, n_transforms)
        The stacking weights, which sum to 1.
    bias_factors : ndarray of the same shape
        Multiplies a member's prediction, because an inverse power transform underestimates the mean.
    extrapolation_slopes : ndarray of shape (2, n_numeric)
        The change in the normalised prediction per z-score below and above a feature's training range.
    min_prediction : float
        A lower bound, in the target's unit.
    max_duplicates : int
        See `MAX_DUPLICATES`.
    """

    encoder: Annotated[FeatureEncoder, SerializedKey("encoder")]
    normalizer: Annotated[TargetNormalizer, SerializedKey("normalizer")]
    transforms: Annotated[tuple[PowerTransform, ...], SerializedKey("transforms")]
    embeddings: Annotated[tuple[PiecewiseLinearEmbedding | LinearEmbedding, ...], SerializedKey("embeddings")]
    kriging_rules: Annotated[tuple[EnsembleMember, ...], SerializedKey("kriging_rules")]
    mlps: Annotated[AveragedMlps, SerializedKey("mlps")]
    additive_model: Annotated[AdditiveModel, SerializedKey("additive_model")]
    linear_model: Annotated[AdditiveModel, SerializedKey("linear_model")]
    weights: Annotated[Float64Array, SerializedKey("weights")]
    bias_factors: Annotated[Float64Array, SerializedKey("bias_factors")]
    extrapolation_slopes: Annotated[Float64Array, SerializedKey("extrapolation_slopes")]
    min_prediction: Annotated[float, SerializedKey("min_prediction")]
    max_duplicates: Annotated[int, SerializedKey("max_duplicates")] = MAX_DUPLICATES

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> "RegressionEnsemble":
        """Restore the ensemble from a model's arrays. `check_regression_arrays` validates their shapes."""
        return restore_record(cls, _ARRAY_PREFIX, arrays)

    def to_arrays(self, feature_weights: Float64Array) -> NamedArrays:
        """Flatten the ensemble to a model's arrays, with `feature_weights`, (n_features,), and member weights."""
        names = [
            *TREND_NAMES,
            *(f"{trend} + {rule.name}" for rule, trend in product(self.kriging_rules, TREND_NAMES)),
        ]
        is_member = get_member_mask(len(self.kriging_rules), 1).ravel()
        weights = self.weights.sum(axis=2).ravel()[is_member]
        return flatten_record(self, _ARRAY_PREFIX) | build_report_arrays(
            feature_weights, np.array(names)[is_member].tolist(), weights
        )

    def get_active_rules(self) -> list[int]:
        """Return the indices of the kriging rules with a nonzero weight."""
        return [index for index in range(len(self.kriging_rules)) if self.weights[1 + index].any()]

    def clip_values(self, values: Float64Array) -> Float64Array:
        """Return a copy of raw `values` with each numeric feature clipped to its training range."""
        features, knots, clipped = self.encoder.numeric_features, self.encoder.rank_knots, values.copy()
        clipped[:, features] = values[:, features].clip(knots[:, 0], knots[:, -1])
        return clipped

    def compute_trends(self, rows: EncodedRows, weights: Float64Array) -> Float64Array:
        """Evaluate the mean, the MLPs and the additive model on standardised targets.

        Parameters
        ----------
        rows : EncodedRows
        weights : ndarray of shape (n_selected, n_trends, n_transforms)
            A trend whose weights are all 0 is not evaluated.

        Returns
        -------
        ndarray of shape (n_trends, n_rows, n_transforms)
            With zeros for the linear model.
        """
        trends = np.zeros((len(TREND_NAMES), len(rows.values), len(self.transforms)))
        if weights[:, MLP_TREND].any():
            trends[MLP_TREND] = self.mlps.compute_outputs(rows, len(self.transforms))
        if weights[:, ADDITIVE_TREND].any():
            trends[ADDITIVE_TREND] = self.additive_model.compute_outputs(rows)
        return trends

    def standardize_targets(self, y: Float64Array) -> Float64Array:
        """Apply every transform to `y`, to shape (n_rows, n_transforms)."""
        return np.column_stack([transform.transform(self.normalizer.transform(y)) for transform in self.transforms])

    def combine_members(self, predictions: Float64Array, extrapolation: Float64Array | float = 0.0) -> Float64Array:
        """Return the stacked predictions in the target's unit.

        Parameters
        ----------
        predictions : ndarray of shape (1 + n_kriging_rules, n_trends, n_transforms, n_queries)
            The members' normalised predictions.
        extrapolation : ndarray of shape (n_queries,) or float
            Added to the normalised result.

        Returns
        -------
        ndarray of shape (n_queries,)
        """
        factors = self.weights * self.bias_factors
        normalized = sum(factors[tuple(member)] * predictions[tuple(member)] for member in np.argwhere(factors))
        return np.maximum(self.normalizer.inverse_transform(np.add(normalized, extrapolation)), self.min_prediction)


def get_member_mask(rule_count: int, transform_count: int) -> BoolArray:
    """Return which combinations are members, as Booleans of shape (1 + rule_count, n_trends, transform_count)."""
    is_member = np.ones((1 + rule_count, len(TREND_NAMES), transform_count), np.bool_)
    is_member[0, MEAN_TREND, 1:] = False  # equal to the untransformed mean after bias correction
    # The linear model is unbounded. With kriging it would get weight on nonlinear data, where outliers then mislead it.
    is_member[1:, LINEAR_TREND] = False
    return is_member


def check_regression_arrays(arrays: NamedArrays, training: TrainingSet) -> None:
    """Validate the arrays of a stored `auto` regressor.

    Parameters
    ----------
    arrays : NamedArrays
    training : TrainingSet
        Gives the expected number of features.

    Raises
    ------
    KeyError
        If an array is missing.
    ValueError
        If an array is unexpected, or has an invalid shape, dtype or value.
    """
    ensemble = RegressionEnsemble.from_arrays(arrays)
    encoder, rules, output_count = ensemble.encoder, ensemble.kriging_rules, len(ensemble.transforms)
    check_search_fields(encoder, ensemble.embeddings, rules, ensemble.max_duplicates, training)
    check_condition(all(rule.rule == "kriging" for rule in rules), "'kriging_rules' has a rule other than 'kriging'")
    check_condition(output_count and ensemble.normalizer.unit > 0, "expected a target transform and a positive 'unit'")
    for transform in ensemble.transforms:
        transform.check_fields()
    ensemble.mlps.check_fields(encoder, len(training.nominal), output_count)
    for model in ensemble.additive_model, ensemble.linear_model:
        model.check_fields(encoder, output_count)
    member_shape = (1 + len(rules), len(TREND_NAMES), output_count)
    check_array_shape(ensemble.weights, member_shape, "weights")
    check_array_shape(ensemble.bias_factors, member_shape, "bias_factors")
    check_array_shape(ensemble.extrapolation_slopes, (2, len(encoder.numeric_features)), "extrapolation_slopes")
    check_condition(
        (ensemble.weights >= 0).all() and np.isclose(ensemble.weights.sum(), 1) and (ensemble.bias_factors > 0).all(),
        "expected non-negative 'weights' with sum 1, and positive 'bias_factors'",
    )
    check_report_arrays(arrays, ensemble.to_arrays, len(training.nominal))


def merge_equal_features(training: TrainingSet) -> FitContext:
    """Return a context in which rows with equal features are one point, whatever their targets.

    Kriging then sees the mean target of such rows, instead of an arbitrary few of many tied neighbours.

    Parameters
    ----------
    training : TrainingSet

    Returns
    -------
    FitContext
        With the groups of `training`, and a target of zeros.
    """
    zeros = RegressionTarget(np.zeros(len(training)))
    return FitContext(TrainingSet(training.compact_values, training.nominal, zeros, training.groups), 0)


class RegressionPredictor:
    """Evaluates a `RegressionEnsemble` on queries, as the final model or in an inner fold.

    Parameters
    ----------
    ensemble : RegressionEnsemble
    neighbor_predictor : EnsemblePredictor
        Has indexed the embeddings of the ensemble's active kriging rules.
    reference_set : ReferenceSet
        The points of `neighbor_predictor`.
    row_points : ndarray of shape (n_reference_rows,)
        Each reference row's index into `reference_set`.
    y : ndarray of shape (n_reference_rows,)
        Each reference row's target.
    """

    def __init__(
        self,
        ensemble: RegressionEnsemble,
        neighbor_predictor: EnsemblePredictor,
        reference_set: ReferenceSet,
        row_points: Int64Array,
        y: Float64Array,
    ) -> None:
        self.ensemble, self._neighbor_predictor = ensemble, neighbor_predictor
        self._targets = ensemble.standardize_targets(y)
        self._target_sums = np.column_stack([np.bincount(row_points, column) for column in self._targets.T])
        self._point_trends = ensemble.compute_trends(reference_set.points, ensemble.weights[1:])

    def predict(self, values: Float64Array) -> Float64Array:
        """Return the stacked predictions of raw `values`, (n_queries, n_features), in the target's unit."""
        ensemble = self.ensemble
        excess = ensemble.encoder.compute_z_scores(values) - ensemble.encoder.compute_z_scores(
            ensemble.clip_values(values)
        )
        extrapolation = (excess * np.where(excess < 0, *ensemble.extrapolation_slopes)).sum(axis=1)
        return ensemble.combine_members(self.predict_members(values, EMPTY_INDICES, EMPTY_INDICES), extrapolation)

    def predict_members(
        self, values: Float64Array, excluded_points: Int64Array, excluded_rows: Int64Array
    ) -> Float64Array:
        """Compute the normalised prediction of each member. The result is undefined where its weight is 0.

        All members but the linear model see the queries clipped to the training range.

        Parameters
        ----------
        values : ndarray of shape (n_queries, n_features)
            Raw values.
        excluded_points : ndarray of shape (n_queries,)
            For each query, the point of which one row is left out. Empty to exclude nothing.
        excluded_rows : ndarray of shape (n_queries,)
            The reference row that is left out of that point.

        Returns
        -------
        ndarray of shape (1 + n_kriging_rules, n_trends, n_transforms, n_queries)
        """
        ensemble, active_rules = self.ensemble, self.ensemble.get_active_rules()
        queries = ensemble.encoder.transform(ensemble.clip_values(values))
        trends = ensemble.compute_trends(queries, ensemble.weights)
        # The linear model reads z-scores from the raw values, and only the one-hot columns from the coordinates.
        trends[LINEAR_TREND] = ensemble.linear_model.compute_outputs(queries._replace(values=values))
        standardized = np.tile(trends, (len(ensemble.weights), 1, 1, 1))
        rules = [ensemble.kriging_rules[index] for index in active_rules]
        for index, output in zip(
            active_rules, self._neighbor_predictor.query_members(rules, queries, excluded_points), strict=True
        ):
            standardized[1 + index] += self._interpolate_residuals(output, excluded_points, excluded_rows)
        return np.stack(
            [transform.inverse_transform(standardized[..., i]) for i, transform in enumerate(ensemble.transforms)],
            axis=2,
        )

    def _interpolate_residuals(
        self, output: MemberOutput, excluded_points: Int64Array, excluded_rows: Int64Array
    ) -> Float64Array:
        """Return the kriging estimate of each trend's residual, of shape (n_trends, n_queries, n_transforms)."""
        neighbors = output.weighted_neighbors
        query_indices, entries = neighbors.get_entry_indices()
        points, weights = neighbors.points[entries], neighbors.weights[entries]
        sums = self._target_sums[points]
        if len(excluded_points):
            is_excluded = points == excluded_points[query_indices]
            sums[is_excluded] -= self._targets[excluded_rows[query_indices[is_excluded]]]
        means = sums / output.search_result.neighbors.counts[entries, None]
        estimates = np.zeros((len(TREND_NAMES), len(neighbors.starts), means.shape[1]))
        for trend, column in product(range(LINEAR_TREND), range(means.shape[1])):
            residuals = means[:, column] - self._point_trends[trend, points, column]
            estimates[trend, :, column] = np.bincount(query_indices, weights * residuals, len(neighbors.starts))
        return estimates
