"""The engine's interface to the `auto` regressor: fitting, model validation, neighbour search and prediction."""

from collections.abc import Callable

import numpy as np

from nnfuse.array_types import Float64Array, Int64Array
from nnfuse.classifiers.auto.ensemble import EnsemblePredictor, ReferenceSet, build_embedding_search
from nnfuse.classifiers.auto.inspection import EnsembleExplainer
from nnfuse.data.table import TrainingSet
from nnfuse.engine.base import BatchPrediction, MethodSpec, Model, PredictFunction, Regressor
from nnfuse.engine.cache import FitContext, QueryBatch
from nnfuse.regressors.auto.ensemble import (
    RegressionEnsemble,
    RegressionPredictor,
    check_regression_arrays,
    merge_equal_features,
)
from nnfuse.regressors.auto.training import KRIGING_RULES, RegressorTrainer
from nnfuse.search import Neighbors
from nnfuse.search.neighbors import concatenate_ranges
from nnfuse.voting import WeightedNeighbors

_BYTES_PER_ROW = 8 * 40
"""About 20 columns of transformed targets, and 10 of trends and sums in each of two inner folds."""


class AutoRegressor(Regressor):
    """Stacked ensemble of an MLP, ridge models and kriging in learned embeddings, weighted out of fold."""

    name = "auto"
    summary = "ensemble of kriging, a small MLP and ridge models; has no hyperparameters"
    is_stochastic = True
    provides_out_of_fold = True
    uses_shared_search = False

    def estimate_entries_per_query(self, k: int, n_classes: int) -> int:
        """Return the neighbours that all kriging rules hold for one query."""
        return sum(rule.max_k for rule in KRIGING_RULES)

    def estimate_bytes(self, method: MethodSpec, training: TrainingSet) -> int:
        """Return the size of the transformed targets and of the trends at the reference rows."""
        return _BYTES_PER_ROW * len(training)

    def fit(self, method: MethodSpec, context: FitContext, seed: int) -> Model:
        """Fit the ensemble. The model also holds the out-of-fold predictions from stacking."""
        ensemble, feature_weights, out_of_fold = RegressorTrainer(context, method.make_generator(seed)).fit_ensemble()
        return Model(method, ensemble.to_arrays(feature_weights), out_of_fold_predictions=out_of_fold)

    def check_model(self, model: Model, training: TrainingSet) -> None:
        """Validate the stored ensemble against the training set."""
        check_regression_arrays(model.arrays, training)

    def build_search_function(
        self, model: Model, context: FitContext
    ) -> Callable[[Float64Array, int, Int64Array], Neighbors]:
        """Return a search in the first embedding, which explanations also use for their distances."""
        ensemble = RegressionEnsemble.from_arrays(model.arrays)
        return build_embedding_search(ensemble.encoder, ensemble.embeddings[0], context)

    def build_predict_function(self, model: Model, context: FitContext) -> PredictFunction:
        """Index the embeddings with a nonzero weight, and return the function that combines the members."""
        ensemble, merged_context = RegressionEnsemble.from_arrays(model.arrays), merge_equal_features(context.training)
        merged_rows = merged_context.unique_rows
        points = ensemble.encoder.transform(merged_context.values)
        reference_set = ReferenceSet(points, merged_context.labels, merged_rows.counts, ensemble.max_duplicates)
        rule_indices = ensemble.get_active_rules() or [0]  # explanations need at least one rule
        rules = [ensemble.kriging_rules[index] for index in rule_indices]
        neighbor_predictor = EnsemblePredictor(ensemble.embeddings, rules, reference_set, merged_context)
        predictor = RegressionPredictor(
            ensemble, neighbor_predictor, reference_set, merged_rows.inverse, context.training.target.y
        )
        rule_weights = ensemble.weights[1:].sum(axis=(1, 2))[rule_indices]
        explainer = EnsembleExplainer(ensemble.embeddings, rule_weights, reference_set)
        merged_points, counts = merged_rows.inverse[context.unique_rows.first_rows], context.unique_rows.counts

        def list_neighbors(values: Float64Array) -> list[WeightedNeighbors]:
            outputs = neighbor_predictor.query_members(rules, ensemble.encoder.transform(ensemble.clip_values(values)))
            explanations = explainer.explain(ensemble.encoder.transform(values), outputs)
            return [_split_merged_points(neighbors, merged_points, counts) for neighbors in explanations]

        def predict_batch(batch: QueryBatch) -> BatchPrediction:
            return BatchPrediction(
                None, lambda: list_neighbors(batch.values), predictor.predict(batch.values), has_absolute_weights=True
            )

        return predict_batch


def _split_merged_points(
    neighbors: WeightedNeighbors, merged_points: Int64Array, counts: Int64Array
) -> WeightedNeighbors:
    """Divide the weight of each merged point among the engine's points, which also differ by target.

    `merged_points` and `counts` give the merged point and the number of rows of each of the engine's points.
    """
    query_indices, entries = neighbors.get_entry_indices()
    merged, sizes = neighbors.points[entries], np.bincount(merged_points)
    ends = sizes.cumsum()[merged]
    points = np.argsort(merged_points, kind="stable")[concatenate_ranges(ends - sizes[merged], ends)]
    query_indices, entries = query_indices.repeat(sizes[merged]), entries.repeat(sizes[merged])
    weights = neighbors.weights[entries] * counts[points] / np.bincount(merged_points, counts)[merged_points[points]]
    bounds = np.searchsorted(query_indices, np.arange(len(neighbors.starts) + 1))
    return WeightedNeighbors(bounds[:-1], bounds[1:], points, neighbors.distances[entries], weights, weights)
