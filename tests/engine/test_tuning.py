"""Hyperparameter tuning against brute-force selection, and the averaging of fitness histories."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, balanced_accuracy_score

from nnfuse.data.targets import ClassificationTarget
from nnfuse.engine import FitnessHistory, Predictor, TrainingSet, describe_tuning, evaluate_methods
from nnfuse.engine.tuning import predict_out_of_fold
from nnfuse.engine.validation import count_usable_rows
from nnfuse.exceptions import InputError
from nnfuse.methods import make_method
from nnfuse.metrics import parse_metric
from nnfuse.model_selection.fold_assignment import assign_folds
from tests.classifiers.harness import assert_same_predictions, evaluate_on_problem, make_training_set
from tests.oracles import rules
from tests.oracles.problems import make_problem

CANDIDATES = {"k": [4, 1, 7, 2], "metric": [parse_metric("manhattan"), parse_metric("cosine")]}


def build_oracle(name, problem, candidate):
    """On a table with nominal features, the default scale is maxabs for cosine and minmax for Manhattan."""
    assert problem.nominal.any()
    scale = "maxabs" if candidate["metric"]["name"] == "cosine" else "minmax"
    return rules.Classifier(name, problem, scale=scale, **candidate)


def compute_signed_score(score, y_true, predictions):
    probabilities, y_pred, _ = zip(*predictions, strict=True)
    if score == "brier":
        return -((np.array(probabilities) - np.eye(3)[y_true]) ** 2).sum(axis=1).mean()
    return {"accuracy": accuracy_score, "balanced_accuracy": balanced_accuracy_score}[score](y_true, y_pred)


def assert_best_candidate_is_selected(name, problem, score_candidate, **options):
    candidates = [dict(zip(CANDIDATES, values, strict=True)) for values in product(*CANDIDATES.values())]
    best = max(candidates, key=lambda parameters: round(score_candidate(parameters), 9))
    tuned, fixed = evaluate_on_problem(
        [make_method(name, CANDIDATES, list(CANDIDATES)), make_method(name, best)], problem, **options
    )
    assert tuned.tuned_values == best
    assert_same_predictions(tuned, fixed)


@pytest.mark.parametrize("score", ["accuracy", "balanced_accuracy", "brier"])
@pytest.mark.parametrize("kind", ["mixed", "duplicates"])
@pytest.mark.parametrize("name", ["knn", "fused", "fused-radius", "local-mean", "fuzzy-rough"])
def test_neighbor_classifiers_are_tuned_by_leave_one_out(name, kind, score):
    problem = make_problem(kind, seed=len(name), rows=18)

    def score_candidate(parameters):
        oracle = build_oracle(name, problem, parameters)
        return compute_signed_score(
            score, problem.labels, [oracle.predict_query(row, excluded_row=i) for i, row in enumerate(problem.values)]
        )

    assert_best_candidate_is_selected(name, problem, score_candidate, score=score)


@pytest.mark.parametrize(
    ("name", "parameters", "n_folds", "is_grouped"),
    [
        ("adaptive", {}, 5, False),
        ("knn", {"inner": 3}, 3, False),
        ("knn", {}, 5, True),
        ("fused", {"inner": 4}, 4, True),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_inner_fold_tuning_scores_each_row_out_of_fold(name, parameters, n_folds, is_grouped, seed):
    problem = make_problem("mixed", seed)
    groups = np.arange(len(problem.labels)) // 3 if is_grouped else None
    folds = assign_folds(problem.labels, groups, n_folds, np.random.default_rng(seed))

    def score_candidate(candidate):
        training_folds = [
            problem._replace(values=problem.values[folds != f], labels=problem.labels[folds != f])
            for f in range(n_folds)
        ]
        oracles = [build_oracle(name, training_fold, candidate) for training_fold in training_folds]
        return compute_signed_score(
            "accuracy",
            problem.labels,
            [oracles[f].predict_query(row) for f, row in zip(folds, problem.values, strict=True)],
        )

    candidates = [dict(zip(CANDIDATES, values, strict=True)) for values in product(*CANDIDATES.values())]
    method = make_method(name, CANDIDATES | parameters, list(CANDIDATES))
    (tuned,) = evaluate_methods(
        [method], replace(make_training_set(problem), groups=groups), problem.queries, seed=seed
    )
    assert tuned.tuned_values == max(candidates, key=lambda candidate: round(score_candidate(candidate), 9))


@pytest.mark.parametrize("supervised_metric", ["hvdm", "ivdm"])
def test_supervised_metric_does_not_leak_validation_labels(supervised_metric):
    """Each row has a unique category, which leaks its label to a metric fitted on that row."""
    generator, scoring_inputs = np.random.default_rng(0), []
    for _ in range(5):
        labels = np.arange(120) % 2
        codes = [generator.permutation(120) for _ in range(6)]
        values = np.column_stack([labels + generator.normal(scale=0.4, size=120), *codes])
        method = make_method("knn", {"metric": ["euclidean", supervised_metric]}, ["metric"])
        training = TrainingSet(values, np.arange(7) > 0, ClassificationTarget(labels, 2))
        scoring_inputs += [result for _, result in predict_out_of_fold(method.list_candidates(), training, 0, False)]
    assert max(np.mean(result.y_pred == result.y_true) for result in scoring_inputs) < 0.95


def test_grouped_tuning_excludes_neighbors_from_same_group():
    generator = np.random.default_rng(0)
    centers, subjects = generator.normal(size=(100, 2)), np.arange(400) // 4
    labels = (centers[:, 0] + generator.normal(size=100) > 0)[subjects]
    training = TrainingSet(
        centers[subjects] + generator.normal(scale=0.001, size=(400, 2)), np.zeros(2), ClassificationTarget(labels, 2)
    )
    method = make_method("knn", {"k": [1, 61]}, ["k"])
    predictors = [Predictor.fit(method, replace(training, groups=groups), seed=0) for groups in (None, subjects)]
    assert [fit.model.method.parameters["k"] for fit in predictors] == [1, 61]


@pytest.mark.parametrize("n_groups", [None, 1, 3, 40, 2500])
def test_inner_folds_are_grouped_and_stratified(n_groups):
    generator = np.random.default_rng(0)
    groups = generator.integers(0, n_groups or 5000, 5000)
    labels = (groups % 8 == 0).astype(int)
    folds = assign_folds(labels, groups if n_groups else None, 5, generator)
    assert len(set(folds)) == (3 if n_groups == 3 else 5)
    if n_groups not in (None, 1):
        assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    for label in set(labels) if n_groups != 3 else ():
        np.testing.assert_allclose(np.bincount(folds[labels == label]), np.sum(labels == label) / 5, rtol=0.25)


@pytest.mark.parametrize(
    ("name", "parameters", "is_grouped", "expected"),
    [
        ("knn", {}, False, ""),
        ("knn", {"k": [1, 3]}, False, "k by leave-one-out"),
        ("knn", {"k": [1, 3], "decision": "tuned"}, True, "k, the decision threshold on 5 grouped inner folds"),
        ("knn", {"k": [1, 3], "prepare": "enn"}, False, "k on 5 inner folds"),
        (
            "knn-pso",
            {"k": [1, 3], "scale": ["none"], "inner": 3},
            False,
            "scale on 3 inner folds; k by its internal search",
        ),
    ],
)
def test_tuning_description_names_parameters_and_protocol(name, parameters, is_grouped, expected):
    tuned = [key for key, value in parameters.items() if isinstance(value, list)]
    assert describe_tuning(make_method(name, parameters, tuned), is_grouped) == expected


def test_score_tie_selects_first_candidate():
    (result,) = evaluate_on_problem([make_method("knn", {"k": [5, 1, 3]}, ["k"])], make_problem("one class"))
    assert result.tuned_values == {"k": 5}


@pytest.mark.parametrize("name", ["knn", "fused", "adaptive", "local-mean", "knn-pso", "centroid-pso"])
@pytest.mark.parametrize("tuned", [["k"], ["k", "scale"]])
def test_reported_max_k_is_accepted_and_larger_k_is_rejected(name, tuned):
    problem, swarm = make_problem("real", rows=11), {"particles": 2, "iterations": 1} if "pso" in name else {}

    def build_method(k):
        return make_method(
            name, {"k": [1, k], "scale": ["none", "minmax"] if "scale" in tuned else "none"} | swarm, tuned
        )

    limit = count_usable_rows(build_method(2), 11)
    assert evaluate_on_problem([build_method(limit)], problem)[0].tuned_values["k"] in (1, limit)
    with pytest.raises(InputError, match=f"largest possible k is {limit}"):
        evaluate_on_problem([build_method(limit + 1)], problem)


def test_mean_fitness_curve_pads_early_stopped_search_with_last_value():
    mean = FitnessHistory.average_histories(
        [FitnessHistory("error", 4, 2, 10, (4, 2)), FitnessHistory("error", 8, 0, 20, (8, 6, 0))]
    )
    assert mean == FitnessHistory("error", 6, 1, 15, (6, 4, 1))
