"""Build the outer train/test splits of a validation protocol."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray

from nnfuse import limits
from nnfuse.array_types import Int64Array
from nnfuse.data.table import Table
from nnfuse.exceptions import InputError, format_count
from nnfuse.model_selection.fold_assignment import (
    assign_folds,
    assign_grouped_folds,
    assign_stratified_folds,
    assign_time_periods,
    assign_unstratified_folds,
    draw_distinct_holdouts,
    draw_distinct_partitions,
)
from nnfuse.model_selection.leakage import LeakageFinding
from nnfuse.serialization import SerializedKey

AUTO, NONE = "auto", "none"
"""Special values of `cv.group`: detect dependent rows, or disable grouping."""
DEFAULT_TIME_FOLDS = 5
"""The default of scikit-learn's `TimeSeriesSplit`. With more folds, the first have very few training rows."""
_GROUPS_PER_PERIOD = 5  # gives even the first fold enough groups for 5 inner folds
_UNTESTED = -1
_MAX_STRATIFIED_GROUPS = 2000

logger = logging.getLogger("nnfuse")


@dataclass(frozen=True)
class CvConfig:
    """The `cv` section of a config.

    Attributes
    ----------
    folds : int
        Number of folds.
    repeats : int
        Number of repetitions with different random partitions.
    seed : int
        Seed of the partitions.
    group : str | None
        `AUTO`, `NONE` or a column name. None if the user specified a protocol without a group.
    time : str | None
        Column that orders the rows for time series validation.
    holdout : float | None
        Test fraction of a hold-out split.
    column : str | None
        Column of predefined folds.
    test : str | None
        Location of a separate test file.
    loo : bool
        Whether to use leave-one-out validation.
    runs : int | None
        For clustering, the number of runs on all rows. It is a top-level key, and excludes every other protocol.
    """

    folds: Annotated[int, SerializedKey("folds")] = 10
    repeats: Annotated[int, SerializedKey("repeats")] = 1
    seed: Annotated[int, SerializedKey("seed")] = 0
    group: Annotated[str | None, SerializedKey("group")] = None
    time: Annotated[str | None, SerializedKey("time")] = None
    holdout: Annotated[float | None, SerializedKey("holdout")] = None
    column: Annotated[str | None, SerializedKey("column")] = None
    test: Annotated[str | None, SerializedKey("test")] = None
    loo: Annotated[bool, SerializedKey("loo")] = False
    runs: Annotated[int | None, SerializedKey("runs")] = None

    @property
    def kind(self) -> Literal["random", "time", "holdout", "column", "test", "loo", "runs"]:
        """The validation protocol that the fields select."""
        if self.runs:
            return "runs"
        if self.test:
            return "test"
        if self.column:
            return "column"
        return "loo" if self.loo else "time" if self.time else "holdout" if self.holdout else "random"

    @property
    def group_column(self) -> str | None:
        """Name of the group column, or None if `group` does not name one."""
        return None if self.group in (AUTO, NONE) else self.group

    @property
    def reserved_columns(self) -> list[str]:
        """Names of the columns that define the folds and are therefore excluded from the features."""
        return [name for name in (self.column, self.group_column, self.time) if name]


