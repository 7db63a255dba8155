"""Test the invariants of every optimizer: built-in, NiaPy, and user-defined functions that misbehave."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from niapy.algorithms import Algorithm
from niapy.algorithms.basic import DifferentialEvolution

from nnfuse.engine import Predictor
from nnfuse.exceptions import InputError
from nnfuse.methods import make_method
from nnfuse.optimizers import OPTIMIZERS, OptimizationProblem, minimize_problem
from nnfuse.utils.parallel import use_cores
from tests.classifiers.harness import make_training_set
from tests.optimizers.harness import HIGH, LOW, compute_quadratic, make_search_parameters, minimize_quadratic
from tests.oracles.problems import make_problem


def evaluate_beyond_budget(objective, low, high, generator):
    objective(generator.uniform(low, high, (10_000, len(low))))


def evaluate_out_of_bounds(objective, low, high, generator):
    while True:
        positions = generator.normal(0, 20, (4, len(low)))
        positions[0, 0], low[0] = np.inf, -100
        objective(positions)
        positions[:] = np.nan


def evaluate_once(objective, low, high, generator):
    objective(generator.uniform(low, high).tolist())


def suppress_exceptions(objective, low, high, generator):
    while True:
        with suppress(Exception):
            objective(generator.uniform(low, high, (7, len(low))))


def suppress_base_exceptions(objective, low, high, generator):
    while True:
        try:
            objective(generator.uniform(low, high, (7, len(low))))
        except BaseException:
            continue


def use_unreachable_threshold(objective, low, high, generator):
    while True:
        objective(generator.uniform(low, high, (7, len(low))), to_beat=-1)


NIAPY_ALGORITHMS = [
    "DifferentialEvolution",
    "GreyWolfOptimizer",
    "HarrisHawksOptimization",
    "HarmonySearch",
    "CamelAlgorithm",
]
ALL_OPTIMIZERS = [
    *OPTIMIZERS,
    *(f"niapy.algorithms.basic.{name}" for name in NIAPY_ALGORITHMS),
    "niapy.algorithms.other.RandomSearch",
    "niapy.algorithms.modified.ParameterFreeBatAlgorithm",
    pytest.param(DifferentialEvolution(population_size=6), id="instance"),
    *(
        evaluate_beyond_budget,
        evaluate_out_of_bounds,
        evaluate_once,
        suppress_exceptions,
        suppress_base_exceptions,
        use_unreachable_threshold,
    ),
]


@pytest.mark.parametrize("optimizer", ALL_OPTIMIZERS)
@pytest.mark.parametrize("budget", [1, 15, 203])
def test_budget_is_exact_bounds_hold_and_result_matches_evaluations(optimizer, budget):
    tracer = sys.gettrace()
    result, evaluated = minimize_quadratic(optimizer, evaluations=budget, iterations=1, patience=1)
    assert len(evaluated) == budget
    assert ((evaluated >= LOW) & (evaluated <= HIGH)).all()
    assert result.evaluation_counts == [*range(15, budget, 15), budget]
    assert result.curve.tolist() == [compute_quadratic(evaluated[:count]).min() for count in result.evaluation_counts]
    assert result.position.tolist() == evaluated[compute_quadratic(evaluated).argmin()].tolist()
    assert sys.gettrace() is tracer


@pytest.mark.parametrize("optimizer", ALL_OPTIMIZERS)
def test_search_is_determined_by_seed_on_any_thread(optimizer):
    def get_evaluated_positions(seed):
        return minimize_quadratic(optimizer, seed, evaluations=60)[1].tolist()

    with ThreadPoolExecutor(3) as pool:
        first, again, other = pool.map(get_evaluated_positions, [1, 1, 2])
    assert get_evaluated_positions(1) == first == again != other


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS, "niapy.algorithms.basic.DifferentialEvolution"])
@pytest.mark.parametrize("name", ["knn-pso", "centroid-pso"])
def test_optimizers_use_same_initial_positions_in_both_classifiers(name, optimizer):
    def fit_history(optimizer, cores):
        method = make_method(name, {"optimiser": optimizer, "evaluations": 100})
        with use_cores(cores):
            return Predictor.fit(method, make_training_set(make_problem("mixed", rows=80)), seed=0).model.fitness

    history = fit_history(optimizer, 1)
    assert history == fit_history(optimizer, 3)
    assert (history.evaluations, history.curve[0]) == (100, fit_history("pso", 1).curve[0])
    assert history.best <= history.curve[0] <= history.start


def test_default_budget_is_bounded_by_particles_and_iterations():
    assert len(minimize_quadratic(evaluate_beyond_budget, particles=4, iterations=2)[1]) == 12
    assert len(minimize_quadratic(evaluate_once)[1]) == 1


def test_nan_position_uses_an_evaluation_and_gets_infinite_fitness():
    fitness_values = []

    def evaluate_nan_positions(objective, low, high, generator):
        while True:
            fitness_values.append(objective([[np.nan, 0, 2], generator.uniform(low, high)]))

    result, evaluated = minimize_quadratic(evaluate_nan_positions, evaluations=10)
    assert (len(evaluated), result.evaluation_counts, result.first_fitness) == (
        5,
        [10],
        compute_quadratic(evaluated)[0],
    )
    np.testing.assert_array_equal(fitness_values, np.column_stack([np.full(5, np.inf), compute_quadratic(evaluated)]))


def test_keywords_are_passed_to_optimizer():
    def evaluate_population(objective, low, high, generator, size=3):
        objective(objective.starts(size))

    assert len(minimize_quadratic({"name": evaluate_population, "size": 9})[1]) == 9
    with pytest.raises(InputError, match="no parameter 'sise'"):
        minimize_quadratic({"name": evaluate_population, "sise": 9})


class RecordingAlgorithm(Algorithm):
    """Records its population size and progress, and makes five evaluations per iteration."""

    def run_iteration(self, task, population, *rest, **params):
        self.seen.append((len(population), task.iters / task.max_iters))
        for _ in range(5):
            task.eval(population[0])
        return population, *rest, params


@pytest.mark.parametrize(("keywords", "size"), [({}, 15), ({"population_size": 4}, 4)])
def test_niapy_gets_population_size_and_schedule_that_ends_with_budget(keywords, size, monkeypatch):
    monkeypatch.setattr(RecordingAlgorithm, "seen", [], raising=False)
    minimize_quadratic({"name": RecordingAlgorithm, **keywords}, evaluations=500)
    sizes, progress = zip(*RecordingAlgorithm.seen, strict=True)
    assert set(sizes) == {size}
    assert progress == pytest.approx(np.linspace(0, 1, len(progress)), abs=0.05)


def test_niapy_error_propagates_outside_main_thread():
    with ThreadPoolExecutor(1) as pool, pytest.raises(AttributeError, match="seen"):
        pool.submit(minimize_quadratic, RecordingAlgorithm).result()


@pytest.mark.parametrize("optimizer", [suppress_exceptions, suppress_base_exceptions])
@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_fitness_error_propagates_even_if_optimizer_catches_it(optimizer, error):
    def raise_error(*_):
        raise error

    with pytest.raises(error):
        minimize_problem(
            OptimizationProblem(raise_error, LOW, HIGH, None),
            make_search_parameters(optimizer),
            np.random.default_rng(0),
        )


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (lambda *_: None, "without calling objective"),
        (lambda objective, *_: objective([np.nan] * 3), "contained NaN"),
        (lambda objective, *_: objective(np.zeros((3, 2))), "rows of 3 numbers"),
        ("sklearn.svm.SVC", "must be a function"),
        ("psoo", "Did you mean 'pso'"),
    ],
)
def test_invalid_optimizer_error_names_the_cause(optimizer, message):
    with pytest.raises(ValueError, match=message):
        minimize_quadratic(optimizer, evaluations=20)
