"""Clustering as an optimization problem, in which a position is the concatenation of k encoded centroids."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from nnfuse.array_types import Float64Array
from nnfuse.clustering.initialization import draw_neighborhood_centers, draw_random_rows
from nnfuse.clustering.kernels import match_centroids
from nnfuse.clustering.local_search import apply_local_steps, refine_centroids, relocate_centroids
from nnfuse.clustering.objectives import OBJECTIVE, compute_objective, resolve_objective
from nnfuse.clustering.space import ClusterSpace
from nnfuse.engine.base import SAMPLE, FitnessHistory
from nnfuse.optimizers import OPTIMIZER_PARAMETER, OptimizationProblem, minimize_problem
from nnfuse.optimizers.base import EVALUATIONS, ITERATIONS, PARTICLES, PATIENCE, VELOCITY_PARAMETERS
from nnfuse.parameters import ParameterSpec, hide_default, make_boolean_parameter, make_number_parameter
from nnfuse.utils.parallel import get_available_cores, map_parallel

Result = TypeVar("Result")

_MAX_MATCHED_CENTROIDS = 1000
"""The largest k for which centroids are matched, which takes k² distances."""
_MAX_BATCH_ELEMENTS = 2**21
"""The maximum number of row assignments held in memory at once."""
_MIN_PARALLEL_TERMS = 5_000_000
"""The number of distance terms per swarm step from which threads are faster."""


def make_swarm_parameters(**defaults: float) -> tuple[ParameterSpec, ...]:
    """Declare the parameters that `run_swarm` reads, other than `metric`.

    Parameters
    ----------
    **defaults : float
        Replacements for default values, by parameter name.

    Returns
    -------
    tuple of ParameterSpec
    """
    clustering_specs = (
        make_boolean_parameter("recentre", True, "whether local search precedes each fitness evaluation"),
        make_number_parameter("local_steps", 1, 1, 100, "the number of steps of that local search", integer=True),
        make_number_parameter("jumps", 0.5, 0, 1, "the probability that a pso update also moves one centroid to a row"),
        make_boolean_parameter("refine", True, "whether local search on all rows follows the swarm"),
    )
    optimizer_specs = (SAMPLE, OPTIMIZER_PARAMETER, EVALUATIONS, PARTICLES, ITERATIONS, PATIENCE, *VELOCITY_PARAMETERS)
    specs = (OBJECTIVE, *map(hide_default, clustering_specs), *optimizer_specs)
    return tuple(replace(spec, default=defaults.get(spec.name, spec.default)) for spec in specs)


class CentroidSearch:
    """The fitness function and the operators of a search for k centroids.

    Parameters
    ----------
    space : ClusterSpace
        The rows on which the fitness is computed.
    k : int
        The number of centroids.
    objective, penalty
        As in `compute_objective`.
    generator : numpy.random.Generator
        The source of all random draws.
    """

    def __init__(
        self, space: ClusterSpace, k: int, objective: str, penalty: float | None, generator: np.random.Generator
    ) -> None:
        self._space, self._k, self._objective, self._penalty, self._generator = space, k, objective, penalty, generator
        self._fallback_centroids = draw_random_rows(space, 1, k, generator)[0]
        self._best_fitness, self._cumulative_errors = np.inf, space.weights.cumsum()

    def build_problem(self, init: str, local_step_count: int, jump_probability: float) -> OptimizationProblem:
        """Build the problem of minimizing the objective.

        Parameters
        ----------
        init : {"knn", "random"}
            Whether centroids start at neighborhood centers or at random rows.
        local_step_count : int
            The number of local search steps that precede each evaluation.
        jump_probability : float
            The probability that a PSO update also moves one centroid to a row.

        Returns
        -------
        OptimizationProblem
            A problem with k * n_columns dimensions.
        """
        initialize = draw_neighborhood_centers if init == "knn" else draw_random_rows
        low, high = (np.tile(bound, self._k) for bound in self._space.bounds)

        def draw_starts(count: int) -> Float64Array:
            batches = self._split_positions(np.empty((count, len(low))))
            starts = [initialize(self._space, len(batch), self._k, self._generator) for batch in batches]
            return np.concatenate(starts).reshape(count, -1)

        return OptimizationProblem(
            self._compute_fitness,
            low,
            high,
            starts=draw_starts,
            align=self._match_centroids if self._k <= _MAX_MATCHED_CENTROIDS else None,
            mutate=partial(self._apply_jumps, jump_probability) if jump_probability else None,
            improve=partial(self._improve_positions, local_step_count) if local_step_count else None,
        )

    def _split_positions(self, positions: Float64Array, min_batch_count: int = 1) -> list[Float64Array]:
        """Reshape positions to centroid sets, in batches of bounded memory."""
        centroid_sets = positions.reshape(len(positions), self._k, -1)
        max_size = max(1, _MAX_BATCH_ELEMENTS // len(self._space))
        size = min(max_size, -(-len(positions) // min_batch_count))
        return [centroid_sets[start : start + size] for start in range(0, len(positions), size)]

    def _map_positions(self, function: Callable[[Float64Array], Result], positions: Float64Array) -> list[Result]:
        """Apply `function` to batches of centroid sets, on several threads if the work amortizes their cost."""
        if positions.size * len(self._space) < _MIN_PARALLEL_TERMS:
            return list(map(function, self._split_positions(positions)))
        return map_parallel(function, self._split_positions(positions, get_available_cores()))

    def _compute_fitness(self, positions: Float64Array, _: Float64Array) -> Float64Array:
        """Compute the exact objective of each position, and record the row errors of the best so far."""

        def evaluate_sets(centroid_sets: Float64Array) -> tuple[Float64Array, Float64Array]:
            assignment = self._space.assign_rows(centroid_sets)
            fitness = compute_objective(self._objective, self._space, assignment, self._k, self._penalty)
            return fitness, assignment.totals[fitness.argmin()] * self._space.weights

        results = self._map_positions(evaluate_sets, positions)
        for fitness, row_errors in results:
            if fitness.min() < self._best_fitness:
                self._best_fitness, self._cumulative_errors = fitness.min(), row_errors.cumsum()
        return np.concatenate([fitness for fitness, _ in results])

    def _improve_positions(self, step_count: int, positions: Float64Array) -> Float64Array:
        """Apply `step_count` steps of local search to each position."""

        def improve_sets(centroid_sets: Float64Array) -> Float64Array:
            return apply_local_steps(self._space, centroid_sets, self._objective, step_count, self._fallback_centroids)

        return np.concatenate(self._map_positions(improve_sets, positions)).reshape(positions.shape)

    def _match_centroids(self, guides: Float64Array, positions: Float64Array) -> Float64Array:
        """Reorder each guide's centroids to match those of the corresponding position.

        Centroid order is arbitrary, so without matching a centroid would be attracted to an unrelated one.
        """
        shape, costs = (len(guides), self._k, -1), np.empty((self._k + 2, self._k))
        guide_sets, centroid_sets = (np.ascontiguousarray(array).reshape(shape) for array in (guides, positions))
        matched_sets = np.empty_like(guide_sets)
        match_centroids(guide_sets, centroid_sets, self._space.continuous_scales, costs, matched_sets)
        return matched_sets.reshape(guides.shape)

    def _apply_jumps(self, probability: float, positions: Float64Array) -> Float64Array:
        """Move one centroid of each position to a row with `probability`, to escape local minima.

        Rows are drawn in proportion to their error under the best position so far.
        """
        centroid_sets = positions.reshape(len(positions), self._k, -1).copy()
        jump_draws, row_draws, centroid_draws = self._generator.random((3, len(positions)))
        mutated = jump_draws < probability
        rows = self._cumulative_errors.searchsorted(row_draws[mutated] * self._cumulative_errors[-1])
        centroid_sets[mutated, (centroid_draws[mutated] * self._k).astype(np.int64)] = self._space.rows[rows]
        return centroid_sets.reshape(positions.shape)


def run_swarm(
    space: ClusterSpace, k: int, init: str, parameters: Mapping[str, Any], generator: np.random.Generator
) -> tuple[Float64Array, FitnessHistory]:
    """Optimize k centroids on a sample of the rows, then refine them on all rows.

    Parameters
    ----------
    space : ClusterSpace
        All training rows.
    k : int
        The number of centroids.
    init : {"knn", "random"}
        The initialization.
    parameters : mapping
        The parsed values of `metric` and of `make_swarm_parameters`.
    generator : numpy.random.Generator
        The source of all random draws.

    Returns
    -------
    centroids : ndarray of shape (k, n_columns)
        The encoded centroids.
    fitness : FitnessHistory
        The convergence of the optimizer on the sample, which excludes the refinement.
    """
    objective, metric = resolve_objective(parameters), space.encoding.metric
    sample = space.select_sample(max(parameters["sample"], 10 * k), objective == "sse", generator).merge_duplicates()
    penalty = metric.compute_diameter(metric.transform(space.values)) if objective == "quantization" else None
    search = CentroidSearch(sample, k, objective, penalty, generator)
    problem = search.build_problem(init, parameters["recentre"] * parameters["local_steps"], parameters["jumps"])
    result = minimize_problem(problem, parameters, generator)
    centroids = result.position.reshape(k, -1)
    if parameters["refine"]:
        centroids = refine_centroids(
            space, relocate_centroids(sample, centroids, objective, generator), objective, penalty
        )
    curve, evaluation_counts = tuple(result.curve.tolist()), tuple(result.evaluation_counts)
    return centroids, FitnessHistory(objective, curve[0], curve[-1], evaluation_counts[-1], curve, evaluation_counts)