@dataclass(frozen=True, eq=False)
class Splits:
    """The training and test rows of every repeat and fold.

    Attributes
    ----------
    test_fold : ndarray of shape (n_repeats, n_rows)
        Index of the fold that tests each row, or -1 if none does.
    n_folds : int
        Number of folds per repeat.
    description : str
        Name of the protocol, such as "10 folds". It is stored in run.json and compared between runs, so its wording
        is part of the results format.
    groups : ndarray of shape (n_rows,) or None
        Value for `TrainingSet.groups`, so that inner validation uses the same groups.
    is_leave_one_out : bool
        If true, there is one fold, and each of its rows is tested against all other rows.
    is_time_series : bool
        If true, a fold trains only on the rows of earlier folds and on the rows that are never tested.
    explicit_train_indices : tuple[Int64Array, ...]
        Training rows of each fold, if partition files define them.
    is_transductive : bool
        If true, each repeat has one fold, which is fitted and scored on all rows.
    """

    test_fold: NDArray[np.int16]
    n_folds: int
    description: str
    groups: Int64Array | None = None
    is_leave_one_out: bool = False
    is_time_series: bool = False
    explicit_train_indices: tuple[Int64Array, ...] = ()
    is_transductive: bool = False

    @classmethod
    def from_indices(
        cls, train_indices: Sequence[Int64Array], test_indices: Sequence[Int64Array], n_rows: int
    ) -> "Splits":
        """Create splits from predefined partitions.

        Parameters
        ----------
        train_indices, test_indices : Sequence[Int64Array]
            Row indices of each fold. No row may be in two test sets.
        n_rows : int
            Total number of rows.

        Returns
        -------
        Splits
            One repeat with one fold per partition.
        """
        test_fold = np.full((1, n_rows), _UNTESTED, np.int16)
        for fold, rows in enumerate(test_indices):
            test_fold[0, rows] = fold
        description = format_count(len(test_indices), "ready-made pair") + " of training and test files"
        return cls(test_fold, len(test_indices), description, explicit_train_indices=tuple(train_indices))

    @property
    def folds(self) -> list[tuple[int, int]]:
        """All (repeat, fold) index pairs."""
        return [(repeat, fold) for repeat in range(len(self.test_fold)) for fold in range(self.n_folds)]

    @property
    def group_count(self) -> int | None:
        """The number of distinct groups, or None without groups."""
        return None if self.groups is None else len(np.unique(self.groups))

    @cached_property
    def test_sizes(self) -> Int64Array:
        """Test row counts, of shape (n_repeats, n_folds)."""
        return np.array([np.bincount(row + 1, minlength=self.n_folds + 1)[1:] for row in self.test_fold])

    @cached_property
    def train_sizes(self) -> Int64Array:
        """Training row counts, of shape (n_repeats, n_folds)."""
        if self.explicit_train_indices:
            return np.array([[len(rows) for rows in self.explicit_train_indices]])
        if self.is_transductive:
            return self.test_sizes
        if self.is_time_series:
            excluded_counts = self.test_sizes[:, ::-1].cumsum(axis=1)[:, ::-1]
        else:
            excluded_counts = np.ones_like(self.test_sizes) if self.is_leave_one_out else self.test_sizes
        return np.asarray(self.test_fold.shape[1] - excluded_counts)

    def get_test_indices(self, repeat: int, fold: int) -> Int64Array:
        """Return the indices of the test rows of `fold` in `repeat`."""
        return np.flatnonzero(self.test_fold[repeat] == fold)

    def get_train_indices(self, repeat: int, fold: int) -> Int64Array:
        """Return the indices of the training rows of `fold` in `repeat`."""
        if self.explicit_train_indices:
            return self.explicit_train_indices[fold]
        if self.is_transductive:
            return self.get_test_indices(repeat, fold)
        folds = self.test_fold[repeat]
        return np.flatnonzero(folds < fold if self.is_time_series else folds != fold)

    @cached_property
    def repeat_digests(self) -> list[str]:
        """SHA-256, for each repeat, of everything that determines its outer and inner folds."""
        base_digest = hashlib.sha256(b"time" * self.is_time_series)
        for rows in (*self.explicit_train_indices, *([] if self.groups is None else [self.groups])):
            base_digest.update(np.append(len(rows), rows).astype("<i8").tobytes())
        digests = [base_digest.copy() for _ in self.test_fold]
        for digest, folds in zip(digests, self.test_fold, strict=True):
            digest.update(folds.astype("<i2").tobytes())
        return [digest.hexdigest() for digest in digests]

    @property
    def digest(self) -> str:
        """SHA-256 of all repeats."""
        return hashlib.sha256(f"{self.is_leave_one_out} {self.repeat_digests}".encode()).hexdigest()


