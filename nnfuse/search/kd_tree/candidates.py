"""Candidate lists for a block of queries, and the float32 error bounds that make filtering exact.

Let ε = 2⁻²⁴, q be a centred query value and d a true difference. The row value has magnitude at most |q| + |d|. It is
rounded once, as are q and the subtraction, so the computed difference is within 3ε(|d| + |q|) of d. For η > 0 and p ≥
1,

    (a + b)^p ≤ (1 + η)^(p − 1) a^p + (1 + 1/η)^(p − 1) b^p,

and for p ≤ 1 the left side is at most a^p + b^p. Summing over columns, the computed and true totals are each at most R
× (the other + S). S collects the terms in |q|, and R the relative errors, including those of the additions. |q| is
capped at the reduction's `rounding_cap`: a Hassanat term changes by at most ε, whatever the magnitude of the rounded
value. The total of a mean is divided by the weight of the present columns, so its S is divided by the minimum weight.

Hence (total − RS) / R is a lower bound on the true total, and (total + RS) R is an upper bound. A row can be among the
k nearest only if its total − RS is at most R² times the k-th smallest total + RS.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnfuse.array_types import Float32Array, Int64Array
from nnfuse.jit import inline_kernel
from nnfuse.jit.simd import (
    LANES,
    broadcast_scalar,
    count_bits,
    find_lowest_bit,
    load_vector,
    mask_not_above,
    maximum,
    merge_bitonic_ascending,
    merge_bitonic_descending,
    minimum,
    sort_descending,
    store_vector,
)
from nnfuse.search.distance import DistanceSpec, compute_power, get_reduction_traits
from nnfuse.search.kd_tree.build import TILE_SIZE, KdTree

QUERY_BLOCK_SIZE = 64
"""Queries per block, so that a set of queries fits in a 64-bit mask."""
PENDING_CAPACITY = TILE_SIZE + 3 * LANES
"""Pending upper bounds per query. The worst case is 3/4 of a vector that `should_merge_bounds` defers, then
`_MIN_BULK_MERGE_ROWS` - 1 bounds of one tile, a full tile, and one vector of padding."""
_MIN_BULK_MERGE_ROWS = 20
"""Number of candidates in a tile from which merging all its bounds is faster than selecting them."""
_MAX_RANKED_CANDIDATES = 400
"""Maximum list length for `rank_candidates`, whose cost is quadratic."""
_FLOAT32_EPSILON = 2.0**-24
_ETA = 2.0**-12
"""η in the module docstring."""
_UNDERFLOW_BOUND = 1e-34
"""Absolute allowance per column for float32 underflow."""


class QueryBlockState(NamedTuple):
    """Work buffers for searching one block of queries. The first axis is the query unless stated otherwise.

    Attributes
    ----------
    queries, columns : Float32Array
        Queries in the tree's units, of shape (n_queries, n_columns), and their padded transpose.
    error_bounds : Float32Array
        Absolute error bound RS of each query's totals.
    limits : Float32Array
        A row is a candidate unless its lower bound exceeds this limit.
    best_bounds : Float32Array
        Smallest upper bounds merged so far, ascending. Each point counts once, whatever its multiplicity.
    pending_counts, pending_bounds
        Number and values of the upper bounds not yet merged into `best_bounds`.
    sizes, positions, bounds
        Number of candidates, their positions in the tiles, and their lower bounds.
    totals : Float32Array
        Totals (index 0) and mean denominators (index 1), of shape (2, QUERY_BLOCK_SIZE, TILE_SIZE), by active query.
    active : Int64Array
        Indices of the queries that scan the current tile.
    stack : Int64Array
        Traversal stack of (node, query mask) pairs.
    scanned : Int64Array
        Mask of the queries that have scanned each tile, of shape (n_tiles,).
    """

    queries: Float32Array
    columns: Float32Array
    error_bounds: Float32Array
    limits: Float32Array
    best_bounds: Float32Array
    pending_counts: Int64Array
    pending_bounds: Float32Array
    sizes: Int64Array
    positions: NDArray[np.int32]
    bounds: Float32Array
    totals: Float32Array
    active: Int64Array
    stack: Int64Array
    scanned: Int64Array


class CandidateLists(NamedTuple):
    """The subset of the fields of `QueryBlockState` that the quantized scan uses, with the same meanings."""

    limits: Float32Array
    best_bounds: Float32Array
    pending_counts: Int64Array
    pending_bounds: Float32Array
    sizes: Int64Array
    positions: NDArray[np.int32]
    bounds: Float32Array


@inline_kernel
def should_merge_bounds(block: QueryBlockState | CandidateLists, query: int, k: int) -> bool:
    """Return whether `query` has enough pending upper bounds to amortize a merge."""
    return bool(block.pending_counts[query] > min(k // 2 + 2, LANES * 3 // 4))


@inline_kernel
def update_limit(block: QueryBlockState | CandidateLists, query: int, k: int, limit_factor: float) -> None:
    """Merge a query's pending upper bounds into its best bounds and lower its limit, without data-dependent branches.

    Parameters
    ----------
    block : QueryBlockState | CandidateLists
        Candidate state, modified in place.
    query : int
        Index of the query in the block.
    k : int
        Rank of the upper bound that sets the limit.
    limit_factor : float
        Multiplier of that bound, which covers relative rounding error.
    """
    pending_start, best_start, pending_count = (
        query * PENDING_CAPACITY,
        query * block.best_bounds.shape[1],
        block.pending_counts[query],
    )
    last_offset = best_start + block.best_bounds.shape[1] - LANES
    store_vector(block.pending_bounds, pending_start + pending_count, broadcast_scalar(np.inf))
    for start in range(pending_start, pending_start + pending_count, LANES):
        incoming = sort_descending(minimum(load_vector(block.pending_bounds, start), np.inf))
        for offset in range(best_start, last_offset + 1, LANES):
            current = load_vector(block.best_bounds, offset)
            store_vector(block.best_bounds, offset, merge_bitonic_ascending(minimum(current, incoming)))
            if offset < last_offset:
                incoming = merge_bitonic_descending(maximum(current, incoming))
    block.limits[query], block.pending_counts[query] = block.best_bounds[query, k - 1] * limit_factor, 0


@inline_kernel
def prune_candidates(block: QueryBlockState | CandidateLists, query: int) -> int:
    """Remove the candidates of `query` whose lower bound exceeds its current limit, and return the remaining count."""
    positions, bounds, limit = block.positions[query], block.bounds[query], block.limits[query]
    write_index = np.uint64(0)
    for i in range(block.sizes[query]):
        bound = bounds[i]
        positions[write_index], bounds[write_index] = positions[i], bound
        write_index += np.uint64(not bound > limit)
    block.sizes[query] = write_index
    return int(write_index)


@inline_kernel
def _load_bounds(tree: KdTree, block: QueryBlockState, slot: int, tile: int, lane: int, error_bound: Any) -> Any:
    """Return one vector of a tile's totals, shifted by `error_bound` and multiplied by the row scales."""
    bounds = load_vector(block.totals, slot * TILE_SIZE + lane) + error_bound
    return bounds * load_vector(tree.scales, tile * TILE_SIZE + lane) if len(tree.scales) else bounds


