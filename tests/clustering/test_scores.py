"""Test the clustering scores against scikit-learn and against their definitions."""

from itertools import permutations

import numpy as np
import pytest
from sklearn import metrics

from nnfuse.clustering import partition
from nnfuse.scoring import ScoringInput, get_score
from tests.clustering.test_search import make_space

_GENERATOR = np.random.default_rng(0)
CLASSES = _GENERATOR.integers(0, 3, 300)
VALUES = _GENERATOR.normal(size=(300, 4)) + CLASSES[:, None]
CLUSTERS = np.append(9, np.where(_GENERATOR.random(299) < 0.3, -1, 2 * CLASSES[1:]))  # a singleton, and index gaps
MEMBER_MASKS = [cluster == CLUSTERS for cluster in np.unique(CLUSTERS)]
DISTANCES = [np.linalg.norm(VALUES[mask] - VALUES[mask].mean(axis=0), axis=1) for mask in MEMBER_MASKS]
CLASS_COUNTS = np.array([np.bincount(CLASSES[mask], minlength=3) for mask in MEMBER_MASKS])
EXPECTED_SCORES = {
    "sse": sum((distances**2).sum() for distances in DISTANCES),
    "mean_distance": np.concatenate(DISTANCES).mean(),
    "quantization": np.mean([distances.mean() for distances in DISTANCES]),
    "silhouette": metrics.silhouette_score(VALUES, CLUSTERS),
    "davies_bouldin": metrics.davies_bouldin_score(VALUES, CLUSTERS),
    "calinski_harabasz": metrics.calinski_harabasz_score(VALUES, CLUSTERS),
    "adjusted_rand": metrics.adjusted_rand_score(CLASSES, CLUSTERS),
    "nmi": metrics.normalized_mutual_info_score(CLASSES, CLUSTERS),
    "purity": CLASS_COUNTS.max(axis=1).sum() / 300,
    "accuracy": max(CLASS_COUNTS[order, range(3)].sum() for order in permutations(range(5), 3)) / 300,
}


@pytest.mark.parametrize("name", EXPECTED_SCORES)
def test_score_equals_oracle(name):
    inputs = ScoringInput(CLASSES, CLUSTERS, 3, partition=partition.Partition(make_space(VALUES), CLUSTERS))
    assert get_score(name).compute(inputs) == pytest.approx(EXPECTED_SCORES[name])


@pytest.mark.parametrize("metric", ["manhattan", "cosine", "chebyshev", "hamming"])
def test_silhouette_uses_the_metric(metric):
    values = VALUES.round() + 10
    actual = partition.Partition(make_space(values, metric), CLUSTERS).silhouette
    assert actual == pytest.approx(metrics.silhouette_score(values, CLUSTERS, metric=metric), abs=1e-9)


def test_sampled_silhouette_is_close_to_the_exact_value(monkeypatch):
    monkeypatch.setattr(partition, "MAX_EXACT_SILHOUETTE_ROWS", 200)
    actual, expected = (
        partition.Partition(make_space(VALUES), CLASSES).silhouette,
        metrics.silhouette_score(VALUES, CLASSES),
    )
    assert 0 < abs(actual - expected) < 0.02


@pytest.mark.parametrize("name", ["silhouette", "davies_bouldin", "calinski_harabasz", "nmi", "accuracy"])
def test_score_is_undefined_for_one_cluster_without_labels(name):
    zeros = np.zeros(300, np.int64)
    inputs = ScoringInput(zeros, zeros, 0, partition=partition.Partition(make_space(VALUES), zeros))
    assert np.isnan(get_score(name).compute(inputs))
