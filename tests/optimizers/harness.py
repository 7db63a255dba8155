"""Run optimizers on a quadratic function through the entry point that the classifiers use."""

import numpy as np

from nnfuse.optimizers import OPTIMIZER_PARAMETER, OptimizationProblem, minimize_problem
from nnfuse.optimizers.base import EVALUATIONS, ITERATIONS, PARTICLES, PATIENCE, VELOCITY_PARAMETERS
from nnfuse.parameters import parse_parameters

LOW, HIGH = np.array([-5.0, 0.0, 2.0]), np.array([5.0, 1.0, 4.0])


def make_search_parameters(optimizer, **overrides):
    """Parse the swarm parameters, with defaults for those not in `overrides`."""
    parameter_specs = (OPTIMIZER_PARAMETER, EVALUATIONS, PARTICLES, ITERATIONS, PATIENCE, *VELOCITY_PARAMETERS)
    return parse_parameters(parameter_specs, {"optimiser": optimizer, **overrides}, "swarm")


def compute_quadratic(positions):
    """Compute each position's squared distance from an interior point of the box."""
    return ((positions - [1, 0.3, 3]) ** 2).sum(axis=1)


def minimize_quadratic(optimizer, seed=0, **overrides):
    """Return the result and all evaluated positions. A fitness at or above its ceiling is reported as infinity."""
    generator, evaluated = np.random.default_rng(seed), []

    def compute_fitness(positions, ceilings):
        evaluated.extend(positions.copy())
        return np.where(compute_quadratic(positions) >= ceilings, np.inf, compute_quadratic(positions))

    problem = OptimizationProblem(compute_fitness, LOW, HIGH, lambda count: generator.uniform(LOW, HIGH, (count, 3)))
    return minimize_problem(problem, make_search_parameters(optimizer, **overrides), generator), np.array(evaluated)
