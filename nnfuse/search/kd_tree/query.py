"""k-d tree search: filter candidates in float32, then refine them with exact float64 distances.

A block of queries traverses the tree together. Each bounding box is tested against all the queries at once, and a tile
is scanned only for the queries that cannot prune it. The algorithm therefore behaves as a k-d tree in low dimensions
and as blocked brute force in high dimensions.
"""

import numpy as np

from nnfuse.array_types import Float64Array, Int64Array
from nnfuse.jit import inline_kernel, kernel
from nnfuse.jit.simd import (
    LANES,
    broadcast_scalar,
    count_bits,
    find_lowest_bit,
    load_broadcast,
    load_vector,
    mask_not_above,
    maximum,
    minimum,
    store_vector,
)
from nnfuse.search.distance import (
    MAX_DISTANCE,
    PRESENT_WEIGHT,
    DistanceSpec,
    add_nominal_term,
    add_numeric_term,
    average_present_terms,
    check_rows,
    compute_exact_distances,
    dispatch_reduction,
    get_reduction_traits,
    to_distance,
)
from nnfuse.search.kd_tree.build import (
    FIRST_TILE,
    MIN_SCALE,
    RIGHT_CHILD,
    SPLIT_COLUMN,
    SPLIT_VALUE,
    TILE_COUNT,
    TILE_SIZE,
    KdTree,
    find_start_node,
    to_tree_coordinate,
)
from nnfuse.search.kd_tree.candidates import (
    PENDING_CAPACITY,
    QUERY_BLOCK_SIZE,
    QueryBlockState,
    add_candidates,
    compute_absolute_error,
    compute_relative_error,
    prune_candidates,
    rank_candidates,
    update_limit,
)
from nnfuse.search.neighbors import Neighbors, truncate_to_nearest

_STRIP_MASK = (1 << LANES) - 1
_PRUNING_RETRY_INTERVAL = 16
"""Number of blocks that skip bounding-box tests after a block in which they pruned almost nothing."""


@inline_kernel
def _sum_tile(
    kind: int,
    distance_spec: DistanceSpec,
    tree: KdTree,
    block: QueryBlockState,
    tile: int,
    active_count: int,
    is_divisor: int,
) -> None:
    """Fill `block.totals` for the active queries and one tile, keeping four queries' sums in registers at a time."""
    column_count, power = tree.strips.shape[1], np.float32(distance_spec.power)
    strips, queries, active = tree.strips, block.queries, block.active
    for lane in range(0, min(TILE_SIZE, len(tree.order) - tile * TILE_SIZE), LANES):
        strip = (tile * TILE_SIZE + lane) * column_count
        for first in range(0, active_count, 4):
            a, b = active[first] * column_count, active[first + 1] * column_count
            c, d = active[first + 2] * column_count, active[first + 3] * column_count
            total_a = total_b = total_c = total_d = broadcast_scalar(0.0)
            for j in range(distance_spec.numeric_count):
                rows, cost = load_vector(strips, strip + j * LANES), load_broadcast(tree.costs, j)
                total_a = add_numeric_term(kind, power, total_a, load_broadcast(queries, a + j), rows, cost)
                total_b = add_numeric_term(kind, power, total_b, load_broadcast(queries, b + j), rows, cost)
                total_c = add_numeric_term(kind, power, total_c, load_broadcast(queries, c + j), rows, cost)
                total_d = add_numeric_term(kind, power, total_d, load_broadcast(queries, d + j), rows, cost)
            for j in range(distance_spec.numeric_count, column_count):
                rows, cost = load_vector(strips, strip + j * LANES), load_broadcast(tree.costs, j)
                total_a = add_nominal_term(kind, total_a, load_broadcast(queries, a + j), rows, cost)
                total_b = add_nominal_term(kind, total_b, load_broadcast(queries, b + j), rows, cost)
                total_c = add_nominal_term(kind, total_c, load_broadcast(queries, c + j), rows, cost)
                total_d = add_nominal_term(kind, total_d, load_broadcast(queries, d + j), rows, cost)
            offset = (is_divisor * QUERY_BLOCK_SIZE + first) * TILE_SIZE + lane
            store_vector(block.totals, offset, total_a)
            store_vector(block.totals, offset + TILE_SIZE, total_b)
            store_vector(block.totals, offset + 2 * TILE_SIZE, total_c)
            store_vector(block.totals, offset + 3 * TILE_SIZE, total_d)


