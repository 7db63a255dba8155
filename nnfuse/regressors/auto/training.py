"""Training of the `auto` regressor: its targets, trends and stacking, on the stages of `EnsembleTrainer`."""

from typing import Any, NamedTuple, cast

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from nnfuse.array_types import Float64Array, Int64Array
from nnfuse.classifiers.auto.ensemble import EnsembleMember, EnsemblePredictor
from nnfuse.classifiers.auto.inspection import compute_permutation_importance
from nnfuse.classifiers.auto.metric_learning import Embedding, LinearEmbedding, PiecewiseLinearEmbedding
from nnfuse.classifiers.auto.mlp.losses import MlpLoss, SquaredLoss
from nnfuse.classifiers.auto.mlp.member import AveragedMlps
from nnfuse.classifiers.auto.stacking import fit_mean_weights
from nnfuse.classifiers.auto.training import EnsembleTrainer, build_fold_reference_set, predict_training_rows
from nnfuse.engine.base import OutOfFoldPredictions
from nnfuse.engine.cache import FitContext
from nnfuse.regressors.auto.additive_model import compute_extrapolation_slopes, fit_additive_models
from nnfuse.regressors.auto.ensemble import (
    LINEAR_TREND,
    MEAN_TREND,
    MLP_TREND,
    RegressionEnsemble,
    RegressionPredictor,
    get_member_mask,
    merge_equal_features,
)
from nnfuse.regressors.auto.target_transforms import POWERS, PowerTransform, TargetNormalizer, select_transform
from nnfuse.utils.parallel import map_parallel

KRIGING_RULES = (
    EnsembleMember("piecewise-linear kriging", 0, "kriging", k=32, max_k=32, ridge=0.02, smoothing=1.0),
    EnsembleMember("NCA kriging", 1, "kriging", k=32, max_k=32, ridge=0.2, smoothing=1.0),
)
"""`smoothing` applies only to class probabilities."""


class RegressionFitResult(NamedTuple):
    """The result of `RegressorTrainer.fit_ensemble`.

    Attributes
    ----------
    ensemble : RegressionEnsemble
    feature_weights : ndarray of shape (n_features,)
        Permutation importances relative to the largest.
    out_of_fold : OutOfFoldPredictions
        The stacked predictions of the validation rows.
    """

    ensemble: RegressionEnsemble
    feature_weights: Float64Array
    out_of_fold: OutOfFoldPredictions


class _FoldPredictor(NamedTuple):
    """The members fitted without one inner fold, and that fold's rows."""

    predictor: RegressionPredictor
    validation_indices: Int64Array


class _RegressionStackingResult(NamedTuple):
    """The final ensemble, its out-of-fold predictions, and the fold that permutation importance uses."""

    ensemble: RegressionEnsemble
    out_of_fold: OutOfFoldPredictions
    first_fold: _FoldPredictor


