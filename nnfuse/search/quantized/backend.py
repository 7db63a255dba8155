"""Search backend for wide rows, which routes each query to the cheapest filter that prunes it.

A query that the quantized filter cannot prune falls back on the float32 filter for that call only. The precision of
later calls changes only if the indexed points themselves, used as queries, show that quantization is too coarse.
"""

import threading
from collections.abc import Generator, Iterator

import numpy as np

from nnfuse.array_types import Float64Array, Int64Array
from nnfuse.jit.simd import BINARY, INT8, INT16
from nnfuse.search.neighbors import Neighbors
from nnfuse.search.point_storage import merge_duplicates
from nnfuse.search.quantized.float32_filter import Float32Filter
from nnfuse.search.quantized.scan import IndexedPoints, QuantizedScan, rerank_listed_points, split_into_blocks
from nnfuse.utils.parallel import get_available_cores, use_cores

FLOAT32 = 32
"""Bit width of a backend that uses only the float32 filter."""
_MAX_UNQUANTIZED_QUERIES, _MAX_UNQUANTIZED_CALLS = 32, 4
"""Size and number of the first calls that skip quantization, which costs about as much as 60 float32 queries."""
_MAX_WASTED_PASSES = {INT8: 4, INT16: 4, BINARY: 16}
"""Cost of switching to the next more precise filter, in exact evaluations of every row."""
_PROBE_QUERY_COUNT = 48
_MAX_BLOCK_PAIRS = 2_000_000
"""Maximum number of query-point pairs in a block whose lists can hold every point."""

PartialResult = tuple[Int64Array, Neighbors]
"""Indices of some queries of a call, and their neighbour lists."""


