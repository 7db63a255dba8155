"""Detect dependent rows (subjects, temporal order, duplicates) that would leak between training and test folds.

Detection is deterministic: every sample is drawn with a fixed seed.
"""

from dataclasses import replace

import numpy as np

from nnfuse.array_types import Int64Array
from nnfuse.data import Table
from nnfuse.model_selection.leakage.duplicates import (
    TrainTestOverlap,
    detect_duplicate_leakage,
    detect_train_test_overlap,
)
from nnfuse.model_selection.leakage.evidence import LeakageFinding, NeighborPairs
from nnfuse.model_selection.leakage.stems import SubjectSource
from nnfuse.model_selection.leakage.subjects import detect_subject_leakage, find_subject_candidates
from nnfuse.model_selection.leakage.temporal import detect_serial_leakage, has_sequential_classes
from nnfuse.model_selection.leakage.time_columns import TimeColumn, find_time_columns, find_time_dependent_features
from nnfuse.search import UniqueRows, merge_duplicates

__all__ = [
    "LeakageFinding",
    "SubjectSource",
    "TimeColumn",
    "TrainTestOverlap",
    "detect_leakage",
    "detect_train_test_overlap",
    "find_calendar_column",
]

_MIN_ROWS = 20


def detect_leakage(table: Table) -> LeakageFinding | None:
    """Find the most important dependence between the rows of a table.

    Strong evidence takes precedence. Ties are resolved in the order subjects, time or file order, duplicates.

    Parameters
    ----------
    table : Table
        The data, including its dropped columns.

    Returns
    -------
    LeakageFinding | None
        None if no dependence is detected, or the table has fewer than 20 rows.
    """
    if table.row_count < _MIN_ROWS:
        return None
    unique_rows = merge_duplicates(table.values, table.target.deduplication_key)
    time_columns = find_time_columns(table)
    candidates = find_subject_candidates(table, [column.name for column in time_columns], unique_rows.inverse)
    excluded_features = find_time_dependent_features(table, time_columns)
    excluded_features |= {candidate.feature_index for candidate in candidates if candidate.feature_index is not None}
    pairs = NeighborPairs(table, unique_rows, excluded_features)
    subjects, duplicates = (
        detect_subject_leakage(table, candidates, pairs),
        detect_duplicate_leakage(table, unique_rows),
    )
    if subjects and subjects.is_strong:
        return _merge_duplicate_groups(subjects, duplicates, unique_rows)
    temporal = detect_serial_leakage(
        table, [column for column in time_columns if column.is_serial], pairs, excluded_features
    )
    findings = [
        _merge_duplicate_groups(finding, duplicates, unique_rows) for finding in (subjects, temporal) if finding
    ] + [duplicates] * bool(duplicates)
    return max(filter(None, findings), key=lambda finding: finding.is_strong, default=None)


def find_calendar_column(table: Table) -> TimeColumn | None:
    """Find the date or year column for an estimate on later times, whether or not the rows are dependent.

    Parameters
    ----------
    table : Table
        The data, including its dropped columns.

    Returns
    -------
    TimeColumn | None
        None if there is none, the table has fewer than 20 rows, or earlier rows lack the classes of later ones.
    """
    if table.row_count < _MIN_ROWS:
        return None
    column = next((column for column in find_time_columns(table) if column.is_calendar), None)
    return None if column is None or has_sequential_classes(table, column) else column


def _merge_duplicate_groups(
    finding: LeakageFinding, duplicates: LeakageFinding | None, unique_rows: UniqueRows
) -> LeakageFinding:
    """Put each duplicate in the group of its original, regardless of its identifier or position in the file."""
    if not (duplicates and duplicates.is_strong) or finding.times is not None:
        return finding
    groups = finding.groups[unique_rows.first_rows][unique_rows.inverse]
    if np.array_equal(groups, finding.groups):
        return finding
    if finding.kind == "subjects":
        groups = _merge_partitions(finding.groups, duplicates.groups)
        if 2 * np.bincount(groups).max() > len(groups):  # a few frequent rows have linked most subjects
            return finding
    codes = np.unique(groups, return_inverse=True)[1]
    return replace(
        finding, groups=codes, column=None, description=f"{finding.description}, and {duplicates.description}"
    )


def _merge_partitions(first: Int64Array, second: Int64Array) -> Int64Array:
    """Return the finest partition of the rows that splits no group of `first` or `second`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    row_count = len(first)
    edges = coo_array((np.ones(row_count), (first, second + row_count)), shape=(2 * row_count, 2 * row_count))
    return np.asarray(connected_components(edges, directed=False)[1][first], np.int64)
