"""Initial centroids. Every function takes (space, set_count, k, generator) and returns encoded centroid sets."""

from collections.abc import Iterator

import numpy as np

from nnfuse.array_types import Float64Array, Int64Array
from nnfuse.clustering.space import ClusterSpace


def draw_random_rows(space: ClusterSpace, set_count: int, k: int, generator: np.random.Generator) -> Float64Array:
    """Draw random rows as centroids, without replacement if there are at least k.

    Parameters
    ----------
    space : ClusterSpace
        The rows.
    set_count, k : int
        The number of centroid sets, and of centroids in each.
    generator : numpy.random.Generator
        The source of all random draws.

    Returns
    -------
    ndarray of shape (set_count, k, n_columns)
        Encoded centroids.
    """
    rows = [generator.choice(len(space), k, replace=k > len(space)) for _ in range(set_count)]
    return space.rows.take(np.stack(rows), axis=0)


def _iter_seeds(
    space: ClusterSpace, set_count: int, k: int, generator: np.random.Generator
) -> Iterator[tuple[Int64Array, Float64Array]]:
    """Yield k times one k-means++ seed row per set, and the rows' distances to it in shape (set_count, n_rows)."""
    min_distances, seed_weights = np.full((set_count, len(space)), np.inf), np.tile(space.weights, (set_count, 1))
    for draws in generator.random((k, set_count)):
        cumulative_weights = seed_weights.cumsum(axis=1)
        seeds = (cumulative_weights > draws[:, None] * cumulative_weights[:, -1:]).argmax(axis=1)
        distances = space.to_distances(space.assign_rows(space.rows[seeds, None]).totals)
        yield seeds, distances
        np.minimum(min_distances, distances, out=min_distances)
        seed_weights = space.weights * (min_distances / (min_distances.max() or 1.0)) ** 2


def draw_seed_rows(space: ClusterSpace, set_count: int, k: int, generator: np.random.Generator) -> Float64Array:
    """Draw each centroid with probability proportional to its squared distance from the previous ones (k-means++).

    The parameters and the result are those of `draw_random_rows`.
    """
    return space.rows[np.column_stack([seeds for seeds, _ in _iter_seeds(space, set_count, k, generator)])]


def draw_neighborhood_centers(
    space: ClusterSpace, set_count: int, k: int, generator: np.random.Generator
) -> Float64Array:
    """Set each centroid to the center of the n/k rows nearest to a k-means++ seed row, including ties.

    The parameters and the result are those of `draw_random_rows`.
    """
    last_rank, centers = max(len(space) // k - 1, 0), []
    for _, distances in _iter_seeds(space, set_count, k, generator):
        radii = np.partition(distances, last_rank, axis=1)[:, last_rank, None]
        centers.append(space.compute_centers((distances <= radii) - np.int64(1), 1)[0])
    return np.concatenate(centers, axis=1)
