"""The internal scores of a partition, which depend on the rows' geometry and not on class labels."""

from functools import cached_property

import numpy as np

from nnfuse.array_types import Float64Array, Int64Array
from nnfuse.clustering.encoding import embed_values
from nnfuse.clustering.space import ClusterSpace
from nnfuse.search import compute_listed_distances, compute_pairwise_distances
from nnfuse.utils.parallel import map_chunks

MAX_EXACT_SILHOUETTE_ROWS = 5000
_SILHOUETTE_QUERY_COUNT, _MIN_SILHOUETTE_REFERENCES = 2000, 20


class Partition:
    """Rows with their clusters.

    Parameters
    ----------
    space : ClusterSpace
        The rows and the metric.
    clusters : ndarray of shape (n_rows,)
        The cluster of each row: any integers or, with `centroids`, indices into them.
    centroids : ndarray of shape (k, n_columns), optional
        The encoded centroids that the method found. Default: the clusters' centers.

    Attributes
    ----------
    clusters : ndarray of shape (n_rows,)
        Consecutive indices of the non-empty clusters.
    sizes : ndarray of shape (n_clusters,)
        Their row counts.
    """

    def __init__(self, space: ClusterSpace, clusters: Int64Array, centroids: Float64Array | None = None) -> None:
        self._space = space
        present_clusters, self.clusters, self.sizes = np.unique(clusters, return_inverse=True, return_counts=True)
        self._centroids = None if centroids is None else centroids[present_clusters]

    @cached_property
    def centroid_distances(self) -> Float64Array:
        """The distance from each row to its cluster's centroid, of shape (n_rows,)."""
        space, centroids, starts = self._space, self._centroids, np.arange(len(self.clusters))
        if centroids is None:
            centroids = space.compute_centers(self.clusters[None], len(self.sizes))[0][0]
        coordinates = space.encoding.transform_centroids(centroids)
        return compute_listed_distances(
            space.encoding.distance_spec, space.coordinates, coordinates, starts, starts + 1, self.clusters
        )

    @cached_property
    def embedding(self) -> Float64Array:
        """The rows as Euclidean vectors of shape (n_rows, n_dimensions): scaled, imputed and one-hot encoded."""
        return embed_values(self._space.encoding.metric, self._space.values)

    @cached_property
    def silhouette(self) -> float:
        """The mean silhouette coefficient under the metric; NaN unless there are 2 to n_rows − 1 clusters.

        Above `MAX_EXACT_SILHOUETTE_ROWS` rows, it is the mean over a fixed sample of rows, whose mean distance to each
        cluster is estimated from a sample of that cluster.
        """
        row_count, sizes = len(self.clusters), self.sizes
        if not 1 < len(sizes) < row_count:
            return float("nan")
        queries, reference_counts = np.random.default_rng(0).permutation(row_count), sizes
        references = queries[np.argsort(self.clusters[queries], kind="stable")]
        if row_count > MAX_EXACT_SILHOUETTE_ROWS:
            max_count = max(MAX_EXACT_SILHOUETTE_ROWS // len(sizes), _MIN_SILHOUETTE_REFERENCES)
            ranks = np.arange(row_count) - np.repeat(sizes.cumsum() - sizes, sizes)
            queries, references = queries[:_SILHOUETTE_QUERY_COUNT], references[ranks < max_count]
            reference_counts = np.minimum(sizes, max_count)
        coordinates, starts = self._space.coordinates, reference_counts.cumsum() - reference_counts
        reference_coordinates = coordinates[references]

        def sum_coefficients(chunk: slice) -> float:
            rows, spec = queries[chunk], self._space.encoding.distance_spec
            distances = compute_pairwise_distances(spec, coordinates[rows], reference_coordinates)
            is_self = rows[:, None] == references
            distances[is_self] = 0  # under heom, a row with a missing value is at a positive distance from itself
            sums, assigned = np.add.reduceat(distances, starts, axis=1), (np.arange(len(rows)), self.clusters[rows])
            cohesion = sums[assigned] / np.maximum(reference_counts[assigned[1]] - is_self.any(axis=1), 1)
            sums[assigned] = np.inf
            separation = (sums / reference_counts).min(axis=1)
            divisors = np.maximum(cohesion, separation)
            is_defined = (sizes[assigned[1]] > 1) & (divisors > 0)
            return float(((separation - cohesion)[is_defined] / divisors[is_defined]).sum())

        return sum(map_chunks(sum_coefficients, len(queries), len(references))) / len(queries)
