"""Linear scan of quantized rows with exact float64 re-ranking, for data too high-dimensional for a tree to prune.

Let q̂ and x̂ be the quantized query and row, D̂ their distance, r and s the residuals of q and x, and D the true
distance. An integer dot product gives D̂² = |q̂|² + |x̂|² − 2 q̂·x̂, with a float32 rounding error below 2⁻²⁰ (|q̂|² +
|x̂|²). Every pair is tested with the triangle inequality

    D̂ − r − s ≤ D ≤ D̂ + r + s.

Pairs that pass get a tighter bound. With e = x − x̂ and f = q − q̂, and because x̂·e = q̂·f = 0,

    D² = D̂² + 2 (x̂ − q̂)·(e − f) + |e − f|² ≥ D̂² − 2 s min(D̂, |q̂|) − 2 r min(D̂, |x̂|).

A row is discarded only if a lower bound exceeds the query's limit, and limits only decrease. The candidates therefore
include every row within the final limit.

For binary rows, D̂² is the number of differing bits, and the true mismatch count is between D̂² and D̂² + r + s.
A Jaccard distance has the same bounds, with each residual divided by the size of its row's set.
"""

from math import gcd, sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnfuse.array_types import BoolArray, Float32Array, Float64Array, Int64Array
from nnfuse.jit import inline_kernel, kernel
from nnfuse.jit.simd import (
    BINARY,
    HAS_INT8_DOT_PRODUCT,
    INT8,
    INT16,
    LANES,
    QUERY_GROUP_SIZE,
    broadcast_scalar,
    compute_dot_products,
    find_lowest_bit,
    load_broadcast,
    load_vector,
    mask_not_above,
    maximum,
    minimum,
    multiply_add,
    prefetch_cache_line,
    square_root,
    store_vector,
    sum_squared_differences,
)
from nnfuse.search.distance import (
    CODED_JACCARD,
    JACCARD,
    MAX_DISTANCE,
    MIN_WIDE_COLUMNS,
    REDUCTION_TRAITS,
    DistanceSpec,
    FunctionDistanceSpec,
    compute_set_distance,
    finalize_distance,
    to_distance,
)
from nnfuse.search.kd_tree.candidates import (
    PENDING_CAPACITY,
    CandidateLists,
    prune_candidates,
    rank_candidates,
    should_merge_bounds,
    update_limit,
)
from nnfuse.search.neighbors import TIE_TOLERANCE, Neighbors, replace_heap_root, truncate_to_nearest
from nnfuse.search.point_storage import LazyCoordinates, ScalingSpec, compute_coordinates
from nnfuse.search.quantized.encoding import MAX_COLUMNS, QuantizedRows, QuantizerSpec, prefetch_point, quantize_rows

LIMIT_FACTOR = 1 + 2.0**-15
"""Ratio of a limit to the k-th bound. It covers the tie tolerance and rounding in the bounds."""
OVERFLOWED = -1
"""Sentinel size of a candidate list that exceeded its capacity."""
_ROUNDING_BOUND = 2.0**-19
_PREFETCH_DISTANCE = 3
"""Number of candidates to prefetch ahead, because candidate rows are scattered in memory."""
MIN_ELEMENTS, MIN_ROWS = 2**19, 512
"""Minimum data size for the scan. Smaller data is searched quickly without compiling these kernels."""
_MIN_BINARY_COLUMNS = 32
_SAMPLE_SIZE = 63
_BLOCK_BYTES, _BLOCK_QUERIES = 2**18, (16 * QUERY_GROUP_SIZE, 85 * QUERY_GROUP_SIZE)
"""Target size, and range of query counts, of a quantized query block. The block stays in the L2 cache during the
scan."""
_MIN_EXTRA_CAPACITY, _MAX_EXTRA_CAPACITY, _ROWS_PER_CANDIDATE = 512, 2048, 24
"""Candidate capacity beyond 4k: a fraction of the rows, clamped. A longer list costs more than the float32 filter."""
_OVERFLOW_CHECK_INTERVAL = 32
"""Number of strips between tests of whether every list has overflowed."""
_RESIDUAL_WEIGHT_SCALE = 3.0
"""Divided by √n_columns, the initial residual weight: about four standard deviations of the distance error."""
_BREAK_EVEN_FRACTION = {INT8: 1 / 115, INT16: 1 / 25, BINARY: 1 / 100}
"""Fraction of rows whose needless re-ranking costs as much as using the next more precise filter."""
_EMPTY = np.empty(0)


