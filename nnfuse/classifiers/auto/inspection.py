"""Model inspection for `auto`: the neighbours behind a prediction, and permutation feature importance."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from nnfuse.array_types import Float64Array, Int64Array
from nnfuse.classifiers.auto.ensemble import MemberOutput, ReferenceSet, build_distance_spec
from nnfuse.classifiers.auto.feature_encoding import EncodedRows
from nnfuse.classifiers.auto.metric_learning import Embedding
from nnfuse.classifiers.auto.mlp.member import MlpEmbedding
from nnfuse.search import compute_listed_distances
from nnfuse.voting import WeightedNeighbors

_MLP_NEIGHBOR_COUNT = 10
"""The number of points whose votes in the MLP member are attributed to them instead of to the model."""

_MAX_BLOCKS = 40
_MIN_SAMPLE_ROWS = 10
_MIN_PREDICTION_BUDGET, _MAX_PREDICTION_BUDGET = 400, 4000
"""Bounds on the permuted rows to predict. Between them it is half the training rows, a fraction of the fit's cost."""


class EnsembleExplainer:
    """Lists the training rows behind the ensemble's predictions.

    Parameters
    ----------
    embeddings : Sequence[Embedding]
        The ensemble's embeddings.
    weights : ndarray of shape (n_members,)
        Each member's fraction of the total stacking weight. Further elements are ignored.
    reference_set : ReferenceSet
        The points that the members' outputs refer to.
    """

    def __init__(self, embeddings: Sequence[Embedding], weights: Float64Array, reference_set: ReferenceSet) -> None:
        self._embeddings, self._embedding = embeddings, embeddings[0]
        self._weights, self._reference_set = weights, reference_set

    def explain(self, queries: EncodedRows, outputs: list[MemberOutput]) -> list[WeightedNeighbors]:
        """Scale each member's neighbour weights by its stacking weight.

        Parameters
        ----------
        queries : EncodedRows
        outputs : list[MemberOutput]
            One for each member.

        Returns
        -------
        list[WeightedNeighbors]
            One for each member. The weights are fractions of the decision, and the distances are measured in the
            first embedding.
        """
        query_coordinates, explanations = self._embedding.transform(queries), []
        distance_spec = build_distance_spec(self._embedding, query_coordinates.shape[1])
        for output, weight in zip(outputs, self._weights, strict=False):
            weighted_neighbors = output.get_point_weights()
            distances = compute_listed_distances(
                distance_spec,
                query_coordinates,
                self._reference_coordinates,
                weighted_neighbors.starts,
                weighted_neighbors.ends,
                weighted_neighbors.points,
            )
            weights = _normalize_weights(weight, weighted_neighbors)
            explanations.append(weighted_neighbors._replace(distances=distances, weights=weights))
        is_mlp = [isinstance(self._embeddings[output.member.embedding_index], MlpEmbedding) for output in outputs]
        local_lists = [neighbors for index, neighbors in enumerate(explanations) if not is_mlp[index]]
        return [
            self._truncate_mlp_votes(neighbors, local_lists) if is_mlp[index] else neighbors
            for index, neighbors in enumerate(explanations)
        ]

    def _truncate_mlp_votes(self, votes: WeightedNeighbors, local_lists: list[WeightedNeighbors]) -> WeightedNeighbors:
        """Keep the `votes` of the points with the most weight in `local_lists`, and then the smallest distance.

        The MLP member follows the network, and up to thousands of rows only calibrate it. The dropped votes therefore
        become model weight. The kept votes are unchanged.
        """
        counts = self._reference_set.counts
        query_indices, entries = votes.get_entry_indices()
        keys, first_entries, key_indices = np.unique(
            query_indices * len(counts) + votes.points[entries], return_index=True, return_inverse=True
        )
        (query_indices, points), distances = np.divmod(keys, len(counts)), votes.distances[entries][first_entries]
        local_weights = np.zeros(len(keys))
        for neighbors in local_lists:
            local_queries, local_entries = neighbors.get_entry_indices()
            local_keys = local_queries * len(counts) + neighbors.points[local_entries]
            indices = np.searchsorted(keys, local_keys).clip(max=len(keys) - 1)
            local_weights += np.bincount(
                indices, neighbors.weights[local_entries] * (keys[indices] == local_keys), len(keys)
            )
        order = np.lexsort((distances, -local_weights / counts[points], query_indices))
        order = order[np.arange(len(order)) - np.searchsorted(query_indices, query_indices) < _MLP_NEIGHBOR_COUNT]
        weights = np.bincount(key_indices, votes.weights[entries])[order].astype(np.float64)
        bounds = np.searchsorted(query_indices[order], np.arange(len(votes.starts) + 1))
        return WeightedNeighbors(bounds[:-1], bounds[1:], points[order], distances[order], weights, weights)

    @cached_property
    def _reference_coordinates(self) -> Float64Array:
        """The reference points in the first embedding."""
        return self._embedding.transform(self._reference_set.points)