def make_splits(cv: CvConfig, table: Table, leakage: LeakageFinding | None = None, n_test_rows: int = 0) -> Splits:
    """Build the splits that a `cv` section specifies.

    Parameters
    ----------
    cv : CvConfig
        The validation protocol.
    table : Table
        The data to split, with the reserved columns that `cv` names.
    leakage : LeakageFinding | None
        Detected dependence between rows. Pass it only if the folds should account for it.
    n_test_rows : int
        Number of rows of the test file, which are numbered after those of `table`.

    Returns
    -------
    Splits
        The training and test rows of each fold.

    Raises
    ------
    InputError
        If the data is too small for the protocol, or a limit is exceeded.
    """
    n_rows = table.row_count
    detected_groups = _encode_sorted(leakage.groups) if leakage else None
    groups = _encode_sorted(table.reserved_columns[cv.group_column]) if cv.group_column else detected_groups
    if cv.kind == "loo":
        return Splits(np.zeros((1, n_rows), np.int16), 1, "leave-one-out", is_leave_one_out=True)
    if cv.test:
        test_fold = np.repeat(np.array([[_UNTESTED, 0]], np.int16), [n_rows, n_test_rows], axis=1)
        return Splits(test_fold, 1, f"a test file of {format_count(n_test_rows, 'row')}", groups)
    if cv.column:
        return _make_predefined_splits(table, cv.column, groups)
    if cv.time:
        return _make_time_series_splits(table, table.reserved_columns[cv.time], cv.folds, f" by '{cv.time}'")
    if leakage and leakage.times is not None:
        n_folds = min(cv.folds, DEFAULT_TIME_FOLDS, len(np.unique(leakage.times)) - 1)
        return _make_time_series_splits(table, leakage.times, n_folds, f" by '{leakage.column}'" * bool(leakage.column))
    if n_rows * (cv.runs or cv.repeats) > limits.MAX_TESTED_ROWS:
        repeats = format_count(cv.runs, "run") if cv.runs else f"{cv.repeats:,} repeats"
        raise InputError(f"{table.name}: {n_rows:,} rows × {repeats} exceeds the limit of {limits.MAX_TESTED_ROWS:,}.")
    if cv.runs:
        description = f"{format_count(cv.runs, 'run')} on all rows"
        return Splits(np.zeros((cv.runs, n_rows), np.int16), 1, description, is_transductive=True)
    if cv.holdout:
        return _make_holdout_splits(cv, table, groups)
    if leakage is None or detected_groups is None:
        return _make_kfold_splits(cv, table, groups)
    return _make_detected_group_splits(cv, table, detected_groups, bool(leakage.column and leakage.is_structural))


def _encode_sorted(values: NDArray[Any]) -> Int64Array:
    """Return the dense rank of each value."""
    return np.unique(values, return_inverse=True)[1]


def _make_predefined_splits(table: Table, column: str, groups: Int64Array | None) -> Splits:
    """Build one fold per distinct value of `column`."""
    folds = _encode_sorted(table.reserved_columns[column])
    n_folds = int(folds.max()) + 1
    if not 2 <= n_folds <= limits.MAX_FOLDS:
        raise InputError(
            f"The fold column '{column}' of {table.name} has {n_folds:,} distinct values. "
            f"Expected from 2 to the limit of {limits.MAX_FOLDS:,}."
        )
    return Splits(folds.astype(np.int16)[None], n_folds, f"the {n_folds:,} folds in column '{column}'", groups)


