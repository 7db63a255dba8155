"""Instance selection: edited nearest neighbors (ENN), condensed nearest neighbors (CNN) and DROP3.

A point's nearest enemy is its nearest point of another class. Its associates are the points that have it as a
neighbor.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nnfuse.array_types import BoolArray, Float64Array, Int64Array
from nnfuse.exceptions import InputError
from nnfuse.jit import inline_kernel, kernel
from nnfuse.metrics import FittedMetric
from nnfuse.preprocessing.base import STEP_K, STEP_METRIC, InstanceSelector, SelectionPoints
from nnfuse.preprocessing.estimator_input import rank_duplicates
from nnfuse.search import (
    EMPTY_INDICES,
    TIE_TOLERANCE,
    Neighbors,
    Selection,
    aggregate_ties,
    compute_pairwise_distances,
    run_in_batches,
    run_in_spatial_batches,
)
from nnfuse.search.neighbors import find_tie_end
from nnfuse.voting import TieBreaker, compute_vote_probabilities, select_k_nearest
from nnfuse.voting.vote import break_tie, compute_nearest_distances


class Enn(InstanceSelector):
    """Wilson's (1972) edited nearest neighbors. All rows are classified before any is removed."""

    name = "enn"
    summary = "removes rows that their k nearest neighbours misclassify"
    parameter_specs = (STEP_K, STEP_METRIC)

    def select_rows(self, points: SelectionPoints, k: int) -> BoolArray:
        return _find_correctly_classified(points, k)[points.row_to_point]


def _find_correctly_classified(points: SelectionPoints, k: int) -> BoolArray:
    """Return a mask of the points that `knn` classifies correctly with one of their rows excluded."""
    index, all_points = points.build_index(points.counts)
    searcher, is_correct = aggregate_ties(index, points.labels), np.ones(len(all_points), np.bool_)

    def classify_batch(batch: Selection) -> None:
        neighbors = select_k_nearest(searcher.find_nearest(points.coordinates[batch], k, all_points[batch]), k)
        votes = compute_vote_probabilities(
            neighbors, points.labels, TieBreaker(points.class_sizes, points.labels[batch], False)
        )
        is_correct[batch] = votes.argmax(axis=1) == points.labels[batch]

    if len(points.row_to_point) > 1:
        run_in_spatial_batches(classify_batch, points.coordinates, k + len(points.class_sizes), len(all_points))
    return is_correct


class Cnn(InstanceSelector):
    """Hart's (1968) condensed nearest neighbors.

    The store starts with the first row. Each pass visits the other rows in order and adds those that 1-NN on the
    store misclassifies. It stops after a pass that adds no row.
    """

    name = "cnn"
    summary = "keeps a subset on which 1-NN classifies the other rows correctly"

    def select_rows(self, points: SelectionPoints) -> BoolArray:
        is_stored = np.zeros(len(points.row_to_point), np.bool_)
        is_stored[0] = True
        # A block costs an index of the store, and up to block² distances. This size balances the two costs.
        block_size = 8 * math.isqrt(len(is_stored))
        while True:
            pending_rows = np.flatnonzero(~is_stored)
            for start in range(0, len(pending_rows), block_size):
                _store_misclassified(points, pending_rows[start : start + block_size], is_stored)
            if not is_stored[pending_rows].any():
                return is_stored


def _store_misclassified(points: SelectionPoints, rows: Int64Array, is_stored: BoolArray) -> None:
    """Visit `rows` in order, and set `is_stored` for each that the current store misclassifies."""
    stored_points, query_points = points.row_to_point[is_stored], points.row_to_point[rows]
    queries, labels = points.coordinates[query_points], points.labels[query_points]
    nearest_distances, votes = _find_nearest_stored(points, stored_points, queries)
    tie_breaker = TieBreaker(
        np.bincount(points.labels[stored_points], minlength=len(points.class_sizes)), EMPTY_INDICES, False
    )
    index = _find_first_misclassified(votes, labels, tie_breaker, 0)
    while index < len(rows):
        is_stored[rows[index]] = True
        tie_breaker.class_sizes[labels[index]] += 1
        distances = compute_pairwise_distances(points.metric.distance_spec, queries[index:], queries[index : index + 1])
        _update_nearest(distances.ravel(), labels[index], nearest_distances[index:], votes[index:])
        index = _find_first_misclassified(votes, labels, tie_breaker, index + 1)