def _normalize_weights(total: float, weighted_neighbors: WeightedNeighbors) -> Float64Array:
    """Scale each query's weights to sum to `total`. Negative kriging weights keep their sign."""
    query_indices, entries = weighted_neighbors.get_entry_indices()
    weights = np.zeros(len(weighted_neighbors.points))
    weights[entries] = weighted_neighbors.weights[entries]
    weights[entries] *= total / np.bincount(query_indices, weights[entries])[query_indices]
    return weights


def _compute_kl_divergences(baseline: Float64Array, permuted: Float64Array) -> Float64Array:
    """Return the Kullback-Leibler divergences between class probabilities, which are on the last axis."""
    divergences: Float64Array = (baseline * np.log((baseline + 1e-12) / (permuted + 1e-12))).sum(axis=-1)
    return divergences


def compute_permutation_importance(
    predict: Callable[[Float64Array, Int64Array], Float64Array],
    values: Float64Array,
    validation_indices: Int64Array,
    features: Int64Array,
    generator: np.random.Generator,
    compute_divergences: Callable[[Float64Array, Float64Array], Float64Array] = _compute_kl_divergences,
) -> Float64Array:
    """Compute permutation importance (Breiman, 2001): the increase in loss when a feature is resampled.

    The increase is averaged over the targets that the model predicts, which makes it a divergence between two
    predictions. That needs far fewer rows than the increase on the observed targets.

    Above `_MAX_BLOCKS` features, blocks of features are permuted together, and the most important blocks are halved
    repeatedly. An unsplit block's importance is divided equally among its features.

    Parameters
    ----------
    predict : callable
        Maps permuted values and the indices of their original rows to class probabilities or predicted values.
    values : ndarray of shape (n_rows, n_features)
    validation_indices : ndarray of shape (n_validation,)
        The rows to sample from, in random order.
    features : ndarray of shape (n_used,)
        The columns to permute. The others get 0.
    generator : np.random.Generator
        Draws the replacement values.
    compute_divergences : callable
        Maps the original and the permuted predictions to the loss increases, of shape (n_blocks, n_sampled).

    Returns
    -------
    ndarray of shape (n_features,)
        Importances relative to the largest.
    """
    importances = np.zeros(values.shape[1])
    if len(features) == 0:
        return importances
    blocks = np.array_split(features, min(len(features), _MAX_BLOCKS))
    round_count = 1 + int(np.ceil(np.log2(len(blocks[0]))))
    budget = min(max(len(values) // 2, _MIN_PREDICTION_BUDGET), _MAX_PREDICTION_BUDGET)
    sample_indices = np.resize(validation_indices, max(_MIN_SAMPLE_ROWS, budget // (round_count * len(blocks))))
    baseline = predict(values[sample_indices], sample_indices)
    unsplit: list[Int64Array] = []
    for _ in range(round_count):
        donor_indices = generator.integers(0, len(values), len(sample_indices))
        permuted = np.tile(values[sample_indices], (len(blocks), 1, 1))
        for block_values, block in zip(permuted, blocks, strict=True):
            block_values[:, block] = values[np.ix_(donor_indices, block)]
        permuted_predictions = predict(np.concatenate(permuted), np.tile(sample_indices, len(blocks))).reshape(
            len(blocks), *baseline.shape
        )
        divergences = compute_divergences(baseline, permuted_predictions).mean(axis=1)
        for block, divergence in zip(blocks, divergences, strict=True):
            importances[block] = max(divergence, 0) / len(block)
        unsplit = sorted(
            (block for block in unsplit + blocks if len(block) > 1), key=lambda block: -importances[block].sum()
        )
        blocks = [half for block in unsplit[: _MAX_BLOCKS // 2] for half in np.array_split(block, 2)]
        unsplit = unsplit[_MAX_BLOCKS // 2 :]
        if not blocks:
            break
    return importances / (importances.max() or 1.0)