def _make_time_series_splits(table: Table, times: NDArray[Any], n_folds: int, description_suffix: str) -> Splits:
    """Build the folds of `TimeSeriesSplit`, keeping rows with equal times in one fold."""
    time_ranks = _encode_sorted(times)
    if not 1 <= n_folds <= time_ranks.max():
        raise InputError(
            f"{table.name} has {format_count(int(time_ranks.max()) + 1, 'distinct time')}, too few for "
            f"{format_count(n_folds, 'time series fold')}, each of which needs earlier training rows. Use fewer folds."
        )
    periods = assign_time_periods(time_ranks, n_folds + 1)
    groups = np.empty_like(periods)
    for period in range(n_folds + 1):
        period_ranks = _encode_sorted(time_ranks[periods == period])
        n_groups = min(_GROUPS_PER_PERIOD, int(period_ranks.max()) + 1)
        groups[periods == period] = period * _GROUPS_PER_PERIOD + assign_time_periods(period_ranks, n_groups)
    description = (
        f"{format_count(n_folds, 'fold')} in time{description_suffix}, each tested on later rows than it trained on"
    )
    return Splits(
        (periods - 1).astype(np.int16)[None], n_folds, description, _encode_sorted(groups), is_time_series=True
    )


def _describe_grouping(cv: CvConfig, groups: Int64Array | None) -> str:
    """Return the suffix of `Splits.description` that names the grouping, or ""."""
    if groups is None:
        return ""
    return f", grouped by '{cv.group_column}'" if cv.group_column else ", with related rows kept together"


def _make_holdout_splits(cv: CvConfig, table: Table, groups: Int64Array | None) -> Splits:
    """Build repeated hold-out splits: grouped if `groups` is given, otherwise stratified."""
    from sklearn.model_selection import StratifiedShuffleSplit

    test_fold = np.full((cv.repeats, table.row_count), _UNTESTED, np.int16)
    try:
        if groups is None:
            splitter = StratifiedShuffleSplit(cv.repeats, test_size=cv.holdout, random_state=cv.seed)
            strata, fraction = table.target.strata, cv.holdout or 0
            if not table.classes and min(fraction, 1 - fraction) * len(strata) < strata.max() + 1:
                strata = np.zeros_like(strata)  # one side has fewer rows than there are quantile bins
            test_sets = (test_indices for _, test_indices in splitter.split(strata, strata))
        else:
            test_masks = draw_distinct_holdouts(groups, cv.holdout or 0, cv.repeats, cv.seed)
            test_sets = (np.flatnonzero(mask) for mask in test_masks)
        for repeat, test_indices in enumerate(test_sets):
            test_fold[repeat, test_indices] = 0
        test_fold = test_fold[: repeat + 1]
    except ValueError:
        singleton_classes = [
            name for name, count in zip(table.classes, np.bincount(table.target.strata), strict=False) if count == 1
        ]
        if groups is not None:
            reason = "no group would be left to train on"
        elif not table.classes:
            reason = "no row would be left to train on"
        elif singleton_classes:
            reason = f"class '{singleton_classes[0]}' has one row, and a stratified split needs two"
        else:
            reason = f"each side needs at least as many rows as there are classes, {len(table.classes):,}"
        raise InputError(f"Cannot hold out {cv.holdout} of {table.name}: {reason}. Use cv.folds instead.") from None
    _warn_of_omitted_repeats(cv, table, len(test_fold))
    description = (
        f"{format_count(len(test_fold), 'hold-out')} of {100 * (cv.holdout or 0):g}%{_describe_grouping(cv, groups)}"
    )
    return Splits(test_fold, 1, description, groups)


def _make_kfold_splits(cv: CvConfig, table: Table, groups: Int64Array | None) -> Splits:
    """Build repeated, shuffled k-fold splits, stratified if the class sizes allow it."""
    n_rows = table.row_count
    n_units = n_rows if groups is None else int(groups.max()) + 1
    if cv.folds > n_units:
        unit = "rows" if groups is None else "groups"
        raise InputError(f"{table.name} has {n_units} {unit}, too few for {cv.folds} folds. Set cv.folds lower.")
    stratify = _check_stratification(table, cv.folds)
    # scikit-learn's splitters draw from the legacy generator, and all repeats from the same one.
    random_state = np.random.RandomState(cv.seed)
    if groups is not None:
        first_folds = assign_grouped_folds(table.target.strata, groups, cv.folds, random_state, stratify)
        return _repeat_grouped_folds(cv, table, groups, first_folds, np.random.default_rng(cv.seed))
    test_fold = np.empty((cv.repeats, n_rows), np.int16)
    for row in test_fold:
        row[:] = (
            assign_stratified_folds(table.target.strata, cv.folds, random_state)
            if stratify
            else assign_unstratified_folds(n_rows, cv.folds, random_state)
        )
    return _create_repeated_splits(cv, test_fold, cv.folds, None)