class ScanBackend:
    """Exact search by a linear scan. It may be queried from several threads.

    Parameters
    ----------
    points : IndexedPoints
        Distance and points to index.
    bit_width : int
        Initial precision: INT8, INT16 or BINARY.

    Attributes
    ----------
    bit_width
        Current precision. INT8 may become INT16, and INT16 may become FLOAT32.
    needs_tree
        Whether the binary filter prunes so little that the caller should switch to a tree.
    """

    def __init__(self, points: IndexedPoints, bit_width: int) -> None:
        self._points, self.bit_width, self.needs_tree = points, bit_width, False
        self._scan = QuantizedScan(points, bit_width) if bit_width == BINARY else None
        self._lock, self._core_count = threading.Lock(), get_available_cores()
        self._unquantized_call_count, self._wasted_work = 0, 0.0
        self._calibrated_k_values: set[int] = set()

    def iter_neighbors(self, queries: Float64Array, excluded_points: Int64Array, k: int) -> Iterator[PartialResult]:
        """Search a batch of queries in parts of bounded size, so that the caller can stop at a memory limit.

        Parameters
        ----------
        queries, excluded_points, k
            See `Index.find_nearest`.

        Yields
        ------
        PartialResult
            Each query occurs in exactly one result.
        """
        unresolved, remaining = [], np.arange(len(queries))
        while len(remaining) and (scan := self._get_scan(len(queries))):
            block = split_into_blocks(remaining, scan.block_size)[0]
            remaining = remaining[len(block) :]
            unresolved.append((yield from self._scan_block(scan, queries, excluded_points, k, block)))
        remaining = np.concatenate([*unresolved, remaining])
        if len(remaining):
            yield from self._search_unique_queries(queries, excluded_points, k, remaining)

    def _get_scan(self, query_count: int) -> QuantizedScan | None:
        """Return the quantized rows, building them once that is amortized, or None to use the float32 filter."""
        with self._lock:
            if self._scan is None and self.bit_width != FLOAT32:
                self._unquantized_call_count += 1
                if query_count > _MAX_UNQUANTIZED_QUERIES or self._unquantized_call_count > _MAX_UNQUANTIZED_CALLS:
                    with use_cores(self._core_count):  # the threads of the other batches are waiting for the lock
                        self._scan = QuantizedScan(self._points, self.bit_width)
            return self._scan

    def _scan_block(
        self, scan: QuantizedScan, queries: Float64Array, excluded_points: Int64Array, k: int, block: Int64Array
    ) -> Generator[PartialResult, None, Int64Array]:
        """Yield the lists that `scan` finds for the queries `block`, and return the queries that overflowed."""
        result = scan.search_block(queries[block], _select_excluded(excluded_points, block), k)
        self._wasted_work = max(0.0, self._wasted_work + result.wasted_work)  # a lost update only delays calibration
        if result.needs_wider_limit or self._wasted_work > _MAX_WASTED_PASSES[scan.bit_width] * len(self._points.rows):
            self._calibrate_scan(scan, k)
        yield block[result.is_resolved], result.neighbors
        overflowed, retried = block[result.is_overflowed], block[~result.is_resolved & ~result.is_overflowed]
        if not len(retried):
            return overflowed
        result = scan.search_block(queries[retried], _select_excluded(excluded_points, retried), k, full_bound=True)
        yield retried[result.is_resolved], result.neighbors
        return np.concatenate([overflowed, retried[result.is_overflowed]])

    def _calibrate_scan(self, scan: QuantizedScan, k: int) -> None:
        """Search for a sample of the indexed points, and increase the precision or the limit if they need it."""
        with self._lock:
            self._wasted_work = 0.0
            if scan is not self._scan or k in self._calibrated_k_values or scan.is_jaccard:
                return
            probes = self._points.rows.sample_points(_PROBE_QUERY_COUNT)
            result = scan.search_block(probes, np.empty(0, np.int64), k + 1)
            if result.needs_wider_limit:
                scan.widen_limit()
            elif result.wasted_work > 0 and scan.bit_width != BINARY:
                self.bit_width, self._scan = INT16 if scan.bit_width == INT8 else FLOAT32, None
                self._calibrated_k_values.clear()
            else:
                self.needs_tree |= result.wasted_work > 0
                self._calibrated_k_values.add(k)

    def _search_unique_queries(
        self, queries: Float64Array, excluded_points: Int64Array, k: int, query_indices: Int64Array
    ) -> Iterator[PartialResult]:
        """Search without a capacity limit, once for equal queries, such as zero vectors that tie with every point."""
        tags = excluded_points[query_indices] if len(excluded_points) else np.zeros(len(query_indices), np.int64)
        unique = merge_duplicates(queries[query_indices] + 0.0, tags)  # the addition turns -0.0 into 0.0
        representatives = query_indices[unique.first_rows][unique.inverse]
        duplicates_by_query: dict[int, list[int]] = {}
        for position in np.flatnonzero(representatives != query_indices):
            duplicates_by_query.setdefault(representatives[position], []).append(query_indices[position])
        for block, neighbors in self._search_unbounded(queries, excluded_points, k, query_indices[unique.first_rows]):
            yield block, neighbors
            for list_index, query in enumerate(block):
                for duplicate in duplicates_by_query.get(query, ()):
                    yield np.array([duplicate]), _select_list(neighbors, list_index)

    def _search_unbounded(
        self, queries: Float64Array, excluded_points: Int64Array, k: int, query_indices: Int64Array
    ) -> Iterator[PartialResult]:
        """Search the selected queries with a filter that resolves all of them."""
        if self._scan and self.bit_width == BINARY:
            for block in split_into_blocks(query_indices, max(1, _MAX_BLOCK_PAIRS // len(self._points.rows))):
                excluded = _select_excluded(excluded_points, block)
                yield block, self._scan.search_block(queries[block], excluded, k, full_capacity=True).neighbors
            return
        float32_filter = Float32Filter(self._points, queries, excluded_points, k)
        for block, sizes, positions in float32_filter.iter_candidates(query_indices):
            excluded = _select_excluded(excluded_points, block)
            yield block, rerank_listed_points(self._points, queries[block], excluded, k, sizes, positions)


def _select_list(neighbors: Neighbors, query: int) -> Neighbors:
    """Return a view of the neighbour list of one query."""
    start, end = neighbors.starts[query], neighbors.ends[query]
    points, counts, distances = neighbors.points[start:end], neighbors.counts[start:end], neighbors.distances[start:end]
    return Neighbors(np.array([0]), np.array([end - start]), points, counts, distances)


def _select_excluded(excluded_points: Int64Array, query_indices: Int64Array) -> Int64Array:
    """Return the excluded points of the selected queries, or an empty array if `excluded_points` is empty."""
    return excluded_points[query_indices] if len(excluded_points) else excluded_points