@inline_kernel
def _compute_candidate_mask(tree: KdTree, block: QueryBlockState, slot: int, tile: int, query: int) -> int:
    """Return the mask of a tile's rows whose lower bound is within the query's limit."""
    candidate_mask, error_bound, limit = 0, block.error_bounds[query], block.limits[query]
    for lane in range(0, TILE_SIZE, LANES):
        candidate_mask |= mask_not_above(_load_bounds(tree, block, slot, tile, lane, -error_bound), limit) << lane
    remaining_rows = len(tree.order) - tile * TILE_SIZE
    return candidate_mask if remaining_rows >= TILE_SIZE else candidate_mask & (1 << remaining_rows) - 1


@inline_kernel
def add_candidates(tree: KdTree, block: QueryBlockState, slot: int, tile: int, k: int, limit_factor: float) -> bool:
    """Add the rows of a tile that are within the limit to one query's candidates.

    Parameters
    ----------
    tree : KdTree
        Tree that contains the tile.
    block : QueryBlockState
        Candidate state, with `totals` filled for the tile.
    slot : int
        Index into `block.active`.
    tile : int
        Index of the tile.
    k, limit_factor
        See `update_limit`.

    Returns
    -------
    bool
        False if the candidate list overflowed.
    """
    query = block.active[slot]
    candidate_mask = _compute_candidate_mask(tree, block, slot, tile, query)
    if candidate_mask == 0:
        return True
    error_bound, is_bulk_merge = block.error_bounds[query], count_bits(candidate_mask) >= _MIN_BULK_MERGE_ROWS
    if is_bulk_merge:
        for lane in range(0, TILE_SIZE, LANES):
            upper = _load_bounds(tree, block, slot, tile, lane, error_bound)
            store_vector(block.pending_bounds, query * PENDING_CAPACITY + block.pending_counts[query] + lane, upper)
        block.pending_counts[query] += TILE_SIZE
    if should_merge_bounds(block, query, k):
        update_limit(block, query, k, limit_factor)
        candidate_mask = _compute_candidate_mask(tree, block, slot, tile, query)
    capacity = block.positions.shape[1]
    if block.sizes[query] + TILE_SIZE > capacity and prune_candidates(block, query) + TILE_SIZE > capacity * 3 // 4:
        return False
    size, pending_count = np.uint64(block.sizes[query]), np.uint64(block.pending_counts[query])
    while candidate_mask:
        row = np.uint64(find_lowest_bit(candidate_mask))
        candidate_mask &= candidate_mask - 1
        position = np.uint64(tile * TILE_SIZE) + row
        total, scale = block.totals[0, slot, row], tree.scales[position] if len(tree.scales) else np.float32(1)
        lower = (total - error_bound) * scale
        block.positions[query, size], block.bounds[query, size] = (
            position,
            lower if lower == lower else np.float32(-np.inf),
        )
        block.pending_bounds[query, pending_count] = (total + error_bound) * scale
        size += np.uint64(1)
        pending_count += np.uint64(1)
    block.sizes[query], block.pending_counts[query] = size, 0 if is_bulk_merge else np.int64(pending_count)
    return True