def _find_nearest_stored(
    points: SelectionPoints, stored_points: Int64Array, queries: Float64Array
) -> tuple[Float64Array, Float64Array]:
    """Return each query's distance to the store, and the number of stored rows per class at that distance."""
    counts = np.bincount(stored_points, minlength=len(points.counts))
    index, indexed_points = points.build_index(counts)
    nearest_distances, votes = np.empty(len(queries)), np.zeros((len(queries), len(points.class_sizes)))

    def search_batch(batch: slice) -> None:
        neighbors = select_k_nearest(index.find_nearest(queries[batch], 1), 1)
        query_indices, entries = neighbors.get_entry_indices()
        neighbor_points = indexed_points[neighbors.points[entries]]
        nearest_distances[batch] = neighbors.distances[neighbors.starts]
        np.add.at(votes[batch], (query_indices, points.labels[neighbor_points]), counts[neighbor_points])

    run_in_batches(search_batch, len(queries), 1, len(indexed_points))
    return nearest_distances, votes


@kernel
def _update_nearest(distances: Float64Array, label: int, nearest_distances: Float64Array, votes: Float64Array) -> None:
    """Update the output of `_find_nearest_stored` in place for one newly stored row."""
    for query in range(len(distances)):
        if distances[query] * (1 + TIE_TOLERANCE) < nearest_distances[query]:
            nearest_distances[query] = distances[query]
            votes[query] = 0
        if distances[query] <= nearest_distances[query] * (1 + TIE_TOLERANCE):
            votes[query, label] += 1


@kernel
def _find_first_misclassified(votes: Float64Array, labels: Int64Array, tie_breaker: TieBreaker, start: int) -> int:
    """Return the first misclassified query from `start`, or `len(labels)` if there is none."""
    relative_votes, equal_distances = np.empty(votes.shape[1]), np.zeros(votes.shape[1])
    for query in range(start, len(labels)):
        max_votes = votes[query].max()
        for label in range(len(relative_votes)):
            relative_votes[label] = votes[query, label] / max_votes
        break_tie(relative_votes, equal_distances, tie_breaker, query)
        if relative_votes.argmax() != labels[query]:
            return query
    return len(labels)


