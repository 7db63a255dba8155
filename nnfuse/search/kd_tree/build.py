"""Construction of a k-d tree whose leaves are float32 tiles of rows, with bounding boxes for pruning."""

from typing import NamedTuple

import numpy as np

from nnfuse.array_types import Float32Array, Float64Array, Int64Array
from nnfuse.jit import inline_kernel, kernel
from nnfuse.jit.simd import LANES, maximum, minimum, replace_nan
from nnfuse.search.distance import DistanceSpec, check_rows, get_reduction_traits

TILE_SIZE = 64
"""Rows per tile (leaf), so that a set of rows fits in a 64-bit mask."""
FIRST_TILE, TILE_COUNT, SPLIT_COLUMN, RIGHT_CHILD = range(4)
"""Columns of `KdTree.nodes`."""
SPLIT_VALUE, MIN_SCALE = range(2)
"""Columns of `KdTree.limits`."""


class KdTree(NamedTuple):
    """k-d tree with nodes in preorder, so that the left child of node i is node i + 1.

    Attributes
    ----------
    strips : Float32Array
        Transformed rows, of shape (n_strips, n_columns, LANES). A tile has TILE_SIZE / LANES strips.
    order : Int64Array
        Point index at each position in the tiles, of shape (n_points,).
    scales : Float32Array
        Multiplier (at least 1) of the total at each position, or empty if the points have no divisors.
    nodes : Int64Array
        FIRST_TILE, TILE_COUNT, SPLIT_COLUMN and RIGHT_CHILD of each node, of shape (n_nodes, 4).
    limits : Float32Array
        SPLIT_VALUE and MIN_SCALE of each node, of shape (n_nodes, 2).
    boxes : Float32Array
        Lower and upper corners of the bounding boxes, of shape (n_nodes, 2, n_columns).
    center, multipliers : Float64Array
        A value is stored as `float32((value − center) × multiplier)`, which keeps its magnitude near 1 and its rounding
        error small. Each has shape (n_columns,).
    costs : Float32Array
        Column costs in the tree's units, of shape (n_columns,).
    unit : float
        Common factor applied to all differences.
    has_missing : bool
        Whether any row contains NaN.
    is_in_range : bool
        Whether float32 can represent the rows and scales. If not, every row is a candidate.
    """

    strips: Float32Array
    order: Int64Array
    scales: Float32Array
    nodes: Int64Array
    limits: Float32Array
    boxes: Float32Array
    center: Float64Array
    multipliers: Float64Array
    costs: Float32Array
    unit: float
    has_missing: bool
    is_in_range: bool