@inline_kernel
def rank_candidates(
    block: QueryBlockState | CandidateLists, query: int, ranked: Int64Array, rank_counts: Int64Array
) -> None:
    """Order a query's candidates by lower bound, so that the later sort by exact distance has nearly sorted input.

    The rank of a candidate is the number of bounds at or below its bound, which is computed without branching.

    Parameters
    ----------
    block : QueryBlockState | CandidateLists
        Candidate state.
    query : int
        Index of the query in the block.
    ranked : Int64Array
        Output: candidate indices in order. Lists above `_MAX_RANKED_CANDIDATES` keep their original order.
    rank_counts : Int64Array
        Work buffer of the same length as `ranked`.
    """
    size, start = block.sizes[query], query * block.bounds.shape[1]
    for i in range(size):
        ranked[i], rank_counts[i] = i, 0
    if size > _MAX_RANKED_CANDIDATES:
        return
    store_vector(block.bounds, start + size, broadcast_scalar(np.inf))
    for i in range(size):
        count, bound = 0, block.bounds[query, i]
        for offset in range(start, start + size, LANES):
            count += count_bits(mask_not_above(load_vector(block.bounds, offset), bound))
        last_rank = np.uint64(min(count, size) - 1)
        ranked[last_rank - np.uint64(rank_counts[last_rank])] = i
        rank_counts[last_rank] += 1


@inline_kernel
def compute_relative_error(distance_spec: DistanceSpec, column_count: int) -> float:
    """Return R of the module docstring, with slack for the tie tolerance and for rounding in the bounds."""
    summation_error = (1 + 2 * _FLOAT32_EPSILON) ** (column_count + 4 * distance_spec.power + 32)
    return float((1 + _ETA) ** max(distance_spec.power - 1, 0.0) * summation_error)


@inline_kernel
def compute_absolute_error(distance_spec: DistanceSpec, tree: KdTree, query: Float32Array) -> float:
    """Return S of the module docstring for a query in the tree's units, or infinity if float32 is unreliable."""
    power, traits = distance_spec.power, get_reduction_traits(distance_spec.kind)
    inflation = 4 * _FLOAT32_EPSILON * (1 + 1 / _ETA if power > 1 else 1.0)
    total = max_magnitude = 0.0
    for j in range(distance_spec.numeric_count):
        magnitude: float = abs(np.float64(query[j]))
        if magnitude == magnitude:
            max_magnitude = max(max_magnitude, magnitude)
            magnitude = inflation * min(magnitude, traits.rounding_cap) + _UNDERFLOW_BOUND
            total += (
                magnitude if power == 1 else magnitude * magnitude if power == 2 else compute_power(magnitude, power)
            )
    if max_magnitude > 1e15 or not tree.is_in_range or traits.rounding_cap == 0:
        return np.inf
    if power > 1:
        total /= 1 + 1 / _ETA
    if distance_spec.floor > 0:
        total += distance_spec.floor * tree.unit**power
    divisor = 1.0
    if traits.is_mean:
        for cost in distance_spec.costs:
            divisor = cost if 0 < cost < divisor else divisor
    return (total + _UNDERFLOW_BOUND * len(query)) / divisor