class FilterSpec(NamedTuple):
    """Parameters of the quantized filter pass.

    Attributes
    ----------
    bit_width : int
        INT8, INT16 or BINARY.
    is_jaccard, has_codes : bool
        Whether binary rows are compared by Jaccard distance instead of mismatch count, and whether that distance is
        `CODED_JACCARD`.
    bound_divisors : Float32Array
        Divisor (at least 1) of each row's bounds, padded to whole strips.
    zero_threshold : float
        Bound below which the distance is treated as 0.
    residual_weight : float
        The limit is the k-th smallest D̂ + residual_weight × (r + s). A weight of 1 guarantees that it covers the k-th
        neighbour. Quantization errors rarely align, so a much smaller weight usually suffices; `rerank_exact` detects
        when it does not.
    """

    bit_width: int
    is_jaccard: bool
    has_codes: bool
    bound_divisors: Float32Array
    zero_threshold: float
    residual_weight: float


class _StripHits(NamedTuple):
    """Queries that have a possible candidate in the current strip.

    Attributes
    ----------
    queries, masks : Int64Array
        Query index and lane mask of each hit.
    estimates : Float32Array
        Lower bound on D̂², or the binary distance, of shape (max_hits, LANES).
    products : Float32Array
        Dot products, of shape (QUERY_GROUP_SIZE, LANES). Reused for the lower bounds and limit keys of one hit.
    """

    queries: Int64Array
    masks: Int64Array
    estimates: Float32Array
    products: Float32Array


@inline_kernel
def _filter_group(
    filter_spec: FilterSpec,
    rows: QuantizedRows,
    queries: QuantizedRows,
    limits: Float32Array,
    position: int,
    first_query: int,
    hits: _StripHits,
    hit_count: int,
) -> int:
    """Apply the triangle-inequality test to a query group without branching, and return the updated hit count."""
    squared_norms, scales = load_vector(rows.squared_norms, position), load_vector(rows.scales, position) * -2.0
    residuals, bound_divisors = load_vector(rows.residuals, position), load_vector(filter_spec.bound_divisors, position)
    for member in range(QUERY_GROUP_SIZE):
        query, products = first_query + member, load_vector(hits.products, member * LANES)
        norm_sums, threshold = (
            squared_norms + load_broadcast(queries.squared_norms, query),
            load_broadcast(limits, query),
        )
        if filter_spec.bit_width == BINARY:
            estimates = multiply_add(products, scales, norm_sums)
            if filter_spec.is_jaccard:
                estimates = estimates / maximum(norm_sums - products, 1.0)
            threshold = threshold * bound_divisors
        else:
            estimates = multiply_add(
                products * scales, load_broadcast(queries.scales, query), norm_sums * (1 - _ROUNDING_BOUND)
            )
            threshold = multiply_add(threshold, bound_divisors, residuals + load_broadcast(queries.residuals, query))
            threshold = threshold * threshold
        mask, slot = mask_not_above(estimates, threshold), np.uint64(hit_count)
        store_vector(hits.estimates, hit_count * LANES, estimates)
        hits.queries[slot], hits.masks[slot] = query, mask
        hit_count += mask != 0
    return hit_count


@inline_kernel
def _compute_bounds(
    filter_spec: FilterSpec, rows: QuantizedRows, queries: QuantizedRows, position: int, query: int, estimates: Any
) -> tuple[Any, Any]:
    """Return vectors of each row's lower bound and of the key from which the limit is derived."""
    query_residual, row_residuals = load_broadcast(queries.residuals, query), load_vector(rows.residuals, position)
    if filter_spec.bit_width == BINARY:
        return estimates, estimates + query_residual + row_residuals
    max_squared_distance = multiply_add(
        load_vector(rows.squared_norms, position) + load_broadcast(queries.squared_norms, query),
        2 * _ROUNDING_BOUND,
        estimates,
    )
    max_distance = square_root(max_squared_distance)
    correction = row_residuals * minimum(max_distance, load_broadcast(queries.norms, query)) + query_residual * minimum(
        max_distance, load_vector(rows.norms, position)
    )
    expected_distance = square_root(
        max_squared_distance + query_residual * query_residual + row_residuals * row_residuals
    )
    lower = square_root(maximum(multiply_add(correction, -2.0, estimates), 0.0))
    return lower, multiply_add(query_residual + row_residuals, filter_spec.residual_weight, expected_distance)