@inline_kernel
def _sum_box(
    kind: int, distance_spec: DistanceSpec, tree: KdTree, block: QueryBlockState, node: int, mask: int
) -> None:
    """Fill `block.totals` with each query's total to the nearest point of a node's bounding box."""
    column_count, power = tree.strips.shape[1], np.float32(distance_spec.power)
    low, high = 2 * node * column_count, (2 * node + 1) * column_count
    for lane in range(0, QUERY_BLOCK_SIZE, LANES):
        total = broadcast_scalar(0.0)
        if (mask >> lane) & _STRIP_MASK:
            for j in range(column_count):
                values, cost = load_vector(block.columns, j * QUERY_BLOCK_SIZE + lane), load_broadcast(tree.costs, j)
                nearest = minimum(
                    maximum(values, load_broadcast(tree.boxes, low + j)), load_broadcast(tree.boxes, high + j)
                )
                if j < distance_spec.numeric_count:
                    total = add_numeric_term(kind, power, total, values, nearest, cost)
                else:
                    total = add_nominal_term(kind, total, values, nearest, cost)
        store_vector(block.totals, lane, total)


@inline_kernel
def _filter_by_box(
    kind: int, distance_spec: DistanceSpec, tree: KdTree, block: QueryBlockState, node: int, mask: int
) -> int:
    """Return the subset of the query `mask` for which the node may contain a candidate."""
    dispatch_reduction(_sum_box, kind, (distance_spec, tree, block, node, mask))
    divisor = 1.0
    if get_reduction_traits(kind).is_mean:
        divisor = 1e-30
        for cost in tree.costs:
            divisor += cost
    query_mask = 0
    for lane in range(0, QUERY_BLOCK_SIZE, LANES):
        bounds = load_vector(block.totals, lane) * (1 / divisor) - load_vector(block.error_bounds, lane)
        query_mask |= mask_not_above(bounds * tree.limits[node, MIN_SCALE], load_vector(block.limits, lane)) << lane
    return mask & query_mask


@inline_kernel
def _scan_tile(
    kind: int,
    distance_spec: DistanceSpec,
    tree: KdTree,
    block: QueryBlockState,
    tile: int,
    mask: int,
    k: int,
    limit_factor: float,
) -> bool:
    """Add a tile's candidates for the queries in `mask`. Return False if a candidate list overflowed."""
    active_count = 0
    while mask:
        block.active[active_count] = find_lowest_bit(mask)
        mask &= mask - 1
        active_count += 1
    for padding_slot in range(active_count, active_count + 3):
        block.active[padding_slot] = block.active[0]
    for is_divisor in range(2 if get_reduction_traits(kind).is_mean else 1):
        dispatch_reduction(
            _sum_tile,
            PRESENT_WEIGHT if is_divisor else kind,
            (distance_spec, tree, block, tile, active_count, is_divisor),
        )
    if get_reduction_traits(kind).is_mean:
        for offset in range(0, active_count * TILE_SIZE, LANES):
            present_weight = load_vector(block.totals, QUERY_BLOCK_SIZE * TILE_SIZE + offset)
            store_vector(block.totals, offset, average_present_terms(load_vector(block.totals, offset), present_weight))
    for row in range(len(tree.order) - tile * TILE_SIZE, TILE_SIZE):  # padding rows of the last tile
        for slot in range(active_count):
            block.totals[0, slot, row] = np.inf
    for slot in range(active_count):  # noqa: SIM110
        if not add_candidates(tree, block, slot, tile, k, limit_factor):
            return False
    return True


