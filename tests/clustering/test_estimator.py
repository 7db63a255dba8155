"""Test `PSOClusterer` as a scikit-learn estimator."""

import pickle
import pickletools

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_blobs
from sklearn.metrics import pairwise_distances_argmin_min
from sklearn.utils.estimator_checks import parametrize_with_checks

from nnfuse import PSOClusterer

BLOBS = make_blobs(200, centers=[[0, 0], [20, 0], [0, 20], [20, 20]], random_state=0)[0]


@parametrize_with_checks([PSOClusterer()])
def test_scikit_learn_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "chebyshev"])
def test_attributes_agree_with_the_centers(metric):
    values = np.column_stack([np.full(200, 7.0 * (metric != "cosine")), BLOBS])
    clusterer = PSOClusterer(5, metric=metric).fit(values)
    labels, distances = pairwise_distances_argmin_min(values, clusterer.cluster_centers_, metric=metric)
    np.testing.assert_array_equal(clusterer.labels_, labels)
    np.testing.assert_array_equal(clusterer.predict(values), labels)
    assert clusterer.inertia_ == pytest.approx((distances**2).sum())


def test_distant_query_does_not_affect_other_predictions():
    clusterer = PSOClusterer(4).fit(BLOBS)
    np.testing.assert_array_equal(clusterer.predict(np.vstack([BLOBS, [-1e30, 0]]))[:-1], clusterer.labels_)


def test_silhouette_selects_the_cluster_count():
    assert PSOClusterer(range(1, 8)).fit(BLOBS).n_clusters_ == 4


@pytest.mark.parametrize("metric", ["euclidean", "gower", "hamming"])
def test_mixed_frame_round_trips_through_pickle(metric):
    frame = pd.DataFrame({"color": ["red", "red", None, "blue", "blue", "blue"], "size": [1, 1, 1, 9, np.nan, 9]})
    clusterer = PSOClusterer(2, metric=metric, scale="minmax").fit(frame)
    assert sorted(clusterer.cluster_centers_[:, 0], key=str)[0] == "blue"
    content = pickle.dumps(clusterer)
    assert not any(str(argument).startswith("nnfuse.") for _, argument, _ in pickletools.genops(content))
    np.testing.assert_array_equal(pickle.loads(content).predict(frame), clusterer.labels_)


def test_user_defined_optimizer_gets_the_exact_budget():
    def search_randomly(objective, low, high, generator):
        while True:
            objective(generator.uniform(low, high))

    assert PSOClusterer(3, optimiser=search_randomly, evaluations=37).fit(BLOBS).fitness_.evaluations == 37


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"n_clusters": 3}, "exceeds the number of distinct rows, 2"),
        ({"n_clusters": 0}, "n_clusters must be a positive integer"),
        ({"n_clusters": 2, "metric": "canberra"}, "no centroid"),
        ({"n_clusters": 2, "metric": "hvdm"}, "needs classes"),
    ],
)
def test_invalid_parameters_are_rejected(parameters, message):
    with pytest.raises(ValueError, match=message):
        PSOClusterer(**parameters).fit([[0.0], [0.0], [1.0], [1.0]])