@inline_kernel
def _add_strip_candidates(
    candidates: CandidateLists, query: int, position: int, mask: int, bounds: Float32Array, bound_count: int
) -> None:
    """Add the masked rows of a strip to a query's candidates, marking the list OVERFLOWED if it is full."""
    size, pending_count = np.uint64(candidates.sizes[query]), np.uint64(candidates.pending_counts[query])
    limit = candidates.limits[query]
    while mask:
        lane = np.uint64(find_lowest_bit(mask))
        mask &= mask - 1
        lower, key = bounds[0, lane], bounds[1, lane]
        candidates.positions[query, size], candidates.bounds[query, size] = np.uint64(position) + lane, lower
        candidates.pending_bounds[query, pending_count] = key
        size += np.uint64(not lower > limit)
        pending_count += np.uint64(key < limit)
    candidates.sizes[query], candidates.pending_counts[query] = size, pending_count
    if should_merge_bounds(candidates, query, bound_count):
        update_limit(candidates, query, bound_count, LIMIT_FACTOR)
    capacity = candidates.positions.shape[1]
    if candidates.sizes[query] + LANES > capacity and prune_candidates(candidates, query) + LANES > capacity * 3 // 4:
        candidates.sizes[query], candidates.limits[query] = OVERFLOWED, 0


