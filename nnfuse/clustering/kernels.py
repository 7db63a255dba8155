"""The compiled loops of clustering. Each call processes all centroid sets of a swarm, and none checks bounds."""

import numpy as np

from nnfuse.array_types import Float64Array, Int64Array
from nnfuse.jit import inline_kernel, kernel
from nnfuse.jit.simd import sum_squared_differences
from nnfuse.search import TIE_TOLERANCE
from nnfuse.search.distance import MAX_DISTANCE, SQUARES, add_nominal_term, add_numeric_term, dispatch_reduction


@inline_kernel
def _sum_tile_terms(
    kind: int,
    power: float,
    numeric_count: int,
    costs: Float64Array,
    tile: Float64Array,
    centroid: Float64Array,
    totals: Float64Array,
) -> None:
    """Fill `totals` with the reduction total between `centroid` and each row of `tile`."""
    for i in range(len(totals)):
        totals[i] = 0.0
    unrolled_count = numeric_count // 4 * 4 if kind == SQUARES else 0
    for j in range(0, unrolled_count, 4):
        a, b, c, d = centroid[j], centroid[j + 1], centroid[j + 2], centroid[j + 3]
        first, second, third, fourth = tile[j], tile[j + 1], tile[j + 2], tile[j + 3]
        for i in range(tile.shape[1]):
            total = add_numeric_term(kind, power, totals[i], first[i], a, 0.0)
            total = add_numeric_term(kind, power, total, second[i], b, 0.0)
            total = add_numeric_term(kind, power, total, third[i], c, 0.0)
            totals[i] = add_numeric_term(kind, power, total, fourth[i], d, 0.0)
    for j in range(unrolled_count, numeric_count):
        column, value, cost = tile[j], centroid[j], costs[j]
        for i in range(tile.shape[1]):
            totals[i] = add_numeric_term(kind, power, totals[i], column[i], value, cost)
    for j in range(numeric_count, len(centroid)):
        column, value, cost = tile[j], centroid[j], costs[j]
        for i in range(tile.shape[1]):
            totals[i] = add_nominal_term(kind, totals[i], column[i], value, cost)


@kernel
def assign_tiles(
    kind: int,
    power: float,
    numeric_count: int,
    costs: Float64Array,
    tiles: Float64Array,
    centroid_sets: Float64Array,
    clusters: Int64Array,
    min_totals: Float64Array,
    totals: Float64Array,
) -> None:
    """Find each row's nearest centroid in each set. The lowest index wins a tie, so a duplicate centroid stays empty.

    Parameters
    ----------
    kind, power, numeric_count, costs
        As in `DistanceSpec`.
    tiles : ndarray of shape (n_tiles, n_coordinates, tile_size)
        The weighted coordinates of the rows, column by column, so that the loops over a tile's rows are vectorized.
    centroid_sets : ndarray of shape (n_sets, k, n_coordinates)
        The weighted coordinates of the centroids.
    clusters, min_totals : ndarray of shape (n_sets, n_tiles, tile_size)
        Outputs: the index of the nearest centroid, and the reduction total to it.
    totals : ndarray of shape (tile_size,)
        A work buffer.
    """
    for tile_index in range(len(tiles)):
        for set_index in range(len(centroid_sets)):
            nearest, minima = clusters[set_index, tile_index], min_totals[set_index, tile_index]
            for i in range(len(totals)):
                nearest[i], minima[i] = 0, np.inf
            for cluster in range(centroid_sets.shape[1]):
                arguments = (power, numeric_count, costs, tiles[tile_index], centroid_sets[set_index, cluster], totals)
                dispatch_reduction(_sum_tile_terms, kind, arguments)
                for i in range(len(totals)):
                    total, minimum = totals[i], minima[i]
                    nearest[i] = max(nearest[i], cluster * (total * (1 + TIE_TOLERANCE) < minimum))
                    minima[i] = min(minimum, total)


@kernel
def accumulate_means(
    rows: Float64Array,
    weights: Float64Array,
    clusters: Int64Array,
    column_count: int,
    centers: Float64Array,
    sizes: Float64Array,
) -> None:
    """Compute each cluster's total weight, and its weighted mean in the first `column_count` columns.

    The running mean of identical rows is exact, which a quotient of sums is not.

    Parameters
    ----------
    rows : ndarray of shape (n_rows, n_columns)
        The encoded rows.
    weights : ndarray of shape (n_rows,)
        Positive row weights.
    clusters : ndarray of shape (n_sets, n_rows)
        Cluster indices below k, or -1 for a row in no cluster.
    column_count : int
        The number of leading columns to average.
    centers : ndarray of shape (n_sets, k, n_columns)
        Output, initialized to 0.
    sizes : ndarray of shape (n_sets, k)
        Output, initialized to 0.
    """
    for set_index in range(len(clusters)):
        for i in range(len(rows)):
            cluster = clusters[set_index, i]
            if cluster >= 0:
                sizes[set_index, cluster] += weights[i]
                fraction = weights[i] / sizes[set_index, cluster]
                for j in range(column_count):
                    centers[set_index, cluster, j] += fraction * (rows[i, j] - centers[set_index, cluster, j])


