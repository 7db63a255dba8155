"""Index wrappers that handle large ties without listing every tied point, and an index over a subset of points.

Points that are identical under the metric are merged by tag.

If a nominal column has mostly unique codes, a query matches a few rows and is equidistant from all others, so listing
ties takes O(rows²) time. Masking the rare codes of a row gives its pattern, and rows with equal pattern and tag are
merged. The distance to a row equals the distance to its pattern, unless the row has a rare code in common with the
query. Those rows are found through posting lists, evaluated exactly and subtracted from their pattern's count. They can
only be nearer than their pattern, so the nearest patterns contain all other neighbours.
"""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

import numpy as np

from nnfuse.array_types import BoolArray, Float64Array, Int64Array
from nnfuse.jit import kernel
from nnfuse.search import index as index_module
from nnfuse.search.brute_force import compute_listed_distances
from nnfuse.search.distance import (
    CODED_JACCARD,
    JACCARD,
    MAX_DISTANCE,
    MIN_JACCARD_CODE,
    REDUCTION_TRAITS,
    DistanceSpec,
    FunctionDistanceSpec,
)
from nnfuse.search.index import EMPTY_INDICES, Index, TooManyNeighborsError
from nnfuse.search.neighbors import Neighbors, concatenate_ranges, replace_query_results, truncate_to_nearest
from nnfuse.search.point_storage import hash_rows, merge_duplicates

MIN_AGGREGATION_POINTS = 1024
"""Minimum index size for tie aggregation. Smaller ties are cheap to list."""
_MAX_SAMPLE_SIZE, _MAX_CHANCE_DUPLICATES = 256, 4
"""Size of the sample that detects large ties, and the number of identical sampled points attributable to chance."""
_RARITY_DIVISOR, _MIN_POSTING_LIMIT, _MAX_POSTING_LIMIT = 256, 16, 256
"""A code is rare if it occurs in at most n_points / _RARITY_DIVISOR points, clamped to the two limits."""
_MATCH_ALLOWANCE = 64
"""Number of matching points per query that is always cheap to evaluate."""
_MASKED_CODE = -(2.0**24)
"""Replacement for a rare code. It differs from every valid code and is exact in float32."""
MIN_CLUSTER_SIZE = 256
"""Number of identical points from which searching them is faster than listing them."""


class _PostingLists(NamedTuple):
    """Inverted index of one column's rare keys: parallel arrays of keys and point indices, sorted by key."""

    keys: Float64Array
    points: Int64Array