class RegressorTrainer(EnsembleTrainer[_RegressionStackingResult, RegressionFitResult]):
    """Fits `auto` on the squared error. See `EnsembleTrainer` for the parameters."""

    def __init__(self, context: FitContext, generator: Generator) -> None:
        self._y: Float64Array = context.training.target.y
        self._normalizer = TargetNormalizer.from_targets(self._y)
        self._normalized_targets = self._normalizer.transform(self._y)
        self._merged_context = merge_equal_features(context.training)
        super().__init__(context, generator)

    def _prepare_targets(self) -> tuple[MlpLoss, NDArray[Any]]:
        """Fit the ridge models and select the transforms. Metric learning gets the last transform's targets."""
        candidates = [PowerTransform.from_targets(self._normalized_targets, power) for power in POWERS]
        targets = np.column_stack([transform.transform(self._normalized_targets) for transform in candidates])
        models, errors = fit_additive_models(self._rows, targets, self._fold_groups, self._generator, is_linear=True)
        selected = sorted({0, select_transform(candidates, errors, self._normalized_targets)})
        self._transforms = tuple(candidates[index] for index in selected)
        self._linear_models = [model.select_outputs(selected) for model in models]
        self._targets = targets[:, selected]
        self._additive_models = fit_additive_models(
            self._rows, self._targets, self._fold_groups, self._generator, is_linear=False
        ).models
        residuals = self._targets - self._additive_models[-1].compute_outputs(self._rows)
        return SquaredLoss(self._targets, residuals), self._targets[:, -1].astype(np.float32)

    def _fit_stacking(self) -> _RegressionStackingResult:
        """Fit the bias factors and the weights of the members' predictions."""
        folds_by_group = map_parallel(self._build_fold_predictors, range(len(self._fold_groups)))
        folds = [fold for fold_group in folds_by_group for fold in fold_group]
        predictions = np.concatenate(map_parallel(self._predict_validation_rows, folds), axis=-1)
        self._progress.add_progress(0.4)
        row_indices = np.concatenate([fold.validation_indices for fold in folds])
        targets = self._normalized_targets[row_indices]

        ensemble = self._build_ensemble(
            -1, self._metric_learner.build_final_embeddings(), self._mlps.build_final_mlps()
        )
        is_member, uses_mlp = ensemble.weights > 0, np.zeros(ensemble.weights.shape, np.bool_)
        uses_mlp[:, MLP_TREND] = True
        bias_factors, weights = np.ones(is_member.shape), np.zeros(is_member.shape)
        bias_factors[:, :, 1:] = targets.sum() / predictions[:, :, 1:].sum(axis=-1)
        design_effect, optimism = self._estimate_group_effects(row_indices, len(folds))
        errors = (predictions * bias_factors[..., None])[is_member] - targets
        weights[is_member] = fit_mean_weights(errors, design_effect, uses_mlp[is_member], optimism)

        # The linear model extrapolates by itself, and the mean does not depend on the features.
        clipped_weight = 1 - weights[0, [MEAN_TREND, LINEAR_TREND]].sum()
        slopes = compute_extrapolation_slopes(ensemble.linear_model, ensemble.additive_model)
        ensemble = ensemble._replace(
            weights=weights,
            bias_factors=bias_factors,
            extrapolation_slopes=slopes * self._transforms[0].deviation * clipped_weight,
        )
        return _RegressionStackingResult(
            ensemble, OutOfFoldPredictions(row_indices, ensemble.combine_members(predictions)), folds[0]
        )

    def _get_piecewise_weight(self, stacking_result: _RegressionStackingResult) -> float:
        """Return the total weight of the members that use the first kriging rule."""
        return float(stacking_result.ensemble.weights[1].sum())

    def _build_result(self, stacking_result: _RegressionStackingResult) -> RegressionFitResult:
        """Compute the permutation importances, as increases in the squared error."""
        ensemble, out_of_fold, (predictor, validation_indices) = stacking_result
        predictor.ensemble = predictor.ensemble._replace(weights=ensemble.weights, bias_factors=ensemble.bias_factors)

        def predict_rows(values: Float64Array, row_indices: Int64Array) -> Float64Array:
            predictions = ensemble.combine_members(self._predict_members(predictor, values, row_indices))
            return predictions / self._normalizer.unit  # keeps the squares finite

        feature_weights = compute_permutation_importance(
            predict_rows,
            self._rows.values,
            validation_indices,
            self._get_used_features(),
            self._generator,
            lambda baseline, permuted: (baseline - permuted) ** 2,
        )
        return RegressionFitResult(ensemble, feature_weights, out_of_fold)

    def _build_ensemble(self, split_index: int, embeddings: list[Embedding], mlps: AveragedMlps) -> RegressionEnsemble:
        """Assemble a fold group's ensemble, or the final one if `split_index` is −1, with every weight 1."""
        is_member = get_member_mask(len(embeddings), len(self._transforms))
        is_skewed_amount = len(self._transforms) > 1 and self._y.min() >= 0
        return RegressionEnsemble(
            self._rows.encoder,
            self._normalizer,
            self._transforms,
            cast(tuple[PiecewiseLinearEmbedding | LinearEmbedding, ...], tuple(embeddings)),
            KRIGING_RULES[: len(embeddings)],
            mlps,
            self._additive_models[split_index],
            self._linear_models[split_index],
            weights=is_member.astype(np.float64),
            bias_factors=np.ones(is_member.shape),
            extrapolation_slopes=np.zeros((2, len(self._rows.encoder.numeric_features))),
            min_prediction=0.0 if is_skewed_amount else float(np.finfo(np.float64).min),
        )

    def _build_fold_predictors(self, split_index: int) -> list[_FoldPredictor]:
        """Build a predictor for each fold in one fold group."""
        (train_indices, validation_indices_by_fold), context = self._fold_groups[split_index], self._merged_context
        embeddings = self._metric_learner.build_split_embeddings(split_index)
        reference_set = build_fold_reference_set(train_indices, self._rows, context)
        neighbor_predictor = EnsemblePredictor(embeddings, KRIGING_RULES[: len(embeddings)], reference_set, context)
        reference_indices = np.arange(len(self._y)) if context.training.groups is None else train_indices
        row_points = np.unique(context.unique_rows.inverse[reference_indices], return_inverse=True)[1]
        return [
            _FoldPredictor(
                RegressionPredictor(
                    self._build_ensemble(split_index, embeddings, self._mlps.build_fold_mlps(fold)),
                    neighbor_predictor,
                    reference_set,
                    row_points,
                    self._y[reference_indices],
                ),
                validation_indices,
            )
            for fold, validation_indices in validation_indices_by_fold.items()
        ]

    def _predict_validation_rows(self, fold: _FoldPredictor) -> Float64Array:
        """Return the members' predictions of one fold's rows."""
        return self._predict_members(
            fold.predictor, self._rows.values[fold.validation_indices], fold.validation_indices
        )

    def _predict_members(
        self, predictor: RegressionPredictor, values: Float64Array, row_indices: Int64Array
    ) -> Float64Array:
        """Return the members' predictions of `values`, each without the training row at `row_indices`."""
        predictions = np.empty((*predictor.ensemble.weights.shape, len(values)))

        def predict_batch(batch: slice, excluded_points: Int64Array) -> None:
            predictions[..., batch] = predictor.predict_members(values[batch], excluded_points, row_indices[batch])

        predict_training_rows(predict_batch, predictor.ensemble.kriging_rules, row_indices, self._merged_context)
        return predictions
