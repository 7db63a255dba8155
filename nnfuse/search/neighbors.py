"""Neighbour lists in a CSR-like layout, the definition of a tie, and operations on the lists."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnfuse.array_types import Float64Array, Int64Array
from nnfuse.jit import compact_kernel, inline_kernel

TIE_TOLERANCE = 1e-9
"""Maximum relative difference between two tied values."""


class Neighbors(NamedTuple):
    """Neighbour lists of a batch of queries, sorted by distance and including every tie with the k-th row.

    Attributes
    ----------
    starts, ends : Int64Array
        Query i has the entries `starts[i]:ends[i]`. Each has shape (n_queries,).
    points : Int64Array
        Index of each entry's point (a unique training row), of shape (n_entries,).
    counts : Int64Array
        Number of training rows that each entry represents, of shape (n_entries,).
    distances : Float64Array
        Distance from the query to each entry, of shape (n_entries,).
    """

    starts: Int64Array
    ends: Int64Array
    points: Int64Array
    counts: Int64Array
    distances: Float64Array


@inline_kernel
def find_tie_end(distances: Float64Array, position: int, end: int) -> int:
    """Find the end of the run of entries tied with one entry.

    Parameters
    ----------
    distances : Float64Array
        Distances, sorted in ascending order within `position:end`.
    position : int
        Index of the reference entry.
    end : int
        Exclusive upper bound of the search.

    Returns
    -------
    int
        Index after the last tied entry.
    """
    limit = distances[position] * (1 + TIE_TOLERANCE)
    position += 1
    while position < end and distances[position] <= limit:
        position += 1
    return position


@inline_kernel
def sort_by_key(keys: Float64Array, items: Int64Array, start: int, end: int) -> None:
    """Sort a range of two arrays in place by Shell sort, which suits short lists and long lists of ties.

    Parameters
    ----------
    keys : Float64Array
        Sort keys, of shape (n_entries,).
    items : Int64Array
        Values permuted together with `keys`, of shape (n_entries,).
    start, end : int
        Half-open range to sort.
    """
    sorted_end = start + 1
    while sorted_end < end and keys[sorted_end - 1] <= keys[sorted_end]:
        sorted_end += 1
    stride = end - start if sorted_end < end else 1
    while stride > 1:
        stride = 1 if stride < 48 else stride // 3 | 1
        for i in range(start + stride, end):
            key, item = keys[i], items[i]
            position = i
            while position - stride >= start and keys[position - stride] > key:
                keys[position], items[position] = keys[position - stride], items[position - stride]
                position -= stride
            keys[position], items[position] = key, item


@inline_kernel
def truncate_to_nearest(
    neighbors: Neighbors, start: int, end: int, counts: Int64Array, excluded_point: int, k: int
) -> int:
    """Sort one query's entries in place, fill their counts, and find the end of the tie with the k-th row.

    Parameters
    ----------
    neighbors : Neighbors
        Lists whose `points` and `distances` are filled in `start:end`.
    start, end : int
        Half-open range of the query's entries.
    counts : Int64Array
        Multiplicity of each point, of shape (n_points,).
    excluded_point : int
        Point whose count is reduced by one, or -1.
    k : int
        Number of nearest rows.

    Returns
    -------
    int
        New end of the query's range.
    """
    sort_by_key(neighbors.distances, neighbors.points, start, end)
    row_count, entry = 0, start
    while entry < end:
        neighbors.counts[entry] = counts[neighbors.points[entry]] - (neighbors.points[entry] == excluded_point)
        if row_count < k <= row_count + neighbors.counts[entry]:
            end = find_tie_end(neighbors.distances, entry, end)
        row_count += neighbors.counts[entry]
        entry += 1
    return end


@compact_kernel
def order_ties(neighbors: Neighbors) -> None:
    """Sort tied entries by point index, because the search order of ties depends on how queries were batched.

    Parameters
    ----------
    neighbors : Neighbors
        Lists whose `points` and `counts` are reordered in place.
    """
    keys = np.empty(len(neighbors.points))
    for query in range(len(neighbors.starts)):
        start = neighbors.starts[query]
        while start < neighbors.ends[query]:
            end = find_tie_end(neighbors.distances, start, neighbors.ends[query])
            if end > start + 1:
                for entry in range(start, end):
                    keys[entry] = neighbors.points[entry]
                sort_by_key(keys, neighbors.counts, start, end)
                for entry in range(start, end):
                    neighbors.points[entry] = int(keys[entry])
            start = end


@inline_kernel
def replace_heap_root(heap: NDArray[Any], value: float) -> None:
    """Replace the maximum of a max-heap, and restore the heap order.

    Parameters
    ----------
    heap : NDArray[Any]
        The k smallest values so far, of shape (k,). Initialize it to infinity.
    value : float
        New value, less than `heap[0]`.
    """
    parent, last = 0, len(heap) - 1
    while 2 * parent < last:
        child = 2 * parent + 1
        child += heap[min(child + 1, last)] > heap[child]
        if heap[child] <= value:
            break
        heap[parent], parent = heap[child], child
    heap[parent] = value


def concatenate_ranges(starts: Int64Array, ends: Int64Array) -> Int64Array:
    """Concatenate `range(start, end)` for every pair of bounds.

    Parameters
    ----------
    starts, ends : Int64Array
        Bounds of the half-open ranges, each of shape (n_ranges,).

    Returns
    -------
    Int64Array
        Indices, of shape (sum(ends - starts),).
    """
    sizes = ends - starts
    indices: Int64Array = np.arange(sizes.sum()) + np.repeat(ends - sizes.cumsum(), sizes)
    return indices


def concatenate_neighbors(blocks: list[Neighbors]) -> Neighbors:
    """Concatenate the neighbour lists of consecutive query blocks.

    Parameters
    ----------
    blocks : list[Neighbors]
        At least one set of lists.

    Returns
    -------
    Neighbors
        Lists of all the queries, in block order.
    """
    shifted_blocks, entry_count = [], 0
    for block in blocks:
        shifted_blocks.append(block._replace(starts=block.starts + entry_count, ends=block.ends + entry_count))
        entry_count += len(block.points)
    return Neighbors._make(np.concatenate(field) for field in zip(*shifted_blocks, strict=True))


def replace_query_results(neighbors: Neighbors, queries: Int64Array, replacements: Neighbors) -> Neighbors:
    """Replace the neighbour lists of selected queries.

    Parameters
    ----------
    neighbors : Neighbors
        Original lists, which are not modified.
    queries : Int64Array
        Indices of the queries to replace, of shape (n_replaced,).
    replacements : Neighbors
        New lists, one for each element of `queries`.

    Returns
    -------
    Neighbors
        Updated lists. The replaced entries remain in the arrays, unreferenced.
    """
    combined, query_count = concatenate_neighbors([neighbors, replacements]), len(neighbors.starts)
    combined.starts[queries], combined.ends[queries] = combined.starts[query_count:], combined.ends[query_count:]
    return combined._replace(starts=combined.starts[:query_count], ends=combined.ends[:query_count])
