"""Clustering scores. Internal scores read the rows' geometry, and external ones compare clusters with classes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nnfuse.array_types import Int64Array
from nnfuse.scoring import classification
from nnfuse.scoring.base import PartitionGeometry, Score, ScoringInput


def _make_internal_score(
    name: str, title: str, compute: Callable[[PartitionGeometry], float], higher_is_better: bool, has_unit: bool = True
) -> Score:
    """Create a score that is a function of the partition."""

    def compute_score(inputs: ScoringInput) -> float:
        assert inputs.partition
        return float(compute(inputs.partition))

    return Score(name, title, compute_score, higher_is_better, has_unit=has_unit, tasks=("clustering",))


def _compute_quantization_error(partition: PartitionGeometry) -> float:
    """Compute the mean over non-empty clusters of the mean distance to the centroid (Malini Devi et al., Eq. 7)."""
    return float(np.mean(np.bincount(partition.clusters, partition.centroid_distances) / partition.sizes))


def _make_sklearn_index(function_name: str) -> Callable[[PartitionGeometry], float]:
    """Wrap an internal index of `sklearn.metrics`, which is NaN unless there are 2 to n_rows − 1 clusters."""

    def compute_index(partition: PartitionGeometry) -> float:
        from sklearn import metrics

        if not 1 < len(partition.sizes) < len(partition.clusters):
            return float("nan")
        return float(getattr(metrics, function_name)(partition.embedding, partition.clusters))

    return compute_index


def _make_external_score(
    name: str, title: str, compute: Callable[[Int64Array, Int64Array], float], is_fraction: bool = False
) -> Score:
    """Create a score that is a function of (classes, clusters) of the labeled rows, and is NaN without labels."""

    def compute_score(inputs: ScoringInput) -> float:
        if not inputs.n_classes:
            return float("nan")
        is_labeled = inputs.y_true >= 0
        return float(compute(inputs.y_true[is_labeled], inputs.y_pred[is_labeled]))

    return Score(name, title, compute_score, is_fraction=is_fraction, tasks=("clustering",))


def _make_sklearn_agreement(function_name: str) -> Callable[[Int64Array, Int64Array], float]:
    """Wrap a function of `sklearn.metrics` that compares two labelings, and import it only when it is called."""

    def compute_agreement(classes: Int64Array, clusters: Int64Array) -> float:
        from sklearn import metrics

        return float(getattr(metrics, function_name)(classes, clusters))

    return compute_agreement


def _compute_purity(classes: Int64Array, clusters: Int64Array) -> float:
    """Compute the fraction of rows that belong to their cluster's most frequent class."""
    from sklearn.metrics.cluster import contingency_matrix

    return float(contingency_matrix(classes, clusters, sparse=True).max(axis=0).sum() / len(classes))


def _compute_matched_accuracy(classes: Int64Array, clusters: Int64Array) -> float:
    """Compute the accuracy under the best one-to-one matching of clusters to classes."""
    from scipy.optimize import linear_sum_assignment
    from sklearn.metrics.cluster import contingency_matrix

    counts = contingency_matrix(classes, clusters)
    return float(counts[linear_sum_assignment(counts, maximize=True)].sum() / len(classes))


SSE = _make_internal_score("sse", "SSE", lambda partition: np.square(partition.centroid_distances).sum(), False)
MEAN_DISTANCE = _make_internal_score(
    "mean_distance", "mean distance", lambda partition: partition.centroid_distances.mean(), False
)
QUANTIZATION = _make_internal_score("quantization", "quantization error", _compute_quantization_error, False)
SILHOUETTE = _make_internal_score(
    "silhouette", "silhouette", lambda partition: partition.silhouette, True, has_unit=False
)
DAVIES_BOULDIN = _make_internal_score(
    "davies_bouldin", "Davies-Bouldin index", _make_sklearn_index("davies_bouldin_score"), False, has_unit=False
)
CALINSKI_HARABASZ = _make_internal_score(
    "calinski_harabasz", "Calinski-Harabasz index", _make_sklearn_index("calinski_harabasz_score"), True
)
ADJUSTED_RAND = _make_external_score(
    "adjusted_rand", "adjusted Rand index", _make_sklearn_agreement("adjusted_rand_score")
)
NMI = _make_external_score("nmi", "NMI", _make_sklearn_agreement("normalized_mutual_info_score"))
PURITY = _make_external_score("purity", "purity", _compute_purity, is_fraction=True)
_MATCHED_ACCURACY = _make_external_score("accuracy", "accuracy", _compute_matched_accuracy)
ACCURACY = replace(
    classification.ACCURACY,
    compute=lambda inputs: (_MATCHED_ACCURACY if inputs.partition else classification.ACCURACY).compute(inputs),
    tasks=("classification", "clustering"),
)
"""The accuracy of predicted classes, or of clusters after they are matched to classes."""

EXTERNAL_SCORE_NAMES = tuple(score.name for score in (ADJUSTED_RAND, NMI, ACCURACY, PURITY))
