"""Euclidean candidate filter that uses a float32 matrix product, and stores nothing about the rows.

It serves calls too small to amortize quantization, and queries for which the quantized filter does not prune.

Let a and b be a query and a row after centering and weighting, n their length and ε = 2⁻²⁴. In float32, the score
|b|² − 2 a·b = D² − |a|² has an error below

    E = 2.1 (n + 16) ε |a| |b| + 16 ε |b|²,

which includes the rounding of a, b and the comparison. |a|² is added in float64, so a distant query loses no precision.
A row is discarded only if D² − E exceeds the k-th smallest D² + E.

E depends on the center. Queries in a tight cluster far from it keep the entire cluster as candidates, so they are
filtered again on those candidates only, with one of them as the center.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnfuse.array_types import Float32Array, Float64Array, Int64Array
from nnfuse.jit import inline_kernel, kernel
from nnfuse.jit.simd import (
    LANES,
    add_reassociable,
    broadcast_scalar,
    find_lowest_bit,
    load_broadcast,
    load_vector,
    mask_not_above,
    multiply_add,
    store_vector,
)
from nnfuse.search.neighbors import TIE_TOLERANCE, replace_heap_root
from nnfuse.search.point_storage import ScalingSpec, compute_coordinates
from nnfuse.search.quantized.encoding import prefetch_point
from nnfuse.search.quantized.scan import (
    OVERFLOWED,
    IndexedPoints,
    choose_stride,
    estimate_center_and_unit,
    split_into_blocks,
)

_TILE_ROWS = 6
"""Rows multiplied with one strip of queries at a time. Their accumulators use 12 of AVX2's 16 registers."""
_EPSILON = 2.0**-24
_MIN_NORM, _MAX_SQUARED_NORM = 1e-12, 1e30
"""`_MIN_NORM` is added to each norm to cover underflow. A vector above `_MAX_SQUARED_NORM` has an infinite error."""
_LIMIT_FACTOR = 1 + 4 * TIE_TOLERANCE
"""Ratio of a limit to the k-th upper bound. It covers ties between squared distances, and float64 rounding."""
_MAX_BLOCK_QUERIES = 512
_MAX_BLOCK_CANDIDATES = 2**22
"""Maximum total capacity of the candidate lists of one block."""
_MAX_RECENTERINGS = 3
_ROWS_PER_CANDIDATE, _CANDIDATES_PER_NEIGHBOR, _MIN_CAPACITY = 64, 8, 128
"""Terms of the list capacity. A longer list costs more to re-rank than to filter again."""


class _QueryBlock(NamedTuple):
    """Centered queries and their filter state. Per-query arrays are padded to whole strips.

    Attributes
    ----------
    strips : Float32Array
        −2a, of shape (n_strips, n_columns, LANES).
    norms, squared_norms
        Upper bound on |a| in float32, and |a|² in float64.
    excluded_points : Int64Array
        Point that loses one row for each query, or -1. Shape (n_queries,).
    heaps : Float64Array
        Max-heap of the k smallest upper bounds, counting multiplicities, of shape (n_queries, k).
    limits, score_limits : Float32Array
        Limit on D², and that limit minus |a|², both rounded up.
    sizes, positions, bounds
        Number of candidates or OVERFLOWED, their point indices, and their lower bounds on D².
    masks : NDArray[np.uint32]
        Lanes for which each point passed the filter, of shape (n_strips, n_points). Overflow does not affect it.
    open_masks : Int64Array
        Lanes whose list has not overflowed, of shape (n_strips,). The limits of the other lanes no longer change.
    """

    strips: Float32Array
    norms: Float32Array
    squared_norms: Float64Array
    excluded_points: Int64Array
    heaps: Float64Array
    limits: Float32Array
    score_limits: Float32Array
    sizes: Int64Array
    positions: NDArray[np.int32]
    bounds: Float64Array
    masks: NDArray[np.uint32]
    open_masks: Int64Array


class _RowSource(NamedTuple):
    """Points to filter, and the transformation b = (coordinates − center) × multipliers.

    Attributes
    ----------
    counts : Int64Array
        Multiplicity of each point.
    divisors : Float64Array
        Divisor (at least 1) of each point's D², or empty.
    floor : float
        D² below which the distance is 0.
    """

    scaling_spec: ScalingSpec
    counts: Int64Array
    divisors: Float64Array
    center: Float64Array
    multipliers: Float64Array
    floor: float


