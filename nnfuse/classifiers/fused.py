"""Classify by fusing two rankings of the training rows: one by the metric and one by a neighborhood distance.

This reconstructs the method of Lin, Li, Lin and Chen (2014) from the paper's opening pages; the fusion rule is this
project's. Among the lists of k rows with the minimum total Spearman footrule distance to both rankings, the one with
the minimum squared displacement has a closed form: the rows in both lists, then the remaining rows by rank, with the
first list taking precedence.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnfuse.array_types import Float64Array, Int64Array
from nnfuse.classifiers.knn import predict_by_vote
from nnfuse.data.table import TrainingSet
from nnfuse.engine.array_checks import check_condition, check_non_negative
from nnfuse.engine.base import (
    VOTING_PARAMETERS,
    Classifier,
    Learner,
    MethodSpec,
    Model,
    PredictFunction,
    resolve_k,
)
from nnfuse.engine.cache import FitContext, QueryBatch
from nnfuse.jit import compact_kernel, inline_kernel
from nnfuse.metrics import FittedMetric
from nnfuse.metrics.heterogeneous import WIDTH
from nnfuse.parameters import make_choice_parameter, make_number_parameter
from nnfuse.search import Neighbors, compute_listed_distances
from nnfuse.search.neighbors import find_tie_end, sort_by_key
from nnfuse.search.ties import TieBreakingIndex
from nnfuse.voting.vote import WeightedNeighbors, compute_nearest_distances

_NEIGHBORHOOD_HELP = "the distance used for the second ranking"


class GroupedRanking(NamedTuple):
    """Each query's top-ranked points, in groups that tie on both distances.

    Attributes
    ----------
    query_bounds : ndarray of shape (n_queries + 1,)
        Query i has the groups `query_bounds[i]:query_bounds[i + 1]`.
    group_bounds : ndarray of shape (n_groups + 1,)
        Group g has the entries `group_bounds[g]:group_bounds[g + 1]`.
    group_ids : ndarray of shape (n_groups,)
        Each group's lowest point index, which identifies it in both rankings.
    group_sizes : ndarray of shape (n_groups,)
        The number of rows in each group, including duplicates.
    points, counts, distances : ndarray of shape (n_entries,)
        Each entry's point, row count and distance under the classifier's metric.
    """

    query_bounds: Int64Array
    group_bounds: Int64Array
    group_ids: Int64Array
    group_sizes: Int64Array
    points: Int64Array
    counts: Int64Array
    distances: Float64Array


@compact_kernel
def _rank_neighbors(
    neighbors: Neighbors, secondary_distances: Float64Array, metric_distances: Float64Array, max_k: int
) -> GroupedRanking:
    """Sort tied neighbors by `secondary_distances` and group them, up to the group that contains rank `max_k`."""
    max_entries, query_count = len(neighbors.points), len(neighbors.starts)
    max_groups = min(max_entries, query_count * max_k)
    query_bounds, group_bounds = np.empty(query_count + 1, np.int64), np.empty(max_groups + 1, np.int64)
    group_ids, group_sizes = np.empty(max_groups, np.int64), np.empty(max_groups, np.int64)
    points, counts, distances = np.empty(max_entries, np.int64), np.empty(max_entries, np.int64), np.empty(max_entries)
    sort_keys, entries = np.empty(max_entries), np.empty(max_entries, np.int64)
    group = entry_count = query_bounds[0] = group_bounds[0] = 0
    for query in range(query_count):
        cursor, ranked_count = neighbors.starts[query], 0
        tie_end = cursor
        while cursor < neighbors.ends[query] and ranked_count < max_k:
            if cursor == tie_end:
                tie_end = find_tie_end(neighbors.distances, cursor, neighbors.ends[query])
                for entry in range(cursor, tie_end):
                    sort_keys[entry], entries[entry] = secondary_distances[entry], entry
                sort_by_key(sort_keys, entries, cursor, tie_end)
            group_ids[group], group_sizes[group] = neighbors.points[entries[cursor]], 0
            group_end = find_tie_end(sort_keys, cursor, tie_end)
            while cursor < group_end:
                entry = entries[cursor]
                points[entry_count], counts[entry_count] = neighbors.points[entry], neighbors.counts[entry]
                distances[entry_count] = metric_distances[entry]
                group_ids[group] = min(group_ids[group], points[entry_count])
                group_sizes[group] += counts[entry_count]
                entry_count += 1
                cursor += 1
            ranked_count += group_sizes[group]
            group += 1
            group_bounds[group] = entry_count
        query_bounds[query + 1] = group
    return GroupedRanking(query_bounds, group_bounds, group_ids, group_sizes, points, counts, distances)


@inline_kernel
def _fill_ranks(ranking: GroupedRanking, query: int, rank_groups: Int64Array, rank_counts: Int64Array) -> int:
    """Write each rank's group to `rank_groups`, count the ranks per group ID, and return the number of ranks filled."""
    filled_count = 0
    for group in range(ranking.query_bounds[query], ranking.query_bounds[query + 1]):
        while filled_count < len(rank_groups) and rank_counts[ranking.group_ids[group]] < ranking.group_sizes[group]:
            rank_groups[filled_count] = group
            rank_counts[ranking.group_ids[group]] += 1
            filled_count += 1
    return filled_count