def compute_enemy_distances(metric: FittedMetric, rows: Float64Array, labels: Int64Array) -> Float64Array:
    """Compute each point's distance to its nearest point of another class.

    The classes are bisected recursively, so each pair of classes is compared once.

    Parameters
    ----------
    metric : FittedMetric
        The fitted metric.
    rows : ndarray of shape (n_points, n_coordinates)
        The points' coordinates.
    labels : ndarray of shape (n_points,)
        Their class indices.

    Returns
    -------
    ndarray of shape (n_points,)
        The distances; infinite if there is only one class.
    """
    distances = np.full(len(rows), np.inf)
    pending = [np.arange(len(rows))]
    while pending:
        members = pending.pop()
        classes = np.unique(labels[members])
        if len(classes) > 1:
            is_lower_half = labels[members] < classes[len(classes) // 2]
            halves = members[is_lower_half], members[~is_lower_half]
            for query_rows, reference_rows in (halves, halves[::-1]):
                ones = np.ones(len(reference_rows), np.int64)
                search = aggregate_ties(metric.build_index(rows[reference_rows]), ones).find_nearest
                distances[query_rows] = np.minimum(
                    distances[query_rows], compute_nearest_distances(search, rows[query_rows], 1, len(ones))[:, 0]
                )
            pending += halves
    return distances


_EXTRA_NEIGHBORS = 32
"""The number of points that a refilled list holds beyond those required."""
_MAX_MEAN_TIE_SIZE, _ALWAYS_ALLOWED_TIE_ENTRIES = 500, 2_000_000
"""A removal is quadratic in the list length, so larger ties are rejected unless their total size is small."""


class Drop3NeighborLists(NamedTuple):
    """Each point's nearest kept points during DROP3, in CSR form.

    Lists are long enough to survive many removals. When one is exhausted, all half-used lists are refilled, so the
    index is rebuilt only occasionally.

    Attributes
    ----------
    bounds : ndarray of shape (n_points + 1,)
        Point i's list is `bounds[i]:bounds[i + 1]`, nearest first, and ends with a complete tie.
    owners, points, distances : ndarray of shape (n_entries,)
        Each entry's list owner, neighbor and distance.
    refill_thresholds : ndarray of shape (n_points,)
        A list with fewer kept points is refilled. 0 if it contains all points or is not needed.
    """

    bounds: Int64Array
    owners: Int64Array
    points: Int64Array
    distances: Float64Array
    refill_thresholds: Int64Array

    @classmethod
    def create_empty(cls, needs_list: BoolArray) -> "Drop3NeighborLists":
        """Create empty lists, marking those in the mask `needs_list` for `_update_lists`."""
        empty = np.empty(0, np.int64)
        return cls(np.zeros(len(needs_list) + 1, np.int64), empty, empty, np.empty(0), needs_list.astype(np.int64))


def _update_lists(
    lists: Drop3NeighborLists, points: SelectionPoints, kept_counts: Int64Array, required_count: int
) -> Drop3NeighborLists:
    """Drop removed points from the lists, and refill the short ones to at least `required_count` points."""
    sizes = _count_kept(lists, kept_counts)
    refilled_points = np.flatnonzero(sizes < lists.refill_thresholds)
    sizes[refilled_points] = 0
    index, indexed_points = points.build_index(np.sign(kept_counts))
    search_k, partial_lists, new_sizes = required_count + _EXTRA_NEIGHBORS, [lists], sizes.copy()

    def search_batch(batch: slice) -> None:
        neighbors = select_k_nearest(index.find_nearest(points.coordinates[refilled_points[batch]], search_k), search_k)
        queries, entries = neighbors.get_entry_indices()
        new_sizes[refilled_points[batch]] = neighbors.ends - neighbors.starts
        if new_sizes[refilled_points].sum() - search_k * len(refilled_points) > max(
            _ALWAYS_ALLOWED_TIE_ENTRIES, _MAX_MEAN_TIE_SIZE * len(kept_counts)
        ):
            raise InputError(
                f"drop3 cannot rank these rows: on average, over {_MAX_MEAN_TIE_SIZE} neighbours are tied per row. "
                "Use a metric with fewer ties, such as hvdm for nominal features."
            )
        owners, neighbor_points = refilled_points[batch][queries], indexed_points[neighbors.points[entries]]
        partial_lists.append(
            lists._replace(owners=owners, points=neighbor_points, distances=neighbors.distances[entries])
        )

    run_in_batches(search_batch, len(refilled_points), search_k, len(indexed_points))
    refill_thresholds = lists.refill_thresholds.copy()
    refill_thresholds[refilled_points] = np.where(
        new_sizes[refilled_points] == len(indexed_points), 0, required_count + _EXTRA_NEIGHBORS // 2
    )
    bounds = np.append(0, new_sizes.cumsum())
    merged = Drop3NeighborLists(
        bounds, np.empty(bounds[-1], np.int64), np.empty(bounds[-1], np.int64), np.empty(bounds[-1]), refill_thresholds
    )
    for partial in partial_lists:
        _copy_kept(partial, kept_counts, sizes if partial is lists else new_sizes, merged)
    return merged


@kernel
def _count_kept(lists: Drop3NeighborLists, kept_counts: Int64Array) -> Int64Array:
    """Count the points in each list that still have a kept row."""
    sizes = np.zeros(len(kept_counts), np.int64)
    for owner in range(len(kept_counts)):
        size = 0
        for entry in range(lists.bounds[owner], lists.bounds[owner + 1]):
            size += kept_counts[lists.points[entry]] > 0
        sizes[owner] = size
    return sizes


@kernel
def _copy_kept(
    source: Drop3NeighborLists, kept_counts: Int64Array, sizes: Int64Array, target: Drop3NeighborLists
) -> None:
    """Copy the kept entries from `source` to `target`, for the lists whose entry in `sizes` is not 0."""
    owner, index = -1, 0
    for entry in range(len(source.owners)):
        if source.owners[entry] != owner:
            owner = source.owners[entry]
            index = target.bounds[owner]
        if sizes[owner] and kept_counts[source.points[entry]]:
            target.owners[index], target.points[index] = owner, source.points[entry]
            target.distances[index] = source.distances[entry]
            index += 1


_MIN_STAGE_WORK = 200_000
"""In candidates × points. A stage of this size costs less than setting up another."""


class Drop3(InstanceSelector):
    """Wilson and Martinez's (2000) DROP3.

    After ENN, rows are visited by descending distance to their nearest enemy. A row is removed if that does not
    reduce the number of correctly classified training rows, removed ones included. At least k rows remain.
    """

    name = "drop3"
    summary = "removes noise, then rows not needed to classify the others"
    parameter_specs = (STEP_K, STEP_METRIC)

    def select_rows(self, points: SelectionPoints, k: int) -> BoolArray:
        kept_counts = points.counts * _find_correctly_classified(points, k)
        kept_points, enemy_distances = np.flatnonzero(kept_counts), np.zeros(len(kept_counts))
        enemy_distances[kept_points] = compute_enemy_distances(
            points.metric, points.coordinates[kept_points], points.labels[kept_points]
        )
        rows = _Drop3Counts(points.labels, points.counts, kept_counts, points.class_sizes)
        for candidates in _iter_stages(_order_candidates(enemy_distances, kept_counts), len(kept_counts)):
            retained_counts = kept_counts - np.bincount(candidates, minlength=len(kept_counts))
            lists, candidate_index = (
                Drop3NeighborLists.create_empty(_find_vulnerable_points(points, retained_counts, enemy_distances, k)),
                0,
            )
            while candidate_index < len(candidates) and kept_counts.sum() > k:
                lists = _update_lists(lists, points, kept_counts, k + 2)
                candidate_index = _remove_candidates(lists, rows, candidates, candidate_index, k)
        is_kept: BoolArray = rank_duplicates(points.row_to_point) < kept_counts[points.row_to_point]
        return is_kept


class _Drop3Counts(NamedTuple):
    """Each point's label, original row count and remaining row count, and the original class sizes."""

    labels: Int64Array
    counts: Int64Array
    kept_counts: Int64Array
    """How many of each point's rows are still there."""
    class_sizes: Int64Array


def _order_candidates(enemy_distances: Float64Array, kept_counts: Int64Array) -> Int64Array:
    """Return the point of each kept row by descending enemy distance, with ties in row order."""
    kept_points = np.flatnonzero(kept_counts)
    order = kept_points[np.argsort(-enemy_distances[kept_points])]
    ranks = np.cumsum(enemy_distances[order] * (1 + TIE_TOLERANCE) < np.append(0, enemy_distances[order])[:-1])
    order = order[np.lexsort((order, ranks))]
    return order.repeat(kept_counts[order])


def _iter_stages(candidates: Int64Array, n_points: int) -> Iterator[Int64Array]:
    """Yield the first half of the remaining candidates repeatedly, then the small remainder."""
    while len(candidates) > 1 and len(candidates) * n_points > _MIN_STAGE_WORK:
        stage, candidates = np.array_split(candidates, 2)
        yield stage
    yield candidates


def _find_vulnerable_points(
    points: SelectionPoints, retained_counts: Int64Array, enemy_distances: Float64Array, k: int
) -> BoolArray:
    """Mask the points that can have an enemy among their k nearest neighbors during a stage.

    The others need no list. With well-separated classes that is nearly all points, each of which would otherwise be
    an associate of many successive candidates.
    """
    is_vulnerable = np.ones(len(enemy_distances), np.bool_)
    if retained_counts.sum() > k:
        index, indexed_points = points.build_index(retained_counts)
        search = aggregate_ties(index, points.labels[indexed_points]).find_nearest
        is_vulnerable = (
            compute_nearest_distances(search, points.coordinates, k + 1, len(indexed_points))[:, k]
            * (1 + 2 * TIE_TOLERANCE)
            >= enemy_distances
        )
    return is_vulnerable


@inline_kernel
def _find_list_end(
    lists: Drop3NeighborLists, kept_counts: Int64Array, owner: int, required_count: int
) -> tuple[int, bool]:
    """Return the end of the owner's nearest `required_count` kept rows with ties, and whether it has that many."""
    end = lists.bounds[owner + 1]
    for entry in range(lists.bounds[owner], end):
        required_count -= kept_counts[lists.points[entry]]
        if required_count <= 0:
            return find_tie_end(lists.distances, entry, end), True
    return end, False


@inline_kernel
def _needs_refill(lists: Drop3NeighborLists, kept_counts: Int64Array, owner: int, required_count: int) -> bool:
    """Return whether the owner's list is refillable and has fewer than `required_count` kept rows."""
    return lists.refill_thresholds[owner] > 0 and not _find_list_end(lists, kept_counts, owner, required_count)[1]


@kernel
def _remove_candidates(
    lists: Drop3NeighborLists, rows: _Drop3Counts, candidates: Int64Array, candidate_index: int, k: int
) -> int:
    """Process candidates until all are done or a list needs a refill, and return the next candidate's index.

    A point's associates are found through a linked list of the entries that refer to it.
    """
    point_count, kept_counts = len(rows.kept_counts), rows.kept_counts
    first_link, next_link, linked_ends = (
        np.full(point_count, -1),
        np.empty(len(lists.points), np.int64),
        lists.bounds.copy(),
    )
    associates, associate_count, remaining_count = np.arange(point_count), point_count, kept_counts.sum()
    while candidate_index < len(candidates) and remaining_count > k:
        for owner in associates[:associate_count]:
            if _needs_refill(lists, kept_counts, owner, k + 1):  # k neighbors, plus possibly the owner itself
                return candidate_index
            for entry in range(linked_ends[owner], _find_list_end(lists, kept_counts, owner, k + 1)[0]):
                next_link[entry], first_link[lists.points[entry]] = first_link[lists.points[entry]], entry
                linked_ends[owner] = entry + 1
        candidate, associate_count = candidates[candidate_index], 0
        entry = first_link[candidate]
        while entry >= 0:
            associates[associate_count], entry = lists.owners[entry], next_link[entry]
            if _needs_refill(
                lists, kept_counts, associates[associate_count], k + 2
            ):  # plus a replacement for the candidate
                return candidate_index
            associate_count += 1
        if _compute_removal_gain(lists, rows, associates[:associate_count], candidate, k) >= 0:
            kept_counts[candidate] -= 1
            remaining_count -= 1
        candidate_index += 1
    return candidate_index


@kernel
def _compute_removal_gain(
    lists: Drop3NeighborLists, rows: _Drop3Counts, associates: Int64Array, candidate: int, k: int
) -> int:
    """Return the change in correctly classified rows of `associates` if one row of `candidate` is removed.

    Each associate needs up to four votes: for its kept rows, which exclude themselves, and for its removed rows,
    each with and without the candidate.
    """
    capacity = 0
    for owner in associates:
        capacity += 4 * (_find_list_end(lists, rows.kept_counts, owner, k + 2)[0] - lists.bounds[owner])
    points, counts, distances = np.empty(capacity, np.int64), np.empty(capacity, np.int64), np.empty(capacity)
    bounds = np.zeros(4 * len(associates) + 1, np.int64)
    vote_weights, labels, vote_count = np.empty_like(bounds), np.empty_like(bounds), 0
    for owner in associates:
        end = _find_list_end(lists, rows.kept_counts, owner, k + 2)[0]
        for vote in range(4):
            is_kept, is_without = vote // 2, vote % 2
            row_count = (
                rows.kept_counts[owner] - (owner == candidate)
                if is_kept
                else rows.counts[owner] - rows.kept_counts[owner]
            )
            if row_count == 0:
                continue
            index = bounds[vote_count]
            for entry in range(lists.bounds[owner], end):
                point = lists.points[entry]
                neighbor_count = (
                    rows.kept_counts[point] - is_kept * (point == owner) - is_without * (point == candidate)
                )
                if neighbor_count > 0:
                    points[index], counts[index], distances[index] = point, neighbor_count, lists.distances[entry]
                    index += 1
            vote_weights[vote_count], labels[vote_count] = row_count if is_without else -row_count, rows.labels[owner]
            vote_count += 1
            bounds[vote_count] = index
    neighbors = Neighbors(bounds[:vote_count], bounds[1 : vote_count + 1], points, counts, distances)
    votes = compute_vote_probabilities(
        select_k_nearest(neighbors, k), rows.labels, TieBreaker(rows.class_sizes, labels, False)
    )
    gain = 0
    for vote in range(vote_count):
        gain += vote_weights[vote] * (votes[vote].argmax() == labels[vote])
    return gain