@inline_kernel
def _order_children(tree: KdTree, block: QueryBlockState, node: int, mask: int) -> tuple[int, int]:
    """Return a node's children in push order: the child that contains most of the queries in `mask` is last."""
    column, split = tree.nodes[node, SPLIT_COLUMN], tree.limits[node, SPLIT_VALUE]
    left_mask = 0
    for lane in range(0, QUERY_BLOCK_SIZE, LANES):
        left_mask |= mask_not_above(load_vector(block.columns, column * QUERY_BLOCK_SIZE + lane), split) << lane
    left, right = node + 1, tree.nodes[node, RIGHT_CHILD]
    return (right, left) if 2 * count_bits(left_mask & mask) > count_bits(mask) else (left, right)


@inline_kernel
def collect_candidates(
    kind: int,
    distance_spec: DistanceSpec,
    tree: KdTree,
    block: QueryBlockState,
    start_nodes: Int64Array,
    k: int,
    limit_factor: float,
    use_pruning: bool,
) -> float:
    """Traverse the tree and fill the candidate lists of a block of queries.

    Parameters
    ----------
    kind : int
        Reduction kind used for filtering.
    distance_spec, tree
        Distance and the tree built for it.
    block : QueryBlockState
        Initialized candidate state, modified in place.
    start_nodes : Int64Array
        Start node of each query, ascending. These are scanned first, which gives tight initial limits.
    k, limit_factor
        See `update_limit`.
    use_pruning : bool
        Whether to test bounding boxes.

    Returns
    -------
    float
        Fraction of the (query, tile) pairs that were scanned, or -1 if a candidate list overflowed.
    """
    stack, stack_size, scanned_count = block.stack, 1, 0
    stack[0, 0], stack[0, 1] = 0, -1 if len(start_nodes) == QUERY_BLOCK_SIZE else (1 << len(start_nodes)) - 1
    for query in range(len(start_nodes)):
        if query == 0 or start_nodes[query] != start_nodes[query - 1]:
            stack[stack_size, 0], stack[stack_size, 1] = start_nodes[query], 0
            stack_size += 1
        stack[stack_size - 1, 1] |= 1 << query
    for tile in range(len(block.scanned)):
        block.scanned[tile] = 0
    is_in_start_nodes = True
    while stack_size:
        stack_size -= 1
        is_in_start_nodes &= stack_size > 0
        node, mask = stack[stack_size, 0], stack[stack_size, 1]
        tile, is_leaf = tree.nodes[node, FIRST_TILE], tree.nodes[node, TILE_COUNT] == 1
        if is_leaf:
            mask &= ~block.scanned[tile]
        if mask and use_pruning and node > 0 and not is_in_start_nodes:
            mask = _filter_by_box(kind, distance_spec, tree, block, node, mask)
        if mask and is_leaf:
            block.scanned[tile] |= mask
            scanned_count += count_bits(mask)
            if not _scan_tile(kind, distance_spec, tree, block, tile, mask, k, limit_factor):
                return -1.0
        elif mask:
            stack[stack_size, 0], stack[stack_size + 1, 0] = _order_children(tree, block, node, mask)
            stack[stack_size, 1] = stack[stack_size + 1, 1] = mask
            stack_size += 2
    return scanned_count / (len(start_nodes) * len(block.scanned))


@inline_kernel
def _sort_by_start_node(
    tree: KdTree, queries: Float64Array, k: int, start_nodes: Int64Array, order: Int64Array, offsets: Int64Array
) -> None:
    """Counting-sort the queries by start node into `order` and `start_nodes`, so that blocks are spatially compact."""
    for node in range(len(offsets)):
        offsets[node] = 0
    for query in range(len(queries)):
        start_nodes[query] = find_start_node(tree, queries[query], k)
        offsets[start_nodes[query] + 1] += 1
    for node in range(1, len(offsets)):
        offsets[node] += offsets[node - 1]
    for query in range(len(queries)):
        order[offsets[start_nodes[query]]] = query
        offsets[start_nodes[query]] += 1
    position = 0
    for node in range(len(offsets) - 1):
        while position < offsets[node]:
            start_nodes[position] = node
            position += 1