def _make_detected_group_splits(cv: CvConfig, table: Table, groups: Int64Array, is_panel_column: bool) -> Splits:
    """Build grouped k-fold splits for detected groups.

    There may be fewer groups than folds, or nearly as many as rows, for which `StratifiedGroupKFold` takes minutes.
    """
    n_folds, generator = min(cv.folds, int(groups.max()) + 1), np.random.default_rng(cv.seed)
    strata = table.target.strata
    if is_panel_column and groups.max() < _MAX_STRATIFIED_GROUPS:
        # With few subjects the estimate depends on the partition, so use the one that naming the column gives.
        stratify = bool(np.bincount(strata).max() >= n_folds)
        first_folds = assign_grouped_folds(strata, groups, n_folds, np.random.RandomState(cv.seed), stratify)
    else:
        first_folds = assign_folds(strata, groups, n_folds, generator)
    return _repeat_grouped_folds(cv, table, groups, first_folds, generator)


def _repeat_grouped_folds(
    cv: CvConfig, table: Table, groups: Int64Array, first_folds: Int64Array, generator: np.random.Generator
) -> Splits:
    """Extend `first_folds` to at most `cv.repeats` distinct partitions."""
    partitions = draw_distinct_partitions(first_folds, table.target.strata, groups, cv.repeats, generator)
    test_fold = np.array([folds.astype(np.int16) for folds in partitions])
    _warn_of_omitted_repeats(cv, table, len(test_fold))
    return _create_repeated_splits(cv, test_fold, int(first_folds.max()) + 1, groups)


def _warn_of_omitted_repeats(cv: CvConfig, table: Table, repeat_count: int) -> None:
    """Log a warning if `repeat_count` is below `cv.repeats`."""
    if repeat_count < cv.repeats:
        logger.warning(
            "%s: cv.repeats is %d, but the groups give only %s. Duplicate partitions are not run.",
            table.name,
            cv.repeats,
            format_count(repeat_count, "distinct partition"),
        )


def _create_repeated_splits(
    cv: CvConfig, test_fold: NDArray[np.int16], n_folds: int, groups: Int64Array | None
) -> Splits:
    """Wrap k-fold assignments of shape (n_repeats, n_rows) in `Splits`, with their description."""
    description = f"{len(test_fold):,} × " * (len(test_fold) > 1) + f"{n_folds:,} folds{_describe_grouping(cv, groups)}"
    return Splits(test_fold, n_folds, description, groups)


def _check_stratification(table: Table, n_folds: int) -> bool:
    """Warn about classes with fewer rows than folds, and return whether any class is large enough to stratify."""
    if not table.classes:
        return bool(np.bincount(table.target.strata).max() >= n_folds)
    small_classes = [
        name for name, count in zip(table.classes, np.bincount(table.target.strata), strict=True) if count < n_folds
    ]
    if len(small_classes) == len(table.classes):
        logger.warning("%s: every class has fewer than %d rows, so the folds are not stratified.", table.name, n_folds)
        return False
    if small_classes:
        names = ", ".join(f"'{name}'" for name in small_classes[:8]) + (
            f" and {len(small_classes) - 8} more" if small_classes[8:] else ""
        )
        subject = f"classes {names} have" if small_classes[1:] else f"class {names} has"
        logger.warning("%s: %s too few rows to be tested in all %d folds.", table.name, subject, n_folds)
    return True