def aggregate_ties(index: Index, tags: Int64Array) -> "Index | TieAggregatingIndex | _MergedIndex":
    """Wrap an index so that large ties are counted instead of listed, if a sample shows that they can occur.

    An entry of the wrapper may represent any tied points with the same tag, so callers may rely only on each entry's
    tag, count and distance.

    Parameters
    ----------
    index : Index
        Index to wrap.
    tags : Int64Array
        Integer key of each point, such as its class label, of shape (n_points,).

    Returns
    -------
    Index | TieAggregatingIndex | _MergedIndex
        An aggregating wrapper, or `index` itself if no large ties are expected.
    """
    distance_spec, coordinates = index.distance_spec, index.lazy_coordinates
    if len(coordinates) < MIN_AGGREGATION_POINTS:
        return index
    sample = coordinates.sample_points(min(_MAX_SAMPLE_SIZE, len(coordinates) // _MIN_POSTING_LIMIT))
    if distance_spec is CODED_JACCARD:
        return TieAggregatingIndex(index, tags, np.flatnonzero(sample[0] >= MIN_JACCARD_CODE))
    if not isinstance(distance_spec, FunctionDistanceSpec) and distance_spec.numeric_count < coordinates.width:
        if REDUCTION_TRAITS[distance_spec.kind].is_maximum and _is_dominated_by_mismatch(index):
            return _ChebyshevTieIndex(index, tags)
        sorted_keys = np.sort(sample[:, distance_spec.numeric_count :], axis=0)
        is_increasing = sorted_keys[1:] > sorted_keys[:-1]
        is_mostly_unique = (is_increasing[1:] & is_increasing[:-1]).mean(axis=0) > 0.5
        if is_mostly_unique.any():
            return TieAggregatingIndex(index, tags, distance_spec.numeric_count + np.flatnonzero(is_mostly_unique))
    max_duplicates = merge_duplicates(
        _normalize_rows(distance_spec, sample), np.zeros(len(sample), np.int64)
    ).counts.max()
    has_large_tie = (
        max_duplicates > _MAX_CHANCE_DUPLICATES and max_duplicates / len(sample) * len(coordinates) > _MAX_POSTING_LIMIT
    )
    return _MergedIndex(index, tags, _normalize_rows(distance_spec, index.rows)) if has_large_tie else index


def _is_dominated_by_mismatch(index: Index) -> bool:
    """Return whether all nominal mismatches have one cost that no numeric difference between points exceeds."""
    distance_spec, numeric_values = index.distance_spec, index.rows[:, : index.distance_spec.numeric_count]
    costs, weighted_ranges = (
        distance_spec.costs[distance_spec.numeric_count :],
        np.ptp(numeric_values, axis=0) * distance_spec.weights[: distance_spec.numeric_count],
    )
    return bool((costs == costs[0]).all() and (weighted_ranges <= costs[0] * (1 + 1e-12)).all())


def _normalize_rows(distance_spec: DistanceSpec, rows: Float64Array) -> Float64Array:
    """Remove differences that the distance ignores: binarize the rows for Jaccard, and otherwise return them."""
    return (rows != 0) * 1.0 if distance_spec is JACCARD else rows


class _MergedIndex:
    """Index that merges points with equal `rows`, tag and divisor, and reports each group as its first point."""

    def __init__(self, index: Index, tags: Int64Array, rows: Float64Array) -> None:
        has_divisors = len(index.divisors) > 0
        merged = merge_duplicates(
            rows, merge_duplicates(index.divisors[:, None], tags).inverse if has_divisors else tags
        )
        counts = np.bincount(merged.inverse, index.counts).astype(np.int64)
        divisors = index.divisors[merged.first_rows] if has_divisors else index.divisors
        self._index, self._merged = Index(index.distance_spec, rows[merged.first_rows], counts, divisors), merged
        self.representatives = merged.first_rows[merged.inverse]
        """Index of the first point in each point's group, of shape (n_points,)."""

    def find_nearest(self, queries: Float64Array, k: int, excluded_points: Int64Array = EMPTY_INDICES) -> Neighbors:
        """Search like `Index.find_nearest`, with one entry per merged group."""
        neighbors = self._index.find_nearest(
            queries, k, np.where(excluded_points < 0, -1, self._merged.inverse[excluded_points])
        )
        return neighbors._replace(points=self._merged.first_rows[neighbors.points])


class TieAggregatingIndex:
    """Index wrapper that aggregates the ties caused by nominal columns with rare codes.

    Parameters
    ----------
    index : Index
        Index to wrap.
    tags : Int64Array
        Integer key of each point, of shape (n_points,).
    columns : Int64Array
        Indices of the columns that have rare codes.
    """

    def __init__(self, index: Index, tags: Int64Array, columns: Int64Array) -> None:
        self._index, self._columns = index, columns
        keys = self._extract_keys(index.rows)
        orders = np.argsort(keys, axis=1)
        keys = np.take_along_axis(keys, orders, axis=1)
        is_rare = self._mark_rare_keys(keys)
        self._posting_lists = [
            _PostingLists(*(array[i][is_rare[i]] for array in (keys, orders))) for i in range(len(keys))
        ]
        self._pattern_index = _MergedIndex(index, tags, self._build_patterns())

    def _extract_keys(self, rows: Float64Array) -> Float64Array:
        """Return the lookup keys of `rows`, of shape (n_key_columns, n_rows)."""
        return np.ascontiguousarray(rows.T[self._columns])

    def _mark_rare_keys(self, sorted_keys: Float64Array) -> BoolArray:
        """Mark as many keys rare as keeps the matches per query few. NaN matches nothing, so it is never rare."""
        is_first = np.ones(sorted_keys.shape, np.bool_)
        is_first[:, 1:] = sorted_keys[:, 1:] != sorted_keys[:, :-1]
        run_lengths = np.diff(np.flatnonzero(is_first), append=sorted_keys.size)
        point_count = sorted_keys.shape[1]
        max_occurrences = min(max(point_count // _RARITY_DIVISOR, _MIN_POSTING_LIMIT), _MAX_POSTING_LIMIT)
        while max_occurrences > 1 and (run_lengths * (run_lengths - 1))[
            run_lengths <= max_occurrences
        ].sum() > point_count * max(_MATCH_ALLOWANCE, point_count // _RARITY_DIVISOR):
            max_occurrences //= 2
        is_rare: BoolArray = np.repeat(run_lengths <= max_occurrences, run_lengths).reshape(
            sorted_keys.shape
        ) & ~np.isnan(sorted_keys)
        return is_rare

    def _build_patterns(self) -> Float64Array:
        """Return a copy of the indexed rows with their rare codes masked."""
        patterns = self._index.rows.copy()
        is_rare = np.zeros(patterns.T.shape, np.bool_)
        for column, posting_lists in zip(self._columns, self._posting_lists, strict=True):
            is_rare[column, posting_lists.points] = True
        patterns[is_rare.T] = _MASKED_CODE
        return patterns

    def _select_direct_queries(self, queries: Float64Array, matches: Int64Array, k: int) -> BoolArray:
        """Return a mask, of shape (n_queries,), of the queries that must use the wrapped index directly."""
        return np.zeros(len(queries), np.bool_)

    def find_nearest(self, queries: Float64Array, k: int, excluded_points: Int64Array = EMPTY_INDICES) -> Neighbors:
        """Search like `Index.find_nearest`. An entry may represent several tied points with the same tag."""
        index, patterns = self._index, self._pattern_index.find_nearest(queries, k, excluded_points)
        posting_starts, sizes = np.empty((2, len(self._posting_lists), len(queries)), np.int64)
        for i, (posting_lists, keys) in enumerate(zip(self._posting_lists, self._extract_keys(queries), strict=True)):
            order = np.argsort(keys)  # sorted lookups have much better cache locality
            posting_starts[i, order] = posting_lists.keys.searchsorted(keys[order], "left")
            sizes[i, order] = posting_lists.keys.searchsorted(keys[order], "right")
        sizes -= posting_starts
        direct_queries = np.flatnonzero(self._select_direct_queries(queries, sizes.sum(axis=0), k))
        sizes[:, direct_queries] = 0
        if len(queries) > 1 and sizes.sum() > index_module.ENTRY_BUDGET:
            raise TooManyNeighborsError
        matches = self._evaluate_matches(queries, posting_starts, sizes, excluded_points)
        neighbors = _merge_matches_and_patterns(matches, patterns, self._pattern_index.representatives, k)
        if not len(direct_queries):
            return neighbors
        return replace_query_results(
            neighbors,
            direct_queries,
            index.find_nearest(
                queries[direct_queries], k, excluded_points[direct_queries] if len(excluded_points) else excluded_points
            ),
        )

    def _evaluate_matches(
        self, queries: Float64Array, posting_starts: Int64Array, sizes: Int64Array, excluded_points: Int64Array
    ) -> Neighbors:
        """Return the points that have a rare key in common with each query, with exact distances, unsorted."""
        index, point_count, pairs = self._index, len(self._index.counts), [EMPTY_INDICES]
        for i in np.flatnonzero(sizes.any(axis=1)):
            posting_indices = concatenate_ranges(posting_starts[i], posting_starts[i] + sizes[i])
            pairs.append(
                np.repeat(np.arange(len(queries)) * point_count, sizes[i])
                + self._posting_lists[i].points[posting_indices]
            )
        sorted_pairs = np.sort(np.concatenate(pairs))
        query_indices, points = np.divmod(sorted_pairs[np.diff(sorted_pairs, prepend=-1) > 0], point_count)
        bounds = np.searchsorted(query_indices, np.arange(len(queries) + 1))
        distances = compute_listed_distances(index.distance_spec, queries, index.rows, bounds[:-1], bounds[1:], points)
        if len(index.divisors):
            distances = np.minimum(distances / index.divisors[points], MAX_DISTANCE)
        counts = index.counts[points] - (points == excluded_points[query_indices] if len(excluded_points) else 0)
        return Neighbors(bounds[:-1], bounds[1:], points, counts, distances)


class _ChebyshevTieIndex(TieAggregatingIndex):
    """Tie aggregation for maximum reductions. One mismatch fixes the distance, so the key is the tuple of all codes."""

    def __init__(self, index: Index, tags: Int64Array) -> None:
        numeric_values = index.rows[:, : index.distance_spec.numeric_count]
        self._low, self._high = numeric_values.min(axis=0), numeric_values.max(axis=0)
        super().__init__(index, tags, np.arange(index.distance_spec.numeric_count, index.lazy_coordinates.width))

    def _extract_keys(self, rows: Float64Array) -> Float64Array:
        """Hash each row's codes, giving shape (1, n_rows). A collision only costs one extra distance evaluation."""
        return hash_rows(rows[:, self._columns[0] :] + 0.0).astype(np.float64)[None]

    def _mark_rare_keys(self, sorted_keys: Float64Array) -> BoolArray:
        """Mark every key as rare."""
        return np.ones(sorted_keys.shape, np.bool_)

    def _build_patterns(self) -> Float64Array:
        """Return the same pattern for every point: the numeric minima, followed by masked codes."""
        return np.tile(np.append(self._low, np.full(len(self._columns), _MASKED_CODE)), (len(self._index.counts), 1))

    def _select_direct_queries(self, queries: Float64Array, matches: Int64Array, k: int) -> BoolArray:
        """Select queries with enough matches to avoid the tie, or with a numeric difference above the mismatch cost."""
        distance_spec, numeric_values = self._index.distance_spec, queries[:, : len(self._low)]
        max_differences = (
            np.maximum(numeric_values - self._low, self._high - numeric_values)
            * distance_spec.weights[: distance_spec.numeric_count]
        )
        is_direct: BoolArray = (matches > k + _MATCH_ALLOWANCE) | (
            max_differences > distance_spec.costs[-1] * (1 + 1e-12)
        ).any(axis=1)
        return is_direct


@kernel
def _merge_matches_and_patterns(
    matches: Neighbors, patterns: Neighbors, representatives: Int64Array, k: int
) -> Neighbors:
    """Merge exact matches with pattern neighbours, subtracting the matched rows from each pattern's count."""
    query_count, capacity = len(matches.starts), len(matches.points) + len(patterns.points)
    starts, ends = np.empty(query_count, np.int64), np.empty(query_count, np.int64)
    neighbors = Neighbors(starts, ends, np.empty(capacity, np.int64), np.empty(capacity, np.int64), np.empty(capacity))
    points, counts, matched_counts = (
        np.empty(capacity, np.int64),
        np.empty(capacity, np.int64),
        np.zeros(len(representatives), np.int64),
    )
    entry_count = 0
    for query in range(query_count):
        end = entry_count
        for entry in range(matches.starts[query], matches.ends[query]):
            points[end], counts[end] = matches.points[entry], matches.counts[entry]
            neighbors.points[end], neighbors.distances[end] = end, matches.distances[entry]
            matched_counts[representatives[points[end]]] += counts[end]
            end += counts[end] > 0
        for entry in range(patterns.starts[query], patterns.ends[query]):
            pattern = patterns.points[entry]
            points[end], counts[end] = pattern, patterns.counts[entry] - matched_counts[pattern]
            neighbors.points[end], neighbors.distances[end] = end, patterns.distances[entry]
            end += counts[end] > 0
        for entry in range(matches.starts[query], matches.ends[query]):
            matched_counts[representatives[matches.points[entry]]] = 0
        starts[query], ends[query] = entry_count, truncate_to_nearest(neighbors, entry_count, end, counts, -1, k)
        for entry in range(entry_count, ends[query]):  # the sort permuted indices into `points`
            neighbors.points[entry] = points[neighbors.points[entry]]
        entry_count = ends[query]
    return Neighbors(
        starts, ends, neighbors.points[:entry_count], neighbors.counts[:entry_count], neighbors.distances[:entry_count]
    )


class Searcher(Hashable, Protocol):
    """Interface of an index or index wrapper. Search results are cached by the identity of the searcher."""

    def find_nearest(self, queries: Float64Array, k: int, excluded_points: Int64Array = EMPTY_INDICES) -> Neighbors:
        """Find the k nearest rows of each query. See `Index.find_nearest` for the parameters and result."""
        ...


class SubsetIndex:
    """Index over a subset of points that accepts and returns indices into the full set.

    Parameters
    ----------
    index : Searcher
        Searcher built on the subset.
    points : Int64Array
        Ascending full-set index of each point in the subset, of shape (n_selected,).
    """

    def __init__(self, index: Searcher, points: Int64Array) -> None:
        self._index, self.points = index, points

    def find_nearest(self, queries: Float64Array, k: int, excluded_points: Int64Array = EMPTY_INDICES) -> Neighbors:
        """Search like `Index.find_nearest`. Excluded points outside the subset are ignored."""
        if len(excluded_points):
            subset_indices = np.minimum(np.searchsorted(self.points, excluded_points), len(self.points) - 1)
            excluded_points = np.where(self.points[subset_indices] == excluded_points, subset_indices, -1)
        neighbors = self._index.find_nearest(queries, k, excluded_points)
        return neighbors._replace(points=self.points[neighbors.points])

    def aggregate_ties(self, tags: Int64Array) -> "SubsetIndex":
        """Apply the function `aggregate_ties` to the wrapped index.

        Parameters
        ----------
        tags : Int64Array
            Integer key of each point in the full set, of shape (n_points,).

        Returns
        -------
        SubsetIndex
            An aggregating index, or this index if no large ties are expected.
        """
        aggregated_index = (
            aggregate_ties(self._index, tags[self.points]) if isinstance(self._index, Index) else self._index
        )
        return self if aggregated_index is self._index else SubsetIndex(aggregated_index, self.points)


class TieBreakingIndex:
    """Index that breaks large ties by a secondary distance.

    From each cluster of at least `MIN_CLUSTER_SIZE` identical points, it lists only the k nearest by the secondary
    distance, with their ties.

    Parameters
    ----------
    distance_spec : DistanceSpec
        Primary distance.
    rows : Float64Array
        Primary coordinates, of shape (n_points, n_columns).
    secondary_index : Index
        Index of the same points under the secondary distance.
    """

    def __init__(self, distance_spec: DistanceSpec, rows: Float64Array, secondary_index: Index) -> None:
        unique_rows = merge_duplicates(rows, np.zeros(len(rows), np.int64))
        representatives = np.where(
            unique_rows.counts[unique_rows.inverse] >= MIN_CLUSTER_SIZE,
            unique_rows.first_rows[unique_rows.inverse],
            np.arange(len(rows)),
        )
        self._retained_points = np.flatnonzero(representatives == np.arange(len(rows)))
        self._merged_indices = (
            np.searchsorted(self._retained_points, representatives)
            if len(self._retained_points) < len(rows)
            else representatives
        )
        counts = np.bincount(self._merged_indices, secondary_index.counts).astype(np.int64)
        self._index = Index(
            distance_spec, rows[self._retained_points] if len(self._retained_points) < len(rows) else rows, counts
        )
        self._cluster_indexes: dict[int, SubsetIndex] = {}
        if len(self._retained_points) < len(rows):
            order, sizes = np.argsort(self._merged_indices, kind="stable"), np.bincount(self._merged_indices)
            for cluster, end in zip(np.flatnonzero(sizes > 1), sizes.cumsum()[sizes > 1], strict=True):
                members = order[end - sizes[cluster] : end]
                index = Index(
                    secondary_index.distance_spec,
                    secondary_index.lazy_coordinates.select_points(members),
                    secondary_index.counts[members],
                )
                self._cluster_indexes[int(cluster)] = SubsetIndex(index, members)

    def find_nearest(
        self,
        queries: Float64Array,
        secondary_queries: Float64Array,
        k: int,
        excluded_points: Int64Array = EMPTY_INDICES,
    ) -> Neighbors:
        """Find the nearest rows by the primary distance, truncating each cluster by the secondary distance.

        Parameters
        ----------
        queries : Float64Array
            Primary query coordinates, of shape (n_queries, n_columns).
        secondary_queries : Float64Array
            Coordinates of the same queries for the secondary index.
        k, excluded_points
            See `Index.find_nearest`.

        Returns
        -------
        Neighbors
            Neighbour lists with primary distances.
        """
        if not self._cluster_indexes:
            return self._index.find_nearest(queries, k, excluded_points)
        neighbors = self._index.find_nearest(
            queries, k, np.where(excluded_points < 0, -1, self._merged_indices[excluded_points])
        )
        query_indices = np.empty(len(neighbors.points), np.int64)
        query_indices[concatenate_ranges(neighbors.starts, neighbors.ends)] = np.repeat(
            np.arange(len(queries)), neighbors.ends - neighbors.starts
        )
        sizes, cluster_results = np.ones(len(query_indices), np.int64), []
        for cluster in self._cluster_indexes.keys() & set(np.unique(neighbors.points).tolist()):
            entries = np.flatnonzero(neighbors.points == cluster)
            cluster_queries = query_indices[entries]
            nearest = self._cluster_indexes[cluster].find_nearest(
                secondary_queries[cluster_queries],
                k,
                excluded_points[cluster_queries] if len(excluded_points) else excluded_points,
            )
            sizes[entries] = nearest.ends - nearest.starts
            cluster_results.append((entries, nearest))
        bounds = np.append(0, sizes.cumsum())
        points, counts = self._retained_points[neighbors.points].repeat(sizes), neighbors.counts.repeat(sizes)
        for entries, nearest in cluster_results:
            destination, source = (
                concatenate_ranges(bounds[entries], bounds[entries + 1]),
                concatenate_ranges(nearest.starts, nearest.ends),
            )
            points[destination], counts[destination] = nearest.points[source], nearest.counts[source]
        return Neighbors(
            bounds[neighbors.starts], bounds[neighbors.ends], points, counts, neighbors.distances.repeat(sizes)
        )
