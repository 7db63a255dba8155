"""Test `centroid-pso` against a reference implementation and against k-means."""

import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.model_selection import StratifiedKFold

from nnfuse.data import DataSource, load_table
from nnfuse.engine import Predictor, TrainingSet
from nnfuse.methods import make_method
from nnfuse.metrics import format_metric_label, get_metric_class
from tests.classifiers.harness import EVERY_METRIC, get_explanations, make_training_set
from tests.classifiers.test_oracles import draw_parameters
from tests.oracles import rules
from tests.oracles.distances import MISSING_AWARE_METRICS
from tests.oracles.problems import KINDS, make_problem

METRICS = [m for m in EVERY_METRIC if get_metric_class(m["name"]).has_coordinates]


def check_centroid_pso(metric, kind, seed):
    problem, generator = make_problem(kind, seed), np.random.default_rng(seed)
    parameters = draw_parameters("centroid-pso", metric, problem, generator) | {"ties": "nearest"}
    swarm_parameters = {"particles": 3, "iterations": 3, "init": str(generator.choice(["knn", "random"]))}
    swarm_parameters |= {"objective": "quantization", "refine": False}
    predictor = Predictor.fit(
        make_method("centroid-pso", parameters | swarm_parameters), make_training_set(problem), seed=seed
    )
    oracle = rules.Classifier("knn", problem, **parameters).metric
    centroids = [
        oracle.encode_row(row) for row in restore_column_order(predictor.model.arrays["centroids"], oracle, problem)
    ]
    clusters = np.array([rules.find_nearest_centroid(oracle, centroids, row)[0] for row in oracle.rows])
    assert set(clusters) == set(range(len(centroids)))
    assert predictor.model.fitness.best == pytest.approx(
        rules.compute_quantization_error(oracle, centroids, parameters["k"])
    )
    sizes = np.bincount(problem.labels, minlength=problem.n_classes)
    for query, actual, query_neighbors in zip(
        problem.queries, *get_explanations(predictor, problem.queries), strict=True
    ):
        members = clusters == rules.find_nearest_centroid(oracle, centroids, oracle.encode_row(query))[0]
        votes = np.bincount(problem.labels[members], minlength=problem.n_classes)
        assert actual == pytest.approx(votes / votes.sum(), abs=1e-9)
        assert actual.argmax() == max(range(problem.n_classes), key=lambda c: (votes[c], sizes[c], -c))
        assert sorted(neighbor.row for neighbor in query_neighbors) == list(np.flatnonzero(members))


def restore_column_order(centroids, oracle, problem):
    """Convert stored centroids, which have numeric features first and −2 for a missing category, to table rows."""
    used_columns = sorted(oracle.columns, key=lambda column: column.is_nominal)
    imputes_missing = oracle.name not in MISSING_AWARE_METRICS
    rows = np.zeros((len(centroids), len(problem.nominal)))
    for column, values in zip(used_columns, centroids.T, strict=False):
        rows[:, column.index] = np.where(column.is_nominal & (values == -2) & imputes_missing, np.nan, values)
    return rows


# A Minkowski power below 1 amplifies the rounding error of a centroid that nearly equals a row.
@pytest.mark.parametrize("metric", [metric for metric in METRICS if metric.get("p", 1) >= 1], ids=format_metric_label)
def test_quantization_error_and_cluster_vote_match_oracle(metric):
    for seed, kind in list(enumerate(KINDS))[METRICS.index(metric) % 2 :: 2]:
        check_centroid_pso(metric, kind, seed)


@pytest.mark.parametrize("init", ["knn", "random"])
def test_centroids_find_separate_clusters(init):
    problem = make_problem("real", rows=90, columns="rr")
    problem.values[:] += 100 * np.eye(3)[problem.labels, :2]
    predictor = Predictor.fit(make_method("centroid-pso", {"k": 3, "init": init}), make_training_set(problem), seed=0)
    assert (predictor.predict_proba(problem.values).argmax(axis=1) == problem.labels).all()


def test_centroids_under_hamming_hold_only_values_seen_in_training():
    problem = make_problem("grid")
    model = Predictor.fit(make_method("centroid-pso", {"metric": "hamming"}), make_training_set(problem), seed=0).model
    for centroids, training_values in zip(model.arrays["centroids"].T, problem.values.T, strict=True):
        assert np.isin(centroids, training_values).all()


@pytest.mark.parametrize("init", ["knn", "random"])
@pytest.mark.parametrize("name", ["glass", "wine"])
def test_fitness_improves_on_initialization_and_on_ten_k_means_runs(name, init):
    table = load_table(DataSource(name))
    rows = (table.values - table.values.min(axis=0)) / np.ptp(table.values, axis=0)

    def compute_k_means_fitness(seed):
        k_means = KMeans(6, n_init=1, random_state=seed).fit(rows)
        distances = k_means.transform(rows).min(axis=1)
        return np.mean([distances[k_means.labels_ == cluster].mean() for cluster in range(6)])

    method = make_method("centroid-pso", {"k": 6, "init": init, "objective": "quantization"})
    fitness = Predictor.fit(method, TrainingSet.from_table(table), seed=0).model.fitness
    assert fitness.best < min(fitness.start, *map(compute_k_means_fitness, range(10)))


@pytest.mark.parametrize(("name", "min_accuracy"), [("iris", 0.85), ("wine", 0.92)])
def test_default_objective_recovers_three_classes(name, min_accuracy):
    training, method = TrainingSet.from_table(load_table(DataSource(name))), make_method("centroid-pso", {"k": 3})
    is_correct = []
    for train, test in StratifiedKFold(10, shuffle=True, random_state=0).split(training.values, training.labels):
        predictor = Predictor.fit(method, training.select_rows(train), seed=0)
        is_correct.extend(predictor.predict(training.values[test]) == training.labels[test])
    assert np.mean(is_correct) > min_accuracy
