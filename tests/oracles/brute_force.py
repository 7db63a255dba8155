"""Reference float64 distances from one query to every row, for the search tests."""

import numpy as np


def compute_distances(sum_name, query, rows, numeric_count, weights):
    """Compute the distances under `sum_name`, a reduction's name or a Minkowski power.

    The first `numeric_count` columns are numeric, and the rest are category codes.
    """
    with np.errstate(invalid="ignore", divide="ignore"):
        differences = np.where(np.arange(len(query)) < numeric_count, np.abs(rows - query), rows != query) * weights
        missing = np.isnan(rows) | np.isnan(query)
        if sum_name == "largest":
            return differences.max(axis=1)
        if sum_name == "gower":
            present_weight = (~missing * weights).sum(axis=1)
            return np.where(present_weight > 0, np.where(missing, 0, differences).sum(axis=1) / present_weight, 1.0)
        if sum_name == "hassanat":
            x, y = (query * weights)[:numeric_count], (rows * weights)[:, :numeric_count]
            differences[:, :numeric_count] = np.abs(x - y) / (1 + (np.maximum(x, y) + np.maximum(0, -np.minimum(x, y))))
            return differences.sum(axis=1)
        if sum_name == "gapped":
            return np.sqrt((np.where(missing, weights, differences) ** 2).sum(axis=1))
        max_difference = np.maximum(differences.max(axis=1), 1e-300)
        return max_difference * ((differences / max_difference[:, None]) ** sum_name).sum(axis=1) ** (1 / sum_name)


def compute_kth_distance(distances, counts, k):
    """Return the k-th smallest distance, the largest if there are fewer than k rows, or -1 if there are none."""
    sorted_distances = np.sort(np.repeat(distances, counts))
    return sorted_distances[min(k, len(sorted_distances)) - 1] if len(sorted_distances) else -1.0
