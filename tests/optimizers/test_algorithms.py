"""Test PSO against known minima and against its update equations."""

import numpy as np
import pytest

from nnfuse.optimizers import OptimizationProblem, minimize_problem
from tests.optimizers.harness import make_search_parameters


def compute_sphere(positions):
    return ((positions - 1) ** 2).sum(axis=1)


def compute_rosenbrock(positions):
    x, y = positions.T
    return (1 - x) ** 2 + 100 * (y - x**2) ** 2


def compute_rastrigin(positions):
    return ((positions - 1) ** 2 + 10 - 10 * np.cos(2 * np.pi * positions)).sum(axis=1)


def run_pso(objective, seed=0, **overrides):
    """Search [−5, 5]²; return the result and the evaluated positions, in shape (n_steps, n_particles, 2)."""
    parameters, evaluated = make_search_parameters("pso", **overrides), []

    def record_positions(positions, _):
        evaluated.append(positions.copy())
        return objective(positions)

    def sample_positions(count):
        return np.random.default_rng(99).uniform(-5, 5, (count, 2))

    problem = OptimizationProblem(record_positions, np.full(2, -5.0), np.full(2, 5.0), sample_positions)
    return minimize_problem(problem, parameters, np.random.default_rng(seed)), np.array(evaluated)


@pytest.mark.parametrize("topology", ["global", "ring"])
@pytest.mark.parametrize("objective", [compute_sphere, compute_rosenbrock, compute_rastrigin])
def test_pso_finds_known_minima(objective, topology):
    result, _ = run_pso(objective, particles=40, iterations=400, patience=400, topology=topology)
    assert result.position == pytest.approx([1, 1], abs=0.02)


@pytest.mark.parametrize("topology", ["global", "ring"])
def test_steps_follow_the_update_rule(topology):
    _, evaluated = run_pso(compute_rastrigin, particles=6, iterations=8, topology=topology, social=2, max_velocity=0.3)
    generator, velocities = np.random.default_rng(0), np.zeros((6, 2))
    for step in range(8):
        draws = generator.random((2, 6, 2))
        personal_bests = [path[compute_rastrigin(path).argmin()] for path in evaluated[: step + 1].swapaxes(0, 1)]
        for i, position in enumerate(evaluated[step]):
            neighborhood = np.array(
                personal_bests if topology == "global" else [personal_bests[(i + side) % 6] for side in (-1, 0, 1)]
            )
            leader = neighborhood[compute_rastrigin(neighborhood).argmin()]
            acceleration = 1.49 * draws[0, i] * (personal_bests[i] - position) + 2 * draws[1, i] * (leader - position)
            velocities[i] = np.clip(0.729 * velocities[i] + acceleration, -3, 3)
            assert evaluated[step + 1, i] == pytest.approx(np.clip(position + velocities[i], -5, 5))


def test_positions_and_velocities_stay_within_bounds():
    result, evaluated = run_pso(lambda positions: positions.sum(axis=1), max_velocity=0.1)
    assert result.position.tolist() == [-5, -5]
    assert np.abs(evaluated).max() == 5
    assert np.abs(np.diff(evaluated, axis=0)).max() == pytest.approx(1)


def test_result_matches_evaluated_positions():
    result, evaluated = run_pso(compute_rastrigin)
    assert (
        result.curve.tolist() == np.minimum.accumulate([compute_rastrigin(step).min() for step in evaluated]).tolist()
    )
    assert result.curve[-1] == compute_rastrigin(result.position[None])[0]
    assert result.evaluation_counts == [15 * step for step in range(1, len(evaluated) + 1)]
    assert result.first_fitness == compute_rastrigin(evaluated[0])[0]


@pytest.mark.parametrize(
    ("parameters", "steps"), [({"patience": 4}, 4), ({"iterations": 0}, 0), ({"patience": 99}, 20)]
)
def test_search_stops_on_stall_or_iteration_limit(parameters, steps):
    assert len(run_pso(lambda positions: np.ones(len(positions)), **parameters)[0].curve) == steps + 1


def test_search_depends_only_on_its_generator():
    assert (
        list(run_pso(compute_sphere, 1)[0].curve)
        == list(run_pso(compute_sphere, 1)[0].curve)
        != list(run_pso(compute_sphere, 2)[0].curve)
    )