@inline_kernel
def _initialize_block(
    distance_spec: DistanceSpec,
    tree: KdTree,
    block: QueryBlockState,
    queries: Float64Array,
    query_indices: Int64Array,
    relative_error: float,
) -> int:
    """Load queries into `block`, and return the reduction kind for filtering: a cheaper one if no value is missing."""
    has_missing = tree.has_missing
    for slot in range(len(query_indices)):
        query = queries[query_indices[slot]]
        for j in range(len(query)):
            value = to_tree_coordinate(tree, query, j)
            block.queries[slot, j] = block.columns[j, slot] = value
            has_missing |= value != value
        block.error_bounds[slot] = (
            relative_error * compute_absolute_error(distance_spec, tree, block.queries[slot]) if relative_error else 0.0
        )
        block.limits[slot], block.sizes[slot], block.pending_counts[slot] = np.inf, 0, 0
    for offset in range(0, block.best_bounds.size, LANES):
        store_vector(block.best_bounds, offset, broadcast_scalar(np.inf))
    complete_kind = get_reduction_traits(distance_spec.kind).complete_data_kind
    return distance_spec.kind if has_missing or complete_kind < 0 else complete_kind


@inline_kernel
def _is_mismatch_count(distance_spec: DistanceSpec, tree: KdTree) -> bool:
    """Return whether totals are counts of nominal mismatches, which are exact in float32."""
    is_count = distance_spec.numeric_count == 0 and len(tree.scales) == 0 and tree.is_in_range
    is_count &= not get_reduction_traits(distance_spec.kind).is_mean
    for cost in distance_spec.costs:
        is_count &= cost == 1
    return is_count