@inline_kernel
def _append_neighbors(
    ranking: GroupedRanking,
    groups: Int64Array,
    selected_counts: Int64Array,
    neighbors: WeightedNeighbors,
    entry_count: int,
) -> int:
    """Append the selected groups' entries, reset their `selected_counts`, and return the new entry count.

    The rows of a group divide its selected count equally.
    """
    for group in groups:
        multiplicity, selected_counts[ranking.group_ids[group]] = selected_counts[ranking.group_ids[group]], 0
        for entry in range(ranking.group_bounds[group], ranking.group_bounds[group + 1] if multiplicity else 0):
            neighbors.points[entry_count], neighbors.distances[entry_count] = (
                ranking.points[entry],
                ranking.distances[entry],
            )
            neighbors.multiplicities[entry_count] = multiplicity * ranking.counts[entry] / ranking.group_sizes[group]
            entry_count += 1
    return entry_count


@compact_kernel
def _fuse_rankings(
    first_ranking: GroupedRanking, second_ranking: GroupedRanking, k: int, n_points: int
) -> WeightedNeighbors:
    """Select k neighbors per query: the rows in both top-k lists, then the remaining rows by rank."""
    query_count = len(first_ranking.query_bounds) - 1
    max_entries = (
        first_ranking.group_bounds[first_ranking.query_bounds[query_count]]
        + second_ranking.group_bounds[second_ranking.query_bounds[query_count]]
    )
    multiplicities = np.empty(max_entries)
    starts, ends = np.empty(query_count, np.int64), np.empty(query_count, np.int64)
    neighbors = WeightedNeighbors(
        starts, ends, np.empty(max_entries, np.int64), np.empty(max_entries), multiplicities, multiplicities
    )
    rank_groups, ranks_within_group = np.empty((2, k), np.int64), np.empty(2, np.int64)
    group_counters = np.zeros((3, n_points), np.int64)
    first_counts, second_counts, selected_counts = group_counters[0], group_counters[1], group_counters[2]
    entry_count = 0
    for query in range(query_count):
        rank_count = min(
            _fill_ranks(first_ranking, query, rank_groups[0], first_counts),
            _fill_ranks(second_ranking, query, rank_groups[1], second_counts),
        )
        remaining_count = rank_count
        for rank in range(rank_count):
            group_id = first_ranking.group_ids[rank_groups[0, rank]]
            if selected_counts[group_id] < second_counts[group_id]:
                selected_counts[group_id] += 1
                remaining_count -= 1
        # A group's rows have the same order in both lists, so rows in only one list take its last ranks there.
        for rank in range(rank_count):
            for list_index in range(2):
                group_id = (
                    first_ranking.group_ids[rank_groups[0, rank]]
                    if list_index == 0
                    else second_ranking.group_ids[rank_groups[1, rank]]
                )
                is_same_group = rank > 0 and rank_groups[list_index, rank - 1] == rank_groups[list_index, rank]
                ranks_within_group[list_index] = ranks_within_group[list_index] + 1 if is_same_group else 0
                if remaining_count and ranks_within_group[list_index] >= (
                    second_counts[group_id] if list_index == 0 else first_counts[group_id]
                ):
                    selected_counts[group_id] += 1
                    remaining_count -= 1
        starts[query] = entry_count
        entry_count = _append_neighbors(
            first_ranking, rank_groups[0, :rank_count], selected_counts, neighbors, entry_count
        )
        entry_count = ends[query] = _append_neighbors(
            second_ranking, rank_groups[1, :rank_count], selected_counts, neighbors, entry_count
        )
        for rank in range(rank_count):
            first_counts[first_ranking.group_ids[rank_groups[0, rank]]] = second_counts[
                second_ranking.group_ids[rank_groups[1, rank]]
            ] = 0
    return neighbors


