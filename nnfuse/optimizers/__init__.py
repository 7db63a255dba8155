"""Minimize a fitness over a box with a built-in, user-defined or NiaPy optimizer.

To add a built-in optimizer, define an `Optimizer` and list it in `OPTIMIZERS`.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nnfuse import plugins
from nnfuse.array_types import Float64Array
from nnfuse.exceptions import InputError
from nnfuse.optimizers.algorithms import PSO, RANDOM_SEARCH
from nnfuse.optimizers.base import BudgetExhausted, Objective, OptimizationProblem, Optimizer
from nnfuse.parameters import ParameterSpec

_MAX_CURVE_POINTS = 1000

__all__ = ["OPTIMIZERS", "OPTIMIZER_PARAMETER", "OptimizationProblem", "OptimizationResult", "minimize_problem"]

OPTIMIZERS: Mapping[str, Optimizer] = {optimizer.name: optimizer for optimizer in (PSO, RANDOM_SEARCH)}


def _is_niapy_algorithm(candidate: Any) -> bool:
    """Return whether `candidate` is a NiaPy algorithm class or instance, without importing NiaPy."""
    candidate_class = candidate if isinstance(candidate, type) else type(candidate)
    return any(base.__module__ == "niapy.algorithms.algorithm" for base in candidate_class.__mro__)


def _parse_optimizer(value: Any) -> dict[str, Any]:
    """Parse the `optimiser` parameter, and validate an imported function or NiaPy algorithm."""
    component = plugins.parse_component(value, "optimiser", OPTIMIZERS)
    if plugins.is_import_path(component["name"]):
        loaded_object = plugins.load_object(component["name"])
        if not _is_niapy_algorithm(loaded_object) and (isinstance(loaded_object, type) or not callable(loaded_object)):
            raise InputError(
                f"The optimiser {plugins.strip_package_prefix(component['name'])} must be a function of "
                "(objective, low, high, generator), or a NiaPy algorithm."
            )
        if _is_niapy_algorithm(loaded_object):
            from nnfuse.optimizers.niapy_adapter import check_algorithm_keywords

            check_algorithm_keywords(
                loaded_object, plugins.strip_package_prefix(component["name"]), plugins.get_keywords(component)
            )
    return component


OPTIMIZER_PARAMETER = ParameterSpec(
    "optimiser",
    "pso",
    f"the search algorithm: {', '.join(OPTIMIZERS)}, or the import path of a function or a NiaPy algorithm",
    _parse_optimizer,
    is_component=True,
    hides_default=True,
    runs_python=True,
    format_value=lambda component: plugins.format_component_label(component, OPTIMIZERS),
)


class OptimizationResult(NamedTuple):
    """The best position and the convergence curve of one search.

    Attributes
    ----------
    position : ndarray of shape (n_dimensions,)
        The position with the lowest fitness.
    first_fitness : float
        The first finite fitness that was evaluated.
    curve : ndarray of shape (n_curve_points,)
        The lowest fitness after each of `evaluation_counts`.
    evaluation_counts : list of int
        Ascending numbers of evaluations. The last is the total.
    """

    position: Float64Array
    first_fitness: float
    curve: Float64Array
    evaluation_counts: list[int]


def minimize_problem(
    problem: OptimizationProblem, parameters: Mapping[str, Any], generator: np.random.Generator
) -> OptimizationResult:
    """Minimize a problem with the optimizer in `parameters["optimiser"]`.

    If `evaluations` is a number, exactly that many are made, and an optimizer that returns early is restarted.
    Otherwise the budget is at most `particles * (iterations + 1)`.

    Parameters
    ----------
    problem : OptimizationProblem
        The fitness and the bounds.
    parameters : mapping
        The classifier's parsed parameters.
    generator : numpy.random.Generator
        The source of all random draws.

    Returns
    -------
    OptimizationResult
        The best position and the convergence curve.

    Raises
    ------
    InputError
        If the optimizer evaluates no position, or only positions that contain NaN.
    """
    particles, has_exact_budget = parameters["particles"], parameters["evaluations"] != "auto"
    objective = Objective(
        problem, parameters["evaluations"] if has_exact_budget else particles * (parameters["iterations"] + 1)
    )
    search = _bind_optimizer({**parameters, "patience": np.inf} if has_exact_budget else parameters)
    name = plugins.strip_package_prefix(parameters["optimiser"]["name"])
    # The global seed is drawn from a copy, so that `generator` does not advance.
    with (
        nullcontext()
        if name in OPTIMIZERS
        else plugins.seed_global_generators(int(deepcopy(generator).integers(2**32)))
    ):
        while objective.spent < (objective.budget if has_exact_budget else 1):
            spent_before = objective.spent
            _run_optimizer(search, objective, problem, generator)
            if objective.spent == spent_before:
                raise InputError(f"The optimiser {name} returned without calling objective.")
    if objective.best_position is None:
        raise InputError(f"Every position that the optimiser {name} evaluated contained NaN.")
    return _summarize_history(objective.best_position, np.array(objective.history), particles)


def _bind_optimizer(parameters: Mapping[str, Any]) -> Callable[..., object]:
    """Return the configured optimizer as a function of (objective, low, high, generator)."""
    name, keywords = parameters["optimiser"]["name"], plugins.get_keywords(parameters["optimiser"])
    if name in OPTIMIZERS:
        swarm_parameters = {key: parameters[key] for key in OPTIMIZERS[name].swarm_parameter_names}
        return partial(OPTIMIZERS[name].search, **swarm_parameters, **keywords)
    loaded_object = plugins.load_object(name)
    if not _is_niapy_algorithm(loaded_object):
        return partial(loaded_object, **keywords)
    from nnfuse.optimizers.niapy_adapter import run_algorithm

    return partial(run_algorithm, loaded_object, keywords, parameters["particles"])


def _run_optimizer(
    search: Callable[..., object], objective: Objective, problem: OptimizationProblem, generator: np.random.Generator
) -> None:
    """Run the optimizer once, and re-raise any exception from the fitness function that it caught."""
    previous_tracer = sys.gettrace()
    try:
        search(objective, problem.low.copy(), problem.high.copy(), generator)
    except BudgetExhausted:
        pass
    finally:
        if sys.gettrace() is not previous_tracer:  # Objective installed a trace function to end an infinite loop
            sys.settrace(previous_tracer)
    if objective.fitness_error:
        raise objective.fitness_error


def _summarize_history(position: Float64Array, history: Float64Array, particles: int) -> OptimizationResult:
    """Downsample the history at points that depend only on its length and `particles`, so that curves align."""
    stride = particles * -(-len(history) // (particles * _MAX_CURVE_POINTS))
    evaluation_counts = [*range(particles, len(history), stride), len(history)]
    first_fitness = float(history[np.isfinite(history).argmax()])
    curve = np.minimum(np.minimum.accumulate(history)[np.array(evaluation_counts) - 1], first_fitness)
    return OptimizationResult(position, first_fitness, curve, evaluation_counts)