@kernel
def find_neighbors(
    distance_spec: DistanceSpec,
    tree: KdTree,
    rows: Float64Array,
    counts: Int64Array,
    divisors: Float64Array,
    queries: Float64Array,
    excluded_points: Int64Array,
    k: int,
    budget: int,
) -> tuple[bool, Neighbors]:
    """Find the exact k nearest rows of each query with a k-d tree.

    Parameters
    ----------
    distance_spec, tree
        Distance and the tree built for it.
    rows, counts, divisors
        Indexed points. See `Index`.
    queries, excluded_points, k
        See `Index.find_nearest`.
    budget : int
        Maximum total number of entries. It does not apply to a single query.

    Returns
    -------
    tuple[bool, Neighbors]
        Whether the lists fit in `budget`, and the lists, which are valid only if they fit.
    """
    check_rows(distance_spec, queries)
    query_count, column_count = queries.shape
    if (
        column_count != rows.shape[1]
        or column_count != len(tree.center)
        or 0 < len(excluded_points) != query_count
        or k < 1
    ):
        raise ValueError(
            "queries must match the tree's column count, excluded_points must be empty or have one element "
            "per query, and k must be at least 1."
        )
    bound_count = k + (len(excluded_points) > 0)
    start_nodes, order = np.empty(query_count, np.int64), np.empty(query_count, np.int64)
    _sort_by_start_node(tree, queries, bound_count, start_nodes, order, np.empty(len(tree.nodes) + 1, np.int64))
    is_exact = _is_mismatch_count(distance_spec, tree)
    relative_error = compute_relative_error(distance_spec, column_count)

    starts, ends = np.empty(query_count, np.int64), np.empty(query_count, np.int64)
    entry_capacity = query_count * (min(bound_count, len(rows)) + 2) + TILE_SIZE
    neighbors = Neighbors(
        starts, ends, np.empty(entry_capacity, np.int64), np.empty(entry_capacity, np.int64), np.empty(entry_capacity)
    )
    slot_count, capacity = min(query_count, QUERY_BLOCK_SIZE), 4 * (min(bound_count, len(rows)) + TILE_SIZE)
    completed_count = entry_count = blocks_until_pruning = 0
    while completed_count < query_count:  # retry with a larger capacity whenever a candidate list overflows
        block = QueryBlockState(
            queries=np.empty((slot_count, column_count), np.float32),
            columns=np.zeros((column_count, QUERY_BLOCK_SIZE), np.float32),
            error_bounds=np.empty(QUERY_BLOCK_SIZE, np.float32),
            limits=np.empty(QUERY_BLOCK_SIZE, np.float32),
            best_bounds=np.empty((slot_count, (bound_count + LANES - 1) // LANES * LANES), np.float32),
            pending_counts=np.empty(QUERY_BLOCK_SIZE, np.int64),
            pending_bounds=np.empty((slot_count, PENDING_CAPACITY), np.float32),
            sizes=np.empty(QUERY_BLOCK_SIZE, np.int64),
            positions=np.empty((slot_count, capacity), np.int32),
            bounds=np.empty((slot_count, capacity + LANES), np.float32),
            totals=np.empty((2, QUERY_BLOCK_SIZE, TILE_SIZE), np.float32),
            active=np.empty(QUERY_BLOCK_SIZE + 3, np.int64),
            stack=np.empty((2 * QUERY_BLOCK_SIZE + 2, 2), np.int64),
            scanned=np.empty((len(tree.nodes) + 1) // 2, np.int64),
        )
        scratch, ranked, rank_counts = np.empty(capacity), np.empty(capacity, np.int64), np.empty(capacity, np.int64)
        while completed_count < query_count:
            query_indices = order[completed_count : completed_count + QUERY_BLOCK_SIZE]
            kind = _initialize_block(
                distance_spec, tree, block, queries, query_indices, 0.0 if is_exact else relative_error
            )
            block_nodes, use_pruning = (
                start_nodes[completed_count : completed_count + QUERY_BLOCK_SIZE],
                blocks_until_pruning == 0 and get_reduction_traits(distance_spec.kind).is_monotonic,
            )
            scanned_fraction = collect_candidates(
                kind, distance_spec, tree, block, block_nodes, bound_count, relative_error * relative_error, use_pruning
            )
            if scanned_fraction < 0:
                capacity = min(8 * capacity, 2 * (len(rows) + 2 * TILE_SIZE))
                if query_count > 1 and slot_count * capacity > 4 * budget:
                    return False, neighbors
                break
            blocks_until_pruning = (
                blocks_until_pruning - 1
                if blocks_until_pruning
                else _PRUNING_RETRY_INTERVAL
                if scanned_fraction > 0.9
                else 0
            )

            required_entries = entry_count
            for slot in range(len(query_indices)):
                update_limit(block, slot, bound_count, relative_error * relative_error)
                required_entries += prune_candidates(block, slot)
            if required_entries > entry_capacity:
                if query_count > 1 and required_entries > budget:
                    return False, neighbors
                entry_capacity = max(
                    required_entries,
                    min(budget, required_entries * query_count // (completed_count + len(query_indices)) * 5 // 4),
                )
                previous = neighbors
                neighbors = Neighbors(
                    starts,
                    ends,
                    np.empty(entry_capacity, np.int64),
                    np.empty(entry_capacity, np.int64),
                    np.empty(entry_capacity),
                )
                for entry in range(entry_count):
                    neighbors.points[entry], neighbors.counts[entry] = previous.points[entry], previous.counts[entry]
                    neighbors.distances[entry] = previous.distances[entry]

            for slot in range(len(query_indices)):
                query, end = query_indices[slot], entry_count
                excluded_point = excluded_points[query] if len(excluded_points) else -1
                rank_candidates(block, slot, ranked, rank_counts)
                for i in ranked[: block.sizes[slot]]:
                    point = tree.order[block.positions[slot, i]]
                    neighbors.points[end] = point
                    if is_exact:
                        neighbors.distances[end] = to_distance(distance_spec, np.float64(block.bounds[slot, i]))
                    end += point != excluded_point or counts[point] > 1
                if not is_exact:
                    compute_exact_distances(
                        distance_spec,
                        queries[query],
                        rows,
                        neighbors.points[entry_count:end],
                        neighbors.distances[entry_count:end],
                        scratch,
                    )
                if len(divisors):
                    for entry in range(entry_count, end):
                        neighbors.distances[entry] = min(
                            neighbors.distances[entry] / divisors[neighbors.points[entry]], MAX_DISTANCE
                        )
                starts[query] = entry_count
                entry_count = ends[query] = truncate_to_nearest(neighbors, entry_count, end, counts, excluded_point, k)
            completed_count += len(query_indices)
    return True, Neighbors(
        starts, ends, neighbors.points[:entry_count], neighbors.counts[:entry_count], neighbors.distances[:entry_count]
    )
