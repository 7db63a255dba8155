"""Detect serial dependence in time or in file order, and build blocks for blocked cross-validation."""

from collections.abc import Sequence

import numpy as np

from nnfuse.array_types import Float64Array, Int64Array
from nnfuse.data import Table
from nnfuse.model_selection.leakage.evidence import (
    STRONG_EXCESS,
    WEAK_EXCESS,
    DependenceEvidence,
    LeakageFinding,
    NeighborPairs,
    compute_sort_strata,
    detect_monotonic_columns,
)
from nnfuse.model_selection.leakage.time_columns import TimeColumn

_BLOCKS_PER_CLASS = 5
"""More blocks would split subjects, of which a class may have only a few."""
_MAX_MISALIGNED_FRACTION, _MIN_BLOCK_FRACTION = 0.2, 0.02
"""A class occurs throughout a file if every block of the file has `_MIN_BLOCK_FRACTION` of its rows."""
_TIME_BLOCK_COUNT = 10
_MAX_BOUNDARY_LAG = 3
"""Maximum lag between the rows that are compared across a candidate block boundary."""
_MAX_BOUNDARY_CANDIDATES = 2000
_MIN_LATE_CLASS_FRACTION = 0.2
"""Fraction of the rows that must belong to classes absent from the first block for classes to be sequential."""

_MIN_WINDOW_RADIUS = 3
_WINDOW_FRACTIONS = (1 / 100, 1 / 25)
"""Wider window radii, as fractions of a stratum. A subject may have hundreds of consecutive, unordered rows."""


def detect_serial_leakage(
    table: Table, time_columns: Sequence[TimeColumn], pairs: NeighborPairs, excluded_features: set[int]
) -> LeakageFinding | None:
    """Detect rows that are similar to their neighbors in time or in file order.

    Parameters
    ----------
    table : Table
        The data.
    time_columns : Sequence[TimeColumn]
        Candidate observation times.
    pairs : NeighborPairs
        Sampled nearest-neighbor pairs.
    excluded_features : set[int]
        Indices of the subject and time features, which do not count as sort keys.

    Returns
    -------
    LeakageFinding | None
        A finding of kind "time" or "order", or None.
    """
    order_evidence = _measure_serial_dependence(
        pairs.rows.astype(np.float64), compute_sort_strata(table, pairs.rows, excluded_features), pairs
    )
    time_results = []
    for time_column in time_columns:
        time_evidence = _measure_serial_dependence(time_column.times[pairs.rows], pairs.labels, pairs)
        if detect_monotonic_columns(time_column.times[:, None])[0]:  # file order then breaks ties between equal times
            time_evidence = max(time_evidence, order_evidence, key=_get_evidence_strength)
        time_results.append((time_evidence, time_column))
    if time_results:
        time_evidence, time_column = max(time_results, key=lambda result: _get_evidence_strength(result[0]))
        if time_evidence.has_significant_excess(STRONG_EXCESS) or (
            _get_evidence_strength(time_evidence) and not order_evidence.has_significant_excess(STRONG_EXCESS)
        ):
            return _create_time_finding(table, time_column, pairs, time_evidence.has_significant_excess(STRONG_EXCESS))
    if not _get_evidence_strength(order_evidence):
        return None
    is_strong, strata = order_evidence.has_significant_excess(STRONG_EXCESS), table.target.leakage_strata
    if is_strong and _has_misaligned_class_blocks(strata):
        strata = np.zeros_like(strata)
    return LeakageFinding(
        "order",
        _assign_class_blocks(strata, np.arange(table.row_count), pairs),
        is_strong,
        "consecutive rows of the file are similar",
        "folds are blocks of consecutive rows",
    )