@inline_kernel
def _convert_row(rows: _RowSource, point: int, values: Float64Array, converted: Float32Array) -> float:
    """Fill `converted` with b for `point` and return |b|², or fill it with 0 and return infinity if out of range."""
    compute_coordinates(rows.scaling_spec, point, values)
    squared_norm = 0.0
    for j in range(len(converted)):
        value = (values[j] - rows.center[j]) * rows.multipliers[j]
        converted[j], squared_norm = value, add_reassociable(squared_norm, value * value)
    if squared_norm < _MAX_SQUARED_NORM:
        return squared_norm
    for j in range(len(converted)):
        converted[j] = 0
    return np.inf


@inline_kernel
def _multiply_tile(tile: Float32Array, strip: Float32Array, products: Float32Array) -> None:
    """Fill `products`, of shape (_TILE_ROWS, LANES), with the matrix product of `tile` and `strip`."""
    width = len(strip)
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = broadcast_scalar(0.0)
    for j in range(width):
        column = load_vector(strip, j * LANES)
        sum0 = multiply_add(load_broadcast(tile, j), column, sum0)
        sum1 = multiply_add(load_broadcast(tile, width + j), column, sum1)
        sum2 = multiply_add(load_broadcast(tile, 2 * width + j), column, sum2)
        sum3 = multiply_add(load_broadcast(tile, 3 * width + j), column, sum3)
        sum4 = multiply_add(load_broadcast(tile, 4 * width + j), column, sum4)
        sum5 = multiply_add(load_broadcast(tile, 5 * width + j), column, sum5)
    store_vector(products, 0, sum0)
    store_vector(products, LANES, sum1)
    store_vector(products, 2 * LANES, sum2)
    store_vector(products, 3 * LANES, sum3)
    store_vector(products, 4 * LANES, sum4)
    store_vector(products, 5 * LANES, sum5)


@inline_kernel
def _prune_list(rows: _RowSource, block: _QueryBlock, query: int) -> None:
    """Remove the candidates of `query` whose lower bound exceeds its current limit."""
    limit, size = block.heaps[query, 0] * _LIMIT_FACTOR + rows.floor, 0
    for i in range(block.sizes[query]):
        block.positions[query, size], block.bounds[query, size] = block.positions[query, i], block.bounds[query, i]
        size += block.bounds[query, i] <= limit
    block.sizes[query] = min(size, block.sizes[query])


