"""Test the centroid search against brute force and against scikit-learn's k-means."""

import numpy as np
import pytest
from sklearn.cluster import KMeans

from nnfuse import PSOClusterer
from nnfuse.clustering.encoding import PrototypeEncoding, build_encoding
from nnfuse.clustering.local_search import refine_centroids, run_lloyd
from nnfuse.clustering.space import ClusterSpace
from nnfuse.clustering.swarm import CentroidSearch
from nnfuse.data import DataSource, load_table
from nnfuse.metrics import FeatureStatistics, fit_metric


def make_space(values, metric_name="euclidean", nominal_count=0, weights=None, create_encoding=build_encoding):
    nominal = np.arange(values.shape[1]) >= values.shape[1] - nominal_count
    labels = np.zeros(len(values), np.int64)
    metric = fit_metric({"name": metric_name}, FeatureStatistics(values, nominal), labels, 0, "none")
    return ClusterSpace(create_encoding(metric), values, weights)


def load_scaled_values(name):
    values = load_table(DataSource(name)).values
    return (values - values.min(axis=0)) / np.ptp(values, axis=0).clip(1e-300)


@pytest.mark.parametrize("metric_name", ["euclidean", "manhattan"])
def test_centers_are_weighted_means_or_medians_and_modes(metric_name):
    generator = np.random.default_rng(0)
    rows = np.column_stack([generator.normal(size=(50, 2)), generator.integers(0, 4, (50, 2))])
    clusters, weights = generator.integers(-1, 3, (2, 50)), generator.integers(1, 9, 50)
    centers, sizes = make_space(rows, metric_name, 2, weights.astype(float), PrototypeEncoding).compute_centers(
        clusters, 4
    )
    for set_index, cluster in np.ndindex(2, 3):
        members = rows.repeat(weights * (clusters[set_index] == cluster), axis=0)
        numbers = members[:, :2]
        expected = numbers.mean(axis=0) if metric_name == "euclidean" else np.quantile(numbers, 0.5, 0, method="lower")
        modes = [np.bincount(members[:, j].astype(int)).argmax() for j in (2, 3)]
        assert centers[set_index, cluster] == pytest.approx([*expected, *modes])
        assert sizes[set_index, cluster] == len(members)


def test_matching_undoes_any_permutation():
    generator = np.random.default_rng(0)
    search = CentroidSearch(make_space(generator.normal(size=(60, 3))), 5, "sse", None, generator)
    problem = search.build_problem("random", 0, 0)
    positions, orders = problem.starts(4), generator.permuted(np.tile(np.arange(5), (4, 1)), axis=1)
    guides = np.take_along_axis(positions.reshape(4, 5, -1), orders[:, :, None], axis=1).reshape(4, -1)
    np.testing.assert_array_equal(problem.align(guides + 1e-6, positions), positions + 1e-6)


def test_lloyd_equals_scikit_learn_from_the_same_start():
    values = load_scaled_values("wine")
    expected = KMeans(5, init=values[:5], n_init=1, tol=0).fit(values)
    centroids, error = run_lloyd(make_space(values), values[:5].copy(), "sse")
    assert centroids == pytest.approx(expected.cluster_centers_)
    assert error == pytest.approx(expected.inertia_)


def test_no_single_transfer_improves_refined_centroids():
    values = np.random.default_rng(0).normal(size=(40, 6))
    space = make_space(values)
    clusters = space.assign_rows(refine_centroids(space, values[:6].copy(), "sse")[None]).clusters[0]

    def compute_error(labels):
        return sum(values[labels == label].var(axis=0).sum() * (labels == label).sum() for label in set(labels))

    neighbors = (np.where(np.arange(40) == row, cluster, clusters) for row, cluster in np.ndindex(40, 6))
    assert min(map(compute_error, neighbors)) >= compute_error(clusters) * (1 - 1e-9)


def test_weighted_sample_includes_outliers_and_estimates_the_row_count():
    values = np.random.default_rng(0).normal(size=(20_000, 2))
    values[:3] += 1000
    sample = make_space(values).select_sample(500, True, np.random.default_rng(0))
    assert len(sample) <= 500
    assert (sample.values[:, 0] > 900).sum() == 3
    assert sample.weights.sum() == pytest.approx(20_000, rel=0.05)


@pytest.mark.parametrize(("name", "k"), [("glass", 3), ("glass", 12), ("iris", 30), ("vehicle", 8)])
def test_error_is_within_that_of_100_k_means_restarts(name, k):
    values = load_scaled_values(name)
    assert PSOClusterer(k).fit(values).inertia_ <= 1.003 * KMeans(k, n_init=100, random_state=0).fit(values).inertia_


def test_result_does_not_depend_on_the_core_count():
    values = load_scaled_values("digits")
    first, second = (PSOClusterer(5, iterations=2, n_jobs=jobs).fit(values).cluster_centers_ for jobs in (1, 2))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(("factor", "offset"), [(1e-200, 0), (1e200, 0), (1, 1e9)])
def test_clusters_do_not_depend_on_the_unit_or_the_origin(factor, offset):
    classes = np.arange(60) % 3
    values = np.random.default_rng(0).normal(size=(60, 2)) + 20 * classes[:, None]
    labels = PSOClusterer(3, iterations=1).fit(values * factor + offset).labels_
    assert len(set(zip(classes, labels, strict=True))) == len(set(labels)) == 3