def _has_misaligned_class_blocks(labels: Int64Array) -> bool:
    """Test whether every class occurs throughout the file, but its blocks cover other ranges of rows than the file's.

    A fold of per-class blocks would then train on the adjacent rows of the other classes only. That biases the estimate
    downward, even below the majority baseline, and teaches a grouped fit to distrust its nearest neighbors.
    """
    sizes, file_blocks = np.bincount(labels), np.arange(len(labels)) * _BLOCKS_PER_CLASS // len(labels)
    class_ranks = np.argsort(np.argsort(labels, kind="stable")) - (sizes.cumsum() - sizes)[labels]
    counts = np.zeros((_BLOCKS_PER_CLASS, len(sizes)))
    np.add.at(counts, (file_blocks, labels), 1)
    misaligned_fraction = np.mean(class_ranks * _BLOCKS_PER_CLASS // sizes[labels] != file_blocks)
    return bool(misaligned_fraction > _MAX_MISALIGNED_FRACTION and np.all(counts >= _MIN_BLOCK_FRACTION * sizes))


def _create_time_finding(
    table: Table, time_column: TimeColumn, pairs: NeighborPairs, is_strong: bool
) -> LeakageFinding:
    """Create a finding for time series validation, or for blocked validation if the classes are sequential."""
    description, blocks = (
        f"rows that are close in '{time_column.name}' are similar",
        _assign_time_blocks(time_column.times),
    )
    if has_sequential_classes(table, time_column):  # earlier rows would lack the test classes
        groups = _assign_class_blocks(table.labels, np.argsort(time_column.times, kind="stable"), pairs)
        return LeakageFinding("order", groups, is_strong, description, "folds are blocks of consecutive times")
    mitigation = "each fold trains on earlier rows and is tested on later rows"
    return LeakageFinding("time", blocks, is_strong, description, mitigation, time_column.name, time_column.times)


def _get_evidence_strength(evidence: DependenceEvidence) -> float:
    """Return the excess if it is at least weak evidence, otherwise 0."""
    return evidence.excess if evidence.has_significant_excess(WEAK_EXCESS) else 0.0


def _measure_serial_dependence(times: Float64Array, strata: Int64Array, pairs: NeighborPairs) -> DependenceEvidence:
    """Measure how often a point's nearest neighbor lies in a window around it, in the time order of its stratum.

    Ranking within strata prevents a file that is sorted by class from appearing dependent.
    """
    keys = strata * len(times) + np.unique(times, return_inverse=True)[1]
    sorted_keys, sizes = np.sort(keys), np.bincount(strata)
    query_keys, neighbor_keys, stratum = keys[pairs.queries], keys[pairs.nearest], strata[pairs.queries]
    end = sizes.cumsum()[stratum]
    start, is_same_stratum = end - sizes[stratum], stratum == strata[pairs.nearest]
    middle = (sorted_keys.searchsorted(query_keys, "left") + sorted_keys.searchsorted(query_keys, "right")) // 2
    results = []
    for fraction in (0, *_WINDOW_FRACTIONS):
        radius = np.maximum(_MIN_WINDOW_RADIUS, (fraction * sizes[stratum]).astype(np.int64))
        first, last = sorted_keys[np.maximum(middle - radius, start)], sorted_keys[np.minimum(middle + radius, end - 1)]
        window_counts = sorted_keys.searchsorted(last, "right") - sorted_keys.searchsorted(first, "left") - 1
        null_probabilities = is_same_stratum * window_counts / np.maximum(sizes[stratum] - 1, 1)
        results.append(
            DependenceEvidence.from_pairs(
                (first <= neighbor_keys) & (neighbor_keys <= last), null_probabilities, pairs.weights
            )
        )
    return max(results, key=_get_evidence_strength)


def _assign_time_blocks(times: Float64Array) -> Int64Array:
    """Assign rows to consecutive blocks of about equal size, keeping equal times together."""
    earlier_counts = np.sort(times).searchsorted(times)
    return np.unique(earlier_counts * _TIME_BLOCK_COUNT // len(times), return_inverse=True)[1]


def has_sequential_classes(table: Table, time_column: TimeColumn) -> bool:
    """Test whether the classes of `table` barely overlap in `time_column`, as when they are measured one by one."""
    if not table.classes:
        return False
    labels, blocks = table.labels, _assign_time_blocks(time_column.times)
    first_blocks, last_blocks = np.full(labels.max() + 1, blocks.max()), np.zeros(labels.max() + 1, np.int64)
    np.minimum.at(first_blocks, labels, blocks)
    np.maximum.at(last_blocks, labels, blocks)
    # Sequential classes overlap only in the blocks where one ends and the next begins.
    return bool(
        (last_blocks - first_blocks).sum() <= blocks.max()
        and np.mean(first_blocks[labels] > 0) >= _MIN_LATE_CLASS_FRACTION
    )


def _assign_class_blocks(labels: Int64Array, order: Int64Array, pairs: NeighborPairs) -> Int64Array:
    """Assign each row to a block: the first fifth of its class in `order`, the second fifth, and so on.

    Each boundary moves by up to half a block to the largest jump in feature space, which is likely to separate
    subjects.
    """
    ranks, point_labels = np.argsort(order), labels[pairs.rows]
    points = np.lexsort((ranks[pairs.rows], point_labels))
    points_by_class = np.split(points, np.flatnonzero(np.diff(point_labels[points])) + 1)
    rows_by_class = np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])
    blocks = np.empty(len(labels), np.int64)
    for class_points, rows in zip(points_by_class, rows_by_class, strict=True):
        blocks[rows] = ranks[pairs.rows[class_points[_find_block_boundaries(class_points, pairs)]]].searchsorted(
            ranks[rows], "right"
        )
    return blocks


def _find_block_boundaries(class_points: Int64Array, pairs: NeighborPairs) -> Int64Array:
    """Return the indices into `class_points` at which the second and later blocks begin."""
    if len(class_points) <= _BLOCKS_PER_CLASS:
        return np.arange(1, len(class_points))
    block_length, boundaries = len(class_points) / _BLOCKS_PER_CLASS, []
    radius = min(block_length, _MAX_BOUNDARY_CANDIDATES) / 2
    for uniform_boundary in block_length * np.arange(1, _BLOCKS_PER_CLASS):
        candidates = np.arange(int(uniform_boundary - radius) + 1, int(uniform_boundary + radius) + 1)
        distances = [
            pairs.compute_squared_distances(
                class_points[(candidates - back).clip(0)],
                class_points[(candidates + ahead).clip(max=len(class_points) - 1)],
            )
            for back in range(1, _MAX_BOUNDARY_LAG + 1)
            for ahead in range(_MAX_BOUNDARY_LAG + 1 - back)
        ]
        boundaries.append(candidates[np.min(distances, axis=0).argmax()])
    return np.array(boundaries)