@kernel
def select_medians_and_modes(
    sorted_rows: Int64Array,
    sorted_values: Float64Array,
    weights: Float64Array,
    clusters: Int64Array,
    median_count: int,
    sizes: Float64Array,
    centers: Float64Array,
    state: Float64Array,
) -> None:
    """Set the last n_sorted columns of each center to the cluster's lower weighted median, or its lowest mode.

    Parameters
    ----------
    sorted_rows, sorted_values : ndarray of shape (n_sorted, n_rows)
        The row indices and the values of each column, in ascending order of value.
    weights, clusters, sizes, centers
        As in `accumulate_means`, which must run first.
    median_count : int
        The number of leading sorted columns that get a median. The others get a mode.
    state : ndarray of shape (k, 3)
        A work buffer for each cluster's accumulated weight, previous value and largest run weight.
    """
    first_column = centers.shape[2] - len(sorted_rows)
    for set_index in range(len(clusters)):
        for j in range(len(sorted_rows)):
            for cluster in range(len(state)):
                state[cluster, 0] = state[cluster, 2] = 0.0
            for rank in range(sorted_rows.shape[1]):
                row, value = np.uint64(sorted_rows[j, rank]), sorted_values[j, rank]
                cluster = clusters[set_index, row]
                if cluster < 0:
                    continue
                weight = state[cluster, 0]
                if j < median_count:
                    is_selected = 2 * weight < sizes[set_index, cluster]
                    state[cluster, 0] = weight + weights[row]
                else:
                    weight = weight * (value == state[cluster, 1]) + weights[row]
                    is_selected = weight > state[cluster, 2]
                    state[cluster, 0], state[cluster, 1] = weight, value
                    state[cluster, 2] = max(weight, state[cluster, 2])
                previous = centers[set_index, cluster, first_column + j]
                centers[set_index, cluster, first_column + j] = value if is_selected else previous


@kernel
def transfer_rows(
    rows: Float64Array,
    weights: Float64Array,
    scales: Float64Array,
    clusters: Int64Array,
    centers: Float64Array,
    sizes: Float64Array,
    alternatives: Int64Array,
) -> float:
    """Make one pass of Hartigan's method: move each row to the cluster where it adds the least squared error.

    Unlike a k-means step, the criterion includes the shift of both means, so it escapes many k-means fixed points.

    Parameters
    ----------
    rows, weights
        As in `accumulate_means`. Every column must be continuous.
    scales : ndarray of shape (n_columns,)
        The multiplier of each column's differences.
    clusters, centers, sizes
        The input and the outputs of `accumulate_means`, updated in place.
    alternatives : ndarray of shape (n_sets, n_rows)
        The only destination to try for each row, or -1 for all. It is updated to the row's second-best cluster, which
        makes a further pass k / 2 times cheaper.

    Returns
    -------
    float
        The decrease in the sum of squared scaled differences, over all sets.
    """
    decrease = 0.0
    for set_index in range(len(clusters)):
        means, masses = centers[set_index], sizes[set_index]
        for i in range(len(rows)):
            row, weight, source = rows[i], weights[i], clusters[set_index, i]
            if masses[source] < 1.001 * weight:
                continue
            gain = sum_squared_differences(row, means[source], scales) * masses[source] / (masses[source] - weight)
            destination, min_cost = alternatives[set_index, i], np.inf
            first, end = (0, len(means)) if destination < 0 else (destination, destination + 1)
            for cluster in range(first, end):
                if cluster != source:
                    total = sum_squared_differences(row, means[cluster], scales) * masses[cluster]
                    if total < min_cost * (masses[cluster] + weight):
                        destination, min_cost = cluster, total / (masses[cluster] + weight)
            alternatives[set_index, i] = destination
            if min_cost < gain * (1 - TIE_TOLERANCE):
                alternatives[set_index, i] = source
                decrease += weight * (gain - min_cost)
                clusters[set_index, i] = destination
                masses[source] -= weight
                masses[destination] += weight
                for j in range(len(row)):
                    means[source, j] -= weight / masses[source] * (row[j] - means[source, j])
                    means[destination, j] += weight / masses[destination] * (row[j] - means[destination, j])
    return decrease


@kernel
def match_centroids(
    guide_sets: Float64Array,
    centroid_sets: Float64Array,
    scales: Float64Array,
    costs: Float64Array,
    matched_sets: Float64Array,
) -> None:
    """Reorder each guide set by greedy matching: centroids take the nearest free guide, lowest cost first.

    The cost is the squared Euclidean distance between encoded centroids, in which a category mismatch adds 1.

    Parameters
    ----------
    guide_sets, centroid_sets : ndarray of shape (n_sets, k, n_columns)
        Encoded centroids.
    scales : ndarray of shape (n_continuous,)
        The multiplier of each continuous column's differences.
    costs : ndarray of shape (k + 2, k)
        A work buffer.
    matched_sets : ndarray of shape (n_sets, k, n_columns)
        Output: the guides, in the order of the centroids that they match.
    """
    k, continuous_count = costs.shape[1], len(scales)
    min_costs, guide_penalties = costs[k], costs[k + 1]
    for set_index in range(len(guide_sets)):
        guides, centroids = guide_sets[set_index], centroid_sets[set_index]
        for i in range(k):
            min_costs[i], guide_penalties[i] = MAX_DISTANCE, 0.0
            for guide in range(k):
                cost = sum_squared_differences(centroids[i], guides[guide], scales)
                for j in range(continuous_count, guides.shape[1]):
                    cost += np.rint(centroids[i, j]) != np.rint(guides[guide, j])
                costs[i, guide] = cost if cost < MAX_DISTANCE else MAX_DISTANCE
                min_costs[i] = min(min_costs[i], costs[i, guide])
        for _ in range(k):
            centroid = nearest = 0
            min_cost = min_guide_cost = np.inf
            for i in range(k):
                centroid, min_cost = (i, min_costs[i]) if min_costs[i] < min_cost else (centroid, min_cost)
            for guide in range(k):
                cost = costs[centroid, guide] + guide_penalties[guide]
                nearest, min_guide_cost = (guide, cost) if cost < min_guide_cost else (nearest, min_guide_cost)
            min_costs[centroid] = guide_penalties[nearest] = np.inf
            for j in range(guides.shape[1]):
                matched_sets[set_index, centroid, j] = guides[nearest, j]