@inline_kernel
def _add_candidate(rows: _RowSource, block: _QueryBlock, query: int, point: int, lower: float, upper: float) -> None:
    """Append `point` to the list of `query`, and lower the query's limit if `upper` is among the k smallest."""
    heap, capacity = block.heaps[query], block.bounds.shape[1]
    if upper < heap[0]:
        remaining_count = rows.counts[point] - (point == block.excluded_points[query])
        while remaining_count > 0 and upper < heap[0]:
            replace_heap_root(heap, upper)
            remaining_count -= 1
        limit = heap[0] * _LIMIT_FACTOR + rows.floor
        score_limit = limit - block.squared_norms[query]
        block.limits[query] = limit * (1 + 16 * _EPSILON)
        block.score_limits[query] = score_limit + abs(score_limit) * 4 * _EPSILON
    if block.sizes[query] == capacity:
        _prune_list(rows, block, query)
        if block.sizes[query] > capacity * 3 // 4:
            block.sizes[query] = OVERFLOWED
            block.open_masks[query // LANES] ^= 1 << query % LANES
    size = block.sizes[query]
    if size != OVERFLOWED:
        block.positions[query, size], block.bounds[query, size], block.sizes[query] = point, lower, size + 1


@kernel
def _filter_rows(
    rows: _RowSource,
    block: _QueryBlock,
    stride: int,
    values: Float64Array,
    tile: Float32Array,
    squared_norms: Float64Array,
    products: Float32Array,
) -> None:
    """Test every point against every query of `block`, visiting tiles `stride` apart. The last four are buffers."""
    point_count, query_count, strip_count = len(rows.counts), len(block.heaps), len(block.strips)
    tile_count, next_tile = (point_count + _TILE_ROWS - 1) // _TILE_ROWS, 0
    error_factor = 2.1 * (len(values) + 16) * _EPSILON
    for _ in range(tile_count):
        first_point, next_tile = next_tile * _TILE_ROWS, (next_tile + stride) % tile_count
        row_count = min(_TILE_ROWS, point_count - first_point)
        for member in range(row_count):
            prefetch_point(rows.scaling_spec, min(next_tile * _TILE_ROWS + member, point_count - 1))
            squared_norms[member] = _convert_row(rows, first_point + member, values, tile[member])
        for strip in range(strip_count):
            _multiply_tile(tile, block.strips[strip], products)
            first_query = strip * LANES
            valid_mask = (1 << min(query_count - first_query, LANES)) - 1
            for member in range(row_count):
                point, squared_norm = first_point + member, squared_norms[member]
                error_slope = error_factor * (np.sqrt(squared_norm) + _MIN_NORM)
                squared_norm = squared_norm if squared_norm < np.inf else 0.0
                divisor = rows.divisors[point] if len(rows.divisors) else 1.0
                scores = load_vector(products, member * LANES) + multiply_add(
                    load_vector(block.norms, first_query), -error_slope, squared_norm * (1 - 16 * _EPSILON)
                )
                thresholds = multiply_add(
                    load_vector(block.limits, first_query), divisor - 1, load_vector(block.score_limits, first_query)
                )
                mask = mask_not_above(scores, thresholds) & valid_mask
                if mask:
                    block.masks[strip, point] = mask
                    mask &= block.open_masks[strip]
                while mask:
                    lane = find_lowest_bit(mask)
                    mask &= mask - 1
                    query = first_query + lane
                    estimate = squared_norm + products[member, lane] + block.squared_norms[query]
                    error = error_slope * block.norms[query] + 16 * _EPSILON * squared_norm
                    _add_candidate(
                        rows, block, query, point, (estimate - error) / divisor, (estimate + error) / divisor
                    )
    for query in range(query_count):
        _prune_list(rows, block, query)


class FilteredQueries(NamedTuple):
    """Complete candidate lists of some queries.

    Attributes
    ----------
    query_indices, sizes : Int64Array
        Index and candidate count of each query, of shape (n_listed,).
    positions : NDArray[np.int32]
        Candidate points, of shape (n_listed, max(sizes)).
    """

    query_indices: Int64Array
    sizes: Int64Array
    positions: NDArray[np.int32]


class Float32Filter:
    """Candidate filter for one batch of queries.

    Parameters
    ----------
    points : IndexedPoints
        Euclidean distance and points to search.
    queries, excluded_points, k
        See `Index.find_nearest`.
    """

    def __init__(self, points: IndexedPoints, queries: Float64Array, excluded_points: Int64Array, k: int) -> None:
        self._points, self._queries, self._k = points, queries, min(k, int(points.counts.sum()) + 1)
        self._excluded_points = excluded_points if len(excluded_points) else np.full(len(queries), -1)
        self._center, self._unit = estimate_center_and_unit(points)
        divisors = points.divisors
        self._divisors = (divisors / divisors.min(initial=np.inf)) ** points.distance_spec.root

    def iter_candidates(self, query_indices: Int64Array) -> Iterator[FilteredQueries]:
        """Filter the points for selected queries.

        Parameters
        ----------
        query_indices : Int64Array
            Indices into `queries`, of shape (n_selected,).

        Yields
        ------
        FilteredQueries
            Lists that contain the k nearest rows and their ties. Each selected query occurs in exactly one result.
        """
        all_points = np.arange(len(self._points.rows))
        yield from self._filter_subset(query_indices, all_points, self._center, _MAX_RECENTERINGS)

    def _filter_subset(
        self, query_indices: Int64Array, subset: Int64Array, center: Float64Array, remaining_depth: int
    ) -> Iterator[FilteredQueries]:
        """Filter the ascending points `subset` around `center`. If `remaining_depth` is 0, no list overflows."""
        capacity = len(subset) // _ROWS_PER_CANDIDATE + _CANDIDATES_PER_NEIGHBOR * self._k + _MIN_CAPACITY
        capacity = min(capacity, len(subset)) if remaining_depth else len(subset)
        max_block_size = int(np.clip(_MAX_BLOCK_CANDIDATES // capacity, 1, _MAX_BLOCK_QUERIES))
        for block_indices in split_into_blocks(query_indices, max_block_size, LANES):
            block = self._filter_block(block_indices, subset, center, capacity)
            is_pending = block.sizes == OVERFLOWED
            if not is_pending.all():
                sizes = block.sizes[~is_pending]
                positions = subset[block.positions[~is_pending, : sizes.max()]].astype(np.int32)
                yield FilteredQueries(block_indices[~is_pending], sizes, positions)
            while is_pending.any():
                pivot, members, candidates = _select_overlapping_queries(block, is_pending)
                is_pending[members] = False
                # Without a reduction, a further pass would find the same tie.
                is_reduced = remaining_depth == _MAX_RECENTERINGS or 2 * len(candidates) < len(subset)
                yield from self._filter_subset(
                    block_indices[members],
                    subset[candidates],
                    self._points.rows.select_points(subset[[pivot]]).dense[0],
                    remaining_depth - 1 if is_reduced and len(members) > 1 else 0,
                )

    def _filter_block(
        self, query_indices: Int64Array, subset: Int64Array, center: Float64Array, capacity: int
    ) -> _QueryBlock:
        """Run the filter kernel on one block of queries. Positions in the result are indices into `subset`."""
        distance_spec, rows, counts, _ = self._points
        query_count, slot_count = len(query_indices), -(-len(query_indices) // LANES) * LANES
        centered = np.zeros((slot_count, rows.width))
        with np.errstate(over="ignore", invalid="ignore"):
            multipliers = distance_spec.weights * self._unit
            centered[:query_count] = (self._queries[query_indices] - center) * multipliers
            squared_norms = np.einsum("ij,ij->i", centered, centered)
        is_in_range = squared_norms < _MAX_SQUARED_NORM
        centered[~is_in_range], squared_norms[~is_in_range] = 0, 0
        excluded_points = self._excluded_points[query_indices]
        excluded_positions = subset.searchsorted(excluded_points).clip(max=len(subset) - 1)
        block = _QueryBlock(
            strips=np.ascontiguousarray(-2 * centered.reshape(-1, LANES, rows.width).transpose(0, 2, 1), np.float32),
            norms=np.where(is_in_range, np.sqrt(squared_norms) + _MIN_NORM, np.inf).astype(np.float32),
            squared_norms=squared_norms,
            excluded_points=np.where(subset[excluded_positions] == excluded_points, excluded_positions, -1),
            heaps=np.full((query_count, self._k), np.inf),
            limits=np.full(slot_count, np.inf, np.float32),
            score_limits=np.full(slot_count, np.inf, np.float32),
            sizes=np.zeros(query_count, np.int64),
            positions=np.zeros((query_count, capacity), np.int32),
            bounds=np.empty((query_count, capacity)),
            masks=np.zeros((slot_count // LANES, len(subset)), np.uint32),
            open_masks=np.full(slot_count // LANES, -1),
        )
        source = _RowSource(
            rows.select_points(subset).scaling_spec,
            counts[subset],
            self._divisors[subset] if len(self._divisors) else self._divisors,
            center,
            multipliers,
            floor=distance_spec.floor * self._unit * self._unit,
        )
        _filter_rows(
            source,
            block,
            choose_stride(-(-len(subset) // _TILE_ROWS)),
            np.empty(rows.width),
            np.zeros((_TILE_ROWS, rows.width), np.float32),
            np.empty(_TILE_ROWS),
            np.empty((_TILE_ROWS, LANES), np.float32),
        )
        return block


def _select_overlapping_queries(
    block: _QueryBlock, is_pending: NDArray[np.bool_]
) -> tuple[int, Int64Array, Int64Array]:
    """Return the first pending query's last candidate, the pending queries that share it, and all their candidates."""
    pending = np.flatnonzero(is_pending)
    pivot = int(block.positions[pending[0], -1])  # an early candidate may have passed only because limits were loose
    strips, lane_bits = pending // LANES, (1 << pending % LANES).astype(np.uint32)
    is_member = (block.masks[strips, pivot] & lane_bits) != 0
    is_candidate = np.zeros(block.masks.shape[1], np.bool_)
    for strip in np.unique(strips[is_member]):
        is_candidate |= (block.masks[strip] & lane_bits[is_member & (strips == strip)].sum(dtype=np.uint32)) != 0
    return pivot, pending[is_member], np.flatnonzero(is_candidate)
