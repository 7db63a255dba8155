"""Discard test points that a Euclidean kNN is certain to classify correctly, without searching for their neighbors.

If more than k/2 rows are nearer than the nearest row of another class, they win under every vote weighting. The test
needs one minimum and one count over float32 dot products, which is several times faster than a search.
"""

import numpy as np

from nnfuse.array_types import Float32Array, Float64Array, Int64Array
from nnfuse.jit import inline_kernel, kernel
from nnfuse.jit.simd import (
    LANES,
    broadcast_scalar,
    count_bits,
    load_broadcast,
    load_vector,
    mask_not_above,
    maximum,
    minimum,
    multiply_add,
    select_if_different,
    sort_descending,
    store_vector,
)
from nnfuse.search import DistanceSpec

_LARGE_SCORE = 1e30
"""A finite float32 value above every ranking score."""
_FLOAT32_ERROR_FACTOR = 2.0**-22
"""Times (n_columns + 8) and the largest squared norm, this bounds the error in a difference of two scores."""


@inline_kernel
def _pack_rows(
    distance_spec: DistanceSpec, rows: Float64Array, blocks: Float32Array, half_norms: Float32Array
) -> float:
    """Fill SIMD `blocks` with the weighted offsets from row 0, and `half_norms` with ‖row‖²/2; return its maximum."""
    max_half_norm = 0.0
    for point in range(len(rows)):
        block, lane = point // LANES, point % LANES
        for j in range(rows.shape[1]):
            blocks[block, j, lane] = (rows[point, j] - rows[0, j]) * distance_spec.weights[j]
    for block in range(len(blocks)):
        total = broadcast_scalar(0.0)
        for j in range(rows.shape[1]):
            values = load_vector(blocks, (block * rows.shape[1] + j) * LANES)
            total = multiply_add(values, values, total)
        store_vector(half_norms, block * LANES, total * 0.5)
    for half_norm in half_norms:
        max_half_norm = max(max_half_norm, half_norm) if half_norm == half_norm else np.inf
    return max_half_norm


@inline_kernel
def _compute_ranking_scores(
    blocks: Float32Array, half_norms: Float32Array, a: int, b: int, c: int, d: int, scores: Float32Array
) -> None:
    """Compute ‖row‖²/2 − query·row, which is monotonic in distance, for the queries at offsets a to d of `blocks`."""
    width, length = blocks.shape[1], scores.shape[1]
    for start in range(0, length, LANES):
        sum_a = sum_b = sum_c = sum_d = broadcast_scalar(0.0)
        for j in range(0, width * LANES, LANES):
            values = load_vector(blocks, start * width + j)
            sum_a = multiply_add(load_broadcast(blocks, a + j), values, sum_a)
            sum_b = multiply_add(load_broadcast(blocks, b + j), values, sum_b)
            sum_c = multiply_add(load_broadcast(blocks, c + j), values, sum_c)
            sum_d = multiply_add(load_broadcast(blocks, d + j), values, sum_d)
        half_norm = load_vector(half_norms, start)
        store_vector(scores, start, half_norm - sum_a)
        store_vector(scores, length + start, half_norm - sum_b)
        store_vector(scores, 2 * length + start, half_norm - sum_c)
        store_vector(scores, 3 * length + start, half_norm - sum_d)


@inline_kernel
def _count_nearer_than_enemy(
    scores: Float32Array, classes: Float32Array, label: int, margin: float, scratch: Float32Array
) -> int:
    """Count the points whose score is at least `margin` below that of every point outside class `label`."""
    nearest = broadcast_scalar(_LARGE_SCORE)
    for start in range(0, len(scores), LANES):
        same_class_mask = select_if_different(load_vector(classes, start), label, -2 * _LARGE_SCORE) + _LARGE_SCORE
        nearest = minimum(nearest, maximum(load_vector(scores, start), same_class_mask))
    store_vector(scratch, 0, sort_descending(nearest))
    limit, count = scratch[LANES - 1] - margin, 0
    for start in range(0, len(scores), LANES):
        count += count_bits(mask_not_above(load_vector(scores, start), limit))
    return count


@kernel
def find_uncertain_points(
    distance_spec: DistanceSpec,
    rows: Float64Array,
    labels: Int64Array,
    reference_count: int,
    points: Int64Array,
    k: int,
) -> Int64Array:
    """Discard the points that kNN is certain to classify correctly.

    Parameters
    ----------
    distance_spec : DistanceSpec
        Must be a sum of squares over numeric features only.
    rows : ndarray of shape (n_points, n_coordinates)
        The coordinates of all points.
    labels : ndarray of shape (n_points,)
        The class of each unique training row.
    reference_count : int
        The number of leading points that vote. A point does not vote for itself.
    points : ndarray of shape (n_test_points,)
        The indices of the points to test.
    k : int
        The number of neighbors.

    Returns
    -------
    ndarray of shape (n_uncertain,)
        The subset of `points` that may be misclassified, in the same order.
    """
    width, length = rows.shape[1], -(-reference_count // LANES) * LANES
    blocks = np.zeros((-(-len(rows) // LANES), width, LANES), np.float32)
    half_norms, classes = np.empty(len(blocks) * LANES, np.float32), np.empty(length, np.float32)
    max_half_norm = _pack_rows(distance_spec, rows, blocks, half_norms)
    if not 1e-20 < max_half_norm < 1e20:
        return points
    margin = (width + 8) * _FLOAT32_ERROR_FACTOR * 2 * max_half_norm + distance_spec.floor
    for point in range(length):
        classes[point], half_norms[point] = (
            (labels[point], half_norms[point]) if point < reference_count else (-1, np.inf)
        )
    scores, scratch, offsets = np.empty((4, length), np.float32), np.empty(LANES, np.float32), np.empty(4, np.int64)
    uncertain_points, uncertain_count = np.empty(len(points), np.int64), 0
    for start in range(0, len(points), 4):
        for slot in range(4):
            point = points[min(start + slot, len(points) - 1)]
            offsets[slot] = point // LANES * LANES * width + point % LANES
        _compute_ranking_scores(blocks, half_norms, offsets[0], offsets[1], offsets[2], offsets[3], scores)
        for slot, point in enumerate(points[start : start + 4]):
            nearer_count = _count_nearer_than_enemy(scores[slot], classes, labels[point], margin, scratch)
            uncertain_points[uncertain_count] = point
            uncertain_count += 2 * (nearer_count - (point < reference_count)) <= k
    return uncertain_points[:uncertain_count]