RankingFunction = Callable[[QueryBatch], tuple[GroupedRanking, GroupedRanking]]
_RADIUS_K = make_number_parameter(
    "radius_k", 7, 1, 1000, "the number of neighbours whose mean distance is a row's radius", integer=True
)


def _compute_neighborhood_radii(distances: Float64Array, counts: Float64Array) -> Float64Array:
    """Compute each point's mean of `distances` (n_points, k), plus a tenth of the overall mean to avoid 0."""
    is_finite = np.isfinite(distances)
    means = np.where(is_finite, distances, 0).sum(axis=1) / np.maximum(is_finite.sum(axis=1), 1)
    overall_mean = np.average(means, weights=counts)
    radii: Float64Array = means + overall_mean / 10 if overall_mean > 0 else np.ones(len(means))
    return radii


def _compute_neighbor_distances(
    metric: FittedMetric, queries: Float64Array, rows: Float64Array, neighbors: Neighbors
) -> Float64Array:
    """Compute the distance under `metric` for every entry of `neighbors`."""
    return compute_listed_distances(
        metric.distance_spec, queries, rows, neighbors.starts, neighbors.ends, neighbors.points
    )


class RankFusionLearner(Learner):
    """The neighbor selection of `fused` and `fused-radius`, for classification and regression."""

    supports_leave_one_out = True

    def fit(self, method: MethodSpec, context: FitContext, seed: int) -> Model:
        """Store each training row's radius if `neighborhood` is "radius"."""
        parameters = method.parameters
        if parameters["neighborhood"] == "density":
            return Model(method)
        metric, k = context.get_configured_metric(parameters), parameters["radius_k"]

        def compute_row_radii() -> Float64Array:
            index = context.get_tie_aggregating_index(metric)
            rows, unique_rows = context.get_coordinates(metric), context.unique_rows
            distances = compute_nearest_distances(index.find_nearest, rows, k, len(rows), np.arange(len(rows)))
            return _compute_neighborhood_radii(distances, unique_rows.counts.astype(float))[unique_rows.inverse]

        return Model(method, {"radii": context.get_or_compute(("radii", metric, k), compute_row_radii)})

    def check_model(self, model: Model, training: TrainingSet) -> None:
        """Require one positive radius per training row if `neighborhood` is "radius"."""
        if model.method.parameters["neighborhood"] == "radius":
            check_condition(
                check_non_negative(model.arrays, "radii", len(training)).all(),
                "radii contains 0; expected positive values",
            )

    def build_neighbor_selector(self, model: Model, context: FitContext) -> Callable[[QueryBatch], WeightedNeighbors]:
        """Return a function that fuses a batch's two rankings. The rankings are cached across values of k."""
        parameters, point_count = model.method.parameters, len(context.labels)
        metric, k = context.get_configured_metric(parameters), resolve_k(parameters["k"], context.available_row_count)
        if parameters["neighborhood"] == "density":
            compute_rankings = _get_density_ranker(context, metric, parameters["width"], parameters["scale"])
        else:
            compute_rankings = _get_radius_ranker(context, metric, parameters["radius_k"], model.arrays["radii"])

        def select_neighbors(batch: QueryBatch) -> WeightedNeighbors:
            first_ranking, second_ranking = batch.get_or_compute(compute_rankings, lambda: compute_rankings(batch))
            return _fuse_rankings(first_ranking, second_ranking, k, point_count)

        return select_neighbors


