"""The clusterers that assign each row to its nearest centroid: k-means, and the three of Malini Devi et al."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnfuse.array_types import Float64Array
from nnfuse.clusterers.base import CLUSTER_COUNT, Clusterer, get_cluster_space
from nnfuse.clustering.initialization import draw_neighborhood_centers, draw_seed_rows
from nnfuse.clustering.local_search import run_lloyd
from nnfuse.clustering.objectives import resolve_objective
from nnfuse.clustering.space import ClusterSpace
from nnfuse.clustering.swarm import make_swarm_parameters, run_swarm
from nnfuse.data.table import TrainingSet
from nnfuse.engine.base import FitnessHistory, MethodSpec, Model
from nnfuse.engine.cache import FitContext
from nnfuse.metrics import METRIC, SCALE
from nnfuse.metrics.base import count_categories, estimate_coordinate_bytes
from nnfuse.parameters import ParameterSpec, make_number_parameter

_COMMON_PARAMETERS = (METRIC, CLUSTER_COUNT, SCALE)
_Solution = tuple[Float64Array, FitnessHistory | None]


class CentroidClusterer(Clusterer):
    """The base class of clusterers whose result is a set of centroids."""

    parameter_specs: tuple[ParameterSpec, ...] = _COMMON_PARAMETERS
    needs_coordinates = True

    @abstractmethod
    def find_centroids(
        self, space: ClusterSpace, parameters: Mapping[str, Any], generator: np.random.Generator
    ) -> _Solution:
        """Compute the centroids.

        Parameters
        ----------
        space : ClusterSpace
            The training rows.
        parameters : mapping
            The parsed parameters, with an integer `k`.
        generator : numpy.random.Generator
            The source of all random draws.

        Returns
        -------
        centroids : ndarray of shape (k, n_columns)
            Encoded centroids.
        fitness : FitnessHistory or None
            The convergence record of a swarm.
        """

    def find_clusters(self, method: MethodSpec, context: FitContext, seed: int) -> Model:
        """Compute the centroids, and assign every row to the nearest."""
        space = get_cluster_space(method, context)
        centroids, fitness = self.find_centroids(space, method.parameters, method.make_generator(seed))
        clusters = space.assign_rows(centroids[None]).clusters[0]
        return Model(method, {"clusters": clusters, "cluster_centroids": centroids}, fitness)

    def estimate_bytes(self, method: MethodSpec, training: TrainingSet) -> int:
        """Estimate the memory of the one-hot encoded rows, in both layouts."""
        return 2 * estimate_coordinate_bytes(training, count_categories(training))


class KMeans(CentroidClusterer):
    """Lloyd's algorithm from k-means++ seeds. Under an L1 metric it is k-medians, and under `hamming` k-modes."""

    name = "kmeans"
    summary = "k-means from k-means++ seeds; the best of several restarts"
    parameter_specs = (
        *_COMMON_PARAMETERS,
        make_number_parameter("restarts", 10, 1, 100_000, "the number of initialisations", integer=True),
    )

    def find_centroids(
        self, space: ClusterSpace, parameters: Mapping[str, Any], generator: np.random.Generator
    ) -> _Solution:
        """Return the centroids of the restart with the lowest value of the metric's default objective."""
        solutions = (
            run_lloyd(space, draw_seed_rows(space, 1, parameters["k"], generator)[0], resolve_objective(parameters))
            for _ in range(parameters["restarts"])
        )
        return min(solutions, key=lambda solution: solution[1])[0], None


class KnnClusterer(CentroidClusterer):
    """The paper's KNN, which is also the initialization of `knn-pso`."""

    name = "knn"
    summary = "the centres of k seed rows' nearest neighbours, without a search"

    def find_centroids(
        self, space: ClusterSpace, parameters: Mapping[str, Any], generator: np.random.Generator
    ) -> _Solution:
        """Return one draw of neighborhood centers."""
        return draw_neighborhood_centers(space, 1, parameters["k"], generator)[0], None


class PsoClusterer(CentroidClusterer):
    """The paper's PSO."""

    name = "pso"
    summary = "a swarm of centroid sets that start at random rows"
    parameter_specs = (
        *_COMMON_PARAMETERS,
        *make_swarm_parameters(local_steps=3, sample=10_000, iterations=15, inertia=0.3),
    )
    init = "random"

    def find_centroids(
        self, space: ClusterSpace, parameters: Mapping[str, Any], generator: np.random.Generator
    ) -> _Solution:
        """Run the swarm."""
        return run_swarm(space, parameters["k"], self.init, parameters, generator)


class KnnPsoClusterer(PsoClusterer):
    """The paper's KNN_PSO."""

    name = "knn-pso"
    summary = "a swarm of centroid sets that start at the centroids of knn"
    init = "knn"