@inline_kernel
def _choose_units(
    distance_spec: DistanceSpec, rows: Float64Array, center: Float64Array, multipliers: Float64Array
) -> float:
    """Fill `center` (a median of three rows) and `multipliers`, and return the common scale factor."""
    row_count, column_count = rows.shape
    traits = get_reduction_traits(distance_spec.kind)
    for j in range(column_count):
        a, b, c = rows[row_count // 4, j], rows[row_count // 2, j], rows[3 * row_count // 4, j]
        median = replace_nan(maximum(minimum(a, b), minimum(maximum(a, b), c)), 0.0)
        center[j] = median if j < distance_spec.numeric_count and traits.is_shift_invariant else 0.0
        multipliers[j] = 0.0
    for i in range(row_count):
        for j in range(distance_spec.numeric_count):
            multipliers[j] = maximum(abs(rows[i, j] - center[j]), multipliers[j])
    max_deviation = 0.0 if distance_spec.numeric_count == column_count else 1.0
    for j in range(distance_spec.numeric_count):
        max_deviation = maximum(multipliers[j] * distance_spec.weights[j], max_deviation)
    unit = 1 / max_deviation if traits.is_homogeneous and max_deviation >= 1e-300 else 1.0
    for j in range(column_count):
        multipliers[j] = distance_spec.weights[j] * unit if j < distance_spec.numeric_count else 1.0
    return unit


@inline_kernel
def _find_widest_column(
    float32_rows: Float32Array, order: Int64Array, start: int, end: int, numeric_count: int, sums: Float32Array
) -> int:
    """Return the column with the largest summed difference between sampled rows of `order[start:end]`."""
    column_count = float32_rows.shape[1]
    for j in range(column_count):
        sums[j] = 0
    stride = max(1, (end - start) // 48)
    for position in range(start, end - stride, stride):
        a, b = float32_rows[order[position]], float32_rows[order[position + stride]]
        for j in range(column_count):
            difference = np.float32(abs(a[j] - b[j]))
            sums[j] += (
                (difference if j < numeric_count or difference < 1 else np.float32(1))
                if difference == difference
                else np.float32(0)
            )
    widest = 0
    for j in range(column_count):
        if sums[j] > sums[widest]:
            widest = j
    return widest


@inline_kernel
def _partition_keys(
    keys: Float32Array, order: Int64Array, start: int, end: int, limit: float, is_inclusive: bool
) -> int:
    """Move keys below `limit` (or equal, if `is_inclusive`) to the front without branching, and return their end."""
    front = start
    for position in range(start, end):
        key, point = keys[position], order[position]
        keys[position], order[position] = keys[front], order[front]
        keys[front], order[front] = key, point
        front += (key < limit) | (is_inclusive & (key == limit))
    return front


@inline_kernel
def _select_median(keys: Float32Array, order: Int64Array, start: int, end: int, middle: int) -> None:
    """Quickselect: reorder the range so that no key before `middle` exceeds any key from `middle` onwards."""
    random_state = 1
    while end - start > 1:
        random_state = (random_state * 1103515245 + 12345) & 0x7FFFFFFFFFFF
        a, b, c = keys[start + (random_state >> 16) % (end - start)], keys[middle], keys[(start + middle) // 2]
        pivot = max(min(a, b), min(max(a, b), c))
        partition_end = _partition_keys(keys, order, start, end, pivot, False)
        if middle < partition_end:
            end = partition_end
        elif partition_end > start:
            start = partition_end
        else:
            start = _partition_keys(keys, order, start, end, pivot, True)
            if middle < start:
                return


@inline_kernel
def _choose_split_value(keys: Float32Array, start: int, middle: int, end: int) -> float:
    """Return the threshold at or below which a query descends to the left child.

    If the median key is duplicated, the threshold moves towards the side with fewer duplicates. Otherwise a query could
    descend into the wrong half of clustered rows, and scan all of it before finding a near neighbour.
    """
    key, stride = keys[middle], max(1, (middle - start) // 16)
    below, above, left_excess = key, key, 0
    for position in range(start, end, stride):
        sampled_key = keys[position]
        left_excess += (sampled_key == key) * (1 if position < middle else -1)
        below = sampled_key if sampled_key < key and (below == key or sampled_key > below) else below
        above = sampled_key if sampled_key > key and (above == key or sampled_key < above) else above
    return float(key + (above if left_excess > 0 else below)) / 2 if left_excess else float(key)


@inline_kernel
def _split_nodes(
    tree: KdTree, float32_rows: Float32Array, numeric_count: int, keys: Float32Array, sums: Float32Array
) -> None:
    """Fill `tree.nodes` and the split values from the root down, reordering `tree.order`."""
    nodes, order = tree.nodes, tree.order
    nodes[0, FIRST_TILE], nodes[0, TILE_COUNT] = 0, (len(nodes) + 1) // 2
    for node in range(len(nodes)):
        first_tile, tile_count = nodes[node, FIRST_TILE], nodes[node, TILE_COUNT]
        if tile_count == 1:
            continue
        left_tile_count = tile_count // 2
        start, middle, end = (
            first_tile * TILE_SIZE,
            (first_tile + left_tile_count) * TILE_SIZE,
            min((first_tile + tile_count) * TILE_SIZE, len(order)),
        )
        column = _find_widest_column(float32_rows, order, start, end, numeric_count, sums)
        for position in range(start, end):
            keys[position] = replace_nan(float32_rows[order[position], column], np.inf)
        _select_median(keys, order, start, end, middle)
        right = node + 2 * left_tile_count
        nodes[node, SPLIT_COLUMN], nodes[node, RIGHT_CHILD], tree.limits[node, SPLIT_VALUE] = (
            column,
            right,
            _choose_split_value(keys, start, middle, end),
        )
        nodes[node + 1, FIRST_TILE], nodes[node + 1, TILE_COUNT] = first_tile, left_tile_count
        nodes[right, FIRST_TILE], nodes[right, TILE_COUNT] = first_tile + left_tile_count, tile_count - left_tile_count


@inline_kernel
def _fill_tile(tree: KdTree, float32_rows: Float32Array, node: int) -> None:
    """Copy a leaf's rows into its strips, and compute its bounding box and minimum scale.

    Padding repeats the last row. The box is unbounded in any column that has a missing value.
    """
    start = tree.nodes[node, FIRST_TILE] * TILE_SIZE
    low, high = tree.boxes[node, 0], tree.boxes[node, 1]
    infinity = np.float32(np.inf)
    for j in range(len(low)):
        low[j], high[j] = infinity, -infinity
    for position in range(start, start + TILE_SIZE):
        row = float32_rows[tree.order[min(position, len(tree.order) - 1)]]
        strip, lane = position // LANES, position % LANES
        for j in range(len(row)):
            tree.strips[strip, j, lane] = row[j]
        for j in range(len(row)):
            value = row[j]
            low[j] = (value if value < low[j] else low[j]) if value == value else -infinity
            high[j] = (value if value > high[j] else high[j]) if value == value else infinity
    min_scale = np.float32(1)
    if len(tree.scales):
        min_scale = infinity
        for position in range(start, start + TILE_SIZE):
            min_scale = min(min_scale, tree.scales[position])
    tree.limits[node, MIN_SCALE] = min_scale


@inline_kernel
def _merge_child_bounds(tree: KdTree, node: int) -> None:
    """Compute an internal node's bounding box and minimum scale from those of its children."""
    boxes, left, right = tree.boxes, node + 1, tree.nodes[node, RIGHT_CHILD]
    for j in range(boxes.shape[2]):
        boxes[node, 0, j] = min(boxes[left, 0, j], boxes[right, 0, j])
        boxes[node, 1, j] = max(boxes[left, 1, j], boxes[right, 1, j])
    tree.limits[node, MIN_SCALE] = min(tree.limits[left, MIN_SCALE], tree.limits[right, MIN_SCALE])


@kernel
def build_tree(distance_spec: DistanceSpec, rows: Float64Array, divisors: Float64Array) -> KdTree:
    """Build a k-d tree.

    Parameters
    ----------
    distance_spec : DistanceSpec
        Specification of a built-in reduction.
    rows : Float64Array
        Point coordinates, of non-empty shape (n_points, n_columns).
    divisors : Float64Array
        Positive divisor of the distances to each point, of shape (n_points,), or empty.

    Returns
    -------
    KdTree
        Tree over all the points.
    """
    check_rows(distance_spec, rows)
    row_count, column_count = rows.shape
    if row_count == 0 or column_count == 0 or 0 < len(divisors) != row_count:
        raise ValueError("rows must be non-empty, and divisors must be empty or have one element per row.")
    tile_count = (row_count + TILE_SIZE - 1) // TILE_SIZE
    center, multipliers, costs = np.empty(column_count), np.empty(column_count), np.empty(column_count, np.float32)
    unit = _choose_units(distance_spec, rows, center, multipliers)
    for j in range(column_count):
        costs[j] = (distance_spec.costs[j] ** (1 / distance_spec.power) * unit) ** distance_spec.power
    float32_rows, order = np.empty((row_count, column_count), np.float32), np.empty(row_count, np.int64)
    missing_count = out_of_range_count = 0
    for i in range(row_count):
        order[i] = i
        for j in range(column_count):
            value = (rows[i, j] - center[j]) * multipliers[j]
            float32_rows[i, j] = value
            missing_count += value != value
            out_of_range_count += abs(value) > (1e15 if j < distance_spec.numeric_count else 2.0**24)
    max_divisor = min_divisor = divisors[0] if len(divisors) else 1.0
    for divisor in divisors:
        max_divisor, min_divisor = max(max_divisor, divisor), min(min_divisor, divisor)
    tree = KdTree(
        strips=np.empty((tile_count * TILE_SIZE // LANES, column_count, LANES), np.float32),
        order=order,
        scales=np.empty(tile_count * TILE_SIZE if len(divisors) else 0, np.float32),
        nodes=np.empty((2 * tile_count - 1, 4), np.int64),
        limits=np.empty((2 * tile_count - 1, 2), np.float32),
        boxes=np.empty((2 * tile_count - 1, 2, column_count), np.float32),
        center=center,
        multipliers=multipliers,
        costs=costs,
        unit=unit,
        has_missing=missing_count > 0,
        is_in_range=out_of_range_count == 0 and (max_divisor / min_divisor) ** distance_spec.root < 1e30,
    )
    _split_nodes(
        tree,
        float32_rows,
        distance_spec.numeric_count,
        np.empty(row_count, np.float32),
        np.empty(column_count, np.float32),
    )
    for position in range(len(tree.scales)):
        tree.scales[position] = (max_divisor / divisors[order[min(position, row_count - 1)]]) ** distance_spec.root
    for node in range(len(tree.nodes) - 1, -1, -1):
        if tree.nodes[node, TILE_COUNT] == 1:
            _fill_tile(tree, float32_rows, node)
        else:
            _merge_child_bounds(tree, node)
    return tree


@inline_kernel
def to_tree_coordinate(tree: KdTree, query: Float64Array, j: int) -> np.float32:
    """Return column `j` of `query` as a float32 value in the tree's units."""
    return np.float32((query[j] - tree.center[j]) * tree.multipliers[j])


@inline_kernel
def find_start_node(tree: KdTree, query: Float64Array, k: int) -> int:
    """Find the node at which the search for a query starts.

    Parameters
    ----------
    tree : KdTree
        Tree to descend.
    query : Float64Array
        Query coordinates, of shape (n_columns,).
    k : int
        Number of nearest rows.

    Returns
    -------
    int
        Deepest node on the query's side of every split whose tiles can hold k rows.
    """
    node = 0
    while tree.nodes[node, TILE_COUNT] // 2 * TILE_SIZE >= max(k, 1):
        goes_left = to_tree_coordinate(tree, query, tree.nodes[node, SPLIT_COLUMN]) <= tree.limits[node, SPLIT_VALUE]
        node = node + 1 if goes_left else tree.nodes[node, RIGHT_CHILD]
    return node