class Fused(RankFusionLearner, Classifier):
    """Rank-fusion kNN. With `neighborhood: density`, reconstructing Lin et al., the second ranking uses `vdm`."""

    name = "fused"
    summary = "rank fusion of the k nearest by the metric and by density (vdm)"
    parameter_specs = (
        *VOTING_PARAMETERS,
        make_choice_parameter("neighborhood", ["density", "radius"], _NEIGHBORHOOD_HELP),
        WIDTH,
        _RADIUS_K,
    )

    def build_predict_function(self, model: Model, context: FitContext) -> PredictFunction:
        """Return a function that fuses the two rankings and votes."""
        select_neighbors, labels = self.build_neighbor_selector(model, context), context.labels
        return lambda batch: predict_by_vote(select_neighbors(batch), labels, batch, model.method.parameters)


def _get_density_ranker(context: FitContext, metric: FittedMetric, width: float, scale: str) -> RankingFunction:
    """Return the cached function that ranks a batch by `metric` and by `vdm`."""
    density_metric, max_k = context.get_metric({"name": "vdm", "width": width}, scale), context.max_k

    def build_ranker() -> RankingFunction:
        metric_index, density_rows = context.get_index(metric), context.get_coordinates(density_metric)
        # An outlier can put all other rows in one window, at equal density, so the metric breaks these ties.
        second_index = TieBreakingIndex(density_metric.distance_spec, density_rows, metric_index)

        def compute_rankings(batch: QueryBatch) -> tuple[GroupedRanking, GroupedRanking]:
            queries, density_queries = batch.get_coordinates(metric), batch.get_coordinates(density_metric)
            first_neighbors = batch.get_neighbors(metric, metric_index, max_k)
            second_neighbors = second_index.find_nearest(density_queries, queries, max_k, batch.excluded_points)
            first_by_second = _compute_neighbor_distances(
                density_metric, density_queries, density_rows, first_neighbors
            )
            second_by_first = _compute_neighbor_distances(metric, queries, metric_index.rows, second_neighbors)
            return _rank_neighbors(first_neighbors, first_by_second, first_neighbors.distances, max_k), _rank_neighbors(
                second_neighbors, second_by_first, second_by_first, max_k
            )

        return compute_rankings

    return context.get_or_compute(("rankings by density", metric, density_metric), build_ranker)


def _get_radius_ranker(
    context: FitContext, metric: FittedMetric, radius_k: int, row_radii: Float64Array
) -> RankingFunction:
    """Return the cached function that ranks a batch by `metric` and by that distance divided by each row's radius."""

    def build_ranker() -> RankingFunction:
        metric_index, max_k = context.get_index(metric), context.max_k
        radii = row_radii[context.unique_rows.first_rows]
        second_index = metric.build_index(metric_index.lazy_coordinates, metric_index.counts, radii)

        def compute_rankings(batch: QueryBatch) -> tuple[GroupedRanking, GroupedRanking]:
            first_neighbors, second_neighbors = (
                batch.get_neighbors(metric, metric_index, max_k),
                batch.get_neighbors(metric, second_index, max_k),
            )
            first_by_second, second_by_first = (
                first_neighbors.distances / radii[first_neighbors.points],
                second_neighbors.distances * radii[second_neighbors.points],
            )
            return _rank_neighbors(first_neighbors, first_by_second, first_neighbors.distances, max_k), _rank_neighbors(
                second_neighbors, second_by_first, second_by_first, max_k
            )

        return compute_rankings

    return context.get_or_compute(("rankings by radius", metric, radius_k), build_ranker)


class FusedRadius(Fused):
    """This project's variant of `Fused`: the second ranking divides each distance by the training row's radius."""

    name = "fused-radius"
    summary = "rank fusion of the k nearest by the metric and by radius-scaled distance"
    parameter_specs = (
        *VOTING_PARAMETERS,
        make_choice_parameter("neighborhood", ["radius"], _NEIGHBORHOOD_HELP),
        _RADIUS_K,
    )  # type: ignore[assignment]