@inline_kernel
def _scan_strips(
    filter_spec: FilterSpec,
    rows: QuantizedRows,
    row_count: int,
    queries: QuantizedRows,
    bound_count: int,
    stride: int,
    candidates: CandidateLists,
    hits: _StripHits,
) -> None:
    """Scan every strip against every query group, and fill `candidates`."""
    strip_count, group_count, query_count = len(rows.strips), len(queries.strips), len(candidates.best_bounds)
    for query in range(len(candidates.limits)):
        candidates.limits[query], candidates.sizes[query] = (np.inf, 0) if query < query_count else (0.0, OVERFLOWED)
    for offset in range(0, candidates.best_bounds.size, LANES):
        store_vector(candidates.best_bounds, offset, broadcast_scalar(np.inf))
    strip_bytes = rows.strips.shape[1] * LANES * 4
    lines_per_group = (strip_bytes // 64 + group_count - 1) // group_count  # cache lines of the next strip to prefetch
    next_strip = 0
    for step in range(strip_count):
        if step % _OVERFLOW_CHECK_INTERVAL == 0:
            max_size = OVERFLOWED
            for query in range(query_count):
                max_size = max(max_size, candidates.sizes[query])
            if max_size == OVERFLOWED:
                return
        strip, next_strip, hit_count = next_strip, (next_strip + stride) % strip_count, 0
        position = strip * LANES
        for group in range(group_count):
            for line in range(group * lines_per_group, min((group + 1) * lines_per_group, strip_bytes // 64)):
                prefetch_cache_line(rows.strips, next_strip * strip_bytes + 64 * line)
            starts = queries.starts[np.uint64(group * QUERY_GROUP_SIZE) :]
            compute_dot_products(
                filter_spec.bit_width, rows.strips[strip], queries.strips[group], starts, hits.products
            )
            hit_count = _filter_group(
                filter_spec, rows, queries, candidates.limits, position, group * QUERY_GROUP_SIZE, hits, hit_count
            )
        valid_mask, inverse_divisors = (
            (1 << min(row_count - position, LANES)) - 1,
            1.0 / load_vector(filter_spec.bound_divisors, position),
        )
        for hit in range(hit_count):
            query = hits.queries[hit]
            if candidates.sizes[query] != OVERFLOWED:
                lower, keys = _compute_bounds(
                    filter_spec, rows, queries, position, query, load_vector(hits.estimates, hit * LANES)
                )
                store_vector(hits.products, 0, lower * inverse_divisors)
                store_vector(hits.products, LANES, multiply_add(keys, inverse_divisors, filter_spec.zero_threshold))
                _add_strip_candidates(
                    candidates, query, position, hits.masks[hit] & valid_mask, hits.products, bound_count
                )
    for query in range(query_count):
        if candidates.sizes[query] != OVERFLOWED:
            update_limit(candidates, query, bound_count, LIMIT_FACTOR)
            prune_candidates(candidates, query)


@kernel
def filter_candidates(
    filter_spec: FilterSpec,
    rows: QuantizedRows,
    row_count: int,
    queries: QuantizedRows,
    query_count: int,
    bound_count: int,
    capacity: int,
    stride: int,
) -> CandidateLists:
    """Collect the candidates of a block of queries from the quantized rows.

    Parameters
    ----------
    filter_spec : FilterSpec
        Filter parameters.
    rows, row_count
        Quantized points, and their number without padding.
    queries, query_count
        Quantized queries, and their number without padding.
    bound_count : int
        Rank of the key that sets each limit: k, plus 1 for leave-one-out search.
    capacity : int
        Maximum number of candidates per query.
    stride : int
        Step between visited strips, coprime with their number. It makes limits decrease quickly even on sorted rows.

    Returns
    -------
    CandidateLists
        Candidates and final limit of each query.
    """
    slot_count = len(queries.scales)
    candidates = CandidateLists(
        limits=np.empty(slot_count, np.float32),
        best_bounds=np.empty((query_count, (bound_count + LANES - 1) // LANES * LANES), np.float32),
        pending_counts=np.zeros(query_count, np.int64),
        pending_bounds=np.empty((query_count, PENDING_CAPACITY), np.float32),
        sizes=np.empty(slot_count, np.int64),
        positions=np.empty((query_count, capacity), np.int32),
        bounds=np.empty((query_count, capacity), np.float32),
    )
    hits = _StripHits(
        queries=np.empty(slot_count, np.int64),
        masks=np.empty(slot_count, np.int64),
        estimates=np.empty((slot_count, LANES), np.float32),
        products=np.empty((QUERY_GROUP_SIZE, LANES), np.float32),
    )
    _scan_strips(filter_spec, rows, row_count, queries, bound_count, stride, candidates, hits)
    return candidates


class BoundScale(NamedTuple):
    """Conversion from a filter bound to a distance: `distance = factor × (bound / unit)^exponent`."""

    factor: float
    unit: float
    exponent: float


@inline_kernel
def _compute_exact_distance(
    distance_spec: DistanceSpec, filter_spec: FilterSpec, query: Float64Array, row: Float64Array
) -> float:
    """Return the float64 distance between a query and a row."""
    if filter_spec.is_jaccard:
        return compute_set_distance(query, row, filter_spec.has_codes)
    if filter_spec.bit_width != BINARY:
        return finalize_distance(distance_spec, sum_squared_differences(query, row, distance_spec.weights), query, row)
    mismatch_count = 0
    for j in range(len(query)):
        mismatch_count += query[j] != row[j]
    return to_distance(distance_spec, float(mismatch_count))


@inline_kernel
def _convert_to_bound(units: BoundScale, filter_spec: FilterSpec, distance: float) -> float:
    """Return the filter bound above which a row is neither within `distance` nor tied with it."""
    unscaled_distance = distance / units.factor
    return float(
        (unscaled_distance if units.exponent == 1 else unscaled_distance ** (1 / units.exponent))
        * units.unit
        * LIMIT_FACTOR
        + filter_spec.zero_threshold
    )


@kernel
def rerank_exact(
    distance_spec: DistanceSpec,
    filter_spec: FilterSpec,
    units: BoundScale,
    scaling_spec: ScalingSpec,
    counts: Int64Array,
    divisors: Float64Array,
    queries: Float64Array,
    excluded_points: Int64Array,
    k: int,
    candidates: CandidateLists,
) -> tuple[Neighbors, BoolArray]:
    """Select the nearest neighbours among the candidates by exact float64 distance.

    Candidates are evaluated in order of lower bound while that bound is within the current k-th distance. A list
    contains every row within its limit, so a query is resolved if the tie with its k-th row ends within the limit.

    Parameters
    ----------
    distance_spec : DistanceSpec
        Distance to compute.
    filter_spec, units
        Parameters of the filter pass, and the scale of its bounds.
    scaling_spec, counts, divisors
        Indexed points. See `Index`.
    queries, excluded_points, k
        See `Index.find_nearest`.
    candidates : CandidateLists
        Result of `filter_candidates`.

    Returns
    -------
    tuple[Neighbors, BoolArray]
        Neighbour lists, and a mask of the resolved queries, of shape (n_queries,). Unresolved queries have empty lists.
    """
    query_count, capacity, entry_capacity, entry_count = len(queries), candidates.positions.shape[1], 0, 0
    for query in range(query_count):
        entry_capacity += max(candidates.sizes[query], 0)
    starts, ends, is_resolved = (
        np.empty(query_count, np.int64),
        np.empty(query_count, np.int64),
        np.empty(query_count, np.bool_),
    )
    neighbors = Neighbors(
        starts, ends, np.empty(entry_capacity, np.int64), np.empty(entry_capacity, np.int64), np.empty(entry_capacity)
    )
    row, heap = np.empty(queries.shape[1]), np.empty(min(k, len(counts) + 1))
    ranked, rank_counts = np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    for query in range(query_count):
        excluded_point, size, end, threshold = (
            excluded_points[query] if len(excluded_points) else -1,
            candidates.sizes[query],
            entry_count,
            np.inf,
        )
        positions, bounds = candidates.positions[query], candidates.bounds[query]
        if size != OVERFLOWED:
            rank_candidates(candidates, query, ranked, rank_counts)
        for heap_index in range(len(heap)):
            heap[heap_index] = np.inf
        for i in range(-_PREFETCH_DISTANCE, size):
            if i + _PREFETCH_DISTANCE < size and bounds[ranked[i + _PREFETCH_DISTANCE]] <= threshold:
                prefetch_point(scaling_spec, positions[ranked[i + _PREFETCH_DISTANCE]])
            if i < 0 or bounds[ranked[i]] > threshold:
                continue
            point = positions[ranked[i]]
            if point == excluded_point and counts[point] == 1:
                continue
            compute_coordinates(scaling_spec, point, row)
            distance = _compute_exact_distance(distance_spec, filter_spec, queries[query], row)
            distance = min(distance / divisors[point], MAX_DISTANCE) if len(divisors) else distance
            neighbors.points[end], neighbors.distances[end] = point, distance
            end += distance <= heap[0] * (1 + TIE_TOLERANCE)
            if distance < heap[0]:
                replace_heap_root(heap, distance)
                threshold = _convert_to_bound(units, filter_spec, heap[0])
        is_resolved[query] = size != OVERFLOWED and (
            filter_spec.residual_weight == 1 or threshold <= candidates.limits[query]
        )
        starts[query] = entry_count
        entry_count = ends[query] = (
            truncate_to_nearest(neighbors, entry_count, end, counts, excluded_point, k)
            if is_resolved[query]
            else entry_count
        )
    return Neighbors(
        starts, ends, neighbors.points[:entry_count], neighbors.counts[:entry_count], neighbors.distances[:entry_count]
    ), is_resolved


class IndexedPoints(NamedTuple):
    """The distance and points of an index. See `Index` for the fields."""

    distance_spec: DistanceSpec
    rows: LazyCoordinates
    counts: Int64Array
    divisors: Float64Array


def choose_bit_width(points: IndexedPoints) -> int | None:
    """Choose the coarsest quantization that supports the points and their distance.

    Parameters
    ----------
    points : IndexedPoints
        Distance and points to index.

    Returns
    -------
    int | None
        INT8, INT16 or BINARY, or None if the scan does not apply.
    """
    distance_spec, rows, divisors = points.distance_spec, points.rows, points.divisors
    if len(rows) < MIN_ROWS or rows.width > MAX_COLUMNS or (len(divisors) and divisors.max() > 1e6 * divisors.min()):
        return None
    if isinstance(distance_spec, FunctionDistanceSpec):
        return BINARY if _is_jaccard(distance_spec) else None
    if (
        len(rows) * rows.width < MIN_ELEMENTS
        or not 0 <= distance_spec.kind < len(REDUCTION_TRAITS)
        or distance_spec.root not in (1, 2)
    ):
        return None
    if not rows.width == len(distance_spec.weights) == len(distance_spec.costs):
        raise ValueError(
            f"rows has {rows.width} columns; expected {len(distance_spec.weights)} to match distance_spec."
        )
    traits = REDUCTION_TRAITS[distance_spec.kind]
    if traits.is_euclidean and distance_spec.numeric_count == rows.width >= MIN_WIDE_COLUMNS:
        return INT8 if HAS_INT8_DOT_PRODUCT else INT16
    is_mismatch_count = distance_spec.numeric_count == 0 and not traits.is_mean and not traits.is_maximum
    if (
        is_mismatch_count
        and rows.width >= _MIN_BINARY_COLUMNS
        and (distance_spec.costs == 1).all()
        and distance_spec.floor == 0
    ):
        sample = rows.sample_points(_SAMPLE_SIZE)
        reference_values, alternatives = _infer_binary_values(sample)
        return BINARY if ((sample != reference_values) & (sample != alternatives)).sum() <= len(sample) / 2 else None
    return None


def _infer_binary_values(sample: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return each column's median and its largest other value. A constant column gets 1 if it is 0, and otherwise 0."""
    reference_values = np.sort(sample, axis=0)[len(sample) // 2]
    alternatives = np.where(sample != reference_values, sample, -np.inf).max(axis=0)
    return reference_values, np.where(alternatives == -np.inf, reference_values == 0, alternatives)


def _is_jaccard(distance_spec: DistanceSpec) -> bool:
    """Return whether `distance_spec` is either form of the Jaccard distance."""
    return distance_spec is JACCARD or distance_spec is CODED_JACCARD


def estimate_center_and_unit(points: IndexedPoints) -> tuple[Float64Array, float]:
    """Estimate the location and scale of numeric points from the medians of a sample, which outliers do not affect.

    Parameters
    ----------
    points : IndexedPoints
        Distance and points to index.

    Returns
    -------
    tuple[Float64Array, float]
        Center, of shape (n_columns,), and the factor that brings a typical weighted deviation from it near 1.
    """
    sample = points.rows.sample_points(_SAMPLE_SIZE)
    center = np.sort(sample, axis=0)[len(sample) // 2]
    with np.errstate(over="ignore"):
        typical_deviation = float(np.median(np.abs((sample - center) * points.distance_spec.weights).max(axis=1)))
    return center, 1 / typical_deviation if 1e-250 < typical_deviation < 1e250 else 1.0


def _fit_quantizer(points: IndexedPoints, bit_width: int) -> tuple[QuantizerSpec, float]:
    """Return a quantizer and the common factor that it applies to differences."""
    width = points.rows.width
    if _is_jaccard(points.distance_spec):
        alternatives = np.ones(width) if points.distance_spec is CODED_JACCARD else _EMPTY
        return QuantizerSpec(BINARY, np.zeros(width), multipliers=_EMPTY, alternatives=alternatives), 1.0
    if bit_width == BINARY:
        reference_values, alternatives = _infer_binary_values(points.rows.sample_points(_SAMPLE_SIZE))
        return QuantizerSpec(BINARY, reference_values, multipliers=_EMPTY, alternatives=alternatives), 1.0
    center, unit = estimate_center_and_unit(points)
    with np.errstate(over="ignore"):
        return QuantizerSpec(bit_width, center, points.distance_spec.weights * unit, alternatives=_EMPTY), unit


def choose_stride(count: int) -> int:
    """Return a step that visits each of `count` items once, in golden-ratio order."""
    return next(stride for stride in range(int(0.618 * count), count + 1) if gcd(stride, count) == 1)


def split_into_blocks(query_indices: Int64Array, max_size: int, multiple: int = 1) -> list[Int64Array]:
    """Split queries into the fewest blocks of near-equal size.

    Parameters
    ----------
    query_indices : Int64Array
        Non-empty indices, of shape (n_queries,).
    max_size : int
        Maximum block size.
    multiple : int
        The block size is rounded up to a multiple of this, unless that exceeds `max_size`.

    Returns
    -------
    list[Int64Array]
        Consecutive slices of `query_indices`.
    """
    block_count = -(-len(query_indices) // max_size)
    size = min(-(-len(query_indices) // (block_count * multiple)) * multiple, max_size)
    return [query_indices[start : start + size] for start in range(0, len(query_indices), size)]


def _rerank_candidates(
    points: IndexedPoints,
    filter_spec: FilterSpec,
    units: BoundScale,
    queries: Float64Array,
    excluded_points: Int64Array,
    k: int,
    candidates: CandidateLists,
) -> tuple[Neighbors, BoolArray]:
    """Call `rerank_exact` on `points`, and return the lists of the resolved queries and their mask."""
    distance_spec, rows, counts, divisors = points
    kernel_spec = DistanceSpec(*distance_spec)  # kernels do not accept a FunctionDistanceSpec
    neighbors, is_resolved = rerank_exact(
        kernel_spec, filter_spec, units, rows.scaling_spec, counts, divisors, queries, excluded_points, k, candidates
    )
    return neighbors._replace(starts=neighbors.starts[is_resolved], ends=neighbors.ends[is_resolved]), is_resolved


def rerank_listed_points(
    points: IndexedPoints,
    queries: Float64Array,
    excluded_points: Int64Array,
    k: int,
    sizes: Int64Array,
    positions: NDArray[np.int32],
) -> Neighbors:
    """Select the nearest neighbours by exact Euclidean distance, from complete candidate lists without bounds.

    Parameters
    ----------
    points : IndexedPoints
        Euclidean distance and indexed points.
    queries, excluded_points, k
        See `Index.find_nearest`.
    sizes, positions
        Query i has the candidate points `positions[i, :sizes[i]]`.

    Returns
    -------
    Neighbors
        Neighbour lists, including ties with the k-th row.
    """
    padded_positions, unused = np.pad(positions, ((0, 0), (0, LANES))), np.empty((0, 0), np.float32)
    candidates = CandidateLists(
        limits=np.full(len(sizes), np.inf, np.float32),
        best_bounds=unused,
        pending_counts=np.empty(0, np.int64),
        pending_bounds=unused,
        sizes=sizes,
        positions=np.ascontiguousarray(padded_positions),
        bounds=np.zeros(padded_positions.shape, np.float32),
    )
    filter_spec = FilterSpec(INT16, False, False, np.empty(0, np.float32), zero_threshold=0.0, residual_weight=1.0)
    units = BoundScale(1.0, 1.0, 1.0)
    return _rerank_candidates(points, filter_spec, units, queries, excluded_points, k, candidates)[0]


class BlockResult(NamedTuple):
    """Outcome of one quantized scan.

    Attributes
    ----------
    neighbors : Neighbors
        Neighbour lists of the resolved queries only.
    is_resolved, is_overflowed : BoolArray
        Masks of shape (n_queries,). A query in neither had a limit below its exact k-th distance.
    wasted_work : float
        Exact evaluations beyond the number at which a more precise filter breaks even. It may be negative.
    """

    neighbors: Neighbors
    is_resolved: BoolArray
    is_overflowed: BoolArray
    wasted_work: float

    @property
    def needs_wider_limit(self) -> bool:
        """Whether more than a few queries had a limit that was too low."""
        return bool((~self.is_resolved & ~self.is_overflowed).sum() > max(2, len(self.is_resolved) / 16))


class QuantizedScan:
    """Quantized rows, and their search at one precision.

    Parameters
    ----------
    points : IndexedPoints
        Distance and points to index.
    bit_width : int
        INT8, INT16 or BINARY.
    """

    def __init__(self, points: IndexedPoints, bit_width: int) -> None:
        distance_spec, rows = points.distance_spec, points.rows
        self._points, self.bit_width, self.is_jaccard = points, bit_width, _is_jaccard(distance_spec)
        self._quantizer, unit = _fit_quantizer(points, bit_width)
        self._quantized_rows = self._quantize_rows(rows, are_queries=False)
        min_divisor = float(points.divisors.min()) if len(points.divisors) else 1.0
        self._units = BoundScale(
            distance_spec.factor / min_divisor, unit, (1 if bit_width == BINARY else 2) / distance_spec.root
        )
        bound_divisors = np.ones(len(self._quantized_rows.scales), np.float32)
        bound_divisors[: len(points.divisors)] = (points.divisors / min_divisor) ** (1 / self._units.exponent)
        self._filter_spec = FilterSpec(
            bit_width,
            self.is_jaccard,
            distance_spec is CODED_JACCARD,
            bound_divisors,
            zero_threshold=sqrt(distance_spec.floor) * unit,
            residual_weight=1.0 if bit_width == BINARY else min(1.0, _RESIDUAL_WEIGHT_SCALE / sqrt(rows.width)),
        )
        self._stride = choose_stride(len(self._quantized_rows.strips))
        cached_query_count = (
            _BLOCK_BYTES // (4 * self._quantized_rows.strips.shape[1]) // QUERY_GROUP_SIZE * QUERY_GROUP_SIZE
        )
        self.block_size = int(np.clip(cached_query_count, *_BLOCK_QUERIES))
        """Number of queries per block."""

    def _quantize_rows(self, rows: LazyCoordinates, *, are_queries: bool) -> QuantizedRows:
        """Quantize points or queries, with residuals in the unit of the filter's bounds."""
        lane_count = QUERY_GROUP_SIZE if are_queries else LANES
        quantized = quantize_rows(self._quantizer, rows, lane_count, are_queries=are_queries)
        if self.is_jaccard:
            quantized.residuals[:] /= np.maximum(quantized.squared_norms, 1)
        return quantized

    def widen_limit(self) -> None:
        """Double the residual weight of later searches, up to the full error bound."""
        residual_weight = min(1.0, 2 * self._filter_spec.residual_weight)
        self._filter_spec = self._filter_spec._replace(residual_weight=residual_weight)

    def search_block(
        self,
        queries: Float64Array,
        excluded_points: Int64Array,
        k: int,
        *,
        full_bound: bool = False,
        full_capacity: bool = False,
    ) -> BlockResult:
        """Search one block of queries, possibly leaving some unresolved.

        Parameters
        ----------
        queries, excluded_points, k
            See `Index.find_nearest`.
        full_bound : bool
            Whether to use the full error bound, so that no limit is too low. BINARY always uses it.
        full_capacity : bool
            Whether each list can hold every point, so that none overflows.

        Returns
        -------
        BlockResult
            Neighbour lists and the status of each query.
        """
        row_count = len(self._points.rows)
        bound_count = min(k + (len(excluded_points) > 0), row_count + 1)
        capacity = 2 * (row_count + 2 * LANES)
        if not full_capacity:
            extra_capacity = _MAX_EXTRA_CAPACITY if self.bit_width == BINARY else row_count // _ROWS_PER_CANDIDATE
            extra_capacity = min(max(extra_capacity, _MIN_EXTRA_CAPACITY), _MAX_EXTRA_CAPACITY)
            capacity = min(capacity, 4 * bound_count + extra_capacity)
        filter_spec = self._filter_spec._replace(residual_weight=1.0) if full_bound else self._filter_spec
        candidates = filter_candidates(
            filter_spec,
            self._quantized_rows,
            row_count,
            self._quantize_rows(LazyCoordinates.from_values(queries), are_queries=True),
            len(queries),
            bound_count,
            capacity,
            self._stride,
        )
        neighbors, is_resolved = _rerank_candidates(
            self._points, filter_spec, self._units, queries, excluded_points, k, candidates
        )
        sizes = candidates.sizes[: len(queries)]
        wasted_work = self._estimate_wasted_work(sizes, len(neighbors.points), bound_count)
        return BlockResult(neighbors, is_resolved, sizes == OVERFLOWED, wasted_work)

    def _estimate_wasted_work(self, sizes: Int64Array, entry_count: int, bound_count: int) -> float:
        """Compute `BlockResult.wasted_work` from the candidate counts `sizes` and the number of result entries."""
        rows, overflow_count = self._points.rows, int((sizes == OVERFLOWED).sum())
        required_work = 2 * max(entry_count, bound_count * len(sizes))
        # The fixed cost of evaluating a row is about that of 120 columns.
        tolerated_work = len(sizes) * len(rows) * _BREAK_EVEN_FRACTION[self.bit_width] * rows.width / (rows.width + 120)
        overflow_work = overflow_count * len(rows) if 4 * overflow_count > len(sizes) else 0
        return float(sizes.sum() + overflow_work - required_work - tolerated_work)
