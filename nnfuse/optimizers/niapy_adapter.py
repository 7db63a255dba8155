"""Adapt NiaPy algorithms to the optimizer interface. NiaPy is optional, so import this module lazily."""

import inspect
import math
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from niapy.algorithms.algorithm import default_individual_init, default_numpy_init
from niapy.problems import Problem
from niapy.task import Task
from niapy.util.array import objects_to_array

from nnfuse.array_types import Float64Array
from nnfuse.exceptions import InputError
from nnfuse.optimizers.base import Objective

_MAX_IDLE_ITERATIONS = 1000
"""An algorithm that makes no evaluation for this many iterations has stalled or lost its population."""


def check_algorithm_keywords(algorithm: Any, name: str, keywords: Mapping[str, Any]) -> None:
    """Raise InputError for a keyword that would have no effect, since NiaPy constructors discard unknown ones.

    Parameters
    ----------
    algorithm : type or Algorithm
        A NiaPy algorithm class or instance.
    name : str
        Its name, for the error message.
    keywords : mapping
        The constructor arguments from the config.
    """
    if not keywords:
        return
    if not isinstance(algorithm, type):
        raise InputError(f"{name} is an instance, so pass {', '.join(keywords)} to its constructor instead.")
    declared = [
        parameter.name
        for base in algorithm.__mro__[:-1]
        for parameter in list(inspect.signature(base.__init__).parameters.values())[1:]  # type: ignore[misc]
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    for keyword in keywords:
        if not _is_effective_keyword(algorithm, keyword, keyword in declared):
            accepted = [other for other in dict.fromkeys(declared) if _is_effective_keyword(algorithm, other, True)]
            hint = " The run's seed is used instead." if keyword == "seed" else ""
            raise InputError(f"{name} does not take the keyword '{keyword}'.{hint} It takes: {', '.join(accepted)}.")


def _is_effective_keyword(algorithm: type, keyword: str, is_declared: bool) -> bool:
    """Return whether the keyword changes a new instance. A subclass may discard a parameter that its base declares."""
    if keyword == "seed":
        return False
    try:
        first, control, changed = (vars(algorithm(**{keyword: value})) for value in (101, 101, 202))
    except Exception as error:  # a required argument is missing, or the parameter is not numeric
        return is_declared and "multiple values" not in str(error)
    return any(repr(first[key]) == repr(control[key]) != repr(changed.get(key)) for key in first)


def run_algorithm(
    class_or_instance: Any,
    keywords: Mapping[str, Any],
    particles: int,
    objective: Objective,
    low: Float64Array,
    high: Float64Array,
    generator: np.random.Generator,
) -> None:
    """Run a NiaPy algorithm until it stops or exhausts the budget.

    Parameters
    ----------
    class_or_instance : type or Algorithm
        A NiaPy algorithm class, or an instance, which is copied.
    keywords : mapping
        Constructor arguments for a class.
    particles : int
        The default population size for a class.
    objective : Objective
        Evaluates positions and records the best.
    low, high : ndarray of shape (n_dimensions,)
        The bounds of the search space.
    generator : numpy.random.Generator
        The source of all random draws.
    """
    algorithm = (
        _create_algorithm(class_or_instance, keywords, particles)
        if isinstance(class_or_instance, type)
        else deepcopy(class_or_instance)
    )
    algorithm.rng = generator
    if algorithm.initialization_function in (default_numpy_init, default_individual_init):
        algorithm.initialization_function = _make_initializer(objective, algorithm.initialization_function)
    algorithm.run(_BudgetedTask(objective, low, high))
    # Outside the main thread, NiaPy stores an exception instead of raising it.
    if algorithm.exception is not None:
        raise algorithm.exception


def _create_algorithm(algorithm_class: type, keywords: Mapping[str, Any], particles: int) -> Any:
    """Instantiate the class with `population_size=particles`, unless `keywords` or the class sets that itself."""
    try:
        return algorithm_class(population_size=particles, **keywords)
    except TypeError as error:
        if "population_size" not in str(error):
            raise
        return algorithm_class(**keywords)


def _make_initializer(objective: Objective, default_initializer: Any) -> Any:
    """Return a replacement for NiaPy's `default_initializer` that uses the same initial positions as `pso`."""

    def initialize_population(
        task: Task, population_size: int, rng: Any, individual_type: Any = None, **_: Any
    ) -> tuple[Any, Any]:
        initial_positions = objective.starts(population_size)
        if default_initializer is default_numpy_init:
            return initial_positions, np.array([task.eval(position) for position in initial_positions])
        individuals = objects_to_array(
            [individual_type(x=position, task=task, rng=rng, e=True) for position in initial_positions]
        )
        return individuals, np.array([individual.f for individual in individuals])

    return initialize_population


class _ObjectiveProblem(Problem):  # type: ignore[misc]
    """A NiaPy problem that delegates to an Objective."""

    def __init__(self, objective: Objective, low: Float64Array, high: Float64Array) -> None:
        super().__init__(len(low), low, high)
        self._objective = objective

    def _evaluate(self, x: Float64Array) -> Any:
        """Return the fitness of one position."""
        return self._objective(x)


class _BudgetedTask(Task):  # type: ignore[misc]
    """A NiaPy task that is limited by evaluations, and estimates `max_iters` for algorithms with a decay schedule."""

    def __init__(self, objective: Objective, low: Float64Array, high: Float64Array) -> None:
        super().__init__(_ObjectiveProblem(objective, low, high), max_evals=objective.budget - objective.spent)
        self.max_iters = self.max_evals
        self._previous_evals = self._idle_iterations = 0

    def next_iter(self) -> None:
        """Count idle iterations, and extrapolate `max_iters` from the evaluations per iteration so far."""
        super().next_iter()
        self._idle_iterations = self._idle_iterations + 1 if self.evals == self._previous_evals else 0
        self._previous_evals = self.evals
        self.max_iters = math.ceil(self.iters * self.max_evals / max(self.evals, 1)) + 1

    def stopping_condition(self) -> bool:
        """Return whether the budget is exhausted or the algorithm has stalled."""
        return bool(self.evals >= self.max_evals or self._idle_iterations >= _MAX_IDLE_ITERATIONS)

    def eval(self, x: Any) -> Any:
        """Evaluate `x`, or raise past the budget. NiaPy would return infinity, on which some algorithms never stop."""
        return self.problem.evaluate(x) if self.evals >= self.max_evals else super().eval(x)
